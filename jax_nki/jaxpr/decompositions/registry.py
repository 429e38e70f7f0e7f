"""The table of decompositions, and the pass that applies them."""

import enum
import functools
from collections.abc import Callable, Collection
from typing import Any, NamedTuple, TypeVar

import jax
from jax.extend.core import ClosedJaxpr, JaxprEqn

from jax_nki import compat
from jax_nki.jaxpr.inlining import substitute
from jax_nki.jaxpr.tracing import trace_replacement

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
    COLLECTIVES = "Collectives"
    CONTROL = "Control flow and debugging"
    INTERNAL = None  # jax_nki's own primitives are not listed, and their parameters not checked.


class DecompositionContext(NamedTuple):
    """What a decomposition knows besides its operands.

    Attributes:
      platform: Where the kernel will run, "cpu" or "neuron". It is None if the caller only asks
        whether the jaxpr can be compiled.
    """

    equation: JaxprEqn
    platform: str | None

    @property
    def params(self) -> dict[str, Any]:
        return self.equation.params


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


def decompose(jaxpr: ClosedJaxpr, platform: str | None) -> ClosedJaxpr:
    """Applies the registered decompositions, also to their results, until none applies."""

    def replace(equation: JaxprEqn) -> ClosedJaxpr | None:
        entry = DECOMPOSITIONS.get(equation.primitive.name)
        if entry is None or why_not_decomposed(equation, platform):
            return None
        apply = functools.partial(entry.apply, DecompositionContext(equation, platform))
        return trace_replacement(equation, lambda *operands: jax.tree.leaves(apply(*operands)))

    return substitute(jaxpr, replace)
