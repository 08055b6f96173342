"""State that foreign members or programs keep, as parts of its parameters in a file."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from twinstep.core.checkpoint.contents import FOREIGN
from twinstep.core.checkpoint.tensor_file import Stored
from twinstep.core.framework.base import Framework
from twinstep.core.framework.tensors import Tensor

_NUMBER = f"{FOREIGN}number."  # for a Python number, which is stored as a tensor without axes
_TENSOR = f"{FOREIGN}tensor."


def unsavable(member: object, what: str, why: str) -> TypeError:
    return TypeError(
        f"a checkpoint file cannot hold {what} of {type(member).__name__}, {why}; save the "
        "optimizer's state_dict()"
    )


def parts_of(
    fw: Framework, member: object, state: Mapping[Any, Any]
) -> Iterator[tuple[str, Tensor]]:
    """Yields one parameter's state as tensors, with the names of their parts in a file."""
    for key, value in state.items():
        is_tensor = fw.is_tensor(value) and fw.all_dense([value])
        if fw.is_tensor(value) and not is_tensor:
            raise unsavable(member, repr(key), f"which is {fw.why_not_dense(value)}")
        if (
            not isinstance(key, str)
            or "/" in key
            or not (is_tensor or type(value) in (int, float, bool))
        ):
            raise unsavable(member, repr(key), f"which is a {type(value).__name__}")
        number = None if is_tensor else fw.from_numpy(np.array([value])).reshape([])
        yield (_TENSOR + key, value) if number is None else (_NUMBER + key, number)


def state_of(fw: Framework, parts: Mapping[str, Stored]) -> dict[str, Any]:
    """Reverses `parts_of`. The tensors are copies, since the optimizer may keep them."""
    state: dict[str, Any] = {}
    for part, (_, array) in parts.items():
        if part.startswith(_NUMBER):
            state[part.removeprefix(_NUMBER)] = array.item()
        elif part.startswith(_TENSOR):
            flat = fw.copy(fw.from_numpy(array.reshape(-1)))
            state[part.removeprefix(_TENSOR)] = flat.reshape(array.shape)
    return state
