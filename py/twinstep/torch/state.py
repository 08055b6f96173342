"""`optimizer.state`, which shows aliases of the engine's buffers.

Programs treat those as stock's tensors: they replace, swap and delete them, and keep them to put
back later. Keys of their own are left alone.
"""

import weakref
from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

import torch

from twinstep._core import contents, has_contents
from twinstep.core.layout import start_of
from twinstep.core.state import RECORD_KEYS, Slot
from twinstep.torch.framework import FRAMEWORK
from twinstep.torch.ops import Watch
from twinstep.torch.ranks import like

State: TypeAlias = dict[Any, dict[str, Any]]


def foreign(record: Mapping[str, Any]) -> dict[str, Any]:
    """What a wrapper such as Lookahead keeps beside our state."""
    return {key: value for key, value in record.items() if key not in RECORD_KEYS}


class Aliases:
    def __init__(self) -> None:
        self._shown: dict[tuple[torch.Tensor, str], torch.Tensor] = {}
        self._contents, self._watch = contents({}), Watch([])
        # Aliases that a program holds outside the state, by id.
        self._lent: weakref.WeakValueDictionary[int, torch.Tensor] = weakref.WeakValueDictionary()

    def show(self, state: State, slots: Iterable[Slot]) -> None:
        earlier, self._shown = self._shown, {}
        for slot in slots:
            param, record = slot.param, {}
            for key, view in slot.views.items():
                alias = earlier.get((param, key))
                if alias is None or not _is_alias(FRAMEWORK.local(alias), view):
                    alias = view.detach() if key == "step" else like(param, view.detach())
                record[key] = self._shown[param, key] = alias
            state[param] = record | foreign(state.get(param, {}))
        self._contents = contents(state)
        self._watch = Watch(list(map(FRAMEWORK.local, self._shown.values())))

    def were_edited(self, state: State) -> bool:
        return not has_contents(state, self._contents) or self._watch.moved()

    def let_go(self, state: State) -> None:
        """Of those that were taken from their place, so that only the program keeps them alive."""
        self._contents, self._watch = [], Watch([])  # edited, until the next `show`
        for (param, key), alias in list(self._shown.items()):
            if state.get(param, {}).get(key) is not alias:
                self.lend(self._shown.pop((param, key)))

    def lend(self, alias: torch.Tensor) -> torch.Tensor:
        """It will keep its values when other state is loaded."""
        local = FRAMEWORK.local(alias)
        self._lent[id(local)] = local
        return alias

    def rescue(self, overwritten: set[tuple[Any, int]]) -> None:
        for key, alias in list(self._lent.items()):
            if start_of(FRAMEWORK, alias) in overwritten:
                with torch.inference_mode(False):
                    alias.data = alias.clone()
                del self._lent[key]


def _is_alias(tensor: torch.Tensor, view: torch.Tensor) -> bool:
    return (tensor.device, tensor.dtype) == (view.device, view.dtype) and tensor.is_set_to(view)
