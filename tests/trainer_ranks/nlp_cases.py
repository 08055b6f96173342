"""PaddleNLP on two ranks."""

import sys
from unittest import mock

import pytest
from paddle.distributed import load_state_dict
from paddle.distributed.flex_checkpoint.dcp.utils import flatten_state_dict
from paddlenlp.trainer.auto_training_args import AutoTrainingArguments
from paddlenlp.transformers import (
    LlamaConfig,
    LlamaForCausalLM3DAuto,
    LlamaPretrainingCriterion3DAuto,
)

from nlp_runs import PLAIN, SIZES, Run
from paddle_trainer_runs import as_on_gpus, assert_close


class AutoRun(Run):
    """PaddleNLP's auto-parallel Llama."""

    arguments = AutoTrainingArguments

    def __init__(self, *arguments, **settings):
        super().__init__(*arguments, enable_auto_parallel=True, **settings)
        # Paddle 3.3 loads no nested dict.
        self.trainer._load_ckpt_func = lambda state, path: load_state_dict(
            flatten_state_dict(state)[0], path
        )

    def build(self, args):
        self.config = LlamaConfig(**SIZES, pipeline_parallel_degree=1, seq_length=8)
        return LlamaForCausalLM3DAuto(self.config)

    def kind(self, **keywords):
        # Its converter of fleet's checkpoints imports a module that Paddle 3.3 has moved.
        sys.modules["paddlenlp.trainer.utils.ckpt_converter"] = mock.Mock()
        from paddlenlp.trainer.auto_trainer import AutoTrainer

        return AutoTrainer(criterion=LlamaPretrainingCriterion3DAuto(self.config), **keywords)


@as_on_gpus()
def case_data_parallelism_and_sharding(w):
    for name, settings in (("data", {}), ("stage1", {"sharding": "stage1"})):
        ours, _ = Run.check_beside_stock(w.folder / name, PLAIN, **settings)
        assert w.gather(norms := ours.logged("global_norm")) == [norms] * 2
    with pytest.raises(NotImplementedError, match="serves sharding='stage1'"):
        Run(w.folder, {}, sharding="stage2")


@as_on_gpus()
def case_auto_parallelism(w):
    AutoRun.check_beside_stock(w.folder / "tensor", PLAIN, tensor_parallel_degree=2)
    _, stock = AutoRun.check_beside_stock(w.folder / "auto", PLAIN, gradient_accumulation_steps=2)
    # On a CPU, stock's own stage 1 lacks a reduce-scatter.
    settings = {"sharding": "stage1", "gradient_accumulation_steps": 2}
    assert_close(AutoRun.check_resumes(w.folder / "auto-stage1", {}, PLAIN, **settings), stock)
