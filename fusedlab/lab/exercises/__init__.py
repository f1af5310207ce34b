"""Exercises that check themselves: the course's own, and those that a teacher adds."""

import contextlib
import io
from collections.abc import Callable
from typing import TypeVar

from fusedlab.lab.blocks import Verdict
from fusedlab.lab.exercises import engine, hooks, roofline, tasks
from fusedlab.lab.exercises.grading import Check, review
from fusedlab.lab.exercises.puzzles import PUZZLES
from fusedlab.lab.panels import show

Answer = TypeVar("Answer")

_COURSE = tasks.CHECKS | engine.CHECKS | hooks.CHECKS | roofline.CHECKS
_COURSE |= {name: each.check for name, each in PUZZLES.items()}
_added: dict[str, Check] = {}
_is_solved: dict[str, bool] = {}  # by the latest check of each exercise that has run


def check(name: str) -> Callable[[Check], Check]:
    """Add an exercise. The function under it gets the answer, and calls `require` for each rule.

    Args:
        name: What `exercise` and `assert_solved` call it.

    Returns:
        A decorator, which leaves the function as it is.

    Raises:
        TypeError, ValueError: If the name is not a string, or is one of the course's.

    Example:
        >>> @lab.check("square")
        ... def check_square(answer):
        ...     lab.require(answer(3) == 9, "3 squared is 9.")
    """
    if not isinstance(name, str):
        raise TypeError('name the exercise, as in @lab.check("my exercise")')
    if name in _COURSE:
        raise ValueError(f"the course has an exercise {name!r} already; choose another name")

    def register(function: Check) -> Check:
        _added[name] = function
        return function

    return register


def exercise(name: str) -> Callable[[Answer], Answer]:
    """Check the function or class under it, and show what is off. It never stops the notebook.

    Args:
        name: One of the course's exercises, or one that `check` added.

    Returns:
        A decorator, which leaves the answer as it is.

    Raises:
        ValueError: If there is no such exercise.

    Example:
        >>> @lab.exercise("skip connection")
        ... def relu_plus_input(x):
        ...     return x.relu() + x
    """
    its_check = _check_of(name)

    def decorate(answer: Answer) -> Answer:
        _is_solved[name] = False
        result = review(its_check, answer)
        verdicts = [result.verdict]
        if name in PUZZLES and getattr(answer, "__name__", "") != PUZZLES[name].function:
            verdicts.append(Verdict(f"For points, name it `{PUZZLES[name].function}`.", False))
        _is_solved[name] = all(verdict.good for verdict in verdicts)
        show(*verdicts, *result.pictures)
        print(result.printed, end="")
        return answer

    return decorate


def score() -> None:
    """Show the points for the puzzles, and which of them have not run since the kernel started.

    Example:
        >>> lab.score()
    """
    left = [name for name in PUZZLES if not _is_solved.get(name)]
    total = sum(puzzle.points for puzzle in PUZZLES.values())
    text = f"{total - sum(PUZZLES[name].points for name in left)} of {total} points"
    if unrun := [str(at) for at, name in enumerate(PUZZLES, 1) if name not in _is_solved]:
        text += f" so far. These puzzles have not run since the kernel started: {', '.join(unrun)}"
        text += ". Run their cells, or choose Run ▸ Run All Cells"
    elif left:
        text += f". Next: {left[0]}"
    show(Verdict(f"{text}.", None if left else True))


def assert_solved(name: str, answer: object) -> None:
    """Check an answer in a grader's test cell.

    Args:
        name: The exercise.
        answer: The learner's function or class.

    Raises:
        AssertionError: With the hint, unless the answer is right.
        ValueError: If there is no such exercise.

    Example:
        >>> lab.assert_solved("skip connection", lambda x: x.relu() + x)
    """
    _is_solved[name] = False
    with contextlib.redirect_stderr(io.StringIO()):  # nbgrader takes a mere warning for a failure
        verdict = grade(name, answer)
    if not verdict.good:
        raise AssertionError(verdict.text)
    _is_solved[name] = True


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
