"""What an instruction does besides reading and writing its operands.

Each instruction declares these in its description. The checks, the profiler and the executor's
threading read them, so none of those needs to know an instruction by name.
"""

import enum


class Effect(enum.Flag):
    NONE = 0
    PARTIAL_WRITE = enum.auto()  # It leaves some elements of its destination as they were.
    SKIPS_OUT_OF_BOUNDS = enum.auto()  # It drops the rows whose run-time index is out of range.
    ADDS_TO_PSUM = enum.auto()  # It is a matmul with `accumulate=True`.
    AUTO_ACCUMULATE = enum.auto()  # It adds only to the elements that a matmul has written.
    READS_ACCUMULATORS = enum.auto()  # It uses the totals left in its engine's accumulators.
    RESETS_ACCUMULATORS = enum.auto()  # It starts new totals there.
    BARRIER = enum.auto()  # It waits for the other core, and then sees that core's writes.
    CORE_EXCHANGE = enum.auto()  # It waits for the other core, and swaps data with it.
    COLLECTIVE = enum.auto()  # It communicates with other ranks. `Spec.transfers` implies this.
    HIDDEN_STATE = enum.auto()  # It uses state outside tensors, such as the random generators.
    PRINT = enum.auto()


# The effects with which a destination's old contents still matter.
KEEPS_DESTINATION = Effect.PARTIAL_WRITE | Effect.SKIPS_OUT_OF_BOUNDS | Effect.ADDS_TO_PSUM
BETWEEN_CORES = Effect.BARRIER | Effect.CORE_EXCHANGE
# The effects at which the two cores of a device wait for each other.
SYNCHRONIZES_CORES = BETWEEN_CORES | Effect.COLLECTIVE
