"""A tally is what the device holds of one parameter's clipping. See `ts_tally`."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from twinstep import _core
from twinstep.core.atomic import Action
from twinstep.core.framework.base import Framework
from twinstep.core.framework.tensors import Device, Tensor
from twinstep.core.gradients.tensor_clips import AdaptiveClip
from twinstep.core.step.state import Region

_WIDTH = len(_core.TALLY_FIELDS)
_STATE = _core.TALLY_FIELDS.index("norms_seen") + 1  # the first columns, which are saved
_SETTINGS = _core.TALLY_FIELDS.index(AdaptiveClip.SETTINGS[0])  # the last columns start here


class _Table(NamedTuple):
    """The tallies of the parameters that got theirs together, on one device."""

    buffer: Tensor
    device: Device
    settings: np.ndarray  # as the device has them


class Tallies:
    """One optimizer's tallies. Each stays at its address, unless its parameter changes device."""

    def __init__(self, fw: Framework) -> None:
        self._fw = fw
        self._rows: dict[int, tuple[Tensor, _Table, int]] = {}  # by id of the parameter

    def region(self, param: Tensor) -> Region:
        _, table, row = self._rows[id(param)]
        return Region(table.buffer, row * _WIDTH)

    def state(self, param: Tensor) -> Tensor:
        """A view of the running norm and of the count of norms seen."""
        return self._fw.view(*self.region(param), [_STATE])

    def provide(self, params: Sequence[Tensor]) -> bool:
        """Gives each parameter a tally on its device. Returns whether any is new."""
        fw, lacking = self._fw, defaultdict[Device, dict[int, Tensor]](dict)
        for param, device in zip(params, fw.devices(params), strict=True):
            if (held := self._rows.get(id(param))) is None or held[1].device != device:
                lacking[device][id(param)] = param
        for device, new in lacking.items():
            fw.refuse_capture("creating a clip's state (run one eager step first)")
            settings = np.zeros((len(new), _WIDTH - _SETTINGS))
            table = _Table(fw.full(len(new) * _WIDTH, 0, "float64", device), device, settings)
            for row, (key, param) in enumerate(new.items()):
                if key in self._rows:
                    fw.assign(fw.view(table.buffer, row * _WIDTH, [_STATE]), self.state(param))
                self._rows[key] = param, table, row
        return bool(lacking)

    def set_clips(self, params: Sequence[Tensor], settings: Sequence[Sequence[float]]) -> None:
        """Writes those of the adaptive clip's settings that have changed, without waiting."""
        wanted: dict[int, tuple[_Table, np.ndarray]] = {}
        for param, own in zip(params, settings, strict=True):
            _, table, row = self._rows[id(param)]
            if id(table) not in wanted:
                wanted[id(table)] = table, table.settings.copy()
            wanted[id(table)][1][row] = own
        for table, values in wanted.values():
            if not np.array_equal(values, table.settings):
                fw, shape = self._fw, [len(values), _WIDTH]
                tensors = fw.view(table.buffer, 0, shape), fw.from_numpy(values)
                fw.run("write", table.device, tensors, (_SETTINGS,))
                table.settings[...] = values

    def _copies(self) -> dict[int, tuple[Tensor, np.ndarray]]:
        """Each buffer with its values as rows, by its id. This waits for a GPU."""
        buffers = {id(table.buffer): table.buffer for _, table, _ in self._rows.values()}
        return {k: (b, self._fw.to_numpy(b).reshape(-1, _WIDTH).copy()) for k, b in buffers.items()}

    def saved(self, params: Sequence[Tensor]) -> list[list[float]]:
        """Each parameter's running norm and count, which are 0 if it has no tally."""
        copies = self._copies()
        found = {
            key: copies[id(table.buffer)][1][row, :_STATE].tolist()
            for key, (_, table, row) in self._rows.items()
        }
        return [found.get(id(param), [0.0] * _STATE) for param in params]

    def prepare_load(self, saved: Mapping[int, Sequence[float]]) -> Action:
        """`saved` is by id of the parameter. All other tallies start afresh."""
        fw, copies = self._fw, self._copies()
        for key, (_, table, row) in self._rows.items():
            copies[id(table.buffer)][1][row, :_STATE] = saved.get(key, 0)
        writes = [(buffer, fw.from_numpy(rows.reshape(-1))) for buffer, rows in copies.values()]

        def load() -> None:
            for write in writes:
                fw.assign(*write)

        return load
