"""The adapter: which `nki` is imported, versions, targets, and recording beside AWS's package."""

import importlib
import inspect
import sys
import textwrap
import types

import jax
import numpy as np
import pytest
from neuron_double import PACKAGE_PATH, installed, lower_for_neuron
from support import run_python

import jax_nki
import nki
import nki.language as nl
from jax_nki.backends import sdk
from jax_nki.lang.nki import MODULES

X = np.arange(32, dtype=np.float32).reshape(4, 8)


def copy(x):
    out = nl.ndarray(x.shape, x.dtype, nl.shared_hbm)
    nl.store(out, nl.load(x))
    return out


def printed_by(code, path):
    done = run_python("-c", textwrap.dedent(code), PYTHONPATH=str(path))
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


@pytest.mark.parametrize("placeholder", ["", "raise ImportError('wrong package')"])
def test_a_placeholder_gives_way_to_our_nki(tmp_path, placeholder):
    (tmp_path / "nki").mkdir()
    (tmp_path / "nki" / "__init__.py").write_text(placeholder)
    code = """
        import jax, jax_nki, nki.isa.constants, nki.language as nl
        jax.config.update("jax_num_cpu_devices", 3)  # It fails once a back end has started.
        print(nl.__name__, len(jax.devices()))
        try:
            jax_nki.backends.sdk.require()
        except ImportError as error:
            print(error)
    """
    first, message = printed_by(code, tmp_path).splitlines()
    assert first == "jax_nki.lang.nki.language 3"
    assert "placeholder" in message


def test_the_sdks_package_stays_the_one_imported_and_its_kernels_run_on_cpu():
    code = """
        import numpy as np, jax_nki, nki, nki.language as nl
        from nki.isa import dma_copy

        @nki.jit
        def square(x):
            out = nl.ndarray(x.shape, x.dtype, buffer=nl.shared_hbm)
            dma_copy(out, nl.square(nl.load(x)))
            return out

        print(jax_nki.kernel(square)(np.float32([[2, 3]])), nl.__name__, dma_copy.__module__)
    """
    assert printed_by(code, PACKAGE_PATH) == "[[4. 9.]] nki.language nki.isa"


@pytest.mark.parametrize(
    ("source", "imported", "message"),
    [
        ("__version__ = '0.1.0'; jit = lambda f: f", "nki", "the version installed is 0.1.0"),
        (
            "raise OSError('no libnrt')",
            "jax_nki.nki_package",
            "fails to import with OSError('no libnrt')",
        ),
    ],
)
def test_an_old_or_broken_sdk_stops_only_the_lowering(tmp_path, source, imported, message):
    (tmp_path / "nki").mkdir()
    (tmp_path / "nki" / "__init__.py").write_text(source)
    code = """
        import jax, jax_nki, nki
        jax.config.update("jax_num_cpu_devices", 3)  # It fails once a back end has started.
        load, x = jax.jit(lambda x, i: jax_nki.load_tile(x, i, (2,))), jax.numpy.arange(4.0)
        with jax_nki.simulate(), jax_nki.target("trn2", lnc=1):
            print(nki.__name__, load(x, 3))
            try:
                load.trace(x, 3).lower(lowering_platforms=("neuron",))
            except ImportError as error:
                print(error)
    """
    first, error = printed_by(code, tmp_path).splitlines()
    assert first == f"{imported} [3. 0.]"
    assert message in error and "pip install" in error


def test_a_missing_sdk_says_what_to_install():
    with (
        jax_nki.target("trn2", lnc=1),
        pytest.raises(ImportError, match=r"not installed.*pip install 'jax_nki\[neuron\]'"),
    ):
        lower_for_neuron(jax_nki.kernel(copy), X)


@pytest.mark.parametrize(
    ("version", "jax_version", "message"),
    [
        ("0.6.0", "0.10.0", r"needs NKI 0\.7 or 0\.8.*0\.6\.0.*pip install"),
        ("0.9.0", "0.10.0", r"needs NKI 0\.7 or 0\.8.*0\.9\.0.*pip install"),
        ("0.7.0b1", "0.10.1", r"supports JAX 0\.10\.0, not 0\.10\.1.*jax==0\.10\.0"),
        ("0.8.0", "0.12.1", r"supports JAX 0\.10\.0 to 0\.11\.2, not 0\.12\.1.*jax==0\.11\.2"),
    ],
)
def test_an_unsupported_sdk_says_what_to_install(version, jax_version, message):
    with installed(version, jax_version=jax_version), pytest.raises(ImportError, match=message):
        lower_for_neuron(jax_nki.kernel(copy), X)


def test_versions_may_have_suffixes():
    with installed("0.8.1+123.gabc", jax_version="0.11.2.dev20261101"):
        assert sdk.require() == (0, 8)


@pytest.mark.parametrize(
    ("kind", "chip", "lnc", "expected"),
    [
        ("NC_v2", "trn3", 2, ("trn1", 1)),
        ("NC_v3", None, None, ("trn2", 1)),
        ("NC_v3d", None, 1, ("trn2", 2)),
        ("nc_V4D", None, None, ("trn3", 2)),
        ("something new", "gen4", 2, ("trn3", 2)),
        (None, "inf2", None, ("trn1", None)),
        (None, None, None, (None, None)),
    ],
)
def test_the_device_outranks_the_environment(monkeypatch, kind, chip, lnc, expected):
    if kind is not None:
        monkeypatch.setattr(jax, "devices", lambda _: [types.SimpleNamespace(device_kind=kind)])
    with installed(chip=chip, lnc=lnc):
        assert sdk.device_target() == expected


@pytest.mark.parametrize(
    "variable", ["NEURON_PLATFORM_TARGET_OVERRIDE", "NEURON_LOGICAL_NC_CONFIG"]
)
def test_a_bad_variable_is_named(monkeypatch, variable):
    monkeypatch.setenv(variable, "4")
    with pytest.raises(ValueError, match=f"{variable} is '4'; unset it, or use one of"):
        sdk.device_target()


def test_unwrap():
    assert sdk.unwrap(copy) == sdk.unwrap(nki.jit(copy)) == (copy, None)
    assert sdk.unwrap(nki.jit(copy)[1]) == (copy, 1)
    with installed() as double:
        assert sdk.unwrap(double.nki.jit(copy)) == (copy, None)
        assert sdk.unwrap(double.nki.jit(copy)[2]) == (copy, 2)


def test_our_functions_take_the_parameters_of_the_reference():
    with installed() as double:
        tables = importlib.import_module("nki._signatures")
        compared = set()
        for module in ("isa", "language", "collectives"):
            table = getattr(tables, module.upper())
            for name, expected in double.nki._tracer.signatures(table).items():
                ours = vars(MODULES[f"nki.{module}"]).get(name)
                if ours is None or getattr(ours, "_compute", ours) is None:
                    continue
                found = inspect.signature(ours).parameters
                assert list(found) == list(expected.parameters), name
                for each in expected.parameters.values():
                    assert each.default is each.empty or found[each.name].default is not each.empty
                compared.add(name)
    assert compared >= {"dma_copy", "fori_loop", "collective_permute_implicit_reduce", "ndarray"}


LIBRARY = {
    "helpers": """
        import functools
        import nki
        import nki.language as nl
        from nki.isa import tensor_scalar
        from nki.language import load

        @nki.jit
        def add(tile, amount):
            tensor_scalar(tile, tile, nl.add, amount)

        class Adder(nl.NKIObject):
            method = staticmethod(tensor_scalar)

            def __call__(self, tile, amount, call=tensor_scalar):
                call(tile, tile, nl.add, amount)
                self.method(tile, tile, nl.add, amount)

        STEPS = {"add": [(functools.partial(add, amount=4),)]}
        AMOUNTS = {nl.add: 8}
    """,
    "late": """
        import nki
        import nki.isa as nisa
        from helpers import add, nl

        @nki.jit
        def add_late(tile):
            add(tile, 16)
            nisa.tensor_scalar(tile, tile, nl.add, 32)
    """,
    "entry": """
        import helpers

        def make(fail):
            import nki.isa as enclosed

            def kernel(x):
                import nki.language as nl
                from late import add_late

                tile = helpers.load(x)
                helpers.Adder()(tile, 1)
                helpers.STEPS["add"][0][0](tile)
                helpers.add(tile, helpers.AMOUNTS[nl.add])
                add_late(tile)
                out = nl.ndarray(x.shape, x.dtype, nl.shared_hbm)
                enclosed.dma_copy(out, tile)
                if fail:
                    raise ZeroDivisionError
                return out

            return kernel
    """,
}


@pytest.fixture
def library(tmp_path, monkeypatch):
    for name, source in LIBRARY.items():
        (tmp_path / f"{name}.py").write_text(textwrap.dedent(source))
    monkeypatch.syspath_prepend(tmp_path)
    with installed() as double:
        yield double
    for name in LIBRARY:
        sys.modules.pop(name, None)


def contents(modules):
    return {(name, key): id(x) for name in modules for key, x in vars(sys.modules[name]).items()}


@pytest.mark.parametrize("fail", [False, True])
def test_recording_reaches_every_helper_and_leaves_no_trace(library, fail):
    kernel = importlib.import_module("entry").make(fail)
    watched = ["entry", "helpers", *(name for name in sys.modules if name.split(".")[0] == "nki")]
    before, finders = contents(watched), list(sys.meta_path)
    if fail:
        with pytest.raises(ZeroDivisionError):
            jax_nki.kernel(kernel)(X)
    else:
        np.testing.assert_array_equal(jax_nki.kernel(kernel)(X), X + 62)
    assert (contents(watched), sys.meta_path) == (before, finders)
    assert "nki.typing" not in sys.modules

    helpers, late = sys.modules["helpers"], sys.modules["late"]
    assert late.nisa is library.nki.isa
    assert late.add is helpers.add is helpers.STEPS["add"][0][0].func
    assert type(late.add_late) is library.nki.Kernel
    assert helpers.Adder.method is helpers.Adder.__call__.__defaults__[0] is late.nisa.tensor_scalar
    if not fail:  # The SDK's own tracer can still run it.
        lower_for_neuron(jax_nki.kernel(kernel), X)
        assert library.calls[0].function is kernel


def test_static_arguments_can_be_redirected_too(library):
    theirs = library.nki.collectives.ReplicaGroup([[0, 1]]), {"copy": library.nki.isa.dma_copy}
    with sdk.recording_with_our_nki(copy) as ours:
        group, table = ours(theirs)
        assert group == MODULES["nki.collectives"].ReplicaGroup([[0, 1]])
        assert table["copy"] is MODULES["nki.isa"].dma_copy
    assert theirs[1]["copy"] is library.nki.isa.dma_copy
