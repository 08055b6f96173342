"""One parameter's optimizer state, between its whole form and this rank's fragment."""

from functools import partial

from twinstep.core.buckets import Bucket, Member
from twinstep.core.framework import Framework, Tensor
from twinstep.core.ranks import Ranks
from twinstep.core.state import Record, Scattered, Wanted, check_record


def scattered(
    fw: Framework, ranks: Ranks, bucket: Bucket, member: Member, record: Record
) -> Record:
    """Each array is gathered only when it is asked for, so no rank holds them all."""

    def gather(fragment: Tensor) -> Tensor:
        dtype, device = fw.dtype(fragment), fw.device(bucket.grads)
        flat = fw.empty([max(member.numel, 1)], "int32" if dtype == "int16" else dtype, device)
        for rank in range(ranks.size):  # no back end sends int16
            begin, end = member.span(bucket.size // ranks.size, rank)
            if end > begin:
                part = fw.view(flat, begin, [end - begin])
                if rank == ranks.rank:
                    fw.assign(part, fragment)
                ranks.broadcast(part, rank)()
        return member.within(fw, fw.convert(flat, dtype, None), 0)

    return {
        key: value
        if key == "step"
        else Scattered(fw.dtype(value), member.shape, partial(gather, value))
        for key, value in record.items()
    }


def cut(
    fw: Framework, ranks: Ranks, bucket: Bucket, member: Member, whole: Wanted, record: Record
) -> Record:
    begin, end = member.span(bucket.size // ranks.size, ranks.rank)

    def fragment(value: Tensor) -> Tensor:
        if end == begin:
            return fw.empty([0], fw.dtype(value), fw.device(value))
        value = fw.permute(value, member.order) if member.order else value
        if fw.is_contiguous(value):
            return fw.view(value.reshape([-1]), begin, [end - begin])
        return fw.copy(fw.view(fw.copy(value).reshape([-1]), begin, [end - begin]))

    checked = check_record(fw, whole, record)
    return {key: value if key == "step" else fragment(value) for key, value in checked.items()}
