"""Where the cotangent of each tensor in HBM is kept, from its seeds to the gradient."""

import dataclasses
import math
from collections.abc import Sequence

from jax_nki.ir import views
from jax_nki.ir.derivatives.emitter import Emitter
from jax_nki.ir.dtypes import float32
from jax_nki.ir.enums import PRIVATE_HBM, SHARED_HBM
from jax_nki.ir.operators import Operator
from jax_nki.ir.regions import NOWHERE, Area, region
from jax_nki.ir.statements import IfElse
from jax_nki.ir.transforms import assembly, scatter
from jax_nki.ir.transforms.activity import Key
from jax_nki.ir.transforms.linearize import Step, key_of
from jax_nki.ir.transforms.shadows import shadow_of
from jax_nki.ir.values import Tensor, View


@dataclasses.dataclass
class _Uses:
    """The elements that one core reads, or writes, and whether it reaches each only once."""

    area: Area = dataclasses.field(default_factory=Area)
    is_once: bool = True

    def note(self, view: View, repeats: bool) -> None:
        reached = region(view)
        is_single = reached.is_exact and scatter.is_plain(view) and not repeats
        self.is_once &= is_single and not self.area.overlaps(reached)
        self.area += reached


class Cotangent:
    """The cotangent of one tensor in HBM. It accumulates in float32, unless nothing is added to it.

    Attributes:
      seeds: The inputs that hold its first value.
      gradient: The output that receives its last value.
      tensors: Where each core keeps it.
      is_contested: Whether both cores use some element of one tensor for it.
      is_read_only: Whether it is a seed, of which each element is taken once.
      stored: What each core is sure to have written, so far in its backward sweep.
      needs_zeros: Whether some element is read before that.
    """

    def __init__(self, primal: Tensor, key: Key, cores: int) -> None:
        self.primal, self.key = primal, key
        self.seeds: list[Tensor] = []
        self.gradient: Tensor | None = None
        self.tensors: list[Tensor] = []
        self.reads, self.writes = ([_Uses() for _ in range(cores)] for _ in range(2))
        self.stored = [NOWHERE] * cores
        self.is_contested = self.is_read_only = self.needs_zeros = self._are_summed = False

    def place(self, e: Emitter, are_cores_alike: bool) -> None:
        cores = len(self.reads)
        areas = [a.area | b.area for a, b in zip(self.reads, self.writes, strict=True)]
        overlap = cores > 1 and not are_cores_alike and areas[0].meets(areas[1])
        is_read, is_written = (any(x.area for x in each) for each in (self.reads, self.writes))
        is_once = not overlap and all(each.is_once for each in self.reads + self.writes)

        def allocate(is_shared: bool) -> Tensor:
            return shadow_of(
                e, self.primal, self.key[1], float32, SHARED_HBM if is_shared else PRIVATE_HBM
            )

        if is_once and len(self.seeds) == 1 and not is_read and not self.gradient:
            self.tensors, self.is_read_only = self.seeds * cores, True
        elif self.gradient and is_once and not (is_written or self.seeds):
            self.tensors = [self.gradient] * cores
        elif are_cores_alike or self.primal.space is PRIVATE_HBM:
            self.tensors = [allocate(is_shared=False) for _ in range(cores)]
        elif overlap and not (is_written or self.seeds):
            self.tensors, self._are_summed = [allocate(is_shared=True) for _ in range(cores)], True
        else:
            is_wide = self.gradient and self.gradient.dtype is float32
            self.tensors = [self.gradient if is_wide else allocate(cores > 1)] * cores  # type: ignore[list-item]
            self.is_contested = overlap
            self.needs_zeros = overlap

    def begin(self, cores: Sequence[Emitter]) -> None:
        """Gives it its first value, once the backward sweeps have shown whether it needs one."""
        is_single, whole = self.tensors[0] is self.tensors[-1], region(self.primal.whole())
        stored = [self.stored[0] | self.stored[-1]] if is_single else self.stored
        has_gaps = self.gradient is not None and not all(each.covers(whole) for each in stored)
        if self.is_read_only or not (self.seeds or self.needs_zeros or has_gaps):
            return
        for e, tensor in zip(cores[: len(stored)], self.tensors, strict=False):
            if self.seeds:
                _sum(e, _flat(tensor), [_flat(each) for each in self.seeds])
            else:
                for part in _bulk_and_rest(_flat(tensor)):
                    e.fill(part)
        if is_single:
            assembly.barrier(cores, self.tensors[0])

    def end(self, cores: Sequence[Emitter]) -> None:
        """Writes the gradient, half on each core."""
        if self.gradient is None or self.gradient is self.tensors[0]:
            return
        for tensor in {x.id: x for x in self.tensors if x.space is SHARED_HBM}.values():
            assembly.barrier(cores, tensor)
        size = math.prod(self.gradient.shape)
        for core, e in enumerate(cores):
            start, stop = (size * i // len(cores) for i in (core, core + 1))
            sources = self.tensors if self._are_summed else [self.tensors[core]]
            dst, *parts = (
                views.sliced(_flat(x), 1, start, stop) for x in (self.gradient, *sources)
            )
            if start < stop:
                _sum(e, dst, parts)


def _flat(tensor: Tensor) -> View:
    size = math.prod(tensor.shape)
    return views.with_dims(tensor.whole(), (1, size), (size, 1))


def _bulk_and_rest(flat: View) -> list[View]:
    """Cuts a contiguous range so that most of it is spread over all partitions, in long runs."""
    parts, start = [], 0
    for rows, unit in ((128, 512), (128, 1), (1, 1)):
        if columns := (flat.size - start) // (rows * unit) * unit:
            parts.append(views.with_dims(flat, (rows, columns), (columns, 1), start))
            start += rows * columns
    return parts


def _sum(e: Emitter, dst: View, sources: Sequence[View]) -> None:
    if len(sources) == 1:
        e.copy(dst, sources[0])
    else:
        e.emit("dma_compute", dst, tuple(sources), Operator("add"))


class Cotangents(dict[Key, Cotangent]):
    """Those of every tensor in HBM that the steps of the cores involve."""

    def __init__(self, cores: Sequence[Sequence[Step]]) -> None:
        super().__init__()
        self._cores = len(cores)
        for core, steps in enumerate(cores):
            self._note(steps, core, repeats=False)

    def of(self, view: View) -> Cotangent:
        if (key := key_of(view)) not in self:
            self[key] = Cotangent(view.tensor, key, self._cores)
        return self[key]

    def _note(self, steps: Sequence[Step], core: int, repeats: bool) -> None:
        for step in steps:
            for inner in step.blocks:
                self._note(inner, core, repeats or not isinstance(step.statement, IfElse))
            for view in (each for each in step.reads if not each.tensor.on_chip):
                self.of(view).reads[core].note(view, repeats)
            for view in (each for each in step.writes if not each.tensor.on_chip):
                self.of(view).writes[core].note(view, repeats)
