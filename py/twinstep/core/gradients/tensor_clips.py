"""The settings of the clips that look at each tensor's own norm. A step does their arithmetic."""

from abc import ABC
from typing import Any, ClassVar

from twinstep.core import checks
from twinstep.core.framework.base import Framework


class AnyOwnNormClip(ABC):  # noqa: B024
    """Stands for our ClipGradByNorm, and for a stock class that does the same."""


@AnyOwnNormClip.register
class OwnNormClip:
    """What the two frameworks' ClipGradByNorm classes share."""

    _fw: ClassVar[Framework]

    def __init__(self, clip_norm: float) -> None:
        self.clip_norm = checks.real("clip_norm", self._fw.number("clip_norm", clip_norm), "[]")

    def __repr__(self) -> str:
        return f"{type(self).__name__}(clip_norm={self.clip_norm})"

    __str__ = __repr__


class AdaptiveClip:
    """What the two frameworks' ClipGradByAdaptiveNorm classes share."""

    _fw: ClassVar[Framework]
    SETTINGS = ("ratio", "beta", "warmup_steps")

    def __init__(
        self,
        clip_norm: float = 1.0,
        *,
        ratio: float = 1.04,
        beta: float = 0.99,
        warmup_steps: int = 100,
    ) -> None:
        self.clip_norm = checks.real("clip_norm", self._fw.number("clip_norm", clip_norm), "(]")
        self.ratio, self.beta, self.warmup_steps = ratio, beta, warmup_steps
        self._settings()

    def _settings(self) -> tuple[float, float, int]:
        """Reads them anew, since a program may change them in a run."""
        return (
            checks.real("ratio", self.ratio, "[)", 1),
            checks.real("beta", self.beta, "[]", 0, 1),
            checks.whole_number("warmup_steps", self.warmup_steps),
        )

    def _refuse_alone(self, *_: Any) -> Any:
        raise TypeError(
            f"{type(self).__name__} keeps its running norms in the optimizer's state, so it works "
            "only as the grad_clip of a twinstep optimizer. For another optimizer, use "
            "CombinedOptimizer([optimizer], grad_clip=clip)."
        )

    def __repr__(self) -> str:
        settings = ", ".join(f"{name}={getattr(self, name)}" for name in self.SETTINGS)
        return f"{type(self).__name__}(clip_norm={self.clip_norm}, {settings})"

    __str__ = __repr__


def kind_of(clip: Any) -> str:
    """Returns a key of `_core.CLIP_KINDS`, for a fused clip or None."""
    if isinstance(clip, AdaptiveClip):
        return "adaptive"
    return "own" if isinstance(clip, AnyOwnNormClip) else "scope"
