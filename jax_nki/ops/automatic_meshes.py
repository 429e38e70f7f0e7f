"""Warns where an automatic mesh would have XLA gather a kernel's operands.

XLA decides such shardings after lowering. The one public way to take part, `custom_partitioning`,
needs the compiler to call back into Python, which AWS does not document for Neuron.
"""

import contextlib
import contextvars
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import jax
from jax.interpreters import mlir

from jax_nki import compat
from jax_nki.ir.errors import KernelWarning
from jax_nki.jaxpr.layouts import count_devices
from jax_nki.jaxpr.source_info import current_line

_depth = contextvars.ContextVar("depth", default=0)


@contextlib.contextmanager
def inside_an_op() -> Iterator[None]:
    """Surrounds the lowering of an op's parts, which the op has already spoken for."""
    token = _depth.set(_depth.get() + 1)
    try:
        yield
    finally:
        _depth.reset(token)


def warn_of_gather(ctx: mlir.LoweringRuleContext, op: str, operands: Sequence[Any]) -> None:
    """Warns that every device will get the whole of `operands`, if XLA may have split them."""
    arrays = [aval for aval in operands if aval.size not in (0, 1)]
    if arrays and not _depth.get() and _may_split(ctx):
        message = (
            f"{op} is on a mesh with automatic axes, whose shardings a kernel cannot see, so on "
            f"the chip XLA gathers {arrays[0].str_short()}"
            f"{' and the other operands' * (len(arrays) > 1)} onto every device, and each does all "
            "the work; make the axes explicit (axis_types= of jax.make_mesh, or "
            "jax.sharding.explicit_axes), or call it inside jax.shard_map"
        )
        warnings.warn_explicit(message, KernelWarning, *current_line())


def _may_split(ctx: mlir.LoweringRuleContext) -> bool:
    typed = (aval.sharding.mesh for aval in ctx.avals_in)  # type: ignore[attr-defined]
    meshes = [jax.sharding.get_abstract_mesh(), *typed, compat.module_mesh(ctx)]
    if mesh := next((each for each in meshes if each is not None and not each.empty), None):
        return count_devices(mesh, mesh.auto_axes) > 1
    return (compat.device_count(ctx) or 1) > 1
