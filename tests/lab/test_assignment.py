"""The instructor's whole path: copy the assignment, release it, and autograde what comes back."""

import copy
import csv
import os
import subprocess
import sys
import sysconfig

import nbformat

from fusedlab.cli import main
from fusedlab.lab.exercises.puzzles import PUZZLES
from tests.lab.course import read

NOTEBOOK = "puzzles/puzzles.ipynb"
# It hangs in the middle of a check, and sleeps so as to cost no CPU.
HANGS = """
import time

@lab.exercise("no new tensor")
def twice_plus_one(x):
    while True:
        time.sleep(1)
"""


def nbgrader(course, *arguments):
    command = [sys.executable, "-m", "nbgrader", *arguments]
    path = sysconfig.get_path("scripts") + os.pathsep + os.environ["PATH"]  # it runs `alembic`
    env = os.environ | {"JUPYTER_DATA_DIR": str(course / "data"), "PATH": path}
    result = subprocess.run(command, cwd=course, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def submit(course, student, released, answers):
    notebook = copy.deepcopy(released)
    for cell in notebook.cells:
        cell.source = answers.get(cell.id, cell.source)
    path = course / "submitted" / student / NOTEBOOK
    path.parent.mkdir(parents=True)
    nbformat.write(notebook, path)


def test_release_and_autograde(tmp_path):
    assert main(["assignment", str(tmp_path)]) == 0
    nbgrader(tmp_path, "generate_assignment", "puzzles")
    source, released = (nbformat.read(tmp_path / at / NOTEBOOK, 4) for at in ("source", "release"))
    tasks = [cell.source.rstrip() for cell in released.cells if not cell.metadata.nbgrader.grade]
    assert tasks == [cell.source for cell in read("12_puzzles.ipynb").cells]

    parts = {cell.id: cell.source.partition("# BEGIN SOLUTION") for cell in source.cells}
    solutions = {cell: solution for cell, (_, _, solution) in parts.items() if solution}
    submit(tmp_path, "hangs", released, solutions | {"no-new-tensor": HANGS})
    submit(tmp_path, "solutions", released, solutions)
    submit(tmp_path, "starters", released, {})
    nbgrader(tmp_path, "autograde", "puzzles")
    nbgrader(tmp_path, "export")
    with (tmp_path / "grades.csv").open() as file:
        rows = list(csv.DictReader(file))
    scores = {row["student_id"]: float(row["score"]) for row in rows}
    assert scores == {"hangs": 40 - PUZZLES["no new tensor"].points, "solutions": 40, "starters": 0}
    assert {float(row["max_score"]) for row in rows} == {40}
