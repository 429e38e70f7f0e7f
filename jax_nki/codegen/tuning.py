"""The thresholds by which the compiler chooses between ways of computing the same thing.

They affect speed and memory, and results only in rounding and in which subnormals are flushed.
Those that depend on the chip's generation are in `Budget`. The others follow from what all
generations share. Bytes are counted per partition.
"""

from __future__ import annotations

from typing import NamedTuple

from jax_nki.ir.chips import MOVING_COLUMNS, PARTITIONS, SATURATING_BYTES, Chip

# Tiles. An instruction has a fixed cost, which so many elements a partition make negligible.
TILE_ELEMENTS = 4 * MOVING_COLUMNS
TILE_BYTES = 4 * TILE_ELEMENTS  # Of float32. A matrix no larger is worth keeping in SBUF.
TILE_SIZE = PARTITIONS * TILE_ELEMENTS  # The elements in all of a tile's partitions.
FIXED_TILE_ELEMENTS = MOVING_COLUMNS  # For work that cannot adapt to the memory that is free.
OVERLAPPED_ELEMENTS = 4 * TILE_ELEMENTS  # A larger matrix is not computed ahead of its use.
TILES_AHEAD = 6  # How many tiles DMA may load before the engines have used the first.

# Placement. Planning leaves part of SBUF free, and a smaller matrix may take more of it.
SMALL_BYTES = TILE_BYTES // 4
TINY_BYTES = 64
FOR_FIXED_TILES = 6 * 4 * FIXED_TILE_ELEMENTS  # Nothing else may take this.
FOR_TILES = FOR_FIXED_TILES + 5 * TILE_BYTES  # Only tiles, and tiny matrices, may take this.
FOR_SMALL = FOR_TILES + 8 * SMALL_BYTES  # Only those, and small matrices, may take this.
MOSTLY_STREAMED = 2  # If the inputs are so many times SBUF's size, keeping some gains little.

# Layout.
WIDE_BYTES = 2 * TILE_BYTES  # A matrix with longer rows is worth spreading over idle partitions.
CROWDED_BYTES = 5 * TILE_BYTES  # With longer ones still, even if that takes many instructions.
TALL_ROWS, TALL_COLUMNS = 16 * PARTITIONS, 32  # One with more rows and fewer columns is tall.
LONG_VECTOR = PARTITIONS * PARTITIONS  # A vector with more elements is folded into a matrix.
LONG_ROW = 8 * PARTITIONS  # One pass over a row so long takes as long as transposing it.
DMA_ELEMENTS = SATURATING_BYTES // 2  # A row of so many is long enough for DMA, if of floats.
FEW_PARTITIONS = PARTITIONS // 4  # A transpose with fewer rows or columns is mostly overhead.
FEW_PIECES = 16  # Up to so many parts of an array may each have instructions of their own.
MOST_REMATERIALIZED = 8  # The operations that each trip may repeat, to avoid a large invariant.

# What an instruction, and a DMA, take besides their work, in cycles of the vector engine.
INSTRUCTION_CYCLES, DMA_CYCLES = 160, 1250
SLOW_DMA_CYCLES = 4 * DMA_CYCLES  # A slower one is worth rearranging its operands for.

# Control flow. A loop that is unrolled to this size takes some seconds to compile.
UNROLLED_STEPS, UNROLLED_INSTRUCTIONS = 512, 10_000
INSTRUCTION_WORK = 16 * PARTITIONS  # An instruction's fixed cost, in elements.
PRODUCTS_PER_ELEMENT = PARTITIONS // 2  # The multiply-adds that take as long as one element.
TRIP_WORK = 4 * TILE_SIZE  # What a trip of the chip's loop costs, in elements.
AMPLE_TRIP_WORK, MOST_STEPS_A_TRIP = 16 * TRIP_WORK, 4
COSTLY_WORK = TILE_SIZE // 2  # A branch with so many elements' worth of work is skipped.

# Partitioning.
EXCHANGE_WORK = TILE_SIZE  # The elements that take as long as the cores' least exchange.
LIKELY_TRIPS = 16  # What is assumed of a loop whose count is not known.

# Chunking.
CHUNK_GROWTH = 2  # A result that is not so many times the size of its operands is made whole.

# Gathers, scatters and selection.
MOST_SELECTED = TILE_ELEMENTS // 4  # To find more of the largest elements, rows would be too long.
POSITION_BYTES = TILE_BYTES // 2  # More positions than this are shared among idle partitions.
MOST_KEYS = 1024  # So many of a scatter's keys are compared at once. It must be exact in float16.
FEW_PAIRS = 4 * TILE_SIZE  # So many pairs of an element and an update can simply all be tried.
LARGE_BLOCK = 64 * PARTITIONS  # A block of updates with so many elements is not tried in pairs.
LOADED_SLICE = 128 * PARTITIONS  # A slice of so many elements is read from HBM, if it is there.
DENSE_SHARE = 16  # To change one element in so many, a pass over a large array is worthwhile.
TRANSPOSING_SHARE = 256  # To change one in so many, so is transposing it to have longer rows.


# One operation, or one unrolled loop, of more instructions would take minutes to compile.
MOST_INSTRUCTIONS = 400_000


class Budget(NamedTuple):
    """The thresholds that are shares of the chip's SBUF.

    Attributes:
      large_bytes: A larger matrix is expected to live in HBM.
      indexed_bytes: The longest row that is gathered from within SBUF.
      indexed_total: The largest array that is, in bytes over all partitions.
      windowed_total: The largest array that is sliced or updated there, likewise.
      invariant_bytes: The largest operand of a matmul that a loop keeps in SBUF.
      stream_bytes: The most that tiles loaded ahead of their use may take.
      chunked_size, chunk_size: A temporary with more elements is computed so many at a time.
    """

    large_bytes: int
    indexed_bytes: int
    indexed_total: int
    windowed_total: int
    invariant_bytes: int
    stream_bytes: int
    chunked_size: int
    chunk_size: int

    @classmethod
    def of(cls, chip: Chip, is_crowded: bool = False) -> Budget:
        """If SBUF `is_crowded`, a loop keeps there only what it cannot stream from HBM as well."""
        # A power of two divides most models' sizes, and so leaves no remainder.
        sixth = 1 << (chip.sbuf_bytes // 6).bit_length() - 1
        return cls(
            large_bytes=chip.sbuf_bytes // 3,
            stream_bytes=chip.sbuf_bytes // 3,
            indexed_bytes=sixth,
            indexed_total=PARTITIONS * sixth,
            windowed_total=PARTITIONS * (SMALL_BYTES if is_crowded else sixth),
            invariant_bytes=TILE_BYTES if is_crowded else chip.sbuf_bytes,
            chunked_size=PARTITIONS * sixth // 4,
            chunk_size=PARTITIONS * sixth // 8,
        )
