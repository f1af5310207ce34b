"""Where the lessons are, and how to read them."""

import re
from pathlib import Path

import nbformat

FOLDER = Path(__file__).parents[2] / "notebooks"
LESSONS = sorted(path.name for path in FOLDER.glob("*.ipynb"))


def read(name):
    return nbformat.read(FOLDER / name, as_version=4)


def outputs(notebook):
    return [output for cell in notebook.cells for output in cell.get("outputs", ())]


def verdicts(notebook):
    texts = (output.get("data", {}).get("text/plain", "") for output in outputs(notebook))
    return [line for text in texts for line in text.splitlines() if re.match("[✓✗•] ", line)]
