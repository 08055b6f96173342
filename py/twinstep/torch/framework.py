"""PyTorch, as the shared logic sees it."""

import math
import operator
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from itertools import compress, starmap
from typing import Any

from twinstep.torch.ops import OPS  # isort: skip  (first: it explains a missing torch)

import numpy as np
import torch
from torch import Tensor

from twinstep._core import are_present, attributes, same_objects
from twinstep.core.framework import threads
from twinstep.core.framework.base import Framework, OperatorCall, Parts, Refused
from twinstep.core.framework.ranks import Axes, Cut, Ranks
from twinstep.torch import ranks
from twinstep.torch.marker import ShardedGradient

_CALLS = {name: op._op for name, op in OPS.items()}  # the operators without their Python wrappers
_layout = operator.attrgetter("layout")


def _placements(specs: list[Any]) -> list[Any]:
    return attributes(specs, "placements", None)


def _is_wrapper(tensor: Tensor) -> bool:
    """DTensor and its like have no memory of their own."""
    if isinstance(tensor, ShardedGradient):
        raise RuntimeError(tensor.refusal)
    return type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


class Torch(Framework):
    name = "torch"
    tensor = torch.Tensor
    ops_see_strides = True
    host = torch.device("cpu")
    plain_types = (torch.nn.Parameter, torch.Tensor)
    placement_attributes = ("_local_tensor", "_spec")
    linear_output_axis = 0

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

    def run_once(self, op: str, calls: Iterable[OperatorCall]) -> Callable[[], None]:
        count = threads.chosen or torch.get_num_threads()
        arguments = [(*tensors, *numbers, count) for _, tensors, numbers in calls]
        pending = starmap(_CALLS[op], arguments)

        def run() -> None:
            try:
                deque(pending, maxlen=0)
            except ValueError as error:
                raise Refused(*error.args) from None

        return run

    def hold(self, tensors: list[Tensor]) -> Tensor:
        return _CALLS["hold"](tensors, 0)

    def no_grad(self) -> AbstractContextManager[Any]:
        return torch.no_grad()

    def without_grad(self, function: Callable[..., Any], *arguments: Any) -> Any:
        had_grad = torch.is_grad_enabled()
        try:
            torch._C._set_grad_enabled(False)
            return function(*arguments)
        finally:
            torch._C._set_grad_enabled(had_grad)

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
        return bool(torch.cuda._initialized and torch.cuda.is_current_stream_capturing())

    def empty(self, shape: Sequence[int], dtype: str, device: Any) -> Tensor:
        return torch.empty(shape, dtype=getattr(torch, dtype), device=device)

    def filled(
        self, shape: Sequence[int], value: float, dtype: str, device: Any, order: Sequence[int] = ()
    ) -> Tensor:
        kind, order = getattr(torch, dtype), tuple(order or range(len(shape)))
        with torch.inference_mode(False):  # state outlives the mode of its first step
            return torch.empty_permuted(shape, order, dtype=kind, device=device).fill_(value)

    def alias(self, tensor: Tensor) -> Tensor:
        return tensor.detach()

    def rebind(self, tensor: Tensor, source: Tensor) -> None:
        tensor.data = source
        if ranks.is_dtensor(tensor):
            tensor._local_tensor, tensor._spec = source._local_tensor, source._spec

    def can_rebind(self, tensor: Tensor) -> bool:
        return tensor._base is None or tensor._base.numel() == tensor.numel()

    def pinned_zeros(self, size: int) -> Tensor:
        return torch.zeros(size, dtype=torch.int64, device="cpu", pin_memory=True)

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

    def operand_dtype(self, device: Any, is_exact: bool) -> str:
        has_bfloat16 = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)
        return "bfloat16" if has_bfloat16 and torch.__version__ >= (2, 8) else "float32"

    def matmul(self, left: Tensor, right: Tensor, transposes_right: bool) -> Tensor:
        wider = {} if left.dtype == torch.float32 else {"out_dtype": torch.float32}
        with torch._C._DisableAutocast():
            return torch.bmm(left, right.mT if transposes_right else right, **wider)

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
        return _are_plain(map(type, tensors)) or not any(map(_is_wrapper, tensors))

    def is_trained(self, param: Tensor) -> bool:
        return bool(param.requires_grad)

    def is_sparse(self, grad: Tensor) -> bool:
        return not _is_wrapper(grad) and grad.is_sparse

    def sparse_values(self, grad: Tensor) -> Tensor:
        if not self.is_sparse(grad):
            raise TypeError(
                f"twinstep takes dense and sparse COO gradients, got a {type(grad).__name__} "
                f"with layout {grad.layout}"
            )
        return grad._values()

    def with_values(self, grad: Tensor, values: Tensor) -> Tensor:
        """Autograd may have given the old values' memory to another gradient too."""
        flags = {"is_coalesced": grad.is_coalesced(), "check_invariants": False}
        grad.data = torch.sparse_coo_tensor(grad._indices(), values, grad.shape, **flags)
        return grad

    def zeroed_sparse(self, grad: Tensor) -> Tensor:
        return torch.zeros_like(grad)

    def has_ranks(self) -> bool:
        return ranks.initialized()

    def ranks(self, process_group: Any) -> Ranks:
        return ranks.of(self, process_group)

    def any_sharded(self, params: Sequence[Tensor]) -> bool:
        return not _are_plain(map(type, params)) and any(map(ranks.is_dtensor, params))

    def any_flattened(self, params: Sequence[Tensor]) -> bool:
        return ranks.has_several() and any(attributes(list(params), "_fsdp_flattened", False))

    def shards_of(self, params: Sequence[Tensor], mp_groups: Axes) -> Parts:
        return ranks.shards_of(self, list(params))

    def cut_of(self, name: str, param: Tensor) -> Cut | None:
        return ranks.cut_of(self, name, param) if ranks.is_dtensor(param) else None

    def are_reduced(self, params: Sequence[Tensor], grads: list[Any]) -> bool:
        """Under FSDP2 a gradient has its parameter's very spec, which is quick to see."""
        given = list(compress(grads, present := are_present(grads)))
        if not (given and len({*map(type, given)}) == 1 and ranks.is_dtensor(given[0])):
            return False
        given = attributes(given, "_spec", None)
        wanted = attributes(list(compress(params, present)), "_spec", None)
        return same_objects(given, wanted) or _placements(given) == _placements(wanted)

    def local_gradients(self, params: Sequence[Tensor], grads: list[Any]) -> list[Any]:
        if self.are_reduced(params, grads):
            return attributes(grads, "_local_tensor", None)
        if _are_plain(map(type, compress(grads, are_present(grads)))):
            return grads
        pairs = zip(params, grads, strict=True)
        return [None if grad is None else self.local(self.reduced(p, grad)) for p, grad in pairs]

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
_are_plain = set(Torch.plain_types).issuperset
