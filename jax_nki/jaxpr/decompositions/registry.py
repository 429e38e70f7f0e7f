"""The table of decompositions, and the pass that applies them."""

import dataclasses
import enum
import functools
from collections.abc import Callable, Collection
from typing import Any, NamedTuple, TypeVar

import jax
from jax.core import ShapedArray
from jax.extend.core import ClosedJaxpr, JaxprEqn

from jax_nki import compat
from jax_nki.jaxpr import complex_numbers, compound_types
from jax_nki.jaxpr.inlining import bodies, substitute
from jax_nki.jaxpr.stablehlo.lowering import expand
from jax_nki.jaxpr.tracing import avals_of, trace_replacement

Function = TypeVar("Function", bound=Callable[..., Any])


class Section(enum.Enum):
    """A heading in docs/supported-operations.md. It has no effect on how anything is compiled."""

    ARITHMETIC = "Arithmetic"
    FUNCTIONS = "Functions of floats"
    LOGIC = "Comparisons, logic and bits"
    CASTS = "Casts"
    SHAPES = "Shapes"
    INDEXING = "Indexing"
    REDUCTIONS = "Reductions and products"
    WINDOWS = "Convolutions and windows"
    LINEAR_ALGEBRA = "Linear algebra"
    RANDOM = "Random numbers"
    COLLECTIVES = "Collectives"
    CONTROL = "Control flow and debugging"
    INTERNAL = None  # jax_nki's own primitives are not listed, and their parameters not checked.


@dataclasses.dataclass(frozen=True)
class EquationContext:
    """The equation that a decomposition or a lowering rule is being applied to."""

    equation: JaxprEqn

    @property
    def params(self) -> dict[str, Any]:
        return self.equation.params

    @property
    def result(self) -> ShapedArray:
        """The type of the first result."""
        return avals_of(self.equation.outvars)[0]


@dataclasses.dataclass(frozen=True)
class DecompositionContext(EquationContext):
    """What a decomposition knows besides its operands.

    Attributes:
      platform: Where the kernel will run, "cpu" or "neuron". It is None if the caller only asks
        whether the jaxpr can be compiled.
    """

    platform: str | None


class Decomposition(NamedTuple):
    apply: Callable[..., Any]
    section: Section
    note: str
    parameters: Collection[str] | None
    unsupported_reason: Callable[[DecompositionContext], str | None]


DECOMPOSITIONS: dict[str, Decomposition] = {}


def decomposition(
    section: Section,
    *names: str,
    note: str = "",
    parameters: Collection[str] | None = (),
    unsupported_reason: Callable[[DecompositionContext], str | None] = lambda _: None,
) -> Callable[[Function], Function]:
    """Registers `function(context, *operands)`, written in JAX, as the meaning of some primitives.

    Args:
      section, note: Where the manual lists the primitives, and what it says about them.
      parameters: The parameters that the function accounts for. Any other one is refused.
        None accepts them all.
      unsupported_reason: Says why an equation cannot be decomposed and what to do, or gives None.
        If the primitive also has a lowering rule, such an equation is left to that.
    """

    def register(apply: Function) -> Function:
        known = None if section is Section.INTERNAL else parameters
        entry = Decomposition(apply, section, note, known, unsupported_reason)
        DECOMPOSITIONS.update(dict.fromkeys(names, entry))
        return apply

    return register


def why_not_decomposed(equation: JaxprEqn, platform: str | None) -> str | None:
    """Says why `decompose` leaves an equation whose primitive has a decomposition, if it does."""
    name, context = equation.primitive.name, DecompositionContext(equation, platform)
    entry = DECOMPOSITIONS[name]
    unknown = compat.unknown_parameter(name, equation.params, entry.parameters)
    return unknown or entry.unsupported_reason(context)


def decompose(
    jaxpr: ClosedJaxpr,
    platform: str | None,
    has_rule: Callable[[str], bool],
    is_kept: Callable[[JaxprEqn], bool] = lambda _: False,
) -> ClosedJaxpr:
    """Decomposes equations, and then their results, until only those that `has_rule` are left.

    A primitive with no rule and no decomposition is replaced by its own lowering. So is one that
    has a rule, if it works on keys, or on complex numbers in a way that `complex_numbers` lacks.
    An equation that `is_kept` stays as it is.
    """

    def replace(equation: JaxprEqn) -> ClosedJaxpr | None:
        name, types = equation.primitive.name, avals_of([*equation.invars, *equation.outvars])
        compound = any(map(compound_types.is_compound, types))
        is_final = has_rule(name) and not compound and name not in DECOMPOSITIONS
        if is_final or name in compound_types.CONVERSIONS or is_kept(equation):
            return None
        apply: Callable[..., Any]
        if bodies(equation):
            apply = functools.partial(compound_types.control_flow_on_parts, equation)
        elif name == "scatter" and equation.params["update_jaxpr"]:
            return None  # Its function takes whole values, so it cannot be applied to each part.
        elif name in complex_numbers.DECOMPOSITIONS and any(map(compound_types.is_complex, types)):
            apply = functools.partial(complex_numbers.DECOMPOSITIONS[name], equation)
        elif name not in DECOMPOSITIONS:
            return (
                None if compat.unknown_parameter(name, equation.params) else expand(equation).jaxpr
            )
        elif why_not_decomposed(equation, platform):
            return None
        else:
            apply = functools.partial(
                DECOMPOSITIONS[name].apply, DecompositionContext(equation, platform)
            )
        return trace_replacement(equation, lambda *operands: jax.tree.leaves(apply(*operands)))

    return substitute(jaxpr, replace)
