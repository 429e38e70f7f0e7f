"""Random numbers have the documented distributions, and seeds repeat them."""

import jax
import numpy as np
import pytest
from instruction_support import on_tiles, run, tile
from numpy.testing import assert_array_equal
from on_chip import EDGES, bits
from scipy import stats
from support import returned

import jax_nki
import nki.isa as nisa
import nki.language as nl


def assert_uniform(samples):
    assert stats.kstest(samples.ravel(), "uniform").pvalue > 1e-4
    for a, b in [(samples[1:], samples[:-1]), (samples[:, 1:], samples[:, :-1])]:
        assert abs(np.corrcoef(a.ravel(), b.ravel())[0, 1]) < 4 / np.sqrt(a.size)


def drawn(engine=nisa.engine.vector, dtype=nl.uint32):
    nisa.rng(dst := tile(128, 100, dtype=dtype), engine)
    return dst


def test_rng_gives_even_bits_and_narrow_types_take_the_low_ones():
    def body(seed):
        nisa.set_rng_seed(seed)
        wide, following = drawn(), drawn()
        nisa.set_rng_seed(seed)
        return wide, following, drawn(dtype=nl.int8), drawn(nisa.engine.gpsimd)

    wide, following, narrow, other = on_tiles(body, np.array([[7]], np.uint32))
    assert_uniform(np.hstack([wide, following, other]) / 2**32)
    assert len(np.unique([wide, following, other])) > 0.999 * 3 * wide.size
    assert_array_equal(narrow, wide.astype(np.int8))
    assert (on_tiles(body, np.array([[8]], np.uint32))[0] != wide).all()


@pytest.mark.parametrize(("engine", "words"), [("gpsimd", 6), ("vector", 24)])
def test_a_saved_state_resumes(engine, words):
    seeds, engine = np.arange(128 * words, dtype=np.uint32).reshape(128, -1), nisa.engine[engine]

    def body(seeds):
        unchanged, saved = nl.empty_like(seeds), nl.empty_like(seeds)
        nisa.rand_set_state(seeds, engine)
        nisa.rand_get_state(unchanged, engine)
        first = drawn(engine)
        nisa.rand_get_state(saved, engine)
        second = drawn(engine)
        nisa.rand_set_state(saved, engine)
        return unchanged, first, second, drawn(engine)

    unchanged, first, second, again = on_tiles(body, seeds)
    assert_array_equal(unchanged, seeds)
    assert_array_equal(again, second)
    assert (first != second).all()
    assert_uniform(np.hstack([first, second]) / 2**32)


def test_rand2_takes_a_bound_for_each_partition():
    low = np.arange(-64, 64, dtype=np.float32)[:, None]

    def body(low):
        nisa.rand2(dst := tile(128, 200), low, 100.0)
        return dst

    found = (on_tiles(body, low) - low) / (100 - low)
    assert 0 <= found.min() < found.max() <= 1
    assert_uniform(found)


def test_dropout_keeps_the_bits_of_what_it_keeps():
    x = np.resize(EDGES[1:], (4, 6000))
    rates = np.float32([[0], [0.1], [0.75], [1]])

    def body(x, rates):
        nisa.dropout(dst := nl.empty_like(x), x, rates)
        return dst, nl.dropout(x, 0.5, nl.bfloat16)

    found, halved = map(bits, on_tiles(body, x, rates))
    assert ((found == bits(x)) | (found == 0)).all()
    dropped = (found == 0).mean(1)
    assert (dropped[0], dropped[3]) == (0, 1)
    np.testing.assert_allclose([*dropped, (halved == 0).mean()], [*rates[:, 0], 0.5], atol=0.025)


def test_rand_stays_below_one_in_every_dtype():
    def body(seed):
        nl.random_seed(seed)
        first, narrow = nl.rand((128, 200), nl.float32), nl.rand((128, 200), nl.bfloat16)
        nl.random_seed(seed)
        return first, narrow, nl.rand((128, 200), nl.float32)

    first, narrow, again = on_tiles(body, np.array([[42]], np.int32))
    assert_uniform(first)
    assert_array_equal(first, again)
    assert_array_equal(np.unique(narrow.astype(np.float32)), np.arange(256) / 256)


def test_cores_and_lanes_draw_different_numbers():
    def kernel(x):
        out = tile(2, 128, 100, dtype=nl.uint32, buffer=nl.shared_hbm)
        nl.store(out[nl.program_id()], drawn())
        return out, returned(nl.load(x))

    cores, _ = run(kernel, np.ones((1, 1), np.float32), lnc=2)
    lanes, _ = jax.vmap(jax_nki.kernel(kernel, lnc=2))(np.ones((2, 1, 1), np.float32))
    assert (cores[0] != cores[1]).all()
    assert (lanes[0] != lanes[1]).all()
