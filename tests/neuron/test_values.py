"""What the Neuron back end hands to the SDK computes the right values, run here on the CPU."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from neuron_double import installed

import jax_nki
import nki.isa as nisa
import nki.language as nl
from jax_nki.backends import neuron
from jax_nki.ir.chips import CHIPS, Target
from jax_nki.ir.lanes import Lanes
from jax_nki.ir.printer import print_program
from jax_nki.lang.tracing import record

X = np.random.default_rng(0).integers(1, 99, (2, 3, 4, 8)).astype(np.float32)


@pytest.fixture(autouse=True)
def double():
    with installed() as double:
        yield double


def through_neuron(fun, *args):
    """Evaluates `fun` with each kernel call replaced by the Neuron back end's code for it."""

    def evaluate(*operands):
        values = dict(zip(closed.jaxpr.invars, operands, strict=True))
        for eqn in closed.jaxpr.eqns:
            inputs = [x.val if hasattr(x, "val") else values[x] for x in eqn.invars]
            if eqn.primitive is jax_nki.primitives.kernel_p:
                kernel, lanes = eqn.params["kernel"], eqn.params["lanes"]
                results = neuron.run(kernel, inputs, lanes=lanes)
            else:
                results = jax.tree.leaves(eqn.primitive.bind(*inputs, **eqn.params))
            values.update(zip(eqn.outvars, results, strict=True))
        return [values[x] for x in closed.jaxpr.outvars]

    closed = jax.make_jaxpr(fun)(*args)
    return jax.jit(evaluate)(*args)


def assert_gives(double, fun, args, *expected):
    results = through_neuron(fun, *args)
    assert double.calls
    for result, wanted in zip(results, expected, strict=True):
        np.testing.assert_array_equal(result, wanted, strict=True)


def stored(tile, name="result"):
    out = nl.ndarray(tile.shape, tile.dtype, nl.shared_hbm, name)
    nisa.dma_copy(out, tile)
    return out


def row_sum(x, count):
    total, trips = nl.zeros((1, 8), nl.float32, name="total"), nisa.register_alloc()
    nisa.register_load(trips, nl.load(count))
    for i in nl.dynamic_range(trips):
        nisa.tensor_tensor(total, total, nl.load(x[nl.ds(i, 1)]), nl.add, name="add")
    return stored(total)


def test_each_lane_has_its_own_trip_count(double):
    counts = np.array([0, 4, 2], np.int32).reshape(3, 1, 1)
    fun = jax.vmap(jax.vmap(jax_nki.kernel(row_sum), (None, 0)), (0, None))
    sums = [[x[:n].sum(0, keepdims=True) for n in counts.flat] for x in X[0]]
    assert_gives(double, fun, (X[0], counts), np.array(sums))


def test_views_of_a_lane(double):
    def views(x, rows):
        out = nl.ndarray((2, 4, 4), nl.float32, nl.shared_hbm)
        index = nl.load(rows)
        nl.store(out[0], nl.load(x[:, 1::2]))
        nl.store(out[1].permute((1, 0)), nl.load(x.vector_select(0, index)[:, 4:]))
        thirds = x.reshape((32,))[1::3][nl.ds(index[0, 0], 2)]
        halves = x.view(nl.uint16)[:, nl.ds(index[1, 0], 5)]
        copies = [nl.ndarray(each.shape, each.dtype, nl.shared_hbm) for each in (thirds, halves)]
        nisa.dma_copy(copies[0], thirds)
        nisa.dma_copy(copies[1], halves)
        return out, *copies

    rows = np.array([[3], [1], [0], [3]], np.int32)
    assert_gives(
        double,
        jax.vmap(jax.vmap(jax_nki.kernel(views), (0, None)), (0, None)),
        (X, rows),
        np.stack([X[..., 1::2], X[:, :, rows[:, 0], 4:].swapaxes(2, 3)], axis=2),
        X.reshape(2, 3, 32)[..., 1::3][..., 3:5],
        X.view(np.uint16)[..., 1:6],
    )


@pytest.mark.parametrize("lnc", [1, 2])
def test_a_skipped_index_does_not_reach_the_next_lane(double, lnc):
    def skipping(x, y, row):
        index, tile = nl.load(row), nl.zeros((1, 8), nl.float32)
        out = stored(nl.zeros((4, 8), nl.float32))
        copy = functools.partial(nisa.dma_copy, oob_mode=nisa.oob_mode.skip)
        copy(tile, x.ap([[8, 1], [1, 8]], scalar_offset=index))
        for target in (out, y):
            copy(target.ap([[8, 1], [1, 8]], scalar_offset=index), nl.ones((1, 8), nl.float32))
        return stored(tile, "read"), out, y

    rows = np.array([5, 2, -1], np.int32).reshape(3, 1, 1)
    read, marked, changed = np.zeros((3, 1, 8), np.float32), np.zeros_like(X[0]), X[1].copy()
    read[1], marked[1, 2], changed[1, 2] = X[0, 1, 2], 1, 1
    fun = jax.vmap(jax_nki.kernel(skipping, lnc=lnc))
    assert_gives(double, fun, (X[0], X[1], rows), read, marked, changed)


def test_two_cores_share_a_batched_output(double):
    def swap_halves(x):
        core = nl.program_id(0)
        out = nl.ndarray((4, 8), nl.float32, nl.shared_hbm)
        nl.store(out[nl.ds(2 * core, 2)], nl.load(x[nl.ds(2 - 2 * core, 2)]))
        return out

    fun = jax.vmap(jax_nki.kernel(swap_halves, lnc=2))
    assert_gives(double, fun, (X[0],), np.roll(X[0], 2, axis=1))


@pytest.mark.parametrize("batched", [False, True])
def test_results_that_the_bridge_is_not_asked_for(double, batched):
    def odd(x, scratch, passed):
        nl.store(scratch, nl.add(nl.load(x), nl.load(nl.shared_constant(X[1, 2]))))
        out = stored(nl.load(scratch))
        return out.reshape((32,)), out, out.view(nl.uint8), passed.reshape((8, 4))

    kernel = jax_nki.kernel(odd)
    x, scratch = (X[0], X[1]) if batched else (X[0, 0], X[1, 0])
    total, lead = x + X[1, 2], x.shape[:-2]
    assert_gives(
        double,
        jax.vmap(kernel, (0, 0, None)) if batched else kernel,
        (x, scratch, X[1, 1]),
        total.reshape(*lead, 32),
        total,
        total.view(np.uint8),
        np.broadcast_to(X[1, 1].reshape(8, 4), (*lead, 8, 4)),
    )
    assert len(double.calls[0].program.outputs) == 2


def test_lanes_that_are_no_whole_number_of_a_wider_dtype(double):
    def first_word(x):
        return stored(nl.load(x.ap([[1, 1], [1, 1]], dtype=nl.int32)))

    x = np.arange(18, dtype=np.uint8).reshape(3, 1, 6)
    fun = jax.vmap(jax_nki.kernel(first_word))
    assert_gives(double, fun, (x,), x[..., :4].copy().view(np.int32))


def test_a_kernel_without_tensor_arguments(double):
    def sevens():
        return stored(nl.full((2, 2), 7, nl.int32))

    assert_gives(double, jax_nki.kernel(sevens), (), np.full((2, 2), 7, np.int32))


def test_lanes_of_a_kernel_with_out_shape(double):
    def difference(x, y):
        return stored(nl.subtract(nl.load(x), nl.load(y)))

    kernel = jax_nki.kernel(difference, out_shape=jax.ShapeDtypeStruct((4, 8), jnp.float32))
    fun = jax.vmap(jax.vmap(kernel, (0, 0)), (0, None))
    assert_gives(double, fun, (X, X[1]), X - X[1])


def test_a_batched_print_stands_alone():
    def body(x, shared):
        return [x.reshape((32,)), shared, stored(nl.load(x)).view(nl.uint16)]

    program = record("alone", body, [((4, 8), nl.float32)] * 2, Target(CHIPS["trn2"], 1))
    module = {}
    exec(print_program(program, Lanes((3,), ((True,), (False,)))), module)
    flat, repeated, halves = jax_nki.kernel(module["alone"])(X[0], X[1, 0])
    np.testing.assert_array_equal(flat, X[0].reshape(3, 32), strict=True)
    np.testing.assert_array_equal(repeated, np.stack([X[1, 0]] * 3), strict=True)
    np.testing.assert_array_equal(halves, X[0].view(np.uint16), strict=True)
