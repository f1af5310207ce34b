"""Run a piece of code under the recorder, check its gradient, and say what happened."""

import re
import traceback
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from fusedlab.draw.charts import curves
from fusedlab.faults.data import Step
from fusedlab.faults.display.findings import finding_html
from fusedlab.faults.display.timeline import draw_timeline
from fusedlab.faults.display.wording import headline
from fusedlab.faults.explain import explain
from fusedlab.lab.blocks import Block, Verdict, as_blocks, code, folded
from fusedlab.lab.panels import seeded
from fusedlab.observe import graph, internals
from fusedlab.observe.places import Owner, owner_of
from fusedlab.observe.tracebacks import without_our_frames

Kind = Literal["right", "error", "wrong"]
_PLOTTED = 64


class Outcome(NamedTuple):
    kind: Kind
    blocks: list[Block]


def gradients(got: Tensor | None, right: Tensor | None) -> Verdict:
    """Whether a gradient agrees with one that is known to be right."""
    if got is None or right is None or got.shape != right.shape:
        text = "Neither run has a gradient." if got is right else "The gradient is missing."
        return Verdict(text, got is right)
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
    finding = report.findings[0] if report.findings else None
    pictures = as_blocks(draw_timeline(report.timeline, finding)) * bool(report.timeline.events)
    if finding:
        pictures.append(folded("Why, and how to fix it", finding_html(finding)))
    if report.error is not None:
        trace = folded("The error as Python shows it", code(without_our_frames(report.error)).html)
        is_explained = finding and finding.kind != "silent"
        text = report.verdict if is_explained else _raised(report.error)
        return Outcome("error", [Verdict(text, False), *pictures, trace])

    blocks = _against(reference, returned[0]) if reference else as_blocks(returned[0])
    checks = [block for block in blocks if isinstance(block, Verdict)]
    rest = [*pictures, *(block for block in blocks if not isinstance(block, Verdict))]
    wrong = [check.text for check in checks if check.good is False]
    if finding and checks and not wrong:
        luck = headline(finding).replace("Silently wrong", "Right by luck")
        return Outcome("right", [Verdict(luck, None), *rest])
    if finding or wrong:
        text = " ".join([report.verdict if finding else "No error.", *wrong])
        return Outcome("wrong", [Verdict(text, False), *rest])
    if not checks and not any(event.kind is Step.BACKWARD for event in report.timeline.events):
        checks = [Verdict("It ran, but never called backward.", None)]
    fine = Verdict("Works: nothing that backward needs was changed.", True)
    return Outcome("right", [*(checks or [fine]), *rest])


def _against(reference: Callable[[], object], result: object) -> list[Block]:
    with seeded():
        pairs = list(zip(_leaves(result), _leaves(reference()), strict=True))
    # A leaf that needs no gradient stops being one when it is written.
    pairs = [(leaf, twin) for leaf, twin in pairs if twin.requires_grad] or pairs
    checks = [(gradients(leaf.grad, twin.grad), leaf, twin) for leaf, twin in pairs]
    check, leaf, twin = next((each for each in checks if not each[0].good), checks[0])
    is_ramp = leaf.dim() == 1 and len(leaf) > 8 and bool((twin.diff() > 0).all())
    if leaf.grad is None or twin.grad is None or (check.good and not is_ramp):
        return [check]
    lines = {"right": twin.grad.flatten()[:_PLOTTED]}
    lines["this run" if check.good else "wrong: this run"] = leaf.grad.flatten()[:_PLOTTED]
    x = twin[:_PLOTTED] if is_ramp else range(len(lines["right"]))
    return as_blocks([check, curves(x, lines, "x" if is_ramp else "element", "gradient")])


def _leaves(result: object) -> list[Tensor]:
    leaves: list[Any] = list(result) if isinstance(result, (tuple, list)) else [result]
    if not all(isinstance(leaf, Tensor) for leaf in leaves):
        raise TypeError("to compare gradients with a reference, return the leaf tensors")
    return leaves


def _raised(error: BaseException) -> str:
    """With no class name, which differs between releases of PyTorch."""
    frames = traceback.extract_tb(error.__traceback__)
    lines = [frame.lineno for frame in frames if owner_of(frame.filename) is Owner.USER]
    sentence = re.split(r"(?<=\.) |\n", str(error).strip())[0] or type(error).__name__
    return f"Error{f' on line {lines[-1]}' if lines else ''}: {sentence.rstrip('.')}."
