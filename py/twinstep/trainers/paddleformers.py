"""The adapter for the PaddleFormers Trainer."""

from typing import Any

from paddleformers.trainer import Trainer
from typing_extensions import override

from twinstep.paddle import GradScaler
from twinstep.trainers import checks, paddle_adapter
from twinstep.trainers.paddle_adapter import BUFFERS, EXPERTS, Adapter
from twinstep.trainers.paddle_state import Saving

_READ = "do_grad_scaling", "global_training_logs"
_REFUSED = {
    "enable_auto_parallel": "pass a FusedAdamW in optimizers=, and leave out fuse()",
    "use_expert_parallel": EXPERTS,
    "enable_zero_cost_checkpoint": "it moves the optimizer's state into buffers of its own",
    "tensorwise_offload_optimizer": "it replaces a part of stock's step",
    "stage1_tensor_fusion": BUFFERS,
}


class _Adapter(Adapter):
    replaced = (*Adapter.replaced, "_maybe_log_save_evaluate", "_load_flex_checkpoint")

    @override
    def _saving(self) -> Saving:
        args = self.trainer.args
        is_split = args.tensor_model_parallel_size > 1 or (bool(args.sharding) and args.split_param)
        is_spread = is_split or bool(args.sharding) or args.pipeline_model_parallel_size > 1
        formats = {args.save_checkpoint_format, args.load_checkpoint_format}
        remedy = "it can in a flex_checkpoint of weights that are not split"
        return Saving("PaddleFormers", formats, "sharding_io", is_split, is_spread, remedy)

    @override
    def _loads_state(self) -> bool:
        args = self.trainer.args
        return not (args.ignore_load_lr_and_optim or args.sharded_model_from_ema)

    def _maybe_log_save_evaluate(self, *arguments: Any, **keywords: Any) -> Any:
        if self.trainer.control.should_log:
            self.trainer.global_training_logs.update(self._report())
        return self.stock["_maybe_log_save_evaluate"](*arguments, **keywords)

    def _load_flex_checkpoint(self, resume_from_checkpoint: str) -> Any:
        return self._load("_load_flex_checkpoint", resume_from_checkpoint)


def fuse(trainer: Trainer, scaler: GradScaler | None = None, **options: Any) -> GradScaler | None:
    """Call it before `trainer.train`. Returns the scaler that is now in use, if any.

    A Trainer that would make Paddle's AdamW makes ours, with the same settings. It gets the
    `options`, such as `moment_dtype="bfloat16"`.
    """
    checks.instance(trainer, Trainer)
    members = (Trainer, _Adapter.replaced), (trainer, _READ), (args := trainer.args, _REFUSED)
    checks.version("paddleformers", "1.2", *members)
    refused = {name: reason for name, reason in _REFUSED.items() if getattr(args, name)}
    refused |= {"experts": EXPERTS} if args.expert_model_parallel_size > 1 else {}
    paddle_adapter.refuse_settings(refused)
    paddle_adapter.refuse_later_stages(args)
    return paddle_adapter.install(_Adapter(trainer, options), scaler)
