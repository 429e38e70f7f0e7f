"""Telling `while reg:` from `if reg:`, wherever it stands. Each Python compiles them anew."""

import itertools
import sys
import textwrap

import pytest

from jax_nki.lang.bytecode import is_while_test

AROUND = [
    "{}",
    "{}\nwork()",
    "for _ in range(1):\n    {}",
    "for _ in range(1):\n    {}\n    work()",
    "while work():\n    {}",
    "while True:\n    {}\n    if work():\n        break",
    "if work():\n    {}\nelse:\n    work()",
    "with context:\n    {}",
    "try:\n    work()\nfinally:\n    {}",
    "for _ in range(1):\n    try:\n        {}\n    finally:\n        work()",
]
BODIES = ["work()", "work()\n" * 300, "for _ in ():\n    work()", "if work():\n    work()"]
BODIES += ["while work():\n    work()", "while True:\n    work()"]


class Answered(Exception):
    pass


class Register:
    def __bool__(self):
        frame = sys._getframe(1)
        raise Answered(is_while_test(frame.f_code, frame.f_lasti))


@pytest.mark.parametrize("head", ["while reg", "while not reg", "if reg", "if not reg"])
def test_only_a_plain_while_is_a_loop(head):
    for around, body in itertools.product(AROUND, BODIES[:-1] if head == "while reg" else BODIES):
        indent = next(line for line in around.splitlines() if "{}" in line).removesuffix("{}")
        statement = f"{head}:\n{textwrap.indent(body, '    ')}".replace("\n", "\n" + indent)
        source = "def kernel(reg, work, context):\n"
        source += textwrap.indent(around.format(statement), "    ")
        exec(source, namespace := {})
        with pytest.raises(Answered) as answer:
            namespace["kernel"](Register(), lambda: True, memoryview(b""))
        assert answer.value.args == (head == "while reg",), source
