"""Loops and branches: those that run on the chip, and those that unroll."""

import contextlib
import numbers
import sys
from collections.abc import Callable, Iterator
from typing import Any

from jax_nki.ir import dtypes
from jax_nki.ir.errors import KernelError, LoopStepError
from jax_nki.ir.findings import needs_nki_08
from jax_nki.ir.statements import Block, ForLoop, IfElse, NoReorder, Statement, WhileLoop
from jax_nki.ir.values import Register, RegisterKind
from jax_nki.lang import scalars
from jax_nki.lang.bytecode import is_at_for_statement
from jax_nki.lang.recorder import current, user_location
from jax_nki.lang.scalars import IntegerLike, RunTimeInteger, VirtualRegister


def static_range(start: int, stop: int | None = None, step: int = 1) -> range:
    """Python's `range`: the loop is unrolled."""
    return range(0, start, step) if stop is None else range(start, stop, step)


@contextlib.contextmanager
def _inside(owner: Statement, block: Block, *made: Register) -> Iterator[None]:
    """Records into `block`, a body of `owner`, with the registers `made` in scope."""
    recorder = current()
    opened = recorder.open(owner, block)
    for register in made:
        recorder.declare(register)
    yield
    recorder.close(opened)


def _integer(value: object, role: str, allowed: tuple[dtypes.DType, ...]) -> Register | int:
    if isinstance(value, numbers.Integral) and -(2**31) <= int(value) < 2**31:
        return int(value)
    if isinstance(value, RunTimeInteger) and value.dtype in allowed:
        return scalars.register_of(value, role)
    raise KernelError(
        f"{role} is {value!r}; pass an int, a register or an NkiScalar, of "
        f"{' or '.join(allowed)} (nisa.scalar_load reads one from a tile)"
    )


def _register_kind(*values: Register | int) -> RegisterKind:
    virtual = any(isinstance(v, Register) and v.kind is RegisterKind.VIRTUAL for v in values)
    return RegisterKind.VIRTUAL if virtual else RegisterKind.SCALAR


def _for_loop(call: str, lower: IntegerLike, upper: IntegerLike, step: int) -> ForLoop:
    if not isinstance(step, numbers.Integral) or not 0 < int(step) < 2**31:
        raise LoopStepError(
            f"{call}: step is {step!r}, but the chip's loop instruction holds it as a constant; "
            "pass a positive Python int"
        )
    allowed = (dtypes.int32, dtypes.uint32)
    bounds = [_integer(each, f"{call}: a bound", allowed) for each in (lower, upper)]
    types = {each.dtype for each in bounds if isinstance(each, Register)} or {dtypes.int32}
    if len(types) > 1:
        raise KernelError(f"{call}: one bound is int32 and one uint32; load both at one dtype")
    index = current().new_register(types.pop(), _register_kind(*bounds))
    return ForLoop(user_location(), index, bounds[0], bounds[1], int(step))


def dynamic_range(
    start: IntegerLike, stop: IntegerLike | None = None, step: int = 1
) -> Iterator[Any]:
    """A loop on the chip over `range(start, stop, step)`; the bounds may be run-time values.

    The body is recorded once, and its tiles are allocated once.
    """
    lower, upper = (0, start) if stop is None else (start, stop)
    loop = _for_loop("dynamic_range", lower, upper, step)

    def one_trip() -> Iterator[Any]:
        recorder = current()
        recorder.rewritten = True
        recorder.append(loop)
        with _inside(loop, loop.body, loop.index):
            yield scalars.wrap(loop.index, frozen=True)
            if not loop.body and not is_at_for_statement(sys._getframe(1)):
                raise KernelError(
                    "dynamic_range has no values until the kernel runs, so they cannot be "
                    "collected; use it directly in a for statement"
                )

    return one_trip()


def _returns_nothing(result: object, role: str) -> None:
    # A lambda that wraps one instruction returns its handle.
    if result is not None and not hasattr(result, "depends_on"):
        raise KernelError(
            f"{role} returned {result!r}, but nothing is carried out of it; "
            "keep state in a tensor allocated beforehand"
        )


def fori_loop(
    lower: IntegerLike,
    upper: IntegerLike,
    body_fun: Callable[[Any], object],
    step: int = 1,
    unroll: bool | None = None,
) -> None:
    """Runs `body_fun(i)` on the chip for `i` in `range(lower, upper, step)`.

    `unroll=True` needs constant bounds, and records the body once for each trip.
    """
    loop = _for_loop("fori_loop", lower, upper, step)
    recorder = current()
    if unroll is not None:
        recorder.report(needs_nki_08("fori_loop(unroll=)"))
    if unroll:
        for i in range(lower, upper, step):
            _returns_nothing(body_fun(i), "fori_loop: body_fun")
        return
    recorder.append(loop)
    with _inside(loop, loop.body, loop.index):
        _returns_nothing(body_fun(scalars.wrap(loop.index, frozen=True)), "fori_loop: body_fun")


def while_loop(init: IntegerLike, body_fun: Callable[[Any], Any]) -> None:
    """On the chip: `r = init`, then `r = body_fun(r)` for as long as `r` is nonzero."""
    recorder = current()
    initial = _integer(init, "while_loop: init", (dtypes.int32,))
    condition = recorder.new_register(dtypes.int32, _register_kind(initial))
    if condition.kind is not RegisterKind.VIRTUAL:
        recorder.report(needs_nki_08("while_loop on an int or an NkiScalar"))
    loop = WhileLoop(user_location(), condition, initial)
    recorder.append(loop)
    with _inside(loop, loop.body, condition):
        result = body_fun(scalars.wrap(condition))
        role = "while_loop: what body_fun returns"
        _integer(result, role, (dtypes.int32,))
        if condition.kind is not RegisterKind.VIRTUAL:
            result = scalars.as_scalar(result)
        elif not isinstance(result, VirtualRegister):
            recorder.rewritten = True
            result = scalars.as_register(result)
        loop.next_condition = _integer(result, role, (dtypes.int32,))


def if_else(
    cond: IntegerLike, then_fn: Callable[[], object], else_fn: Callable[[], object] | None = None
) -> None:
    """Runs `then_fn()` if `cond` is nonzero, and otherwise `else_fn()`.

    A Python int or bool chooses now; a run-time integer chooses on the chip.
    """
    recorder = current()
    recorder.report(needs_nki_08("nl.if_else"))
    condition = _integer(scalars.as_scalar(cond), "if_else: cond", (dtypes.int32, dtypes.uint32))
    if isinstance(condition, int):
        if chosen := then_fn if condition else else_fn:
            _returns_nothing(chosen(), "if_else: a branch")
        return
    branch = IfElse(user_location(), condition)
    recorder.append(branch)
    for function, block in ((then_fn, branch.then), (else_fn, branch.otherwise)):
        if function is not None:
            with _inside(branch, block):
                _returns_nothing(function(), "if_else: a branch")


@contextlib.contextmanager
def _in_order(hint: NoReorder) -> Iterator[None]:
    current().append(hint)
    with _inside(hint, hint.body):
        yield


def no_reorder() -> contextlib.AbstractContextManager[None]:
    """Tells AWS's scheduler to keep a block in order. No dynamic loop may be inside it."""
    return _in_order(NoReorder(user_location()))
