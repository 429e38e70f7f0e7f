"""Rules for calls, loops, branches and other kernels."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from jax_nki.codegen.graph import Array, Carry, Loop, LoopResult, Node, graph, ops
from jax_nki.codegen.graph.shapes import Bounds, Shape
from jax_nki.codegen.lower import limits
from jax_nki.codegen.lower.builders import arrays, indexing, matrices, slicing, subnormals, values
from jax_nki.codegen.lower.builders.arrays import elementwise
from jax_nki.codegen.lower.chunking import Operand
from jax_nki.codegen.lower.registry import DTYPES, Section, dtype_of, rule
from jax_nki.codegen.lower.rules.calls import PLAIN_CALLS, callee, scan_counts, solver_operands
from jax_nki.codegen.lower.rules.updates import Chain, carried_chains, shared_chains, updates_in
from jax_nki.codegen.lower.translate import LoweringContext, Translator
from jax_nki.ir.dtypes import DType, int32
from jax_nki.ir.statements import ForLoop, WhileLoop

_STEPS = (0, 2**31 - 1)


@rule(PLAIN_CALLS, Section.CONTROL, "Inlined.", inner=callee)
def _call(ctx: LoweringContext, *operands: Operand) -> list[Operand]:
    return ctx.translator.staged(callee(ctx.equation)[0], operands)


@rule(
    "custom_linear_solve",
    Section.CONTROL,
    "Inlined.",
    inner=lambda equation: [equation.params["jaxprs"].solve],
)
def _linear_solve(ctx: LoweringContext, *operands: Array) -> list[Array]:
    solve = ctx.params["jaxprs"].solve
    return ctx.translator.inline(solve, solver_operands(ctx.params, operands))


@rule(
    "scan",
    Section.CONTROL,
    "Also `lax.fori_loop` with static bounds. It is unrolled up to 10,000 equations, and beyond "
    "that is a nested on-chip loop, of at most 2²⁴ steps.",
    inner=callee,
)
def _scan(ctx: LoweringContext, *operands: Array) -> list[Array]:
    body, length = ctx.params["jaxpr"], ctx.params["length"]
    results: list[Any] = [variable.aval for variable in ctx.equation.outvars]
    fixed, carried = scan_counts(ctx.equation)
    consts, carry = operands[:fixed], list(operands[fixed : fixed + carried])
    if not limits.is_unrolled(ctx.equation):
        return _on_chip_loop(
            ctx.translator,
            lambda within, _, *state: within.inline(body, [*consts, *state]),
            None,
            arrays.full((), length, int32),
            carry,
            operands[fixed + carried :],
            results,
            reverse=ctx.params["reverse"],
            chains=carried_chains(body, fixed, carried),
        )[1:]
    order = slice(None, None, -1 if ctx.params["reverse"] else 1)
    rows = []
    for step in range(length)[order]:
        xs = [slicing.pick(x, 0, step) for x in operands[fixed + carried :]]
        outputs = ctx.translator.inline(body, [*consts, *carry, *xs])
        carry = outputs[:carried]
        rows.append(outputs[carried:])
    if not length:
        return carry + [arrays.full(aval.shape, 0, dtype_of(aval)) for aval in results[carried:]]
    return carry + [slicing.stack(each, 0) for each in zip(*rows[order], strict=True)]


@dataclasses.dataclass
class _State:
    """A carry, seen as an array."""

    shape: Shape
    carry: Carry | None  # None if the array is empty.
    value: Array

    def assign(self, value: Array) -> None:
        if self.carry is not None:
            self.carry.next_value = _laid_out(value, self.carry.node.shape2d)

    def final(self, loop: Node) -> Array:
        if self.carry is None:
            return self.value
        node = self.carry.node
        final = graph().append(
            LoopResult(self.carry), [loop], node.shape2d, node.dtype, node.bounds
        )
        return arrays.of(self.shape, final)


def _laid_out(x: Array, shape2d: tuple[int, int]) -> Node:
    return arrays.in_order(x, shape2d=shape2d)


class _LoopBuilder:
    """Makes one on-chip loop. Declare its state, then build its body inside `body()`."""

    def __init__(self, count: Array | None = None) -> None:
        self._count = count and count.node
        self._declared: list[tuple[Shape, DType, Bounds | None, Carry | None]] = []

    def declare(
        self,
        shape: Shape,
        dtype: DType,
        initial: Array | None,
        bounds: Bounds | None = None,
        is_stack: bool = False,
    ) -> None:
        carry = None
        if math.prod(shape):
            carry = Carry(initial and _laid_out(initial, arrays.default_layout(shape)), is_stack)
        self._declared.append((shape, dtype, bounds, carry))

    def declare_like(self, aval: Any, initial: Array | None, is_stack: bool = False) -> None:
        bounds = (0, 1) if aval.dtype == np.bool_ else None
        self.declare(aval.shape, dtype_of(aval), initial, bounds, is_stack)

    def build(self, step: Callable[..., Sequence[Array]], *, hoists: bool) -> list[Array]:
        """`step` maps the state to the next. With no count, its last piece says to go on."""
        effects = len(graph().effects)
        with graph().inside(hoists=hoists) as scope:
            states = [self._state(*each) for each in self._declared]
            for state, value in zip(states, step(*(each.value for each in states)), strict=True):
                state.assign(value)
        carries = [state.carry for state in states if state.carry is not None]
        loop = Loop(scope, carries, self._count, None if self._count else carries[-1])
        node = graph().append(loop)
        if len(graph().effects) > effects:
            graph().effects.append(node)
        return [state.final(node) for state in states]

    @staticmethod
    def _state(shape: Shape, dtype: DType, bounds: Bounds | None, carry: Carry | None) -> _State:
        if carry is None:
            return _State(shape, None, arrays.full(shape, 0, dtype))
        carry.node = graph().append(carry, (), arrays.default_layout(shape), dtype, bounds)
        return _State(shape, carry, arrays.of(shape, carry.node))


def _only_if_active(translator: Translator, x: Array) -> Array:
    """`x`, or zero within a predicated branch that is not taken."""
    if translator.active is None:
        return x
    return arrays.where(translator.active, x, arrays.full((), 0, x.dtype))


def _row_starts(k: Array, stack: Shape) -> list[Array]:
    return [k, *[arrays.full((), 0, int32)] * (len(stack) - 1)]


def _loop_parts(equation: Any) -> list[Any]:
    return [part for part in (equation.params["body"], equation.params["cond"]) if part is not None]


@rule(
    "nki_loop",
    Section.CONTROL,
    "`jax_nki.fori_loop` and `while_loop`. Within another, it is a nested on-chip loop.",
    inner=_loop_parts,
)
def _loop(ctx: LoweringContext, count: Array, *operands: Array) -> list[Array]:
    body, cond = ctx.params["body"], ctx.params["cond"]
    fixed, carried = ctx.params["num_consts"], ctx.params["num_carry"]
    consts = operands[:fixed]
    return _on_chip_loop(
        ctx.translator,
        lambda within, k, *state: within.inline(body, [k, *consts, *state]),
        cond and (lambda within, *carry: within.inline(cond, [*consts, *carry])),
        count,
        operands[fixed : fixed + carried],
        operands[fixed + carried :],
        [variable.aval for variable in ctx.equation.outvars[1:]],
        reverse=ctx.params["reverse"],
        chains=carried_chains(body, 1 + fixed, carried),
    )


def _on_chip_loop(
    translator: Translator,
    body: Callable[..., list[Array]],
    cond: Callable[..., list[Array]] | None,
    count: Array,
    initial: Sequence[Array],
    xs: Sequence[Array],
    types: Sequence[Any],
    *,
    reverse: bool,
    chains: Mapping[int, Chain],
) -> list[Array]:
    """The number of steps, the last carry and the stacks, of which the last two have `types`.

    `body` takes a translator, the step's number, the carry and a row of each of `xs`. `cond`
    takes a translator and the carry. `chains` says which carries a step only updates or keeps.
    """
    carried = len(initial)
    computed: list[int] = []
    # A carry that never changes is read where it lies, and so is not copied.
    kept = {i: initial[i] for i, chain in chains.items() if not chain.updates}
    inner = Translator(translator.expand)  # If the loop has no trips, nothing in it runs.

    def goes_on(carry: Sequence[Array], within: Translator) -> Array:
        assert cond is not None
        (truth,) = cond(within, *carry)
        return arrays.cast(_only_if_active(within, truth), int32)

    def step(k: Array, *state: Array) -> list[Array]:
        if reverse:
            k = _stepped(k, -1)
        rows = [
            indexing.dynamic_slice(x, _row_starts(k, x.shape), (1, *x.shape[1:]), in_hbm=True)
            if x.size
            else arrays.full((1, *x.shape[1:]), 0, x.dtype)
            for x in xs
        ]
        rows = [arrays.reshape(row, row.shape[1:]) for row in rows]
        outputs = body(inner, k, *(kept.get(i, state[i]) for i in range(carried)), *rows)
        following = outputs[:carried]
        computed.extend(i for i, x in enumerate(following) if subnormals.is_worth_flushing(x))
        for stack, y in zip(state[carried:], outputs[carried:], strict=False):
            row, starts = arrays.reshape(y, (1, *y.shape)), _row_starts(k, stack.shape)
            stack = (
                indexing.dynamic_update(stack, row, starts, in_hbm=True) if stack.size else stack
            )
            following.append(stack)
        flag = [] if cond is None else [goes_on(outputs[:carried], inner)]
        return [k if reverse else _stepped(k, 1), *following, *flag]

    count = _only_if_active(translator, count)
    builder = _LoopBuilder(count if cond is None else None)
    builder.declare((), int32, count if reverse else arrays.full((), 0, int32), _STEPS)
    for aval, start in itertools.zip_longest(types, initial):
        builder.declare_like(aval, start, is_stack=start is None)
    if cond is not None:
        builder.declare((), int32, goes_on(initial, translator), (0, 1))
    steps, *results = builder.build(step, hoists=True)
    steps = count if cond is None else steps
    if not graph().scope.depth:  # The user sees these. With no steps, they are the initial bits.
        has_run = elementwise(lambda value: value > 0, steps)
        for i in computed:
            results[i] = elementwise(subnormals.flushed_where, has_run, results[i])
    return [steps, *(kept.get(i, results[i]) for i in range(len(types)))]


def _stepped(k: Array, by: int) -> Array:
    """The next value of a loop's counter, which the trip count keeps from wrapping."""
    following = elementwise(lambda value: value + by, k)
    following.node.narrow(*_STEPS)
    return following


def _once_if(
    truth: Array,
    function: Callable[[], list[Array]],
    types: Sequence[Any],
    otherwise: Sequence[Array | None],
) -> list[Array]:
    """Runs `function` as a loop of one trip or none, since NKI 0.7 has no other branch."""
    builder = _LoopBuilder(arrays.cast(truth, int32))
    for aval, value in zip(types, otherwise, strict=True):
        builder.declare_like(aval, value)
    return builder.build(lambda *_: function(), hoists=False)


@rule(
    "nki_cond",
    Section.CONTROL,
    "`jax_nki.cond`. Within a loop or a branch, every branch runs and the results are selected.",
    inner=lambda equation: equation.params["branches"],
)
def _cond(ctx: LoweringContext, index: Array, *given: Array) -> list[Array]:
    branches, translator, operands = ctx.params["branches"], ctx.translator, list(given)
    if index.node.is_constant:
        return translator.inline(branches[int(index.node.value)], operands)
    types = [variable.aval for variable in ctx.equation.outvars]
    results: list[Any] = [None] * len(types)
    kept = shared_chains(branches)  # Each passes through all the predicated branches in turn.
    updates = updates_in(kept.values())
    for number, branch in enumerate(branches):
        taken = elementwise(functools.partial(values.compare, "equal", other=number), index)
        if not graph().scope.depth:
            run = functools.partial(_outermost_branch, translator, branch, operands)
            results = _once_if(taken, run, types, results)
            continue
        within = Translator(translator.expand, _only_if_active(translator, taken), updates)
        for position, new in enumerate(within.inline(branch, operands)):
            if position in kept:
                operands[kept[position].source] = new
            elif number and new.size:
                cases = subnormals.ready_to_mix([new, results[position]])
                new = arrays.broadcast(arrays.where(taken, *cases), new.shape)
            results[position] = new
    return results


def _outermost_branch(translator: Translator, branch: Any, operands: list[Array]) -> list[Array]:
    results = translator.inline(branch, operands)
    return [subnormals.flushed_array(x) if subnormals.is_worth_flushing(x) else x for x in results]


@rule("nki_kernel", Section.CONTROL, "A `jax_nki.kernel`, or one of `jax_nki`'s operations.")
def _kernel(ctx: LoweringContext, *operands: Array) -> list[Array]:
    kernel, lanes, active = ctx.params["kernel"], ctx.params["lanes"], ctx.translator.active
    types: list[Any] = [variable.aval for variable in ctx.equation.outvars]

    def run(operands: Sequence[Array]) -> list[Array]:
        calls = []
        for lane in np.ndindex(*lanes.shape):
            inputs = []
            for i, (x, (shape, _)) in enumerate(zip(operands, kernel.input_types, strict=True)):
                tensors = arrays.reshape(x, (math.prod(lanes.leading_shape(i)), *shape))
                inputs.append(slicing.pick(tensors, 0, int(np.dot(lane, lanes.strides(i)))))
            calls.append(_call_once(kernel, inputs))
        return [
            arrays.reshape(slicing.stack(results, 0), aval.shape)
            for results, aval in zip(zip(*calls, strict=True), types, strict=True)
        ]

    if active is None:
        return run(operands)
    # In a branch not taken its operands may be anything, and must neither stall it nor fault.
    program = kernel.program
    if any(isinstance(each, ForLoop | WhileLoop) for each in program.statements()):
        return _once_if(active, lambda: run(operands), types, [None] * len(types))
    views = (view for each in program.instructions() for view, _ in each.accesses)
    if any(view.index is not None for view in views):
        translator = ctx.translator
        return run([_only_if_active(translator, x) if x.dtype.is_integer else x for x in operands])
    return run(operands)


def _call_once(kernel: Any, inputs: Sequence[Array]) -> list[Array]:
    nodes = [matrices.flat(arrays.in_order(x)) for x in inputs]
    call = graph().append(ops.Call(kernel), nodes)
    results = []
    for position, (shape, dtype) in enumerate(kernel.output_types):
        shape2d = (1, math.prod(shape))
        node = graph().append(ops.CallResult(position), [call], shape2d, DTYPES[dtype.storage.name])
        results.append(arrays.stored(shape, node))
    return results
