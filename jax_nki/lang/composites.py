"""The functions of `nki.language` that stand for several instructions."""

import math
from collections.abc import Sequence

import ml_dtypes

from jax_nki.ir import dtypes
from jax_nki.ir.dtypes import DTypeLike
from jax_nki.ir.enums import SBUF, RegionLike
from jax_nki.ir.errors import KernelError
from jax_nki.ir.instructions import elementwise, gathers, random
from jax_nki.lang import operations
from jax_nki.lang.memory import as_tensor, cast, empty_like, ndarray
from jax_nki.lang.operations import Axis, TileOrNumber, operation
from jax_nki.lang.recorder import current
from jax_nki.lang.tensor import NkiTensor

_F32 = dtypes.float32


def _apply(name: str, *args: object) -> NkiTensor:
    return operations.OPERATIONS[name](*args)


@operation
def where(
    condition: NkiTensor, x: TileOrNumber, y: TileOrNumber, dtype: DTypeLike | None = None
) -> NkiTensor:
    """`x` where `condition` is nonzero, and otherwise `y`; either may be a number."""
    tiles = [each for each in (x, y) if isinstance(each, NkiTensor)]
    dtype = dtype or (operations.promoted(x, y) if tiles else _F32)
    mask = _apply("not_equal", as_tensor(condition, "where: condition"), 0, dtypes.uint8)
    mask, *broadcast = operations.broadcast_together(
        "where", mask, *(cast(each, dtype) for each in tiles)
    )
    x, y = (broadcast.pop(0) if isinstance(each, NkiTensor) else each for each in (x, y))
    result = empty_like(mask, dtype)
    result[...] = y
    current().emit(elementwise.tensor_copy_predicated, result, x, mask)
    return result


@operation
def all(x: NkiTensor, axis: Axis, dtype: DTypeLike | None = None) -> NkiTensor:
    """1 where every element over the last free dimensions is nonzero, and otherwise 0."""
    nonzero = _apply("not_equal", as_tensor(x, "all: x"), 0, dtypes.uint8)
    return _apply("min", nonzero, axis, dtype or x.dtype)


@operation
def var(
    x: NkiTensor, axis: Axis, dtype: DTypeLike | None = None, keepdims: bool = False
) -> NkiTensor:
    """The variance over the last free dimensions, which are always kept, with size 1."""
    deviations = _apply("subtract", x, _apply("mean", x, axis, _F32, True), _F32)
    return _apply("mean", _apply("square", deviations), axis, dtype or x.dtype, True)


@operation
def softmax(x: NkiTensor, axis: Axis = -1, dtype: DTypeLike | None = None) -> NkiTensor:
    """The softmax over the last free dimensions, in float32."""
    weights = _apply("exp", _apply("subtract", x, _apply("max", x, axis, _F32, True), _F32))
    inverse = _apply("reciprocal", _apply("sum", weights, axis, _F32, True))
    return _apply("multiply", weights, inverse, dtype or x.dtype)


@operation
def rms_norm(
    x: NkiTensor,
    w: NkiTensor,
    axis: Axis,
    n: int,
    epsilon: float = 1e-6,
    dtype: DTypeLike | None = None,
    compute_dtype: DTypeLike | None = None,
) -> NkiTensor:
    """`x * rsqrt(sum(x**2) / n + epsilon) * w`, in `compute_dtype` or else float32."""
    inner = compute_dtype or _F32
    total = _apply("sum", _apply("square", x, inner), axis, inner, True)
    scale = _apply("rsqrt", _apply("add", _apply("multiply", total, 1 / n), epsilon))
    return _apply("multiply", _apply("multiply", x, scale, inner), w, dtype or x.dtype)


@operation
def gather_flattened(
    data: NkiTensor, indices: NkiTensor, axis: int = 0, dtype: DTypeLike | None = None
) -> NkiTensor:
    """`data[p, indices[p, ...]]`, with the free dimensions of `data` flattened."""
    if axis != 0:
        raise KernelError(f"gather_flattened: axis is {axis!r}, but only 0 has a meaning; omit it")
    data, indices = as_tensor(data, "gather_flattened: data"), as_tensor(indices, "indices")
    result = ndarray(indices.shape, data.dtype)
    source = operations.in_sbuf(data)
    current().emit(gathers.nc_n_gather, result, source, cast(indices, dtypes.uint32))
    return cast(result, dtype)


@operation
def dropout(x: NkiTensor, rate: TileOrNumber, dtype: DTypeLike | None = None) -> NkiTensor:
    """`x`, with each element zeroed with probability `rate`. The others are not scaled."""
    result = empty_like(as_tensor(x, "dropout: x"), buffer=SBUF)
    current().emit(random.dropout, result, x, rate)
    return cast(result, dtype)


def random_seed(seed: NkiTensor) -> None:
    """Seeds `rand` and `dropout` from a 1x1 tile of 32 bits."""
    current().emit(random.set_rng_seed, seed)


def rand(
    shape: Sequence[int], dtype: DTypeLike, buffer: RegionLike = SBUF, name: str = ""
) -> NkiTensor:
    """A new tensor of numbers drawn uniformly from 0 up to, but not including, 1."""
    result = ndarray(shape, dtype, buffer, name)
    if result.dtype.family != "float":
        raise KernelError(f"rand: dtype is {result.dtype}; use a float type, or nisa.rng for bits")
    bits = ndarray(result.shape, dtypes.uint32)
    current().emit(random.rng, bits)
    # No more digits than the dtype holds, so that none rounds up to 1.
    digits = ml_dtypes.finfo(result.dtype.storage).nmant + 1
    whole = _apply("right_shift", bits, 32 - digits)
    result[...] = _apply("multiply", whole, math.ldexp(1, -digits), result.dtype)
    return result


def shared_identity_matrix(
    n: int, dtype: DTypeLike = dtypes.uint8, dst: NkiTensor | None = None
) -> NkiTensor:
    """The identity matrix of `n` rows, in `dst` or in a new SBUF tile."""
    tile = ndarray((n, n), dtype) if dst is None else as_tensor(dst, "shared_identity_matrix: dst")
    tile[...] = 1
    current().emit(elementwise.affine_select, tile, [[-1, n]], 1, tile, 0.0)
    return tile
