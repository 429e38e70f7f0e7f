"""One core's tensors: those of the plan's allocations, and a pool of scratch tiles.

Whatever a dynamic loop touches takes up SBUF for the whole loop, so scratch tiles are reused, and
the pool stays within the room that the plan leaves.
"""

import contextlib
import math
from collections.abc import Iterator

import numpy as np

from jax_nki.codegen import tuning
from jax_nki.codegen.emit.tiles import Matrix, Tile, TileView
from jax_nki.codegen.plan.allocator import best_fit, size_class
from jax_nki.codegen.plan.commands import Allocation, Buffer, Plan, Space
from jax_nki.ir.chips import PARTITIONS
from jax_nki.ir.dtypes import DType
from jax_nki.lang.nki import language as nl
from jax_nki.lang.tensor import NkiTensor


class Memory:
    """Makes the tensors that a plan asks for, and lends out those that are idle as scratch tiles.

    Attributes:
      tensors: The tensor of each allocation.
      depth: How many loops enclose the instructions being recorded.
    """

    def __init__(self, plan: Plan) -> None:
        self.tensors: dict[Allocation, NkiTensor] = {}
        self.depth = 0
        self._stream_bytes = plan.graph.budget.stream_bytes
        self._room = plan.capacity  # The bytes a partition that nothing has taken or reserved.
        self._is_streaming = False
        self._idle: list[Allocation] = []
        self._depths: dict[Allocation, int] = {}  # Where each tensor in SBUF was made.
        self._hosts: dict[Allocation, Allocation] = {}  # The spare tiles that the plan's took over.
        self._streams: set[Allocation] = set()  # Other work leaves these free for DMA to fill.
        self._lent: set[Allocation] = set()  # The plan will use these again.

    def matrix(self, buffer: Buffer) -> Matrix:
        tensor = self.tensors[buffer.allocation]
        return Matrix(tensor, buffer.on_chip, buffer.shape2d, buffer.dtype, buffer.offset)

    def allocate(self, allocation: Allocation) -> None:
        """Gives one of the plan's allocations a tensor, or takes its tensor back from the pool."""
        dtype = allocation.dtype
        if allocation.contents is not None:
            data = np.frombuffer(allocation.contents, dtype.storage)
            self.tensors[allocation] = nl.shared_constant(data[None])
        elif allocation.space is not Space.SBUF:
            space = nl.shared_hbm if allocation.space is Space.SHARED_HBM else nl.private_hbm
            self.tensors[allocation] = nl.ndarray((1, allocation.size), dtype, space)
        elif allocation in self._hosts:
            self._idle.remove(self._hosts[allocation])
        else:
            host = self._hosts[allocation] = self._find_host(allocation)
            self.tensors[allocation] = self.tensors[host]

    def _find_host(self, allocation: Allocation) -> Allocation:
        """A spare tile for one of the plan's allocations to take over, or else a new tensor."""
        nbytes = allocation.nbytes
        most = nbytes + min(nbytes, max(0, self._room - tuning.FOR_SMALL))
        if self.depth:  # Its room was reserved as the loop began.
            self._room += nbytes
        spares = [
            each for each in self._idle if each not in self._lent and each not in self._streams
        ]
        if host := best_fit(spares, nbytes, most, allocation.dtype):
            self._idle.remove(host)
        else:
            self._make_tensor(host := allocation, tuning.FOR_SMALL)
        self._lent.update([host] if self.depth else [])
        return host

    def free(self, allocation: Allocation) -> None:
        self._idle.append(self._hosts.get(allocation, allocation))

    def tile(self, tile: Tile, dtype: DType) -> tuple[Allocation, TileView]:
        """Room to work on one tile. Free it when done."""
        nbytes = size_class(tile.blocks * tile.width * dtype.itemsize)
        alike, found, room = self._idle_alike(), None, self._room - nbytes
        if not self._wants_spare(nbytes, alike):
            found = best_fit(
                alike, nbytes, math.inf if room < tuning.FOR_TILES else 2 * nbytes, dtype
            )
        if found is not None:
            self._idle.remove(found)
        elif room < (tuning.FOR_TILES if self._is_streaming else tuning.FOR_FIXED_TILES):
            found = best_fit(self._idle, nbytes, math.inf, dtype)
        if found is None:
            found = Allocation(Space.SBUF, nbytes // dtype.itemsize, dtype)
            self._make_tensor(found, tuning.FOR_FIXED_TILES)
            self._streams.update([found] * self._is_streaming)
        dims = (tile.blocks, tile.width), (tile.width, 1)
        return found, TileView(self.tensors[found], dtype, tile.height, 0, dims)

    def _idle_alike(self) -> list[Allocation]:
        return [each for each in self._idle if (each in self._streams) == self._is_streaming]

    def spare_tiles(self, nbytes: int) -> int:
        """How many tiles of this size a group may take at once."""
        room = max(self._room - tuning.FOR_FIXED_TILES, 0)
        return self._count_tiles(self._idle, nbytes) + room // nbytes

    def _count_tiles(self, idle: list[Allocation], nbytes: int) -> int:
        sizes = [each.nbytes for each in idle]
        return sum(size >= nbytes for size in sizes) if self.depth else sum(sizes) // nbytes

    def tile_elements(self, tiles: int, wanted: int) -> int:
        """The widest tile, in elements a partition, of which this many fit at once.

        No tile will be wider than `wanted`. DMA's own tiles count only as a last resort.
        """
        room = min(max(self._room - tuning.FOR_FIXED_TILES, 0), tuning.FOR_TILES)
        elements = tuning.TILE_ELEMENTS
        while elements > 8:
            nbytes = 4 * min(elements, wanted)
            is_last_resort = elements < tuning.FIXED_TILE_ELEMENTS or not self.depth
            idle = self._idle if is_last_resort or self._is_streaming else self._idle_alike()
            if self._count_tiles(idle, nbytes) + room // size_class(nbytes) >= tiles:
                break
            elements //= 2
        return elements

    @contextlib.contextmanager
    def streaming(self, *matrices: Matrix) -> Iterator[None]:
        """If any of `matrices` is too large for SBUF, rotates tiles so that DMA can run ahead."""
        self._is_streaming = any(
            not each.on_chip and each.size * each.dtype.itemsize > PARTITIONS * self._stream_bytes
            for each in matrices
        )
        yield
        self._is_streaming = False

    def _wants_spare(self, nbytes: int, idle: list[Allocation]) -> bool:
        """Reusing a tile that was only just freed would make DMA wait for the engine reading it."""
        if not self._is_streaming or nbytes <= tuning.TINY_BYTES:
            return False
        sizes = [each.nbytes for each in idle]
        return (
            sum(nbytes <= size <= 2 * nbytes for size in sizes) < tuning.TILES_AHEAD
            and sum(sizes) + nbytes <= self._stream_bytes
            and self._room - nbytes >= tuning.FOR_SMALL
        )

    @contextlib.contextmanager
    def loop_body(self, planned_bytes: int) -> Iterator[None]:
        """The outermost loop reserves what the plan allocates in it, and frees all at its end."""
        if not self.depth:
            self._drop_idle()
        room = self._room
        self._room -= 0 if self.depth else planned_bytes
        self.depth += 1
        yield
        self.depth -= 1
        self._idle = [each for each in self._idle if self._depths[each] <= self.depth]
        if not self.depth:
            self._room = room

    def _make_tensor(self, allocation: Allocation, keep_free: int) -> None:
        if self._room - allocation.nbytes < keep_free and not self.depth:
            self._drop_idle()
        self._room -= allocation.nbytes
        self._depths[allocation] = self.depth
        shape = PARTITIONS, allocation.size
        self.tensors[allocation] = nl.ndarray(shape, allocation.dtype, nl.sbuf)

    def _drop_idle(self) -> None:
        """Outside loops, a tensor that is never used again takes no room."""
        self._room += sum(each.nbytes for each in self._idle)
        self._idle = []


class Scratch(contextlib.ExitStack):
    """A context for scratch tiles, which are freed as it ends."""

    def __init__(self, memory: Memory) -> None:
        super().__init__()
        self.memory = memory

    def tile(self, tile: Tile, dtype: DType) -> TileView:
        allocation, view = self.memory.tile(tile, dtype)
        self.callback(self.memory.free, allocation)
        return view
