"""Where programs and tools find a Paddle optimizer's state: its dicts and its state dict."""

import copy
import dataclasses
from collections.abc import Mapping
from itertools import islice
from typing import Any, ClassVar

import numpy as np
import paddle
from paddle.optimizer.lr import LRScheduler
from typing_extensions import override

from twinstep.core.atomic import Action, commit, settle
from twinstep.core.gradients.find import first_positions
from twinstep.core.optimizer import FusedOptimizer
from twinstep.core.stability.counters import INDEX
from twinstep.core.step.request import Request
from twinstep.core.step.rules import POWER_KEYS
from twinstep.core.step.spec import Record
from twinstep.paddle import stock
from twinstep.paddle.auto_parallel.tensors import any_among, is_elsewhere
from twinstep.paddle.framework import FRAMEWORK
from twinstep.paddle.optimizer.state import shard_dicts
from twinstep.paddle.optimizer.state import state_dict as stock_format
from twinstep.paddle.optimizer.state.accumulators import Accumulators
from twinstep.paddle.optimizer.state.extras import COUNT_AT, Tag, as_array, with_running_norms
from twinstep.paddle.optimizer.state.names import StockNames, name_of


class SavesLikeStock(FusedOptimizer, stock.Optimizer):
    """The half of `PaddleOptimizer` that saves and loads."""

    _stock_names: ClassVar[StockNames]
    _state: Accumulators
    # The last state dict's tags, and what they held. A step forgets them.
    _exposed_tags: tuple[dict[int, paddle.Tensor], list[bytes]] | None = None
    _exposed_seed: np.ndarray | None = (
        None  # what `sharded_state_dict` shows, and what we put there
    )

    def _names(self) -> StockNames:
        return self._stock_names._replace(prefix="" if self._name is None else f"{self._name}_")

    def _readable(self, name: str) -> dict[str, Any]:
        """Returns one of stock's two dicts of state, once the host may read its tensors."""
        if "_state" in vars(self) and self._options.offload_state:
            self._state.wait_for_offloaded()
        return vars(self)[name]

    @property
    def _accumulators(self) -> dict[str, dict[str, Any]]:
        if "_state" in vars(self) and self._state.has_packed():
            self._state.unpack(self._request())
        return self._readable("_accumulators")

    @_accumulators.setter
    def _accumulators(self, value: dict[str, dict[str, Any]]) -> None:
        if "_state" in vars(self) and self._state.has_packed():
            self._state.unpack(self._request())  # into the old dict, with which they go
        vars(self)["_accumulators"] = value

    @property
    def _master_weights(self) -> dict[str, Any]:
        return self._readable("_master_weights")

    @_master_weights.setter
    def _master_weights(self, value: dict[str, Any]) -> None:
        vars(self)["_master_weights"] = value

    @override
    def _create_accumulators(self, block: Any, parameters: Any) -> None:
        """Trainers call this to get a state dict that a checkpoint can be loaded into."""
        request = self._request()
        position_of = first_positions(map(id, request.params))
        params = parameters["params"] if isinstance(parameters, dict) else parameters
        # Under fleet's split_param they pass new slices, which have the names of ours.
        named = {name_of(param): param for param in request.params}
        params = [p if id(p) in position_of else named.get(p.name, p) for p in params]
        if strangers := [param for param in params if id(param) not in position_of]:
            raise ValueError(f"{strangers[0].name} is not one of this optimizer's parameters")
        positions = sorted({position_of[id(param)] for param in params if not is_elsewhere(param)})
        self._state.create(self._state_request(request), positions)

    @override
    def state_dict(self) -> dict[str, Any]:
        """The stock layout, with one more tensor for each parameter that holds the rest.

        With sharding it holds this rank's shard, or on rank 0 after `consolidate_state_dict` all.
        With auto-parallel parameters it creates the state first, since Paddle's distributed
        checkpoint loads only the keys that it is given.
        """
        FRAMEWORK.refuse_capture("saving state")
        settle()
        request = self._request()
        records = self._shown_records(request)
        extras, is_spread = self._extras(), self._is_auto_parallel(request)
        state, tags = stock_format.write(request, records, extras, self._state, is_spread)
        if self._shards is None:
            # All tags repeat the extras, but for the running norms.
            tags = tags if "guards" in extras else dict(islice(tags.items(), 1))
            self._exposed_tags = tags, _extras_in(tags)
        if isinstance(self._learning_rate, LRScheduler):
            state["LR_Scheduler"] = self._learning_rate.state_dict()
        return state if self._shards is None else shard_dicts.with_rank(state, self._shards.rank)

    def _is_auto_parallel(self, request: Request) -> bool:
        """`shard_optimizer` sets `_shard_fn`. Its parameters may be plain until a forward pass."""
        return "_shard_fn" in vars(self) or any_among(request.params)

    def _shown_records(self, request: Request) -> Mapping[int, Record]:
        self._state.refuse_other_kinds()
        if self._shards is None:
            if self._is_auto_parallel(request):
                trained = filter(stock_format.is_trained, request.params)
                self._create_accumulators(None, list(trained))
                self._records()  # which fits the state to the present placements
            return self._state.shown(request)
        self._shards.state.create()
        if (whole := self._shards.state.consolidated) is None:
            return self._state.shown(request)
        records = dict(whole)
        for position in (position for position, record in whole.items() if "step" in record):
            wanted = request.wanted(FRAMEWORK, position)
            wanted = wanted._replace(spec=wanted.spec._replace(device=FRAMEWORK.host))
            records[position] = {
                **whole[position],
                **self._state.counts(wanted, whole[position], {}),
            }
        return records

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
        is_spread = self._is_auto_parallel(request)
        records, extras = stock_format.read(request, state_dict, self._names(), is_spread)
        load = self._prepare_load(request, records, extras)
        return [load_schedule, load, lambda: setattr(self, "_exposed_tags", None)]

    def _prepare_schedule(self, state_dict: Mapping[str, Any]) -> Action:
        schedule, saved = self._learning_rate, state_dict.get("LR_Scheduler")
        if not isinstance(schedule, LRScheduler):
            return lambda: None
        if saved is None and not isinstance(schedule, paddle.optimizer.lr.LambdaDecay):
            raise ValueError("the state dict has no 'LR_Scheduler' for this optimizer's schedule")
        if not saved:
            return lambda: None
        copy_of(schedule).set_state_dict(saved)  # which raises if it does not fit
        return lambda: schedule.set_state_dict(saved)

    @override
    def use_fusion_storage(self) -> None:
        raise NotImplementedError(
            "use_fusion_storage is refused: only stock's step keeps its buffer up to date"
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
        if self._exposed_seed is None:
            self._exposed_seed = np.zeros(2, np.int64)
        self._exposed_seed[:] = self._options.seed
        state = shard_dicts.entry("twinstep.seed", FRAMEWORK.from_numpy(self._exposed_seed[:1]))
        adaptive = request.adaptive_clips()
        guards = self._engine.guards
        guards.follow(request)
        state |= shard_dicts.entry("twinstep.skipped_steps", guards.counters.view("skipped"))
        if self._options.skip_spikes is not None:
            words = guards.counters.words()
            size = FRAMEWORK.numel(words) - (first := INDEX["spikes"])
            state |= shard_dicts.entry(
                "twinstep.spikes", FRAMEWORK.view(words, first, [size]), 0, size
            )
        for position, record in self._state.shown(request).items():
            if id(param := params[position]) not in named:
                raise ValueError(f"the model's sharded_state_dict has no {name_of(param)}")
            span = shards.state.span_of(param)
            state |= shard_dicts.of_parameter(*named[id(param)], record, span, names)
        for param in (params[i] for i in adaptive if id(params[i]) in named):
            if stock_format.is_trained(param):
                norm = guards.clip_states.running_norm(param)
                state |= shard_dicts.entry(f"{named[id(param)][0]}.running_norm", norm, 0, 2)
        shards.state.consolidated = None
        return state

    def _adopt_loaded_extras(self) -> None:
        """Takes over the extras that a load in place has written into a state dict's tags."""
        if (exposed := self._exposed_tags) is None or (now := _extras_in(exposed[0])) == exposed[1]:
            return
        try:
            self._exposed_tags = None  # since `_request` calls this method
            request, tags = self._request(), {i: Tag.read(t.name, t) for i, t in exposed[0].items()}
            extras = with_running_norms(
                next(iter(tags.values())).extras(), tags, len(request.params)
            )
            self._check_extras(extras)
            commit(self._prepare_extras(request, extras))
            exposed = exposed[0], now
        finally:
            self._exposed_tags = exposed

    def _adopt_loaded_powers(self, request: Request) -> None:
        """Finds the counts of steps again, if a load in place has written powers and no tags."""
        if not vars(self).pop("_powers_are_exposed", False):
            return
        request, state = self._state_request(request), self._state
        for position, record in self._records().items():
            live = state.get(request.params[position])
            is_counted = "step" in live and POWER_KEYS[0] not in record  # or else no count fits
            if is_counted and (steps := record["step"].item()) != as_array(live["step"])[COUNT_AT]:
                commit(state.prepare_count(request.wanted(FRAMEWORK, position), steps))

    def _adopt_loaded_seed(self) -> None:
        """A load in place into `sharded_state_dict` may have changed it."""
        if (exposed := self._exposed_seed) is not None and exposed[0] != exposed[1]:
            self._options = dataclasses.replace(self._options, seed=int(exposed[0]))
            exposed[1] = exposed[0]


def _extras_in(tags: Mapping[int, paddle.Tensor]) -> list[bytes]:
    """Returns the words behind the count and its checksum, which the operator does not write."""
    return [tag.numpy()[COUNT_AT + 2 :].tobytes() for tag in tags.values()]


def copy_of(schedule: LRScheduler) -> LRScheduler:
    """One that can be loaded without changing the original, or a schedule inside it."""
    twin = copy.copy(schedule)
    for name, value in vars(schedule).items():
        if isinstance(value, LRScheduler):
            setattr(twin, name, copy_of(value))
    return twin
