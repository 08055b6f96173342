"""Where parameters and gradients lie when there are several devices or ranks.

Ranks are "apart" when they hold different parameters, as the stages of a pipeline do.
"""

import gc
import weakref
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from twinstep.core.framework.base import Framework
from twinstep.core.framework.ranks import Axes
from twinstep.core.framework.tensors import Device, Tensor


class Site(NamedTuple):
    """Tensors on one device whose sums are added up over the same ranks."""

    device: Device
    axes: Axes = ()


def declared(fw: Framework, process_group: Any) -> Axes:
    """What a `process_group=` argument says: that these ranks hold different tensors."""
    return () if process_group is None else (fw.ranks(process_group),)


def agreed(declarations: Iterable[Axes]) -> Axes:
    """An optimizer, its clips and its scaler take one norm, so any of them may name the ranks."""
    distinct = {tuple(r.members for r in axes): axes for axes in declarations if axes}
    if len(distinct) > 1:
        raise ValueError(
            f"the optimizer, its clips and its scaler have different process groups: {[*distinct]}"
        )
    return next(iter(distinct.values()), ())


class Spread(NamedTuple):
    """For each of some parameters: what this rank holds, and who holds the rest."""

    local: list[Tensor]
    axes: list[Axes]  # the ranks over which its sum of squares is added up
    counted: list[bool]  # False for a copy that another rank counts
    origins: list[int]  # of the local part in the whole
    had_grad: list[bool] | None = None  # where reduced gradients cannot tell
    # False for a copy that another rank among the `axes` counts. None means as `counted`.
    counted_in_axes: list[bool] | None = None

    def where_counted(self, position: int) -> str:
        """Returns a key of `_core.COUNTED`. A copy on ranks that are apart keeps its own norm."""
        if self.counted[position]:
            return "everywhere"
        return "in slot" if (self.counted_in_axes or self.counted)[position] else "nowhere"

    def same_layout(self, other: "Spread") -> bool:
        return (self.axes, self.counted, self.origins) == (other.axes, other.counted, other.origins)


def counts_here(param: Tensor, apart: Axes) -> bool:
    """False for the other copies of a weight that is tied across the ranks that are `apart`."""
    return not apart or getattr(param, "is_firstly_shared", True)


def spread_of(fw: Framework, params: Sequence[Tensor], apart: Axes) -> Spread | None:
    """None if this rank has all of each. `apart` are ranks that hold other parameters."""
    if not apart and not (fw.has_ranks() and fw.any_sharded(params)):
        return None
    local, axes, counted, in_axes = [], [], [], []
    for param in params:
        shard, over, first_copy = fw.shard_of(param, apart)
        local.append(shard)
        axes.append(over)
        counted.append(first_copy and counts_here(param, apart))
        in_axes.append(first_copy or not over)
    return Spread(local, axes, counted, [0] * len(local), None, in_axes)


# Who has taken over a parameter's gradient, by id of the parameter.
gradient_owners: weakref.WeakValueDictionary[int, object] = weakref.WeakValueDictionary()
# How many gradients have been taken over so far. It is a list so that a `Guard` can watch it.
takeovers = [0]


def take_over(param: Tensor, owner: object) -> None:
    gradient_owners[id(param)] = owner
    takeovers[0] += 1


def refuse_owned(params: Sequence[Tensor]) -> None:
    if not gradient_owners or not any(id(param) in gradient_owners for param in params):
        return
    gc.collect()  # the owner may have been discarded, and be waiting for the collector
    if any(id(param) in gradient_owners for param in params):
        raise RuntimeError(
            "a sharded optimizer such as DistributedFusedAdam has these parameters' gradients, so "
            "only it can step them. To clip, give it grad_clip= or call its "
            "shards.clip_grad_norm(max_norm); for the norm, read its grad_norm after the step."
        )
