"""`loop_p`: a `scan` whose number of steps is decided at run time.

    steps, *carry, *ys = loop_p.bind(count, *consts, *carry, *xs, body=..., cond=..., ...)

`body` maps `(k, *consts, *carry, *x)` to `(*carry, *y)`. Without `cond`, `k` runs from 0 to
`count - 1`, or back from there if `reverse`. With it, `k` counts up while `cond(*consts, *carry)`.
Step `k` reads and writes row `min(k, length - 1)` of `xs` and `ys`; other rows are undefined.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import ClosedJaxpr

from jax_nki.modes import Mode
from jax_nki.ops import sharding
from jax_nki.ops.control import lockstep
from jax_nki.ops.control.jaxprs import (
    effects_of,
    evaluate,
    split,
    trace,
    types_of,
    with_varying,
    zeros,
)
from jax_nki.ops.control.primitive import ControlPrimitive
from jax_nki.ops.sharding import vary, varying_axes

loop_p = ControlPrimitive("nki_loop")

Values = list[Any]
Body = Callable[[Any, Values, Values, Values], tuple[Sequence[Any], Sequence[Any]]]
Condition = Callable[[Values, Values], Any]


class Staged(NamedTuple):
    """A loop's jaxprs, and the values that its functions closed over."""

    body: ClosedJaxpr
    cond: ClosedJaxpr | None
    captured: Values


def row_type(aval: Any) -> Any:
    return aval.update(shape=aval.shape[1:], sharding=aval.sharding.update(spec=jax.P()))


def stage(
    body: Body, cond: Condition | None, count: Any, consts: Values, carry: Values, xs: Values
) -> Staged:
    """Traces `body(k, consts, carry, x)` and `cond(consts, carry)`, for the types given.

    Each carry must already vary along every axis that the body or the trip count gives it.
    """
    index = sharding.result_type((), np.int32, [count], varying_axes(count))
    rows = [row_type(aval) for aval in xs]

    def flat_body(k: Any, *args: Any) -> Values:
        new_carry, ys = body(k, *split(args, len(consts), len(carry)))
        pairs = zip(new_carry, carry, strict=True)
        return [*(vary(value, varying_axes(aval)) for value, aval in pairs), *ys]

    step = trace(flat_body, [index, *consts, *carry, *rows])
    test = cond and trace(lambda *args: [cond(*split(args, len(consts)))], [*consts, *carry])
    captured = [*step.consts, *(test.consts if test else ())]
    if not captured:
        return Staged(step, test, [])
    ours, theirs = len(step.consts), len(captured)
    hoisted = trace(
        lambda k, *args: evaluate(step, k, *args[theirs:], consts=args[:ours]),
        [index, *types_of(captured), *consts, *carry, *rows],
    )
    hoisted_test = test and trace(
        lambda *args: evaluate(test, *args[theirs:], consts=args[ours:theirs]),
        [*types_of(captured), *consts, *carry],
    )
    return Staged(hoisted, hoisted_test, captured)


def bind_staged(
    staged: Staged,
    count: Any,
    consts: Values,
    carry: Values,
    xs: Sequence[Any] = (),
    *,
    length: int = 1,
    reverse: bool = False,
    max_steps: int | None,
    mode: Mode,
) -> list[Values]:
    """Returns `[steps], carry, ys`."""
    results = loop_p.bind(
        count,
        *staged.captured,
        *consts,
        *carry,
        *xs,
        body=staged.body,
        cond=staged.cond,
        num_consts=len(staged.captured) + len(consts),
        num_carry=len(carry),
        length=length,
        reverse=reverse,
        max_steps=max_steps,
        mode=mode,
    )
    return split(results, 1, len(carry))


class Loop(NamedTuple):
    """`loop_p`'s parameters."""

    body: ClosedJaxpr
    cond: ClosedJaxpr | None
    num_consts: int
    num_carry: int
    length: int
    reverse: bool
    max_steps: int | None
    mode: Mode
    call_jaxpr: Any = None  # See `ControlPrimitive`.

    def operands(self, values: Sequence[Any]) -> list[Values]:
        """`[count], consts, carry, xs`, of the operands or of anything laid out like them."""
        return split(values, 1, self.num_consts, self.num_carry)

    def step(self, k: Any, consts: Values, carry: Values, x: Values) -> tuple[Values, Values]:
        new_carry, y = split(evaluate(self.body, k, *consts, *carry, *x), self.num_carry)
        return new_carry, y

    def test(self, consts: Values, carry: Values) -> Any:
        assert self.cond is not None
        return evaluate(self.cond, *consts, *carry)[0]

    def run(
        self,
        body: Body,
        cond: Condition | None,
        count: Any,
        consts: Values,
        carry: Values,
        xs: Values,
    ) -> list[Values]:
        """Another loop, with this one's settings. `cond` applies only if this one has its own."""
        cond = None if self.cond is None else cond
        staged = stage(body, cond, jax.typeof(count), *map(types_of, (consts, carry, xs)))
        return bind_staged(
            staged,
            count,
            consts,
            carry,
            xs,
            length=self.length,
            reverse=self.reverse,
            max_steps=self.max_steps,
            mode=self.mode,
        )


@loop_p.def_effectful_abstract_eval
def _abstract_eval(*operands: Any, **params: Any) -> Any:
    loop = Loop(**params)
    sharding.refuse_sharded("a jax_nki loop", operands)
    tests = [loop.cond] if loop.cond else []
    axes = varying_axes(operands[0], *(test.out_avals[0] for test in tests))
    carry, ys = split(loop.body.out_avals, loop.num_carry)
    stacks = [
        sharding.result_type((loop.length, *y.shape), y.dtype, operands, varying_axes(y))
        for y in ys
    ]
    results = [sharding.result_type((), np.int32, operands, axes), *carry, *stacks]
    return [with_varying(aval, axes) for aval in results], effects_of([loop.body, *tests])


def reference(*operands: Any, **params: Any) -> Values:
    """The loop, as a `lax.while_loop` that leaves no device of a mesh waiting."""
    loop = Loop(**params)
    jaxprs = [loop.body, *([loop.cond] if loop.cond else [])]
    (steps, *_), _ = _abstract_eval(*types_of(operands), **params)
    in_lockstep = functools.partial(lockstep.while_loop, jaxprs=jaxprs, decider=steps)
    return _as_while_loop(in_lockstep, *operands, **params)


def _as_while_loop(while_loop: Callable[..., Any], *operands: Any, **params: Any) -> Values:
    loop = Loop(**params)
    (count,), consts, carry, xs = loop.operands(operands)
    result_types, _ = _abstract_eval(*types_of(operands), **params)
    stacks = zeros(result_types[1 + loop.num_carry :])

    def proceeds(state: Any) -> Any:
        trips, carry, _ = state
        return loop.test(consts, carry) if loop.cond else trips < count

    def advance(state: Any) -> Any:
        trips, carry, stacks = state
        k = count - 1 - trips if loop.reverse else trips
        row = jnp.minimum(k, loop.length - 1)
        x = [lax.dynamic_index_in_dim(each, row, keepdims=False) for each in xs]
        carry, y = loop.step(k, consts, carry, x)
        pairs = zip(stacks, y, strict=True)
        return trips + 1, carry, [lax.dynamic_update_index_in_dim(s, r, row, 0) for s, r in pairs]

    start = (vary(jnp.int32(0), varying_axes(jax.typeof(count))), carry, stacks)
    steps, carry, stacks = while_loop(proceeds, advance, start)
    return [steps, *carry, *stacks]


loop_p.as_lax = functools.partial(_as_while_loop, lax.while_loop)
