"""`decode_attention`: one query for each head, over the live part of a KV cache."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NoReturn

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.interpreters import ad
from jax.typing import ArrayLike

from jax_nki.kernels.flash_decode import LOWEST_MAX, flash_decode
from jax_nki.modes import Mode, current_mode
from jax_nki.ops import ragged, sharding
from jax_nki.ops.common import static_scale
from jax_nki.ops.decode_work import Streams, Work, windows
from jax_nki.ops.kernel_function import kernel
from jax_nki.ops.lowering import new_primitive
from jax_nki.ops.meshes import Labels, Splits, on_parts
from jax_nki.ops.ragged import Shape

decode_attention_p = new_primitive("nki_decode_attention")

_kernel = kernel(flash_decode)
_REFERENCE_TILE = 256


def decode_attention(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    lengths: ArrayLike | Sequence[int],
    *,
    scale: float | None = None,
) -> Array:
    """Grouped-query attention of one new token for each sequence, over its cached positions.

    >>> import jax.numpy as jnp
    >>> import jax_nki
    >>> q, k = jnp.ones((2, 1, 1)), jnp.ones((2, 1, 3, 1))
    >>> v = k * jnp.array([2.0, 4.0, jnp.nan]).reshape(1, 1, 3, 1)
    >>> jax_nki.decode_attention(q, k, v, jnp.array([2, 0])).ravel().tolist()
    [3.0, 0.0]

    The work follows the lengths, and new lengths need no new compilation. The unused part of the
    cache may hold anything, even NaN. Scores, softmax and sums are float32; if all three arrays
    share a 16-bit dtype, the kernel rounds the softmax's weights to it before they multiply `v`.
    It works under `jit`, `vmap` and `shard_map`, and an explicit mesh may split the batch and the
    heads. It is for inference, and has no derivative.

    Args:
      q: `[B, H, D]`, in float32, bfloat16 or float16.
      k: `[B, Hkv, S, D]`, in one of those dtypes too. Query head `h` uses KV head
        `h // (H // Hkv)`.
      v: Shaped like `k`.
      lengths: `[B]` integers, clamped to `0..S`. Sequence `b` attends to its first `lengths[b]`
        positions.
      scale: A number that multiplies the scores, known when tracing. By default, `D ** -0.5`.

    Returns:
      `[B, H, D]` in the dtype of `q`. A sequence of length 0 gets zeros.
    """
    op = "decode_attention"
    q = ragged.float_operand(op, "q", q, "B, H, D")
    k = ragged.float_operand(op, "k", k, "B, Hkv, S, D")
    v = ragged.float_operand(op, "v", v, "B, Hkv, S, D")
    clamped = ragged.clamped_sizes(op, "lengths", lengths, k.shape[2])
    _check_shapes(q.shape, k.shape, v.shape, clamped.shape)
    scale = max(q.shape[2], 1) ** -0.5 if scale is None else static_scale(op, scale)

    def local(_: Splits, *parts: Array) -> Array:
        return decode_attention_p.bind(
            *sharding.vary_alike(*parts), scale=scale, mode=current_mode()
        )

    of_q = "batch", "heads", None
    of_cache = "batch", "heads" if k.shape[1] != 1 else None, None, None  # All may share one head.
    operands: dict[str, tuple[Array, Labels]] = {
        "q": (q, of_q),
        "k": (k, of_cache),
        "v": (v, of_cache),
    }
    operands["lengths"] = clamped, of_q[:1]
    return on_parts(op, local, operands, of_q, "the batch and the heads")


def _check_shapes(q: Shape, k: Shape, v: Shape, lengths: Shape) -> None:
    (batch, heads, depth), kv_heads = q, k[1]
    if k != v:
        problem = f"k has shape {k} and v {v}; give them the same shape"
    elif (k[0], k[3]) != (batch, depth):
        problem = f"q has shape {q} and k {k}; give them the same first and last dimensions"
    elif heads % kv_heads if kv_heads else heads:
        problem = f"q has {heads} heads and k has {kv_heads}; give q a multiple of k's number"
    elif lengths != (batch,):
        problem = f"lengths has shape {lengths}; pass one length for each of the {batch} sequences"
    else:
        return
    raise ValueError(f"decode_attention: {problem}")


def _result_type(q: Any, k: Any, v: Any, lengths: Any, **_: Any) -> Any:
    lanes = ragged.lanes_of(lengths, q, k, v)
    ragged.require_indexable("decode_attention", "cache rows", math.prod(lanes + k.shape[-4:-1]))
    shape = lanes + q.shape[-3:]
    return sharding.checked_type("decode_attention", shape, q.dtype, q, k, v, lengths)


def _refuse_derivative(*_: Any, **__: Any) -> NoReturn:
    raise NotImplementedError(
        "decode_attention is for inference, and has no derivative; train with "
        "jax.nn.dot_product_attention, or wrap its arguments in jax.lax.stop_gradient"
    )


def _normalized(values: Array, sums: Array) -> Array:
    return values / jnp.where(sums == 0, np.float32(1), sums)


def _reference(q: Array, k: Array, v: Array, lengths: Array, *, scale: float, **_: Any) -> Array:
    sequences = ragged.lanes_of(lengths, q, k, v) + lengths.shape[-1:]
    kv_heads, length, depth = k.shape[-3:]
    out_shape, count = sequences + q.shape[-2:], math.prod(sequences)
    height = min(length, _REFERENCE_TILE)
    capacity = count * -(-length // height)
    work = windows(jnp.broadcast_to(lengths, sequences), length, height, capacity)
    queries = jnp.broadcast_to(q, out_shape).reshape(count, kv_heads, -1, depth).astype(jnp.float32)
    position = jnp.arange(height, dtype=jnp.int32)

    def window(cache: Array, i: Array) -> Array:
        sequence = ragged.lane_numbers(cache.shape, sequences).ravel()[work.tiles.segment[i]]
        zero, shape = jnp.int32(0), (1, kv_heads, height, depth)
        (cache,) = ragged.pin_to_iteration(i, cache.reshape(-1, kv_heads, length, depth))
        tile = lax.dynamic_slice(cache, (sequence, zero, work.start[i], zero), shape)
        return tile[0].astype(jnp.float32)

    def absorb(i: Array, state: tuple[Array, ...]) -> tuple[Array, ...]:
        sequence = work.tiles.segment[i]
        old_peak, old_sum, old_values = (each[sequence] for each in state)
        is_live = (work.lower[i] <= position) & (position < work.upper[i])
        scores = jnp.einsum("hgd,hsd->hgs", queries[sequence], window(k, i), precision="highest")
        scores = jnp.where(is_live[None, None, :], scale * scores, -jnp.inf)
        peak = jnp.maximum(old_peak, scores.max(-1, keepdims=True))
        weights, decay = jnp.exp(scores - peak), jnp.exp(old_peak - peak)
        values = jnp.where(is_live[None, :, None], window(v, i), 0)
        values = jnp.einsum("hgs,hsd->hgd", weights, values, precision="highest")
        new = peak, decay * old_sum + weights.sum(-1, keepdims=True), decay * old_values + values
        return tuple(each.at[sequence].set(x) for each, x in zip(state, new, strict=True))

    initial = tuple(
        ragged.full_like_operand((*queries.shape[:-1], columns), value, jnp.float32, q)
        for columns, value in ((1, float(jnp.finfo(jnp.float32).min)), (1, 0), (depth, 0))
    )
    _, sums, values = lax.fori_loop(jnp.int32(0), work.tiles.used, absorb, initial)
    return _normalized(values, sums).astype(q.dtype).reshape(out_shape)


def _kernel_form(
    q: Array, k: Array, v: Array, lengths: Array, *, scale: float, mode: Mode
) -> Array:
    kv_heads, _, depth = k.shape[-3:]
    sequences = ragged.lanes_of(lengths, q, k, v) + lengths.shape[-1:]
    streams = Streams.of(sequences, q.shape[-2], kv_heads)
    work = Work(streams, jnp.broadcast_to(lengths[..., None, None], streams.shape), k, mode.target)
    table = _kernel(
        work.queries(streams.pack(q if q.dtype == k.dtype == v.dtype else q.astype(jnp.float32))),
        k.reshape(-1, depth),
        v.reshape(-1, depth),
        work.addresses(k.shape, v.shape),
        work.bounds,
        tuple(work.tiling),
        work.loops,
        work.table_rows,
        scale,
    )
    pieces, is_own = work.pieces_by_stream(table)
    peaks = jnp.where(is_own, pieces[..., -1:], np.float32(LOWEST_MAX))
    weighted = jnp.exp(peaks - peaks.max(1, keepdims=True)) * pieces[..., :-1]
    totals = jnp.where(is_own, weighted, np.float32(0)).sum(1)
    out = _normalized(totals[..., :-1], totals[..., -1:])
    return streams.unpack(out.astype(q.dtype), q.shape[-2])


ad.primitive_jvps[decode_attention_p] = _refuse_derivative
ragged.register(decode_attention_p, _result_type, _reference, _kernel_form)
