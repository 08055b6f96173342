"""Loss scaling."""

from collections.abc import Callable, Mapping
from functools import partial
from types import MethodType
from typing import Any

import numpy as np
import paddle
from paddle.amp.grad_scaler import OptimizerState
from typing_extensions import override

from twinstep.core import atomic, checks
from twinstep.core.atomic import Action
from twinstep.core.framework.ranks import Axes
from twinstep.core.scaler.attributes import (
    ProgressView,
    StockMember,
    fixed_method,
    optimizer_states,
    refuse_overrides,
    refused_attribute,
    rule_attribute,
    stage_of,
)
from twinstep.core.scaler.protocol import LossScaler, Optimizer, Progress
from twinstep.core.scaler.rule import ScaleRule, Snapshot, checked_scale
from twinstep.core.scaler.state import CLEAN_STEPS, CREDITS_SPENT, VERDICT, EditableCopy
from twinstep.core.step.request import Scaling
from twinstep.paddle import fleet, stock
from twinstep.paddle.auto_parallel import steps, wrappers
from twinstep.paddle.framework import FRAMEWORK, named_place
from twinstep.paddle.optimizer.groups import parameters_of
from twinstep.paddle.to_static import runs_eagerly

_SCRATCH = "it is scratch memory of the stock unscale; use _found_inf"


class _Scale(EditableCopy):
    """Stock binds a new tensor to `_scale` when the scale moves, so a kept one keeps its value."""

    def __init__(self, cell: paddle.Tensor) -> None:
        self._cell = cell
        self.tensor, self._as_exposed = FRAMEWORK.copy(cell), FRAMEWORK.copy(cell)

    def exchange(self) -> None:
        with FRAMEWORK.working_on(self._cell.place):
            scale = paddle.where(self.tensor != self._as_exposed, self.tensor, self._cell)
        for target in (self._cell, self.tensor, self._as_exposed):
            FRAMEWORK.assign(target, scale)


class _OptimizerState(ProgressView):
    keys_shown = ("state",)

    @property
    def state(self) -> OptimizerState:
        return OptimizerState(stage_of(self.entry))

    @state.setter
    def state(self, state: OptimizerState) -> None:
        self.set_stage(state.value)
        self.scaler._latest = self.entry
        self.entry.flags = self.entry.flags or self.scaler._early_flags


def _hysteresis(every_n: int | None, hysteresis: int | None, refill: str | None) -> tuple[int, str]:
    if every_n is None:
        return 1 if hysteresis is None else hysteresis, "clean" if refill is None else refill
    every_n = checks.whole_number("decr_every_n_nan_or_inf", every_n, 1)
    if hysteresis not in (None, every_n) or refill not in (None, "backoff"):
        raise ValueError(
            f"decr_every_n_nan_or_inf={every_n} means hysteresis={every_n}, refill='backoff', "
            f"which disagrees with hysteresis={hysteresis}, refill={refill!r}"
        )
    return every_n, "backoff"


class GradScaler(LossScaler, stock.GradScaler):
    """`paddle.amp.GradScaler` with hysteresis, a floor and a ceiling.

    It follows the loss's device, the CPU included, and never disables itself. With our
    optimizers it neither writes the gradients nor waits for the GPU.

    >>> weight = paddle.create_parameter([1], "float32")
    >>> weight.set_value(paddle.ones([1]))
    >>> optimizer, scaler = paddle.optimizer.SGD(0.25, [weight]), GradScaler(hysteresis=2)
    >>> scaler.scale(weight.sum()).backward()
    >>> scaler.step(optimizer)
    >>> scaler.update()
    >>> weight.item(), scaler.get_scale()
    (0.75, 65536.0)
    """

    _fw = FRAMEWORK
    _spelling = {  # noqa: RUF012
        "enabled": "enable",
        "scale": "init_loss_scaling",
        "growth_factor": "incr_ratio",
        "backoff_factor": "decr_ratio",
        "growth_interval": "incr_every_n_steps",
    }
    _optimizer_types = (paddle.optimizer.Optimizer, *fleet.WRAPPERS)
    _by_fleet = False  # whether fleet's distributed_scaler has been applied
    _latest: Progress | None = None  # the last that was unscaled or stepped
    _last_step: Progress | bool | None = None  # a bool if the program has assigned _cache_found_inf
    _flag_assigned = False  # whether the next update goes by that bool
    _early_flags: dict[Any, paddle.Tensor] | None = None  # a _found_inf assigned before an unscale

    def __init__(
        self,
        enable: bool = True,
        init_loss_scaling: float = 2.0**16,
        incr_ratio: float = 2.0,
        decr_ratio: float = 0.5,
        incr_every_n_steps: int = 2000,
        decr_every_n_nan_or_inf: int | None = None,
        use_dynamic_loss_scaling: bool = True,
        *,
        hysteresis: int | None = None,
        refill: str | None = None,
        min_scale: float = 2.0**-14,
        max_scale: float | None = None,
        process_group: Any = None,
    ) -> None:
        refuse_overrides(self, GradScaler)
        credits = _hysteresis(decr_every_n_nan_or_inf, hysteresis, refill)
        rule = ScaleRule(incr_ratio, decr_ratio, incr_every_n_steps, *credits, min_scale, max_scale)
        LossScaler.__init__(
            self, checks.flag("enable", enable), init_loss_scaling, rule, process_group
        )
        self._init_loss_scaling = init_loss_scaling
        self._use_dynamic_loss_scaling = checks.flag(
            "use_dynamic_loss_scaling", use_dynamic_loss_scaling
        )

    def __getstate__(self) -> dict[str, Any]:
        of_iteration = "_latest", "_last_step", "_early_flags", "_flag_assigned"
        return {k: v for k, v in super().__getstate__().items() if k not in of_iteration}

    def _groups_of(self, optimizer: Optimizer) -> object:
        try:
            return optimizer._param_groups
        except AttributeError:
            kind = type(optimizer).__name__
            raise TypeError(f"expected a Paddle optimizer, got {kind}") from None

    def _parameters_of(self, optimizer: Any) -> list[paddle.Tensor]:
        if getattr(optimizer, "_comm_buffers", None):
            raise NotImplementedError(
                "fleet's comm_overlap and tensor_fusion reduce gradients in buffers that our "
                "GradScaler does not unscale; use paddle.amp.GradScaler there"
            )
        # Under fleet sharding the groups hold one rank's share, but all gradients are reduced.
        listed = [p for p in optimizer._parameter_list if not isinstance(p, dict)]
        # With split_param that share is slices, which have the names of the listed ones.
        whole = {param.name for param in listed}
        ids = set(map(id, listed))
        share = [p for p in parameters_of(optimizer) if id(p) in ids or p.name not in whole]
        params = {id(param): param for param in (*share, *listed)}
        return [param for param in params.values() if not param.stop_gradient]

    def _times(self, output: paddle.Tensor, scale: paddle.Tensor) -> paddle.Tensor:
        dtype = "float64" if output.dtype == paddle.float64 else "float32"
        scale = FRAMEWORK.convert(FRAMEWORK.view(scale, 0, []), dtype, None)
        with FRAMEWORK.working_on(output.place):
            return FRAMEWORK.convert(output, dtype, None) * scale

    def _mp_groups_of(self, optimizer: Optimizer) -> Axes:
        """fleet's optimizer, and its distributed_scaler, both mean that all ranks skip together."""
        if self._by_fleet or any(isinstance(o, fleet.OPTIMIZERS) for o in self._layers(optimizer)):
            return (FRAMEWORK.ranks(None),)
        return super()._mp_groups_of(optimizer)

    def _may_lack_a_loss(self, optimizer: Optimizer) -> bool:
        """Stock needs no declaration of the stages, so neither do we."""
        return FRAMEWORK.has_ranks()

    @override
    @runs_eagerly
    def scale(self, var: Any) -> Any:
        """Multiplies a tensor, or nested lists and tuples of them, by the scale."""
        if self._enabled and not paddle.in_dynamic_mode():
            raise NotImplementedError(
                "twinstep's GradScaler runs in dynamic mode only. In a static program, our "
                "optimizers work with paddle.amp.GradScaler."
            )
        if FRAMEWORK.is_tensor(var) and not var._is_initialized():  # another stage's loss
            self._scale_seen = True
            return var
        return self._scaled(var)

    @override
    @runs_eagerly
    def unscale_(self, optimizer: Any) -> None:
        """Divides the optimizer's gradients by the scale, in place. `step` then does not."""
        self._unscale_and_note(optimizer)

    def _unscale_and_note(self, optimizer: Optimizer) -> None:
        self._unscale_optimizer(optimizer)
        if self._enabled:
            self._latest, self._early_flags = self._entry_of(optimizer), None

    def _step_through(self, optimizer: Optimizer, step: Callable[..., Any]) -> Any:
        if not self._enabled:
            return step()
        plain = self._plain_entry(optimizer)
        entry = plain or self._entry_to_step(optimizer)
        self._latest, self._last_step, self._early_flags = entry, entry, None
        self._flag_assigned = False
        if plain:
            scaling = Scaling(self._scale_cell, None, self._verdict)
            return self._step_once(entry, partial(step, _scaling=scaling))
        result = self._step(optimizer, entry, step)
        if not entry.fused_step:  # We may have left out the step that would have freed them.
            steps.free_main_gradients(optimizer, self._parameters_of(optimizer))
        return result

    @override
    @runs_eagerly
    def step(self, optimizer: Any) -> None:
        """Steps the optimizer on unscaled gradients, unless one of them is not finite."""
        if isinstance(optimizer, wrappers.Wrapper):
            optimizer = wrappers.unwrapped(optimizer)
        self._step_through(optimizer, optimizer.step)
        if not self._use_dynamic_loss_scaling:  # As with stock, no update() is needed then.
            self._forget([entry for entry in self._progress if entry.stepped])

    @override
    @runs_eagerly
    def update(self) -> None:
        """Ends the iteration, and moves the scale by the rule. Without a step it does nothing."""
        self._finish_iteration()

    def _finish_iteration(self) -> None:
        if not (self._enabled and self._use_dynamic_loss_scaling and self._waiting is None):
            self._end_iteration()
        elif self._flag_assigned:
            self._move_by_assigned_flag()
        else:
            self._move_scale()

    @override
    @runs_eagerly
    def minimize(self, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        """`step` through `optimizer.minimize(*args, **kwargs)`, and then `update`."""
        optimizer = wrappers.unwrapped(optimizer)
        result = self._step_through(optimizer, partial(optimizer.minimize, *args, **kwargs))
        self._finish_iteration()
        return result or (None, None)

    # Stock's underscored methods and attributes, which trainers and fleet use.

    def _replace_unscale(self, method: Any) -> None:
        """Wrappers replace `_unscale` with framework arithmetic, which we never call."""
        if method == self._unscale_and_note:
            return
        function = method.__func__ if isinstance(method, MethodType) else method
        if wrappers.is_shard_scalers_unscale(function):
            return
        if not fleet.is_its_unscale(function):
            name = getattr(function, "__qualname__", type(function).__name__).partition(".<")[0]
            raise NotImplementedError(
                f"{name} replaces _unscale, so it cannot wrap twinstep's GradScaler; give it the "
                "stock one"
            )
        self._by_fleet = True

    @fixed_method
    def _update(self) -> None:
        """Moves the scale by the last step, or by the `_cache_found_inf` that was assigned."""
        if self._enabled and self._last_step is None:
            raise RuntimeError("_update() needs a step(), or a value in _cache_found_inf")
        if self._enabled:
            self._move_by_assigned_flag() if self._flag_assigned else self._move_scale()

    def _place_as_stock(self) -> None:
        self._place(named_place(None))

    def _get_scale_tensor(self) -> paddle.Tensor | None:
        if not self._enabled:
            return None
        atomic.settle()
        self._place_as_stock()
        self._scale_seen = True
        if not isinstance(self._exposed, _Scale):
            self._exposed = _Scale(self._scale_cell)
        self._exposed.exchange()
        return self._exposed.tensor

    def _commit(self, *actions: Action) -> None:
        super()._commit(*actions, self._take_back_scale)

    def _take_back_scale(self) -> None:
        self._exposed = None

    def _flags_of(self, entry: Progress | None) -> dict[Any, paddle.Tensor]:
        if entry is not None and entry.flags:
            return entry.flags
        found = None if entry is None else self._known_overflow(entry, "_found_inf")
        if found is None:
            return {None: paddle.zeros([1], "bool")}
        assert entry is not None
        with FRAMEWORK.working_on(FRAMEWORK.device(found)):
            entry.flags = {None: FRAMEWORK.convert(found, "float64", None).reshape([1]) > 0}
        return entry.flags

    def _get_found_inf(self) -> paddle.Tensor:
        """An edit of this flag, such as an all-reduce, holds for the step and the update."""
        return (self._early_flags or self._flags_of(self._latest))[None]

    def _set_found_inf(self, flag: paddle.Tensor | bool | int) -> None:
        is_tensor = FRAMEWORK.is_tensor(flag)
        flags: Any = {None: flag if is_tensor else paddle.full([1], bool(flag), "bool")}
        if self._latest in self._progress and not self._latest.stepped:
            self._latest.flags = flags
        else:
            self._early_flags = flags

    def _get_skipped(self) -> bool:
        """Whether the last step was skipped. It waits."""
        entry = self._last_step
        if not isinstance(entry, Progress):
            return bool(entry)
        flag = entry.optimizer._overflowed if entry.fused_step else self._overflow(entry)
        return flag is not None and flag.item() > 0

    def _set_skipped(self, flag: paddle.Tensor | bool | None) -> None:
        """As with stock, the next update goes by this alone, unless a step comes first."""
        self._place_as_stock()
        self._last_step, self._flag_assigned = bool(flag), True

    def _move_by_assigned_flag(self) -> None:
        self._end_iteration()
        self._prepare_write(VERDICT, [self._get_skipped()])()
        self._move_scale(self._prepare_attributes(_flag_assigned=False))

    def _prepare_restore(self, snapshot: Snapshot) -> list[Action]:
        initial = self._prepare_attributes(_init_loss_scaling=snapshot.scale)
        return [self._take_back_scale, *super()._prepare_restore(snapshot), initial]

    _unscale: Any = StockMember(lambda self: self._unscale_and_note, _replace_unscale)
    _enable: Any = StockMember(
        lambda self: self._enabled, lambda self, value: setattr(self, "_enabled", bool(value))
    )
    _scale: Any = StockMember(
        _get_scale_tensor, lambda self, scale: self._commit(self._prepare_scale(scale))
    )
    _found_inf: Any = StockMember(_get_found_inf, _set_found_inf)
    _cache_found_inf: Any = StockMember(_get_skipped, _set_skipped)
    _incr_count: Any = StockMember(
        lambda self: self._snapshot().clean_steps,
        lambda self, count: self._set_count(CLEAN_STEPS, "_incr_count", count),
    )
    _decr_count: Any = StockMember(
        lambda self: self._snapshot().credits_spent % self._rule.hysteresis,
        lambda self, count: self._set_count(CREDITS_SPENT, "_decr_count", count),
    )
    _incr_ratio = rule_attribute("growth_factor")
    _decr_ratio = rule_attribute("backoff_factor")
    _incr_every_n_steps = rule_attribute("growth_interval")
    _decr_every_n_nan_or_inf: Any = StockMember(
        lambda self: self._rule.hysteresis,
        lambda self, count: self._set_rule(hysteresis=count, refill="backoff"),
    )
    _optimizer_states = optimizer_states("_optimizer_states", _OptimizerState)
    _temp_found_inf_value_false = refused_attribute("_temp_found_inf_value_false", _SCRATCH)
    _temp_found_inf_fp16 = refused_attribute("_temp_found_inf_fp16", _SCRATCH)
    _temp_found_inf_bf16 = refused_attribute("_temp_found_inf_bf16", _SCRATCH)
    _temp_found_inf_fp32 = refused_attribute("_temp_found_inf_fp32", _SCRATCH)

    def is_use_dynamic_loss_scaling(self) -> bool:
        return self._enabled and self._use_dynamic_loss_scaling

    def get_init_loss_scaling(self) -> float:
        return self._init_loss_scaling if self._enabled else 1.0

    def set_init_loss_scaling(self, new_init_loss_scaling: float) -> None:
        """As with stock, this sets the current scale too."""
        scale = checked_scale("init_loss_scaling", new_init_loss_scaling)
        initial = self._prepare_attributes(_init_loss_scaling=new_init_loss_scaling)
        self._commit(self._prepare_scale(scale), initial)

    def set_incr_ratio(self, new_incr_ratio: float) -> None:
        self._set_rule(growth_factor=checks.real("incr_ratio", new_incr_ratio, "()", 1))

    def set_decr_ratio(self, new_decr_ratio: float) -> None:
        self._set_rule(backoff_factor=checks.real("decr_ratio", new_decr_ratio, "()", 0, 1))

    def state_dict(self) -> dict[str, Any]:
        """The stock keys, and the rest under "twinstep"."""
        if not self._enabled:
            return {}
        state = self._snapshot()
        return {
            "scale": np.array([state.scale], np.float32),
            "incr_ratio": state.rule.growth_factor,
            "decr_ratio": state.rule.backoff_factor,
            "incr_every_n_steps": state.rule.growth_interval,
            "decr_every_n_nan_or_inf": state.rule.hysteresis,
            "incr_count": state.clean_steps,
            # Stock backs off when its count equals N, so it must never start from N.
            "decr_count": min(state.credits_spent, state.rule.hysteresis - 1),
            "use_dynamic_loss_scaling": self._use_dynamic_loss_scaling,
            "twinstep": self._extras(state),
        }

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Takes the stock scaler's state too, and then keeps its own floor and ceiling."""
        if actions := self._prepare_load(state_dict):
            dynamic = bool(state_dict.get("use_dynamic_loss_scaling", True))
            self._commit(*actions, self._prepare_attributes(_use_dynamic_loss_scaling=dynamic))

    def _read_state(self, state: Mapping[str, Any]) -> Snapshot:
        rule = self._rule_with_extras(
            state.get("twinstep"),
            growth_factor=state["incr_ratio"],
            backoff_factor=state["decr_ratio"],
            growth_interval=state["incr_every_n_steps"],
            hysteresis=state["decr_every_n_nan_or_inf"],
            refill="backoff",
        )
        scale = np.asarray(FRAMEWORK.number("scale", state["scale"])).item()
        return Snapshot(rule, scale, state["incr_count"], state["decr_count"])
