"""Reads a caller's bytecode, to tell which statement is asking for a value.

`while reg:` and `if reg:` both call `__bool__`. Bytecode tells them apart without a source file.
"""

import dis
import functools
import sys
from types import CodeType, FrameType


@functools.lru_cache(maxsize=256)
def is_while_test(code: CodeType, offset: int) -> bool:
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


def is_at_for_statement(frame: FrameType) -> bool:
    # Once Python has specialised a loop, the position lies past the start of its instruction.
    begun = [step for step in dis.get_instructions(frame.f_code) if step.offset <= frame.f_lasti]
    return begun[-1].opname == "FOR_ITER"
