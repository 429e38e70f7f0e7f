"""The mesh around a kernel call, and how NKI's ranks map onto it."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Hashable, Sequence

import jax
import numpy as np

from jax_nki.ir.errors import KernelError
from jax_nki.ir.program import Program
from jax_nki.ir.values import Groups


@dataclasses.dataclass(frozen=True)
class World:
    """The enclosing `shard_map`'s mesh; it has no axes outside one.

    A rank is a position in `mesh.devices.flat`, as in XLA's own collectives.
    """

    names: tuple[Hashable, ...] = ()
    sizes: tuple[int, ...] = ()
    manual: tuple[Hashable, ...] = ()  # In mesh order.

    @classmethod
    def current(cls) -> World:
        mesh = jax.sharding.get_abstract_mesh()
        manual = tuple(name for name in mesh.axis_names if name in mesh.manual_axes)
        return cls(tuple(mesh.axis_names), tuple(mesh.axis_sizes), manual) if manual else cls()

    @property
    def size(self) -> int:
        return math.prod(self.sizes)

    def groups(self, axes: Sequence[Hashable]) -> Groups:
        """The ranks that differ only along `axes`, each group in the order of `lax.axis_index`."""
        dims = [self.names.index(axis) for axis in axes]
        ranks = np.moveaxis(np.arange(self.size).reshape(self.sizes), dims, range(-len(dims), 0))
        group_size = math.prod(self.sizes[dim] for dim in dims)
        return tuple(map(tuple, ranks.reshape(-1, group_size).tolist()))

    def manual_groups(self, groups: Groups) -> Groups:
        """`groups` in the numbering of `lax.axis_index(self.manual)`, without repeats."""
        position = {rank: i for group in self.groups(self.manual) for i, rank in enumerate(group)}
        return tuple(dict.fromkeys(tuple(position[rank] for rank in group) for group in groups))

    def axes_crossed(self, program: Program) -> frozenset[Hashable]:
        """The axes along which collectives and rank queries can make `program`'s results differ.

        Raises:
          KernelError: The program names ranks that do not fit this mesh.
        """
        axes: set[Hashable] = set()
        for use, location in program.rank_uses.items():
            try:
                axes |= self._axes_of(use.groups, use.are_pairs)
            except KernelError as error:
                raise KernelError(error.problem, program.name, location) from None
        return frozenset(axes)

    def _axes_of(self, groups: Groups | None, are_pairs: bool) -> set[Hashable]:
        if groups is None:
            axes = set(self.names)
        else:
            self._check_ranks(groups, are_pairs)
            axes = {name for dim, name in enumerate(self.names) if self._differ(groups, dim)}
        automatic = [
            name
            for name, size in zip(self.names, self.sizes, strict=True)
            if name in axes and name not in self.manual and size > 1
        ]
        if automatic:
            raise KernelError(
                f"its ranks depend on the mesh axes {automatic}, which are not manual here; "
                "add them to shard_map's axis_names"
            )
        return axes & set(self.manual)

    def _check_ranks(self, groups: Groups, are_pairs: bool) -> None:
        named = {rank for group in groups for rank in group}
        present = set(range(self.size))
        if named <= present and (are_pairs or named == present):
            return
        listed = [list(group) for group in groups]
        if not self.manual:
            raise KernelError(
                f"it has a collective over ranks {listed}; call it inside jax.shard_map"
            )
        raise KernelError(
            f"the groups {listed} must hold each of the mesh's {self.size} ranks once; "
            "take them from jax_nki.replica_groups(axis_name)"
        )

    def _differ(self, groups: Groups, dim: int) -> bool:
        """Whether a step along `dim` stays in a group, or leads to a group of another form."""
        ranks = np.arange(self.size).reshape(self.sizes)
        coordinate = np.indices(self.sizes)[dim].ravel()
        if any(len(set(coordinate[list(group)])) > 1 for group in groups):
            return True
        step = np.roll(ranks, 1, dim).ravel()
        return {tuple(step[list(group)].tolist()) for group in groups} != set(groups)


def ring_order(size: int, channel: int, seed: int | None) -> tuple[int, ...]:
    """Off Neuron, a group's indices in ring order: each sends to the next, and so round."""
    if seed is None:
        return tuple(range(size))
    # RandomState's stream is frozen, so a seed means the same ring under every NumPy.
    return tuple(np.random.RandomState([seed % 2**32, size, channel]).permutation(size).tolist())
