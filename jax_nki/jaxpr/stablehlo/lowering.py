"""Lowers one equation for Neuron, and reads the result back as a jaxpr.

Most lowering rules only trace more JAX code. Each primitive in that code is lowered to a
placeholder, which reads back as the same primitive. So a `scan` is still a `scan`, and a callback
needs no support from the platform. Only what the one rule emits itself is really StableHLO.
"""

import functools
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import jax
from jax import Array
from jax.core import ShapedArray
from jax.extend import source_info_util
from jax.extend.core import ClosedJaxpr, JaxprEqn, Primitive, Var, new_jaxpr_eqn, no_effects
from jax.extend.mlir import ir, passmanager
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import mlir

from jax_nki import compat
from jax_nki.jaxpr.compound_types import is_key, part_types
from jax_nki.jaxpr.interpreter import Interpreter
from jax_nki.jaxpr.layouts import unsharded_type
from jax_nki.jaxpr.source_info import no_line
from jax_nki.jaxpr.stablehlo.reader import Reader, UnreadableError
from jax_nki.jaxpr.tracing import Arrays, avals_of, numpy_promotion, trace, types_of
from jax_nki.jaxpr.varying import vary, varying_axes

_PLACEHOLDER = "jax_nki.primitive"
_CONTROL_FLOW = ("stablehlo.while", "stablehlo.case", "stablehlo.if")
_LEGALIZE = "builtin.module(func.func(chlo-legalize-to-stablehlo))"

# The module makes its own operands and keeps its results, since `jit` would refuse some types.
_operands_p, _results_p = compat.LowLevelPrimitive("operands"), compat.LowLevelPrimitive("results")
_operands_p.def_abstract_eval(lambda *, types: types)
_results_p.def_abstract_eval(lambda *_: [ShapedArray((), bool)])
_BOUNDARY = (_operands_p, _results_p)
stablehlo.register_stablehlo_passes()


class Expansion(NamedTuple):
    """What an equation's lowering for Neuron does.

    Attributes:
      jaxpr: It takes the equation's operands. It is None if the equation has no such lowering, or
        if that could not be read.
      unreadable: The operation that could not be read, if there is one.
      equations: The JAX operations that the lowering uses.
      has_control_flow: Whether it also has a StableHLO loop or branch of its own.
    """

    jaxpr: ClosedJaxpr | None = None
    unreadable: str | None = None
    equations: Sequence[JaxprEqn] = ()
    has_control_flow: bool = False


def expand(equation: JaxprEqn) -> Expansion:
    """Lowers an equation, or finds that an equal one has been."""
    types = tuple(avals_of(equation.invars))
    if not all(isinstance(aval, ShapedArray) for aval in (*types, *avals_of(equation.outvars))):
        return Expansion()
    params = tuple(equation.params.items())
    types = tuple(map(unsharded_type, types))  # What is read back would have no shardings.
    return _expand(equation.primitive, params, types, equation.ctx, jax.enable_x64.value)


@functools.lru_cache(maxsize=1024)
def _expand(
    primitive: Primitive,
    params: tuple[tuple[str, Hashable], ...],
    types: tuple[ShapedArray, ...],
    context: Any,
    _is_x64: bool,
) -> Expansion:
    target = _equation(primitive, dict(params), types, ())
    # An expansion is shared, so it must take its source line from each equation that it replaces.
    with context.manager, source_info_util.user_context(no_line()), numpy_promotion():
        try:
            module, equations = _lower(target, types)
        except Exception:  # Anyone's rule may raise anything. Lowering for Neuron would show it.
            return Expansion()
        text, called = str(module), [each for each in equations if each.primitive not in _BOUNDARY]
        found = Expansion(None, None, called, any(name in text for name in _CONTROL_FLOW))
        try:
            jaxpr = trace(functools.partial(_read, module, equations), types)
        except UnreadableError as error:
            return found._replace(unreadable=str(error))
    for each in jaxpr.eqns:  # If it reads back as itself, expanding would never end.
        if each.primitive is primitive and tuple(avals_of(each.invars)) == types:
            return found
    return found._replace(jaxpr=jaxpr)


def _equation(
    primitive: Primitive, params: dict[str, Any], inputs: Sequence[Any], outputs: Sequence[Any]
) -> JaxprEqn:
    variables = (list(map(Var, types)) for types in (inputs, outputs))
    return new_jaxpr_eqn(*variables, primitive, params, no_effects)  # type: ignore[call-arg]


def _lower(target: JaxprEqn, types: Sequence[ShapedArray]) -> tuple[ir.Module, list[JaxprEqn]]:
    """Returns the module, and the equation that each numbered placeholder in it stands for."""
    equations: list[JaxprEqn] = []

    def placeholder(ctx: mlir.LoweringRuleContext, *operands: ir.Value, **params: Any) -> Any:
        assert ctx.primitive is not None
        number = ir.StringAttr.get(str(len(equations)))
        equations.append(_equation(ctx.primitive, params, ctx.avals_in, ctx.avals_out))
        ctx.set_tokens_out(ctx.tokens_in)
        results = [_tensor_type(aval) for aval in ctx.avals_out]
        return stablehlo.CustomCallOp(
            results, operands, _PLACEHOLDER, backend_config=number
        ).results

    def run() -> Arrays:
        return _results_p.bind(*compat.bind(target, _operands_p.bind(types=types)))

    others = {*compat.all_primitives(), *_BOUNDARY} - {target.primitive}
    module = compat.lower_with_rules(run, dict.fromkeys(others, placeholder))
    with module.context:  # This writes the special functions in terms of simple ones.
        passmanager.PassManager.parse(_LEGALIZE).run(module.operation)
    return module, equations


def _tensor_type(aval: ShapedArray) -> ir.Type:
    (stored,) = part_types([aval]) if is_key(aval) else [aval]
    return ir.RankedTensorType.get(stored.shape, mlir.dtype_to_ir_type(stored.dtype))


def _as_tensor(x: Array) -> Array:
    return jax.random.key_data(x) if is_key(jax.typeof(x)) else x


def _as_type(tensor: Array, aval: ShapedArray) -> Array:
    tensor = vary(tensor, varying_axes(aval))
    return compat.wrap_key_data(tensor, aval.dtype) if is_key(aval) else tensor


def _read(module: ir.Module, equations: Sequence[JaxprEqn], *operands: Array) -> Arrays:
    results: Arrays = []

    def call(op: ir.OpView, tensors: Arrays) -> Arrays:
        equation = equations[int(op.attributes["backend_config"].value)]  # type: ignore[attr-defined]
        if equation.primitive is _operands_p:
            return list(map(_as_tensor, operands))
        values = list(map(_as_type, tensors, avals_of(equation.invars)))
        if equation.primitive is _results_p:
            results.extend(values)
            return [jax.numpy.zeros((), bool)]
        actual, traced = (
            list(map(varying_axes, each)) for each in (types_of(values), avals_of(equation.invars))
        )
        if actual == traced:
            return list(map(_as_tensor, compat.bind(equation, values)))
        # A rule may trace its code with types that have forgotten what varies on a mesh.
        retyper = Interpreter(axes=frozenset().union(*actual))
        return list(map(_as_tensor, retyper.apply(equation, list(map(retyper.retype, values)))))

    with module.context:
        Reader(module, {_PLACEHOLDER: call}).run_main()
    return results
