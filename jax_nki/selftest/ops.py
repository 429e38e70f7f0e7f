"""A probe for each op, against the same maths in plain JAX."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import AxisType

import jax_nki
from jax_nki.kernels.probes import times_power
from jax_nki.ops.sharding import per_rank
from jax_nki.selftest.probe import Probe, compare, devices, mesh_of, normal

_STEPS = 6
_COUNT = np.array(5, np.int32)


def _unrolled(count: Any, body: Callable[[Any, Any], Any], carry: Any) -> Any:
    for i in range(_STEPS):
        carry = jnp.where(i < count, body(i, carry), carry)
    return carry


def _kernel(has_reference: bool = True) -> str:
    def plain(x: Any, y: Any, count: Any) -> Any:
        return _unrolled(count[0, 0], lambda _, product: product * x, y)

    ours = jax_nki.kernel(times_power, reference=plain if has_reference else None, max_steps=_STEPS)
    return compare(ours, plain, normal(128, 40), normal(128, 40), _COUNT.reshape(1, 1))


def _recurrence(loop: Callable[..., Any]) -> str:
    def run(loop: Callable[..., Any], w: Any, h: Any, count: Any) -> Any:
        return loop(count, lambda _, h: jnp.tanh(h @ w), h)

    ours, plain = (functools.partial(run, each) for each in (loop, _unrolled))
    return compare(ours, plain, normal(140, 140) / 12, normal(3, 140), _COUNT)


def _by_fori(count: Any, body: Any, carry: Any) -> Any:
    return jax_nki.fori_loop(0, count, body, carry, max_steps=_STEPS)


def _by_while(count: Any, body: Any, carry: Any) -> Any:
    def step(state: Any) -> Any:
        return state[0] + 1, body(*state)

    return jax_nki.while_loop(lambda s: s[0] < count, step, (0, carry), max_steps=_STEPS)[1]


def _by_on_chip(count: Any, body: Any, carry: Any) -> Any:
    return jax_nki.on_chip(lax.fori_loop, max_steps=_STEPS)(0, count, body, carry)


def _cond() -> str:
    def run(cond: Callable[..., Any], x: Any, count: Any) -> Any:
        return cond(count > 3, jnp.tanh, lambda x: x * x, x)

    ours, plain = (functools.partial(run, each) for each in (jax_nki.cond, lax.cond))
    return compare(ours, plain, normal(130, 9), _COUNT)


def _switch() -> str:
    """In a loop, so that under NKI 0.8 it tries a branch there."""

    def run(loop: Callable[..., Any], switch: Callable[..., Any], x: Any, count: Any) -> Any:
        return loop(count, lambda i, x: switch(i % 3, [jnp.tanh, lambda x: x @ x / 16, abs], x), x)

    def select(index: int, branches: Any, x: Any) -> Any:
        return branches[index](x)

    ours, plain = (
        functools.partial(run, _by_fori, jax_nki.switch),
        functools.partial(run, _unrolled, select),
    )
    return compare(ours, plain, normal(256, 256), _COUNT)


def _ring(ours: Callable[..., Any], plain: Callable[..., Any], *shapes: tuple[int, ...]) -> str:
    """`plain` sees every rank's arrays at once. In `shapes`, 0 stands for the ring's size."""
    ranks = len(devices())
    args = [normal(ranks, *(size or ranks for size in shape)) for shape in shapes]
    return compare(per_rank(lambda *xs: ours(*xs, "ring"), mesh_of(ring=-1)), plain, *args)


def _hop(ours: Callable[..., Any], plain: Callable[..., Any], operands: int) -> str:
    """The ring's order is the runtime's, so ask for it first."""
    source = per_rank(lambda _: jax_nki.ring_source(1, "ring"), mesh_of(ring=-1))
    predecessors = np.asarray(source(np.zeros(len(devices()))))
    return _ring(ours, lambda *xs: plain(*xs)[predecessors], *[(130, 9)] * operands)


def _in_a_loop(collective: Callable[..., Any], plain: Callable[..., Any]) -> str:
    """Three trips of one of `lax`'s collectives."""

    def ours(x: Any, axis_name: str) -> Any:
        return jax_nki.fori_loop(0, 3, lambda _, x: collective(x, axis_name), x)

    return _ring(ours, lambda x: plain(plain(plain(x))), (0, 130))


def _shift(x: Any, axis_name: str) -> Any:
    ranks = lax.axis_size(axis_name)
    return lax.ppermute(x, axis_name, [(rank, (rank + 1) % ranks) for rank in range(ranks)])


def _explicit_mesh() -> str:
    """A tensor-parallel loop, whose collectives come from its types."""
    mesh = mesh_of(model=-1).update(axis_types=(AxisType.Explicit,))
    columns, whole = (jax.NamedSharding(mesh, spec) for spec in (jax.P(None, "model"), jax.P()))

    @functools.partial(jax.jit, out_shardings=whole)  # This tells an outer `jit` the devices.
    def ours(x: Any, w: Any, count: Any) -> Any:
        x, w = jax.sharding.reshard((x, w), (whole, columns))
        return _by_fori(count, lambda _, x: jnp.dot(jnp.tanh(x @ w), w.T, out_sharding=whole), x)

    def plain(x: Any, w: Any, count: Any) -> Any:
        return _unrolled(count, lambda _, x: jnp.tanh(x @ w) @ w.T, x)

    w = normal(8, 4 * len(devices()))
    return compare(ours, plain, normal(130, 8), w / w.shape[1] ** 0.5, _COUNT)


def _everywhere(x: Any) -> Any:
    return jnp.broadcast_to(x, (len(devices()), *x.shape))


def _gather_matmul(x: Any, w: Any) -> Any:
    return jnp.einsum("mk,rkn->rmn", x.reshape(-1, x.shape[-1]), w)


def _scattered_matmul(x: Any, w: Any, axis_name: str) -> Any:
    return jax_nki.matmul_reduce_scatter(x.reshape(-1, x.shape[-1]), w, axis_name)


def _ring_attention(tokens: int, dtype: Any, **options: Any) -> str:
    """Striped, packed and causal, so that the kernel masks, and branches where NKI lets it."""
    ranks = len(devices())
    positions = np.arange(ranks * tokens, dtype=np.int32).reshape(tokens, 1, ranks).T

    def ours(q: Any, k: Any, v: Any, positions: Any) -> Any:
        labels = {"positions": positions, "segment_ids": positions // 200}
        q, k, v = (x.astype(dtype) for x in (q, k, v))
        return jax_nki.ring_attention(q, k, v, "ring", is_causal=True, **labels).astype("float32")

    def plain(q: Any, k: Any, v: Any, positions: Any) -> Any:
        own, other = positions.reshape(-1, 1), positions.reshape(1, -1)
        mask = (other <= own) & (other // 200 == own // 200)
        whole_q, k, v = (x.reshape(1, -1, *x.shape[3:]) for x in (q, k, v))
        return jax.nn.dot_product_attention(whole_q, k, v, mask=mask[None, None]).reshape(q.shape)

    q, cache = normal(ranks, 1, tokens, 2, 32), normal(2, ranks, 1, tokens, 1, 32)
    return compare(per_rank(ours, mesh_of(ring=-1)), plain, q, *cache, positions, **options)


_TILE = (130, 8)
_START = np.array([-3, 36], np.int32)


def _window(x: Any, start: Any) -> Any:
    rows, columns = (start[d] + jnp.arange(_TILE[d]) for d in (0, 1))
    inside = jnp.outer((rows >= 0) & (rows < len(x)), (columns >= 0) & (columns < x.shape[1]))
    return jnp.where(inside, x.at[rows].get(mode="clip").at[:, columns].get(mode="clip"), 0)


def _load_tile() -> str:
    return compare(lambda x, at: jax_nki.load_tile(x, at, _TILE), _window, normal(200, 40), _START)


def _store_tile() -> str:
    def plain(x: Any, tile: Any, start: Any) -> Any:
        scatter = jax.vjp(lambda x: _window(x, start), x)[1]
        return jnp.where(scatter(jnp.ones_like(tile))[0] > 0, scatter(tile)[0], x)

    return compare(jax_nki.store_tile, plain, normal(200, 40), normal(*_TILE), _START)


def _tile_loader() -> str:
    def ours(x: Any, start: Any) -> Any:
        return jax_nki.TileLoader(x, jax_nki.row_major(10, 4)).load(start, _TILE)

    def plain(x: Any, start: Any) -> Any:
        return _window(x, start).reshape(13, 10, 2, 4).transpose(1, 3, 0, 2).reshape(40, 13, 2)

    return compare(ours, plain, normal(200, 40), _START)


def _ragged_dot() -> str:
    def plain(x: Any, w: Any, sizes: Any) -> Any:
        ends, rows = jnp.cumsum(sizes)[:, None], jnp.arange(len(x))[None]
        member = ((rows >= ends - sizes[:, None]) & (rows < ends)).astype(x.dtype)
        return jnp.einsum("gm,mk,gkn->mn", member, x, w)

    sizes = np.array([130, 0, 1, 150], np.int32)
    return compare(jax_nki.ragged_dot, plain, normal(300, 128), normal(4, 128, 64), sizes)


def _decode_attention() -> str:
    def plain(q: Any, k: Any, v: Any, lengths: Any) -> Any:
        scores = jnp.einsum("bhd,bhsd->bhs", q, k.repeat(2, 1)) / 8
        live = jnp.arange(k.shape[2])[None, None] < lengths[:, None, None]
        return jnp.einsum("bhs,bhsd->bhd", jax.nn.softmax(scores, where=live), v.repeat(2, 1))

    cache, lengths = normal(2, 3, 2, 300, 64), np.array([2, 129, 300], np.int32)
    ours = jax_nki.decode_attention
    return compare(ours, plain, normal(3, 4, 64), *cache, lengths, gradient=False)


_RUNS: dict[str, Callable[[], str]] = {
    "kernel": _kernel,
    "derived-gradient": functools.partial(_kernel, has_reference=False),
    "fori_loop": lambda: _recurrence(_by_fori),
    "while_loop": lambda: _recurrence(_by_while),
    "on_chip": lambda: _recurrence(_by_on_chip),
    "cond": _cond,
    "switch": _switch,
    "ring_permute": lambda: _hop(jax_nki.ring_permute, lambda x: x, 1),
    "ring_permute_reduce": lambda: _hop(jax_nki.ring_permute_reduce, jnp.add, 2),
    "ring_all_gather": lambda: _ring(jax_nki.ring_all_gather, _everywhere, (130, 9)),
    "ring_reduce_scatter": lambda: _ring(jax_nki.ring_reduce_scatter, lambda x: x.sum(0), (0, 130)),
    "ring_all_reduce": lambda: _ring(
        jax_nki.ring_all_reduce, lambda x: _everywhere(x.sum(0)), (130, 9)
    ),
    "all_gather_matmul": lambda: _ring(
        jax_nki.all_gather_matmul, _gather_matmul, (20, 140), (140, 70)
    ),
    "matmul_reduce_scatter": lambda: _ring(
        _scattered_matmul, functools.partial(jnp.einsum, "rsmk,rkn->smn"), (0, 20, 140), (140, 70)
    ),
    "ring_attention": lambda: _ring_attention(140, jnp.float32),
    # Only in 16 bits does DMA transpose the scores' gradients.
    "ring-attention-bfloat16": lambda: _ring_attention(20, jnp.bfloat16, tolerance=2**-5),
    "permute-in-a-loop": lambda: _in_a_loop(_shift, lambda x: jnp.roll(x, 1, 0)),
    "all-to-all-in-a-loop": lambda: _in_a_loop(
        functools.partial(lax.all_to_all, split_axis=0, concat_axis=0, tiled=True),
        lambda x: x.swapaxes(0, 1),
    ),
    "explicit-mesh": _explicit_mesh,
    "load_tile": _load_tile,
    "store_tile": _store_tile,
    "TileLoader": _tile_loader,
    "ragged_dot": _ragged_dot,
    "decode_attention": _decode_attention,
}
PROBES = {name: Probe(run) for name, run in _RUNS.items()}
