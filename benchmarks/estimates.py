"""Estimates, with `jax_nki.profile`, how our own kernels would do on trn2 at real models' sizes.

Nothing here is timed. The limit is the least that the necessary multiply-adds, HBM bytes or ring
bytes would take, whichever is most, at the rates of the same model.
"""

import argparse
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jax_nki
from jax_nki.ir.chips import CHIPS

_RANKS = 4


class Case(NamedTuple):
    """The necessary work is one rank's."""

    name: str
    fun: Callable[..., Any]
    arguments: tuple[Any, ...]
    macs: int = 0
    hbm_bytes: int = 0
    ring_bytes: int = 0


def _ones(*shape: int) -> jax.Array:
    return jnp.ones(shape, jnp.bfloat16)


def rings() -> Iterator[Case]:
    mesh, spec = jax.sharding.Mesh(jax.devices(), ("x",)), jax.P("x")
    m, k, n = 1024, 4096, 3584
    macs = _RANKS * m * k * n

    def over_ring(op: Callable[..., Any], **options: Any) -> Callable[..., Any]:
        local = functools.partial(op, axis_name="x", **options)
        return jax.jit(jax.shard_map(local, mesh=mesh, in_specs=spec, out_specs=spec))

    def weight_gradient(x: jax.Array, w: jax.Array, axis_name: str) -> jax.Array:
        return jax.grad(lambda w: jax_nki.all_gather_matmul(x, w, axis_name).sum())(w)

    operands, sent = (_ones(_RANKS * m, k), _ones(_RANKS * k, n)), (_RANKS - 1) * m * k
    yield Case(
        "all_gather_matmul", over_ring(jax_nki.all_gather_matmul), operands, macs, 0, 2 * sent
    )
    yield Case("its weights' gradient", over_ring(weight_gradient), operands, macs, 0, 2 * sent)
    operands = _ones(_RANKS * _RANKS * m, n), _ones(_RANKS * n, k)
    scatter = over_ring(jax_nki.matmul_reduce_scatter)
    yield Case("matmul_reduce_scatter", scatter, operands, macs, 0, 4 * sent)


def experts() -> Iterator[Case]:
    k, groups = 2048, 16

    def total(*operands: jax.Array) -> jax.Array:
        return jax_nki.ragged_dot(*operands).sum()

    for m, routing in itertools.product((4096, 32768), ("even", "random")):
        x, w, sizes = _ones(m, k), _ones(groups, k, k), np.full(groups, m // groups)
        if routing == "random":
            sizes = np.random.default_rng(0).multinomial(m, np.full(groups, 1 / groups))
        for name, fun in [
            ("ragged_dot", jax_nki.ragged_dot),
            ("rows' gradient", jax.grad(total, 0)),
            ("weights' gradient", jax.grad(total, 1)),
        ]:
            work = m * k * k, 2 * x.nbytes + w.nbytes
            yield Case(f"{name}, {m} {routing}", jax.jit(fun), (x, w, sizes), *work)


def attention() -> Iterator[Case]:
    q, cache = _ones(16, 32, 128), _ones(16, 8, 8192, 128)
    for name, lengths in ("full", np.full(16, 8192)), ("1/8 full", np.linspace(512, 1536, 16)):
        live = int(2 * cache.nbytes * lengths.mean() / 8192)
        arguments = q, cache, cache, lengths.astype(np.int32)
        yield Case(f"decode_attention, {name}", jax_nki.decode_attention, arguments, 0, live)


def loops() -> Iterator[Case]:
    def recurrence(h: jax.Array, w: jax.Array, n: jax.Array) -> jax.Array:
        return jax_nki.fori_loop(0, n, lambda _, h: jnp.tanh(h @ w), h)

    def power_iteration(v: jax.Array, w: jax.Array, n: jax.Array) -> jax.Array:
        return jax_nki.fori_loop(0, n, lambda _, v: jnp.tanh(w @ v), v)

    def relaxation(x: jax.Array, y: jax.Array, n: jax.Array) -> jax.Array:
        return jax_nki.fori_loop(0, n, lambda _, x: 0.5 * x + y, x)

    trips, h, w, big = 16, _ones(512, 2048), _ones(2048, 2048), _ones(8192, 8192)
    yield Case("loop of tanh(h @ w)", jax.jit(recurrence), (h, w, trips), trips * h.size * 2048)
    arguments = _ones(8192), big, trips
    yield Case("loop of tanh(w @ v)", jax.jit(power_iteration), arguments, 0, trips * big.nbytes)
    arguments = big, big, trips
    yield Case("loop of 0.5 * x + y", jax.jit(relaxation), arguments, 0, 3 * trips * big.nbytes)


def _limits(case: Case, lnc: int) -> dict[str, float]:
    chip = CHIPS["trn2"]
    return {
        "Tensor": case.macs / (128 * 128 * chip.tensor_hertz * lnc),
        "DMA": case.hbm_bytes / (chip.dma_bytes_per_second * lnc),
        "ring": case.ring_bytes / chip.link_bytes_per_second,
    }


def main() -> None:
    groups = {each.__name__: each for each in (rings, experts, attention, loops)}
    parser = argparse.ArgumentParser(prog="python -m benchmarks.estimates", description=__doc__)
    parser.add_argument("--only", choices=groups, help="one group of kernels")
    parser.add_argument("--lnc", type=int, choices=(1, 2), default=1)
    parser.add_argument("--reports", action="store_true", help="print each whole report")
    options = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", _RANKS)
    print(f"{'':32}{'estimate, ms':>14}{'busiest':>9}{'limit, ms':>11}{'set by':>8}{'share':>7}")
    for group in [groups[options.only]] if options.only else groups.values():
        for case in group():
            with jax_nki.target("trn2", lnc=options.lnc):
                report = jax_nki.profile(case.fun, *case.arguments)
            engine, limit = max(_limits(case, options.lnc).items(), key=lambda item: item[1])
            seconds = report.estimated_seconds
            estimate = f"{1e3 * seconds:14.2f}{report.bound:>9}"
            print(f"{case.name:32}{estimate}{1e3 * limit:11.2f}{engine:>8}{limit / seconds:7.0%}")
            if options.reports:
                print(report)


if __name__ == "__main__":
    main()
