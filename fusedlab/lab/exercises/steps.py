"""The checks of a lesson whose steps build on each other.

1. A step runs on the learner's own earlier steps, and only once those are solved.
2. So a step checks all that later steps ask of it, and they ask nothing that its text does not.
"""

import inspect
import weakref
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from types import CodeType
from typing import Any, NamedTuple

from fusedlab.lab.exercises.grading import CannotTell, Check, require

Names = Mapping[str, Any]  # a notebook's globals

_solved_answers: weakref.WeakSet[Any] = weakref.WeakSet()


class Step(NamedTuple):
    defines: str  # the name of the answer
    check: Callable[[Names], object]
    is_used_later: bool = True
    given: Sequence[str] = ()  # what it needs besides the names that every step does


def checks_of(steps: Mapping[str, Step], given: Sequence[str]) -> dict[str, Check]:
    """`steps` are in the lesson's order, by exercise. `given` are names that its cells define."""
    ordered = list(steps.values())
    return {
        name: partial(_check, ordered[:at], ordered[at], given) for at, name in enumerate(steps)
    }


def _check(earlier: Sequence[Step], step: Step, given: Sequence[str], answer: Any) -> object:
    require(answer.__name__ == step.defines, f"Keep the name `{step.defines}`.")
    function = answer.__init__ if inspect.isclass(answer) else answer
    if cells := _cells_to_run(earlier, [*given, *step.given], function.__globals__):
        if _is_starter(function.__code__):
            raise NotImplementedError  # an untouched starter says "Your turn", whatever is above it
        raise CannotTell(f"First {cells}. After a restart, choose Run ▸ Run All Cells.")
    # A decorator runs before the name is bound, and the answers call each other by name.
    function.__globals__[step.defines] = answer
    result = step.check(function.__globals__)
    _solved_answers.add(answer)
    return result


def _is_starter(code: CodeType) -> bool:
    inner = (each for each in code.co_consts if isinstance(each, CodeType))
    return "NotImplementedError" in code.co_names or any(map(_is_starter, inner))


def _cells_to_run(earlier: Sequence[Step], given: Sequence[str], names: Names) -> str:
    """Rule 1: what this kernel lacks of the lesson above the step."""
    missing = [f"`{each}`" for each in given if each not in names]
    steps = [
        f"{number} (`{step.defines}`)"
        for number, step in enumerate(earlier, 1)
        if step.is_used_later and names.get(step.defines) not in _solved_answers
    ]
    parts = [f"run the cells that define {', '.join(missing)}"] * bool(missing)
    return ", and ".join(parts + [f"solve and run step {', '.join(steps)}"] * bool(steps))
