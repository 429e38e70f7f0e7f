"""Checks every ring op on more devices than the tests' own process has.

python many_devices.py DEVICES [COORDINATOR PROCESSES INDEX]
"""

import sys

import jax
import numpy as np
from attention_support import Problem
from ring_support import (
    MODES,
    Op,
    arguments_for,
    assert_close,
    every_op,
    from_predecessor,
    running_as,
    together,
)
from support import mesh_of, per_rank

import jax_nki


def main(devices, coordinator=None, processes=1, index=0):
    jax.config.update("jax_num_cpu_devices", int(devices))
    if coordinator:
        jax.distributed.initialize(
            coordinator,
            int(processes),
            int(index),
            coordinator_bind_address=coordinator,
            cluster_detection_method="deactivate",
            initialization_timeout=120,
        )
    check_every_op()
    if coordinator:
        check_attention()
    print(f"checked {jax.device_count()} ranks")


def placed(arrays, sharding):
    place = jax.make_array_from_callback
    return jax.tree.map(lambda x: place(x.shape, sharding, x.__getitem__), arrays)


def check_every_op():
    n = jax.device_count()
    mesh = mesh_of(x=n)
    for mode in MODES:
        ops = {name: op for name, op in every_op("x", n).items() if name[-3:] not in ("min", "max")}
        ops["transposed hop"] = Op(
            lambda x: jax.linear_transpose(lambda y: jax_nki.ring_permute(y, "x"), x)(x)[0],
            lambda x: from_predecessor(x, hops=-1),
            ((3,),),
        )
        if n == 64 and mode == "lnc2":  # A whole node.
            ops["four channels"] = ops["all_reduce add"]._replace(
                ours=lambda x: jax_nki.ring_all_reduce(x, "x", channels=4), shapes=((300,),)
            )
        (ours, model), arguments = together(ops), arguments_for(ops, n)
        sharding = jax.NamedSharding(mesh, jax.P("x"))
        with running_as(mode):
            found, expected = (
                per_rank(ours, mesh)(placed(arguments, sharding)),
                jax.device_get(jax.jit(model)(arguments)),
            )
        for name, result in found.items():
            for shard in result.addressable_shards:
                np.testing.assert_array_equal(shard.data, expected[name][shard.index], name)


def check_attention():
    problem = Problem(jax.device_count(), 5, is_causal=True, order="striped", segments=3)
    mesh, expected = mesh_of(x=problem.ranks), jax.device_get(problem.derivatives(problem.dense))
    sharding = jax.NamedSharding(mesh, jax.P(None, "x"))
    for name in ("operands", "tangents", "cotangent", "labels"):
        setattr(problem, name, placed(getattr(problem, name), sharding))
    for mode in ("reference", "lnc2"):
        with running_as(mode):
            found = problem.derivatives(problem.sharded(mesh))
        for result, wanted in zip(found, expected, strict=True):
            for shard in result.addressable_shards:
                assert_close(shard.data, wanted[shard.index])


if __name__ == "__main__":
    main(*sys.argv[1:])
