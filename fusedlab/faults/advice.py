"""Why a node needs a tensor, and what to do about each cause."""

import ast
import inspect
import re

from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from fusedlab.faults.data import Cause, Finding
from fusedlab.observe.places import Place, SourceLine, short_name
from fusedlab.observe.syntax import callee_at, lines_of_statement, node_at, nodes_at, operator_of

_PRODUCTS = "Mul|Mm|Bmm|Addmm|Mv|Dot|Baddbmm"
# Patterns for a node's name and its slot. The first match counts.
_NEEDS = (
    ("Relu", "result", "The gradient passes only where the output is positive."),
    ("Sigmoid", "result", "The slope of sigmoid is y × (1 − y), from its output y."),
    ("Tanh", "result", "The slope of tanh is 1 − y², from its output y."),
    ("Exp", "result", "The slope of exp is its own output."),
    ("(Log)?Softmax|Sqrt|Rsqrt|Reciprocal", "result", "Its slope is computed from its output."),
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

_RUNS_AGAIN = "A checkpoint keeps only its arguments, and runs its function again in backward."
_WHY = {
    Cause.CHECKPOINT_INPUT: f"{_RUNS_AGAIN} All else that the function reads must be as it was.",
    Cause.CHECKPOINT_DIFFERS: f"{_RUNS_AGAIN} The gradient is that of the second run.",
    Cause.DETACHED_SAVE: (
        "The node holds this very tensor, with its history. `detach_` takes that history away from "
        "everyone who holds it."
    ),
    Cause.READ_IN_BACKWARD: "The Function's forward used it, and its backward reads it again.",
    Cause.SHARED_GRADIENT: (
        "The backward of `a + b` hands one tensor to both branches, and that of `sum` one number "
        "to all elements. The others then read what was written here."
    ),
    Cause.SECOND_BACKWARD: (
        "Backward frees what a node saved as soon as that node has run. This loss leads back into "
        "a part of the graph that has had its backward."
    ),
    Cause.SHARED_BY_CHECKPOINTS: (
        "A reentrant checkpoint runs a backward of its own. That goes on into the history of each "
        "tensor that its function uses and did not get as an argument, and frees it."
    ),
}

_FIXES = {
    Cause.CHECKPOINT_INPUT: (
        "Make this write after backward, or pass a `.clone()` to the checkpoint as an argument."
    ),
    Cause.CHECKPOINT_DIFFERS: (
        "Something that the function reads changed in that interval: an attribute, a variable of "
        "the loop around it, `eval()`, or the random state. Pass it to the checkpoint as an "
        "argument, or set it inside the function."
    ),
    Cause.READ_IN_BACKWARD: (
        "Keep a `.clone()` of it with `ctx.save_for_backward`, or make this write after backward."
    ),
    Cause.SHARED_GRADIENT: (
        "Never write into the incoming gradient. Compute a new tensor, and return that."
    ),
    Cause.SECOND_BACKWARD: (
        "Run the forward pass again for each backward, or detach the tensor that comes from the "
        "old one if no gradient should go that way."
    ),
    Cause.SHARED_BY_CHECKPOINTS: (
        "Pass `use_reentrant=False`, or give that tensor to the checkpoint as an argument."
    ),
    Cause.CARRIED_STATE: (
        "A tensor from an earlier iteration still carries that iteration's graph. Detach it after "
        "each backward, and drop `retain_graph=True`."
    ),
    Cause.STALE_GRAPH: (
        "The forward pass ran once, but backward runs on it again after the weights have changed. "
        "Run the forward pass inside the loop, and drop `retain_graph=True`."
    ),
    Cause.OPTIMIZER_STEP: (
        "The weights changed between this loss's forward and its backward. Run its forward "
        "pass again after the step."
    ),
    Cause.GRADIENT_ACCUMULATION: (
        "Backward adds into `.grad` in place. Use `p.grad.clone()` in the loss, or get the "
        "gradient from `torch.autograd.grad`."
    ),
    Cause.ACTIVATION_THEN_DROPOUT: (
        "Use `fusedlab.nn.ActDropout(activation, p, inplace=True)` for both layers, or let "
        "`fusedlab.fuse(model, example)` do so. `inplace=False` on the dropout also works, and "
        "takes more memory."
    ),
    Cause.WRITE_IN_BACKWARD: (
        "Backward must leave saved tensors as they are, as it may run again. Compute a new tensor."
    ),
    Cause.BUFFER_BROADCAST: (
        "DistributedDataParallel copies buffers in each forward. Pass `{flag}=False`, "
        "or join the batches and run one forward for each backward."
    ),
    Cause.SAME_CALL: (
        "This one call saves the tensor and then overwrites it. Pass it a `.clone()` of the "
        "operand, or use its out-of-place form. If it is out of place already, the write is inside "
        "PyTorch: spell the op out in simpler ones."
    ),
    Cause.DETACHED_SAVE: (
        "Use `detach` in place of `detach_` and assign its result, or call it after backward."
    ),
    Cause.INPLACE_FLAG: "Set `inplace=False` here.",
    Cause.ITEM_ASSIGNMENT: (
        "All parts of a tensor share one version counter. {copy}, or collect the parts in a list "
        "and `torch.stack` them, or use `torch.where`."
    ),
    Cause.RUNNING_STATISTICS: "Run backward before the next forward in training mode.",
    Cause.OUTSIDE_PYTORCH: (
        "The array and the tensor share their memory. `.copy()` the array or `.clone()` the tensor "
        "where the one is made from the other, or change it after backward."
    ),
    Cause.DATA: (
        "`.data` hides the write from autograd. {copy}, or write after backward, under "
        "`torch.no_grad()`."
    ),
    Cause.CTX_ATTRIBUTE: (
        "Keep the tensor with `ctx.save_for_backward`, so that PyTorch checks it, and make this "
        "write out of place."
    ),
    Cause.MISSING_MARK_DIRTY: (
        "Call `ctx.mark_dirty(x)` in the Function's forward and return x, or do not write to x."
    ),
    Cause.UNSEEN_WRITE: (
        "Look in that interval for an extension, a saved-tensor hook, an older thread or other "
        "code outside PyTorch's Python API. Passing a `.clone()` to the saving op cures it, "
        "unless a hook is the writer."
    ),
    Cause.WRITE: "{copy}, or move the write after backward.",
}
_PLAIN_WRITES = (
    Cause.AUGMENTED_ASSIGNMENT,
    Cause.DATA,
    Cause.INPLACE_METHOD,
    Cause.ITEM_ASSIGNMENT,
    Cause.WRITE,
)
_RENORMS = ("embedding", "embedding_bag")
_FIX_FOR_RENORM = (
    "With `max_norm`, a lookup rescales the weight in place. Make every lookup before any other "
    "use of the weight, or give that use `weight.clone()`."
)
_REFILLS = ("copy_", "zero_", "fill_", "normal_", "uniform_", "random_", "set_", "resize_")


def why_needed(node: str | None, slot: str | None, cause: Cause | None) -> str:
    if cause in _WHY:
        return _WHY[cause]
    for node_pattern, slot_pattern, why in _NEEDS:
        names_node = re.match(f"({node_pattern})(Backward|Function|$)", node or "")
        if names_node and re.match(slot_pattern, slot or ""):
            return why
    return "Its gradient is computed from this input."


def fix_for(finding: Finding) -> str:
    place = finding.written_at
    op, node = finding.written_by or "", node_at(place and place.innermost)
    if finding.cause is Cause.AUGMENTED_ASSIGNMENT and isinstance(node, ast.AugAssign):
        name, value = map(ast.unparse, (node.target, ast.BinOp(node.target, node.op, node.value)))
        if _is_only_an_item(name, place):
            return _fix_for_item(finding, value)
        fix = f"`{operator_of(node)}` writes in place. Make a new tensor: `{name} = {value}`."
        return fix + _caveats(finding, name)
    if finding.cause is Cause.UNSEEN_WRITE and finding.node and not finding.saved_at:
        return (
            "The forward pass ran before the recording, as in an earlier cell, or on an older "
            "thread. Record it together with backward, and the lines can be named."
        )
    if finding.cause is Cause.WRITE and op in _RENORMS:
        return _FIX_FOR_RENORM
    if finding.cause is not Cause.INPLACE_METHOD:
        return _FIXES[finding.cause].format(flag=_buffer_flag(), copy=_copy_at_save(finding))
    if op in _REFILLS:
        return f"Make a new tensor each time in place of reusing this one with `{op}`."
    if not hasattr(Tensor, op[:-1]):
        return f"`{op}` has no out-of-place form. Call it on a `.clone()`, and go on with that."
    name = (callee_at(place and place.innermost) or "").partition(".")[0]
    if _is_only_an_item(name, place):
        return _fix_for_item(finding, f"{name}.{op[:-1]}(...)")
    fix = f"Use `{op[:-1]}` in place of `{op}` and assign its result, or write into a `.clone()`."
    return fix + _caveats(finding, name)


def _is_only_an_item(name: str, place: Place | None) -> bool:
    """A loop's variable that is not read again: to assign to it would only lose the write."""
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


def fix_for_weight(finding: Finding) -> str:
    """A new tensor would lose the update. Empty if the cause has advice of its own."""
    if finding.cause not in _PLAIN_WRITES or finding.written_by in _RENORMS:
        return ""
    return (
        "This write updates a weight, so it must stay in place. Make it after backward, or before "
        "the forward pass. If that network needs no gradient, as a teacher or a target network "
        "does not, run its forward pass under `torch.no_grad()` instead."
    )


def _copy_at_save(finding: Finding) -> str:
    """Unlike a copy at the write, this keeps the write for everyone who holds the tensor."""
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
    """Where a new tensor is not the whole of the fix."""
    place = finding.written_at
    if place and place.library:
        return " That line is in an installed package: override it in your code, or report it."
    around = (node for node in nodes_at(place) if isinstance(node, ast.FunctionDef))
    function = next(around, None)
    if function and name != "self" and name in (each.arg for each in function.args.args):
        return f" If `{name}` is the caller's tensor, return the new one, or the write is lost."
    return _for_other_names(finding) if finding.aliases or _loop_over(name, place) else ""


def _buffer_flag() -> str:
    """PyTorch 2.13 renamed it."""
    flags = inspect.signature(DistributedDataParallel).parameters
    return "forward_sync_buffers" if "forward_sync_buffers" in flags else "broadcast_buffers"
