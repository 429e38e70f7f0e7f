"""A report's lines, table, picture and trace."""

import collections
import itertools
import json
from xml.etree import ElementTree

import jax
import numpy as np
import pytest
from pytest import approx
from support import marked_line, returned

import jax_nki
import nki.isa as nisa
import nki.language as nl
from jax_nki.profiling import trace


@jax_nki.kernel(lnc=2)
def powers(x, n):
    data = nl.load(x)
    for _ in nl.dynamic_range(nisa.scalar_load(nl.load(n))):
        for _ in range(2):
            nisa.tensor_tensor(data, data, data, nl.add)  # here
    return returned(data)


def report_for(*trips):
    counts = np.array(trips, np.int32).reshape(-1, 1, 1)
    return jax_nki.profile(jax.vmap(powers, (None, 0)), np.zeros((128, 2400), np.float32), counts)


def test_lines_are_costliest_first_and_add_up_to_the_engines():
    report = report_for(10)
    file, line, engine, executed, seconds = report.lines[0]
    assert (f"{file}:{line}", engine, executed) == (marked_line(powers), "Vector", 40)
    assert seconds == approx(40 * 5e-6)
    assert sum(each.seconds for each in report.lines) == approx(
        2 * sum(report.busy_seconds.values())
    )


def test_the_table():
    text = str(report_for(10))
    assert text.startswith("powers on trn2 at LNC2: an estimated ") and "bound by Vector" in text
    rows = [line.split()[:5] for line in text.splitlines()]
    assert [marked_line(powers).rsplit("/")[-1], "Vector", "40", "200", "µs"] in rows
    assert ["loop", "70", "µs"] in [row[:3] for row in rows]


def test_the_picture_is_well_formed_and_small_however_many_trips():
    page = report_for(3, 8000)._repr_html_()
    labels = [each.text for each in ElementTree.fromstring(page).iterfind(".//{*}text")]
    assert {"core 0 Vector", "core 1 DMA", "core 1 loop"} <= set(labels)
    assert len(page) < 40_000


def test_a_report_of_nothing_still_shows(tmp_path):
    report = jax_nki.profile(lambda: 1)
    assert str(report) == "No NKI instruction ran." and str(report) in report._repr_html_()
    report.save_trace(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert {event["ph"] for event in events} == {"M"}


@pytest.mark.parametrize("in_full", [10**5, 30])
def test_the_trace_has_disjoint_slices_that_end_with_the_estimate(in_full, tmp_path, monkeypatch):
    monkeypatch.setattr(trace, "REPEATS_IN_FULL", in_full)
    report = report_for(50, 0, 70)
    report.save_trace(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    names = {x["tid"]: x["args"]["name"] for x in events if x["name"] == "thread_name"}
    by_thread = collections.defaultdict(list)
    for event in events:
        if event["ph"] == "X":
            by_thread[event["tid"]].append((event["ts"], event["ts"] + event["dur"]))
    assert {names[tid] for tid in by_thread} == {"kernels", "Vector", "DMA", "Sync", "loop"}
    for tid, spans in by_thread.items():
        assert all(a[1] <= b[0] + 1e-6 for a, b in itertools.pairwise(sorted(spans)))
        if names[tid] in ("kernels", "DMA"):
            assert max(spans)[1] == approx(1e6 * report.estimated_seconds, abs=2e-3)
    adds = [x["args"]["source"] for x in events if x["name"] == "tensor_tensor"]
    assert set(adds) == {marked_line(powers)}
    assert len(adds) == 480 if in_full > 30 else len(adds) < 40
