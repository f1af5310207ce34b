"""Write lesson 12 from the assignment: its own heading, and no solutions and no grading."""

import re
from pathlib import Path

import nbformat
from nbgrader.preprocessors import ClearSolutions
from nbgrader.utils import is_grade

ROOT = Path(__file__).parents[1]
HEADING = """# 12 · Puzzles, for practice

**This notebook is not the homework, and gets no marks.** It lacks the grader's tests.
If your course has set these puzzles, fetch the notebook called *Homework: in-place puzzles*,
and copy your answers there.

It builds on lessons [04](04_half_a_tensor.ipynb) and [07](07_build_the_fused_function.ipynb),
but each puzzle needs only the lessons that it names."""
# `fusedlab lessons` does not copy this file, so a class that gets only the lessons has no answers.
ANSWERS = "[Worked answer](../assignment/source/puzzles/puzzles.ipynb#{}), in the repository."


def derive() -> nbformat.NotebookNode:
    notebook = nbformat.read(ROOT / "assignment/source/puzzles/puzzles.ipynb", as_version=4)
    ClearSolutions(code_stub={"python": ""}).preprocess(notebook, {})
    notebook.cells = [cell for cell in notebook.cells if not is_grade(cell)]
    for cell in notebook.cells:
        cell.source = cell.source.rstrip()
        del cell.metadata["nbgrader"]
        if heading := re.search(r"^### (\d+ · .*)", cell.source, re.M):
            anchor = heading[1].replace(" ", "-").replace("(", "%28").replace(")", "%29")
            cell.source += f"\n\n{ANSWERS.format(anchor)}"
    _title, _how_to_hand_in, rules = notebook.cells[0].source.split("\n\n", 2)
    notebook.cells[0].source = f"{HEADING}\n\n{rules}"
    return notebook


if __name__ == "__main__":
    nbformat.write(derive(), ROOT / "notebooks/12_puzzles.ipynb")
