"""Helpers for flat lists of operands, and for masks that hold a bool for each operand."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

T = TypeVar("T")
Mask = Sequence[bool]


def split(values: Sequence[T], *counts: int) -> list[list[T]]:
    """Splits `values` into consecutive pieces of those sizes, followed by the rest."""
    bounds = [0, *itertools.accumulate(counts), len(values)]
    return [list(values[start:stop]) for start, stop in itertools.pairwise(bounds)]


def compress(mask: Mask, values: Iterable[T]) -> list[T]:
    """Keeps the values where `mask` is true, as `numpy.compress` does."""
    return [value for value, wanted in zip(values, mask, strict=True) if wanted]


def merge_by_mask(mask: Mask, chosen: Iterable[Any], others: Iterable[Any] | None = None) -> list:
    """Undoes `compress`: puts `chosen` where `mask` is true, and elsewhere `others` or None."""
    remaining, others = iter(chosen), [None] * len(mask) if others is None else others
    return [next(remaining) if m else other for m, other in zip(mask, others, strict=True)]


def mask_or(*masks: Mask) -> list[bool]:
    return [any(column) for column in zip(*masks, strict=True)]


def mask_not(mask: Mask) -> list[bool]:
    return [not each for each in mask]


def fixpoint(mask: Mask, propagate: Callable[[list[bool]], Mask]) -> list[bool]:
    """Adds the result of `propagate` to `mask` until that changes nothing."""
    current = list(mask)
    while (wider := mask_or(current, propagate(current))) != current:
        current = wider
    return current
