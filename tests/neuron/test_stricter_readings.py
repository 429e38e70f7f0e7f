"""What we emit is right under each reading of AWS's word.

The recorder also warns, in every test, of any doubtful call that our own kernels make.
"""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from neuron_double import installed, lower_for_neuron
from numpy.testing import assert_array_equal
from support import mesh_of, per_rank, returned

import jax_nki
import nki
import nki.isa as nisa
import nki.language as nl
from jax_nki.ir.statements import ForLoop, Instruction, WhileLoop, walk
from jax_nki.kernels.lib import hbm
from jax_nki.lang.recorder import current, user_location


def given_to_aws(fun, *args, version="0.8.0", lnc=1):
    with installed(version, lnc=lnc) as double:
        lower_for_neuron(fun, *args)
    return [call.program for call in double.calls]


def array(*shape, dtype="float32"):
    return jax.ShapeDtypeStruct(shape, dtype)


COUNT = array(dtype="int32")


def power(x, n):
    return jax_nki.fori_loop(0, n, lambda _, p: p * x, x, max_steps=8).sum()


def row_sum(t, n):
    return jax_nki.fori_loop(0, n, lambda i, s: s + t[i], t[0])


def fill_cache(cache, n):
    def step(i, cache):
        return lax.dynamic_update_slice(cache, cache[:, :, :1] + 1, (0, 0, i, 0))

    return jax_nki.fori_loop(0, n, step, cache)


@jax_nki.kernel
def flat_element(x, i):
    flat = x.reshape((x.size, 1)).ap([[1, 1], [1, 1]], scalar_offset=nl.load(i))
    return returned(nl.load(flat))


@pytest.mark.parametrize(
    ("fun", "args"),
    [
        (jax.grad(power), (array(4), COUNT)),
        (row_sum, (array(2048, 1024), COUNT)),
        (fill_cache, (array(2, 8, 2048, 128), COUNT)),
        (
            jax.vmap(lambda x, at: jax_nki.load_tile(x, at, (1, 32))),
            (array(2, 100, 100), array(2, 2, dtype="int32")),
        ),
        (jax.vmap(flat_element), (array(2, 10, 10), array(2, 1, 1, dtype="int32"))),
    ],
)
def test_a_flat_offset_is_printed_on_a_dimension_that_spans_its_tensor(fun, args):
    views = [
        view
        for program in given_to_aws(fun, *args)
        for each in program.instructions()
        for view, _ in each.accesses
        if view.index and view.index.stride == 1 and not view.tensor.on_chip
    ]
    assert views
    for view in views:
        assert view.index.extent == np.prod(view.tensor.shape)


def test_a_users_own_dimension_is_printed_as_it_was_written():
    @jax_nki.kernel
    def column(x, i):
        return returned(nl.load(x[:, nl.ds(nl.load(i), 1)]))

    report = jax_nki.profile(column, jnp.ones((10, 10)), jnp.ones((1, 1), jnp.int32))
    assert re.search(r"in0\.ap\(.*indirect_dim=1\)", report.kernels[0].source)


def test_our_own_index_must_stay_in_its_dimension():
    def kernel(x, i, ours):
        row = hbm.Pointer(x, 0, 1, nl.load(i), dim=1).window(range(1), range(1))
        theirs = x.ap([[1, 1], [1, 1]], scalar_offset=nl.load(i), indirect_dim=1)
        return returned(nl.load(row if ours else theirs))

    x, i = jnp.arange(6.0).reshape(2, 3), jnp.array([[4]])
    assert jax_nki.kernel(kernel)(x, i, False).item() == 4
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="dimension 1 of size 3"):
        jax_nki.kernel(kernel)(x, i, True).block_until_ready()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x, t: nisa.tensor_tensor(t, t, t, nl.maximum), "may round 32-bit integers"),
        (lambda x, t: nisa.dma_copy(t, x[nl.ds(t[:1], 3)]), "over 3 partitions"),
    ],
)
def test_a_doubtful_call_is_reported_only_if_it_is_ours(call, message):
    def kernel(x, as_generated):
        current().location = user_location() if as_generated else None
        call(x, nl.load(x))
        return x

    x = jnp.zeros((3, 1), jnp.int32)
    jax_nki.kernel(kernel)(x, False)
    with pytest.warns(jax_nki.KernelWarning, match=message):
        jax_nki.kernel(kernel)(x, True)


@pytest.mark.parametrize("fun", [jax.grad(power), jax.vmap(jax.grad(power), (0, None))])
def test_no_loop_stores_to_an_output_at_lnc2(fun):
    for program in given_to_aws(fun, array(3, 4), COUNT, lnc=2):
        outputs = {view.tensor.id for view in program.outputs}
        loops = [x for x in program.statements() if isinstance(x, ForLoop | WhileLoop)]
        calls = [x for x in walk(loops) if isinstance(x, Instruction)]
        assert calls and not outputs & {view.tensor.id for x in calls for view, _ in x.accesses}


def ring_in_while(x):
    def step(state):
        return state[0] + 1, state[1] + jax_nki.ring_all_reduce(state[1], "x")

    return jax_nki.while_loop(lambda state: state[0] < 2, step, (0, x))[1]


@pytest.mark.parametrize("version", ["0.7", "0.8"])
@pytest.mark.parametrize(
    "fun", [ring_in_while, jax.vmap(lambda x: jax_nki.ring_all_gather(x, "x"))]
)
def test_each_release_is_given_the_calls_that_it_keeps(fun, version):
    on_mesh, x = per_rank(fun, mesh_of(x=4)), jnp.ones((4, 2, 8))
    with jax_nki.target("trn2", lnc=2, nki_version=version):
        (kernel,) = jax_nki.profile(on_mesh, x).kernels
    assert ("nki.lnc.core_barrier" in kernel.source) == (version == "0.8")
    assert bool(re.search(r"nisa\.(register_|core_barrier)", kernel.source)) == (version == "0.7")
    assert given_to_aws(on_mesh, x, version=f"{version}.0", lnc=2)


@pytest.mark.parametrize("start", [2**24 + 1, 2**24 + 61, 2**31 - 1, -(2**31)])
def test_a_tile_past_2_to_the_24(start):
    x = np.arange(2**24 + 64).astype(np.uint8)
    with jax_nki.simulate(chip_accuracy=True):
        found = jax.jit(lambda x, i: jax_nki.load_tile(x, (i,), (4,)))(x, start)
    assert found.tolist() == [x[i] if 0 <= i < len(x) else 0 for i in range(start, start + 4)]


@pytest.mark.parametrize("dtype", ["int32", "uint32"])
@pytest.mark.parametrize("op", ["min", "max"])
def test_a_rings_integer_extrema_are_exact(op, dtype):
    edges = np.array([0, 1, -1, 2**24, 2**24 + 1, 2**31 - 2, 2**31 - 1, 2**31, 2**31 + 1])
    x = np.stack(np.meshgrid(edges, edges)).astype(dtype)
    with jax_nki.simulate(chip_accuracy=True):
        found = per_rank(lambda x: jax_nki.ring_all_reduce(x, "x", op=op), mesh_of(x=2))(x)
    assert_array_equal(found[0], getattr(x, op)(0))


def test_our_copies_never_span_4_gib():
    def corner(x, n):
        return jax_nki.fori_loop(
            0, n, lambda i, s: s + lax.dynamic_slice(x, (0, i), s.shape), x[:, :8]
        )

    wide = array(128, 2**23)
    programs = given_to_aws(corner, wide, COUNT)
    programs += given_to_aws(lambda x, i: jax_nki.load_tile(x, (0, i), (128, 8)), wide, COUNT)
    views = [view for each in programs for x in each.instructions() for view, _ in x.accesses]
    rows = [x.rows for x in views if x.strides[0] == 2**23 and not x.has_index_per_row]
    assert rows and max(rows) < 128


def test_attention_with_few_queries_has_no_awkward_dma():
    cache, lengths = array(1, 1, 300, 128, dtype="bfloat16"), array(1, dtype="int32")
    query = array(1, 4, 128, dtype="bfloat16")
    (program,) = given_to_aws(jax_nki.decode_attention, query, cache, cache, lengths)
    copies = [x for x in program.instructions() if x.spec.name == "dma_copy"]
    few = [x for x in copies if x.view("dst").index and x.view("src").rows == 4]
    assert few and all(x.arguments["dge_mode"].name == "swdge" for x in few)


def doubled(x):
    return returned(nl.multiply(nl.load(x), 2.0))


@pytest.mark.parametrize("transform", [lambda f: f, jax.vmap])
def test_the_options_of_nki_jit_reach_aws(transform):
    ours = nki.jit(compile_config=nki.compiler.CompileConfig(opt_level=nki.compiler.OptLevel.O2))
    with installed() as double:
        from nki.compiler import CompileConfig, OptLevel

        config = CompileConfig(opt_level=OptLevel.O2)
        for decorator in (double.nki.jit(compile_config=config), ours):
            lower_for_neuron(transform(jax_nki.kernel(decorator(doubled)[1])), array(2, 3, 4))
        assert [call.options for call in double.calls] == [{"compile_config": config}] * 2
