"""Side-by-side timings: `python -m benchmarks [name ...]`.

Each module other than `timing` is a benchmark, with a function `comparisons()`.
"""
