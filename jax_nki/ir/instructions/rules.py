"""Rules that several instructions share. Operands go by keyword, so that errors can name them."""

import math
from collections.abc import Collection

from jax_nki.ir import dtypes, enums, operators
from jax_nki.ir.dtypes import DType
from jax_nki.ir.enums import PSUM, SBUF
from jax_nki.ir.findings import Findings, hazard, invalid, needs_generation, unsupported
from jax_nki.ir.operators import Operator
from jax_nki.ir.values import View

MaybeView = View | float | None

QUADRANT = 32
GPSIMD_PARTITIONS = 16  # What each of the engine's eight processors is wired to.
WORDS = (dtypes.int32, dtypes.uint32)
FLOATS = tuple(dtype for dtype in dtypes.BY_NAME.values() if dtype.family == "float")


def _views(operands: dict[str, MaybeView]) -> list[tuple[str, View]]:
    return [(name, value) for name, value in operands.items() if isinstance(value, View)]


def same_tile(**operands: MaybeView) -> Findings:
    """Engines pair elements by partition and position, whatever the shapes."""
    (first_name, first), *others = _views(operands)
    for name, view in others:
        if view.shape != first.shape and (view.rows, view.size) != (first.rows, first.size):
            yield invalid(
                f"{first_name} is {first} and {name} is {view}; give them the same number of "
                "partitions and of elements in each"
            )


def same_size(**operands: MaybeView) -> Findings:
    """DMA pairs elements by their order, whatever the shapes."""
    (first_name, first), *others = _views(operands)
    for name, view in others:
        if view.size != first.size:
            yield invalid(
                f"{first_name} is {first} ({first.size} elements) and {name} is {view} "
                f"({view.size}); give them the same number of elements"
            )


def same_dtype(**operands: MaybeView) -> Findings:
    (first_name, first), *others = _views(operands)
    for name, view in others:
        if view.dtype is not first.dtype:
            yield unsupported(
                f"{first_name} is {first.dtype} and {name} is {view.dtype}, but this instruction "
                "does not cast; give them one dtype"
            )


def tile_of(rows: int, columns: int, **operands: MaybeView) -> Findings:
    for name, view in _views(operands):
        if (view.rows, view.columns) != (rows, columns):
            yield invalid(
                f"{name} is {view}; it must have {rows} partition(s) of {columns} element(s)"
            )


def dtype_in(allowed: Collection[DType], **operands: MaybeView) -> Findings:
    for name, view in _views(operands):
        if view.dtype not in allowed:
            yield unsupported(
                f"{name} is {view.dtype} but must be {' or '.join(allowed)}; "
                "cast it with nisa.tensor_copy"
            )


def dtype_not_in(refused: Collection[DType], **operands: MaybeView) -> Findings:
    for name, view in _views(operands):
        if view.dtype in refused:
            yield unsupported(
                f"{name} is {view.dtype}, which this instruction does not take; "
                "cast it with nisa.tensor_copy"
            )


def castable(dst: View, src: View) -> Findings:
    if dst.dtype is not src.dtype and "packed" in (dst.dtype.family, src.dtype.family):
        yield invalid(
            f"dst is {dst.dtype} and src is {src.dtype}, but a packed type cannot be cast; "
            "reinterpret one with .view(dtype)"
        )


def whole_groups(size: int, **operands: MaybeView) -> Findings:
    for name, view in _views(operands):
        if view.rows % size:
            yield invalid(f"{name} is {view}; pad it to a multiple of {size} partitions")


def within(low: int, high: int, what: str, value: int) -> Findings:
    if not low <= value <= high:
        yield unsupported(f"{what} is {value}; keep it from {low} to {high}")


def one_of(allowed: str, **ops: Operator | None) -> Findings:
    """Checks that each operator is among the space-separated names of `allowed`."""
    for name, op in ops.items():
        if op is not None and op not in allowed.split():
            choices = " or ".join(f"nl.{each}" for each in allowed.split())
            yield unsupported(f"{name} is nl.{op}; use {choices}")


def newer_operators(*ops: Operator | None) -> Findings:
    for op in ops:
        if op in ("abs_max", "abs_min", "square", "relu"):
            yield needs_generation(4, f"nl.{op} as this instruction's operator")


def not_both_in_psum(**operands: MaybeView) -> Findings:
    names = [name for name, view in _views(operands) if view.space is PSUM]
    if len(names) > 1:
        yield unsupported(
            f"{' and '.join(names)} are both in psum; copy one to sbuf with nisa.tensor_copy"
        )


def same_first_partition(**operands: MaybeView) -> Findings:
    starts = {name: view.first_partition for name, view in _views(operands) if view.space is SBUF}
    if len(set(starts.values())) > 1:
        yield hazard(
            f"{' and '.join(starts)} start at partitions {' and '.join(map(str, starts.values()))} "
            "of sbuf, which has failed to compile (NCC_IBIR297); copy one to the other's "
            "partitions with nisa.tensor_copy"
        )


def engine_in(engine: enums.engine, allowed: str, **operands: MaybeView) -> Findings:
    """Checks that `engine` is among the space-separated names of `allowed`."""
    if engine is enums.engine.unknown:
        return
    if engine.name not in allowed.split():
        yield unsupported(f"engine is {engine.name}; leave it out, or use one of: {allowed}")
    if engine is enums.engine.gpsimd:
        for name, view in _views(operands):
            if view.space is PSUM:
                yield unsupported(f"{name} is in psum, which gpsimd cannot reach; leave out engine")


def integers_if_bitwise(op: Operator, **operands: MaybeView) -> Findings:
    if op in operators.BITWISE:
        for name, view in _views(operands):
            if not view.dtype.is_integer:
                yield invalid(
                    f"nl.{op} works on integers, but {name} is {view.dtype}; "
                    "reinterpret it with .view(dtype)"
                )


def index_pattern(pattern: tuple[tuple[int, ...], ...], dst: View) -> Findings:
    if any(len(pair) != 2 or pair[1] < 1 for pair in pattern):
        yield invalid(f"pattern is {pattern}; write it as [[step, count], ...], counts above 0")
    elif (count := math.prod(pair[1] for pair in pattern)) != dst.columns:
        yield invalid(
            f"pattern makes {count} values a partition, but dst is {dst}; make the counts agree"
        )
    if len(pattern) > 4:
        yield unsupported(f"pattern has {len(pattern)} dimensions; merge them into 4 at most")
