"""A finding in words: one headline, then labelled parts that the text and HTML views lay out."""

import ast
from typing import NamedTuple

from fusedlab.faults.data import Alias, Cause, Finding, Kind
from fusedlab.observe.calls import Op
from fusedlab.observe.places import Place, short_name, where
from fusedlab.observe.syntax import node_at, operator_of

_ASSIGNMENTS: dict[str, str] = {Op.SET_ITEM: "an assignment", Op.SET_DATA: "an assignment to .data"}
_NOUNS = {
    Cause.LEAF: "a leaf that requires grad",
    Cause.VIEW_OF_LEAF: "a view of a leaf that requires grad",
    Cause.MULTI_OUTPUT_VIEW: "a view from split, chunk or unbind",
    Cause.NO_GRAD_VIEW: "a view made under no_grad",
    Cause.INFERENCE_TENSOR: "a tensor from inference mode",
    Cause.FUNCTION_VIEW: "a view that a custom Function returned",
    Cause.BACKWARD_HOOK: "a view that a backward hook made",
    Cause.UNBATCHED_TARGET: "a tensor that vmap has not batched",
    Cause.CAPTURED_TENSOR: "a tensor from outside a torch.func transform",
    Cause.TRANSFORMED_STATISTICS: "running statistics under a torch.func transform",
    Cause.OVERLAP: "memory that overlaps itself",
}


class Part(NamedTuple):
    label: str
    text: str
    place: Place | None = None


def context(place: Place) -> list[str]:
    """How the program came to this place's innermost line, from the inside out."""
    lines = [f"module {place.module}"] if place.module else []
    callers = (place, *place.callers) if place.library else place.callers
    # A comprehension has a frame of its own, on the same line.
    return [*lines, *{f"called from {where(each)}: {each.source}": None for each in callers}]


def headline(finding: Finding) -> str:
    """One sentence, with nothing in it that varies between machines or releases of PyTorch."""
    step = f", in step {finding.step}" if finding.step > 1 else ""
    return f"{_fault(finding)}{step}."


def _fault(finding: Finding) -> str:
    writer = _writer(finding)
    if finding.cause == Cause.INFERENCE_SAVED:
        made = f", made on {_line(finding.made_at, finding.written_at)}" if finding.made_at else ""
        return f"Forbidden save: {writer} needs a tensor from inference mode{made}"
    if finding.cause == Cause.SHARED_GRADIENT:
        return f"Silently wrong: {writer} overwrote a gradient that is shared"
    if finding.cause == Cause.CHECKPOINT_DIFFERS:
        where_at = f" on {_line(finding.saved_at)}" if finding.saved_at else ""
        return f"Silently wrong: a checkpoint computed other values{where_at} when it ran again"
    saved = f"what {finding.node or 'a node'} saved"
    saved += f" on {_line(finding.saved_at, finding.written_at)}" if finding.saved_at else ""
    if finding.cause == Cause.DETACHED_SAVE:
        return f"Forbidden write: {writer} cut the history of {saved}"
    if finding.kind == Kind.FORBIDDEN:
        noun = _NOUNS.get(finding.cause, "a tensor that autograd cannot follow")
        return f"Forbidden write: {writer} writes to {noun}"
    if finding.cause == Cause.MISSING_MARK_DIRTY:
        return f"Silently wrong: {writer} overwrote a Function's input, with no mark_dirty"
    if finding.kind == Kind.FREED:
        freer = writer if finding.written_at else "an earlier backward"
        return f"Second backward: {freer} freed {saved}, and this loss needs it again"
    if finding.kind == Kind.SILENT:
        return f"Silently wrong: {writer} changed {saved}, and nothing was raised"
    versions = f"version {finding.version}, expected {finding.saved_version}"
    return f"Version error: {writer} overwrote {saved} ({versions})"


def parts(finding: Finding) -> list[Part]:
    found = [Part("tensor", finding.tensor)]
    if finding.node:
        slot = f" as `{finding.slot}`" if finding.slot else ""
        version = "" if finding.saved_version is None else f", at version {finding.saved_version}"
        when = ", in an earlier iteration" if finding.earlier_iteration else ""
        text = f"by {finding.node}{slot}{version}{when}"
        unknown = "" if finding.saved_at else ", at a line that was not recorded"
        found.append(Part("saved", text + unknown, finding.saved_at))
    found += [Part("made", "here", finding.made_at)] * bool(finding.made_at)
    found += [Part("same memory", _alias(alias), alias.place) for alias in finding.aliases]
    found.append(_write(finding))
    for carrier in finding.carriers:
        name = f"`{carrier.name}`" if carrier.name else "this result"
        text = f"{name} carries it into this loss" if carrier.used_at else f"{name} is the loss"
        found.append(Part("old graph", text, carrier.made_at))
    if finding.noticed_at and finding.noticed_at is not finding.written_at:
        label = "needed" if finding.kind == Kind.OVERWRITTEN or finding.node else "used"
        found.append(Part(label, "here", finding.noticed_at))
    if finding.count > 1:
        found.append(Part("seen", f"{finding.count} times"))
    choices = [
        Part(f"choice {at}", f"{choice.do} {choice.trains}")
        for at, choice in enumerate(finding.choices, 1)
    ]
    return [*found, Part("why", finding.why), *(choices or [Part("fix", finding.fix)])]


def _write(finding: Finding) -> Part:
    if finding.kind == Kind.FREED:
        text = "by this backward" if finding.written_at else "before the recording"
        return Part("freed", text, finding.written_at)
    if finding.cause == Cause.INFERENCE_SAVED:
        return Part("needed", f"by {_op(finding)}", finding.written_at)
    if finding.written_between:
        start, end = (where(place) if place else None for place in finding.written_between)
        interval = f"between {start or 'the start'} and {end or 'the end of the run'}"
        return Part("written", f"somewhere {interval}; the exact line is not known")
    text = f"by {_op(finding)}"
    if finding.kind == Kind.OVERWRITTEN:
        text += f"; backward found version {finding.version}"
    elif finding.kind == Kind.SILENT and finding.node:
        is_counted = finding.version != finding.saved_version
        text += (
            "; this save has no version check" if is_counted else "; the version does not show it"
        )
    return Part("written", text, finding.written_at)


def _alias(alias: Alias) -> str:
    if alias.same_tensor:
        return f"`{alias.op}` returned its input, not a copy"
    return f"`{'indexing' if alias.op == '__getitem__' else alias.op}` made no copy"


def _writer(finding: Finding) -> str:
    if finding.written_at is None:
        writer = "an unseen write" if finding.written_between else _op(finding)
        if finding.noticed_at and not finding.saved_at:
            return f"{writer} before {_line(finding.noticed_at)}"
        return writer
    return f"{_op(finding)} on {_line(finding.written_at)}"


def _op(finding: Finding) -> str:
    if finding.written_at and finding.written_at.in_optimizer:
        return "an optimizer step"
    op = as_typed(finding.written_by or "a write", finding.written_at)
    return _ASSIGNMENTS.get(op, op)


def as_typed(op: str, place: Place | None) -> str:
    """PyTorch calls it add_, where the line says +=."""
    node = node_at(place and place.innermost)
    return operator_of(node) if isinstance(node, ast.AugAssign) and op.endswith("_") else op


def _line(place: Place, named_before: Place | None = None) -> str:
    line = place.innermost
    if named_before and named_before.innermost.file == line.file:
        return f"line {line.line}"
    return f"line {line.line} of {short_name(line)}"
