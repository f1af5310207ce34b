"""Run one check on one answer, and turn how it ends into a verdict.

1. Only a check that runs to its end gives a tick.
2. An error that came through the answer's code is the answer's. Any other in a teacher's check is
   the check's.
3. What is printed is kept apart, so that it counts in no measurement.
"""

import contextlib
import inspect
import io
import traceback
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch

from fusedlab.lab.blocks import Verdict, error_line
from fusedlab.lab.panels import seeded
from fusedlab.observe import internals
from fusedlab.observe.places import Owner, owner_of, where
from fusedlab.observe.tracebacks import summary

Check = Callable[[Any], object]

_MAX_PRINTED = 1000  # characters; a check may call the answer hundreds of times


class Miss(Exception):
    """The answer is not right yet."""

    def __init__(self, hint: str, *pictures: object) -> None:
        super().__init__(hint)
        self.pictures = pictures


class CannotTell(Exception):
    """The check could not see enough to call the answer right or wrong."""


@dataclass(frozen=True)
class Review:
    """A check may return one, to say more about a right answer than that it is right."""

    verdict: Verdict
    pictures: tuple[object, ...] = ()
    printed: str = ""


def solved(remark: str = "your answer passes every check.", *pictures: object) -> Review:
    return Review(Verdict(f"Solved: {remark}", True), pictures)


def require(condition: object, hint: str, *pictures: object) -> None:
    """State one rule of an exercise. The first rule that fails ends the check.

    Args:
        condition: True if the answer keeps the rule.
        hint: What the learner reads if it does not.
        *pictures: Tables, charts or text to show under the hint.

    Raises:
        Miss: If the condition is false. `exercise` shows it as "Not yet".

    Example:
        >>> lab.require(abs(-2) == 2, "The result is never negative.")
    """
    if not condition:
        raise Miss(hint, *pictures)


def review(check: Check, answer: object) -> Review:
    """An interrupt passes through."""
    with contextlib.redirect_stdout(_FirstOutput()) as output:
        return replace(_run(check, answer), printed=output.getvalue())


class _FirstOutput(io.StringIO):
    def write(self, text: str) -> int:
        if (room := _MAX_PRINTED - self.tell()) > 0:
            super().write(text if len(text) < room else f"{text[:room]} …\n")
        return len(text)


def _run(check: Check, answer: object) -> Review:
    try:
        if internals.has_saved_tensor_hooks():
            raise CannotTell("A saved-tensor hook is on, which hides faults. Restart the kernel.")
        with seeded(), torch.enable_grad():
            returned = check(answer)
    except Miss as miss:
        return Review(Verdict(f"Not yet. {miss}", False), miss.pictures)
    except CannotTell as reason:
        return Review(Verdict(f"Cannot tell. {reason}", None))
    except Exception as error:
        return Review(_verdict_on(error, answer))
    if returned is None or isinstance(returned, Review):
        return returned or solved()
    # A False, a hint or a generator that never ran must not earn a tick.
    raise TypeError("a check returns nothing: state each rule with lab.require(condition, hint)")


def _verdict_on(error: Exception, answer: object) -> Verdict:
    if isinstance(error, NotImplementedError) and not error.args:  # PyTorch's have a message
        return Verdict("Your turn: put your code in place of `raise NotImplementedError`.", None)
    line = error_line(error)
    who = f"`{line.source}` ({where(line)})" if line else "Running your answer"
    text = " ".join([f"{who} raised {summary(error)}", *getattr(error, "__notes__", ())])
    if _is_the_checks(error, answer):
        return Verdict(f"Cannot tell. The error is in the check, not in your code: {text}", None)
    return Verdict(f"Not yet. {text}", False)


def _is_the_checks(error: Exception, answer: Any) -> bool:
    """Rule 2. An `assert` is a rule, and a call that does not fit the answer is the answer's."""
    _, *codes = (frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__))
    if not codes or owner_of(codes[0].co_filename) is Owner.PLUMBING:
        return False
    name = getattr(answer, "__qualname__", None)
    if isinstance(error, AssertionError) or str(error).startswith(f"{name}()"):
        return False
    kind = answer if inspect.isclass(answer) else type(answer)
    members = (inspect.unwrap(each) for each in (answer, *vars(kind).values()))
    own = {member.__code__ for member in members if inspect.isfunction(member)}
    return not any(code in own or code.co_name == "_engine_run_backward" for code in codes)
