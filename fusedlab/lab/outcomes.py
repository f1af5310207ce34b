"""Run a piece of code under the recorder, check its gradient, and say what happened."""

import traceback
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from fusedlab.draw.charts import curves
from fusedlab.faults.explain import Explanation, explain
from fusedlab.lab.blocks import Block, Verdict
from fusedlab.lab.panels import seeded
from fusedlab.lab.results import as_blocks, details_of, pictures_of, verdict_of
from fusedlab.lab.snapshots import gradient_and_reference
from fusedlab.observe import graph, internals

Kind = Literal["right", "error", "wrong"]
_PLOTTED = 64


class Outcome(NamedTuple):
    kind: Kind
    blocks: list[Block]


def gradients(got: Tensor | None, right: Tensor | None) -> Verdict:
    """Say whether a gradient agrees with one that is known to be right.

    Args:
        got: The gradient to check, or None if there is none.
        right: The reference.

    Returns:
        A verdict.

    Example:
        >>> lab.gradients(torch.tensor([1.0, 3.0]), torch.ones(2)).text
        'The gradient is wrong in 1 of 2 places.'
    """
    if got is None and right is None:
        return Verdict("Neither run has a gradient, so nothing was compared.", None)
    if got is None or right is None:
        return Verdict(f"The {'gradient' if got is None else 'reference'} is missing.", False)
    if got.shape != right.shape:
        return Verdict(f"The gradient has shape {list(got.shape)}, not {list(right.shape)}.", False)
    tolerance = 1e-5 + 8 * torch.finfo(got.dtype).eps
    wrong = int((~torch.isclose(got, right.to(got), tolerance, 1e-6, equal_nan=True)).sum())
    if wrong:
        return Verdict(f"The gradient is wrong in {wrong} of {got.numel()} places.", False)
    return Verdict("Works, and the gradient matches the reference.", True)


def outcome(run: Callable[[], object], reference: Callable[[], object] | None = None) -> Outcome:
    """With a reference, both return their leaves, and the gradients of those are compared."""
    returned: list[object] = []
    left_behind: list[Tensor] = []

    def attempt() -> None:
        try:
            returned.append(run())
        except Exception as error:
            for frame, _ in traceback.walk_tb(error.__traceback__):
                left_behind.extend(v for v in frame.f_locals.values() if isinstance(v, Tensor))
            raise

    with seeded():
        first_node = internals.next_node_number()
        report = explain(attempt)
    graph.break_cycles(left_behind, first_node)
    blocks: list[Block] = []
    if report.error is None:
        blocks = _against(reference, returned[0]) if reference else as_blocks(returned[0])
    kind, verdicts = conclude(report, run, [b for b in blocks if isinstance(b, Verdict)])
    rest = (block for block in blocks if not isinstance(block, Verdict))
    return Outcome(kind, [*verdicts, *pictures_of(report), *details_of(report), *rest])


def conclude(
    report: Explanation, run: Callable[[], object], checks: list[Verdict]
) -> tuple[Kind, list[Verdict]]:
    """The verdict of panels and stepper alike, from a run's report and its checks of gradients."""
    verdict = verdict_of(report)
    if report.error is not None:
        return "error", [verdict]
    if report.findings and not checks and (pair := gradient_and_reference(run)):
        checks = [gradients(*pair)]
    wrong = [check.text for check in checks if check.good is False]
    if report.findings and checks and all(check.good for check in checks):
        luck = verdict.text.replace("Silently wrong", "Right by luck")
        return "right", [Verdict(luck, None, verdict.lines)]
    if report.findings or wrong:
        text = " ".join([verdict.text if report.findings else "No error.", *wrong])
        return "wrong", [Verdict(text, False, verdict.lines)]
    return "right", checks or [verdict]


def _against(reference: Callable[[], object], result: object) -> list[Block]:
    with seeded():
        pairs = list(zip(_leaves(result), _leaves(reference()), strict=True))
    # A leaf that needs no gradient stops being one when it is written.
    pairs = [(leaf, right_leaf) for leaf, right_leaf in pairs if right_leaf.requires_grad] or pairs
    pairs = [pair for pair in pairs if any(each.grad is not None for each in pair)] or pairs
    checks = [
        (gradients(leaf.grad, right_leaf.grad), leaf, right_leaf) for leaf, right_leaf in pairs
    ]
    check, leaf, right_leaf = next((each for each in checks if not each[0].good), checks[0])
    is_ramp = leaf.dim() == 1 and len(leaf) > 8 and bool((right_leaf.diff() > 0).all())
    if leaf.grad is None or right_leaf.grad is None or (check.good and not is_ramp):
        return [check]
    lines = {"right": right_leaf.grad.flatten()[:_PLOTTED]}
    lines["this run" if check.good else "wrong: this run"] = leaf.grad.flatten()[:_PLOTTED]
    x = right_leaf[:_PLOTTED] if is_ramp else range(len(lines["right"]))
    return as_blocks([check, curves(x, lines, "x" if is_ramp else "element", "gradient")])


def _leaves(result: object) -> list[Tensor]:
    leaves: list[Any] = list(result) if isinstance(result, (tuple, list)) else [result]
    if not all(isinstance(leaf, Tensor) for leaf in leaves):
        raise TypeError("to compare gradients with a reference, return the leaf tensors")
    return leaves
