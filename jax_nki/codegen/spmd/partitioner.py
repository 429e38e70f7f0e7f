"""Runs the steps of partitioning, and says what they could not split."""

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import jax
from jax.core import ShapedArray
from jax.extend.core import ClosedJaxpr, JaxprEqn
from jax.sharding import AbstractMesh, Mesh, PartitionSpec

from jax_nki.codegen.lower.errors import cannot_compile, combine_errors, location_of, subject_of
from jax_nki.codegen.lower.registry import RULES
from jax_nki.codegen.spmd.annotation import MARKS, annotate, expand_calls, hint_of
from jax_nki.codegen.spmd.equations import collective_axes, is_our_op
from jax_nki.codegen.spmd.rewriting import Body, CollectiveAxes, Gather, Rewriter
from jax_nki.codegen.spmd.wishes import Wishes, adds_to, granted
from jax_nki.ir.errors import KernelWarning
from jax_nki.jaxpr.compound_types import cancel_conversions, is_compound
from jax_nki.jaxpr.decompositions.registry import decompose
from jax_nki.jaxpr.layouts import to_spec
from jax_nki.jaxpr.source_info import line_near
from jax_nki.jaxpr.tracing import avals_of, numpy_promotion

T = TypeVar("T")


class Partitioned(NamedTuple):
    """A jaxpr for each device, and the `shard_map` that it belongs in.

    Attributes:
      unplaced: The types of the inputs that each device gets whole, since nothing says otherwise.
    """

    jaxpr: ClosedJaxpr
    mesh: AbstractMesh | Mesh
    in_specs: tuple[PartitionSpec, ...]
    out_specs: list[PartitionSpec]
    unplaced: list[ShapedArray]

    def on_each_device(self, function: Callable[..., list[jax.Array]]) -> Callable[..., list]:
        mapped = _shard_map(function, self.mesh, self.in_specs, self.out_specs)
        return lambda *operands: mapped(*map(_not_reduced, operands))

    def as_a_device(self, compute: Callable[[], T]) -> T:
        """Calls `compute` where the mesh's axes are manual, as passes on `jaxpr` need."""
        return _as_a_device(self.mesh, compute)


def partition_over_mesh(
    jaxpr: ClosedJaxpr,
    mesh: AbstractMesh | Mesh,
    platform: str | None,
    communication: CollectiveAxes,
) -> Partitioned:
    """Partitions a jaxpr whose inputs and outputs are not keys or complex numbers.

    Raises:
      KernelError: An equation needs the whole of a dimension that an explicit axis has split.
    """
    expanded, typed = expand_calls(jaxpr), mesh.abstract_mesh
    for_inputs = [hint_of(aval, typed) for aval in jaxpr.in_avals]
    for_outputs = [hint_of(aval, typed) for aval in jaxpr.out_avals]

    def partition() -> Partitioned:
        marked = annotate(expanded, typed)
        simple = cancel_conversions(decompose(marked, platform, RULES.__contains__, _waits))
        rewriter = Rewriter(Wishes(simple, for_outputs), communication)
        wishes = [rewriter.wishes[each] for each in simple.jaxpr.invars]
        inputs = list(map(granted, for_inputs, map(granted, wishes)))
        given = zip(for_inputs, wishes, strict=True)
        is_placed = [adds_to(wish, hint) for hint, wish in given]
        finish = functools.partial(Body.results, wishes=for_outputs)
        with numpy_promotion():
            local, outputs = rewriter.local_jaxpr(simple, inputs, finish)
            # An input that is whole for want of a reason may turn out to be used in one layout.
            reads = (rewriter.reads.get(each, ()) for each in simple.jaxpr.invars)
            refined = [
                granted(hint, *read) if len(read) == 1 and not placed else layout
                for hint, read, placed, layout in zip(
                    for_inputs, reads, is_placed, inputs, strict=True
                )
            ]
            if refined != inputs:
                local, outputs = rewriter.local_jaxpr(simple, refined, finish)
        _report(rewriter.gathers, typed, jaxpr)
        found = zip(jaxpr.in_avals, is_placed, inputs, refined, strict=True)
        unplaced = [aval for aval, placed, first, last in found if not placed and first == last]
        specs = tuple(map(to_spec, refined)), [to_spec(each.layout) for each in outputs]
        return Partitioned(local, mesh, *specs, unplaced)

    return _as_a_device(mesh, partition)


def _not_reduced(x: jax.Array) -> jax.Array:
    """A type's reduced axes matter only to its gradient."""
    sharding = jax.typeof(x).sharding
    plain = sharding.update(spec=sharding.spec.update(reduced=frozenset()))
    return jax.sharding.reshard(x, plain) if sharding.spec.reduced else x


def _waits(equation: JaxprEqn) -> bool:
    """What becomes a kernel is decomposed later, when it has a device's shapes."""
    if any(map(is_compound, avals_of(equation.invars))):
        return False
    return (
        equation.primitive.name in MARKS or is_our_op(equation) or bool(collective_axes(equation))
    )


def _shard_map(
    function: Callable[..., T], mesh: AbstractMesh | Mesh, in_specs: object, out_specs: object
) -> Callable[..., T]:
    """Makes all remaining axes manual. The layouts say what varies, so types need not."""
    return jax.shard_map(
        function, mesh=mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False
    )


def _as_a_device(mesh: AbstractMesh | Mesh, compute: Callable[[], T]) -> T:
    found: list[T] = []
    jax.make_jaxpr(_shard_map(lambda: found.append(compute()), mesh, (), None))()
    return found[0]


def _report(gathers: Sequence[Gather], mesh: AbstractMesh, jaxpr: ClosedJaxpr) -> None:
    """Refuses to gather along an explicit axis. An automatic one allows it, but not in silence."""

    def need(gather: Gather) -> str:
        aval = avals_of(gather.equation.invars)[gather.operand]
        return (
            f"needs all of dimension {gather.dim} of {aval.str_short()}, which is split over the "
            f"mesh axes {list(gather.axes)}"
        )

    remedy = "gather it first with jax.sharding.reshard, or split another dimension"
    refused = [each for each in gathers if not set(each.axes).isdisjoint(mesh.explicit_axes)]
    if refused:
        raise combine_errors(
            [cannot_compile(x.equation, f"it {need(x)}; {remedy}") for x in refused]
        )
    for gather in {id(each.equation): each for each in gathers}.values():
        message = (
            f"{subject_of(gather.equation)} {need(gather)}, so an on-chip loop or branch gathers "
            "it each time; move the operation into the shard_map"
        )
        line = location_of(gather.equation) or line_near(jaxpr.jaxpr)
        warnings.warn_explicit(message, KernelWarning, *line)
