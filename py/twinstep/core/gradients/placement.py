"""Where parameters and gradients lie when there are several devices or ranks.

`mp_groups` are model-parallel process groups. Their ranks hold different parameters, as the stages
of a pipeline do.
"""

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


class Placement(NamedTuple):
    """For each of some parameters: what this rank holds, and who holds the rest."""

    local: list[Tensor]
    axes: list[Axes]  # the ranks over which its sum of squares is added up
    counted: list[bool]  # False for a copy that another rank counts
    origins: list[int]  # of the local part in the whole
    had_grad: list[bool] | None = None  # where reduced gradients cannot tell
    # False for a copy that another rank among the `axes` counts. None means as `counted`.
    counted_in_axes: list[bool] | None = None

    def where_counted(self, position: int) -> str:
        """Returns a key of `_core.COUNTED`. A copy on a model-parallel rank keeps its own norm."""
        if self.counted[position]:
            return "everywhere"
        return "in slot" if (self.counted_in_axes or self.counted)[position] else "nowhere"

    def same_layout(self, other: "Placement") -> bool:
        return (self.axes, self.counted, self.origins) == (other.axes, other.counted, other.origins)


def counts_here(param: Tensor, mp_groups: Axes) -> bool:
    """False for the other copies of a weight that is tied across model-parallel ranks."""
    return not mp_groups or getattr(param, "is_firstly_shared", True)


def is_whole(fw: Framework, params: Sequence[Tensor], mp_groups: Axes) -> bool:
    """Whether this rank has all of each parameter, and no other rank has others."""
    return not mp_groups and not fw.any_spread(params)


def placement_of(fw: Framework, params: Sequence[Tensor], mp_groups: Axes) -> Placement | None:
    """Returns None if the model is whole."""
    if is_whole(fw, params, mp_groups):
        return None
    local, axes, first_copies = fw.shards_of(params, mp_groups)
    counted = first_copies
    if mp_groups:
        counted = [
            first and counts_here(p, mp_groups) for p, first in zip(params, counted, strict=True)
        ]
    in_axes = [first or not over for first, over in zip(first_copies, axes, strict=True)]
    return Placement(local, axes, counted, [0] * len(local), None, in_axes)


def refuse_parts(fw: Framework, params: Sequence[Tensor], mp_groups: Axes) -> None:
    """Refuses to take one rank's norm or verdict for the model's."""
    if not mp_groups and fw.any_flattened(params):
        raise ValueError(
            "FSDP1 leaves each rank a part of these parameters, so a norm or an overflow would be "
            "this rank's alone. Pass process_group= with the ranks that it shards over, which "
            "under NO_SHARD are this one only."
        )
