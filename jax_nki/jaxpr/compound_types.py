"""Removes random keys and complex numbers, which the chip lacks, in favour of their parts.

A key's one part is its words, and a complex number's parts are two floats. First every operation on
such values is decomposed into one on parts, between conversions. Then the conversions cancel.
"""

import functools
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import ShapedArray
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal, Var

from jax_nki import compat
from jax_nki.jaxpr.control_flow import LoopParams, loop_p, switch
from jax_nki.jaxpr.inlining import inline_calls, map_bodies
from jax_nki.jaxpr.masks import split
from jax_nki.jaxpr.tracing import Arrays, Atom, avals_of, evaluate, trace

_JOINS = ("complex", "random_wrap")
_PART_TAKEN = {"real": 0, "imag": 1, "random_unwrap": 0}
CONVERSIONS = (*_JOINS, *_PART_TAKEN)


def is_key(aval: object) -> bool:
    return isinstance(aval, ShapedArray) and jax.dtypes.issubdtype(aval.dtype, jax.dtypes.prng_key)


def is_complex(aval: object) -> bool:
    return isinstance(aval, ShapedArray) and getattr(aval.dtype, "kind", None) == "c"


def is_compound(aval: object) -> bool:
    return is_complex(aval) or is_key(aval)


def to_parts(values: Iterable[Array]) -> Arrays:
    """Replaces each compound value by its parts."""

    def parts(x: Array) -> Arrays:
        if is_complex(jax.typeof(x)):
            return [lax.real(x), lax.imag(x)]
        return [jax.random.key_data(x) if is_key(jax.typeof(x)) else x]

    return [part for x in values for part in parts(x)]


def from_parts(types: Iterable[ShapedArray], parts: Iterable[Array]) -> Arrays:
    """Undoes `to_parts`."""
    remaining = iter(parts)

    def whole(aval: ShapedArray) -> Array:
        if is_complex(aval):
            return lax.complex(next(remaining), next(remaining))
        return (
            compat.wrap_key_data(next(remaining), aval.dtype) if is_key(aval) else next(remaining)
        )

    return list(map(whole, types))


def part_types(types: Sequence[ShapedArray]) -> list[ShapedArray]:
    if not any(map(is_compound, types)):
        return list(types)
    return list(trace(lambda *values: to_parts(values), types).out_avals)


def control_flow_on_parts(equation: JaxprEqn, *operands: Array) -> Arrays:
    """Decomposes a `loop_p` or a `cond_p` into one whose operands and results are all parts."""

    def run(jaxpr: ClosedJaxpr, *parts: Array) -> Arrays:
        return evaluate(jaxpr, *from_parts(jaxpr.in_avals, parts))

    types = avals_of(equation.outvars)
    if equation.primitive is not loop_p:
        branches = [
            lambda *xs, each=each: to_parts(run(each, *xs)) for each in equation.params["branches"]
        ]
        return from_parts(types, switch(operands[0], branches, to_parts(operands[1:]), None))
    loop = LoopParams(**equation.params)

    def body(k: Array, consts: Arrays, carry: Arrays, x: Arrays) -> Sequence[Arrays]:
        return list(map(to_parts, split(run(loop.body, k, *consts, *carry, *x), loop.num_carry)))

    def cond(consts: Arrays, carry: Arrays) -> Array:
        assert loop.cond is not None
        return run(loop.cond, *consts, *carry)[0]

    (count,), *groups = map(to_parts, loop.split_operands(operands))
    return from_parts(
        types, (x for group in loop.run_with(body, cond, count, *groups) for x in group)
    )


def cancel_conversions(jaxpr: ClosedJaxpr) -> ClosedJaxpr:
    """The pass that takes each part straight from where its compound value was put together."""
    return inline_calls(_cancelled(jaxpr))


@functools.lru_cache(maxsize=256)
def _broadcast(part: ShapedArray, shape: tuple[int, ...]) -> ClosedJaxpr:
    """`lax.complex` broadcasts its operands, so a part may be smaller than the whole."""
    if part.shape == shape:
        return trace(lambda x: [lax.copy_p.bind(x)], [part])
    return trace(lambda x: [lax.broadcast_in_dim(x, shape, range(x.ndim))], [part])


def _cancelled(jaxpr: ClosedJaxpr) -> ClosedJaxpr:
    parts: dict[Var, Sequence[Atom]] = {}

    def parts_of(atom: Atom) -> Sequence[Atom]:
        if not isinstance(atom, Literal):
            return parts.get(atom, ())
        (aval,) = avals_of([atom])
        if is_key(aval):
            with jax.ensure_compile_time_eval():
                values: list[Any] = to_parts([jnp.asarray(atom.val)])
        else:  # With NumPy, since JAX cannot compute eagerly inside a `shard_map`.
            number = np.asarray(atom.val, aval.dtype)
            values = [number.real.copy(), number.imag.copy()]
        return list(map(Literal, values, part_types([aval])))

    def rewritten(equation: JaxprEqn) -> JaxprEqn:
        name, results = equation.primitive.name, equation.outvars
        if name in _JOINS:
            parts[results[0]] = equation.invars
        elif name == "copy" and is_compound(results[0].aval):
            parts[results[0]] = parts_of(equation.invars[0])
        elif name in _PART_TAKEN and (known := parts_of(equation.invars[0])):
            part, (aval,) = known[_PART_TAKEN[name]], avals_of(results)
            (like,) = _broadcast(avals_of([part])[0], aval.shape).eqns
            return equation.replace([part], primitive=like.primitive, params=like.params)
        return map_bodies(equation, _cancelled)

    return ClosedJaxpr(jaxpr.jaxpr.replace(eqns=list(map(rewritten, jaxpr.eqns))), jaxpr.consts)
