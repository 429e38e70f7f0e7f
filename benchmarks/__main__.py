"""Runs the benchmarks, checking each result before timing it."""

import argparse
import importlib
import os
import pkgutil
import platform

import jax

import benchmarks
from benchmarks.timing import measure
from jax_nki.backends.cpu.library import cpu_level


def main() -> None:
    modules = {module.name for module in pkgutil.iter_modules(benchmarks.__path__)}
    names = sorted(modules - {"__main__", "estimates", "llama", "scaling", "timing"})
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(names)}; all by default")
    chosen = parser.parse_args().names or names
    if unknown := set(chosen) - set(names):
        parser.error(f"there is no benchmark {min(unknown)}; choose from {', '.join(names)}")

    jax.config.update("jax_platforms", "cpu")
    print(f"JAX {jax.__version__}, {os.cpu_count()} {platform.machine()} cores, {cpu_level()}")
    print(f"{'':40}{'ours, ms':>10}{'JAX, ms':>10}{'ratio':>8}{'goal':>8}{'Pallas, ms':>12}")
    for name in chosen:
        for comparison in importlib.import_module(f"benchmarks.{name}").comparisons():
            ours, plain, *pallas = measure(comparison)
            times = f"{1e3 * ours:10.2f}{1e3 * plain:10.2f}"
            ratios = f"{ours / plain:8.2f}{comparison.goal:8.2f}"
            interpreted = "".join(f"{1e3 * each:12.2f}" for each in pallas)
            print(f"{comparison.name:40}{times}{ratios}{interpreted}", flush=True)


if __name__ == "__main__":
    main()
