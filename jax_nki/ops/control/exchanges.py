"""`lax.ppermute` and `lax.all_to_all` in an on-chip loop or branch."""

import warnings
from collections.abc import Mapping

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_nki import compat
from jax_nki.backends.world import World
from jax_nki.ir.errors import KernelWarning
from jax_nki.jaxpr.decompositions.registry import DecompositionContext, Section, decomposition
from jax_nki.jaxpr.source_info import current_line
from jax_nki.kernels import exchanges
from jax_nki.modes import current_mode
from jax_nki.ops.kernel_function import kernel
from jax_nki.ops.lowering import XLA_CANNOT_RUN_IT, is_left_to_xla
from jax_nki.ops.rings import numerics
from jax_nki.ops.rings.collectives import ring_all_gather
from jax_nki.ops.sharding import axis_names

_all_to_all_kernel, _permute_kernel = kernel(exchanges.all_to_all), kernel(exchanges.permute)


def unsupported_reason(context: DecompositionContext) -> str | None:
    """For any of `lax`'s collectives."""
    if context.params.get("axis_index_groups") is not None:
        return "leave out axis_index_groups, and give each group a mesh axis of its own"
    return None


def _needs_kernel(context: DecompositionContext) -> str | None:
    is_xlas = is_left_to_xla(context.platform, current_mode())
    return XLA_CANNOT_RUN_IT if is_xlas else unsupported_reason(context)


@decomposition(
    Section.COLLECTIVES,
    "all_to_all",
    note="The chip's own all-to-all. `axis_index_groups` is not supported.",
    parameters={"axis_index_groups", "axis_name", "concat_axis", "split_axis", "tiled"},
    unsupported_reason=_needs_kernel,
)
def _all_to_all(context: DecompositionContext, x: Array) -> Array:
    groups = World.current().groups(axis_names(context.params["axis_name"]))
    ranks, cut, joined = len(groups[0]), context.params["split_axis"], context.params["concat_axis"]
    shares = x.reshape(*x.shape[:cut], ranks, x.shape[cut] // ranks, *x.shape[cut + 1 :])
    shares = jnp.moveaxis(shares, cut, 0)
    if ranks > 1 and x.size and context.platform:
        numerics.check_chip_dtype("all_to_all", x.dtype)
        moved = _all_to_all_kernel(numerics.to_movable(shares).reshape(ranks, -1), groups)
        shares = numerics.from_movable(moved, x.dtype).reshape(shares.shape)
    return lax.collapse(jnp.moveaxis(shares, 0, joined), joined, joined + 2)


@decomposition(
    Section.COLLECTIVES,
    "ppermute",
    note="One step, if [the chip allows the permutation](meshes.md#collectives-in-a-body).",
    parameters={"axis_name", "perm"},
    unsupported_reason=_needs_kernel,
)
def _permute(context: DecompositionContext, x: Array) -> Array:
    world, axes = World.current(), axis_names(context.params["axis_name"])
    if compat.PPERMUTE_SORTS_AXES:
        axes = tuple(axis for axis in world.manual if axis in axes)
    groups = world.groups(axes)
    ranks = len(groups[0])
    sources = {target % ranks: source % ranks for source, target in context.params["perm"]}
    if len(set(sources.values())) < len(context.params["perm"]):
        raise ValueError(
            f"ppermute: perm is {list(context.params['perm'])}; let each device send once and "
            "receive once"
        )
    own, cycle = lax.axis_index(axes), _as_cycle(sources, ranks)
    pairs = tuple((group[cycle[i]], group[i]) for group in groups for i in cycle)
    target = current_mode().target
    if not x.size or all(source == i for i, source in sources.items()):
        moved = x
    elif cycle and all(target.are_linked(*pair) for pair in pairs):
        numerics.check_chip_dtype("ppermute", x.dtype)
        flat = numerics.to_movable(x)[None]
        flat = _permute_kernel(flat, pairs, groups) if context.platform else flat
        moved = numerics.from_movable(flat, x.dtype).reshape(x.shape)
    else:
        message = (
            f"ppermute: {target} permutes only round one cycle of directly linked devices, and "
            f"perm={list(context.params['perm'])} is not known to be one, so an on-chip loop or "
            f"branch gathers instead, which takes {ranks - 1} hops; if any ring order will do, "
            "jax_nki.ring_permute takes one"
        )
        warnings.warn_explicit(message, KernelWarning, *current_line())
        table = np.array([sources.get(i, i) for i in range(ranks)], np.int32)
        source = lax.dynamic_index_in_dim(table, own, keepdims=False)
        moved = lax.dynamic_index_in_dim(ring_all_gather(x, axes), source, keepdims=False)
    if len(sources) == ranks:
        return moved
    receives = lax.dynamic_index_in_dim(np.isin(range(ranks), [*sources]), own, keepdims=False)
    return jnp.where(receives, moved, jnp.zeros_like(moved))


def _as_cycle(sources: Mapping[int, int], ranks: int) -> dict[int, int]:
    """Closes a path through all the ranks. The result is empty unless that makes one cycle."""
    everyone = set(range(ranks))
    closed = dict(sources)
    if len(sources) == ranks - 1:
        closed[min(everyone - set(sources))] = min(everyone - set(sources.values()))
    visited, here = set(), 0
    while here in closed and here not in visited:
        visited.add(here)
        here = closed[here]
    return closed if visited == everyone else {}
