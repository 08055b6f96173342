"""Paddle's auto-parallel tensors, on two ranks."""

import contextlib
import importlib
import os
from unittest import mock

import numpy as np
import pytest

from helpers import normal
from ranks.engines import network
from ranks.meshes import (
    Run,
    assert_as_one_process,
    assert_same,
    has_stages,
    mesh_of,
    on_a_line,
    replicas,
    scaled_and_clipped,
    whole,
)


def stages(w):
    mesh = mesh_of(w, [0, 1])
    names = [f"ShardingStage{n}" for n in (1, 2, 3)]
    return [getattr(w.dist, name)("dp", mesh) for name in names]


def case_auto_parallel_steps_have_the_bits_of_one_process(w):
    for kind in ("FusedAdam", "FusedAdamW", "FusedSGD", "FusedMomentum", "FusedLion"):
        assert_as_one_process(w, on_a_line(w), scaled_and_clipped(w, kind=kind))
    for dtype in ("bfloat16", "float16", "float64"):
        program = scaled_and_clipped(w, w.dist.shard_optimizer)
        assert_as_one_process(w, on_a_line(w), program, dtype=dtype)
    spikes = w.d.ts.SpikeRule()
    assert_as_one_process(w, on_a_line(w), scaled_and_clipped(w, skip_spikes=spikes))


def case_auto_parallel_clips_have_the_bits_of_one_process(w):
    d, ts, stock = w.d, w.d.ts, w.d.lib.optimizer

    def groups(run):
        return [{"params": run.params[:2]}, {"params": run.params[2:], "learning_rate": 0.5}]

    def wrapped(run, optimizer):
        return w.dist.shard_optimizer(optimizer) if any(run.layouts) else optimizer

    def norms(run):
        each = d.numpy(ts.grad_norm(run.params, per_tensor=True))
        largest = ts.grad_norm(run.params, float("inf")).item()
        return [*each, largest, ts.clip_grad_norm_(run.params, 0.5).item()]

    def unscaled(run):
        optimizer, scaler = ts.FusedAdamW(parameters=run.params), ts.GradScaler(True, 4)
        optimizer = wrapped(run, optimizer)

        def clip():
            scaler.unscale_(optimizer)
            return ts.clip_grad_norm_(run.params, 0.5).item()

        return run.train(optimizer, scaler=scaler, before_step=clip)

    def combined(run):
        members = [ts.FusedAdamW(parameters=run.params[:3]), stock.SGD(0.5, run.params[3:])]
        return run.train(
            ts.CombinedOptimizer(members, grad_clip=0.5), scaler=ts.GradScaler(True, 4)
        )

    programs = [
        lambda run: run.train(ts.FusedSGD(0.5, run.params), before_step=lambda: norms(run)),
        lambda run: run.train(wrapped(run, ts.FusedAdamW(parameters=groups(run), grad_clip=0.5))),
        lambda run: run.train(stock.SGD(0.5, run.params), scaler=ts.GradScaler(True, 4)),
        unscaled,
        combined,
    ]
    for clip in (ts.ClipGradByGlobalNorm, ts.ClipGradByNorm):
        for kind in (stock.SGD, ts.FusedSGD):
            programs.append(
                lambda run, c=clip, k=kind: run.train(k(0.5, run.params, grad_clip=c(0.5)))
            )
    for clip in (
        lambda: ts.ClipGradByAdaptiveNorm(0.5, warmup_steps=1),
        lambda: d.lib.nn.ClipGradByValue(0.25),
    ):
        programs.append(lambda run, c=clip: run.train(ts.FusedSGD(0.5, run.params, grad_clip=c())))
    for program in programs:
        assert_as_one_process(w, on_a_line(w), program)


def case_a_backward_pass_may_add_to_partial_gradients_after_a_clip_or_a_step(w):
    def program(run):
        optimizer = w.d.ts.FusedSGD(0.5, run.params)
        for step in range(4):
            run.backward(step)
            assert not any(run.layouts) or run.params[3].grad.placements[0].is_partial()
            if step % 2 == 0:
                w.d.ts.clip_grad_norm_(run.params, 1e9)
            optimizer.step()
        return run.weights()

    assert_as_one_process(w, on_a_line(w), program)


def case_sharding_stages_halve_the_state(w):
    for number, stage in enumerate(stages(w), 1):
        for dtype in ("float32", "bfloat16")[: 2 if number == 1 else 1]:
            program = scaled_and_clipped(w, lambda inner, s=stage: w.dist.shard_optimizer(inner, s))
            # On a CPU, the hook of stage 2 raises, since Paddle has no reduce-scatter there.
            with (
                mock.patch.dict(os.environ),
                mock.patch.object(stage, "_register_hook_for_param_grad"),
            ):
                run = Run(w, replicas(w), dtype)
                assert_same(program(run), program(Run(w, dtype=dtype)))
            held = sum(np.prod(t.shape) for t in run.optimizer._accumulators["moment1"].values())
            assert w.gather(held) == [12 + 9 + 10 + 4 + 4, 12 + 6 + 10 + 3 + 2]


def case_stages_on_meshes_of_their_own_take_one_norm(w):
    first, last = ((mesh_of(w, [rank]), [w.dist.Replicate()]) for rank in (0, 1))
    layouts = [last, first, on_a_line(w)[0], last, None]
    shapes = [(6, 4), (5, 3), (4, 5), (7,), (3, 2)]
    assert_as_one_process(w, layouts, scaled_and_clipped(w, w.dist.shard_optimizer), shapes=shapes)
    if not has_stages(w):
        return

    # Under a pipeline schedule a rank knows only its own stage, and the global mesh has the rest.
    layouts, ts = [last, first, first, last, first], w.d.ts

    def own_stage(run, kind):
        own = [param for param in run.params if param._is_initialized()]
        optimizer = kind(0.5, own, grad_clip=ts.ClipGradByGlobalNorm(0.5))
        return run.train(optimizer, scaler=ts.GradScaler(True, 4))

    with global_mesh(w, mesh_of(w, [[0], [1]], "pp", "dp")):
        for kind in (ts.FusedSGD, w.d.lib.optimizer.SGD):
            assert_as_one_process(w, layouts, lambda run, kind=kind: own_stage(run, kind))


@contextlib.contextmanager
def global_mesh(w, mesh):
    w.dist.set_mesh(mesh)
    try:
        yield
    finally:
        w.dist.set_mesh(None)


def case_a_lazy_parameter_of_another_stage_never_gets_memory(w):
    d, copy = w.d, [w.dist.Replicate()]
    with d.lib.LazyGuard():
        lazy = w.dist.shard_tensor(d.lib.nn.Linear(2, 2).bias, mesh_of(w, [1 - w.rank]), copy)
    own = w.dist.shard_tensor(d.parameter([0, 0]), mesh_of(w, [w.rank]), copy)
    params = [own, lazy] if w.rank == 0 else [lazy, own]
    optimizer = d.ts.FusedSGD(1, params, grad_clip=d.ts.ClipGradByAdaptiveNorm(1.0))
    own.sum().backward()
    optimizer.step()
    assert whole(w, own).tolist() == [-0.5, -0.5] and not lazy._is_initialized()


def case_an_empty_shard_takes_part_in_the_norm(w):
    def program(run):
        optimizer, norms = w.d.ts.FusedAdamW(parameters=run.params, grad_clip=0.5), []
        for step in range(2):
            run.backward(step)
            optimizer.step()
            norms.append(optimizer.grad_norm.item())
        return [*norms, w.d.numpy(w.d.fw.local(run.params[0])) if w.rank == 0 else np.zeros(1)]

    assert_as_one_process(w, on_a_line(w)[:2], program, shapes=[(1, 3), (4, 2)])


def case_a_network_trains_as_with_stock(w):
    """Its plain parameters turn into replicas in the first forward pass."""
    d, dist, mesh = w.d, w.dist, mesh_of(w, [0, 1])

    def train(kind, clip, placement):
        layer = d.lib.nn.Linear(6, 4)
        gain = layer.gain = d.parameter(normal((6, 4), 3, 1))
        layer.weight.set_value(normal((6, 4), 1, 1))
        if placement.is_replicated():
            layer.weight = dist.shard_tensor(layer.weight, mesh, [dist.Shard(1)])
            dist.shard_layer(layer, mesh)
        optimizer = kind(0.05, parameters=layer.parameters(), grad_clip=clip(0.5), epsilon=0.1)
        optimizer = dist.shard_optimizer(optimizer)
        for step in range(6):
            x = dist.shard_tensor(d.tensor(normal((4, 6), step, 1)), mesh, [placement])
            y = layer(x) + d.lib.matmul(x, gain + 1)
            (y * y).sum().backward()
            if step % 2:
                optimizer.step()
                optimizer.clear_grad()
        return [whole(w, param) for param in layer.parameters()]

    for placement in (dist.Shard(0), dist.Replicate()):
        expected = train(d.lib.optimizer.AdamW, d.lib.nn.ClipGradByGlobalNorm, placement)
        for kind in (d.ts.FusedAdamW, d.lib.optimizer.AdamW):
            assert_same(train(kind, d.ts.ClipGradByGlobalNorm, placement), expected, atol=1e-6)
        with d.ts.patch():
            found = train(d.lib.optimizer.AdamW, d.lib.nn.ClipGradByGlobalNorm, placement)
        assert_same(found, expected, atol=0, rtol=0)


def case_plain_parameters_may_have_partial_gradients(w):
    """Only an operator's own inputs turn into auto-parallel tensors, which under AMP are casts."""
    d, ts = w.d, w.d.ts

    def train(spread, kind, clips):
        param, norms = d.parameter(normal((3, 2))), []
        optimizer = kind(0.5, [param], grad_clip=ts.ClipGradByGlobalNorm(0.25))
        for step in range(4):
            x = d.tensor(np.round(normal((4, 3), step, 8)))
            is_spread = spread and step != 1
            x = w.dist.shard_tensor(x, mesh_of(w, [0, 1]), [w.dist.Shard(0)]) if is_spread else x
            d.lib.matmul(x, param + 1).sum().backward()
            assert step or (param.is_dist(), param.grad.is_dist()) == (False, spread)
            norms += [ts.grad_norm(param).item(), clips and ts.clip_grad_norm_(param, 0.5).item()]
            optimizer.step()
            optimizer.clear_grad(set_to_zero=False)
        return [*norms, whole(w, param)]

    for kind in (ts.FusedSGD, d.lib.optimizer.SGD):
        for clips in (False, True):
            assert_same(train(True, kind, clips), train(False, kind, clips))


def case_the_modes_of_auto_parallelism_follow_stock(w):
    d, dist, mesh = w.d, w.dist, mesh_of(w, [0, 1])

    def train(kind):
        run = Run(w, replicas(w))
        optimizer = kind(0.5, run.params, grad_clip=d.lib.nn.ClipGradByGlobalNorm(0.5))
        optimizer = dist.shard_optimizer(optimizer, gradient_accumulation_steps=4)
        for param in run.params:  # which under enable_auto_dp() stands for a Partial gradient
            own = d.tensor(normal(tuple(param.shape), w.rank * is_auto_dp, 1))
            param.backward(dist.shard_tensor(own, mesh, [dist.Replicate()]))
        optimizer.step()
        return run.weights()

    modes = (
        mock.patch.object(dist.auto_parallel.api, "in_auto_parallel_align_mode", lambda: True),
        mock.patch.object(dist.auto_parallel.auto_dp_utils, "_enable_auto_dp_mode", True),
    )
    for is_auto_dp, mode in enumerate(modes):
        with mode, global_mesh(w, mesh):
            assert_same(train(d.ts.FusedSGD), train(d.lib.optimizer.SGD), atol=1e-6)
            if is_auto_dp:
                with pytest.raises(NotImplementedError, match="enable_auto_dp"):
                    d.ts.clip_grad_norm_(Run(w, replicas(w)).params, 1)


def case_a_stock_scalers_flag_may_be_auto_parallel(w):
    run, d = Run(w, on_a_line(w)), w.d
    optimizer, before = w.dist.shard_optimizer(d.ts.FusedSGD(0.5, run.params)), run.weights()
    run.backward(0)
    flag = w.dist.shard_tensor(d.lib.ones([1], "bool"), *replicas(w)[0])
    optimizer._set_auxiliary_var("found_inf", flag)
    optimizer.step()
    assert_same(run.weights(), before)


def case_a_program_may_put_a_function_around_the_wrappers_step(w):
    def program(run):
        optimizer, calls = w.d.ts.FusedSGD(0.5, run.params), []
        optimizer = w.dist.shard_optimizer(optimizer) if any(run.layouts) else optimizer
        step = optimizer.step
        optimizer.step = lambda: calls.append(step())
        results = run.train(optimizer) + run.train(optimizer, [0], w.d.ts.GradScaler(True, 4))
        assert len(calls) == 5
        return results

    assert_as_one_process(w, on_a_line(w), program)


def case_muon_takes_replicas(w):
    def program(run):
        return run.train(w.d.ts.FusedMuon(parameters=run.params, grad_clip=0.5))

    assert_as_one_process(w, replicas(w)[:2], program, shapes=[(6, 4), (5, 3)])


def case_what_auto_parallel_tensors_cannot_do_is_refused(w):
    d, ts, dist, run = w.d, w.d.ts, w.dist, Run(w, on_a_line(w))
    model, before = d.lib.nn.ParameterList(run.params), run.weights()
    partial = Run(w, [(mesh_of(w, [0, 1]), [dist.Partial(dist.ReduceType.kRedSum)])], shapes=[(2,)])
    sharded = ts.FusedAdamW(parameters=network(d).parameters(), sharding=ts.Sharding())
    refusals = {
        "Muon needs all": lambda: ts.FusedMuon(parameters=run.params[:1]),
        "auto-parallel": lambda: ts.FusedSGD(parameters=run.params, sharding=ts.Sharding()),
        "auto-parallel tensors": lambda: ts.FusedSGD(parameters=run.params, step_in_backward=True),
        "save_state_dict": lambda: ts.save_checkpoint(
            w.folder / "file", model, ts.FusedSGD(1, run.params)
        ),
        "Partial": lambda: ts.FusedSGD(parameters=partial.params).step(),
        "built with sharding=": lambda: dist.shard_optimizer(sharded),
    }
    wrapper = dist.shard_optimizer(ts.FusedSGD(parameters=run.params))
    refusals["tensor fusion"] = wrapper._enable_tensor_fusion
    fusion = importlib.import_module("paddle.distributed.auto_parallel.fully_shard_fusion")
    run.backward(0)
    is_fused = mock.patch.object(fusion, "get_fsdp_context", object)
    with is_fused, pytest.raises(NotImplementedError, match="fully_shard"):
        wrapper.step()
    for words, call in refusals.items():
        with pytest.raises((TypeError, ValueError, NotImplementedError), match=words):
            call()
    assert_same(run.weights(), before)
