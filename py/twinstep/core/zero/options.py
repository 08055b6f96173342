"""The options of sharding, and the grid of ranks that they describe."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from twinstep.core import checks
from twinstep.core.framework.base import Framework
from twinstep.core.framework.ranks import Facts, Ranks
from twinstep.core.framework.tensors import Tensor
from twinstep.core.step.request import Request
from twinstep.core.zero.buckets import SHARDED, Bucket, pack

_ITEM_BYTES = {"float16": 2, "bfloat16": 2, "float32": 4, "float64": 8}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Sharding:
    """Asks an optimizer to average gradients over the ranks, and to shard them and its state.

    It takes the place of data parallelism.
    """

    process_group: Any = None
    distributed_process_group: Any = None
    redundant_process_group: Any = None
    bucket_cap_mb: float = 25
    overlap_grad_sync: bool = True
    overlap_param_sync: bool = False
    average_grad_sync: bool = True
    grad_sync_dtype: Any = None
    param_sync_dtype: Any = None
    model: Any = dataclasses.field(default=None, repr=False)

    @classmethod
    def among(cls, arguments: Mapping[str, Any]) -> "Sharding":
        """Picks the fields out of DistributedFusedAdam's arguments."""
        return cls(**{field.name: arguments[field.name] for field in dataclasses.fields(cls)})

    def checked(self, fw: Framework, capturable: bool) -> "Sharding":
        """Returns a checked copy with its defaults filled in, which does not hold the model."""
        if self.overlap_param_sync and self.model is None:
            raise ValueError("overlap_param_sync=True needs model=, to wait before each layer runs")
        if self.overlap_param_sync and capturable:
            raise ValueError(
                "overlap_param_sync=True cannot be combined with capturable=True: a replayed graph "
                "runs no hooks, so it would not wait for the parameters"
            )
        flags = ("overlap_grad_sync", "overlap_param_sync", "average_grad_sync")
        changes: dict[str, Any] = {name: checks.flag(name, getattr(self, name)) for name in flags}
        for name, default in (("grad_sync_dtype", "float32"), ("param_sync_dtype", None)):
            dtype = getattr(self, name)
            changes[name] = (
                default if dtype is None else checks.choice(name, fw.dtype_name(dtype), _ITEM_BYTES)
            )
        cap = checks.real("bucket_cap_mb", self.bucket_cap_mb, "()")
        return dataclasses.replace(self, bucket_cap_mb=cap, model=None, **changes)

    def grid(self, fw: Framework) -> tuple[Ranks, Ranks, Ranks | None]:
        """Returns all ranks, those that split the state, and those that repeat this rank's part."""
        everyone = fw.ranks(self.process_group)
        groups = self.distributed_process_group, self.redundant_process_group
        shards = everyone if groups[0] is None else fw.ranks(groups[0])
        replicas = None if groups[1] is None else fw.ranks(groups[1])
        across = set(replicas.members if replicas else [shards.members[shards.rank]])
        if shards.size * len(across) != everyone.size or len(across & set(shards.members)) != 1:
            raise ValueError(
                f"distributed_process_group {shards.members} and redundant_process_group "
                f"{replicas and replicas.members} must form a grid over ranks {everyone.members}"
            )
        return everyone, shards, replicas

    def facts(self) -> Facts:
        """Returns the options but for the groups, which are other objects on each rank."""
        return {name: value for name, value in vars(self).items() if "process_group" not in name}

    def sync_dtype(self, dtype: str) -> str:
        """Returns the dtype in which such parameters are gathered. A wider one adds nothing."""
        wanted = self.param_sync_dtype or dtype
        return wanted if _ITEM_BYTES[wanted] < _ITEM_BYTES[dtype] else dtype

    def check_parameters(
        self, fw: Framework, request: Request, params: Sequence[Tensor], earlier: Sequence[Tensor]
    ) -> None:
        """Refuses `params` if they cannot join those that are in buckets already."""
        if fw.any_sharded(params) or not fw.all_dense(params):
            raise TypeError(
                f"{SHARDED} takes whole, dense parameters, and no DTensors or auto-parallel "
                "tensors; use FusedAdamW"
            )
        for param in params:
            fw.check_float("a parameter", param)
        if len({fw.device(param) for param in [*params, *earlier]}) > 1:
            raise ValueError(f"{SHARDED} needs all parameters on one device")
        addresses = [fw.address(param) for param in [*params, *earlier] if fw.numel(param)]
        if len(set(addresses)) != len(addresses):
            raise ValueError("two parameters share memory; tie weights by using one Parameter")
        dtypes = set(map(fw.dtype, params))
        if any(self.sync_dtype(dtype) != dtype for dtype in dtypes) and (
            any(options.master_weights is not True for options in request.formats())
            or "float64" in dtypes
            or self.param_sync_dtype == "float32"
        ):
            raise ValueError(
                "a narrower param_sync_dtype needs float32 parameters and full masters"
            )

    def make_buckets(self, ranks: Ranks, params: Sequence[Tensor]) -> Iterator[Bucket]:
        """Allocates each bucket only when it is asked for."""
        cap = int(self.bucket_cap_mb * 2**20 / _ITEM_BYTES[self.grad_sync_dtype])
        for packed in pack(ranks.fw, params, cap):
            dtype = ranks.fw.dtype(packed[0])
            grad_dtype = dtype if dtype == "float64" else self.grad_sync_dtype
            yield Bucket(ranks, packed, self.sync_dtype(dtype), grad_dtype)

    def __str__(self) -> str:
        return ", ".join(f"{k}={value!r}" for k, value in vars(self).items() if k != "model")
