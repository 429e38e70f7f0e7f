"""What the executor reports about the calls that it has run: which instructions they executed.

JAX runs kernels asynchronously, so wait for their results before reading it.
"""

import contextlib
import dataclasses
import threading
from collections.abc import Iterator

import numpy as np

from jax_nki.backends.cpu import encoding, library
from jax_nki.ir.program import Program
from jax_nki.ir.statements import Instruction


@dataclasses.dataclass(eq=False)
class Run:
    """One call of a kernel on one device, over all its lanes.

    Attributes:
      ranges: Each core's order of execution, a row `(core, begin, end, repeat)` for each time it
        ran `code(core)[begin:end]`, `repeat` times over.
      skipped_hbm_bytes: What DMA did not read or write because of `oob_mode.skip`.
      sent_bytes: What its collectives sent, counting once a collective that the cores share.
    """

    program: Program
    device: int
    ranges: np.ndarray
    skipped_hbm_bytes: int
    sent_bytes: int

    def code(self, core: int) -> list[Instruction | None]:
        """A core's instructions as the executor numbers them; None stands for a jump or a fill."""
        return encoding.encode(self.program).instructions[core]

    def executed(self) -> Iterator[tuple[int, Instruction, int]]:
        """Yields `(core, instruction, times)` for each instruction that ran."""
        for core in range(len(self.program.cores)):
            code = self.code(core)
            _, begin, end, repeat = self.ranges[self.ranges[:, 0] == core].T
            changes = np.zeros(len(code) + 1, np.int64)
            np.add.at(changes, begin, repeat)
            np.subtract.at(changes, end, repeat)
            for instruction, count in zip(code, changes.cumsum()[:-1].tolist(), strict=True):
                if instruction is not None and count:
                    yield core, instruction, count


_lock = threading.Lock()
_recordings: dict[int, list[bytes]] = {}


@contextlib.contextmanager
def recorded_runs() -> Iterator[list[Run]]:
    """Yields a list that, on exit, holds every run that the process made meanwhile."""
    runs: list[Run] = []
    key = id(runs)
    with _lock:
        _distribute(keep_recording=True)
        _recordings[key] = []
        encoding.keep_alive[key] = list(encoding.live_programs())
    try:
        yield runs
    finally:
        with _lock:
            _distribute(keep_recording=len(_recordings) > 1)
            segments, programs = _recordings.pop(key), encoding.keep_alive.pop(key)
        runs += _assemble(np.frombuffer(b"".join(segments), np.int64), programs)


def _distribute(keep_recording: bool) -> None:
    segments = library.take_segments(keep_recording)
    for recording in _recordings.values():
        recording.append(segments)


def _assemble(words: np.ndarray, programs: list[Program]) -> Iterator[Run]:
    """Joins the segments into which collectives cut each call."""
    by_digest = {x.digest: (each, x) for each in programs for x in encoding.encodings(each)}
    calls: dict[tuple[int, int, int], list[tuple[np.ndarray, int, int]]] = {}
    while len(words):
        call, digest, device, skipped, sent, count = words[:6].tolist()
        ranges, words = words[6 : 6 + 4 * count], words[6 + 4 * count :]
        calls.setdefault((call, digest, device), []).append((ranges, skipped, sent))
    for (_, digest, device), segments in calls.items():
        if digest in by_digest:  # Otherwise it was lowered by another process, and exported.
            pieces, skips, sends = zip(*segments, strict=True)
            order = np.concatenate(pieces).reshape(-1, 4)
            program, ran = by_digest[digest]
            _renumber(order, ran, encoding.encode(program))
            yield Run(program, device, order, sum(skips), sum(sends))


def _renumber(ranges: np.ndarray, ran: encoding.Encoding, plain: encoding.Encoding) -> None:
    """Makes ranges of code that had checks added into ranges of the plain code."""
    if ran is plain:
        return
    for core, (old, new) in enumerate(zip(ran.instructions, plain.instructions, strict=True)):
        calls_before = np.cumsum([0, *(each is not None for each in old)])
        positions = np.flatnonzero([*(each is not None for each in new), True])
        own = ranges[:, 0] == core
        ranges[own, 1:3] = positions[calls_before[ranges[own, 1:3]]]
