"""Estimates from types alone which loops to unroll or flatten, and which branches to skip."""

import math
from collections.abc import Iterable

from jax.extend.core import ClosedJaxpr, JaxprEqn

from jax_nki.codegen import tuning
from jax_nki.codegen.lower.limits import own_instructions
from jax_nki.codegen.lower.narrowing import has_wide_values
from jax_nki.codegen.lower.registry import Trait, has_trait
from jax_nki.ir.chips import PARTITIONS, Target
from jax_nki.jaxpr.control_flow import constant_count, loop_p
from jax_nki.jaxpr.flattening import Nest
from jax_nki.jaxpr.inlining import bodies
from jax_nki.jaxpr.tracing import avals_of


def _inside(jaxprs: Iterable[ClosedJaxpr]) -> list[JaxprEqn]:
    return [each for jaxpr in jaxprs for each in jaxpr.eqns]


def should_unroll(loop: JaxprEqn) -> bool:
    """Whether to unroll a loop with a constant count, which would otherwise be a nested one."""
    count = constant_count(loop) or 0
    size, has_loops = _unrolled_size(loop, count)
    # A 64-bit counter compiles only unrolled, where each of its values is seen to fit 32 bits.
    if has_wide_values(loop) or count <= max(loop.params["unroll"], 1):
        return count <= 1 or size <= tuning.MOST_INSTRUCTIONS
    return size <= tuning.UNROLLED_INSTRUCTIONS and count <= tuning.UNROLLED_STEPS and not has_loops


def steps_per_trip(target: Target, loop: JaxprEqn) -> int:
    """How many steps a counted loop should take in each trip.

    A trip drains the engines, so by default short steps that keep the tensor engine busy share one.
    """
    has_stacks = len(loop.outvars) > 1 + loop.params["num_carry"]  # They would have to be zeroed.
    if loop.params["unroll"] or has_stacks:
        return max(loop.params["unroll"], 1)
    products = sum(map(products_work, _inside(bodies(loop))))
    steps = min(
        round(tuning.AMPLE_TRIP_WORK * target.lnc / max(products, 1)), tuning.MOST_STEPS_A_TRIP
    )
    size, has_loops = _unrolled_size(loop, steps + 1)
    is_short = size <= tuning.UNROLLED_INSTRUCTIONS and not has_loops
    return max(steps, 1) if is_short and products >= tuning.TRIP_WORK else 1


def products_work(equation: JaxprEqn) -> float:
    """The tensor engine's time on an equation, in elements that the vector engine would process."""
    if equation.primitive.name != "dot_general":
        return 0
    (contracted, _), (batch, _) = equation.params["dimension_numbers"]
    x, y = avals_of(equation.invars)
    shared = math.prod(x.shape[axis] for axis in (*contracted, *batch))
    few, many = sorted([x.size, y.size])
    # Loading a tile of one operand takes as long as multiplying it by 64 columns of the other.
    products = many * max(few // max(shared, 1), PARTITIONS // 2)
    return products * (x.dtype.itemsize / 4) ** 2 / tuning.PRODUCTS_PER_ELEMENT


def _unrolled_size(equation: JaxprEqn, copies: int) -> tuple[int, bool]:
    """Estimates the instructions in copies of an equation's bodies, and says if a loop remains."""
    size, has_loops = 0, False
    for each in _inside(bodies(equation)):
        stays = constant_count(each) is None or not should_unroll(each)
        inner_size, inner_loops = _unrolled_size(each, 1 if stays else constant_count(each) or 0)
        largest = max((aval.size for aval in avals_of(each.outvars)), default=0)
        # Even within one tile, a matrix of several blocks takes a few instructions.
        size += inner_size + own_instructions(each) + 1 + min(largest // PARTITIONS**2, 4)
        has_loops |= inner_loops or (stays and each.primitive is loop_p)
    return copies * size, has_loops


def _work(equations: Iterable[JaxprEqn]) -> float:
    """Estimates the time of straight code, in elements processed. A loop takes for ever."""
    total = 0.0
    for each in equations:
        if each.primitive is loop_p:
            return math.inf
        sizes = [aval.size for aval in avals_of([*each.invars, *each.outvars])]
        if bodies(each):
            sizes = [0]
        elif has_trait(each, Trait.INDEXES):  # Only the part that is read or written counts.
            sizes = [size for size in sizes if size != sizes[0]] or sizes
        products = math.sqrt(math.prod(sizes)) if each.primitive.name == "dot_general" else 0
        total += tuning.INSTRUCTION_WORK * max(own_instructions(each), 1) + max(sizes, default=0)
        total += products / tuning.PRODUCTS_PER_ELEMENT + _work(_inside(bodies(each)))
    return total


def should_skip(target: Target, cond: JaxprEqn) -> bool:
    """Whether a nested `cond` should really branch, rather than run all its branches."""
    return target.has_nki_08 and _work(_inside(bodies(cond))) >= tuning.COSTLY_WORK


def should_flatten(target: Target, nest: Nest) -> bool:
    """Whether what flattening adds to each inner step is cheap, or no more than that step."""
    if len(nest.inner.outvars) > 1 + nest.inner.params["num_carry"]:
        return False  # Every step would have to pass on the rows that it stacks.
    tests = [each.params["cond"] for each in (nest.outer, nest.inner) if each.params["cond"]]
    sizes = [aval.size for each in (nest.outer, nest.inner) for aval in avals_of(each.outvars)]
    # Each step selects the whole state, so a large array could no longer be updated in place.
    state = sum(size * (tuning.DENSE_SHARE if size > tuning.TILE_SIZE else 1) for size in sizes)
    after = _work(nest.after.eqns)
    after = min(after, tuning.COSTLY_WORK / 2) if target.has_nki_08 else after
    added = _work(_inside([nest.before, *tests])) + after + state
    return added <= max(_work(nest.inner.params["body"].eqns), 2 * tuning.COSTLY_WORK)
