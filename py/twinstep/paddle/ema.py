"""A running average of a model's weights."""

from typing import Any

import paddle
from typing_extensions import override

from twinstep.core.ema.average import Average
from twinstep.core.ema.sources import Source
from twinstep.core.framework.tensors import Tensor
from twinstep.paddle.auto_parallel import tensors as spread
from twinstep.paddle.checkpoint import walk
from twinstep.paddle.fp8 import Quantizer
from twinstep.paddle.framework import FRAMEWORK
from twinstep.paddle.to_static import runs_eagerly


class WeightEMA(Average):
    """An exponential moving average of a model's weights and buffers, in float32.

    >>> model = paddle.nn.Linear(1, 1, bias_attr=False)
    >>> model.weight.set_value(paddle.zeros([1, 1]))
    >>> ema = WeightEMA(model, decay=0.75)
    >>> ema.update()
    >>> model.weight.set_value(paddle.ones([1, 1]))
    >>> ema.update()
    >>> with ema.applied():
    ...     print(model.weight.item())
    0.25
    """

    _fw, _model_type = FRAMEWORK, paddle.nn.Layer
    _parameter_type = paddle.base.framework.EagerParamBase
    update = runs_eagerly(Average.update)
    set_state_dict = Average.load_state_dict

    @override
    def _read_model(self, model: paddle.nn.Layer) -> tuple[dict[str, Tensor], list[Any]]:
        layers, named = model.sublayers(include_self=True), dict[str, Tensor]()
        scales = {id(t) for each in layers if isinstance(each, Quantizer) for t in each.buffers()}
        for _, name, tensor in walk(model, "", ""):
            if id(tensor) not in scales and (tensor._is_initialized() or tensor.is_dist()):
                while named.setdefault(name, tensor) is not tensor:  # A name may have dots in it.
                    name += "#"
        self._refuse_sliced_masters(named)
        dicts = (d for each in layers for d in (each._parameters, each._buffers, each._sub_layers))
        return named, list(filter(None, dicts))

    def _refuse_sliced_masters(self, named: dict[str, Tensor]) -> None:
        for name, tensor in named.items() if self._optimizer is not None else ():
            if tensor.element_size() == 2 and spread.sliced_along(tensor) is not None:
                raise ValueError(
                    f"under ShardingStage1 and ShardingStage2 no rank has the whole master of "
                    f"{name!r}; leave out optimizer= to average the weights themselves"
                )

    @override
    def _shown(self, source: Source, average: Tensor) -> Tensor:
        param: Any = source.tensor
        if not param.is_dist():
            return average
        return spread.from_local(
            average, param.shape, param.process_mesh, spread.placements_of(param)
        )

    @override
    def _own_part(self, source: Source, value: Tensor) -> Tensor:
        param: Any = source.tensor
        if spread.is_elsewhere(param):
            return source.weight
        return spread.own_part(
            FRAMEWORK, param, value, spread.placements_of(param) if param.is_dist() else None
        )
