"""The derivatives of a loop. Each is another loop, over the steps that were taken."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters import ad, partial_eval

from jax_nki.ops.control.jaxprs import (
    Mask,
    closure,
    evaluate,
    merged,
    perturbed_outputs,
    picked,
    restricted,
    split,
    trace,
    used_inputs,
)
from jax_nki.ops.control.known import (
    Part,
    define_partial_eval,
    known_jaxpr,
    negated,
    unknown_outputs,
)
from jax_nki.ops.control.loop import Loop, Values, loop_p
from jax_nki.ops.control.tangent import define_jvp


def _settled(loop: Loop, marked: Mask, reach: Callable[[Any, Mask], Mask]) -> tuple[Mask, Mask]:
    """The body's inputs and outputs that the marked operands reach, over any number of trips."""
    _, of_consts, given, of_xs = loop.operands(marked)
    of_results: list[bool] = []

    def spread(of_carry: Mask) -> Mask:
        of_results[:] = reach(loop.body, [False, *of_consts, *of_carry, *of_xs])
        return of_results[: loop.num_carry]

    of_carry = closure(given, spread)
    return [False, *of_consts, *of_carry, *of_xs], of_carry + of_results[len(given) :]


def _perturbed(moving: Mask, **params: Any) -> tuple[Mask, Mask]:
    loop = Loop(**params)
    with loop.mode.restored():
        inputs, outputs = _settled(loop, moving, perturbed_outputs)
    return inputs, [False, *outputs]


def _step(loop: Loop, args: Values, inputs: Mask, outputs: Mask) -> Any:
    """The body, as a function from its masked inputs to its masked outputs; then all outputs."""

    def step(*chosen: Any) -> tuple[Values, Values]:
        results = evaluate(loop.body, *merged(inputs, chosen, args))
        return picked(outputs[1:], results), results

    return step


def _forward(primals: Values, seeds: Values, inputs: Mask, outputs: Mask, **params: Any) -> Values:
    loop = Loop(**params)
    (count,), consts, carry, xs = loop.operands(primals)
    _, of_consts, of_carry, _ = loop.operands(inputs)
    d_consts, d_carry, d_xs = split(seeds, sum(of_consts), sum(of_carry))

    def body(k: Any, all_consts: Values, all_carry: Values, all_x: Values) -> Any:
        (a, da), (b, db), (c, dc) = map(
            split, (all_consts, all_carry, all_x), (len(consts), len(carry), len(xs))
        )
        args = [k, *a, *b, *c]
        _, tangents, results = jax.jvp(
            _step(loop, args, inputs, outputs), picked(inputs, args), da + db + dc, has_aux=True
        )
        return results[: len(carry)] + tangents[: len(db)], tangents[len(db) :]

    def cond(all_consts: Values, all_carry: Values) -> Any:
        return loop.test(all_consts[: len(consts)], all_carry[: len(carry)])

    _, all_carry, d_ys = loop.run(body, cond, count, consts + d_consts, carry + d_carry, xs + d_xs)
    return all_carry[len(carry) :] + d_ys


def _live(loop: Loop, inputs: Mask, outputs: Mask, given: Mask) -> tuple[Mask, Mask]:
    """Narrows the masks to what the cotangents `given` can reach.

    A zero must stay symbolic: a residual that ends at `sqrt(0)` would turn it into NaN.
    """
    types = loop.body.in_avals

    def linearized(*args: Any) -> Any:
        point, seeds = split(args, len(types))
        step = restricted(lambda *xs: evaluate(loop.body, *xs), point, inputs, outputs[1:])
        return jax.jvp(step, picked(inputs, point), seeds)[1]

    jaxpr = trace(linearized, types + [aval.to_tangent_aval() for aval in picked(inputs, types)])
    _, of_carry, of_ys = split(given, 1, loop.num_carry)

    def reached(of_carry: Mask) -> list[Values]:
        used = used_inputs(jaxpr, picked(outputs, [False, *of_carry, *of_ys]))[len(types) :]
        return loop.operands(merged(inputs, used, inputs))

    of_carry = closure(of_carry, lambda each: reached(each)[2])
    _, of_consts, _, of_xs = reached(of_carry)
    return [False, *of_consts, *of_carry, *of_xs], [False, *of_carry, *of_ys]


def _zeros(primal: Any) -> Any:
    return ad.zeros_like_aval(jax.typeof(primal).to_tangent_aval())


def _transposed(
    primals: Values, cotangents: Values, inputs: Mask, outputs: Mask, **params: Any
) -> Values:
    loop = Loop(**params)
    if loop.max_steps is None:
        raise ValueError(
            "reverse-mode differentiation of a loop whose trip count is decided at run time needs "
            "room for its states; pass max_steps=, the most steps that it will take"
        )
    (count,), consts, carry, xs = loop.operands(primals)
    seeds = merged(outputs, cotangents, [None] * len(outputs))
    live, live_outputs = _live(loop, inputs, outputs, [seed is not None for seed in seeds])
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
        step = _step(loop, point, live, live_outputs)
        return list(jax.vjp(step, *picked(live, point), has_aux=True)[1](seeds))

    seed_types = [aval.to_tangent_aval() for aval in picked(live_outputs[1:], loop.body.out_avals)]
    one_step, used = _pruned(trace(pull_back, loop.body.in_avals + seed_types))
    saved = loop.operands(used[: len(live)])[2]

    # One spare row takes the writes of any steps beyond `max_steps`.
    loop = loop._replace(length=loop.max_steps + 1)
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
define_jvp(loop_p, _perturbed, _forward, _transposed)
