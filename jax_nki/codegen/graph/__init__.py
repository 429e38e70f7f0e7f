"""The compiler's intermediate representation: a typed graph of operations on matrices.

Every value is a matrix, because that is what the chip holds. Its rows are dealt over SBUF's
partitions in blocks of at most 128, and its columns lie along each partition.
"""

# ruff: noqa: F401
from jax_nki.codegen.graph.builder import Graph, building, graph
from jax_nki.codegen.graph.nodes import Array, Carry, Loop, LoopResult, Node, Scope
from jax_nki.codegen.graph.printer import format_graph
from jax_nki.codegen.graph.verifier import verify
