"""Lightning's Trainer."""

from collections.abc import Callable
from functools import partial
from typing import Any

from lightning.pytorch import Trainer, plugins, strategies
from lightning.pytorch.core.optimizer import LightningOptimizer
from lightning.pytorch.utilities.model_helpers import is_overridden

from twinstep.torch import GradScaler, clip_grad_norm_
from twinstep.trainers import checks, torch_step

# Any other plugin may step or clip in a way of its own.
_PLUGINS = plugins.Precision, plugins.MixedPrecision, plugins.HalfPrecision, plugins.DoublePrecision


def _connect(plugin: Any, model: Any, optimizers: list[Any], schedulers: list[Any]) -> Any:
    for optimizer in optimizers:
        torch_step.measure_only(optimizer)
    return type(plugin).connect(plugin, model, optimizers, schedulers)


def _trainers_clip(
    plugin: Any, model: Any, optimizer: Any, clip_val: float | None, gradient_clip_algorithm: Any
) -> None:
    """It can wait for the step if none of the module's code runs in between."""
    own = any(is_overridden(n, model) for n in ("configure_gradient_clipping", "clip_gradients"))
    if own or not model.automatic_optimization or gradient_clip_algorithm == "value":
        type(plugin)._clip_gradients(plugin, model, optimizer, clip_val, gradient_clip_algorithm)
    elif clip_val is not None and clip_val > 0:
        torch_step.clip_in_step(optimizer, clip_val, "gradient_clip_val")


def _clip_gradients(
    plugin: Any, optimizer: Any, clip_val: float = 0.0, gradient_clip_algorithm: str = "norm"
) -> None:
    if clip_val <= 0:
        return
    if isinstance(optimizer, LightningOptimizer):
        optimizer = optimizer.optimizer
    if gradient_clip_algorithm == "norm":
        torch_step.refuse_second_clip(optimizer, "clip_gradients()")
    torch_step.unscale_once(getattr(plugin, "scaler", None), optimizer)
    if gradient_clip_algorithm == "norm":
        clip_grad_norm_(plugin.main_params(optimizer), clip_val)
    else:
        plugin.clip_grad_by_value(optimizer, clip_val)


def _hooks_see_gradients(model: Any) -> bool:
    """Lightning promises these hooks unscaled gradients."""
    return is_overridden("configure_gradient_clipping", model) or any(
        is_overridden("on_before_optimizer_step", owner)
        for owner in (model, *model.trainer.callbacks)
    )


def _optimizer_step(
    plugin: Any, optimizer: Any, model: Any, closure: Callable[[], Any], **kwargs: Any
) -> Any:
    if (scaler := getattr(plugin, "scaler", None)) is None:
        result = type(plugin).optimizer_step(plugin, optimizer, model, closure, **kwargs)
    else:
        result = closure()
        if result is not None or not model.automatic_optimization:  # else the batch was left out
            if _hooks_see_gradients(model):
                torch_step.unscale_once(scaler, optimizer)
            plugin._after_closure(model, optimizer)
            result = scaler.step(optimizer, **kwargs)
            scaler.update()
    torch_step.measure_only(optimizer)  # the trainer's limit may change
    return result


def fuse(trainer: Trainer, scaler: GradScaler | None = None) -> GradScaler | None:
    """Call it before `trainer.fit`. Returns the scaler that is now in use, if any."""
    checks.instance(trainer, Trainer)
    strategy, plugin = trainer.strategy, trainer.precision_plugin
    replicas = strategies.SingleDeviceStrategy, strategies.DDPStrategy
    checks.replicated(isinstance(strategy, replicas), type(strategy).__name__)
    checks.replicated(type(plugin) in _PLUGINS, type(plugin).__name__)
    stock = getattr(plugin, "scaler", None)
    scaler = torch_step.our_scaler(scaler, stock, stock is not None, 'precision="16-mixed"')
    if scaler is not None:
        plugin.scaler = scaler
    # Partials of top-level functions, since ddp_spawn pickles the trainer.
    plugin.connect = partial(_connect, plugin)
    plugin._clip_gradients = partial(_trainers_clip, plugin)
    plugin.clip_gradients = partial(_clip_gradients, plugin)
    plugin.optimizer_step = partial(_optimizer_step, plugin)
    return scaler
