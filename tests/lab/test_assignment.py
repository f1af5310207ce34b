"""The instructor's whole path: release, fetch, submit, collect and autograde."""

import copy
import csv
import os
import subprocess
import sys
import sysconfig

import nbformat
from nbclient import NotebookClient

from fusedlab.cli import main
from fusedlab.lab.exercises.puzzles import PUZZLES
from tests.lab.course import read, verdicts

NOTEBOOK = "puzzles/puzzles.ipynb"
# It hangs in the middle of a check, and sleeps so as to cost no CPU.
HANGS = """
import time

@lab.exercise("no new tensor")
def twice_plus_one(x):
    while True:
        time.sleep(1)
"""


def nbgrader(folder, *arguments):
    """The course's folder and the student's lie side by side, with the exchange."""
    command = [sys.executable, "-m", "nbgrader", *arguments, "--CourseDirectory.course_id=fusedlab"]
    command += [f"--Exchange.root={folder.parent / 'exchange'}"]
    path = sysconfig.get_path("scripts") + os.pathsep + os.environ["PATH"]  # it runs `alembic`
    env = os.environ | {"JUPYTER_DATA_DIR": str(folder / "data"), "PATH": path}
    result = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stderr


def answered(released, answers):
    notebook = copy.deepcopy(released)
    for cell in notebook.cells:
        cell.source = answers.get(cell.id, cell.source)
    return notebook


def test_from_release_to_grades(tmp_path):
    course, home, exchange = (tmp_path / name for name in ("course", "home", "exchange"))
    home.mkdir()
    exchange.mkdir()
    assert main(["assignment", str(course)]) == 0
    nbgrader(course, "generate_assignment", "puzzles")
    nbgrader(course, "release_assignment", "puzzles")
    nbgrader(home, "fetch_assignment", "puzzles")
    source, released = (nbformat.read(at / NOTEBOOK, 4) for at in (course / "source", home))
    lesson = read("12_puzzles.ipynb")
    tasks = [cell.source.rstrip() for cell in released.cells if not cell.metadata.nbgrader.grade]
    assert tasks[1:] == [cell.source.split("\n\n[Worked answer]")[0] for cell in lesson.cells[1:]]
    assert ("Hand in this file" in tasks[0], "not the homework" in tasks[0]) == (True, False)
    assert "not the homework" in lesson.cells[0].source

    parts = {cell.id: cell.source.partition("# BEGIN SOLUTION") for cell in source.cells}
    solutions = {cell: solution for cell, (_, _, solution) in parts.items() if solution}
    some = {
        id: answer for at, (id, answer) in enumerate(solutions.items(), 1) if at in (1, 3, 7, 9)
    }
    half = answered(released, some | {"a-step-by-hand": "def step(w, rate:"})
    NotebookClient(half).execute()  # Run All, which stops at an error that is not expected
    assert verdicts(half)[-1].startswith("• 7 of 40 points")
    nbformat.write(half, home / NOTEBOOK)
    nbgrader(home, "submit", "puzzles")
    nbgrader(course, "collect", "puzzles")
    (student,) = (folder.name for folder in (course / "submitted").iterdir())

    others = {
        "hangs": answered(released, solutions | {"no-new-tensor": HANGS}),
        "practice": answered(lesson, some),
    }
    for name, notebook in others.items():
        (course / "submitted" / name / "puzzles").mkdir(parents=True)
        nbformat.write(notebook, course / "submitted" / name / NOTEBOOK)
    (warning,) = (
        line for line in nbgrader(course, "autograde", "puzzles").splitlines() if "gets 0" in line
    )
    assert "practice" in warning
    nbgrader(course, "export")
    with (course / "grades.csv").open() as file:
        rows = list(csv.DictReader(file))
    scores = {row["student_id"]: float(row["score"]) for row in rows}
    lost = PUZZLES["no new tensor"].points
    assert scores == {student: 7, "hangs": 40 - lost, "practice": 0}
    assert {float(row["max_score"]) for row in rows} == {40}
