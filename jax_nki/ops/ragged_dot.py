"""`ragged_dot`, and the grouped outer product that is its weight gradient.

The two primitives are bilinear, and each one's transposes are again one of the two.
"""

import math
from collections.abc import Sequence
from numbers import Integral
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import ShapedArray
from jax.interpreters import ad
from jax.typing import ArrayLike

from jax_nki.ir.chips import PARTITIONS, PSUM_BANKS
from jax_nki.kernels.grouped_matmul import grouped_matmul, keeps_weights
from jax_nki.kernels.grouped_outer_product import SUMMED_STRIPS, grouped_outer_product
from jax_nki.modes import Mode, current_mode
from jax_nki.ops import ragged, sharding
from jax_nki.ops.common import define_bilinear
from jax_nki.ops.kernel_function import kernel
from jax_nki.ops.lowering import new_primitive
from jax_nki.ops.ragged import Shape
from jax_nki.ops.ragged_mesh import over_mesh
from jax_nki.ops.ragged_work import MANY_MATMULS, Groups, kinds_of, matmuls_per_strip

# [..., m, k] by [..., g, k, n] (or [..., g, n, k], if `transposed`) gives [..., m, n].
ragged_dot_p = new_primitive("nki_ragged_dot")
# [..., m, k] by [..., m, n] gives [*out_lanes, g, k, n], summed over lanes where that has a 1.
ragged_outer_p = new_primitive("nki_ragged_outer")

_matmul_kernel = kernel(grouped_matmul)
_outer_kernel = kernel(grouped_outer_product)
_TILE_ROWS = range(PARTITIONS, 8 * PARTITIONS + 1, PARTITIONS)
_MOST_STRIPS = 32  # Of 128 rows, in a tile.


def ragged_dot(
    lhs: ArrayLike,
    rhs: ArrayLike,
    group_sizes: ArrayLike | Sequence[int],
    *,
    tile_rows: int | None = None,
    staged: bool = False,
) -> Array:
    """Multiplies each group of consecutive rows by its own matrix, as `lax.ragged_dot` does.

    >>> import jax.numpy as jnp
    >>> import jax_nki
    >>> weights = jnp.array([1.0, 10.0, 100.0]).reshape(3, 1, 1)
    >>> jax_nki.ragged_dot(jnp.ones((6, 1)), weights, jnp.array([2, 0, 3])).ravel().tolist()
    [1.0, 1.0, 100.0, 100.0, 100.0, 0.0]

    The work follows the sizes, and new sizes need no new compilation. Rows past the last group and
    the weights of an empty group are never read. Products are summed in float32 and rounded once.
    It works under `jit`, `vmap` and `shard_map`, and has derivatives of any order in both modes.
    An explicit mesh may split any of `m`, `k`, `n` and `g`, each over axes of its own.

    Args:
      lhs: `[m, k]`, in float32, bfloat16 or float16.
      rhs: `[g, k, n]`, in one of those dtypes too.
      group_sizes: `[g]` integers. A negative size counts as 0, and groups are cut off at row `m`.
      tile_rows: How many rows the kernels, the derivatives' too, take at a time: a multiple of 128
        up to 1024. Each group is rounded up to whole tiles. By default it gets tiles to fit it.
      staged: Makes the kernels, the derivatives' too, build their results in private memory and
        then copy them. Set it if AWS's compiler fails with `NCC_IESL012`. It changes no value.

    Returns:
      `[m, n]`, in the dtype that `lax.ragged_dot` gives. Rows past the last group are zero.
    """
    lhs = ragged.float_operand("ragged_dot", "lhs", lhs, "m, k")
    rhs = ragged.float_operand("ragged_dot", "rhs", rhs, "g, k, n")
    sizes = ragged.clamped_sizes("ragged_dot", "group_sizes", group_sizes, lhs.shape[0])
    if lhs.shape[1] != rhs.shape[1]:
        raise ValueError(
            f"ragged_dot: lhs has shape {lhs.shape} and rhs {rhs.shape}; as [m, k] and [g, k, n], "
            "give them the same k"
        )
    if sizes.shape != rhs.shape[:1]:
        raise ValueError(
            f"ragged_dot: group_sizes has shape {sizes.shape} and rhs {rhs.shape}; "
            f"pass one size for each of its {rhs.shape[0]} groups"
        )
    if tile_rows is not None and not (isinstance(tile_rows, Integral) and tile_rows in _TILE_ROWS):
        raise ValueError(
            f"ragged_dot: tile_rows is {tile_rows!r}; pass None, or a multiple of {PARTITIONS} up "
            f"to {_TILE_ROWS[-1]}"
        )
    vectors = (jax.ShapeDtypeStruct((1,), x.dtype) for x in (lhs, rhs))
    dtype = jax.eval_shape(lax.dot, *vectors).dtype
    params = {"tile_rows": tile_rows and int(tile_rows), "staged": bool(staged)}

    def product(lhs: Array, rhs: Array, sizes: Array, dtype: Any) -> Array:
        operands = sharding.vary_alike(lhs, rhs, sizes)
        return ragged_dot_p.bind(
            *operands, transposed=False, dtype=dtype, mode=current_mode(), **params
        )

    return over_mesh(product, lhs, rhs, sizes, dtype)


def _result_type(shape: Shape, dtype: Any, *operands: ShapedArray) -> ShapedArray:
    lhs, _, sizes = operands
    lanes = math.prod(ragged.lanes_of(sizes, *operands))
    ragged.require_indexable("ragged_dot", "rows", lanes * lhs.shape[-2])
    return sharding.checked_type("ragged_dot", shape, dtype, *operands)


def _dot_type(lhs: Any, rhs: Any, sizes: Any, *, transposed: bool, dtype: Any, **_: Any) -> Any:
    matrix = (lhs.shape[-2], rhs.shape[-2 if transposed else -1])
    return _result_type(ragged.lanes_of(sizes, lhs, rhs) + matrix, dtype, lhs, rhs, sizes)


def _outer_type(lhs: Any, rhs: Any, sizes: Any, *, out_lanes: Shape, dtype: Any, **_: Any) -> Any:
    shape = (*out_lanes, sizes.shape[-1], lhs.shape[-1], rhs.shape[-1])
    return _result_type(shape, dtype, lhs, rhs, sizes)


def _dot_groups(lhs: Array, rhs: Array, sizes: Array) -> tuple[Groups, Shape]:
    rows = (*ragged.lanes_of(sizes, lhs, rhs), lhs.shape[-2])
    return Groups(sizes, rows[-1], lhs.shape, rows, rhs.shape), rows


def _outer_groups(lhs: Array, rhs: Array, sizes: Array, out_lanes: Shape) -> tuple[Groups, Shape]:
    shape = (*out_lanes, sizes.shape[-1])
    return Groups(sizes, lhs.shape[-2], lhs.shape, rhs.shape, shape), shape


def _stacked(x: Array, kept: int) -> Array:
    """`x` with all but its last `kept` dimensions merged."""
    return x.reshape(-1, *x.shape[-kept:])


def _core_sizes(lhs: Array, rhs: Array, columns: int, mode: Mode) -> tuple[int, int, int]:
    """One core's depth and columns, and the size of the dtype that it multiplies in."""
    itemsize = lhs.dtype.itemsize if lhs.dtype == rhs.dtype else 4
    return lhs.shape[-1], -(-columns // mode.target.lnc), itemsize


def _dot_kernel_form(
    lhs: Array, rhs: Array, sizes: Array, *, transposed: bool, dtype: Any, **params: Any
) -> Array:
    groups, rows = _dot_groups(lhs, rhs, sizes)
    sizes_of_core = _core_sizes(lhs, rhs, rhs.shape[-2 if transposed else -1], params["mode"])
    matmuls = matmuls_per_strip(*sizes_of_core)
    most_strips = _MOST_STRIPS if keeps_weights(*sizes_of_core) else PSUM_BANKS
    *lower, tallest = (
        [groups.fitted(params["tile_rows"])]
        if params["tile_rows"]
        else groups.heights(most_strips, matmuls)
    )
    # A group is so many of the tallest tiles, and then the lowest that holds the rest.
    rest = lax.rem(groups.sizes, np.int32(tallest))
    parts = groups.by_height(rest, groups.sizes - rest, lower)
    parts += groups.remainder(tallest, parts, max(lower, default=0)), groups.rows_left(tallest)
    work = groups.work(parts)
    work = work._replace(second=work.skipping(work.second, math.prod(rows)))
    kinds = kinds_of(parts, matmuls)
    operands = _stacked(lhs, 1), _stacked(rhs, 2), *work.for_kernel(kinds, work.weights), kinds
    out = _matmul_kernel(*operands, math.prod(rows), dtype.name, transposed, params["staged"])
    return out.reshape(*rows, -1)


def _outer_kernel_form(
    lhs: Array, rhs: Array, sizes: Array, *, out_lanes: Shape, dtype: Any, **params: Any
) -> Array:
    groups, shape = _outer_groups(lhs, rhs, sizes, out_lanes)
    matmuls = matmuls_per_strip(*_core_sizes(lhs, rhs, rhs.shape[-1], params["mode"]))
    lhs, rhs, count = _stacked(lhs, 1), _stacked(rhs, 1), math.prod(shape)
    if params["tile_rows"]:
        heights = [summed := groups.fitted(params["tile_rows"])]
    else:
        heights = groups.heights(
            _MOST_STRIPS if matmuls <= MANY_MATMULS else SUMMED_STRIPS, matmuls
        )
        summed = groups.usual_height()
    parts = [] if groups.shared else groups.by_height(groups.sizes, 0, heights)
    parts += groups.remainder(summed, parts), groups.empty(summed)
    work = groups.work(parts)
    first, second = work.skipping(work.first, len(lhs)), work.skipping(work.second, len(rhs))
    stored = jnp.where(work.has_weights_of_neighbour(1), np.int32(count), work.weights)
    *direct, _, empty = kinds_of(parts, matmuls)
    kinds = *direct, (summed, (1,)), empty  # A running sum in HBM cannot pass between two loops.
    table = work._replace(first=first, second=second).for_kernel(kinds, stored)
    out = _outer_kernel(lhs, rhs, *table, kinds, count, dtype.name, params["staged"])
    return out.reshape(shape + out.shape[1:])


def _contract(x: Array, y: Array, axes: tuple[int, int]) -> Array:
    if x.dtype != y.dtype:
        x, y = x.astype(jnp.float32), y.astype(jnp.float32)
    return jnp.tensordot(x, y, axes, precision="highest", preferred_element_type=jnp.float32)


def _dot_reference(
    lhs: Array, rhs: Array, sizes: Array, *, transposed: bool, dtype: Any, **_: Any
) -> Array:
    groups, rows = _dot_groups(lhs, rhs, sizes)
    work = groups.work([groups.remainder(groups.usual_height(), [])])
    lhs, rhs, n = _stacked(lhs, 1), _stacked(rhs, 2), rhs.shape[-2 if transposed else -1]

    def multiply_tile(i: Array, out: Array) -> Array:
        matrix, weights = ragged.pin_to_iteration(i, lhs, rhs)
        product = _contract(matrix[work.first[i]], weights[work.weights[i]], (1, int(transposed)))
        return out.at[work.second[i]].set(product)

    zeros = ragged.full_like_operand((math.prod(rows), n), 0, jnp.float32, lhs)
    out = lax.fori_loop(jnp.int32(0), work.ends[0], multiply_tile, zeros)
    return out.astype(dtype).reshape(*rows, n)


def _outer_reference(
    lhs: Array, rhs: Array, sizes: Array, *, out_lanes: Shape, dtype: Any, **_: Any
) -> Array:
    groups, shape = _outer_groups(lhs, rhs, sizes, out_lanes)
    work = groups.work([groups.remainder(groups.usual_height(), [])])
    lhs, rhs, matrix = _stacked(lhs, 1), _stacked(rhs, 1), (lhs.shape[-1], rhs.shape[-1])

    def add_tile(i: Array, out: Array) -> Array:
        left, right = ragged.pin_to_iteration(i, lhs, rhs)
        left = jnp.where(work.is_own[i][:, None], left[work.first[i]], 0)
        right = jnp.where(work.is_own[i][:, None], right[work.second[i]], 0)
        return out.at[work.weights[i]].add(_contract(left, right, (0, 0)))

    zeros = ragged.full_like_operand((math.prod(shape), *matrix), 0, jnp.float32, lhs)
    out = lax.fori_loop(jnp.int32(0), work.ends[0], add_tile, zeros)
    return out.astype(dtype).reshape(shape + matrix)


def _rows_cotangent(of: Any, rows: Array, weights: Array, sizes: Array, **params: Any) -> Array:
    """The cotangent of the matrix `of`: a ragged product, summed over the lanes that share it."""
    lanes = ragged.lanes_of(sizes, rows, weights)
    shared = tuple(axis for axis, size in enumerate(lanes) if size != of.aval.shape[axis])
    dtype = jnp.dtype(jnp.float32) if shared else of.aval.dtype
    product = ragged_dot_p.bind(rows, weights, sizes, **params | {"dtype": dtype})
    return product.sum(shared, keepdims=True).astype(of.aval.dtype) if shared else product


def _lhs_cotangent(
    ct: Array, lhs: Any, rhs: Array, sizes: Array, *, transposed: bool, **params: Any
) -> Array:
    return _rows_cotangent(lhs, ct, rhs, sizes, transposed=not transposed, **params)


def _weights_cotangent(
    ct: Array, lhs: Array, rhs: Any, sizes: Array, *, transposed: bool, **params: Any
) -> Array:
    factors = (ct, lhs) if transposed else (lhs, ct)
    params |= {"out_lanes": rhs.aval.shape[:-3], "dtype": rhs.aval.dtype}
    return ragged_outer_p.bind(*factors, sizes, **params)


def _outer_cotangent(
    ct: Array, lhs: Any, rhs: Any, sizes: Array, *, out_lanes: Shape, **params: Any
) -> Array:
    if ad.is_undefined_primal(lhs):
        return _rows_cotangent(lhs, rhs, ct, sizes, transposed=True, **params)
    return _rows_cotangent(rhs, lhs, ct, sizes, transposed=False, **params)


ragged.register(ragged_dot_p, _dot_type, _dot_reference, _dot_kernel_form)
ragged.register(ragged_outer_p, _outer_type, _outer_reference, _outer_kernel_form)
define_bilinear(ragged_dot_p, _lhs_cotangent, _weights_cotangent, extra=1)
define_bilinear(ragged_outer_p, _outer_cotangent, _outer_cotangent, extra=1)
