"""ZeRO-2: gradients and optimizer state, split among the ranks of data parallelism."""

import dataclasses
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NoReturn, Protocol, runtime_checkable

from twinstep.core import checks
from twinstep.core.atomic import Action, commit
from twinstep.core.framework.ranks import Facts, Ranks
from twinstep.core.framework.tensors import Tensor
from twinstep.core.gradients.clip import CLIP_GRAD_NORM_EPS, GlobalNormClip, limit_and_eps
from twinstep.core.gradients.find import Grads, first_positions
from twinstep.core.gradients.placement import gradient_owners, take_over
from twinstep.core.gradients.tensor_clips import kind_of
from twinstep.core.memory.deferred import tensor_of
from twinstep.core.step.ranks import agreement
from twinstep.core.step.request import Request, Scaling
from twinstep.core.step.state import Record
from twinstep.core.zero.buckets import SHARDED, Member
from twinstep.core.zero.hooks import Hooks, Owner
from twinstep.core.zero.layout import Layout
from twinstep.core.zero.options import Sharding
from twinstep.core.zero.reducer import Reducer
from twinstep.core.zero.saving import ShardedState


def refuse_trainer(trainer: str) -> NoReturn:
    raise TypeError(
        f"{SHARDED} cannot run under {trainer}, which would reduce and clip gradients that are no "
        "longer on the parameters, and save only one rank's shard. Give it an optimizer without "
        "sharding, such as FusedAdamW, or write the loop yourself."
    )


@runtime_checkable
class _OurScaler(Protocol):
    def _unscale_optimizer(self, optimizer: Any) -> None: ...
    def unscale_(self, optimizer: Any) -> None: ...


class Shards:
    """An optimizer's sharding, which a program reaches as `optimizer.shards`.

    It takes gradients off the parameters as backward makes them, gives the engine this rank's part
    of their mean, and gathers the new weights.
    """

    # Set-up. The optimizer's constructor runs all of it `jointly`.

    def __init__(self, owner: Owner, sharding: Sharding, hooks: Hooks) -> None:
        # A discarded optimizer must be freed at once, or its hooks would go on taking gradients.
        self._owner: Owner = weakref.proxy(owner)
        self._optimizer, self._hooks, self._model = weakref.ref(owner), hooks, sharding.model
        fw = self._fw = owner._engine.fw
        self.options = sharding = sharding.checked(fw, owner._options.capturable)
        self._reducer = Reducer(
            fw, *sharding.grid(fw), sharding.average_grad_sync, hooks.scale_in_place
        )
        self._layout = Layout(fw, self._reducer)
        self.state = ShardedState(self._owner, hooks, self._layout)
        self.comparison = agreement.Comparison()
        self._syncing = True
        self._streams: set[int] = set()  # on which gradients have arrived since the step
        self._used: set[int] = set()  # buckets' members that a layer has waited for since the step
        self._deferred_scaling: Scaling | None = None
        self._unscaled_norm: Tensor | None = None
        self._deferred_clip: GlobalNormClip | None = None
        self._clip_for_limits = hooks.clip_class(0.0, eps=CLIP_GRAD_NORM_EPS)

    def start(self) -> None:
        """Moves the parameters into buckets, with rank 0's values. Collective."""
        fw, everyone, sharding = self._fw, self._reducer.everyone, self.options
        params = list({id(p): p for p in self._owner._request().params}.values())
        device = fw.device(params[0]) if params else fw.host
        if fw.is_gpu(everyone.device) and fw.is_gpu(device) and device != everyone.device:
            raise ValueError(
                f"the parameters are on {device}, but collectives would run on {everyone.device}; "
                "make this rank's GPU the current one with set_device"
            )
        self._take_in_changes()
        self.comparison.renew()  # Schedulers and mixed precision are set up after an optimizer.
        if sharding.overlap_grad_sync:
            everyone.open_votes()
        with fw.no_grad():
            for param in params:
                if not self._hooks.is_trained(param) and fw.numel(param) and everyone.size > 1:
                    everyone.broadcast(copy := fw.copy(param), 0)()
                    fw.assign(param, copy)
        if sharding.overlap_param_sync:
            self._hooks.before_use(self._model, partial(_call, weakref.ref(self), Shards._wait_for))
        self._model = None

    @property
    def rank(self) -> int:
        """This rank's number among those that split the state."""
        return self._reducer.shards.rank

    def _facts(self, request: Request) -> Facts:
        fw = self._fw
        facts = self.options.facts() | dataclasses.asdict(self._owner._options)
        facts["the size of distributed_process_group"] = self._reducer.shards.size
        facts |= agreement.of_groups(fw, request) | self.comparison.scaler_facts()
        trained = [
            id(param) in self._layout.homes or self._hooks.is_trained(param)
            for param in request.params
        ]
        return facts | agreement.of_parameters(fw, request, trained)

    def _newcomers(self, request: Request) -> list[Tensor]:
        params = {id(p): p for p in request.params}
        return [
            p
            for key, p in params.items()
            if key not in self._layout.homes and self._hooks.is_trained(p)
        ]

    def _take_in_changes(self) -> None:
        """Compares the ranks, and shards parameters that were added or have thawed. Collective."""
        fw, everyone, request = self._fw, self._reducer.everyone, self._owner._request()
        new = self._newcomers(request)
        with everyone.jointly():
            self._refuse_other_clip(request)
            self.options.check_parameters(fw, self._owner._options, new, self._layout.params)
            everyone.agree(self._facts(request))
        if new:
            self._add_buckets(new)
        self.comparison.outline = agreement.outline_of(request)

    def _refuse_other_clip(self, request: Request) -> None:
        if self._owner._other_clip(request) is not None:
            raise TypeError(
                f"the grad_clip of {SHARDED} must be a ClipGradByGlobalNorm, or another fused clip"
            )

    def add_group(self, groups: list[Any], add: Callable[[], object]) -> None:
        """`add` appends to `groups`. All ranks keep the new group, or none does."""
        count = len(groups)
        try:
            with self.idle_ranks().jointly():
                add()
                self._take_in_changes()
        except Exception:
            del groups[count:]
            raise

    def _add_buckets(self, params: list[Tensor]) -> None:
        """Collective."""
        fw, sharding, reducer = self._fw, self.options, self._reducer
        exact, records = {}, self._owner._records()
        with fw.no_grad():
            with reducer.everyone.jointly():
                new = sharding.make_buckets(fw, params, reducer.shards.size, self._hooks.point_at)
            for bucket in new:
                reducer.everyone.broadcast(bucket.weights, 0)()
                if bucket.wire is not bucket.weights:
                    fw.assign(bucket.wire, bucket.weights)
                reducer.buckets.append(bucket)
                for member in bucket.members:
                    key = id(member.param)
                    self._layout.add(bucket, member)
                    take_over(member.param, self)
                    if sharding.overlap_grad_sync:
                        arrive = partial(_call, weakref.ref(self), Shards._arrive, key)
                        self._hooks.on_gradient(member.param, arrive)
                    if bucket.wire is not bucket.weights:
                        exact[key] = member
            with reducer.everyone.jointly():
                self._cut_state(params, records)
                if exact:
                    self._start_masters(exact)

    def _cut_state(self, params: list[Tensor], records: Mapping[int, Record]) -> None:
        """Parameters that have just got a bucket may have had whole state loaded for them."""
        request, keys = self._owner._request(), set(map(id, params))
        if whole := {i: record for i, record in records.items() if id(request.params[i]) in keys}:
            local = self._layout.localized(request, whole)
            edit = self._owner._engine.prepare_edit(self.state_request(request), local, [])
            commit(edit, self._owner._state_changed)

    def _start_masters(self, members: Mapping[int, Member]) -> None:
        """With a narrower param_sync_dtype the model sees rounded weights, from the start."""
        fw, request = self._fw, self.state_request(self._owner._request())
        positions = first_positions(map(id, request.params))
        self._owner._engine.store.provide([request.wanted(fw, positions[key]) for key in members])
        for key, member in members.items():
            begin, fragment, _ = self._layout.fragment(member.param)
            if size := fw.numel(fragment):
                exact = fw.view(self._layout.homes[key][0].weights, member.offset + begin, [size])
                master = self._owner._engine.store.by_param[key].views["master"]
                fw.assign(tensor_of(master), exact)
        for bucket in {self._layout.homes[key][0] for key in members}:
            fw.assign(bucket.weights, bucket.wire)
        self._owner._state_changed()

    # Gradients.

    def _arrive(self, key: int) -> None:
        if not self._syncing or gradient_owners.get(key) is not self:
            return
        fw, (bucket, member) = self._fw, self._layout.homes[key]
        if not self._streams:
            # So that no bucket is still to come when the user's own collectives start.
            self._hooks.after_backward(self._reducer.drain)
        self._streams.add(fw.stream(fw.device(bucket.grads)))
        self._reducer.arrive(bucket, member)

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """Gradients accumulate on this rank, until a backward pass outside it or the step."""
        before, self._syncing = self._syncing, False
        try:
            yield
        finally:
            self._syncing = before

    def grad_sync(self) -> None:
        """Finishes reducing the gradients. Collective; `step` does it too."""
        self._finish_reducing(self._owner._request())

    def _finish_reducing(self, request: Request) -> None:
        if len(self._streams) > 1:  # not in the hook, whose errors Paddle turns into a SystemError
            raise RuntimeError(
                "gradients arrived on several CUDA streams, so a bucket could have left before "
                "they were written; shard with overlap_grad_sync=False"
            )
        fw, reducer = self._fw, self._reducer
        if has_news := bool(self._newcomers(request)):
            fw.refuse_capture("adding parameters")
        if self.comparison.outline != agreement.outline_of(request):
            has_news |= not fw.is_capturing()
        if reducer.settle(self.options.overlap_grad_sync or reducer.started, has_news):
            self._take_in_changes()
            reducer.flush()

    def forget_gradients(self) -> None:
        """Discards the gradients that have been reduced."""
        self._reducer.reset()
        self._streams.clear()
        self._deferred_scaling = self._deferred_clip = None

    def defer_unscale(self, scaling: Scaling) -> None:
        """Measures at once, since the scaler must learn of an overflow even if no step follows."""
        self._deferred_scaling, self._unscaled_norm = scaling, self._measure(scaling)

    def _measure(self, scaling: Scaling) -> Tensor:
        with self._fw.no_grad():
            return self._owner._engine.measure(*self._reduced(self._owner._request()), scaling)

    def unscale_grads(self, *, grad_scaler: Any) -> None:
        """As `grad_scaler.unscale_(optimizer)`: the next step unscales. Collective."""
        if not isinstance(grad_scaler, _OurScaler):
            raise TypeError(f"{SHARDED} needs twinstep's GradScaler")
        grad_scaler.unscale_(self._optimizer())

    def clip_grad_norm(self, max_norm: float) -> Tensor:
        """Has the next step clip as `clip_grad_norm_` would, and returns the norm. Collective.

        Call `unscale_grads` first, or the norm that is returned still carries the loss scale.
        """
        fw = self._fw
        limit = checks.real("max_norm", fw.number("max_norm", max_norm), "[]")
        earlier = self._deferred_clip.clip_norm if self._deferred_clip else limit
        self._deferred_clip = self._clip_for_limits
        self._deferred_clip.clip_norm = min(limit, earlier)
        if self._deferred_scaling is None or self._unscaled_norm is None:
            return self._measure(Scaling())
        return fw.copy(self._unscaled_norm)

    def _with_deferred_clip(self, request: Request) -> Request:
        if (deferred := self._deferred_clip) is None:
            return request
        own = {id(group.clip): group.clip for group in request.groups}
        if any(kind_of(clip) != "scope" for clip in own.values()):
            raise ValueError("clip_grad_norm cannot be combined with a clip of each tensor")
        if len(own) > 1:
            raise ValueError("clip_grad_norm cannot be combined with groups that clip differently")
        if (clip := own.popitem()[1]) is not None and limit_and_eps(clip)[0] <= deferred.clip_norm:
            return request  # one clip after another comes to the lower limit
        return request._replace(groups=[group._replace(clip=deferred) for group in request.groups])

    # The step.

    def state_request(self, request: Request) -> Request:
        return self._layout.state_request(request)

    def _reduced(self, request: Request) -> tuple[Request, Grads]:
        self.param_sync()
        self._layout.refuse_moved()
        self._finish_reducing(request)
        request = self._with_deferred_clip(self.state_request(request))
        return request, self._layout.gradients(request)

    def step(self, request: Request, has_stock_scaler: bool) -> None:
        """The optimizer's update: gradients in, weights out. Collective."""
        fw, shards = self._fw, self._reducer.shards
        self._refuse_other_clip(request)
        if has_stock_scaler:
            raise TypeError("the stock GradScaler cannot see sharded gradients; use twinstep's")
        request, grads = self._reduced(request)
        for bucket in self._reducer.buckets:
            if bucket.wire is not bucket.weights:  # someone may have written the model
                fw.assign(*(shards.part(t, shards.rank) for t in (bucket.wire, bucket.weights)))
        engine = self._owner._engine
        engine.step(request, grads, engine.scaling or self._deferred_scaling)
        self.forget_gradients()
        self.state.consolidated = None

        self._hooks.mark_written(self._layout.params)
        overlap = self.options.overlap_param_sync
        for bucket in reversed(self._reducer.buckets):  # as forward will need them
            bucket.gathering = partial(shards.all_gather(bucket.wire, may_be_dropped=overlap))
        # If a parameter's layer did not run, no hook waits for it, and it may be used anyway.
        self._wait_for([p for p in self._layout.params if not (overlap and id(p) in self._used)])
        self._used.clear()

    def _wait_for(self, params: Sequence[Tensor] | None = None) -> None:
        if params is None:
            return self.param_sync()
        for param in params:
            if home := self._layout.homes.get(id(param)):
                home[0].finish_gathering(self._fw)
                self._used.add(id(param))

    def param_sync(self) -> None:
        """Waits until the parameters are whole. Only `overlap_param_sync` makes that necessary."""
        for bucket in self._reducer.buckets:
            bucket.finish_gathering(self._fw)

    # State.

    def idle_ranks(self) -> Ranks:
        """Returns all ranks, once none of our collectives is in flight."""
        self.param_sync()
        self._reducer.drain()
        return self._reducer.everyone

    def consolidate_state_dict(self) -> None:
        """Gathers the state on rank 0's host, for `state_dict()` until a step. Collective."""
        self.idle_ranks()
        self.state.consolidate()

    def prepare_load(
        self, request: Request, records: Mapping[int, Record], extras: Mapping[str, Any] | None
    ) -> Action:
        """Collective. The caller runs it `jointly`, with whatever else may refuse the load."""
        fw, everyone = self._fw, self._reducer.everyone
        new = self._newcomers(request)
        everyone.agree({"the number of parameters that have thawed": len(new)})
        if new:
            self._take_in_changes()
        records, extras = self.state.own_part(request, records, extras)
        load = self._owner._prepare_own_load(request, records, extras)
        everyone.agree(
            agreement.of_groups(fw, request) | agreement.of_loaded_state(fw, records, extras)
        )

        def load_and_forget() -> None:
            self.state.consolidated = None
            self.comparison.renew()
            load()

        return load_and_forget


def _call(shards: "weakref.ref[Shards]", method: Callable[..., None], *arguments: Any) -> None:
    """Is for hooks, which must not keep a discarded optimizer at work."""
    if (alive := shards()) is not None:
        method(alive, *arguments)
