"""`jax_nki.kernel` under JAX's transformations."""

import dataclasses
import functools
import itertools
import re
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from support import close, mesh_of, per_rank, returned, run_python

import jax_nki
import nki
import nki.isa as nisa
import nki.language as nl
from jax_nki import KernelError
from jax_nki.modes import current_mode

X, Y = np.random.default_rng(0).normal(size=(2, 3, 5)).astype(np.float32)


@nki.jit
def power_times(x, y, n):
    """`y * x**n`, with `n` read on the chip."""
    base, product = nl.load(x), nl.load(y)
    for _ in nl.dynamic_range(nisa.scalar_load(nl.load(n))):
        nisa.tensor_tensor(product, product, base, nl.multiply)
    return returned(product)


def plain_power_times(x, y, n):
    return y * jnp.prod(jnp.where(jnp.arange(4)[:, None, None] < n[None], x[None], 1.0), 0)


bare = jax_nki.kernel(power_times)
with_reference = jax_nki.kernel(power_times, reference=plain_power_times)


def count(n):
    return np.array([[n]], np.int32)


def custom_calls(fun, *args):
    return len(re.findall(r"stablehlo\.custom_call", jax.jit(fun).lower(*args).as_text()))


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit, jax.checkpoint])
def test_eager_jit_and_remat(transform):
    close(transform(bare)(X, Y, count(3)), Y * X**3)


def test_scan():
    counts = np.arange(4, dtype=np.int32).reshape(4, 1, 1)
    close(jax.lax.scan(lambda y, n: (bare(X, y, n), None), Y, counts)[0], Y * X**6)


def test_a_new_trip_count_neither_retraces_nor_records_again():
    recordings = 0

    def counted(x, y, n):
        nonlocal recordings
        recordings += 1
        return power_times(x, y, n)

    eager = jax_nki.kernel(counted)
    for run, n in itertools.product([eager, jax.jit(eager)], range(3)):
        close(run(X, Y, count(n)), Y * X**n)
    assert recordings == 1


@pytest.mark.parametrize("axes", list(itertools.product([None, 0, 2], [None, 1], [None, 0]))[1:])
def test_vmap_over_any_operands_on_any_axis(axes):
    lanes = [(X * k, Y + k, count(k)) for k in range(4)]
    stacked = [
        lanes[1][i] if axis is None else np.stack([lane[i] for lane in lanes], axis)
        for i, axis in enumerate(axes)
    ]
    close(jax.vmap(bare, axes)(*stacked), jax.vmap(plain_power_times, axes)(*stacked))
    assert custom_calls(jax.vmap(bare, axes), *stacked) == 1


def test_nested_and_empty_vmap():
    xs, ns = np.stack([X, -X]), np.arange(3, dtype=np.int32).reshape(3, 1, 1)

    def nested(f):
        return jax.vmap(jax.vmap(f, (0, None, None)), (None, None, 0), 1)

    close(nested(bare)(xs, Y, ns), nested(plain_power_times)(xs, Y, ns))
    assert custom_calls(nested(bare), xs, Y, ns) == 1
    assert nested(bare)(xs[:0], Y, ns).shape == (0, 3, 3, 5)


def test_writing_to_an_input_never_changes_the_callers_array():
    @jax_nki.kernel
    def add_in_place(x, y):
        nl.store(x[1:], nl.add(nl.load(x[1:]), nl.load(y[1:])))
        return x, y, x[0]

    x, expected = jnp.asarray(X), np.concatenate([X[:1], (X + Y)[1:]])
    for run in (add_in_place, jax.jit(add_in_place)):
        close(run(x, Y), (expected, Y, X[0]))
    close(jax.vmap(add_in_place, (None, 0))(x, np.stack([Y, Y]))[0], np.stack([expected] * 2))
    close(jax.jit(lambda x: add_in_place(x, x)[:2])(x), (np.concatenate([X[:1], 2 * X[1:]]), X))
    np.testing.assert_array_equal(x, X)


@pytest.mark.parametrize("simulated", [False, True])
def test_derivatives_from_the_reference_in_any_order_with_vmap(simulated):
    xs = np.stack([X, Y])

    def derivatives(f):
        def loss(x):
            return jnp.sin(f(x, Y, count(3))).sum()

        return (
            jax.jvp(lambda x, y: f(x, y, count(2)), (X, Y), (Y, X)),
            jax.vmap(jax.grad(loss))(xs),
            jax.grad(lambda xs: jax.vmap(jax.checkpoint(loss))(xs).sum())(xs),
            jax.hessian(loss)(X),
        )

    run = jax.jit(lambda: derivatives(with_reference))
    found = jax_nki.profile(run).result if simulated else run()
    expected = jax.jit(lambda: derivatives(plain_power_times))()
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 1e-4, 1e-4), found, expected)


def test_gradient_of_a_replicated_operand_under_shard_map():
    def gradient(f):
        def loss(x, ys):
            one = lambda x, y: jax.lax.psum(f(x, y[0], count(2)).sum(), "x")  # noqa: E731
            specs = {"in_specs": (jax.P(), jax.P("x")), "out_specs": jax.P()}
            return jax.shard_map(one, mesh=mesh_of(x=2), **specs)(x, ys)

        return jax.jit(jax.grad(loss, (0, 1)))(X, np.stack([X, Y]))

    with jax_nki.simulate():
        close(gradient(with_reference), (2 * X * (X + Y), np.stack([X**2] * 2)))


def test_the_users_custom_vjp_in_any_order_with_vmap():
    @jax.custom_vjp
    def cube(x):
        return bare(x, x, count(2))

    cube.defvjp(lambda x: (cube(x), x), lambda x, g: (3 * bare(x, g, count(2)),))
    xs = np.stack([X, Y])
    close(jax.vmap(jax.grad(lambda x: cube(x).sum()))(xs), 3 * xs**2)
    close(jax.grad(lambda xs: jax.vmap(cube)(xs).sum())(xs), 3 * xs**2)


def test_a_loop_without_a_reference_has_a_derivative_too():
    close(jax.jvp(lambda x: bare(x, Y, count(2)), (X,), (Y,))[1], 2 * X * Y * Y)
    with pytest.raises(KernelError, match=r"'power_times'.*max_steps="):
        jax.grad(lambda x: bare(x, Y, count(1)).sum())(X)
    close(jax.grad(lambda s: (s * bare(X, Y, count(1))).sum())(1.0), (X * Y).sum())


def test_the_reference_runs_unless_simulated_even_from_a_cached_jit():
    marked = jax_nki.kernel(power_times, reference=lambda x, y, n: jnp.zeros_like(x))
    run = jax.jit(marked)

    @jax.jit
    def simulated_inside(*args):
        with jax_nki.simulate():
            return marked(*args)

    close(run(X, Y, count(1)), 0 * X)
    with jax_nki.simulate():
        close(run(X, Y, count(1)), X * Y)
    close(run(X, Y, count(1)), 0 * X)
    close(simulated_inside(X, Y, count(1)), X * Y)


def test_a_reference_with_other_results_is_refused():
    wrong = jax_nki.kernel(power_times, reference=lambda x, y, n: x[0])
    with pytest.raises(KernelError, match=r"reference returns \(float32\[5\]\).*float32\[3, 5\]"):
        wrong(X, Y, count(1))


def test_out_shape():
    like_x = jax.ShapeDtypeStruct(X.shape, X.dtype)
    declared = jax_nki.kernel(power_times, out_shape=like_x)
    close(jax.vmap(declared, (0, None, None))(X[None], Y, count(2)), (Y * X**2)[None])
    unrecordable = jax_nki.kernel(lambda x: nisa.from_the_future(x), out_shape=like_x)
    assert jax.eval_shape(unrecordable, X).shape == X.shape
    with pytest.raises(KernelError, match="out_shape says"):
        jax_nki.kernel(power_times, out_shape=[like_x, like_x])(X, Y, count(2))


def test_arrays_in_containers_and_structured_results():
    @jax_nki.kernel(lnc=2)
    def combine(pair, *, options):
        total = nl.add(nl.load(pair[0]), nl.load(pair[1][0]))
        scaled = nl.multiply(nl.load(options["z"]), options["scale"])
        return {"total": returned(total), "rest": [returned(scaled), None]}

    found = combine((X, [Y]), options={"z": X, "scale": np.float32(2)})
    close(found, {"total": X + Y, "rest": [2 * X, None]})


@dataclasses.dataclass
class Settings:
    values: list


def test_static_arguments_are_cached_by_value_hashable_or_not():
    seen = []

    @jax_nki.kernel
    def fill(settings):
        seen.append(repr(settings.values[0]))
        return returned(nl.full((1, 1), settings.values.pop(), nl.float32))

    values = [1, 1.0, True, 0.0, -0.0, float("nan"), np.float32(2), np.float32(3)]
    settings = Settings([None])
    for value in values * 2:
        settings.values[0] = value
        assert repr(float(fill(settings)[0, 0])) == repr(float(value))
    assert seen == [repr(value) for value in values]


def test_redefinitions_in_a_notebook_are_never_stale():
    cells = {"nl": nl, "returned": returned, "__name__": "__main__"}
    exec("SCALE = 2.0\ndef helper(t): return nl.multiply(t, SCALE)", cells)
    exec("def f(x): return returned(helper(nl.load(x)))", cells)
    first = jax_nki.kernel(cells["f"])
    close(first(X), 2 * X)
    exec("SCALE = 3.0", cells)
    close(first(X), 3 * X)
    exec("def helper(t): return nl.add(t, SCALE)", cells)
    close(first(X), X + 3)
    exec("def f(x): return returned(nl.load(x))", cells)
    close(jax.jit(jax_nki.kernel(cells["f"]))(X), X)


def notebook(*cells):
    names = {"functools": functools, "nl": nl, "np": np, "types": types, "__name__": "__main__"}
    names |= {"kernel": jax_nki.kernel, "times": lambda x, c: returned(nl.multiply(nl.load(x), c))}
    for cell in ("C = 2.0\ndef get(): return C", *cells):
        exec(cell, names)
    return names


@pytest.mark.parametrize(
    "setup, factor, static, change",
    [
        ("", "arg()", "get", "C = 3.0"),
        ("", "arg[0]()", "[get]", "C = 3.0"),
        ("class A:\n def get(self): return C", "arg.get()", "A()", "C = 3.0"),
        ("class A: c = 2.0", "arg.c", "A()", "A.c = 3.0"),
        ("class A(dict): pass\na = A(); a.c = 2.0", "arg.c", "a", "a.c = 3.0"),
        ("table = {'f': get}", "table['f']()", "0", "C = 3.0"),
        ("def f(g=get): return g()", "f()", "0", "C = 3.0"),
        ("f = functools.partial(lambda g: g(), g=get)", "f()", "0", "C = 3.0"),
        ("class A:\n c = property(lambda _: C)\nclass B(A): pass", "B().c", "0", "C = 3.0"),
        ("class A: c = 2.0\na = A()", "a.c", "0", "a.c = 3.0"),
        ("class A: __slots__ = ['c']\na = A(); a.c = 2.0", "a.c", "0", "a.c = 3.0"),
        ("a = types.SimpleNamespace(c=2.0)\ndef f(b): return b.c", "f(a)", "0", "a.c = 3.0"),
        ("a = {'c': [2.0]}", "a['c'][0]", "0", "a['c'][0] = 3.0"),
        ("a = np.array([2.0])", "a[0]", "0", "a += 1"),
    ],
)
def test_a_change_to_anything_that_a_kernel_reaches_is_seen(setup, factor, static, change):
    names = notebook(setup, f"k = kernel(lambda x, arg: times(x, {factor}))")
    close(names["k"](X, eval(static, names)), 2 * X)
    exec(change, names)
    close(names["k"](X, eval(static, names)), 3 * X)


def test_a_change_to_the_reference_is_seen():
    names = notebook("k = kernel(lambda x: times(x, 3.0), reference=lambda x: x * get())")
    close(names["k"](X), 2 * X)
    names["C"] = 3.0
    close(names["k"](X), 3 * X)


@pytest.mark.parametrize("options", ["", "reference=g", "out_shape=np.ones((3, 5), 'f4')"])
def test_logs_and_unrelated_globals_record_nothing_again(options):
    names = notebook(
        "log, other = [], []",
        "def f(x): log.append(x.shape); return times(x, C)",
        "def g(x): other.append(x.shape); return x * C",
        f"k = kernel(f, {options})",
    )
    names["k"](X)
    exec("log.clear(); other.clear(); shape = 1; C = float('2')", names)
    close(names["k"](X), 2 * X)
    assert names["log"] == names["other"] == []


def test_dicts_and_keywords_keep_their_order():
    def difference(entries):
        return returned(nl.subtract(*map(nl.load, entries.values())))

    close(jax_nki.kernel(difference)({"b": X, "a": Y}), X - Y)
    close(jax_nki.kernel(lambda each: difference(each[0]))([{"b": X, 0: Y}]), X - Y)
    by_keyword = jax_nki.kernel(lambda **entries: difference(entries))
    close((by_keyword(b=X, a=Y), by_keyword(a=Y, b=X)), (X - Y, Y - X))


def test_a_reference_sees_no_weak_types():
    product = jax_nki.kernel(
        lambda x, y: returned(nl.multiply(nl.load(x), nl.load(y))), reference=jnp.multiply
    )
    weak, narrow = jnp.full(X.shape, 1.001), jnp.ones(X.shape, jnp.bfloat16)
    with jax.numpy_dtype_promotion("standard"):
        found, tangent = jax.jvp(lambda x: product(x, narrow), [weak], [weak])
    close((found, tangent), (np.full_like(X, 1.001),) * 2)


def test_an_inner_target_keeps_the_choice_of_collectives():
    with jax_nki.target(collectives="xla"), jax_nki.target(lnc=2):
        assert current_mode().collectives == "xla"
        with jax_nki.target(collectives="nki"):
            assert current_mode().collectives == "nki"


def closing_over(y):
    return jax_nki.kernel(lambda x: x, reference=lambda x: x * y)(X)


def of_any_height():
    return jax.ShapeDtypeStruct(jax.export.symbolic_shape("rows, 5"), X.dtype)


@pytest.mark.parametrize(
    "call, kind, words",
    [
        (lambda: jax.jit(closing_over)(Y), KernelError, "reference closes over a traced"),
        (lambda: jax.eval_shape(bare, of_any_height(), Y, count(1)), KernelError, "known sizes"),
        (lambda: jax.jit(bare)(X, Y, 3), KernelError, r"argument n .*static.*\(1, 1\)"),
        (lambda: bare(X[:0], Y, count(1)), KernelError, "argument x .*cannot be empty"),
        (lambda: bare(X, y=Y + 0j, n=count(1)), KernelError, "argument y .*no dtype complex64"),
        (lambda: bare(X, Y, Settings([jnp.ones(1)])), TypeError, "static argument holds"),
        (lambda: jax_nki.kernel(lambda x: 3)(X), KernelError, "returned 3"),
        (lambda: jax_nki.kernel(nl.load)(X), KernelError, "nl.shared_hbm and return that"),
        (lambda: jax_nki.kernel(power_times, lnc=3), ValueError, "lnc is 3"),
        (lambda: jax_nki.kernel(power_times, check="no"), ValueError, "check is 'no'"),
        (lambda: jax_nki.target("trn9"), ValueError, "chip is 'trn9'"),
        (lambda: jax_nki.target("trn1", lnc=2), ValueError, "one core"),
        (lambda: jax_nki.target(collectives="mpi"), ValueError, "collectives is 'mpi'"),
        (lambda: power_times(X, Y, count(1)), KernelError, r"jax_nki.kernel\(power_times\)"),
        (lambda: nl.ndarray((1, 1), nl.int32), KernelError, "only inside a kernel"),
    ],
)
def test_bad_calls(call, kind, words):
    with pytest.raises(kind, match=words):
        call()


def test_the_target_comes_from_the_kernel_then_the_context_then_the_environment(monkeypatch):
    def describe():
        code = 10 * nisa.get_nc_version() + nl.num_programs()
        return returned(nl.full((1, 1), code, nl.int32))

    def seen(**options):
        return int(jax_nki.kernel(describe, **options)()[0, 0])

    assert seen() == 31
    monkeypatch.setenv("NEURON_PLATFORM_TARGET_OVERRIDE", "gen4")
    monkeypatch.setenv("NEURON_LOGICAL_NC_CONFIG", "2")
    assert seen() == 42
    with jax_nki.target("trn1"):
        assert seen() == 21
    with jax_nki.target("trn2"), jax_nki.target(lnc=1):
        assert (seen(), seen(lnc=2)) == (31, 32)


def test_a_sharded_operand_on_an_explicit_mesh_is_never_gathered():
    mesh = jax.make_mesh((2,), ("x",), (AxisType.Explicit,))
    xs = jax.device_put(np.stack([X, Y]), jax.NamedSharding(mesh, jax.P("x")))
    batched = jax.vmap(lambda x: bare(x, x, count(1)))
    for wrap in (lambda function: function, jax.jit):
        with jax.set_mesh(mesh):
            with pytest.raises(ValueError, match=r"sharded.*jax.shard_map"):
                wrap(lambda xs: bare(xs, xs, count(1)))(xs)
            found = wrap(batched)(xs)
        close(found, np.stack([X, Y]) ** 2)
        assert jax.typeof(found) == jax.typeof(xs)
    close(per_rank(lambda x: bare(x, x, count(1)), mesh)(xs), np.stack([X, Y]) ** 2)
    with jax.set_mesh(mesh):
        close(jax.jit(batched)(jax.sharding.reshard(xs, jax.P())), np.stack([X, Y]) ** 2)


def test_the_primitive_is_there_for_remat_policies():
    (equation,) = jax.make_jaxpr(bare)(X, Y, count(1)).eqns
    assert equation.primitive is jax_nki.primitives.kernel_p


def test_importing_starts_no_back_end():
    # Setting the device count fails once a back end has started.
    script = "import jax, jax_nki, nki.isa; jax.config.update('jax_num_cpu_devices', 3)"
    done = run_python("-c", script + "; print(jax.device_count())")
    assert done.stdout.strip() == "3", done.stderr


def test_the_demo():
    done = run_python("-m", "jax_nki", "demo")
    assert done.returncode == 0, done.stderr
    assert "native executor, on 8 CPU devices" in done.stdout
