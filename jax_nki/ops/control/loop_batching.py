"""`vmap` of a loop is one loop, over arrays that hold every lane.

A mask named `of_carry`, `of_xs` and so on says which of those arrays are batched.
"""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.interpreters import batching

from jax_nki.jaxpr import lanes
from jax_nki.jaxpr.control_flow import LoopParams, loop_p
from jax_nki.jaxpr.inplace_updates import loop_chains
from jax_nki.jaxpr.lanes import AxisData, Batched, Dims, batched_outputs, vmap_lanes
from jax_nki.jaxpr.masks import Mask, fixpoint, split
from jax_nki.jaxpr.predication import evaluate_if
from jax_nki.jaxpr.tracing import Arrays, evaluate
from jax_nki.ops.control.analysis import checks_floats, lanes_are_independent
from jax_nki.ops.control.divergent import LaneOp, bind_divergent


def _batch(axis: AxisData, operands: Arrays, dims: Dims, **params: Any) -> Batched:
    loop = LoopParams(**params)
    operands, mapped = lanes.move_lanes_first(operands, dims)
    (of_count,), of_consts, given, of_xs = loop.split_operands(mapped)

    def of_results(of_carry: Mask) -> list[bool]:
        return batched_outputs(loop.body, [False, *of_consts, *of_carry, *of_xs], axis)

    with loop.mode.restored():
        if not of_count:
            of_carry = fixpoint(given, lambda each: of_results(each)[: loop.num_carry])
            if not (loop.cond and batched_outputs(loop.cond, of_consts + of_carry, axis)[0]):
                of_ys = of_results(of_carry)[loop.num_carry :]
                results = _uniform(loop, axis, operands, mapped, of_carry, of_ys)
                return results, lanes.leading_dims([False, *of_carry, *of_ys])
        op = LaneOp(loop_p, params, axis, mapped, [True] * (1 + len(loop.body.out_avals)))
        results = bind_divergent(
            lambda *values: _divergent(loop, axis, values, mapped), op, operands
        )
    return results, [0] * len(results)


def _arrange_lanes(
    loop: LoopParams, axis: AxisData, operands: Sequence[Array], mapped: Mask, of_carry: Mask
) -> tuple[Array, Arrays, Arrays, Arrays]:
    """Splits the operands, batches the carries in `of_carry`, and puts the steps first in `xs`."""
    (count,), consts, carry, xs = loop.split_operands(operands)
    _, _, given, of_xs = loop.split_operands(mapped)
    missing = [needs and not has for needs, has in zip(of_carry, given, strict=True)]
    carry = lanes.broadcast_lanes(carry, missing, axis, list(operands))
    return count, consts, carry, _swap_lanes_and_steps(xs, of_xs)


def _swap_lanes_and_steps(stacks: Arrays, mask: Mask) -> Arrays:
    return [jnp.swapaxes(x, 0, 1) if has else x for x, has in zip(stacks, mask, strict=True)]


def _uniform(
    loop: LoopParams,
    axis: AxisData,
    operands: Arrays,
    mapped: Mask,
    of_carry: list[bool],
    of_ys: list[bool],
) -> Arrays:
    """Batches a loop in which every lane takes the same trips."""
    _, of_consts, _, of_xs = loop.split_operands(mapped)

    def body(k: Array, consts: Arrays, carry: Arrays, x: Arrays) -> Sequence[Arrays]:
        def lane(*args: Array) -> Arrays:
            new_carry, y = loop.step(k, *split(args, len(consts), len(carry)))
            return new_carry + y

        all_lanes = vmap_lanes(lane, axis, of_consts + of_carry + of_xs, of_carry + of_ys)
        return split(all_lanes(*consts, *carry, *x), len(carry))

    def cond(consts: Arrays, carry: Arrays) -> Array:
        def lane(*args: Array) -> Arrays:
            return [loop.test(*split(args, len(consts)))]

        return vmap_lanes(lane, axis, of_consts + of_carry, [False])(*consts, *carry)[0]

    arranged = _arrange_lanes(loop, axis, operands, mapped, of_carry)
    steps, carry, ys = loop.run_with(body, cond, *arranged)
    return steps + carry + _swap_lanes_and_steps(ys, of_ys)


def _divergent(loop: LoopParams, axis: AxisData, operands: Sequence[Array], mapped: Mask) -> Arrays:
    """Runs the loop as long as its longest lane. Lanes that have finished keep their carry."""
    every = [True] * loop.num_carry
    (of_count,), of_consts, _, of_xs = loop.split_operands(mapped)
    count, consts, carry, xs = _arrange_lanes(loop, axis, operands, mapped, every)
    is_predicated = lanes_are_independent([loop.body], axis)
    chains = loop_chains(loop) if is_predicated else {}

    def advance(k: Array, active: Array, consts: Arrays, carry: Arrays, x: Arrays) -> list[Arrays]:
        def lane(active: Array, *args: Array) -> Arrays:
            _, carry, _ = split(args, loop.num_consts, loop.num_carry)
            if is_predicated:
                results = evaluate_if(active, loop.body, [k, *args], chains, per_lane=True)
            else:
                results = evaluate(loop.body, k, *args)
            for position, old in enumerate(carry):
                if position not in chains:
                    results[position] = lax.select(active, results[position], old)
            for position in range(loop.num_carry, len(results)) if checks_floats() else ():
                row = results[position]  # A finished lane's row is meaningless, and may be NaN.
                results[position] = lax.select(active, row, jnp.zeros_like(row))
            return results

        all_lanes = vmap_lanes(lane, axis, [True, *of_consts, *every, *of_xs])
        return split(all_lanes(active, *consts, *carry, *x), loop.num_carry)

    def tests(consts: Arrays, carry: Arrays) -> Array:
        lane = lambda *args: loop.test(*split(args, loop.num_consts))  # noqa: E731
        return vmap_lanes(lane, axis, of_consts + every)(*consts, *carry)

    def counted_step(k: Array, consts: Arrays, carry: Arrays, x: Arrays) -> Sequence[Arrays]:
        return advance(k, k < consts[0], consts[1:], carry, x)

    def tested_step(k: Array, consts: Arrays, state: Arrays, x: Arrays) -> Sequence[Arrays]:
        active, steps, *carry = state
        carry, y = advance(k, active, consts, carry, x)
        return [active & tests(consts, carry), steps + active.astype(jnp.int32), *carry], y

    masked = loop._replace(is_masked=True)
    longest = (count.max() if axis.size != 0 else count.sum()) if of_count else count
    if loop.cond is None:
        steps = count
        _, carry, ys = masked.run_with(counted_step, None, longest, [count, *consts], carry, xs)
    else:
        active = tests(consts, carry)
        steps = jnp.zeros_like(active, jnp.int32)
        _, (_, steps, *carry), ys = masked.run_with(
            tested_step,
            lambda _, state: state[0].any(),
            longest,
            consts,
            [active, steps, *carry],
            xs,
        )
    return [steps, *carry, *_swap_lanes_and_steps(ys, [True] * len(ys))]


batching.fancy_primitive_batchers[loop_p] = _batch
