"""paddle.distributed's collectives, and what fleet says of its sharding."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import paddle
import paddle.distributed as dist
from paddle import Tensor
from paddle.distributed.communication.group import Group, _get_global_group
from paddle.distributed.fleet.meta_parallel.sharding.group_sharded_utils import GroupShardedClipGrad

from twinstep.core.framework.base import Framework
from twinstep.core.framework.ranks import Alone, Axes, Ranks, Wait, done
from twinstep.core.framework.store_reduce import StoreAllReduce
from twinstep.paddle.auto_parallel.tensors import any_among

_TIMEOUT = 1800  # seconds; Paddle's default for a group, which does not tell its own


def of(fw: Framework, group: Any) -> Ranks:
    if group is None and not dist.is_initialized():
        return Alone(fw)
    group = _get_global_group() if group is None else group
    if not isinstance(group, Group) or dist.get_rank() not in group.ranks:
        raise TypeError(f"expected a process group that this rank is in, got {group!r}")
    return _ranks_of(fw, group)


@functools.cache
def _ranks_of(fw: Framework, group: Group) -> Ranks:
    # A group of one rank has no back end.
    return Alone(fw, group.ranks) if group.nranks == 1 else PaddleRanks(fw, group)


class PaddleRanks(Ranks):
    def __init__(self, fw: Framework, group: Any) -> None:
        super().__init__(fw, group.ranks, group.rank)
        self._group = group
        self._gloo = group.backend.upper() == "GLOO"
        self._votes: StoreAllReduce | None = None

    @property
    def device(self) -> Any:
        return self.fw.host if self._gloo else self.fw.device(paddle.empty([1]))

    def _reduce(self, tensor: Tensor, maximum: bool) -> tuple[Wait, Tensor]:
        if self._gloo and tensor.dtype == paddle.float16:  # gloo would add the bits as integers
            tensor = tensor.astype("float32")
        op = dist.ReduceOp.MAX if maximum else dist.ReduceOp.SUM
        return dist.all_reduce(tensor, op, self._group, sync_op=False).wait, tensor

    def all_reduce(self, tensor: Tensor, maximum: bool = False) -> None:
        wait, result = self._reduce(tensor, maximum)
        wait()
        if result is not tensor:
            self.fw.assign(tensor, result)

    def broadcast(self, tensor: Tensor, source: int) -> Wait:
        task = dist.broadcast(tensor, self.members[source], self._group, sync_op=False)
        return done if task is None else task.wait

    def reduce_scatter(self, part: Tensor, flat: Tensor) -> Wait:
        if not self._gloo:
            return dist.stream.reduce_scatter(part, flat, group=self._group, sync_op=False).wait
        wait, result = self._reduce(flat, False)  # gloo has neither this nor all-to-all

        def finish() -> None:
            wait()
            self.fw.assign(part, self.part(result, self.rank))

        return finish

    def all_gather(self, flat: Tensor, may_be_dropped: bool = True) -> Wait:
        if self._gloo:
            return super().all_gather(flat)
        own = self.part(flat, self.rank)
        return dist.stream.all_gather(flat, own, self._group, sync_op=False).wait

    def gather_objects(self, value: Any) -> list[Any]:
        values: list[Any] = []
        dist.all_gather_object(values, value, self._group)
        return values

    def open_votes(self) -> None:
        """Uses the store where the ranks first met. A gloo group would meet there under the same
        keys as every other gloo group, and could read another's addresses."""
        if not self._gloo and self._votes is None:
            open_store = paddle.base.core.create_or_get_global_tcp_store
            self._votes = StoreAllReduce(self, open_store, _TIMEOUT)

    def count_votes(self, votes: np.ndarray) -> np.ndarray:
        self.open_votes()
        return super().count_votes(votes) if self._votes is None else self._votes.count(votes)


def _topology() -> Any:
    return getattr(dist.fleet.fleet, "_hcg", None)


def fleet_axes(
    fw: Framework, params: Sequence[Tensor], clips: Sequence[Any], by_fleet: bool
) -> Axes:
    """Returns the ranks that hold other parameters, if fleet appears to be stepping these."""
    if any_among(params):  # Auto-parallel trainers set up fleet too, but the meshes say it all.
        return ()
    for clip in clips:
        if isinstance(clip, GroupShardedClipGrad):  # from group_sharded_parallel
            return (of(fw, clip._group),)
    topology = _topology()
    if topology is None or not (
        by_fleet or fw.any_sharded(params) or any(hasattr(c, "_hcg") for c in clips)
    ):
        return ()
    kinds = ("sharding", "model", "pipe")
    groups = [getattr(topology, f"get_{kind}_parallel_group")() for kind in kinds]
    return tuple(of(fw, group) for group in groups if group is not None and group.nranks > 1)


def is_first_copy(param: Tensor, mp_groups: Axes) -> bool:
    """Tells whether this rank counts the parameter in the norm. Under fleet's tensor parallelism,
    one that is not `is_distributed` is on every such rank."""
    marked = getattr(param, "is_distributed", False)
    if marked and not mp_groups:
        raise ValueError(
            f"{param.name} is one part of a tensor-parallel weight, and this rank's norm would not "
            "be the model's; pass process_group="
        )
    if getattr(param, "unslice", False):  # group_sharded_parallel left it whole on every rank
        return all(ranks.rank == 0 for ranks in mp_groups)
    topology = _topology()
    if marked or topology is None or topology.get_model_parallel_world_size() == 1:
        return True
    across = set(topology.get_model_parallel_group().ranks)
    return topology.get_model_parallel_rank() == 0 or not any(
        across <= set(r.members) for r in mp_groups
    )
