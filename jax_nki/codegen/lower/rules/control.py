"""Rules for loops and branches. By now, only those that are to stay so on the chip are left."""

import functools
import itertools
from collections.abc import Callable, Sequence

import numpy as np
from jax.core import ShapedArray
from jax.extend.core import ClosedJaxpr

from jax_nki.codegen.graph import Array, graph
from jax_nki.codegen.graph.shapes import Shape
from jax_nki.codegen.lower.limits import tiles
from jax_nki.codegen.lower.registry import LoweringContext, Section, Trait, dtype_of, rule
from jax_nki.codegen.lower.translate import translate_body
from jax_nki.ir.dtypes import int32, uint8
from jax_nki.jaxpr.control_flow import LoopParams, cond_p, loop_p, row_p
from jax_nki.jaxpr.inplace_updates import loop_chains, shared_chains
from jax_nki.jaxpr.masks import split
from jax_nki.jaxpr.tracing import avals_of

from ..builders import arrays, indexing, subnormals, values
from ..builders.arrays import elementwise
from ..builders.loops import State, build_loop

_STEPS = (0, 2**31 - 1)


def _state_like(aval: ShapedArray, initial: Array | None, is_stack: bool = False) -> State:
    bounds = (0, 1) if aval.dtype == np.bool_ else None
    return State(aval.shape, dtype_of(aval), initial, bounds, is_stack)


def _row_starts(k: Array, stack: Shape) -> list[Array]:
    return [k, *[arrays.full((), 0, int32)] * (len(stack) - 1)]


def _read_row(stack: Array, k: Array) -> Array:
    shape = stack.shape[1:]
    if not stack.size:
        return arrays.full(shape, 0, stack.dtype)
    row = indexing.dynamic_slice(stack, _row_starts(k, stack.shape), (1, *shape), in_hbm=True)
    return arrays.reshape(row, shape)


@rule(
    Section.INTERNAL,
    row_p.name,
    traits=Trait.INDEXES | Trait.MOVES_DATA,
    fewest_instructions=lambda equation: tiles(equation.outvars),
)
def _row(_: LoweringContext, stack: Array, k: Array) -> Array:
    return _read_row(stack, k)


def _write_row(stack: Array, k: Array, y: Array) -> Array:
    row, starts = arrays.reshape(y, (1, *y.shape)), _row_starts(k, stack.shape)
    return indexing.dynamic_update(stack, row, starts, in_hbm=True) if stack.size else stack


@rule(Section.INTERNAL, loop_p.name)
def _loop(ctx: LoweringContext, *operands: Array) -> list[Array]:
    loop = LoopParams(**ctx.params)
    (count,), consts, initial, xs = loop.split_operands(operands)
    types = avals_of(ctx.equation.outvars[1:])
    to_flush: list[int] = []
    # A carry that never changes is read where it lies, and so is not copied.
    unchanged = {i: initial[i] for i, chain in loop_chains(loop).items() if not chain.updates}

    def test(carry: Sequence[Array]) -> Array:
        assert loop.cond is not None
        return translate_body(loop.cond, [*consts, *carry])[0]

    def step(k: Array, *state: Array) -> list[Array]:
        k = _stepped(k, -1) if loop.reverse else k
        carry = [unchanged.get(i, state[i]) for i in range(loop.num_carry)]
        inputs = [k, *consts, *carry, *(_read_row(x, k) for x in xs)]
        carry, ys = split(translate_body(loop.body, inputs), loop.num_carry)
        to_flush[:] = (i for i, x in enumerate(carry) if subnormals.is_worth_flushing(x))
        stacks = [_write_row(state[loop.num_carry + i], k, y) for i, y in enumerate(ys)]
        flag = [arrays.cast(test(carry), int32)] if loop.cond else []
        return [k if loop.reverse else _stepped(k, 1), *carry, *stacks, *flag]

    states = [State((), int32, count if loop.reverse else arrays.full((), 0, int32), _STEPS)]
    states += (_state_like(aval, x, x is None) for aval, x in itertools.zip_longest(types, initial))
    if loop.cond:
        starts = test(initial)
        if count.dtype is uint8:  # Predication has put a boolean there.
            starts = arrays.where(count, starts, arrays.full((), 0, uint8))
        states.append(State((), int32, arrays.cast(starts, int32), (0, 1)))
    steps, *results = build_loop(None if loop.cond else count, states, step)
    steps = steps if loop.cond else count
    # The user sees an outermost loop's results, so subnormals are flushed from them. But a loop
    # with no trips must return its operands bit for bit.
    if not graph().scope.depth:
        has_run = elementwise(lambda value: value > 0, steps)
        for i in to_flush:
            results[i] = elementwise(subnormals.flushed_where, has_run, results[i])
    return [steps, *(unchanged.get(i, results[i]) for i in range(len(types)))]


def _stepped(k: Array, by: int) -> Array:
    """Advances a loop's counter. It cannot overflow, since the trip count is an int32."""
    advanced = elementwise(lambda value: value + by, k)
    advanced.node.narrow(*_STEPS)
    return advanced


def run_once_if(
    truth: Array,
    function: Callable[..., list[Array]],
    types: Sequence[ShapedArray],
    otherwise: Sequence[Array | None],
) -> list[Array]:
    """Returns `function(*otherwise)` if `truth`, and else `otherwise`, where None is undefined."""
    states = list(map(_state_like, types, otherwise))
    return build_loop(arrays.cast(truth, int32), states, function, is_branch=True)


@rule(Section.INTERNAL, cond_p.name)
def _cond(ctx: LoweringContext, index: Array, *operands: Array) -> Sequence[Array | None]:
    """Runs each branch or not, in turn. A result that some branch leaves as an operand, or that
    all only update, starts as that operand, and so is changed in place."""
    branches, types = ctx.params["branches"], avals_of(ctx.equation.outvars)
    chains = shared_chains(branches)
    unchanged = {i: operands[chain.source] for i, chain in chains.items() if not chain.updates}
    sources = {i: s for branch in branches for i, s in _forwarded(branch).items()}
    sources |= {i: chain.source for i, chain in chains.items()}
    changed = [i for i in range(len(types)) if i not in unchanged]

    def run(branch: ClosedJaxpr, *state: Array) -> list[Array]:
        carried = {sources[i]: x for i, x in zip(changed, state, strict=True) if i in sources}
        found = translate_body(branch, [carried.get(i, x) for i, x in enumerate(operands)])
        return [
            subnormals.flushed_array(x) if subnormals.is_worth_flushing(x) else x
            for x in map(found.__getitem__, changed)
        ]

    state: Sequence[Array | None] = [
        operands[sources[i]] if i in sources else None for i in changed
    ]
    for number, branch in enumerate(branches):
        if branch.eqns or len(sources) < len(types) or _forwarded(branch) != sources:
            taken = elementwise(functools.partial(values.compare, "equal", other=number), index)
            state = run_once_if(
                taken, functools.partial(run, branch), [types[i] for i in changed], state
            )
    results = {**unchanged, **dict(zip(changed, state, strict=True))}
    return [results[i] for i in range(len(types))]


def _forwarded(branch: ClosedJaxpr) -> dict[int, int]:
    """Maps the position of each result that is simply an operand to that operand's."""
    operands = {id(each): position for position, each in enumerate(branch.jaxpr.invars)}
    return {
        i: operands[id(each)] for i, each in enumerate(branch.jaxpr.outvars) if id(each) in operands
    }
