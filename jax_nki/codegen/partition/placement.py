"""Chooses which sites to split, and in which way.

The site that would save most is the seed. Each of its ways is spread to all the sites that could
go along with it, and a minimum cut finds the part of that region that pays for its exchanges. The
way that wastes least on them is kept, and the next seed is taken from the sites that are left.
"""

import collections
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from scipy import sparse

from jax_nki.codegen import tuning
from jax_nki.codegen.partition.sites import Site, Value
from jax_nki.codegen.ways import Split, Way

_Region = dict[Site, Way]
_SOURCE, _SINK = 0, 1  # Their sides of the cut are the split and the replicated one.
_TOTAL_CAPACITY = 2**28  # SciPy's capacities are int32.


def choose_ways(sites: Sequence[Site]) -> dict[Hashable, Way]:
    """The way of each site that is to be split, by its key."""
    placement = _Placement(sites)
    for seed in sorted(sites, key=lambda site: -max(site.savings.values(), default=0)):
        placement.try_seed(seed)
    return {site.key: way for site, way in placement.chosen.items()}


class _Port(NamedTuple):
    """One operand or result of a site. Results are numbered after the operands."""

    site: Site
    position: int

    def split(self, way: Way) -> Split:
        return (way.operands + way.results)[self.position]


class _Placement:
    def __init__(self, sites: Sequence[Site]) -> None:
        self.chosen: _Region = {}
        self._hopeless: set[tuple[Site, Way]] = set()
        self._makers: dict[Value, _Port] = {}
        self._readers: dict[Value, list[_Port]] = collections.defaultdict(list)
        for site in sites:
            for i, value in enumerate(site.operands):
                self._readers[value].append(_Port(site, i))
            for i, value in enumerate(site.results, len(site.operands)):
                self._makers[value] = _Port(site, i)

    def try_seed(self, seed: Site) -> None:
        options = []
        for way, saving in seed.savings.items():
            if seed.gain(way) <= 0 or seed in self.chosen or (seed, way) in self._hopeless:
                continue
            region = self._spread(seed, way)
            part, gain = self._best_part(region)
            if gain <= seed.runs * tuning.EXCHANGE_WORK:  # Even agreeing on a flag costs that.
                part = {}
            self._hopeless.update(region.items() - part.items())
            if seed in part:
                gross = sum(site.savings[each] for site, each in part.items())
                options.append((saving * min(gain / gross, 1), part))
        self.chosen |= max(options, key=lambda option: option[0])[1] if options else {}

    def _spread(self, seed: Site, way: Way) -> _Region:
        region, reached = {seed: way}, [seed]
        for site in reached:
            for port, axis in self._neighbours(site, region[site]):
                if port.site not in region and port.site not in self.chosen:
                    fitting = (each for each in port.site.savings if port.split(each) == axis)
                    if found := next(fitting, None):
                        region[port.site] = found
                        reached.append(port.site)
        return region

    def _neighbours(self, site: Site, way: Way) -> Iterator[tuple[_Port, int]]:
        values = [*site.operands, *site.results]
        for value, axis in zip(values, way.operands + way.results, strict=True):
            if axis is not None and value.variable is not None:
                maker = [self._makers[value]] if value in self._makers else []
                yield from ((port, axis) for port in maker + self._readers[value])

    def _best_part(self, region: _Region) -> tuple[_Region, float]:
        """The sites of a region that are worth splitting, and what that gains."""
        numbers: dict[Site | Value, int] = {site: 2 + i for i, site in enumerate(region)}
        edges: list[tuple[int, int, float]] = []
        for site, way in region.items():
            gain, at = site.gain(way), numbers[site]
            edges.append((_SOURCE, at, gain) if gain > 0 else (at, _SINK, -gain))
        values = dict.fromkeys(x for site in region for x in (*site.operands, *site.results))
        for value in filter(self._makers.__contains__, values):
            maker = self._makers[value]
            made = region.get(maker.site) or self.chosen.get(maker.site)
            if made is None or (axis := maker.split(made)) is None:
                continue
            # A split value is joined, once, unless each of its readers takes it as it is.
            at = numbers[value] = 2 + len(numbers)
            edges.append((numbers.get(maker.site, _SOURCE), at, value.join_cost))
            for port in self._readers[value]:
                wanted = region.get(port.site) or self.chosen.get(port.site)
                if wanted is None or port.split(wanted) != axis:
                    edges.append((at, _SINK, np.inf))
                elif port.site in region:
                    edges.append((at, numbers[port.site], np.inf))
        split, gain = _minimum_cut(edges, 2 + len(numbers))
        return {site: way for site, way in region.items() if numbers[site] in split}, gain


def _minimum_cut(edges: Sequence[tuple[int, int, float]], size: int) -> tuple[set[int], float]:
    """The smallest side that the source can have, and by how much that beats its being alone."""
    tails, heads, costs = map(np.array, zip(*edges, strict=True))
    unit = costs[tails == _SOURCE].sum() / _TOTAL_CAPACITY
    capacities = sparse.csr_array((costs / unit, (tails, heads)), shape=(size, size))
    capacities = capacities.minimum(2 * _TOTAL_CAPACITY).ceil().astype(np.int32)
    found = sparse.csgraph.maximum_flow(capacities, _SOURCE, _SINK)
    reached = sparse.csgraph.breadth_first_order(capacities - found.flow > 0, _SOURCE)[0]
    return set(reached.tolist()), (_TOTAL_CAPACITY - found.flow_value) * unit
