"""fleet's parallelisms with the clip taken back into the step, as PaddleFormers' `fuse` has it.

PaddleFormers itself needs Paddle 3, so these run fleet's own cases that way.
"""

from unittest import mock

from paddle_gpu import fleet_cases


def case_the_clip_is_taken_back_under_each_parallelism(w):
    from paddle.distributed import fleet

    from twinstep.core.optimizer import FusedOptimizer
    from twinstep.paddle.fleet import layers, take_back_clip

    stock, clips = fleet.distributed_optimizer, []

    def distributed_optimizer(optimizer):
        wrapped = stock(optimizer)
        if isinstance(optimizer, FusedOptimizer):
            take_back_clip(wrapped)
            clips.append(layers(wrapped)[-1]._grad_clip)
        return wrapped

    with mock.patch.object(fleet, "distributed_optimizer", distributed_optimizer):
        fleet_cases.case_sharding(w)
        fleet_cases.case_tensor_parallelism(w)
        fleet_cases.case_pipeline_parallelism(w)
    assert clips and all(isinstance(clip, w.d.lib.nn.ClipGradByGlobalNorm) for clip in clips)
