"""What an optimizer asks of the engine."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from twinstep.core.framework.base import Framework
from twinstep.core.framework.ranks import Axes
from twinstep.core.framework.tensors import Device, Tensor
from twinstep.core.gradients.clip import GlobalNormClip
from twinstep.core.gradients.placement import (
    Placement,
    agreed,
    counts_here,
    placement_of,
    refuse_parts,
)
from twinstep.core.gradients.tensor_clips import AdaptiveClip, kind_of
from twinstep.core.stability.clip_states import ClipStates
from twinstep.core.step.options import Group, Options
from twinstep.core.step.rules import UpdateRule
from twinstep.core.step.spec import StateRequest, StateSpec


class Scaling(NamedTuple):
    """What a loss scaler, or a CombinedOptimizer, tells a step."""

    scale: Tensor | None = None  # None if the gradients are unscaled already
    found_inf: Tensor | None = None  # positive if the scaler has seen an overflow
    verdict: Tensor | None = None  # where the step reports its own
    # Where a CombinedOptimizer has left each parameter's factor and the scale.
    prepared: ClipStates | None = None


NO_SCALING = Scaling()


class Request(NamedTuple):
    """An optimizer's parameters and settings at this moment."""

    rule: UpdateRule
    params: list[Tensor]
    group_of: list[int]  # for each parameter
    groups: list[Group]
    options: Options
    placement: Placement | None = None
    mp_groups: Axes = ()  # ranks that hold other parameters
    labels: Mapping[int, str] | None = None  # for errors, where a model has better names
    prepared: ClipStates | None = None  # as in `Scaling`
    marks_weights: bool = True  # whether autograd learns that the weights have changed
    master_wins: bool = False  # whether a master outranks a weight that the program has written
    is_clip: bool = False  # whether it is a stand-alone clip's, which raises the alarm
    clips_see_all: bool = False  # whether a stand-alone clip has the gradients of all `mp_groups`

    @property
    def weights(self) -> list[Tensor]:
        return self.params if self.placement is None else self.placement.local

    def over_ranks(self, fw: Framework, *declarations: Axes) -> "Request":
        """Adds what the clips, the parameters and the declarations say of other ranks."""
        clips = (g.clip._mp_groups for g in self.groups if isinstance(g.clip, GlobalNormClip))
        mp_groups = agreed([self.mp_groups, *declarations, *clips]) or fw.stages_of(self.params)
        if self.placement is not None:  # The optimizer is sharded, and those ranks share one norm.
            own = {ranks.members for axes in self.placement.axes for ranks in axes}
            if any(
                set(r.members) >= set(members) and r.members != members
                for r in mp_groups
                for members in own
            ):
                raise ValueError(
                    "beside a sharded optimizer, the process_group of a clip or scaler names only "
                    "the ranks that hold other layers"
                )
            mp_groups = tuple(ranks for ranks in mp_groups if ranks.members not in own)
            pairs = zip(self.params, self.placement.counted, strict=True)
            counted = [first_copy and counts_here(param, mp_groups) for param, first_copy in pairs]
            placement = self.placement._replace(
                counted=counted, counted_in_axes=self.placement.counted
            )
            return self._replace(placement=placement, mp_groups=mp_groups)
        found = placement_of(fw, self.params, mp_groups)
        return self if found is None else self._replace(placement=found, mp_groups=mp_groups)

    def refuse_parts(self, fw: Framework) -> None:
        """For a step that measures."""
        if fw.any_flattened(self.params):
            if any(kind_of(g.clip) != "scope" for g in self.groups if g.clip is not None):
                raise ValueError(
                    "FSDP1 hides each tensor's norm; use ClipGradByGlobalNorm, or fully_shard"
                )
            refuse_parts(fw, self.params, self.mp_groups)

    def alarm_keys(self, fw: Framework) -> list[tuple[str, Device, bool]]:
        is_sharded = self.placement is not None and any(self.placement.axes)
        return [(fw.name, device, is_sharded) for device in {*fw.devices(self.weights)}]

    def settings(self, fw: Framework) -> list[tuple[float, ...]]:
        """Checks each group's numbers, and returns them as the operator takes them."""
        return [group.row(fw, self.rule) for group in self.groups]

    def formats(self) -> list[Options]:
        """Returns the options that hold for each group."""
        return list(map(self.options.of, self.groups))

    def fused_clips(self) -> list[Any]:
        """Returns each clip once. Scope i + 1 is that of clip i."""
        return list({id(g.clip): g.clip for g in self.groups if g.clip is not None}.values())

    def adaptive_clips(self) -> dict[int, AdaptiveClip]:
        """By position, for the parameters that have one."""
        clips = {i: g.clip for i, g in enumerate(self.groups) if isinstance(g.clip, AdaptiveClip)}
        return {p: clips[i] for p, i in enumerate(self.group_of) if i in clips} if clips else {}

    def name(self, position: int) -> str:
        if self.labels and position in self.labels:
            return self.labels[position]
        label = getattr(self.params[position], "name", None)
        return f"parameter {position}" + (f" ({label})" if label else "")

    def wanted(self, fw: Framework, position: int) -> StateRequest:
        weight, name = self.weights[position], self.name(position)
        group = self.groups[self.group_of[position]]
        spec = StateSpec.of(fw, name, weight, self.options.of(group), self.rule, group)
        return StateRequest(name, self.params[position], spec, weight, group)
