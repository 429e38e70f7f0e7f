"""The ring all-reduce kernel on the executor, with XLA moving the bytes of each hop."""

import functools
from collections.abc import Iterator

import jax
import numpy as np
from jax import lax

import jax_nki
from benchmarks.timing import Comparison, devices


def simulated(x):
    with jax_nki.simulate():
        return jax_nki.ring_all_reduce(x, "x")


def comparisons() -> Iterator[Comparison]:
    with devices(4):
        mesh, spec = jax.sharding.Mesh(np.array(jax.devices()), ("x",)), jax.P("x")
        sharded = functools.partial(jax.shard_map, mesh=mesh, in_specs=spec, out_specs=spec)
        x = np.random.default_rng(0).integers(-99, 99, (4 * 2048, 2048)).astype(np.float32)
        yield Comparison(
            "ring all-reduce, 16 MiB on 4 devices",
            sharded(simulated),
            sharded(lambda x: lax.psum(x, "x")),
            [jax.device_put(x, jax.NamedSharding(mesh, spec))],
            2,
        )
