"""The passes together."""

import re

import jax
import jax.numpy as jnp
import pytest

import jax_nki
from jax_nki.codegen import pipeline


def run_a_loop():
    loop = jax.jit(lambda x, n: jax_nki.fori_loop(0, n, lambda _, c: jnp.tanh(c.T), x))
    return jax_nki.profile(loop, jnp.ones((4, 4)), 2)


def test_the_dump_shows_the_program_after_each_pass(monkeypatch, capsys):
    monkeypatch.setenv("JAX_NKI_DUMP", "1")
    run_a_loop()
    _, *parts = re.split(r"--- after (.*) ---", capsys.readouterr().err)
    dumps = dict(zip(parts[::2], parts[1::2], strict=True))
    stages = ["tracing", "predication", "lowering", "fusion", "buffer placement"]
    assert [name for name in dumps if name in stages] == stages
    assert "= tanh" in dumps["tracing"]
    assert re.search(r"Unary\(operator='tanh'\) %\d+  # test_pipeline.py:\d+", dumps["lowering"])
    assert "for each tile of [4, 4]" in dumps["fusion"]
    assert "allocate sbuf" in dumps["buffer placement"]


@pytest.mark.parametrize("value", ["", "0"])
def test_nothing_is_dumped_unless_asked(monkeypatch, capsys, value):
    monkeypatch.setenv("JAX_NKI_DUMP", value)
    run_a_loop()
    assert not capsys.readouterr().err


def test_buffers_are_placed_once_for_both_cores(monkeypatch):
    schedules, place = [], pipeline.place_buffers
    monkeypatch.setattr(pipeline, "place_buffers", lambda x: schedules.append(x) or place(x))
    with jax_nki.target("trn2", lnc=2):
        run_a_loop()
    assert len(schedules) == 1
