"""Transformations from `Program` to `Program`. `docs/architecture.md` describes the steps."""

from jax_nki.ir.transforms.activity import Activity
from jax_nki.ir.transforms.forward import jvp
from jax_nki.ir.transforms.reverse import vjp

__all__ = ["Activity", "jvp", "vjp"]
