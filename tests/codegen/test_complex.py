"""Complex numbers, and the special functions that come from their own lowerings, held to XLA."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from codegen_support import assert_near, check_in_a_loop, in_a_loop
from jax import lax
from jax.scipy import special

import jax_nki

RNG = np.random.default_rng(0)
Z, W = (RNG.normal(size=(2, 3, 4, 2)) @ [1, 1j]).astype(np.complex64)


@pytest.mark.usefixtures("numpy_promotion")
def test_arithmetic_and_functions():
    names = "abs angle conj exp exp2 expm1 log log1p sqrt sign square negative reciprocal"
    names += " sin cos tan sinh cosh tanh"
    unary = [*(getattr(jnp, name) for name in names.split()), lax.rsqrt, lax.logistic, jnp.isnan]
    binary = [
        jnp.add,
        jnp.subtract,
        jnp.multiply,
        jnp.divide,
        jnp.power,
        jnp.maximum,
        jnp.equal,
        jnp.not_equal,
    ]

    def fun(z, w):
        return [[f(z) for f in unary], [f(z, w) for f in binary], z**3, z**-2, 2j * z.real]

    check_in_a_loop(fun, Z, np.where(Z.real > 0, Z, W))


@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_nothing_overflows_on_the_way(scale):
    z, w = np.complex64(scale) * Z, np.complex64(scale) * W
    found = in_a_loop(lambda z, w: [z / w, abs(z), jnp.sqrt(z), jnp.log(z)])(z, w)
    assert_near(found, [Z / W, abs(z), np.sqrt(z), np.log(z)])


def test_shapes_indexing_reductions_and_casts():
    def fun(z, w, i):
        return [
            lax.complex(z.real, 2.0).T @ lax.complex(w.real[:1], w.imag),
            jnp.concatenate([z.T, w.T[::-1]]),
            jnp.pad(z, 1, constant_values=1 + 2j),
            z.at[jnp.array([0, 9])].get(mode="fill", fill_value=3j),
            z.at[i].set(w[0]).at[:, jnp.array([1, 1])].add(2j),
            [z.sum(0), z.prod(1), z.cumsum(1), z.cumprod(0), z @ w.conj().T, jnp.sort(z)],
            [
                z.astype(bool),
                z.real.astype(z.dtype),
                jnp.arange(3, dtype=z.dtype),
                jnp.eye(2, dtype=z.dtype),
            ],
        ]

    check_in_a_loop(fun, Z, W, 1)


@pytest.mark.parametrize("shape", [(3, 8), (4, 7), (2, 360)])
@pytest.mark.usefixtures("numpy_promotion")
def test_fourier_transforms(shape):
    def fun(x):
        half = jnp.fft.rfft2(x)
        return (
            half,
            jnp.fft.irfft2(half, shape),
            jnp.fft.fft(x + 1j),
            jnp.fft.ifft2(x),
            jnp.fft.irfft(half),
        )

    check_in_a_loop(fun, RNG.normal(size=shape).astype(np.float32))


def test_a_complex_carry_under_vmap_and_grad():
    def loss(loop, c, n):
        def step(i, z):
            return lax.cond(abs(z) > 1, lambda: z / 3, lambda: z * z + c)

        return abs(loop(0, n, step, c))

    ours = jax.vmap(
        jax.value_and_grad(lambda *args: loss(lambda *a: jax_nki.fori_loop(*a, max_steps=5), *args))
    )
    counts = [5, 0, 2, 3]
    expected = [
        jax.value_and_grad(lambda c, n=n: loss(lax.fori_loop, c, n))(c)
        for c, n in zip(Z[0], counts, strict=True)
    ]
    with jax_nki.simulate():
        assert_near(
            jax.jit(ours)(Z[0], np.int32(counts)), tuple(map(np.stack, zip(*expected, strict=True)))
        )


def test_special_functions():
    def fun(x, p):
        unary = [
            special.gammaln,
            special.digamma,
            special.i0e,
            special.i1e,
            special.log_ndtr,
            special.exp1,
        ]
        return [
            [f(x) for f in unary],
            [
                special.erfinv(p),
                special.ndtri(p),
                special.gammaln(-x),
                special.polygamma(1, x),
                special.zeta(x + 1, p),
            ],
            [
                special.gammainc(x, 3 * p),
                special.betainc(x, 2.0, p),
                jax.grad(lambda a: special.gammainc(a, p).sum())(x),
            ],
        ]

    x, p = np.float32([0.3, 0.9, 1.7, 4.2, 9.5]), np.float32([0.01, 0.3, 0.5, 0.8, 0.999])
    check_in_a_loop(fun, x, p, tolerance=2e-5)


def test_nextafter_is_exact():
    x = np.float32([1, -1, 3e38, np.inf, np.nan])
    check_in_a_loop(lambda x: [jnp.nextafter(x, 0), jnp.nextafter(x, np.inf)], x, tolerance=0)
