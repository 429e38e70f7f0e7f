"""Ring attention and its derivatives in plain JAX, in memory proportional to the local length.

Keys and values go round by XLA's collectives, and each visitor meets one block of queries at a
time. In an `einsum`, `h` is a KV head, `g` a query head in its group, and `t` and `s` are tokens.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_nki.jaxpr.tracing import Arrays
from jax_nki.jaxpr.varying import varying_alike
from jax_nki.modes import Mode
from jax_nki.ops.rings import numerics
from jax_nki.ops.rings.attention_masks import Masking, pad_to
from jax_nki.ops.rings.axes import Ring
from jax_nki.ops.rings.hops import ring_permute_p

_QUERY_BLOCK = 128
_UNROLLED_QUERY_BLOCK = 1024

_einsum = functools.partial(jnp.einsum, precision="highest")
# Takes a block's scores, its own arrays, its sums and the visitor's arrays. Returns its new sums,
# and terms for the visitor's.
_Step = Callable[[Array, Arrays, Arrays, Arrays], tuple[Arrays, Arrays]]


def _nonzero(totals: Array) -> Array:
    return jnp.where(totals.astype(bool), totals, jnp.ones_like(totals))


def normalizing_shifts(shifts: Array, totals: Array) -> Array:
    """The shifts that make the weights sum to 1, given those with which they sum to `totals`.

    A query that attends to nothing gets 0.
    """
    return jnp.where(totals.astype(bool), shifts - jnp.log(_nonzero(totals)), totals)


class _Sweep:
    """Takes every block of queries past every rank's keys."""

    def __init__(
        self,
        q: Array,
        k: Array,
        *labels: Array,
        masking: Masking,
        scale: float,
        ring: Ring,
        mode: Mode,
    ) -> None:
        self._masking, self._scale, self._ring, self._mode = masking, scale, ring, mode
        self._q, self._k, self._labels = q, k, masking.labels(*labels)
        self._dtype = numerics.sum_dtype(q.dtype)
        self._unrolls = mode.collectives == "xla"  # This is then also what Neuron runs.
        self._count = -(-q.shape[1] // (_UNROLLED_QUERY_BLOCK if self._unrolls else _QUERY_BLOCK))

    def _blocks(self, x: Array) -> Array:
        batch, tokens, *rest = x.shape
        padded = pad_to(x, 1, tokens + -tokens % self._count)
        return padded.reshape(batch, self._count, -1, *rest).swapaxes(0, 1)

    def _head_blocks(self, x: Array) -> Array:
        """`x[B, T, H, columns]` as `[blocks, b, h, g, t, columns]`."""
        grouped = x.astype(self._dtype).reshape(*self._k.shape[:3], -1, x.shape[3])
        return jnp.moveaxis(self._blocks(grouped), 2, 4)

    def _whole(self, blocks: Array) -> Array:
        batch, tokens, heads, _ = self._q.shape
        by_token = jnp.moveaxis(blocks, 4, 2).swapaxes(0, 1)
        return by_token.reshape(batch, -1, heads, blocks.shape[-1])[:, :tokens]

    def _hop(self, arrays: Sequence[Array]) -> Arrays:
        if self._ring.size == 1 or not arrays:
            return list(arrays)
        params = {"channels": (0,) * len(arrays), "ring": self._ring, "mode": self._mode}
        return list(ring_permute_p.bind(*arrays, hops=1, **params))

    def _scores(self, q: Array, k: Array, own: Arrays, theirs: Arrays) -> Array:
        # Scaled afterwards, a score would be rounded for its maximum, but not in XLA's fused
        # multiply-add that subtracts that. The largest weight could then overflow.
        scores = _products(_scaled(q, self._scale), k)
        if not own:
            return scores
        queries = [x[:, None, None, :, None] for x in own]
        keys = [x[:, None, None, None, :] for x in theirs]
        return jnp.where(
            self._masking.allows(queries, keys), scores, jnp.full_like(scores, -jnp.inf)
        )

    def run(
        self,
        step: _Step,
        staying: Arrays,
        travelling: Arrays,
        query_sums: Sequence[tuple[int, float]],
        key_sums: int = 0,
    ) -> tuple[Arrays, Arrays]:
        """Returns the final sums for this rank's queries, and those for its keys.

        Args:
          staying, travelling: The arrays that go with `q` and with `k`. `step` gets those first.
          query_sums: The columns and the first value of each sum for a query.
          key_sums: How many sums a key has, each shaped like `k`.
        """
        blocks = [self._head_blocks(x) for x in (self._q, *staying)]
        label_blocks, count = [self._blocks(x) for x in self._labels], 1 + len(travelling)

        def visit(visitor: Arrays, own_sums: Arrays, their_sums: Arrays) -> tuple[Arrays, Arrays]:
            arrays = [x.astype(self._dtype) for x in visitor[:count]]

            def add_block(their_sums: Arrays, block: Any) -> tuple[Arrays, Arrays]:
                own, labels, sums = block
                scores = self._scores(own[0], arrays[0], labels, visitor[count:])
                sums, terms = step(scores, own, sums, arrays)
                return list(map(jnp.add, their_sums, terms)), sums

            xs = blocks, label_blocks, own_sums
            their_sums, own_sums = lax.scan(add_block, their_sums, xs, unroll=self._unrolls)
            return own_sums, self._hop(their_sums)

        def visit_and_hop(state: Any, _: None) -> tuple[Any, None]:
            return (self._hop(state[0]), *visit(*state)), None

        rows = blocks[0].shape[:-1]
        own_sums = [jnp.full((*rows, columns), x, self._dtype) for columns, x in query_sums]
        their_sums = [jnp.zeros(self._k.shape, self._dtype)] * key_sums
        visitor = [self._k, *travelling, *self._labels]
        state = tuple(varying_alike(x, self._q) for x in (visitor, own_sums, their_sums))
        if hops := self._ring.size - 1:
            state, _ = lax.scan(visit_and_hop, state, length=hops, unroll=self._unrolls)
        own_sums, their_sums = visit(*state)
        return [self._whole(x) for x in own_sums], their_sums


def _scaled(x: Array, scale: float) -> Array:
    return x * np.array(scale, x.dtype)


def _weighted(weights: Array, values: Array) -> Array:
    return _einsum("bhgts,bshd->bhgtd", weights, values)


def _products(queries: Array, keys: Array) -> Array:
    return _einsum("bhgtd,bshd->bhgts", queries, keys)


def attend(q: Array, k: Array, v: Array, *labels: Array, **params: Any) -> Arrays:
    def step(scores: Array, _: Arrays, sums: Arrays, visitor: Arrays) -> tuple[Arrays, Arrays]:
        values, total, old_peak = sums
        peak = jnp.maximum(old_peak, scores.max(-1, keepdims=True))
        weights, decay = jnp.exp(scores - peak), jnp.exp(old_peak - peak)
        values = decay * values + _weighted(weights, visitor[1])
        return [values, decay * total + weights.sum(-1, keepdims=True), peak], []

    lowest = float(jnp.finfo(numerics.sum_dtype(q.dtype)).min)
    initial = (q.shape[3], 0.0), (1, 0.0), (1, lowest)
    (values, total, peak), _ = _Sweep(q, k, *labels, **params).run(step, [], [v], initial)
    out = values / _nonzero(total)
    return [out.astype(q.dtype), normalizing_shifts(-peak, total).squeeze(3)]


def tangent(*operands: Array, scale: float, **params: Any) -> Arrays:
    q, k, v, *labels, out, shifts, dq, dk, dv = operands

    def step(scores: Array, own: Arrays, sums: Arrays, visitor: Arrays) -> tuple[Arrays, Arrays]:
        (q, dq, out, shifts), (k, v, dk, dv) = own, visitor
        weights = jnp.exp(scores + shifts)
        tangents = _scaled(weights, scale) * (_products(dq, k) + _products(q, dk))
        values = _weighted(tangents, v) + _weighted(weights, dv)
        return [sums[0] + values - tangents.sum(-1, keepdims=True) * out], []

    sweep = _Sweep(q, k, *labels, scale=scale, **params)
    (total,), _ = sweep.run(step, [dq, out, shifts[..., None]], [v, dk, dv], [(q.shape[3], 0.0)])
    return [total.astype(q.dtype)]


def cotangents(*operands: Array, scale: float, **params: Any) -> Arrays:
    q, k, v, *labels, out, shifts, do = operands

    def step(scores: Array, own: Arrays, sums: Arrays, visitor: Arrays) -> tuple[Arrays, Arrays]:
        (q, do, out, shifts), (k, v) = own, visitor
        weights = jnp.exp(scores + shifts)
        score_cts = _scaled(weights, scale) * (_products(do, v) - (do * out).sum(-1, keepdims=True))
        to_keys = functools.partial(_einsum, "bhgts,bhgtd->bshd")
        return [sums[0] + _weighted(score_cts, k)], [to_keys(score_cts, q), to_keys(weights, do)]

    sweep = _Sweep(q, k, *labels, scale=scale, **params)
    dq, dkv = sweep.run(step, [do, out, shifts[..., None]], [v], [(q.shape[3], 0.0)], key_sums=2)
    return [x.astype(q.dtype) for x in (*dq, *dkv)]
