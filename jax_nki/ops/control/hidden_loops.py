"""`hidden_p`: someone else's primitive, whose lowering has a loop or a branch for `on_chip`.

Replacing the primitive by its lowering at once would lose its derivatives. So it is wrapped. Each
rule of the wrapper applies the primitive's own rule, and has `on_chip` interpret what that traces.
"""

import functools
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
from jax import Array
from jax.core import ShapedArray
from jax.extend.core import ClosedJaxpr, Effect, JaxprEqn, Primitive
from jax.interpreters import ad, batching, mlir

from jax_nki import codegen, compat
from jax_nki.ir.errors import KernelError, KernelWarning, Location
from jax_nki.jaxpr import lanes
from jax_nki.jaxpr.calls import CallPrimitive, all_equations
from jax_nki.jaxpr.compound_types import CONVERSIONS
from jax_nki.jaxpr.control_flow import Types
from jax_nki.jaxpr.decompositions.registry import DECOMPOSITIONS
from jax_nki.jaxpr.interpreter import Interpreter
from jax_nki.jaxpr.masks import compress, mask_not, merge_by_mask, split
from jax_nki.jaxpr.source_info import current_line, function_of
from jax_nki.jaxpr.stablehlo.lowering import Expansion, expand
from jax_nki.jaxpr.tracing import Arrays, FlatFunction, avals_of, evaluate, trace, types_of
from jax_nki.modes import Mode
from jax_nki.ops.control.analysis import is_inexact, jvp_of, named_axes
from jax_nki.ops.control.eager import run_primitive
from jax_nki.ops.lowering import register_lowering, runs_kernel


class _Hidden(CallPrimitive):
    def interpret(
        self, equation: JaxprEqn, operands: Arrays, run: Callable[..., Arrays], retypes: bool
    ) -> Sequence[Array]:
        return run(self.callee(equation), *operands)


hidden_p = _Hidden("nki_hidden_loops")


def is_dynamic_control_flow(equation: JaxprEqn) -> bool:
    """Whether this is a `lax` loop or branch, other than the `cond` of `lax.platform_dependent`."""
    name = equation.primitive.name
    return name in ("while", "cond") and equation.params.get("branches_platforms") is None


def hides_control_flow(equation: JaxprEqn) -> bool:
    """Whether a primitive's lowering for Neuron, or its derivative, has a loop or a branch."""
    if not _is_opaque(equation):
        return False
    if _lowers_to_control_flow(equation):
        return True
    types, params = tuple(avals_of(equation.invars)), tuple(equation.params.items())
    return _has_control_flow(_derivative(equation.primitive, params, types))


@functools.lru_cache(maxsize=1024)
def _derivative(
    primitive: Primitive, params: tuple, types: tuple[ShapedArray, ...]
) -> list[JaxprEqn]:
    def call(*operands: Array) -> Arrays:
        return jax.tree.leaves(primitive.bind(*operands, **dict(params)))

    try:
        return jvp_of(trace(call, types), list(map(is_inexact, types))).jaxpr.eqns
    except Exception:  # Anyone's rule may raise anything. Differentiating would show it.
        return []


def _is_opaque(equation: JaxprEqn) -> bool:
    primitive, name = equation.primitive, equation.primitive.name
    is_open = name in (*compat.CALL_PARAMETERS, "shard_map") or isinstance(primitive, CallPrimitive)
    return not (is_open or codegen.has_rule(name) or name in DECOMPOSITIONS or name in CONVERSIONS)


def _lowers_to_control_flow(equation: JaxprEqn) -> bool:
    expansion = expand(equation) if _is_opaque(equation) else Expansion()
    return expansion.has_control_flow or _has_control_flow(expansion.equations)


def _has_control_flow(equations: Iterable[JaxprEqn]) -> bool:
    return any(
        is_dynamic_control_flow(e) or _lowers_to_control_flow(e) for e in all_equations(equations)
    )


def bind_hidden(
    interpreter: Interpreter, mode: Mode, equation: JaxprEqn, operands: Arrays
) -> Arrays:
    jaxpr = trace(lambda *xs: compat.bind(equation, xs), types_of(operands))
    return hidden_p.bind(*operands, jaxpr=jaxpr, interpreter=interpreter, mode=mode)


@hidden_p.def_effectful_abstract_eval
def _abstract_eval(*_: object, jaxpr: ClosedJaxpr, **__: object) -> tuple[Types, frozenset[Effect]]:
    return list(jaxpr.out_avals), frozenset(jaxpr.effects)


def _interpreted(interpreter: Interpreter, function: FlatFunction, args: Sequence[Array]) -> Arrays:
    return interpreter.evaluate(interpreter.trace(function, types_of(args)), *args)


def _jvp(
    primals: Arrays, tangents: Arrays, *, jaxpr: ClosedJaxpr, interpreter: Interpreter, **_: object
) -> tuple[Arrays, Arrays]:
    nonzero = [type(each) is not ad.Zero for each in tangents]
    outputs: list[bool] = []

    def original(*args: Array) -> Arrays:
        jvp = jvp_of(jaxpr, nonzero)
        outputs[:] = jvp.outputs
        return evaluate(jvp.jaxpr, *args)

    found = _interpreted(interpreter, original, [*primals, *compress(nonzero, tangents)])
    results, derivatives = split(found, len(outputs))
    zeros = [ad.Zero(aval.to_tangent_aval()) for aval in types_of(results)]
    return results, merge_by_mask(outputs, derivatives, zeros)


def _transpose(
    cotangents: Arrays, *operands: Any, jaxpr: ClosedJaxpr, interpreter: Interpreter, **_: object
) -> list[Array | None]:
    linear = [ad.is_undefined_primal(each) for each in operands]
    given, known = [type(each) is not ad.Zero for each in cotangents], mask_not(linear)

    def original(*args: Array) -> Arrays:
        fixed, seeds = split(args, sum(known))

        def of_linear(*xs: Array) -> Arrays:
            inputs = merge_by_mask(linear, xs, merge_by_mask(known, fixed))
            return compress(given, evaluate(jaxpr, *inputs))

        return list(jax.linear_transpose(of_linear, *compress(linear, jaxpr.in_avals))(seeds))

    args = compress(known, operands) + compress(given, cotangents)
    return merge_by_mask(linear, _interpreted(interpreter, original, args))


def _batch(
    axis: lanes.AxisData, operands: Arrays, dims: lanes.Dims, **params: Any
) -> lanes.Batched:
    jaxpr = params["jaxpr"]
    operands, mapped = lanes.move_lanes_first(operands, dims)
    if not any(mapped) and axis.name not in named_axes([jaxpr]):
        return hidden_p.bind(*operands, **params), [None] * len(jaxpr.out_avals)
    outputs = lanes.batched_outputs(jaxpr, mapped, axis)
    original = lanes.vmap_lanes(functools.partial(evaluate, jaxpr), axis, mapped, outputs)
    return _interpreted(params["interpreter"], original, operands), lanes.leading_dims(outputs)


def _choose(
    _: mlir.LoweringRuleContext,
    platform: str,
    *,
    jaxpr: ClosedJaxpr,
    interpreter: Interpreter,
    mode: Mode,
) -> FlatFunction:
    (equation,) = jaxpr.eqns
    if not _lowers_to_control_flow(equation):
        return lambda *operands, **_: evaluate(jaxpr, *operands)
    expansion = expand(equation)
    if (expanded := expansion.jaxpr) is not None:
        return lambda *operands, **_: interpreter.evaluate(expanded, *operands)
    problem = (
        f"{function_of(equation) or equation.primitive.name} has a data-dependent loop or branch, "
        "which Neuron would reject, and which cannot be compiled because its lowering uses "
        f"{expansion.unreadable or 'itself'}; write it with lax, or as a jax_nki.kernel"
    )
    if runs_kernel(platform, mode):
        raise KernelError(problem, "on_chip", Location(*current_line()))
    warnings.warn_explicit(
        f"jax_nki.on_chip runs here, but not on the chip: {problem}", KernelWarning, *current_line()
    )
    return lambda *operands, **_: evaluate(jaxpr, *operands)


hidden_p.def_impl(functools.partial(run_primitive, hidden_p))
ad.primitive_jvps[hidden_p] = _jvp
ad.primitive_transposes[hidden_p] = _transpose
batching.fancy_primitive_batchers[hidden_p] = _batch
register_lowering(hidden_p, _choose)
