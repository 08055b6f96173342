"""FP8 delayed scaling: recipes, quantizers and their update. See docs/fp8.md."""

import struct
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

import numpy as np

from twinstep import _core
from twinstep.core import checks
from twinstep.core.fp8.backend import STORAGE, Backend
from twinstep.core.framework.base import Framework
from twinstep.core.framework.tensors import Device, Tensor

DTYPES = ("float32", "bfloat16", "float16")


@dataclass(frozen=True)
class DelayedScaling:
    """How scales follow the absolute maxima (amax) of earlier steps.

    A scale is `largest FP8 value / 2**margin / amax`, where amax is the `"max"` or the
    `"most_recent"` of the last `amax_history_len` steps in which the quantizer ran. `"hybrid"`
    keeps gradients in e5m2 and the rest in e4m3; `"e4m3"` uses e4m3 for all. With `reduce_amax`,
    each step's amax is taken over all ranks.
    """

    margin: int = 0
    fp8_format: str = "hybrid"
    amax_history_len: int = 1024
    amax_compute_algo: str = "max"
    reduce_amax: bool = True

    def __post_init__(self) -> None:
        for name, check, *limits in (
            ("margin", checks.whole_number, 0, _core.FP8_MAX_MARGIN),
            ("fp8_format", checks.choice, ("hybrid", "e4m3")),
            ("amax_history_len", checks.whole_number, 1, 2**24),
            ("amax_compute_algo", checks.choice, ("max", "most_recent")),
            ("reduce_amax", checks.flag),
        ):
            object.__setattr__(self, name, check(name, getattr(self, name), *limits))


def checked_recipe(recipe: Any) -> DelayedScaling:
    if recipe is not None and not isinstance(recipe, DelayedScaling):
        raise TypeError(f"recipe must be an fp8.DelayedScaling, got {type(recipe).__name__}")
    return recipe or DelayedScaling()


def check_dtype(name: str, dtype: str) -> None:
    if dtype not in DTYPES:
        raise TypeError(f"{name} has dtype {dtype}; FP8 takes {', '.join(DTYPES)}")


def check_values(fw: Framework, name: str, tensor: Any) -> None:
    if not fw.is_tensor(tensor):
        raise TypeError(f"{name} must be a {fw.name} tensor, got {type(tensor).__name__}")
    if not fw.all_dense([tensor]):
        raise TypeError(f"{name} must be a dense tensor, neither sparse nor spread over ranks")
    check_dtype(name, fw.dtype(tensor))


@dataclass(frozen=True, eq=False)
class Quantized:
    """`data` is an FP8 tensor of the values times `scale`, which later updates do not change."""

    data: Tensor
    scale: Tensor
    format: str
    dtype: str  # of the values
    backend: Backend = field(repr=False)

    def dequantize(self, dtype: Any = None) -> Tensor:
        """`data / scale`, in `dtype` or else in the dtype that was quantized."""
        backend, fw = self.backend, self.backend.fw
        name = self.dtype if dtype is None else fw.dtype_name(dtype)
        check_dtype("the result", name)
        device = fw.device(self.scale)
        values = fw.empty(self.data.shape, name, device)
        if fw.numel(values):
            tensors = (values, backend.reinterpret(self.data, "uint8"), self.scale)
            fw.run("fp8_dequantize", device, tensors, (_core.FP8_FORMATS[self.format],))
        return values


class Cells(NamedTuple):
    """The tensors of a quantizer that one cast reads and writes."""

    scale: Tensor
    history: Tensor | None  # None if the cast records nothing
    spare: Tensor | None


class Quantizer:
    """The part of a quantizer that both frameworks share. It is mixed into their layer classes."""

    _backend: ClassVar[Backend]
    # The framework's layer class has these.
    _buffers: dict[str, Tensor]
    register_buffer: Any
    training: bool
    scale: Tensor
    amax_history: Tensor

    def _set_up(self, recipe: Any, fp8_format: str, device: Device) -> None:
        self._recipe = recipe = checked_recipe(recipe)
        self._format = checks.choice("fp8_format", fp8_format, STORAGE)
        most_recent = recipe.amax_compute_algo == "most_recent"
        self._row = struct.pack("3q", _core.FP8_FORMATS[self._format], recipe.margin, most_recent)
        # A second record of this step's amax, which is no buffer and so is never broadcast.
        self._spares: dict[Device, Tensor] = {}
        fw = self._backend.fw
        self.register_buffer("scale", fw.copy(fw.view(fw.full(1, 1, "float32", device), 0, [])))
        self.register_buffer("amax_history", fw.full(recipe.amax_history_len, 0, "float32", device))

    @property
    def recipe(self) -> DelayedScaling:
        return self._recipe

    @property
    def format(self) -> str:
        return self._format

    def extra_repr(self) -> str:
        return self._format

    def quantize(self, x: Tensor) -> Quantized:
        """Casts `x * scale`, without a gradient. In training mode it records the amax of `x`."""
        backend, fw = self._backend, self._backend.fw
        check_values(fw, "x", x)
        device = fw.device(self._buffers["scale"])
        cells = self._cells(True, backend.needs_spares())
        x = fw.convert(x.detach(), None, device) if backend.will_move(x) else x.detach()
        codes = fw.empty(x.shape, "uint8", device)
        used_scale = fw.empty([], "float32", device)
        tensors = (used_scale, codes, contiguous(fw, x), *cells)
        fw.run("fp8_quantize", device, tensors, (_core.FP8_FORMATS[self._format],))
        data = backend.reinterpret(codes, STORAGE[self._format])
        return Quantized(data, used_scale, self._format, fw.dtype(x), backend)

    def _cells(self, record: bool, with_spare: bool) -> Cells:
        fw, scale, history = self._backend.fw, self._buffers["scale"], self._buffers["amax_history"]
        if not (record and self.training):
            return Cells(scale, None, None)
        _refuse_strided(fw, [history])
        shared = with_spare and self._recipe.reduce_amax
        return Cells(scale, history, self._spare(fw.device(scale)) if shared else None)

    def _spare(self, device: Device) -> Tensor:
        if device not in self._spares:
            self._spares = {device: self._backend.fw.full(1, 0, "float32", device)}
        return self._spares[device]


def contiguous(fw: Framework, tensor: Tensor) -> Tensor:
    return tensor if fw.is_contiguous(tensor) else fw.copy(tensor)


def _refuse_strided(fw: Framework, histories: list[Tensor]) -> None:
    if not (fw.ops_see_strides or all(map(fw.is_contiguous, histories))):
        raise ValueError("amax_history must be contiguous")


def modules_in(backend: Backend, given: Any, kind: Any) -> list[Any]:
    """The layers of one kind in a model or in several, each once, in a fixed order."""
    found = {}
    single = isinstance(given, backend.module) or not isinstance(given, Iterable)
    for item in [given] if single else given:
        if isinstance(item, kind) and item._backend is backend:
            found[id(item)] = item
        elif isinstance(item, backend.module):
            found |= {id(m): m for _, m in backend.named_modules(item) if isinstance(m, kind)}
        else:
            raise TypeError(
                f"model must be a {backend.fw.name} {backend.module.__name__} or several, "
                f"got {type(item).__name__}"
            )
    return list(found.values())


def update_scales(backend: Backend, given: Any, group: Any) -> None:
    fw = backend.fw
    quantizers = modules_in(backend, given, Quantizer)
    if not quantizers:
        return
    reduced = []
    if backend.has_other_ranks():
        reduced = [q for q in quantizers if q._recipe.reduce_amax]
        quantizers = reduced + [q for q in quantizers if not q._recipe.reduce_amax]

    try:
        _update(backend, quantizers, len(reduced), group)
    except ValueError:  # asking for every device first would take as long as the update
        by_device: dict[Device, list[Quantizer]] = {}
        for q in quantizers:
            by_device.setdefault(fw.device(q.scale), []).append(q)
        if len(by_device) == 1:
            raise
        if reduced:
            raise ValueError(
                "one all-reduce cannot cover quantizers on several devices; call update_scales "
                "once for each device"
            ) from None
        for device in by_device:
            fw.check_device(device)
        for here in by_device.values():
            _update(backend, here, 0, group)


def _update(backend: Backend, quantizers: list[Quantizer], reduced: int, group: Any) -> None:
    """The first `reduced` quantizers take their amax from all ranks."""
    fw = backend.fw
    histories = [q._buffers["amax_history"] for q in quantizers]
    scales = [q._buffers["scale"] for q in quantizers]
    _refuse_strided(fw, histories)
    device = fw.device(scales[0])
    rows = np.frombuffer(bytearray().join([q._row for q in quantizers]), np.int64)
    amaxes = fw.empty([max(reduced, 1)], "float32", device)  # it also tells the operator the device
    if reduced:
        spared = quantizers[:reduced] if backend.broadcasts_buffers else []
        spares = [q._spare(device) for q in spared]
        fw.run("fp8_collect", device, (amaxes, histories[:reduced], spares), ())
        fw.ranks(group).all_reduce(amaxes, maximum=True)
    fw.run("fp8_update", device, (amaxes, histories, scales, fw.from_numpy(rows)), (reduced,))
