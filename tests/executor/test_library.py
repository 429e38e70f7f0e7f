"""The encoded program, the library that decodes it, and its record of what ran."""

import hashlib

import jax
import numpy as np
import pytest
from on_chip import EDGES, computed, normal
from support import returned, run_python

import jax_nki
import nki.collectives as ncc
import nki.isa as nisa
import nki.language as nl
from jax_nki.backends import cpu
from jax_nki.backends.cpu import library, wire
from jax_nki.backends.cpu.encoding import encode
from jax_nki.ir import dtypes, instructions, operators
from jax_nki.ir.chips import CHIPS, Target
from jax_nki.ir.values import View
from jax_nki.lang.tracing import record

pytestmark = pytest.mark.filterwarnings("ignore:.*keeps state only in")


def varied(x):
    tile, total = nl.load(x), nl.ndarray((4, 4), nl.float32, nl.psum)
    for i in nl.dynamic_range(ncc.rank_id() + 2):
        nisa.dma_copy(tile[:1, :], x[nl.ds(i, 1), :])
        nisa.nc_matmul(total, tile, tile)
    nisa.activation(tile, nl.exp, total, scale=0.5)
    nisa.iota(tile, [[2, 2], [1, 2]])
    received = nl.ndarray(tile.shape, tile.dtype)
    ncc.collective_permute_implicit([[tile]], [[received]], ncc.ReplicaGroup([[0]]))
    return [returned(received)]


def varied_program():
    return record("varied", varied, [((4, 4), nl.float32)], Target(CHIPS["trn2"], 1))


def fingerprint():
    """A hash of an encoded program, and of results from every vectorised loop."""
    x = np.concatenate([np.resize(EDGES, (1, 203)), 8 * normal(15, 203)])
    unary, binary = sorted(operators.ACTIVATIONS - {"prelu", "log1p"}), sorted(operators.ARITHMETIC)
    numeric = [x for x in dtypes.BY_NAME.values() if x.family != "packed" and x.itemsize < 8]

    def body(dst, x):
        slots = (dst[:, i, :] for i in range(dst.shape[1]))
        for name in unary:
            nisa.activation(next(slots), getattr(nl, name), x)
        for name in binary:
            nisa.tensor_scalar(next(slots), x, getattr(nl, name), x[:, :1])
        for dtype in numeric:
            nisa.tensor_copy(next(slots), nl.copy(x, dtype))
        nisa.tensor_reduce(next(slots)[:, :1], nl.add, x, axis=1)

    with jax_nki.target("trn3"):
        found = computed(body, x, shape=(16, len(unary) + len(binary) + len(numeric) + 1, 203))
    results = np.where(np.isnan(found), np.nan, found).tobytes()
    return hashlib.sha256(encode(varied_program()).data + results).hexdigest()


@pytest.mark.parametrize("level", ["baseline", "avx2"])
def test_another_process_at_another_cpu_level_gets_the_same_bytes(level):
    script = f"import runpy; m = runpy.run_path({__file__!r}); "
    script += "print(m['fingerprint'](), m['library'].cpu_level())"
    done = run_python("-c", script, JAX_NKI_CPU_LEVEL=level)
    used = "baseline" if library.cpu_level() == "baseline" else level
    assert done.stdout.split() == [fingerprint(), used], done.stderr


def test_varints():
    found = wire.varints([0, -1, 63, 64, -(2**63)])
    assert found == bytes([0, 1, 126, 128, 1, *[255] * 9, 1])


def test_a_program_cut_short_extended_or_of_another_version_is_refused():
    data = encode(varied_program()).data
    assert data.startswith(b"JNKI" + wire.varints([3])) and library.validate(data) > 0
    for size in range(len(data)):
        with pytest.raises(ValueError):
            library.validate(data[:size])
    with pytest.raises(ValueError, match="after its end"):
        library.validate(data + b"\0")
    with pytest.raises(ValueError, match="has format 63, but this library reads 3; rebuild"):
        library.validate(wire.MAGIC + wire.varints([63]) + data[5:])


@pytest.mark.parametrize("offset, strides", [(1, (4, 1)), (0, (-4, 1)), (0, (2**47, 1))])
def test_a_view_outside_its_tensor_is_refused(offset, strides):
    program = varied_program()
    load = next(each for each in program.instructions() if each.spec is instructions.dma.dma_copy)
    load.arguments["src"] = View(program.inputs[0], nl.float32, offset, (4, 4), strides)
    with pytest.raises(ValueError, match=r"outside its tensor|too large"):
        library.validate(encode(program).data)


def test_buffers_that_are_too_small_are_refused():
    encoding = encode(varied_program())

    def call(workspace_bytes, input_size):
        sizes = [(3, "i4"), (64, "u1"), (workspace_bytes, "u1"), (16, "f4")]
        types = [jax.ShapeDtypeStruct((size,), dtype) for size, dtype in sizes]
        operands = (
            np.zeros(7, "i4"),
            np.zeros(1, "i4"),
            np.zeros(0, "u1"),
            np.zeros(input_size, "f4"),
        )
        attributes = {"program": encoding.data, "lanes": np.zeros(1, "i8"), "faults_raise": True}
        return jax.block_until_ready(
            jax.ffi.ffi_call(library.FFI_TARGET, types)(*operands, **attributes)
        )

    enough = encoding.workspace_bytes
    assert call(enough, 16)[0].tolist()[:2] == [0, 0]
    for arguments in [(enough - 1, 16), (enough, 15)]:
        with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="malformed NKI program"):
            call(*arguments)


def test_recordings_nest_and_count_every_trip_and_lane():
    @jax_nki.kernel
    def kernel(trips):
        tile = nl.load(trips)
        for _ in nl.dynamic_range(nisa.scalar_load(tile)):
            nisa.memset(tile, 0)
        return returned(tile)

    def counts(run):
        return [(each.spec.name, count) for _, each, count in run.executed()]

    with cpu.recorded_runs() as outer:
        kernel(np.int32([[0]])).block_until_ready()
        with cpu.recorded_runs() as inner:
            jax.vmap(kernel)(np.int32([[[10000]], [[5]]])).block_until_ready()
    assert counts(outer[0]) == [("dma_copy", 1), ("scalar_load", 1), ("dma_copy", 1)]
    expected = [("dma_copy", 2), ("scalar_load", 2), ("memset", 10005), ("dma_copy", 2)]
    assert [counts(run) for run in inner] == [counts(run) for run in outer[1:]] == [expected]
    assert len(inner[0].ranges) < 10
