"""PaddleFormers on two ranks."""

import numpy as np
import pytest

import formers_runs as runs
from paddle_trainer_runs import STEPS, as_on_gpus, assert_close

DATA = {"sharding": "", "sharding_parallel_size": 1}
WHOLE = {"sharding": "stage1", "sharding_parallel_size": 2, "split_param": False}
SPLIT = WHOLE | {"split_param": True}
TENSOR = DATA | {"tensor_model_parallel_size": 2}


def check_formats(w, name, settings, formats=runs.FORMATS):
    for layout in formats:
        ours, stock = runs.Run.check_beside_stock(w.folder / name / layout, layout, **settings)
        norms = ours.logged("global_norm")
        assert w.gather(norms) == [norms] * 2
        if settings is not DATA:  # where stock logs none
            np.testing.assert_allclose(norms, stock.logged("global_norm"), rtol=1e-5)
            assert type(ours.optimizer._grad_clip) is w.d.lib.nn.ClipGradByGlobalNorm


@as_on_gpus()
def case_data_parallelism(w):
    check_formats(w, "data", DATA)


@as_on_gpus()
def case_sharding_of_whole_parameters(w):
    check_formats(w, "whole", WHOLE)


@as_on_gpus()
def case_sharding_with_split_param(w):
    def build(args):
        """Without this, which the arguments reject, stock cannot load its unified checkpoint."""
        args.unified_checkpoint_config = ["gather_split_param"]
        return runs.llama(args)

    check_formats(w, "split", SPLIT | {"build": build})


@as_on_gpus()
def case_tensor_parallelism(w):
    flex, unified, sharding_io = runs.FORMATS
    check_formats(w, "tensor", TENSOR, [flex, sharding_io])
    # Here a unified checkpoint needs masters, and so 16-bit weights, which stock cannot step.
    narrow = {"build": runs.narrow, "fp16_opt_level": "O2"}
    runs.Run.check_resumes(w.folder / "tensor" / unified, {}, unified, **narrow, **TENSOR)


@as_on_gpus()
def case_all_ranks_skip_one_ranks_overflow_and_resume_their_masters(w):
    for name, settings in (("whole", WHOLE), ("split", SPLIT)):
        for fp16 in (False, True):
            own = {"fp16": fp16, "bf16": not fp16, "fp16_opt_level": "O2", "scale_loss": 64.0}
            own |= {"build": runs.narrow, "kind": runs.Overflowing}
            folder, options = w.folder / f"{name}-{fp16}", {"moment_dtype": "bfloat16", "seed": 3}
            run = runs.Run.check_resumes(folder, options, runs.FORMATS[0], **own, **settings)
            assert np.isfinite(run.weights()).all()
            assert {int(s["step"]) for s in run.state()[1] if s} == {STEPS - 1}
            assert np.isfinite(run.logged("global_norm")).tolist() == [1, 0, 1, 1, 1]
            assert not fp16 or run.scaler.get_scale() == 32


@as_on_gpus()
def case_a_flex_checkpoint_resumes_in_another_layout(w):
    options = {"moment_dtype": "float32", "seed": 3}
    first = runs.Run(w.folder / "first", options, kind=runs.Overflowing, **SPLIT).train()
    second = runs.Run(w.folder / "second", {}, **WHOLE).train(first)
    assert_close(second, first)
    assert second.optimizer.skipped_steps.item() == 1 and "seed=3" in repr(second.optimizer)


@as_on_gpus()
def case_what_is_refused(w):
    with pytest.raises(NotImplementedError, match="serves sharding='stage1'"):
        runs.Run(w.folder, {}, **WHOLE | {"sharding": "stage2"})
    with pytest.raises(NotImplementedError, match="'remainder' under split_param"):
        runs.Run(w.folder, {"master_weights": "remainder"}, **SPLIT).train()
