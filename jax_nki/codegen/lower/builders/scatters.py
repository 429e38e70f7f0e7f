"""Scatters, computed by finding for each element of the array which update lands on it.

The scatter is then a gather from the updates and a select, neither of which needs HBM. Axes whose
positions do not depend on each other, as in `x.at[::2, ids]`, are dealt with one after another.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from jax_nki.codegen import tuning
from jax_nki.codegen.graph import Array, graph
from jax_nki.codegen.graph.shapes import Axes, Shape, without
from jax_nki.ir.chips import PARTITIONS
from jax_nki.ir.dtypes import int32, uint8
from jax_nki.kernels.lib.ranges import ceil_div

from . import arrays, gathers, indexing, layout, matching, relayout, row_scatters, slicing
from .arrays import elementwise
from .gathers import both
from .values import Value


class Addresses(NamedTuple):
    """Where each element of a gather's result, or of a scatter's updates, lies in the operand.

    Attributes:
      positions, kept: As for `gathers.take`.
      checks: For each start, whether its window was in bounds before it was clamped.
      windows: For the positions that count up from a start: that start, and the axis they count on.
    """

    positions: Mapping[int, Array]
    kept: Mapping[int, int]
    checks: Sequence[Array]
    windows: Mapping[int, tuple[Array, int]]

    def valid(self, shape: Shape) -> Array:
        return functools.reduce(both, self.checks, arrays.full(shape, 1, uint8))

    def part(self, axis: int, start: int, count: int) -> Addresses:
        """The addresses of a slice of the updates."""

        def cut(x: Array) -> Array:
            return slicing.slice_axis(x, axis, start, count)

        windows = {a: (cut(x), along) for a, (x, along) in self.windows.items() if along != axis}
        positions = {each: cut(x) for each, x in self.positions.items()}
        return Addresses(positions, self.kept, [cut(x) for x in self.checks], windows)


class _Group(NamedTuple):
    """Axes of the array (`targets`) whose positions vary along the same axes of the updates."""

    targets: Axes
    picks: Axes
    checks: tuple[Array, ...]


def scatter_window(
    op: str | None, x: Array, update: Array, starts: Sequence[Array], valid: Array
) -> Array:
    """A scatter of one window, which has the rank of `x`."""
    old = indexing.dynamic_slice(x, starts, update.shape)
    new = update if op is None else matching.combined(op, old, update)
    return indexing.dynamic_update(x, arrays.where(valid, new, old), starts)


def scatter(op: str | None, x: Array, updates: Array, at: Addresses, is_unique: bool) -> Array:
    """The converse of `take`: combines the valid `updates` into `x`, or with no `op` sets them.

    Among updates that set one element, the last wins. `is_unique` promises that no two valid
    updates meet.
    """
    at = _with_counters_kept(x, at)
    groups = _groups(x, updates, at)
    scattered = [group for group in groups if group.picks and not _is_run(group, at)]
    if not gathers.is_small(x):
        valid = at.valid(updates.shape)
        has_rows = row_scatters.whole_axes(x.axes, at.positions, at.kept, valid)
        is_dense = tuning.DENSE_SHARE * updates.size >= x.size
        if not is_dense or (scattered and (has_rows or not layout.could_fit(x.size, x.dtype))):
            return row_scatters.scatter(op, x, updates, at.positions, at.kept, valid, is_unique)
    for group in scattered:
        count = updates.extent(group.picks)
        is_binned = op is not None and _is_worth_binning(x, updates, at, group)
        if count <= (most := _most_binned(count) if is_binned else tuning.MOST_KEYS):
            continue
        axis = group.picks[0]
        size = updates.shape[axis]
        step = most if is_binned and count == size else ceil_div(size, ceil_div(count, most))
        with graph().no_hoist_or_cse([x.node, updates.node]):
            for start in range(0, size, step):
                part = axis, start, min(step, size - start)
                x = scatter(op, x, slicing.slice_axis(updates, *part), at.part(*part), is_unique)
        return x
    return _Spreading(op, x, updates, at, is_unique).applied(groups)


def _most_binned(count: int) -> int:
    """How many updates to bin at once. To share many among partitions, the count must divide."""
    shares = layout.parts_for(layout.ample_rows(count), count)
    if count <= tuning.TILE_ELEMENTS or shares <= 4 * layout.ample_rows(count):
        return count
    return count - count % PARTITIONS


def _with_counters_kept(x: Array, at: Addresses) -> Addresses:
    """Treats each axis that is indexed by `arange` of its whole length as a batch axis."""
    positions, kept = dict(at.positions), dict(at.kept)
    for axis, position in at.positions.items():
        is_counter = gathers.progression(position) == (0, 1)
        is_whole = is_counter and position.node.size == x.shape[axis]
        if is_whole and position.order[0] not in kept.values():
            kept[axis] = positions.pop(axis).order[0]
    return at._replace(positions=positions, kept=kept)


def _groups(x: Array, updates: Array, at: Addresses) -> list[_Group]:
    """Divides the indexed axes into the smallest groups that can be scattered separately."""
    counters = {along for _, along in at.windows.values()}
    picks = sorted(without(updates.axes, at.kept.values()), key=lambda axis: axis in counters)
    groups = [_Group((), (axis,), ()) for axis in picks]
    members = [_Group((axis,), y.order, ()) for axis, y in at.positions.items()]
    members += [_Group((), y.order, (y,)) for y in at.checks]
    for member in members:
        met = [member, *(each for each in groups if set(each.picks) & set(member.picks))]
        groups = [each for each in groups if not set(each.picks) & set(member.picks)]
        targets = tuple(sorted(axis for each in met for axis in each.targets))
        own = tuple(axis for axis in picks if any(axis in each.picks for each in met))
        groups.append(_Group(targets, own, tuple(y for each in met for y in each.checks)))
    # Those that shrink the updates go first.
    return sorted(groups, key=lambda each: x.extent(each.targets) / updates.extent(each.picks))


def _is_run(group: _Group, at: Addresses) -> bool:
    """Whether its positions are evenly spaced, so that arithmetic can invert them."""
    if len(group.targets) != 1 or len(group.picks) != 1 or group.checks:
        return False
    (axis,) = group.targets
    is_window = axis in at.windows and at.windows[axis][1] == group.picks[0]
    return is_window or gathers.progression(at.positions[axis]) is not None


def _batch_axes(at: Addresses, group: _Group) -> set[int]:
    """The kept axes of the updates along which the group's positions differ."""
    members = (*group.checks, *(at.positions[axis] for axis in group.targets))
    return {axis for each in members for axis in each.order} - set(group.picks)


def _is_worth_pairing(updates: Array, at: Addresses, group: _Group, places: int) -> bool:
    """Whether to compare each update with all `places`, rather than chain the repeated keys."""
    count = updates.extent(group.picks)
    width = updates.size // count // updates.extent(_batch_axes(at, group))
    keys = min(count, tuning.MOST_KEYS)
    is_cheaper = width * places <= keys + places + 4 * width * keys.bit_length()
    is_few = updates.size * places <= tuning.FEW_PAIRS
    return is_cheaper or is_few


def _is_worth_binning(x: Array, updates: Array, at: Addresses, group: _Group) -> bool:
    """Whether to sum the updates for every element, as a histogram does, even if most get none."""
    places, count = x.extent(group.targets), updates.extent(group.picks)
    is_narrow = updates.size == count * updates.extent(_batch_axes(at, group))
    is_dense = is_narrow or places <= 2 * count or updates.size * places <= tuning.FEW_PAIRS
    fits_tile = places <= tuning.TILE_ELEMENTS
    return fits_tile and is_dense and _is_worth_pairing(updates, at, group, places)


class _Spreading:
    """Turns the updates into an array like `x`, a group at a time.

    All arrays here have the axes of `x` and then those of the updates, of which the kept ones have
    become axes of `x`.

    Attributes:
      new: The updates, moved to their positions along the axes that have been dealt with.
      hits: Masks. An element is updated if it is set in all of them.
    """

    def __init__(
        self, op: str | None, x: Array, updates: Array, at: Addresses, is_unique: bool
    ) -> None:
        self.op, self.x, self.updates, self.at, self.is_unique = op, x, updates, at, is_unique
        self.shape = x.shape + updates.shape
        self.names = {axis: len(x.shape) + axis for axis in range(len(updates.shape))}
        self.names |= {along: axis for axis, along in at.kept.items()}
        self.new = self._placed(updates)
        self.hits: list[Array] = []

    def _placed(self, y: Array) -> Array:
        return arrays.relabel(y, self.shape, self.names)

    def applied(self, groups: Iterable[_Group]) -> Array:
        for group in groups:
            if not group.picks:
                self._point(group)
            elif _is_run(group, self.at):
                self._run(*group.targets, *group.picks)
            else:
                self._scattered(group)
        x, new = self.x, arrays.broadcast(self.new, self.x.shape)
        masks = sorted((arrays.broadcast(y, x.shape) for y in self.hits), key=lambda y: y.node.size)
        hit = functools.reduce(both, masks, arrays.full(x.shape, 1, uint8))
        new = new if self.op is None else matching.combined(self.op, x, new)
        return indexing.overwritten(x, hit, new)

    def _point(self, group: _Group) -> None:
        self.hits += map(self._placed, group.checks)
        for axis in group.targets:
            position = self._placed(self.at.positions[axis])
            self.hits.append(elementwise(Value.equals, arrays.iota(self.shape, axis), position))

    def _run(self, axis: int, pick: int) -> None:
        along, count = self.names[pick], self.updates.shape[pick]
        if (spacing := gathers.progression(self.at.positions[axis])) is None:
            start = self._placed(self.at.windows[axis][0])
            wanted = elementwise(Value.__sub__, arrays.iota(self.shape, axis), start)
            position = arrays.clamped(wanted, count - 1)
            self.hits.append(elementwise(Value.equals, wanted, position))
            self.new = gathers.take_along(self.new, self.shape, {along: position})
            return
        first, step = spacing
        low, span = min(first, first + step * (count - 1)), abs(step) * (count - 1) + 1

        def spaced(y: Array) -> Array:
            y = arrays.renamed(y, slicing.resized(self.shape, axis, count), along, axis)
            y = indexing.reverse(y, [axis] if step < 0 else [])
            padding = low, self.shape[axis] - low - span, abs(step) - 1
            return slicing.pad_axis(y, arrays.full((), 0, y.dtype), axis, *padding)

        offset = elementwise(lambda place: place - low, arrays.iota(self.shape, axis))
        inside = arrays.clamped(offset, span - 1)
        steps, _ = gathers.quotient_and_remainder(inside, abs(step), count)
        self.hits.append(elementwise(lambda a, b: a.equals(b * abs(step)), offset, steps))
        self.new = spaced(self.new) if along in self.new.order else self.new

    def _scattered(self, group: _Group) -> None:
        op, at, updates = self.op, self.at, self.updates
        picks = tuple(self.names[axis] for axis in group.picks)
        count, size = updates.extent(group.picks), self.x.extent(group.targets)
        shape, axis, places = (*self.shape, count, size), len(self.shape), len(self.shape) + 1

        def listed(y: Array) -> Array:
            """Flattens the group's axes of the updates into one."""
            y = arrays.broadcast(y, shape)
            if not set(picks) & set(y.order):
                return y
            others = without(y.order, picks)
            cut = next(i for i, each in enumerate(y.order) if each in picks)
            node = relayout.in_order(y, others[:cut] + picks + others[cut:])
            return arrays.of(shape, node, (*others[:cut], axis, *others[cut:]))

        def unlisted(y: Array) -> Array:
            runs = (group.targets if each == places else (each,) for each in y.order)
            return arrays.of(self.shape, y.node, sum(runs, ()))

        keys = gathers.flat_position(self.x, group.targets, at.positions, updates.shape)
        for check in group.checks:
            keys = arrays.where(check, keys, arrays.full((), -1, int32))
        keys, new = listed(self._placed(keys)), listed(self.new)
        if op is not None and _is_worth_binning(self.x, updates, at, group):
            self.new = unlisted(matching.totals_at_places(op, keys, new, axis, places))
            return
        if op is not None and not self.is_unique:
            in_pairs = _is_worth_pairing(updates, at, group, count)
            totals = matching.totals_in_pairs if in_pairs else matching.totals_in_rounds
            new = totals(op, keys, new, axis)
        last = matching.last_at_places(keys, axis, places, self.is_unique, self.x.node.columns)
        position = arrays.clamped(last, count - 1)
        self.hits.append(unlisted(elementwise(lambda number: number >= 0, last)))
        self.new = unlisted(gathers.take_along(new, shape, {axis: position}))
