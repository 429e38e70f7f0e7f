"""A report's source names the user's lines, and nothing that AWS compiles or caches does."""

import itertools
import os
import pathlib
import re

import jax.numpy as jnp
import pytest
from neuron_double import installed, kernel_calls, lower_for_neuron
from recording import recorded

import jax_nki
import nki.isa as nisa
import nki.language as nl
from jax_nki.backends.cpu import wire
from jax_nki.backends.cpu.encoding import encode
from jax_nki.ir.errors import Location
from jax_nki.ir.printer import function_name, print_program

LOOP = """\
import jax.numpy as jnp, jax_nki
def run(x, w, n):
    def body(i, c):
        y = c @ w
        return jnp.tanh(y)
    return jax_nki.fori_loop(0, n, body, x)
"""
KERNEL = """\
import nki.language as nl
def run(x):
    out = nl.ndarray(x.shape, x.dtype, nl.shared_hbm)
    for i in nl.dynamic_range(2):
        nl.store(out, nl.exp(nl.load(x)))
    return out
"""
OPERANDS = jnp.ones((8, 8)), jnp.eye(8), jnp.int32(2)


def defined(source, file="/some/folder/model.py", name="run"):
    namespace = {}
    exec(compile(source, file, "exec"), namespace)
    return namespace[name]


def comments(source):
    return re.findall(r"(?m)^ *# (.*)", source)


def comment_above(source, words):
    return comments(source[: source.index(words)])[-1]


def assert_records_back(program, source, shape, **options):
    kernel = defined(source, name=function_name(program.name)).func
    assert recorded(kernel, shape, **options) == program


def test_a_generated_kernel_names_the_lines_of_the_loop_body():
    source = jax_nki.profile(defined(LOOP), *OPERANDS).kernels[0].source
    assert comment_above(source, "nisa.nc_matmul") == "model.py:4"
    assert comment_above(source, "op=nl.tanh") == "model.py:5"
    assert all(re.fullmatch(r"\w+\.py:\d+", each) for each in comments(source))
    assert all(a != b for a, b in itertools.pairwise(comments(source)))


@pytest.mark.parametrize("file", ["/a/model.py", "np.py", "two\nlines.py"])
def test_one_comment_for_each_run_of_statements_and_the_source_still_records(file):
    program = recorded(defined(KERNEL, file), (4, 4))
    source = print_program(program, locations=True)
    name = os.path.basename(file).replace("\n", "\\n")
    assert comments(source) == [f"{name}:{line}" for line in (3, 4, 5, 4)]
    assert re.sub(r"(?m)^ *#.*\n", "", source) == print_program(program)
    assert_records_back(program, source, (4, 4))


@pytest.mark.parametrize("second_value", [1, 2])
def test_cores_share_a_body_unless_they_differ_in_more_than_their_lines(second_value):
    def kernel(x):
        tile = nl.load(x)
        if nl.program_id(0) == 0:
            nisa.memset(tile, 1)
        else:
            nisa.memset(tile, second_value)

    program = recorded(kernel, (4, 4), lnc=2)
    source = print_program(program, locations=True)
    assert ("program_id" in source) == (second_value != 1)
    assert len(set(comments(source))) == 1 + second_value
    assert_records_back(program, source, (4, 4), lnc=2)


@pytest.mark.parametrize("lnc", [1, 2])
@pytest.mark.parametrize("is_generated", [True, False])
def test_moving_a_line_changes_nothing_that_aws_compiles(is_generated, lnc):
    def handed_to_aws(blank_lines):
        run = defined("\n" * blank_lines + (LOOP if is_generated else KERNEL))
        call = (run, *OPERANDS) if is_generated else (jax_nki.kernel(run), OPERANDS[0])
        with installed(lnc=lnc) as double:
            text = lower_for_neuron(*call)
            file = pathlib.Path(double.calls[-1].function.__code__.co_filename)
            return file.name, file.read_text(), kernel_calls(text)

    name, module, custom_calls = handed_to_aws(0)
    assert name.startswith("jax_nki_kernel_") and custom_calls and not comments(module)
    assert handed_to_aws(1) == (name, module, custom_calls)


def test_moving_a_line_changes_only_the_executors_table_of_lines(monkeypatch):
    """The executor needs that table to name the line of a fault."""
    serialize = wire.serialize

    def encoded(blank_lines):
        def moved_back(op):
            return op._replace(location=Location("", op.location.line - blank_lines))

        def shifted(name, plan, cores, **options):
            return serialize(name, plan, [list(map(moved_back, ops)) for ops in cores], **options)

        monkeypatch.setattr(wire, "serialize", shifted)
        return encode(recorded(defined("\n" * blank_lines + KERNEL), (4, 4))).data

    assert encoded(0) == encoded(1)
