"""The manual's examples run, print what it says, and cover the public names."""

import re
import runpy
from pathlib import Path

import pytest

import fusedlab
from fusedlab import lab

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
EXAMPLE = re.compile(r"```python\n(.*?)```(?:\n\n```text\n(.*?)```)?", re.DOTALL)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run_and_print_what_the_page_shows(page, tmp_path, monkeypatch, capsys):
    for at, (code, shown) in enumerate(EXAMPLE.findall(page.read_text("utf-8"))):
        script = tmp_path / str(at) / "example.py"
        script.parent.mkdir()
        script.write_text(code, "utf-8")
        monkeypatch.chdir(script.parent)
        runpy.run_path(str(script))
        printed = capsys.readouterr().out
        assert not shown or printed.strip() == shown.strip()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target in re.findall(r"\]\((?!https:)([^)#]+)", page.read_text("utf-8")):
        assert (page.parent / target).exists(), target


@pytest.mark.parametrize("module", [fusedlab, fusedlab.functional, fusedlab.nn, lab])
def test_every_public_name_is_in_the_manual(module):
    manual = "".join(page.read_text("utf-8") for page in PAGES)
    assert [name for name in module.__all__ if not re.search(rf"`[@\w.]*\b{name}\b", manual)] == []
