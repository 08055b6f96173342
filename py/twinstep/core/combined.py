"""CombinedOptimizer, but for how each framework shows its groups and saves its state.

Its own engine has all parameters and no update rule. That takes the one norm, clips and reaches the
verdict. Our optimizers then read each factor and the verdict on the device, and so make only their
second pass. A foreign member, which is any other, gets its gradients unscaled and clipped in place.
"""

import copy
import inspect
from abc import abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar

from typing_extensions import override

from twinstep._core import all_hold
from twinstep.core.framework.tensors import Tensor
from twinstep.core.gradients.passes import LOSSY_UNSCALE
from twinstep.core.gradients.placement import agreed, declared
from twinstep.core.optimizer import FusedOptimizer
from twinstep.core.spikes import SpikeRule
from twinstep.core.step.options import Group, Options
from twinstep.core.step.request import Request, Scaling
from twinstep.core.step.rules import PREPARE
from twinstep.core.step.state import Record
from twinstep.core.zero.buckets import SHARDED

Member = Any  # one of our optimizers, or a foreign one
# A foreign member's state by id of the parameter, and the plain values that each of its groups has.
ForeignState = tuple[dict[int, dict[str, Any]], list[dict[str, Any]]]


class Combination(FusedOptimizer):
    """What the two frameworks' CombinedOptimizer classes share."""

    _update_rule = PREPARE
    _member_type: ClassVar[Any]
    optimizers: tuple[Member, ...]

    @abstractmethod
    def _parameters_of(self, member: Member) -> list[Tensor]: ...

    @abstractmethod
    def _has_clip(self, member: Member) -> bool: ...

    @abstractmethod
    def _foreign_state(self, member: Member) -> ForeignState: ...

    @abstractmethod
    def _foreign_state_dict(self, member: Member, state: ForeignState) -> dict[str, Any]:
        """Returns what the member must load to have this state."""

    @abstractmethod
    def _prepare_gradients(self, request: Request) -> None:
        """Runs this optimizer's own engine."""

    def _take_members(
        self, optimizers: Iterable[Member], skip_spikes: SpikeRule | None, process_group: Any
    ) -> None:
        """Begins the constructor."""
        if isinstance(optimizers, self._member_type) or not isinstance(optimizers, Iterable):
            raise TypeError(f"expected a list of optimizers, got {type(optimizers).__name__}")
        self.optimizers = tuple(optimizers)
        if not self.optimizers:
            raise ValueError("CombinedOptimizer got no optimizers")
        for index, member in enumerate(self.optimizers):
            self._check_kind(f"optimizer {index}", member)
        fw, ours = self._fw, self._ours()
        capturable = len(ours) == len(self.optimizers) and all(m._options.capturable for m in ours)
        self._options = Options.parse(fw, False, None, True, capturable, 0, False, skip_spikes)
        self._apart = agreed([declared(fw, process_group), *(member._apart for member in ours)])
        self._shards = None

    def _check_kind(self, name: str, member: Member) -> None:
        if not isinstance(member, self._member_type) or isinstance(member, Combination):
            raise TypeError(
                f"{name} must be a single {self._fw.name} optimizer, got {member!r:.60}"
            )
        if isinstance(member, FusedOptimizer) and member.shards is not None:
            raise TypeError(f"{name} is {SHARDED}, which cannot be combined with others")
        try:
            inspect.signature(member.step).bind()
        except TypeError:
            raise TypeError(
                f"the step of {name} needs a closure, so it cannot be combined"
            ) from None

    def _ours(self) -> list[FusedOptimizer]:
        return [member for member in self.optimizers if isinstance(member, FusedOptimizer)]

    def _foreign(self) -> list[Member]:
        return [member for member in self.optimizers if not isinstance(member, FusedOptimizer)]

    def _request_with(self, clip: Any) -> Request:
        """It has a group for each member. `clip` is the fused clip, or None."""
        params, group_of, groups, owner_of = list[Tensor](), list[int](), [], dict[int, int]()
        for index, member in enumerate(self.optimizers):
            is_ours, own = isinstance(member, FusedOptimizer), self._parameters_of(member)
            if self._has_clip(member) or (is_ours and member._options.skip_spikes):
                raise ValueError(
                    f"optimizer {index} has a grad_clip or skip_spikes of its own; give those to "
                    "the CombinedOptimizer, which clips and decides once for all"
                )
            if not owner_of.keys().isdisjoint(map(id, own)):
                position = next(i for i, param in enumerate(own) if id(param) in owner_of)
                raise ValueError(
                    f"parameter {position} of optimizer {index} is in optimizer "
                    f"{owner_of[id(own[position])]} too, and would be stepped twice"
                )
            owner_of |= dict.fromkeys(map(id, own), index)
            params += own
            group_of += [index] * len(own)
            groups.append(Group(0.0, (), 0, clip=clip, written=not is_ours))
        return Request(PREPARE, params, group_of, groups, self._options, apart=self._apart)

    def _foreign_positions(self, request: Request) -> list[int]:
        return [i for i, group in enumerate(request.group_of) if request.groups[group].written]

    def _warn_if_lossy(self, grads: Sequence[Tensor | None]) -> None:
        scaling = self._engine.scaling
        dtypes = (self._fw.dtype(grad) for grad in grads if grad is not None)
        if scaling is not None and scaling.scale is not None and "float16" in dtypes:
            self._engine.warnings.once(LOSSY_UNSCALE)

    def _step_members(self) -> None:
        fw, engine, ours, foreign = self._fw, self._engine, self._ours(), self._foreign()
        if foreign:
            fw.refuse_capture(f"the step of a {type(foreign[0]).__name__} in a CombinedOptimizer")
        with fw.no_grad():
            engine.provide_guards(request := self._request())
            self._rehearse(ours)
        self._prepare_gradients(request)
        scaling = Scaling(found_inf=engine.counter("outcome"), prepared=engine.tallies)
        for member in ours:
            try:
                member._engine.scaling = scaling
                member.step()  # type: ignore[attr-defined]
            finally:
                member._engine.scaling = None
        if foreign and not self.step_skipped.item():
            for member in foreign:
                member.step()

    def _rehearse(self, ours: Sequence[FusedOptimizer]) -> None:
        """What one of ours would refuse must be refused before another has stepped."""
        for member in ours:
            member._adopt_edited_state(request := member._request())
            steady = member._engine.steady
            if steady is not None and all_hold(steady.checks) and steady.covers():
                request.settings(self._fw)
            else:
                member._engine.rehearse(request, member._gradients(request), self._engine.tallies)

    def _load_foreign(self, loads: Sequence[tuple[Member, Any]]) -> None:
        """They cannot check a state dict without loading it. If one raises, the others go back."""
        before = [(member, copy.deepcopy(member.state_dict())) for member, _ in loads[:-1]]
        for done, (member, saved) in enumerate(loads):
            try:
                self._load_member(member, saved)
            except BaseException:
                for earlier in before[:done]:
                    self._load_member(*earlier)
                raise

    def _load_member(self, member: Member, saved: Any) -> None:
        member.load_state_dict(saved)

    @override
    def _checkpoint_records(self) -> Mapping[int, Record]:
        """A file holds the members' records."""
        return {}

    def _members_show_gradients(self) -> bool:
        return any(member._shows_gradients() for member in self._ours())

    @override
    def sync_hyperparameters(self) -> None:
        """Makes replays of a captured step use the current settings. It does not wait."""
        FusedOptimizer.sync_hyperparameters(self)
        for member in self._ours():
            member.sync_hyperparameters()

    def _describe(self, clip: Any) -> str:
        members = "".join(f"{member!r},\n" for member in self.optimizers)
        settings = f"grad_clip={clip}, skip_spikes={self._options.skip_spikes}"
        return f"{type(self).__name__}([\n{members}], {settings})"
