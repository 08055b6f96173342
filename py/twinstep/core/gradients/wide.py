"""Holds float16 gradients in float32 while a program's code has to see them unscaled or clipped.

Their small values would not survive that in float16. Our step takes gradients of any dtype, so it
then gives the weights that it would have given without that code.
"""

from twinstep.core.framework.base import Framework
from twinstep.core.framework.tensors import Tensor
from twinstep.core.gradients.find import gradients_of, own_gradients

# Parameters, each with its gradient's float16 memory. A sparse gradient has none that lasts.
Originals = list[tuple[Tensor, Tensor | None]]


def widen(fw: Framework, params: list[Tensor], originals: Originals) -> None:
    """Adds to `originals` as it goes, so that `narrow` can undo an interrupted call."""
    with fw.no_grad():
        pairs = zip(params, own_gradients(fw, params), strict=True)
        halves = {id(p): (p, g) for p, g in pairs if g is not None and fw.dtype(g) == "float16"}
        sparse = [(p, g) for p, g in halves.values() if fw.is_sparse(g)]
        filled = [(p, g) for p, g in halves.values() if not fw.is_sparse(g) and fw.numel(g)]
        if all(fw.can_rebind(grad) for _, grad in filled):  # A program's buffer must stay whole.
            for param, grad in filled:
                originals.append((param, fw.alias(grad)))
                fw.rebind(grad, fw.convert(grad, "float32", None))
            for param, grad in sparse:
                originals.append((param, None))
                _convert_values(fw, grad, "float32")


def _convert_values(fw: Framework, sparse: Tensor, dtype: str) -> None:
    fw.with_values(sparse, fw.convert(fw.sparse_values(sparse), dtype, None))


def narrow(fw: Framework, originals: Originals) -> None:
    """Rounds the gradients back into their own memory, to which the next backward pass adds."""
    with fw.no_grad():
        while originals:
            param, original = originals[-1]
            (grad,) = gradients_of([param])
            if grad is not None and fw.dtype(grad) == "float32":
                if fw.is_sparse(grad):
                    _convert_values(fw, grad, "float16")
                elif fw.can_rebind(grad):
                    if original is None:  # The program's code has made it dense.
                        original = fw.convert(grad, "float16", None)
                    fw.assign(original, grad)
                    fw.rebind(grad, original)
            originals.pop()
