"""One optimizer's step, from its gradients to its results.

`Engine.step` is the whole way. It checks the settings, finds or makes a plan, and calls the
operator, which unscales, measures, clips, decides whether to skip, and updates. `Engine.repeat` is
the short way for a step that is like the last one.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from twinstep import _core
from twinstep._core import APPLY, DECIDE, MEASURE, are_present
from twinstep.core.atomic import Action, commit
from twinstep.core.framework.base import Call, Framework, Refused
from twinstep.core.framework.strides import Staging
from twinstep.core.framework.tensors import Device, Tensor
from twinstep.core.gradients.clip import ZERO_LIMIT, ClipUser, GlobalNormClip, limit_and_eps
from twinstep.core.gradients.earlier_clips import ClipsBeforeStep, nan_unless_all_finite
from twinstep.core.gradients.find import Grads, first_positions, local_gradients, need_clip
from twinstep.core.gradients.passes import LOSSY_UNSCALE, Gradients
from twinstep.core.gradients.placement import Site, refuse_owned
from twinstep.core.gradients.total import merge_verdict, new_verdict
from twinstep.core.memory.deferred import Deferred
from twinstep.core.notices import Warnings
from twinstep.core.step.batch import Numbers, Operands
from twinstep.core.step.buffers import SettingsTable, StepBuffers, stamps
from twinstep.core.step.captured import CapturedForms
from twinstep.core.step.guard import Guard
from twinstep.core.step.guards.counters import INDEX, Counts
from twinstep.core.step.guards.saved import SavedGuards
from twinstep.core.step.guards.tallies import Tallies
from twinstep.core.step.plan import Plan
from twinstep.core.step.ranks.agreement import Comparison
from twinstep.core.step.ranks.exchange import add_up_sites, agree_across_stages
from twinstep.core.step.request import Request, Scaling
from twinstep.core.step.rules import PREPARE, UpdateRule
from twinstep.core.step.state import Record, check_record
from twinstep.core.step.steady import SteadyStep, can_repeat, watch_common
from twinstep.core.step.store import StateStore

OtherClip = Callable[[Grads], Grads]  # calls the clips that cannot be fused

_MANY_SKIPS = (
    f"{_core.SKIP_STREAK} steps in a row were skipped, because their gradients were not finite; "
    "optimizer.nonfinite_parameters() tells which"
)


class Results(NamedTuple):
    """The norms of the last measured step. A replayed graph refreshes them too."""

    norms: Tensor
    scopes: int
    params: list[Tensor]


class _Outcome(NamedTuple):
    plan: Plan
    lone_call: tuple[Operands, Numbers] | None = None  # if that call was all there was to do


class Engine:
    """Runs one optimizer's steps. It owns the state, the plan and the last step's results."""

    def __init__(self, fw: Framework, rule: UpdateRule) -> None:
        self.fw = fw
        self.store = StateStore(fw, rule)
        self.tallies = Tallies(fw)
        self.results: Results | None = None
        self.scaling: Scaling | None = None  # set by our scaler, while it calls the optimizer
        self.clips_before = ClipsBeforeStep()
        self.stages = Comparison()  # with the ranks that hold other parameters
        self.warnings = Warnings()
        self.steady: SteadyStep | None = None
        self.wants_guard = False  # whether the last step was of a kind that can be repeated
        self._clip_user = ClipUser()
        self._plan: Plan | None = None
        self._buffers: dict[Site, StepBuffers] = {}
        self._settings = SettingsTable(fw, 0)
        self._captured: list[object] = []  # memory that a CUDA graph may write to
        self.graphs = CapturedForms()

    def repeat(self, rates: Sequence[float] | None, scaling: Scaling | None) -> bool:
        """Takes the `steady` step, whose checks hold, or writes nothing and returns False."""
        steady, notes = self.steady, self.clips_before.notes
        if notes and (scaling is None or scaling.found_inf is None):
            return False
        if steady is None or self.fw.is_capturing() or not steady.run(rates, scaling):
            return False
        if notes:
            self.clips_before.end_step([])
        if steady.notice.value:
            self.warnings.once(_MANY_SKIPS)
        return True

    def step(
        self,
        request: Request,
        grads: Grads,
        scaling: Scaling | None = None,
        other_clip: OtherClip | None = None,
        guard: Guard | None = None,
    ) -> None:
        """With a `guard` over all that the request was made of, the next step may be steady."""
        fw = self.fw
        if request.spread is None:
            refuse_owned(request.params)
        was_scaled = scaling is not None
        clipped = other_clip is not None or any(g.clip is not None for g in request.groups)
        prepared = scaling and scaling.prepared  # then another engine has measured and decided
        measured = not prepared and request.options.measures(clipped or was_scaled)
        capturing = fw.is_capturing()
        if capturing and not request.options.capturable:
            fw.refuse_capture("a step without capturable=True")
        if guard is not None:
            watch_common(guard, request)
        self._set_settings(request)
        self.store.take_back()
        if not capturing:
            self.graphs.warn_if_outdated(request, self.warnings)
        scaling = scaling or Scaling()
        request = request.over_ranks(fw, scaling.apart)._replace(prepared=prepared)
        if request.apart and not (capturing or prepared):
            self.stages.check_stages(request, measured)

        phases = MEASURE | DECIDE | APPLY if measured else APPLY
        # A scaler that has unscaled the gradients has its own verdict on them.
        heeds_clips = request.options.skip_nonfinite is not False and scaling.found_inf is None
        earlier = self.clips_before.covering(request.params, measured) if heeds_clips else []
        if earlier:
            scaling = scaling._replace(found_inf=nan_unless_all_finite(fw, earlier))
        if other_clip is not None:
            grads, scaling = self._measure_and_clip(request, grads, scaling, other_clip)
            phases = DECIDE | APPLY
        plan, lone_call = self._run(request, grads, scaling, phases)

        work = plan.batches[0].work
        self.clips_before.end_step(earlier)
        self._keep_results(plan, work.norms if measured else None)
        if capturing:
            self.store.captured = True
            self.graphs.note_capture(request)
            buffers = [list(of_site) for of_site in plan.buffers.values()]
            self._captured += [(buffers, dict(vars(work)), request.groups, scaling)]
        is_plain = not (capturing or earlier or other_clip or request.apart)
        self.wants_guard = is_plain and lone_call is not None and can_repeat(fw, plan, request)
        if self.wants_guard and lone_call and guard is not None and guard.is_complete:
            self.steady = SteadyStep(fw, guard, plan, *lone_call, self._settings, was_scaled)
        if work.notice.flag.value:
            self.warnings.once(_MANY_SKIPS)

    def measure(self, request: Request, grads: Grads, scaling: Scaling) -> Tensor:
        """The norm that a step would find now, for an optimizer whose gradients no one else has."""
        self._set_settings(request)
        request = request.over_ranks(self.fw, scaling.apart)
        plan, _ = self._run(request, grads, scaling, MEASURE | DECIDE)
        return self.fw.copy(self.fw.view(plan.batches[0].work.norms, 0, []))

    def rehearse(self, request: Request, grads: Grads, prepared: Tallies) -> None:
        """Raises what a step would, and creates the state that it needs, but steps nothing."""
        refuse_owned(request.params)
        self._set_settings(request)
        request = request.over_ranks(self.fw)._replace(prepared=prepared)
        self._run(request, grads, Scaling(), 0)

    def _set_settings(self, request: Request) -> None:
        self.steady = None
        rows = request.settings(self.fw)
        if any(g.clip is not None and limit_and_eps(g.clip)[0] == 0 for g in request.groups):
            self.warnings.once(ZERO_LIMIT)
        if self._settings.groups != len(rows):
            self._settings = SettingsTable(self.fw, len(rows))
        self._settings.set(rows)
        self.provide_guards(request)

    def provide_guards(self, request: Request) -> None:
        """Creates the guards' state, and brings it into line with their settings."""
        if any(site.spike_rule != request.options.skip_spikes for site in self._buffers.values()):
            self.fw.refuse_capture("a change of skip_spikes")
            commit(self._drop_plan, *self._prepare_counts(self.counts(), request))
        clips = request.adaptive_clips()
        params = [request.params[position] for position in clips]
        if self.tallies.provide(request.params if request.rule is PREPARE else params):
            self._drop_plan()
        if clips:
            settings = {id(clip): clip._settings() for clip in {*clips.values()}}
            self.tallies.set_clips(params, [settings[id(clip)] for clip in clips.values()])

    def _measure_and_clip(
        self, request: Request, grads: Grads, scaling: Scaling, clip: OtherClip
    ) -> tuple[Grads, Scaling]:
        """A clip may hide an overflow or make one, so this measures before and checks after."""
        fw = self.fw
        plan, _ = self._run(request, grads, Scaling(), 0)
        found = new_verdict(fw, plan.batches[0].work.device)
        if scaling.found_inf is not None:
            merge_verdict(fw, found, scaling.found_inf)
        if scaling.scale is not None:
            gradients = Gradients(fw, request.params, grads, True, request.apart)
            if "float16" in gradients.dtypes:
                self.warnings.once(LOSSY_UNSCALE)
            gradients.unscale(scaling.scale, found)
        self._run(request, grads, Scaling(), MEASURE)
        grads = clip(grads)
        Gradients(fw, request.params, grads, True, request.apart).unscale(None, found)
        return grads, Scaling(None, found, scaling.verdict)

    # The plan.

    def _run(self, request: Request, grads: Grads, scaling: Scaling, phases: int) -> _Outcome:
        fw, plan = self.fw, self._plan
        if request.spread is not None:
            grads = local_gradients(fw, request.params, grads)
        present, covered = are_present(grads), need_clip(request.params)
        if plan is not None and plan.suits(request, covered, grads):
            try:
                if present != plan.present and (new := plan.lacks(present)):
                    self._extend(plan, grads, new)
                return self._execute(plan, request, grads, scaling, phases)
            except Refused:
                pass  # A tensor has changed. A new plan follows it, or names what is wrong.
        plan, held = Plan(fw, request, covered, self.tallies), self.store.by_param
        positions = [i for i, p in enumerate(request.params) if present[i] or id(p) in held]
        self._extend(plan, grads, positions)
        self._clip_user.note(plan.clips, request.params)
        return self._execute(plan, request, grads, scaling, phases)

    def _extend(self, plan: Plan, grads: Grads, positions: list[int]) -> None:
        self._drop_plan()  # until it is whole again
        plan.extend(self.store, grads, positions)
        self._open_buffers(list(plan.buffers) or plan.sites[:1] or [Site(self.fw.default_device())])
        if next(iter(self._buffers.values())).spike_rule != plan.request.options.skip_spikes:
            commit(*self._prepare_counts(Counts(), plan.request))  # They are new.
        self._plan = plan

    def _drop_plan(self) -> None:
        self.steady = self._plan = None

    def _open_buffers(self, sites: Sequence[Site]) -> None:
        old = self._buffers
        if list(old) != list(sites):
            self.fw.refuse_capture("the first step on a device (run one eager step first)")
            first = next(iter(old.values()), None)
            self._buffers = {s: old.get(s) or StepBuffers(self.fw, s, first) for s in sites}

    # The operator.

    def _execute(
        self, plan: Plan, request: Request, grads: Grads, scaling: Scaling, phases: int
    ) -> _Outcome:
        """Raises `Refused` only while nothing has been written."""
        fw, present = self.fw, are_present(grads)
        if present != plan.present or not plan.batches:
            plan.select(present, self._buffers)
        staging, settings = Staging(fw), self._settings.tensor
        batches = [b.operands(fw, request, grads, settings, staging) for b in plan.batches]
        sites, scopes = [batch.work for batch in plan.batches], 1 + len(plan.clips)
        numbers = Numbers(request.rule.code, scopes, next(stamps), request.options.seed, phases)
        is_split = len(sites) > 1 or request.spread is not None
        merges: list[Action] = []  # of verdicts that are on another device than the scaler's

        def calls(phases: int, scaling: Scaling) -> list[tuple[Device, Operands, Numbers]]:
            found = []
            for site, operands in zip(sites, batches, strict=True):
                device, verdict = site.device, scaling.verdict
                if scaling.verdict is not None and fw.device(scaling.verdict) != device:
                    verdict = new_verdict(fw, device)
                    merges.append(partial(merge_verdict, fw, scaling.verdict, verdict))
                scale, inf = (t if t is None else fw.convert(t, None, device) for t in scaling[:2])
                operands = operands._replace(
                    scale=scale,
                    found_inf=inf,
                    verdict=verdict,
                    present=site.present if is_split else None,
                )
                found.append((device, operands, numbers._replace(phases=phases)))
            return found

        unmeasured = phases == APPLY
        if is_split:
            # Every site measures, or at least checks its arguments, before any writes.
            for call in calls(phases & MEASURE, scaling._replace(verdict=None)):
                fw.run("step", *call)
            had_grad = request.spread.had_grad if request.spread else None
            if phases & MEASURE or unmeasured:
                across_ranks = bool(phases & MEASURE or had_grad)
                add_up_sites(fw, sites, scopes, had_grad or present, across_ranks)
            if phases & DECIDE and request.apart:
                found = agree_across_stages(fw, sites, scopes, request.apart, scaling.found_inf)
                scaling = scaling._replace(found_inf=found)
            phases &= ~MEASURE
        if unmeasured and scaling.found_inf is not None:  # which then decides alone
            phases |= DECIDE
            for site in sites:
                fw.clear(site.sums)

        last = calls(phases, scaling)
        if len(last) == 1 and not (staging.copies or merges):
            fw.run("step", *last[0])
            return _Outcome(plan, None if is_split else last[0][1:])
        self._commit(last, [*merges, *[staging.write_back] * bool(phases & APPLY)], is_split)
        return _Outcome(plan)

    def _commit(self, calls: Sequence[Call], then: list[Action], were_checked: bool) -> None:
        try:
            commit(self.fw.run_once("step", calls), *then)
        except Refused as refusal:
            if were_checked:  # Another site may have stepped, so nothing may be tried again.
                raise RuntimeError(f"a tensor changed in the middle of a step: {refusal}") from None
            raise

    # Results.

    def _keep_results(self, plan: Plan, norms: Tensor | None) -> None:
        if norms is None:
            self.results = None
            return
        self.results = Results(norms, 1 + len(plan.clips), plan.request.params)
        for scope, clip in enumerate(plan.clips, 1):
            if isinstance(clip, GlobalNormClip):
                clip._note_norm(norms, scope)

    def counters(self) -> Tensor:
        """The words of `ts_counters`, which all sites have alike."""
        if not self._buffers:
            self._open_buffers([Site(self.fw.host)])
        return next(iter(self._buffers.values())).counters

    def counter(self, name: str) -> Tensor:
        """A view of one of them."""
        return self.fw.view(self.counters(), INDEX[name], [])

    def counts(self) -> Counts:
        """This waits for a GPU."""
        return Counts.read(self.fw.to_numpy(self.counters()))

    def _prepare_counts(self, counts: Counts, request: Request) -> list[Action]:
        rule = request.options.skip_spikes
        return [site.prepare_counts(counts, rule) for site in self._buffers.values()]

    def saved_guards(self, request: Request) -> SavedGuards | None:
        """Returns None for an optimizer that has no guard."""
        rule, has_clips = request.options.skip_spikes, bool(request.adaptive_clips())
        if rule is None and not has_clips:
            return None
        _, spikes, norms = Counts.read(self.counts().words(rule))
        padded = [*norms, *[0.0] * (rule.window - len(norms))] if rule else []
        return SavedGuards(spikes, padded, self.tallies.saved(request.params) if has_clips else [])

    # Changes between steps.

    def write_settings(self, request: Request) -> None:
        """Puts the settings where captured steps read them, without waiting."""
        self._set_settings(request)
        self._settings.write_for_replays(self.store, request)

    def create_state(self, request: Request, positions: Sequence[int]) -> None:
        """Does for these parameters what their first step would do before it updates."""
        self._drop_plan()
        self.store.provide([request.wanted(self.fw, position) for position in positions])

    def lend(self, array: Tensor | Deferred) -> Tensor:
        """See `StateStore.lend`."""
        if isinstance(array, Deferred):
            self.steady = None
        return self.store.lend(array)

    def release(self, buffer_id: int) -> None:
        """Lets a buffer of state go, because the program has moved or deleted all that it held."""
        if not self.store.captured:
            self._drop_plan()
            self.store.forget_buffer(buffer_id)

    def forget(self, params: Sequence[Tensor]) -> None:
        """Drops the state of parameters that are in no group, and tells no observer."""
        if gone := set(map(id, params)):
            self._drop_plan()
            self.store.by_param = {k: s for k, s in self.store.by_param.items() if k not in gone}

    def prepare_edit(
        self, request: Request, records: Mapping[int, Record], deleted: Sequence[Tensor]
    ) -> Action:
        """Checks records, which are keyed by position, and returns the action that loads them.

        The `deleted` parameters lose their state, and all others keep theirs.
        """
        fw, store, params, rule = self.fw, self.store, request.params, request.rule
        fw.refuse_capture("loading state")
        wanted, checked = {}, {}
        for position, record in records.items():
            want = wanted[id(params[position])] = request.wanted(fw, position).keeping(rule, record)
            checked[id(want.param)] = check_record(fw, rule, want, record)
        if store.captured:  # A graph goes on using their memory, so they start afresh in it.
            positions = first_positions(map(id, params))
            for key in map(id, deleted):
                if key in positions and key in store.by_param:
                    wanted[key] = request.wanted(fw, positions[key])
        dropped = [param for param in deleted if id(param) not in wanted]
        self._drop_plan()
        return store.prepare_load(list(wanted.values()), checked, dropped)

    def prepare_load(
        self, request: Request, records: Mapping[int, Record], skipped: int, guards: SavedGuards
    ) -> Action:
        """Like `prepare_edit`, for records that replace all of the state."""
        fw = self.fw
        fw.refuse_capture("loading state")
        request.settings(fw)
        self.graphs.warn_if_outdated(request, self.warnings)
        with_state = (held.param for held in self.store.by_param.values())
        others = {id(param): param for param in (*request.params, *with_state)}
        for position in records:
            others.pop(id(request.params[position]), None)
        load_records = self.prepare_edit(request, records, list(others.values()))
        self._open_buffers(list(self._buffers) or [Site(fw.host)])
        counts = Counts(skipped, guards.skipped_spikes, [n for n in guards.recent_norms if n])
        self.provide_guards(request)
        running = dict(zip(map(id, request.params), guards.running_norms, strict=False))
        load_guards = [*self._prepare_counts(counts, request), self.tallies.prepare_load(running)]

        def load() -> None:
            self._drop_plan()
            load_records()
            if not self._captured:  # or else the next replay brings new results
                self.results = None
            self.clips_before.end_step([])
            with fw.no_grad():
                for action in load_guards:
                    action()

        return load
