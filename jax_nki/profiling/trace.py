"""A timeline in Chrome's trace event format: a process for each core, a thread for each engine."""

from typing import Any

from jax_nki.profiling.model.cost import ENGINES
from jax_nki.profiling.timeline import Timeline

REPEATS_IN_FULL = 100_000
_KERNELS = "kernels"
_THREADS = (_KERNELS, *ENGINES)


def chrome_trace(timeline: Timeline) -> dict[str, Any]:
    events = []
    for core in sorted({core for core, _ in timeline.busy}):
        events.append(_metadata((core, _KERNELS), "process_name", name=f"core {core} (estimated)"))
    for track in ((0, _KERNELS), *timeline.busy):
        events.append(_metadata(track, "thread_name", name=track[1]))
        events.append(_metadata(track, "thread_sort_index", sort_index=_THREADS.index(track[1])))
    events += (_span((0, _KERNELS), *call) for call in timeline.calls())
    for each in timeline.slices(REPEATS_IN_FULL):
        events.append(_span(each.track, each.name, each.start, each.seconds))
        if each.location is not None:
            events[-1]["args"] = {"source": str(each.location)}
    return {"traceEvents": events, "displayTimeUnit": "ns"}


def _ids(track: tuple[int, str]) -> dict[str, int]:
    # Viewers reserve 0, and expect thread ids to be unique across processes.
    core, name = track
    return {"pid": 100 * (core + 1), "tid": 100 * (core + 1) + 1 + _THREADS.index(name)}


def _metadata(track: tuple[int, str], kind: str, /, **values: Any) -> dict[str, Any]:
    return {"ph": "M", "name": kind, **_ids(track), "args": values}


def _span(track: tuple[int, str], name: str, start: float, seconds: float) -> dict[str, Any]:
    # Viewers count whole nanoseconds, and drop a slice that overlaps its neighbour by one.
    begin, end = (round(1e9 * time + 1e-3) for time in (start, start + seconds))
    return {"ph": "X", "name": name, **_ids(track), "ts": begin / 1e3, "dur": (end - begin) / 1e3}
