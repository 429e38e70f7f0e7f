"""Random whole programs, under JAX's transformations, against `lax`.

`JAX_NKI_PROGRAMS=0:5000` chooses other seeds than the quick ones.
"""

import contextlib
import functools
import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from codegen_support import exactly, splitting_at_random
from control import programs
from control.programs import Scope, State, draw_array
from support import mesh_of, per_rank

import jax_nki

SEEDS = range(*map(int, os.environ.get("JAX_NKI_PROGRAMS", "0:24").split(":")))
TARGETS = [None, ("trn2", 1), ("trn2", 1), ("trn2", 2), ("trn2", 2), ("trn1", 1), ("trn3", 2)]
# Each is applied from the right, and has its weight in the draw.
TRANSFORMS = {
    "": 24,
    "vmap": 16,
    "jvp": 12,
    "grad": 16,
    "vmap grad": 4,
    "grad vmap": 5,
    "jvp vmap": 2,
    "vmap jvp": 2,
    "vmap vmap": 1,
    "jvp grad": 3,
    "grad grad": 3,
    "jvp jvp": 2,
    "grad jvp": 2,
    "grad vmap grad": 0.5,
}
TOLERANCE = 1e-4  # Of the largest finite element of an array, or of 1.


def direction(x):
    return 1 - (jnp.arange(x.size) % 3).astype("float32").reshape(x.shape) * 0.75


def jvp(f, calls):
    def transformed(floats, n, odd):
        tangents = jax.tree.map(lambda x: direction(x) + jnp.zeros_like(x), floats)
        return jax.jvp(lambda floats: f(floats, n, odd), (floats,), (tangents,))

    return transformed


def grad(f, calls):
    def transformed(floats, n, odd):
        def loss(floats):
            results = f(floats, n, odd)
            leaves = jax.tree.leaves(results)  # One gets no cotangent.
            return sum((x * direction(x)).sum() for x in leaves[:1] + leaves[2:]), results

        return jax.grad(loss, has_aux=True)(floats)[::-1]

    return transformed


def vmap(f, calls):
    def transformed(floats, n, odd):
        state, w = floats

        def lane(x, n):
            return f((state._replace(x=x), w), n, odd)

        return calls.vmap(lane)(jnp.stack([state.x, -state.y]), jnp.stack([n, (n + 2) % 4]))

    return transformed


def draw_case(seed):
    """A function of `(calls, floats, n, odd)`, its last three arguments, and how it is run."""
    rng = np.random.default_rng(seed)
    weights = np.array(list(TRANSFORMS.values()))
    transforms = rng.choice(list(TRANSFORMS), p=weights / weights.sum()).split()
    derivatives = [each for each in transforms if each != "vmap"]
    has_large = rng.random() < 0.1 and len(transforms) < 2
    has_mesh = rng.random() < 0.08 and not has_large and "vmap" not in transforms
    generator = programs.Generator(rng, has_large, has_mesh, derivatives[-1:] != ["jvp"])
    depths = [[3, 6, 1], [6, 4, 0.2], [8, 1.5, 0]][len(derivatives)]
    statement = generator.control(generator.choose([0, 1, 2], depths), is_outermost=True)
    uses_on_chip = rng.random() < 0.15

    def function(calls, *args):
        inner = programs.ForOnChip if uses_on_chip and calls is programs.Ours else calls

        def f(floats, n, odd):
            return statement(inner, floats[0], Scope(jnp.int32(0), n, floats[1], odd))

        if inner is not calls:
            f = jax_nki.on_chip(f, max_steps=programs.MOST_TRIPS)
        for name in reversed(transforms):
            f = {"jvp": jvp, "grad": grad, "vmap": vmap}[name](f, calls)
        return f(*args)

    shape, share = generator.choose(programs.SHAPES), generator.choose([0, 0, 0.02, 0.2])
    ranks = (2,) * has_mesh
    x, y, w = (draw_array(rng, ranks + shape, share) for _ in range(3))
    large = draw_array(rng, generator.choose(programs.LARGE_SHAPES), share) if has_large else None
    n = np.int32(generator.choose([0, 1, 2, 3], [1, 2, 6, 6]))
    arguments = (State(x, y, large), w), n, draw_array(rng, ranks + shape, 0.7)
    if has_mesh:
        function = functools.partial(on_a_mesh, function)
    return function, arguments, transforms, generator.choose(TARGETS)


def on_a_mesh(function, calls, floats, n, odd):
    return per_rank(lambda floats, odd: function(calls, floats, n, odd), mesh_of(x=2))(floats, odd)


def assert_agree(found, expected, is_derivative):
    found, expected = np.asarray(found), np.asarray(expected)
    if is_derivative:  # Zero times infinity is NaN only if the zero was not known to be one.
        found = np.where(np.isnan(expected), expected, found)
    scale = max(1, np.abs(expected[np.isfinite(expected)]).max(initial=0))
    if not np.array_equal(found, expected, equal_nan=True):
        np.testing.assert_allclose(found, expected, rtol=0, atol=TOLERANCE * scale, strict=True)


def hastily(fun, *args):
    """In less than half the time of `exactly`, but XLA then gets a few programs wrong."""
    options = {"xla_backend_optimization_level": 0, "xla_cpu_use_fusion_emitters": False}
    return jax.jit(fun, compiler_options=options)(*args)


def check_case(run, function, arguments, transforms, target):
    oracle = programs.ReversibleLax if "grad" in transforms else programs.Lax
    expected = run(functools.partial(function, oracle), *arguments)
    with contextlib.ExitStack() as stack:
        if target is not None:
            stack.enter_context(jax_nki.target(target[0], lnc=target[1]))
            stack.enter_context(jax_nki.simulate())
        found = run(functools.partial(function, programs.Ours), *arguments)
    # A derivative gives the values first, so the first leaves are the program's own results.
    values = len(jax.tree.leaves(arguments[0][0]))
    for position, pair in enumerate(zip(*map(jax.tree.leaves, (found, expected)), strict=True)):
        assert_agree(*pair, is_derivative=position >= values)


@pytest.mark.parametrize("seed", SEEDS)
def test_random_programs(seed):
    if seed % 100 == 99:
        jax.clear_caches()  # Or a long run would keep more compiled code than a process may map.
    for run in hastily, exactly:
        # Later releases lack the quicker code generator. A disagreement is left to the sound one.
        if run is hastily and jax.__version_info__ >= (0, 11):
            continue
        doubt = contextlib.suppress(*[AssertionError] * (run is hastily))
        with doubt, splitting_at_random(seed) if seed % 2 else contextlib.nullcontext():
            return check_case(run, *draw_case(seed))
