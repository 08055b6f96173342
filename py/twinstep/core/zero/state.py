"""Optimizer state, between its whole form and this rank's fragments.

A parameter that was never trained is in no bucket. State that is loaded for it stays whole.
"""

import hashlib
from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

from twinstep.core.framework.base import Framework
from twinstep.core.framework.ranks import Ranks
from twinstep.core.framework.tensors import Tensor
from twinstep.core.memory.deferred import Deferred, tensor_of, with_tensors
from twinstep.core.step.request import Request
from twinstep.core.step.rules import UpdateRule
from twinstep.core.step.state import Record, StateRequest, check_record
from twinstep.core.zero.buckets import Bucket, Member
from twinstep.core.zero.span import Span

Home = tuple[Bucket, Member]
Homes = Mapping[int, Home]  # by id of the parameter


class Piece(NamedTuple):
    """A value of a Record that is a fragment, and says which."""

    local: Tensor
    span: Span


def span_of(ranks: Ranks, bucket: Bucket, member: Member) -> Span:
    return Span(member.shape, member.order, *member.span(bucket.size // ranks.size, ranks.rank))


def tag_of(ranks: Ranks, buckets: Sequence[Bucket]) -> str:
    """Marks a state dict of fragments that do not say where they belong."""
    layout = [(b.size, [(m.shape, m.order, m.offset) for m in b.members]) for b in buckets]
    digest = hashlib.sha256(repr(layout).encode()).hexdigest()[:8]
    return f"rank {ranks.rank} of {ranks.size}, layout {digest}"


def has_pieces(record: Record) -> bool:
    return any(isinstance(value, Piece) for value in record.values())


def localized(
    fw: Framework, ranks: Ranks, homes: Homes, request: Request, records: Mapping[int, Record]
) -> dict[int, Record]:
    """This rank's fragments of records that are whole, or are made of this rank's pieces."""

    def local(position: int, record: Record) -> Record:
        home = homes.get(id(request.params[position]))
        if not has_pieces(record):
            if home is None:
                return record
            return cut(fw, ranks, home, request.rule, request.wanted(fw, position), record)
        own = home and span_of(ranks, *home)
        if any(isinstance(value, Piece) and value.span != own for value in record.values()):
            raise ValueError(
                f"the state of {request.name(position)} is one shard, of another rank or layout"
            )
        return {k: v.local if isinstance(v, Piece) else v for k, v in record.items()}

    with fw.no_grad():
        return {position: local(position, record) for position, record in records.items()}


def gatherable(
    fw: Framework,
    ranks: Ranks,
    homes: Homes,
    params: Sequence[Tensor],
    records: Mapping[int, Record],
) -> dict[int, Record]:
    """The records, with `Deferred` values in place of fragments."""
    found = ((i, homes.get(id(params[i])), record) for i, record in records.items())
    return {i: scattered(fw, ranks, *home, record) if home else record for i, home, record in found}


def consolidated(
    fw: Framework, everyone: Ranks, records: Mapping[int, Record]
) -> dict[int, Record]:
    """Records with `Deferred` values, whole on rank 0's host. Other ranks get none. Collective."""
    whole: dict[int, Record] = {}
    with fw.no_grad():
        for position, record in records.items():
            values = with_tensors(record)
            with everyone.jointly():  # the host's memory may run out
                if everyone.rank == 0:
                    whole[position] = {k: fw.convert(v, None, fw.host) for k, v in values.items()}
    return whole


def scattered(
    fw: Framework, ranks: Ranks, bucket: Bucket, member: Member, record: Record
) -> Record:
    """Each array is gathered only when it is asked for, so no rank holds them all."""

    def dtype_of(array: Tensor | Deferred) -> str:
        return array.dtype if isinstance(array, Deferred) else fw.dtype(array)

    def gather(fragment: Tensor | Deferred) -> Tensor:
        dtype, device = dtype_of(fragment), fw.device(bucket.grads)
        flat = fw.empty([max(member.numel, 1)], "int32" if dtype == "int16" else dtype, device)
        for rank in range(ranks.size):  # no back end sends int16
            begin, end = member.span(bucket.size // ranks.size, rank)
            if end > begin:
                part = fw.view(flat, begin, [end - begin])
                if rank == ranks.rank:
                    fw.assign(part, tensor_of(fragment))
                ranks.broadcast(part, rank)()
        return member.within(fw, fw.convert(flat, dtype, None), 0)

    return {
        key: value
        if key == "step"
        else Deferred(dtype_of(value), member.shape, partial(gather, value))
        for key, value in record.items()
    }


def cut(
    fw: Framework, ranks: Ranks, home: Home, rule: UpdateRule, whole: StateRequest, record: Record
) -> Record:
    bucket, member = home
    begin, end = member.span(bucket.size // ranks.size, ranks.rank)

    def fragment(value: Tensor) -> Tensor:
        if end == begin:
            return fw.empty([0], fw.dtype(value), fw.device(value))
        value = fw.permute(value, member.order) if member.order else value
        if fw.is_contiguous(value):
            return fw.view(value.reshape([-1]), begin, [end - begin])
        return fw.copy(fw.view(fw.copy(value).reshape([-1]), begin, [end - begin]))

    checked = with_tensors(check_record(fw, rule, whole, record))
    return {key: value if key == "step" else fragment(value) for key, value in checked.items()}
