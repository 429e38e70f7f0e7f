"""Finds uninitialised data that reaches an output, by running the kernel again on other garbage.

Nothing here knows any instruction: an output depends on unwritten memory if it changes with what
that memory holds. The extra runs, called trials, print nothing, are not profiled and hide faults.
"""

import itertools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jax_nki.backends.cpu import library, owners
from jax_nki.backends.cpu.instrumentation import allocations
from jax_nki.backends.cpu.wire import Table
from jax_nki.ir.program import Program

# Takes which fill to use, and on how many of the sources. Returns outputs, and whether they count.
Trial = Callable[[ArrayLike, ArrayLike], tuple[list[jax.Array], jax.Array]]
Piece = str | jax.Array

_FILLS = 2  # They count from 1, as in `csrc/instructions/instrumentation.cc`.


def checked(
    program: Program,
    outputs: list[jax.Array],
    is_sound: jax.Array,
    trial: Trial,
    sources: Sequence[str],
    any_rank: Callable[[jax.Array], jax.Array],
    zero: jax.Array,
    *,
    faults_raise: bool,
) -> list[jax.Array]:
    """Returns `outputs`, after reporting a fault if any trial changes them.

    Args:
      is_sound: Whether the real run ended without a fault.
      sources: Describes each source of uninitialised memory.
      any_rank: Joins a flag over the ranks that must run their trials together.
      zero: An int32 whose type varies along every manual axis, as a loop's state must here.
    """

    def changes(fill: ArrayLike, count: ArrayLike) -> jax.Array:
        others, counts = trial(fill, count)
        pairs = zip(outputs, others, strict=True)
        return counts & jnp.concatenate([(_bits(a) != _bits(b)).ravel() for a, b in pairs])

    def next_fill(state: tuple[jax.Array, ...]) -> tuple[jax.Array, jax.Array, jax.Array]:
        changed = changes(state[0] + 1, np.int32(len(sources)))
        return state[0] + 1, changed.any() | (zero != 0), lax.argmax(changed, 0, np.int32) + zero

    fill, found, position = lax.while_loop(
        lambda state: is_sound & (state[0] < _FILLS) & ~any_rank(state[1]),
        next_fill,
        (zero, zero != 0, zero),
    )

    def halve(bounds: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        middle = (bounds[0] + bounds[1]) // 2
        suffices = changes(fill, middle)[position]
        return jnp.where(suffices, bounds[0], middle), jnp.where(suffices, middle, bounds[1])

    # `FormatMessage` in `csrc/api/ffi.cc` joins the pieces: numbers, and ~i for text number i.
    texts: Table[str] = Table()
    origin: list[Piece] = []
    if not program.communicates:  # Otherwise it may have come from another rank.
        bounds = zero, zero + len(sources)
        source, _ = lax.while_loop(lambda ends: found & (ends[1] - ends[0] > 1), halve, bounds)
        origin = ["; it comes from ", jnp.array([~texts[x] for x in sources], np.int32)[source]]

    described = allocations(program)
    starts = [0, *itertools.accumulate(output.size for output in outputs)]
    rows: list[list[Piece]] = [
        [
            f"kernel '{program.name}': uninitialised data reaches element [",
            *_subscript(position - starts[i], output.shape),
            f"] of output {i} ({described.get(view.tensor.id, view.tensor)})",
            *origin,
            "; write every element before it is used, as nisa.memset does",
        ]
        for i, (view, output) in enumerate(zip(program.outputs, outputs, strict=True))
    ]
    width = max(map(len, rows))
    padded = [[*row, *[""] * (width - len(row))] for row in rows]
    numbers = [[~texts[x] if isinstance(x, str) else x for x in row] for row in padded]
    pieces = jnp.array(numbers, np.int32)[(position >= np.array(starts[1:-1], np.int32)).sum()]
    report = jax.ffi.ffi_call(
        library.REPORT_TARGET,
        [jax.ShapeDtypeStruct(output.shape, output.dtype) for output in outputs],
        input_output_aliases={2 + i: i for i in range(len(outputs))},
    )
    lines = "\n".join(text.replace("\n", " ") for text in texts).encode(errors="backslashreplace")
    owner = owners.current_owner().encoded
    attributes = {"texts": lines, "faults_raise": faults_raise, "owner": owner}
    return list(report(found, pieces, *outputs, **attributes))


def _subscript(position: jax.Array, shape: Sequence[int]) -> list[Piece]:
    pieces: list[Piece] = []
    for size in reversed(shape):
        pieces = [", ", position % size, *pieces]
        position //= size
    return pieces[1:]


def _bits(x: jax.Array) -> jax.Array:
    is_float = jnp.issubdtype(x.dtype, jnp.floating)
    return lax.bitcast_convert_type(x, np.dtype(f"u{x.dtype.itemsize}")) if is_float else x
