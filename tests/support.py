"""Helpers that several test modules share."""

import inspect
import math
import os
import subprocess
import sys

import jax
import numpy as np
from jax.sharding import AxisType, Mesh

import jax_nki  # noqa: F401
import nki.language as nl


def mesh_of(**sizes):
    """A mesh of automatic axes over the first devices: `mesh_of(x=2, y=4)`."""
    devices = np.array(jax.devices()[: math.prod(sizes.values())]).reshape(tuple(sizes.values()))
    return Mesh(devices, tuple(sizes), axis_types=(AxisType.Auto,) * len(sizes))


def per_rank(fun, mesh, **options):
    """Jits `fun` over `mesh`. Every argument and result leads with one entry for each rank."""

    def on_rank(*blocks):
        results = fun(*jax.tree.map(lambda block: block[0], blocks))
        return jax.tree.map(lambda result: result[None], results)

    spec = jax.P(mesh.axis_names)
    return jax.jit(jax.shard_map(on_rank, mesh=mesh, in_specs=spec, out_specs=spec, **options))


def returned(tile):
    """In a kernel: a copy of an SBUF tile in shared HBM, fit to return."""
    out = nl.ndarray(tile.shape, tile.dtype, nl.shared_hbm)
    nl.store(out, tile)
    return out


def marked_line(function, mark="# here"):
    """`file:line` of the line of `function` that ends with `mark`."""
    function = inspect.unwrap(function)
    lines, first = inspect.getsourcelines(function)
    (offset,) = (i for i, line in enumerate(lines) if line.rstrip().endswith(mark))
    return f"{inspect.getsourcefile(function)}:{first + offset}"


def run_python(*arguments, timeout=300, **environment):
    """Runs a fresh interpreter, which can import the tests' helpers."""
    path = os.pathsep.join(filter(None, [os.path.dirname(__file__), os.environ.get("PYTHONPATH")]))
    return subprocess.run(
        [sys.executable, *arguments],
        env=os.environ | {"JAX_PLATFORMS": "cpu", "PYTHONPATH": path} | environment,
        capture_output=True,
        text=True,
        timeout=timeout,
    )


def close(found, expected, tolerance=1e-6):
    """Two pytrees agree, to a tolerance that is both relative and absolute."""
    found, expected = jax.tree.leaves(found), jax.tree.leaves(expected)
    for a, b in zip(found, expected, strict=True):
        assert np.shape(a) == np.shape(b)
        np.testing.assert_allclose(np.float64(a), np.float64(b), tolerance, tolerance)
