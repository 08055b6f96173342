"""The adapter for PaddleNLP's Trainer and AutoTrainer."""

from typing import Any

from paddlenlp.trainer import Trainer, get_last_checkpoint
from typing_extensions import override

from twinstep.paddle import GradScaler
from twinstep.trainers import checks, paddle_adapter
from twinstep.trainers.paddle_adapter import BUFFERS, EXPERTS, Adapter
from twinstep.trainers.paddle_state import Saving

_REFUSED = {
    "use_expert_parallel": EXPERTS,
    "offload_optim": "it moves the state in every step; pass offload_state=True instead",
}


class _Adapter(Adapter):
    replaced = (*Adapter.replaced, "log", "_load_from_checkpoint")

    @override
    def _saving(self) -> Saving:
        args, plain = self.trainer.args, "optimizer.pdopt"
        if args.enable_auto_parallel:
            return Saving("PaddleNLP", {"dist_ckpt"}, plain, False, True, "")
        is_split = args.tensor_parallel_degree > 1 or "split_param" in args.sharding_parallel_config
        is_spread = is_split or bool(args.sharding) or args.pipeline_parallel_degree > 1
        formats = {"unified_checkpoint" if args.unified_checkpoint else plain}
        formats |= {"sharding_io"} if args.save_sharded_model or args.load_sharded_model else set()
        remedy = f"it can in {plain}, for weights that are not split"
        return Saving("PaddleNLP", formats, plain, is_split, is_spread, remedy)

    @override
    def _loads_state(self) -> bool:
        return not self.trainer.args.ignore_load_lr_and_optim

    def log(self, logs: dict[str, float], **keywords: Any) -> Any:
        """Adds to the lines of training, and not to those of an evaluation."""
        logs.update(self._report() if "loss" in logs else {})
        return self.stock["log"](logs, **keywords)

    def _load_from_checkpoint(self, resume_from_checkpoint: Any = None) -> Any:
        """This is where AutoTrainer loads the optimizer, along with the model."""
        args, checkpoint = self.trainer.args, resume_from_checkpoint
        if not args.enable_auto_parallel:
            return self.stock["_load_from_checkpoint"](checkpoint)
        folder = get_last_checkpoint(args.output_dir) if checkpoint is True else checkpoint
        if not folder:  # The trainer knows what to say of that.
            return self.stock["_load_from_checkpoint"](checkpoint)
        return self._load("_load_from_checkpoint", folder)


def fuse(trainer: Trainer, scaler: GradScaler | None = None, **options: Any) -> GradScaler | None:
    """Call it before `trainer.train`. Returns the scaler that is now in use, if any.

    A Trainer that would make Paddle's AdamW makes ours, with the same settings. It gets the
    `options`, such as `moment_dtype="bfloat16"`.
    """
    checks.instance(trainer, Trainer)
    members = (Trainer, _Adapter.replaced), (trainer, ["do_grad_scaling"]), (trainer.args, _REFUSED)
    checks.version("paddlenlp", "3.0", *members)
    args = trainer.args
    refused = {name: reason for name, reason in _REFUSED.items() if getattr(args, name)}
    refused |= {"experts": EXPERTS} if args.expert_parallel_degree > 1 else {}
    if "tensor_fusion" in str(args.sharding_parallel_config):
        refused["tensor fusion"] = BUFFERS
    if args.enable_auto_parallel and args.to_static:
        refused["to_static"] = "AutoTrainer then steps and saves inside a static program"
    paddle_adapter.refuse_settings(refused)
    if not args.enable_auto_parallel:
        paddle_adapter.refuse_later_stages(args)
    return paddle_adapter.install(_Adapter(trainer, options), scaler)
