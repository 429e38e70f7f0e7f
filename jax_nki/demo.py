"""The main job: each device sums a run-time number of tiles, and a ring reduces the sums."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding

import jax_nki
from jax_nki.kernels.ring_tile_sum import ring_tile_sum

CPU_DEVICES = 8
_TILE = (128, 512)
_MOST_TILES = 8


def run() -> int:
    """Runs the job on the devices present, prints what happened, and returns an exit status."""
    on_neuron = jax.default_backend() == "neuron"
    devices = jax.devices() if on_neuron else jax.devices("cpu")
    ranks = len(devices)
    mesh = Mesh(np.array(devices), ("ring",))
    kernel = jax_nki.kernel(ring_tile_sum)

    @jax.jit
    @jax.shard_map(mesh=mesh, in_specs=jax.P("ring"), out_specs=jax.P("ring"))
    def job(tiles: jax.Array, count: jax.Array) -> jax.Array:
        total: jax.Array = kernel(tiles[0], count.reshape(1, 1), jax_nki.replica_groups("ring"))
        return total[None]

    # Small whole numbers add exactly in any order, so the comparison needs no tolerance.
    random = np.random.default_rng(0)
    tiles = random.integers(-8, 9, (ranks, _MOST_TILES, *_TILE), np.int8).astype(np.float32)
    counts = random.permutation(ranks).astype(np.int32) % _MOST_TILES + 1
    found = job(*jax.device_put((tiles, counts), NamedSharding(mesh, jax.P("ring"))))
    jax_nki.check_faults()

    live = jnp.arange(_MOST_TILES)[None, :] < counts[:, None]
    expected = jnp.where(live[:, :, None, None], tiles, 0).sum((0, 1))
    error = float(np.abs(np.asarray(found) - np.asarray(expected)).max())

    if on_neuron:
        print(f"Path: AWS's nki.jit, on {ranks} Neuron devices ({devices[0].device_kind})")
    else:
        print(f"Path: the native executor, on {ranks} CPU devices (no Neuron device was found)")
    print(f"Tiles of {_TILE[0]}x{_TILE[1]} summed by each device: {counts.tolist()}")
    print(f"Ring of {ranks}; largest difference from plain JAX on any device: {error:g}")
    print("OK" if error == 0 else "MISMATCH")
    return int(error != 0)
