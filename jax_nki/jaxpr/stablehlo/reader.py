"""Evaluates a StableHLO module with `lax`, so that tracing it gives a jaxpr."""

import functools
import re
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import primitives
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from jax_nki.jaxpr.masks import split
from jax_nki.jaxpr.tracing import Arrays, FlatFunction, types_of
from jax_nki.jaxpr.varying import vary, varying_axes

# Each operation that has no attributes that matter, and its function in `lax`.
_RENAMED = {
    "and": "bitwise_and", "or": "bitwise_or", "xor": "bitwise_xor", "not": "bitwise_not",
    "subtract": "sub", "multiply": "mul", "divide": "div", "remainder": "rem", "power": "pow",
    "maximum": "max", "minimum": "min", "negate": "neg", "sine": "sin", "cosine": "cos",
    "exponential": "exp", "exponential_minus_one": "expm1", "log_plus_one": "log1p",
    "popcnt": "population_count", "count_leading_zeros": "clz", "round_nearest_afz": "round",
}  # fmt: skip
_SAME = (
    *("abs", "add", "atan2", "cbrt", "ceil", "clamp", "complex", "dot", "floor", "imag"),
    *("is_finite", "log", "logistic", "real", "rsqrt", "select", "shift_left", "sign", "sqrt"),
    *("shift_right_arithmetic", "shift_right_logical", "tan", "tanh"),
)
_ON_BOOLS = {"add": "or", "multiply": "and"}
_TYPE_PREFIXES = {"f": "float", "bf": "bfloat", "i": "int", "ui": "uint"}
_TYPES = {"i1": "bool", "complex<f32>": "complex64", "complex<f64>": "complex128"}
_SCATTERS = {
    "add": lax.scatter_add, "subtract": lax.scatter_sub, "multiply": lax.scatter_mul,
    "maximum": lax.scatter_max, "minimum": lax.scatter_min,
}  # fmt: skip


class UnreadableError(Exception):
    """The module has an operation or a type that has no equivalent here. The message names it."""


class _Op:
    """One operation, with its attributes as Python values."""

    def __init__(self, op: ir.OpView, regions: list[FlatFunction]) -> None:
        self.raw, self.regions = op, regions

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(ir.RankedTensorType(self.raw.results[0].type).shape)

    @property
    def dtype(self) -> np.dtype:
        return _dtype(self.raw.results[0])

    def get(self, name: str, default: Any = None) -> Any:
        """Returns an attribute: a number, an enumerator's name, or a tuple of numbers or pairs."""
        if name not in self.raw.attributes:
            return default
        attribute: Any = self.raw.attributes[name]
        if isinstance(attribute, ir.DenseElementsAttr):
            return tuple(map(tuple, np.array(attribute).tolist()))
        if isinstance(attribute, ir.DenseI64ArrayAttr | ir.DenseBoolArrayAttr):
            return tuple(attribute)
        return (
            attribute.value
            if hasattr(attribute, "value")
            else re.findall(r"\w+", str(attribute))[-1]
        )

    def numbers(self, kind: Any, name: str, *fields: str) -> list[tuple[int, ...]]:
        """Returns some fields of a structured attribute, such as a gather's dimension numbers."""
        attribute = kind(self.raw.attributes[name])
        return [tuple(np.atleast_1d(getattr(attribute, each)).tolist()) for each in fields]

    def unreadable(self, form: str) -> UnreadableError:
        return UnreadableError(f"{self.raw.operation.name} {form}")


def _dtype(value: ir.Value) -> np.dtype:
    element = str(ir.RankedTensorType(value.type).element_type)
    if match := re.fullmatch(r"(b?f|u?i)(8|16|32|64)", element):
        dtype = jnp.dtype(_TYPE_PREFIXES[match[1]] + match[2])
        if dtype == jax.dtypes.canonicalize_dtype(dtype):
            return dtype
    elif element in _TYPES:
        return np.dtype(_TYPES[element])
    raise UnreadableError(f"the type {element}")


class Reader:
    """Evaluates a module. `custom_calls` gives the meaning of each target that it may call."""

    def __init__(
        self, module: ir.Module, custom_calls: Mapping[str, Callable[[ir.OpView, Arrays], Arrays]]
    ) -> None:
        functions = (op for op in module.body if op.operation.name == "func.func")
        self._functions = {_Op(op, []).get("sym_name"): op.regions[0] for op in functions}
        self._custom_calls = custom_calls
        self._values: dict[ir.Value, Any] = {}

    def run_main(self) -> Arrays:
        """Evaluates the main function, whose only arguments may be tokens."""
        main = self._functions["main"]
        return self._run(main, *[None] * len(main.blocks[0].arguments))

    def _run(self, region: ir.Region, *args: Any) -> Arrays:
        *body, last = region.blocks[0]
        self._values.update(zip(region.blocks[0].arguments, args, strict=True))
        for raw in body:
            op = _Op(raw, [functools.partial(self._run, each) for each in raw.regions])
            found = self._apply(op, [self._values[each] for each in raw.operands])
            results = found if isinstance(found, list | tuple) else [found]
            self._values.update(zip(raw.results, results, strict=True))
        return [self._values[each] for each in last.operands]

    def _apply(self, op: _Op, operands: Arrays) -> Any:
        name = op.raw.operation.name.removeprefix("stablehlo.")
        if name in ("func.call", "composite"):
            return self._run(
                self._functions[op.get("callee") or op.get("decomposition")], *operands
            )
        if name == "custom_call":
            if (target := op.get("call_target_name")) not in self._custom_calls:
                raise UnreadableError(f"the custom call {target}")
            return self._custom_calls[target](op.raw, operands)
        if name in _ON_BOOLS and op.dtype == np.bool_:
            name = _ON_BOOLS[name]
        if name in _RENAMED or name in _SAME:
            return getattr(lax, _RENAMED.get(name, name))(*operands)
        if name not in _READERS:
            raise UnreadableError(op.raw.operation.name)
        return _READERS[name](op, *operands)


def _constant(op: _Op) -> Array:
    if op.dtype.kind in "iuf":
        attribute = ir.DenseElementsAttr(op.raw.attributes["value"])
        values = np.asarray(attribute)
        values = values.flat[:1] if attribute.is_splat else values
    else:  # MLIR has no buffers of these types, so take them from the text.
        printed = str(op.raw.operation.get_asm(use_local_scope=True))
        (text,) = re.findall(r"dense<(.*)> : ", printed)
        values = _parse_elements(text, op.dtype)
    if values.size == 1:
        return lax.full(op.shape, values.flat[0], op.dtype)
    return jnp.asarray(values.reshape(op.shape).copy(), op.dtype)


def _parse_elements(text: str, dtype: np.dtype) -> np.ndarray:
    """Parses the elements of a constant of bools, of bfloat16 or of complex numbers."""
    if text.startswith('"0x'):
        return np.frombuffer(bytes.fromhex(text[3:-1]), dtype)
    words = re.findall(r"[\w.+-]+", text)
    if dtype == np.bool_:
        return np.array([word == "true" for word in words])
    real = jnp.finfo(dtype).dtype

    def number(word: str) -> np.ndarray:  # Infinities and NaNs are given by their bits.
        is_bits = word.startswith("0x")
        return (
            np.array(int(word, 16), f"u{real.itemsize}").view(real)
            if is_bits
            else np.array(float(word), real)
        )

    return np.array(list(map(number, words)), real).view(dtype)


def _compare(op: _Op, x: Array, y: Array) -> Array:
    direction = op.get("comparison_direction").lower()
    if op.get("compare_type") != "TOTALORDER":
        return getattr(lax, direction)(x, y)
    if direction in ("gt", "ge"):
        x, y, direction = y, x, direction.replace("g", "l")
    if direction == "ne":
        return ~primitives.eq_to_p.bind(x, y)
    return getattr(primitives, f"{direction}_to_p").bind(x, y)


def _pad(op: _Op, x: Array, value: Array) -> Array:
    names = ("edge_padding_low", "edge_padding_high", "interior_padding")
    return lax.pad(x, value, list(zip(*map(op.get, names), strict=True)))


def _dot_general(op: _Op, x: Array, y: Array) -> Array:
    fields = (
        f"{side}_{role}_dimensions"
        for role in ("contracting", "batching")
        for side in ("lhs", "rhs")
    )
    a, b, c, d = op.numbers(stablehlo.DotDimensionNumbers, "dot_dimension_numbers", *fields)
    return lax.dot_general(x, y, ((a, b), (c, d)), preferred_element_type=op.dtype)


def _convolution(op: _Op, x: Array, kernel: Array) -> Array:
    def spec(*fields: str) -> tuple[int, ...]:
        return sum(op.numbers(stablehlo.ConvDimensionNumbers, "dimension_numbers", *fields), ())

    numbers = lax.ConvDimensionNumbers(
        spec("input_batch_dimension", "input_feature_dimension", "input_spatial_dimensions"),
        spec(
            "kernel_output_feature_dimension",
            "kernel_input_feature_dimension",
            "kernel_spatial_dimensions",
        ),
        spec("output_batch_dimension", "output_feature_dimension", "output_spatial_dimensions"),
    )
    spatial = numbers.rhs_spec[2:]
    flipped = [
        axis for axis, flips in zip(spatial, op.get("window_reversal", ()), strict=False) if flips
    ]
    return lax.conv_general_dilated(
        x,
        lax.rev(kernel, flipped),
        op.get("window_strides", (1,) * len(spatial)),
        op.get("padding", ((0, 0),) * len(spatial)),
        op.get("lhs_dilation"),
        op.get("rhs_dilation"),
        numbers,
        op.get("feature_group_count"),
        op.get("batch_group_count"),
        preferred_element_type=op.dtype,
    )


def _with_index_vector_last(
    indices: Array, axis: int, batching: tuple[int, ...]
) -> tuple[Array, tuple[int, ...]]:
    """`lax` has each index along the last axis, where StableHLO has it along any, or implied."""
    moved = indices[..., None] if axis == indices.ndim else jnp.moveaxis(indices, axis, -1)
    return moved, tuple(each - (each > axis) for each in batching)


def _gather(op: _Op, x: Array, indices: Array) -> Array:
    *fields, batching, (axis,) = op.numbers(
        stablehlo.GatherDimensionNumbers,
        "dimension_numbers",
        *("offset_dims", "collapsed_slice_dims", "start_index_map", "operand_batching_dims"),
        *("start_indices_batching_dims", "index_vector_dim"),
    )
    indices, batching = _with_index_vector_last(indices, axis, batching)
    numbers = lax.GatherDimensionNumbers._make([*fields, batching])
    return lax.gather(x, indices, numbers, op.get("slice_sizes"), mode="clip")


def _scatter(op: _Op, x: Array, indices: Array, *updates: Array) -> Array:
    block = op.raw.regions[0].blocks[0]
    first, *rest = block
    name, arguments = first.operation.name.removeprefix("stablehlo."), list(block.arguments)
    if not rest and list(first.operands) == arguments[1:]:
        scatter = lax.scatter
    elif len(rest) == 1 and name in _SCATTERS and list(first.operands) == arguments:
        scatter = _SCATTERS[name]
    else:
        raise op.unreadable("with a function of its own")
    *fields, batching, (axis,) = op.numbers(
        stablehlo.ScatterDimensionNumbers,
        "scatter_dimension_numbers",
        *("update_window_dims", "inserted_window_dims", "scattered_dims_to_operand_dims"),
        *("input_batching_dims", "scatter_indices_batching_dims", "index_vector_dim"),
    )
    indices, batching = _with_index_vector_last(indices, axis, batching)
    numbers = lax.ScatterDimensionNumbers._make([*fields, batching])
    return scatter(x, indices, updates[0], numbers, mode="drop")


def _reduction(op: _Op, *operands: Array) -> tuple[Arrays, Arrays, Callable[..., Any]]:
    """Returns the first three arguments of `lax.reduce` and `lax.reduce_window`."""
    xs, initial = split(operands, len(operands) // 2)
    return xs, initial, lambda a, b: op.regions[0](*a, *b)


def _reduce_window(op: _Op, *operands: Array) -> Arrays:
    rank = operands[0].ndim
    return lax.reduce_window(
        *_reduction(op, *operands),
        op.get("window_dimensions"),
        op.get("window_strides", (1,) * rank),
        op.get("padding", ((0, 0),) * rank),
        op.get("base_dilations"),
        op.get("window_dilations"),
    )


def _sort(op: _Op, *xs: Array) -> Arrays:
    """`lax` takes no comparator, so this sorts by how many elements come before each."""
    axis = op.get("dimension", -1)
    rows = [jnp.moveaxis(x, axis, -1) for x in xs]
    pairs = [each for x in rows for each in (x[..., None, :], x[..., None])]
    precedes = jnp.vectorize(lambda *scalars: op.regions[0](*scalars)[0])(*pairs)
    _, *ordered = lax.sort([precedes.sum(-1, dtype=jnp.int32), *rows])
    return [jnp.moveaxis(x, -1, axis) for x in ordered]


def _triangular_solve(op: _Op, a: Array, b: Array) -> Array:
    options = {name: op.get(name) for name in ("left_side", "lower", "unit_diagonal")}
    how = op.get("transpose_a")
    options |= {"transpose_a": how != "NO_TRANSPOSE", "conjugate_a": how == "ADJOINT"}
    return lax.linalg.triangular_solve(a, b, **options)


def _cholesky(op: _Op, a: Array) -> Array:
    flip = (lambda x: x) if op.get("lower") else lambda x: x.mT.conj()
    return flip(lax.linalg.cholesky(flip(a), symmetrize_input=False))


def _while(op: _Op, *carry: Array) -> Arrays:
    cond, body = op.regions
    axes = varying_axes(*types_of(carry))
    start = [vary(x, axes) for x in carry]
    return lax.while_loop(
        lambda xs: cond(*xs)[0], lambda xs: [vary(x, axes) for x in body(*xs)], start
    )


def _case(op: _Op, index: Array) -> Arrays:
    return lax.switch(jnp.where(index < 0, len(op.regions), index), op.regions)


_READERS: dict[str, Callable[..., Any]] = {
    "bitcast_convert": lambda op, x: lax.bitcast_convert_type(x, op.dtype),
    "broadcast": lambda op, x: lax.broadcast(x, op.get("broadcast_sizes")),
    "broadcast_in_dim": lambda op, x: lax.broadcast_in_dim(
        lax.transpose(x, np.argsort(dims := op.get("broadcast_dimensions")).tolist()),
        op.shape,
        sorted(dims),
    ),
    "case": _case,
    "cholesky": _cholesky,
    "compare": _compare,
    "concatenate": lambda op, *xs: lax.concatenate(xs, op.get("dimension")),
    "constant": _constant,
    "convert": lambda op, x: lax.convert_element_type(x, op.dtype),
    "convolution": _convolution,
    "dot_general": _dot_general,
    "dynamic_slice": lambda op, x, *at: lax.dynamic_slice(
        x, at, op.shape, allow_negative_indices=False
    ),
    "dynamic_update_slice": lambda op, x, y, *at: lax.dynamic_update_slice(
        x, y, at, allow_negative_indices=False
    ),
    "fft": lambda op, x: lax.fft(x, op.get("fft_type"), op.get("fft_length")),
    "gather": _gather,
    "if": lambda op, pred: lax.cond(pred, *op.regions),
    "iota": lambda op: lax.broadcasted_iota(op.dtype, op.shape, op.get("iota_dimension")),
    "optimization_barrier": lambda op, *xs: xs,
    "pad": _pad,
    "reduce": lambda op, *xs: lax.reduce(*_reduction(op, *xs), op.get("dimensions")),
    "reduce_precision": lambda op, x: lax.reduce_precision(
        x, op.get("exponent_bits"), op.get("mantissa_bits")
    ),
    "reduce_window": _reduce_window,
    "reshape": lambda op, x: lax.reshape(x, op.shape),
    "reverse": lambda op, x: lax.rev(x, op.get("dimensions")),
    "round_nearest_even": lambda op, x: lax.round(x, lax.RoundingMethod.TO_NEAREST_EVEN),
    "scatter": _scatter,
    "sdy.sharding_constraint": lambda op, x: x,
    "slice": lambda op, x: lax.slice(
        x, *map(op.get, ("start_indices", "limit_indices", "strides"))
    ),
    "sort": _sort,
    "transpose": lambda op, x: lax.transpose(x, op.get("permutation")),
    "triangular_solve": _triangular_solve,
    "while": _while,
}
