"""Auto-parallel tensors on two GPUs, where `reshard` uses NCCL."""

import contextlib
from unittest import mock

import pytest

from ranks import auto_parallel, meshes


def _from_local(dist, part, shape, mesh, placements):
    import paddle

    whole = dist.shard_tensor(paddle.zeros(shape, part.dtype), mesh, placements)
    paddle.assign(part, whole._local_value())
    return whole


@contextlib.contextmanager
def as_in_paddle_3(w):
    """The stand-in GPUs run Paddle 2.6. This lends it what twinstep needs of Paddle 3."""
    from twinstep.paddle.auto_parallel import tensors

    with contextlib.ExitStack() as stack:
        lent = [
            (tensors, "refuse_old_paddle", lambda: None),
            (tensors, "from_local", lambda *layout: _from_local(w.dist, *layout)),
            (meshes, "laid_out", lambda w, *layout: _from_local(w.dist, *layout)),
            (w.dist.auto_parallel, "get_mesh", lambda: None),
        ]
        for member in () if meshes.has_stages(w) else lent:
            stack.enter_context(mock.patch.object(*member, create=True))
        yield


def case_auto_parallel_tensors_need_paddle_3(w):
    if not meshes.has_stages(w):
        layout = meshes.on_a_line(w)[0]
        param = w.dist.shard_tensor(w.d.parameter([1, 2]), *layout)
        (param * 2).sum().backward()
        for call in (lambda: w.d.ts.grad_norm(param), w.d.ts.FusedSGD(1, [param]).step):
            with pytest.raises(NotImplementedError, match=r"Paddle 3\.0 or later"):
                call()


def case_auto_parallel_steps_on_gpus(w):
    with as_in_paddle_3(w):
        auto_parallel.case_auto_parallel_steps_have_the_bits_of_one_process(w)
        auto_parallel.case_stages_on_meshes_of_their_own_take_one_norm(w)


def case_slices_are_scattered_and_gathered_on_gpus(w):
    from twinstep.paddle.auto_parallel.tensors import SHARDING_AXIS

    def as_in_stage_1(optimizer):
        for param in optimizer._parameter_list:
            setattr(param, SHARDING_AXIS, 0)
        return optimizer

    with as_in_paddle_3(w):
        program = meshes.scaled_and_clipped(w, as_in_stage_1)
        meshes.assert_as_one_process(w, meshes.replicas(w)[:2], program, shapes=[(6, 4), (8,)])
