"""Reads a stock optimizer's groups and settings, and replaces its update and its state."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import paddle
from paddle.optimizer.lr import LRScheduler
from paddle.regularizer import L2Decay

from twinstep._core import attributes, contents, has_contents
from twinstep.core import checks
from twinstep.core.engine import Engine, Scaling
from twinstep.core.notices import warn
from twinstep.core.optimizer import FusedOptimizer
from twinstep.core.options import Group
from twinstep.core.parameters import Grads, gradients_of, without_missing
from twinstep.core.plan import Request
from twinstep.core.ranks import declared
from twinstep.paddle import state_dict as stock_format
from twinstep.paddle.clip import ClipGradByGlobalNorm, Pairs
from twinstep.paddle.framework import FRAMEWORK
from twinstep.paddle.ranks import fleet_axes

_FUSABLE = (ClipGradByGlobalNorm._dygraph_clip, paddle.nn.ClipGradByGlobalNorm._dygraph_clip)
_TORCH_KEYS = {"lr": "learning_rate (a multiplier)", "betas": "beta1 and beta2", "eps": "epsilon"}


def _groups_of(optimizer: Any) -> Sequence[Mapping[str, Any]]:
    groups = optimizer._param_groups
    return groups if groups and isinstance(groups[0], dict) else [{"params": groups}]


def parameters_of(optimizer: Any) -> list[paddle.Tensor]:
    params: list[paddle.Tensor] = []
    for group in _groups_of(optimizer):
        params += group["params"]
    return params


def _is_fusable(clip: Any) -> bool:
    """Not a subclass that clips in its own way, nor a clip that must reduce over ranks."""
    kind = type(clip)
    return (
        getattr(kind, "_dygraph_clip", None) in _FUSABLE
        and kind.__call__ is paddle.nn.ClipGradByGlobalNorm.__call__
        and not getattr(clip, "should_comm_on_shard_dim", False)
    )


def _l2_coefficient(regularizer: Any) -> Any:
    if type(regularizer) is L2Decay:
        return regularizer._coeff
    if isinstance(regularizer, paddle.regularizer.WeightDecayRegularizer):
        raise ValueError(
            f"{type(regularizer).__name__} is refused: the fused step has L2Decay only"
        )
    return 0.0 if regularizer is None else regularizer


def _dense(param: paddle.Tensor, grad: paddle.Tensor) -> paddle.Tensor:
    merged = FRAMEWORK.merge_sparse(grad)
    size, dtype = FRAMEWORK.numel(param), FRAMEWORK.dtype(grad)
    dense = FRAMEWORK.full(size, 0, dtype, param.place).reshape(param.shape)
    if rows := merged.rows():
        index = paddle.to_tensor(rows, place=param.place)
        dense = paddle.scatter(dense, index, FRAMEWORK.sparse_values(merged))
    return dense


class PaddleOptimizer(FusedOptimizer):
    """Replaces the update of a stock optimizer, whose constructor has sorted out the groups."""

    _lr_ratio: Callable[[paddle.Tensor], float] | None = None
    _apply_decay_param_fun: Callable[[str], bool] | None = None
    _learning_rate: Any
    _grad_clip: Any
    _beta1: Any
    _beta2: Any
    _epsilon: Any
    _weight_decay: Any
    _amsgrad: bool
    _lazy_mode: bool
    regularization: Any
    get_lr: Callable[[], float]

    def _start(self, amsgrad: bool, process_group: Any) -> None:
        self._amsgrad = checks.flag("amsgrad", amsgrad)
        self._engine = Engine(FRAMEWORK)
        self._apart = declared(FRAMEWORK, process_group)
        self._found_inf: Any = None
        self._traits: Any = None
        self._attrs: list[Any] = []
        request = self._request()
        if not request.params:
            raise ValueError("the optimizer got an empty parameter list")
        for position, param in enumerate(request.params):
            if not FRAMEWORK.is_tensor(param):
                raise TypeError(
                    f"parameter {position} must be a tensor, got {type(param).__name__}"
                )
            if not param.stop_gradient:
                FRAMEWORK.check_float(request.name(position), param)
        for row in request.groups:
            row.row(FRAMEWORK)
        for group in _groups_of(self):
            self._options.refuse_in_group(FRAMEWORK, group)
            self._options.measures(self._clip_of(group) is not None)
            for key in _TORCH_KEYS.keys() & group.keys():
                warn(f"Paddle ignores a group's {key!r}; it reads {_TORCH_KEYS[key]}")

    @property
    def _multi_precision(self) -> bool:
        """`paddle.amp.decorate` sets it after construction."""
        return self._options.master_weights is not False

    @_multi_precision.setter
    def _multi_precision(self, value: bool) -> None:
        if bool(value) != self._multi_precision:
            self._options = dataclasses.replace(self._options, master_weights=bool(value))

    def _clip_of(self, group: Mapping[str, Any]) -> Any:
        """Read in every step, since fleet replaces it."""
        clip = group.get("grad_clip", self._grad_clip)
        if clip is not None and not callable(clip):
            raise TypeError(f"grad_clip must be a clip object, got {type(clip).__name__}")
        return clip

    def _decay_of(self, group: Mapping[str, Any]) -> Any:
        """The decoupled weight decay."""
        return 0.0

    def _request(self) -> Request:
        """Splits Paddle's groups further, by the settings that single parameters can have."""
        groups = _groups_of(self)
        params = parameters_of(self)
        attrs = attributes(params, "optimize_attr", None)
        ratio, decays = self._lr_ratio, self._apply_decay_param_fun
        traits = (
            [len(group["params"]) for group in groups],
            [1.0 if p.stop_gradient else ratio(p) for p in params]
            if ratio
            else [1.0] * len(params),
            [bool(decays(p.name)) for p in params] if decays else [True] * len(params),
            attributes(params, "regularizer", None),
        )
        if traits != self._traits or not has_contents(attrs, self._attrs):
            indices = [index for index, size in enumerate(traits[0]) for _ in range(size)]
            multipliers = [attr.get("learning_rate", 1.0) if attr else 1.0 for attr in attrs]
            each = zip(indices, multipliers, *traits[1:], strict=True)
            self._kinds, self._kind_of = _distinct(list(each))
            self._traits, self._attrs = traits, contents(attrs)

        lr = self.get_lr()
        rows = []
        for index, multiplier, lr_ratio, decayed, regularizer in self._kinds:
            group = groups[index]
            clip = self._clip_of(group)
            rows.append(
                Group(
                    float(lr) * multiplier * lr_ratio,
                    group.get("beta1", self._beta1),
                    group.get("beta2", self._beta2),
                    group.get("epsilon", self._epsilon),
                    self._decay_of(group) if decayed else 0.0,
                    _l2_coefficient(self.regularization if regularizer is None else regularizer),
                    amsgrad=self._amsgrad,
                    clip=clip if clip is not None and _is_fusable(clip) else None,
                )
            )
        return Request(params, self._kind_of, rows, self._options, apart=self._apart)

    def _other_clip(self, params: list[paddle.Tensor]) -> Callable[[Grads], Grads] | None:
        positions_of: dict[int, tuple[Any, list[int]]] = {}
        end = 0
        for group in _groups_of(self):
            begin, end = end, end + len(group["params"])
            clip = self._clip_of(group)
            if clip is not None and not _is_fusable(clip):
                positions_of.setdefault(id(clip), (clip, []))[1].extend(range(begin, end))

        def clip_all(grads: Grads) -> Grads:
            clipped = list(grads)
            for clip, positions in positions_of.values():
                pairs = {id(params[i]): (params[i], grads[i]) for i in positions}.values()
                result = {
                    id(p): g for p, g in clip([pair for pair in pairs if pair[1] is not None])
                }
                for i in positions:
                    clipped[i] = result.get(id(params[i]))
            return clipped

        return clip_all if positions_of else None

    def _set_auxiliary_var(self, key: str, val: Any) -> None:
        """The stock scaler's way in. Its flag holds for one step, not for ever as with stock."""
        super()._set_auxiliary_var(key, val)  # type: ignore[misc]
        if key == "found_inf":
            self._found_inf = val

    def _update(self, given: Pairs | None = None, by_fleet: bool = False) -> None:
        if not paddle.in_dynamic_mode():
            raise NotImplementedError(
                f"{type(self).__name__} steps in dynamic mode only; keep the step outside to_static"
            )
        found_inf, self._found_inf = self._found_inf, None
        with paddle.no_grad():
            request = self._request()
            params = request.params
            if FRAMEWORK.has_ranks():
                clips = map(self._clip_of, _groups_of(self))
                apart = fleet_axes(FRAMEWORK, params, clips, by_fleet)
                request = request._replace(apart=request.apart or apart)
            if given is None:
                grads = gradients_of(params)
            else:
                grad_of = {id(param): grad for param, grad in given}
                if grad_of.keys() - set(map(id, params)):
                    raise ValueError("got a gradient for a parameter that is not this optimizer's")
                grads = list(map(grad_of.get, map(id, params)))
            if any(attributes(params, "stop_gradient", False)):
                grads = [None if p.stop_gradient else g for p, g in zip(params, grads, strict=True)]
            if found_inf is not None and not FRAMEWORK.is_tensor(found_inf):
                found_inf = FRAMEWORK.full(1, bool(found_inf), "bool", params[0].place)
            scaling = None if found_inf is None else Scaling(found_inf=found_inf)
            self._engine.step(
                request, self._densified(params, grads), scaling, self._other_clip(params)
            )

    def _densified(self, params: list[paddle.Tensor], grads: Grads) -> Grads:
        """Stock Adam treats the rows that a sparse gradient lacks as zeros, unless it is lazy."""
        if FRAMEWORK.all_dense(without_missing(grads)):
            return grads
        if any(group.get("lazy_mode", self._lazy_mode) for group in _groups_of(self)):
            raise ValueError(
                "lazy_mode=True is refused with sparse gradients: the fused step updates every row"
            )
        return [
            _dense(param, grad) if grad is not None and grad.is_selected_rows() else grad
            for param, grad in zip(params, grads, strict=True)
        ]

    def step(self) -> None:
        """One update of every parameter that has a gradient."""
        self._update()

    def _apply_optimize(
        self, loss: Any, startup_program: Any, params_grads: Any, param_group_idx: int = 0
    ) -> None:
        """Where fleet enters."""
        pairs = params_grads if isinstance(params_grads, list) else params_grads["params"]
        self._update(pairs, by_fleet=True)

    def apply_gradients(self, params_grads: Pairs) -> None:
        self._update(list(params_grads))

    def backward(
        self,
        loss: Any,
        startup_program: Any = None,
        parameters: Any = None,
        no_grad_set: Any = None,
        callbacks: Any = None,
    ) -> Pairs:
        """As with stock in dynamic mode, this only collects the gradients that exist."""
        if no_grad_set or callbacks:
            raise ValueError("no_grad_set and callbacks are for static programs")
        params = list(parameters) if parameters else parameters_of(self)
        pairs = zip(params, gradients_of(params), strict=True)
        return [(p, g) for p, g in pairs if g is not None and not p.stop_gradient]

    def minimize(
        self,
        loss: Any,
        startup_program: Any = None,
        parameters: Any = None,
        no_grad_set: Any = None,
    ) -> tuple[None, Pairs]:
        """`step`, for `parameters` or all. As with stock, call `loss.backward()` first."""
        pairs = self.backward(loss, startup_program, parameters, no_grad_set)
        self._update(pairs)
        return None, pairs

    def state_dict(self) -> dict[str, Any]:
        """The stock layout, with exact step counts and the rest under "twinstep"."""
        state = stock_format.write(self._request(), self._records(), self._extras())
        if isinstance(self._learning_rate, LRScheduler):
            state["LR_Scheduler"] = self._learning_rate.state_dict()
        return state

    def set_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Loads our state or stock Adam's: exactly, in place, and all of it or nothing."""
        request = self._request()
        records = stock_format.read(request, state_dict)
        load = self._prepare_load(request, records, state_dict.get("twinstep"))
        schedule = self._learning_rate
        if isinstance(schedule, LRScheduler):
            saved, before = state_dict.get("LR_Scheduler"), dict(vars(schedule))
            if saved is None and not isinstance(schedule, paddle.optimizer.lr.LambdaDecay):
                raise ValueError(
                    "the state dict has no 'LR_Scheduler' for this optimizer's schedule"
                )
            try:
                if saved:
                    schedule.set_state_dict(saved)
            except Exception:
                vars(schedule).update(before)
                raise
        load()

    load_state_dict = set_state_dict

    def use_fusion_storage(self) -> None:
        raise NotImplementedError(
            "use_fusion_storage is refused: twinstep keeps its state in flat buffers of its own"
        )

    def sharded_state_dict(self, model_sharded_state_dict: Any) -> Any:
        raise NotImplementedError(
            "sharded_state_dict is refused: it reads stock's accumulators. Use save_checkpoint."
        )

    def __repr__(self) -> str:
        rate, clip = self._learning_rate, self._grad_clip
        return f"{type(self).__name__}(learning_rate={rate!r}, grad_clip={clip}, {self._options})"

    __str__ = __repr__

    def __getstate__(self) -> dict[str, Any]:
        return self._without_engine(vars(self) | {"_accumulators": {}, "_traits": None})

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._revive_engine()


def _distinct(traits: list[tuple[Any, ...]]) -> tuple[list[tuple[Any, ...]], list[int]]:
    """The distinct traits, and each parameter's index among them."""
    index_of: dict[tuple[Any, ...], int] = {}
    indices = [index_of.setdefault(trait, len(index_of)) for trait in traits]
    return list(index_of), indices
