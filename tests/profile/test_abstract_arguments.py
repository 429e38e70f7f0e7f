"""`profile` on `jax.ShapeDtypeStruct`s, which stand for zeros."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import mesh_of

import jax_nki


def affine(params, n):
    return jax_nki.fori_loop(0, n, lambda _, x: x @ params["w"] + params["b"], params["b"])


def test_they_give_the_report_that_zeros_do():
    params = {"w": jnp.zeros((256, 256), jnp.bfloat16), "b": jnp.ones(256, jnp.bfloat16)}
    mixed = params | {"w": jax.ShapeDtypeStruct((256, 256), jnp.bfloat16)}
    real, abstract = (jax_nki.profile(jax.jit(affine), params=x, n=3) for x in (params, mixed))
    np.testing.assert_array_equal(abstract.result, np.ones(256, jnp.bfloat16))
    assert (abstract.hbm_bytes, abstract.macs) == (real.hbm_bytes, 3 * 256 * 256)


@pytest.mark.parametrize(
    "make",
    [lambda: 1.5, lambda: jax.random.key(1), lambda: jnp.ones((0, 3)), lambda: jnp.ones(3, bool)],
)
def test_each_keeps_its_type(make):
    abstract = jax.eval_shape(make)
    assert jax.typeof(jax_nki.profile(lambda x: x, abstract).result) == jax.typeof(make())


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "int8", "float32"])
def test_a_weak_type_keeps_its_dtype(dtype):
    abstract = jax.ShapeDtypeStruct((), dtype, weak_type=True)
    found = jax_nki.profile(lambda x: x, abstract).result
    assert (found.dtype, found.weak_type, found) == (dtype, True, 0)


def test_each_keeps_its_sharding():
    sharding = jax.NamedSharding(mesh_of(x=4), jax.P(None, "x"))
    found = jax_nki.profile(
        lambda x: x, jax.ShapeDtypeStruct((3, 8), "f", sharding=sharding)
    ).result
    assert found.sharding == sharding and not found.any()


def test_they_can_be_donated_and_written_to():
    fun = jax.jit(lambda x: x.at[5].set(2.0), donate_argnums=0)
    assert jax_nki.profile(fun, jax.ShapeDtypeStruct((1 << 16,), "f")).result.sum() == 2


def test_other_arguments_are_passed_as_they_are():
    seen = []
    jax_nki.profile(lambda log, x: log.append(x.shape), seen, jax.ShapeDtypeStruct((2,), "f"))
    assert seen == [(2,)]


@pytest.mark.skipif(sys.platform != "linux", reason="it reads the peak memory from /proc")
def test_they_take_no_memory():
    script = """if True:
        import jax, jax_nki
        step = lambda w: lambda i, x: x + w[i].max(0)
        run = jax.jit(lambda w, n: jax_nki.fori_loop(0, n, step(w), w[0, 0]))
        report = jax_nki.profile(run, jax.ShapeDtypeStruct((512, 1024, 1024), "f"), 512)
        peak = 1024 * int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
        assert report.hbm_bytes >= 2**31 > 2 * peak
    """
    subprocess.run([sys.executable, "-c", script], check=True)
