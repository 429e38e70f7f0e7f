"""Divides a jaxpr's work between the two cores of an LNC2 device.

Each value is either *replicated*, and so computed by both cores, or *split* into halves along one
axis. The result is one jaxpr that both cores run, with the same control flow.
"""

from jax.extend.core import ClosedJaxpr

from jax_nki.codegen.partition.placement import choose_ways
from jax_nki.codegen.partition.rewriting import rewrite
from jax_nki.codegen.partition.sites import find_sites


def partition(jaxpr: ClosedJaxpr) -> ClosedJaxpr:
    """Returns what each core runs, given a jaxpr whose calls have been inlined."""
    ways = choose_ways(find_sites(jaxpr))
    return rewrite(jaxpr, ways) if ways else jaxpr
