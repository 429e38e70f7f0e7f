"""Traces the jaxpr that each device runs, from one that is annotated and decomposed."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
from jax import Array
from jax.extend import source_info_util
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal, Var

from jax_nki import compat
from jax_nki.codegen.lower.registry import RULES
from jax_nki.codegen.spmd import equations
from jax_nki.codegen.spmd.annotation import annotate_p, plain_type, to_global_p, to_local_p
from jax_nki.codegen.spmd.shards import Shard, reshard
from jax_nki.codegen.spmd.wishes import Wish, Wishes, granted, map_within
from jax_nki.codegen.ways import types_in
from jax_nki.jaxpr.control_flow import LoopParams, cond_p, loop_p
from jax_nki.jaxpr.layouts import Layout, MeshAxes, axes_in, local_shape
from jax_nki.jaxpr.masks import split
from jax_nki.jaxpr.tracing import Arrays, Atom, avals_of, trace
from jax_nki.jaxpr.varying import Axes, manual_axes

CollectiveAxes = Callable[[ClosedJaxpr], Axes]  # Finds those along which a jaxpr communicates.


class Gather(NamedTuple):
    """An equation that can only use the whole of a dimension that the mesh `axes` have split."""

    equation: JaxprEqn
    operand: int
    dim: int
    axes: MeshAxes


@dataclasses.dataclass
class Rewriter:
    wishes: Wishes
    collective_axes: CollectiveAxes
    gathers: list[Gather] = dataclasses.field(default_factory=list)

    def local_jaxpr(
        self,
        jaxpr: ClosedJaxpr,
        inputs: Sequence[Layout],
        outputs: Sequence[Wish],
        combined: MeshAxes | None = None,
    ) -> tuple[ClosedJaxpr, list[Layout]]:
        """Returns a device's jaxpr, and the layouts of its results.

        Args:
          outputs: A result stays as it was computed, along the dimensions that these leave open.
          combined: If given, a result that is a reduction is completed only along these axes.
        """
        layouts: list[Layout] = []

        def run(*args: Array) -> Arrays:
            body = _Body(self, jaxpr, list(map(Shard, args, inputs)))
            pairs = list(zip(jaxpr.jaxpr.outvars, outputs, strict=True))
            layouts[:] = (granted(wish, body.shard(atom).layout) for atom, wish in pairs)
            if combined is not None:
                return [body.read_vote(atom, combined) for atom, _ in pairs]
            return list(map(body.read, jaxpr.jaxpr.outvars, layouts))

        mesh, pairs = jax.sharding.get_abstract_mesh(), zip(jaxpr.in_avals, inputs, strict=True)
        types = [plain_type(aval, local_shape(mesh, aval.shape, each)) for aval, each in pairs]
        return trace(run, types), layouts


class _Body:
    """Evaluates one jaxpr's equations on a device's parts."""

    def __init__(self, rewriter: Rewriter, jaxpr: ClosedJaxpr, inputs: Sequence[Shard]) -> None:
        self._rewriter, self._wishes = rewriter, rewriter.wishes
        self._shards = dict(zip(jaxpr.jaxpr.invars, inputs, strict=True))
        self._resharded: dict[tuple[Var, Layout], Array] = {}
        for equation in jaxpr.eqns:
            source = equation.source_info
            with source_info_util.user_context(source.traceback, name_stack=source.name_stack):
                self._shards |= zip(equation.outvars, self._apply(equation), strict=True)

    def shard(self, atom: Atom) -> Shard:
        if isinstance(atom, Literal):
            return Shard(atom.val, ((),) * avals_of([atom])[0].ndim)
        return self._shards[atom]

    def read(self, atom: Atom, layout: Layout) -> Array:
        if isinstance(atom, Literal):
            return reshard(self.shard(atom), layout).local
        if (atom, layout) not in self._resharded:
            moved = reshard(self._shards[atom], layout)
            self._resharded[atom, layout] = moved.local
            if self._shards[atom].partial:
                self._shards[atom] = moved
        return self._resharded[atom, layout]

    def read_vote(self, atom: Atom, axes: MeshAxes) -> Array:
        """Reads a loop's count or condition, on which only the devices along `axes` must agree."""
        return reshard(self.shard(atom).only_combining(axes), ()).local

    def _in(self, atom: Atom, wish: Wish) -> Shard:
        layout = granted(wish, self.shard(atom).layout)
        return Shard(self.read(atom, layout), layout)

    def _apply(self, equation: JaxprEqn) -> Sequence[Shard]:
        primitive, operands = equation.primitive, equation.invars
        if primitive is annotate_p:
            return [self._in(operands[0], equation.params["layout"])]
        if primitive is to_local_p:
            inner = granted(self._wishes[equation.outvars[0]])
            layout = map_within(equation.params["layout"], inner)
            return [Shard(self.read(operands[0], layout), inner)]
        if primitive is to_global_p:
            inner = self.shard(operands[0]).layout
            layout = map_within(equation.params["layout"], inner)
            return [Shard(self.read(operands[0], inner), layout)]
        if primitive is loop_p:
            return self._loop(equation)
        if primitive is cond_p:
            return self._branch(equation)
        if equations.is_identity(equation):
            return list(map(self.shard, operands))
        return self._plain(equation)

    def _plain(self, equation: JaxprEqn) -> Sequence[Shard]:
        held = [self.shard(atom).layout for atom in equation.invars]
        wished = granted(self._wishes[equation.outvars[0]]) if equation.outvars else ()
        splits = equations.choose(equation, held, wished)
        layouts, _ = equations.layouts_for(equation, splits)
        self._note_gathers(equation, held)
        with equation.ctx.manager:
            operands = list(map(self.read, equation.invars, layouts))
            return equations.compute(equation, splits, operands)

    def _note_gathers(self, equation: JaxprEqn, held: Sequence[Layout]) -> None:
        """Notes a gather that nothing asks for, as a reshape to a given sharding does.

        It is also to be expected that the host needs whole arrays, and a scatter all its updates.
        """
        if equation.params.get("sharding") is not None:
            return
        is_plain = equation.primitive.name in RULES and not equation.effects
        if not (is_plain or equations.is_our_op(equation) or equations.collective_axes(equation)):
            return
        ways = equations.mesh_ways(equation)
        for i, layout in enumerate(held[:1] if equations.is_indexed(equation) else held):
            for dim, axes in enumerate(layout):
                count = jax.lax.axis_size(axes) if axes else 1
                fitting = (way.operands[i] for way in ways if way.fits(types_in(equation), count))
                if count > 1 and dim not in fitting:
                    self._rewriter.gathers.append(Gather(equation, i, dim, axes))

    def _loop(self, equation: JaxprEqn) -> Sequence[Shard]:
        loop = LoopParams(**equation.params)
        (count,), consts, carry, xs = loop.split_operands(equation.invars)
        wishes = [self._wishes[each] for each in loop.body.jaxpr.invars]
        _, for_consts, for_carry, for_rows = loop.split_operands(wishes)
        fixed = list(map(self._in, consts, for_consts))
        stacks = [self._in(x, ((), *wish)) for x, wish in zip(xs, for_rows, strict=True)]
        of_consts, of_rows = [x.layout for x in fixed], [x.layout[1:] for x in stacks]
        of_carry = [granted(w, self.shard(x).layout) for x, w in zip(carry, for_carry, strict=True)]
        for_ys = [self._wishes[y][1:] for y in equation.outvars[1 + len(carry) :]]

        # A carry that is whole only for want of a reason takes the layout that the body gives it.
        while True:
            pairs = zip(of_carry, for_carry, strict=True)
            kept = [tuple(a or _if_set(b) for a, b in zip(*pair, strict=True)) for pair in pairs]
            inputs = [(), *of_consts, *of_carry, *of_rows]
            body, outputs = self._rewriter.local_jaxpr(loop.body, inputs, kept + for_ys)
            found, of_ys = split(outputs, len(carry))
            if found == of_carry:
                break
            of_carry = found

        agreeing = tuple(self._rewriter.collective_axes(body)) if loop.is_masked else manual_axes()
        cond = loop.cond and self._local_condition(loop.cond, of_consts + of_carry, agreeing)
        (steps,), final, ys = loop._replace(body=body, cond=cond).bind(
            self.read_vote(count, agreeing),
            *(x.local for x in fixed),
            *map(self.read, carry, of_carry),
            *(x.local for x in stacks),
        )
        layouts = [(), *of_carry, *(((), *row) for row in of_ys)]
        return list(map(Shard, [steps, *final, *ys], layouts))

    def _local_condition(
        self, cond: ClosedJaxpr, inputs: Sequence[Layout], agreeing: MeshAxes
    ) -> ClosedJaxpr:
        local, _ = self._rewriter.local_jaxpr(cond, inputs, [()], agreeing)
        if self._rewriter.collective_axes(local) <= set(agreeing):
            return local
        return self._rewriter.local_jaxpr(cond, inputs, [()])[0]

    def _branch(self, equation: JaxprEqn) -> Sequence[Shard]:
        index, *atoms = equation.invars
        operands = [self._in(atom, self._wishes[atom]) for atom in atoms]

        def local_branches(wishes: Sequence[Wish]) -> list[tuple[ClosedJaxpr, list[Layout]]]:
            inputs, branches = [x.layout for x in operands], equation.params["branches"]
            return [self._rewriter.local_jaxpr(each, inputs, wishes) for each in branches]

        found = local_branches([self._wishes[each] for each in equation.outvars])
        options = zip(*(layouts for _, layouts in found), strict=True)
        layouts = [max(each, key=lambda layout: len(axes_in(layout))) for each in options]
        if any(each != layouts for _, each in found):
            found = local_branches(layouts)
        local = equation.replace(params=equation.params | {"branches": tuple(x for x, _ in found)})
        results = compat.bind(local, [self.read(index, ()), *(x.local for x in operands)])
        return list(map(Shard, results, layouts))


def _if_set(entry: MeshAxes | bool | None) -> MeshAxes | None:
    return entry if isinstance(entry, tuple) else None
