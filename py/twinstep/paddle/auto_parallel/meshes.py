"""The ranks over which the norm and the verdict of auto-parallel parameters are added up.

All the ranks of all their meshes make one exchange, in which a replica counts on its first rank.
"""

import functools
import pickle
from collections.abc import Sequence
from typing import Any

import numpy as np
import paddle.distributed as dist
from paddle import Tensor

from twinstep.core.framework.base import Framework, Parts
from twinstep.core.framework.ranks import Axes, Ranks, Wait, done
from twinstep.paddle.auto_parallel import tensors


class MeshRanks(Ranks):
    """Communicates by `reshard`. A process group would need `init_parallel_env`, which an
    auto-parallel program need not call, and a call of `new_group` on every other rank too."""

    def __init__(self, fw: Framework, members: tuple[int, ...]) -> None:
        super().__init__(fw, members, members.index(dist.get_rank()))
        self._mesh = dist.ProcessMesh(list(members))

    @property
    def device(self) -> Any:
        return tensors.current_device(self.fw)

    def all_reduce(self, tensor: Any, maximum: bool = False) -> None:
        fw, kind = self.fw, dist.ReduceType.kRedMax if maximum else dist.ReduceType.kRedSum
        own = fw.convert(tensor, None, self.device)
        partial = tensors.from_local(own, own.shape, self._mesh, [dist.Partial(kind)])
        fw.assign(tensor, tensors.whole_of(fw, partial))

    def broadcast(self, tensor: Any, source: int) -> Wait:
        if source != self.rank:
            self.fw.clear(tensor)
        self.all_reduce(tensor)
        return done

    def reduce_scatter(self, part: Any, flat: Any) -> Wait:
        self.all_reduce(flat)
        self.fw.assign(part, self.part(flat, self.rank))
        return done

    def gather_objects(self, value: Any) -> list[Any]:
        own, sizes = np.frombuffer(pickle.dumps(value), np.uint8), np.zeros(self.size, np.int64)
        sizes[self.rank] = own.size
        table = np.zeros((self.size, self.count_votes(sizes).max()), np.int32)
        table[self.rank, : own.size] = own
        return [pickle.loads(row.astype(np.uint8).tobytes()) for row in self.count_votes(table)]


@functools.cache
def _axes(fw: Framework, members: tuple[int, ...]) -> Axes:
    return (MeshRanks(fw, members),) if len(members) > 1 and dist.get_rank() in members else ()


def _holders(params: Sequence[Tensor]) -> tuple[set[int], list[int]]:
    """Returns the ranks that have these same parameters, and the stages that have other ones.

    Under a schedule of `auto_parallel.pipelining`, a rank knows only its own stage's gradients. As
    Paddle's clip does, this finds the other stages along the axis "pp" of the global mesh.
    """
    tensors.refuse_old_paddle()
    holders = {rank for p in params if p.is_dist() for rank in p.process_mesh.process_ids}
    mesh = dist.auto_parallel.get_mesh()
    if mesh is not None and "pp" in mesh.dim_names and dist.get_rank() in mesh.process_ids:
        place: list[Any] = list(tensors.coordinates(mesh))
        place[mesh.dim_names.index("pp")] = slice(None)
        stages = mesh.mesh[tuple(place)].tolist()
        if len(stages) > 1 and len(holders.intersection(stages)) <= 1:
            return holders, stages
        holders |= set(mesh.process_ids if len(stages) > 1 else ())
    if not all(map(Tensor.is_dist, params)):  # A plain parameter is a replica on every rank.
        holders = set(range(dist.get_world_size()))
    return holders, []


def stages_of(fw: Framework, params: Sequence[Tensor]) -> Axes:
    return _axes(fw, tuple(sorted(_holders(params)[1])))


def shards_of(fw: Framework, params: Sequence[Tensor]) -> Parts:
    holders = tuple(sorted(_holders(params)[0]))
    counted = [_counts_here(p) if p.is_dist() else dist.get_rank() == holders[0] for p in params]
    local = [tensors.stepped_part(fw, param) for param in params]
    return local, [_axes(fw, holders)] * len(params), counted


def _counts_here(param: Tensor) -> bool:
    placements = tensors.stepped_placements(param)
    if any(placement.is_partial() for placement in placements):
        raise ValueError(
            f"{param.name} has the placements {placements}, and a parameter that is Partial cannot "
            "be stepped or clipped"
        )
    if tensors.is_elsewhere(param):
        return False
    pairs = zip(placements, tensors.coordinates(param.process_mesh), strict=True)
    return not any(index for placement, index in pairs if placement.is_replicated())
