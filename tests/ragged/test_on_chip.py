"""What the ragged kernels cost, and what the ops become when lowered for Neuron."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from neuron_double import assert_neuron_accepts, installed, kernel_calls, lower_for_neuron
from support import close

import jax_nki
from jax_nki import decode_attention, ragged_dot


def abstract(*shapes, dtype=jnp.bfloat16):
    """Float operands, and then the sizes."""
    *floats, sizes = shapes
    return [*(jax.ShapeDtypeStruct(s, dtype) for s in floats), jax.ShapeDtypeStruct(sizes, "int32")]


def value_and_gradients(dot):
    def run(x, w, sizes):
        y, pull_back = jax.vjp(lambda x, w: dot(x, w, sizes), x, w)
        return y, pull_back(y)

    return run


@pytest.mark.parametrize("lnc", [1, 2])
def test_attention_reads_little_more_than_the_live_cache(lnc):
    q, cache = jnp.ones((16, 8, 128), jnp.bfloat16), jnp.ones((16, 2, 4096, 128), jnp.bfloat16)
    for lengths in np.full(16, 1024), np.arange(16) * 131 + 40, np.int32([4096, 0] * 8):
        with jax_nki.target("trn2", lnc=lnc):
            report = jax_nki.profile(decode_attention, q, cache, cache, lengths)
        live_bytes = 2 * cache.nbytes * lengths.mean() / 4096
        assert live_bytes <= report.hbm_bytes <= 1.15 * live_bytes


@pytest.mark.parametrize("lnc", [1, 2])
def test_ragged_dot_works_on_whole_tiles_of_its_groups_and_no_more(lnc):
    x, sizes, tiles = jnp.ones((1024, 256)), np.int32([130, 0, 1, 0, 512, 0, 0, 200]), 2 + 1 + 4 + 2
    w, spare = jnp.ones((8, 256, 384)), jnp.ones((24, 256, 384))
    with jax_nki.target("trn2", lnc=lnc):
        forward = jax_nki.profile(ragged_dot, x, w, sizes)
        more_empty = jax_nki.profile(ragged_dot, x, spare, np.pad(sizes, 8))
        all_three = jax_nki.profile(jax.jit(value_and_gradients(ragged_dot)), x, w, sizes)
        nothing = jax_nki.profile(ragged_dot, x, w, 0 * sizes)
    assert forward.macs == tiles * 128 * 256 * 384
    assert all_three.macs == 3 * forward.macs
    assert more_empty.hbm_bytes == forward.hbm_bytes
    assert nothing.macs == 0 and nothing.hbm_bytes < nothing.result.nbytes + w[0].nbytes


@pytest.mark.parametrize(("m", "groups", "lnc"), [(3000, 24, 1), (6000, 20, 2), (9000, 3, 2)])
def test_groups_of_every_height_and_rows_left_over(m, groups, lnc):
    random = np.random.default_rng(0)
    x, w = (np.float32(random.integers(-1, 2, shape)) for shape in [(m, 24), (groups, 24, 10)])
    with jax_nki.simulate(), jax_nki.target("trn2", lnc=lnc):
        run = jax.jit(value_and_gradients(ragged_dot))
        for evenness, share in (100, 1), (1, 0.95), (0.2, 1), (1, 0.1):
            sizes = np.int32(random.dirichlet(np.full(groups, evenness)) * m * share)
            close(run(x, w, sizes), value_and_gradients(jax.lax.ragged_dot)(x, w, sizes), 0)


def test_each_kernel_moves_a_groups_weights_once():
    x, w = jnp.ones((4096, 512), jnp.bfloat16), jnp.ones((8, 512, 2048), jnp.bfloat16)
    sizes = np.int32([512, 1000, 24, 640, 384, 512, 1024, 0])
    with jax_nki.target("trn2", lnc=1):
        report = jax_nki.profile(jax.jit(value_and_gradients(ragged_dot)), x, w, sizes)
    needed = 3 * (x.nbytes + report.result[0].nbytes) + (3 - 2 / 8) * w.nbytes
    assert needed <= report.hbm_bytes < 1.05 * needed


@pytest.mark.parametrize("tile_rows, rows", [(128, 384), (256, 512), (1024, 2048)])
def test_tile_rows_sets_the_work_of_all_three_kernels_and_no_value(tile_rows, rows):
    random, sizes = np.random.default_rng(0), np.int32([130, 0, 1])
    x, w = (np.float32(random.integers(-3, 4, shape)) for shape in [(1100, 8), (3, 8, 16)])
    ours = value_and_gradients(functools.partial(ragged_dot, tile_rows=tile_rows))
    report = jax_nki.profile(jax.jit(ours), x, w, sizes)
    close(report.result, value_and_gradients(jax.lax.ragged_dot)(x, w, sizes), 0)
    assert report.macs == 3 * rows * 8 * 16
    for bad in 0, 100, 2048, 128.0:
        with pytest.raises(ValueError, match=f"tile_rows is {bad}; pass None, or a multiple"):
            ragged_dot(x, w, sizes, tile_rows=bad)


def programs(double, fun, arguments):
    """Lowers `fun` for Neuron, and gives the program of each of its kernel calls."""
    double.calls.clear()
    text = lower_for_neuron(fun, *arguments)
    assert_neuron_accepts(text)
    assert "stablehlo.sort" not in text and "stablehlo.scatter" not in text
    assert len(kernel_calls(text)) == len(double.calls)
    for call in double.calls:
        assert call.function.__module__.startswith("jax_nki.kernels."), "it was not left as written"
        assert not call.program.needs_nki_08
    return [call.program for call in double.calls]


@pytest.mark.parametrize(("chip", "lnc"), [("trn1", 1), ("trn2", 2)])
def test_each_op_and_its_vmap_is_one_kernel_call(chip, lnc):
    dot = abstract((4096, 2048), (16, 2048, 2048), (16,))
    lanes = abstract((3, 300, 128), (4, 128, 64), (3, 4))
    attention = abstract((16, 32, 128), (16, 8, 8192, 128), (16, 8, 8192, 128), (16,))
    beams = abstract((4, 2, 8, 64), (2, 2, 512, 64), (2, 2, 512, 64), (4, 2))
    mapped_dot = jax.vmap(ragged_dot, (0, None, 0))
    with installed("0.7.0", chip=chip, lnc=lnc) as double:
        assert len(programs(double, value_and_gradients(ragged_dot), dot)) == 3
        assert len(programs(double, value_and_gradients(mapped_dot), lanes)) == 3
        assert len(programs(double, decode_attention, attention)) == 1
        assert len(programs(double, jax.vmap(decode_attention, (0, None, None, 0)), beams)) == 1


def test_x64_mode_adds_no_64_bit_values():
    with installed() as double, jax.enable_x64():
        programs(double, value_and_gradients(ragged_dot), abstract((300, 8), (4, 8, 8), (4,)))
        programs(double, decode_attention, abstract((2, 4, 8), *2 * [(2, 2, 200, 8)], (2,)))


def test_programs_do_not_grow_with_the_run_time_work():
    with installed() as double:

        def size(op, *shapes):
            return programs(double, op, abstract(*shapes))[0].size

        def attention(batch, length):
            cache = batch, 8, length, 128
            return size(decode_attention, (batch, 32, 128), cache, cache, (batch,))

        assert attention(8, 8192) == attention(16, 65536)
        assert attention(32, 16384) == attention(128, 131072)
        few = size(ragged_dot, (2048, 512), (16, 512, 512), (16,))
        assert few == size(ragged_dot, (32768, 512), (256, 512, 512), (256,))


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_the_largest_tiles_fit_the_smallest_chip(dtype):
    """Recording a kernel checks its use of SBUF and PSUM."""
    dots = [
        (512, 2048, 2048, 4),
        (512, 16384, 256, 4),
        (4096, 4096, 1024, 2),
        (2048, 9000, 2100, 2),
    ]
    with installed(chip="trn1") as double:
        for m, k, n, g in dots:
            arguments = abstract((m, k), (g, k, n), (g,), dtype=dtype)
            assert len(programs(double, value_and_gradients(ragged_dot), arguments)) == 3
        for batch, kv_heads, depth in (79, 16, 128), (4, 1, 2048), (2, 1, 5000):
            cache = batch, kv_heads, 128, depth
            arguments = abstract((batch, 128, depth), cache, cache, (batch,), dtype=dtype)
            assert len(programs(double, decode_attention, arguments)) == 1


def test_more_rows_than_int32_can_count_are_refused():
    cache = 2**10, 8, 2**18, 1
    with pytest.raises(ValueError, match="2147483648 cache rows"):
        jax.eval_shape(decode_attention, *abstract((2**10, 8, 1), cache, cache, (2**10,)))
