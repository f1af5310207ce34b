"""The manual's examples run, print what it says, and cover the public names."""

import ast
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


def test_the_manual_lists_every_file_that_uses_a_private_api_of_pytorch():
    package = ROOT / "fusedlab"
    trees = {path: ast.parse(path.read_text("utf-8")) for path in package.rglob("*.py")}
    nodes = [node for tree in trees.values() for node in ast.walk(tree)]
    ours = {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    ours |= {
        node.attr
        for node in nodes
        if isinstance(getattr(node, "ctx", 0), ast.Store) and hasattr(node, "attr")
    }
    pythons = {
        "_getframe",
        "_shutdown",
        "_exit",
        "_run_module_as_main",
        "_asdict",
        "_make",
        "_replace",
        "_fields",
    }

    def is_private(node):
        if isinstance(node, ast.ImportFrom):
            names = [*node.module.split("."), *(alias.name for alias in node.names)]
            return names[0] == "torch" and any(name.startswith("_") for name in names)
        name = node.attr if isinstance(node, ast.Attribute) else ""
        return re.fullmatch("_[^_].*[^_]", name) and name not in ours | pythons

    users = [path for path, tree in trees.items() if any(map(is_private, ast.walk(tree)))]
    section = (ROOT / "docs/architecture.md").read_text("utf-8").split("## Private APIs")[1]
    names = (path.relative_to(package).as_posix() for path in users)
    assert [name for name in names if f"`{name}`" not in section.split("\n## ")[0]] == []
