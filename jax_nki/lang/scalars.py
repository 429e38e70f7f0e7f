"""Run-time integers: `VirtualRegister`, `NkiScalar`, and the calls that make and store them.

AWS's two types do not mix: a register has no arithmetic, and a scalar cannot be assigned. Here
either serves for the other: the value is stored to SBUF and loaded back, as AWS allows.
"""

import numbers
import operator
import sys
import types
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

from jax_nki.ir import dtypes, enums
from jax_nki.ir.enums import SBUF
from jax_nki.ir.errors import KernelError, RunTimeValueError
from jax_nki.ir.instructions import scalars as specs
from jax_nki.ir.kinds import KindError, OneOf, as_view
from jax_nki.ir.operators import COMPARISONS, SCALAR_ARITHMETIC
from jax_nki.ir.spec import Spec
from jax_nki.ir.statements import Block, WhileLoop
from jax_nki.ir.values import Register, RegisterKind, View
from jax_nki.lang.bytecode import is_while_test
from jax_nki.lang.recorder import OpenBlock, Recorder, current, user_location

# A sum of registers' values: the coefficient of each by its id, and the constant under None.
Affine = dict[int | None, int]


def _operator(name: str, *, reflected: bool = False) -> Callable[[Any, Any], Any]:
    def method(self: Any, other: Any) -> Any:
        if not isinstance(other, RunTimeInteger | numbers.Real):
            return NotImplemented
        operands: tuple[Any, Any] = (other, self) if reflected else (self, other)
        return scalar_alu(*operands, types.SimpleNamespace(__name__=name))

    return method


class RunTimeInteger:
    """What `VirtualRegister` and `NkiScalar` have in common."""

    __array_ufunc__ = None  # So that NumPy scalars defer to the reflected operators.

    def __init__(self, register: Register) -> None:
        self._register = register

    @property
    def dtype(self) -> dtypes.DType:
        return self._register.dtype

    __add__, __radd__ = _operator("add"), _operator("add", reflected=True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", reflected=True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", reflected=True)
    __lt__, __le__ = _operator("less"), _operator("less_equal")
    __gt__, __ge__ = _operator("greater"), _operator("greater_equal")
    __eq__, __ne__ = _operator("equal"), _operator("not_equal")
    __hash__ = object.__hash__

    def __neg__(self) -> Any:
        return 0 - self

    def __floordiv__(self, other: object) -> NoReturn:
        raise RunTimeValueError(
            "a run-time integer has no /, // or %; use nisa.scalar_alu with nl.divide or "
            "nl.fmod, which round toward zero"
        )

    __rfloordiv__ = __truediv__ = __rtruediv__ = __mod__ = __rmod__ = __floordiv__

    def __bool__(self) -> bool:
        raise RunTimeValueError(
            "a loop variable, register or NkiScalar has no value until the kernel runs, so Python "
            "cannot branch on it; use nl.if_else or nl.while_loop, or unroll with nl.static_range"
        )

    def __index__(self) -> NoReturn:
        raise RunTimeValueError(
            "a loop variable, register or NkiScalar has no value until the kernel runs, so Python "
            "cannot use it as a number; loop with nl.fori_loop, and index tensors with nl.ds"
        )

    def __repr__(self) -> str:
        return f"<run-time {self.dtype} {type(self).__name__}>"


IntegerLike = RunTimeInteger | int


class NkiScalar(RunTimeInteger):
    """An integer computed on the chip. Its arithmetic is recorded, and wraps."""

    def __init__(self, register: Register, affine: Affine | None = None) -> None:
        super().__init__(register)
        self._affine: Affine = {register.id: 1} if affine is None else affine


class VirtualRegister(RunTimeInteger):
    """A 32-bit register, which `register_load` and `register_move` can change."""

    def __init__(self, register: Register, *, frozen: bool = False) -> None:
        super().__init__(register)
        self._frozen = frozen
        self._snapshot: tuple[NkiScalar, Block] | None = None

    def __bool__(self) -> bool:
        """Records `while reg:` by answering True, so that the body runs once, and then False."""
        if self._frozen:
            return super().__bool__()
        frame, recorder = sys._getframe(1), current()
        stack, site = _open_loops.setdefault(recorder, []), (id(frame), frame.f_lineno)
        if stack and stack[-1].site == site:
            _, loop, opened, tested, outer = stack.pop()
            loop.next_condition = register_of(self, "the condition")
            recorder.close(opened)
            tested._register = outer
            register_move(tested, 0)
            return False
        if not is_while_test(frame.f_code, frame.f_lasti):
            return super().__bool__()
        # The body works on the loop's own register, as AWS documents for `nl.while_loop`.
        outer = register_of(self, "the condition")
        self._register = recorder.new_register(dtypes.int32, RegisterKind.VIRTUAL)
        loop = WhileLoop(user_location(), self._register, outer)
        recorder.append(loop)
        stack.append(_OpenLoop(site, loop, recorder.open(loop, loop.body), self, outer))
        recorder.declare(self._register)
        recorder.rewritten = True
        return True


class _OpenLoop(NamedTuple):
    site: tuple[int, int]  # The frame's identity, and the line of the `while`.
    loop: WhileLoop
    opened: OpenBlock
    tested: VirtualRegister
    outer: Register


_open_loops: weakref.WeakKeyDictionary[Recorder, list[_OpenLoop]] = weakref.WeakKeyDictionary()


def wrap(register: Register, *, frozen: bool = False) -> VirtualRegister | NkiScalar:
    if register.kind is RegisterKind.VIRTUAL:
        return VirtualRegister(register, frozen=frozen)
    return NkiScalar(register)


def register_of(value: object, role: str) -> Any:
    """The register behind a run-time integer; any other value as it is."""
    if not isinstance(value, RunTimeInteger):
        return value
    current().use(value._register, role)
    return value._register


def emit_with_result(
    spec: Spec, dtype: dtypes.DType, kind: RegisterKind, /, *args: object, **kwargs: object
) -> Register:
    recorder = current()
    instruction = recorder.emit(spec, *args, **kwargs)
    instruction.result = recorder.new_register(dtype, kind)
    recorder.declare(instruction.result)
    return instruction.result


def _conversion_tile(dtype: dtypes.DType) -> View:
    """Allocates the one-element tile through which a register and a scalar are converted."""
    current().rewritten = True
    return current().allocate((1, 1), dtype, SBUF).whole()


def as_scalar(value: Any) -> Any:
    """A register's present value as an `NkiScalar`; any other value as it is."""
    if not isinstance(value, VirtualRegister):
        return value
    recorder = current()
    block = recorder.open_blocks[-1].block
    if value._snapshot is not None:
        scalar, taken_in = value._snapshot
        # One taken outside a loop would miss a write later in the loop's body.
        if taken_in is block or (value._frozen and recorder.is_in_scope(scalar._register)):
            return scalar
    cell = _conversion_tile(dtypes.int32)
    register_store(cell, value)
    value._snapshot = scalar_load(cell), block
    return value._snapshot[0]


def as_register(value: Any) -> Any:
    """An `NkiScalar` or an int in a new register; any other value as it is."""
    if isinstance(value, NkiScalar | numbers.Integral):
        register = register_alloc()
        register_move(register, value)
        return register
    return value


def _is_only_scalar(value: object) -> bool:
    return isinstance(value, NkiScalar) and value._register.kind is RegisterKind.SCALAR


def _writable(dst: object, call: str) -> Any:
    if isinstance(dst, NkiScalar) or (isinstance(dst, VirtualRegister) and dst._frozen):
        raise KernelError(
            f"{call}: dst is a loop variable or an NkiScalar, which cannot be written; "
            "write to a register from nisa.register_alloc()"
        )
    if isinstance(dst, VirtualRegister):
        dst._snapshot = None
    return register_of(dst, f"{call}: dst")


def register_alloc(x: object = None) -> VirtualRegister:
    """A new register, set to `x` if given: an int or, as in older kernels, a one-element tensor."""
    if as_view(x) is not None:
        current().rewritten = True
        loaded = register_alloc()
        register_load(loaded, x)
        return loaded
    register = emit_with_result(specs.register_alloc, dtypes.int32, RegisterKind.VIRTUAL, x)
    return VirtualRegister(register)


def register_move(dst: VirtualRegister, src: Any) -> None:
    """Sets `dst` to an int, or to the value of a register or an `NkiScalar`."""
    register = _writable(dst, "register_move")
    if _is_only_scalar(src):
        cell = _conversion_tile(src.dtype)
        scalar_store(cell, src)
        register_load(dst, cell)
    else:
        current().emit(specs.register_move, register, register_of(src, "register_move: src"))


def register_load(dst: VirtualRegister, src: object) -> None:
    """Sets `dst` to the one element of the tensor `src`."""
    current().emit(specs.register_load, _writable(dst, "register_load"), src)


def register_store(dst: object, src: IntegerLike) -> None:
    """Writes a register to the one element of the tensor `dst`."""
    src = as_register(src) if _is_only_scalar(src) else src
    current().emit(specs.register_store, dst, register_of(src, "register_store: src"))


def scalar_load(src: object, engine: enums.engine | None = None) -> NkiScalar:
    """The one element of the tensor `src`, which is int32, uint32 or int64."""
    dtype = view.dtype if (view := as_view(src)) else dtypes.int32
    return NkiScalar(emit_with_result(specs.scalar_load, dtype, RegisterKind.SCALAR, src, engine))


def scalar_store(dst: object, value: IntegerLike, engine: enums.engine | None = None) -> None:
    """Writes an `NkiScalar` to the one element of the tensor `dst`, of the same dtype."""
    register = register_of(as_scalar(value), "scalar_store: value")
    current().emit(specs.scalar_store, dst, register, engine)


def _truncated_quotient(a: int, b: int) -> int:
    if b == 0:
        raise KernelError("scalar_alu: data2 is 0; divide by something else")
    return abs(a) // abs(b) * (-1 if (a < 0) != (b < 0) else 1)


_ON_CONSTANTS: dict[str, Callable[[int, int], int]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": _truncated_quotient,
    "fmod": lambda a, b: a - b * _truncated_quotient(a, b),
    "minimum": min,
    "maximum": max,
    "equal": operator.eq,
    "not_equal": operator.ne,
    "less": operator.lt,
    "less_equal": operator.le,
    "greater": operator.gt,
    "greater_equal": operator.ge,
}


def scalar_alu(data1: IntegerLike, data2: IntegerLike, op: object, name: str | None = None) -> Any:
    """`op(data1, data2)` for run-time integers and ints; two ints give an int."""
    try:
        op_name = OneOf(SCALAR_ARITHMETIC)(op)
    except KindError as expected:
        raise KernelError(f"scalar_alu: op must be {expected}, not {op!r}") from None
    a, b = as_scalar(data1), as_scalar(data2)
    scalars = [value for value in (a, b) if isinstance(value, NkiScalar)]
    if not scalars:
        return _ON_CONSTANTS[op_name](operator.index(a), operator.index(b))
    dtype = dtypes.int32 if op_name in COMPARISONS else scalars[0].dtype
    operands = register_of(a, "scalar_alu: data1"), register_of(b, "scalar_alu: data2")
    result = emit_with_result(specs.scalar_alu, dtype, RegisterKind.SCALAR, *operands, op, name)
    return NkiScalar(result, _combine(op_name, _affine(a), _affine(b)))


def constant_difference(stop: IntegerLike, start: IntegerLike) -> int | None:
    """`stop - start` for `NkiScalar`s and ints, if it is the same whatever their values."""
    difference = _combine("subtract", _affine(stop), _affine(start))
    assert difference is not None
    return difference.get(None, 0) if difference.keys() <= {None} else None


def _affine(value: Any) -> Affine:
    return value._affine if isinstance(value, NkiScalar) else {None: int(value)}


def _combine(op: str, a: Affine, b: Affine) -> Affine | None:
    if op in ("add", "subtract"):
        sign = 1 if op == "add" else -1
        terms = {key: a.get(key, 0) + sign * b.get(key, 0) for key in a | b}
    elif op == "multiply" and b.keys() <= {None}:
        terms = {key: value * b.get(None, 0) for key, value in a.items()}
    elif op == "multiply" and a.keys() <= {None}:
        return _combine(op, b, a)
    else:
        return None
    return {key: value for key, value in terms.items() if value}
