"""Write lesson 12 from the assignment: the same cells, with no solutions and no grading."""

from pathlib import Path

import nbformat
from nbgrader.preprocessors import ClearSolutions
from nbgrader.utils import is_grade

ROOT = Path(__file__).parents[1]


def derive() -> nbformat.NotebookNode:
    notebook = nbformat.read(ROOT / "assignment/source/puzzles/puzzles.ipynb", as_version=4)
    ClearSolutions(code_stub={"python": ""}).preprocess(notebook, {})
    notebook.cells = [cell for cell in notebook.cells if not is_grade(cell)]
    for cell in notebook.cells:
        cell.source, cell.metadata = cell.source.rstrip(), {}
    return notebook


if __name__ == "__main__":
    nbformat.write(derive(), ROOT / "notebooks/12_puzzles.ipynb")
