"""The state of auto-parallel parameters: checkpoints and averages. These need two ranks."""

import operator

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
    """A run with an optimizer under `shard_optimizer`, as Paddle's guide saves and loads it."""

    def __init__(self, w, layouts, kind=None, stage=None, dtype="float32", **options):
        self.w, self.run = w, Run(w, layouts, dtype)
        self.inner = (kind or w.d.ts.FusedAdamW)(0.01, parameters=self.run.params, **options)
        stage = stage and stage("dp", mesh_of(w, [0, 1]))
        self.optimizer = w.dist.shard_optimizer(self.inner, stage)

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
