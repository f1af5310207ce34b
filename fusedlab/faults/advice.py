"""Why a node needs a tensor, and what to do about each cause."""

import re

from fusedlab.faults.data import Finding

_NEEDS = (
    (r"Relu", "result", "The gradient passes only where the output is positive."),
    (r"Sigmoid", "result", "The slope of sigmoid is y × (1 − y), from its output y."),
    (r"Tanh", "result", "The slope of tanh is 1 − y², from its output y."),
    (r"Exp", "result", "The slope of exp is its own output."),
    (r"(Log)?Softmax|Sqrt|Rsqrt|Reciprocal", "result", "Its slope is computed from its output."),
    (
        r"Mul|Mm|Bmm|Addmm|Mv|Dot|Baddbmm",
        "",
        "The gradient of each factor is computed from the other factor.",
    ),
    (r"Convolution", "input", "The weight's gradient is computed from the input."),
    (r"Convolution", "weight", "The input's gradient is computed from the weight."),
    (r"Div", "", "The gradients of a quotient are computed from its operands."),
    (
        r"\w*Norm",
        "self|input",
        "Its gradient is computed from the input that it normalised or measured.",
    ),
    (r"\w+", "mask|condition", "It says which elements get a gradient."),
    (r"\w+", "ind|target", "It says where each gradient goes."),
    (
        r"Checkpoint|checkpoint",
        "",
        "A checkpoint runs its function again in backward, from this input.",
    ),
    (r"CompiledFunction", "", "The compiled region keeps it for its own backward."),
    (r"\w+", r"tensors|ctx\.", "The Function's backward reads it."),
    (r"\w+", "result|output", "Its gradient is computed from its output."),
)

_FIXES = {
    "carried state": (
        "A tensor from an earlier iteration, such as a hidden state or a running loss, still "
        "carries that iteration's graph. Cut it there (`hidden = hidden.detach()`), and drop "
        "`retain_graph=True`."
    ),
    "stale graph": (
        "The forward pass ran once, but backward runs on it again after the weights have changed. "
        "Run the forward pass inside the loop, and drop `retain_graph=True`."
    ),
    "optimizer step": (
        "The weights changed between this loss's forward and its backward. Run every backward "
        "before the first step, or compute this loss again after the step."
    ),
    "gradient accumulation": (
        "Backward adds into `.grad` in place. Use `p.grad.clone()` in the loss, or get the "
        "gradient from `torch.autograd.grad`."
    ),
    "activation then dropout": (
        "Use `fusedlab.nn.ActDropout(activation, p, inplace=True)` for both layers, or let "
        "`fusedlab.fuse(model, example)` do so. `inplace=False` on the dropout also works, and "
        "takes more memory."
    ),
    "write in backward": (
        "Backward must leave saved tensors as they are, as it may run again. Compute a new tensor."
    ),
    "buffer broadcast": (
        "DistributedDataParallel copies buffers in each forward. Pass `broadcast_buffers=False`, "
        "or join the batches and run one forward for each backward."
    ),
    "same call": (
        "This one call saves the tensor and then overwrites it. Use its out-of-place form. If it "
        "is out of place already, the write is inside PyTorch: spell the op out in simpler ones."
    ),
    "inplace flag": "Set `inplace=False` here.",
    "item assignment": (
        "All parts of a tensor share one version counter. Write into a `.clone()`, or collect the "
        "parts in a list and `torch.stack` them, or use `torch.where`."
    ),
    "running statistics": "Run backward before the next forward in training mode.",
    "outside PyTorch": (
        "Copy the array before you change it (`.numpy().copy()`), or change it after backward."
    ),
    ".data": (
        "`.data` hides the write from autograd. Write after backward, under `torch.no_grad()`, or "
        "write into a `.clone()`."
    ),
    "ctx attribute": (
        "Keep the tensor with `ctx.save_for_backward`, so that PyTorch checks it, and make this "
        "write out of place."
    ),
    "missing mark_dirty": (
        "Call `ctx.mark_dirty(x)` in the Function's forward and return x, or do not write to x."
    ),
    "unseen write": (
        "Look in that interval for an extension, an older thread or other code outside PyTorch's "
        "Python API. Passing a `.clone()` to the saving op cures it, whoever writes."
    ),
    "write": "Write into a `.clone()`, or move the write after backward.",
}  # fmt: skip
_AUGMENTED = re.compile(r"(.+?)\s*(\*\*|//|[-+*/@%&|^])=\s*([^#]+?)\s*(#.*)?")
_ACTIVATION = re.compile(r"(Relu|LeakyRelu|Elu|Sigmoid|Tanh)Backward")


def why_needed(node: str | None, slot: str | None) -> str:
    for node_pattern, slot_pattern, why in _NEEDS:
        names_node = re.match(f"({node_pattern})(Backward|Function|$)", node or "")
        if names_node and re.match(slot_pattern, slot or ""):
            return why
    return "Its gradient is computed from this input."


def cause_of_write(finding: Finding) -> str:
    """The cause, where the write itself shows it."""
    op, place = finding.written_by or "", finding.written_at
    source = place.source if place else ""
    by_op = {
        "backward": "gradient accumulation",
        "broadcast_buffers": "buffer broadcast",
        "batch_norm": "running statistics",
        "a write from outside PyTorch": "outside PyTorch",
        "unseen write": "unseen write",
    }
    if op in by_op:
        return by_op[op]
    through_data = op == ".data =" or any(alias.op == ".data" for alias in finding.aliases)
    if through_data and finding.kind == "silent":
        return ".data"
    if (finding.slot or "").startswith("ctx."):
        return "ctx attribute"
    if place and place.function == "backward":
        return "write in backward"
    if re.fullmatch(r"dropout(\dd|_)?", op) and _ACTIVATION.match(finding.node or ""):
        return "activation then dropout"
    if op == "__setitem__":
        return "item assignment"
    if op.endswith("_") and _AUGMENTED.fullmatch(source) and f".{op}(" not in source:
        return "item assignment" if "]" in source.partition("=")[0] else "augmented assignment"
    if f".{op}(" in source and op.endswith("_"):
        return "in-place method"
    return "inplace flag" if re.search(r"elu|dropout|silu|mish|hard|threshold", op) else "write"


def fix_for(finding: Finding) -> str:
    op = finding.written_by or ""
    if finding.cause == "augmented assignment" and finding.written_at:
        match = _AUGMENTED.fullmatch(finding.written_at.source)
        assert match
        target, sign, value, _ = match.groups()
        value = f"({value})" if sign != "+" and re.search(r"\s[-+*/%@]+\s", value) else value
        return (
            f"`{sign}=` writes in place. Make a new tensor: `{target} = {target} {sign} {value}`."
        )
    if finding.cause == "in-place method":
        if re.fullmatch(r"(copy|zero|fill|normal|uniform|random|set|resize)_", op):
            return f"Make a new tensor each time in place of reusing this one with `{op}`."
        return (
            f"Use `{op[:-1]}` in place of `{op}` and assign its result, or write into a `.clone()`."
        )
    return _FIXES[finding.cause]
