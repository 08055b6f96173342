"""Builds, loads and calls the Paddle custom operators.

Paddle has these traps for whoever adds an operator:

- An operator gets a copy of a strided tensor, and its write is lost. So Python checks contiguity.
- A declared write to a parameter or a gradient is refused, so lists are plain inputs.
- Each tensor in a list costs over a microsecond, so steady steps pass handles.
- An optional list is dropped whole if it holds an empty tensor, so lists are never optional.
- A C++ exception other than Paddle's aborts the process, so every kernel catches them.
- `contiguous()` changes the tensor itself, and `numpy()` copies all the memory behind a view. Use
  `Framework.copy`.
- Operations run on the current GPU, wherever their inputs are, and under autocast. Run them inside
  `Framework.working_on`.
- Wrappers set underscored attributes on an optimizer, such as `_group`, so ours avoid those names.
- Before 3.2 a `Place` equals only itself, so there is one object for each device.

No GPU build of Paddle 3 has run these operators. There they rest on these facts from its source:

- An operator's inputs stay on their places (eager_functions.cc, custom_operator_utils.cc). So the
  host's plan and the pinned flag arrive as they are.
- `_get_current_stream` gives the device context's stream, which a capture records
  (cuda_streams_py.cc). Python passes it as a number, so the shim needs no CUDA header.
- `Tensor::stream()` is the current device's (api/lib/tensor.cc), and static programs use it. The
  executor sets that device, and runs the operator on the same context (pir_interpreter.cc,
  custom_kernel_instruction.cc).
"""

import ctypes
import re
import struct
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from itertools import starmap
from pathlib import Path
from typing import Any

try:
    import paddle
except ModuleNotFoundError as error:
    if error.name != "paddle":
        raise
    raise ModuleNotFoundError(
        "twinstep.paddle needs PaddlePaddle: pip install paddlepaddle (or paddlepaddle-gpu)",
        name="paddle",
    ) from None
from paddle.base import core

from twinstep.core.framework import threads
from twinstep.core.framework.base import Refused
from twinstep.core.framework.shim import Shim

_ROOT = Path(paddle.__file__).parent

SHIM = Shim(
    framework="paddle",
    build=f"{paddle.__version__} {paddle.version.commit} {paddle.version.cuda()}",
    flags=("-std=c++17",),
    include_dirs=[_ROOT / "include", _ROOT / "include" / "third_party"],
    library_dirs=[_ROOT / "base"],
    libraries=[":libpaddle.so"],
)

core.load_op_meta_info_and_register_op(str(SHIM.path()))
_run_custom_op = getattr(paddle._C_ops, "_run_custom_op", None) or core.eager._run_custom_op
_CPUS = threads.share_of_cpus()
_WHOLE = {int}

# For a static program, where the stream is not known until it runs.
ASK_PADDLE_FOR_STREAM = -1
post_rate = ctypes.CDLL(str(SHIM.path())).twinstep_post_rate
post_rate.argtypes, post_rate.restype = (ctypes.c_int64, ctypes.c_double), None


def as_bits(numbers: Sequence[float]) -> Sequence[int]:
    kinds = "".join(["d" if isinstance(number, float) else "q" for number in numbers])
    return struct.unpack("q" * len(kinds), struct.pack(kinds, *numbers))


def _with_versions(failure: str) -> str:
    """Paddle has a tensor on the GPU, so its own version of CUDA is one that the driver runs."""
    if "nvcc" not in failure:
        return failure
    version = paddle.version.cuda()
    return (
        f"{failure}\nThis Paddle was built with CUDA {version}, so the nvcc of CUDA {version} "
        "suits this machine's driver."
    )


def _translated(error: OSError) -> Exception:
    """Paddle turns every exception of an operator into an OSError, so ours carry a tag."""
    tagged = re.search(r"<(refused|failed)>(.*)</\1>", str(error), re.DOTALL)
    if tagged is None:
        return error
    return Refused(tagged[2]) if tagged[1] == "refused" else RuntimeError(_with_versions(tagged[2]))


def stream_of(device: Any) -> int:
    on_gpu = device.is_gpu_place()
    return core._get_current_stream(device.gpu_device_id()).cuda_stream if on_gpu else 0


def call(
    op: str,
    device: Any,
    tensors: Sequence[object],
    numbers: Sequence[float],
    stream: int | None = None,
) -> Any:
    """Without a `stream` it runs on the device's current one."""
    if stream is None:
        stream = stream_of(device) if device.is_gpu_place() else 0
    if not _WHOLE.issuperset(map(type, numbers)):
        numbers = as_bits(numbers)
    try:
        return _run_custom_op(
            f"twinstep_{op}", *tensors, [*numbers, threads.chosen or _CPUS, stream]
        )
    except OSError as error:
        raise _translated(error) from None


def call_once(op: str, calls: Iterable[tuple[Any, Any, int]]) -> Callable[[], None]:
    """See `Framework.run_once`. Each call has tensors, whole numbers and a stream."""
    name, count = f"twinstep_{op}", threads.chosen or _CPUS
    arguments = [(name, *tensors, [*numbers, count, stream]) for tensors, numbers, stream in calls]
    pending = starmap(_run_custom_op, arguments)

    def run() -> None:
        try:
            deque(pending, maxlen=0)
        except OSError as error:
            raise _translated(error) from None

    return run
