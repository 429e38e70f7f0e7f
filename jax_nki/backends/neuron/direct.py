"""Hands a hand-written kernel to AWS's `nki.jit` as the user wrote it."""

from __future__ import annotations

import dataclasses
import enum
import inspect
import itertools
import types
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_nki.backends import sdk
from jax_nki.backends.results import check_results
from jax_nki.backends.sdk.redirection import belongs_to_aws
from jax_nki.backends.specialization import Specialization
from jax_nki.ir.errors import KernelError
from jax_nki.ir.lanes import Lanes
from jax_nki.ir.program import Program

# For each function, and each key of AWS's compile cache, what was first compiled under that key.
_compiled: weakref.WeakKeyDictionary[Any, dict[Any, object]] = weakref.WeakKeyDictionary()


class Call(NamedTuple):
    """The user's arguments, in AWS's types.

    Attributes:
      shows_tensors: Whether it has tensors and none is in a container, where AWS would miss it.
      keyed_by_value: Whether AWS's compile cache can tell these statics from any others.
    """

    args: list[Any]
    kwargs: dict[str, Any]
    shows_tensors: bool
    keyed_by_value: bool

    @classmethod
    def of(cls, specialization: Specialization, operands: Sequence[jax.Array]) -> Call:
        given, named = specialization.arguments(list(operands))
        args = [_translated(value) for value in given]
        kwargs = {name: _translated(value) for name, value in named.items()}
        statics = [x for x in (*args, *kwargs.values()) if not isinstance(x, jax.Array)]
        shown = len(args) + len(kwargs) - len(statics)
        return cls(args, kwargs, 0 < shown == len(operands), all(map(_is_keyed, statics)))

    def launch(self, function: Callable[..., Any], kernel: Specialization) -> list[jax.Array]:
        return sdk.launch(function, kernel.original, kernel.target, self.args, self.kwargs)


def _translated(value: Any) -> Any:
    if isinstance(value, np.generic):  # AWS would key it by shape and dtype alone.
        return value.item()
    if type(value) in (tuple, list):
        return type(value)(map(_translated, value))
    if type(value) is dict:
        return {key: _translated(item) for key, item in value.items()}
    return sdk.to_aws(value)


def _is_keyed(value: Any) -> bool:
    """Whether `repr(value)`, which is what AWS's cache goes by, says everything about it."""
    if hasattr(value, "shape") and hasattr(value, "dtype"):
        return False
    if value is None or type(value) in (bool, int, float, str) or isinstance(value, np.dtype):
        return True
    if isinstance(value, enum.Enum | type(jnp.float32)) or belongs_to_aws(value):
        is_ours = type(value).__module__.startswith("jax_nki.")
        return not is_ours and type(value).__repr__ is not object.__repr__
    if type(value) in (tuple, list):
        return all(map(_is_keyed, value))
    if type(value) is dict:
        return all(map(_is_keyed, value.items()))
    if dataclasses.is_dataclass(value) and hasattr(value, "__dict__"):
        fields = ", ".join(f"{name}={item!r}" for name, item in vars(value).items())
        shows_all = repr(value) == f"{type(value).__qualname__}({fields})"
        return shows_all and all(map(_is_keyed, vars(value).values()))
    return False


def is_plain_function(function: Callable[..., Any]) -> bool:
    """Whether it has the name, and the named parameters, by which AWS labels a kernel's tensors."""
    return (
        isinstance(function, types.FunctionType)
        and function.__name__.isidentifier()
        and not function.__code__.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS)
    )


def has_plain_results(program: Program) -> bool:
    """Whether it returns exactly the tensors that it makes or changes, each once."""
    inputs = {tensor.id for tensor in program.inputs}
    written = {program.inputs[i].id for i in program.written_inputs}
    returned = {view.tensor.id for view in program.outputs}
    return (
        0 < len(returned) == len(program.outputs)
        and returned & inputs == written
        and all(view.dtype is view.tensor.dtype for view in program.outputs)
    )


def run_recorded(specialization: Specialization, call: Call) -> list[jax.Array]:
    function = _never_stale(specialization, call)
    results = call.launch(function, specialization)
    outputs = specialization.program.outputs
    if len(results) == len(outputs):
        # AWS's SDK may give a reshaped output the shape that it was allocated with.
        results = [
            result.reshape(view.shape) if result.shape == view.tensor.shape else result
            for result, view in zip(results, outputs, strict=True)
        ]
    check_results(specialization.name, results, specialization.output_types)
    return results


def run_unrecorded(
    specialization: Specialization, operands: Sequence[jax.Array], lanes: Lanes
) -> list[jax.Array]:
    """One call a lane, unrolled, since an NKI call inside an XLA loop is not known to work."""
    function = specialization.function
    by_lane: list[list[jax.Array]] = []
    for position in np.ndindex(lanes.shape):
        indices = (tuple(itertools.compress(position, mapped)) for mapped in lanes.mapped)
        lane = [x[index] if index else x for x, index in zip(operands, indices, strict=True)]
        call = Call.of(specialization, lane)
        if not call.shows_tensors:
            raise KernelError(
                "with out_shape it goes to AWS's nki.jit as written, which needs one or more "
                "arrays, each an argument of its own; take them out of tuples, lists and dicts, "
                "or leave out out_shape",
                specialization.name,
            )
        if not by_lane:
            function = _never_stale(specialization, call)
        by_lane.append(call.launch(function, specialization))
        check_results(specialization.name, by_lane[-1], specialization.output_types, "out_shape")
    if not lanes.shape:
        return by_lane[0]
    return [
        jnp.stack(results).reshape(lanes.shape + results[0].shape)
        for results in zip(*by_lane, strict=True)
    ]


def _never_stale(specialization: Specialization, call: Call) -> Callable[..., Any]:
    """The function, or a copy if AWS's cache for it, which ignores globals, may be stale."""
    function = specialization.function
    if not isinstance(function, types.FunctionType):
        return function
    if call.keyed_by_value and not specialization.is_generated:
        given = inspect.signature(function).bind(*call.args, **call.kwargs)
        given.apply_defaults()
        values = given.arguments.values()
        parts = ((x.shape, x.dtype) if isinstance(x, jax.Array) else repr(x) for x in values)
        key = specialization.target, *parts
        # Without a recording to compare, only the same specialization is sure to be the same.
        is_recorded = not specialization.has_out_shape
        same = specialization.program if is_recorded else weakref.ref(specialization)
        if _compiled.setdefault(function, {}).setdefault(key, same) == same:
            return function
    return _without_cache(function)


def _without_cache(function: types.FunctionType) -> Callable[..., Any]:
    copy = types.FunctionType(function.__code__, function.__globals__, closure=function.__closure__)
    copy.__name__, copy.__defaults__ = function.__name__, function.__defaults__
    copy.__kwdefaults__, copy.__annotations__ = function.__kwdefaults__, function.__annotations__
    return copy
