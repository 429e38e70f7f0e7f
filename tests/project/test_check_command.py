"""`python -m jax_nki check`."""

import glob
import json
import warnings

import jax
import pytest
from neuron_double import assert_neuron_accepts, installed, lower_for_neuron
from support import run_python

import jax_nki
from jax_nki.__main__ import main
from jax_nki.ir import accuracy
from jax_nki.selftest import generated, ops, probe, runner, suspects, worker

needs_a_chip = pytest.mark.skipif(not glob.glob("/dev/neuron*"), reason="no Neuron device here")
KNOWN_ON_CPU = {
    "integer-maximum": "is 16777216",
    "negative-trips": "takes 0 trips",
    "partial-window": "faults",
    "rank-numbering-permuted": "mesh positions",
    "ring-bfloat16-sum": "128 + 1 gives 129",
}


@pytest.fixture
def check(capsys, monkeypatch):
    """Runs the command, and gives its exit status, output and progress."""
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    return lambda *arguments: (main(["check", *arguments]), *capsys.readouterr())


@pytest.mark.parametrize("name", worker.PROBES)
def test_each_probe_simulated(name):
    with warnings.catch_warnings(), jax.numpy_dtype_promotion("standard"):
        outcome = worker.run_probe(name)
    assert outcome["status"] == "ok", outcome["finding"]
    assert KNOWN_ON_CPU.get(name, "") in outcome["finding"]


def test_every_op_has_a_probe():
    modes = {"check_faults", "primitives", "profile", "replica_groups", "simulate", "target"}
    modes.add("check_kernel")  # It runs on the CPU, whatever the devices.
    used_by_others = {"col_major", "ring_source", "row_major"}
    functions = {name for name in jax_nki.__all__ if name.islower()} - modes - used_by_others
    others = {"TileLoader", "derived-gradient", "ring-attention-bfloat16", "explicit-mesh"}
    others |= {"permute-in-a-loop", "all-to-all-in-a-loop"}
    assert functions == set(ops.PROBES) - others


@pytest.mark.parametrize("name", ops.PROBES)
def test_what_a_probe_would_send_to_a_chip_lowers_for_neuron(name, monkeypatch):
    def lower_only(ours, plain, *args, **_):
        with installed():
            text = jax.jit(ours).trace(*args).lower(lowering_platforms=("neuron",)).as_text()
        assert_neuron_accepts(text)
        return text

    monkeypatch.setattr(ops, "compare", lower_only)
    assert "AwsNeuronCustomNativeKernel" in ops.PROBES[name].run()


def test_a_wrong_result_or_a_nan_fails_a_probe():
    x = probe.normal(3)
    for wrong in (lambda x: 1.001 * x, lambda x: x * float("nan")):
        with pytest.raises(probe.WrongResult, match="the value is off"):
            probe.compare(wrong, lambda x: x, x)
    with pytest.raises(probe.WrongResult, match="the gradient is off"):
        probe.compare(jax.lax.stop_gradient, lambda x: x, x)


@pytest.mark.parametrize("name", generated.FAMILIES)
def test_each_family_lowers_for_neuron(name, numpy_promotion):
    family = generated.FAMILIES[name]()

    def together(*arrays):
        return generated._in_a_loop(lambda *xs: [f(*xs) for f in family.cases.values()], *arrays)

    with installed(lnc=2), warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*enable-nested-dynamic-loop")
        assert_neuron_accepts(lower_for_neuron(together, family.x, family.y))


def test_a_failing_family_is_shrunk_to_one_case_on_one_element(monkeypatch):
    """It stands for a chip whose square root is far worse than AWS says."""
    monkeypatch.setitem(accuracy.SCALAR_ENGINE, "rsqrt", (accuracy.Band(0.5, 2.0, 5000),))
    shown = []
    with suspects.watching(shown.append):
        outcome = worker.run_probe("roots")
    assert outcome["status"] == "wrong" and outcome["finding"].startswith("rsqrt of ")
    (source,) = shown[-1]
    assert "nl.rsqrt" in source and "nl.sqrt" not in source and "# float32[1]" in source


def test_a_crash_shows_the_kernel_that_was_running(check, tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(
        "import os, sys\n"
        "def crash(frame, *_): frame.f_code.co_name == 'expect' and os._exit(7)\n"
        "if sys.orig_argv[-1] == 'zero-trips': sys.settrace(crash)"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    status, report, _ = check("zero-trips")
    assert status == 1 and "| exit 7. |" in report
    assert "When zero-trips failed, it ran:" in report and "def times_power(" in report


def test_a_crash_fails_the_check_and_the_next_probe_still_runs(check, tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(
        "import os, sys\nif sys.orig_argv[-1] == 'nested-loops': os._exit(7)"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    status, table, progress = check("nested-loops", "zero-trips")
    assert status == 1
    assert "[2/2] zero-trips ... ok" in progress
    assert "| nested-loops | failed  | exit 7. |\n| zero-trips   | ok      |" in table
    for words in (f"jax {jax.__version__}", "Missing: ", "1 of 2 probes failed", "simulated"):
        assert words in table


def test_the_time_limit(check):
    status, report, _ = check("--json", "--timeout", "0.01")
    assert status == 1 and "no answer within 0.01 s" in json.loads(report)["error"]


@pytest.mark.parametrize(
    ("name", "outcome", "missing", "shown", "passed"),
    [
        ("cond", "ok", [], "ok", True),
        ("cond", "failed", [], "failed", False),
        ("groups-of-2", "skipped", [], "skipped", True),
        ("groups-of-2", "failed", [], "no", True),
        ("groups-of-2", "failed", ["the SDK"], "failed", False),
        ("groups-of-2", "wrong", [], "wrong", False),
    ],
)
def test_only_a_chips_refusal_of_a_question_is_no_failure(
    check, monkeypatch, name, outcome, missing, shown, passed
):
    answers = {
        "environment": worker.describe_environment() | {"platform": "neuron", "missing": missing},
        name: {"status": outcome, "finding": ""},
    }
    monkeypatch.setattr(runner, "_in_own_process", lambda name, _: answers[name])
    status, text, _ = check("--json", name)
    report = json.loads(text)
    assert (report["probes"][0]["status"], report["simulated"]) == (shown, False)
    assert (report["passed"], status) == (passed, 0 if passed else 1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["nonesuch"], "there is no probe 'nonesuch'"), (["--timeout", "nan"], "--timeout is nan")],
)
def test_bad_arguments_are_refused(check, capsys, arguments, message):
    with pytest.raises(SystemExit, match="2"):
        check(*arguments)
    assert message in capsys.readouterr().err


@needs_a_chip
@pytest.mark.neuron
@pytest.mark.parametrize("name", [n for n, each in worker.PROBES.items() if not each.is_question])
def test_each_probe_on_a_chip(name):
    done = run_python("-m", "jax_nki", "check", "--json", name, JAX_PLATFORMS="", timeout=2000)
    report = json.loads(done.stdout)
    assert not report["simulated"]
    (outcome,) = report["probes"]
    if outcome["status"] == "skipped":
        pytest.skip(outcome["finding"])
    assert outcome["status"] == "ok", outcome["finding"]
