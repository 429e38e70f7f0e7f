"""The kinds of argument that an instruction takes, used as its parameters' annotations."""

from __future__ import annotations

import dataclasses
import enum
import functools
import math
import numbers
import typing
from collections.abc import Callable, Collection
from typing import Annotated, Any, TypeAlias

import numpy as np

from jax_nki.ir import dtypes, operators
from jax_nki.ir.chips import PARTITIONS, partition_alignment
from jax_nki.ir.enums import HBM, ON_CHIP, PSUM, SBUF, MemoryRegion
from jax_nki.ir.errors import KernelError
from jax_nki.ir.findings import Findings, invalid, unsupported
from jax_nki.ir.operators import Operator
from jax_nki.ir.values import Groups, Register, View

# One argument of an instruction, as a program holds it.
Argument: TypeAlias = (
    "View | Register | int | float | str | enum.Enum | tuple[Argument, ...] | None"
)


class KindError(Exception):
    """A value is not of the kind expected; the message says what would be."""


# Converts what a kernel passed to the form in which a program holds it, or raises `KindError`.
ArgumentKind = Callable[[object], Argument]


def number(value: Any, expected: str = "a constant number") -> int | float:
    if isinstance(value, numbers.Integral | np.bool_):
        return int(value)
    if isinstance(value, numbers.Real | np.generic):
        # One NaN object for all, so that equal programs compare equal.
        is_plain_nan = math.isnan(value) and math.copysign(1, value) > 0
        return math.nan if is_plain_nan else float(value)
    raise KindError(expected)


def as_view(value: object) -> View | None:
    """Returns the view behind an `NkiTensor`, a view itself, and None for anything else."""
    view = getattr(value, "_ir", value)
    return view if type(view) is View else None


def empty_view_message(name: str, view: View) -> str:
    return f"{name} is {view}, which is empty; skip the call when its slice picks nothing"


class Access(enum.Enum):
    READ = enum.auto()
    WRITE = enum.auto()  # Every element of the view, whatever it held.
    UPDATE = enum.auto()  # May read the view, or leave part of it as it was.


@dataclasses.dataclass(frozen=True)
class Operand:
    """A view in one of `spaces`, or a constant where `or_number`.

    A `dma` operand may start on any partition and have a `vector_offset`.
    """

    access: Access
    spaces: tuple[MemoryRegion, ...]
    or_number: bool = False
    dma: bool = False

    def __call__(self, value: object) -> View | int | float:
        if (view := as_view(value)) is not None:
            return view
        if self.or_number:
            return number(value, "a number or a tile")
        raise KindError("a tensor")

    def check(self, name: str, view: View) -> Findings:
        if 0 in view.shape:
            yield invalid(empty_view_message(name, view))
        tensor = view.tensor
        low, high = view.span()
        size = tensor.nbytes // view.dtype.itemsize
        # A run-time index can bring back a pattern that starts outside, but not one too long.
        if high - low >= size or (view.index is None and (low < 0 or high >= size)):
            yield invalid(
                f"{name} reaches elements {low} to {high} of {tensor}, which has {size}; "
                "shrink the access pattern or its offset"
            )
        if tensor.space not in self.spaces:
            allowed = " or ".join(space.name for space in self.spaces)
            mover = "tensor_copy" if tensor.on_chip and SBUF in self.spaces else "dma_copy"
            yield unsupported(
                f"{name} is {view} but must be in {allowed}; "
                f"allocate it there, or move it with nisa.{mover}"
            )
        if view.has_index_per_row and not self.dma:
            yield invalid(f"{name} has a vector_offset; gather it with nisa.dma_copy first")
        if view.dtype is dtypes.int64 and not self.dma:
            yield unsupported(f"{name} is int64, which only DMA and scalars can hold; use int32")
        if tensor.on_chip:
            yield from self._check_partitions(name, view)

    def _check_partitions(self, name: str, view: View) -> Findings:
        if view.rows > PARTITIONS:
            yield unsupported(
                f"{name} spans {view.rows} partitions, but there are {PARTITIONS}; "
                "split its first dimension into tiles"
            )
        elif view.offset and not self.dma:
            alignment = partition_alignment(view.rows)
            if view.first_partition % alignment:
                yield unsupported(
                    f"{name} starts at partition {view.first_partition}, but an engine takes "
                    f"{view.rows} partitions only from a multiple of {alignment}; "
                    "move it with nisa.dma_copy"
                )


@dataclasses.dataclass(frozen=True)
class Many:
    """A list or tuple."""

    item: ArgumentKind

    def __call__(self, value: object) -> tuple[Any, ...]:
        if not isinstance(value, list | tuple | range):
            raise KindError("a list")
        try:
            return tuple(map(self.item, value))
        except KindError as mismatch:
            raise KindError(f"a list, each entry {mismatch}") from None


def integer(value: object) -> int:
    if isinstance(value, numbers.Integral) and -(2**63) <= int(value) < 2**63:
        return int(value)
    raise KindError("a constant int")


def integers(value: object) -> tuple[int, ...]:
    """A list of ints, or one int alone."""
    return Many(integer)([value] if isinstance(value, numbers.Integral) else value)


class HostCallback(str):
    """A prefix for `device_print`, with which the CPU back end prints nothing itself.

    It passes the tensor's bytes to `receive`, a JAX function, instead.
    """

    receive: Callable[..., None]

    def __new__(cls, prefix: str, receive: Callable[..., None]) -> HostCallback:
        callback = super().__new__(cls, prefix)
        callback.receive = receive
        return callback


def _text(value: object) -> str:
    if isinstance(value, str):
        return value if isinstance(value, HostCallback) else str(value)
    raise KindError("a string")


def _element_type(value: object) -> dtypes.DType:
    try:
        return dtypes.as_dtype(value)
    except KernelError:
        raise KindError("one of NKI's dtypes") from None


def member(enumeration: type[enum.Enum], value: object) -> enum.Enum:
    """A member of one of NKI's enumerations, ours or AWS's."""
    for each in enumeration:
        if each is value or each == value or each.value == value:
            return each
    names = ", ".join(enumeration.__members__)
    raise KindError(f"a member of nisa.{enumeration.__name__} ({names})")


@dataclasses.dataclass(frozen=True)
class OneOf:
    """A function of `nki.language`, ours or AWS's, standing for an operator."""

    allowed: Collection[Operator]

    def __call__(self, value: object) -> Operator:
        name = getattr(value, "__name__", "")
        name = operators.ALIASES.get(name, name)
        if name in self.allowed:
            return Operator(name)
        raise KindError("one of " + ", ".join(f"nl.{each}" for each in sorted(self.allowed)))


def _register(value: object, expected: str = "a register") -> Register:
    if isinstance(value, Register):
        return value
    raise KindError(expected)


def _register_or_int(value: object) -> Register | int:
    if isinstance(value, numbers.Integral):
        return int(value)
    return _register(value, "a register, an NkiScalar or an int")


def replica_groups(value: object) -> Groups:
    if (groups := getattr(value, "_groups", None)) is None:
        raise KindError("an ncc.ReplicaGroup")
    return groups


_PLAIN_KINDS: dict[type, ArgumentKind] = {
    bool: lambda value: bool(number(value, "True or False")),
    int: integer,
    float: number,
    str: _text,
    dtypes.DType: _element_type,
    Register: _register,
}


def kind_of(hint: Any) -> ArgumentKind:
    """Returns the kind that an annotation stands for: a plain type, an enum, or an alias below."""
    if typing.get_origin(hint) is Annotated:
        return hint.__metadata__[0]
    return functools.partial(member, hint) if issubclass(hint, enum.Enum) else _PLAIN_KINDS[hint]


_OFF_PSUM = (SBUF, *HBM)

In = Annotated[View, Operand(Access.READ, ON_CHIP)]
Out = Annotated[View, Operand(Access.WRITE, ON_CHIP)]
InOut = Annotated[View, Operand(Access.UPDATE, ON_CHIP)]
InOrNumber = Annotated[View | float, Operand(Access.READ, ON_CHIP, or_number=True)]
SbufIn = Annotated[View, Operand(Access.READ, (SBUF,))]
SbufOut = Annotated[View, Operand(Access.WRITE, (SBUF,))]
SbufInOut = Annotated[View, Operand(Access.UPDATE, (SBUF,))]
PsumOut = Annotated[View, Operand(Access.WRITE, (PSUM,))]
DMA_IN = Operand(Access.READ, _OFF_PSUM, dma=True)
DMA_OUT = Operand(Access.WRITE, _OFF_PSUM, dma=True)
DmaIn = Annotated[View, DMA_IN]
DmaOut = Annotated[View, DMA_OUT]

Ints = Annotated[tuple[int, ...], Many(integer)]
Axes = Annotated[tuple[int, ...], integers]
Pairs = Annotated[tuple[tuple[int, ...], ...], Many(Many(integer))]
RegOrInt = Annotated[Register | int, _register_or_int]
Group = Annotated[Groups, replica_groups]

AluOp = Annotated[Operator, OneOf(operators.ARITHMETIC | operators.BITWISE | operators.UNARY)]
ArithmeticOp = Annotated[Operator, OneOf(operators.ARITHMETIC | operators.UNARY)]
ComparisonOp = Annotated[Operator, OneOf(operators.COMPARISONS)]
ReduceOp = Annotated[Operator, OneOf(operators.REDUCTIONS)]
PartitionReduceOp = Annotated[Operator, OneOf(operators.PARTITION_REDUCTIONS)]
RingOp = Annotated[Operator, OneOf(operators.RING_REDUCTIONS)]
ActivationOp = Annotated[Operator, OneOf(operators.ACTIVATIONS)]
