"""Words the compiler's refusals in terms of the function and the line that the user wrote."""

from collections.abc import Sequence

from jax.extend.core import JaxprEqn

from jax_nki.codegen.lower.registry import RULES, Section
from jax_nki.ir.errors import KernelError, Location
from jax_nki.jaxpr.checks import CALLBACKS
from jax_nki.jaxpr.source_info import function_of, line_of
from jax_nki.jaxpr.stablehlo.lowering import expand

_REMEDIES = {  # By how a primitive's name starts.
    ("rng_",): "in place of an rbg key, use jax.random.key(seed, impl='threefry2x32')",
    CALLBACKS: "the chip cannot call the host, so return the values, or only raise, in a branch",
}


def location_of(equation: JaxprEqn) -> Location | None:
    line = line_of(equation)
    return line and Location(*line)


def not_supported(equation: JaxprEqn) -> KernelError:
    """Makes the error for a primitive with no rule, no decomposition and no readable lowering."""
    name, subject = equation.primitive.name, subject_of(equation)
    remedy = next((text for starts, text in _REMEDIES.items() if name.startswith(starts)), None)
    # The manual's table is of primitives, so name the one at fault if the function does not.
    is_named = subject.endswith(name) or (remedy and name not in CALLBACKS)
    cause = "" if is_named else f", because it uses {name}"
    if not remedy and (unreadable := expand(equation).unreadable):
        cause += f" (its lowering for Neuron uses {unreadable})"
    remedy = remedy or (
        "compute it outside the loop or branch, write it with the operations in "
        "docs/supported-operations.md, or call a jax_nki.kernel that does it"
    )
    message = f"{subject} is not supported in an on-chip loop or branch{cause}; {remedy}"
    return KernelError(message, location=location_of(equation))


def cannot_compile(equation: JaxprEqn, problem: str) -> KernelError:
    """Makes the error for a supported primitive that is used in a way that is not."""
    message = f"cannot compile {subject_of(equation)} for the chip: {problem}"
    return KernelError(message, location=location_of(equation))


def combine_errors(errors: Sequence[KernelError]) -> KernelError:
    """Makes one error that lists them all, and has the location of the first."""
    problems = dict.fromkeys((each.location, each.problem) for each in errors)
    (location, first), *others = problems
    rest = "".join(f"\nAlso, at {line}: {problem}" for line, problem in others)
    return KernelError(first + rest, errors[0].kernel, location)


def subject_of(equation: JaxprEqn) -> str:
    name = equation.primitive.name
    is_ours = name in RULES and RULES[name].section is Section.INTERNAL
    return function_of(equation) or ("this loop, branch or kernel call" if is_ours else name)
