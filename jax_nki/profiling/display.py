"""A report as a table of text, and as HTML with a picture of its timeline."""

import collections
import itertools
import linecache
import os
import textwrap
from collections.abc import Iterator, Sequence
from html import escape

import numpy as np

from jax_nki.profiling.model import cost
from jax_nki.profiling.model.events import Track
from jax_nki.profiling.timeline import Slice, Timeline

_Rows = list[tuple[str, ...]]

_LINES_SHOWN = 8
_SOURCE_WIDTH = 44
_REPEATS_DRAWN = 20_000
_PALETTE = ("#0072b2", "#009e73", "#e69f00", "#cc79a7", "#d55e00", "#56b4e9", "#888888", "#888888")
_COLOURS = dict(zip(cost.ENGINES, _PALETTE, strict=True))
_LEFT, _PLOT, _RIGHT, _ROW, _BAR = 104, 600, 48, 22, 16


def _duration(seconds: float) -> str:
    scale, unit = next(x for x in ((1, "s"), (1e-3, "ms"), (0, "µs")) if seconds >= x[0])
    return f"{seconds / (scale or 1e-6):.4g} {unit}"


def _headline(timeline: Timeline) -> str:
    if timeline.bound is None:
        return "No NKI instruction ran."
    names = ", ".join(dict.fromkeys(run.program.name for run in timeline.runs))
    targets = ", ".join(dict.fromkeys(str(run.program.target) for run in timeline.runs))
    time = _duration(timeline.seconds)
    return f"{names} on {targets}: an estimated {time}, bound by {timeline.bound}"


def _lines(timeline: Timeline) -> _Rows:
    table: _Rows = [("line", "engine", "executed", "busy", "source")]
    for file, line, engine, executed, seconds in timeline.lines[:_LINES_SHOWN]:
        source = " ".join(linecache.getline(file, line).split())
        source = source if len(source) <= _SOURCE_WIDTH else source[: _SOURCE_WIDTH - 1] + "…"
        place = f"{os.path.basename(file)}:{line}"
        table.append((place, engine, f"{executed:,}", _duration(seconds), source))
    return table


def _aligned(table: _Rows, sides: str) -> str:
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    formats = "  ".join(f"{{:{side}{width}}}" for side, width in zip(sides, widths, strict=True))
    return textwrap.indent("\n".join(formats.format(*row).rstrip() for row in table), "  ")


def text(timeline: Timeline, counters: Sequence[str]) -> str:
    if timeline.bound is None:
        return _headline(timeline)
    engines: _Rows = [("engine", "busy", "share")]
    for engine, seconds in timeline.busy_by_engine.items():
        if seconds:
            engines.append((engine, _duration(seconds), f"{seconds / timeline.seconds:.0%}"))
    top = "\n  ".join([_headline(timeline), *counters])
    return "\n\n".join([top, _aligned(engines, "<>>"), _aligned(_lines(timeline), "<<>><")])


def html(timeline: Timeline, counters: Sequence[str]) -> str:
    headline = f"<p><b>{escape(_headline(timeline))}</b></p>"
    if timeline.bound is None:
        return headline
    rows = []
    for i, row in enumerate(_lines(timeline)):
        tag = "td" if i else "th"
        cells = [*map(escape, row[:-1]), f"<code>{escape(row[-1])}</code>" if i else row[-1]]
        sides = zip(("left", "left", "right", "right", "left"), cells, strict=True)
        rows.append("".join(f'<{tag} style="text-align:{x}">{cell}</{tag}>' for x, cell in sides))
    table = "<table>" + "".join(f"<tr>{row}</tr>" for row in rows) + "</table>"
    return f"<div>{headline}<p>{'<br/>'.join(counters)}</p>{svg(timeline)}{table}</div>"


def svg(timeline: Timeline) -> str:
    """A row for each engine. The height of the bar is how busy it is in that pixel's time."""
    by_track: dict[Track, list[Slice]] = collections.defaultdict(list)
    for each in timeline.slices(_REPEATS_DRAWN):
        by_track[each.track].append(each)
    two_cores = any(core for core, _ in timeline.busy)
    shapes = []
    for i, ((core, engine), busy) in enumerate(timeline.busy.items()):
        bottom, colour = i * _ROW + _BAR + 2, _COLOURS[engine]
        label = f"core {core} {engine}" if two_cores and engine != cost.RING else engine
        outline = "".join(_steps(_occupancy(by_track[core, engine], timeline.seconds), bottom))
        shapes += [
            _label(_LEFT - 8, bottom - 4, "end", label),
            f'<path d="M{_LEFT} {bottom}h{_PLOT}v-{_BAR}H{_LEFT}z" fill="#888" opacity="0.12"/>',
            f'<path d="M{_LEFT} {bottom}{outline}V{bottom}z" fill="{colour}"/>',
            _label(_LEFT + _PLOT + 38, bottom - 4, "end", f"{busy / timeline.seconds:.0%}"),
        ]
    axis = len(timeline.busy) * _ROW
    for tick in _ticks(timeline.seconds):
        x = round(_LEFT + _PLOT * tick / timeline.seconds)
        shapes.append(f'<path d="M{x} {axis - 3}v6" stroke="#888"/>')
        shapes.append(_label(x, axis + 16, "middle", _duration(tick) if tick else "0"))
    width, height = _LEFT + _PLOT + _RIGHT, axis + 24
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" width="{width}" '
        'style="max-width:100%" font-family="sans-serif" font-size="12" fill="currentColor" '
        f'role="img"><title>Estimated timeline by engine</title>{"".join(shapes)}</svg>'
    )


def _label(x: int, y: int, anchor: str, words: str) -> str:
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}">{words}</text>'


def _occupancy(slices: Sequence[Slice], seconds: float) -> np.ndarray:
    """The share of each pixel's time that one track is busy."""
    starts, lengths, shares = np.array(sorted((x.start, x.seconds, x.share) for x in slices)).T
    work = lengths * shares
    times = np.maximum.accumulate(np.stack([starts, starts + lengths], 1).ravel())
    done = np.stack([work.cumsum() - work, work.cumsum()], 1).ravel()
    return np.diff(np.interp(np.linspace(0, seconds, _PLOT + 1), times, done)) * _PLOT / seconds


def _steps(occupancy: np.ndarray, bottom: int) -> Iterator[str]:
    # Any work at all shows, as a pixel.
    heights = np.ceil(np.clip(occupancy, 0, 1) * _BAR - 1e-3).astype(int).tolist()
    for height, run in itertools.groupby(heights):
        yield f"V{bottom - height}h{len(list(run))}"


def _ticks(seconds: float) -> list[float]:
    unit = 10.0 ** np.floor(np.log10(seconds / 4))
    step = next(unit * factor for factor in (1, 2, 5, 10) if seconds / (unit * factor) <= 8)
    return [float(i * step) for i in range(int(seconds / step) + 1)]
