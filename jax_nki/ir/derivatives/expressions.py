"""The two kinds of expression in a derivative: primal `Value`s, and `Tangent`s, which are linear.

Both are lazy. So a rule may describe all of its instruction's arithmetic, and only what a tangent
needs is ever emitted. A tile of one column stands for that column repeated, as in NumPy.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import TypeAlias

from jax_nki.ir import views
from jax_nki.ir.derivatives.emitter import Emitter
from jax_nki.ir.values import View

_serial = itertools.count()


class Evaluation:
    """Emits the expressions of one instruction, each once.

    Attributes:
      primal: Gives a view of what an operand held just before the instruction.
    """

    def __init__(self, emitter: Emitter, primal: Callable[[View], View]) -> None:
        self.emitter, self.primal = emitter, primal
        self._views: dict[Value | Tangent, View] = {}

    def view(self, value: Value) -> View:
        if value not in self._views:
            self._views[value] = value.compute(self)
        return self._views[value]

    def operand(self, value: Factor) -> View | float:
        return self.view(value) if isinstance(value, Value) else value

    def forward(self, tangent: Tangent, read: Callable[[View], View]) -> View:
        """Evaluates a tangent. `read` gives that of an operand."""
        if tangent not in self._views:
            operands = [self.forward(each, read) for each in tangent.operands]
            is_leaf = tangent.of is not None
            self._views[tangent] = read(tangent.of) if is_leaf else tangent.apply(self, *operands)  # type: ignore[arg-type]
        return self._views[tangent]

    def backward(self, seeds: Iterable[tuple[Tangent, View]]) -> list[tuple[View, View]]:
        """Pulls cotangents back, and returns each operand with what must be added to its own."""
        pending: dict[Tangent, View] = {}

        def add(tangent: Tangent, cotangent: View) -> None:
            if tangent in pending:
                cotangent = self.emitter.binary("add", pending[tangent], cotangent)
            pending[tangent] = cotangent

        for seed in seeds:
            add(*seed)
        found = []
        while pending:
            tangent = max(pending, key=lambda each: each.serial)  # All its users are done.
            cotangent = pending.pop(tangent)
            if tangent.of is not None:
                found.append((tangent.of, cotangent))
                continue
            parts = tangent.transpose(self, cotangent)
            for operand, part in zip(tangent.operands, parts, strict=True):
                is_repeated = tangent.broadcasts and operand.columns == 1 < part.columns
                add(operand, self.emitter.reduce("add", part) if is_repeated else part)
        return found


class Value:
    """A tile that depends on the instruction's operands, but not on their tangents."""

    __slots__ = ("columns", "compute", "rows")

    def __init__(self, rows: int, columns: int, compute: Callable[[Evaluation], View]) -> None:
        self.rows, self.columns, self.compute = rows, columns, compute

    @staticmethod
    def of(view: View) -> Value:
        return Value(view.rows, view.columns, lambda at: at.primal(view))

    def map(self, function: Map, rows: int | None = None, columns: int | None = None) -> Value:
        shape = rows or self.rows, columns or self.columns
        return Value(*shape, lambda at: function(at.emitter, at.view(self)))

    def __add__(self, other: Factor) -> Value:
        return combine("add", self, other)

    def __sub__(self, other: Factor) -> Value:
        return combine("subtract", self, other)

    def __rsub__(self, other: Factor) -> Value:
        return combine("subtract", other, self)

    def __mul__(self, other: Factor) -> Value:
        return self if other == 1 else combine("multiply", self, other)

    __radd__, __rmul__ = __add__, __mul__


Factor: TypeAlias = "Value | float"
Map = Callable[[Emitter, View], View]


def combine(op: str, x: Factor, y: Factor) -> Value:
    """One of the ALU's binary operators. At least one operand is a tile."""
    wider = max((each for each in (x, y) if isinstance(each, Value)), key=lambda v: v.columns)
    return Value(
        wider.rows, wider.columns, lambda at: at.emitter.binary(op, at.operand(x), at.operand(y))
    )


def _unreachable(*_: object) -> View:
    raise AssertionError("an operand's tangent is read, not computed")


class Tangent:
    """A linear function of other tangents, and its transpose; or else the tangent `of` a view.

    If it `broadcasts`, the cotangent of an operand of one column is summed over the columns.
    Functions here take None for a tangent that is known to be zero, and may return it.
    """

    __slots__ = ("apply", "broadcasts", "columns", "of", "operands", "serial", "transpose")

    def __init__(
        self,
        columns: int,
        operands: Sequence[Tangent] = (),
        apply: Callable[..., View] = _unreachable,
        transpose: Callable[[Evaluation, View], Sequence[View]] = lambda *_: (),
        of: View | None = None,
        broadcasts: bool = False,
    ) -> None:
        self.columns, self.operands, self.of = columns, operands, of
        self.apply, self.transpose, self.broadcasts = apply, transpose, broadcasts
        self.serial = next(_serial)


Linear = Callable[[Evaluation, View], View]


def linear(t: Tangent | None, columns: int, apply: Linear, transpose: Linear) -> Tangent | None:
    """Applies a linear map, whose result has that many columns."""
    return t and Tangent(columns, [t], apply, lambda at, ct: [transpose(at, ct)])


def _elementwise(t: Tangent | None, columns: int, apply: Linear) -> Tangent | None:
    """Applies a diagonal map, which is its own transpose."""
    return t and Tangent(columns, [t], apply, lambda at, ct: [apply(at, ct)], broadcasts=True)


def scaled(t: Tangent | None, factor: Factor) -> Tangent | None:
    if t is None or factor == 0:
        return None

    def multiply(at: Evaluation, x: View) -> View:
        return at.emitter.binary("multiply", x, at.operand(factor))

    columns = max(t.columns, factor.columns) if isinstance(factor, Value) else t.columns
    return t if factor == 1 else _elementwise(t, columns, multiply)


def summed(*terms: Tangent | None) -> Tangent | None:
    total = None
    for term in filter(None, terms):
        total = term if total is None else _sum(total, term)
    return total


def _sum(a: Tangent, b: Tangent) -> Tangent:
    columns = max(a.columns, b.columns)
    return Tangent(
        columns,
        [a, b],
        lambda at, x, y: at.emitter.binary("add", x, y),
        lambda _, ct: [ct, ct],
        broadcasts=True,
    )


def selected(t: Tangent | None, mask: Value) -> Tangent | None:
    """`t` where `mask` is nonzero. Unlike a product, this stops a NaN in the other places."""

    def select(at: Evaluation, x: View) -> View:
        return at.emitter.select(at.view(mask), x)

    return _elementwise(t, mask.columns, select)


def widened(t: Tangent | None, columns: int) -> Tangent | None:
    """Repeats a tangent of one column."""
    if t is None or t.columns == columns:
        return t

    def spread(at: Evaluation, x: View) -> View:
        return at.emitter.spread(x, columns)

    return linear(t, columns, spread, lambda at, ct: at.emitter.reduce("add", ct))


Pick = Callable[[View], View]  # Takes some elements of a two-dimensional tile.


def picked(t: Tangent | None, pick: Pick, columns: int) -> Tangent | None:
    if t is None:
        return None

    def place(at: Evaluation, ct: View) -> View:
        whole = at.emitter.full((ct.rows, t.columns), 0.0)
        at.emitter.copy(pick(whole), ct)
        return whole

    return linear(t, columns, lambda at, x: pick(at.emitter.flat(x)), place)


def assembled(parts: Iterable[tuple[Tangent | None, Pick]], columns: int) -> Tangent | None:
    """A tile with each part in its own place, and zeros elsewhere."""
    present = [(t, pick) for t, pick in parts if t is not None]

    def place(at: Evaluation, *xs: View) -> View:
        whole = at.emitter.full((xs[0].rows, columns), 0.0)
        for x, (_, pick) in zip(xs, present, strict=True):
            at.emitter.copy(pick(whole), x)
        return whole

    def take(at: Evaluation, ct: View) -> list[View]:
        whole = at.emitter.flat(ct)
        return [pick(whole) for _, pick in present]

    return Tangent(columns, [t for t, _ in present], place, take) if present else None


def column_range(start: int, stop: int, step: int = 1) -> Pick:
    return lambda tile: views.sliced(tile, 1, start, stop, step)


def gathered(t: Tangent | None, positions: Value) -> Tangent | None:
    """`t[p, positions[p, i]]`. No instruction scatters with sums, so the transpose compares."""
    if t is None:
        return None

    def scatter_add(at: Evaluation, ct: View) -> View:
        e = at.emitter
        ct, places = e.flat(ct), e.flat(at.view(positions))
        total = e.full((ct.rows, t.columns), 0.0)
        for i in range(min(t.columns, ct.columns)):
            column = column_range(i, i + 1)
            if t.columns < ct.columns:
                terms = e.select(e.binary("equal", places, float(i)), ct)
                e.copy(column(total), e.reduce("add", terms))
            else:
                is_here = e.binary("equal", e.iota(ct.rows, t.columns), column(places))
                total = e.binary("add", total, e.select(is_here, column(ct)))
        return total

    def gather(at: Evaluation, x: View) -> View:
        return at.emitter.gather(x, at.view(positions))

    return linear(t, positions.columns, gather, scatter_add)
