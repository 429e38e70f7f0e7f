"""Kernels for ring attention's result, and for its tangent. `Sweep` has their layouts."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import nki
import nki.isa as nisa
import nki.language as nl

from .lib import sbuf as chip
from .lib.dtypes import Tensor
from .lib.hbm import Pointer
from .lib.portable import dma_copy
from .lib.ranges import PARTITIONS, as_slice
from .ring import Groups, Ring
from .ring_attention_blocks import Tiling
from .ring_attention_sweep import Step, Sweep, in_tiles, token_window

_LEAST_TOTAL = 1e-30  # A query that attends to any key has weights that sum to about 1 or more.


def _store(result: Tensor, head: int, strip: range, tile: Tensor) -> None:
    columns = tile.size // len(strip)
    dma_copy(dst=token_window(Pointer(result), result, head, strip, columns), src=tile)


class _Softmax(Sweep):
    """The online softmax. A row has the weighted values, the weights' total, and their shift.

    A weight is `exp(scale * score + shift)`, where the shift cancels the largest score so far.
    """

    def __init__(self, q: Tensor, k: Tensor, v: Tensor, tiling: Tiling, scale: float) -> None:
        heads, depth, tokens = q.shape
        super().__init__([q], [k], [v], tiling, columns=depth + 2)
        self._scale = scale
        # Finite, and too small to cancel a masked score, so that such a score's weight is zero.
        self._highest_shift = 1e38 * min(scale, 1.0)
        tiles, strip_tiles = tokens // PARTITIONS, tiling.strip // PARTITIONS
        self.out = nl.ndarray((heads, PARTITIONS, tiles * depth), q.dtype, nl.shared_hbm)
        self.statistics = nl.ndarray((heads, PARTITIONS, tiles * 2), nl.float32, nl.shared_hbm)
        self._column_tiles = chip.reserved(8, (PARTITIONS, 1), chip.sbuf(nl.float32))
        self._strip_tiles = chip.reserved(4, (PARTITIONS, strip_tiles * 2), chip.sbuf(nl.float32))
        self._out_tiles = chip.reserved(2, (PARTITIONS, strip_tiles * depth), chip.sbuf(q.dtype))

    def weigh(self, step: Step) -> tuple[Sequence[Tensor], Tensor]:
        peak, decay = (self._column_tiles((PARTITIONS, 1)) for _ in range(2))
        scores, shift = self.scores(step, peak), step.new[:, -1:]
        before = self._highest_shift if step.old is None else step.old[:, -1:]
        nisa.tensor_scalar(
            shift,
            peak,
            nl.multiply,
            -self._scale,
            op1=nl.minimum,
            operand1=before,
            engine=nisa.engine.vector,
        )
        weights = self.weight_tiles(tuple(scores.shape))
        nisa.activation(dst=weights, op=nl.exp, data=scores, scale=self._scale, bias=shift)
        if step.old is not None:
            nisa.activation(dst=decay, op=nl.exp, data=before, scale=-1.0, bias=shift)
        return [weights], decay

    def finish(self, head: int, strip: range, sums: Tensor) -> None:
        depth, tiles = self.depth, sums.shape[1]
        inverse, statistics = (self._strip_tiles((PARTITIONS, n * tiles)) for n in (1, 2))
        nisa.tensor_scalar(
            inverse, sums[:, :, depth], nl.maximum, _LEAST_TOTAL, engine=nisa.engine.vector
        )
        nisa.reciprocal(dst=inverse, data=inverse)
        out = self._out_tiles((PARTITIONS, tiles * depth))
        for i, dst in enumerate(chip.column_tiles(out, depth)):
            nisa.tensor_scalar(dst, sums[:, i, :depth], nl.multiply, inverse[:, i : i + 1])
        nisa.tensor_copy(dst=in_tiles(statistics, strip), src=sums[:, :, depth:])
        _store(self.out, head, strip, out)
        _store(self.statistics, head, strip, statistics)


class _Tangent(Sweep):
    """Sums the tangents of the weighted values, as if the softmax's divisor were constant."""

    def __init__(
        self, operands: Sequence[Sequence[Tensor]], shifts: Tensor, tiling: Tiling, scale: float
    ) -> None:
        queries, keys, values = operands
        heads, depth, tokens = queries[0].shape
        super().__init__(queries, keys, values, tiling, columns=depth + 1)
        self._scale, self._shifts = scale, chip.load(shifts).reshape((PARTITIONS, heads, -1, 1))
        shape = heads, PARTITIONS, tokens // PARTITIONS * (depth + 1)
        self.out = nl.ndarray(shape, nl.float32, nl.shared_hbm)

    def weigh(self, step: Step) -> tuple[Sequence[Tensor], float]:
        (q, dq), (k, dk) = step.queries, step.keys
        scores, shift = self.scores(step), self._shifts[:, step.head, step.tile]
        weights, tangents = (self.weight_tiles(tuple(scores.shape)) for _ in range(2))
        nisa.activation(dst=weights, op=nl.exp, data=scores, scale=self._scale, bias=shift)
        for part, bank in self.products(dq + q, k + dk, step.span):
            at = as_slice(part, step.span.start)
            nisa.scalar_tensor_tensor(
                tangents[:, at], bank, nl.multiply, self._scale, nl.multiply, weights[:, at]
            )
        return [tangents, weights], 1.0

    def finish(self, head: int, strip: range, sums: Tensor) -> None:
        _store(self.out, head, strip, sums)


@nki.jit
def ring_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bounds: Tensor | None,
    live: Tensor | None,
    tiling: tuple[Any, ...],
    scale: float,
    groups: Groups,
) -> tuple[Tensor, Tensor]:
    """Attention of this rank's queries to every rank's keys, which travel while it computes.

    Args:
      q, k: By depth.
      v: By token, with a last column of ones.
      bounds, live: As for `Mask`.
      tiling: The fields of a `Tiling`.
      scale: What multiplies the scores. It is positive.
      groups: The replica groups.

    Returns:
      By token: the result, and in float32 each query's total of weights and their shift.
    """
    softmax = _Softmax(q, k, v, Tiling(*tiling), scale)
    softmax.run(Ring(groups), bounds, live)
    return softmax.out, softmax.statistics


@nki.jit
def ring_attention_tangent(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dq: Tensor,
    dk: Tensor,
    dv: Tensor,
    shifts: Tensor,
    bounds: Tensor | None,
    live: Tensor | None,
    tiling: tuple[Any, ...],
    scale: float,
    groups: Groups,
) -> Tensor:
    """The sums for the tangent of `ring_attention`, which has the same arguments as far as it can.

    Args:
      dq, dk, dv: The operands' tangents, laid out like them. The last column of `dv` is zeros.
      shifts: `float32[128, heads * tiles]`: the shift that makes each query's weights sum to 1.

    Returns:
      Float32 rows by token. The tangent is the row less its last column times the result.
    """
    tangent = _Tangent([(q, dq), (k, dk), (v, dv)], shifts, Tiling(*tiling), scale)
    tangent.run(Ring(groups), bounds, live)
    return tangent.out
