"""A probe for each thing about the chip or the SDK that AWS's documentation leaves open."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

import jax_nki
from jax_nki.kernels import probes
from jax_nki.ops.sharding import per_rank
from jax_nki.selftest.probe import Probe, Skip, devices, expect, mesh_of, normal

_ring_sum = functools.partial(jax_nki.ring_all_reduce, axis_name="ring")


def _ranks() -> np.ndarray:
    return np.arange(len(devices()), dtype=np.float32)


def _tables() -> np.ndarray:
    """For each rank, a table whose row `r` holds `r`."""
    return np.tile(_ranks()[None, :, None], (len(devices()), 1, 1))


def _count(value: int) -> np.ndarray:
    return np.array([[value]], np.int32)


def _rank_numbering() -> str:
    found = per_rank(jax_nki.kernel(probes.row_of_rank), mesh_of(ring=-1))(_tables())
    expect(found.ravel(), _ranks(), "rank_id")
    return "on a mesh in device order, a rank is its position"


def _permuted_rank_numbering() -> str:
    mesh = mesh_of(ring=-1)
    # `out_shape` gets past the refusal of permuted meshes, which stands until this is answered.
    row = jax_nki.kernel(probes.row_of_rank, out_shape=jax.ShapeDtypeStruct((1, 1), np.float32))
    backwards = Mesh(mesh.devices[::-1], mesh.axis_names, axis_types=mesh.axis_types)
    found = np.asarray(per_rank(row, backwards)(_tables())).ravel()
    if (found == _ranks()).all():
        return "ranks follow mesh positions"
    expect(found, _ranks()[::-1], "rank_id")
    return "ranks follow device numbers"


def _ring_order() -> str:
    def on_rank(rank: Any) -> Any:
        arrived = jax_nki.ring_permute([rank, rank], "ring", by_channel=True)
        named = [jax_nki.ring_source(1, "ring", channel=channel) for channel in (0, 1)]
        return jnp.stack(arrived), jnp.stack(named)

    arrived, named = per_rank(on_rank, mesh_of(ring=-1))(_ranks())
    expect(named, arrived, "the predecessor that another kernel names")
    orders = "; ".join(" ".join(map(str, channel)) for channel in np.asarray(named).T)
    return f"separate kernels agree; predecessors by channel: {orders}"


def _rank_query() -> str:
    if len(devices()) < 8:
        raise Skip(f"two groups that are known to form rings need 8 devices, not {len(devices())}")
    query = jax_nki.kernel(probes.row_of_ring_query)
    mesh = mesh_of(group=2, ring=-1)
    found = per_rank(lambda table: query(table, jax_nki.replica_groups("ring")), mesh)(_tables())
    expect(found.ravel(), _ranks() % mesh.shape["ring"], "the ring's rank query")
    return "it counts within the group"


def _forms_a_ring(**sizes: int) -> str:
    mesh = mesh_of(**sizes)
    found = per_rank(_ring_sum, mesh)(_ranks())
    grid = _ranks().reshape(mesh.devices.shape)
    sums = grid.sum(mesh.axis_names.index("ring"), keepdims=True)
    expect(found, np.broadcast_to(sums, grid.shape).ravel(), "the sum")
    return "they form a ring"


def _independent_rings() -> str:
    def on_rank(rank: Any) -> Any:
        _ring_sum(3 * rank)
        return _ring_sum(rank), _ring_sum(-2 * rank)

    total = np.full_like(_ranks(), _ranks().sum())
    expect(per_rank(on_rank, mesh_of(ring=-1))(_ranks()), (total, -2 * total), "the sums")
    return "two in one module, and an unused third, do not interfere"


def _ring_reduction(dtype: Any, large: int) -> str:
    add = jax_nki.kernel(probes.ring_add, check="off")
    run = per_rank(lambda x, y: add(x, y, jax_nki.replica_groups("ring")), mesh_of(ring=-1))
    ones = np.ones((len(devices()), 1, 8), dtype)
    found = int(np.asarray(run(np.full_like(ones, large), ones))[0, 0, 0])
    return f"{large} + 1 gives {found}"


def _trips(count: int) -> float:
    """How often a loop up to `count` runs its body."""
    one = np.ones((1, 1), np.float32)
    power = jax.jit(jax_nki.kernel(probes.times_power))(2 * one, one, _count(count))
    return float(np.log2(np.asarray(power)[0, 0]))


def _zero_trips() -> str:
    expect([_trips(3), _trips(0)], [3, 0], "the number of trips")
    return "the body does not run"


def _negative_trips() -> str:
    return f"a loop from 0 to -2 takes {_trips(-2):g} trips"


def _stores_from_two_loops() -> str:
    copy, x = jax_nki.kernel(probes.copy_rows), normal(4, 8)
    found = jax.jit(lambda x, a, b: copy(copy(x, a), b))(x, _count(3), _count(2))
    expect(found, x * (np.arange(4) < 2)[:, None], "the copy")
    return "two such kernels compile in one module"


def _two_gradients() -> str:
    """Each saves its states in a loop, which at LNC2 must not store to an output."""

    def power(x: Any, n: Any) -> Any:
        return jax_nki.fori_loop(0, n, lambda _, p: p * x, x, max_steps=4).sum()

    x, gradient = normal(3, 4), jax.grad(power)
    found = jax.jit(lambda x, m, n: gradient(x, m) + gradient(x, n))(x, 2, 3)
    expect(found, 3 * x**2 + 4 * x**3, "the gradient", 1e-6)
    return "the gradients of two loops compile in one module"


def _aliasing() -> str:
    original, row = normal(4, 8), normal(1, 8)
    x = jnp.asarray(original)
    found = jax.jit(jax_nki.kernel(probes.overwrite_first_row))(x, row)
    expect(found, np.concatenate([row, original[1:]]), "the result")
    expect(x, original, "the caller's array")
    return "the result is updated, and the caller's array is not"


def _partial_window() -> str:
    x = np.arange(4, dtype=np.float32)[:, None]
    window = jax.jit(jax_nki.kernel(probes.skipping_window))
    expect(window(x, _count(2)), x[2:], "a window in bounds")
    try:
        found = np.asarray(window(x, _count(3))).ravel().tolist()
    except (jax.errors.JaxRuntimeError, ValueError):  # JAX raises either.
        return "a window half out of bounds faults, even under oob_mode.skip"
    return f"under oob_mode.skip, rows 3 and 4 of [0, 1, 2, 3], over -1, give {found}"


def _compile_cache() -> str:
    def times(factor: float) -> Any:
        return jax_nki.fori_loop(0, 1, lambda _, x: x * factor, 1.0)

    expect([times(2), times(3)], [2, 3], "a result")
    return "two kernels of one name stay apart"


def _kernel_in_scan() -> str:
    power, x = jax_nki.kernel(probes.times_power), normal(4, 4)
    run = jax.jit(lambda y: jax.lax.scan(lambda y, _: (power(x, y, _count(1)), None), y, length=2))
    expect(run(x)[0], x**3, "the result", 1e-6)
    return "it works"


def _nested_loops() -> str:
    def triangle(n: Any) -> Any:
        def inner(i: Any, total: Any) -> Any:
            return jax_nki.fori_loop(0, i, lambda _, t: t + 1, total)

        return jax_nki.fori_loop(0, n, inner, 0)

    expect(jax.jit(triangle)(5), 10, "the count")
    return "they work, with the compiler flags now set"


def _ring_in_loop() -> str:
    def double(rank: Any, n: Any) -> Any:
        trips = jax.lax.pmax(n, "ring")  # Typed as the same on every rank.
        return jax_nki.fori_loop(0, trips, lambda _, x: x + _ring_sum(x), rank)

    ranks = _ranks()
    found = per_rank(double, mesh_of(ring=-1))(ranks, np.full(len(ranks), 2, np.int32))
    once = ranks + ranks.sum()
    expect(found, once + once.sum(), "the result")
    return "it works"


def _question(run: Any, *args: Any, **kwargs: Any) -> Probe:
    return Probe(functools.partial(run, *args, **kwargs), is_question=True)


PROBES = {
    "rank-numbering": Probe(_rank_numbering),
    "rank-query": Probe(_rank_query),
    "ring-order": Probe(_ring_order),
    "independent-rings": Probe(_independent_rings),
    "zero-trips": Probe(_zero_trips),
    "stores-from-two-loops": Probe(_stores_from_two_loops),
    "two-gradients": Probe(_two_gradients),
    "written-input": Probe(_aliasing),
    "compile-cache": Probe(_compile_cache),
    "rank-numbering-permuted": _question(_permuted_rank_numbering),
    "groups-of-2": _question(_forms_a_ring, group=-1, ring=2),
    "groups-of-4": _question(_forms_a_ring, group=-1, ring=4),
    "groups-strided": _question(_forms_a_ring, ring=-1, group=2),
    "ring-int32-sum": _question(_ring_reduction, np.int32, 2**24),
    "ring-bfloat16-sum": _question(_ring_reduction, jnp.bfloat16, 128),
    "ring-in-loop": _question(_ring_in_loop),
    "nested-loops": _question(_nested_loops),
    "kernel-in-scan": _question(_kernel_in_scan),
    "partial-window": _question(_partial_window),
    "negative-trips": _question(_negative_trips),
}
