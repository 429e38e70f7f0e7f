"""Estimates, with `jax_nki.profile`, how our own kernels would do on trn2 at real models' sizes.

Nothing here is timed. The limit is the least that the necessary multiply-adds, HBM bytes or ring
bytes would take, whichever is most, at the rates of the same model. Each result is first held to
that of plain JAX.
"""

import argparse
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jax_nki
from benchmarks import llama
from jax_nki.ir.chips import CHIPS

_RANKS = 4


class Case(NamedTuple):
    """The necessary work is one rank's.

    Attributes:
      plain: The same function in plain JAX, if not `fun` itself outside `simulate()`.
      is_marginal: Whether to count only the last trip. The first argument is then their number.
      includes: The name of an earlier case whose work `fun` repeats, and which is not counted.
    """

    name: str
    fun: Callable[..., Any]
    arguments: tuple[Any, ...]
    macs: int = 0
    hbm_bytes: int = 0
    ring_bytes: int = 0
    plain: Callable[..., Any] | None = None
    is_marginal: bool = False
    includes: str | None = None


def _normal(*shape: int, scale: float = 1.0) -> jax.Array:
    """Repeats a prime number of samples, since drawing billions would take minutes."""
    samples = scale * np.random.default_rng(shape).standard_normal(1_000_003, np.float32)
    return jnp.asarray(np.resize(samples.astype(jnp.bfloat16), shape))


def rings() -> Iterator[Case]:
    mesh, spec = jax.sharding.Mesh(jax.devices(), ("x",)), jax.P("x")
    m, k, n = 1024, 4096, 3584
    macs = _RANKS * m * k * n

    def over_ring(op: Callable[..., Any], **options: Any) -> Callable[..., Any]:
        local = functools.partial(op, axis_name="x", **options)
        return jax.jit(jax.shard_map(local, mesh=mesh, in_specs=spec, out_specs=spec))

    def weight_gradient(x: jax.Array, w: jax.Array, axis_name: str) -> jax.Array:
        return jax.grad(lambda w: jax_nki.all_gather_matmul(x, w, axis_name).sum())(w)

    operands, sent = (_normal(_RANKS * m, k), _normal(_RANKS * k, n)), (_RANKS - 1) * m * k
    yield Case(
        "all_gather_matmul", over_ring(jax_nki.all_gather_matmul), operands, macs, 0, 2 * sent
    )
    yield Case("its weights' gradient", over_ring(weight_gradient), operands, macs, 0, 2 * sent)
    operands = _normal(_RANKS * _RANKS * m, n), _normal(_RANKS * n, k)
    scatter = over_ring(jax_nki.matmul_reduce_scatter)
    yield Case("matmul_reduce_scatter", scatter, operands, macs, 0, 4 * sent)


def ring_attention() -> Iterator[Case]:
    """The necessary products are two forward and five backward, for each unmasked score."""
    mesh, spec = jax.sharding.Mesh(jax.devices(), ("x",)), jax.P(None, "x")
    length, depth = _RANKS * 4096, 128
    places, halves = np.arange(length), np.arange(length).reshape(2 * _RANKS, -1)
    layouts = {
        "unmasked": places,
        "causal": places,
        "zigzag": np.stack([halves[:_RANKS], halves[: _RANKS - 1 : -1]], 1),
        "striped": places.reshape(-1, _RANKS).T,
    }

    def ours(name: str) -> Callable[..., Any]:
        def local(q: jax.Array, k: jax.Array, v: jax.Array, positions: Any) -> jax.Array:
            given = positions if name in ("zigzag", "striped") else None
            is_causal = name != "unmasked"
            return jax_nki.ring_attention(q, k, v, "x", is_causal=is_causal, positions=given)

        return jax.shard_map(local, mesh=mesh, in_specs=spec, out_specs=spec)

    def dense(name: str) -> Callable[..., Any]:
        def last_head(q: jax.Array, k: jax.Array, v: jax.Array, positions: Any) -> jax.Array:
            mask = None if name == "unmasked" else (positions <= positions.T)[None, None]
            return jax.nn.dot_product_attention(*(x[:, :, -1:] for x in (q, k, v)), mask=mask)

        return last_head

    def forward(attend: Callable[..., Any], *arguments: Any) -> jax.Array:
        return attend(*arguments)[:, :, -1]

    def backward(attend: Callable[..., Any], q: Any, k: Any, v: Any, positions: Any) -> Any:
        out, pull_back = jax.vjp(lambda *xs: attend(*xs, positions), q, k, v)
        return [x[:, :, -1] for x in pull_back(out)]

    for name, positions in layouts.items():
        heads = 32 if name == "unmasked" else 8  # Simulating 32 takes several minutes.
        operands = _normal(3, 1, length, heads, depth)
        scores = length * length if name == "unmasked" else length * (length + 1) // 2
        arguments, earlier = (*operands, positions.reshape(1, -1).astype(np.int32)), None
        for run, products in (forward, 2), (backward, 5):
            fun, plain = (jax.jit(functools.partial(run, each(name))) for each in (ours, dense))
            title, macs = (
                f"{heads} heads, {name}, {run.__name__}",
                products * heads * depth * scores,
            )
            yield Case(title, fun, arguments, macs // _RANKS, plain=plain, includes=earlier)
            earlier = title


def experts() -> Iterator[Case]:
    k, groups = 2048, 16

    def plain(x: jax.Array, w: jax.Array, sizes: np.ndarray) -> jax.Array:
        return jnp.concatenate(list(map(jnp.matmul, jnp.split(x, np.cumsum(sizes)[:-1]), w)))

    def gradient(dot: Callable[..., Any], which: int) -> Callable[..., Any]:
        return lambda x, w, sizes: jax.vjp(lambda *xs: dot(*xs, sizes), x, w)[1](x)[which]

    for m, routing in itertools.product((4096, 32768), ("even", "random")):
        x, w, sizes = _normal(m, k), _normal(groups, k, k), np.full(groups, m // groups)
        if routing == "random":
            sizes = np.random.default_rng(0).multinomial(m, np.full(groups, 1 / groups))
        for name, transform in [
            ("ragged_dot", lambda dot: dot),
            ("rows' gradient", functools.partial(gradient, which=0)),
            ("weights' gradient", functools.partial(gradient, which=1)),
        ]:
            ours, work = (
                jax.jit(transform(jax_nki.ragged_dot)),
                (m * k * k, 2 * x.nbytes + w.nbytes),
            )
            yield Case(f"{name}, {m} {routing}", ours, (x, w, sizes), *work, plain=transform(plain))


def attention() -> Iterator[Case]:
    def plain(q: jax.Array, k: jax.Array, v: jax.Array, lengths: np.ndarray) -> jax.Array:
        cache = (x.swapaxes(1, 2) for x in (k, v))
        return jax.nn.dot_product_attention(q[:, None], *cache, key_value_seq_lengths=lengths)[:, 0]

    q, cache = _normal(16, 32, 128), _normal(16, 8, 8192, 128)
    for name, lengths in ("full", np.full(16, 8192)), ("1/8 full", np.linspace(512, 1536, 16)):
        live = int(2 * cache.nbytes * lengths.mean() / 8192)
        arguments = q, cache, cache, lengths.astype(np.int32)
        yield Case(
            f"decode_attention, {name}", jax_nki.decode_attention, arguments, 0, live, 0, plain
        )


def _loop(name: str, run: Callable[..., Any], *arguments: Any, **fields: Any) -> Case:
    """`run` takes `jax_nki` or `lax`, and then the arguments."""
    ours, plain = (jax.jit(functools.partial(run, control)) for control in (jax_nki, lax))
    return Case(name, ours, arguments, plain=plain, **fields)


def loops() -> Iterator[Case]:
    def repeated(step: Callable[..., Any]) -> Callable[..., Any]:
        return lambda control, n, x, y: control.fori_loop(0, n, lambda _, x: step(x, y), x)

    n, h, w = 16, _normal(512, 2048), _normal(2048, 2048, scale=2048**-0.5)
    run = repeated(lambda h, w: jnp.tanh(h @ w))
    yield _loop("loop of tanh(h @ w)", run, n, h, w, macs=n * h.size * 2048)
    run, big = repeated(lambda v, w: jnp.tanh(w @ v)), _normal(8192, 8192, scale=8192**-0.5)
    yield _loop("loop of tanh(w @ v)", run, n, _normal(8192), big, hbm_bytes=n * big.nbytes)
    run = repeated(lambda x, y: 0.5 * x + y)
    yield _loop("loop of 0.5 * x + y", run, n, big, big, hbm_bytes=3 * n * big.nbytes)


def solvers() -> Iterator[Case]:
    def step(a: jax.Array, x: Any, r: Any, p: Any, size: Any) -> Any:
        image = a @ p
        along = size / (p @ image)
        x, r = x + along * p, r - along * image
        return x, r, r + (r @ r) / size * p, r @ r

    def counted(control: Any, n: jax.Array, a: jax.Array, b: jax.Array) -> jax.Array:
        return control.fori_loop(0, n, lambda _, state: step(a, *state), (0 * b, b, b, b @ b))[0]

    def until_small(control: Any, n: jax.Array, a: jax.Array, b: jax.Array) -> jax.Array:
        return control.while_loop(
            lambda state: (state[0] < n) & (state[-1] > 1e-12),
            lambda state: (state[0] + 1, *step(a, *state[1:])),
            (0, 0 * b, b, b, b @ b),
        )[1]

    root = np.random.default_rng(0).standard_normal((1024, 1024), np.float32) / 32
    a, steps = root @ root.T + np.eye(1024, dtype=np.float32) / 10, 20
    for name, run in ("fori_loop", counted), ("while_loop", until_small):
        yield _loop(f"conjugate gradient, {name}", run, steps, a, root[0], hbm_bytes=a.nbytes)


def _tokens(layers: int, w: Any, vocabulary: int, *choices: Any) -> Iterator[Case]:
    weights = sum(2 * x.size for x in jax.tree.leaves((w["layers"], w["head"])))
    for batch, top_k in itertools.product(*choices):
        name = f"token, {layers} x {vocabulary}, batch {batch}, {'top-k' if top_k else 'greedy'}"
        cache = 4 * layers * batch * llama.KV_HEADS * llama.LENGTH * llama.DEPTH

        def run(control: Any, *arguments: Any, top_k: int | None = top_k) -> Any:
            return llama.generate(control, top_k, *arguments)

        yield _loop(name, run, 2, w, jnp.arange(batch), hbm_bytes=weights + cache, is_marginal=True)


def tokens() -> Iterator[Case]:
    """Two layers, where sampling and the loop itself count for most."""
    types = llama.weight_types(2, 32000)
    w = jax.tree.map(lambda x: _normal(*x.shape, scale=x.shape[-2] ** -0.5 / 4), types)
    # Each token makes the next one clearly the likeliest, so rounding cannot change the choice.
    w["embedding"] = jax.random.normal(jax.random.key(0), types["embedding"].shape, jnp.bfloat16)
    w["head"] = jnp.roll(w["embedding"], 1, 0).T / 128
    yield from _tokens(2, w, 32000, (1, 4, 8), (None, 40))


def model() -> Iterator[Case]:
    """All 32 layers, with weights that take no memory. Their results are not checked."""
    for vocabulary, samplers in (32000, (None, 40)), (128256, (40,)):
        yield from _tokens(32, llama.weight_types(32, vocabulary), vocabulary, (1, 8), samplers)


def _limits(case: Case, lnc: int) -> dict[str, float]:
    chip = CHIPS["trn2"]
    return {
        "Tensor": case.macs / (128 * 128 * chip.tensor_hertz * lnc),
        "DMA": case.hbm_bytes / (chip.dma_bytes_per_second * lnc),
        "ring": case.ring_bytes / chip.link_bytes_per_second,
    }


def _check(case: Case, result: Any) -> None:
    if any(isinstance(x, jax.ShapeDtypeStruct) for x in jax.tree.leaves(case.arguments)):
        return
    expected = (case.plain or case.fun)(*case.arguments)
    for found, wanted in zip(*map(jax.tree.leaves, (result, expected)), strict=True):
        tolerance = {"bfloat16": 2**-5, "float32": 1e-4}.get(wanted.dtype.name, 0)
        error = jnp.abs(found.astype("f4") - wanted.astype("f4")).max()
        assert error <= tolerance * jnp.abs(wanted).max(), f"{case.name} is off by {error}"


def _estimate(case: Case, lnc: int, prints_report: bool, earlier: dict[str, float]) -> str:
    """One row of the table. `earlier` has the seconds of the cases so far, and gains this one's."""
    with jax_nki.target("trn2", lnc=lnc):
        seconds = nbytes = 0.0
        if case.is_marginal:
            before = jax_nki.profile(case.fun, case.arguments[0] - 1, *case.arguments[1:])
            seconds, nbytes = -before.estimated_seconds, -before.hbm_bytes
        report = jax_nki.profile(case.fun, *case.arguments)
    _check(case, report.result)
    seconds, nbytes = seconds + report.estimated_seconds, nbytes + report.hbm_bytes
    seconds -= earlier[case.includes] if case.includes else 0
    earlier[case.name] = seconds
    engine, limit = max(_limits(case, lnc).items(), key=lambda item: item[1])
    traffic = f"{nbytes / case.hbm_bytes:.2f}" if case.hbm_bytes else ""
    row = f"{case.name:40}{1e3 * seconds:14.3f}{report.bound:>9}{1e3 * limit:11.3f}{engine:>8}"
    return f"{row}{limit / seconds:7.0%}{traffic:>7}" + f"\n{report}" * prints_report


def main() -> None:
    every = rings, ring_attention, experts, attention, loops, solvers, tokens, model
    groups = {group.__name__: group for group in every}
    parser = argparse.ArgumentParser(prog="python -m benchmarks.estimates", description=__doc__)
    parser.add_argument("--only", choices=groups, help="one group of kernels")
    parser.add_argument("--lnc", type=int, choices=(1, 2), default=1)
    parser.add_argument("--reports", action="store_true", help="print each whole report")
    options = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", _RANKS)
    header = f"{'estimate, ms':>14}{'busiest':>9}{'limit, ms':>11}{'set by':>8}{'share':>7}"
    print(f"{'':40}{header}{'bytes':>7}")
    for group in [groups[options.only]] if options.only else groups.values():
        earlier: dict[str, float] = {}
        for case in group():
            print(_estimate(case, options.lnc, options.reports, earlier), flush=True)


if __name__ == "__main__":
    main()
