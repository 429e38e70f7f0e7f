"""The arithmetic of `nki.language`: each function allocates its result and records instructions.

Most can also be passed as the `op=` of an instruction, which is why they are objects.
"""

from __future__ import annotations

import functools
import math
import numbers
from collections.abc import Callable, Hashable, Sequence
from typing import Any, ClassVar

import numpy as np

from jax_nki.ir import dtypes, operators
from jax_nki.ir.chips import MOVING_COLUMNS
from jax_nki.ir.dtypes import DTypeLike
from jax_nki.ir.enums import PSUM, SBUF, engine
from jax_nki.ir.errors import KernelError
from jax_nki.ir.instructions import accumulating, dma, elementwise, functions, reductions
from jax_nki.ir.instructions import matmul as tensor_engine
from jax_nki.ir.kinds import integers
from jax_nki.ir.spec import Spec
from jax_nki.lang.indexing import as_shape
from jax_nki.lang.memory import as_tensor, cast, copy, empty_like, ndarray
from jax_nki.lang.recorder import current
from jax_nki.lang.tensor import NkiTensor

Axis = int | Sequence[int]
TileOrNumber = NkiTensor | float

OPERATIONS: dict[str, Operation] = {}
_BROADCAST_BY_MATMUL = (dtypes.float32, dtypes.bfloat16, dtypes.float16)


class Operation:
    """A function on tiles that also names an operator, and equals AWS's function of that name."""

    # AWS's own functions, if its package is installed; a kernel's dict may be keyed by them.
    twins: ClassVar[dict[str, Hashable]] = {}

    def __init__(self, name: str, compute: Callable[..., NkiTensor] | None) -> None:
        self._compute = compute
        if compute is not None:
            functools.update_wrapper(self, compute)
        self.__name__ = self.__qualname__ = name
        OPERATIONS[name] = self

    def __call__(self, *args: object, **kwargs: object) -> NkiTensor:
        if self._compute is None:
            raise KernelError(f"{self!r} cannot be called; pass it as an instruction's op")
        return self._compute(*args, **kwargs)

    def __eq__(self, other: object) -> bool:
        package = (getattr(other, "__module__", None) or "").partition(".")[0]
        return self is other or (
            package == "nki" and getattr(other, "__name__", None) == self.__name__
        )

    def __hash__(self) -> int:
        return hash(self.twins.get(self.__name__, self.__name__))

    def __reduce__(self) -> tuple[Any, ...]:
        return _operation_named, (self.__name__,)

    def __repr__(self) -> str:
        return f"nl.{self.__name__}"


def _operation_named(name: str) -> Operation:
    return OPERATIONS[name]


def operation(compute: Callable[..., NkiTensor]) -> Operation:
    return Operation(compute.__name__, compute)


def promoted(*values: TileOrNumber) -> dtypes.DType:
    """Floats beat integers and wide beats narrow; a Python float lifts integers to float32."""
    types = [value.dtype for value in values if isinstance(value, NkiTensor)]
    best = max(types, key=lambda dtype: (dtype.family == "float", dtype.itemsize))
    if {dtypes.float16, dtypes.bfloat16} <= set(types) and best.itemsize == 2:
        return dtypes.float32
    constants = [value for value in values if not isinstance(value, NkiTensor | numbers.Integral)]
    return dtypes.float32 if constants and best.is_integer else best


def _broadcast(x: NkiTensor, shape: Sequence[int]) -> NkiTensor:
    """`x` broadcast to `shape`: a view along the free dimensions, and a copy across partitions."""
    if x.shape[0] != shape[0]:
        spread = ndarray((shape[0], *x.shape[1:]), x.dtype)
        spread[0:1] = x
        filled = 1
        while filled < shape[0]:
            count = min(filled, shape[0] - filled)
            current().emit(dma.dma_copy, spread[filled : filled + count], spread[0:count])
            filled += count
        x = spread
    while x.ndim < len(shape):
        x = x.expand_dim(1)
    for dim in range(1, len(shape)):
        if x.shape[dim] != shape[dim]:
            x = x.broadcast(dim, shape[dim])
    return x


def broadcast_together(call: str, *tiles: NkiTensor) -> list[NkiTensor]:
    """NumPy's broadcasting, with the partitions always lined up."""
    try:
        rows = np.broadcast_shapes(*(tile.shape[:1] for tile in tiles))
        shape = rows + np.broadcast_shapes(*(tile.shape[1:] for tile in tiles))
    except ValueError:
        found = " and ".join(str(list(tile.shape)) for tile in tiles)
        raise KernelError(f"{call}: shapes {found} do not broadcast; make them agree") from None
    return [_broadcast(tile, shape) for tile in tiles]


def broadcast_to(x: NkiTensor, shape: Sequence[int], dtype: DTypeLike | None = None) -> NkiTensor:
    """A tile with the dimensions of size 1 in `x` repeated to fill `shape`."""
    x, wanted = as_tensor(x, "broadcast_to: x"), as_shape(shape)
    if x.ndim != len(wanted) or any(a not in (1, b) for a, b in zip(x.shape, wanted, strict=True)):
        raise KernelError(
            f"broadcast_to: x is {x!r} and shape is {list(wanted)}; "
            "each dimension must match or be 1"
        )
    is_row = x.ndim == 2 and x.shape[1] == wanted[1] and x.buffer is SBUF
    if is_row and x.shape != wanted and x.dtype in _BROADCAST_BY_MATMUL:
        return _row_times_ones(x, wanted[0], dtype)
    return cast(x, dtype) if x.shape == wanted else copy(_broadcast(x, wanted), dtype)


def _row_times_ones(row: NkiTensor, rows: int, dtype: DTypeLike | None) -> NkiTensor:
    """A broadcast across partitions on the tensor engine, where AWS says that it runs.

    `profiling.model.broadcasts` recognises this sequence.
    """
    recorder, columns = current(), row.shape[1]
    ones, result = ndarray((1, rows), row.dtype), ndarray((rows, columns), dtype or row.dtype)
    recorder.emit(elementwise.memset, ones, 1)
    for left in range(0, columns, MOVING_COLUMNS):
        part = slice(left, min(left + MOVING_COLUMNS, columns))
        product = ndarray((rows, part.stop - left), dtypes.float32, PSUM)
        recorder.emit(
            tensor_engine.nc_matmul, product, ones, row[:, part], is_stationary_onezero=True
        )
        recorder.emit(elementwise.tensor_copy, result[:, part], product)
    return result


def expand_dims(x: NkiTensor, axis: int) -> NkiTensor:
    """A view of `x` with a new dimension of size 1."""
    return as_tensor(x, "expand_dims: x").expand_dim(axis)


def in_sbuf(value: Any) -> Any:
    return copy(value) if isinstance(value, NkiTensor) and value.buffer is PSUM else value


def _define_binary(name: str) -> None:
    def compute(x: TileOrNumber, y: TileOrNumber, dtype: DTypeLike | None = None) -> NkiTensor:
        """Applies the operator to two tiles, or to a tile and a number, with broadcasting."""
        op, recorder = OPERATIONS[name], current()
        if isinstance(x, NkiTensor) and isinstance(y, NkiTensor):
            if name == "power":  # It runs on gpsimd.
                x, y = in_sbuf(x), in_sbuf(y)
            x, y = broadcast_together(name, x, copy(y) if x.buffer is y.buffer is PSUM else y)
            result = empty_like(x, dtype or promoted(x, y), SBUF)
            recorder.emit(elementwise.tensor_tensor, result, x, y, op)
            return result
        reverse = not isinstance(x, NkiTensor)
        tile, constant = as_tensor(y if reverse else x, f"{name}: x or y"), x if reverse else y
        natural = tile.dtype if name in operators.COMPARISONS else promoted(tile, constant)
        result = empty_like(tile, dtype or natural, SBUF)
        recorder.emit(elementwise.tensor_scalar, result, tile, op, constant, reverse)
        return result

    Operation(name, compute)


def _define_activation(name: str) -> None:
    def compute(x: NkiTensor, dtype: DTypeLike | None = None) -> NkiTensor:
        """Applies the function to each element of a tile, in float32."""
        result = empty_like(as_tensor(x, f"{name}: x"), dtype, SBUF)
        unit = engine.gpsimd if name == "log1p" else engine.scalar
        source = in_sbuf(x) if unit is engine.gpsimd else x
        current().emit(accumulating.activation, result, OPERATIONS[name], source, engine=unit)
        return result

    Operation(name, compute)


def _define_reduction(name: str, op: str) -> None:
    def compute(
        x: NkiTensor, axis: Axis, dtype: DTypeLike | None = None, keepdims: bool = False
    ) -> NkiTensor:
        """Reduces the last free dimensions of a tile, in float32."""
        x = as_tensor(x, f"{name}: x")
        kept = max(1, x.ndim - len(integers(axis)))
        shape = x.shape[:kept] + (1,) * (x.ndim - kept) * keepdims
        result = ndarray(shape if len(shape) > 1 else (*shape, 1), dtype or x.dtype)
        current().emit(reductions.tensor_reduce, result, OPERATIONS[op], x, axis, keepdims=keepdims)
        return result

    Operation(name, compute)


def _define_single_instruction(spec: Spec) -> None:
    """A function that a program keeps as one call."""

    def record(dtype: DTypeLike | None, *operands: TileOrNumber) -> NkiTensor:
        tiles = [in_sbuf(each) for each in operands if isinstance(each, NkiTensor)]
        as_tensor(tiles[0] if tiles else operands[0], f"{spec.name}: x")
        broadcast = broadcast_together(spec.name, *tiles)
        natural = promoted(*operands, *[1.0] * (spec.name == "divide"))
        result = empty_like(broadcast[0], dtype or natural, SBUF)
        given = [broadcast.pop(0) if isinstance(each, NkiTensor) else each for each in operands]
        current().emit(spec, result, *given, result.dtype)
        return result

    def unary(x: NkiTensor, dtype: DTypeLike | None = None) -> NkiTensor:
        return record(dtype, x)

    def binary(x: TileOrNumber, y: TileOrNumber, dtype: DTypeLike | None = None) -> NkiTensor:
        return record(dtype, x, y)

    compute: Callable[..., NkiTensor] = binary if "y" in spec.parameters else unary
    compute.__doc__ = spec.describe.__doc__
    Operation(spec.name, compute)


for _name in (operators.ARITHMETIC | operators.BITWISE) - {operators.Operator("invert")}:
    _define_binary(str(_name))
for _name in operators.ACTIVATIONS:
    _define_activation(str(_name))
for _reduction, _op in operators.ALIASES.items():
    _define_reduction(_reduction, _op)
for _spec in functions.FUNCTIONS:
    _define_single_instruction(_spec)
for _token in ("prelu", "bypass", "average"):
    Operation(_token, None)
operation(copy)


@operation
def reciprocal(x: NkiTensor, dtype: DTypeLike | None = None) -> NkiTensor:
    """`1 / x`."""
    result = empty_like(as_tensor(x, "reciprocal: x"), dtype, SBUF)
    current().emit(elementwise.reciprocal, result, x)
    return result


@operation
def negative(x: NkiTensor, dtype: DTypeLike | None = None) -> NkiTensor:
    """`-x`."""
    return OPERATIONS["multiply"](x, -1, dtype)


@operation
def invert(x: NkiTensor, dtype: DTypeLike | None = None) -> NkiTensor:
    """Each bit of an integer tile, flipped."""
    return OPERATIONS["bitwise_xor"](x, -1, dtype)


@operation
def logical_not(x: NkiTensor, dtype: DTypeLike | None = None) -> NkiTensor:
    """1 where `x` is 0, and 0 elsewhere."""
    return OPERATIONS["equal"](x, 0, dtype)


@operation
def mean(
    x: NkiTensor, axis: Axis, dtype: DTypeLike | None = None, keepdims: bool = False
) -> NkiTensor:
    """The mean over the last free dimensions of a tile, in float32."""
    total = OPERATIONS["sum"](x, axis, dtypes.float32, keepdims)
    return OPERATIONS["multiply"](total, total.size / x.size, dtype or x.dtype)


@operation
def transpose(x: NkiTensor, dtype: DTypeLike | None = None) -> NkiTensor:
    """A 2-D tile with its partitions and columns swapped; in PSUM, unless it is also cast."""
    x = as_tensor(x, "transpose: x")
    result = ndarray((math.prod(x.shape[1:]), x.shape[0]), x.dtype, PSUM)
    current().emit(tensor_engine.nc_transpose, result, in_sbuf(x))
    return cast(result, dtype)


@operation
def matmul(x: NkiTensor, y: NkiTensor, transpose_x: bool = False) -> NkiTensor:
    """`x @ y`, or `x.T @ y`, as a float32 tile in PSUM."""
    stationary = as_tensor(x, "matmul: x") if transpose_x else copy(transpose(x))
    shape = (math.prod(stationary.shape[1:]), *as_tensor(y, "matmul: y").shape[1:])
    result = ndarray(shape, dtypes.float32, PSUM)
    if y.dtype.itemsize < 4 and current().target.chip.generation < 4:
        current().rewrite(
            f"NKI 0.7 refuses nl.matmul of {y.dtype} before trn3, since it gives the result that "
            "dtype; use nisa.nc_matmul into a float32 tile"
        )
    current().emit(tensor_engine.nc_matmul, result, stationary, y)
    return result
