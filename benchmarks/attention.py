"""Causal flash attention: 128 queries at a time, against up to 512 keys, with an online softmax."""

from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl

import jax_nki
import nki.isa as nisa
import nki.language as nl
from benchmarks.timing import Comparison

_QUERIES, _KEYS, _MASKED = 128, 512, -1e30


def _tile(columns, buffer=nl.sbuf):
    return nl.ndarray((_QUERIES, columns), nl.float32, buffer)


def _scores(queries, keys, ahead):
    """`ahead` is how far the first query is past the first key."""
    width = keys.shape[1]
    product, scores = _tile(width, nl.psum), _tile(width)
    nisa.nc_matmul(product, queries, keys)
    nisa.tensor_scalar(scores, product, nl.multiply, queries.shape[0] ** -0.5)
    if ahead < width:
        nisa.affine_select(
            scores, [[-1, width]], 1, scores, _MASKED, nl.greater_equal, offset=ahead
        )
    return scores


def _weighted(weights, values):
    total = _tile(values[0].shape[1], nl.psum)
    for i, tile in enumerate(values):
        transposed = _tile(128, nl.psum)
        nisa.nc_transpose(transposed, weights[:, 128 * i : 128 * (i + 1)])
        nisa.nc_matmul(total, nl.copy(transposed), tile)
    return total


def flash_attention(q_t, k_t, v):
    heads, length, depth = v.shape
    out = nl.ndarray(v.shape, v.dtype, nl.shared_hbm)
    for head in range(heads):
        keys = nl.load(k_t[head])
        values = [nl.load(v[head, top : top + 128]) for top in range(0, length, 128)]
        for top in range(0, length, _QUERIES):
            queries = nl.load(q_t[head, :, top : top + _QUERIES])
            peak = nl.full((_QUERIES, 1), _MASKED, nl.float32)
            mass, result = (nl.zeros((_QUERIES, width), nl.float32) for width in (1, depth))
            for left in range(0, top + _QUERIES, _KEYS):
                right = min(left + _KEYS, top + _QUERIES)
                scores = _scores(queries, keys[:, left:right], top - left)
                highest, shift, decay, added = (_tile(1) for _ in range(4))
                weights = _tile(right - left)
                nisa.tensor_reduce(highest, nl.maximum, scores, axis=1)
                nisa.tensor_scalar(shift, highest, nl.maximum, peak, op1=nl.multiply, operand1=-1.0)
                nisa.activation(decay, nl.exp, peak, bias=shift)
                nisa.tensor_scalar(peak, shift, nl.multiply, -1.0)
                nisa.activation_reduce(weights, nl.exp, scores, nl.add, added, bias=shift)
                nisa.scalar_tensor_tensor(mass, mass, nl.multiply, decay, nl.add, added)
                update = _weighted(weights, values[left // 128 : right // 128])
                nisa.scalar_tensor_tensor(result, result, nl.multiply, decay, nl.add, update)
            nisa.reciprocal(mass, mass)
            nisa.tensor_scalar(result, result, nl.multiply, mass)
            nl.store(out[head, top : top + _QUERIES], result)
    return out


def plain_attention(q_t, k_t, v):
    scores = jnp.einsum("hdq,hdk->hqk", q_t, k_t) * v.shape[2] ** -0.5
    return jax.nn.softmax(jnp.where(jnp.tri(v.shape[1], dtype=bool), scores, _MASKED)) @ v


def pallas_attention(q_t, k_t, v):
    heads, length, depth = v.shape

    def body(queries, keys, values, out):
        top = pl.program_id(1) * _QUERIES

        def step(i, state):
            peak, mass, result = state
            window = pl.ds(i * _KEYS, _KEYS)
            scores = queries[...].T @ keys[:, window] * depth**-0.5
            is_past = (top + jnp.arange(_QUERIES))[:, None] >= (i * _KEYS + jnp.arange(_KEYS))[None]
            scores = jnp.where(is_past, scores, _MASKED)
            highest = jnp.maximum(peak, scores.max(1, keepdims=True))
            decay, weights = jnp.exp(peak - highest), jnp.exp(scores - highest)
            mass = mass * decay + weights.sum(1, keepdims=True)
            return highest, mass, result * decay + weights @ values[window, :]

        column = jnp.zeros((_QUERIES, 1))
        start = column + _MASKED, column, jnp.zeros(out.shape)
        _, mass, result = lax.fori_loop(0, top // _KEYS + 1, step, start)
        out[...] = result / mass

    return pl.pallas_call(
        body,
        jax.ShapeDtypeStruct(v.shape, v.dtype),
        grid=(heads, length // _QUERIES),
        in_specs=[
            pl.BlockSpec((None, depth, _QUERIES), lambda head, i: (head, 0, i)),
            pl.BlockSpec((None, depth, length), lambda head, i: (head, 0, 0)),
            pl.BlockSpec((None, length, depth), lambda head, i: (head, 0, 0)),
        ],
        out_specs=pl.BlockSpec((None, _QUERIES, depth), lambda head, i: (head, i, 0)),
        interpret=True,
    )(q_t, k_t, v)


def comparisons() -> Iterator[Comparison]:
    q_t, k_t, v_t = np.random.default_rng(0).standard_normal((3, 8, 128, 2048), np.float32)
    yield Comparison(
        "causal attention, float32, 8x2048x128",
        jax_nki.kernel(flash_attention),
        plain_attention,
        (q_t, k_t, v_t.transpose(0, 2, 1).copy()),
        1.5,
        1e-5,
        pallas_attention,
    )
