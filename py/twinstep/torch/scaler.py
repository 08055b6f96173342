"""Loss scaling."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch

from twinstep.core import checks
from twinstep.core.scale_rule import Rule, Snapshot
from twinstep.core.scaler import LossScaler
from twinstep.torch.framework import FRAMEWORK


class GradScaler(LossScaler, torch.amp.GradScaler):
    """`torch.amp.GradScaler` with hysteresis, a floor and a ceiling.

    It follows the loss's device, whatever `device` says. With FusedAdam and FusedAdamW it neither
    writes the gradients nor waits for the GPU.

    >>> weight = torch.ones(1, requires_grad=True)
    >>> optimizer, scaler = torch.optim.SGD([weight], lr=0.25), GradScaler(hysteresis=2)
    >>> scaler.scale(weight.sum()).backward()
    >>> scaler.step(optimizer)
    >>> scaler.update()
    >>> weight.item(), scaler.get_scale()
    (0.75, 65536.0)
    """

    _fw = FRAMEWORK
    _spelling = {"scale": "init_scale", "enabled": "enabled"}  # noqa: RUF012

    def __init__(
        self,
        device: str | torch.device = "cuda",
        init_scale: float = 2.0**16,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
        enabled: bool = True,
        *,
        hysteresis: int | None = None,
        refill: str | None = None,
        min_scale: float = 2.0**-14,
        max_scale: float | None = None,
        process_group: Any = None,
    ) -> None:
        if not isinstance(device, str | torch.device):
            raise TypeError(f"device must be 'cuda' or 'cpu', got {device!r}")
        checks.choice("device", str(device).partition(":")[0], ("cuda", "cpu"))
        rule = Rule(
            growth_factor,
            backoff_factor,
            growth_interval,
            1 if hysteresis is None else hysteresis,
            "clean" if refill is None else refill,
            min_scale,
            max_scale,
        )
        LossScaler.__init__(self, checks.flag("enabled", enabled), init_scale, rule, process_group)

    def _groups_of(self, optimizer: Any) -> Any:
        if not hasattr(optimizer, "param_groups"):
            raise TypeError(f"expected a torch optimizer, got {type(optimizer).__name__}")
        return optimizer.param_groups

    def _parameters_of(self, optimizer: Any) -> list[torch.Tensor]:
        return [param for group in optimizer.param_groups for param in group["params"]]

    def _times(self, output: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
        return output * scale[0]

    @torch.compiler.disable
    def scale(self, outputs: Any) -> Any:
        """Multiplies a tensor, or nested lists and tuples of them, by the scale."""
        return self._scaled(outputs)

    @torch.compiler.disable
    def unscale_(self, optimizer: Any) -> None:
        """Divides the optimizer's gradients by the scale, in place. `step` then does not."""
        self._unscale_optimizer(optimizer)

    @torch.compiler.disable
    def step(self, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        """Steps the optimizer on unscaled gradients, unless one of them is not finite."""
        if self._enabled and any(map(callable, (*args, kwargs.get("closure")))):
            raise RuntimeError("a closure cannot be used with an enabled GradScaler")
        return self._step(optimizer, lambda: optimizer.step(*args, **kwargs))

    @torch.compiler.disable
    def update(self, new_scale: float | torch.Tensor | None = None) -> None:
        """Ends the iteration. The scale moves by the rule, or to `new_scale`."""
        self._advance(new_scale)

    @property
    def _scale(self) -> torch.Tensor | None:
        """The stock attribute, which trainers read."""
        self._scale_seen = True
        return self._scale_cell[0] if self._waiting is None else None

    def _get_growth_tracker(self) -> int:
        return self._snapshot().clean_steps

    def is_enabled(self) -> bool:
        return self._enabled

    def get_growth_factor(self) -> float:
        return self._rule.growth_factor

    def set_growth_factor(self, new_factor: float) -> None:
        self._set_rule(growth_factor=new_factor)

    def get_backoff_factor(self) -> float:
        return self._rule.backoff_factor

    def set_backoff_factor(self, new_factor: float) -> None:
        self._set_rule(backoff_factor=new_factor)

    def get_growth_interval(self) -> int:
        return self._rule.growth_interval

    def set_growth_interval(self, new_interval: int) -> None:
        self._set_rule(growth_interval=new_interval)

    def state_dict(self) -> dict[str, Any]:
        """The stock keys, and the rest under "twinstep"."""
        if not self._enabled:
            return {}
        state = self._snapshot()
        extras = {"hysteresis": state.rule.hysteresis, "credits_spent": state.credits_spent}
        return {
            "scale": state.scale,
            "growth_factor": state.rule.growth_factor,
            "backoff_factor": state.rule.backoff_factor,
            "growth_interval": state.rule.growth_interval,
            "_growth_tracker": state.clean_steps,
            "twinstep": self._extras(state) | extras,
        }

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Takes the stock scaler's state too, and then keeps its own hysteresis and limits."""
        self._load(state_dict)

    def _read_state(self, state: Mapping[str, Any]) -> Snapshot:
        stock = {key: state[key] for key in ("growth_factor", "backoff_factor", "growth_interval")}
        extras, spent = state.get("twinstep"), 0
        rule = self._rule_with_extras(extras, **stock)
        if extras is not None:
            rule = dataclasses.replace(rule, hysteresis=extras["hysteresis"])
            spent = extras["credits_spent"]
        return Snapshot(
            rule, FRAMEWORK.number("scale", state["scale"]), state["_growth_tracker"], spent
        )
