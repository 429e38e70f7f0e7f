"""Words the compiler's refusals in terms of the function and the line that the user wrote."""

from jax.extend.core import JaxprEqn

from jax_nki.codegen.lower.registry import RULES, Section
from jax_nki.ir.errors import KernelError, Location
from jax_nki.jaxpr.source_info import function_of, line_of

DRAW_FIRST = "draw the random numbers before the loop and index them"
_REMEDIES = {  # By how a primitive's name starts.
    ("random_", "threefry", "rng_"): DRAW_FIRST,
    ("ppermute", "all_to_all"): "use jax_nki's ring operations, such as jax_nki.ring_permute",
    ("pure_callback", "io_callback"): "the chip cannot call the host, so return the values instead",
}


def location_of(equation: JaxprEqn) -> Location | None:
    line = line_of(equation)
    return line and Location(*line)


def not_supported(equation: JaxprEqn) -> KernelError:
    """Makes the error for a primitive that has neither a lowering rule nor a decomposition."""
    name, subject = equation.primitive.name, _subject(equation)
    remedy = next((text for starts, text in _REMEDIES.items() if name.startswith(starts)), None)
    # The manual's table is of primitives, so name the one at fault if the function does not.
    cause = "" if remedy or subject.endswith(name) else f", because it uses {name}"
    remedy = remedy or (
        "compute it outside the loop or branch, write it with the operations in "
        "docs/supported-operations.md, or call a jax_nki.kernel that does it"
    )
    message = f"{subject} is not supported in an on-chip loop or branch{cause}; {remedy}"
    return KernelError(message, location=location_of(equation))


def cannot_compile(equation: JaxprEqn, problem: str) -> KernelError:
    """Makes the error for a supported primitive that is used in a way that is not."""
    message = f"cannot compile {_subject(equation)} for the chip: {problem}"
    return KernelError(message, location=location_of(equation))


def _subject(equation: JaxprEqn) -> str:
    name = equation.primitive.name
    is_ours = name in RULES and RULES[name].section is Section.INTERNAL
    return function_of(equation) or ("this loop, branch or kernel call" if is_ours else name)
