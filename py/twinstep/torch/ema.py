"""A running average of a model's weights."""

import itertools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from typing_extensions import override

from twinstep.core.ema.average import Average
from twinstep.core.ema.sources import Source
from twinstep.core.framework.tensors import Tensor
from twinstep.torch import ranks
from twinstep.torch.checkpoint import without_wrappers
from twinstep.torch.eager import runs_eagerly
from twinstep.torch.fp8 import Quantizer
from twinstep.torch.framework import FRAMEWORK

runs_eagerly(Average.update)
_set_versions = torch._C._autograd._unsafe_set_version_counter
_LEAPS = itertools.cycle(range(1 << 16, 1 << 30, 1 << 16))  # A version has 32 bits.


class WeightEMA(Average):
    """An exponential moving average of a model's weights and buffers, in float32.

    >>> model = nn.Linear(1, 1, bias=False)
    >>> _ = nn.init.zeros_(model.weight)
    >>> ema = WeightEMA(model, decay=0.75)
    >>> ema.update()
    >>> _ = nn.init.ones_(model.weight)
    >>> ema.update()
    >>> with ema.applied():
    ...     print(model.weight.item())
    0.25
    """

    _fw, _model_type, _parameter_type = FRAMEWORK, nn.Module, nn.Parameter

    @override
    def _read_model(self, model: nn.Module) -> tuple[dict[str, Tensor], list[Any]]:
        named, containers = {}, list[Any]()
        for path, module in model.named_modules():
            containers += filter(None, (module._parameters, module._buffers, module._modules))
            own = {} if isinstance(module, Quantizer) else {**module._parameters, **module._buffers}
            for leaf, tensor in own.items():
                if tensor is not None and leaf not in module._non_persistent_buffers_set:
                    name = f"{path}.{leaf}".replace("_checkpoint_wrapped_module.", "").lstrip(".")
                    named[without_wrappers(model, name)[0]] = tensor
        return named, containers

    @override
    def _settle_model(self) -> None:
        """FSDP2 may keep gathered weights after a forward pass, and autocast their casts."""
        super()._settle_model()
        torch.clear_autocast_cache()
        sharded = getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", ())
        for module in self._model.modules() if isinstance(self._model, nn.Module) else ():
            if isinstance(module, sharded):
                module.reshard()

    @override
    def _mark_lent(self, tensors: list[Any]) -> Callable[[list[Tensor]], None]:
        """A tensor gets its version back with its values, so an earlier forward pass stays valid.

        Meanwhile its version is far ahead, so that a pass over the average never becomes valid.
        """
        old = {id(t): (t, t._version) for t in tensors if not t.is_inference()}

        def mark(chosen: list[Tensor], leap: int = 0) -> None:
            known = tuple(tensor for tensor in chosen if id(tensor) in old)
            _set_versions(known, tuple(old[id(tensor)][1] + leap for tensor in known))

        mark(tensors, next(_LEAPS))
        return mark

    @override
    def _shown(self, source: Source, average: Tensor) -> Tensor:
        return ranks.like(source.tensor, average)

    @override
    def _own_part(self, source: Source, value: Any) -> Tensor:
        param: Any = source.tensor
        if ranks.is_dtensor(param) and not ranks.is_dtensor(value):
            distribute = sys.modules["torch.distributed.tensor"].distribute_tensor
            value = distribute(value, param.device_mesh, param.placements, src_data_rank=None)
        elif ranks.is_dtensor(value) and not ranks.is_dtensor(param):
            value = value.full_tensor()
        return FRAMEWORK.local(FRAMEWORK.reduced(param, value))
