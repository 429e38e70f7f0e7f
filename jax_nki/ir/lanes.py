"""How `vmap` repeats a program."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from jax_nki.ir.values import Shape


class Lanes(NamedTuple):
    """A program runs once for each position in `shape`, in row-major order.

    Every output leads with all of `shape`. Input `i` leads with the dimensions `d` for which
    `mapped[i][d]`, and is shared along the others. An input that the program writes to has all.
    """

    shape: Shape
    mapped: tuple[tuple[bool, ...], ...]

    @classmethod
    def single(cls, inputs: int) -> Lanes:
        return cls((), ((),) * inputs)

    @property
    def total(self) -> int:
        return math.prod(self.shape)

    def with_outer(self, size: int, mapped: Sequence[bool]) -> Lanes:
        pairs = zip(mapped, self.mapped, strict=True)
        return Lanes((size, *self.shape), tuple((outer, *inner) for outer, inner in pairs))

    def leading_shape(self, i: int) -> Shape:
        return tuple(size for size, has in zip(self.shape, self.mapped[i], strict=True) if has)

    def strides(self, i: int) -> Shape:
        """For each dimension, how many of input `i`'s per-lane tensors one step moves on."""
        sizes = [size if has else 1 for size, has in zip(self.shape, self.mapped[i], strict=True)]
        return tuple(has * math.prod(sizes[d + 1 :]) for d, has in enumerate(self.mapped[i]))
