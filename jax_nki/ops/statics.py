"""Keys for the cache of recordings: static arguments by value, and what a function refers to."""

from __future__ import annotations

import enum
import functools
import sys
import types
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from jax_nki.backends.neuron.redirection import names_in

_ABSENT = object()
_LIBRARIES = sys.stdlib_module_names | {"jax", "nki", "numpy", "jax_nki"}


class _Identity:
    """Compares an object by identity, and keeps it alive so that its identity is not reused."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other.value is self.value


def by_value(value: Any, enclosing: tuple[int, ...] = ()) -> Any:
    """A key that differs whenever a kernel could tell two values apart: 1, 1.0 and True differ."""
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
        return kind, tuple(map(key, value))
    if isinstance(value, set | frozenset):
        return kind, frozenset(map(key, value))
    if isinstance(value, Mapping):
        return kind, tuple(map(key, value.items()))
    if isinstance(value, type | types.FunctionType | types.ModuleType) or kind is object:
        return _Identity(value)
    try:  # Whatever can be pickled says there what its state is.
        _, *state = value.__reduce_ex__(2)
    except (TypeError, ValueError):
        return _Identity(value)
    return kind, key([list(each) if isinstance(each, Iterator) else each for each in state])


class Bindings:
    """The globals and closure variables that a function reaches, as they were when this was made.

    A notebook cell that redefines a helper or a constant changes the kernel that uses it.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self._held: list[tuple[Callable[[], Any], Any]] = []
        self._seen: set[Hashable] = set()
        self._visit(function, ())

    def unchanged(self) -> bool:
        return all(read() is value for read, value in self._held)

    def _hold(self, read: Callable[[], Any], names: tuple[str, ...] = ()) -> None:
        value = read()
        self._held.append((read, value))
        self._visit(value, names)

    def _hold_names(self, namespace: Mapping[str, Any], names: tuple[str, ...]) -> None:
        for name in names:
            if name in namespace and (id(namespace), name) not in self._seen:
                self._seen.add((id(namespace), name))
                self._hold(functools.partial(namespace.get, name, _ABSENT), names)

    def _visit(self, value: Any, names: tuple[str, ...]) -> None:
        """`names` are the attributes and globals that the code which reached `value` mentions."""
        if isinstance(value, types.ModuleType):
            if not _is_library(value.__name__):
                self._hold_names(vars(value), names)
            return
        if not callable(value) or id(value) in self._seen:
            return
        self._seen.add(id(value))
        if isinstance(value, type):
            if not _is_library(value.__module__):
                self._hold_names(vars(value), tuple(vars(value)))
            return
        if isinstance(value, types.FunctionType) and not _is_library(
            value.__globals__.get("__name__")
        ):
            names = tuple(names_in(value.__code__))
            self._hold(lambda: value.__code__)
            self._hold(lambda: value.__defaults__)
            self._hold_names(value.__globals__, names)
            for cell in value.__closure__ or ():
                self._hold(functools.partial(_contents, cell), names)
        for wrapper_attribute in ("__wrapped__", "__func__", "func"):
            self._visit(getattr(value, wrapper_attribute, None), ())


def _is_library(module: str | None) -> bool:
    return (module or "").partition(".")[0] in _LIBRARIES


def _contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return _ABSENT
