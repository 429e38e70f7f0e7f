"""Derivatives through memory, loops, two cores and ranks, and under JAX's transformations."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from derivative_support import assert_close, assert_derivatives, normal, stored, tile
from jax import lax
from neuron_double import CUSTOM_CALL, assert_neuron_accepts, installed, lower_for_neuron

import jax_nki
import nki.collectives as ncc
import nki.isa as nisa
import nki.language as nl
from jax_nki import KernelError

X, W = normal(32, 24), normal(32, 24, seed=1)
SKIP = nisa.oob_mode.skip
both_degrees = pytest.mark.parametrize("lnc", [1, 2])


def count(n):
    return np.full((1, 1), n, np.int32)


def gated(x, w):
    return stored(nl.multiply(nl.tanh(nl.load(x)), nl.load(w)))


def gated_maths(x, w):
    return jnp.tanh(x) * w


@both_degrees
@pytest.mark.parametrize("skips", [False, True])
def test_gathers_and_scatters_with_repeated_rows(lnc, skips):
    rows = np.random.default_rng(0).integers(0, 12 + 4 * skips, (2, 32, 1)).astype(np.int32)
    options = {"oob_mode": SKIP} if skips else {}

    def kernel(table, base, x, rows):
        picked, out = nl.square(nl.load(x)), nl.ndarray(base.shape, base.dtype, nl.shared_hbm)
        nisa.dma_copy(picked, table.vector_select(0, nl.load(rows[0])), **options)
        if nl.program_id(0) == 0:
            nisa.dma_copy(out, base)
            nisa.dma_copy(out.vector_select(0, nl.load(rows[1])), nl.exp(picked), **options)
        return out

    def maths(table, base, x, _):
        picked = jnp.where(rows[0] < 12, table[np.minimum(rows[0, :, 0], 11)], x * x)
        for i, row in enumerate(rows[1, :, 0]):
            base = base.at[row].set(jnp.exp(picked[i]), mode="drop")
        return base

    op = jax_nki.kernel(kernel, lnc=lnc)
    assert_derivatives(op, maths, normal(12, 24), normal(12, 24, seed=3), X, rows)


def test_rows_added_in_place_and_rows_that_overlap():
    rows = np.random.default_rng(0).permutation(40)[:32, None].astype(np.int32)

    @jax_nki.kernel
    def kernel(table, line, rows):
        index, windows = nl.load(rows), tile(32, 24)
        nisa.dma_copy(windows, line.ap([[1, 32], [1, 24]], vector_offset=index))
        target = table.vector_select(0, index)
        nisa.dma_compute(target, [target, nl.square(windows)], nl.add)
        return table

    def maths(table, line, _):
        return table.at[rows[:, 0]].add(line[rows + np.arange(24), 0] ** 2)

    assert_derivatives(kernel, maths, normal(40, 24), normal(64, 1), rows)


@pytest.mark.parametrize(
    "pattern", [[[1, 16], [1, 9]], [[0, 16], [2, 9]], [[3, 16], [0, 4], [5, 3]], [[4, 16], [2, 9]]]
)
def test_views_that_reach_an_element_twice(pattern):
    strides, shape = zip(*pattern, strict=True)
    places = np.tensordot(strides, np.indices(shape), 1)

    @jax_nki.kernel
    def kernel(x):
        out = nl.ndarray(x.shape, x.dtype, nl.shared_hbm)
        nisa.dma_copy(out, x)
        nisa.dma_copy(out.ap(pattern, 1), nl.sin(nl.load(x.ap(pattern))))
        return out

    last = {place: place for place in places.ravel()}
    reached = np.array(list(last))
    assert_derivatives(kernel, lambda x: x.at[reached + 1].set(jnp.sin(x[reached])), normal(90))


def test_copies_that_change_the_shape():
    @jax_nki.kernel
    def kernel(x, at):
        row, total = tile(1, 32), tile(4, 8)
        nisa.dma_copy(row, x[nl.ds(nisa.scalar_load(nl.load(at)), 32)])
        nisa.dma_compute(total, [x[:32], nl.exp(row)], nl.add)
        return stored(nl.square(total))

    def maths(x, _):
        return (x[:32] + jnp.exp(x[5:37])).reshape(4, 8) ** 2

    assert_derivatives(kernel, maths, normal(40, 1), count(5))


@both_degrees
@pytest.mark.parametrize("version", ["0.7", "0.8"])
def test_on_neuron_each_pass_is_one_kernel(lnc, version):
    @jax_nki.kernel(max_steps=4)
    def kernel(x, n):
        state, trips = nl.load(x), nisa.register_alloc()
        nisa.register_load(trips, nl.load(n))
        nl.fori_loop(0, trips, lambda _: nisa.activation(state, nl.tanh, state))
        return stored(state)

    step = jax.value_and_grad(lambda x, n: kernel(x, n).sum())
    with installed() as double, jax_nki.target("trn2", lnc=lnc, nki_version=version):
        text = lower_for_neuron(step, X, count(2))
        assert not double.calls[-1].program.needs_nki_08 or version == "0.8"
    assert_neuron_accepts(text)
    assert text.count(CUSTOM_CALL) == 2


def test_writes_in_place_through_overlapping_views():
    @jax_nki.kernel
    def kernel(x, w):
        t = nl.load(x)
        nisa.tensor_tensor(t[:, 1:], t[:, :-1], t[:, 1:], nl.multiply)
        nisa.tensor_copy(t[:, 4:], t[:, :-4])
        nisa.memset(t[:, 6:8], 2.0)
        nisa.tensor_scalar(t, t, nl.multiply, t[:, 2:3])
        nl.store(w[:16], t[:16])
        return w, stored(nl.exp(nl.load(w))), w

    def maths(x, w):
        t = x.at[:, 1:].multiply(x[:, :-1])
        t = t.at[:, 4:].set(t[:, :-4]).at[:, 6:8].set(2)
        w = w.at[:16].set((t * t[:, 2:3])[:16])
        return w, jnp.exp(w), w

    assert_derivatives(kernel, maths, X / 2, W)


@both_degrees
@pytest.mark.parametrize("space", [nl.sbuf, nl.private_hbm, nl.shared_hbm])
def test_padding_that_nothing_wrote_does_not_reach_a_gradient(space, lnc):
    @jax_nki.kernel(lnc=lnc)
    def kernel(x, w):
        nisa.dma_copy((scratch := tile(32, 64, buffer=space))[:, :24], x)
        padded = scratch if space is nl.sbuf else nl.load(scratch)
        return stored(nl.copy(nl.matmul(nl.load(w), nl.tanh(padded), transpose_x=True))[:, :24])

    assert_derivatives(kernel, lambda x, w: w.T @ jnp.tanh(x), X, W)


def recurrent(x, w, n):
    state, weights, steps = (
        nl.load(x),
        nl.load(w),
        nl.ndarray((6, *x.shape), x.dtype, nl.shared_hbm),
    )
    for i in range(6):
        nl.store(steps[i], state) if nl.program_id(0) == 0 else None
    if nl.num_programs() > 1:
        nisa.core_barrier(steps, (0, 1))
    for i in nl.dynamic_range(nisa.scalar_load(nl.load(n))):
        nisa.activation(state, nl.tanh, nl.multiply(state, weights))
        nl.if_else(
            i < 2,
            lambda: nisa.tensor_tensor(state, state, weights, nl.add),
            lambda: nisa.activation(state, nl.square, state),
        )
        nl.store(steps[i], state)
    return steps


def recurrent_maths(x, w, n):
    steps = [x] * 6
    for i in range(n.item()):
        x = jnp.tanh(x * w)
        steps[i] = x = x + w if i < 2 else x * x
    return jnp.stack(steps)


@both_degrees
@pytest.mark.parametrize("trips", [0, 1, 5])
def test_a_loop_with_a_branch(lnc, trips):
    op = jax_nki.kernel(recurrent, lnc=lnc, max_steps=5)
    assert_derivatives(op, recurrent_maths, X, W, count(trips))


@pytest.mark.filterwarnings("ignore:.*dynamic loop is inside")
def test_a_while_loop_around_a_loop():
    @jax_nki.kernel(max_steps=4)
    def kernel(x, w, n):
        state, left = nl.load(x), nl.load(n)

        def body(remaining):
            def step(i):
                nisa.tensor_scalar(state, nl.sin(state), nl.multiply, weights[:, nl.ds(i, 1)])

            weights = nl.multiply(nl.load(w), state)
            nl.fori_loop(0, remaining, step)
            return remaining - 1

        nl.while_loop(nisa.scalar_load(left), body)
        return stored(state)

    def maths(x, w, n):
        for remaining in range(n.item(), 0, -1):
            weights = w * x
            for i in range(remaining):
                x = jnp.sin(x) * weights[:, i : i + 1]
        return x

    assert_derivatives(kernel, maths, X, W, count(3), prints=False)


def test_max_steps_bounds_only_reverse_mode():
    def gradient(op, n):
        return jax.grad(lambda x: op(x, W, n).sum())(X)

    unbounded, bounded = jax_nki.kernel(recurrent), jax_nki.kernel(recurrent, max_steps=3)
    found, expected = (
        jax.jvp(lambda x, f=f: f(x, W, count(4)), (X,), (W,)) for f in (unbounded, recurrent_maths)
    )
    assert_close(found, expected, 1e-5)
    with pytest.raises(KernelError, match=r"test_whole_kernels.py:\d+: .* pass max_steps="):
        gradient(unbounded, count(2))
    lanes = jax.vmap(functools.partial(gradient, bounded))(np.stack([count(3), count(4)]))
    assert_close(lanes[0], gradient(recurrent_maths, count(3)), 1e-5)
    assert np.isnan(lanes[1]).all()
    with pytest.raises(ValueError, match="max_steps is -1"):
        jax_nki.kernel(recurrent, max_steps=-1)


@pytest.mark.parametrize("meeting", ["barrier", "sendrecv"])
def test_cores_that_swap_through_hbm(meeting):
    @jax_nki.kernel(lnc=2)
    def kernel(x):
        core, other = nl.program_id(0), 1 - nl.program_id(0)
        scratch, out = (nl.ndarray(x.shape, x.dtype, nl.shared_hbm) for _ in range(2))
        nl.store(scratch[core], nl.square(nl.load(x[core])))
        if meeting == "barrier":
            nisa.core_barrier(scratch, (0, 1))
        else:
            nisa.sendrecv(nl.zeros((1, 1), nl.int32), tile(1, 1, dtype=nl.int32), other, other, 0)
        nl.store(out[core], nl.sin(nl.load(scratch[other])))
        return out

    assert_derivatives(kernel, lambda x: jnp.sin(x[::-1] ** 2), normal(2, 32, 24))


def test_a_tall_source_added_to_itself():
    @jax_nki.kernel
    def kernel(x):
        nisa.dma_compute(out := nl.ndarray(x.shape, x.dtype, nl.shared_hbm), [x, x], nl.add)
        return out

    assert_derivatives(kernel, lambda x: 2 * x, normal(200, 3, dtype=jnp.bfloat16))


def test_one_instruction_over_most_of_sbuf():
    @jax_nki.kernel
    def kernel(x):
        nisa.activation(data := nl.load(x), nl.tanh, data)
        return stored(data)

    assert_derivatives(kernel, jnp.tanh, normal(128, 33000))


def test_cores_that_share_inputs_scratch_and_tiles():
    @jax_nki.kernel(lnc=2)
    def kernel(x, w):
        core, other = nl.program_id(0), 1 - nl.program_id(0)
        scratch, out = (nl.ndarray(x.shape, x.dtype, nl.shared_hbm) for _ in range(2))
        own, theirs = nl.multiply(nl.load(x[core]), nl.load(w)), tile(32, 24)
        nl.store(scratch[core], nl.tanh(own))
        nisa.core_barrier(scratch, (0, 1))
        nisa.sendrecv(own, theirs, other, other, 0)
        both = nl.multiply(nl.load(scratch[0]), nl.load(scratch[1]))
        nl.store(out[core], nl.multiply(both, theirs))
        return out, stored(both)

    def maths(x, w):
        own = x * w[None]
        both = jnp.tanh(own).prod(0)
        return both[None] * own[::-1], both

    assert_derivatives(kernel, maths, normal(2, 32, 24), W)


@both_degrees
def test_collectives_with_a_replicated_weight(lnc):
    mesh, space = (
        jax.sharding.Mesh(jax.devices()[:4], "x"),
        nl.shared_hbm if lnc == 2 else nl.private_hbm,
    )

    @jax_nki.kernel(lnc=lnc)
    def kernel(x, w, groups):
        group = ncc.ReplicaGroup(groups)
        a, b, c, d = (nl.ndarray(x.shape, x.dtype, space, name=name) for name in "abcd")
        share = nl.ndarray((8, 24), x.dtype, space, name="share")
        nl.store(a, nl.multiply(nl.load(x), nl.load(w)))
        ncc.collective_permute_implicit_reduce([[a]], [[a]], [[b]], group, nl.add)
        ncc.all_reduce([b], [c], group, nl.add)
        nl.store(b, nl.multiply(nl.sin(nl.load(c)), nl.load(a)))
        ncc.collective_permute([b], [d], [(0, 2), (2, 1), (1, 3), (3, 0)])
        ncc.all_to_all([d], [c], group, 0)
        ncc.reduce_scatter([c], [share], group, 0, nl.add)
        ncc.all_gather([share], [d], group, 0)
        return stored(nl.multiply(nl.load(d), nl.load(x)))

    def maths(x, w):
        b = jnp.sin(lax.psum(2 * x * w, "x")) * x * w
        d = lax.ppermute(b, "x", [(0, 2), (2, 1), (1, 3), (3, 0)])
        share = lax.psum_scatter(lax.all_to_all(d, "x", 0, 0, tiled=True), "x", tiled=True)
        return lax.all_gather(share, "x", tiled=True) * x

    sharded = jax.shard_map(mesh=mesh, in_specs=(jax.P("x"), jax.P()), out_specs=jax.P("x"))
    op = sharded(lambda x, w: kernel(x, w, jax_nki.replica_groups("x")))
    assert_derivatives(op, sharded(maths), normal(128, 24), W, prints=False)


TRANSFORMS = {
    "vmap": lambda f: lambda x, w: jax.vmap(f, (0, None))(jnp.stack([x, w]), w),
    "grad in vmap": lambda f: (
        lambda x, w: jax.vmap(jax.grad(lambda w, x: f(x, w).sum()), (None, 0))(
            w, jnp.stack([x, -w])
        )
    ),
    "remat": lambda f: jax.checkpoint(lambda x, w: f(f(x, w), w)),
    "scan": lambda f: lambda x, w: lax.scan(lambda x, _: (f(x, w), None), x, length=3)[0],
    "fori_loop": lambda f: (
        lambda x, w: jax_nki.fori_loop(0, 3, lambda _, x: f(x, w) + 1, x, unroll=1)
    ),
    "cond": lambda f: lambda x, w: jax_nki.cond(x[0, 0] < 9, f, jnp.add, x, w),
    "jvp": lambda f: lambda x, w: jax.jvp(f, (x, w), (w, x))[1],
}


@both_degrees
@pytest.mark.parametrize("name", TRANSFORMS)
def test_under_transformations(name, lnc):
    with jax_nki.target(lnc=lnc):
        functions = map(TRANSFORMS[name], (jax_nki.kernel(gated), gated_maths))
        assert_derivatives(*functions, X, W, prints=False)


def test_second_derivatives_through_a_loop():
    op = jax_nki.kernel(recurrent, max_steps=4)
    functions = (
        lambda x, w, f=f: jax.grad(lambda x: f(x, w, count(3)).sum())(x)
        for f in (op, recurrent_maths)
    )
    assert_derivatives(*functions, X, W, prints=False)


def test_a_gradient_accumulates_in_float32():
    @jax_nki.kernel
    def kernel(x):
        out = nl.ndarray((600, *x.shape), x.dtype, nl.shared_hbm)
        for i in range(600):
            nl.store(out[i], nl.load(x))
        return out

    gradient = jax.grad(lambda x: kernel(x).sum(dtype=jnp.float32))(jnp.ones((1, 4), jnp.bfloat16))
    assert gradient.tolist() == [[600] * 4]  # A sum in bfloat16 would stop at 256.


def test_a_kernel_that_fills_sbuf_and_psum():
    @jax_nki.kernel
    def kernel(x, w):
        data, weights = nl.load(x), nl.load(w)
        out = nl.ndarray(x.shape, x.dtype, nl.shared_hbm)
        for group in range(0, 160, 8):
            sums = [tile(128, 512, buffer=nl.psum) for _ in range(8)]
            for k in range(2):
                for i, total in enumerate(sums):
                    nisa.nc_matmul(total, weights[:, k], data[:, (group + i + k) % 160])
            for i, total in enumerate(sums):
                nl.store(out[:, group + i], nl.tanh(total, x.dtype))
        return out

    def maths(x, w):
        pairs = jnp.stack([x, jnp.roll(x, -1, 1)]).astype(jnp.float32)
        return jnp.tanh(jnp.einsum("pkm,kpin->min", w.astype(jnp.float32), pairs)).astype(x.dtype)

    x, w = normal(128, 160, 512, dtype=jnp.bfloat16), normal(128, 2, 128, dtype=jnp.bfloat16) / 16
    assert_derivatives(kernel, maths, x, w, tolerance=2e-2)


def test_only_what_is_asked_for_is_computed():
    @jax_nki.kernel
    def product(a, b):
        return stored(nl.matmul(nl.load(a), nl.load(b), transpose_x=True))

    a, b = normal(128, 128), normal(128, 512)
    one = jax_nki.profile(product, a, b).macs
    for argnums, count in ((0, 2), (1, 2), ((0, 1), 3)):
        step = jax.value_and_grad(lambda a, b: product(a, b).sum(), argnums)
        assert jax_nki.profile(step, a, b).macs == count * one


def test_what_loads_determine_is_recomputed_and_not_saved():
    @jax_nki.kernel
    def kernel(x):
        out = nl.ndarray(x.shape, x.dtype, nl.shared_hbm)
        for i in range(x.shape[0]):
            nl.store(out[i], nl.sigmoid(nl.exp(nl.tanh(nl.load(x[i])))))
        return out

    x = normal(32, 128, 1024)
    assert_derivatives(kernel, lambda x: jax.nn.sigmoid(jnp.exp(jnp.tanh(x))), x)
    report = jax_nki.profile(lambda x: jax.vjp(kernel, x)[1](x), x)
    assert report.hbm_bytes == (2 + 3) * x.nbytes  # Each pass loads `x`, and nothing is saved.


def shifts_bits(x):
    return stored(nl.right_shift(nl.load(x).view(nl.int32), 1).view(nl.float32))


def converts_bits(x):
    return stored(nl.copy(nl.load(x).view(nl.int32), nl.float32))


def passes_through_a_register(x):
    register, cell = nisa.register_alloc(), tile(1, 1)
    nisa.register_load(register, nl.load(x)[:1, :1])
    nisa.register_store(cell, register)
    return stored(cell)


def draws_without_a_seed(x):
    return stored(nl.dropout(nl.load(x), 0.5))


def quantizes(x):
    data, scales = tile(32, 6, dtype=nl.float8_e4m3fn_x4), tile(32, 6, dtype=nl.uint8)
    nisa.quantize_mx(data, nl.copy(nl.load(x), nl.bfloat16), scales)
    nisa.nc_matmul_mx(product := tile(6, 6, buffer=nl.psum), data, data, scales, scales)
    return stored(product)


@pytest.mark.parametrize(
    "fn", [shifts_bits, converts_bits, passes_through_a_register, draws_without_a_seed, quantizes]
)
def test_no_derivative_is_silently_zero(fn):
    op = jax_nki.kernel(fn)
    for differentiate in (
        lambda: jax.jvp(op, (X,), (X,)),
        lambda: jax.grad(lambda x: op(x).sum())(X),
    ):
        with (
            jax_nki.target("trn3"),
            pytest.raises(KernelError, match=r"whole_kernels.py:\d+: .*reference="),
        ):
            differentiate()


def test_integers_have_no_tangent_and_a_reference_wins():
    def kernel(x):
        t = nl.load(x)
        return stored(nl.subtract(t, nl.copy(t, nl.int32))), stored(
            nl.right_shift(t.view(nl.int32), 3)
        )

    tangents = jax.jvp(jax_nki.kernel(kernel), (X,), (W,))[1]
    assert (tangents[0] == W).all() and tangents[1].dtype == jax.dtypes.float0
    op = jax_nki.kernel(shifts_bits, reference=lambda x: 5 * x)
    assert (jax.grad(lambda x: op(x).sum())(X) == 5).all()
