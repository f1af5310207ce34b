"""The wording of a finding's `why` and `fix`, where it depends on the node or the source line."""

import ast
import inspect
import re

from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from fusedlab.faults.data import Finding
from fusedlab.observe.places import Place, SourceLine, short_name
from fusedlab.observe.syntax import callee_at, lines_of_statement, node_at, nodes_at, operator_of

_PRODUCTS = "Mul|Mm|Bmm|Addmm|Mv|Dot|Baddbmm"
# Patterns for a node's name and its slot. The first match counts.
_NEEDS = (
    ("Relu", "result", "The gradient passes only where the output is positive."),
    ("Sigmoid", "result", "The derivative of sigmoid is y × (1 − y), from its output y."),
    ("Tanh", "result", "The derivative of tanh is 1 − y², from its output y."),
    ("Exp", "result", "The derivative of exp is its own output."),
    (
        "(Log)?Softmax|Sqrt|Rsqrt|Reciprocal",
        "result",
        "Its derivative is computed from its output.",
    ),
    (_PRODUCTS, "", "The gradient of each factor is computed from the other factor."),
    ("Convolution", "input", "The weight's gradient is computed from the input."),
    ("Convolution", "weight", "The input's gradient is computed from the weight."),
    ("Div", "", "The gradients of a quotient are computed from its operands."),
    (r"\w*Norm", "self|input", "Its gradient is computed from what it normalised or measured."),
    (r"\w+", "mask|condition", "It says which elements get a gradient."),
    (r"\w+", "ind|target", "It says where each gradient goes."),
    ("selective checkpoint", "", "Its policy keeps this output, to use it in the second run."),
    ("[Cc]heckpoint", "", "A checkpoint runs its function again in backward, from this input."),
    ("CompiledFunction", "", "The compiled region keeps it for its own backward."),
    (r"\w+", r"tensors|ctx\.", "The Function's backward reads it."),
    (r"\w+", "result|output", "Its gradient is computed from its output."),
)
_RENORMS = ("embedding", "embedding_bag")
_REFILLS = ("copy_", "zero_", "fill_", "normal_", "uniform_", "random_", "set_", "resize_")


def why_saved(node: str | None, slot: str | None) -> str:
    for node_pattern, slot_pattern, why in _NEEDS:
        names_node = re.match(f"({node_pattern})(Backward|Function|$)", node or "")
        if names_node and re.match(slot_pattern, slot or ""):
            return why
    return "Its gradient is computed from this input."


def format_fix(fix: str, finding: Finding) -> str:
    """Fill in the fields `{copy_at_save}` and `{buffer_flag}` of a cause's `fix`."""
    return fix.format(copy_at_save=_copy_at_save(finding), buffer_flag=buffer_flag())


def for_operator(finding: Finding) -> str:
    place = finding.written_at
    node = node_at(place and place.innermost)
    assert isinstance(node, ast.AugAssign)
    name, value = map(ast.unparse, (node.target, ast.BinOp(node.target, node.op, node.value)))
    if _is_only_an_item(name, place):
        return _fix_for_item(finding, value)
    finding.suggestion = f"{name} = {value}"
    fix = f"`{operator_of(node)}` writes in place. Make a new tensor: `{finding.suggestion}`."
    return fix + _caveats(finding, name)


def for_method(finding: Finding) -> str:
    op, place = finding.written_by or "", finding.written_at
    if op in _REFILLS:
        return f"Make a new tensor each time in place of reusing this one with `{op}`."
    if not hasattr(Tensor, op[:-1]):
        return f"`{op}` has no out-of-place form. Call it on a `.clone()`, and go on with that."
    name = (callee_at(place and place.innermost) or "").partition(".")[0]
    if _is_only_an_item(name, place):
        return _fix_for_item(finding, f"{name}.{op[:-1]}(...)")
    finding.suggestion = op[:-1]
    fix = f"Use `{op[:-1]}` in place of `{op}` and assign its result, or write into a `.clone()`."
    return fix + _caveats(finding, name)


def for_any_write(finding: Finding) -> str:
    if finding.written_by in _RENORMS:
        return (
            "With `max_norm`, a lookup rescales the weight in place. Make every lookup before any "
            "other use of the weight, or give that use `weight.clone()`."
        )
    return f"{_copy_at_save(finding)}, or move the write after backward."


def for_unseen_write(finding: Finding) -> str:
    if finding.node and not finding.saved_at:
        return (
            "The forward pass ran before the recording, as in an earlier cell, or on an older "
            "thread. Record it together with backward, and the lines can be named."
        )
    return (
        "Look in that interval for an extension, a saved-tensor hook, an older thread or other "
        "code outside PyTorch's Python API. Passing a `.clone()` to the saving op fixes it, "
        "unless a hook is the writer."
    )


def for_weight(finding: Finding) -> str:
    if finding.written_by in _RENORMS:
        return for_any_write(finding)
    return (
        "This write updates a weight, so it must stay in place. Make it after backward, or before "
        "the forward pass. If that network needs no gradient, as a teacher or a target network "
        "does not, run its forward pass under `torch.no_grad()` instead."
    )


def _is_only_an_item(name: str, place: Place | None) -> bool:
    """Whether the name is a loop variable that is not read again, so assigning to it is futile."""
    if place is None or place.library or not (loop := _loop_over(name, place)):
        return False
    later = (n for n in ast.walk(loop) if isinstance(n, ast.Name) and n.id == name)
    return all(node.lineno < lines_of_statement(place).stop for node in later)


def _loop_over(name: str, place: Place | None) -> ast.For | None:
    for loop in (node for node in nodes_at(place) if isinstance(node, ast.For)):
        if any(isinstance(n, ast.Name) and n.id == name for n in ast.walk(loop.target)):
            return loop
    return None


def _fix_for_item(finding: Finding, value: str) -> str:
    return (
        f"Collect each `{value}` in a new list, and go on with that: to assign it to the loop's "
        f"variable would change nothing.{_for_other_names(finding)}"
    )


def _for_other_names(finding: Finding) -> str:
    other_way = _copy_at_save(finding)
    return f" Other names for that memory then miss the write. {other_way} if they need it."


def _copy_at_save(finding: Finding) -> str:
    """The advice to clone at the save. Unlike a clone at the write, it keeps the write."""
    saved, written = finding.saved_at, finding.written_at
    if saved and written and any(_is_same_call(saved, each) for each in written.callers):
        # The save is inside a library's module, and the write in a hook or a layer that it calls.
        return "Write into a `.clone()` and return that"
    if (finding.slot or "").startswith(("result", "output")):
        return f"Go on with a `.clone()` of that result on {_saving_line(finding)}"
    return f"Let {_saving_line(finding)} read a `.clone()` of the tensor"


def _is_same_call(one: SourceLine, other: SourceLine) -> bool:
    return (one.file, one.span) == (other.file, other.span)


def _saving_line(finding: Finding) -> str:
    place = finding.saved_at
    return f"line {place.line} of {short_name(place)}" if place else "the line that saves it"


def _caveats(finding: Finding, name: str) -> str:
    """A sentence to add if making a new tensor is not the whole of the fix, or else ""."""
    place = finding.written_at
    if place and place.library:
        return " That line is in an installed package: override it in your code, or report it."
    around = (node for node in nodes_at(place) if isinstance(node, ast.FunctionDef))
    function = next(around, None)
    if function and name != "self" and name in (each.arg for each in function.args.args):
        return f" If `{name}` is the caller's tensor, return the new one, or the write is lost."
    return _for_other_names(finding) if finding.aliases or _loop_over(name, place) else ""


def buffer_flag() -> str:
    """The name of DistributedDataParallel's flag for buffers, which PyTorch 2.13 renamed."""
    flags = inspect.signature(DistributedDataParallel).parameters
    return "forward_sync_buffers" if "forward_sync_buffers" in flags else "broadcast_buffers"
