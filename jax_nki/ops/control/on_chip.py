"""`on_chip`: turns the `lax` loops and branches in a function into ours."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import ShapedArray
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Primitive, jaxprs_in_params, primitives

from jax_nki import codegen, compat
from jax_nki.ir.errors import KernelError, Location
from jax_nki.jaxpr import lanes
from jax_nki.jaxpr.calls import CUSTOM_CALLS, all_equations
from jax_nki.jaxpr.control_flow import cond_p, loop_p, switch, while_loop_arguments
from jax_nki.jaxpr.interpreter import Interpreter
from jax_nki.jaxpr.masks import compress, merge_by_mask
from jax_nki.jaxpr.source_info import SourceLine, current_line, line_of
from jax_nki.jaxpr.tracing import (
    Arrays,
    FlatFunction,
    cached_on_jaxpr,
    trace,
    trace_replacement,
    types_of,
)
from jax_nki.modes import Mode, current_mode
from jax_nki.ops.control import fingerprints, lockstep
from jax_nki.ops.control.analysis import runs_in_python
from jax_nki.ops.control.api import as_max_steps, bind_while_loop
from jax_nki.ops.control.eager import run_compiled
from jax_nki.ops.control.hidden_loops import (
    bind_hidden,
    hides_control_flow,
    is_dynamic_control_flow,
)

_REWRITTEN = frozenset({"while", "cond", *CUSTOM_CALLS})

# The interpreter that will convert what is being traced. A user context is part of jit's cache key.
_tracing_for = jax.make_user_context(None)


def on_chip(fun: Callable[..., Any], *, max_steps: int | None = None) -> Callable[..., Any]:
    """`fun`, with every data-dependent `lax` loop and branch in it run on the chip.

    >>> import jax, jax_nki
    >>> def power(x, n):
    ...     return jax.lax.fori_loop(0, n, lambda i, product: product * x, 1.0)
    >>> float(jax.jit(jax.grad(jax_nki.on_chip(power, max_steps=8)))(2.0, 3))
    12.0

    Each `lax.while_loop`, `lax.fori_loop` with a traced bound, `lax.cond` and `lax.switch` becomes
    `jax_nki.while_loop` or `jax_nki.cond`: inside `jit`, `scan`, `remat`, `shard_map` and
    `custom_linear_solve` too, and in the functions given to `custom_jvp`, `custom_vjp` and
    `custom_vmap`. So does one that is hidden in the lowering of a primitive, such as
    `jax.random.gamma`. Static loops stay as they are. Shapes, dtypes and precision are `fun`'s, and
    every transformation applies.

    Args:
      fun: A JAX function. Its array arguments are traced, and the rest are passed as they are.
      max_steps: As for `while_loop`, for each loop that has none of its own.
    """
    if not callable(fun):
        raise TypeError(f"on_chip: fun is {fun!r}; pass a function")
    max_steps = as_max_steps("on_chip", max_steps)

    @functools.wraps(fun)
    def wrapped(*args: object, **kwargs: object) -> Any:
        leaves, tree = jax.tree.flatten((args, kwargs))
        is_array = [isinstance(leaf, jax.Array | np.ndarray | np.generic) for leaf in leaves]

        def of_arrays(*arrays: Array) -> Any:
            args, kwargs = jax.tree.unflatten(tree, merge_by_mask(is_array, arrays, leaves))
            return fun(*args, **kwargs)

        arrays = compress(is_array, leaves)
        interpreter = OnChipInterpreter(max_steps, current_mode())
        with interpreter.tracing():
            if runs_in_python(*arrays):
                return fun(*args, **kwargs)  # Its loops run in Python, as ours would.
            jaxpr, shape = jax.make_jaxpr(of_arrays, return_shape=True)(*arrays)
        mode = _noting_unsupported(interpreter.mode, jaxpr.jaxpr)
        results = OnChipInterpreter(max_steps, mode).evaluate(jaxpr, *arrays)
        return jax.tree.unflatten(jax.tree.structure(shape), results)

    return wrapped


def _outermost_control_flow(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    for equation in jaxpr.eqns:
        if is_dynamic_control_flow(equation) or equation.primitive in (loop_p, cond_p):
            yield equation
        elif equation.primitive.name != "shard_map":  # Its body can be checked only on its mesh.
            for inner in jaxprs_in_params(equation.params):
                yield from _outermost_control_flow(inner)


def _noting_unsupported(mode: Mode, jaxpr: Jaxpr) -> Mode:
    """Finds what is unsupported in all the loops, since lowering stops at the first that fails."""
    equations = list(_outermost_control_flow(jaxpr)) if mode.simulate or mode.chip else []
    if len(equations) < 2:
        return mode
    errors = []
    for equation in equations:
        alone = trace_replacement(equation, lambda *xs, each=equation: compat.bind(each, xs))
        errors += codegen.unsupported(alone)
    return dataclasses.replace(mode, unsupported=tuple((e.problem, e.location) for e in errors))


@dataclasses.dataclass(frozen=True)
class OnChipInterpreter(Interpreter):
    """Evaluates a jaxpr with our loops and branches in the place of `lax`'s."""

    max_steps: int | None
    mode: Mode

    def tracing(self) -> contextlib.AbstractContextManager[object]:
        """Returns the context in which to trace the user's code for this interpreter."""
        compat.patch_batching_rule(primitives.while_p, _batch_before_jax)
        compat.patch_batching_rule(primitives.cond_p, _batch_before_jax)
        return _tracing_for(self)

    def trace(self, function: FlatFunction, types: Sequence[ShapedArray]) -> ClosedJaxpr:
        with self.tracing():
            return trace(function, types)

    def batch(
        self,
        name: str,
        axis: lanes.AxisData,
        operands: Sequence[Array],
        dims: lanes.Dims,
        params: dict[str, Any],
    ) -> lanes.Batched:
        """Batches a `lax` loop or branch by converting it first, and then batching ours."""
        operands, mapped = lanes.move_lanes_first(operands, dims)
        outputs: list[bool] = []

        def lane(*args: Array) -> Sequence[Array]:
            return self._convert(name, args, params)

        def record_batched(*args: Array) -> Arrays:
            outputs[:] = lanes.batched_outputs(trace(lane, types_of(args)), mapped, axis)
            return []

        with self.mode.restored():
            trace(lanes.vmap_lanes(record_batched, axis, mapped), types_of(operands))
            results = lanes.vmap_lanes(lane, axis, mapped, outputs)(*operands)
        return results, lanes.leading_dims(outputs)

    def apply(self, equation: JaxprEqn, operands: Arrays) -> Sequence[Array]:
        is_eager = operands and not any(isinstance(each, jax.core.Tracer) for each in operands)
        if equation.primitive.name == "scan" and is_eager:  # JAX would compile each new trace.
            key = self, fingerprints.of_equation(equation)
            return run_compiled(key, lambda *args: self.apply(equation, list(args)), operands)
        name, params = equation.primitive.name, equation.params
        with self.mode.restored():
            if is_dynamic_control_flow(equation):
                return self._convert(name, operands, params)
            if hides_control_flow(equation):
                return bind_hidden(self, self.mode, equation, operands)
            if not self.axes and not any(map(self._changes, all_equations([equation]))):
                return compat.bind(equation, operands)
            if self._lacks_max_steps(equation):
                equation = equation.replace(params=params | {"max_steps": self.max_steps})
            return super().apply(equation, operands)

    def retrace(self, jaxpr: Jaxpr | ClosedJaxpr) -> Jaxpr | ClosedJaxpr:
        # Returning the same jaxpr each time lets JAX reuse a jitted function's compilation.
        has_lines = all((line := line_of(each)) and line.is_users for each in jaxpr.eqns)
        return _retrace_once(jaxpr, self, None if has_lines else current_line())

    def _changes(self, equation: JaxprEqn) -> bool:
        is_rewritten = equation.primitive.name in _REWRITTEN or hides_control_flow(equation)
        return is_rewritten or self._lacks_max_steps(equation)

    def _lacks_max_steps(self, equation: JaxprEqn) -> bool:
        is_loop = equation.primitive is loop_p
        return is_loop and equation.params["max_steps"] is None and self.max_steps is not None

    def _convert(self, name: str, operands: Sequence[Array], params: dict[str, Any]) -> Arrays:
        if problem := compat.unknown_parameter(name, params):
            raise KernelError(problem, "on_chip", Location(*current_line()))
        if name == "while":
            arguments = while_loop_arguments(self.evaluate, operands, params)
            return bind_while_loop(*arguments, self.max_steps)
        index, *operands = operands
        lockstep.refuse_divergence("cond", "pred", jax.typeof(index), params["branches"])
        functions = [self.function(branch) for branch in params["branches"]]
        return switch(jnp.asarray(index, jnp.int32), functions, operands, self.mode)


@cached_on_jaxpr
def _retrace_once(
    jaxpr: Jaxpr | ClosedJaxpr, interpreter: Interpreter, _line: SourceLine | None
) -> Jaxpr | ClosedJaxpr:
    """`_line` is only a key: a library's equations inherit the line of each call of it."""
    return Interpreter.retrace(interpreter, jaxpr)


def _batch_before_jax(
    primitive: Primitive, axis: lanes.AxisData, operands: Arrays, dims: lanes.Dims, **params: Any
) -> lanes.Batched | None:
    """Converts a `lax` loop or branch before JAX batches it, but only while `on_chip` is tracing.

    JAX's batched form does not say which operands are shared or which steps a lane skips. Those
    steps could then put NaN in a shared weight's gradient, or keep an inner loop going for ever.
    """
    interpreter = _tracing_for.value
    if interpreter is None or params.get("branches_platforms") is not None:
        return None
    return interpreter.batch(primitive.name, axis, operands, dims, params)
