"""Runs a clip of each tensor outside an optimizer's step."""

from twinstep.core.framework.base import Framework
from twinstep.core.framework.tensors import Tensor
from twinstep.core.gradients.earlier_clips import announce
from twinstep.core.gradients.find import Grads, need_clip, without_missing, writable
from twinstep.core.step.engine import Engine
from twinstep.core.step.options import Group, Options
from twinstep.core.step.request import Request
from twinstep.core.step.rules import PREPARE


def clip_each(fw: Framework, clip: object, params: list[Tensor], grads: Grads) -> Grads:
    """Clips in place, unless a norm is not finite. Returns the gradients, some of them replaced."""
    grads = writable(fw, params, grads)
    pairs = zip(params, grads, need_clip(params), strict=True)
    owners, dense = list[Tensor](), Grads()
    for param, grad, is_covered in pairs:
        if is_covered and grad is not None:
            owners.append(param)
            dense.append(grad if fw.all_dense([fw.local(grad)]) else fw.sparse_values(grad))
    if not dense:
        return grads
    # The operator only looks at the weights' shapes, and would mark real ones as written.
    stand_ins = [grad.detach() for grad in without_missing(dense)]
    group, engine = Group(0.0, (), 0, clip=clip, written=True), Engine(fw, PREPARE)
    request = Request(PREPARE, stand_ins, [0] * len(dense), [group], Options(master_weights=False))
    engine.step(request, dense)
    assert engine.results is not None
    norms = fw.view(engine.results.norms, 1, [1 + len(dense)])  # the clip's total, and then each
    announce([(list(map(id, owners)), norms)])
    return grads
