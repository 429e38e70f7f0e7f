"""Softmax and RMS norm, which make several passes over each tile of 128 whole rows."""

import functools
from collections.abc import Iterator

import jax
import numpy as np
from jax.experimental import pallas as pl

import jax_nki
import nki.isa as nisa
import nki.language as nl
from benchmarks.timing import Comparison

_EPSILON = 1e-6


def tiled_softmax(x):
    out = nl.ndarray(x.shape, x.dtype, nl.shared_hbm)
    for row in range(0, x.shape[0], 128):
        tile = nl.load(x[row : row + 128, :])
        shift, total, scale = (nl.ndarray((128, 1), nl.float32, nl.sbuf) for _ in range(3))
        weights, result = (nl.ndarray(tile.shape, x.dtype, nl.sbuf) for _ in range(2))
        nisa.tensor_reduce(shift, nl.maximum, tile, axis=1, negate=True)
        nisa.activation(weights, nl.exp, tile, bias=shift)
        nisa.tensor_reduce(total, nl.add, weights, axis=1)
        nisa.reciprocal(scale, total)
        nisa.tensor_scalar(result, weights, nl.multiply, scale)
        nl.store(out[row : row + 128, :], result)
    return out


def tiled_rms_norm(x):
    out = nl.ndarray(x.shape, x.dtype, nl.shared_hbm)
    for row in range(0, x.shape[0], 128):
        tile = nl.load(x[row : row + 128, :])
        total, mean, scale = (nl.ndarray((128, 1), nl.float32, nl.sbuf) for _ in range(3))
        squares, result = (nl.ndarray(tile.shape, x.dtype, nl.sbuf) for _ in range(2))
        nisa.activation_reduce(squares, nl.square, tile, nl.add, total)
        nisa.tensor_scalar(mean, total, nl.multiply, 1 / x.shape[1], op1=nl.add, operand1=_EPSILON)
        nisa.activation(scale, nl.rsqrt, mean)
        nisa.tensor_scalar(result, tile, nl.multiply, scale)
        nl.store(out[row : row + 128, :], result)
    return out


def rms_norm(x):
    return x * jax.lax.rsqrt((x * x).mean(1, keepdims=True) + _EPSILON)


def pallas_by_rows(function, x):
    def body(tile, out):
        out[...] = function(tile[...])

    rows = pl.BlockSpec((128, x.shape[1]), lambda i: (i, 0))
    return pl.pallas_call(
        body,
        jax.ShapeDtypeStruct(x.shape, x.dtype),
        grid=(x.shape[0] // 128,),
        in_specs=[rows],
        out_specs=rows,
        interpret=True,
    )(x)


def comparisons() -> Iterator[Comparison]:
    x = np.random.default_rng(0).standard_normal((4096, 4096), np.float32)
    for name, tiled, plain, tolerance in [
        ("softmax", tiled_softmax, jax.nn.softmax, 1e-7),
        ("RMS norm", tiled_rms_norm, rms_norm, 1e-5),
    ]:
        kernel, pallas = jax_nki.kernel(tiled), functools.partial(pallas_by_rows, plain)
        yield Comparison(f"{name}, float32, 4096x4096", kernel, plain, (x,), 1.5, tolerance, pallas)
