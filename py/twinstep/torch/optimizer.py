"""Adam and AdamW."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from copy import deepcopy
from itertools import chain
from typing import Any, TypeAlias

import torch

from twinstep.core import checks
from twinstep.core.engine import Engine, Scaling
from twinstep.core.optimizer import FusedOptimizer
from twinstep.core.options import Group, Options
from twinstep.core.parameters import Grads, first_positions, gradients_of
from twinstep.core.plan import Request
from twinstep.core.ranks import declared
from twinstep.core.state import RECORD_KEYS
from twinstep.torch.clip import ClipGradByGlobalNorm
from twinstep.torch.framework import FRAMEWORK
from twinstep.torch.state import Aliases, State, foreign

Number: TypeAlias = float | torch.Tensor

# How this optimizer runs, as against what it computes: a loaded state dict does not change them.
_OWN_KEYS = ("grad_clip", "capturable", "foreach", "fused", "differentiable")


def _is_fusable(clip: Any) -> bool:
    return type(clip).__call__ is ClipGradByGlobalNorm.__call__


def _group(settings: Mapping[str, Any]) -> Group:
    lr, decay, clip = settings["lr"], settings["weight_decay"], settings["grad_clip"]
    try:
        beta1, beta2 = settings["betas"]
    except (TypeError, ValueError):
        raise ValueError(f"betas must be two numbers, got {settings['betas']!r}") from None
    on_gpu = isinstance(lr, torch.Tensor) and lr.is_cuda
    decoupled = settings["decoupled_weight_decay"]
    return Group(
        1.0 if on_gpu else lr,
        beta1,
        beta2,
        settings["eps"],
        decay=decay if decoupled else 0.0,
        l2=0.0 if decoupled else decay,
        maximize=settings["maximize"],
        amsgrad=settings["amsgrad"],
        clip=clip if clip is not None and _is_fusable(clip) else None,
        rate=lr if on_gpu else None,
    )


class FusedAdam(FusedOptimizer, torch.optim.Optimizer):
    """`torch.optim.Adam`, with unscaling, the overflow check and clipping folded in.

    >>> weight = torch.zeros(2, requires_grad=True)
    >>> optimizer = FusedAdam([weight], lr=0.5, grad_clip=ClipGradByGlobalNorm(1.0))
    >>> weight.grad = torch.tensor([3.0, 4.0])
    >>> optimizer.step()
    >>> optimizer.grad_norm.item(), optimizer.step_skipped.item()
    (5.0, False)

    `foreach` and `fused` are accepted and have nothing to choose from. docs/api.md describes the
    arguments from `grad_clip` on.
    """

    state: State

    def __init__(
        self,
        params: Iterable[Any],
        lr: Number = 1e-3,
        betas: tuple[Number, Number] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        decoupled_weight_decay: bool = False,
        grad_clip: Callable[..., Any] | None = None,
        master_weights: bool | str | None = None,
        moment_dtype: str | torch.dtype | None = None,
        skip_nonfinite: bool | None = None,
        seed: int = 0,
        process_group: Any = None,
    ) -> None:
        self._options = Options.parse(
            FRAMEWORK, master_weights, moment_dtype, skip_nonfinite, capturable, seed
        )
        self._engine = Engine(FRAMEWORK)
        self._apart = declared(FRAMEWORK, process_group)
        self._aliases = Aliases()
        self._rates: list[torch.Tensor] = []  # with capturable=True, each group's lr on its device
        defaults = {
            "lr": lr,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "amsgrad": amsgrad,
            "maximize": maximize,
            "foreach": foreach,
            "fused": fused,
            "capturable": capturable,
            "differentiable": differentiable,
            "decoupled_weight_decay": decoupled_weight_decay,
            "grad_clip": grad_clip,
        }
        super().__init__(params, defaults)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if isinstance(param_group, dict):
            self._check_group(self.defaults | param_group)
        super().add_param_group(param_group)
        try:
            for position, param in enumerate(param_group["params"]):
                if param.requires_grad:
                    FRAMEWORK.check_float(f"parameter {position} of the group", param)
        except TypeError:
            self.param_groups.pop()
            raise
        self._pin_rates()

    def _check_group(self, settings: Mapping[str, Any]) -> None:
        if settings["differentiable"]:
            raise ValueError(
                "differentiable=True is refused: autograd cannot see into a fused step"
            )
        if bool(settings["capturable"]) != self._options.capturable:
            raise ValueError("capturable belongs to the whole optimizer, not to one group")
        self._options.refuse_in_group(FRAMEWORK, settings)
        clip = settings["grad_clip"]
        if clip is not None and not callable(clip):
            raise TypeError(
                "grad_clip must be a ClipGradByGlobalNorm, or a function that clips the gradients "
                f"of a list of parameters in place; got {type(clip).__name__}"
            )
        self._options.measures(clip is not None)
        for key in ("amsgrad", "maximize", "decoupled_weight_decay"):
            checks.flag(key, settings[key])
        _group(settings).row(FRAMEWORK)
        lr = settings["lr"]
        if isinstance(lr, torch.Tensor) and lr.is_cuda:
            checks.real("the learning rate", FRAMEWORK.number("lr", lr))

    def _pin_rates(self) -> None:
        """Keeps each group's lr in one tensor, which schedulers write and captured steps read."""
        if not self._options.capturable:
            return
        for index, group in enumerate(self.param_groups):
            lr = group["lr"]
            device = group["params"][0].device if group["params"] else FRAMEWORK.host
            given = isinstance(lr, torch.Tensor)
            if index == len(self._rates) or self._rates[index].device != device:
                FRAMEWORK.refuse_capture("moving lr to the device (run one eager step first)")
                own = (
                    lr.to(device) if given else torch.empty((), dtype=torch.float64, device=device)
                )
                self._rates[index : index + 1] = [own]
            rate = self._rates[index]
            if lr is not rate:
                FRAMEWORK.refuse_capture("replacing a group's lr")
                with torch.no_grad():
                    if given:
                        rate.copy_(lr.reshape(rate.shape))
                    else:
                        rate.fill_(checks.real("the learning rate", lr))
                group["lr"] = rate

    def _request(self) -> Request:
        params: list[torch.Tensor] = []
        group_of: list[int] = []
        for index, group in enumerate(self.param_groups):
            params += group["params"]
            group_of += [index] * len(group["params"])
        groups = list(map(_group, self.param_groups))
        if self._options.capturable:
            self._pin_rates()
            groups = [g._replace(lr=1.0, rate=r) for g, r in zip(groups, self._rates, strict=False)]
        return Request(params, group_of, groups, self._options, apart=self._apart)

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """Tells the stock scaler to hand over its scale. That costs Lightning its clip and
        Accelerate its skip flag, so it is claimed only where the stock way cannot work."""
        params = chain.from_iterable(group["params"] for group in self.param_groups)
        return self._options.capturable or any(p.dtype == torch.float16 for p in params)

    def _stock_scaling(self) -> Scaling | None:
        scale, found_inf = getattr(self, "grad_scale", None), getattr(self, "found_inf", None)
        if scale is None and found_inf is None:
            return None
        return Scaling(scale, found_inf if isinstance(found_inf, torch.Tensor) else None)

    def _other_clip(self, request: Request) -> Callable[[Grads], Grads] | None:
        params_of: dict[int, tuple[Any, list[torch.Tensor]]] = {}
        for settings, group in zip(self.param_groups, request.groups, strict=True):
            if (clip := settings["grad_clip"]) is not group.clip:
                params_of.setdefault(id(clip), (clip, []))[1].extend(settings["params"])

        def clip_all(grads: Grads) -> Grads:
            for clip, params in params_of.values():
                clip(params)
            return gradients_of(request.params)

        return clip_all if params_of else None

    def _update(self, request: Request) -> None:
        grads = gradients_of(request.params)
        self._engine.step(request, grads, self._stock_scaling(), self._other_clip(request))

    @torch.compiler.disable
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Runs the closure, if any, then one update. Returns what the closure returned."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        with torch.no_grad():
            request = self._request()
            self._adopt_edited_state(request)
            slots = self._engine.store.slots
            try:
                self._update(request)
            finally:
                if self._engine.store.slots is not slots:
                    self._state_changed()
        return loss

    def _shows_gradients(self) -> bool:
        return super()._shows_gradients() or bool(self._optimizer_step_pre_hooks)

    def _state_changed(self) -> None:
        store = self._engine.store
        store.before_overwriting = self._aliases.rescue
        slots = (store.slots.get(id(param)) for param in dict.fromkeys(self._request().params))
        self._aliases.show(self.state, filter(None, slots))

    def _adopt_edited_state(self, request: Request) -> None:
        if self._aliases.were_edited(self.state):
            self._aliases.let_go(self.state)
            found = ((i, self.state.get(param, {})) for i, param in enumerate(request.params))
            records = {i: record for i, record in found if record.keys() & RECORD_KEYS}
            self._engine.prepare_load(self._state_request(request), records, None)()
            self._state_changed()

    def _records(self) -> dict[int, Any]:
        self._adopt_edited_state(self._request())
        return super()._records()

    def state_dict(self) -> dict[str, Any]:
        """The stock layout, with masters beside the moments and the rest under "twinstep"."""

        def export(_: Any, state: dict[str, Any]) -> None:
            for key, record in state["state"].items():
                if "step" in record:
                    step = record["step"].item()
                    dtype = torch.float32 if step <= 2**24 else torch.float64
                    arrays = record.keys() & RECORD_KEYS - {"step"}
                    ours = {name: self._aliases.lend(record[name].detach()) for name in arrays}
                    state["state"][key] = record | ours | {"step": torch.tensor(step, dtype=dtype)}
            for group in state["param_groups"]:
                del group["grad_clip"]
                if isinstance(group["lr"], torch.Tensor):
                    group["lr"] = group["lr"].clone()
            state["twinstep"] = self._extras()

        self._records()
        with self.register_state_dict_post_hook(export, prepend=True):
            return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Loads our state or stock Adam's: exactly, in place, and all of it or nothing."""
        prepared: list[Callable[[], None]] = []

        # The base class would cast the state to each parameter's dtype, so it gets only the groups.
        def check(_: Any, state: dict[str, Any]) -> dict[str, Any]:
            groups = self._merged_groups(state)
            keys = chain.from_iterable(group["params"] for group in groups)
            position_of = first_positions(keys)
            if unknown := [key for key in state["state"] if key not in position_of]:
                raise ValueError(
                    f"the state dict has state for {unknown[0]!r}, which is in no group"
                )
            records = {
                position_of[k]: r for k, r in state["state"].items() if r.keys() & RECORD_KEYS
            }
            request = self._request()._replace(groups=list(map(_group, groups)))
            prepared.append(self._prepare_load(request, records, state.get("twinstep")))
            clipless = [group | {"grad_clip": None} for group in groups]  # the base copies them
            others = {key: deepcopy(f) for key, r in state["state"].items() if (f := foreign(r))}
            return {"state": others, "param_groups": clipless}

        def load(_: Any) -> None:
            for group, clip in zip(self.param_groups, clips, strict=True):
                group["grad_clip"] = clip
            prepared[0]()

        if self._aliases.were_edited(self.state):
            self._aliases.let_go(self.state)
        clips = [group["grad_clip"] for group in self.param_groups]
        with (
            self.register_load_state_dict_pre_hook(check),
            self.register_load_state_dict_post_hook(load, prepend=True),
        ):
            super().load_state_dict(state_dict)

    def _merged_groups(self, state: Mapping[str, Any]) -> list[dict[str, Any]]:
        for key in ("state", "param_groups"):
            if key not in state:
                raise ValueError(f"the state dict has no {key!r}; is it a torch optimizer's?")
        saved = [len(group["params"]) for group in state["param_groups"]]
        if saved != (sizes := [len(group["params"]) for group in self.param_groups]):
            raise ValueError(
                f"the state dict has parameter groups of sizes {saved}, and this optimizer {sizes}"
            )
        groups = []
        for ours, theirs in zip(self.param_groups, state["param_groups"], strict=True):
            if "betas" not in theirs:
                raise ValueError("the state dict's groups have no 'betas'; is it from an Adam?")
            defaults = {key: ours[key] for key in self.defaults}
            groups.append(defaults | theirs | {key: ours[key] for key in _OWN_KEYS})
            self._check_group(groups[-1])
        return groups

    def __repr__(self) -> str:
        return f"{super().__repr__().removesuffix(')')}{self._options}\n)"

    def __getstate__(self) -> dict[str, Any]:
        others = {p: f for p, record in self.state.items() if (f := foreign(record))}
        return self._without_engine(super().__getstate__() | {"state": defaultdict(dict, others)})

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_engine" in state:  # the base class's load_state_dict comes here too
            self._rates, self._aliases = [], Aliases()
            self._revive_engine()


class FusedAdamW(FusedAdam):
    """`torch.optim.AdamW`: FusedAdam with decoupled weight decay.

    >>> weight = torch.ones(1, requires_grad=True)
    >>> optimizer = FusedAdamW([weight], lr=0.5, weight_decay=0.5)
    >>> weight.grad = torch.zeros(1)
    >>> optimizer.step()
    >>> weight.item()
    0.75
    """

    def __init__(
        self,
        params: Iterable[Any],
        lr: Number = 1e-3,
        betas: tuple[Number, Number] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        grad_clip: Callable[..., Any] | None = None,
        master_weights: bool | str | None = None,
        moment_dtype: str | torch.dtype | None = None,
        skip_nonfinite: bool | None = None,
        seed: int = 0,
        process_group: Any = None,
    ) -> None:
        super().__init__(
            *(params, lr, betas, eps, weight_decay, amsgrad),
            foreach=foreach,
            maximize=maximize,
            capturable=capturable,
            differentiable=differentiable,
            fused=fused,
            decoupled_weight_decay=True,
            grad_clip=grad_clip,
            master_weights=master_weights,
            moment_dtype=moment_dtype,
            skip_nonfinite=skip_nonfinite,
            seed=seed,
            process_group=process_group,
        )

    def _merged_groups(self, state: Mapping[str, Any]) -> list[dict[str, Any]]:
        """As with stock AdamW, state from Adam does not turn the decay into L2."""
        return [group | {"decoupled_weight_decay": True} for group in super()._merged_groups(state)]
