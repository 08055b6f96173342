"""Reads a stock optimizer's groups, and the settings that single parameters can have."""

from collections.abc import Callable, Mapping, Sequence
from types import MethodType
from typing import Any, NamedTuple

import paddle
from paddle.regularizer import L1Decay, L2Decay, WeightDecayRegularizer

from twinstep._core import attributes
from twinstep.core.notices import warn
from twinstep.core.patch.hooks import is_unedited
from twinstep.core.step.watch import CLIP_METHODS, Watch
from twinstep.paddle import stock
from twinstep.paddle.clip import CLIPS
from twinstep.paddle.framework import FRAMEWORK

Groups = Sequence[Mapping[str, Any]]
RateOf = Callable[[paddle.Tensor], float]
IsDecayed = Callable[[str], bool]

_ATTR = "optimize_attr"
_TORCH_KEYS = {"lr": "learning_rate (a multiplier)", "betas": "beta1 and beta2", "eps": "epsilon"}


def groups_of(optimizer: Any) -> Groups:
    """A plain list of parameters is one group. Stock's Adam and AdamW keep it in another place."""
    groups = optimizer._param_groups
    if groups and isinstance(groups[0], dict):
        return groups
    is_adam = isinstance(optimizer, stock.Adam | stock.AdamW)
    return [{"params": (optimizer._parameter_list if is_adam else groups) or []}]


def parameters_of(optimizer: Any) -> list[paddle.Tensor]:
    params: list[paddle.Tensor] = []
    for group in groups_of(optimizer):
        params += group["params"]
    return params


def lazy_mode_of(optimizer: Any, group: Mapping[str, Any]) -> Any:
    """Stock's SGD and Momentum have no such setting."""
    return group.get("lazy_mode", getattr(optimizer, "_lazy_mode", False))


def check_new(optimizer: Any) -> None:
    """Checks the groups and the parameters at the end of one of our constructors."""
    if paddle.in_dynamic_mode():
        request = optimizer._request()
        if not (params := request.params):
            raise ValueError("the optimizer got an empty parameter list")
    else:  # `minimize` finds and checks the parameters.
        request, params = (
            optimizer._request_for(groups_of(optimizer), float(optimizer.get_lr())),
            [],
        )
    for position, param in enumerate(params):
        if not FRAMEWORK.is_tensor(param):
            raise TypeError(f"parameter {position} must be a tensor, got {type(param).__name__}")
        if not param.stop_gradient:
            FRAMEWORK.check_float(request.name(position), param)
        request.groups[request.group_of[position]].pieces(FRAMEWORK, request.name(position), param)
    for row in request.groups:
        row.check_new(FRAMEWORK, request.rule)
    for group in groups_of(optimizer):
        request.options.refuse_in_group(FRAMEWORK, group)
        request.options.measures(group.get("grad_clip", optimizer._grad_clip) is not None)
        for key in _TORCH_KEYS.keys() & group.keys():
            if f"_{key}" not in optimizer._settings:
                warn(f"Paddle ignores a group's {key!r}; it reads {_TORCH_KEYS[key]}")


def is_fusable(clip: Any) -> bool:
    """Not a clip whose methods a program has overridden or replaced, on the object or on its class,
    nor one that must reduce over ranks."""
    kind = next(filter(CLIPS.__contains__, type(clip).__mro__), None)
    if kind is None or getattr(clip, "should_comm_on_shard_dim", False):
        return False
    for name in CLIP_METHODS if paddle.in_dynamic_mode() else (*CLIP_METHODS, "_pir_clip"):
        if (plain := getattr(kind, name, None)) is not None and not (
            getattr(clip, name) == MethodType(plain, clip) and is_unedited(plain)
        ):
            return False
    return True


class Penalty(NamedTuple):
    """Weight decay that is added to the gradient."""

    coefficient: Any
    l1: bool = False

    @classmethod
    def of(cls, regularizer: Any) -> "Penalty":
        if not isinstance(regularizer, WeightDecayRegularizer):
            return cls(0.0 if regularizer is None else regularizer)
        for kind in (L1Decay, L2Decay):
            if isinstance(regularizer, kind) and type(regularizer).__call__ is kind.__call__:
                return cls(regularizer._coeff, kind is L1Decay)
        raise ValueError(
            f"{type(regularizer).__name__} is refused: the fused step has L1Decay and L2Decay only"
        )


class Kind(NamedTuple):
    """What the parameters that are stepped alike have in common."""

    group: int
    multiplier: float  # of the learning rate, from the parameter's attribute
    ratio: float  # another, from lr_ratio=
    is_decayed: bool
    regularizer: Any

    def penalty(self, optimizer: Any) -> Penalty:
        """A parameter's own regularizer comes before the optimizer's."""
        own = self.regularizer
        return Penalty.of(optimizer.regularization if own is None else own)


def kinds_of(
    groups: Groups, params: list[paddle.Tensor], ratio: RateOf | None, decays: IsDecayed | None
) -> tuple[list[Kind], list[int]]:
    """Returns the distinct kinds, and each parameter's index among them."""
    each = zip(
        [index for index, group in enumerate(groups) for _ in group["params"]],
        [a.get("learning_rate", 1.0) if a else 1.0 for a in attributes(params, _ATTR, None)],
        [1.0 if p.stop_gradient else ratio(p) for p in params] if ratio else [1.0] * len(params),
        [bool(decays(p.name)) for p in params] if decays else [True] * len(params),
        attributes(params, "regularizer", None),
        strict=True,
    )
    index_of: dict[tuple[Any, ...], int] = {}
    indices = [index_of.setdefault(kind, len(index_of)) for kind in each]
    return list(map(Kind._make, index_of)), indices


def watch_groups(watch: Watch, optimizer: Any) -> None:
    watch.contents(optimizer._param_groups)
    for group in groups_of(optimizer):
        watch.contents(group["params"])


def watch_kinds(
    watch: Watch, params: list[paddle.Tensor], ratio: RateOf | None, decays: IsDecayed | None
) -> None:
    """Watches all that `kinds_of` reads of the parameters, and what the regularizers hold."""
    watch.contents(watch.attribute(params, _ATTR))
    frozen = watch.attribute(params, "stop_gradient")
    regularizers = {id(each): each for each in watch.attribute(params, "regularizer")}
    watch.attribute(list(regularizers.values()), "_coeff")
    if ratio:
        watch.results([p for p, skip in zip(params, frozen, strict=True) if not skip], ratio)
    if decays:
        watch.results(watch.attribute(params, "name"), decays)
