"""The FP8 Linear as a layer: its state, the reuse of its weight, and the conversion of a model."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, ClassVar

from twinstep.core import checks
from twinstep.core.fp8 import quantizer as fp8
from twinstep.core.fp8.backend import Backend
from twinstep.core.fp8.passes import Call, KeptWeight
from twinstep.core.fp8.plan import fits_kernels, plan_for
from twinstep.core.fp8.quantizer import Quantizer
from twinstep.core.framework.tensors import Tensor

Filter = Callable[[str, Any], bool] | None

# The layers inside `reuse_weights`, by id. It is not theirs to hold: a copy of one would keep it.
_reused: dict[int, KeptWeight] = {}


class Linear:
    """The part of the layer that both frameworks share. It is mixed into their Linear classes."""

    _backend: ClassVar[Backend]
    _quantizer: ClassVar[Any]
    # The framework's Linear has these.
    weight: Tensor
    bias: Tensor
    training: bool

    def _set_up(self, recipe: fp8.DelayedScaling) -> None:
        device = self._backend.fw.device(self.weight)
        gradients = "e5m2" if recipe.fp8_format == "hybrid" else "e4m3"
        self.input_quantizer: Quantizer = self._quantizer(recipe, "e4m3", device=device)
        self.weight_quantizer: Quantizer = self._quantizer(recipe, "e4m3", device=device)
        self.grad_quantizer: Quantizer = self._quantizer(recipe, gradients, device=device)
        for quantizer in (self.input_quantizer, self.weight_quantizer, self.grad_quantizer):
            quantizer.training = self.training
        # "fp8" or "dequantized" for each product, as it last ran.
        self.matmuls: dict[str, str] = {}

    def _quantizers(self) -> tuple[Quantizer, Quantizer, Quantizer]:
        return self.input_quantizer, self.weight_quantizer, self.grad_quantizer

    def _run(self, x: Tensor) -> Tensor:
        backend, weight, bias = self._backend, self.weight, self.bias
        quantizers, with_spares = self._quantizers(), backend.needs_spares()
        plan = plan_for(backend, x, weight, bias, quantizers[2]._format)
        cells = [quantizer._cells(self.training, with_spares) for quantizer in quantizers]
        return Call(plan, cells, self.matmuls, _reused.get(id(self))).run(x, weight, bias)


@contextmanager
def reuse_weights(backend: Backend, model: Any) -> Iterator[None]:
    layers = fp8.modules_in(backend, model, Linear)
    mine = [id(layer) for layer in layers if id(layer) not in _reused]  # blocks may be nested
    _reused.update({key: KeptWeight() for key in mine})
    try:
        yield
    finally:
        for key in mine:
            del _reused[key]


def _can_gain(layer: Any, min_width: int) -> bool:
    """Products grow with inputs x outputs, and casts with inputs + outputs."""
    a, b = layer.weight.shape
    return fits_kernels(a, b) and 2 * a * b >= min_width * (a + b)


def convert(ours: Any, model: Any, recipe: Any, wanted: Filter, min_width: int | None) -> None:
    """Changes each layer's class, so that hooks, ties and references to it all stay."""
    backend, recipe = ours._backend, fp8.checked_recipe(recipe)
    if not isinstance(model, backend.module):
        raise TypeError(
            f"model must be a {backend.fw.name} {backend.module.__name__}, "
            f"got {type(model).__name__}"
        )
    if wanted is not None and not callable(wanted):
        raise TypeError(f"filter must be a function of name and layer, got {type(wanted).__name__}")
    if min_width is not None:
        min_width = checks.whole_number("min_width", min_width)
    chosen = [
        (name, layer)
        for name, layer in backend.named_modules(model)
        if type(layer) is backend.linear
        and (wanted is None or wanted(name, layer))
        and (min_width is None or _can_gain(layer, min_width))
    ]
    for name, layer in chosen:
        fp8.check_values(backend.fw, f"{name}.weight".lstrip("."), layer.weight)
        if "forward" in vars(layer):
            raise TypeError(
                f"{name or 'the model'} has a replaced forward, which would hide the FP8 one; "
                "convert it first, or leave it out with filter="
            )
    for _, layer in chosen:
        layer.__class__ = ours
        layer._set_up(recipe)
