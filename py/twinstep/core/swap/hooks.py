"""Hooks into a framework's classes, and rebinds its clip functions.

A stock class keeps its name and its identity. It builds and checks each object as ever, and a hook
at the end of its constructor turns that object into ours. So it does not matter how, or how early,
a program has got hold of the class. Our side of a framework is imported for the first such object.
"""

import functools
import importlib
import sys
from collections.abc import Callable
from operator import attrgetter
from types import ModuleType
from typing import Any, NamedTuple

from twinstep.core.swap import report

Undo = Callable[[], None]

_LACKING = "twinstep has no stand-in for it"
_CLIP_FUNCTIONS = ("nn.utils.clip_grad_norm_", "nn.utils.clip_grad_value_")


class Stock(NamedTuple):
    """A framework's classes and functions, by their paths in it."""

    replaced: tuple[str, ...]  # each has a stand-in, in `twinstep.<framework>.swap.STAND_INS`
    bases: tuple[str, ...]  # of those that we lack, which get a line in the report
    functions: tuple[str, ...]  # of which `twinstep.<framework>.swap.FUNCTIONS` replaces some


STOCK = {
    "torch": Stock(
        ("optim.Adam", "optim.AdamW", "optim.SGD", "amp.GradScaler", "cuda.amp.GradScaler"),
        ("optim.Optimizer",),
        (*_CLIP_FUNCTIONS, "nn.utils.get_total_norm"),
    ),
    "paddle": Stock(
        (
            *("optimizer.Adam", "optimizer.AdamW", "optimizer.SGD", "optimizer.Momentum"),
            *("amp.GradScaler", "nn.ClipGradByGlobalNorm"),
        ),
        ("optimizer.Optimizer", "amp.AmpScaler", "nn.clip.ClipGradBase"),
        _CLIP_FUNCTIONS,
    ),
}


def _assign(owner: type, name: str, value: Any) -> Undo:
    before = vars(owner).get(name)
    setattr(owner, name, value)

    def undo() -> None:
        if vars(owner).get(name) is value:  # Else the program has wrapped it, and it stays inert.
            delattr(owner, name) if before is None else setattr(owner, name, before)

    return undo


def _rebind(pairs: list[tuple[Any, Any]]) -> None:
    """Puts the second of each pair for the first, in every module that has imported it."""
    new = {id(old): value for old, value in pairs}
    for module in list(sys.modules.values()):
        if issubclass(type(module), ModuleType):
            names = object.__getattribute__(module, "__dict__")  # which wakes no lazy module
            for name, value in list(names.items()):
                # Stock's clip, when it has to take a call, needs its own `_get_total_norm`.
                if id(value) in new and not (name == value.__name__ and name.startswith("_")):
                    names[name] = new[id(value)]


class Hooks:
    """The hooks in one framework, from construction until `remove`."""

    def __init__(self, framework: str) -> None:
        self.framework, self.is_active = framework, True
        module, stock = sys.modules[framework], STOCK[framework]
        self._paths: dict[type, str] = {attrgetter(path)(module): path for path in stock.replaced}
        self._ours: Any = None  # our side, or else the error that importing it gave
        bases = [attrgetter(path)(module) for path in stock.bases]
        functions = {path: attrgetter(path)(module) for path in stock.functions}
        self._undos = [
            _assign(kind, "__init__", self._followed(kind, kind.__init__))  # type: ignore[misc]
            for kind in (*self._paths, *bases)
        ]
        self._undos += [_assign(k, "__setstate__", self._on_unpickle(k)) for k in self._paths]
        pairs = [(function, self._function(path, function)) for path, function in functions.items()]
        _rebind(pairs)
        self._undos.append(functools.partial(_rebind, [(new, old) for old, new in pairs]))

    def remove(self) -> None:
        self.is_active = False
        for undo in reversed(self._undos):
            undo()

    def _our_side(self, path: str) -> Any:
        """None if it cannot be had, as when there is no compiler for the operators."""
        if self._ours is None:
            try:
                self._ours = importlib.import_module(f"twinstep.{self.framework}.swap")
            except Exception as error:
                self._ours = error
        if isinstance(self._ours, Exception):
            return report.left(f"{self.framework}.{path}", report.cause(self._ours))
        return self._ours

    def _made(self, made: object, by: type) -> None:
        """The constructor of the class `by` has finished its part of `made`."""
        kind = type(made)
        if not self.is_active or any(k.__module__.startswith("twinstep.") for k in kind.__mro__):
            return
        if kind not in self._paths:
            base = next((self._paths[k] for k in kind.__mro__ if k in self._paths), None)
            why = f"it is a subclass of {self.framework}.{base}, and may work in its own way"
            name = f"{kind.__module__}.{kind.__qualname__}"
            report.left(name, why if base else _LACKING)
        elif kind is by and (ours := self._our_side(path := self._paths[kind])):
            ours.STAND_INS[path].take_over(made, f"{self.framework}.{path}")

    def _followed(self, kind: type, constructor: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(constructor)
        def construct(made: object, /, *arguments: Any, **keywords: Any) -> None:
            constructor(made, *arguments, **keywords)
            self._made(made, kind)

        return construct

    def _on_unpickle(self, kind: type) -> Callable[[object, Any], None]:
        """Copies come this way too. So does torch's `load_state_dict`, with an object in use."""
        stock = getattr(kind, "__setstate__", None)

        def set_state(made: object, state: Any) -> None:
            is_new = not vars(made)
            vars(made).update(state) if stock is None else stock(made, state)
            if is_new:
                self._made(made, kind)

        return set_state

    def _function(self, path: str, stock: Callable[..., Any]) -> Callable[..., Any]:
        torch = sys.modules["torch"] if self.framework == "torch" else None

        @functools.wraps(stock)
        def function(*arguments: Any, **keywords: Any) -> Any:
            # A graph that is being compiled can hold stock's operations, and would end at ours.
            if (torch is not None and torch.compiler.is_compiling()) or not self.is_active:
                return stock(*arguments, **keywords)
            name = f"{self.framework}.{path}"
            if (ours := self._our_side(path)) is not None:
                if path in ours.FUNCTIONS:
                    return ours.FUNCTIONS[path](name, stock, *arguments, **keywords)
                report.left(name, _LACKING)
            return stock(*arguments, **keywords)

        return function
