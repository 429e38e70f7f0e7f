"""Decides where each matrix lives, and reuses the memory of those that have died.

Whatever a dynamic loop touches takes up SBUF throughout the loop, so tiles come from a pool, and
the pool's size is what is held to the chip's capacity.
"""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

from jax_nki.codegen.emit.tiles import Tile, TileView
from jax_nki.codegen.graph import Shape2D, partition_bytes
from jax_nki.ir.chips import PARTITIONS
from jax_nki.ir.dtypes import DType
from jax_nki.lang.nki import language as nl

# In bytes a partition.
_FOR_TILES = 52 << 10  # No matrix may take this, which is for the tiles being worked on.
_FOR_SMALL = 16 << 10  # Nor may a large one take this.
_FOR_STAGING = 12 << 10  # A fused step leaves this for the steps that have no choice of tile.
_FOR_STREAMS = 64 << 10  # The most spare tiles, with which DMA runs ahead of the engines.
_SMALL = 2 << 10
_TINY = 64
_TILES_AHEAD = 6
TILE_ELEMENTS = 2048


@dataclasses.dataclass(eq=False)
class Storage:
    """One tensor.

    Attributes:
      depth: How many loops enclose its allocation.
      is_pooled: Whether it is ours to reuse.
      is_writable: Whether we may change it once its one user is done with it.
      is_shared: Whether the other core may change it too.
      users: How many live nodes it holds.
      loops: How many running loops keep a carry in it.
    """

    tensor: Any
    depth: int = 0
    is_pooled: bool = False
    is_writable: bool = False
    is_shared: bool = False
    users: int = 0
    loops: int = 0

    def __post_init__(self) -> None:
        self.on_chip = nl.is_sbuf(self.tensor.buffer)
        self.nbytes = self.tensor.size * self.tensor.dtype.itemsize
        if self.on_chip:
            self.nbytes //= PARTITIONS


class Buffer(NamedTuple):
    """A matrix in memory: in HBM row by row from `offset`, and in SBUF block beside block."""

    storage: Storage
    shape2d: Shape2D
    dtype: DType
    offset: int = 0

    @property
    def on_chip(self) -> bool:
        return self.storage.on_chip

    @property
    def size(self) -> int:
        return self.shape2d[0] * self.shape2d[1]

    @property
    def is_whole(self) -> bool:
        return self.on_chip or self.size * self.dtype.itemsize == self.storage.nbytes

    def patch(self, tile: Tile) -> TileView:
        columns = self.shape2d[1]
        dims = (tile.blocks, columns), (tile.width, 1)
        offset = tile.block * columns + tile.left
        return TileView(self.storage.tensor, self.dtype, tile.height, offset, dims)


def _rounded(nbytes: int) -> int:
    """Few sizes make for more reuse."""
    grain = max(4, 1 << max(0, (nbytes - 1).bit_length() - 3))
    return -(-nbytes // grain) * grain


class Memory:
    """One core's SBUF and private HBM."""

    def __init__(self, capacity: int) -> None:
        self.depth = 0
        self._capacity = capacity
        self._held = 0  # The bytes a partition in use, in the pool, or lost to a finished body.
        self._lost = 0
        self._is_streaming = False
        self._free: list[Storage] = []
        self._free_hbm: list[Storage] = []

    @property
    def room(self) -> int:
        """The bytes a partition of the largest matrix that SBUF could still take."""
        spare = 0 if self.depth else sum(each.nbytes for each in self._free)
        return self._capacity - _FOR_TILES - _FOR_SMALL - self._held + spare

    def place(self, shape2d: Shape2D, dtype: DType) -> Buffer:
        """A matrix in SBUF if there is room, and otherwise in HBM."""
        return self.on_chip(shape2d, dtype) or self.in_hbm(shape2d, dtype)

    def on_chip(self, shape2d: Shape2D, dtype: DType) -> Buffer | None:
        nbytes = _rounded(partition_bytes(shape2d, dtype))
        spare = _FOR_TILES + _FOR_SMALL * (nbytes > _SMALL) if nbytes > _TINY else _FOR_STAGING
        limit = self._capacity - spare
        # Once memory is short, the free tiles are those that steps work in.
        most = limit - self._held + sum(each.nbytes for each in self._free)
        storage = self._reuse(nbytes, 2 * nbytes, dtype) if nbytes <= most else None
        if storage is None and self._make_room(nbytes, limit):
            storage = self._allocate(nbytes, dtype)
        if storage is None:  # Better a tile that is far too large than HBM.
            storage = self._reuse(nbytes, most, dtype)
        return Buffer(storage, shape2d, dtype) if storage else None

    def in_hbm(self, shape2d: Shape2D, dtype: DType, *, shared: bool = False) -> Buffer:
        if shared:
            tensor = nl.ndarray(shape2d, dtype, nl.shared_hbm)
            return Buffer(Storage(tensor, self.depth, is_shared=True), shape2d, dtype)
        for storage in self._free_hbm:
            if storage.tensor.dtype is dtype and storage.tensor.size == shape2d[0] * shape2d[1]:
                self._free_hbm.remove(storage)
                return Buffer(storage, shape2d, dtype)
        tensor = nl.ndarray(shape2d, dtype, nl.private_hbm)
        return Buffer(Storage(tensor, self.depth, is_pooled=True, is_writable=True), shape2d, dtype)

    def tile(self, tile: Tile, dtype: DType) -> tuple[Storage, TileView]:
        """Room to work on one tile. Free it when done."""
        nbytes = _rounded(tile.blocks * tile.width * dtype.itemsize)
        storage = None if self._wants_spare(nbytes) else self._reuse(nbytes, 2 * nbytes, dtype)
        if storage is None and self._held + nbytes > self._capacity - _FOR_TILES:
            storage = self._reuse(nbytes, self._capacity, dtype)
        if storage is None:
            self._make_room(nbytes, self._capacity - _FOR_STAGING)
            storage = self._allocate(nbytes, dtype)
        dims = (tile.blocks, tile.width), (tile.width, 1)
        return storage, TileView(storage.tensor, dtype, tile.height, 0, dims)

    def _wants_spare(self, nbytes: int) -> bool:
        """A tile that was only just freed would make DMA wait for the engine that reads it."""
        if not self._is_streaming or nbytes <= _TINY:
            return False
        sizes = [each.nbytes for each in self._free]
        return (
            sum(nbytes <= size <= 2 * nbytes for size in sizes) < _TILES_AHEAD
            and sum(sizes) + nbytes <= _FOR_STREAMS
            and self._held + nbytes <= self._capacity - _FOR_TILES - _FOR_SMALL
        )

    @contextlib.contextmanager
    def streaming(self, *buffers: Buffer) -> Iterator[None]:
        """Tiles take turns in this block, if it works on a matrix that SBUF could not hold."""
        self._is_streaming = any(
            not each.on_chip and partition_bytes(each.shape2d, each.dtype) > _FOR_STREAMS
            for each in buffers
        )
        yield
        self._is_streaming = False

    def tile_elements(self, tiles: int, wanted: int) -> int:
        """The most elements a partition, up to `wanted`, at which this many tiles fit at once."""
        room = self._capacity - _FOR_STAGING - self._held
        elements = TILE_ELEMENTS
        while elements > 8:
            nbytes = 4 * min(elements, wanted)
            free = [each.nbytes for each in self._free]
            usable = sum(size >= nbytes for size in free) if self.depth else sum(free) // nbytes
            if usable + min(max(room, 0), _FOR_TILES) // _rounded(nbytes) >= tiles:
                break
            elements //= 2
        return elements

    def free(self, storage: Storage) -> None:
        if storage.is_pooled and not storage.users and not storage.loops:
            (self._free if storage.on_chip else self._free_hbm).append(storage)

    @contextlib.contextmanager
    def loop_body(self) -> Iterator[None]:
        if not self.depth:
            self._forget_free()
        self.depth += 1
        yield
        self.depth -= 1
        self._lost += sum(each.nbytes for each in self._free if each.depth > self.depth)
        self._free = [each for each in self._free if each.depth <= self.depth]
        self._free_hbm = [each for each in self._free_hbm if each.depth <= self.depth]
        if not self.depth:
            self._held, self._lost = self._held - self._lost, 0

    def _reuse(self, least: int, most: int, dtype: DType) -> Storage | None:
        """The smallest free tile that will do, and of those the one free longest."""
        fitting = [each for each in self._free if least <= each.nbytes <= most]
        if least <= _TINY:  # Not worth reinterpreting.
            fitting = [each for each in fitting if each.tensor.dtype is dtype]
        if not fitting:
            return None
        storage = min(fitting, key=lambda each: (each.nbytes, each.tensor.dtype is not dtype))
        self._free.remove(storage)
        return storage

    def _make_room(self, nbytes: int, limit: int) -> bool:
        if self._held + nbytes > limit and not self.depth:
            self._forget_free()
        return self._held + nbytes <= limit

    def _forget_free(self) -> None:
        """Outside loops, a tile that is never used again takes no room."""
        self._held -= sum(each.nbytes for each in self._free)
        self._free = []

    def _allocate(self, nbytes: int, dtype: DType) -> Storage:
        self._held += nbytes
        tensor = nl.ndarray((PARTITIONS, nbytes // dtype.itemsize), dtype, nl.sbuf)
        return Storage(tensor, self.depth, is_pooled=True, is_writable=True)


class Scratch:
    """A context for tiles, which are freed as it ends."""

    def __init__(self, memory: Memory) -> None:
        self.memory = memory
        self._taken: list[Storage] = []

    def __enter__(self) -> Scratch:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        while self._taken:
            self.memory.free(self._taken.pop())

    def tile(self, tile: Tile, dtype: DType) -> TileView:
        storage, patch = self.memory.tile(tile, dtype)
        self._taken.append(storage)
        return patch
