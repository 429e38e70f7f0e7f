"""How compiling, running and memory grow with a kernel's size. Each size gets a new process."""

import concurrent.futures
import multiprocessing
import resource
import sys
import time

import jax
import jax.numpy as jnp

import jax_nki
from benchmarks.matmul import tiled_matmul


def _peak_mebibytes() -> float:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak / (2**20 if sys.platform == "darwin" else 2**10)


def _measure(rows: int) -> str:
    lhs_t, rhs = jax.block_until_ready((jnp.ones((4096, rows)), jnp.ones((4096, 4096))))
    before, began = _peak_mebibytes(), time.perf_counter()
    compiled = jax.jit(jax_nki.kernel(tiled_matmul)).lower(lhs_t, rhs).compile()
    ready = time.perf_counter()
    out = compiled(lhs_t, rhs).block_until_ready()
    done, growth = time.perf_counter(), _peak_mebibytes() - before - out.nbytes / 2**20
    assert out.min() == out.max() == 4096
    workspace = compiled.memory_analysis().temp_size_in_bytes / 2**20
    return f"{rows:8}{ready - began:12.2f}{done - ready:14.2f}{growth:14.0f}{workspace:16.2f}"


def main() -> None:
    print("A float32 matmul of [rows, 4096] by [4096, 4096]")
    print("    rows  compile, s  first run, s  program, MiB  workspace, MiB")
    context = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
        print(*pool.map(_measure, (4096, 40960)), sep="\n")


if __name__ == "__main__":
    main()
