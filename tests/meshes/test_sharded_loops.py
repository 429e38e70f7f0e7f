"""Loops and branches whose operands an explicit mesh has split."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from mesh_support import assert_like, collectives, explicit, normal, simulated
from neuron_double import assert_neuron_accepts, installed, kernel_calls, lower_for_neuron
from support import close, marked_line

import jax_nki
from jax_nki import KernelError, KernelWarning, cond, fori_loop, on_chip, while_loop

pytestmark = pytest.mark.usefixtures("numpy_promotion")

IDS = np.int32([15, 0, 4, 4, 9, 3, 12, 7])
WILD = np.int32([-20, 16, 4, 99, -1, 3, 12, 7])
BOTH = P("d", "t")


def product(a, b, *spec):
    return jnp.dot(a, b, out_sharding=P(*spec))


# Each takes `x[8@d, 16@t]` and `w[16@t, 16]`. Those in the first table move no data.
LOCAL = {
    "elementwise": lambda x, w: jnp.tanh(x) * jnp.arange(16) + jnp.arange(8.0)[:, None],
    "reshape": lambda x, w: x.reshape(8, 8, 2).T[::-1].cumsum(0).reshape(2, 8, 2, 4),
    "stack": lambda x, w: jnp.sort(jnp.stack([x, -x, x * x], 1), 1)[:, 1],
    "random": lambda x, w: x + jax.random.normal(jax.random.key(1), x.shape),
    "random parts": lambda x, w: jax.random.uniform(jax.random.key(1), (8, 16), out_sharding=BOTH),
    "complex": lambda x, w: jnp.abs(lax.complex(x, x * x) ** 2),
    "fourier": lambda x, w: jnp.abs(jnp.fft.fft(w)),
    "special": lambda x, w: jax_nki.on_chip(lax.lgamma)(1 + x * x),
    "a row for each lane": lambda x, w: jax.vmap(
        lambda cache, i: lax.dynamic_update_index_in_dim(cache, 2 * cache[i], 1 - i, 0)
    )(jnp.stack([x, -x], 1), jax.reshard(IDS % 2, P("d"))),
    "axes parted": lambda x, w: jax.reshard(w, P(("t", "d"))).reshape(4, 4, 16),
    "split further": lambda x, w: jax.reshard(w, P("t", "d")),
    "iota": lambda x, w: lax.broadcasted_iota("float32", x.shape, 1, out_sharding=BOTH),
    "scatter": lambda x, w: w.at[IDS].add(jnp.arange(16.0), out_sharding=P("t")),
    "scatter, dropping": lambda x, w: w.at[WILD].set(7.0, mode="drop", out_sharding=P("t")),
    "scatter, clipping": lambda x, w: w.at[WILD].add(3.0, mode="clip", out_sharding=P("t")),
    "scan": lambda x, w: lax.scan(lambda c, y: (c * y, c), x, jnp.stack([x] * 20) / 2)[1],
    "tiles": lambda x, w: jax_nki.load_tile(w, (0, 14), (16, 4)),
}
COMMUNICATING = {
    "all-reduce": lambda x, w: product(x, w, "d"),
    "reduce-scatter": lambda x, w: product(x, w, "d", "t"),
    "result gathered": lambda x, w: product(x, w),
    "weights gathered": lambda x, w: product(jax.reshard(x, P("d")), jax.reshard(w, P("d")), "d"),
    "unreduced": lambda x, w: jax.reshard(
        jnp.dot(x, w, out_sharding=P("d", unreduced={"t"})), BOTH
    ),
    "integers": lambda x, w: product(*((y * 3e4).astype("int32") for y in (x, w)), "d"),
    "all-to-all": lambda x, w: jax.reshard(w, P(None, "t")),
    "swapped axes": lambda x, w: jax.reshard(x, P("t", "d")),
    "joined axes": lambda x, w: jax.reshard(jax.reshard(x, P(("d", "t"))), P(None, ("t", "d"))),
    "flattened": lambda x, w: lax.reshape(x, (128,), out_sharding=P("d")),
    "softmax": lambda x, w: (jax.nn.softmax(x), x.mean(), x.min(0)),
    "other reductions": lambda x, w: (x.prod(1), (x > -2).all(1), (x > 2).any(0)),
    "eigenvalues": lambda x, w: jax.vmap(jnp.linalg.eigvalsh)((w * w).reshape(16, 4, 4)),
    "ties": lambda x, w: (jnp.round(x).argmax(1), jnp.round(x).argmin(0)),
    "NaN": lambda x, w: jnp.where(x > 1, jnp.nan, x).argmin(1),
    "sampling": lambda x, w: (x + jax.random.gumbel(jax.random.key(2), x.shape)).argmax(1),
    "embedding": lambda x, w: w.at[jax.reshard(IDS, P("d"))].get(out_sharding=P("d")),
    "embedding, filling": lambda x, w: w.at[WILD].get(mode="fill", fill_value=5, out_sharding=P()),
    "embedding, clipping": lambda x, w: (w > 0).at[WILD].get(mode="clip", out_sharding=P()),
    "one of each row": lambda x, w: x.at[np.arange(8), IDS].get(out_sharding=P("d")),
    "embedding's gradient": lambda x, w: jax.grad(
        lambda w: (w.at[jax.reshard(IDS, P("d"))].get(out_sharding=BOTH) * x).sum()
    )(w),
    "experts": lambda x, w: jax_nki.ragged_dot(
        jax.reshard(x, P("d"))[:, :4], w.reshape(4, 4, 16), [1, 0, 4, 2]
    ),
    "nested": lambda x, w: lax.while_loop(
        lambda y: jnp.abs(y).max() > 0.5,
        lambda y: lax.cond(y.sum() > 0, lambda: y / 2, lambda: product(y, w, "d", "t") / 20),
        x,
    ),
}


@pytest.mark.parametrize("name", LOCAL | COMMUNICATING)
def test_a_body_gives_what_lax_gives(name):
    body, lnc = (LOCAL | COMMUNICATING)[name], 1 + len(name) % 2

    def twice(loop, x, w, n):
        def step(_, carry):
            return -carry[0], body(carry[0], w)

        return loop(0, n, step, (x, jax.tree.map(jnp.zeros_like, body(x, w))))[1]

    with explicit(d=2, t=4):
        args = normal(8, 16, spec=("d", "t")), normal(16, 16, spec=("t",)), 2
        expected = jax.jit(lambda x, w, _: body(-x, w))(*args)
        with simulated(lnc):
            report = jax_nki.profile(jax.jit(lambda *xs: twice(fori_loop, *xs)), *args)
    assert_like(report.result, expected, 1e-4)
    assert (report.ring_bytes == 0) == (name in LOCAL)


def test_a_sum_of_16_bit_floats_is_rounded_once():
    def sums(x, w):
        return cond(True, *[lambda: (product(x, w, "d"), lax.reduce_sum(x, [1]))] * 2)

    with explicit(d=2, t=4), simulated():
        arrays = normal(8, 16, spec=("d", "t")), normal(16, 16, spec=("t",))
        x, w = (jnp.round(30 * each).astype("bfloat16") for each in arrays)
        found = jax.jit(sums)(x, w)
    x, w = np.float32(x), np.float32(w)
    close(found, [each.astype(jnp.bfloat16) for each in (x @ w, x.sum(1))], 0)


def test_top_k_of_a_split_dimension():
    def largest(x):
        on_auto_axes = jax.sharding.auto_axes(lambda x: lax.top_k(x, 6), out_sharding=P("d"))
        return cond(True, on_auto_axes, on_auto_axes, x)

    with explicit(d=2, t=4), simulated():
        x = jnp.round(normal(8, 16, spec=("d", "t")))
        close(jax.jit(largest)(x), lax.top_k(np.asarray(x), 6), 0)


def mlp_loss(w, x):
    return ((product(jax.nn.gelu(x @ w[0]), w[1], "d") - x) ** 2).mean()


def train(w, x, n):
    def step(_, w):
        return jax.tree.map(lambda p, g: p - 0.1 * g, w, jax.grad(mlp_loss)(w, x))

    return lax.fori_loop(0, n, step, w)


def mlp_arguments():
    return (normal(8, 16, spec=(None, "t")), normal(16, 8, spec=("t",))), normal(4, 8, spec=("d",))


def test_tensor_parallel_training_takes_one_all_reduce_a_step(form):
    with explicit(d=1, t=4):
        args = *mlp_arguments(), 3
        assert_like(jax.jit(on_chip(train))(*args), jax.jit(train)(*args), 1e-4)
        # A ring all-reduce of 4x8 floats on 4 devices has each send 3/4 of them twice.
        assert jax_nki.profile(jax.jit(on_chip(train)), *args).ring_bytes == 3 * (2 * 3 * 8 * 4)


def test_on_neuron_it_is_one_kernel():
    with explicit(d=2, t=4), installed(chip="trn3", lnc=2):
        text = lower_for_neuron(on_chip(train), *mlp_arguments(), 3)
    assert_neuron_accepts(text)
    assert len(kernel_calls(text)) == 1 and "all_" not in text


@pytest.mark.parametrize("form", ["reference", "lnc2"], indirect=True)
def test_derivatives(form):
    @jax.custom_vjp
    def doubled_gradient(h):
        return h

    doubled_gradient.defvjp(lambda h: (h, None), lambda _, g: (2 * g,))

    def layer(w, h):
        h = product(jnp.tanh(h @ w[0]), w[1], "d") / 4
        return lax.cond(h.sum() > 0, jnp.sin, jnp.cos, h)

    def ours(w, x, n, wrap):
        return fori_loop(0, n, lambda _, h: wrap(on_chip(layer)(w, h)), x, max_steps=4).sum()

    def plain(w, x, _, wrap):
        return wrap(layer(w, wrap(layer(w, x)))).sum()

    def derivatives(function, w, x, n):
        gradient = jax.grad(function, (0, 1))(w, x, n, doubled_gradient)
        slope = jax.grad(lambda x: function(w, x, n, lambda h: h))
        return gradient, jax.jvp(slope, (x,), (x,))

    with explicit(d=2, t=4):
        run = jax.jit(derivatives, static_argnums=0)
        assert_like(run(ours, *mlp_arguments(), 2), run(plain, *mlp_arguments(), 2), 1e-3)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_replicated_weights_gradient_is_summed_once(dtype):
    def gradient(loop):
        def loss(w, h, n):
            return loop(0, n, lambda _, h: jnp.tanh(h @ w) + h @ w.T / 2, h).sum(dtype="float32")

        return jax.jit(jax.grad(loss), static_argnums=2)

    with explicit(d=4), simulated():
        args = normal(8, 8, dtype=dtype) / 4, normal(8, 8, spec=("d",), dtype=dtype)
        report = jax_nki.profile(lambda *xs: gradient(fori_loop)(*xs, 3), *args)
        expected = gradient(lax.fori_loop)(*(x.astype("float32") for x in args), 3)
    allowed = 8 * jnp.finfo(dtype).eps * np.abs(expected).max()  # A rounding for each term.
    np.testing.assert_allclose(np.float32(report.result), expected, 0, float(allowed))
    assert 0 < report.ring_bytes <= 2 * 3 * 64  # One all-reduce of 64 float32s.


def test_sums_that_a_loop_reads_or_mixes_are_completed_in_each_step(form):
    def run(loop, x):
        def step(carry):
            plain, tested, read, mixed = carry
            both = mixed + x.sum((0, 1)) + jax.reshard(x, P("d")).sum((0, 1))
            return plain + x.sum(0), tested + (x * x).sum(), read + x.sum() * read / 99, both

        start = x.sum(0), jnp.float32(1), jnp.float32(2), jnp.float32(3)
        return loop(lambda carry: carry[1] < 300, step, start)

    with explicit(d=2, t=4):
        x = normal(8, 16, spec=("d", "t"))
        assert_like(
            *(jax.jit(run, static_argnums=0)(f, x) for f in (while_loop, lax.while_loop)), 1e-4
        )


def test_under_x64_an_index_fits_but_a_sum_is_refused():
    with explicit(t=4), simulated(), jax.enable_x64():
        x = normal(2, 8, spec=(None, "t"))
        found = cond(True, *[lambda: x.argmax(1).astype("float32")] * 2)
        assert found.tolist() == np.asarray(x).argmax(1).tolist()
        with pytest.raises(KernelError, match="sum for the chip: its int64 result spans devices"):
            cond(True, *[lambda: (x > 0).sum().astype("float32")] * 2)


def halve(x, w):
    return while_loop(lambda c: c @ c > 1, lambda c: c * w, x, max_steps=8)


def power(x, w):
    return fori_loop(0, (x > 0).sum(), lambda _, c: c * w + x, w, max_steps=4)


def shared_count(x, w):
    return fori_loop(0, (w > 0).sum(), lambda _, c: halve(c + x, w), w, max_steps=4)


def branch(x, w):
    return cond(x[0] > 0, lambda: halve(x, w), lambda: w) * cond(x[1] > 0, lambda: 2.0, lambda: 3.0)


@pytest.mark.parametrize("lane", [halve, power, shared_count, branch])
@pytest.mark.parametrize("form", ["reference", "lnc1"], indirect=True)
def test_each_device_runs_its_own_lanes(form, lane):
    mapped = jax.vmap(lane, (0, None))
    gradient = jax.jit(jax.grad(lambda x, w: jnp.sin(mapped(x, w)).sum(), (0, 1)))
    x, w = np.random.default_rng(0).normal(size=(8, 4)).astype("f") * 3, np.full(4, 0.5, "f")
    with jax.disable_jit():  # The loops are Python's.
        expected = np.stack([lane(each, w) for each in x])
        by_lane = [jax.grad(lambda *xs: jnp.sin(lane(*xs)).sum(), (0, 1))(each, w) for each in x]
    with explicit(d=4):
        split = jax.device_put(x, P("d"))
        assert_like(jax.jit(mapped)(split, w), jax.device_put(expected, P("d")))
        dx, dw = np.stack([each for each, _ in by_lane]), sum(each for _, each in by_lane)
        assert_like(gradient(split, w), jax.device_put((dx, dw), (P("d"), P())), 1e-4)
        assert form == "reference" or not collectives(mapped, split, w)


@pytest.mark.parametrize("of_lanes", [None, "d"])
def test_lanes_whose_bodies_communicate(form, of_lanes):
    def lane(h, w):
        return lax.while_loop(lambda h: (h * h).sum() > 1, lambda h: product(h, w, "t") / 9, h)

    with explicit(d=2, t=4):
        scales = np.float32([[0], [1], [300], [9]])
        args = (
            normal(4, 16, spec=(of_lanes, "t")) * scales,
            normal(16, 16, spec=("t",)),
        )
        found = jax.jit(jax.vmap(on_chip(lane), (0, None)))(*args)
        assert_like(found, jax.jit(jax.vmap(lane, (0, None)))(*args), 1e-4)


@pytest.mark.parametrize("form", ["lnc1"], indirect=True)  # JAX cannot lower this psum itself.
def test_lanes_that_sum_across_devices_stop_together(form):
    def lane(x):
        return while_loop(lambda c: c < 50, lambda c: c + lax.psum(c, "i"), x)

    x = np.float32([1, 2, 40, 60])
    expected = x
    while (expected < 50).any():
        expected = np.where(expected < 50, expected + expected.sum(), expected)
    with explicit(d=4):
        close(jax.jit(jax.vmap(lane, axis_name="i"))(jax.device_put(x, P("d"))), expected)


def test_eager_calls_and_no_mesh_in_force(form):
    with explicit(t=4):
        x = normal(8, 4, spec=("t",))
    found = fori_loop(0, 3, lambda _, total: total + x / x.sum(), np.zeros((8, 4), np.float32))
    assert_like(found, 3 * x / x.sum())
    assert_like(jax_nki.switch(1, [jnp.sin, lambda x: x - x.max()], x), x - x.max())


def test_a_loop_inside_a_partly_manual_map(form):
    def local(x):
        return fori_loop(0, 2, lambda _, y: y / lax.psum(jnp.abs(y).sum(), "d") + y.max(), x)

    with explicit(d=2, t=4):
        x = normal(4, 8, spec=("d", "t"))
        found = jax.jit(jax.shard_map(local, out_specs=P("d"), axis_names={"d"}))(x)
        y = np.asarray(x).reshape(2, 2, 8)
        for _ in range(2):
            y = y / np.abs(y).sum() + y.max((1, 2), keepdims=True)
        assert_like(found, jax.device_put(y.reshape(4, 8), BOTH))


def test_sharded_keys_and_constants(form):
    with explicit(t=4):
        keys, table = (
            jax.device_put(jax.random.split(jax.random.key(0), 4), P("t")),
            normal(4, spec=("t",)),
        )

        @jax.jit
        def step(_, carry):
            pairs = jax.vmap(jax.random.split)(carry[0])
            return pairs[:, 0], carry[1] + jax.vmap(jax.random.normal)(pairs[:, 1]) * table

        found, expected = (loop(0, 2, step, (keys, table)) for loop in (fori_loop, lax.fori_loop))
        assert_like(found[1], expected[1])
        assert found[0].sharding.spec == P("t") and (found[0] == expected[0]).all()


def test_what_cannot_be_partitioned_is_refused_by_its_line():
    def body(_, x):
        x = jnp.tanh(x)
        return jnp.concatenate([x[4:], x[:4]])  # here

    message = rf"{marked_line(body)}.* dimension 0 of float32\[8,2\].* \['t'\]; gather it first"
    with explicit(t=4):
        x = normal(8, 2, spec=("t",))
        with simulated(), pytest.raises(KernelError, match=message):
            fori_loop(0, 2, body, x)
        with pytest.warns(KernelWarning, match="runs here, but not on the chip.* dimension 0 of"):
            assert_like(fori_loop(0, 2, body, x), jnp.tanh(jnp.tanh(x)))


def test_a_carry_keeps_its_sharding_and_is_not_left_unreduced():
    with explicit(t=4):
        x = normal(8, 4, spec=("t",))
        with pytest.raises(
            TypeError, match=r"is float32\[8@t, 4\], .* float32\[8, 4\]; .*shardings"
        ):
            fori_loop(0, 2, lambda _, x: jax.reshard(x, P()), x)
        with pytest.raises(TypeError, match="shardings"):
            cond(True, lambda: x, lambda: jax.reshard(x, P()))

        def accumulate(x):
            term = jnp.dot(x.T, x, out_sharding=P(unreduced={"t"}))
            return fori_loop(0, 2, lambda _, total: total + term, term)

        with pytest.raises(ValueError, match="an unreduced sum; complete that"):
            jax.jit(accumulate)(x)


def test_a_reduced_operand_has_a_value_but_no_gradient(form):
    def scaled(w, x):
        return fori_loop(0, 2, lambda _, y: y @ w, x).sum()

    with explicit(d=4):
        w, x = jax.reshard(normal(4, 4), P(reduced={"d"})), normal(8, 4, spec=("d",))
        close(jax.jit(scaled)(w, x), (np.asarray(x) @ np.asarray(w) @ np.asarray(w)).sum(), 1e-4)
        with pytest.raises(ValueError, match="unreduced gradient; leave out reduced="):
            jax.jit(jax.grad(scaled))(w, x)
