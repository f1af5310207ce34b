"""The checks of lesson 10. Each step runs on the learner's own earlier steps, beside PyTorch."""

import inspect
import traceback
from collections.abc import Callable
from functools import partial
from typing import Any

from fusedlab.lab.exercises.engine import steps
from fusedlab.lab.exercises.engine.twin import Names
from fusedlab.lab.exercises.grading import CannotTell, Check, is_blank, require

Step = Callable[[Names], object]

# Each exercise, with the name that its answer defines.
_STEPS: dict[str, tuple[str, Step]] = {
    "one node": ("mul", steps.one_node),
    "chain rule": ("send", steps.chain_rule),
    "each node once": ("backward", steps.each_node_once),
    "a write": ("mul_", steps.a_write),
    "break it": ("program", steps.break_it),
    "version counter": ("Saved", steps.version_counter),
    "a view": ("View", steps.a_view),
    "a write through a view": ("copy_slices", steps.a_write_through_a_view),
    "detach and data": ("detach", steps.detach_and_data),
    "like PyTorch": ("relu_", steps.like_pytorch),
}


def _check(name: str, step: Step, answer: Any) -> object:
    require(answer.__name__ == name, f"Keep the name `{name}`.")
    function = answer.__init__ if inspect.isclass(answer) else answer
    # A decorator runs before the name is bound, and the engine's parts call each other by name.
    function.__globals__[name] = answer
    try:
        return step(function.__globals__)
    except NotImplementedError as error:
        *_, (frame, _) = traceback.walk_tb(error.__traceback__)
        if is_blank(error) and frame.f_code.co_filename != function.__code__.co_filename:
            needed = frame.f_code.co_qualname.partition(".")[0]
            raise CannotTell(f"This step needs `{needed}`, so write that first.") from None
        raise


CHECKS: dict[str, Check] = {name: partial(_check, *step) for name, step in _STEPS.items()}
