"""PyTorch, as the shared logic sees it."""

import math
import operator
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from itertools import starmap
from typing import Any

from twinstep.torch.ops import OPS  # isort: skip  (first: it explains a missing torch)

import numpy as np
import torch
from torch import Tensor

from twinstep.core.framework import threads
from twinstep.core.framework.base import Call, Framework, Refused
from twinstep.core.framework.ranks import Axes, Ranks
from twinstep.torch import ranks

_CALLS = {name: op._op for name, op in OPS.items()}  # the operators without their Python wrappers
_PLAIN_TYPES = {torch.Tensor, torch.nn.Parameter}
_layout = operator.attrgetter("layout")


def _is_wrapper(tensor: Tensor) -> bool:
    """DTensor and its like have no memory of their own."""
    return type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


class Torch(Framework):
    name = "torch"
    tensor = torch.Tensor
    ops_see_strides = True
    host = torch.device("cpu")

    def __init__(self) -> None:
        self.address = torch.Tensor.data_ptr
        self.device = operator.attrgetter("device")
        self.is_contiguous = torch.Tensor.is_contiguous
        self.numel = torch.Tensor.numel

    def run(
        self, op: str, device: Any, tensors: Sequence[object], numbers: Sequence[float]
    ) -> None:
        try:
            _CALLS[op](*tensors, *numbers, threads.chosen or torch.get_num_threads())
        except ValueError as error:
            raise Refused(*error.args) from None

    def run_once(self, op: str, calls: Iterable[Call]) -> Callable[[], None]:
        count = threads.chosen or torch.get_num_threads()
        arguments = [(*tensors, *numbers, count) for _, tensors, numbers in calls]
        pending = starmap(_CALLS[op], arguments)

        def run() -> None:
            try:
                deque(pending, maxlen=0)
            except ValueError as error:
                raise Refused(*error.args) from None

        return run

    def no_grad(self) -> AbstractContextManager[Any]:
        return torch.no_grad()

    def dtype_name(self, dtype: Any) -> str:
        return str(dtype).removeprefix("torch.")

    def is_gpu(self, device: Any) -> bool:
        if device.type not in ("cpu", "cuda"):
            raise ValueError(f"twinstep runs on the CPU and on CUDA, but got device {device}")
        return bool(device.type == "cuda")

    def gpu_number(self, device: Any) -> int | None:
        return device.index if self.is_gpu(device) else None

    def stream(self, device: Any) -> int:
        return torch.cuda.current_stream(device).cuda_stream if device.type == "cuda" else 0

    def is_capturing(self) -> bool:
        return bool(torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())

    def empty(self, shape: Sequence[int], dtype: str, device: Any) -> Tensor:
        return torch.empty(shape, dtype=getattr(torch, dtype), device=device)

    def full(self, size: int, value: float, dtype: str, device: Any) -> Tensor:
        with torch.inference_mode(False):  # state outlives the mode of its first step
            return torch.full((size,), value, dtype=getattr(torch, dtype), device=device)

    def pinned_zero(self) -> Tensor:
        return torch.zeros(1, dtype=torch.int64, device="cpu", pin_memory=True)

    def from_numpy(self, array: np.ndarray) -> Tensor:
        if array.dtype == np.uint16:
            return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
        return torch.from_numpy(array)

    def to_numpy(self, tensor: Tensor) -> np.ndarray:
        tensor = tensor.detach().cpu()
        if tensor.dtype == torch.bfloat16:
            return tensor.view(torch.int16).numpy().view(np.uint16)
        return tensor.numpy()

    def convert(self, tensor: Tensor, dtype: str | None, device: Any) -> Tensor:
        return tensor.to(device=device, dtype=dtype and getattr(torch, dtype))

    def copy(self, tensor: Tensor) -> Tensor:
        return tensor.clone(memory_format=torch.contiguous_format)

    def assign(self, target: Tensor, source: Tensor) -> None:
        target.copy_(source)

    def clear(self, tensor: Tensor) -> None:
        tensor.zero_()

    def maximum(self, a: Tensor, b: Tensor) -> Tensor:
        return torch.maximum(a, b)

    def view(self, flat: Tensor, offset: int, shape: Sequence[int]) -> Tensor:
        return flat.narrow(0, offset, math.prod(shape)).view(shape) if shape else flat[offset]

    def strides(self, tensor: Tensor) -> Sequence[int]:
        return tensor.stride()

    def permute(self, tensor: Tensor, order: Sequence[int]) -> Tensor:
        return tensor.permute(order)

    def all_dense(self, tensors: Sequence[Tensor]) -> bool:
        return self.ops_can_judge(tensors) and set(map(_layout, tensors)) <= {torch.strided}

    def why_not_dense(self, tensor: Tensor) -> str:
        if not _is_wrapper(tensor):
            return f"sparse ({tensor.layout})"
        kind = type(tensor).__name__
        return f"a {kind}, a tensor subclass whose __torch_dispatch__ hides its memory"

    def ops_can_judge(self, tensors: Sequence[Tensor]) -> bool:
        return set(map(type, tensors)) <= _PLAIN_TYPES or not any(map(_is_wrapper, tensors))

    def merge_sparse(self, grad: Tensor) -> Tensor:
        if _is_wrapper(grad) or not grad.is_sparse:
            raise TypeError(
                f"twinstep takes dense and sparse COO gradients, got a {type(grad).__name__} "
                f"with layout {grad.layout}"
            )
        return grad.coalesce()

    def sparse_values(self, grad: Tensor) -> Tensor:
        return grad._values()

    def has_ranks(self) -> bool:
        return ranks.initialized()

    def ranks(self, process_group: Any) -> Ranks:
        return ranks.of(self, process_group)

    def any_sharded(self, params: Sequence[Tensor]) -> bool:
        return not set(map(type, params)) <= _PLAIN_TYPES and any(map(ranks.is_dtensor, params))

    def shard_of(self, param: Tensor, apart: Axes) -> tuple[Tensor, Axes, bool]:
        return ranks.shard_of(self, param)

    def reduced(self, param: Tensor, grad: Tensor) -> Tensor:
        if (
            ranks.is_dtensor(grad)
            and ranks.is_dtensor(param)
            and grad.placements != param.placements
        ):
            return grad.redistribute(placements=param.placements)
        return grad

    def local(self, tensor: Tensor) -> Tensor:
        return tensor._local_tensor if ranks.is_dtensor(tensor) else tensor


FRAMEWORK = Torch()
