"""Our optimizers with stock's groups, state dicts and use of memory."""

import dataclasses
import inspect
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch
from typing_extensions import override

from twinstep.core.atomic import Action
from twinstep.core.step.guard import Guard
from twinstep.core.step.options import Group
from twinstep.core.swap.stand_in import (
    narrow_dtypes,
    refuse_main_grads,
    refuse_repeats,
    stands_in_for,
)
from twinstep.core.swap.steppers import OptimizerStandIn
from twinstep.torch import stock
from twinstep.torch.eager import runs_eagerly
from twinstep.torch.framework import FRAMEWORK
from twinstep.torch.optimizer import FusedAdam, FusedAdamW, FusedSGD, wrappers
from twinstep.torch.optimizer.aliases import is_record
from twinstep.torch.optimizer.base import TorchOptimizer

_Kind = TypeVar("_Kind", bound=type["_StandIn"])


def _copy_keys(keys: tuple[str, ...], source: Mapping[str, Any], target: dict[str, Any]) -> None:
    """A key that the source lacks is deleted."""
    for key in keys:
        target.update({key: source[key]}) if key in source else target.pop(key, None)


def _in_stock_layout(optimizer: Any, saved: dict[str, Any]) -> None:
    """The first hook on a state dict. Tools that load in place need exactly stock's keys."""
    del saved["twinstep"]
    for live, group in zip(optimizer.param_groups, saved["param_groups"], strict=True):
        _copy_keys(("grad_clip", "foreach", "fused"), live, group)
    for key, entry in list(saved["state"].items()):
        if is_record(optimizer._update_rule, entry) and isinstance(optimizer, stock.SGD):
            entry.pop("step", None)
            if not entry:
                del saved["state"][key]
    optimizer._lend_steps(saved)


def _without_empty_step(entry: Any) -> Any:
    """A flattened checkpoint gives {} for a key that only the live state has, as SGD's step."""
    if isinstance(entry, Mapping) and isinstance(entry.get("step"), dict):
        return {key: value for key, value in entry.items() if key != "step"}
    return entry


class _StandIn(OptimizerStandIn, TorchOptimizer):
    _takes_sparse_gradients = False  # Stock's SGD touches only their rows.
    _lent_steps: list[tuple[torch.Tensor, torch.Tensor, float]]  # parameter, copy, its value

    @override
    @classmethod
    def _start_ours(cls, made: Any, stock: dict[str, Any]) -> None:
        cls._ours.__init__(made, [{"params": []}], master_weights=False)
        vars(made).update(stock)
        made._lent_steps = []
        made._step_supports_amp_scaling = bool(made.defaults.get("fused"))

    @override
    def _started(self) -> None:
        for group in self.param_groups:
            self._checked_group(group)
        for position, param in enumerate(self._trained()):
            FRAMEWORK.check_float(f"parameter {position}", param)
        self.register_state_dict_post_hook(_in_stock_layout)

    def _trained(self) -> list[torch.Tensor]:
        params = [param for group in self.param_groups for param in group["params"]]
        refuse_repeats(params)
        return [param for param in params if param.requires_grad or param.grad is not None]

    def _follow_parameters(self) -> None:
        """Stock's moments have their weights' dtype. Wider ones might not fit in memory."""
        params = self._trained()
        refuse_main_grads(params)
        narrow = narrow_dtypes(FRAMEWORK, params)
        if narrow and any(param.dtype != torch.bfloat16 for param in params):
            raise TypeError(
                f"twinstep's moments for these {min(narrow)} weights would take twice the memory"
            )
        if (dtype := "bfloat16" if narrow else "float32") != self._options.moment_dtype:
            self._options = dataclasses.replace(self._options, moment_dtype=dtype)

    # A "grad_clip" in a group is the program's own, and none is added.

    @override
    def _clip_of(self, group: dict[str, Any]) -> Any:
        return self._trainer_clip

    @override
    def _checked_group(self, settings: Mapping[str, Any]) -> Group:
        if settings.get("capturable"):
            raise ValueError("with capturable=True twinstep would turn the rates into tensors")
        return super()._checked_group({**settings, "grad_clip": None})

    @override
    def _prepare_saved(self, saved: dict[str, Any]) -> list[Action]:
        self._follow_parameters()
        if "twinstep" not in saved:  # Ours keeps the live groups' settings; stock takes the file's.
            for group in saved.get("param_groups", ()):
                self._checked_group(self.defaults | group)
        state = {key: _without_empty_step(entry) for key, entry in saved.get("state", {}).items()}
        actions = super()._prepare_saved(saved | {"state": state} if state else saved)

        def as_stock_would() -> None:
            self._lent_steps.clear()
            for live, group in zip(self.param_groups, saved["param_groups"], strict=True):
                _copy_keys(("grad_clip",), {} if "twinstep" in saved else group, live)

        return [*actions, as_stock_would]

    @override
    def _guard(self) -> Guard:
        guard = super()._guard()
        guard.attribute(self._trained(), "main_grad")
        return guard

    @override
    def _update(self) -> None:
        self._follow_parameters()
        super()._update()

    @override
    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Stock's, since a refusal could use up a generator. The next step checks the group."""
        stock.Optimizer.add_param_group(self, param_group)

    # Stock's state dict holds the live step counts, and tools load into it. Ours holds copies.

    def _lend_steps(self, saved: dict[str, Any]) -> None:
        params = (param for group in self.param_groups for param in group["params"])
        entries = ((param, saved["state"].get(number)) for number, param in enumerate(params))
        self._lent_steps[:] = [
            (param, entry["step"], float(entry["step"]))
            for param, entry in entries
            if is_record(self._update_rule, entry) and "step" in entry
        ]

    def _take_back_steps(self) -> None:
        while self._lent_steps:
            param, copy, as_lent = self._lent_steps.pop()
            if float(copy) != as_lent and is_record(self._update_rule, self.state.get(param)):
                self.state[param]["step"] = copy.clone()

    @override
    def state_dict(self) -> dict[str, Any]:
        self._take_back_steps()
        return super().state_dict()

    @override
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        self._take_back_steps()
        return TorchOptimizer._fused_step(self, closure)

    # Going back.

    @override
    def _hand_back(self, why: str) -> None:
        self._aliases._storages.clear()  # The engine goes, and need not learn that its aliases do.
        held = {name: vars(self)[name] for name in ("state", "_optimizer_state_dict_post_hooks")}
        super()._hand_back(why)
        for name, mapping in held.items():  # Wrappers and handles refer to these very objects.
            mapping.clear()
            mapping.update(vars(self)[name])
        vars(self).update(held)

    @override
    @classmethod
    def _stock_method(cls, name: str) -> Callable[..., Any]:
        method = super()._stock_method(name)
        if name != "step":
            return method

        def step(optimizer: Any) -> None:  # without its hooks, which are running already
            with torch.set_grad_enabled(optimizer.defaults["differentiable"]):
                inspect.unwrap(method)(optimizer)

        return step

    def _stock_record(self, param: torch.Tensor, entry: Any, is_fused: bool) -> dict[str, Any]:
        record = dict(entry)
        for key in self._update_rule.arrays:
            if isinstance(value := record.get(key), torch.Tensor):
                like = param if value.shape == param.shape else value
                record[key] = torch.empty_like(like).copy_(value)
        step = record.pop("step", None)
        if step is None or isinstance(self, stock.SGD):
            return record
        device = param.device if is_fused else "cpu"
        return {"step": torch.tensor(float(step), dtype=torch.float32, device=device), **record}

    @override
    @torch.no_grad()
    def _stock_state(self) -> dict[str, Any]:
        state = defaultdict[Any, Any](dict, self.state)
        for group in self.param_groups:
            for param in group["params"]:
                if is_record(self._update_rule, entry := self.state.get(param)):
                    state[param] = self._stock_record(param, entry, bool(group.get("fused")))
                    if not state[param]:  # Stock's plain SGD keeps nothing.
                        del state[param]
        hooks = self._optimizer_state_dict_post_hooks.items()
        others = OrderedDict((key, hook) for key, hook in hooks if hook is not _in_stock_layout)
        return {"state": state, "_optimizer_state_dict_post_hooks": others}


def _with_closure_and_hooks(kind: _Kind) -> _Kind:
    """Both run once, also if stock has to take the step."""
    update: Callable[..., Any] = kind.step

    @runs_eagerly
    def step(self: Any, closure: Callable[[], Any] | None = None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        update(self)
        return loss

    hooked = wrappers.with_hooks(step)
    vars(hooked)["hooked"] = True  # which tells torch not to wrap it again
    kind.step = hooked  # type: ignore[method-assign]
    return kind


@_with_closure_and_hooks
@stands_in_for(stock.Adam, FusedAdam)
class Adam(_StandIn, FusedAdam):
    pass


@_with_closure_and_hooks
@stands_in_for(stock.AdamW, FusedAdamW)
class AdamW(_StandIn, FusedAdamW):
    pass


@_with_closure_and_hooks
@stands_in_for(stock.SGD, FusedSGD)
class SGD(_StandIn, FusedSGD):
    pass
