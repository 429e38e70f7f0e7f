"""`python -m jax_nki check`."""

import glob
import json
import warnings

import jax
import pytest
from neuron_double import assert_neuron_accepts, installed
from support import run_python

import jax_nki
from jax_nki.selftest import ops, probe, worker

needs_a_chip = pytest.mark.skipif(not glob.glob("/dev/neuron*"), reason="no Neuron device here")


def check(*arguments, **environment):
    return run_python("-m", "jax_nki", "check", *arguments, **environment)


@pytest.mark.parametrize("name", worker.PROBES)
def test_each_probe_simulated(name):
    with warnings.catch_warnings(), jax.numpy_dtype_promotion("standard"):
        outcome = worker.run_probe(name)
    if name == "partial-window":  # The executor faults where AWS does not say what happens.
        assert outcome["status"] == "failed" and "skipping_window" in outcome["finding"]
    else:
        assert outcome["status"] == "ok", outcome["finding"]


def test_every_op_has_a_probe():
    modes = {"check_faults", "primitives", "profile", "replica_groups", "simulate", "target"}
    used_by_others = {"col_major", "ring_source", "row_major"}
    functions = {name for name in jax_nki.__all__ if name.islower()} - modes - used_by_others
    assert functions == set(ops.PROBES) - {"TileLoader"}


@pytest.mark.parametrize("name", ops.PROBES)
def test_what_a_probe_would_send_to_a_chip_lowers_for_neuron(name, monkeypatch):
    def lower_only(ours, plain, *args, gradient=True):
        with installed():
            text = jax.jit(ours).trace(*args).lower(lowering_platforms=("neuron",)).as_text()
        assert_neuron_accepts(text)
        return text

    monkeypatch.setattr(ops, "compare", lower_only)
    assert "AwsNeuronCustomNativeKernel" in ops.PROBES[name].run()


def test_a_wrong_result_or_a_nan_fails_a_probe():
    x = probe.normal(3)
    for wrong in (lambda x: 1.001 * x, lambda x: x * float("nan")):
        with pytest.raises(AssertionError, match="the value is off"):
            probe.compare(wrong, lambda x: x, x)
    with pytest.raises(AssertionError, match="the gradient is off"):
        probe.compare(jax.lax.stop_gradient, lambda x: x, x)


def test_the_table_says_that_it_was_simulated():
    done = check("zero-trips", "partial-window")
    assert done.returncode == 0, done.stderr
    assert "[2/2] partial-window ... no" in done.stderr
    for words in (f"jax {jax.__version__}", "Missing: ", "| zero-trips     | ok ", "simulated"):
        assert words in done.stdout


def test_json_and_the_time_limit():
    done = check("--json", "zero-trips")
    report = json.loads(done.stdout)
    assert (done.returncode, report["passed"], report["simulated"]) == (0, True, True)
    done = check("--json", "--timeout", "0.01")
    assert done.returncode == 1 and "no answer within 0.01 s" in json.loads(done.stdout)["error"]


def test_a_probe_that_crashes_fails_the_check(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import os, sys\nif sys.orig_argv[-2:] == ['jax_nki.selftest.worker', 'cond']: os._exit(7)"
    )
    done = check("cond", "zero-trips", PYTHONPATH=str(tmp_path))
    assert done.returncode == 1
    assert "exit 7" in done.stdout and "1 of 2 probes failed" in done.stdout


def test_an_unknown_probe_is_refused():
    done = check("nonesuch")
    assert done.returncode == 2 and "there is no probe 'nonesuch'" in done.stderr


@needs_a_chip
@pytest.mark.neuron
@pytest.mark.parametrize("name", [n for n, each in worker.PROBES.items() if not each.is_question])
def test_each_probe_on_a_chip(name):
    report = json.loads(check("--json", name, JAX_PLATFORMS="", timeout=1000).stdout)
    assert not report["simulated"]
    (outcome,) = report["probes"]
    if outcome["status"] == "skipped":
        pytest.skip(outcome["finding"])
    assert outcome["status"] == "ok", outcome["finding"]
