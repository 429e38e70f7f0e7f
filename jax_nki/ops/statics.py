"""Keys for the cache of recordings: static arguments by value, and what a function refers to."""

import argparse
import contextlib
import dis
import enum
import functools
import operator
import sys
import types
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from jax_nki.backends.sdk.redirection import names_in

Reader = Callable[[], tuple[Any, ...]]

_LIBRARIES = sys.stdlib_module_names | {"jax", "jaxlib", "jax_nki", "ml_dtypes", "nki", "numpy"}
_ATOMS = frozenset((types.NoneType, bool, int, float, str, bytes))
_RECORDS = (types.SimpleNamespace, argparse.Namespace)
_MOST_ITEMS = 4096  # A longer container is data, which would be slow to compare at each call.


class Identity:
    """Compares an object by identity, and keeps it alive so that its identity is not reused."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Identity) and other.value is self.value


def by_value(value: Any, enclosing: tuple[int, ...] = ()) -> Any:
    """Returns a key that differs whenever a kernel could tell two values apart, as 1 from 1.0."""
    kind = type(value)
    if value is None or isinstance(value, str | bytes | int | enum.Enum | range | np.dtype):
        return kind, value
    if isinstance(value, float | complex):
        return kind, repr(value)  # NaN equals itself here, and -0.0 is not 0.0.
    if isinstance(value, np.generic | np.ndarray):
        return kind, value.dtype, value.shape, value.tobytes()
    if isinstance(value, jax.Array):
        raise TypeError(
            f"a static argument holds the array {jax.typeof(value).str_short()}; pass arrays "
            "directly, or inside tuples, lists, dicts or registered pytrees"
        )
    if id(value) in enclosing:
        return "cycle", enclosing.index(id(value))
    key = functools.partial(by_value, enclosing=(*enclosing, id(value)))
    if isinstance(value, tuple | list):
        return kind, tuple(map(key, value)), key(getattr(value, "__dict__", None))
    if isinstance(value, set | frozenset):
        return kind, frozenset(map(key, value))
    if isinstance(value, Mapping):
        return kind, tuple(map(key, value.items())), key(getattr(value, "__dict__", None))
    if isinstance(value, type | types.FunctionType | types.ModuleType) or kind is object:
        return Identity(value)
    try:  # The pickle protocol gives an object's state.
        _, *state = value.__reduce_ex__(2)
    except (TypeError, ValueError):
        return Identity(value)
    return kind, key([list(each) if isinstance(each, Iterator) else each for each in state])


class Bindings:
    """A snapshot of the globals, closures and attributes that some functions and values refer to.

    If a notebook cell changes one of them, a kernel that uses it has to be recorded again.
    """

    def __init__(self, *roots: Any) -> None:
        self._held: dict[Hashable, tuple[Reader, tuple[Any, ...]]] = {}
        self._pending = list(roots)
        self._names: set[str] = set()  # Every name that the code visited so far mentions.
        self._attributes: list[Mapping[str, Any]] = []  # Namespaces, watched only for `_names`.
        seen: dict[int, Any] = {}
        while self._pending:
            while self._pending:
                value = self._pending.pop()
                if type(value) not in _ATOMS and id(value) not in seen:
                    seen[id(value)] = value
                    self._visit(value)
            for namespace in self._attributes:
                self._hold_names(namespace, self._names.intersection(namespace))

    def changed(self) -> set[Hashable]:
        return {key for key, (read, held) in self._held.items() if not _are_same(read(), held)}

    @contextlib.contextmanager
    def ignoring_changes(self) -> Iterator[None]:
        """Stops watching whatever the block changes, such as a kernel's own log or counter."""
        earlier = self.changed()
        try:
            yield
        finally:
            own = self.changed() - earlier
            self._held = {key: each for key, each in self._held.items() if key not in own}

    def _hold(self, owner: object, part: Hashable, read: Reader) -> None:
        if (id(owner), part) not in self._held:
            self._held[id(owner), part] = read, (values := read())
            self._pending += values

    def _hold_names(self, namespace: Mapping[str, Any], names: Iterable[str]) -> None:
        for name in names:
            self._hold(namespace, name, functools.partial(_entry, namespace, name))

    def _visit(self, value: Any) -> None:
        kind = type(value)
        if issubclass(kind, types.ModuleType):
            if not _is_library(value.__name__):
                self._attributes.append(vars(value))
        elif issubclass(kind, type):
            if not _is_library(value.__module__):
                self._visit_class(value)
        elif kind is types.FunctionType:
            self._visit_function(value)
        elif kind is types.MethodType:
            self._pending += value.__func__, value.__self__
        elif issubclass(kind, functools.partial):
            self._pending += value.func, value.args, value.keywords
        elif issubclass(kind, staticmethod | classmethod):
            self._pending.append(value.__func__)
        elif issubclass(kind, property):
            self._pending.append(value.fget)
        else:
            self._visit_contents(value)
            self._visit_object(value)

    def _visit_class(self, value: type) -> None:
        members = vars(value)
        own = [n for n in members if not n.startswith("__") or callable(members[n])]
        self._hold_names(members, own)
        self._pending += value.__bases__

    def _visit_function(self, value: types.FunctionType) -> None:
        self._attributes.append(vars(value))
        self._pending.append(vars(value).get("__wrapped__"))
        if _is_library(value.__globals__.get("__name__")):
            return
        self._names.update(names_in(value.__code__))
        self._hold(value, None, lambda: (value.__code__, value.__defaults__, value.__kwdefaults__))
        self._hold_names(value.__globals__, _globals_in(value.__code__))
        for cell in value.__closure__ or ():
            self._hold(cell, None, functools.partial(_if_set, getattr, cell, "cell_contents"))

    def _visit_contents(self, value: Any) -> None:
        kind = type(value)
        if kind is np.ndarray and value.size <= _MOST_ITEMS:
            self._hold(value, None, lambda: (value.tobytes(),))
        elif issubclass(kind, tuple | frozenset) and len(value) <= _MOST_ITEMS:
            self._pending += value
        elif issubclass(kind, list | set) and len(value) <= _MOST_ITEMS:
            self._hold(value, None, lambda: tuple(value))
        elif issubclass(kind, dict) and len(value) <= _MOST_ITEMS:
            self._hold(value, None, lambda: (*dict.keys(value), *dict.values(value)))

    def _visit_object(self, value: Any) -> None:
        kind = type(value)
        if kind not in _RECORDS and _is_library(kind.__module__):
            if callable(value) or kind is functools.cached_property:
                self._pending += (getattr(value, name, None) for name in ("__wrapped__", "func"))
            return
        self._pending.append(kind)
        if kind.__dictoffset__:
            namespace = object.__getattribute__(value, "__dict__")
            self._attributes.append(namespace)
            self._pending.append(namespace.get("__wrapped__"))
            self._hold(value, "names", lambda: tuple(namespace))  # A new one may hide the class's.
        for base in kind.__mro__:
            for slot in vars(base).values() if "__slots__" in vars(base) else ():
                if type(slot) is types.MemberDescriptorType:
                    self._hold(value, slot, functools.partial(_if_set, slot.__get__, value))


def _is_library(module: object) -> bool:
    return isinstance(module, str) and module.partition(".")[0] in _LIBRARIES


@functools.lru_cache(maxsize=4096)
def _globals_in(code: types.CodeType) -> frozenset[str]:
    """Returns the globals that code loads. Unlike `names_in`, it leaves out attribute names."""
    loads = (op for op in dis.get_instructions(code) if op.opname in ("LOAD_GLOBAL", "LOAD_NAME"))
    inner = (_globals_in(each) for each in code.co_consts if isinstance(each, types.CodeType))
    return frozenset(op.argval for op in loads).union(*inner)


def _are_same(now: tuple[Any, ...], then: tuple[Any, ...]) -> bool:
    if len(now) != len(then):
        return False
    return all(map(operator.is_, now, then)) or all(map(_is_same, now, then))


def _is_same(now: Any, then: Any) -> bool:
    are_atoms = type(now) in _ATOMS and type(then) in _ATOMS
    return now is then or (are_atoms and by_value(now) == by_value(then))


def _entry(namespace: Mapping[str, Any], name: str) -> tuple[Any, ...]:
    return (namespace[name],) if name in namespace else ()


def _if_set(read: Callable[..., Any], *args: Any) -> tuple[Any, ...]:
    """Reads a closure cell or a slot, either of which may be empty."""
    try:
        return (read(*args),)
    except (AttributeError, ValueError):
        return ()
