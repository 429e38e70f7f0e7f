"""The derivatives of a loop. Each is another loop, over the steps that were taken."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import ClosedJaxpr
from jax.interpreters import ad
from jax.interpreters.partial_eval import dce_jaxpr

from jax_nki.jaxpr.control_flow import LoopParams, loop_p
from jax_nki.jaxpr.masks import Mask, compress, fixpoint, mask_not, merge_by_mask, split
from jax_nki.jaxpr.source_info import current_line
from jax_nki.jaxpr.tracing import Arrays, FlatFunction, trace, types_of
from jax_nki.ops.control import partial_eval, replay
from jax_nki.ops.control.analysis import Jvp, jvp_of
from jax_nki.ops.control.bounds import MOST_STEPS
from jax_nki.ops.control.partial_eval import KnownPart, known_jaxpr, unknown_outputs
from jax_nki.ops.control.tangent import Cotangents, TangentFlow, define_jvp


def _propagate(
    loop: LoopParams, marked: Mask, through: Callable[[ClosedJaxpr, Mask], Mask]
) -> tuple[Mask, Mask]:
    """Finds the body's inputs and outputs that depend on the marked operands, after any trips.

    `through` gives the outputs of a jaxpr that depend on its masked inputs.
    """
    _, of_consts, given, of_xs = loop.split_operands(marked)
    of_results: list[bool] = []

    def one_trip(of_carry: Mask) -> Mask:
        of_results[:] = through(loop.body, [False, *of_consts, *of_carry, *of_xs])
        return of_results[: loop.num_carry]

    of_carry = fixpoint(given, one_trip)
    return [False, *of_consts, *of_carry, *of_xs], of_carry + of_results[len(given) :]


def _tangent_flow(nonzero: Mask, **params: Any) -> TangentFlow:
    loop = LoopParams(**params)
    inputs, outputs = _propagate(loop, nonzero, lambda body, mask: jvp_of(body, mask).outputs)
    jvp = jvp_of(loop.body, inputs)
    effects = replay.tangent_effects(loop.body, inputs)
    return TangentFlow(inputs, [False, *outputs], lambda used: _live(loop, jvp, used)[0], effects)


def _primal(primals: Arrays, inputs: Mask, **params: Any) -> Arrays:
    loop = LoopParams(**params)
    body = replay.with_rules_applied(loop.body, inputs)
    if body is loop.body:
        return list(loop_p.bind(*primals, **params))
    (count,), consts, carry, xs = loop.split_operands(primals)
    steps, carry, ys = loop.run_with(
        loop._replace(body=body).step, loop.test, count, consts, carry, xs
    )
    return steps + carry + ys


def _without_test_effects(**params: Any) -> LoopParams:
    loop = LoopParams(**params)
    return loop._replace(cond=loop.cond and replay.without_effects(loop.cond))


def _forward(primals: Arrays, seeds: Arrays, inputs: Mask, outputs: Mask, **params: Any) -> Arrays:
    loop = _without_test_effects(**params)
    (count,), consts, carry, xs = loop.split_operands(primals)
    _, of_consts, of_carry, _ = loop.split_operands(inputs)
    d_consts, d_carry, d_xs = split(seeds, sum(of_consts), sum(of_carry))

    def body(k: Array, all_consts: Arrays, all_carry: Arrays, all_x: Arrays) -> Sequence[Arrays]:
        (a, da), (b, db), (c, dc) = map(
            split, (all_consts, all_carry, all_x), (len(consts), len(carry), len(xs))
        )
        point, seeds = [k, *a, *b, *c], da + db + dc
        results, tangents = replay.replay_jvp(loop.body, point, inputs, outputs[1:], seeds)
        return results[: len(carry)] + tangents[: len(db)], tangents[len(db) :]

    def cond(all_consts: Arrays, all_carry: Arrays) -> Array:
        return loop.test(all_consts[: len(consts)], all_carry[: len(carry)])

    _, all_carry, d_ys = loop.run_with(
        body, cond, count, consts + d_consts, carry + d_carry, xs + d_xs
    )
    return all_carry[len(carry) :] + d_ys


def _live(loop: LoopParams, jvp: Jvp, given: Mask) -> tuple[Mask, Mask]:
    """Finds the operands and results that get a nonzero cotangent, from the results `given` one.

    The other cotangents must stay symbolic zeros: the derivative of `sqrt(0)` would make NaN of 0.
    """
    _, of_carry, of_ys = split(given, 1, loop.num_carry)

    def needed_by(of_carry: Mask) -> list[list[bool]]:
        return loop.split_operands(jvp.inputs_needed([*of_carry, *of_ys]))

    of_carry = fixpoint(of_carry, lambda each: needed_by(each)[2])
    _, of_consts, _, of_xs = needed_by(of_carry)
    return [False, *of_consts, *of_carry, *of_xs], [False, *of_carry, *of_ys]


def _zeros(primal: Array) -> Array:
    return ad.zeros_like_aval(jax.typeof(primal).to_tangent_aval())


def _transposed(
    primals: Arrays, cotangents: Cotangents, inputs: Mask, outputs: Mask, **params: Any
) -> Cotangents:
    """Runs the loop again to save its states, and then goes back over them."""
    loop = _without_test_effects(**params)
    if loop.max_steps is None:
        raise ValueError(
            "reverse-mode differentiation of a loop whose trip count is decided at run time needs "
            "room for its states; pass max_steps=, the most steps that it will take"
        )
    (count,), consts, carry, xs = loop.split_operands(primals)
    seeds = merge_by_mask(outputs, cotangents)
    live, live_outputs = _live(
        loop, jvp_of(loop.body, inputs), [seed is not None for seed in seeds]
    )
    _, of_consts, of_carry, _ = loop.split_operands(live)
    _, final_seeds, row_seeds = split(seeds, 1, len(carry))
    d_carry = [
        _zeros(primal) if seed is None else seed
        for seed, primal in compress(of_carry, zip(final_seeds, carry, strict=True))
    ]
    d_consts = [_zeros(primal) for primal in compress(of_consts, consts)]
    d_ys = [seed for seed in row_seeds if seed is not None]

    def pull_back(*args: Array) -> Arrays:
        point, seeds = split(args, len(live))
        # Every perturbed input is differentiated, since that decides which custom rules apply.
        found = replay.replay_vjp(loop.body, point, inputs, live_outputs[1:], seeds)
        return compress(compress(inputs, live), found)

    seed_types = [
        aval.to_tangent_aval() for aval in compress(live_outputs[1:], loop.body.out_avals)
    ]
    one_step, used = _without_unused_inputs(trace(pull_back, loop.body.in_avals + seed_types))
    saved = loop.split_operands(used[: len(live)])[2]

    _check_room(loop, compress(saved, carry))
    # One spare row takes the writes of any steps beyond `max_steps`.
    loop = loop._replace(body=replay.replay_primal(loop.body, inputs), length=loop.max_steps + 1)
    (steps,), _, states = loop.run_with(
        lambda k, consts, carry, x: (loop.step(k, consts, carry, x)[0], compress(saved, carry)),
        loop.test,
        count,
        consts,
        carry,
        xs,
    )

    def backward(k: Array, consts: Arrays, sums: Arrays, rows: Arrays) -> Sequence[Arrays]:
        state, x, d_y = split(rows, len(states), len(xs))
        totals, seeds = split(sums, len(d_consts))
        args = [k, *consts, *merge_by_mask(saved, state, saved), *x, *seeds, *d_y]
        terms, seeds, d_x = split(one_step(*compress(used, args)), len(totals), len(seeds))
        return [total + term for total, term in zip(totals, terms, strict=True)] + seeds, d_x

    overran = steps > loop.length - 1
    trips = jnp.where(overran, np.int32(0), steps)
    _, sums, d_xs = loop._replace(reverse=not loop.reverse).run_with(
        backward, None, trips, consts, d_consts + d_carry, states + xs + d_ys
    )
    # If the loop overran `max_steps`, its gradient is NaN. A product makes higher ones NaN too.
    factor = jnp.where(overran, np.float32(np.nan), (~overran).astype(np.float32))
    found = [each * factor.astype(each.dtype) for each in sums + d_xs]
    return compress(inputs, merge_by_mask(live, found))


def _check_room(loop: LoopParams, saved: Arrays) -> None:
    """Refuses a `max_steps` whose states the chip could not number or hold."""
    assert loop.max_steps is not None
    chip, steps = loop.mode.target.chip, loop.max_steps
    nbytes = steps * sum(aval.size * aval.dtype.itemsize for aval in types_of(saved))
    if not jax.export.is_symbolic_dim(steps) and steps >= MOST_STEPS:
        problem = f"reverse mode can save at most {MOST_STEPS - 1:,} states"
    elif not jax.export.is_symbolic_dim(nbytes) and nbytes > chip.hbm_bytes:
        problem = (
            f"that many states take {nbytes / 2**30:,.1f} GiB, and a whole {chip.name} chip has "
            f"{chip.hbm_bytes >> 30} GiB of HBM"
        )
    else:
        return
    raise ValueError(
        f"the loop at {current_line()}: max_steps is {steps}, but {problem}; pass the most steps "
        "that it will really take, or nest two shorter loops"
    )


def _without_unused_inputs(jaxpr: ClosedJaxpr) -> tuple[FlatFunction, list[bool]]:
    """Returns a jaxpr as a function of only the inputs that it uses, and a mask of those."""
    pruned, used = dce_jaxpr(jaxpr.jaxpr, [True] * len(jaxpr.out_avals))
    return lambda *args: jax.core.eval_jaxpr(pruned, jaxpr.consts, *args), list(used)


def _known_part(unknown: Mask, **params: Any) -> KnownPart | None:
    loop = LoopParams(**params)
    inputs, outputs = _propagate(loop, unknown, unknown_outputs)
    _, of_consts, of_carry, _ = loop.split_operands(inputs)
    if all(outputs) or (loop.cond and unknown_outputs(loop.cond, of_consts + of_carry)[0]):
        return None
    known = loop._replace(
        body=known_jaxpr(loop.body, inputs, mask_not(outputs)),
        cond=loop.cond and known_jaxpr(loop.cond, of_consts + of_carry, [True]),
        num_consts=of_consts.count(False),
        num_carry=of_carry.count(False),
    )
    return KnownPart(mask_not(inputs), [True, *mask_not(outputs)], known._asdict())


partial_eval.define_partial_eval(loop_p, _known_part)
define_jvp(loop_p, _tangent_flow, _primal, _forward, _transposed)
