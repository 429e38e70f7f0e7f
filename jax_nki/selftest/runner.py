"""Runs each probe in a process of its own, and reports.

A probe may hang or crash a runtime, and one process holds the Neuron devices at a time. So this
one never starts a JAX back end.
"""

import contextlib
import json
import os
import signal
import subprocess
import sys
import textwrap
import time
from collections.abc import Sequence
from typing import Any

from jax_nki.selftest import worker

_FAILURES = ("failed", "wrong")


def _in_own_process(name: str, seconds: float) -> dict[str, Any]:
    command = [sys.executable, "-m", worker.__name__, name]
    variables = os.environ | dict(worker.PROBES[name].variables if name in worker.PROBES else ())
    pipe, timed_out = subprocess.PIPE, False
    with subprocess.Popen(
        command, stdout=pipe, stderr=pipe, env=variables, start_new_session=True
    ) as process:
        try:
            out, errors = process.communicate(timeout=seconds)
        except subprocess.TimeoutExpired as expiry:
            out, errors, timed_out = expiry.stdout or b"", b"", True
        finally:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)  # With any compiler that it started.
    outcome: dict[str, Any] = {}
    for line in out.splitlines():
        if line.startswith(b'{"') and line.endswith(b"}"):
            outcome |= json.loads(line)
    if timed_out:
        outcome |= {"status": "failed", "finding": f"no answer within {seconds:g} s"}
    elif process.returncode or outcome.keys() <= {"kernels"}:
        words = [
            f"exit {process.returncode}.",
            *errors.decode(errors="replace").strip().splitlines()[-1:],
        ]
        outcome |= {"status": "failed", "finding": " ".join(words)}
    if outcome.get("status") not in _FAILURES:
        outcome.pop("kernels", None)
    return outcome


def _describe(environment: dict[str, Any]) -> str:
    versions = environment["versions"].items()
    lines = [
        ", ".join(f"{name} {version or 'absent'}" for name, version in versions),
        f"{environment['machine']}; {environment['devices']} {environment['platform']} devices of "
        f"kind {environment['device_kind']}; chip {environment['chip'] or 'unset'}, "
        f"LNC {environment['lnc'] or 'unset'}",
        *(f"{name}={value}" for name, value in environment["variables"].items()),
        *(f"Missing: {each}" for each in environment["missing"]),
    ]
    if environment["platform"] != "neuron":
        lines.append("The probes run simulated, on the CPU. They say nothing about a chip.")
    return "\n".join(lines)


def _table(results: Sequence[dict[str, Any]]) -> str:
    width = max(len(each["probe"]) for each in results)
    rows = [("Probe", "Status", "Finding"), ("-" * width, "-------", "---")]
    for each in results:
        finding = textwrap.shorten(each["finding"], 240, placeholder=" ...").replace("|", "\\|")
        rows.append((each["probe"], each["status"], finding))
    return "\n".join(
        f"| {name:{width}} | {status:7} | {finding} |" for name, status, finding in rows
    )


def run(names: Sequence[str], *, as_json: bool, seconds: float) -> int:
    """Runs the named probes, or all, and returns an exit status. Progress goes to stderr."""
    environment = _in_own_process(worker.ENVIRONMENT, seconds)
    if "versions" not in environment:
        problem = f"The check could not start: {environment['finding']}"
        print(json.dumps({"error": problem, "passed": False}) if as_json else problem)
        return 1
    print(_describe(environment), file=sys.stderr)
    # A failed question means "no" only if a real chip and its SDK refused it.
    can_refuse = not environment["missing"]
    names, results = names or list(worker.PROBES), []
    for position, name in enumerate(names, 1):
        print(f"[{position}/{len(names)}] {name} ... ", end="", file=sys.stderr, flush=True)
        began = time.monotonic()
        outcome = _in_own_process(name, seconds)
        if outcome["status"] == "failed" and can_refuse and worker.PROBES[name].is_question:
            outcome["status"] = "no"
        results.append({"probe": name, **outcome, "seconds": round(time.monotonic() - began, 1)})
        print(f"{outcome['status']} ({results[-1]['seconds']} s)", file=sys.stderr)

    failed = sum(each["status"] in _FAILURES for each in results)
    simulated = environment["platform"] != "neuron"
    if as_json:
        report = {"simulated": simulated, "passed": not failed, "probes": results}
        print(json.dumps({"environment": environment, **report}, indent=2))
    else:
        where = "simulated on the CPU" if simulated else "on Neuron"
        print(f"\n{_describe(environment)}\n\n{_table(results)}")
        for each in results:
            for source in each.get("kernels", ()) if each["status"] in _FAILURES else ():
                print(f"\nWhen {each['probe']} failed, it ran:\n\n```python\n{source}```")
        skipped = sum(each["status"] == "skipped" for each in results)
        print(f"\n{failed} of {len(results)} probes failed and {skipped} were skipped, {where}.")
    return int(failed > 0)
