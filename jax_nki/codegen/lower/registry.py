"""The table of rules, which also says what is supported."""

from __future__ import annotations

import enum
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

from jax_nki.ir import dtypes
from jax_nki.ir.dtypes import DType

DTYPES = {"bool": dtypes.uint8} | {
    name: dtypes.BY_NAME[name]
    for name in [
        "float32",
        "bfloat16",
        "float16",
        "int32",
        "uint32",
        "int16",
        "uint16",
        "int8",
        "uint8",
    ]
}
NARROWED = {"int64": dtypes.int32, "float64": dtypes.float32}  # See `narrowing`.


def dtype_of(aval: Any) -> DType:
    """The dtype that holds a value. One of any other type is never computed."""
    name = aval.dtype.name
    return DTYPES.get(name) or NARROWED.get(name) or dtypes.uint8


class Section(enum.Enum):
    ARITHMETIC = "Arithmetic"
    FUNCTIONS = "Functions of floats"
    LOGIC = "Comparisons, logic and bits"
    CASTS = "Casts"
    SHAPES = "Shapes"
    INDEXING = "Indexing"
    REDUCTIONS = "Reductions and products"
    CONTROL = "Calls and control flow"


class Rule(NamedTuple):
    """How one primitive compiles.

    Attributes:
      apply: Takes a `LoweringContext` and the operands' arrays, and returns the results' arrays.
      note: What a user should know, for the manual.
      unsupported_reason: Given an equation, what about it cannot compile and the remedy, or None.
      inner: Given an equation, the jaxprs that `apply` translates.
    """

    apply: Callable[..., Any]
    section: Section
    note: str
    unsupported_reason: Callable[[Any], str | None] | None
    inner: Callable[[Any], Sequence[Any]] | None


RULES: dict[str, Rule] = {}
Function = TypeVar("Function", bound=Callable[..., Any])


def rule(
    names: str,
    section: Section,
    note: str = "",
    *,
    unsupported_reason: Callable[[Any], str | None] | None = None,
    inner: Callable[[Any], Sequence[Any]] | None = None,
) -> Callable[[Function], Function]:
    """Registers a function as the rule for the primitives in `names`, which has spaces between."""

    def register(apply: Function) -> Function:
        RULES.update(
            dict.fromkeys(names.split(), Rule(apply, section, note, unsupported_reason, inner))
        )
        return apply

    return register
