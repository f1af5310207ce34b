"""Exercises that check themselves: the course's own, and those that a teacher adds."""

import contextlib
import io
from collections.abc import Callable
from typing import TypeVar

from fusedlab.lab.blocks import Verdict
from fusedlab.lab.exercises import engine, puzzles, tasks
from fusedlab.lab.exercises.grading import Check, review
from fusedlab.lab.panels import show

Answer = TypeVar("Answer")

_COURSE = tasks.CHECKS | engine.CHECKS | puzzles.CHECKS
_added: dict[str, Check] = {}
_solved: set[str] = set()


def check(name: str) -> Callable[[Check], Check]:
    """Add an exercise. The function under it gets the answer, and calls `require` for each rule."""
    if not isinstance(name, str):
        raise TypeError('name the exercise, as in @lab.check("my exercise")')
    if name in _COURSE:
        raise ValueError(f"the course has an exercise {name!r} already; choose another name")

    def register(function: Check) -> Check:
        _added[name] = function
        return function

    return register


def exercise(name: str) -> Callable[[Answer], Answer]:
    """Check the function or class under it, and show what is off. It never stops the notebook."""
    its_check = _check_of(name)

    def decorate(answer: Answer) -> Answer:
        _solved.discard(name)
        result = review(its_check, answer)
        if result.verdict.good:
            _solved.add(name)
        show(*result)
        return answer

    return decorate


def score() -> None:
    """Show the points for the puzzles, as each one's cell was when it last ran."""
    left = [name for name in puzzles.POINTS if name not in _solved]
    total = sum(puzzles.POINTS.values())
    points = total - sum(puzzles.POINTS[name] for name in left)
    text = f"{points} of {total} points." + (f" Next: {left[0]}." if left else "")
    show(Verdict(text, None if left else True))


def assert_solved(name: str, answer: object) -> None:
    """For a grader's test cell: raise AssertionError, with the hint, unless the answer is right."""
    with contextlib.redirect_stderr(io.StringIO()):  # nbgrader takes a mere warning for a failure
        verdict = grade(name, answer)
    if not verdict.good:
        raise AssertionError(verdict.text)


def grade(name: str, answer: object) -> Verdict:
    return review(_check_of(name), answer).verdict


def _check_of(name: str) -> Check:
    checks = _COURSE | _added
    if name not in checks:
        raise ValueError(
            f"there is no exercise {name!r}. Add it with @lab.check({name!r}), "
            f"or choose from: {', '.join(checks)}"
        )
    return checks[name]
