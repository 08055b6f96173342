"""What our optimizers add to the stock ones' interface, whatever their framework and rule."""

import dataclasses
from abc import abstractmethod
from collections.abc import Callable, Collection, Container, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, ClassVar, NamedTuple

import numpy as np

from twinstep import _core
from twinstep.core import checks
from twinstep.core.atomic import Action, commit, settle
from twinstep.core.framework.base import Framework
from twinstep.core.framework.ranks import Alone, Axes, Facts, Ranks
from twinstep.core.framework.tensors import Tensor
from twinstep.core.gradients.find import Grads, first_positions
from twinstep.core.gradients.placement import declared
from twinstep.core.spikes import SpikeRule
from twinstep.core.step.engine import Engine, OtherClip
from twinstep.core.step.guards.saved import SavedGuards
from twinstep.core.step.options import OPTION_NAMES, Options
from twinstep.core.step.request import Request
from twinstep.core.step.rules import UNNAMED_RULE, UpdateRule, check_rule
from twinstep.core.step.state import Record
from twinstep.core.zero.hooks import Hooks
from twinstep.core.zero.options import Sharding
from twinstep.core.zero.shards import Shards

# Version 3 has the guards' state. An optimizer without a guard saves version 2.
STATE_VERSION, UNGUARDED_VERSION = 3, 2


class Keywords(NamedTuple):
    """The keyword arguments that every one of our optimizers has, as the program gave them."""

    master_weights: bool | str | None
    moment_dtype: object
    skip_nonfinite: bool | None
    capturable: bool
    seed: int
    process_group: object
    sharding: Sharding | None
    offload_state: bool
    skip_spikes: SpikeRule | None

    @classmethod
    def among(cls, arguments: Mapping[str, Any]) -> "Keywords":
        """Picks them from all arguments of a constructor."""
        return cls._make(arguments[name] for name in cls._fields)


def refuse_overrides(
    kind: type, known: Container[type], hooks: Collection[str], remedy: str
) -> None:
    """Refuses a class that overrides one of the `hooks`, which only the stock step calls. The
    `known` classes, stock's and ours, may define them."""
    for owner in kind.__mro__:
        for name in () if owner in known else hooks:
            if name in vars(owner):
                raise TypeError(
                    f"{owner.__name__} overrides {name}, which the fused step never calls. {remedy}"
                )


class FusedOptimizer:
    """The base of all our optimizers: their reports, their saved state and their sharding.

    It has no metaclass, since trainers derive classes from optimizers with `type`. So only mypy
    refuses a subclass that lacks an abstract method.
    """

    _fw: ClassVar[Framework]
    _update_rule: ClassVar[UpdateRule]
    _sharding_hooks: ClassVar[Hooks]

    # No defaults on the class: Lightning's wrappers inherit it, and forward what they lack.
    _engine: Engine
    _options: Options
    _apart: Axes  # from process_group=
    _shards: Shards | None

    @abstractmethod
    def _start_engine(self) -> None:
        """Makes the engine, and all else that a copy of the optimizer does not share."""

    @abstractmethod
    def _request(self) -> Request:
        """Returns the parameters and settings, as the framework's optimizer holds them now."""

    @abstractmethod
    def _other_clip(self, request: Request) -> OtherClip | None:
        """Returns a function that calls the clips which cannot be fused, if there are any."""

    @abstractmethod
    def _gradients(self, request: Request) -> Grads:
        """Returns the gradients that `step` would take."""

    @abstractmethod
    def _shows_gradients(self) -> bool:
        """Whether `step` runs other code too, which expects unscaled gradients."""

    @abstractmethod
    def _adopt_edited_state(self, request: Request) -> None:
        """Takes over what the program has changed in the state that it can see."""

    @abstractmethod
    def _state_changed(self) -> None:
        """Is called when state has been loaded. It must only assign, as an action does."""

    @contextmanager
    def _constructor(self, keywords: Keywords) -> Iterator[None]:
        """Goes around the rest of a constructor. If one rank's fails, all sharded ranks raise."""
        fw, sharding = self._fw, keywords.sharding
        if not isinstance(sharding, Sharding | None):
            raise TypeError(f"sharding must be a twinstep Sharding, got {type(sharding).__name__}")
        self._shards = None
        with (Alone(fw) if sharding is None else fw.ranks(sharding.process_group)).jointly():
            self._options = Options.parse(fw, *(getattr(keywords, name) for name in OPTION_NAMES))
            self._apart = declared(fw, keywords.process_group)
            yield
            if sharding is not None:
                self._shards = Shards(self, sharding, self._sharding_hooks)
                self._shards.start()

    @property
    def shards(self) -> Shards | None:
        """What an optimizer that was built with `sharding=` adds, or else None."""
        return self._shards

    def _watch_scaler(self, facts: Callable[[], Facts], edits: object) -> None:
        """The scaler announces itself, so that a step over several ranks can compare it."""
        self._engine.stages.watch(facts, edits)
        if self._shards is not None:
            self._shards.comparison.watch(facts, edits)

    # Reports.

    @property
    def grad_norm(self) -> Tensor | None:
        """The L2 norm of the last step's gradients, unscaled and before clipping, as a 0-d tensor.

        It is not finite if that step overflowed. It is None before the first step, and when nothing
        makes the step measure: a clip, a scaler, `skip_spikes` or `skip_nonfinite=True`.
        """
        fw, results = self._fw, self._engine.results
        return None if results is None else fw.copy(fw.view(results.norms, 0, []))

    @property
    def step_skipped(self) -> Tensor:
        """Whether the last step was skipped, as a 0-d bool tensor."""
        return self._fw.convert(self._engine.counter("outcome"), "bool", None)

    @property
    def _overflowed(self) -> Tensor:
        """The same, but false for a spike."""
        outcome: Any = self._engine.counter("outcome")
        with self._fw.working_on(self._fw.device(outcome)):
            return outcome == _core.OVERFLOW

    @property
    def skipped_steps(self) -> Tensor:
        """How many steps have been skipped, for any reason, as a 0-d int64 tensor."""
        return self._fw.copy(self._engine.counter("skipped"))

    @property
    def skipped_spikes(self) -> Tensor:
        """How many of those were spikes. The others had gradients that were not finite."""
        return self._fw.copy(self._engine.counter("spikes"))

    def grad_norms(self) -> Tensor | None:
        """Like `grad_norm`, for each parameter in order; 0 where there was no gradient."""
        fw, results = self._fw, self._engine.results
        if results is None:
            return None
        return fw.copy(fw.view(results.norms, results.scopes, [len(results.params)]))

    def nonfinite_parameters(self) -> list[Tensor]:
        """The parameters whose gradients were not finite in the last step. This waits for a GPU."""
        fw, results = self._fw, self._engine.results
        fw.refuse_capture("nonfinite_parameters()")
        if results is None:
            found = self._engine.clips_before.nonfinite_ids(fw)
            params = {id(param): param for param in self._request().params}
            return [param for key, param in params.items() if key in found]
        norms = fw.to_numpy(results.norms)[results.scopes :]
        return [results.params[i] for i in np.flatnonzero(~np.isfinite(norms))]

    def named_grad_norms(self, model: Any) -> dict[str, Tensor]:
        """`grad_norms()` by the model's names, as 0-d tensors. It is empty where that is None."""
        names, norms, results = self._names_in(model), self.grad_norms(), self._engine.results
        if norms is None or results is None:
            return {}
        position_of = first_positions(map(id, results.params))
        return {
            name: self._fw.view(norms, position_of[key], [])
            for key, name in names.items()
            if key in position_of
        }

    def nonfinite_names(self, model: Any) -> list[str]:
        """`nonfinite_parameters()` by the model's names. One that it lacks gets its position."""
        names, request = self._names_in(model), self._request()
        position_of = first_positions(map(id, request.params))
        found = map(id, self.nonfinite_parameters())
        return [names.get(key) or f"parameter {position_of.get(key)}" for key in found]

    def _names_in(self, model: Any) -> dict[int, str]:
        """By id of the parameter. A tied one has the first of its names."""
        if not hasattr(model, "named_parameters"):
            raise TypeError(f"expected a model, got {type(model).__name__}")
        names = {id(param): name for name, param in model.named_parameters()}
        if names.keys().isdisjoint(map(id, self._request().params)):
            raise ValueError("this model has none of the optimizer's parameters")
        return names

    def sync_hyperparameters(self) -> None:
        """Makes replays of a captured step use the current settings. It does not wait."""
        self._fw.refuse_capture("sync_hyperparameters(), which belongs between replays,")
        self._engine.graphs.refuse_if_outdated(self._request())
        self._write_settings()

    def _write_settings(self) -> None:
        with self._fw.no_grad():
            self._engine.write_settings(self._request())

    # State.

    def _state_request(self, request: Request) -> Request:
        """Adds the parts of the parameters that this rank has state for."""
        if self._shards is None:
            return request.over_ranks(self._fw)
        return self._shards.state_request(request)

    def _checkpoint_ranks(self) -> Ranks:
        """Returns the ranks that save and load together."""
        return Alone(self._fw) if self._shards is None else self._shards.idle_ranks()

    def _checkpoint_records(self) -> Mapping[int, Record]:
        return self._records() if self._shards is None else self._shards.state.gatherable()

    def _saved_records(self) -> Mapping[int, Record]:
        """Returns the records for a state dict."""
        records = self._records() if self._shards is None else self._shards.state.to_save()
        return self._lent(records)

    def _lent(self, records: Mapping[int, Record]) -> dict[int, Record]:
        """Returns the records with tensors, which a program may write until the next step."""
        lend = self._engine.lend
        return {i: {key: lend(array) for key, array in r.items()} for i, r in records.items()}

    def _records(self) -> dict[int, Record]:
        """Views of the live state, by position. A parameter that is listed twice comes once."""
        self._fw.refuse_capture("saving state")
        settle()
        self._adopt_edited_state(request := self._request())
        return self._live_records(request)

    def _live_records(self, request: Request) -> dict[int, Record]:
        by_param = dict(self._engine.store.by_param)
        found = ((i, by_param.pop(id(param), None)) for i, param in enumerate(request.params))
        return {position: held.views for position, held in found if held is not None}

    def _extras(self) -> dict[str, Any]:
        """The state that belongs to no parameter."""
        extras = {
            "version": UNGUARDED_VERSION,
            "rule": self._update_rule.name,
            "skipped_steps": int(self.skipped_steps.item()),
            "seed": self._options.seed,
        }
        if (guards := self._engine.saved_guards(self._request())) is not None:
            extras |= {"version": STATE_VERSION, "guards": guards._asdict()}
        return extras if self._shards is None else extras | self._shards.state.extras()

    def _check_extras(self, extras: Mapping[str, Any] | None) -> None:
        if extras is not None:
            checks.format_version("this optimizer state", extras.get("version"), STATE_VERSION)
            check_rule(self._update_rule, extras.get("rule", UNNAMED_RULE.name))

    def _prepare_load(
        self, request: Request, records: Mapping[int, Record], extras: Mapping[str, Any] | None
    ) -> Action:
        """Checks and allocates all, and returns the action that loads. Stock has no extras.

        For a sharded optimizer it is a collective, and the caller runs it `jointly`.
        """
        self._check_extras(extras)
        if self._shards is None:
            return self._prepare_own_load(request, records, extras)
        return self._shards.prepare_load(request, records, extras)

    def _prepare_own_load(
        self, request: Request, records: Mapping[int, Record], extras: Mapping[str, Any] | None
    ) -> Action:
        """The same, for records of exactly what this rank holds."""
        skipped, seed = 0, self._options.seed
        if extras is not None:
            if extras.get("shard") is not None:
                raise ValueError(
                    f"this state dict is one shard ({extras['shard']}), and loads only there. Call "
                    "consolidate_state_dict() before state_dict(), or use save_checkpoint."
                )
            skipped = checks.whole_number("skipped_steps", extras.get("skipped_steps"))
            seed = checks.whole_number("seed", extras.get("seed"), 0, 2**63 - 1)
        guards = SavedGuards.checked((extras or {}).get("guards"), len(request.params))
        request = self._state_request(request)
        load_records = self._engine.prepare_load(request, records, skipped, guards)
        options = dataclasses.replace(self._options, seed=seed)

        def load() -> None:
            load_records()
            self._options = options
            self._state_changed()
            if options.capturable:
                self._write_settings()

        return load

    def _without_engine(self, state: dict[str, Any]) -> dict[str, Any]:
        """Is for `__getstate__`, since the engine's addresses mean nothing in a copy."""
        if self._shards is not None:
            raise TypeError(
                f"a sharded {type(self).__name__} cannot be pickled or copied; use its state_dict()"
            )
        saved = self._fw, self._lent(self._records()), self._extras()
        return state | {"_engine": saved, "_options": self._options, "_apart": self._apart}

    def _revive_engine(self) -> None:
        """Is for `__setstate__`."""
        _, records, extras = vars(self)["_engine"]
        self._shards = None
        self._start_engine()
        commit(self._prepare_load(self._request(), records, extras))
