"""Loss scaling."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import paddle

from twinstep.core import checks
from twinstep.core.ranks import Axes
from twinstep.core.scale_rule import Rule, Snapshot, checked_scale
from twinstep.core.scaler import LossScaler
from twinstep.paddle.framework import FRAMEWORK
from twinstep.paddle.optimizer_base import parameters_of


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


class GradScaler(LossScaler, paddle.amp.GradScaler):
    """`paddle.amp.GradScaler` with hysteresis, a floor and a ceiling.

    It follows the loss's device, the CPU included, and never disables itself. With FusedAdam and
    FusedAdamW it neither writes the gradients nor waits for the GPU.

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
        credits = _hysteresis(decr_every_n_nan_or_inf, hysteresis, refill)
        rule = Rule(incr_ratio, decr_ratio, incr_every_n_steps, *credits, min_scale, max_scale)
        LossScaler.__init__(
            self, checks.flag("enable", enable), init_loss_scaling, rule, process_group
        )
        self._init_loss_scaling = init_loss_scaling
        self._use_dynamic_loss_scaling = checks.flag(
            "use_dynamic_loss_scaling", use_dynamic_loss_scaling
        )
        self._minimized = False
        self._last_step: Any = None  # the overflow flag, or the fused optimizer that has it

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_last_step": None}

    def _step(self, optimizer: Any, step: Callable[[], Any]) -> Any:
        result = super()._step(optimizer, step)
        if self._enabled and (visit := self._recorded_visit(optimizer)):
            self._last_step = optimizer if hasattr(optimizer, "_engine") else visit.found_inf
        return result

    @property
    def _cache_found_inf(self) -> bool:
        """The stock attribute, which trainers read: whether the last step was skipped. It waits."""
        flag = getattr(self._last_step, "step_skipped", self._last_step)
        return flag is not None and flag.item() > 0

    def _groups_of(self, optimizer: Any) -> Any:
        if not hasattr(optimizer, "_param_groups"):
            raise TypeError(f"expected a Paddle optimizer, got {type(optimizer).__name__}")
        return optimizer._param_groups

    def _parameters_of(self, optimizer: Any) -> list[paddle.Tensor]:
        if getattr(optimizer, "_comm_buffers", None):
            raise NotImplementedError(
                "fleet's comm_overlap and tensor_fusion reduce gradients in buffers that our "
                "GradScaler does not unscale; use paddle.amp.GradScaler there"
            )
        # Under fleet sharding the groups hold one rank's share, but all gradients are reduced.
        listed = [p for p in optimizer._parameter_list if not isinstance(p, dict)]
        params = {id(param): param for param in (*parameters_of(optimizer), *listed)}
        return [param for param in params.values() if not param.stop_gradient]

    def _times(self, output: paddle.Tensor, scale: paddle.Tensor) -> paddle.Tensor:
        dtype = "float64" if output.dtype == paddle.float64 else "float32"
        scale = FRAMEWORK.convert(FRAMEWORK.view(scale, 0, []), dtype, None)
        return FRAMEWORK.convert(output, dtype, None) * scale

    def scale(self, var: Any) -> Any:
        """Multiplies a tensor, or nested lists and tuples of them, by the scale."""
        if self._enabled and not paddle.in_dynamic_mode():
            raise NotImplementedError("twinstep's GradScaler runs in dynamic mode only")
        return self._scaled(var)

    def unscale_(self, optimizer: Any) -> None:
        """Divides the optimizer's gradients by the scale, in place. `step` then does not."""
        self._refuse_replaced_unscale()
        self._unscale_optimizer(optimizer)

    _unscale = unscale_

    def _ranks_apart(self, optimizer: Any) -> Axes:
        """fleet's optimizer, and its distributed_scaler, both mean that all ranks skip together."""
        by_fleet = "_unscale" in vars(self) or hasattr(optimizer, "_hcg")
        return (FRAMEWORK.ranks(None),) if by_fleet else super()._ranks_apart(optimizer)

    def _refuse_replaced_unscale(self) -> None:
        """Wrappers replace `_unscale` with framework arithmetic, which is never called."""
        replaced = vars(self).get("_unscale")
        if replaced is not None and replaced.__module__ != "paddle.distributed.fleet.scaler":
            raise NotImplementedError(
                f"{replaced.__module__} cannot wrap twinstep's GradScaler; give it the stock one"
            )

    def step(self, optimizer: Any) -> None:
        """Steps the optimizer on unscaled gradients, unless one of them is not finite."""
        self._refuse_replaced_unscale()
        self._step(optimizer, lambda: optimizer.step())
        self._minimized = False
        if not self._use_dynamic_loss_scaling:  # as with stock, no update() is needed then
            self._visits = [visit for visit in self._visits if not visit.stepped]

    def update(self) -> None:
        """Ends the iteration, and moves the scale by the rule."""
        if self._use_dynamic_loss_scaling and not (self._minimized and not self._visits):
            self._advance()
        else:
            self._end_iteration()
        self._minimized = False

    def minimize(self, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        """`step` through `optimizer.minimize(*args, **kwargs)`, and then `update`."""
        self._refuse_replaced_unscale()
        result = self._step(optimizer, lambda: optimizer.minimize(*args, **kwargs))
        self.update()
        self._minimized = True
        return result or (None, None)

    @property
    def _enable(self) -> bool:
        return self._enabled

    @property
    def _scale(self) -> paddle.Tensor:
        """The stock attribute, which trainers read."""
        if self._waiting is not None:
            return paddle.to_tensor([self.get_scale()], "float32")
        self._scale_seen = True
        return self._scale_cell

    def is_enable(self) -> bool:
        return self._enabled

    def is_use_dynamic_loss_scaling(self) -> bool:
        return self._enabled and self._use_dynamic_loss_scaling

    def get_init_loss_scaling(self) -> float:
        return self._init_loss_scaling if self._enabled else 1.0

    def set_init_loss_scaling(self, new_init_loss_scaling: float) -> None:
        """As with stock, this sets the current scale too."""
        self._set_scale(checked_scale("init_loss_scaling", new_init_loss_scaling))
        self._init_loss_scaling = new_init_loss_scaling

    def get_incr_ratio(self) -> float:
        return self._rule.growth_factor

    def set_incr_ratio(self, new_incr_ratio: float) -> None:
        self._set_rule(growth_factor=new_incr_ratio)

    def get_decr_ratio(self) -> float:
        return self._rule.backoff_factor

    def set_decr_ratio(self, new_decr_ratio: float) -> None:
        self._set_rule(backoff_factor=new_decr_ratio)

    def get_incr_every_n_steps(self) -> int:
        return self._rule.growth_interval

    def set_incr_every_n_steps(self, new_incr_every_n_steps: int) -> None:
        self._set_rule(growth_interval=new_incr_every_n_steps)

    def get_decr_every_n_nan_or_inf(self) -> int:
        return self._rule.hysteresis

    def set_decr_every_n_nan_or_inf(self, new_decr_every_n_nan_or_inf: int) -> None:
        self._set_rule(hysteresis=new_decr_every_n_nan_or_inf, refill="backoff")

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
        self._load(state_dict)
        if self._enabled:
            self._use_dynamic_loss_scaling = bool(state_dict.get("use_dynamic_loss_scaling", True))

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
