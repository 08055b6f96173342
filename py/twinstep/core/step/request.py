"""What an optimizer asks of the engine."""

from collections.abc import Mapping
from typing import NamedTuple

from twinstep.core.framework.base import Framework
from twinstep.core.framework.ranks import Axes
from twinstep.core.framework.tensors import Tensor
from twinstep.core.gradients.clip import GlobalNormClip
from twinstep.core.gradients.placement import Spread, agreed, counts_here, spread_of
from twinstep.core.gradients.tensor_clips import AdaptiveClip
from twinstep.core.step.guards.tallies import Tallies
from twinstep.core.step.options import Group, Options
from twinstep.core.step.rules import UpdateRule
from twinstep.core.step.state import StateRequest, StateSpec


class Scaling(NamedTuple):
    """What a loss scaler tells a step."""

    scale: Tensor | None = None  # None if the gradients are unscaled already
    found_inf: Tensor | None = None  # positive if the scaler has seen an overflow
    verdict: Tensor | None = None  # where the step reports its own
    apart: Axes = ()  # the scaler's process group
    # Not a scaler's: where a CombinedOptimizer has left each parameter's factor and the scale.
    prepared: Tallies | None = None


class Request(NamedTuple):
    """An optimizer's parameters and settings at this moment."""

    rule: UpdateRule
    params: list[Tensor]
    group_of: list[int]  # for each parameter
    groups: list[Group]
    options: Options
    spread: Spread | None = None
    apart: Axes = ()  # ranks that hold other parameters
    labels: Mapping[int, str] | None = None  # for errors, where a model has better names
    prepared: Tallies | None = None  # as in `Scaling`

    @property
    def weights(self) -> list[Tensor]:
        return self.params if self.spread is None else self.spread.local

    def over_ranks(self, fw: Framework, *declarations: Axes) -> "Request":
        """Adds what the clips, the parameters and the declarations say of other ranks."""
        clips = (g.clip._apart for g in self.groups if isinstance(g.clip, GlobalNormClip))
        apart = agreed([self.apart, *declarations, *clips])
        if self.spread is not None:  # The optimizer is sharded, and those ranks share one norm.
            own = {ranks.members for axes in self.spread.axes for ranks in axes}
            if any(
                set(r.members) >= set(members) and r.members != members
                for r in apart
                for members in own
            ):
                raise ValueError(
                    "beside a sharded optimizer, the process_group of a clip or scaler names only "
                    "the ranks that hold other layers"
                )
            apart = tuple(ranks for ranks in apart if ranks.members not in own)
            pairs = zip(self.params, self.spread.counted, strict=True)
            counted = [first_copy and counts_here(param, apart) for param, first_copy in pairs]
            spread = self.spread._replace(counted=counted, counted_in_axes=self.spread.counted)
            return self._replace(spread=spread, apart=apart)
        found = spread_of(fw, self.params, apart)
        return self if found is None else self._replace(spread=found, apart=apart)

    def settings(self, fw: Framework) -> list[tuple[float, ...]]:
        """Checks each group's numbers, and returns them as the operator takes them."""
        return [group.row(fw, self.rule) for group in self.groups]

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
        arrays = self.rule.arrays[: self.groups[self.group_of[position]].arrays]
        spec = StateSpec.of(fw, name, weight, self.options, arrays)
        return StateRequest(name, self.params[position], spec, weight)
