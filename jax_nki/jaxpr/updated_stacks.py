"""The pass that updates a stack in place, where a `scan` reads each row and returns it changed.

That is how a model's layers usually pass on their KV cache. Taken literally, it would copy the
whole cache for every token.
"""

import dataclasses
import functools
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import ClosedJaxpr, JaxprEqn, Var

from jax_nki.jaxpr.control_flow import LoopParams, constant_count, row_p
from jax_nki.jaxpr.inlining import substitute
from jax_nki.jaxpr.inplace_updates import is_small_update
from jax_nki.jaxpr.interpreter import Interpreter
from jax_nki.jaxpr.masks import split
from jax_nki.jaxpr.tracing import Arrays, avals_of, trace_replacement


def update_stacks_in_place(jaxpr: ClosedJaxpr, least_size: int) -> ClosedJaxpr:
    """Turns each such pair of `xs` and `ys`, of more than `least_size` elements, into a carry."""

    def replace(equation: JaxprEqn) -> ClosedJaxpr | None:
        if constant_count(equation) != equation.params.get("length", 0):
            return None
        loop = LoopParams(**equation.params)
        stacks = avals_of(loop.split_operands(equation.invars)[-1])
        pairs: dict[int, _Pair] = {}
        for pair in filter(None, _pairs(loop)):
            if stacks[pair.x].size > least_size and stacks[pair.x].shape[0] == loop.length:
                pairs.setdefault(pair.x, pair)
        carried = functools.partial(_carried, loop, list(pairs.values()))
        return trace_replacement(equation, carried) if pairs else None

    return substitute(jaxpr, replace)


@dataclasses.dataclass(frozen=True)
class _Pair:
    """The body makes its row of `ys[y]` from that of `xs[x]`, by the updates that define these."""

    x: int
    y: int
    updates: frozenset[Var]


def _pairs(loop: LoopParams) -> list[_Pair | None]:
    body = loop.body.jaxpr
    rows = {id(each): x for x, each in enumerate(loop.split_operands(body.invars)[-1])}
    makers = {id(equation.outvars[0]): equation for equation in body.eqns if equation.outvars}

    def trace_back(y: int, atom: object) -> _Pair | None:
        updates = []
        while (maker := makers.get(id(atom))) and _can_move_to_stack(maker):
            updates += maker.outvars * (maker.primitive is not lax.copy_p)
            atom = maker.invars[0]
        return _Pair(rows[id(atom)], y, frozenset(updates)) if id(atom) in rows else None

    return [trace_back(y, atom) for y, atom in enumerate(body.outvars[loop.num_carry :])]


def _can_move_to_stack(equation: JaxprEqn) -> bool:
    if not is_small_update(equation):
        return equation.primitive is lax.copy_p
    indices = equation.invars[1:2] if equation.primitive is lax.scatter_p else equation.invars[2:]
    return all(aval.dtype == np.int32 for aval in avals_of(indices))  # As the row's number is.


@dataclasses.dataclass(frozen=True)
class _Updater(Interpreter):
    """Applies the pairs' updates to row `k` of `stacks`, which it changes as it goes."""

    pairs: Sequence[_Pair]
    stacks: Arrays
    k: Array

    def apply(self, equation: JaxprEqn, operands: Arrays) -> Sequence[Array]:
        for i, pair in enumerate(self.pairs):
            if pair.updates.intersection(equation.outvars):
                self.stacks[i] = _update_row(equation, self.stacks[i], self.k, *operands[1:])
                return [row_p.bind(self.stacks[i], self.k)]
        return super().apply(equation, operands)


def _update_row(equation: JaxprEqn, stack: Array, k: Array, *operands: Array) -> Array:
    if equation.primitive is not lax.scatter_p:
        update, *starts = operands
        return lax.dynamic_update_slice_p.bind(stack, update[None], k, *starts)
    (indices, update), numbers = operands, equation.params["dimension_numbers"]

    def inner(axes: Sequence[int]) -> tuple[int, ...]:
        return tuple(axis + 1 for axis in axes)

    numbers = numbers._replace(
        inserted_window_dims=(0, *inner(numbers.inserted_window_dims)),
        scatter_dims_to_operand_dims=(0, *inner(numbers.scatter_dims_to_operand_dims)),
        operand_batching_dims=inner(numbers.operand_batching_dims),
    )
    indices = jnp.concatenate([jnp.broadcast_to(k, (*indices.shape[:-1], 1)), indices], -1)
    options = {key: equation.params[key] for key in ("unique_indices", "mode")}
    return lax.scatter(stack, indices, update, numbers, **options)


def _carried(loop: LoopParams, pairs: Sequence[_Pair], *operands: Array) -> Arrays:
    retype = Interpreter.for_pass().retype
    _, consts, carry, xs = loop.split_operands(list(map(retype, operands)))
    paired_xs, paired_ys = [pair.x for pair in pairs], [pair.y for pair in pairs]

    def merged(positions: list[int], paired: Arrays, others: Arrays) -> Arrays:
        rest, found = iter(others), dict(zip(positions, paired, strict=True))
        return [found[i] if i in found else next(rest) for i in range(len(found) + len(others))]

    def step(k: Array, consts: Arrays, state: Arrays, rows: Arrays) -> list[Arrays]:
        carry, stacks = split(state, loop.num_carry)
        rows = merged(paired_xs, [row_p.bind(stack, k) for stack in stacks], rows)
        updater = _Updater.for_pass(pairs, stacks, retype(k))
        carry, ys = split(updater.evaluate(loop.body, k, *consts, *carry, *rows), loop.num_carry)
        return [carry + stacks, [y for i, y in enumerate(ys) if i not in paired_ys]]

    state = carry + [xs[i] for i in paired_xs]
    others = [x for i, x in enumerate(xs) if i not in paired_xs]
    count: Array = np.int32(loop.length)  # type: ignore[assignment]  # A literal stays one.
    steps, state, ys = loop.run_with(step, None, count, consts, state, others)
    carry, stacks = split(state, loop.num_carry)
    return [*steps, *carry, *merged(paired_ys, stacks, ys)]
