"""Exercises that check themselves: the course's own, and those that a teacher adds."""

from collections.abc import Callable
from typing import TypeVar

from fusedlab.lab.blocks import Verdict
from fusedlab.lab.exercises import tasks
from fusedlab.lab.exercises.grading import Check, review
from fusedlab.lab.panels import show

Answer = TypeVar("Answer")

_COURSE = tasks.CHECKS
_added: dict[str, Check] = {}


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
        show(*review(its_check, answer))
        return answer

    return decorate


def assert_solved(name: str, answer: object) -> None:
    """For a grader's test cell: raise AssertionError, with the hint, unless the answer is right."""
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
