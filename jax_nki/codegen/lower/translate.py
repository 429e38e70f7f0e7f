"""Translates a flat jaxpr into the graph, by applying each equation's rule in turn."""

from collections.abc import Sequence

import jax
import numpy as np
from jax.core import ShapedArray
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal

from jax_nki.codegen.graph import Array, Graph, building, graph, ops
from jax_nki.codegen.lower import errors, narrowing
from jax_nki.codegen.lower.builders import arrays, cores, matrices, relayout
from jax_nki.codegen.lower.chunking import Operand, defer, materialize
from jax_nki.codegen.lower.registry import RULES, LoweringContext, dtype_of
from jax_nki.ir.chips import Target
from jax_nki.ir.errors import KernelError
from jax_nki.jaxpr.tracing import Atom, avals_of


def translate(jaxpr: ClosedJaxpr, target: Target, *, is_crowded: bool = False) -> Graph:
    """Builds the graph of a jaxpr that has been through the jaxpr passes of `pipeline.py`."""
    for aval in filter(narrowing.is_wide, (*jaxpr.in_avals, *jaxpr.out_avals)):
        problem = narrowing.problem(aval)
        raise KernelError(f"cannot compile an operand or a result for the chip: {problem}")
    with building(target, is_crowded) as built:
        inputs = []
        for position, aval in enumerate(jaxpr.in_avals):
            bounds = (0, 1) if aval.dtype == np.bool_ else None
            node = built.add(ops.Input(position), (), (1, aval.size), dtype_of(aval), bounds)
            inputs.append(arrays.stored(aval.shape, node))
        results = translate_body(jaxpr, inputs)
        built.outputs = [matrices.for_storing(relayout.in_order(result)) for result in results]
    if target.lnc > 1:
        cores.drop_needless_agreements(built.top)
    first_line = next((node.location for node in built.top.nodes if node.location), None)
    for node in built.top.nodes:  # Loading an input is part of the user's loop.
        node.location = node.location or first_line
    return built


def translate_body(jaxpr: ClosedJaxpr, operands: Sequence[Array]) -> list[Array]:
    """Adds a jaxpr's equations to the graph that is being built, and returns its results."""
    values: dict[Atom, Operand] = dict(zip(jaxpr.jaxpr.invars, operands, strict=True))

    def read(atom: Atom) -> Operand:
        return _constant(atom.val, *avals_of([atom])) if isinstance(atom, Literal) else values[atom]

    caller = graph().location
    for equation in jaxpr.eqns:
        graph().location = errors.location_of(equation) or caller
        results = _apply(equation, [read(atom) for atom in equation.invars])
        values.update(zip(equation.outvars, results, strict=True))
    graph().location = caller
    return [materialize(x) for x in [*map(read, jaxpr.jaxpr.outvars)]]


def _has_no_data(aval: ShapedArray) -> bool:
    return not aval.size or aval.dtype == jax.dtypes.float0


def _constant(value: jax.typing.ArrayLike, aval: ShapedArray) -> Array:
    """Makes a constant. If all its elements have the same bits, it takes no memory."""
    if _has_no_data(aval):
        return arrays.full(aval.shape, 0, dtype_of(aval))
    dtype, data = dtype_of(aval), np.asarray(value).astype(aval.dtype)
    if narrowing.is_wide(aval):
        if not narrowing.can_hold(data):
            problem = f"cannot compile a constant for the chip: {narrowing.problem(aval)}"
            raise KernelError(problem, location=graph().location)
        with np.errstate(over="ignore"):
            data = data.astype(dtype.storage)
    data = data.view(dtype.storage).reshape(-1)
    bits = data.view(f"u{dtype.itemsize}")
    if data.size == 1 or (bits == bits[0]).all():
        return arrays.full(aval.shape, data[0].item(), dtype)
    bounds = (int(data.min()), int(data.max())) if dtype.is_integer else None
    node = graph().add(ops.Constant(data.tobytes()), (), (1, data.size), dtype, bounds)
    return arrays.stored(aval.shape, node)


def _apply(equation: JaxprEqn, given: list[Operand]) -> Sequence[Operand]:
    avals = avals_of(equation.outvars)
    if all(map(_has_no_data, avals)) and not equation.effects:
        return [_constant(0, aval) for aval in avals]
    is_wide = narrowing.has_wide_values(equation)  # Then its operands' bounds are needed at once.
    if not is_wide and avals and (deferred := defer(equation, given)):
        return [deferred]
    operands = list(map(materialize, given))
    if is_wide and (problem := narrowing.unsupported_reason(equation, operands)):
        raise errors.cannot_compile(equation, problem)
    results = RULES[equation.primitive.name].apply(LoweringContext(equation), *operands)
    return results if equation.primitive.multiple_results else [results]
