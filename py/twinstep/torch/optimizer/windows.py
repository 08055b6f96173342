"""What `optimizer.state` shows of an array that is packed or offloaded."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from twinstep.core.memory.deferred import Stowed
from twinstep.torch.framework import FRAMEWORK

aten = torch.ops.aten
Part = Callable[[torch.Tensor], torch.Tensor]


@dataclass(eq=False)
class Source:
    """What a window and its views share. It lives for as long as one of them shows the array."""

    array: Stowed
    on_replacement: Callable[[], None]
    before_write: Callable[[Stowed], None]


def _whole(values: torch.Tensor) -> torch.Tensor:
    return values


class Window(torch.Tensor):
    """It has the array's shape and its weight's device, and no memory of its own.

    Each operation reads the whole array, and one that works in place writes it back. Assigning to
    `data` ends that, and the window then stands for the assigned tensor.
    """

    source: Source | torch.Tensor
    part: Part  # takes this view of the array

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, source: Source, like: torch.Tensor, device: Any, part: Part) -> "Window":
        self = cls._make_wrapper_subclass(
            cls, like.shape, like.stride(), dtype=like.dtype, device=device
        )
        self.source, self.part = source, part
        return self

    @classmethod
    def on(cls, source: Source, device: Any) -> "Window":
        array = source.array
        if array.lend is None:
            like = torch.empty_like(array.memory, device="meta")
        else:
            like = torch.empty(array.shape, dtype=torch.bfloat16, device="meta")
        return cls(source, like, device, _whole)

    @property
    def array(self) -> Stowed | None:
        """The array, if this shows all of it."""
        is_whole = isinstance(self.source, Source) and self.part is _whole
        return self.source.array if is_whole else None

    def values(self) -> torch.Tensor:
        """They are wherever the array is, and may share its memory."""
        source = self.source
        return self.part(source.array.read()) if isinstance(source, Source) else source

    def _view(self, func: Any, args: Any, kwargs: Any) -> Any:
        meta = torch.empty_strided(self.shape, self.stride(), dtype=self.dtype, device="meta")
        result, part = func(meta, *args, **kwargs), self.part
        if func.overloadpacket in (aten.detach, aten.alias):
            return Window(self.source, result, self.device, part)

        def window(like: torch.Tensor, index: int) -> Window:
            def view(values: torch.Tensor) -> torch.Tensor:
                return tree_leaves(func(part(values), *args, **kwargs))[index]

            return Window(self.source, like, self.device, view)

        windows = [window(like, index) for index, like in enumerate(tree_leaves(result))]
        return windows[0] if isinstance(result, torch.Tensor) else windows

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, first = kwargs or {}, args[0] if args else None
        if torch.Tag.inplace_view in func.tags and func.overloadpacket is not aten.detach_:
            raise NotImplementedError(
                f"{func.overloadpacket} cannot change the shape of 8-bit or offloaded state; put "
                "a new tensor into optimizer.state"
            )
        if func.is_view and isinstance(first, cls) and isinstance(first.source, Source):
            return first._view(func, args[1:], kwargs)
        wholes: dict[Source, torch.Tensor] = {}

        def opened(window: Window) -> torch.Tensor:
            if not isinstance(source := window.source, Source):
                return source
            if source not in wholes:
                wholes[source] = FRAMEWORK.convert(source.array.read(), None, window.device)
            return window.part(wholes[source])

        plain, keywords = tree_map_only(cls, opened, (args, kwargs))
        result = func(*plain, **keywords)
        for index, argument in enumerate(func._schema.arguments):
            if argument.alias_info is not None and argument.alias_info.is_write:
                given = args[index] if index < len(args) else kwargs.get(argument.name)
                for window in tree_leaves(given):
                    if isinstance(window, cls) and isinstance(window.source, Source):
                        window.source.before_write(window.source.array)
                        window.source.array.write(wholes[window.source])
        return result

    @property
    def data(self) -> torch.Tensor:
        return self.detach() if isinstance(self.source, Source) else self.source

    @data.setter
    def data(self, values: torch.Tensor) -> None:
        if isinstance(values, Window):
            if values.source is self.source and values.part is self.part:
                return
            values = values.clone()
        if isinstance(self.source, Source):
            self.source.on_replacement()
        self.source, self.part = values, _whole

    def numpy(self, *, force: bool = False) -> Any:
        """It is read-only, since a write could not reach the state."""
        copy = self.clone().numpy(force=force)
        copy.flags.writeable = False
        return copy

    def tolist(self) -> Any:
        return self.values().tolist()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.values().to("cpu", copy=True).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> torch.Tensor:
        return self.clone()

    def __repr__(self, *, tensor_contents: Any = None) -> str:
        return f"Window({self.values()!r})"


def unwrapped(value: Any) -> Any:
    """A value of `optimizer.state`, as a Record holds it."""
    if not isinstance(window := FRAMEWORK.local(value), Window):
        return value
    return window.array or window.values()
