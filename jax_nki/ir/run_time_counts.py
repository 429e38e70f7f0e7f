"""Checks a call whose operands have strides or counts that are read at run time."""

import dataclasses
import itertools
from collections.abc import Iterator, Mapping, Sequence

from jax_nki.ir.chips import Target
from jax_nki.ir.effects import SYNCHRONIZES_CORES
from jax_nki.ir.findings import Findings, invalid
from jax_nki.ir.kinds import Argument
from jax_nki.ir.statements import Instruction
from jax_nki.ir.values import Register, View

_MOST_GUESSES = 256
_USUAL_COUNTS = (1, 8, 16, 32)  # Some instructions need a multiple of one of these.


def check(call: Instruction, target: Target) -> Findings:
    """Yields what is wrong whatever the counts are. The executor checks the real ones."""
    for name, _, view in call.operands():
        if view.run_time_dims and call.has(SYNCHRONIZES_CORES):
            yield invalid(f"{name} has a run-time stride or count; copy it to a tile first")
    guesses = _with_guessed_counts(call.arguments, [view for _, _, view in call.operands()])
    fewest = min((list(call.spec.check(guess, target)) for guess in guesses), key=len)
    yield from fewest


def _with_guessed_counts(
    arguments: Mapping[str, Argument], operands: Sequence[View]
) -> Iterator[dict[str, Argument]]:
    """Yields the arguments with each likely value of the counts.

    Those are the values that would make an operand match another in some dimension, or in size.
    """
    registers = dict.fromkeys(
        each.register for view in operands for each in view.run_time_dims if not each.is_stride
    )
    units = [_with_counts(view, dict.fromkeys(registers, 1)) for view in operands]
    sizes = {size for view in units for size in (*view.shape, view.columns, view.size)}
    values = sorted({a // b for a in sizes for b in sizes if a % b == 0} | {*_USUAL_COUNTS})
    alike = ((value,) * len(registers) for value in values)
    guesses = itertools.chain(alike, itertools.product(values, repeat=len(registers)))
    for guess in dict.fromkeys(itertools.islice(guesses, _MOST_GUESSES)):
        counts = dict(zip(registers, guess, strict=True))
        yield {name: _substituted(value, counts) for name, value in arguments.items()}


def _with_counts(view: View, counts: Mapping[Register, int]) -> View:
    known = {x.dim: counts[x.register] for x in view.run_time_dims if not x.is_stride}
    shape = tuple(known.get(dim, count) for dim, count in enumerate(view.shape))
    return dataclasses.replace(view, shape=shape)


def _substituted(value: Argument, counts: Mapping[Register, int]) -> Argument:
    if type(value) is tuple:
        return tuple(_substituted(each, counts) for each in value)
    return _with_counts(value, counts) if isinstance(value, View) else value
