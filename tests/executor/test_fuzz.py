"""A corrupt program gets an error, or runs within its own memory.

`make sanitize` makes the second half of that strict. JAX_NKI_FUZZ_ROUNDS lengthens the run.
"""

import collections
import os
import random

import pytest
from support import returned

import jax_nki  # noqa: F401
import nki.collectives as ncc
import nki.isa as nisa
import nki.language as nl
from jax_nki.backends.cpu import Checks, library, tasks, wire
from jax_nki.backends.cpu.encoding import encode
from jax_nki.ir.chips import CHIPS, Target
from jax_nki.lang.tracing import record

ROUNDS = int(os.environ.get("JAX_NKI_FUZZ_ROUNDS", "3000"))
BUDGET = 1 << 17
EXTREMES = [0, 1, -1, 2, 3, 127, 128, 1000, 2**31, -(2**31), 2**48, 2**63 - 1, -(2**63)]


def engines(x):
    tile, total = nl.load(x), nl.ndarray((16, 16), nl.float32, nl.psum)
    narrow, indices = nl.copy(tile, nl.bfloat16), nl.zeros((16, 8), nl.uint32)
    nisa.nc_matmul(total, narrow, narrow)
    nisa.nc_matmul(total[:, :8], narrow, narrow[:, :8])
    nisa.activation(tile, nl.exp, total, scale=0.5)
    nisa.nc_transpose(total, tile)
    nisa.tensor_reduce(tile[:, :1], nl.add, total, axis=1)
    nisa.tensor_scalar(tile, tile, nl.multiply, tile[:, :1], op1=nl.add, operand1=2.0)
    nisa.iota(tile, [[4, 4], [1, 4]])
    nisa.tensor_copy_predicated(tile[:, :8], tile[:, 8:], indices)
    nisa.dma_copy(tile, x.ap([[16, 16], [1, 16]], vector_offset=indices[:, :1]))
    nisa.dma_transpose(narrow, nl.copy(narrow))
    return [returned(tile)]


def control(x):
    tile, flag = nl.load(x), nl.zeros((1, 1), nl.int32)
    for i in nl.dynamic_range(ncc.rank_id() + 2):
        nisa.dma_copy(tile[:1, :], x[nl.ds(i, 1), :])
    nl.while_loop(nisa.register_alloc(1), lambda _: nisa.scalar_load(flag))
    nl.if_else(nisa.scalar_load(flag), lambda: nisa.memset(tile, 1), lambda: None)
    out, other = returned(nl.zeros((2, 2), nl.int8)), 1 - nl.program_id(0)
    nisa.core_barrier(out, (0, 1))
    nisa.sendrecv(nl.copy(tile), tile, other, other, 0)
    ncc.collective_permute_implicit([[nl.copy(tile)]], [[tile]], ncc.ReplicaGroup([[0]]))
    return [out]


def forked(x):
    out = nl.ndarray(x.shape, x.dtype, nl.shared_hbm)
    for row in range(0, 16, 4):
        tile = nl.load(x[row : row + 4, :])
        nl.store(out[row : row + 4, :], nl.copy(nl.matmul(tile[:, :4], tile, transpose_x=True)))
    return [out]


def mutated(data, choices):
    corrupt = bytearray(data)
    for _ in range(choices.choice([1, 1, 1, 2, 4])):
        at, kind = choices.randrange(len(corrupt)), choices.randrange(4)
        if kind == 0:
            corrupt[at : at + 1] = wire.varints([choices.choice(EXTREMES)])
        elif kind == 1:
            corrupt[at] = (corrupt[at] + choices.choice([-2, -1, 1, 2])) % 256
        elif kind == 2:
            corrupt[at] = choices.choice(data)
        else:
            start = choices.randrange(len(data))
            corrupt[at : at + choices.randrange(8)] = data[start : start + choices.randrange(8)]
    return bytes(corrupt)


@pytest.mark.parametrize(
    "kernel, lnc, checks",
    [
        (engines, 1, Checks()),
        (forked, 1, Checks()),
        (control, 2, Checks()),
        (control, 2, Checks(True, True, 9)),
    ],
)
def test_mutated_programs(kernel, lnc, checks, monkeypatch):
    monkeypatch.setattr(tasks, "WORTHWHILE_BYTES", 1)
    program = record("fuzzed", kernel, [((16, 16), nl.float32)], Target(CHIPS["trn2"], lnc), "off")
    data, choices, outcomes = encode(program, checks).data, random.Random(0), collections.Counter()
    library.run_standalone(data, BUDGET)
    for _ in range(ROUNDS):
        try:
            library.run_standalone(mutated(data, choices), BUDGET)
            outcomes["ran"] += 1
        except ValueError:
            outcomes["refused"] += 1
    assert outcomes["refused"] > ROUNDS / 2 and outcomes["ran"] > ROUNDS / 50


def header(*integers):
    """A program with the one string "x" as its name, no shared arena, and then these."""
    start = wire.varints([wire.VERSION, 0, 1, 1]) + b"x"
    return wire.MAGIC + start + wire.varints([0, 0, 0, *integers])


@pytest.mark.parametrize(
    "integers, problem",
    [
        ([2**41], "bytes in one buffer"),
        ([0, 0, 0, 0, 0, 0, 1, 1, 2**41, 0], "elements in one view"),
        ([0, 0, 0, 0, 0, 0, 0, 0, 1, 2**25], "instructions"),
    ],
)
def test_limits(integers, problem):
    with pytest.raises(ValueError, match=f"{problem}, but the limit is"):
        library.validate(header(*integers))
