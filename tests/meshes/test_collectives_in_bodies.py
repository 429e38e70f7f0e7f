"""`shard_map`, `ppermute` and `all_to_all` inside loops, and `lax` control flow around rings."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from mesh_support import assert_like, explicit, normal, simulated
from neuron_double import assert_neuron_accepts, installed, lower_for_neuron
from support import close, marked_line, mesh_of, per_rank

import jax_nki
import nki.collectives as ncc
import nki.language as nl
from jax_nki import KernelError, KernelWarning, fori_loop

RANDOM = np.random.default_rng(0)


def shift(n, by=1):
    return [(i, (i + by) % n) for i in range(n)]


def repeated(step):
    """Two steps, as our loop and as plain code."""
    return lambda x: fori_loop(0, 2, lambda _, y: step(y), x), lambda x: step(step(x))


PERMUTES = {  # The axes of a 2x4 mesh, the pairs, and whether trn2 takes them in one step.
    "forward": ("y", shift(4), True),
    "backward, over two axes": (("x", "y"), shift(8, -1), True),
    "any cycle": ("y", [(0, 2), (2, 1), (1, 3), (3, 0)], True),
    "a swap": ("x", shift(2), True),
    "a pipeline": ("y", shift(4)[:-1], True),
    "standing still": ("y", [(1, 1), (2, 2)], None),
    "two cycles": ("y", shift(4, 2), False),
    "a few": (("x", "y"), [(0, 5), (3, 3), (5, 1)], False),
}


@pytest.mark.parametrize("name", PERMUTES)
def test_ppermute(name):
    axes, pairs, is_direct = PERMUTES[name]
    x = RANDOM.normal(size=(8, 3, 5)).astype(np.float32)
    tree = x, x > 0, (x * 2**28).astype(np.int32), x[:, 0, 0].astype(jnp.bfloat16), x[:, :0]
    ours, plain = (
        per_rank(f, mesh_of(x=2, y=4)) for f in repeated(lambda x: lax.ppermute(x, axes, pairs))
    )
    expected = pytest.warns(KernelWarning, match="gathers instead")
    with simulated(1 + len(name) % 2), expected if is_direct is False else contextlib.nullcontext():
        report = jax_nki.profile(ours, tree)
    close(report.result, plain(tree), 0)
    assert ("collective_permute(" in report.kernels[0].source) == bool(is_direct)


@pytest.mark.parametrize(
    ("chip", "ranks", "is_direct"), [("trn2", 16, True), ("trn2", 32, False), ("trn3", 32, True)]
)
def test_a_permute_on_neuron_joins_only_linked_chips(chip, ranks, is_direct):
    mesh = jax.sharding.AbstractMesh((ranks,), ("x",), (jax.sharding.AxisType.Auto,))
    ours, _ = repeated(lambda x: lax.ppermute(x, "x", shift(ranks)))
    x = jax.ShapeDtypeStruct((ranks, 4), "float32", sharding=jax.NamedSharding(mesh, P("x")))
    warns = contextlib.nullcontext() if is_direct else pytest.warns(KernelWarning, match="31 hops")
    with installed(chip=chip, lnc=2) as double, warns:
        assert_neuron_accepts(lower_for_neuron(per_rank(ours, mesh), x))
    names = {each.spec.name for each in double.calls[0].program.instructions()}
    assert ("collective_permute" in names) == is_direct


@pytest.mark.parametrize(
    ("axes", "shape", "split", "joined", "tiled"),
    [
        ("y", (4, 3), 0, 0, True),
        ("x", (3, 2, 5), 1, 1, False),
        ("y", (2, 3, 8), 2, 0, True),
        (("y", "x"), (16, 3), 0, 1, True),
    ],
)
def test_all_to_all_and_its_gradient(axes, shape, split, joined, tiled):
    def step(x):
        moved = [lax.all_to_all(y, axes, split, joined, tiled=tiled) for y in (x, x > 0)]
        return jnp.where(moved[1], jnp.sin(moved[0]), moved[0]).reshape(shape)

    def with_gradient(function):
        return per_rank(lambda x: (function(x), jax.vjp(function, x)[1](x)), mesh_of(x=2, y=4))

    x, (ours, plain) = RANDOM.normal(size=(8, *shape)).astype(np.float32), repeated(step)
    with simulated(1 + tiled):
        close(with_gradient(ours)(x), with_gradient(plain)(x), 1e-5)


def test_complex_constants_inside_a_map():
    ours, plain = (per_rank(f, mesh_of(x=2)) for f in repeated(lambda x: abs(jnp.fft.fft(x))))
    x = RANDOM.normal(size=(2, 4)).astype(np.float32)
    with simulated():
        close(ours(x), plain(x), 1e-5)


def test_xla_cannot_take_them_over():
    ours, _ = repeated(lambda x: lax.ppermute(x, "x", shift(4)))
    with installed(), jax_nki.target(collectives="xla"), pytest.raises(KernelError, match="XLA"):
        lower_for_neuron(per_rank(ours, mesh_of(x=4)), jnp.ones((4, 2)))


def training(mesh, loop):
    specs = (P(None, "t"), P("t")), P("t")

    @jax.shard_map(mesh=mesh, in_specs=specs, out_specs=P())
    def loss(w, x):
        hidden = jnp.tanh(jax_nki.all_gather_matmul(x, w[0], "t"))
        return lax.psum(((jax_nki.matmul_reduce_scatter(hidden, w[1], "t") - x) ** 2).sum(), "t")

    def train(w, x):
        def step(_, w):
            return jax.tree.map(lambda p, g: p - 0.002 * g, w, jax.grad(loss)(w, x))

        return loop(0, 2, step, w)

    return jax.jit(train)


def test_a_shard_map_in_a_body_keeps_the_weights_split(form):
    mesh = mesh_of(t=4)
    w, x = (RANDOM.normal(size=(2, 8, 8)).astype("f") / 2), RANDOM.normal(size=(4, 8)).astype("f")
    found = training(mesh, fori_loop)((*w,), x)
    close(found, training(mesh, lax.fori_loop)((*w,), x), 1e-4)
    assert [each.addressable_shards[0].data.shape for each in found] == [(8, 2), (2, 8)]

    inside = jax_nki.profile(training(mesh, fori_loop), (*w,), x)
    unrolled = jax_nki.profile(training(mesh, lambda _, __, f, w: f(1, f(0, w))), (*w,), x)
    assert len(inside.kernels) == 1 and inside.ring_bytes <= unrolled.ring_bytes


@pytest.mark.parametrize("form", ["reference", "lnc2"], indirect=True)
def test_derivatives_through_partly_manual_maps_in_a_body(form):
    @jax.shard_map(out_specs=P(None, "t"), axis_names={"t"})
    def step(x):
        moved = lax.ppermute(x, "t", shift(4)) * lax.axis_index("t").astype(x.dtype)
        return fori_loop(0, 2, lambda _, y: jnp.sin(y + moved) - y.mean(), x)

    def derivatives(function):
        loss = lambda x: (function(x) ** 2).sum()  # noqa: E731
        return jax.jit(lambda x: (jax.grad(loss)(x), jax.jvp(function, (x,), (x,))))

    with explicit(d=2, t=4):
        x = normal(4, 8, spec=("d", "t"))
        found = derivatives(repeated(step)[0])(x)

    def plain(x):
        y = x = x.reshape(4, 4, 2)
        for _ in range(2):
            moved = jnp.roll(x, 1, 1) * np.float32([[[0], [1], [2], [3]]])
            y = jnp.sin(y + moved) - y.mean((0, 2), keepdims=True)
        return y.reshape(4, 8)

    expected = derivatives(repeated(plain)[1])(np.asarray(x))
    assert_like(found, jax.device_put(expected, x.sharding), 1e-4)


def test_unreduced_values_pass_into_and_out_of_a_map(form):
    unreduced = P(unreduced={"d"})

    def step(w, x):
        term = jax.shard_map(lambda x: lax.pcast(x.T @ x, "d", to="unreduced"), out_specs=unreduced)
        total = jax.shard_map(lambda y: lax.psum(y, "d"), in_specs=unreduced, out_specs=P())
        return w @ total(term(x)) / 8 + jax.reshard(term(x), P())

    with explicit(d=4):
        w, x = normal(4, 4), normal(8, 4, spec=("d",))
        found = jax.jit(lambda w, x: fori_loop(0, 1, lambda _, w: step(w, x), w))(w, x)
    w, x = np.asarray(w), np.asarray(x)
    close(found, w @ x.T @ x / 8 + x.T @ x, 1e-4)


def test_two_meshes_in_one_body_are_refused():
    def step(x):
        x = jax.shard_map(jnp.sin, mesh=mesh_of(x=8), in_specs=P("x"), out_specs=P("x"))(x)
        return jax.shard_map(jnp.sin, mesh=mesh_of(a=2, b=4), in_specs=P(), out_specs=P())(x)

    with simulated(), pytest.raises(KernelError, match="use one mesh"):
        jax.jit(repeated(step)[0])(np.ones(8, np.float32))


def total(x):
    return jax_nki.ring_all_reduce(x, "y") + 0 * x  # here


@pytest.mark.parametrize("axis", ["x", "y"])
@pytest.mark.parametrize(
    "stranding",
    [
        lambda is_chosen, x: lax.cond(is_chosen, jax.jit(total), lambda x: x, x),
        lambda is_chosen, x: lax.while_loop(lambda y: is_chosen & (y < 2), total, x),
    ],
)
def test_lax_may_not_send_only_some_devices_into_a_ring(axis, stranding):
    function = per_rank(lambda x: stranding(lax.axis_index(axis) == 0, x), mesh_of(x=2, y=4))
    message = rf"varies along the mesh axes \[.*'{axis}'.* collective at {marked_line(total)}"
    with simulated(), pytest.raises(ValueError, match=message):
        function(np.ones(8, np.float32))


@pytest.mark.parametrize(
    "inside",
    [
        lambda x: fori_loop(0, 2, lambda _, y: y + y.sum(), x),
        jax.shard_map(total, out_specs=P(None, "y"), axis_names={"y"}),
    ],
)
def test_nor_into_a_ring_along_an_axis_that_is_not_manual_yet(inside):
    def local(x):
        return lax.cond(lax.axis_index("x") == 0, inside, lambda x: x, x)

    with (
        explicit(x=2, y=4),
        simulated(),
        pytest.raises(ValueError, match=r"lax\.cond at .* varies"),
    ):
        jax.jit(jax.shard_map(local, out_specs=P("x"), axis_names={"x"}))(
            normal(2, 4, spec=("x", "y"))
        )


def test_lax_may_send_all_devices_and_on_chip_may_send_whole_rings():
    def some(x):
        return lax.cond(lax.axis_index("x") == 0, total, lambda x: x, x)

    def every(x):
        return lax.cond(lax.pmax(x, ("x", "y")) > 0, total, lambda x: x, x)

    mesh, ones = mesh_of(x=2, y=4), np.ones(8, np.float32)
    with simulated():
        assert per_rank(jax_nki.on_chip(some), mesh)(ones).tolist() == [4] * 4 + [1] * 4
        assert per_rank(every, mesh)(ones).tolist() == [4] * 8


def test_a_group_collective_needs_only_its_group():
    @jax_nki.kernel
    def summed(x, groups):
        sent, got = (nl.ndarray(x.shape, x.dtype, nl.private_hbm, name=name) for name in "ab")
        nl.store(sent, nl.load(x))
        ncc.all_reduce([sent], [got], ncc.ReplicaGroup(groups), nl.add)
        out = nl.ndarray(x.shape, x.dtype, nl.shared_hbm)
        nl.store(out, nl.load(got))
        return out

    def some(axis):
        reduce = lambda x: summed(x, jax_nki.replica_groups("y"))  # noqa: E731
        choose = lambda x: lax.cond(lax.axis_index(axis) == 0, reduce, lambda x: x, x)  # noqa: E731
        return per_rank(choose, mesh_of(x=2, y=4))(np.ones((8, 1, 1), np.float32))

    assert some("x").ravel().tolist() == [4] * 4 + [1] * 4
    with pytest.raises(ValueError, match=r"lax\.cond at .* varies"):
        some("y")
