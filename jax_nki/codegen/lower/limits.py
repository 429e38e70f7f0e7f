"""Judges from an equation's types whether it is too large to compile, before any time is spent."""

from __future__ import annotations

import math
from typing import Any

from jax.extend.core import JaxprEqn

from jax_nki.codegen.lower.narrowing import has_wide_values
from jax_nki.codegen.lower.registry import RULES, Section
from jax_nki.codegen.tuning import TILE_SIZE
from jax_nki.ir.checks.limits import MAX_STATEMENTS
from jax_nki.ir.chips import MOVING_COLUMNS, PARTITIONS, STATIONARY_COLUMNS

_TILE_MACS = PARTITIONS * STATIONARY_COLUMNS * MOVING_COLUMNS
_MOST_ADDRESSED = 2**31  # A run-time offset is an int32, and counts elements.
_MOST_UNROLLED = 10_000  # Equations, which take some seconds to translate.
_MOST_STATIC_STEPS = 2**24  # At the chip's 7 microseconds a trip, two minutes.
_PASSES_OF_TOP_K = 8  # Over the array, for each result.


def size_problem(equation: JaxprEqn) -> str | None:
    """Why an equation that has a rule is too large for the chip, with the remedy, if it is."""
    name = equation.primitive.name
    if name == "scan" and (steps := _static_steps(equation)) > _MOST_STATIC_STEPS:
        return (
            f"it takes {steps:,} steps, which the chip would need minutes for, and the limit for "
            f"a static loop is {_MOST_STATIC_STEPS:,}; if you mean that, use jax_nki.fori_loop"
        )
    if RULES[name].section is Section.INDEXING and _size(equation.invars[0]) > _MOST_ADDRESSED:
        return (
            f"it indexes {equation.invars[0].aval.str_short()}, but the chip's offsets reach only "
            f"{_MOST_ADDRESSED:,} elements; split the array"
        )
    if name == "nki_loop" and max(map(_size, _stacks(equation)), default=0) > _MOST_ADDRESSED:
        return (
            f"max_steps is {equation.params['length'] - 1}, and so many states have more than the "
            f"{_MOST_ADDRESSED:,} elements that the chip's offsets reach; lower max_steps"
        )
    if not RULES[name].inner and (count := _own_instructions(equation)) > MAX_STATEMENTS:
        return (
            f"it would take at least {count:,} instructions, and the limit for a kernel is "
            f"{MAX_STATEMENTS:,}; do it a part at a time, in a jax_nki.fori_loop"
        )
    return None


def is_unrolled(scan: JaxprEqn) -> bool:
    """Whether a `scan` is short enough to unroll, which avoids a loop inside a loop."""
    equations, instructions = _unrolled_size(scan)
    # A 64-bit counter compiles only unrolled, where each of its values is seen to fit 32 bits.
    most = MAX_STATEMENTS if has_wide_values(scan) else _MOST_UNROLLED
    is_short = equations <= most and instructions <= MAX_STATEMENTS
    return is_short or scan.params["length"] <= 1


def _size(variable: Any) -> int:
    return int(variable.aval.size)


def _stacks(loop: JaxprEqn) -> list[Any]:
    fixed, carried = loop.params["num_consts"], loop.params["num_carry"]
    return [*loop.invars[1 + fixed + carried :], *loop.outvars[1 + carried :]]


def _inside(equation: JaxprEqn) -> list[JaxprEqn]:
    rule = RULES.get(equation.primitive.name)
    jaxprs = rule.inner(equation) if rule and rule.inner else ()
    return [each for jaxpr in jaxprs for each in jaxpr.eqns]


def _repeats(equation: JaxprEqn) -> int:
    return equation.params["length"] if equation.primitive.name == "scan" else 1


def _static_steps(equation: JaxprEqn) -> int:
    """The steps of the longest nest of static loops in an equation."""
    return _repeats(equation) * max(map(_static_steps, _inside(equation)), default=1)


def _unrolled_size(equation: JaxprEqn) -> tuple[int, int]:
    """How many equations, and about how many instructions, with every static loop unrolled."""
    sizes = [*map(_unrolled_size, _inside(equation))] or [(1, _own_instructions(equation))]
    equations, instructions = (_repeats(equation) * sum(each) for each in zip(*sizes, strict=True))
    return equations, instructions


def _own_instructions(equation: JaxprEqn) -> int:
    """About the fewest instructions that an equation with no others inside it can take."""
    name, params = equation.primitive.name, equation.params
    if name == "nki_kernel":
        kernel = params["kernel"]
        each = 1 if kernel.has_out_shape else kernel.program.size // kernel.target.lnc
        return int(params["lanes"].total * each)
    if name not in RULES or RULES[name].section in (Section.SHAPES, Section.CONTROL):
        return 0
    if name == "dot_general":
        first: Any = equation.invars[0].aval
        terms = math.prod(first.shape[axis] for axis in params["dimension_numbers"][0][0])
        return int(_size(equation.outvars[0]) * terms // _TILE_MACS)
    if RULES[name].section is Section.INDEXING:  # Only the part that is read or written counts.
        is_read = name in ("gather", "dynamic_slice")
        return max(map(_size, equation.outvars if is_read else equation.invars[1:])) // TILE_SIZE
    tiles = max(map(_size, (*equation.invars, *equation.outvars)), default=0) // TILE_SIZE
    return int(params["k"] * _PASSES_OF_TOP_K * max(tiles, 1)) if name == "top_k" else tiles
