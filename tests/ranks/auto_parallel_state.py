"""The state of auto-parallel parameters: checkpoints and averages. These need two ranks."""

import copy
import operator

import numpy as np
import pytest

from ranks.meshes import (
    SHAPES,
    Run,
    assert_as_one_process,
    assert_same,
    mesh_of,
    on_a_line,
    replicas,
    whole,
)
from ranks.resuming import paddle_load


class Job:
    """A run with an optimizer, as Paddle's guide saves and loads it."""

    def __init__(self, w, layouts, kind=None, stage=None, dtype="float32", wraps=True, **options):
        self.w, self.run = w, Run(w, layouts, dtype)
        self.inner = (kind or w.d.ts.FusedAdamW)(0.01, parameters=self.run.params, **options)
        stage = stage and stage("dp", mesh_of(w, [0, 1]))
        self.optimizer = w.dist.shard_optimizer(self.inner, stage) if wraps else self.inner

    def train(self, steps):
        with self.w.d.lib.utils.unique_name.guard():  # for stock's names of state
            return self.run.train(self.optimizer, steps, all_used=True)

    def state(self):
        with self.w.d.lib.utils.unique_name.guard():
            own = self.optimizer.state_dict()
        masters = own.pop("master_weights", {})  # Paddle 3.3 loads no nested dict of replicas.
        own |= {master.name: master for master in masters.values()}
        return own, {param.name: param for param in self.run.params}

    def save(self, name):
        self.w.dist.save_state_dict(operator.or_(*self.state()), str(self.w.folder / name))

    def load(self, name, sets=True):
        own, weights = self.state()
        paddle_load(own | weights, str(self.w.folder / name))
        if sets:
            self.optimizer.set_state_dict(own)
        return self


def case_a_distributed_checkpoint_resumes_in_any_layout(w):
    first, last = ((mesh_of(w, [rank]), [w.dist.Replicate()]) for rank in (0, 1))
    layouts = [
        {"layouts": on_a_line(w)},
        {"layouts": replicas(w), "stage": w.dist.ShardingStage1},
        {"layouts": [last, first, first, last, first]},
    ]
    for dtype, pairs in (("float32", [(0, 1), (1, 2), (2, 0)]), ("bfloat16", [(1, 0)])):
        expected = Job(w, None, dtype=dtype, grad_clip=0.5).train(range(5))[5:]
        for saved, loaded in pairs:
            job, name = Job(w, dtype=dtype, grad_clip=0.5, **layouts[saved]), f"{dtype}{saved}"
            job.train(range(3))
            job.save(name)
            job = Job(w, dtype=dtype, grad_clip=0.5, **layouts[loaded])
            assert_same(job.load(name, sets=saved != 0).train(range(3, 5))[2:], expected)


def case_a_distributed_checkpoint_crosses_to_and_from_stock(w):
    kinds = w.d.lib.optimizer.AdamW, w.d.ts.FusedAdamW
    for saver, loader in (kinds, kinds[::-1]):
        job = Job(w, on_a_line(w), saver)
        job.train(range(3))
        job.save(saver.__name__)
        resumed = Job(w, on_a_line(w), loader).load(saver.__name__)
        assert_same(resumed.train(range(3, 5)), job.train(range(3, 5)), atol=1e-6)


def case_an_optimizer_resumes_without_shard_optimizer(w):
    ts = w.d.ts

    def combined(rate, parameters):
        members = [ts.FusedAdam(rate, parameters=parameters[:3])]
        members.append(w.d.lib.optimizer.Momentum(rate, parameters=parameters[3:]))
        return ts.CombinedOptimizer(members)

    for kind in (ts.FusedLion, ts.FusedSGD, combined):
        job, resumed = (Job(w, on_a_line(w), kind, wraps=False) for _ in range(2))
        with w.d.lib.utils.unique_name.guard():
            job.run.train(job.optimizer, range(3), ts.GradScaler(True, 4), all_used=True)
        job.save(kind.__name__)
        assert_same(resumed.load(kind.__name__, sets=False).train([3, 4]), job.train([3, 4]))
        assert resumed.optimizer.skipped_steps.item() == 1


def case_remainders_keep_every_bit_in_a_distributed_checkpoint(w):
    options = {"dtype": "bfloat16", "master_weights": "remainder"}
    job = Job(w, replicas(w), stage=w.dist.ShardingStage1, **options)
    job.train(range(3))
    for part in job.inner._accumulators["remainder"].values():  # As bfloat16 these are NaNs.
        w.d.fw.assign(part, w.d.lib.to_tensor(np.full(part.shape, -2, np.int16)))
    job.save("remainders")
    others = [Job(w, on_a_line(w), **options), Job(w, None, **options)]
    for other in others:
        other.load("remainders", sets=False)
    others.append(given := Job(w, on_a_line(w), **options))
    for param, source in zip(given.run.params, others[0].run.params, strict=True):
        w.d.fw.assign(w.d.fw.local(param), w.d.fw.local(source))
    given.optimizer.set_state_dict(job.optimizer.state_dict())
    for other in others:
        parts = other.inner._accumulators["remainder"].values()
        assert len(parts) == len(SHAPES) and all((part.numpy() == -2).all() for part in parts)
    expected = job.train([3, 4])
    for other in others:
        assert_same(other.train([3, 4]), expected)


def case_a_deep_copy_of_a_state_dict_loads(w):
    """Paddle's copy of a shard says that it is a replica."""
    staged = {"layouts": replicas(w), "stage": w.dist.ShardingStage1}
    for layout in (
        {"layouts": on_a_line(w)},
        staged | {"dtype": "bfloat16", "master_weights": "remainder"},
    ):
        job, other = Job(w, **layout), Job(w, **layout)
        job.train(range(2)), other.train(range(2))
        saved = copy.deepcopy(job.optimizer.state_dict())
        job.optimizer.set_state_dict(Job(w, **layout).optimizer.state_dict())
        job.optimizer.set_state_dict(saved)
        assert_same(job.train([2, 3]), other.train([2, 3]))


def case_state_follows_a_parameter_into_another_layout(w):
    expected = Job(w, None).train(range(5))[5:]
    for layouts in (None, on_a_line(w)):
        job, other = Job(w, layouts), Job(w, on_a_line(w)[:1] * 3 + replicas(w)[:2])
        for param, values in zip(other.run.params, job.train(range(3))[3:], strict=True):
            param.set_value(values)
        other.optimizer.set_state_dict(job.optimizer.state_dict())
        assert_same(other.train(range(3, 5))[2:], expected)

    for stage in (w.dist.ShardingStage1, w.dist.ShardingStage3):
        job = Job(w, replicas(w))
        job.train(range(3))
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("skip_sharding3_output_reshard", "")  # which stage 3 sets for good
            job.optimizer = w.dist.shard_optimizer(job.inner, stage("dp", mesh_of(w, [0, 1])))
            assert_same(job.train(range(3, 5))[2:], expected)


def case_a_structured_state_dict_says_where_each_slice_lies(w):
    job = Job(w, replicas(w), stage=w.dist.ShardingStage1)
    job.train(range(1))
    weights = w.d.lib.nn.ParameterList(job.run.params).sharded_state_dict()
    moment = job.optimizer.sharded_state_dict(weights)["1.moment1_0"]
    found = tuple(moment.global_shape), tuple(moment.local_shape), moment.global_offset
    assert w.gather(found) == [((5, 3), (3, 3), (0, 0)), ((5, 3), (2, 3), (3, 0))]


def case_guards_travel_in_a_distributed_checkpoint(w):
    clip = w.d.ts.ClipGradByAdaptiveNorm
    first, last = ((mesh_of(w, [rank]), [w.dist.Replicate()]) for rank in (0, 1))
    whole_run, job, resumed = (
        Job(w, layouts, grad_clip=clip(0.5, ratio=1.0, warmup_steps=1))
        for layouts in (None, [last, first, first, last, first], on_a_line(w))
    )
    job.train(range(3))
    job.save("guards")
    assert_same(resumed.load("guards").train(range(3, 5))[2:], whole_run.train(range(5))[5:])


def case_8_bit_moments_resume_in_their_layout(w):
    job, other = (Job(w, on_a_line(w), moment_dtype="int8") for _ in range(2))
    for param, values in zip(other.run.params, job.train(range(3))[3:], strict=True):
        param.set_value(values)
    other.optimizer.set_state_dict(job.optimizer.state_dict())
    assert_same(other.train(range(3, 5)), job.train(range(3, 5)))


def case_an_average_of_auto_parallel_weights(w):
    ts = w.d.ts

    def program(run):
        model = w.d.lib.nn.ParameterList(run.params)
        optimizer = ts.FusedAdamW(0.1, parameters=run.params)
        ema, other = ts.WeightEMA(model, 0.5, optimizer=optimizer), ts.WeightEMA(model)
        for step in range(3):
            run.train(optimizer, [step])
            ema.update()
        other.load_state_dict(state := ema.state_dict())
        with other.applied():
            averaged = run.weights()
        assert [list(t.shape) for t in state["average"].values()] == list(map(list, SHAPES))
        return [*averaged, *run.weights(), *(whole(w, t) for t in state["average"].values())]

    layouts = on_a_line(w)
    layouts[3] = mesh_of(w, [1]), [w.dist.Replicate()]
    for dtype in ("float32", "bfloat16"):
        assert_as_one_process(w, layouts, program, dtype=dtype)
    job = Job(w, replicas(w), stage=w.dist.ShardingStage1, dtype="bfloat16")
    with pytest.raises(ValueError, match="whole master"):
        ts.WeightEMA(w.d.lib.nn.ParameterList(job.run.params), optimizer=job.optimizer)
