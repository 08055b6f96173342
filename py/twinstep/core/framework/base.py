"""What the shared logic needs from a framework. `twinstep.<name>.framework` implements it."""

import importlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

import numpy as np

from twinstep import _core
from twinstep.core.framework.ranks import Axes, Cut, Ranks
from twinstep.core.framework.tensors import Device, Tensor

OperatorCall = tuple[Device, Sequence[object], Sequence[float]]  # the arguments of `Framework.run`
Parts = tuple[list[Tensor], list[Axes], list[bool]]
_T = TypeVar("_T")


class Refused(ValueError):
    """An operator has refused its arguments, and has written nothing."""


class Framework(ABC):
    """Moves and describes tensors, and calls the registered operators. It updates nothing itself.

    Dtypes are named by strings such as "bfloat16".
    """

    name: str
    tensor: type
    # Whether the operators refuse a strided tensor. If they do, a step need not look for one.
    ops_see_strides: bool
    host: Device
    # The classes of parameter whose `grad` an operator may read for itself. A subclass may hide it.
    plain_types: tuple[type, ...]
    placement_attributes: tuple[str, ...]  # of a parameter; they say where it lies among ranks
    linear_output_axis: int  # of a Linear's weight

    # These are mapped over long lists in every step, so they are the framework's own C functions.
    address: Callable[[Tensor], int]
    device: Callable[[Tensor], Device]
    is_contiguous: Callable[[Tensor], bool]
    numel: Callable[[Tensor], int]

    @abstractmethod
    def run(
        self, op: str, device: Device, tensors: Sequence[object], numbers: Sequence[float]
    ) -> None:
        """Calls a registered operator, which may raise `Refused`."""

    @abstractmethod
    def run_once(self, op: str, calls: Iterable[OperatorCall]) -> Callable[[], None]:
        """Returns a function that makes those of the calls that it has not made yet.

        No Python code runs between taking a call and making it. So a signal cannot come between
        the two, and the function can be an action of `atomic.commit`.
        """

    @abstractmethod
    def hold(self, tensors: list[Tensor]) -> Tensor:
        """Returns weak handles to tensors of state, which the operator `step` takes for them."""

    @abstractmethod
    def no_grad(self) -> AbstractContextManager[Any]: ...

    @abstractmethod
    def without_grad(self, function: Callable[..., _T], *arguments: Any) -> _T:
        """Calls the function under `no_grad`, but without the Python calls that that makes."""

    def is_tensor(self, value: Any) -> bool:
        return isinstance(value, self.tensor)

    @abstractmethod
    def dtype_name(self, dtype: Any) -> str: ...

    @abstractmethod
    def is_gpu(self, device: Device) -> bool:
        """Raises ValueError for a device that is neither the CPU nor an NVIDIA GPU."""

    @abstractmethod
    def gpu_number(self, device: Device) -> int | None:
        """CUDA's number for a GPU, and None for the CPU."""

    def check_device(self, device: Device) -> None:
        """Raises ValueError for a device that twinstep cannot run on."""
        self.is_gpu(device)

    def devices(self, tensors: Sequence[Tensor]) -> list[Device]:
        return list(map(self.device, tensors))

    def elements(self, tensors: list[Tensor]) -> int:
        return sum(map(self.numel, tensors))

    def working_on(self, device: Device) -> AbstractContextManager[Any]:
        """Inside, the framework's own operations run on this device, in their inputs' dtypes.

        Paddle's otherwise run on its current GPU, wherever their inputs are, and under autocast.
        """
        return nullcontext()

    def default_device(self) -> Device:
        """Where a result goes when there is no tensor at all. Collectives can use it."""
        return self.ranks(None).device if self.has_ranks() else self.host

    @abstractmethod
    def stream(self, device: Device) -> int:
        """The handle of a GPU's current stream, and 0 for the host."""

    @abstractmethod
    def is_capturing(self) -> bool:
        """Whether work for the current stream is being recorded into a CUDA graph."""

    @abstractmethod
    def empty(self, shape: Sequence[int], dtype: str, device: Device) -> Tensor: ...

    @abstractmethod
    def filled(
        self,
        shape: Sequence[int],
        value: float,
        dtype: str,
        device: Device,
        order: Sequence[int] = (),
    ) -> Tensor:
        """Returns a tensor that is no view. It has an `order` only if `ops_see_strides`."""

    def full(self, size: int, value: float, dtype: str, device: Device) -> Tensor:
        return self.filled([size], value, dtype, device)

    @abstractmethod
    def alias(self, tensor: Tensor) -> Tensor:
        """The same memory, in a tensor that stays there if a program moves the other."""

    @abstractmethod
    def rebind(self, tensor: Tensor, source: Tensor) -> None:
        """Gives the tensor the source's memory and dtype, for all who hold it."""

    @abstractmethod
    def can_rebind(self, tensor: Tensor) -> bool:
        """False for a part of a larger tensor, through which a program may reach its memory."""

    @abstractmethod
    def pinned_zeros(self, size: int) -> Tensor:
        """Returns int64 zeros in page-locked host memory."""

    @abstractmethod
    def from_numpy(self, array: np.ndarray) -> Tensor:
        """A host tensor that shares the array's memory. uint16 stands for bfloat16."""

    @abstractmethod
    def to_numpy(self, tensor: Tensor) -> np.ndarray:
        """The values on the host, perhaps sharing memory. bfloat16 comes as uint16."""

    @abstractmethod
    def convert(self, tensor: Tensor, dtype: str | None, device: Device | None) -> Tensor:
        """The tensor in another dtype or on another device; itself if there is nothing to do."""

    @abstractmethod
    def copy(self, tensor: Tensor) -> Tensor:
        """A contiguous copy."""

    @abstractmethod
    def assign(self, target: Tensor, source: Tensor) -> None:
        """Writes through the target's strides, converting dtype and device."""

    @abstractmethod
    def clear(self, tensor: Tensor) -> None:
        """Writes zeros."""

    @abstractmethod
    def maximum(self, a: Tensor, b: Tensor) -> Tensor:
        """The larger of each pair of elements, or NaN if either is NaN."""

    @abstractmethod
    def operand_dtype(self, device: Device, is_exact: bool) -> str:
        """The dtype that `matmul` is fastest with. An exact product must come out in float32."""

    @abstractmethod
    def matmul(self, left: Tensor, right: Tensor, transposes_right: bool) -> Tensor:
        """Multiplies two batches of matrices, whatever autocast says. It needs `working_on`."""

    @abstractmethod
    def view(self, flat: Tensor, offset: int, shape: Sequence[int]) -> Tensor: ...

    @abstractmethod
    def strides(self, tensor: Tensor) -> Sequence[int]: ...

    @abstractmethod
    def permute(self, tensor: Tensor, order: Sequence[int]) -> Tensor:
        """A view with the axes in this order."""

    def contiguous_view(self, tensor: Tensor) -> Tensor | None:
        """Returns a contiguous view, if only the strides of size-1 axes were in the way."""
        return None

    @abstractmethod
    def all_dense(self, tensors: Sequence[Tensor]) -> bool:
        """Whether none is sparse or spread over ranks."""

    def why_not_dense(self, tensor: Tensor) -> str:
        """Completes "this tensor is ..." for one that `all_dense` rejects."""
        return "sparse or spread over ranks"

    @abstractmethod
    def ops_can_judge(self, tensors: Sequence[Tensor]) -> bool:
        """Whether an operator would get them as they are, and so refuse any that does not suit."""

    def held(self, params: list[Tensor]) -> list[Tensor]:
        """Returns what `step_parameters` and `clip_parameters` take for these, or raises `Refused`.

        In torch that is the list itself, since `swap_tensors` refuses a tensor that C++ holds.
        """
        return params

    @abstractmethod
    def is_trained(self, param: Tensor) -> bool: ...

    def any_frozen(self, params: list[Tensor]) -> bool:
        """Whether stock would leave one of them alone although it has a gradient."""
        return False

    @abstractmethod
    def is_sparse(self, grad: Tensor) -> bool:
        """Whether it is the kind of sparse gradient that the operators take."""

    @abstractmethod
    def sparse_values(self, grad: Tensor) -> Tensor:
        """A sparse gradient's values, in its memory. Raises TypeError for other kinds of tensor."""

    @abstractmethod
    def with_values(self, grad: Tensor, values: Tensor) -> Tensor:
        """Gives a sparse gradient other values for the same rows, and returns it."""

    def zeroed_sparse(self, grad: Tensor) -> Tensor | None:
        """What zeroing would leave of a sparse gradient, which in Paddle is no gradient."""
        return None

    def merged_values(self, grad: Tensor) -> Tensor:
        """New values for a sparse gradient: a row's first place has its sum, and its others 0."""
        values = self.sparse_values(grad)
        self.check_float("a sparse gradient", values)
        merged = self.empty(values.shape, self.dtype(values), device := self.device(values))
        if self.numel(merged):
            self.without_grad(self.run, "merge_rows", device, (merged, grad), ())
        return merged

    @abstractmethod
    def has_ranks(self) -> bool:
        """Whether the framework's distributed package has been initialized."""

    @abstractmethod
    def ranks(self, process_group: Any) -> Ranks:
        """None is all ranks, or this process alone if there are none. Cached for each group."""

    @abstractmethod
    def any_sharded(self, params: Sequence[Tensor]) -> bool:
        """Whether the framework marks one of them as a part of a larger tensor."""

    def any_spread(self, params: Sequence[Tensor]) -> bool:
        """Whether `shards_of` is needed to find this rank's part of one of them."""
        return self.has_ranks() and self.any_sharded(params)

    def stages_of(self, params: Sequence[Tensor]) -> Axes:
        """The ranks that hold other parameters, if the framework itself knows them."""
        return ()

    def layout_reader(self, params: Sequence[Tensor]) -> Callable[[Tensor], object] | None:
        """A function whose result changes when a parameter's local part is replaced, if needed."""
        return None

    def any_flattened(self, params: Sequence[Tensor]) -> bool:
        """Whether one is a part that does not say which ranks have the rest."""
        return False

    @abstractmethod
    def shards_of(self, params: Sequence[Tensor], mp_groups: Axes) -> Parts:
        """This rank's parts, the ranks that have the rest, and whether each is the first copy."""

    @abstractmethod
    def cut_of(self, name: str, param: Tensor) -> Cut | None:
        """Returns None if this rank has the whole tensor. Raises if no `Cut` describes it."""

    def are_reduced(self, params: Sequence[Tensor], grads: list[Any]) -> bool:
        """Whether all gradients are spread over ranks, and are laid out as their parameters are."""
        return False

    def local_gradients(self, params: Sequence[Tensor], grads: list[Any]) -> list[Any]:
        """This rank's part of each gradient, once that is laid out as its parameter is."""
        return grads

    def reduced(self, param: Tensor, grad: Tensor) -> Tensor:
        """A gradient that is laid out over the ranks as its parameter is."""
        return grad

    def local(self, tensor: Tensor) -> Tensor:
        """This rank's part."""
        return tensor

    def drop_gradient(self, param: Tensor) -> None:
        param.grad = None

    def dtype(self, tensor: Tensor) -> str:
        return self.dtype_name(tensor.dtype)

    def check_float(self, name: str, tensor: Tensor) -> None:
        if self.dtype(tensor) not in _core.FLOAT_DTYPES:
            wanted = ", ".join(_core.FLOAT_DTYPES)
            raise TypeError(f"{name} has dtype {self.dtype(tensor)}; twinstep takes {wanted}")

    def refuse_capture(self, what: str) -> None:
        if self.is_capturing():
            raise RuntimeError(f"{what} cannot be captured in a CUDA graph")

    def number(self, name: str, value: Any) -> Any:
        """The value of a one-element tensor. Anything else is returned as it is."""
        if not self.is_tensor(value):
            return value.item() if isinstance(value, np.ndarray) and value.size == 1 else value
        if self.numel(value) != 1:
            raise ValueError(
                f"a tensor given as {name} must have one element, got {self.numel(value)}"
            )
        if self.is_gpu(self.device(value)):
            self.refuse_capture(f"reading {name} from a GPU tensor")
        return value.item()

    def __reduce__(self) -> str:
        """A pickle names the one instance, which is in the module of its class."""
        return "FRAMEWORK"


def load_framework(name: str) -> Framework:
    return importlib.import_module(f"twinstep.{name}.framework").FRAMEWORK
