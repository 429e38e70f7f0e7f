"""Converts between jaxprs and Python functions of flat lists of arrays."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, TypeVar, cast

import jax
from jax import Array
from jax.core import ShapedArray
from jax.extend import source_info_util
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal, Var

T = TypeVar("T")
Arrays = list[Array]
Atom = Var | Literal
FlatFunction = Callable[..., Sequence[Array]]


def types_of(values: Iterable[jax.typing.ArrayLike]) -> list[ShapedArray]:
    return [jax.typeof(value) for value in values]


def avals_of(atoms: Iterable[Atom]) -> list[ShapedArray]:
    return [cast(ShapedArray, atom.aval) for atom in atoms]


def trace(function: FlatFunction, types: Sequence[jax.core.AbstractValue]) -> ClosedJaxpr:
    return jax.make_jaxpr(lambda *args: list(function(*args)))(*types)


@contextlib.contextmanager
def numpy_promotion() -> Iterator[None]:
    """Keeps the user's strict settings for dtypes and ranks from applying to our own JAX code."""
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield


def trace_replacement(equation: JaxprEqn, function: FlatFunction) -> ClosedJaxpr:
    """Traces a function of an equation's operands, as if it stood on that equation's line."""
    with source_info_util.user_context(equation.source_info.traceback), numpy_promotion():
        return trace(function, avals_of(equation.invars))


def evaluate(jaxpr: ClosedJaxpr, *args: Array, consts: Sequence[Array] | None = None) -> Arrays:
    return jax.core.eval_jaxpr(jaxpr.jaxpr, jaxpr.consts if consts is None else consts, *args)


def cached_on_jaxpr(function: Callable[..., T]) -> Callable[..., T]:
    """Caches a function of a jaxpr and hashable arguments, for as long as that jaxpr lives."""
    caches: weakref.WeakKeyDictionary[Any, dict[Hashable, T]] = weakref.WeakKeyDictionary()

    @functools.wraps(function)
    def cached(jaxpr: object, *args: Hashable) -> T:
        cache = caches.setdefault(jaxpr, {})
        if args not in cache:
            cache[args] = function(jaxpr, *args)
        return cache[args]

    return cached
