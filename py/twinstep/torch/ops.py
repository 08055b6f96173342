"""Builds and loads `torch.ops.twinstep`."""

from pathlib import Path
from typing import Any

try:
    import torch
except ModuleNotFoundError as error:
    if error.name != "torch":
        raise
    raise ModuleNotFoundError(
        "twinstep.torch needs PyTorch: pip install torch", name="torch"
    ) from None

from twinstep.core.framework.shim import Shim

_ROOT = Path(torch.__file__).parent

SHIM = Shim(
    framework="torch",
    build=f"{torch.__version__} {torch.version.git_version}",
    flags=(
        "-std=c++20" if torch.__version__ >= (2, 13) else "-std=c++17",
        f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}",
    ),
    include_dirs=[_ROOT / "include"],
    library_dirs=[_ROOT / "lib"],
    libraries=["c10", "torch_cpu"],
)


def _returns_nothing(*arguments: Any) -> None:
    """Every operator but `hold` only mutates, so tracing has nothing to compute.

    One meta tensor sends a whole call here, which must not pass for work on its real tensors.
    """
    items = [item for a in arguments for item in (a if isinstance(a, list | tuple) else [a])]
    if len({t.device.type == "meta" for t in items if isinstance(t, torch.Tensor)}) > 1:
        raise ValueError("twinstep: got tensors on the meta device beside real ones")


torch.ops.load_library(str(SHIM.path()))
OPS = {
    name: getattr(torch.ops.twinstep, name).default
    for name in (
        *("norm", "clip", "unscale", "hold", "step", "pack", "unpack", "update_scale", "write"),
        *("clip_parameters", "step_parameters", "average", "narrow", "mix", "merge_rows"),
        *("fp8_quantize", "fp8_dequantize", "fp8_collect", "fp8_update"),
        *("fp8_choose_scale", "fp8_cast_operand", "fp8_widen", "fp8_finish"),
    )
}
for _op in (op for name, op in OPS.items() if name != "hold"):
    torch.library.register_fake(_op, _returns_nothing)
