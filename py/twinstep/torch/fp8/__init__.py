"""FP8 delayed scaling for PyTorch. See docs/fp8.md."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, cast

from twinstep.torch.framework import FRAMEWORK  # isort: skip  (first: it explains a missing torch)

import torch
from torch import Tensor

from twinstep.core.fp8 import linear as fp8_linear
from twinstep.core.fp8 import quantizer as fp8
from twinstep.core.fp8.passes import Call
from twinstep.core.fp8.plan import make_plan
from twinstep.core.fp8.quantizer import Cells, DelayedScaling, Quantized
from twinstep.torch.fp8.backend import TorchBackend as _Backend  # Pickles use this name.

__all__ = [
    "DelayedScaling",
    "Linear",
    "Quantized",
    "Quantizer",
    "convert",
    "reuse_weights",
    "update_scales",
]


_BACKEND = _Backend()


class Quantizer(fp8.Quantizer, torch.nn.Module):
    """Casts tensors to "e4m3" or "e5m2" with a delayed scale.

    >>> quantizer = Quantizer(DelayedScaling(), "e4m3")
    >>> quantizer.quantize(torch.tensor([8.0])).dequantize().item()
    8.0
    >>> update_scales(quantizer)
    >>> quantizer.scale.item()
    56.0
    """

    _backend = _BACKEND
    _buffers: dict[str, Tensor]
    scale: Tensor
    amax_history: Tensor

    def __init__(
        self, recipe: DelayedScaling | None = None, fp8_format: str = "e4m3", *, device: Any = None
    ) -> None:
        torch.nn.Module.__init__(self)
        with torch.inference_mode(False):
            self._set_up(recipe, fp8_format, device)
        self._place_spare()

    def __setstate__(self, state: dict[str, Any]) -> None:
        torch.nn.Module.__setstate__(self, state)
        self._place_spare()

    def _place_spare(self) -> None:
        """A compiled graph cannot make one, and its CUDA graph writes only to fixed addresses."""
        torch._dynamo.mark_static_address(self._spare(self.scale.device), guard=False)

    def reset_parameters(self) -> None:
        """Forgets the history and the scale."""
        self.scale.fill_(1)
        self.amax_history.zero_()
        self._state_was_loaded()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "Quantizer":
        """The state follows the model to another device, but never to another dtype."""
        was_meta = self.scale.is_meta
        for name, old in self._buffers.items():
            new = fn(old)
            self._buffers[name] = new if new.dtype == old.dtype else old.to(new.device)
        if was_meta:
            self.reset_parameters()
        self._place_spare()
        return self

    def _load_from_state_dict(self, *arguments: Any, **keywords: Any) -> None:
        torch.nn.Module._load_from_state_dict(self, *arguments, **keywords)
        self._state_was_loaded()

    def _state_was_loaded(self) -> None:
        self._place_spare()
        self._backend.fw.clear(self._spare(self.scale.device))


@torch.compiler.allow_in_graph
def _traced_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, grad_format: str, state: list[list[Any]]
) -> Tensor:
    """`torch.compile` runs this on fake tensors and records its operators, without reading it."""
    plan = make_plan(_BACKEND, x, weight, bias, grad_format)
    with_spares = _BACKEND.needs_spares()
    cells = [
        Cells(scale, history, spare if with_spares else None) for scale, history, spare in state
    ]
    return Call(plan, cells, {}, None).run(x, weight, bias)


class Linear(fp8_linear.Linear, torch.nn.Linear):
    """`torch.nn.Linear` with FP8 inputs, weights and gradients.

    >>> layer = Linear(32, 16, recipe=DelayedScaling(amax_history_len=16))
    >>> layer(torch.ones(4, 32)).sum().backward()
    >>> update_scales(layer)
    """

    _backend = _BACKEND
    _quantizer = Quantizer

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Any = None,
        dtype: Any = None,
        *,
        recipe: DelayedScaling | None = None,
    ) -> None:
        recipe = fp8.checked_recipe(recipe)
        fp8.check_dtype("weight", FRAMEWORK.dtype_name(dtype or torch.get_default_dtype()))
        torch.nn.Linear.__init__(self, in_features, out_features, bias, device, dtype)
        self._set_up(recipe)

    def forward(self, input: Tensor) -> Tensor:
        if not torch.compiler.is_compiling():
            return self._run(input)
        state = []
        for quantizer in self._quantizers():
            scale, history, _ = quantizer._cells(self.training, with_spare=False)
            shared = history is not None and quantizer.recipe.reduce_amax
            # There is none only after FSDP has moved the buffers, and FSDP overwrites no history.
            spare = quantizer._spares.get(cast(Tensor, scale).device) if shared else None
            state.append([scale, history, spare])
        return _traced_linear(input, self.weight, self.bias, self.grad_quantizer.format, state)


def convert(
    model: torch.nn.Module,
    recipe: DelayedScaling | None = None,
    filter: fp8_linear.Filter = None,
    *,
    min_width: int | None = None,
) -> torch.nn.Module:
    """Turns each `torch.nn.Linear` for which `filter(name, layer)` holds into ours, in place.

    Parameters, their names and hooks stay. Subclasses of Linear are left alone. `min_width` also
    leaves out layers that cannot gain: those whose two feature counts have a smaller harmonic mean,
    or are not multiples of 16. Returns the model.
    """
    fp8_linear.convert(Linear, model, recipe, filter, min_width)
    return model


def reuse_weights(model: torch.nn.Module) -> AbstractContextManager[None]:
    """Inside, each layer quantizes its weight only once. So no weight may change there."""
    return fp8_linear.reuse_weights(_BACKEND, model)


def update_scales(model: Any, *, process_group: Any = None) -> None:
    """Advances every quantizer that has run since the last call. Call it after backward.

    `model` is a module, a quantizer or several. With `reduce_amax`, all ranks of `process_group`
    must call it, with the same quantizers in the same order.
    """
    fp8.update_scales(_BACKEND, model, process_group)
