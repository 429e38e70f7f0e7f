"""Every test runs on 8 CPU devices, with JAX's strictest promotion rules."""

import contextlib

import jax
import pytest

jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 8)
jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_numpy_dtype_promotion", "strict")

import jax_nki  # noqa: E402 (makes `import nki` work in every test module)


def pytest_report_header():
    return f"jax {jax.__version__}, jax_nki from {jax_nki.__path__[0]}"


@pytest.fixture(autouse=True)
def no_neuron_variables(monkeypatch):
    monkeypatch.delenv("NEURON_PLATFORM_TARGET_OVERRIDE", raising=False)
    monkeypatch.delenv("NEURON_LOGICAL_NC_CONFIG", raising=False)


@pytest.fixture(params=["reference", "lnc1", "lnc2"])
def form(request):
    """Runs a test on the reference, and on the simulated kernels with one core and with two."""
    with contextlib.ExitStack() as stack:
        if request.param != "reference":
            stack.enter_context(jax_nki.target("trn2", lnc=int(request.param[-1])))
            stack.enter_context(jax_nki.simulate())
        yield request.param
