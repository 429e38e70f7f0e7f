"""Traces the jaxpr that each device runs, from one that is annotated and decomposed."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import jax
from jax import Array
from jax.extend import source_info_util
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal, Var

from jax_nki import compat
from jax_nki.codegen.lower.registry import RULES
from jax_nki.codegen.spmd import equations, partial_sums
from jax_nki.codegen.spmd.annotation import annotate_p, plain_type, to_global_p, to_local_p
from jax_nki.codegen.spmd.shards import Shard, first_term, reshard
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
    reads: dict[Var, set[Layout]] = dataclasses.field(default_factory=dict)  # Of each variable.

    def local_jaxpr(
        self,
        jaxpr: ClosedJaxpr,
        inputs: Sequence[Layout],
        finish: Callable[["Body"], Sequence[Shard]],
        accumulators: Collection[int] = (),
    ) -> tuple[ClosedJaxpr, list[Shard]]:
        """Returns a device's jaxpr, and the results that `finish` took from it, to tell layouts."""
        results: list[Shard] = []

        def run(*args: Array) -> Arrays:
            shards = [
                Shard(x, layout, partial_sums.as_accumulator(x) if i in accumulators else None)
                for i, (x, layout) in enumerate(zip(args, inputs, strict=True))
            ]
            results[:] = finish(Body(self, jaxpr, shards))
            return [each.local for each in results]

        mesh, pairs = jax.sharding.get_abstract_mesh(), zip(jaxpr.in_avals, inputs, strict=True)
        types = [plain_type(aval, local_shape(mesh, aval.shape, each)) for aval, each in pairs]
        return trace(run, types), results


class Body:
    """Evaluates one jaxpr's equations on a device's parts."""

    def __init__(self, rewriter: Rewriter, jaxpr: ClosedJaxpr, inputs: Sequence[Shard]) -> None:
        self._rewriter, self._wishes = rewriter, rewriter.wishes
        self._shards = dict(zip(jaxpr.jaxpr.invars, inputs, strict=True))
        self._resharded: dict[tuple[Var, Layout], Array] = {}
        self._outputs, self._uses = jaxpr.jaxpr.outvars, partial_sums.count_uses(jaxpr)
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
            self._rewriter.reads.setdefault(atom, set()).add(layout)
            moved = reshard(self._shards[atom], layout)
            self._resharded[atom, layout] = moved.local
            if self._shards[atom].partial:
                self._shards[atom] = moved
        return self._resharded[atom, layout]

    def results(self, wishes: Sequence[Wish], unfinished: Collection[int] = ()) -> list[Shard]:
        """The outputs, in their own layouts where `wishes` are open. Some may stay partial sums."""
        pairs = enumerate(zip(self._outputs, wishes, strict=True))
        return [(self._lazily_in if i in unfinished else self._in)(*pair) for i, pair in pairs]

    def _vote(self, atom: Atom, axes: MeshAxes) -> Shard:
        """Reads a loop's count or condition, on which only the devices along `axes` must agree."""
        return reshard(self.shard(atom).only_combining(axes), ())

    def _is_sole_use(self, atom: Atom) -> bool:
        return isinstance(atom, Var) and self._uses[atom] == 1

    def _lazily_in(self, atom: Atom, wish: Wish) -> Shard:
        """As `_in`, but a sum that is in that layout already may stay partial."""
        shard = self.shard(atom)
        is_sum = shard.partial and shard.partial.operator == "add" and self._is_sole_use(atom)
        return (
            shard
            if is_sum and granted(wish, shard.layout) == shard.layout
            else self._in(atom, wish)
        )

    def _in(self, atom: Atom, wish: Wish) -> Shard:
        layout = granted(wish, self.shard(atom).layout)
        return Shard(self.read(atom, layout), layout)

    def _apply(self, equation: JaxprEqn) -> Sequence[Shard]:
        primitive, operands = equation.primitive, equation.invars
        if primitive is annotate_p:
            return [self._lazily_in(operands[0], equation.params["layout"])]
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
            return [self._lazily_in(atom, self.shard(atom).layout) for atom in operands]
        if all(map(self._is_sole_use, operands)):
            terms = partial_sums.applied_to_terms(equation, list(map(self.shard, operands)))
            if terms is not None:
                return [terms]
        return self._plain(equation)

    def _plain(self, equation: JaxprEqn) -> Sequence[Shard]:
        held = [self.shard(atom).layout for atom in equation.invars]
        wished = granted(self._wishes[equation.outvars[0]]) if equation.outvars else ()
        if shape := equations.reshaped_in_place(equation, held, wished):
            return [Shard(self.read(equation.invars[0], held[0]).reshape(shape), wished)]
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

        sums = [i for i, each in enumerate(partial_sums.accumulators(loop)) if each]

        # A carry that is whole only for want of a reason takes the layout that the body gives it,
        # and an accumulator that gets no partial sums becomes an ordinary carry.
        while True:
            pairs = zip(of_carry, for_carry, strict=True)
            kept = [tuple(a or _if_set(b) for a, b in zip(*pair, strict=True)) for pair in pairs]
            body, results = self._rewriter.local_jaxpr(
                loop.body,
                [(), *of_consts, *of_carry, *of_rows],
                functools.partial(Body.results, wishes=kept + for_ys, unfinished=sums),
                [1 + len(consts) + i for i in sums],
            )
            final, rows = split(results, len(carry))
            in_terms = [i for i in sums if (partial := final[i].partial) and partial.axes]
            if (found := [x.layout for x in final], in_terms) == (of_carry, sums):
                break
            of_carry, sums = found, in_terms

        agreeing = tuple(self._rewriter.collective_axes(body)) if loop.is_masked else manual_axes()
        cond = loop.cond and self._local_condition(loop.cond, of_consts + of_carry, agreeing)
        start = [
            first_term(self.read(x, end.layout), end.partial.axes if end.partial else ())
            for x, end in zip(carry, final, strict=True)
        ]
        (steps,), last, ys = loop._replace(body=body, cond=cond).bind(
            self._vote(count, agreeing).local,
            *(x.local for x in fixed),
            *start,
            *(x.local for x in stacks),
        )
        return [
            Shard(steps, ()),
            *(end._replace(local=x) for x, end in zip(last, final, strict=True)),
            *(Shard(y, ((), *row.layout)) for y, row in zip(ys, rows, strict=True)),
        ]

    def _local_condition(
        self, cond: ClosedJaxpr, inputs: Sequence[Layout], agreeing: MeshAxes
    ) -> ClosedJaxpr:
        def voted(axes: MeshAxes) -> ClosedJaxpr:
            finish = lambda body: [body._vote(cond.jaxpr.outvars[0], axes)]  # noqa: E731
            return self._rewriter.local_jaxpr(cond, inputs, finish)[0]

        local = voted(agreeing)
        is_safe = self._rewriter.collective_axes(local) <= set(agreeing)
        return local if is_safe else voted(manual_axes())

    def _branch(self, equation: JaxprEqn) -> Sequence[Shard]:
        index, *atoms = equation.invars
        operands = [self._in(atom, self._wishes[atom]) for atom in atoms]

        def local_branches(wishes: Sequence[Wish]) -> list[tuple[ClosedJaxpr, list[Layout]]]:
            inputs, branches = [x.layout for x in operands], equation.params["branches"]
            finish = functools.partial(Body.results, wishes=wishes)
            found = (self._rewriter.local_jaxpr(each, inputs, finish) for each in branches)
            return [(jaxpr, [x.layout for x in results]) for jaxpr, results in found]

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
