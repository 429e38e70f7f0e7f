"""What a dynamic loop saves on each trip, and the loop that goes back over those trips."""

from __future__ import annotations

from collections.abc import Callable

from jax_nki.ir import dtypes
from jax_nki.ir.derivatives.emitter import Emitter
from jax_nki.ir.enums import PRIVATE_HBM
from jax_nki.ir.errors import KernelError
from jax_nki.ir.operators import Operator
from jax_nki.ir.statements import Block, ForLoop, WhileLoop, constant_trips
from jax_nki.ir.transforms.rewriting import with_blocks
from jax_nki.ir.values import Index, Register, RegisterKind, View

_ADD, _MINIMUM, _MAXIMUM = map(Operator, ("add", "minimum", "maximum"))


class Tape:
    """A stack in HBM for each saved tile, with a row for every trip that the loop may ever take.

    Attributes:
      trips: A cell that counts the trips of the loop's latest run.
      overflow: A cell that is nonzero once a run has taken more than `max_steps`, if that matters.
    """

    def __init__(
        self,
        e: Emitter,
        prologue: Block,
        loop: ForLoop | WhileLoop,
        outer: Tape | None,
        max_steps: int | None,
        kernel: str,
    ) -> None:
        self._e, self._prologue, self._kernel = e, prologue, kernel
        self._loop, self._outer = loop, outer
        self._constant_trips = constant_trips(loop)
        self._bound = max_steps if self._constant_trips is None else self._constant_trips
        self._rows = 0
        self._stacks: list[list[View]] = outer._stacks if outer else []  # Those of the whole nest.
        self.overflow: View | None = None
        with e.within([prologue]):
            self._height, self._slot, self.trips = (
                e.full((1, 1), 0, dtypes.int32) for _ in range(3)
            )

    def _capacity(self) -> int:
        if self._bound is None:
            raise KernelError(
                "reverse mode must save values from each trip of this loop, but only the chip "
                "knows how many there are; pass max_steps= to jax_nki.kernel",
                self._kernel,
                self._loop.location,
            )
        if self._constant_trips is None and self.overflow is None:
            with self._e.within([self._prologue]):
                self.overflow = self._e.full((1, 1), 0.0)
        return max(self._bound, 1) * (self._outer._capacity() if self._outer else 1)

    def place(self, tile: View) -> tuple[View, View]:
        """Allocates a stack for tiles like this one. Returns the current trip's row in each sweep.

        One loop's stores may not have landed when another loop reads them, so the backward sweep
        reads a copy that is made between the two.
        """
        self._rows = self._capacity()
        stacks = [
            self._e.allocate((self._rows, *tile.shape), tile.dtype, PRIVATE_HBM) for _ in range(2)
        ]
        self._stacks.append(stacks)
        index = Index(self._slot, tile.size, extent=self._rows)
        written, read = (
            View(x.tensor, x.dtype, 0, tile.shape, x.strides[1:], index) for x in stacks
        )
        return written, read

    def _move(self, cell: View, by: int) -> None:
        self._e.emit("tensor_scalar", cell, cell, _ADD, by)

    def _find_slot(self) -> Block:
        """A loop that overflows stays inside its stacks, and its gradient is then discarded."""
        with self._e.apart() as block:
            last = max(self._rows - 1, 0)
            self._e.emit(
                "tensor_scalar", self._slot, self._height, _MINIMUM, last, False, _MAXIMUM, 0
            )
        return block

    def around(self, body: Block) -> Block:
        """The forward loop, with this body, counting its trips."""
        e, e.location = self._e, self._loop.location
        with e.within([inside := self._find_slot()]):
            self._move(self._height, 1)
            self._move(self.trips, 1)
        with e.apart() as block:
            e.fill(self.trips, 0)
            e.append(with_blocks(self._loop, [inside + body]))
            for written, read in self._stacks if self._outer is None else ():
                e.copy(read, written)
            if self.overflow is not None:
                is_over = e.binary("greater", self.trips, self._bound or 0)
                e.copy(self.overflow, e.binary("maximum", self.overflow, is_over))
        return block

    def reversed(self, body: Block, saved: Callable[[View], View]) -> ForLoop:
        """The backward loop, with this body. `saved` keeps a tile from after the forward one."""
        e, e.location = self._e, self._loop.location
        with e.apart() as inside:
            self._move(self._height, -1)
        trips = self._constant_trips
        upper = e.load_register(saved(self.trips), is_virtual=True) if trips is None else trips
        index = Register(
            next(e.ids),
            dtypes.int32,
            RegisterKind.VIRTUAL if trips is None else RegisterKind.SCALAR,
        )
        return ForLoop(e.location, index, 0, upper, 1, body=inside + self._find_slot() + body)
