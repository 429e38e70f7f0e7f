import contextlib

import pytest

import jax_nki


@pytest.fixture(params=["reference", "lnc1", "lnc2"])
def form(request):
    """Runs a test on the reference, and on the simulated kernel with one core and with two."""
    with contextlib.ExitStack() as stack:
        if request.param != "reference":
            stack.enter_context(jax_nki.target("trn2", lnc=int(request.param[-1])))
            stack.enter_context(jax_nki.simulate())
        yield request.param
