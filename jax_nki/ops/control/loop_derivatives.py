"""The derivatives of a loop. Each is another loop, over the steps that were taken."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters import ad, partial_eval

from jax_nki.codegen.lower.rules.lines import current_line
from jax_nki.ops.control.bounds import MOST_STEPS
from jax_nki.ops.control.jaxprs import (
    Jvp,
    Mask,
    closure,
    jvp_of,
    merged,
    perturbed_outputs,
    picked,
    split,
    trace,
    types_of,
)
from jax_nki.ops.control.known import (
    Part,
    define_partial_eval,
    known_jaxpr,
    negated,
    unknown_outputs,
)
from jax_nki.ops.control.loop import Loop, Values, loop_p
from jax_nki.ops.control.replay import (
    replay_jvp,
    replay_primal,
    replay_vjp,
    tangent_effects,
    with_rules_applied,
    without_effects,
)
from jax_nki.ops.control.tangent import Dependence, define_jvp


def _settled(loop: Loop, marked: Mask, reach: Callable[[Any, Mask], Mask]) -> tuple[Mask, Mask]:
    """The body's inputs and outputs that the marked operands reach, over any number of trips."""
    _, of_consts, given, of_xs = loop.operands(marked)
    of_results: list[bool] = []

    def spread(of_carry: Mask) -> Mask:
        of_results[:] = reach(loop.body, [False, *of_consts, *of_carry, *of_xs])
        return of_results[: loop.num_carry]

    of_carry = closure(given, spread)
    return [False, *of_consts, *of_carry, *of_xs], of_carry + of_results[len(given) :]


def _dependence(moving: Mask, **params: Any) -> Dependence:
    loop = Loop(**params)
    inputs, outputs = _settled(loop, moving, perturbed_outputs)
    jvp = jvp_of(loop.body, inputs)
    effects = tangent_effects(loop.body, inputs)
    return Dependence(inputs, [False, *outputs], lambda used: _live(loop, jvp, used)[0], effects)


def _primal(primals: Values, inputs: Mask, **params: Any) -> Values:
    loop = Loop(**params)
    body = with_rules_applied(loop.body, inputs)
    if body is loop.body:
        return list(loop_p.bind(*primals, **params))
    (count,), consts, carry, xs = loop.operands(primals)
    steps, carry, ys = loop.run(loop._replace(body=body).step, loop.test, count, consts, carry, xs)
    return steps + carry + ys


def _with_quiet_test(**params: Any) -> Loop:
    loop = Loop(**params)
    return loop._replace(cond=loop.cond and without_effects(loop.cond))


def _forward(primals: Values, seeds: Values, inputs: Mask, outputs: Mask, **params: Any) -> Values:
    loop = _with_quiet_test(**params)
    (count,), consts, carry, xs = loop.operands(primals)
    _, of_consts, of_carry, _ = loop.operands(inputs)
    d_consts, d_carry, d_xs = split(seeds, sum(of_consts), sum(of_carry))

    def body(k: Any, all_consts: Values, all_carry: Values, all_x: Values) -> Any:
        (a, da), (b, db), (c, dc) = map(
            split, (all_consts, all_carry, all_x), (len(consts), len(carry), len(xs))
        )
        point, seeds = [k, *a, *b, *c], da + db + dc
        results, tangents = replay_jvp(loop.body, point, inputs, outputs[1:], seeds)
        return results[: len(carry)] + tangents[: len(db)], tangents[len(db) :]

    def cond(all_consts: Values, all_carry: Values) -> Any:
        return loop.test(all_consts[: len(consts)], all_carry[: len(carry)])

    _, all_carry, d_ys = loop.run(body, cond, count, consts + d_consts, carry + d_carry, xs + d_xs)
    return all_carry[len(carry) :] + d_ys


def _live(loop: Loop, jvp: Jvp, given: Mask) -> tuple[Mask, Mask]:
    """The operands and the results that the cotangents `given` can reach, over any trips.

    A zero must stay symbolic: a residual that ends at `sqrt(0)` would turn it into NaN.
    """
    _, of_carry, of_ys = split(given, 1, loop.num_carry)

    def reached(of_carry: Mask) -> list[Values]:
        return loop.operands(jvp.reaching([*of_carry, *of_ys]))

    of_carry = closure(of_carry, lambda each: reached(each)[2])
    _, of_consts, _, of_xs = reached(of_carry)
    return [False, *of_consts, *of_carry, *of_xs], [False, *of_carry, *of_ys]


def _zeros(primal: Any) -> Any:
    return ad.zeros_like_aval(jax.typeof(primal).to_tangent_aval())


def _transposed(
    primals: Values, cotangents: Values, inputs: Mask, outputs: Mask, **params: Any
) -> Values:
    loop = _with_quiet_test(**params)
    if loop.max_steps is None:
        raise ValueError(
            "reverse-mode differentiation of a loop whose trip count is decided at run time needs "
            "room for its states; pass max_steps=, the most steps that it will take"
        )
    (count,), consts, carry, xs = loop.operands(primals)
    seeds = merged(outputs, cotangents, [None] * len(outputs))
    live, live_outputs = _live(
        loop, jvp_of(loop.body, inputs), [seed is not None for seed in seeds]
    )
    _, of_consts, of_carry, _ = loop.operands(live)
    _, final_seeds, row_seeds = split(seeds, 1, len(carry))
    d_carry = [
        _zeros(primal) if seed is None else seed
        for seed, primal in picked(of_carry, zip(final_seeds, carry, strict=True))
    ]
    d_consts = [_zeros(primal) for primal in picked(of_consts, consts)]
    d_ys = [seed for seed in row_seeds if seed is not None]

    def pull_back(*args: Any) -> Values:
        point, seeds = split(args, len(live))
        # Every perturbed input is differentiated, since that decides which custom rules apply.
        found = replay_vjp(loop.body, point, inputs, live_outputs[1:], seeds)
        return picked(picked(inputs, live), found)

    seed_types = [aval.to_tangent_aval() for aval in picked(live_outputs[1:], loop.body.out_avals)]
    one_step, used = _pruned(trace(pull_back, loop.body.in_avals + seed_types))
    saved = loop.operands(used[: len(live)])[2]

    _check_room(loop, picked(saved, carry))
    # One spare row takes the writes of any steps beyond `max_steps`.
    loop = loop._replace(body=replay_primal(loop.body, inputs), length=loop.max_steps + 1)
    (steps,), _, states = loop.run(
        lambda k, consts, carry, x: (loop.step(k, consts, carry, x)[0], picked(saved, carry)),
        loop.test,
        count,
        consts,
        carry,
        xs,
    )

    def backward(k: Any, consts: Values, sums: Values, rows: Values) -> Any:
        state, x, d_y = split(rows, len(states), len(xs))
        totals, seeds = split(sums, len(d_consts))
        args = [k, *consts, *merged(saved, state, saved), *x, *seeds, *d_y]
        terms, seeds, d_x = split(one_step(*picked(used, args)), len(totals), len(seeds))
        return [total + term for total, term in zip(totals, terms, strict=True)] + seeds, d_x

    overran = steps > loop.length - 1
    trips = jnp.where(overran, np.int32(0), steps)
    _, sums, d_xs = loop._replace(reverse=not loop.reverse).run(
        backward, None, trips, consts, d_consts + d_carry, states + xs + d_ys
    )
    # Multiplied, not selected, so that higher derivatives are NaN too.
    factor = jnp.where(overran, np.float32(np.nan), np.float32(1))
    found = [each * factor.astype(each.dtype) for each in sums + d_xs]
    return picked(inputs, merged(live, found, [None] * len(live)))


def _check_room(loop: Loop, saved: Values) -> None:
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


def _pruned(jaxpr: Any) -> tuple[Any, list[bool]]:
    """A jaxpr as a function of only the inputs that it uses, and which those are."""
    pruned, used = partial_eval.dce_jaxpr(jaxpr.jaxpr, [True] * len(jaxpr.out_avals))
    return lambda *args: jax.core.eval_jaxpr(pruned, jaxpr.consts, *args), list(used)


def _known_part(unknown: Mask, **params: Any) -> Part:
    loop = Loop(**params)
    inputs, outputs = _settled(loop, unknown, unknown_outputs)
    _, of_consts, of_carry, _ = loop.operands(inputs)
    if all(outputs) or (loop.cond and unknown_outputs(loop.cond, of_consts + of_carry)[0]):
        return None
    known = loop._replace(
        body=known_jaxpr(loop.body, inputs, negated(outputs)),
        cond=loop.cond and known_jaxpr(loop.cond, of_consts + of_carry, [True]),
        num_consts=of_consts.count(False),
        num_carry=of_carry.count(False),
    )
    return negated(inputs), [True, *negated(outputs)], known._asdict()


define_partial_eval(loop_p, _known_part)
define_jvp(loop_p, _dependence, _primal, _forward, _transposed)
