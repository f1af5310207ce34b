"""Puzzles whose answer is a model of PyTorch. The real one then says whether it is right."""

import random
from typing import Any

import torch

from fusedlab.lab.blocks import table
from fusedlab.lab.exercises.checking import writable
from fusedlab.lab.exercises.costs import Calls
from fusedlab.lab.exercises.grading import require
from fusedlab.observe import internals

LINES = (
    "y += 1",
    "y = y + 1",
    "y[0] = 0",
    "y = y.view(-1)",
    "y = y.clone()",
    "y = y.float()",
    "y.detach().neg_()",
    "y.data.neg_()",
    "y.clone().neg_()",
)
OPERATIONS = ("exp", "log", "sin", "tanh", "sqrt", "abs", "neg", "reciprocal", "square", "round")


def the_version(answer: Any) -> None:
    chance = random.Random(0)
    for length in range(1, 9):  # short programs first, since they make the clearest hints
        for _ in range(60):
            lines = chance.choices(LINES, k=length)
            got, versions = _predicted(answer, lines.copy()), _versions(lines)
            picture = table(["line", "version afterwards"], zip(lines, versions, strict=True))
            require(got == versions[-1], f"For these lines you predict {got!r}.", picture)


def _versions(lines: list[str]) -> list[int | None]:
    scope, versions = {"y": torch.zeros(3)}, []
    for line in lines:
        exec(line, scope)
        versions.append(internals.version(scope["y"]))
    return versions


def the_error(answer: Any) -> None:
    rows = []
    for name in OPERATIONS:
        got = [_predicted(answer, name, target) for target in ("input", "output")]
        right = [_raises(name, target) for target in ("input", "output")]
        rows.append((name, *map(repr, got), "✓" if got == right else "✗"))
    wrong = sum(row[-1] == "✗" for row in rows)
    picture = table(["operation", "your input", "your output", "both right"], rows)
    require(not wrong, f"{wrong} of the {len(rows)} operations behave differently.", picture)


def _raises(name: str, target: str) -> bool:
    _, x = writable(torch.ones(3))
    y = getattr(torch, name)(x)
    loss = y.sum()
    (x if target == "input" else y).add_(1)
    try:
        loss.backward()
    except RuntimeError:
        return True
    return False


def _predicted(answer: Any, *question: object) -> object:
    with Calls() as calls:
        prediction = answer(*question)
    picture = table(["your calls into PyTorch"], [[name] for name in calls.names[:8]])
    require(not calls.names, "Predict it: your function may not run PyTorch.", picture)
    return prediction
