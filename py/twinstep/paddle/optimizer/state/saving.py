"""Where programs and tools find a Paddle optimizer's state: its dicts and its state dict."""

import copy
import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np
import paddle
from paddle.optimizer.lr import LRScheduler
from typing_extensions import override

from twinstep.core.atomic import Action, commit
from twinstep.core.gradients.find import first_positions
from twinstep.core.optimizer import FusedOptimizer
from twinstep.core.step.guards.counters import INDEX
from twinstep.core.step.request import Request
from twinstep.core.step.state import Record
from twinstep.paddle import stock
from twinstep.paddle.framework import FRAMEWORK
from twinstep.paddle.optimizer.state import shard_dicts
from twinstep.paddle.optimizer.state import state_dict as stock_format
from twinstep.paddle.optimizer.state.accumulators import Accumulators, without_packed
from twinstep.paddle.optimizer.state.lent import LentCounts
from twinstep.paddle.optimizer.state.names import StockNames


class SavesLikeStock(FusedOptimizer, stock.Optimizer):
    """The half of `PaddleOptimizer` that shows the engine's state in stock's terms."""

    _stock_names: ClassVar[StockNames]
    _shown: Accumulators
    _lent_counts: tuple[LentCounts, ...] = ()  # of the state dicts since the last step or load
    _lent_seed: np.ndarray | None = None  # what `sharded_state_dict` shows, and what we put there

    def _names(self) -> StockNames:
        return self._stock_names._replace(prefix="" if self._name is None else f"{self._name}_")

    def _current(self, masters_only: bool = False) -> Accumulators:
        """The beta powers need the step counts, so showing them afresh waits for a GPU."""
        if "_engine" not in vars(self):  # stock's constructor is still running
            return Accumulators(self._stock_names)
        store, shown = self._engine.store, self._shown
        if masters_only and shown.states is store.by_param:  # fleet asks after every step
            store.wait_for_offloaded()
        elif store.captured or not shown.is_current:
            self._show(self._records(), with_packed=not masters_only)
        return shown

    def _show(self, records: Mapping[int, Record], with_packed: bool) -> None:
        """Showing packed moments takes copies of them, so it waits until a program asks."""
        if not with_packed:
            records = {i: without_packed(record) for i, record in records.items()}
        store, shown = self._engine.store, self._shown
        shown.show(self._request(), self._lent(records))
        shown.states = store.by_param
        shown.is_current = with_packed or self._options.moment_dtype != "int8"

    @property
    def _accumulators(self) -> dict[str, dict[str, Any]]:
        return self._current().moments

    @_accumulators.setter
    def _accumulators(self, value: dict[str, dict[str, Any]]) -> None:
        self._current().moments = value

    @property
    def _master_weights(self) -> dict[str, Any]:
        return self._current(masters_only=True).masters

    @_master_weights.setter
    def _master_weights(self, value: dict[str, Any]) -> None:
        self._current().masters = value

    @override
    def _create_accumulators(self, block: Any, parameters: Any) -> None:
        """Trainers call this to get a state dict that a checkpoint can be loaded into."""
        self._adopt_edited_state(request := self._request())
        position_of = first_positions(map(id, request.params))
        params = parameters["params"] if isinstance(parameters, dict) else parameters
        # Under fleet's split_param they pass new slices, which have the names of ours.
        named = {stock_format.name_of(param): param for param in request.params}
        params = [p if id(p) in position_of else named.get(p.name, p) for p in params]
        if strangers := [param for param in params if id(param) not in position_of]:
            raise ValueError(f"{strangers[0].name} is not one of this optimizer's parameters")
        self._shown.is_current = False
        positions = sorted({position_of[id(param)] for param in params})
        self._engine.create_state(self._state_request(request), positions)

    @override
    def _adopt_edited_state(self, request: Request) -> None:
        shown, engine = self._shown, self._engine
        if not shown.is_in_use() or not (edited := shown.edited(request)):
            return
        request, records, deleted = self._state_request(request), {}, []
        for position in sorted(edited):
            held = engine.store.by_param.get(id(param := request.params[position]))
            if (
                record := shown.record(request, position, held.views if held else None)
            ) is not None:
                records[position] = record
            elif held is not None:
                deleted.append(param)
        commit(engine.prepare_edit(request, records, deleted), self._state_changed)

    def _before_step(self, request: Request) -> None:
        """Takes over the program's edits, and withdraws the copies that the step will outdate."""
        self._adopt_edited_state(request)
        if self._options.moment_dtype == "int8" and self._shown.is_in_use():
            self._shown.withdraw_packed()
        self._shown.is_current, self._lent_counts = False, ()

    @override
    def _state_changed(self) -> None:
        if self._shown.is_in_use():
            self._show(self._live_records(self._request()), with_packed=False)
        self._shown.is_current = False

    @override
    def state_dict(self) -> dict[str, Any]:
        """The stock layout, with one more tensor for each parameter that holds the rest.

        With sharding it holds this rank's shard, or on rank 0 after `consolidate_state_dict` all.
        """
        records = self._saved_records()
        state, counts = stock_format.write(self._request(), records, self._extras(), self._names())
        if self._shards is None:
            self._lent_counts += (LentCounts(counts),)
            self._engine.steady = None  # so that the next step looks at them
        if isinstance(self._learning_rate, LRScheduler):
            state["LR_Scheduler"] = self._learning_rate.state_dict()
        return state if self._shards is None else shard_dicts.with_rank(state, self._shards.rank)

    @override
    def set_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Loads our state or stock's: exactly, in place, and all of it or nothing.

        With sharding it takes whole state or this rank's shard, and is a collective.
        """
        FRAMEWORK.refuse_capture("loading state")
        with (ranks := self._checkpoint_ranks()).jointly():
            if self._shards is not None:
                schedule = state_dict.get("LR_Scheduler") or {}
                ranks.agree({"the loaded schedule's last_epoch": schedule.get("last_epoch")})
                state_dict = shard_dicts.without_rank(state_dict)
            commit(*self._prepare_state_dict(state_dict))

    load_state_dict = set_state_dict

    def _prepare_state_dict(self, state_dict: Mapping[str, Any]) -> list[Action]:
        """Checks and allocates all, and returns the actions that load."""
        request, load_schedule = self._request(), self._prepare_schedule(state_dict)
        records, extras = stock_format.read(request, state_dict, self._names())
        load = self._prepare_load(request, records, extras)
        return [load_schedule, load, lambda: setattr(self, "_lent_counts", ())]

    def _prepare_schedule(self, state_dict: Mapping[str, Any]) -> Action:
        schedule, saved = self._learning_rate, state_dict.get("LR_Scheduler")
        if not isinstance(schedule, LRScheduler):
            return lambda: None
        if saved is None and not isinstance(schedule, paddle.optimizer.lr.LambdaDecay):
            raise ValueError("the state dict has no 'LR_Scheduler' for this optimizer's schedule")
        if not saved:
            return lambda: None
        _copy_of(schedule).set_state_dict(saved)  # which raises if it does not fit
        return lambda: schedule.set_state_dict(saved)

    @override
    def use_fusion_storage(self) -> None:
        raise NotImplementedError(
            "use_fusion_storage is refused: twinstep keeps its state in flat buffers of its own"
        )

    def sharded_state_dict(self, model_sharded_state_dict: Mapping[str, Any]) -> dict[str, Any]:
        """The live state, which `paddle.distributed` saves, and loads in place in any layout."""
        if (shards := self._shards) is None:
            return stock_format.sharded(self.state_dict(), model_sharded_state_dict, self._names())
        shards.state.create()
        request, names = self._request(), self._stock_names
        params = request.params
        # Of a tied weight's names the first in the alphabet counts, as with stock.
        weights = sorted(model_sharded_state_dict.items(), reverse=True)
        named = {id(weight.local_tensor): (name, weight) for name, weight in weights}
        if self._lent_seed is None:
            self._lent_seed = np.zeros(2, np.int64)
        self._lent_seed[:] = self._options.seed
        state = shard_dicts.entry("twinstep.seed", FRAMEWORK.from_numpy(self._lent_seed[:1]))
        adaptive = request.adaptive_clips()
        self._engine.counters()  # which exist from here on
        self._engine.provide_guards(request)
        state |= shard_dicts.entry("twinstep.skipped_steps", self._engine.counter("skipped"))
        if self._options.skip_spikes is not None:
            words = self._engine.counters()
            size = FRAMEWORK.numel(words) - (first := INDEX["spikes"])
            state |= shard_dicts.entry(
                "twinstep.spikes", FRAMEWORK.view(words, first, [size]), 0, size
            )
        for position, record in self._lent(self._records()).items():
            if id(param := params[position]) not in named:
                raise ValueError(
                    f"the model's sharded_state_dict has no {stock_format.name_of(param)}"
                )
            span = shards.state.span_of(param)
            state |= shard_dicts.of_parameter(*named[id(param)], record, span, names)
            if position in adaptive:
                tally = self._engine.tallies.state(param)
                state |= shard_dicts.entry(f"{named[id(param)][0]}.running_norm", tally, 0, 2)
        shards.state.consolidated = None
        return state

    def _adopt_loaded_counts(self) -> None:
        """A load in place into a state dict has written the moments, and these belong to them."""
        lent, self._lent_counts = self._lent_counts, ()
        try:
            for counts in filter(LentCounts.was_written, lent):
                self._load_counts(*counts.read(self._request(), self._names()))
                lent = tuple(other for other in lent if other is not counts)
        finally:
            self._lent_counts = lent

    def _load_counts(self, steps: Mapping[int, Any], extras: Mapping[str, Any] | None) -> None:
        """Sets step counts, by position, and the extras. All other state stays as it is."""
        records = {
            position: {**record, "step": steps.get(position, record["step"])}
            for position, record in self._records().items()
        }
        commit(self._prepare_load(self._request(), records, extras or self._extras()))

    def _adopt_loaded_seed(self) -> None:
        """A load in place into `sharded_state_dict` may have changed it."""
        if (lent := self._lent_seed) is not None and lent[0] != lent[1]:
            self._options = dataclasses.replace(self._options, seed=int(lent[0]))
            lent[1] = lent[0]


def _copy_of(schedule: LRScheduler) -> LRScheduler:
    """One that can be loaded without changing the original, or a schedule inside it."""
    twin = copy.copy(schedule)
    for name, value in vars(schedule).items():
        if isinstance(value, LRScheduler):
            setattr(twin, name, _copy_of(value))
    return twin
