"""`process_group=`: each rank holds other parameters. These need three ranks."""

import numpy as np
import pytest

from helpers import INF, NAN, Wrapper, values, with_grads


def own_parameters(w, *grads):
    return with_grads(w.d, grads[w.rank]) if grads[w.rank] else [w.d.parameter([0])]


def case_ranks_that_hold_3_and_4_and_nothing_all_find_5(w):
    d, group = w.d, {"process_group": w.group}
    params = own_parameters(w, [3], [4], None)
    assert d.ts.grad_norm(params if w.rank < 2 else [], **group).item() == 5
    assert d.ts.grad_norm(params, INF, **group).item() == 4
    assert values(d, d.ts.grad_norm(params, per_tensor=True, **group)) == [[3], [4], [0]][w.rank]
    assert d.ts.grad_norm(params).item() == [3, 4, 0][w.rank]
    for declared_by in ("clip", "optimizer", "scaler"):
        extra = {
            name: group if name == declared_by else {} for name in ("clip", "optimizer", "scaler")
        }
        clip = d.ts.ClipGradByGlobalNorm(2.5, **extra["clip"])
        optimizer = d.optimizer(
            params, "Adam", betas=(0.0, 0.0), grad_clip=clip, **extra["optimizer"]
        )
        scaler = d.scaler(init_scale=1.0, growth_interval=1, **extra["scaler"])
        scaler.step(optimizer)
        scaler.update()
        assert (optimizer.grad_norm.item(), clip.grad_norm.item(), scaler.get_scale()) == (5, 5, 2)
        assert d.state(optimizer, params[0]).get("exp_avg") == [1.5, 2, None][w.rank]
    assert d.ts.clip_grad_norm_(params, 2.5, **group).item() == 5
    assert d.ts.grad_norm(params, **group).item() == pytest.approx(2.5)


def case_an_overflow_on_one_rank_skips_all(w):
    d = w.d
    for bad in (INF, NAN):
        params = own_parameters(w, [1], [bad], [1])
        np.testing.assert_equal(d.ts.grad_norm(params, INF, process_group=w.group).item(), bad)
        for stock, unscale in ((False, False), (False, True), (True, False)):
            scaler, optimizer = d.scaler(process_group=w.group), d.optimizer(params, stock=stock)
            if unscale:
                scaler.unscale_(optimizer)
            scaler.step(optimizer)
            scaler.update()
            assert (params[0].item(), scaler.get_scale()) == (0, 2**15)


def case_a_weight_tied_across_stages_counts_once(w):
    d = w.d
    params = own_parameters(w, [3], [4], [3])
    params[0].is_firstly_shared = w.rank != 2
    assert d.ts.grad_norm(params, process_group=w.group).item() == 5
    optimizer = d.optimizer(params, "Adam", lr=1.0, skip_nonfinite=True, process_group=w.group)
    optimizer.step()
    assert (optimizer.grad_norm.item(), params[0].item()) == (5, pytest.approx(-1))
    d.set_grads(params, [[INF if w.rank == 2 else 1]])
    optimizer.step()
    assert optimizer.step_skipped.item()


def case_a_spike_on_one_rank_skips_every_member_on_all(w):
    d = w.d
    params = with_grads(d, [1], [1])
    members = [d.optimizer(params[:1]), d.optimizer(params[1:], stock=True)]
    optimizer = d.ts.CombinedOptimizer(
        members, grad_clip=1.0, skip_spikes=d.ts.SpikeRule(window=4), process_group=w.group
    )
    for _ in range(2):
        d.set_grads(params, [[1], [1]])
        optimizer.step()
    assert optimizer.grad_norm.item() == np.float32(6**0.5)
    before = [values(d, param) for param in params]
    d.set_grads(params, [[1], [100 if w.rank == 1 else 1]])
    optimizer.step()
    assert optimizer.skipped_spikes.item() == 1
    assert [values(d, param) for param in params] == before != [[0], [0]]


def case_a_weight_tied_across_stages_is_clipped_alike_on_both(w):
    d = w.d
    params = own_parameters(w, [3], [4], [3])
    params[0].is_firstly_shared = w.rank != 2
    clip = d.ts.ClipGradByNorm(2.0)
    d.optimizer(params, "SGD", lr=1.0, grad_clip=clip, process_group=w.group).step()
    assert params[0].item() == pytest.approx(-2)


def case_groups_that_disagree_are_refused(w):
    pair = w.new_groups([[0, 1], [2]])
    clip = w.d.ts.ClipGradByGlobalNorm(1.0, process_group=pair)
    with pytest.raises(ValueError, match="different process groups"):
        w.d.optimizer(with_grads(w.d, [1]), grad_clip=clip, process_group=w.group).step()


def case_a_stage_without_a_loss_steps(w):
    d = w.d
    for wrap in (False, True):  # A wrapper must not hide the optimizer's group.
        params = own_parameters(w, [3 * 2.0**16], [INF if wrap else 4 * 2.0**16], None)
        scaler, inner = d.ts.GradScaler(), d.optimizer(params, process_group=w.group)
        scaler.step(Wrapper(inner) if wrap else inner)
        scaler.update()
        assert scaler.get_scale() == 2 ** (15 if wrap else 16)
        assert params[0].item() == 0 if wrap else inner.grad_norm.item() == 5
