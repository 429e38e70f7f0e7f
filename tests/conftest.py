"""Every test runs on 8 CPU devices, with JAX's strictest promotion rules."""

import contextlib
import gc
import os

import jax
import pytest

jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 8)
jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_numpy_dtype_promotion", "strict")

gc.set_threshold(50_000, 20, 100)  # JAX's caches make each full collection slow.

import jax_nki  # noqa: E402 (makes `import nki` work in every test module)

# The other tests reach JAX only through a kernel call, or through rules that these share.
SENSITIVE_TO_JAX = (
    "tests/codegen/",
    "tests/control/",
    "tests/derivatives/test_check_kernel.py",
    "tests/derivatives/test_whole_kernels.py",
    "tests/faults/test_owners.py",
    "tests/jaxpr/",
    "tests/kernel/",
    "tests/meshes/",
    "tests/neuron/test_lowering.py",
    "tests/rings/test_attention_transforms.py",
    "tests/rings/test_transforms.py",
    "tests/tiles/test_transforms.py",
)
# Each case of these uses other primitives, whose names and parameters change between releases.
SENSITIVE_IN_EVERY_CASE = ("tests/codegen/test_library_functions.py",)


def pytest_addoption(parser):
    help = "run one case of each test that is sensitive to JAX's release"
    parser.addoption("--jax-sensitive", action="store_true", help=help)
    help = "have XLA optimise less, since tests spend most of their time compiling"
    parser.addoption("--quick-xla", action="store_true", help=help)


def pytest_configure(config):
    if not config.getoption("--quick-xla"):
        return
    flags = "--xla_llvm_disable_expensive_passes=true --xla_backend_optimization_level=0"
    if jax.__version_info__ < (0, 11):
        # This older code generator is quicker still, but at level 0 it gets `hypot` wrong.
        flags = flags.replace("=0", "=1") + " --xla_cpu_use_fusion_emitters=false"
    os.environ["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} {flags}"
    jax.config.update("jax_traceback_in_locations_limit", 0)


def pytest_collection_modifyitems(config, items):
    if config.getoption("--jax-sensitive"):
        last_cases = {item.nodeid.partition("[")[0]: item for item in items}.values()
        chosen = {item for item in last_cases if item.nodeid.startswith(SENSITIVE_TO_JAX)}
        chosen |= {item for item in items if item.nodeid.startswith(SENSITIVE_IN_EVERY_CASE)}
        config.hook.pytest_deselected(items=[item for item in items if item not in chosen])
        items[:] = [item for item in items if item in chosen]


def pytest_report_header():
    return f"jax {jax.__version__}, jax_nki from {jax_nki.__path__[0]}"


@pytest.fixture
def numpy_promotion():
    """For a test whose own JAX code mixes dtypes or ranks, which the suite otherwise forbids."""
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield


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
