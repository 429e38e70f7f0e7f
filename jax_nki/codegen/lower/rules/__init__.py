"""For each JAX primitive that compiles, the rule that adds it to the graph."""

from jax_nki.codegen.lower.registry import RULES
from jax_nki.codegen.lower.rules import (
    control,
    debugging,
    elementwise,
    indexing,
    reductions,
    shapes,
)
from jax_nki.codegen.lower.translate import Expand, translate, unsupported

__all__ = [
    "RULES",
    "Expand",
    "control",
    "debugging",
    "elementwise",
    "indexing",
    "reductions",
    "shapes",
    "translate",
    "unsupported",
]
