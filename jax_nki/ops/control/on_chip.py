"""`on_chip`: turns the `lax` loops and branches in a function into ours."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Primitive, primitives
from jax.interpreters import batching

from jax_nki.codegen.lower.parameters import unknown_parameter
from jax_nki.codegen.lower.rules.lines import current_line
from jax_nki.ir.errors import KernelError
from jax_nki.modes import Mode, current_mode
from jax_nki.ops.control import fingerprints, lockstep
from jax_nki.ops.control.api import as_max_steps, staged_while_loop
from jax_nki.ops.control.branch import switch
from jax_nki.ops.control.eager import run_compiled
from jax_nki.ops.control.jaxprs import (
    CALLS_WITH_RULES,
    batched_outputs,
    cached_on_jaxpr,
    equations,
    lanes_first,
    merged,
    over_lanes,
    picked,
    runs_in_python,
    trace,
    types_of,
)
from jax_nki.ops.control.lax_loops import while_parts
from jax_nki.ops.control.primitive import ControlPrimitive
from jax_nki.ops.control.rewriting import Rewriter, bind

_REWRITTEN = frozenset({"while", "cond", *CALLS_WITH_RULES})

# The `OnChip` that will rewrite what is being traced. A user context is part of jit's cache key.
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
    `custom_linear_solve` too, and in `custom_jvp`, `custom_vjp` and `custom_vmap` rules. Static
    loops stay as they are. Shapes, dtypes and precision are `fun`'s, and every transformation
    applies.

    Args:
      fun: A JAX function. Its array arguments are traced, and the rest are passed as they are.
      max_steps: As for `while_loop`, for each loop that has none of its own.
    """
    if not callable(fun):
        raise TypeError(f"on_chip: fun is {fun!r}; pass a function")
    max_steps = as_max_steps("on_chip", max_steps)

    @functools.wraps(fun)
    def rewritten(*args: Any, **kwargs: Any) -> Any:
        leaves, tree = jax.tree.flatten((args, kwargs))
        is_array = [isinstance(leaf, jax.Array | np.ndarray | np.generic) for leaf in leaves]

        def of_arrays(*arrays: Any) -> Any:
            args, kwargs = jax.tree.unflatten(tree, merged(is_array, arrays, leaves))
            return fun(*args, **kwargs)

        arrays = picked(is_array, leaves)
        rewriter = OnChip(max_steps, current_mode())
        with rewriter.tracing():
            if runs_in_python(*arrays):
                return fun(*args, **kwargs)  # Its loops run in Python, as ours would.
            jaxpr, shape = jax.make_jaxpr(of_arrays, return_shape=True)(*arrays)
        results = rewriter.evaluate(jaxpr, *arrays)
        return jax.tree.unflatten(jax.tree.structure(shape), results)

    return rewritten


def _call_on_chip(
    function: Callable[..., Any], operands: Sequence[Any], params: dict[str, Any]
) -> Sequence[Any]:
    rewriter = _Checkified(params.get("max_steps"), params["mode"])
    with rewriter.mode.restored():
        return rewriter.evaluate(trace(function, types_of(operands)), *operands)


def is_dynamic_control_flow(equation: JaxprEqn) -> bool:
    """`lax.platform_dependent` is a `cond` too, but it is settled when lowering."""
    name = equation.primitive.name
    return name in ("while", "cond") and equation.params.get("branches_platforms") is None


@dataclasses.dataclass(frozen=True)
class OnChip(Rewriter):
    max_steps: int | None
    mode: Mode

    def tracing(self) -> contextlib.AbstractContextManager[Any]:
        _intercept_batching(primitives.while_p)
        _intercept_batching(primitives.cond_p)
        context: contextlib.AbstractContextManager[Any] = _tracing_for(self)
        return context

    def batch(
        self, name: str, axis: Any, operands: Sequence[Any], dims: Any, params: dict[str, Any]
    ) -> Any:
        """`vmap` of a `lax` loop or branch, as `vmap` of ours."""
        operands, mapped = lanes_first(operands, dims)
        outputs: list[bool] = []

        def lane(*args: Any) -> Sequence[Any]:
            return self._replaced(name, args, params)

        def note(*args: Any) -> list[Any]:
            outputs[:] = batched_outputs(trace(lane, types_of(args)), mapped, axis)
            return []

        with self.mode.restored():
            trace(over_lanes(note, axis, mapped), types_of(operands))
            results = over_lanes(lane, axis, mapped, outputs)(*operands)
        return results, [0 if each else None for each in outputs]

    def apply(self, equation: JaxprEqn, operands: list[Any]) -> Sequence[Any]:
        is_eager = operands and not any(isinstance(each, jax.core.Tracer) for each in operands)
        if equation.primitive.name == "scan" and is_eager:  # JAX would compile each new trace.
            key = self, fingerprints.of_equation(equation)
            return run_compiled(key, lambda *args: self.apply(equation, list(args)), operands)
        name, params = equation.primitive.name, equation.params
        with self.mode.restored():
            if is_dynamic_control_flow(equation):
                return self._replaced(name, operands, params)
            if not self.axes and not any(map(self._changes, equations([equation]))):
                return bind(equation, operands)
            if self._lacks_max_steps(equation):
                equation = equation.replace(params=params | {"max_steps": self.max_steps})
            return super().apply(equation, operands)

    def rewritten(self, jaxpr: Any) -> Any:
        # JAX's caches then find a jitted function's compilation, as they would without `on_chip`.
        return _rewritten_once(jaxpr, self)

    def _changes(self, equation: JaxprEqn) -> bool:
        return equation.primitive.name in _REWRITTEN or self._lacks_max_steps(equation)

    def _lacks_max_steps(self, equation: JaxprEqn) -> bool:
        is_loop = equation.primitive.name == "nki_loop"
        return is_loop and equation.params["max_steps"] is None and self.max_steps is not None

    def _replaced(self, name: str, operands: Sequence[Any], params: dict[str, Any]) -> list[Any]:
        if problem := unknown_parameter(name, params):
            raise KernelError(f"cannot turn {name} into jax_nki's: {problem}", name, current_line())
        if name == "while":
            return staged_while_loop(*while_parts(self, operands, params), self.max_steps)
        index, *operands = operands
        lockstep.refuse_divergence("cond", "pred", jax.typeof(index), params["branches"])
        functions = [self.function(branch) for branch in params["branches"]]
        return switch(jnp.asarray(index, jnp.int32), functions, operands, self.mode)


class _Checkified(OnChip):
    def apply(self, equation: JaxprEqn, operands: list[Any]) -> Sequence[Any]:
        # `checkify` leaves one in each loop, where it has done its job, and would break `vmap`.
        return [] if equation.primitive.name == "dce_sink" else super().apply(equation, operands)


@cached_on_jaxpr
def _rewritten_once(jaxpr: Any, rewriter: OnChip) -> Any:
    return Rewriter.rewritten(rewriter, jaxpr)


@functools.cache
def _intercept_batching(primitive: Primitive) -> None:
    """Lets `on_chip` take `lax`'s op over before `vmap` does. Elsewhere, JAX's rule applies.

    Afterwards, nothing says which operands are the lanes' own or which steps a lane skips, so
    those could not be kept out of a shared weight's gradient, or from looping for ever.
    """
    usual = batching.fancy_primitive_batchers[primitive]

    def rule(axis: Any, operands: Any, dims: Any, **params: Any) -> Any:
        rewriter = _tracing_for.value
        if rewriter is None or params.get("branches_platforms") is not None:
            return usual(axis, operands, dims, **params)
        return rewriter.batch(primitive.name, axis, operands, dims, params)

    batching.fancy_primitive_batchers[primitive] = rule


ControlPrimitive.call_on_chip = staticmethod(_call_on_chip)
