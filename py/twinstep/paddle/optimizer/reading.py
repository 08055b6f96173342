"""Reads a Paddle optimizer's groups, clips and rate, which programs may change at any time."""

import operator
import weakref
from abc import abstractmethod
from collections.abc import Mapping
from types import NoneType
from typing import Any, ClassVar

import numpy as np
import paddle
from paddle.optimizer.lr import LRScheduler
from typing_extensions import override

from twinstep._core import attributes
from twinstep.core.gradients.clip import LimitClips
from twinstep.core.gradients.find import Grads
from twinstep.core.step.engine import OtherClip
from twinstep.core.step.options import Group
from twinstep.core.step.request import Request
from twinstep.core.step.watch import Watch
from twinstep.paddle.auto_parallel import steps as auto_parallel
from twinstep.paddle.clip import CLIPS
from twinstep.paddle.framework import FRAMEWORK
from twinstep.paddle.optimizer import gradients, static
from twinstep.paddle.optimizer.groups import (
    Groups,
    IsDecayed,
    Kind,
    RateOf,
    groups_of,
    is_fusable,
    kinds_of,
    parameters_of,
    watch_groups,
    watch_kinds,
)
from twinstep.paddle.ranks import fleet_axes

_PLAIN_CLIPS = {NoneType, float, int, *CLIPS}
_given_clip = operator.methodcaller("get", "grad_clip")
# What a step reads of every optimizer. `_settings` names the rest.
_READ = (
    *("_param_groups", "_parameter_list", "_grad_clip", "regularization", "_options", "_mp_groups"),
    *("_lr_ratio", "_apply_decay_param_fun", "_default_dict", "_by_fleet", "_exposed_tags"),
)


class ReadsGroups(static.AppendsSteps):
    """The part of `PaddleOptimizer` that turns its attributes into a request."""

    _settings: ClassVar[tuple[str, ...]]  # the attributes that `_read_group` reads
    _lr_ratio: RateOf | None = None
    _apply_decay_param_fun: IsDecayed | None = None
    _lazy_mode = False
    _by_fleet = False  # whether the last step came through fleet's way in
    _exposed_rate: np.ndarray | None = None  # what `_global_learning_rate` shows, and our copy
    _limit_clips: LimitClips
    _defaults_seen: dict[str, Any]

    @abstractmethod
    def _read_group(self, settings: Mapping[str, Any], kind: Kind, lr: float) -> Group:
        """Reads the rule's settings and the weight decay from a group, or else from `self`."""

    def _clips(self, groups: Groups) -> list[Any]:
        return self._limit_clips.resolve([g.get("grad_clip", self._grad_clip) for g in groups])

    @override
    def _request(self) -> Request:
        self._refuse_static("its state belongs to the program; use paddle.static.save and load")
        self._adopt_loaded_seed()
        self._adopt_loaded_extras()
        self._adopt_written_defaults()
        return self._request_for(groups_of(self), self._current_rate())

    def _request_for(self, groups: Groups, lr: float) -> Request:
        """Splits Paddle's groups further, by the settings that single parameters can have."""
        params, clips = (
            [param for group in groups for param in group["params"]],
            self._clips(groups),
        )
        kinds, kind_of = kinds_of(groups, params, self._lr_ratio, self._apply_decay_param_fun)
        fused = [clip if clip is not None and is_fusable(clip) else None for clip in clips]
        rows = [
            self._read_group(groups[kind.group], kind, lr * kind.multiplier * kind.ratio)
            .with_format(FRAMEWORK, groups[kind.group])
            ._replace(clip=fused[kind.group])
            for kind in kinds
        ]
        self._multipliers = [kind.multiplier for kind in kinds], [kind.ratio for kind in kinds]
        return Request(
            self._update_rule, params, kind_of, rows, self._options, mp_groups=self._mp_groups
        )

    def _adopt_written_defaults(self) -> None:
        """With groups, stock copies `_default_dict` into `_beta1` and the like in every step."""
        for key, value in self._default_dict.items():
            if value is not self._defaults_seen.get(key):
                if f"_{key}" in self._settings and groups_of(self) is self._param_groups:
                    setattr(self, f"_{key}", value)
                self._defaults_seen[key] = value

    def _current_rate(self) -> float:
        """Stock steps by what a program writes into `_global_learning_rate()`, if no schedule."""
        if (exposed := self._exposed_rate) is None:
            return float(self.get_lr())
        if exposed[0] != exposed[1] and not isinstance(self._learning_rate, LRScheduler):
            self.set_lr(float(exposed[0]))
        exposed[:] = rate = float(self.get_lr())
        return rate

    @override
    def _watch(self) -> Watch:
        watch, params = Watch(), parameters_of(self)
        watch.attributes(weakref.proxy(self), (*_READ, *self._settings))
        watch.attribute([self.regularization], "_coeff")
        watch.contents(self._default_dict)
        watch_groups(watch, self)
        watch_kinds(watch, params, self._lr_ratio, self._apply_decay_param_fun)
        return watch

    @override
    def _learning_rates(self) -> list[float] | None:
        multipliers, ratios = self._multipliers
        rate = float(self.get_lr()) if self._exposed_rate is None else self._current_rate()
        return list(map(operator.mul, map(rate.__mul__, multipliers), ratios))

    @override
    def _step_request(self) -> Request:
        request = auto_parallel.checked(self, self._request())
        self._state.refuse_other_kinds()
        if not FRAMEWORK.has_ranks() or request.mp_groups:
            return request
        clips = self._clips(groups_of(self))
        return request._replace(
            mp_groups=fleet_axes(FRAMEWORK, request.params, clips, self._by_fleet)
        )

    # Clips that cannot be fused.

    @override
    def _other_clip(self, request: Request) -> OtherClip | None:
        clip = self._other_clip_for(groups_of(self), request)
        return clip and gradients.on_dense(request, clip)

    def _other_clip_for(self, groups: Groups, request: Request) -> OtherClip | None:
        """As stock does, it calls such a clip once for each group."""
        calls: list[tuple[Any, range]] = []
        end, params = 0, request.params
        for group, clip in zip(groups, self._clips(groups), strict=True):
            begin, end = end, end + len(group["params"])
            if clip is not None and not is_fusable(clip):
                calls.append((clip, range(begin, end)))

        def clip_all(grads: Grads) -> Grads:
            clipped = list(grads)
            for clip, positions in calls:
                pairs = {id(params[i]): (params[i], grads[i]) for i in positions}.values()
                result = {id(p): g for p, g in clip([(p, g) for p, g in pairs if g is not None])}
                for i in positions:
                    clipped[i] = result.get(id(params[i]))
            return clipped

        return clip_all if calls else None

    @override
    def _has_other_clip(self) -> bool:
        groups, clips = self._param_groups, [self._grad_clip]
        clips += map(_given_clip, groups) if groups and isinstance(groups[0], dict) else ()
        is_plain = _PLAIN_CLIPS.issuperset(map(type, clips))
        if is_plain and not any(attributes(clips, "should_comm_on_shard_dim", False)):
            return False
        return not all(clip is None or is_fusable(clip) for clip in self._clips(groups_of(self)))

    # Stock's ways to the rate.

    @override
    def _global_learning_rate(self, program: Any = None) -> paddle.Tensor:
        """Returns a host tensor that follows the rate, and that a program may write."""
        if not paddle.in_dynamic_mode():
            return super()._global_learning_rate(program)
        if self._exposed_rate is None:
            self._exposed_rate = np.zeros(2, np.float32)
        self._current_rate()
        return FRAMEWORK.view(FRAMEWORK.from_numpy(self._exposed_rate), 0, [])

    @override
    def set_lr(self, value: float) -> None:
        """Sets the rate as stock does, but fills no tensor on the GPU."""
        self._refuse_static("set_lr cannot reach the program; use an LRScheduler")
        if not isinstance(value, int | float):
            raise TypeError(f"set_lr takes a number, got {type(value).__name__}")
        if isinstance(self._learning_rate, LRScheduler):
            raise RuntimeError("set_lr would conflict with this optimizer's LRScheduler")
        self._learning_rate = float(value)
        if self._exposed_rate is not None:
            self._exposed_rate[:] = value
