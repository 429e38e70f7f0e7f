"""Each op on an explicit mesh, with no `shard_map`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from attention_support import Problem
from jax import P, lax
from mesh_support import assert_like, collectives, explicit, normal
from support import close, returned

import jax_nki
import nki.language as nl
from jax_nki import decode_attention, load_tile, ragged_dot, store_tile

pytestmark = pytest.mark.usefixtures("numpy_promotion")


def dense_decode(q, k, v, lengths):
    q, k, v, lengths = map(np.asarray, (q, k, v, lengths))
    k, v = (np.repeat(x, q.shape[1] // k.shape[1], 1) for x in (k, v))
    scores = np.einsum("bhd,bhsd->bhs", q, k) / q.shape[-1] ** 0.5
    weights = np.exp(scores) * (np.arange(k.shape[2]) < lengths[:, None, None])
    return np.einsum("bhs,bhsd->bhd", weights / weights.sum(-1, keepdims=True), v)


@pytest.mark.parametrize(
    ("kv_heads", "of_q", "of_cache", "result"),
    [
        (4, ("d", "t"), ("d", "t"), ("d", "t")),
        (4, (), (None, "t"), (None, "t")),
        (8, (None, ("t", "d")), (), (None, ("t", "d"))),
        (1, ("d", "t"), ("d",), ("d", "t")),
    ],
)
def test_decode_attention_by_batch_and_head(form, kv_heads, of_q, of_cache, result):
    with explicit(d=2, t=4):
        k, v = (normal(2, kv_heads, 9, 4, spec=of_cache, seed=seed) for seed in (1, 2))
        args = normal(2, 8, 4, spec=of_q), k, v, np.int32([9, 2])
        expected = jax.device_put(np.float32(dense_decode(*args)), P(*result))
        assert_like(jax.jit(decode_attention)(*args), expected)
        assert not collectives(decode_attention, *args)


def dense_ragged(x, w, sizes):
    group = (jnp.arange(len(x))[:, None] >= jnp.cumsum(sizes)).sum(1)
    return jnp.einsum("mk,gkn,mg->mn", x, w, jax.nn.one_hot(group, len(w)))


def with_gradients(product):
    def run(x, w, sizes):
        y, pull_back = jax.vjp(lambda x, w: product(x, w, sizes), x, w)
        return y, *pull_back(jnp.sin(y))

    return run


RAGGED = {  # How lhs, rhs and the sizes are split, how the result is, and what that needs.
    "columns": ((), (None, None, "t"), (), (None, "t"), set()),
    "rows and columns": (("d",), (None, None, "t"), (), ("d", "t"), set()),
    "experts": ((), ("t",), (), (), {"all-reduce"}),
    "experts and their sizes": (("d",), ("t",), ("t",), ("d",), {"all-reduce"}),
    "experts and depth": ((None, "d"), ("t", "d"), (), (), {"all-reduce"}),
}


@pytest.mark.parametrize("name", RAGGED)
@pytest.mark.parametrize("form", ["reference", "lnc2"], indirect=True)
def test_ragged_dot_and_its_gradients(form, name):
    of_x, of_w, of_sizes, result, needed = RAGGED[name]
    with explicit(d=2, t=4):
        x, w = normal(20, 6, spec=of_x), normal(8, 6, 4, spec=of_w)
        sizes = jax.device_put(np.int32([3, 0, 0, 0, 9, 1, 2, 3]), P(*of_sizes))
        found = jax.jit(with_gradients(ragged_dot))(x, w, sizes)
        expected = with_gradients(dense_ragged)(*map(np.asarray, (x, w, sizes)))
        assert_like(found, jax.device_put(expected, (P(*result), P(*of_x), P(*of_w))), 1e-4)
        assert collectives(ragged_dot, x, w, sizes) == needed


@pytest.mark.parametrize("check_vma", [True, False])
def test_gradients_for_each_example_where_a_third_axis_is_manual(check_vma):
    def by_example(product):
        return jax.vmap(with_gradients(product), (0, None, None))

    with explicit(m=2, d=2, t=2):
        x, w = normal(4, 10, 6, spec=(("m", "d"),)), normal(4, 6, 4, spec=("t",))
        sizes, options = np.int32([3, 0, 5, 1]), {"axis_names": {"m"}, "check_vma": check_vma}

        def local(x, w):
            varying = lax.pcast(w, "m", to="varying") if check_vma else w
            return by_example(ragged_dot)(x, varying, sizes)

        found = jax.jit(jax.shard_map(local, out_specs=P("m"), **options))(x, w)
        assert "all-gather" not in collectives(by_example(ragged_dot), x, w, sizes)
    close(found, by_example(dense_ragged)(np.asarray(x), np.asarray(w), sizes), 1e-4)


def test_tiles_along_untouched_dimensions(form):
    def ours(x, at, fill):
        tile = load_tile(x, (0, at, 0), (2, 3, 8), bounds=(None, 5, None), fill=fill)
        return store_tile(x, tile * tile, (0, at - 2, 0))

    def plain(x, at, fill):
        tile = jnp.concatenate([x[:, 3:5], jnp.full_like(x[:, :1], fill)], 1)
        return lax.dynamic_update_slice_in_dim(x, tile * tile, 1, 1)

    with explicit(d=2, t=4):
        args = normal(2, 6, 8, spec=("d", None, "t")), 3, jnp.float32(2)
        both = [jax.value_and_grad(lambda *xs, f=f: f(*xs).sum(), (0, 2)) for f in (ours, plain)]
        assert_like(ours(*args), plain(*args))
        assert_like(*(jax.jit(each)(*args) for each in both), 1e-4)
        assert not collectives(ours, *args)


@jax_nki.kernel
def scaled(x, w):
    return returned(nl.multiply(nl.load(x), nl.load(w)))


LANES = {  # Each takes one lane's `x[4, 8]` and `n`, and a shared `w[4, 8]`.
    "kernel": (lambda x, n, w: scaled(x, w), lambda x, n, w: x * w),
    "load_tile": (
        lambda x, n, w: load_tile(x, (n, 0), (2, 8)) * load_tile(w, (n, 0), (2, 8)),
        lambda x, n, w: lax.dynamic_slice_in_dim(x * w, n, 2),
    ),
    "store_tile": (
        lambda x, n, w: store_tile(w, x[:2], (n, 0)),
        lambda x, n, w: jnp.where((jnp.arange(4)[:, None] - n) // 2 == 0, jnp.roll(x, n, 0), w),
    ),
    "TileLoader": (
        lambda x, n, w: jax_nki.TileLoader(x * w, jax_nki.row_major(2, 2)).load((n, 0), (2, 8)),
        lambda x, n, w: lax.dynamic_slice_in_dim(x * w, n, 2).reshape(2, 4, 2).mT.reshape(4, 1, 4),
    ),
    "ragged_dot": (
        lambda x, n, w: ragged_dot(x, w.reshape(2, 8, 2), n * np.int32([1, 0]) + np.int32([0, 1])),
        lambda x, n, w: dense_ragged(
            x, w.reshape(2, 8, 2), n * np.int32([1, 0]) + np.int32([0, 1])
        ),
    ),
}


@pytest.mark.parametrize("name", LANES)
@pytest.mark.parametrize("form", ["reference", "lnc1"], indirect=True)
def test_vmap_over_sharded_axes(form, name):
    def mapped(function):
        return jax.vmap(jax.vmap(function, (0, 0, None)), (0, 0, None))

    def gradients(function):
        return jax.jit(jax.grad(lambda *xs: jnp.sin(mapped(function)(*xs)).sum(), (0, 2)))

    ours, plain = LANES[name]
    with explicit(d=2, t=4):
        n = jax.device_put(np.arange(16, dtype=np.int32).reshape(4, 4) % 3, P("d", "t"))
        args = normal(4, 4, 4, 8, spec=("d", "t")), n, normal(4, 8)
        found, found_gradients = jax.jit(mapped(ours))(*args), gradients(ours)(*args)
        assert not collectives(mapped(ours), *args)
    whole = list(map(np.asarray, args))
    close((found, found_gradients), (mapped(plain)(*whole), gradients(plain)(*whole)), 1e-4)
    assert jax.typeof(found).sharding.spec == P("d", "t", *[None] * (found.ndim - 2))
    assert jax.typeof(found_gradients[0]) == jax.typeof(args[0])


def test_lanes_and_heads_on_different_axes_with_no_mesh_in_force(form):
    with explicit(d=2, t=4):
        k, v = (normal(2, 1, 4, 5, 4, spec=("d", None, "t"), seed=seed) for seed in (1, 2))
        q = normal(2, 1, 4, 4, spec=("d", None, "t"))
    attend = jax.vmap(jax.jit(lambda *xs: decode_attention(*xs, [3])))
    expected = [dense_decode(*lane, [3]) for lane in zip(*map(np.asarray, (q, k, v)), strict=True)]
    close(jax.jit(attend)(q, k, v), np.stack(expected), 1e-5)
    assert not collectives(attend, q, k, v)


@pytest.mark.parametrize("form", ["reference", "lnc1"], indirect=True)
def test_ring_ops_where_another_axis_is_explicit(form):
    def mlp(x, w_in, w_out):
        hidden = jax.nn.relu(jax_nki.all_gather_matmul(x, w_in, "t", axis=1))
        y = jax_nki.matmul_reduce_scatter(hidden, w_out, "t", axis=1)
        back = jax_nki.ring_reduce_scatter(
            jax_nki.ring_all_gather(y, "t", axis=2), "t", scatter_dimension=2
        )
        return back / 4 - jax_nki.ring_all_reduce(y.sum(1, keepdims=True), "t")

    with explicit(d=2, t=4):
        x = normal(2, 8, 4, spec=("d", "t"))
        w = normal(4, 8, spec=(None, "t")), normal(8, 4, spec=("t",))
        found = jax.jit(jax.shard_map(mlp, out_specs=P(None, "t"), axis_names={"t"}))(x, *w)
        y = np.maximum(np.asarray(x) @ np.asarray(w[0]), 0) @ np.asarray(w[1])
        assert_like(found, jax.device_put(y - y.sum(1, keepdims=True), P("d", "t")), 1e-4)


@pytest.mark.parametrize("kv_heads", [1, 2])
@pytest.mark.parametrize("form", ["reference", "lnc1"], indirect=True)
def test_ring_attention_by_batch_and_head(form, kv_heads):
    problem = Problem(2, 5, heads=(4, kv_heads), batch=2, is_causal=True, segments=2)
    ring = jax.shard_map(problem.local("s"), out_specs=P(None, "s"), axis_names={"s"})

    def attend(q, k, v, labels):
        of_kv = P("d", "s", "t" if kv_heads > 1 else None)
        split = jax.reshard((q, k, v, labels), (P("d", "s", "t"), of_kv, of_kv, P("d", "s")))
        return jax.reshard(ring(*split), P())

    with explicit(d=2, s=2, t=2):
        problem.check(attend)


@pytest.mark.parametrize("spec", [("d",), ("d", "t"), (None, "t")])
def test_a_ring_over_lanes_has_them_all(form, spec):
    def lane(x, shared):
        total = jax_nki.ring_all_reduce([x, shared], "i")
        return total[0] + total[1] * jax_nki.ring_all_gather(x, "i")[1]

    with explicit(d=2, t=4):
        x, shared = normal(4, 8, spec=spec), normal(8, spec=spec[1:])
        found = jax.jit(jax.vmap(lane, (0, None), axis_name="i"))(x, shared)
    x, shared = np.asarray(x), np.asarray(shared)
    close(found, np.tile(x.sum(0) + 4 * shared * x[1], (4, 1)), 1e-5)


def test_the_gradient_of_an_all_reduce_beside_an_explicit_axis(form):
    def loss(x):
        reduce = lambda x: jax_nki.ring_all_reduce(x, "d")  # noqa: E731
        return jnp.sin(jax.shard_map(reduce, out_specs=P(), axis_names={"d"})(x)).sum()

    with explicit(d=2, t=4):
        x = normal(2, 8, spec=("d", "t"))
        close(jax.jit(jax.grad(loss))(x), np.tile(np.cos(np.asarray(x).sum(0)), (2, 1)), 1e-5)


def test_an_axis_of_one_device_splits_nothing_but_stays_in_the_type(form):
    with explicit(d=1, t=2):
        x = normal(4, 6, spec=("d", "t"))
        moved = jax.jit(lambda x: store_tile(x, load_tile(x, (2, 0), (1, 6)), (1, 0)))
        assert_like(moved(x), jax.device_put(np.asarray(x)[[0, 2, 2, 3]], x.sharding))
        assert jax.grad(lambda x: moved(x).sum())(x).tolist() == [[n] * 6 for n in (1, 0, 2, 1)]


def test_what_cannot_be_split_is_refused():
    with explicit(d=2, t=4):
        q, cache = normal(2, 8, 4, spec=(None, "t")), normal(2, 2, 8, 4)
        with pytest.raises(ValueError, match=r"k is sharded as .* dimension 2 .* batch and the he"):
            decode_attention(q, jax.reshard(cache, P(None, None, "d")), cache, [1, 2])
        with pytest.raises(ValueError, match=r"k has shape \(2, 2, 8, 4\).* a multiple of 4"):
            decode_attention(q, cache, cache, [1, 2])
        with pytest.raises(ValueError, match=r"lhs is sharded .* and rhs is sharded .*reshard"):
            ragged_dot(normal(8, 2, spec=("t",)), normal(4, 2, 2, spec=("t",)), [2] * 4)
        with pytest.raises(ValueError, match=r"load_tile: x is sharded .* dimension 1 cannot be"):
            load_tile(q, (0, 1, 0), q.shape)
        with pytest.raises(ValueError, match=r"TileLoader.load: x is sharded .* use load_tile"):
            jax_nki.TileLoader(normal(4, 4, spec=("d",)), jax_nki.row_major(2, 2)).load(
                (0, 0), (4, 4)
            )
        with pytest.raises(ValueError, match=r"kernel 'scaled': .* is sharded .* jax\.vmap"):
            scaled(*[normal(4, 8, spec=("d",))] * 2)
