"""Records Python's own `while reg:`.

The register answers True once, so that the body runs and is recorded, and then False. `if reg:`
asks the same question, so the caller's bytecode tells the two apart; that needs no source file.
"""

from __future__ import annotations

import dis
import functools
import sys
import weakref
from types import CodeType, FrameType
from typing import NamedTuple

from jax_nki.ir import dtypes
from jax_nki.ir.program import WhileLoop
from jax_nki.ir.values import Register, RegisterKind
from jax_nki.lang.recorder import Recorder, Region, current, user_location
from jax_nki.lang.scalars import VirtualRegister, register_move, register_of


class _OpenLoop(NamedTuple):
    site: tuple[int, int]  # The frame's identity, and the line of the `while`.
    loop: WhileLoop
    region: Region
    tested: VirtualRegister
    outer: Register


_open_loops: weakref.WeakKeyDictionary[Recorder, list[_OpenLoop]] = weakref.WeakKeyDictionary()


def test_condition(register: VirtualRegister, frame: FrameType) -> bool | None:
    """Opens or closes the loop that `frame` is testing; None if this is not a `while`."""
    recorder = current()
    stack = _open_loops.setdefault(recorder, [])
    site = (id(frame), frame.f_lineno)
    if stack and stack[-1].site == site:
        _, loop, region, tested, outer = stack.pop()
        loop.following = register_of(register, "the condition")
        recorder.close(region)
        tested._register = outer
        register_move(tested, 0)
        return False
    if not _is_while_test(frame.f_code, frame.f_lasti):
        return None
    # The body works on the loop's own register, as AWS documents for `nl.while_loop`.
    outer = register_of(register, "the condition")
    condition = recorder.new_register(dtypes.int32, RegisterKind.VIRTUAL)
    loop = WhileLoop(user_location(), condition, outer)
    recorder.append(loop)
    stack.append(_OpenLoop(site, loop, recorder.open(loop, loop.body), register, outer))
    recorder.declare(condition)
    recorder.rewritten = True
    register._register = condition
    return True


@functools.lru_cache(maxsize=256)
def _is_while_test(code: CodeType, offset: int) -> bool:
    """Whether the test at `offset` guards a body that ends by jumping back to itself."""
    steps = list(dis.get_instructions(code))
    at = next(i for i, step in enumerate(steps) if step.offset >= offset)
    while steps[at].opname in ("TO_BOOL", "EXTENDED_ARG"):
        at += 1
    test, following = steps[at], steps[at + 1].offset
    if not (test.opname.startswith("POP_JUMP") and test.opname.endswith(("IF_TRUE", "IF_FALSE"))):
        return False
    jumps_if_true = test.opname.endswith("IF_TRUE")
    body, end = (test.argval, following) if jumps_if_true else (following, test.argval)
    back = [step for step in steps if "BACKWARD" in step.opname and step.offset >= body]
    if sys.version_info < (3, 14):  # The test is repeated after the body, and jumps back into it.
        return any(step.argval == body and step.positions == test.positions for step in back)
    line_start = max(start for start, _ in dis.findlinestarts(code) if start <= test.offset)
    return any(step.argval == line_start and not body < end <= step.offset for step in back)
