"""Instructions on registers and `NkiScalar`s. What one returns is its `Instruction.result`."""

from typing import Annotated

from jax_nki.ir import dtypes, enums, operators
from jax_nki.ir.enums import engine
from jax_nki.ir.findings import Findings, invalid, needs_nki_08, unsupported
from jax_nki.ir.kinds import DmaIn, DmaOut, OneOf, RegOrInt
from jax_nki.ir.operators import Operator
from jax_nki.ir.spec import instruction
from jax_nki.ir.values import Register, View

# The operators that NKI 0.7 has, and the only ones at 64 bits, as Python spells them.
INFIX = {"add": "+", "subtract": "-", "multiply": "*"}
ScalarOp = Annotated[Operator, OneOf(operators.SCALAR_ARITHMETIC)]


def _one_integer(name: str, view: View) -> Findings:
    if view.size != 1:
        yield invalid(f"{name} is {view}; slice it down to one element")
    if view.dtype.family == "packed":
        yield invalid(f"{name} is {view}; use an integer tile")


def _fits(name: str, value: Register | int | None, dtype: dtypes.DType) -> Findings:
    bits = 8 * dtype.itemsize
    if isinstance(value, int) and not -(2 ** (bits - 1)) <= value < min(2**bits, 2**63):
        yield invalid(f"{name} is {value}, which does not fit in {bits} bits; use less")


@instruction(engine.sync, takes_name=False)
def register_alloc(x: int | None = None) -> Findings:
    """Returns a new 32-bit register, set to `x` if given."""
    yield from _fits("x", x, dtypes.int32)


@instruction(engine.sync, takes_name=False)
def register_move(dst: Register, src: RegOrInt) -> Findings:
    """Sets register `dst` to a constant, or to another register's value."""
    yield from _fits("src", src, dtypes.int32)


@instruction(engine.sync, takes_name=False)
def register_load(dst: Register, src: DmaIn) -> Findings:
    """Sets register `dst` to the one element of `src`. A float gives its bits."""
    yield from _one_integer("src", src)
    if src.dtype.itemsize > 4:
        yield invalid(f"src is {src}, but registers hold 32 bits; use nisa.scalar_load")


@instruction(engine.sync, takes_name=False)
def register_store(dst: DmaOut, src: Register) -> Findings:
    """Writes register `src` to the one element of `dst`. A float receives its bits."""
    yield from _one_integer("dst", dst)


@instruction(engine.sync, refuses_kernel_io=True, takes_name=False)
def scalar_load(src: DmaIn, engine: enums.engine | None = None) -> Findings:
    """Returns the one element of `src` as an `NkiScalar` of the same dtype."""
    yield from _one_integer("src", src)
    if src.dtype not in (dtypes.int32, dtypes.uint32, dtypes.int64):
        yield invalid(f"src is {src}; cast it to int32, uint32 or int64 with nisa.tensor_copy")
    if src.dtype is dtypes.uint32:
        yield needs_nki_08("a uint32 NkiScalar")
    if engine is not None:
        yield needs_nki_08("scalar_load(engine=)")


@instruction(engine.sync, refuses_kernel_io=True, takes_name=False)
def scalar_store(dst: DmaOut, value: Register, engine: enums.engine | None = None) -> Findings:
    """Writes an `NkiScalar` to the one element of `dst`."""
    yield from _one_integer("dst", dst)
    if dst.dtype is not value.dtype:
        yield unsupported(f"dst is {dst.dtype} and value is {value.dtype}; give them one dtype")
    if engine is not None:
        yield needs_nki_08("scalar_store(engine=)")


@instruction(engine.sync)
def scalar_alu(data1: RegOrInt, data2: RegOrInt, op: ScalarOp) -> Findings:
    """Returns `op(data1, data2)`. It wraps, divides toward zero, and compares to 0 or 1."""
    first, *rest = (value.dtype for value in (data1, data2) if isinstance(value, Register))
    if any(dtype is not first for dtype in rest):
        yield invalid(f"data1 is {first} and data2 is {rest[0]}; load both at one dtype")
    yield from _fits("data1", data1, first)
    yield from _fits("data2", data2, first)
    if op not in INFIX:
        yield needs_nki_08(f"nl.{op} on an NkiScalar")
        if first is dtypes.int64:
            yield unsupported(f"int64 scalars have only +, - and *, not nl.{op}; use int32")
    if op in ("divide", "fmod") and data2 == 0:
        yield invalid("data2 is 0; divide by something else")
