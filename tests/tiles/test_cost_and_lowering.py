"""Only the window moves; and what the ops become on Neuron."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from neuron_double import assert_neuron_accepts, installed, kernel_calls, lower_for_neuron

import jax_nki
from jax_nki import TileLoader, col_major, load_tile, store_tile
from jax_nki.ir.chips import CHIPS

TILE = np.ones((128, 256), np.float32)
START = np.array([100, -3], np.int32)


def load(x, tile, start):
    return load_tile(x, start, tile.shape, bounds=(200, 290))


def store(x, tile, start):
    return store_tile(x, tile, start, bounds=(200, 290))


@pytest.mark.parametrize("lnc", [1, 2])
@pytest.mark.parametrize(("op", "passes"), [(load, 2), (store, 3)])
def test_hbm_traffic_follows_the_tile_and_not_the_source(op, passes, lnc):
    with jax_nki.target(lnc=lnc):
        small, large = (
            jax_nki.profile(jax.jit(op), np.ones((n, n), np.float32), TILE, START).hbm_bytes
            for n in (300, 2000)
        )
    assert small == large
    assert passes * TILE.nbytes <= large <= (passes + 0.05) * TILE.nbytes


@pytest.mark.parametrize("op", [load, store])
def test_the_source_is_never_padded_or_copied(form, op):
    x = jax.ShapeDtypeStruct((4000, 4000), np.float32)
    compiled = (
        jax.jit(op, donate_argnums=(0,) if op is store else ()).lower(x, TILE, START).compile()
    )
    assert compiled.memory_analysis().temp_size_in_bytes <= 16 * TILE.nbytes
    assert not [
        line for line in compiled.as_text().splitlines() if "[4000,4000]{1,0} copy(" in line
    ]


def test_a_vector_is_stored_in_place_too(form):
    run = jax.jit(lambda x, at: store_tile(x, load_tile(x, at, 128) + 1, at), donate_argnums=0)
    compiled = run.lower(jax.ShapeDtypeStruct((10**6,), np.float32), 3).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 10**5


def test_the_gradient_of_many_tiles_needs_only_one_source(form):
    def total(x, starts):
        return jax.vmap(lambda at: load_tile(x, at, 4))(starts).sum()

    x = jax.ShapeDtypeStruct((10**6,), np.float32)
    compiled = jax.jit(jax.grad(total)).lower(x, np.arange(8)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 4 * 10**6


def test_a_large_tile_fits_the_smallest_chip():
    x = np.ones((3, 130, 4500), np.float32)
    starts = np.array([[1, 1, 1], [0, -1, 9]], np.int32)

    def total(x):
        return jax.vmap(lambda at: load_tile(x, at, (2, 129, 4200), bounds=(2, 99, 99)))(
            starts
        ).sum()

    with jax_nki.target("trn1"):
        report = jax_nki.profile(jax.jit(jax.value_and_grad(total)), x)
    assert report.result[0] == report.result[1].sum() == 98 * 98 + 2 * 99 * 90
    assert report.sbuf_bytes < CHIPS["trn1"].sbuf_bytes / 3


def through_a_loader(x, tile, start):
    loader = TileLoader(
        x, col_major(4, 2), fill=tile[0, 0], num_threads=20, warp_scope=True, vector=2
    )
    return loader.store(2 * loader.load(start, (8, 8)), start)


def gradient(op, argument):
    return jax.grad(lambda *args: op(*args).sum(), argument)


@pytest.mark.parametrize(("version", "lnc"), [("0.7.0", 1), ("0.8.0", 2)])
def test_on_neuron_each_op_is_one_kernel_call(version, lnc):
    x, tile = np.ones((300, 300), np.float32), TILE[:16, :16]
    xs, tiles, starts = (np.stack([each] * 3) for each in (x, tile, START))
    over_starts = jax.vmap(load, (None, None, 0))
    cases = [
        (load, (x, tile, START), ["load_tiles"]),
        (store, (x, tile, START), ["store_tiles"]),
        (jax.vmap(load), (xs, tiles, starts), ["load_tiles"]),
        (jax.vmap(load, (0, None, None)), (xs, tile, START), ["load_tiles"]),
        (over_starts, (x, tile, starts), ["load_tiles"]),
        (jax.vmap(store), (xs, tiles, starts), ["store_tiles"]),
        (jax.vmap(store, (None, None, 0)), (x, tile, starts), ["store_tiles"]),
        (gradient(load, 0), (x, tile, START), ["store_tiles"]),
        (gradient(over_starts, 0), (x, tile, starts), ["store_tiles"]),
        (gradient(store, (0, 1)), (x, tile, START), ["load_tiles", "store_tiles"]),
        (through_a_loader, (x, tile, START), ["load_tiles", "store_tiles"]),
    ]
    with installed(version, lnc=lnc) as double:
        for fun, args, names in cases:
            text = lower_for_neuron(fun, *args)
            assert_neuron_accepts(text)
            assert sorted(call["func_name"].split(".")[-1] for call in kernel_calls(text)) == names
            for op in "gather", "scatter", "dynamic_slice", "dynamic_update_slice", "pad":
                assert f"stablehlo.{op}" not in text
    for call in double.calls:
        assert not call.program.needs_nki_08
        assert not call.program.rewritten


def test_on_neuron_a_store_writes_in_place():
    with installed():
        text = lower_for_neuron(store, jnp.ones((300, 300)), TILE, START)
    assert "output_operand_alias<" in text


def test_the_kernels_skip_nothing_and_have_no_dynamic_loop():
    x = np.ones((9, 300), np.float32)
    report = jax_nki.profile(lambda: store(x, load(x, TILE, START), START))
    assert len(report.kernels) == 2
    for kernel in report.kernels:
        assert "skip" not in kernel.source
        assert "_loop" not in kernel.source
