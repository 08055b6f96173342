"""ClipGradByGlobalNorm, but for how each framework calls it."""

from collections.abc import Sequence
from itertools import compress
from typing import Any, ClassVar

from twinstep.core import checks
from twinstep.core.framework import Framework, Tensor
from twinstep.core.gradients import Gradients, need_clip
from twinstep.core.ranks import declared


def limit_and_eps(clip: Any) -> tuple[float, float]:
    """Read at each use, since users change `clip_norm` during a run. Paddle's clip has no eps."""
    eps = clip.eps if isinstance(clip, GlobalNormClip) else 0.0
    return checks.real("clip_norm", clip.clip_norm, "[]"), checks.real("eps", eps)


class GlobalNormClip:
    _fw: ClassVar[Framework]

    def __init__(
        self,
        clip_norm: float,
        group_name: str = "default_group",
        auto_skip_clip: bool = False,
        *,
        eps: float = 0.0,
        process_group: Any = None,
    ) -> None:
        self.clip_norm = checks.real("clip_norm", self._fw.number("clip_norm", clip_norm), "[]")
        self.eps = checks.real("eps", eps)
        self.group_name = group_name
        self._apart = declared(self._fw, process_group)
        # Gradients with a norm that is not finite are always left alone, which is all it asks for.
        self.auto_skip_clip = checks.flag("auto_skip_clip", auto_skip_clip)
        self._norm: tuple[Tensor, int] | None = None  # a vector of norms, and the index of ours

    @property
    def grad_norm(self) -> Tensor | None:
        """The norm of what this clip last covered, before clipping. None before its first use."""
        return None if self._norm is None else self._fw.copy(self._fw.view(*self._norm, []))

    def _clip(self, params: Sequence[Tensor], grads: Sequence[Tensor | None]) -> None:
        limit, eps = limit_and_eps(self)
        covered = need_clip(params)
        params, grads = list(compress(params, covered)), list(compress(grads, covered))
        self._norm = Gradients(self._fw, params, grads, True, self._apart).clip(2.0, limit, eps), 0

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_norm": None}

    def __repr__(self) -> str:
        return f"{type(self).__name__}(clip_norm={self.clip_norm}, eps={self.eps})"

    __str__ = __repr__
