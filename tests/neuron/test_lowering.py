"""Cross-lowering for Neuron, against the double of AWS's package."""

import dataclasses
import inspect
import os
import stat
import sys
import types
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from neuron_double import assert_neuron_accepts, installed, kernel_calls, lower_for_neuron

import jax_nki
import nki.collectives as our_ncc
import nki.isa as our_nisa
import nki.language as our_nl
from jax_nki import KernelError, KernelWarning

X = np.arange(32, dtype=np.float32).reshape(4, 8)
COUNT = np.array([[3]], np.int32)
LIKE_X = jax.ShapeDtypeStruct(X.shape, X.dtype)

# Each test runs this afresh, so that it imports the double.
SOURCE = """
import nki
import nki.collectives as ncc
import nki.isa as nisa
import nki.language as nl

FACTOR = 2.0

def stored(tile):
    out = nl.ndarray(tile.shape, tile.dtype, nl.shared_hbm)
    nisa.dma_copy(out, tile)
    return out

@nki.jit
def scale(x, factor=2.0, op=nl.multiply, engine=nisa.engine.unknown, dtype=nl.float32):
    tile = nl.load(x, dtype)
    nisa.tensor_scalar(tile, tile, op, getattr(factor, "value", factor), engine=engine)
    return stored(tile)

def scale_by_global(x):
    return scale(x, FACTOR)

def first_of(pair):
    return scale(pair[0])

def flattened(x):
    return scale(x).reshape((32,))

def row_sum(x, count):
    total, trips = nl.zeros((1, 8), nl.float32), nisa.register_alloc()
    nisa.register_load(trips, nl.load(count))
    for i in nl.dynamic_range(trips):
        nisa.tensor_tensor(total, total, nl.load(x[nl.ds(i, 1)]), nl.add)
    return stored(total)

def branch(x, count):
    tile = nl.load(x)
    nl.if_else(nisa.scalar_load(nl.load(count)), lambda: nisa.memset(tile, 0))  # The branch.
    return stored(tile)

def hop(x, groups):
    group = ncc.ReplicaGroup(groups) if isinstance(groups, tuple) else groups
    a, b = (nl.ndarray(x.shape, x.dtype, nl.private_hbm, name) for name in "ab")
    nisa.dma_copy(a, x)
    ncc.collective_permute_implicit_reduce([[a]], [[a]], [[b]], group, nl.add)
    return stored(b)
"""


def kernels():
    module = types.ModuleType("users_kernels")
    exec(compile(SOURCE, "users_kernels.py", "exec"), vars(module))
    return module


@pytest.fixture(params=["0.7.0", "0.8.0"])
def double(request):
    with installed(request.param) as double:
        yield double


@pytest.fixture
def user(double):
    return kernels()


def lowered(fun, *args):
    text = lower_for_neuron(fun, *args)
    assert_neuron_accepts(text)
    return kernel_calls(text)


def was_printed(call):
    return call.function.__module__.startswith("jax_nki_kernel_")


def test_a_hand_written_kernel_goes_untouched(double, user):
    (config,) = lowered(jax_nki.kernel(user.scale), X)
    assert (config["func_name"], config["grid"], config["platform_target"]) == ("scale", 1, "trn2")
    assert double.calls[0].function is user.scale.func


def test_a_reshaped_result_is_no_reason_to_print(double, user):
    lowered(jax_nki.kernel(user.flattened), X)
    assert double.calls[0].function is user.flattened


def test_a_dropped_loop_form_goes_as_a_module_in_a_private_file(double, user):
    assert [each["func_name"] for each in lowered(jax_nki.kernel(user.row_sum), X, COUNT)] == [
        "row_sum"
    ]
    function = double.calls[0].function
    path = Path(sys.modules[function.__module__].__file__)
    assert "nl.fori_loop" in inspect.getsource(function) in path.read_text()
    assert path.parent == Path(os.environ["XDG_CACHE_HOME"], "jax_nki")
    assert stat.S_IMODE(path.parent.stat().st_mode) == 0o700

    source = path.read_text()
    path.write_text("cut short")
    lowered(jax_nki.kernel(user.row_sum), X, COUNT)
    assert list(path.parent.iterdir()) == [path]
    assert path.read_text() == source


def test_a_cache_directory_that_others_can_write_to_is_not_used(double, user):
    shared = Path(os.environ["XDG_CACHE_HOME"], "jax_nki")
    shared.mkdir()
    shared.chmod(0o777)
    lowered(jax_nki.kernel(user.row_sum), X, COUNT)
    assert not list(shared.iterdir())
    assert Path(inspect.getsourcefile(double.calls[0].function)).is_file()


@pytest.mark.parametrize("size", [1, 7])
def test_vmap_is_one_call(double, user, size):
    batched = jax.vmap(jax.vmap(jax_nki.kernel(user.row_sum), (None, 0)), (0, None))
    assert len(lowered(batched, np.stack([X] * size), np.stack([COUNT] * 2))) == 1
    assert double.calls[0].program.outputs[0].shape == (size, 2, 1, 8)


def test_lnc_comes_from_the_kernel_then_the_context_then_the_environment(user, monkeypatch):
    monkeypatch.setenv("NEURON_LOGICAL_NC_CONFIG", "2")
    assert lowered(jax_nki.kernel(user.scale), X)[0]["grid"] == 2
    with jax_nki.target("trn3", lnc=1):
        (config,) = lowered(jax_nki.kernel(user.scale), X)
        assert (config["grid"], config["platform_target"]) == (1, "trn3")
        assert lowered(jax_nki.kernel(user.scale[2]), X)[0]["grid"] == 2
        assert lowered(jax_nki.kernel(user.row_sum, lnc=2), X, COUNT)[0]["grid"] == 2
    assert os.environ["NEURON_PLATFORM_TARGET_OVERRIDE"] == "trn2"


def test_statics_are_given_in_the_sdks_types(double, user):
    statics = np.float32(3), our_nl.add, our_nisa.engine.vector, our_nl.bfloat16
    lowered(lambda x: jax_nki.kernel(user.scale)(x, *statics), X)
    factor, op, engine, dtype = double.calls[0].statics.values()
    assert (type(factor), factor, type(dtype), dtype) == (float, 3.0, str, "bfloat16")
    assert op is user.nl.add
    assert engine is user.nisa.engine.vector


@dataclasses.dataclass
class Shown:
    value: float


@dataclasses.dataclass
class Hidden:
    value: float = dataclasses.field(repr=False)


def factors(double):
    return [
        each.arguments["operand0"]
        for call in double.calls
        for each in call.program.instructions()
        if each.spec.name == "tensor_scalar"
    ]


@pytest.mark.parametrize("out_shape", [None, LIKE_X])
@pytest.mark.parametrize("kind", [float, np.float32, Shown, Hidden, lambda x: Shown(np.float32(x))])
def test_the_sdks_cache_never_confuses_two_statics(double, user, kind, out_shape):
    scale = jax_nki.kernel(user.scale, out_shape=out_shape)
    lowered(lambda x: scale(scale(x, kind(3.0)), kind(5.0)), X)
    assert factors(double) == [3.0, 5.0]
    if kind in (float, np.float32, Shown):
        assert double.calls[0].function is user.scale.func


@pytest.mark.parametrize("out_shape", [None, LIKE_X])
@pytest.mark.parametrize("wrap_again", [False, True])
def test_the_sdks_cache_never_hides_a_changed_global(double, user, out_shape, wrap_again):
    scale = jax_nki.kernel(user.scale_by_global, out_shape=out_shape)
    lowered(scale, X)
    user.FACTOR = 9.0
    lowered(jax_nki.kernel(user.scale_by_global, out_shape=out_shape) if wrap_again else scale, X)
    assert factors(double) == [2.0, 9.0]


def test_an_unchanged_kernel_is_compiled_once(double, user):
    for _ in range(2):
        lowered(jax_nki.kernel(user.scale), X)
    assert double.calls[0] is double.calls[1]


def test_arrays_inside_a_tuple_go_through_the_printer(double, user):
    lowered(jax_nki.kernel(user.first_of), (X, X))
    assert was_printed(double.calls[0])


def test_with_out_shape_each_lane_is_an_untouched_call(double, user):
    scale = jax_nki.kernel(user.scale, out_shape=LIKE_X)
    assert len(lowered(jax.vmap(scale), np.stack([X] * 3))) == 3
    assert all(call.function is user.scale.func for call in double.calls)


def test_a_wrong_out_shape_is_refused(user):
    scale = jax_nki.kernel(user.scale, out_shape=jax.ShapeDtypeStruct((8, 4), jnp.float32))
    with pytest.raises(KernelError, match=r"scale.*float32\[4, 8\].*out_shape.*float32\[8, 4\]"):
        lowered(scale, X)


def test_with_out_shape_arrays_must_be_arguments_of_their_own(user):
    with pytest.raises(KernelError, match="each an argument of its own"):
        lowered(jax_nki.kernel(user.first_of, out_shape=LIKE_X), (X, X))


def test_a_feature_of_nki_08_is_refused_at_its_line_under_07(double, user):
    if double.nki.__version__ == "0.8.0":
        assert len(lowered(jax_nki.kernel(user.branch), X, COUNT)) == 1
        return
    with pytest.raises(KernelError, match=r"nl\.if_else needs NKI 0\.8") as error:
        lowered(jax_nki.kernel(user.branch), X, COUNT)
    assert SOURCE.splitlines()[error.value.location.line - 1].endswith("# The branch.")


def test_the_sdks_simulator_is_refused(user, monkeypatch):
    monkeypatch.setenv("NKI_SIMULATOR", "1")
    with pytest.raises(ValueError, match=r"NKI_SIMULATOR.*unset it"):
        lowered(jax_nki.kernel(user.scale), X)


def mesh_of(devices):
    return Mesh(np.reshape(devices, (-1, 4)), ("x", "y"), axis_types=(AxisType.Auto,) * 2)


def lowered_ring(user, mesh, axis, wrap=tuple, ambient=False):
    def step(x):
        return jax_nki.kernel(user.hop)(x, wrap(jax_nki.replica_groups(axis)))

    spec = P(("x", "y"))
    mapped = jax.shard_map(step, mesh=None if ambient else mesh, in_specs=spec, out_specs=spec)
    x = jax.ShapeDtypeStruct((mesh.size, 8), jnp.float32, sharding=NamedSharding(mesh, spec))
    return lowered(mapped, x)


@pytest.mark.parametrize("wrap", [tuple, our_ncc.ReplicaGroup])
def test_a_ring_under_shard_map(double, user, wrap):
    (config,) = lowered_ring(user, mesh_of(jax.devices()), "y", wrap)
    assert config["has_collectives"]
    assert double.calls[0].function is user.hop
    assert [use.groups for use in double.calls[0].program.rank_uses] == [
        ((0, 1, 2, 3), (4, 5, 6, 7))
    ]


def test_a_ring_on_an_abstract_mesh(double, user):
    mesh = AbstractMesh((2, 32), ("x", "y"), axis_types=(AxisType.Auto,) * 2)
    lowered_ring(user, mesh, "y")
    assert double.calls[0].statics["groups"] == (tuple(range(32)), tuple(range(32, 64)))


@pytest.mark.parametrize("ambient", [False, True])
@pytest.mark.parametrize("part", [slice(None, None, -1), slice(4, 8)])
def test_a_mesh_out_of_device_order_is_refused(user, part, ambient):
    mesh = mesh_of(jax.devices()[part])
    with jax.set_mesh(mesh if ambient else None), pytest.raises(KernelError) as error:
        lowered_ring(user, mesh, "y", ambient=ambient)
    assert str(list(range(8))[part]) in str(error.value)
    assert 'jax_nki.target(collectives="xla")' in str(error.value)


def test_the_first_devices_make_a_good_mesh(user):
    assert len(lowered_ring(user, mesh_of(jax.devices()[:4]), "y")) == 1


def test_a_group_that_may_form_no_ring_is_warned_of(user):
    with pytest.warns(KernelWarning, match=r'\[0, 4\].*trn2.*collectives="xla"'):
        lowered_ring(user, mesh_of(jax.devices()), "x")
    with jax_nki.target("trn3"):  # It is switched, so strided groups do.
        assert len(lowered_ring(user, mesh_of(jax.devices()), "x")) == 1


@pytest.mark.parametrize(
    ("fun", "complaint"),
    [
        (lambda x: jax.lax.while_loop(lambda v: v.sum() < 9, jnp.exp, x), "a loop"),
        (lambda x: jax.lax.cond(x.sum() < 9, jnp.exp, jnp.sin, x), "a conditional"),
        (lambda x: jax.ffi.ffi_call("other", LIKE_X)(x), "the custom call other"),
        (lambda x: jax.lax.reduce_precision(x, 8, 7), "reduce_precision"),
        (lambda x: jnp.argmax(x), "a variadic reduction"),
        (lambda x: x.astype(jnp.int32) @ x.astype(jnp.int32).T, "an integer dot"),
        (lambda x: x.astype(jnp.complex64), "complex"),
    ],
)
def test_the_check_on_modules_notices(fun, complaint):
    with pytest.raises(AssertionError, match=f"Neuron does not support .*{complaint}"):
        lowered(fun, X)


def test_the_double_refuses_what_the_sdk_does(double, user):
    with pytest.raises(AttributeError, match="dynamic_range"):
        double.nki.jit(user.row_sum)(jnp.asarray(X), jnp.asarray(COUNT))
    for misuse in (bool, lambda register: register + 1):
        with pytest.raises(TypeError, match="VirtualRegister has no arithmetic"):
            double.nki.jit(lambda x, f=misuse: f(user.nisa.register_alloc()))(jnp.asarray(X))
    with pytest.raises(TypeError, match="unexpected keyword argument 'mask'"):
        double.nki.jit(lambda x: user.nisa.dma_copy(x, x, mask=None))(jnp.asarray(X))
