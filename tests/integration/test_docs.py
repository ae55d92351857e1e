import os
import re
import subprocess
import sys

import jax
import pytest

import alx
from docs import make_api
from docs.run_pages import BLOCK, PAGES, ROOT, run


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.name, marks=[] if page.name == "README.md" else [pytest.mark.slow])
        for page in PAGES
        if BLOCK.search(page.read_text(encoding="utf-8"))
    ],
)
def test_python_blocks_run_from_top_to_bottom(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with jax.numpy_rank_promotion("allow"):
        renewed = run(page)
    assert words(renewed) == words(page.read_text(encoding="utf-8")), "run python -m docs.run_pages"


def words(text):
    """The text without what rounding can change: its numbers, and where near its bound a run ends."""
    return re.findall(r"[A-Za-z]{2,}", re.sub(r"slack|binding|(?<=Feasible\.) finish .*", "", text))


def test_the_api_reference_is_current_and_whole():
    assert make_api.PAGE.read_text(encoding="utf-8") == make_api.render(), "run python -m docs.make_api"
    listed = {name for _, names in make_api.SECTIONS.values() for name in names.split()}
    assert listed >= {*alx.__all__, *alx.methods.__all__} - {"methods", "rates"}


def test_links_lead_somewhere():
    for page in PAGES:
        for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text(encoding="utf-8")):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"


@pytest.mark.slow
@pytest.mark.notebook
@pytest.mark.parametrize("notebook", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem)
def test_notebooks_run(notebook, tmp_path):
    command = [
        sys.executable,
        "-m",
        "nbconvert",
        "--execute",
        "--to",
        "notebook",
        "--output-dir",
        tmp_path,
        notebook,
    ]
    subprocess.run(command, check=True, env={name: value for name, value in os.environ.items() if name != "XLA_FLAGS"})
    assert "image/png" in (tmp_path / notebook.name).read_text(encoding="utf-8")
