"""Small runs of PaddleNLP's Trainer and AutoTrainer, on one rank or on several."""

import gc
from unittest import mock

import numpy as np
import paddle
from paddle.distributed import fleet
from paddlenlp.trainer import Trainer, TrainerCallback, TrainingArguments
from paddlenlp.transformers import LlamaConfig, LlamaForCausalLM

from paddle_trainer_runs import SAVED, SETTINGS, Rows, TrainerRun
from twinstep.trainers.paddlenlp import fuse

PLAIN, UNIFIED = FORMATS = "optimizer.pdopt", "unified_checkpoint"
SIZES = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "max_position_embeddings": 8}

gc.freeze()  # The Trainer collects often, and would walk all that was imported each time.


class Run(TrainerRun, TrainerCallback):
    """Without `options` it is stock's."""

    arguments, kind = TrainingArguments, Trainer

    def __init__(self, folder, options=None, layout=PLAIN, **settings):
        own = SETTINGS | {"unified_checkpoint": layout == UNIFIED, "disable_tqdm": True}
        if paddle.distributed.get_world_size() > 1:
            own |= {"local_rank": paddle.distributed.get_rank()}
        fleet.base.topology._HYBRID_PARALLEL_GROUP = None  # or it would keep the last topology
        helper = paddle.distributed.parallel.parallel_helper
        with mock.patch.object(helper, "_is_parallel_ctx_initialized", lambda: False):
            args = self.arguments(output_dir=str(folder), **own | settings)
        self.checkpoint, self.log = f"{folder}/checkpoint-{SAVED}", []
        with paddle.utils.unique_name.guard():
            self.model = self.build(args)
        rng = np.random.default_rng(0)
        for param in self.model.parameters():
            param.set_value(rng.normal(0, 0.3, param.shape).astype("float32"))
        self.trainer = self.kind(model=self.model, args=args, train_dataset=Rows())
        self.trainer.add_callback(self)
        self.scaler = None if options is None else fuse(self.trainer, **options)

    def build(self, args):
        return LlamaForCausalLM(LlamaConfig(**SIZES))
