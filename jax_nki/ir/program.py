"""A recorded kernel: its inputs and outputs, and a block of statements for each core."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator
from typing import NamedTuple

from jax_nki.ir import liveness
from jax_nki.ir.chips import Target
from jax_nki.ir.effects import Effect
from jax_nki.ir.enums import MemoryRegion
from jax_nki.ir.errors import Location
from jax_nki.ir.statements import Block, Instruction, Statement, walk
from jax_nki.ir.transfers import CollectivePattern
from jax_nki.ir.values import Groups, Tensor, View


class RankUse(NamedTuple):
    """The ranks that a collective or a rank query involves; all of them if `groups` is None."""

    groups: Groups | None
    are_pairs: bool = False


@dataclasses.dataclass
class Program:
    """A kernel specialised for its argument types and a target.

    Attributes:
      inputs: The tensor arguments, in `shared_hbm`.
      outputs: What the kernel returns; each is a whole HBM tensor, perhaps an input or reshaped.
      cores: One block for each core of the target.
      rewritten: Whether the source used forms that NKI 0.7 lacks, and that were recorded as their
        documented equivalents. AWS's compiler must then be given the print, not the source.
      needs_nki_08: What the program uses that came with NKI 0.8, and where.
    """

    name: str
    target: Target
    inputs: tuple[Tensor, ...]
    outputs: tuple[View, ...]
    cores: tuple[Block, ...]
    rewritten: bool = dataclasses.field(default=False, compare=False)
    needs_nki_08: dict[str, Location] = dataclasses.field(default_factory=dict, compare=False)

    def statements(self) -> Iterator[Statement]:
        return walk(itertools.chain(*self.cores))

    def instructions(self) -> Iterator[Instruction]:
        return iter(self._instructions)

    @functools.cached_property
    def _instructions(self) -> list[Instruction]:
        return [each for each in self.statements() if isinstance(each, Instruction)]

    @functools.cached_property
    def lifetimes(self) -> list[dict[int, liveness.Lifetime]]:
        """For each core, the lifetime of each tensor that it uses, by its id."""
        return [liveness.lifetimes(block) for block in self.cores]

    def peak(self, space: MemoryRegion) -> liveness.Peak:
        """Returns the peak use of SBUF or PSUM, on the core that uses more of it."""
        return max((liveness.peak(each, space) for each in self.lifetimes), key=lambda x: x.nbytes)

    @functools.cached_property
    def written(self) -> set[int]:
        """The ids of the tensors that either core writes to."""
        return {key for core in self.lifetimes for key, x in core.items() if x.last_write >= 0}

    @functools.cached_property
    def written_inputs(self) -> tuple[int, ...]:
        """The positions of the inputs that the kernel writes to."""
        return tuple(i for i, tensor in enumerate(self.inputs) if tensor.id in self.written)

    @functools.cached_property
    def rank_uses(self) -> dict[RankUse, Location]:
        """Each way in which the kernel depends on other ranks, and where it first does."""
        uses: dict[RankUse, Location] = {}
        for each in self.instructions():
            if each.spec.rank_query is not None:
                query = each.spec.rank_query(**each.arguments)
                uses.setdefault(RankUse(query.groups), each.location)
            for pattern, groups, _ in (transfer.route for transfer in each.transfers()):
                uses.setdefault(RankUse(groups, pattern is CollectivePattern.PAIRS), each.location)
        return uses

    @functools.cached_property
    def communicates(self) -> bool:
        return any(each.has(Effect.COLLECTIVE) for each in self.instructions())

    @functools.cached_property
    def size(self) -> int:
        """How many instructions there are, over all cores."""
        return len(self._instructions)
