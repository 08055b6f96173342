"""Safetensors files, written a piece at a time and read through a memory map.

The safetensors library checks every file that is read. It cannot write for us, because it wants all
tensors in host memory at once, nor hand over bfloat16 without a framework.
"""

import contextlib
import json
import math
import os
import struct
import uuid
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

# Our name: the file's name, and the NumPy type that carries it.
_DTYPES = {
    "float64": ("F64", "<f8"),
    "float32": ("F32", "<f4"),
    "float16": ("F16", "<f2"),
    "bfloat16": ("BF16", "<u2"),
    "int64": ("I64", "<i8"),
    "int32": ("I32", "<i4"),
    "int16": ("I16", "<i2"),
    "int8": ("I8", "i1"),
    "uint8": ("U8", "u1"),
    "bool": ("BOOL", "?"),
    "complex64": ("C64", "<c8"),
}
_FROM_FILE = {code: (name, carrier) for name, (code, carrier) in _DTYPES.items()}


class Source(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    pieces: Iterable[np.ndarray]  # in row-major order; consumed while the file is written


class Stored(NamedTuple):
    dtype: str
    array: np.ndarray


def _item_size(source: Source) -> int:
    return np.dtype(_DTYPES[source.dtype][1]).itemsize


def file_order(tensors: Mapping[str, Source]) -> list[str]:
    """The widest first, so that every tensor is aligned."""
    for name, source in tensors.items():
        if source.dtype not in _DTYPES:
            raise TypeError(f"cannot save {name!r}: the file format has no {source.dtype}")
    return sorted(tensors, key=lambda name: -_item_size(tensors[name]))


def write(path: Path, tensors: Mapping[str, Source], metadata: Mapping[str, str]) -> None:
    """Until the new file is whole and on disk, `path` stays what it was."""
    order = file_order(tensors)
    header: dict[str, object] = {"__metadata__": dict(metadata)}
    end = 0
    for name in order:
        dtype, shape, _ = tensors[name]
        begin, end = end, end + math.prod(shape) * _item_size(tensors[name])
        header[name] = {"dtype": _DTYPES[dtype][0], "shape": shape, "data_offsets": [begin, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)

    path = path.resolve()  # replace a link's target, not the link
    partial = path.with_name(f"{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        with partial.open("xb") as file:
            file.write(struct.pack("<Q", len(text)) + text)
            for name in order:
                for piece in tensors[name].pieces:
                    file.write(np.ascontiguousarray(piece).reshape(-1).view(np.uint8).data)
            if file.tell() != 8 + len(text) + end:
                raise RuntimeError("a tensor changed its size while it was being saved")
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        with contextlib.suppress(OSError):  # some network file systems cannot sync a folder
            os.fsync(folder)
    finally:
        os.close(folder)


def read(path: Path) -> tuple[dict[str, Stored], dict[str, str]]:
    import safetensors  # here, so that training needs only NumPy

    with path.open("rb") as file:
        try:
            with safetensors.safe_open(path, framework="numpy"):
                pass
        except safetensors.SafetensorError as error:
            raise ValueError(f"{path} is truncated, or not a safetensors file: {error}") from None
        (length,) = struct.unpack("<Q", file.read(8))
        header = json.loads(file.read(length))
        data = np.asarray(np.memmap(file, np.uint8, "c"))[8 + length :]
    metadata = header.pop("__metadata__", None) or {}
    tensors = {}
    for name, entry in header.items():
        if entry["dtype"] not in _FROM_FILE:
            raise ValueError(
                f"{path} holds {name!r} as {entry['dtype']}, which twinstep never writes"
            )
        dtype, carrier = _FROM_FILE[entry["dtype"]]
        array = data[slice(*entry["data_offsets"])].view(carrier).reshape(entry["shape"])
        tensors[name] = Stored(dtype, np.require(array, requirements="A"))
    return tensors, metadata
