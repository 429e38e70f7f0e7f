"""`vmap` of a loop is one loop, over arrays that hold every lane."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.interpreters import batching

from jax_nki.codegen.lower.rules.updates import carried_chains
from jax_nki.ops.control.apart import Lanes, bind_apart
from jax_nki.ops.control.idling import evaluate_if, may_idle
from jax_nki.ops.control.jaxprs import (
    Mask,
    batched_outputs,
    checks_floats,
    closure,
    evaluate,
    lanes_first,
    over_lanes,
    split,
    spread,
)
from jax_nki.ops.control.loop import Loop, Values, loop_p
from jax_nki.ops.sharding import vary, varying_axes


def _batch(axis: Any, operands: Sequence[Any], dims: Sequence[int | None], **params: Any) -> Any:
    loop = Loop(**params)
    operands, mapped = lanes_first(operands, dims)
    (of_count,), of_consts, given, of_xs = loop.operands(mapped)

    def of_results(of_carry: Mask) -> list[bool]:
        return batched_outputs(loop.body, [False, *of_consts, *of_carry, *of_xs], axis)

    with loop.mode.restored():
        if not of_count:
            of_carry = closure(given, lambda each: of_results(each)[: loop.num_carry])
            if not (loop.cond and batched_outputs(loop.cond, of_consts + of_carry, axis)[0]):
                of_ys = of_results(of_carry)[loop.num_carry :]
                results = _in_step(loop, axis, operands, mapped, of_carry, of_ys)
                return results, [None, *(0 if each else None for each in of_carry + of_ys)]
        lanes = Lanes(loop_p, params, axis, mapped, [True] * (1 + len(loop.body.out_avals)))
        results = bind_apart(lambda *values: _apart(loop, axis, values, mapped), lanes, operands)
    return results, [0] * len(results)


def _arranged(
    loop: Loop, axis: Any, operands: Sequence[Any], mapped: Mask, of_carry: Mask
) -> tuple[Any, Values, Values, Values]:
    """The operands, with lanes in the carries that need them, and after the steps in `xs`."""
    (count,), consts, carry, xs = loop.operands(operands)
    _, _, given, of_xs = loop.operands(mapped)
    triples = zip(carry, given, of_carry, strict=True)
    carry = [spread(x, axis) if needs and not has else x for x, has, needs in triples]
    return count, consts, carry, _swapped(xs, of_xs)


def _swapped(stacks: Values, mask: Mask) -> Values:
    return [jnp.swapaxes(x, 0, 1) if has else x for x, has in zip(stacks, mask, strict=True)]


def _in_step(
    loop: Loop, axis: Any, operands: Values, mapped: Mask, of_carry: list[bool], of_ys: list[bool]
) -> Values:
    """Every lane takes the same trips."""
    _, of_consts, _, of_xs = loop.operands(mapped)

    def body(k: Any, consts: Values, carry: Values, x: Values) -> Any:
        def lane(*args: Any) -> Values:
            new_carry, y = loop.step(k, *split(args, len(consts), len(carry)))
            return new_carry + y

        lanes = over_lanes(lane, axis, of_consts + of_carry + of_xs, of_carry + of_ys)
        return split(lanes(*consts, *carry, *x), len(carry))

    def cond(consts: Values, carry: Values) -> Any:
        def lane(*args: Any) -> Values:
            return [loop.test(*split(args, len(consts)))]

        return over_lanes(lane, axis, of_consts + of_carry, [False])(*consts, *carry)[0]

    arranged = _arranged(loop, axis, operands, mapped, of_carry)
    steps, carry, ys = loop.run(body, cond, *arranged)
    return steps + carry + _swapped(ys, of_ys)


def _apart(loop: Loop, axis: Any, operands: Sequence[Any], mapped: Mask) -> Values:
    """The loop runs as long as its longest lane, and the others keep their state meanwhile."""
    every = [True] * loop.num_carry
    (of_count,), of_consts, _, of_xs = loop.operands(mapped)
    count, consts, carry, xs = _arranged(loop, axis, operands, mapped, every)
    idles = may_idle([loop.body], axis)
    kept = carried_chains(loop.body, 1 + loop.num_consts, loop.num_carry) if idles else {}

    def advance(k: Any, active: Any, consts: Values, carry: Values, x: Values) -> list[Values]:
        def lane(active: Any, *args: Any) -> Values:
            _, carry, _ = split(args, loop.num_consts, loop.num_carry)
            if idles:
                results = evaluate_if(active, loop.body, [k, *args], kept.values())
            else:
                results = evaluate(loop.body, k, *args)
            for position, old in enumerate(carry):
                if position not in kept:
                    results[position] = lax.select(active, results[position], old)
            for position in range(loop.num_carry, len(results)) if checks_floats() else ():
                row = results[position]  # An idle lane's is junk, and may be NaN.
                results[position] = lax.select(active, row, jnp.zeros_like(row))
            return results

        lanes = over_lanes(lane, axis, [True, *of_consts, *every, *of_xs])
        return split(lanes(active, *consts, *carry, *x), loop.num_carry)

    def tests(consts: Values, carry: Values) -> Any:
        lane = lambda *args: loop.test(*split(args, loop.num_consts))  # noqa: E731
        return over_lanes(lane, axis, of_consts + every)(*consts, *carry)

    def counted(k: Any, consts: Values, carry: Values, x: Values) -> Any:
        return advance(k, k < consts[0], consts[1:], carry, x)

    def tested(k: Any, consts: Values, state: Values, x: Values) -> Any:
        active, steps, *carry = state
        carry, y = advance(k, active, consts, carry, x)
        return [active & tests(consts, carry), steps + active.astype(jnp.int32), *carry], y

    longest = count.max(initial=0) if of_count else count
    if loop.cond is None:
        steps = count
        _, carry, ys = loop.run(counted, None, longest, [count, *consts], carry, xs)
    else:
        active = tests(consts, carry)
        steps = vary(jnp.zeros(axis.size, jnp.int32), varying_axes(jax.typeof(active)))
        _, (_, steps, *carry), ys = loop.run(
            tested, lambda _, state: state[0].any(), longest, consts, [active, steps, *carry], xs
        )
    return [steps, *carry, *_swapped(ys, [True] * len(ys))]


batching.fancy_primitive_batchers[loop_p] = _batch
