"""The plain classes under Paddle's engines. These need two ranks."""

import pytest

from fp8_helpers import mlp
from helpers import INF, with_grads
from ranks.engines import assert_as_one_process, network, ours, train


def case_data_parallel(w):
    d = w.d
    model = d.lib.DataParallel(network(d))
    outcome = train(d, model, ours(d, model.parameters()), d.ts.GradScaler(), [w.rank], w.rank == 1)
    assert_as_one_process(d, range(w.size), outcome, model.parameters())


def case_marks_of_other_sharding_are_refused(w):
    d = w.d
    (param,) = with_grads(d, [1])
    param.is_distributed = True
    for call in (lambda: d.ts.grad_norm(param), d.optimizer([param], skip_nonfinite=True).step):
        with pytest.raises(ValueError, match="process_group"):
            call()
    clip = d.ts.ClipGradByGlobalNorm(1.0)
    clip.should_comm_on_shard_dim = True
    with pytest.raises(NotImplementedError, match="auto-parallel"):
        clip([])


def case_fleet_sharding(w):
    from paddle.distributed import fleet

    d, strategy = w.d, fleet.DistributedStrategy()
    strategy.hybrid_configs = {"dp_degree": 1, "mp_degree": 1, "pp_degree": 1, "sharding_degree": 2}
    fleet.init(is_collective=True, strategy=strategy)
    for wrap in (fleet.distributed_scaler, lambda scaler: scaler):
        model = network(d)
        inner = ours(d, model.parameters())
        wrapped, optimizer = fleet.distributed_model(model), fleet.distributed_optimizer(inner)
        assert type(inner._grad_clip).__name__ == "HybridParallelClipGrad"
        outcome = train(d, wrapped, optimizer, wrap(d.ts.GradScaler()), [w.rank], w.rank == 1)
        assert_as_one_process(d, range(w.size), outcome, model.parameters())

    before = [d.numpy(p).tolist() for p in model.parameters()]
    wrapped(d.tensor([[1] * 6])).sum().backward()
    d.set_grads([model[3].bias], [[INF]])  # which one rank owns
    optimizer.step()
    assert inner.step_skipped.item()
    assert [d.numpy(p).tolist() for p in model.parameters()] == before

    # Each rank owns one weight, and both advance the scales of both FP8 layers.
    for stock in (False, True):
        model = mlp(d)
        optimizer = fleet.distributed_optimizer(d.optimizer(model.parameters(), stock=stock))
        model(d.tensor([[1.0 + w.rank] * 16])).sum().backward()
        optimizer.step()
        scales = [layer.input_quantizer.scale.item() for layer in (model[0], model[2])]
        assert scales[0] == 224 and d.fw.ranks(None).gather_objects(scales) == [scales] * 2
