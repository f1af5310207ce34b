"""The writes that PyTorch refuses: how to know each from its message, why, and what to do."""

import re
from typing import NamedTuple

from torch import Tensor

from fusedlab.faults.data import Cause
from fusedlab.observe import internals
from fusedlab.observe.calls import Call


class Refusal(NamedTuple):
    pattern: str
    why: str
    fix: str
    blames_maker: bool = False  # the line to change is the one that made the tensor


_OUT_OF_PLACE = "Write out of place (`x = x * 2`, `inplace=False`), or `.clone()` it first."
_LEAF_FIX = (
    "To update a parameter, write under `with torch.no_grad():`. To make the write part of the "
    "computation, write into a `.clone()`."
)
# The first match counts. The later alternatives are the wording of our own in-place ops.
REFUSALS = {
    Cause.BACKWARD_HOOK: Refusal(
        r"Output \d+ of BackwardHookFunction\w* is a view",
        "A full backward hook wraps the module's inputs and outputs in views of its own. A write "
        "would replace their history, and the hook would never run.",
        "Set `inplace=False` on this layer, or hook the tensor with `output.register_hook(...)` "
        "in place of `register_full_backward_hook`.",
    ),
    Cause.FUNCTION_VIEW: Refusal(
        r"view was created inside a custom Function|view that a custom Function",
        "A custom Function returned its input, or a view of it. A write would replace the view's "
        "history, and the Function's backward would never run.",
        "Return a `.clone()` from the Function's forward, or write out of place.",
    ),
    Cause.MULTI_OUTPUT_VIEW: Refusal(
        r"function that returns multiple views|one of several views",
        "split, chunk, unbind and a for loop over a tensor make all their views with one node. "
        "Autograd cannot rebuild that node's history after a write to any of them, or their base.",
        f"{_OUT_OF_PLACE} The whole tensor then misses the write: if it needs it, make the views "
        "one at a time, with an index, a slice or `narrow`, and write to those.",
    ),
    Cause.NO_GRAD_VIEW: Refusal(
        r"view was created in no_grad mode|view that was made under no_grad",
        "The view was made under no_grad and its memory is written with gradients on, so autograd "
        "cannot tell whether the write belongs in the graph.",
        "Make the view and the write on the same side of `torch.no_grad()`.",
    ),
    Cause.INFERENCE_TENSOR: Refusal(
        r"Inplace update to inference tensor|view (that )?was (created|made) in inference mode",
        "What is made in inference mode has no version counter or view history, so autograd could "
        "not notice a write to it.",
        "`.clone()` it outside `torch.inference_mode()`, or make it under `torch.no_grad()`.",
        blames_maker=True,
    ),
    Cause.INFERENCE_SAVED: Refusal(
        r"Inference tensors cannot be saved for backward",
        "What is made in inference mode has no version counter, so autograd will not save it. A "
        "cache that an evaluation filled is the usual source.",
        "Evaluate under `torch.no_grad()` in place of `torch.inference_mode()`, or use a "
        "`.clone()` of the tensor here.",
        blames_maker=True,
    ),
    Cause.TRANSFORMED_STATISTICS: Refusal(
        r"running_mean or running_var, which will be updated in place",
        "In training, BatchNorm writes its running statistics, and a transform cannot follow that.",
        "Call `.eval()` on the model, or `torch.func.replace_all_batch_norm_modules_(model)`.",
    ),
    Cause.UNBATCHED_TARGET: Refusal(
        r"vmap: .*\(self, \*extra_args\) is not possible|inplace randomness on an unbatched",
        "Under vmap there is one value for each sample, but the target was not made from the "
        "input, and has room for only one.",
        "Make the target from the batched input (`x.new_zeros(...)`, `torch.zeros_like(x)`), or "
        "write out of place.",
        blames_maker=True,
    ),
    Cause.CAPTURED_TENSOR: Refusal(
        r"in-place operation .*that would mutate a captured Tensor",
        "A function under `torch.func` must be pure, and this tensor comes from outside it. "
        "BatchNorm in training mode makes such a write.",
        "Pass the tensor in as an argument, or write into a `.clone()` and return that. For "
        "BatchNorm, call `.eval()` or `torch.func.replace_all_batch_norm_modules_(model)`.",
        blames_maker=True,
    ),
    Cause.TRANSFORMED_WRITE: Refusal(
        r"doesn't work on out= or view ops|mutating directly with `\.data`|directly set `?\.data",
        "The transforms of `torch.func` follow neither `out=` nor an assignment to `.data`.",
        "Compute a new tensor, and use that.",
    ),
    Cause.VIEW_OF_LEAF: Refusal(
        r"a view of a leaf Variable that requires grad",
        "It is a view of a leaf that requires grad. A write would give the leaf a history, and its "
        "`.grad` would no longer belong to the values in it.",
        _LEAF_FIX,
    ),
    Cause.LEAF: Refusal(
        r"a leaf Variable that requires grad|leaf variable has been moved",
        "It is a leaf that requires grad. A write would give it a history, and its `.grad` would "
        "no longer belong to the values in it.",
        _LEAF_FIX,
    ),
    Cause.OVERLAP: Refusal(
        r"refers? to a single memory location|elements overlap in memory",
        "Several of the elements involved are one place in memory, as after `expand` or in "
        "`x[1:] += x[:-1]`, so the result would depend on the order of writing.",
        "`.clone()` the expanded tensor, or the overlapping operand, first.",
    ),
    Cause.OUT_ARGUMENT: Refusal(
        r"out=\.\.\. arguments don't support automatic differentiation",
        "Autograd does not follow `out=`, and one of the arguments requires grad.",
        "Drop `out=` and use the result, or call it under `torch.no_grad()`.",
    ),
    Cause.FUNCTION_WRITES_VIEW: Refusal(
        r"Function modifies inplace an input that is a view",
        "A custom Function that writes into a view may return only that one tensor.",
        "Pass the Function a `.clone()`, or return one tensor from it.",
    ),
    Cause.RESIZE_OR_DETACH: Refusal(
        r"cannot resize variables that require grad|Can't detach views in-place",
        "Autograd cannot change the size or the history of this tensor in place.",
        "Use `reshape` or `detach`, which return a new tensor.",
    ),
}


def refusal_in(message: str, call: Call) -> Cause | None:
    if "doesn't match the broadcast shape" in message and call.tensors:  # as vmap words it for add_
        target, *operands = (len(internals.layers_of(tensor)) for tensor in call.tensors)
        return Cause.UNBATCHED_TARGET if target < max(operands, default=0) else None
    return next((c for c, each in REFUSALS.items() if re.search(each.pattern, message)), None)


def refused_tensor(cause: Cause, call: Call) -> Tensor:
    if isinstance(out := call.kwargs.get("out"), Tensor):
        return out
    is_at_fault = (
        Tensor.is_inference if cause is Cause.INFERENCE_SAVED else internals.is_guarded_view
    )
    return next(filter(is_at_fault, call.tensors), call.tensors[0])


def blames_earlier_write(message: str) -> bool:
    """PyTorch objects to some writes only later, when a view of the same memory is used."""
    return "another view of its base has been modified" in message
