"""The pass that turns run-time checks into an error code, since the chip cannot call the host.

A check is a branch that calls back to raise an exception, as `equinox.error_if` does. The branch is
dropped, and another runs in its place. The first check to fail sets the code, which every loop and
branch passes on, and which the jaxpr returns.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import ShapedArray
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal

from jax_nki import compat
from jax_nki.jaxpr.calls import all_equations
from jax_nki.jaxpr.control_flow import LoopParams, cond_p, constant_count, loop_p, switch
from jax_nki.jaxpr.inlining import bodies, inline_calls
from jax_nki.jaxpr.interpreter import Interpreter
from jax_nki.jaxpr.masks import split
from jax_nki.jaxpr.predication import GuardedPrimitive
from jax_nki.jaxpr.source_info import SourceLine, line_of
from jax_nki.jaxpr.tracing import Arrays, Atom, avals_of, trace
from jax_nki.jaxpr.varying import manual_axes, zeros

CALLBACKS = ("pure_callback", "io_callback")
_RADIX = 2**12  # A code is `argument * _RADIX + check`, which float32 holds exactly.


class Check(NamedTuple):
    """A callback that only raises.

    Attributes:
      argument: Its only argument, if that is a small integer, which usually chooses a message.
    """

    callback: JaxprEqn
    argument: Atom | None

    @property
    def line(self) -> SourceLine | None:
        return line_of(self.callback)


def failed_check(checks: Sequence[Check], code: int) -> tuple[Check, Exception | None]:
    """Returns the check that a nonzero error code names, and its exception if that can be had."""
    argument, number = divmod(code, _RADIX)
    check = checks[number - 1]
    is_known = check.argument is not None or not check.callback.invars
    return check, _exception(check.callback, argument) if is_known else None


def _exception(callback: JaxprEqn, integer: int, real: float = 0) -> Exception | None:
    """Calls a pure callback with made-up arguments, and returns what it raises."""

    def argument(aval: ShapedArray) -> np.ndarray:
        if not jnp.issubdtype(aval.dtype, jnp.inexact):
            return np.full(aval.shape, integer, aval.dtype)
        diagonal = np.eye(*aval.shape[-2:]) if aval.ndim > 1 else 0  # It makes a matrix definite.
        return np.full(aval.shape, real * (1 + diagonal), aval.dtype)

    try:
        if callback.primitive.name == "pure_callback":
            with np.errstate(all="ignore"):
                callback.params["callback"](*map(argument, avals_of(callback.invars)))
    except Exception as exception:
        return exception
    return None


def _first_callback(jaxpr: ClosedJaxpr) -> JaxprEqn | None:
    """Finds a callback that is sure to be reached. `vmap` may have put it in a loop over lanes."""
    for equation in jaxpr.eqns:
        if equation.primitive.name in CALLBACKS:
            return equation
        if constant_count(equation) and (inside := _first_callback(equation.params["body"])):
            return inside
    return None


def _as_check(branch: ClosedJaxpr, may_call: bool) -> Check | None:
    """A callback is a check if nothing reads its results, or if it raises whatever it is given."""
    if (callback := _first_callback(branch)) is None:
        return None
    read = [x for each in all_equations(branch.eqns) for x in each.invars] + branch.jaxpr.outvars
    read += (
        x
        for each in all_equations(branch.eqns)
        for body in bodies(each)
        for x in body.jaxpr.outvars
    )
    if not set(map(id, read)).isdisjoint(map(id, callback.outvars)):
        is_pure = callback.primitive.name == "pure_callback"
        if not is_pure or (may_call and None in (_exception(callback, 0, x) for x in (0.5, 0))):
            return None
    with contextlib.suppress(ValueError):
        (argument,), (aval,) = callback.invars, avals_of(callback.invars)
        is_given = isinstance(argument, Literal) or argument in branch.jaxpr.invars
        if is_given and not aval.shape and jnp.issubdtype(aval.dtype, jnp.integer):
            return Check(callback, argument)
    return Check(callback, None)


def functionalize_checks(jaxpr: ClosedJaxpr, may_call: bool) -> tuple[ClosedJaxpr, list[Check]]:
    """Returns a jaxpr and its checks. If there are any, it has the code as one more result.

    Unless it `may_call` pure callbacks to see whether they raise, it assumes that they do.
    """
    conds = (each for each in all_equations(jaxpr.eqns) if each.primitive is cond_p)
    found = {id(branch): _as_check(branch, may_call) for each in conds for branch in bodies(each)}
    checks = {key: check for key, check in found.items() if check is not None}
    if not checks:
        return jaxpr, []
    assert len(checks) < _RADIX
    checker = _Checker.for_pass(checks, [])
    checked = trace(functools.partial(checker.with_code, jaxpr, 0), jaxpr.in_avals)
    return inline_calls(checked), list(checks.values())


@dataclasses.dataclass(frozen=True, eq=False)
class _Checker(Interpreter):
    """Threads the error code through a jaxpr.

    Attributes:
      checks: By the id of the branch.
      codes: The code so far, in each of the jaxprs that are being evaluated.
    """

    checks: dict[int, Check]
    codes: Arrays

    def with_code(self, jaxpr: ClosedJaxpr, code: Array | int, *args: Array) -> Arrays:
        """Evaluates a jaxpr, and returns its results followed by the new code."""
        self.codes.append(self.retype(jnp.asarray(code, jnp.int32)))
        return [*self.evaluate(jaxpr, *args), self.codes.pop()]

    def apply(self, equation: JaxprEqn, operands: Arrays) -> Sequence[Array]:
        if equation.primitive is loop_p:
            return self._loop(equation, operands)
        if equation.primitive is cond_p:
            return self._cond(equation, *operands)
        return (super().apply if self.axes else compat.bind)(equation, operands)

    def _cond(self, equation: JaxprEqn, index: Array, *args: Array) -> Arrays:
        branches = equation.params["branches"]
        for position, branch in enumerate(branches):
            if check := self.checks.get(id(branch)):
                code = jnp.int32(1 + list(self.checks).index(id(branch)))
                if check.argument is not None:
                    getter = ClosedJaxpr(
                        branch.jaxpr.replace(eqns=[], outvars=[check.argument]), ()
                    )
                    argument = jnp.asarray(self.evaluate(getter, *args)[0], jnp.int32)
                    code += _RADIX * jnp.clip(argument, 0, _RADIX - 1)
                fails = (index == position) & (self.codes[-1] == 0)
                self.codes[-1] = jnp.where(fails, code, self.codes[-1])
        sound = [branch for branch in branches if id(branch) not in self.checks]
        if len(sound) <= 1:
            return self.evaluate(sound[0], *args) if sound else zeros(avals_of(equation.outvars))
        kept = (sound[0] if id(branch) in self.checks else branch for branch in branches)
        functions = [functools.partial(self.with_code, branch) for branch in kept]
        *results, self.codes[-1] = switch(index, functions, [self.codes[-1], *args], None)
        return results

    def _loop(self, equation: JaxprEqn, operands: Arrays) -> Arrays:
        loop = LoopParams(**equation.params)
        (count,), consts, carry, xs = loop.split_operands(operands)
        count = count if constant_count(equation) is None else equation.invars[0].val  # type: ignore[union-attr]
        # After a failure the loop might never end. But on a mesh, a kernel in it may be waiting for
        # the other devices, so it has to go on.
        calls = (isinstance(each.primitive, GuardedPrimitive) for each in all_equations([equation]))
        may_stop = not (manual_axes() and any(calls))

        def with_test(consts: Arrays, carry: Arrays, code: Array) -> Arrays:
            """Adds the condition to the state, since it may have checks too."""
            if loop.cond is None:
                return [*carry, code]
            proceeds, code = self.with_code(loop.cond, code, *consts, *carry)
            return [*carry, code, proceeds & (code == 0) if may_stop else proceeds]

        def body(k: Array, consts: Arrays, state: Arrays, x: Arrays) -> Sequence[Arrays]:
            carry, (code, *_) = split(state, loop.num_carry)
            *results, code = self.with_code(loop.body, code, k, *consts, *carry, *x)
            carry, y = split(results, loop.num_carry)
            return with_test(consts, carry, code), y

        start = with_test(consts, carry, self.codes[-1])
        steps, state, ys = loop.run_with(body, lambda _, state: state[-1], count, consts, start, xs)
        self.codes[-1] = state[loop.num_carry]
        return steps + state[: loop.num_carry] + ys
