"""What the adapters of PaddleFormers and PaddleNLP share. One Trainer descends from the other."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

from twinstep.paddle import FusedAdamW, GradScaler, fleet, stock
from twinstep.paddle.auto_parallel.wrappers import unwrapped
from twinstep.paddle.framework import FRAMEWORK
from twinstep.trainers import checks, paddle_state
from twinstep.trainers import options as our_options

EXPERTS = "the norm would count one rank's experts for all"
BUFFERS = "it steps buffers in place of the parameters"


def refuse_settings(refused: Mapping[str, str]) -> None:
    """Takes the reason for each setting under which the trainer steps, moves or saves an
    optimizer's state in a way of its own."""
    for name, reason in refused.items():
        raise NotImplementedError(f"fuse() cannot serve {name}: {reason}")


def refuse_later_stages(args: Any) -> None:
    if {option.value for option in args.sharding} - {"stage1"}:
        raise NotImplementedError("fuse() serves sharding='stage1', and no other kind")


def _as_ours(optimizer: Any, options: dict[str, Any]) -> FusedAdamW:
    """Returns our optimizer with the settings of the trainer's new AdamW, which has no state."""
    return FusedAdamW(
        *(optimizer._learning_rate, optimizer._beta1, optimizer._beta2, optimizer._epsilon),
        parameters=optimizer._param_groups,
        weight_decay=optimizer._weight_decay,
        lr_ratio=optimizer._lr_ratio,
        apply_decay_param_fun=optimizer._apply_decay_param_fun,
        grad_clip=optimizer._grad_clip,
        lazy_mode=optimizer._lazy_mode,
        amsgrad=optimizer._amsgrad,
        name=optimizer._name,
        **options,
    )


def _step_under_scaler(scaler: GradScaler, optimizer: Any) -> None:
    """Steps the innermost optimizer, since for a wrapper the scaler would unscale in its own pass.

    The wrapper for `amp_master_grad` only passes on `main_grad`, which our step reads itself.
    fleet's wrapper stays, because it must reduce after the unscaling.
    """
    stepped = optimizer if fleet.spans_ranks(optimizer) else fleet.layers(optimizer)[-1]
    type(scaler).step(scaler, stepped)


class Adapter(ABC):
    """The methods that take the place of the trainer's."""

    replaced: ClassVar[tuple[str, ...]] = (
        *("create_optimizer", "_wrap_model"),
        *("_save_checkpoint", "_load_optimizer_and_scheduler"),
    )

    def __init__(self, trainer: Any, options: dict[str, Any]) -> None:
        self.trainer, self.options = trainer, options
        self.stock = {name: getattr(trainer, name) for name in self.replaced}
        self._made: FusedAdamW | None = None

    @abstractmethod
    def _saving(self) -> paddle_state.Saving:
        """Reads from the trainer's arguments how it saves an optimizer."""

    @abstractmethod
    def _loads_state(self) -> bool:
        """Whether a resume loads the optimizer's state."""

    @property
    def _optimizer(self) -> Any:
        return fleet.layers(unwrapped(self.trainer.optimizer))[-1]

    def _replace_optimizer(self) -> None:
        trainer = self.trainer
        if type(trainer.optimizer) is stock.AdamW:
            trainer.optimizer = self._made = _as_ours(trainer.optimizer, self.options)
        checks.optimizer(optimizer := self._optimizer)
        if self.options and optimizer is not self._made:
            reason = f"{type(trainer).__name__} builds the optimizer its own way"
            raise our_options.unused(self.options, reason)
        paddle_state.refuse_unsaveable(optimizer, self._saving())
        paddle_state.show_stock_entries(optimizer)
        checks.always_measure(optimizer)
        optimizer._engine.models = [trainer.model]

    def create_optimizer(self, *arguments: Any, **keywords: Any) -> Any:
        self.stock["create_optimizer"](*arguments, **keywords)
        self._replace_optimizer()
        return self.trainer.optimizer

    def _wrap_model(self, model: Any, training: bool = True) -> Any:
        """Replaces the optimizer here too, since a subclass may bypass `create_optimizer`."""
        if not training:
            return self.stock["_wrap_model"](model, training)
        self._replace_optimizer()
        wrapped = self.stock["_wrap_model"](model, training)
        fleet.take_back_clip(self.trainer.optimizer)
        fleet.fill_slices(self.trainer.optimizer)
        # With this flag a unified checkpoint must have masters, and float32 weights have none.
        trained = (param for param in self.trainer.model.parameters() if not param.stop_gradient)
        if {"float16", "bfloat16"}.isdisjoint(map(FRAMEWORK.dtype, trained)):
            self._optimizer._multi_precision = False
        return wrapped

    def _report(self) -> dict[str, float]:
        """Returns what the trainer is to log of the last step."""
        trainer, logs = self.trainer, {"skipped_steps": self._optimizer.skipped_steps.item()}
        if (
            trainer.do_grad_scaling
            and trainer.scaler._cache_found_inf
            and fleet.spans_ranks(trainer.optimizer)
        ):
            logs["global_norm"] = math.inf  # there has been no step
        elif (norm := self._optimizer.grad_norm) is not None:
            logs["global_norm"] = norm.item()
        return logs

    def _save_checkpoint(self, *arguments: Any, **keywords: Any) -> Any:
        """Writes our file first, so that a checkpoint which is marked as complete has it."""
        trainer = self.trainer
        if not trainer.args.ignore_save_lr_and_optim:
            name = f"checkpoint-{trainer.state.global_step}"
            paddle_state.save(trainer, self._optimizer, Path(trainer.args.output_dir, name))
        return self.stock["_save_checkpoint"](*arguments, **keywords)

    def _load(self, method: str, checkpoint: str | None) -> Any:
        if checkpoint is None or not self._loads_state():
            return self.stock[method](checkpoint)
        with paddle_state.loading(self.trainer, self._optimizer, Path(checkpoint)):
            return self.stock[method](checkpoint)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> Any:
        return self._load("_load_optimizer_and_scheduler", checkpoint)


def _our_scaler(trainer: Any, given: GradScaler | None) -> GradScaler | None:
    checks.scaler(given, GradScaler, trainer.do_grad_scaling, "fp16=True")
    if not trainer.do_grad_scaling:
        return None
    old, scaler = trainer.scaler, given
    if scaler is None and isinstance(old, GradScaler):
        return old
    if scaler is None:
        if type(old) is not stock.GradScaler:
            raise TypeError(f"cannot take over a {type(old).__name__}; pass scaler= to replace it")
        scaler = GradScaler(init_loss_scaling=trainer.args.scale_loss)
        if state := trainer.scaler.state_dict():  # which is empty on a CPU
            scaler.load_state_dict(state)
    return scaler


def install(adapter: Adapter, scaler: GradScaler | None) -> GradScaler | None:
    """Ends a `fuse`, once that has checked the trainer's version and settings."""
    trainer, options = adapter.trainer, adapter.options
    our_options.check(options, FusedAdamW)
    if trainer.optimizer is not None:
        checks.optimizer(adapter._optimizer)
        if options:
            raise our_options.unused(options, "the trainer has an optimizer already")
    if (scaler := _our_scaler(trainer, scaler)) is not None:
        trainer.scaler = scaler
        scaler.step = partial(_step_under_scaler, scaler)  # type: ignore[method-assign]
    if isinstance(earlier := getattr(trainer.create_optimizer, "__self__", None), Adapter):
        adapter.stock, adapter.options = earlier.stock, earlier.options | options
    for name in adapter.replaced:
        setattr(trainer, name, getattr(adapter, name))
    return scaler
