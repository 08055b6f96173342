"""Our optimizers in static programs: `minimize` appends one operator that clips and updates."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import paddle
from paddle.base.dygraph.base import in_to_static_mode
from typing_extensions import override

from twinstep.core.notices import warn
from twinstep.core.step.rules import PREPARE
from twinstep.paddle import stock
from twinstep.paddle.clip import Pairs
from twinstep.paddle.optimizer.groups import Groups, groups_of, parameters_of
from twinstep.paddle.optimizer.state.saving import SavesLikeStock
from twinstep.paddle.optimizer.static.step import StaticStep

NO_STEP = (
    "step() runs in dynamic mode only. Keep it outside to_static, or call minimize(loss) in a "
    "static program."
)
_DYNAMIC_ONLY = ("offload_state", "step_in_backward", "capturable", "process_group", "sharding")


def refuse_unsupported(optimizer: Any, keywords: Mapping[str, Any]) -> None:
    name = type(optimizer).__name__
    if not paddle.framework.in_pir_mode():
        raise NotImplementedError(
            f"{name} runs in dynamic mode and in PIR programs, not in legacy static graphs. PIR "
            "needs Paddle 3, and FLAGS_enable_pir_api must not be 0."
        )
    if getattr(paddle.base.framework, "in_cinn_mode", bool)():  # which older releases lack
        raise NotImplementedError(
            f"{name} is refused in a static program under FLAGS_use_cinn, whose passes would take "
            "the operator's results for constants"
        )
    if optimizer._update_rule.has_two_stages or optimizer._update_rule is PREPARE:
        raise NotImplementedError(f"{name} runs in dynamic mode only, not in a static program")
    for keyword in filter(keywords.get, _DYNAMIC_ONLY):
        raise NotImplementedError(f"{keyword} is for dynamic mode, not for a static program")


def dynamic_mode() -> AbstractContextManager[Any]:
    """Making a tensor in static mode would crash Paddle."""
    return nullcontext() if paddle.in_dynamic_mode() else paddle.base.dygraph.guard()


def _summed(pairs: Pairs) -> dict[str, tuple[Any, Any]]:
    """Returns one pair for each name. Layers that share a weight by its name have a value each for
    it, with a gradient of its own."""
    found: dict[str, tuple[Any, list[Any]]] = {}
    for param, grad in pairs:
        grads = found.setdefault(param.name, (param, []))[1]
        grads += [] if any(map(grad.is_same, grads)) else [grad]
    return {name: (p, paddle.add_n(g) if g[1:] else g[0]) for name, (p, g) in found.items()}


def _groups_with(optimizer: Any, params: dict[str, Any]) -> Groups:
    """Returns the optimizer's groups with the program's parameters in place of those of the same
    name, and with the rest. Each call of Paddle gives other objects for them."""
    rest, given = dict(params), groups_of(optimizer)
    groups = [{**g, "params": [rest.pop(p.name, p) for p in g["params"]]} for g in given]
    if given is optimizer._param_groups:
        groups.append({"params": []})
    groups[-1]["params"] += rest.values()
    for group in groups:
        if params.keys().isdisjoint(param.name for param in group["params"]):
            group["grad_clip"] = None  # A custom clip may fail on no gradients.
    return groups


def _take_found_inf(optimizer: Any) -> Any:
    """Returns the flag of `paddle.static.amp` on the device. For Adam it has been copied to the
    host, which would make every run wait."""
    flag, optimizer._found_inf = optimizer._found_inf, None
    optimizer._auxiliary_vars.pop("found_inf", None)
    if flag is not None and (op := flag.get_defining_op()).name() == "pd_op.memcpy":
        is_unused, flag = flag.use_empty(), op.operand_source(0)
        if is_unused:
            op.get_parent_block().remove_op(op)
    return flag


def _report(name: str) -> Any:
    dynamic = getattr(SavesLikeStock, name)

    def read(self: "AppendsSteps") -> Any:
        if self._static_step is not None:
            return getattr(self._static_step, name)
        self._refuse_static(f"{name} is there only after minimize()")
        return dynamic.fget(self)

    return property(read, doc=f"{dynamic.__doc__}\n\nIn a static program it is a value to fetch.")


class AppendsSteps(SavesLikeStock):
    """The part of `PaddleOptimizer` that builds static programs."""

    _static_step: StaticStep | None = None  # the last one that was appended

    grad_norm, step_skipped, skipped_steps, skipped_spikes = map(
        _report, ("grad_norm", "step_skipped", "skipped_steps", "skipped_spikes")
    )

    @override
    def grad_norms(self) -> Any:
        if self._static_step is not None:
            return self._static_step.grad_norms
        self._refuse_static("grad_norms() is there only after minimize()")
        return super().grad_norms()

    @override
    def nonfinite_parameters(self) -> list[Any]:
        self._refuse_static("fetch grad_norms() to find a gradient that is not finite")
        return super().nonfinite_parameters()

    def _refuse_static(self, remedy: str) -> None:
        if self._static_step is not None or not paddle.in_dynamic_mode():
            raise NotImplementedError(f"this optimizer steps in a static program, so {remedy}")

    def _check_static(self) -> None:
        if in_to_static_mode():
            raise NotImplementedError(NO_STEP)
        own = {"process_group": self._mp_groups, "sharding": self._shards}
        refuse_unsupported(self, vars(self._options) | own)

    def _append_backward(
        self, loss: Any, startup: Any, params: Any, no_grad_set: Any, callbacks: Any
    ) -> Pairs:
        self._check_static()
        own = self._parameter_list or []  # which `paddle.Model` replaces
        own = parameters_of(self) if own and isinstance(own[0], dict) else own
        params = params or [param for param in own if not param.stop_gradient] or None
        return stock.Optimizer.backward(self, loss, startup, params, no_grad_set, callbacks)

    def _append_step(self, pairs: Pairs, startup: Any = None) -> list[Any]:
        """Returns the operators that it has appended."""
        optimizer: Any = self
        self._check_static()
        pairs = [(p, g) for p, g in pairs if g is not None and not p.stop_gradient]
        found_inf = _take_found_inf(optimizer)
        if not pairs:
            warn("none of the optimizer's parameters has a gradient, so the program has no step")
            return []
        block = pairs[0][1].block
        if self._static_step is not None and self._static_step.program != block.program:
            raise NotImplementedError("this optimizer steps in another program; make one for each")
        optimizer._dtype = optimizer._dtype or pairs[0][0].dtype  # for stock's variable of the rate
        last = block.ops[-1]
        with paddle.static.program_guard(block.program, startup):
            by_name = _summed(pairs)
            groups = _groups_with(self, {name: param for name, (param, _) in by_name.items()})
            request = optimizer._request_for(groups, 1.0)
            by_id = {id(param): grad for param, grad in by_name.values()}
            grads = [by_id.pop(id(param), None) for param in request.params]
            other_clip = optimizer._other_clip_for(groups, request)
            self._static_step = StaticStep(self, request, grads, other_clip, found_inf)
        return list(block.ops[block.ops.index(last) + 1 :])
