"""Walks a jaxpr: to find what cannot compile, and to apply each equation's rule."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal
from jax.interpreters import partial_eval

from jax_nki.codegen.graph import Array, Graph, building, graph, ops
from jax_nki.codegen.graph.shapes import Shape
from jax_nki.codegen.lower import limits, narrowing
from jax_nki.codegen.lower.builders import arrays, matrices
from jax_nki.codegen.lower.chunking import Operand, defer, materialize
from jax_nki.codegen.lower.parameters import KNOWN_PARAMETERS, unknown_parameter
from jax_nki.codegen.lower.registry import DTYPES, NARROWED, RULES, dtype_of
from jax_nki.codegen.lower.rules.calls import PLAIN_CALLS
from jax_nki.codegen.lower.rules.lines import line_near, line_of
from jax_nki.codegen.lower.rules.updates import update_if
from jax_nki.ir.chips import Target
from jax_nki.ir.dtypes import DType
from jax_nki.ir.errors import KernelError, Location

Expand = Callable[[JaxprEqn], ClosedJaxpr | None]

_DRAW_FIRST = "draw the random numbers beforehand, and index them"
_REMEDIES = {
    "psum pmax pmin psum_invariant all_gather reduce_scatter": (
        "leave out axis_index_groups, and give each group a mesh axis of its own"
    ),
    "ppermute all_to_all": "use jax_nki's ring operations, such as jax_nki.ring_permute",
    "random_bits random_split random_fold_in random_seed random_wrap threefry2x32": _DRAW_FIRST,
    "debug_callback debug_print": (
        "jax.debug.print and jax.debug.callback work under simulate(), but the chip cannot call "
        "the host, so remove them for Neuron"
    ),
    "pure_callback io_callback": "the chip cannot call the host, so return the values instead",
}
_GENERAL_REMEDY = (
    "compute it outside the loop or branch, write it with the operations in "
    "docs/supported-operations.md, or call a jax_nki.kernel that does it"
)


def _live_equations(jaxpr: Any, used: Sequence[bool] | None = None) -> Sequence[JaxprEqn]:
    """The equations of an open or closed jaxpr that its results depend on."""
    jaxpr = getattr(jaxpr, "jaxpr", jaxpr)
    used = [True] * len(jaxpr.outvars) if used is None else used
    return partial_eval.dce_jaxpr(jaxpr, used, instantiate=True)[0].eqns


def unsupported(jaxpr: ClosedJaxpr, expand: Expand, target: Target) -> list[KernelError]:
    """An error for each operation that cannot compile, with its line and a remedy."""
    problems = dict.fromkeys(_problems(jaxpr, expand, None))
    errors = [
        KernelError(problem, location=location or line_near(jaxpr.jaxpr))
        for problem, location in problems
        if problem
    ]
    if problems and not errors:
        try:
            translate(jaxpr, expand, target)
        except KernelError as error:
            error.location = error.location or line_near(jaxpr.jaxpr)
            return [error]
    return errors


def _problems(
    jaxpr: Any, expand: Expand, caller: Callable[[], Location | None] | None
) -> Iterator[tuple[str | None, Location | None]]:
    """A problem of None is a 64-bit value, on which only translating can decide."""
    for equation in _live_equations(jaxpr):
        locate = functools.partial(_located, equation, caller)
        rule, name = RULES.get(equation.primitive.name), equation.primitive.name
        inner: Sequence[Any] = ()
        unknown = None
        if (rule or name in KNOWN_PARAMETERS) and not name.startswith("nki_"):
            unknown = unknown_parameter(name, equation.params)
        if unknown:
            problem: str | None = unknown
        elif rule is None:
            expansion = expand(equation)
            inner = () if expansion is None else [expansion]
            remedies = (remedy for names, remedy in _REMEDIES.items() if name in names.split())
            problem = None if inner else f"{name} has no rule; {next(remedies, _GENERAL_REMEDY)}"
        else:
            inner = rule.inner(equation) if rule.inner else ()
            problem = rule.unsupported_reason(equation) if rule.unsupported_reason else None
            problem = problem or limits.size_problem(equation)
        found = [each for part in inner for each in _problems(part, expand, locate)]
        if not any(each for each, _ in found) and (problem := problem or _dtype_problem(equation)):
            found = [(_refusal(equation, problem), locate())]
        yield from found
        if narrowing.has_wide_values(equation):
            yield None, None


def _refusal(equation: JaxprEqn, problem: str) -> str:
    return f"cannot compile {equation.primitive.name} for the chip: {problem}"


def _located(equation: JaxprEqn, caller: Callable[[], Location | None] | None) -> Location | None:
    return line_of(equation) or (caller and caller())


def _dtype_problem(equation: JaxprEqn) -> str | None:
    for variable in (*equation.invars, *equation.outvars):
        dtype = getattr(variable.aval, "dtype", None)
        # A literal or a tangent of no type is never computed.
        if dtype is None or not (dtype.name in DTYPES | NARROWED or dtype == jax.dtypes.float0):
            is_key = dtype is not None and jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key)
            remedy = _DRAW_FIRST if is_key else f"cast that to one of {', '.join(DTYPES)}"
            return f"it works on {variable.aval.str_short()}; {remedy}"
    return None


@dataclasses.dataclass(frozen=True)
class Translator:
    """Adds jaxprs to the graph.

    Attributes:
      active: Within a predicated branch, a scalar that says whether it is the one taken.
      updates: The results of the updates that must change nothing unless it is.
    """

    expand: Expand
    active: Array | None = None
    updates: frozenset[Any] = frozenset()

    def inline(self, jaxpr: Any, operands: Sequence[Array]) -> list[Array]:
        """The results of an open or closed jaxpr."""
        return list(map(materialize, self.staged(jaxpr, operands)))

    def staged(self, jaxpr: Any, operands: Sequence[Operand]) -> list[Operand]:
        """The same, of which some may have been put off."""
        inner = getattr(jaxpr, "jaxpr", jaxpr)
        known = dict(zip(inner.invars, operands, strict=True))
        constants = dict(zip(inner.constvars, getattr(jaxpr, "consts", ()), strict=True))

        def read(atom: Any) -> Operand:
            if isinstance(atom, Literal):
                return _constant(atom.val, atom.aval)
            return known[atom] if atom in known else _constant(constants[atom], atom.aval)

        caller = graph().location
        for equation in _live_equations(inner):
            graph().location = line_of(equation) or caller
            results = self._apply(equation, [read(atom) for atom in equation.invars])
            known.update(zip(equation.outvars, results, strict=True))
        graph().location = caller
        return [read(atom) for atom in inner.outvars]

    def _apply(self, equation: JaxprEqn, given: list[Operand]) -> Sequence[Operand]:
        avals = [variable.aval for variable in equation.outvars]
        if all(map(_is_void, avals)) and not equation.effects:
            return [_constant(0, aval) for aval in avals]
        rule = RULES.get(equation.primitive.name)
        if rule and equation.primitive.name in PLAIN_CALLS.split():
            return rule.apply(LoweringContext(equation, self), *given)
        is_narrow = not narrowing.has_wide_values(equation)  # Otherwise its bounds are needed now.
        if is_narrow and avals and (later := defer(equation, given, self._part)):
            return [later]
        operands = list(map(materialize, given))
        if not is_narrow and (problem := narrowing.unsupported_reason(equation, operands)):
            raise KernelError(_refusal(equation, problem), location=graph().location)
        if self.active is not None and not self.updates.isdisjoint(equation.outvars):
            types = [jax.ShapeDtypeStruct((), np.bool_), *(each.aval for each in equation.invars)]
            conditional = jax.make_jaxpr(functools.partial(update_if, equation))(*types)
            return self.inline(conditional, [self.active, *operands])
        if rule is None:
            return self.inline(self.expand(equation), operands)
        results = rule.apply(LoweringContext(equation, self), *operands)
        return results if equation.primitive.multiple_results else [results]

    def _part(self, equation: JaxprEqn, shape: Shape, operands: Sequence[Array]) -> Array:
        return RULES[equation.primitive.name].apply(
            LoweringContext(equation, self, shape), *operands
        )


class LoweringContext(NamedTuple):
    """What a rule knows besides its operands.

    Attributes:
      part: The result's shape, if the operands are slices of the equation's.
    """

    equation: JaxprEqn
    translator: Translator
    part: Shape | None = None

    @property
    def params(self) -> Any:
        return self.equation.params

    @property
    def result(self) -> Any:
        """The type of the first result."""
        return self.equation.outvars[0].aval

    @property
    def shape(self) -> tuple[int, ...]:
        return self.result.shape if self.part is None else self.part

    @property
    def dtype(self) -> DType:
        return dtype_of(self.result)


def _is_void(aval: Any) -> bool:
    return not aval.size or aval.dtype == jax.dtypes.float0


def _constant(value: Any, aval: Any) -> Array:
    if _is_void(aval):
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


def translate(jaxpr: ClosedJaxpr, expand: Expand, target: Target) -> Graph:
    """The graph of a jaxpr in which `unsupported` finds nothing."""
    for aval in filter(narrowing.is_wide, (*jaxpr.in_avals, *jaxpr.out_avals)):
        problem = f"cannot compile an operand or a result for the chip: {narrowing.problem(aval)}"
        raise KernelError(problem, location=line_near(jaxpr.jaxpr))
    with building(target) as built:
        inputs = []
        for position, aval in enumerate(jaxpr.in_avals):
            bounds = (0, 1) if aval.dtype == np.bool_ else None
            node = built.add(ops.Input(position), (), (1, aval.size), dtype_of(aval), bounds)
            inputs.append(arrays.stored(aval.shape, node))
        results = Translator(expand).inline(jaxpr, inputs)
        built.outputs = [matrices.flat(arrays.in_order(result)) for result in results]
    first_line = next((node.location for node in built.top.nodes if node.location), None)
    for node in built.top.nodes:  # Loading an input is part of the user's loop.
        node.location = node.location or first_line
    return built
