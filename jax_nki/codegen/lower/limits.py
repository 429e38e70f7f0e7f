"""Judges from an equation's types whether it is too large to compile, before any time is spent."""

from collections.abc import Sequence

from jax.extend.core import JaxprEqn

from jax_nki.codegen.lower.registry import RULES, Trait, has_trait
from jax_nki.codegen.tuning import MOST_INSTRUCTIONS, TILE_SIZE
from jax_nki.jaxpr.control_flow import LoopParams, constant_count, loop_p
from jax_nki.jaxpr.inlining import bodies
from jax_nki.jaxpr.tracing import Atom, avals_of

_MOST_ADDRESSED = 2**31  # A run-time offset is an int32, and counts elements.
_MOST_STATIC_STEPS = 2**24  # At the chip's 7 microseconds a trip, two minutes.


def size_problem(equation: JaxprEqn) -> str | None:
    """Says why a supported equation is too large for the chip and what to do, if it is."""
    if (steps := _static_steps(equation)) > _MOST_STATIC_STEPS:
        return (
            f"it takes {steps:,} steps, which the chip would need minutes for, and the limit for "
            f"a static loop is {_MOST_STATIC_STEPS:,}; if you mean that, use jax_nki.fori_loop"
        )
    if has_trait(equation, Trait.INDEXES) and _largest(equation.invars[:1]) > _MOST_ADDRESSED:
        return (
            f"it indexes {equation.invars[0].aval.str_short()}, but the chip's offsets reach only "
            f"{_MOST_ADDRESSED:,} elements; split the array"
        )
    if equation.primitive is loop_p and _largest(_stacks(equation)) > _MOST_ADDRESSED:
        remedy = f"max_steps is {equation.params['length'] - 1}; lower it"
        return (
            f"the rows that it stacks have more than the {_MOST_ADDRESSED:,} elements that the "
            f"chip's offsets reach; {remedy if equation.params['mode'] else 'shorten the scan'}"
        )
    if not bodies(equation) and (count := own_instructions(equation)) > MOST_INSTRUCTIONS:
        return (
            f"it would take at least {count:,} instructions, and the limit for one operation is "
            f"{MOST_INSTRUCTIONS:,}; do it a part at a time, in a jax_nki.fori_loop"
        )
    return None


def _largest(atoms: Sequence[Atom]) -> int:
    return max((aval.size for aval in avals_of(atoms)), default=0)


def _stacks(equation: JaxprEqn) -> list[Atom]:
    loop = LoopParams(**equation.params)
    return [*loop.split_operands(equation.invars)[-1], *equation.outvars[1 + loop.num_carry :]]


def _static_steps(equation: JaxprEqn) -> int:
    """Counts the steps of the longest nest of `scan`s, whose loops have no mode, in an equation."""
    steps = 1 if equation.params.get("mode") else constant_count(equation) or 1
    inside = (each for body in bodies(equation) for each in body.eqns)
    return steps * max(map(_static_steps, inside), default=1)


def own_instructions(equation: JaxprEqn) -> int:
    """Estimates the fewest instructions that an equation with no others inside it can take."""
    if estimate := RULES[equation.primitive.name].fewest_instructions:
        return estimate(equation)
    return 0 if bodies(equation) else tiles([*equation.invars, *equation.outvars])


def tiles(atoms: Sequence[Atom]) -> int:
    """Counts the full tiles in the largest of these arrays."""
    return _largest(atoms) // TILE_SIZE
