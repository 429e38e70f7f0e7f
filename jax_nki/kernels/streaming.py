"""Helpers for kernels that stream tiles through the body of a dynamic loop."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import nki.isa as nisa
import nki.language as nl

PARTITIONS = 128
BANK_COLUMNS = 512  # The float32 elements in one bank of PSUM, and the widest matmul.
_BLOCKS_A_BANK = BANK_COLUMNS // PARTITIONS
_FILL_COLUMNS = 2048
_FILL_REPEATS = 1024


class Span(NamedTuple):
    """`size` consecutive positions of one dimension."""

    start: int
    size: int

    @property
    def slice(self) -> slice:
        return slice(self.start, self.start + self.size)


def spans(size: int, limit: int, start: int = 0) -> list[Span]:
    """`size` positions from `start`, cut into spans of at most `limit`."""
    return [Span(start + at, min(limit, size - at)) for at in range(0, size, limit)]


def block_count(size: int) -> int:
    """How many times `size` positions fill the partitions."""
    return -(-size // PARTITIONS)


def own_share(size: int) -> Span:
    """This core's part of a dimension that the cores split. It may be empty."""
    share = -(-size // nl.num_programs())
    start = share * nl.program_id(0)
    return Span(start, min(share, size - start))


def itemsize(dtype: Any) -> int:
    """The bytes in float32, or in a 16-bit float."""
    return 4 if dtype == nl.float32 else 2


def matmul_dtype(*tensors: Any) -> Any:
    """The dtype in which these meet on the tensor engine. DMA casts them as it loads."""
    first = tensors[0].dtype
    return first if all(tensor.dtype == first for tensor in tensors) else nl.float32


def rotating(copies: int, shape: Sequence[int], dtype: Any, buffer: Any = None) -> Iterator[Any]:
    """Tiles that take turns, so that one can fill while another is in use, in bounded memory."""
    space = nl.sbuf if buffer is None else buffer
    return itertools.cycle(nl.ndarray(tuple(shape), dtype, buffer=space) for _ in range(copies))


def load_entry(table: Any, index: Any, row: int | None = None, partitions: int = 1) -> Any:
    """`table[index]` of `[entries, rows, columns]` in SBUF, or one `row` on several partitions."""
    _, rows, columns = table.shape
    step, height = (columns, rows) if row is None else (0, partitions)
    tile = nl.ndarray((height, columns), table.dtype, buffer=nl.sbuf)
    src = table.ap([[step, height], [1, columns]], (row or 0) * columns, scalar_offset=index)
    nisa.dma_copy(dst=tile, src=src)
    return tile


def load_count(count: Any) -> Any:
    """An `int32[1, 1]` input as a loop bound."""
    tile = nl.ndarray((1, 1), nl.int32, buffer=nl.sbuf)
    nisa.dma_copy(dst=tile, src=count)
    return nisa.scalar_load(tile)


def counting(shape: Sequence[int], first: int = 0, step: int = 1) -> Any:
    """An int32 matrix that holds `first + step * p` throughout partition `p`."""
    tile = nl.ndarray(tuple(shape), nl.int32, buffer=nl.sbuf)
    nisa.iota(dst=tile, pattern=[[0, shape[1]]], offset=first, channel_multiplier=step)
    return tile


def as_matrix(tensor: Any) -> Any:
    """A whole HBM tensor, with all but its last dimension merged."""
    return tensor.reshape((tensor.size // tensor.shape[-1], tensor.shape[-1]))


def fill_columns(matrix: Any, columns: Span, value: float) -> None:
    """Sets some columns of a whole HBM matrix, by repeating one tile down its rows."""
    rows, pitch = matrix.shape
    for span in spans(columns.size, _FILL_COLUMNS, columns.start):
        height = min(rows, PARTITIONS)
        tile = nl.ndarray((height, span.size), matrix.dtype, buffer=nl.sbuf)
        nisa.memset(dst=tile, value=value)
        for first, repeats in spans(rows // height, _FILL_REPEATS):
            pattern = [[pitch, height], [height * pitch, repeats], [1, span.size]]
            nisa.dma_copy(
                dst=matrix.ap(pattern, offset=first * height * pitch + span.start),
                src=tile.ap([[span.size, height], [0, repeats], [1, span.size]]),
            )
        if rest := rows % height:
            nisa.dma_copy(dst=matrix[rows - rest :, span.slice], src=tile[:rest, :])


def keep_rows(tile: Any, mask: Any) -> None:
    """Zeroes the rows of a float tile whose `int32` mask is 0, and keeps those where it is -1.

    This clears bits, so unlike a product with zero it also removes NaN and infinity.
    """
    if itemsize(tile.dtype) == 4 or all(n % 2 == 0 for n in (tile.shape[1], tile.strides[0])):
        bits = tile.view(nl.int32)
    else:
        bits, mask = tile.view(nl.int16), mask.view(nl.int16)[:, :1]
    mask = mask[: tile.shape[0], :]
    nisa.tensor_scalar(bits, bits, op0=nl.bitwise_and, operand0=mask, engine=nisa.engine.vector)


def copy_on_scalar_engine(dst: Any, src: Any) -> None:
    """A copy of floats that leaves the vector engine free."""
    nisa.activation(dst=dst, op=nl.copy, data=src)


class Transposer:
    """Transposes blocks on the tensor engine, a bank of PSUM at a time. It holds two banks."""

    def __init__(self, dtype: Any, *, use_vector_engine: bool) -> None:
        self._banks = rotating(2, (PARTITIONS, _BLOCKS_A_BANK, PARTITIONS), dtype, nl.psum)
        vector = [nisa.tensor_copy] if use_vector_engine else []
        self._copies = itertools.cycle([copy_on_scalar_engine, *vector])

    def transpose(self, dst: Any, blocks: Sequence[Any]) -> None:
        """Writes each block, transposed, to the corner of `dst[:, i, :]`."""
        done = 0
        for (rows, columns), group in itertools.groupby(blocks, lambda block: block.shape):
            alike = list(group)
            for span in spans(len(alike), _BLOCKS_A_BANK):
                bank = next(self._banks)
                for i, block in enumerate(alike[span.slice]):
                    nisa.nc_transpose(dst=bank[:columns, i, :rows], data=block)
                next(self._copies)(
                    dst[:columns, done : done + span.size, :rows],
                    bank[:columns, : span.size, :rows],
                )
                done += span.size


def column_blocks(tile: Any) -> list[Any]:
    """A tile cut into blocks that the tensor engine can hold."""
    return [tile[:, span.slice] for span in spans(tile.shape[1], PARTITIONS)]
