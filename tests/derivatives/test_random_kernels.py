"""Random programs of instructions: forward mode against finite differences, and reverse against it.

Each program works in place on random windows of a few tiles, inside random loops and branches.
The differences are those of the same steps in NumPy, in float64.
"""

import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_nki
import nki.isa as nisa
import nki.language as nl

ROWS, WIDTH, TILES = 32, 48, 3
SEEDS = range(*map(int, os.environ.get("JAX_NKI_KERNELS", "0:30").split(":")))


def _matmul(dst, a, b, c):
    square = nl.ndarray((ROWS, ROWS), nl.float32)
    nisa.tensor_scalar(square, c.broadcast(1, ROWS), nl.multiply, 0.05)
    product = nl.ndarray(dst.shape, nl.float32, nl.psum)
    nisa.nc_matmul(product, square, a)
    nisa.nc_matmul(product, square, b)
    nisa.activation(dst, nl.tanh, product)


def _through_hbm(dst, a, b, c):
    scratch = nl.ndarray(a.shape, nl.float32, nl.private_hbm)
    nisa.dma_compute(scratch, [a, b], nl.add)
    nisa.dma_copy(dst[5:], scratch[:-5])


def _scan(a, b, c):
    states = [c[:, 0]]
    for x, y in zip(np.tanh(a).T, b.T, strict=True):
        states.append(x * states[-1] + y)
    return np.tanh(np.stack(states[1:], 1))


def _scan_kernel(dst, a, b, c):
    nisa.tensor_tensor_scan(dst, nl.tanh(a), nl.copy(b), nl.copy(c), nl.multiply, nl.add)
    nisa.activation(dst, nl.tanh, dst)


# For each, the calls that it makes, and what `dst` then holds. `c` has one column.
STEPS = [
    (lambda d, a, b, c: nisa.tensor_tensor(d, a, b, nl.subtract), lambda d, a, b, c: a - b),
    (lambda d, a, b, c: nisa.tensor_tensor(d, d, b, nl.add), lambda d, a, b, c: d + b),
    (
        lambda d, a, b, c: nisa.tensor_tensor(d, nl.tanh(a), b, nl.multiply),
        lambda d, a, b, c: np.tanh(a) * b,
    ),
    (lambda d, a, b, c: nisa.tensor_copy(d, a), lambda d, a, b, c: a),
    (
        lambda d, a, b, c: nisa.tensor_copy(d, c.broadcast(1, d.shape[1])),
        lambda d, a, b, c: c + 0 * a,
    ),
    (lambda d, a, b, c: nisa.memset(d, 0.5), lambda d, a, b, c: 0.5),
    (
        lambda d, a, b, c: nisa.activation(d, nl.tanh, a, c, c),
        lambda d, a, b, c: np.tanh(a * c + c),
    ),
    (
        lambda d, a, b, c: nisa.scalar_tensor_tensor(d, nl.sin(a), nl.multiply, c, nl.add, b),
        lambda d, a, b, c: np.sin(a) * c + b,
    ),
    (
        lambda d, a, b, c: nisa.tensor_copy(d, nl.softmax(a)),
        lambda d, a, b, c: np.exp(a) / np.exp(a).sum(1, keepdims=True),
    ),
    (_matmul, lambda d, a, b, c: np.tanh(0.05 * c.T @ (a + b)) + 0 * a),
    (_through_hbm, lambda d, a, b, c: np.vstack([d[:5], (a + b)[:-5]])),
    (_scan_kernel, lambda d, a, b, c: _scan(a, b, c)),
]


def random_block(rng, length, may_nest=True):
    def window(columns):
        step = rng.integers(1, 3)
        start = rng.integers(WIDTH - step * (columns - 1))
        return rng.integers(TILES), slice(start, start + step * (columns - 1) + 1, step)

    block = []
    for _ in range(length):
        columns, kind = rng.integers(2, 24), rng.random()
        if kind < 0.2 and may_nest:
            block.append(("loop" if kind < 0.12 else "branch", random_block(rng, 3, False)))
        elif kind < 0.35:
            block.append(("swap", [window(columns), window(columns)]))
        else:
            block.append(
                (STEPS[rng.integers(len(STEPS))], [window(n) for n in [columns] * 3 + [1]])
            )
    return block


def run_kernel(block, tiles, trips):
    for step, operands in block:
        if step in ("loop", "branch"):
            body = lambda *_, inner=operands: run_kernel(inner, tiles, trips)  # noqa: E731
            nl.fori_loop(0, trips, body) if step == "loop" else nl.if_else(trips - 2, body)
            continue
        views = [tiles[i][:, columns] for i, columns in operands]
        if step != "swap":
            step[0](*views)
        elif nl.num_programs() == 2 and operands[0][0] == 0:
            shared = nl.ndarray((2, *views[0].shape), nl.float32, nl.shared_hbm)
            nl.store(shared[nl.program_id(0)], views[1])
            nisa.core_barrier(shared, (0, 1))
            nisa.dma_copy(views[0], shared[1 - nl.program_id(0)])
            nisa.core_barrier(shared, (0, 1))
        elif nl.num_programs() == 2:
            nisa.sendrecv(nl.copy(views[1]), views[0], *[1 - nl.program_id(0)] * 2, 0)


def run_numpy(block, cores, trips):
    for step, operands in block:
        if step in ("loop", "branch"):
            for _ in range(trips if step == "loop" else int(trips != 2)):
                run_numpy(operands, cores, trips)
            continue
        views = [[tiles[i][:, columns] for i, columns in operands] for tiles in cores]
        results = (
            [x[1].copy() for x in views[::-1]] if step == "swap" else [step[1](*x) for x in views]
        )
        for own, result in (
            zip(views, results, strict=True) if step != "swap" or len(cores) == 2 else ()
        ):
            own[0][...] = result


@pytest.mark.parametrize("seed", SEEDS)
def test_random_kernel(seed):
    rng, lnc, trips = np.random.default_rng(seed), 1 + seed % 2, 1 + seed % 3
    block = random_block(rng, 10)

    @jax_nki.kernel(lnc=lnc, max_steps=3)
    def kernel(own, common, count):
        tiles = [nl.load(own[nl.program_id(0)]), *(nl.load(common[i]) for i in range(TILES - 1))]
        run_kernel(block, tiles, nisa.scalar_load(nl.load(count)))
        out = nl.ndarray((lnc, TILES, ROWS, WIDTH), nl.float32, nl.shared_hbm)
        for i, each in enumerate(tiles):
            nl.store(out[nl.program_id(0), i], each)
        return out

    def maths(own, common):
        cores = np.stack([[each, *common] for each in own])
        run_numpy(block, cores, trips)
        return cores

    def draw():
        return tuple(
            rng.standard_normal((n, ROWS, WIDTH), np.float32) / 2 for n in (lnc, TILES - 1)
        )

    point, direction = draw(), draw()
    up, down = (
        maths(*(x + h * np.float64(d) for x, d in zip(point, direction, strict=True)))
        for h in (1e-6, -1e-6)
    )
    weights = rng.standard_normal(up.shape, np.float32)

    @jax.jit
    def both(*point):
        op = lambda *xs: kernel(*xs, jnp.full((1, 1), trips))  # noqa: E731
        return jax.jvp(op, point, direction)[1], jax.vjp(op, *point)[1](weights)

    with jax_nki.simulate(check_races=True):
        tangent, gradients = jax.tree.map(np.float64, both(*point))
    expected = (up - down) / 2e-6
    np.testing.assert_allclose(tangent, expected, atol=1e-4 * np.abs(expected).max())
    backward = sum(np.vdot(g, d) for g, d in zip(gradients, direction, strict=True))
    assert abs(backward - np.vdot(weights, tangent)) < 2e-5 * np.linalg.norm(tangent)
