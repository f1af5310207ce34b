"""Run one check on one answer, and turn how it ends into a verdict."""

import traceback
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from fusedlab.lab.blocks import Verdict
from fusedlab.lab.panels import seeded
from fusedlab.observe import internals
from fusedlab.observe.notebook import cell_number
from fusedlab.observe.places import Owner, SourceLine, owner_of, where

Check = Callable[[Any], object]


class Miss(Exception):
    """The answer is not right yet."""

    def __init__(self, hint: str, *pictures: object) -> None:
        super().__init__(hint)
        self.pictures = pictures


class CannotTell(Exception):
    """The check could not see enough to call the answer right or wrong."""


class Review(NamedTuple):
    """A check may return one, to say more about a right answer than that it is right."""

    verdict: Verdict
    pictures: tuple[object, ...] = ()


def solved(remark: str = "your answer passes every check.", *pictures: object) -> Review:
    return Review(Verdict(f"Solved: {remark}", True), pictures)


def is_blank(error: BaseException) -> bool:
    """PyTorch raises NotImplementedError too, but always with a message."""
    return isinstance(error, NotImplementedError) and not error.args


def require(condition: object, hint: str, *pictures: object) -> None:
    """One rule of an exercise. If it does not hold, the learner gets the hint and the pictures."""
    if not condition:
        raise Miss(hint, *pictures)


def review(check: Check, answer: object) -> Review:
    """Only a check that runs to its end gives a tick. An interrupt passes through."""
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
        return Review(_raised(error))
    if isinstance(returned, Review):
        return returned
    if returned is not None:  # a False, a hint or a generator that never ran must not earn a tick
        raise TypeError(
            "a check returns nothing: state each rule with lab.require(condition, hint)"
        )
    return solved()


def _raised(error: Exception) -> Verdict:
    if is_blank(error):
        return Verdict("Your turn: put your code in place of `raise NotImplementedError`.", None)
    message = str(error).strip().partition("\n")[0]
    what = f"{type(error).__name__}: {message}" if message else type(error).__name__
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        if owner_of(frame.filename) is Owner.USER:
            return Verdict(f"Not yet. `{frame.line}` ({_place(frame)}) raised {what}", False)
    return Verdict(f"Not yet. Running your answer raised {what}", False)


def _place(frame: traceback.FrameSummary) -> str:
    file, number = frame.filename, frame.lineno or 0
    return where(SourceLine(file, number, frame.name, "", None, None, cell=cell_number(file)))
