"""The step counts in a state dict, which a checkpoint tool may load in place.

Stock's state dict holds its live beta powers, so such a load needs no `set_state_dict`. Ours holds
the live moments, but its powers and tags are made for it, and have to be read back.
"""

from collections.abc import Mapping
from typing import Any

from paddle import Tensor

from twinstep.core.step.request import Request
from twinstep.paddle.optimizer.state.extras import Tag, as_array, with_running_norms
from twinstep.paddle.optimizer.state.names import StockNames
from twinstep.paddle.optimizer.state.state_dict import step_of

Counts = Mapping[int, tuple[Tensor, Mapping[str, Tensor]]]  # by id: the tag, and the powers


def _bytes(tag: Tensor, powers: Mapping[str, Tensor]) -> list[bytes]:
    return [as_array(tensor).tobytes() for tensor in (tag, *powers.values())]


class LentCounts:
    """The tags and powers of one state dict. They are small, and on the host."""

    def __init__(self, counts: Counts) -> None:
        self._counts = counts
        self._as_lent = {key: _bytes(*each) for key, each in counts.items()}

    def was_written(self) -> bool:
        return any(_bytes(*each) != self._as_lent[key] for key, each in self._counts.items())

    def read(
        self, request: Request, names: StockNames
    ) -> tuple[dict[int, int | None], Mapping[str, Any] | None]:
        """The step counts that were written, by position, and the extras if a tag was."""
        steps, tags, extras = {}, {}, None
        for position, key in enumerate(map(id, request.params)):
            if key not in self._counts:
                continue
            tensor, powers = self._counts[key]
            tag = tags[position] = Tag.read(tensor.name, tensor)
            if (now := _bytes(tensor, powers)) != self._as_lent[key]:
                steps[position] = step_of(request, position, tag, powers, names)
                if now[0] != self._as_lent[key][0]:
                    extras = tag.extras()
        return steps, extras and with_running_norms(extras, tags, len(request.params))
