"""Every example in the README, the manual and the docstrings runs."""

import doctest
import importlib
import linecache
import pkgutil
import re
from pathlib import Path

import jax
import pytest

import jax_nki

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
MODULES = [
    each.name
    for each in pkgutil.walk_packages(jax_nki.__path__, "jax_nki.")
    if not each.name.endswith(".libexecutor")
]


@pytest.fixture(autouse=True)
def as_a_user_has_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield


@pytest.mark.parametrize(
    "page", [page for page in PAGES if BLOCK.search(page.read_text())], ids=lambda page: page.name
)
def test_a_pages_examples_run_from_top_to_bottom(page):
    text, namespace = page.read_text(), {"__name__": "__main__"}
    linecache.updatecache(str(page))
    for block in BLOCK.finditer(text):
        padding = "\n" * text.count("\n", 0, block.start(1))  # So that errors name the right line.
        exec(compile(padding + block[1], page, "exec"), namespace)
    assert "jax_nki" in namespace


def test_docstrings():
    results = {name: doctest.testmod(importlib.import_module(name)) for name in MODULES}
    assert not [name for name, result in results.items() if result.failed]
    assert sum(result.attempted for result in results.values()) > 0


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_between_pages_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text(), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w\- ]", "", each).replace(" ", "-") for each in headings]


def test_the_public_api_is_exactly_what_is_documented():
    documented = re.findall(r"^\| `(\w+)", (ROOT / "docs" / "api.md").read_text(), re.MULTILINE)
    assert sorted(documented) == sorted(jax_nki.__all__)
    assert all(getattr(jax_nki, name).__doc__ for name in jax_nki.__all__)
