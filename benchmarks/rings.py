"""The ring ops' reference lowerings against their `lax` equivalents, on 4 CPU devices."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jax_nki
from benchmarks.timing import Comparison, devices

_RANKS = 4
_FORWARD = [(rank, (rank + 1) % _RANKS) for rank in range(_RANKS)]
_BLOCK, _ROWS, _WEIGHTS = (512, 1024), (128, 1024), (1024, 512)


def _compare(
    name: str, ours: Callable[..., Any], plain: Callable[..., Any], *shapes: Any, dtype: Any
) -> Comparison:
    mesh, spec = jax.sharding.Mesh(np.array(jax.devices()), ("x",)), jax.P("x")
    random = np.random.default_rng(0)
    arguments = [
        jax.device_put(
            random.integers(-2, 3, (_RANKS * rows, columns)).astype(dtype),
            jax.NamedSharding(mesh, spec),
        )
        for rows, columns in shapes
    ]
    sharded = functools.partial(jax.shard_map, mesh=mesh, in_specs=spec, out_specs=spec)
    return Comparison(f"{name}, {np.dtype(dtype)}", sharded(ours), sharded(plain), arguments, 1.1)


def _scattered_product(x: jax.Array, w: jax.Array) -> jax.Array:
    product = jnp.matmul(x, w, preferred_element_type=jnp.float32)
    return lax.psum_scatter(product, "x", tiled=True).astype(x.dtype)


def _cases() -> Iterator[tuple[Any, ...]]:
    def over_x(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
        return functools.partial(function, axis_name="x", **options)

    hop = over_x(lax.ppermute, perm=_FORWARD)
    gather, scatter = over_x(lax.all_gather, tiled=True), over_x(lax.psum_scatter, tiled=True)
    yield "ring_permute", over_x(jax_nki.ring_permute), hop, _BLOCK
    yield (
        "ring_permute_reduce",
        over_x(jax_nki.ring_permute_reduce),
        lambda x, y: hop(x + y),
        _BLOCK,
        _BLOCK,
    )
    yield (
        "ring_source",
        lambda x: x + jax_nki.ring_source(1, "x").astype(x.dtype),
        lambda x: x + ((lax.axis_index("x") - 1) % _RANKS).astype(x.dtype),
        _BLOCK,
    )
    yield "ring_all_gather", over_x(jax_nki.ring_all_gather, tiled=True), gather, _BLOCK
    yield "ring_reduce_scatter", over_x(jax_nki.ring_reduce_scatter, tiled=True), scatter, _BLOCK
    yield "ring_all_reduce", over_x(jax_nki.ring_all_reduce), over_x(lax.psum), _BLOCK
    yield "ring_all_reduce max", over_x(jax_nki.ring_all_reduce, op="max"), over_x(lax.pmax), _BLOCK
    yield (
        "all_gather_matmul",
        over_x(jax_nki.all_gather_matmul),
        lambda x, w: gather(x) @ w,
        _ROWS,
        _WEIGHTS,
    )
    yield (
        "matmul_reduce_scatter",
        over_x(jax_nki.matmul_reduce_scatter),
        _scattered_product,
        _BLOCK,
        _WEIGHTS,
    )


def comparisons() -> Iterator[Comparison]:
    with devices(_RANKS):
        for dtype in (jnp.float32, jnp.bfloat16):
            for case in _cases():
                yield _compare(*case, dtype=dtype)
