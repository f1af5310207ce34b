"""Turn the repository's files into pages while Sphinx reads them. No file is changed.

1. The README is the front page, and gets the table of contents.
2. A lesson says how to run it. Its stored pictures stand in for its panels.
3. The assignment's source becomes the page of worked answers.
"""

import re
import shutil
from html import escape
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

import nbformat
from sphinx.application import Sphinx
from sphinx.config import Config
from sphinx.errors import ConfigError

ANSWERS = "assignment/source/puzzles/puzzles"
_GITHUB = re.compile(r"https://github\.com/([\w.-]+/[\w.-]+?)(?:\.git)?/?")
_ASKS = " Choose, and the code runs."


def contents(pages: set[str]) -> str:
    notebooks = sorted(page for page in pages if page.startswith("notebooks/"))
    forum = [page for page in notebooks if "_forum_" in page]
    manual = sorted(page for page in pages if page.startswith("docs/"))
    parts = {
        "Lessons": [page for page in notebooks if page not in forum],
        "Cases and answers": [*forum, ANSWERS],
        "Manual": [*manual, "site/reference", *pages & {"CHANGELOG"}],
    }
    return "".join(
        f"\n\n```{{toctree}}\n:hidden:\n:caption: {caption}\n\n" + "\n".join(names) + "\n```"
        for caption, names in parts.items()
    )


def how_to_run(page: str, config: Config) -> str:
    file = f"{page}.ipynb"
    buttons = [f"{{download}}`Download the notebook </{file}>`"]
    text = "This page has still pictures. To use the controls and the exercises, run the notebook."
    if found := _GITHUB.fullmatch(config.repository):
        name, branch = found[1], quote(config.branch, safe="")
        buttons += [
            f"[Open in Binder](https://mybinder.org/v2/gh/{name}/{branch}?labpath={file})",
            f"[Open in Colab](https://colab.research.google.com/github/{name}/blob/{branch}/{file})",
        ]
        source = f"git+https://github.com/{name}@{config.branch}"
        text += f' On Colab, first run `%pip install "fusedlab[lab] @ {source}"`.'
    return f"```{{container}} how-to-run\n{' '.join(buttons)}\n\n{text}\n```"


def as_lesson(notebook: nbformat.NotebookNode, page: str, config: Config) -> None:
    for cell in notebook.cells:
        if cell.cell_type == "markdown":  # Jupyter and MyST name a heading differently
            cell.source = re.sub(r"(?<=\.ipynb#)[^)]+", _myst_anchor, cell.source)
        for output in cell.get("outputs", ()):
            data = output.get("data", {})
            verdict = data.get("text/plain", "")
            if verdict.endswith(_ASKS):  # its picture has buttons
                question = escape(verdict.removesuffix(_ASKS).removeprefix("• "))
                output.data = {"text/html": f"<p><b>{question}</b> Guess, and then read on.</p>"}
            elif "image/png" in data:
                cell.metadata["mystnb"] = {"image": {"alt": verdict or "The cell's picture"}}
    notebook.cells.insert(1, nbformat.v4.new_markdown_cell(how_to_run(page, config)))


def _myst_anchor(jupyter_anchor: re.Match[str]) -> str:
    return re.sub(r"[^\w-]", "", unquote(jupyter_anchor[0]).lower())


def as_answers(notebook: nbformat.NotebookNode) -> None:
    kept = [nbformat.v4.new_markdown_cell("# Worked answers to the puzzles")]
    for cell in notebook.cells:
        if solution := re.search(r"# BEGIN SOLUTION(.*)# END SOLUTION", cell.source, re.S):
            starter = cell.source[: solution.start()].strip()
            answer = f"```python\n{solution[1].strip()}\n```"
            folded = f"<details><summary>Show the answer</summary>\n\n{answer}\n\n</details>"
            kept.append(nbformat.v4.new_markdown_cell(f"```python\n{starter}\n```\n\n{folded}"))
        elif cell.cell_type == "markdown" and "### " in cell.source:
            kept.append(cell)
    notebook.cells = kept


def on_source_read(app: Sphinx, page: str, source: list[str]) -> None:
    if page == app.config.root_doc:
        source[0] += contents(app.env.found_docs)
    elif page == ANSWERS or page.startswith("notebooks/"):
        notebook = nbformat.reads(source[0], as_version=4)
        notebook.metadata.language_info = {"name": "python", "pygments_lexer": "ipython3"}
        if page == ANSWERS:
            as_answers(notebook)
        else:
            as_lesson(notebook, page, app.config)
        source[0] = nbformat.writes(notebook)


def on_docstring(app: Sphinx, *event: Any) -> None:
    """In `*args, **kwargs:`, Napoleon escapes only the first star."""
    lines = event[-1]
    lines[:] = [line.replace("*args, **kwargs:", r"*args, \*\*kwargs:") for line in lines]


def check_repository(app: Sphinx, config: Config) -> None:
    if config.repository and not (_GITHUB.fullmatch(config.repository) and config.branch):
        raise ConfigError("give REPOSITORY=https://github.com/OWNER/NAME and a BRANCH, or neither")


def add_index(app: Sphinx, error: Exception | None) -> None:
    if error is None:
        shutil.copy(Path(app.outdir, "README.html"), Path(app.outdir, "index.html"))


def setup(app: Sphinx) -> None:
    app.add_config_value("repository", "", "env")
    app.add_config_value("branch", "", "env")
    app.connect("config-inited", check_repository)
    app.connect("source-read", on_source_read)
    app.connect("autodoc-process-docstring", on_docstring, priority=100)
    app.connect("build-finished", add_index)
