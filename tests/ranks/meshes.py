"""One run of Paddle parameters, either whole or laid out over meshes, on the same gradients."""

import numpy as np

from helpers import INF, normal

SHAPES = [(6, 4), (5, 3), (4, 5), (7,), (3, 2)]
SPOILED, UNUSED = 1, 2  # steps: one overflows on the last rank, and one leaves a parameter out


def mesh_of(w, ranks, *names):
    return w.dist.ProcessMesh(ranks, dim_names=list(names or ["dp"]))


def on_a_line(w):
    """Even and uneven shards, replicas, and a plain parameter."""
    mesh, shard, copy = mesh_of(w, [0, 1]), w.dist.Shard, w.dist.Replicate()
    uneven = shard if has_stages(w) else lambda dim: copy  # Paddle 2.6 gathers no uneven shards.
    return [(mesh, [p]) for p in (shard(0), uneven(0), uneven(1), copy)] + [None]


def replicas(w):
    return [(mesh_of(w, [0, 1]), [w.dist.Replicate()])] * len(SHAPES)


def has_stages(w):
    return hasattr(w.dist, "ShardingStage1")


def whole(w, tensor):
    """Returns float32 values, or None on a rank that does not hold the tensor. Collective."""
    if not tensor.is_dist():
        return w.d.numpy(tensor.astype("float32"))
    if not tensor._is_initialized():
        return None
    mesh, part = tensor.process_mesh, tensor._local_value().astype("float32")
    wide = laid_out(w, part, tensor.shape, mesh, tensor.placements)
    return w.d.numpy(w.dist.reshard(wide, mesh, [w.dist.Replicate()] * mesh.ndim)._local_value())


def laid_out(w, part, shape, mesh, placements):
    layout = {"dims": list(shape), "process_mesh": mesh, "placements": placements}
    return w.d.lib.Tensor(part, place=part.place, **layout)


def sharded(w, tensor, mesh, placements):
    """`shard_tensor`, which on a CPU cannot cut 16-bit tensors."""
    wide = tensor.astype("float32") if tensor.element_size() == 2 else tensor
    part = w.dist.shard_tensor(wide, mesh, placements)
    if not part._is_initialized():
        return part
    return laid_out(w, part._local_value().astype(tensor.dtype), tensor.shape, mesh, placements)


def give(param, grad):
    """A backward pass that ends in this gradient. As its argument, that would be replicated."""
    if param.element_size() == 2:  # On a CPU, Paddle has no backward pass for 16-bit shards.
        param.main_grad = grad
        return
    hook = param.register_hook(lambda _: grad)
    param.backward()
    hook.remove()


class Run:
    """A layout is a mesh with placements, or None. Without layouts this is the single process."""

    def __init__(self, w, layouts=None, dtype="float32", shapes=SHAPES):
        self.w, self.dtype, self.params = w, dtype, []
        self.layouts = layouts or [None] * len(shapes)
        for i, (shape, layout) in enumerate(zip(shapes, self.layouts, strict=True)):
            param = w.d.parameter(normal(shape, i, 0.5, dtype))
            if layout:
                source, param = param, w.dist.shard_tensor(w.d.parameter(normal(shape)), *layout)
                values = sharded(w, source.detach(), *layout)
                if param._is_initialized():
                    param.get_tensor()._share_data_with(values.get_tensor())
            self.params.append(param)
            self.params[-1].name = f"weight_{i}"

    def backward(self, step, scale=1.0, spoil=False, all_used=False):
        """Each gradient is the sum of two halves. They arrive Partial where they can."""
        d, dist = self.w.d, self.w.dist
        for i, param in enumerate(self.params):
            if ((step, i) == (UNUSED, 0) and not all_used) or not param._is_initialized():
                continue
            # Multiples of 1/16, whose sums are exact in every dtype.
            halves = [np.round(normal(tuple(param.shape), [step, i, h], 8)) / 16 for h in (0, 1)]
            halves[1].flat[-1] = INF if spoil and (step, i) == (SPOILED, 0) else halves[1].flat[-1]
            first, second, grad = (
                d.tensor((x * scale).astype("float32")).astype(self.dtype)
                for x in (*halves, sum(halves))
            )
            if param.is_dist():
                mesh, placements = param.process_mesh, param.placements
                if mesh.shape[0] == 2 and placements[0].is_replicated():
                    index = mesh.process_ids.index(self.w.rank) * 2 // len(mesh.process_ids)
                    part = sharded(self.w, (first, second)[index], mesh, placements)
                    placements[0] = dist.Partial(dist.ReduceType.kRedSum)
                    grad = laid_out(self.w, part._local_value(), param.shape, mesh, placements)
                else:
                    grad = sharded(self.w, grad, mesh, placements)
            give(param, grad)

    def train(
        self, optimizer, steps=range(4), scaler=None, before_step=lambda: None, all_used=False
    ):
        """Returns what `before_step` has returned each time, and then the weights."""
        seen = []
        # Stock's step fails at an auto-parallel gradient that has been freed.
        all_used = all_used or not hasattr(optimizer, "grad_norm")
        for step in steps:
            if scaler is not None:
                scaler.scale(self.w.d.tensor([1.0]))
            self.backward(step, scaler.get_scale() if scaler else 1, scaler is not None, all_used)
            seen.append(before_step())
            if scaler is None:
                optimizer.step()
            else:
                scaler.step(optimizer)
                scaler.update()
                seen.append(scaler.get_scale())
            optimizer.clear_grad(set_to_zero=False)
            for param in self.params:
                vars(param).pop("main_grad", None)
        return seen + self.weights()

    def weights(self):
        return [whole(self.w, param) for param in self.params]


def assert_same(found, expected, **tolerance):
    """Compares all that this rank holds: by bytes, unless there is a tolerance."""
    assert len(found) == len(expected) and any(isinstance(x, np.ndarray) for x in found)
    for a, b in zip(found, expected, strict=True):
        if a is not None and tolerance:
            np.testing.assert_allclose(a, b, **tolerance)
        elif a is not None:
            assert np.asarray(a).tobytes() == np.asarray(b).tobytes(), (a, b)


def assert_as_one_process(w, layouts, program, **options):
    """`program` takes a run, and returns a list of results."""
    assert_same(program(Run(w, layouts, **options)), program(Run(w, **options)))


def scaled_and_clipped(w, wrap=lambda optimizer: optimizer, kind="FusedAdamW", **options):
    def program(run):
        ts = w.d.ts
        optimizer = inner = getattr(ts, kind)(0.01, parameters=run.params, grad_clip=0.5, **options)
        scaler = ts.GradScaler(init_loss_scaling=4)
        if any(run.layouts):
            optimizer = wrap(inner)
            scaler = getattr(w.dist, "shard_scaler", lambda same: same)(scaler)
        results = run.train(optimizer, scaler=scaler)
        assert inner.skipped_steps.item() == 1 and scaler.get_scale() == 2
        run.optimizer = inner
        return [*results, inner.grad_norm.item(), w.d.numpy(inner.grad_norms())]

    return program
