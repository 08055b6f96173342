"""Tells cheaply whether anything that a step has read from Python objects has changed since.

A program may assign to a group, a clip or a parameter at any time, and nothing tells us. Reading it
all again in Python takes longer than the rest of a step. So a watch notes where each value came
from, and `_core.all_hold` looks at all those places in one call.
"""

import numbers
from collections.abc import Callable, Iterable
from typing import Any

from twinstep._core import CHECKS, attributes, contents
from twinstep.core.framework.base import Framework
from twinstep.core.gradients.tensor_clips import AdaptiveClip
from twinstep.core.step.request import Request

_ABSENT = ...  # what watch.h finds for a missing attribute
CLIP_METHODS = ("__call__", "_dygraph_clip", "_clip_gradients")  # those that a call goes through


class Watch:
    """A list of checks. Values are compared by identity, but floats and strings by value."""

    def __init__(self) -> None:
        self.checks: list[tuple[int, Any, Any, list[Any]]] = []
        self.is_complete = True  # False if something could change that no check would see

    def contents(self, container: object, free_key: str | None = None) -> None:
        """Watches a list or dict, and the lists and dicts in it.

        A float under `free_key` may become another float, since the caller reads it every time.
        """
        found = contents(container)
        if type(container) is list:
            kinds = set(map(type, container)) - {dict}
            self.require(not any(issubclass(kind, dict) for kind in kinds))
        else:
            self.require(type(container) in (dict, tuple))
        self.checks.append((CHECKS["contents"], container, free_key, found))

    def attribute(self, objects: list[Any], name: str) -> list[Any]:
        """Watches one attribute of many objects, and returns its values."""
        found = attributes(objects, name, _ABSENT)
        self.checks.append((CHECKS["attribute"], objects, name, found))
        return found

    def attributes(self, subject: object, names: Iterable[str]) -> None:
        """Watches many attributes of one object."""
        names = list(names)
        found = [getattr(subject, name, _ABSENT) for name in names]
        self.checks.append((CHECKS["attributes"], subject, names, found))

    def results(self, objects: list[Any], function: Callable[[Any], object]) -> None:
        """Watches what a function returns for each of the objects."""
        self.checks.append((CHECKS["results"], objects, function, list(map(function, objects))))

    def local_parts(self, fw: Framework, tensors: list[Any]) -> None:
        """Watches that what `fw.local` has returned for them stays their memory."""
        if (reader := fw.layout_reader(tensors)) is not None:
            self.results(tensors, reader)

    def require(self, condition: bool) -> None:
        self.is_complete &= condition

    def add_request(self, fw: Framework, request: Request) -> None:
        """Watches what the engine reads of the parameters and clips of any request."""
        # A setting that is a tensor or an array can change in place.
        kinds = {type(number) for group in request.groups for number in group.numbers}
        self.require(all(issubclass(kind, numbers.Real) for kind in kinds))
        self.attribute(request.params, "need_clip")
        self.local_parts(fw, request.params)
        for name in fw.placement_attributes if fw.has_ranks() else ():
            self.attribute(request.params, name)
        for clip in {id(g.clip): g.clip for g in request.groups if g.clip is not None}.values():
            names = "__class__", "clip_norm", "eps", "should_comm_on_shard_dim", "_last_user"
            self.attributes(clip, names + AdaptiveClip.SETTINGS * isinstance(clip, AdaptiveClip))
            self.attributes(type(clip), CLIP_METHODS)
            self.results(list(CLIP_METHODS), vars(clip).get)
            self.require(isinstance(clip.clip_norm, numbers.Real))
