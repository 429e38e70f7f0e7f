"""The table of lowering rules, each of which adds one primitive to the graph."""

import dataclasses
import enum
from collections.abc import Callable, Collection
from typing import Any, NamedTuple, TypeVar

from jax.core import ShapedArray
from jax.extend.core import JaxprEqn

from jax_nki.codegen.graph.shapes import Shape, long_axes, without
from jax_nki.ir import dtypes
from jax_nki.ir.dtypes import DType
from jax_nki.jaxpr.decompositions.registry import EquationContext, Section
from jax_nki.jaxpr.tracing import avals_of

_NUMERIC = ("float32", "bfloat16", "float16", "int32", "uint32", "int16", "uint16", "int8", "uint8")
DTYPES = {"bool": dtypes.uint8} | {name: dtypes.BY_NAME[name] for name in _NUMERIC}
NARROWED = {"int64": dtypes.int32, "float64": dtypes.float32}  # See `narrowing`.


def dtype_of(aval: ShapedArray) -> DType:
    """Returns the dtype that holds a value. A float0 gets uint8, but is never computed."""
    name = aval.dtype.name
    return DTYPES.get(name) or NARROWED.get(name) or dtypes.uint8


class Trait(enum.Flag):
    """What the optimizer may assume about a primitive. With no traits, it assumes nothing."""

    NONE = 0
    ELEMENTWISE = enum.auto()  # An element of the result needs only that element of each operand.
    REDUCTION = enum.auto()  # It reduces over `params["axes"]`, and may do so one axis at a time.
    MOVES_DATA = enum.auto()  # Every element of the result is an element of an operand.
    INDEXES = enum.auto()  # It reads or writes its first operand at positions given at run time.


@dataclasses.dataclass(frozen=True)
class LoweringContext(EquationContext):
    """What a rule knows besides its operands.

    Attributes:
      chunk_shape: The result's shape, if the rule is being applied to slices of the operands.
    """

    chunk_shape: Shape | None = None

    @property
    def shape(self) -> Shape:
        return self.result.shape if self.chunk_shape is None else self.chunk_shape

    @property
    def dtype(self) -> DType:
        return dtype_of(self.result)


AxisMaps = list[dict[int, int]]  # For each operand, its axis behind each axis of the result.


class Rule(NamedTuple):
    """How one primitive compiles. Each default is the safe choice.

    Attributes:
      apply: Takes a `LoweringContext` and the operands' arrays, and returns the results' arrays.
      section, note: Where the manual lists the primitive, and what it says about it.
      parameters: The parameters that `apply` reads, finds in the result's type, or may ignore
        because they change no value. Any other one is refused.
      axis_maps: Lets a slice of the result be computed from slices of the operands, in chunks or on
        two cores. The traits `ELEMENTWISE` and `REDUCTION` imply it.
      unsupported_reason: Says why an equation cannot be compiled and what to do, or gives None.
      fewest_instructions: Estimates an equation's size for `limits`, if one instruction for each
        tile of its largest array would be far off.
    """

    apply: Callable[..., Any]
    section: Section
    note: str = ""
    parameters: Collection[str] | None = ()
    traits: Trait = Trait.NONE
    axis_maps: Callable[[JaxprEqn], AxisMaps] | None = None
    unsupported_reason: Callable[[JaxprEqn], str | None] = lambda _: None
    fewest_instructions: Callable[[JaxprEqn], int] | None = None


RULES: dict[str, Rule] = {}
Function = TypeVar("Function", bound=Callable[..., Any])


def rule(section: Section, *names: str, **fields: Any) -> Callable[[Function], Function]:
    """Registers a function as the rule for the named primitives. `fields` are those of `Rule`."""
    if section is Section.INTERNAL:
        fields["parameters"] = None

    def register(apply: Function) -> Function:
        RULES.update(dict.fromkeys(names, Rule(apply, section, **fields)))
        return apply

    return register


def has_trait(equation: JaxprEqn, trait: Trait) -> bool:
    return trait in RULES[equation.primitive.name].traits


def axis_maps(equation: JaxprEqn) -> AxisMaps | None:
    """Returns None unless a slice of the result is known to need only slices of the operands."""
    rule, shapes = RULES[equation.primitive.name], [x.shape for x in avals_of(equation.invars)]
    if equation.primitive.multiple_results:
        return None
    if Trait.ELEMENTWISE in rule.traits:
        return [{axis: axis for axis in long_axes(shape)} for shape in shapes]
    if Trait.REDUCTION in rule.traits:
        return [dict(enumerate(without(range(len(shapes[0])), equation.params["axes"])))]
    return rule.axis_maps(equation) if rule.axis_maps else None
