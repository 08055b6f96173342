"""What devices and ranks tell each other between the two passes of a step."""

from collections.abc import Sequence

import numpy as np

from twinstep.core.framework.base import Framework
from twinstep.core.framework.ranks import Axes
from twinstep.core.framework.tensors import Tensor
from twinstep.core.gradients.total import merge_verdict, total_of
from twinstep.core.step.buffers import StepBuffers

# Ranks that hold different parameters exchange a vector whose length must not depend on them.
_MOST_SCOPES = 14


def add_up_sites(
    fw: Framework,
    sites: Sequence[StepBuffers],
    scopes: int,
    had_grad: list[bool],
    across_ranks: bool,
) -> None:
    """Leaves each site with the whole model's sums, and with which parameters have a gradient."""
    if len({site.device for site in sites}) > 1:
        fw.refuse_capture("a step over several devices")
    flags = fw.from_numpy(np.array([[any(had_grad)] * scopes + had_grad], np.float64))
    for site in sites:
        fw.run("write", site.device, (fw.view(site.present, 0, flags.shape), flags), (0,))
    total = total_of(fw, [(site.axes if across_ranks else (), site.exchanged) for site in sites])
    for site in sites:
        if site.exchanged is not total:
            fw.assign(site.exchanged, total)


def agree_across_stages(
    fw: Framework, sites: Sequence[StepBuffers], scopes: int, apart: Axes, found_inf: Tensor | None
) -> Tensor:
    """Adds in the totals of ranks that hold other parameters. Returns everyone's `found_inf`."""
    if scopes > _MOST_SCOPES:
        raise NotImplementedError(f"process_group takes at most {_MOST_SCOPES - 1} different clips")
    message = fw.full(2 + _MOST_SCOPES, 0, "float64", sites[0].device)
    found, any_gradient = fw.view(message, 0, [1]), fw.view(message, 1, [1])
    totals = fw.view(message, 2, [scopes])
    if found_inf is not None:
        merge_verdict(fw, found, found_inf)
    fw.assign(any_gradient, fw.view(sites[0].present, 0, [1]))
    fw.assign(totals, fw.view(sites[0].sums, 0, [scopes]))
    total_of(fw, [(apart, message)])
    for site in sites:
        fw.assign(fw.view(site.present, 0, [1]), any_gradient)
        fw.assign(fw.view(site.sums, 0, [scopes]), totals)
    return found
