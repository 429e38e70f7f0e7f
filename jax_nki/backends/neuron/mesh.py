"""Guards for collectives, where AWS does not document how ranks and rings come about."""

import itertools
import warnings
from collections.abc import Iterable

import jax
from jax.interpreters import mlir

from jax_nki.backends.world import World
from jax_nki.ir.chips import Target
from jax_nki.ir.errors import KernelError, KernelWarning
from jax_nki.ir.values import Groups

# The sizes of group for which AWS's own library runs a ring on trn2.
_TRN2_RING_SIZES = (4, 8, 16, 32, 64, 128)
_WAY_OUT = 'for the ring ops, jax_nki.target(collectives="xla") uses XLA\'s collectives instead'


def check_mesh(
    ctx: mlir.LoweringRuleContext,
    world: World,
    target: Target,
    groups_list: Iterable[Groups | None],
) -> None:
    """Checks the ranks of a call that has collectives. `None` stands for a rank query.

    Raises:
      KernelError: The mesh does not hold the devices in their own order.
    """
    if world.manual and (mesh := _concrete_mesh(ctx)) is not None:
        _check_order(list(mesh.devices.flat))
    for groups in dict.fromkeys(groups_list):
        doubtful = [group for group in groups or () if not _is_known_ring(group, target)]
        if doubtful:
            warnings.warn(
                f"the ranks {list(doubtful[0])} are not known to form a ring on {target}, and the "
                f"Neuron runtime may refuse them. {_known_rings(target)}; {_WAY_OUT}",
                KernelWarning,
                stacklevel=2,
            )


def _concrete_mesh(ctx: mlir.LoweringRuleContext) -> jax.sharding.Mesh | None:
    mesh = getattr(ctx.module_context.axis_context, "mesh", None)
    if isinstance(mesh, jax.sharding.Mesh):
        return mesh
    # Under jax.set_mesh, shard_map keeps only the abstract mesh.
    try:
        ambient = jax.sharding.get_mesh()
    except ValueError:  # This lowering was asked for while tracing.
        return None
    return ambient if mesh is not None and ambient.shape_tuple == mesh.shape_tuple else None


def _check_order(devices: list[jax.Device]) -> None:
    """NKI's ranks may be mesh positions or device numbers; this makes sure that they agree."""
    # Ids have gaps between processes, so a device's number is its place in the list.
    numbers = {device: i for i, device in enumerate(jax.devices(devices[0].platform))}
    order = [numbers[device] for device in devices]
    if order != list(range(len(order))):
        raise KernelError(
            f"the mesh holds devices {order}, but NKI collectives on Neuron need them in the order "
            f"of jax.devices(), from the first; build the mesh that way or, {_WAY_OUT}"
        )


def _is_known_ring(group: tuple[int, ...], target: Target) -> bool:
    steps = {after - before for before, after in itertools.pairwise(group)}
    if target.chip.name == "trn2":
        return steps == {1} and len(group) in _TRN2_RING_SIZES and group[0] % len(group) == 0
    return target.chip.name == "trn3" and len(steps) == 1 and min(steps) > 0


def _known_rings(target: Target) -> str:
    if target.chip.name == "trn2":
        return f"Aligned runs of consecutive ranks do, of the sizes {_TRN2_RING_SIZES}"
    if target.chip.name == "trn3":
        return "Two or more evenly spaced ranks do, in rising order"
    return "AWS documents rings only for trn2 and trn3"
