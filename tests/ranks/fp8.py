"""FP8 scales over two ranks."""

from fp8_helpers import amax, linear, quantizer, run, state
from helpers import INF, NAN, assert_same_bits, normal, relative_error, values
from ranks.torch_engines import mesh, whole


def case_one_all_reduce_covers_all(w):
    d, rank = w.d, w.rank
    # What each rank's quantizer sees; None if it does not run.
    seen = [(8, 2), (None, 4), (None, None), (2, INF), (2, NAN)]
    quantizers = [quantizer(d, amax_history_len=2) for _ in seen]
    local = quantizer(d, amax_history_len=2, reduce_amax=False)
    for q, amaxes in zip([local, *quantizers], [(1, 2), *seen], strict=True):
        if amaxes[rank] is not None:
            q.quantize(d.tensor([amaxes[rank]]))
    dist, calls = d.lib.distributed, []
    stock = dist.all_reduce
    dist.all_reduce = lambda *given, **named: calls.append(1) or stock(*given, **named)
    d.ts.fp8.update_scales([local, *quantizers])
    dist.all_reduce = stock
    assert len(calls) == 1
    assert [q.scale.item() for q in quantizers] == [56, 112, 1, 1, 224]
    assert [values(d, q.amax_history) for q in quantizers] == [[0, a] for a in (8, 4, 0, 0, 2)]
    assert local.scale.item() == 448 / (1 + rank)


def case_a_group_reduces_among_its_own(w):
    d, rank = w.d, w.rank
    groups = [d.lib.distributed.new_group([member]) for member in range(2)]
    q = quantizer(d)
    q.quantize(d.tensor([1.0 + rank]))
    d.ts.fp8.update_scales(q, process_group=groups[rank])
    assert q.scale.item() == 448 / (1 + rank)


def case_data_parallel_equals_one_process(w):
    """torch's wrapper overwrites rank 1's buffers after its first, largest micro-batch."""
    lib = w.d.lib
    wrap = lib.nn.parallel.DistributedDataParallel if w.d.name == "torch" else lib.DataParallel
    check_as_one_process(w, wrap)


def case_compiled_ddp_and_fsdp2_equal_one_process(w):
    if w.d.name != "torch":
        return
    from torch.distributed.fsdp import fully_shard
    from torch.nn import Sequential
    from torch.nn.parallel import DistributedDataParallel

    def compiled(layer):
        layer.compile(fullgraph=True, backend="aot_eager")
        return layer

    check_as_one_process(w, lambda layer: DistributedDataParallel(compiled(layer)))
    for prepare in (lambda layer: layer, compiled):
        check_as_one_process(
            w, lambda layer, inner=prepare: fully_shard(Sequential(inner(layer)), mesh=mesh((2,)))
        )


def check_as_one_process(w, wrap):
    d, rank = w.d, w.rank
    layer, alone = linear(d), linear(d, reduce_amax=False)
    model, grad = wrap(layer), normal((16, 16))
    for size in (50, 3):
        batches = [
            [normal((16, 32), 2 * r + i, size if (r, i) == (1, 0) else 1) for i in range(2)]
            for r in range(2)
        ]
        for x in batches[rank]:
            run(d, model, x, grad)
        for x in (*batches[0], *batches[1]):
            run(d, alone, x, grad)
        d.ts.fp8.update_scales([model, alone])
        assert values(d, layer.input_quantizer.amax_history)[-1] == amax(batches[1][0])
        assert_same_bits(state(d, layer), state(d, alone))
        mean = d.numpy(alone.weight.grad) / 2
        assert relative_error([d.numpy(whole(layer.weight.grad))], [mean]) < 1e-6
