import contextlib

import pytest

import jax_nki


@pytest.fixture(params=["reference", "simulated"])
def path(request):
    """Runs the test on the reference lowering, and again on the generated kernel."""
    with jax_nki.simulate() if request.param == "simulated" else contextlib.nullcontext():
        yield request.param
