"""Carries layouts backward, from where a value is used to where it is made or passed in.

A wish only saves moving data: a value in any layout gives the right result.
"""

from collections.abc import Iterable, Sequence
from typing import Literal as Exactly

from jax.extend.core import ClosedJaxpr, JaxprEqn, Var

from jax_nki.codegen.spmd.annotation import annotate_p, to_global_p, to_local_p
from jax_nki.codegen.spmd.equations import is_identity, mesh_ways
from jax_nki.jaxpr.control_flow import LoopParams, cond_p, loop_p
from jax_nki.jaxpr.layouts import Layout, MeshAxes, axes_in
from jax_nki.jaxpr.tracing import Atom, avals_of

# For each dimension: its axes, None if no use minds, or False if some use is against splitting it.
Entry = MeshAxes | Exactly[False] | None
Wish = tuple[Entry, ...]


def granted(wish: Sequence[Entry], otherwise: Layout | None = None) -> Layout:
    """The layout that follows the wish, and `otherwise` where that is open. No axis repeats."""
    layout: list[MeshAxes] = [()] * len(wish)
    open_dims = [(dim, axes) for dim, axes in enumerate(otherwise or ()) if not _is_set(wish[dim])]
    for dim, axes in [*enumerate(wish), *open_dims]:
        if axes and set(axes).isdisjoint(axes_in(layout)):
            layout[dim] = axes
    return tuple(layout)


def adds_to(wish: Sequence[Entry], hint: Sequence[Entry]) -> bool:
    """Whether the wish decides a dimension that the hint leaves open."""
    return any(_is_set(a) and not _is_set(b) for a, b in zip(wish, hint, strict=True))


def _is_set(entry: Entry) -> bool:
    return isinstance(entry, tuple)


def _common(a: Entry, b: Entry) -> Entry:
    return b if a is None else a if b is None or a == b else False


class Wishes:
    """The layout that the uses of each variable want, at any depth of a jaxpr."""

    def __init__(self, jaxpr: ClosedJaxpr, outputs: Sequence[Wish]) -> None:
        self._wishes: dict[Var, Wish] = {}
        self._visit(jaxpr, outputs)

    def __getitem__(self, atom: Atom) -> Wish:
        nothing = (None,) * avals_of([atom])[0].ndim
        return self._wishes.get(atom, nothing) if isinstance(atom, Var) else nothing

    def _add(self, atoms: Iterable[Atom], wishes: Iterable[Sequence[Entry]]) -> None:
        for atom, wish in zip(atoms, wishes, strict=True):
            if isinstance(atom, Var):
                self._wishes[atom] = tuple(map(_common, self[atom], wish))

    def _visit(self, jaxpr: ClosedJaxpr, outputs: Sequence[Wish]) -> list[Wish]:
        """Returns the wishes for the inputs."""
        self._add(jaxpr.jaxpr.outvars, outputs)
        for equation in reversed(jaxpr.eqns):
            self._through(equation, [self[each] for each in equation.outvars])
        return [self[each] for each in jaxpr.jaxpr.invars]

    def _through(self, equation: JaxprEqn, results: list[Wish]) -> None:
        primitive, params, operands = equation.primitive, equation.params, equation.invars
        if primitive is annotate_p:
            pairs = zip(params["layout"], results[0], strict=True)
            self._add(operands, [[wish if axes is None else axes for axes, wish in pairs]])
        elif primitive is to_local_p:
            self._add(operands, [map_within(params["layout"], granted(results[0]))])
        elif primitive is loop_p:
            self._through_loop(LoopParams(**params), operands, results)
        elif primitive is cond_p:
            for branch in params["branches"]:
                self._add(operands[1:], self._visit(branch, results))
        elif is_identity(equation):
            self._add(operands, results)
        elif primitive is not to_global_p:
            self._add(operands, _for_operands(equation, results))

    def _through_loop(
        self, loop: LoopParams, operands: Sequence[Atom], results: list[Wish]
    ) -> None:
        rows = [stack[1:] for stack in results[1 + loop.num_carry :]]
        inputs = self._visit(loop.body, results[1 : 1 + loop.num_carry] + rows)
        # What a step returns is used by the next one too.
        inputs = self._visit(loop.body, loop.split_operands(inputs)[2] + rows)
        _, consts, carry, xs = loop.split_operands(inputs)
        self._add(operands[1:], [*consts, *carry, *((False, *row) for row in xs)])
        if loop.cond:
            self._add(operands[1 : 1 + len(consts + carry)], self._visit(loop.cond, [()]))


def map_within(outer: Layout, inner: Layout) -> Layout:
    """The layout of an array whose part in a `shard_map` is split further."""
    return tuple(a + b for a, b in zip(outer, inner, strict=True))


def _for_operands(equation: JaxprEqn, results: list[Wish]) -> list[list[Entry]]:
    wishes: list[list[Entry]] = [[False] * aval.ndim for aval in avals_of(equation.invars)]
    for way in mesh_ways(equation):
        kept = way.results[0]
        for wish, dim in zip(wishes, way.operands, strict=True):
            if dim is not None:
                wish[dim] = None if kept is None else results[0][kept]
    return wishes
