"""Writes the jaxpr that each core runs, once it has been decided what to split."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
from jax.core import ShapedArray
from jax.extend.core import ClosedJaxpr, JaxprEqn, Primitive, Var, new_jaxpr_eqn, no_effects
from jax.extend.source_info_util import SourceInfo

from jax_nki.codegen.lower.rules.cores import combine_p, join_p, output_half_p, own_half_p, search_p
from jax_nki.codegen.partition.sites import key_of
from jax_nki.codegen.ways import SEARCH, Split, Way, divided, divided_params
from jax_nki.jaxpr.control_flow import LoopParams, cond_p, loop_p
from jax_nki.jaxpr.tracing import Atom, avals_of

_Ways = Mapping[Hashable, Way]


def rewrite(jaxpr: ClosedJaxpr, ways: _Ways) -> ClosedJaxpr:
    """The result has the same types, but of an output that is split, a core makes only its half."""
    body = _Body(jaxpr, [None] * len(jaxpr.in_avals), ways)
    outputs = []
    for i, atom in enumerate(jaxpr.jaxpr.outvars):
        way = ways.get(key_of(None, "result", i))
        axis = way.operands[0] if way else None
        half = body.read(atom, axis)
        outputs.append(body.add(output_half_p, half, atom.aval, axis=axis) if way else half)
    return body.finish(outputs)


def _half_of(atom: Atom, axis: Split) -> ShapedArray:
    (aval,) = avals_of([atom])
    return aval.update(shape=divided(aval.shape, axis, 2))


class _Body:
    """Rewrites one jaxpr's equations, given how its inputs are split."""

    def __init__(self, jaxpr: ClosedJaxpr, inputs: Sequence[Split], ways: _Ways) -> None:
        self._jaxpr, self._ways = jaxpr.jaxpr, ways
        self._equations: list[JaxprEqn] = []
        self._source: SourceInfo | None = None
        self._forms: dict[Var, dict[Split, Atom]] = {}  # The first is the one that was computed.
        self._inputs = self._define(self._jaxpr.invars, inputs)
        for equation in jaxpr.eqns:
            self._source = equation.source_info
            if equation.primitive is loop_p:
                self._loop(equation)
            elif equation.primitive is cond_p:
                self._branch(equation)
            else:
                self._plain(equation)

    def finish(self, outputs: Sequence[Atom]) -> ClosedJaxpr:
        jaxpr = self._jaxpr.replace(invars=self._inputs, eqns=self._equations, outvars=outputs)
        return ClosedJaxpr(jaxpr, ())

    def returning(self, splits: Sequence[Split]) -> ClosedJaxpr:
        return self.finish(list(map(self.read, self._jaxpr.outvars, splits)))

    def add(self, primitive: Primitive, operand: Atom, aval: Any, **params: Any) -> Var:
        results = [Var(aval)]
        equation = new_jaxpr_eqn([operand], results, primitive, params, no_effects, self._source)
        self._equations.append(equation)
        return results[0]

    def read(self, atom: Atom, axis: Split) -> Atom:
        """The value, split along `axis`. To change the axis, the cores first join their halves."""
        forms: dict[Split, Atom] = self._forms[atom] if isinstance(atom, Var) else {None: atom}
        if axis not in forms and None not in forms:
            made, half = next(iter(forms.items()))
            forms[None] = self.add(join_p, half, atom.aval, axis=made)
        if axis not in forms:
            forms[axis] = self.add(own_half_p, forms[None], _half_of(atom, axis), axis=axis)
        return forms[axis]

    def _define(self, variables: Sequence[Var], splits: Sequence[Split]) -> list[Var]:
        halves = [Var(_half_of(*pair)) for pair in zip(variables, splits, strict=True)]
        self._forms |= {
            x: {axis: half} for x, axis, half in zip(variables, splits, halves, strict=True)
        }
        return halves

    def _emit(self, equation: JaxprEqn, way: Way, **params: Any) -> None:
        operands = list(map(self.read, equation.invars, way.operands))
        results = self._define(equation.outvars, way.results)
        self._equations.append(equation.replace(operands, results, params=equation.params | params))

    def _plain(self, equation: JaxprEqn) -> None:
        whole = Way((None,) * len(equation.invars), (None,) * len(equation.outvars))
        way = self._ways.get(key_of(equation), whole)
        if way.combines == SEARCH:
            searched = {"name": equation.primitive.name, "axis": way.operands[0]}
            self._emit(equation.replace(primitive=search_p, params=searched), way)
            return
        if way.combines:
            self._combined(equation, way)
            return
        self._emit(equation, way, **divided_params(equation, way, 2))

    def _combined(self, equation: JaxprEqn, way: Way) -> None:
        """The two halves of a product's sum stay in float32 until they have been added."""
        (result,), params = equation.outvars, equation.params
        partial = _half_of(result, None)
        if "preferred_element_type" in params:
            partial = partial.update(dtype=np.dtype(np.float32))
            params = params | {"preferred_element_type": partial.dtype}
        operands, own = list(map(self.read, equation.invars, way.operands)), Var(partial)
        self._equations.append(equation.replace(operands, [own], params=params))
        self._forms[result] = {None: self.add(combine_p, own, result.aval, operator=way.combines)}

    def _passages(self, equation: JaxprEqn, role: str) -> tuple[list[Split], list[Split]]:
        """How each operand or result of a loop or branch is split, before it passes and after."""
        count = len(equation.invars if role == "operand" else equation.outvars)
        ways = [self._ways.get(key_of(equation, role, i)) for i in range(count)]
        before = [way.operands[0] if way else None for way in ways]
        return before, [way.results[0] if way else None for way in ways]

    def _loop(self, equation: JaxprEqn) -> None:
        loop = LoopParams(**equation.params)
        operands, inputs = self._passages(equation, "operand")
        rows, stacks = (each[1 + loop.num_carry :] for each in self._passages(equation, "result"))
        _, consts, carry, _ = loop.split_operands(inputs)
        body = _Body(loop.body, inputs, self._ways).returning(carry + rows)
        cond = loop.cond and _Body(loop.cond, consts + carry, self._ways).returning([None])
        self._emit(equation, Way(tuple(operands), (None, *carry, *stacks)), body=body, cond=cond)

    def _branch(self, equation: JaxprEqn) -> None:
        (operands, _), (results, _) = (self._passages(equation, x) for x in ("operand", "result"))
        bodies = (_Body(each, operands[1:], self._ways) for each in equation.params["branches"])
        branches = tuple(body.returning(results) for body in bodies)
        self._emit(equation, Way(tuple(operands), tuple(results)), branches=branches)
