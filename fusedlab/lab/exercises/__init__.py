"""Exercises that check themselves. A check raises `Miss` with a hint for what is off."""

from collections.abc import Callable
from typing import Any, TypeVar

from fusedlab.lab.blocks import Verdict
from fusedlab.lab.exercises import function_check, tasks
from fusedlab.lab.exercises.checking import Miss
from fusedlab.lab.panels import seeded, show

Answer = TypeVar("Answer")

CHECKS: dict[str, Callable[[Any], None]] = {
    "skip connection": tasks.skip_connection,
    "lean block": tasks.lean_block,
    "softplus": tasks.softplus,
    "running product": tasks.running_product,
    "half silu": tasks.half_silu,
    "save less": tasks.save_less,
    "clipped tanh": tasks.clipped_tanh,
    "leaky dropout": function_check.leaky_dropout,
    "count the bytes": tasks.count_the_bytes,
    "carried state": tasks.carried_state,
}


def exercise(name: str) -> Callable[[Answer], Answer]:
    """Check the function or class under it, and show what is off. It never stops the notebook."""
    if name not in CHECKS:
        raise ValueError(f"there is no exercise {name!r}; choose from {', '.join(CHECKS)}")

    def decorate(answer: Answer) -> Answer:
        show(grade(name, answer))
        return answer

    return decorate


def grade(name: str, answer: object) -> Verdict:
    try:
        with seeded():
            CHECKS[name](answer)
    except Miss as miss:
        return Verdict(f"Not yet. {miss}", False)
    except Exception as error:
        return Verdict(f"Not yet. Your code raised {type(error).__name__}: {error}", False)
    return Verdict("Solved: your answer passes every check.", True)
