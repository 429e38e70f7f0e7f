"""The syntax of our loop and branch primitives. `ops/control` gives them types and rules.

    steps, *carry, *ys = loop_p.bind(count, *consts, *carry, *xs, **LoopParams(...)._asdict())
    results = cond_p.bind(index, *operands, branches=..., mode=...)

`loop_p` is a `scan` whose number of steps is decided at run time. `cond_p` runs one of several
jaxprs of the same signature, chosen by an index that is in range.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
from jax import Array, lax
from jax.core import ShapedArray
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal, Primitive

from jax_nki import compat
from jax_nki.jaxpr.layouts import row_type
from jax_nki.jaxpr.masks import split
from jax_nki.jaxpr.tracing import Arrays, FlatFunction, evaluate, trace, types_of
from jax_nki.jaxpr.varying import result_type, vary, varying_axes, with_varying, zeros

loop_p = compat.LowLevelPrimitive("nki_loop")
cond_p = compat.LowLevelPrimitive("nki_cond")
# Reads a row of a loop's `xs` as the loop would: from HBM, at a cost that ignores the length.
row_p = Primitive("row")
row_p.def_abstract_eval(lambda xs, k: with_varying(row_type(xs), varying_axes(k)))

T = TypeVar("T")
Types = list[ShapedArray]
Branches = tuple[ClosedJaxpr, ...]
Body = Callable[[Array, Arrays, Arrays, Arrays], Sequence[Arrays]]  # k, consts, carry, x: carry, y.
Condition = Callable[[Arrays, Arrays], Array]  # consts, carry: whether to go on.


class LoopParams(NamedTuple):
    """The parameters of `loop_p`.

    Attributes:
      body: Maps `(k, *consts, *carry, *x)` to `(*carry, *y)`.
      cond: If None, `k` runs from 0 to `count - 1`, or back from there if `reverse`. Otherwise `k`
        counts up while `cond(*consts, *carry)`. An integer `count` is then ignored, and a boolean
        one, which only predication makes, says whether the loop runs at all.
      length: The rows of each `ys`. Step `k` reads and writes row `min(k, length - 1)` of `xs`
        and `ys`, and the other rows of `ys` are undefined.
      unroll: How many steps a counted loop should take in each trip of the chip's loop, or 0 to
        let the compiler choose.
      is_masked: Whether the body masks finished lanes, so that more steps would change no carry.
        A device may then stop as soon as its own lanes have finished.
      max_steps, mode, call_jaxpr: These belong to `ops/control`. The passes only carry them along.
    """

    body: ClosedJaxpr
    cond: ClosedJaxpr | None
    num_consts: int
    num_carry: int
    length: int = 1
    reverse: bool = False
    max_steps: int | None = None
    mode: Any = None
    unroll: int = 1
    is_masked: bool = False
    call_jaxpr: object = None

    @property
    def jaxprs(self) -> list[ClosedJaxpr]:
        return [self.body, self.cond] if self.cond else [self.body]

    def split_operands(self, values: Sequence[T]) -> list[list[T]]:
        """Splits the operands, or a list laid out like them, into `[count], consts, carry, xs`."""
        return split(values, 1, self.num_consts, self.num_carry)

    def step(self, k: Array, consts: Arrays, carry: Arrays, x: Arrays) -> list[Arrays]:
        return split(evaluate(self.body, k, *consts, *carry, *x), self.num_carry)

    def test(self, consts: Arrays, carry: Arrays) -> Array:
        assert self.cond is not None
        return evaluate(self.cond, *consts, *carry)[0]

    def bind(self, *operands: jax.typing.ArrayLike) -> list[Arrays]:
        """Runs the loop, and returns `[steps], carry, ys`."""
        return split(loop_p.bind(*operands, **self._asdict()), 1, self.num_carry)

    def run_with(
        self, body: Body, cond: Condition | None, count: Array, *operands: Arrays
    ) -> list[Arrays]:
        """Runs other functions, with this loop's settings, on `consts, carry, xs`.

        `cond` is used only if this loop has a condition too.
        """
        types = map(types_of, operands)
        traced, captured = trace_loop(body, cond if self.cond else None, jax.typeof(count), *types)
        loop = LoopParams._make([*traced[:4], *self[4:-1], None])
        return loop.bind(count, *captured, *(x for part in operands for x in part))


class Stepper:
    """A call of `loop_p`, as functions of a state that is laid out like its results.

    A pass gives `run(jaxpr, *args)`, to evaluate the loop's jaxprs. Without it, only `lax` is used.
    """

    def __init__(
        self, loop: LoopParams, operands: Sequence[Array], run: Callable[..., Arrays] | None = None
    ) -> None:
        self.loop, self.run = loop, run or evaluate
        self._read_row = (
            row_p.bind if run else functools.partial(lax.dynamic_index_in_dim, keepdims=False)
        )
        (self.count,), self.consts, carry, self.xs = loop.split_operands(operands)
        types, _ = loop_p.abstract_eval(*types_of(operands), **loop._asdict())
        (steps,), _, stacks = split(types, 1, loop.num_carry)
        self.start = [*zeros([steps]), *carry, *zeros(stacks)]

    def proceeds(self, state: Arrays) -> Array:
        (steps,), carry, _ = split(state, 1, self.loop.num_carry)
        if self.loop.cond is None:
            return steps < self.count
        (proceeds,) = self.run(self.loop.cond, *self.consts, *carry)
        return proceeds & self.count if self.count.dtype == np.bool_ else proceeds

    def _index_and_row(self, steps: Array) -> tuple[Array, Array]:
        # The maximum tells the compiler the index's range.
        k = lax.max(self.count - 1 - steps if self.loop.reverse else steps, np.int32(0))
        return k, lax.min(k, lax.full_like(k, self.loop.length - 1))

    def body_inputs(self, state: Arrays) -> Arrays:
        k, row = self._index_and_row(state[0])
        x = [self._read_row(each, row) for each in self.xs]
        return [k, *self.consts, *state[1 : 1 + self.loop.num_carry], *x]

    def advance(self, state: Arrays, results: Arrays | None = None) -> Arrays:
        """Takes one step. The body's `results` may be given, if they are known."""
        if results is None:
            results = self.run(self.loop.body, *self.body_inputs(state))
        (carry, y), (_, row) = split(results, self.loop.num_carry), self._index_and_row(state[0])
        pairs = zip(state[1 + len(carry) :], y, strict=True)
        stacks = [lax.dynamic_update_index_in_dim(stack, new, row, 0) for stack, new in pairs]
        return [state[0] + 1, *carry, *stacks]


def bind_loop(
    until: Array | Callable[[Arrays], Array], advance: Callable[[Arrays], Arrays], start: Arrays
) -> Arrays:
    """For a pass: repeats `advance` so many times, or while a function of the state is true."""
    count, test = (np.int32(0), until) if callable(until) else (until, None)
    cond: Condition | None = None if test is None else lambda _, state: test(state)
    body: Body = lambda k, consts, state, x: (advance(state), [])  # noqa: E731
    loop, captured = trace_loop(body, cond, jax.typeof(count), [], types_of(start), [])
    return loop.bind(count, *captured, *start)[1]


def constant_count(equation: JaxprEqn) -> int | None:
    """Returns the trip count of a `loop_p` whose count is a literal, and otherwise None."""
    if equation.primitive is not loop_p or equation.params["cond"]:
        return None
    count = equation.invars[0]
    return int(count.val) if isinstance(count, Literal) else None


def trace_loop(
    body: Body, cond: Condition | None, count: ShapedArray, consts: Types, carry: Types, xs: Types
) -> tuple[LoopParams, Arrays]:
    """Traces a loop's functions, and returns the values that they close over too.

    Those go before `consts` among the operands. Each carry must already vary along every mesh axis
    that the body or the trip count gives it.
    """
    index = result_type((), np.int32, [count], varying_axes(count))
    rows = list(map(row_type, xs))

    def flat_body(k: Array, *args: Array) -> Arrays:
        new_carry, ys = body(k, *split(args, len(consts), len(carry)))
        return [*map(vary, new_carry, map(varying_axes, carry)), *ys]

    step = trace(flat_body, [index, *consts, *carry, *rows])
    test = cond and trace(lambda *args: [cond(*split(args, len(consts)))], [*consts, *carry])
    captured = [*step.consts, *(test.consts if test else ())]
    loop = LoopParams(step, test, len(captured) + len(consts), len(carry))
    if not captured:
        return loop, []
    middle, end, types = len(step.consts), len(captured), [*types_of(captured), *consts, *carry]
    open_step = trace(
        lambda k, *args: evaluate(step, k, *args[end:], consts=args[:middle]),
        [index, *types, *rows],
    )
    open_test = test and trace(lambda *xs: evaluate(test, *xs[end:], consts=xs[middle:end]), types)
    return loop._replace(body=open_step, cond=open_test), captured


def shared_consts(jaxprs: Sequence[ClosedJaxpr]) -> tuple[Arrays, tuple[tuple[int, ...], ...]]:
    """Returns the jaxprs' constants without repeats, and each jaxpr's indices into that list."""
    captured = {id(const): const for jaxpr in jaxprs for const in jaxpr.consts}
    place = {key: position for position, key in enumerate(captured)}
    places = tuple(tuple(place[id(const)] for const in jaxpr.consts) for jaxpr in jaxprs)
    return list(captured.values()), places


def unify_branches(jaxprs: Sequence[ClosedJaxpr]) -> tuple[Branches, Arrays]:
    """Gives jaxprs one signature, in which all their constants come first. Returns those too."""
    captured, places = shared_consts(jaxprs)
    axes = [varying_axes(*avals) for avals in zip(*(j.out_avals for j in jaxprs), strict=True)]

    def branch(position: int, *args: Array) -> Arrays:
        consts = [args[place] for place in places[position]]
        values = evaluate(jaxprs[position], *args[len(captured) :], consts=consts)
        return list(map(vary, values, axes))

    if not captured and not any(axes):
        return tuple(jaxprs), []
    types = types_of(captured) + list(jaxprs[0].in_avals)
    return tuple(trace(functools.partial(branch, i), types) for i in range(len(jaxprs))), captured


def switch(index: Array, functions: Sequence[FlatFunction], args: Arrays, mode: object) -> Arrays:
    """Traces `functions` and binds `cond_p`."""
    branches, captured = unify_branches([trace(each, types_of(args)) for each in functions])
    return cond_p.bind(index, *captured, *args, branches=branches, mode=mode)


def while_loop_arguments(
    run: Callable[..., Arrays], operands: Sequence[Array], params: dict[str, Any]
) -> tuple[Callable[[Arrays], Array], Callable[[Arrays], Arrays], Arrays]:
    """Turns a `lax` loop's equation back into the arguments of `while_loop`.

    The functions evaluate the equation's jaxprs with `run(jaxpr, *args)`.
    """
    cond_consts, body_consts, init = split(operands, params["cond_nconsts"], params["body_nconsts"])

    def test(carry: Arrays) -> Array:
        return run(params["cond_jaxpr"], *cond_consts, *carry)[0]

    def step(carry: Arrays) -> Arrays:
        return run(params["body_jaxpr"], *body_consts, *carry)

    if not params["cond_jaxpr"].out_avals[0].shape:
        return test, step, init

    # JAX has batched the loop: each lane has a condition, and the lanes lead every carry.
    def masked_step(carry: Arrays) -> Arrays:
        active = test(carry)

        def choose(new: Array, old: Array) -> Array:
            mask = lax.broadcast_in_dim(active, old.shape, range(active.ndim))
            return lax.select(mask, new, old)

        gated = [choose(value, lax.stop_gradient(value)) for value in carry]
        return list(map(choose, step(gated), carry))

    return lambda carry: test(carry).any(), masked_step, init
