"""PaddleNLP's Trainer, beside its stock AdamW."""

import pytest

from trainer_ranks import launched_tests

pytest.importorskip("paddlenlp", reason="`make trainers-test` installs it")

from nlp_runs import FORMATS, PLAIN, UNIFIED, Run
from paddle_trainer_runs import as_on_gpus
from twinstep.trainers.paddlenlp import fuse

test_on_two_ranks = launched_tests("paddle", 2, "trainer_ranks.nlp_cases")


@pytest.fixture(autouse=True)
def _as_on_gpus():
    with as_on_gpus():
        yield


@pytest.mark.parametrize("layout", FORMATS)
def test_it_follows_stock_and_resumes_from_either_ones_checkpoint(tmp_path, layout):
    Run.check_beside_stock(tmp_path, layout, gradient_accumulation_steps=2)


@pytest.mark.parametrize(
    ("moments", "layout"), [("bfloat16", PLAIN), ("bfloat16", UNIFIED), ("int8", PLAIN)]
)
def test_compact_moments_resume_exactly(tmp_path, moments, layout):
    Run.check_resumes(tmp_path, {"moment_dtype": moments, "seed": 3}, layout)


def test_the_scaler_is_ours_and_resumes(tmp_path):
    run = Run.check_resumes(tmp_path, {}, PLAIN, fp16=True, scale_loss=64.0)
    assert run.trainer.scaler is run.scaler and run.scaler.get_scale() == 64
    assert run.logged("skipped_steps") == [0] * 5


def test_what_fuse_refuses(tmp_path):
    with pytest.raises(TypeError, match=r"takes a paddlenlp\..*Trainer"):
        fuse(1)
    with pytest.raises(NotImplementedError, match="offload_state=True"):
        Run(tmp_path, {}, offload_optim=True)
    with pytest.raises(NotImplementedError, match="'int8' under unified_checkpoint"):
        Run(tmp_path, {"moment_dtype": "int8"}, UNIFIED).train()
    assert not list(tmp_path.glob("checkpoint*"))
