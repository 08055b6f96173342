"""Stand-ins: our classes as they take a stock object's place.

A stand-in keeps the stock object's attributes, and adds ours. Our classes refuse a call before they
write anything. So when one does, the stand-in turns back into a stock object with the same state,
and stock takes the call.
"""

import functools
import inspect
import traceback
import weakref
from collections.abc import Callable, Iterable, Iterator
from types import FunctionType
from typing import Any, ClassVar, TypeVar

from twinstep._core import are_present, attributes
from twinstep.core.framework.base import Framework, Refused
from twinstep.core.framework.tensors import Tensor
from twinstep.core.swap import report

_Kind = TypeVar("_Kind", bound=type["StandIn"])

_REFUSALS = (TypeError, ValueError, NotImplementedError, Refused)
# Besides a framework itself, these wrap its methods.
_DECORATORS = (
    "twinstep",
    "decorator",
    "contextlib",
    "typing_extensions",
    "warnings",
    "_py_warnings",
)


def is_refusal(error: Exception) -> bool:
    """Whether we raised it, before any write. The program's own errors are not ours to handle."""
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    module = frame.f_globals.get("__name__", "").split(".")
    if type(error) is RuntimeError:  # In a step it may come after a write.
        return module[0] == "twinstep" and "scaler" in module
    return module[0] == "twinstep" and type(error) in _REFUSALS


def refuse_repeats(params: list[Tensor]) -> None:
    if len(set(map(id, params))) < len(params):
        raise ValueError("a parameter is listed twice, and only stock counts it twice")


def refuse_main_grads(params: list[Tensor]) -> None:
    if any(are_present(attributes(params, "main_grad", None))):
        raise ValueError("a parameter has a main_grad, which only twinstep would use")


def narrow_dtypes(fw: Framework, params: Iterable[Tensor]) -> set[str]:
    """Of these parameters' dtypes, the 16-bit ones."""
    return set(map(fw.dtype, params)) & {"float16", "bfloat16"}


def _layers_of(method: Any) -> Iterator[FunctionType]:
    while isinstance(method, FunctionType):
        yield method
        method = getattr(method, "__wrapped__", None)


def _refuse_edited_class(made: object, framework: str) -> None:
    for owner in type(made).__mro__:
        for name, method in vars(owner).items():
            for layer in _layers_of(method):
                package = layer.__globals__.get("__name__", framework).partition(".")[0]
                if package not in (framework, *_DECORATORS):
                    raise TypeError(f"{package} has put its own {name} into {owner.__name__}")


class _Plain:
    """An object can change its class only to one whose first base is as plain as this."""


class Link:
    """What a stand-in knows of the stock object that it was."""

    def __init__(self, made: object, name: str, added: set[str]) -> None:
        self.object = weakref.ref(made)  # `self` in a method may be a wrapper, as in Lightning
        self.name = name
        self.added = added  # the names of the attributes that our constructor has set
        self.is_busy = False  # whether one of its methods is running


class StandIn:
    """Comes first among a stand-in's bases. The class also needs the decorator `stands_in_for`."""

    _stock: ClassVar[Any]
    _ours: ClassVar[Any]
    _while_starting: ClassVar[type]  # ours, without the overrides that its constructor would refuse

    @classmethod
    def _start_ours(cls, made: Any, stock: dict[str, Any]) -> None:
        """Runs our constructor on `made`, which is of our class now, and had the attributes
        `stock`. It raises if ours cannot serve."""
        raise NotImplementedError

    def _started(self) -> None:
        """Follows, with the object a stand-in. It may raise too."""

    def _stock_state(self) -> dict[str, Any]:
        """The attributes in which a stock object holds our state. They share no memory with it."""
        return {}

    def _in_stocks_place(self, name: str) -> Callable[..., Any]:
        """Is called just before a hand-back, and returns what takes the refused call."""
        return self._stock_method(name)

    @classmethod
    def _stock_method(cls, name: str) -> Callable[..., Any]:
        return getattr(cls._stock, name)

    @classmethod
    def take_over(cls, made: Any, name: str) -> None:
        """Turns a stock object into a stand-in, or else leaves it as it was."""
        stock = dict(vars(made))
        try:
            _refuse_edited_class(made, cls._ours._fw.name)
            object.__setattr__(made, "__class__", cls._while_starting)
            cls._start_ours(made, stock)
            link = Link(made, name, {"_link", *vars(made).keys() - stock.keys()})
            vars(made)["_link"], link.is_busy = link, True
            object.__setattr__(made, "__class__", cls)
            made._started()
            link.is_busy = False
        except BaseException as error:
            _become(made, cls._stock, stock)
            if not isinstance(error, Exception):
                raise
            report.left(name, report.cause(error))
        else:
            report.replaced(name, f"twinstep.{cls._ours._fw.name}.{cls._ours.__name__}")

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        """A program that calls `type(optimizer)`, or derives from it, means the stock class."""
        stock = self._stock
        if "_stock" in vars(type(self)):
            object.__setattr__(self, "__class__", stock)
        for kind in type(self).__mro__:
            if any("_stock" in vars(base) for base in kind.__bases__):
                kind.__bases__ = tuple(stock if "_stock" in vars(b) else b for b in kind.__bases__)
        stock.__init__(self, *arguments, **keywords)

    def _as_stock(self) -> dict[str, Any]:
        """The attributes of the stock object that this would be now."""
        added = vars(self)["_link"].added
        kept = {
            name: value
            for name, value in vars(self).items()
            if name not in added
            and (isinstance(value, StandIn) or not type(value).__module__.startswith("twinstep."))
        }
        return kept | self._stock_state()

    def _hand_back(self, why: str) -> None:
        name = vars(self)["_link"].name
        _become(self, self._stock, self._as_stock())
        report.handed_back(name, why)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """A pickle or a copy is a stock object's, so that it loads without twinstep."""
        twin = object.__new__(self._stock)
        vars(twin).update(self._as_stock())
        state = twin.__getstate__() if hasattr(twin, "__getstate__") else vars(twin)
        return object.__new__, (self._stock,), state


def _become(made: object, kind: type, state: dict[str, Any]) -> None:
    vars(made).clear()
    vars(made).update(state)
    object.__setattr__(made, "__class__", kind)


def _or_stock(kind: type[StandIn], name: str, ours: Callable[..., Any]) -> Callable[..., Any]:
    """Schedulers and trainers keep methods, which may thus be called after a hand-back."""

    @functools.wraps(ours)
    def method(self: Any, /, *arguments: Any, **keywords: Any) -> Any:
        link = getattr(self, "_link", None)
        if link is None:
            return kind._stock_method(name)(self, *arguments, **keywords)
        if link.is_busy:
            return ours(self, *arguments, **keywords)
        try:
            link.is_busy = True
            return ours(self, *arguments, **keywords)
        except Exception as error:
            if not is_refusal(error) or getattr(self, "_trainer_clip", None) is not None:
                raise  # A trainer's `fuse` has given us its clip, which stock would leave out.
            taker = link.object()._in_stocks_place(name)
            link.object()._hand_back(report.cause(error))
        finally:
            link.is_busy = False
        return taker(self, *arguments, **keywords)

    return method


def stands_in_for(stock: type, ours: type, keep: tuple[str, ...] = ()) -> Callable[[_Kind], _Kind]:
    """Has stock take a refused call of any method that we replace, but for those to `keep`."""

    def complete(kind: _Kind) -> _Kind:
        kind._stock, kind._ours = stock, ours
        kind._while_starting = type(ours.__name__, (_Plain, ours), {"__module__": __name__})
        kind.__name__ = stock.__name__  # Programs log it, and choose by it.
        for name in dir(stock):
            method = inspect.getattr_static(kind, name)
            if (
                isinstance(method, FunctionType)
                and method is not inspect.getattr_static(stock, name)
                and (name == "__setattr__" or not name.startswith("__"))
                and name not in keep
            ):
                setattr(kind, name, _or_stock(kind, name, method))
        return kind

    return complete
