"""Small runs of the PaddleFormers Trainer, on one rank or on several."""

import gc
from functools import partial
from unittest import mock

import numpy as np
import paddle
from paddle.distributed import fleet
from paddle.distributed.fleet.layers.mpu import mp_ops
from paddleformers.trainer import Trainer, TrainerCallback, TrainingArguments
from paddleformers.transformers import LlamaConfig, LlamaForCausalLM, PretrainedModel
from paddleformers.transformers.conversion_utils import split_or_merge_func

from helpers import INF
from paddle_trainer_runs import SAVED, SETTINGS, Rows, TrainerRun
from twinstep.trainers.paddleformers import fuse

MASTER_GRAD = {"bf16": True, "amp_master_grad": True, "fp16_opt_level": "O1"}
FORMATS = "flex_checkpoint", "unified_checkpoint", "sharding_io"

gc.freeze()  # The Trainer collects often, and would walk all that was imported each time.


def _configuration(args, **settings):
    config = LlamaConfig(**settings, num_attention_heads=2, num_key_value_heads=2)
    config.tensor_model_parallel_size = args.tensor_model_parallel_size
    config.tensor_parallel_rank = args.tensor_parallel_rank
    config.tensor_parallel_output = False
    return config


def llama(args):
    sizes = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1}
    plain = {"_attn_implementation": "eager", "fuse_rms_norm": False}
    return LlamaForCausalLM(_configuration(args, **sizes, **plain))


class Narrow(PretrainedModel):
    """Paddle has no 16-bit arithmetic on a CPU, so its weights are widened in each pass. Tensor
    parallelism splits its head."""

    config_class = LlamaConfig

    def __init__(self, config):
        super().__init__(config)
        self.parts = max(config.tensor_model_parallel_size, 1)
        self.embed = paddle.nn.Embedding(32, 16)
        self.head = paddle.nn.Linear(16, 32 // self.parts, bias_attr=False)
        self.to(dtype=config.narrow)
        self.head.weight.is_distributed = self.parts > 1

    @classmethod
    def _get_tensor_parallel_mappings(cls, config, is_split=True):
        ranks = config.tensor_model_parallel_size, config.tensor_parallel_rank
        return {"head.weight": partial(split_or_merge_func(is_split, *ranks), is_column=True)}

    def forward(self, input_ids, labels):
        embed, head = (param.astype("float32") for param in self.parameters())
        hidden = paddle.nn.functional.embedding(input_ids, embed)
        if self.parts > 1:
            group = fleet.get_hybrid_communicate_group().get_model_parallel_group()
            logits = mp_ops._c_concat(mp_ops._c_identity(hidden, group) @ head, group)
        else:
            logits = hidden @ head
        return paddle.nn.functional.cross_entropy(logits, labels), logits


def narrow(args):
    return Narrow(_configuration(args, narrow="float16" if args.fp16 else "bfloat16"))


class Overflowing(Trainer):
    """The last rank's second step has gradients that are not finite."""

    def compute_loss(self, model, inputs, **keywords):
        loss = super().compute_loss(model, inputs, **keywords)
        is_last = paddle.distributed.get_rank() == paddle.distributed.get_world_size() - 1
        if is_last and self.state.global_step == 1:
            loss.register_hook(lambda gradient: gradient * INF)  # it would stop at such a loss
        return loss


class Run(TrainerRun, TrainerCallback):
    """No setting has its default, and every step is clipped. Without `options` it is stock's."""

    def __init__(
        self,
        folder,
        options=None,
        layout=FORMATS[0],
        build=llama,
        kind=Trainer,
        given=(),
        **settings,
    ):
        own = SETTINGS | {"save_checkpoint_format": layout, "load_checkpoint_format": layout}
        own |= {"amp_master_grad": False, "convert_from_hf": False, "save_to_hf": False}
        if paddle.distributed.get_world_size() > 1:
            # Under fleet the Trainer cannot clip without amp_master_grad.
            own |= {"local_rank": paddle.distributed.get_rank(), **MASTER_GRAD}
        if layout == "sharding_io" and settings.get("sharding"):
            own |= {"load_sharded_model": True}
        fleet.base.topology._HYBRID_PARALLEL_GROUP = None  # or it would keep the last topology
        helper = paddle.distributed.parallel.parallel_helper
        with mock.patch.object(helper, "_is_parallel_ctx_initialized", lambda: False):
            args = TrainingArguments(output_dir=str(folder), **own | settings)
        if paddle.distributed.get_world_size() == 1:
            fleet.init(is_collective=True)  # A flex load asks for the topology, even on one rank.
        self.checkpoint = f"{folder}/checkpoint-{SAVED}"
        with paddle.utils.unique_name.guard():
            self.model = build(args)
        rng = np.random.default_rng(0), np.random.default_rng(1 + args.tensor_parallel_rank)
        for param in self.model.parameters():
            values = rng[bool(param.is_distributed)].normal(0, 0.3, param.shape)
            param.set_value(paddle.to_tensor(values, "float32").astype(param.dtype))
        self.trainer = kind(self.model, args=args, train_dataset=Rows(), **dict(given))
        self.trainer.add_callback(self)
        self.log = []
        self.scaler = None if options is None else fuse(self.trainer, **options)
