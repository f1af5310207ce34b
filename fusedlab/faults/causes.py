"""Every cause of a fault, one row each: how it is recognised, and what is said about it.

1. For a write to a saved tensor, the first row whose `test` passes is the cause.
2. For an error with which PyTorch refuses a write, it is the first row whose `error` matches.
3. A row with neither is named by the detector that finds it.

To add a cause, add its row, above any more general one that would match too. Stored reports hold
the names, so those never change.
"""

import ast
import re
from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

from fusedlab.faults import advice
from fusedlab.faults.data import Alias, Finding, FindingKind
from fusedlab.observe.calls import Op
from fusedlab.observe.graph import CTX
from fusedlab.observe.syntax import node_at


class Evidence(NamedTuple):
    """What a `test` knows of a write to a saved tensor."""

    finding: Finding
    aliases: tuple[Alias, ...]  # the calls that made the tensor that was written
    is_same_call: bool  # the call that saved also wrote
    is_weight: bool
    is_step: bool  # an optimizer wrote, or anything wrote to a weight after a backward
    is_saved_again: bool  # the line that saved has saved again since the write
    is_in_backward: bool

    @property
    def op(self) -> str:
        return self.finding.written_by or ""

    @property
    def syntax(self) -> ast.AST | None:
        """The expression or statement that wrote."""
        return node_at(self.finding.written_at and self.finding.written_at.innermost)


@dataclass(frozen=True)
class CauseRow:
    lesson: str  # the notebook that explains it
    fix: str | Callable[[Finding], str]  # text may use the fields of `advice.format_fix`
    why: str = ""  # if empty, `advice.why_saved` says why the node needs the tensor
    message: str = ""  # with the fields of `display.text.headline`; if empty, that of its kind
    test: Callable[[Evidence], object] | None = None
    error: str = ""  # a regular expression; its later alternatives are from our own in-place ops
    is_mechanical: bool = False  # `--fix` may patch it: backward should just get the saved values
    has_choices: bool = (
        False  # a stale graph: its repairs train different things, so the user picks
    )
    advises_new_tensor: bool = False  # a weight gets other advice, as that would lose its update
    blames_maker: bool = False  # the line to change is the one that made the tensor


def _is_through_data(e: Evidence) -> bool:
    is_data = e.op == Op.SET_DATA or any(alias.op == Op.DATA for alias in e.finding.aliases)
    return is_data and e.finding.kind is FindingKind.SILENT


def _is_in_a_functions_backward(e: Evidence) -> bool:
    place = e.finding.written_at
    return e.is_in_backward and place is not None and place.innermost.function == "backward"


def _is_dropout_after_activation(e: Evidence) -> bool:
    is_fusable = re.match(r"(Relu|LeakyRelu|Elu|Sigmoid|Tanh)Backward", e.finding.node or "")
    return bool(is_fusable and re.fullmatch(r"dropout(_|[123]d)?", e.op))


def _is_item_assignment(e: Evidence) -> bool:
    """Whether the write assigns to part of a tensor. `y[0] += 1` does, unless `y` is a list."""
    if not (isinstance(e.syntax, ast.AugAssign) and isinstance(e.syntax.target, ast.Subscript)):
        return e.op == Op.SET_ITEM
    views = (node_at(alias.place and alias.place.innermost) for alias in e.aliases)
    return e.op == Op.SET_ITEM or ast.dump(e.syntax.target) in map(ast.dump, filter(None, views))


def _is_inplace_method(e: Evidence) -> bool:
    match e.syntax:
        case ast.Call(func=ast.Attribute(attr=method)):
            return method == e.op and method.endswith("_")
    return False


_START, _RELU_DROPOUT = "00_start_here", "01_relu_dropout"
_SAVES, _ROWS, _VIEWS = "02_what_autograd_saves", "03_writing_into_rows", "04_half_a_tensor"
_SILENT, _FUNCTIONS = "06_silently_wrong", "07_build_the_fused_function"
_MODELS, _CHECKPOINTS = "09_your_own_model", "11_fit_the_budget"

_RUNS_AGAIN = "A checkpoint keeps only its arguments, and runs its function again in backward."
_WRITES_TO = "Forbidden write: {writer} writes to "
_LEAF_FIX = (
    "To update a parameter, write under `with torch.no_grad():`. To make the write part of the "
    "computation, write into a `.clone()`."
)


class Cause(StrEnum):
    """Each member is the cause's name, as a report shows it, and has its `row`."""

    row: CauseRow

    def __new__(cls, name: str, row: CauseRow) -> "Cause":
        member = str.__new__(cls, name)
        member._value_, member.row = name, row
        return member

    # fmt: off
    # A write that the saving call or an optimizer makes
    SAME_CALL = "same call", CauseRow(
        test=lambda e: e.is_same_call,
        fix="This one call saves the tensor and then overwrites it. Pass it a `.clone()` of the "
        "operand, or use its out-of-place form. If it is out of place already, the write is "
        "inside PyTorch: spell the op out in simpler ones.",
        lesson=_SAVES,
        is_mechanical=True,
    )
    CARRIED_STATE = "carried state", CauseRow(
        test=lambda e: e.is_step and e.finding.earlier_iteration and e.is_saved_again,
        fix="A tensor from an earlier iteration still carries that iteration's graph. Detach it "
        "after each backward, and drop `retain_graph=True`.",
        lesson=_MODELS,
        has_choices=True,
    )
    STALE_GRAPH = "stale graph", CauseRow(
        test=lambda e: e.is_step and e.finding.earlier_iteration,
        fix="The forward pass ran once, but backward runs on it again after the weights have "
        "changed. Run the forward pass inside the loop, and drop `retain_graph=True`.",
        lesson=_MODELS,
        has_choices=True,
    )
    OPTIMIZER_STEP = "optimizer step", CauseRow(
        test=lambda e: e.is_step,
        fix="The weights changed between this loss's forward and its backward. Run its forward "
        "pass again after the step.",
        lesson=_MODELS,
        has_choices=True,
    )

    # Causes that a detector names
    CHECKPOINT_INPUT = "checkpoint reads it again", CauseRow(
        why=f"{_RUNS_AGAIN} All else that the function reads must be as it was.",
        fix="Make this write after backward, or pass a `.clone()` to the checkpoint as an "
        "argument.",
        lesson=_CHECKPOINTS,
    )
    CHECKPOINT_DIFFERS = "checkpoint differs", CauseRow(
        message="Silently wrong: a checkpoint computed other values{on_saving_line} when it ran "
        "again",
        why=f"{_RUNS_AGAIN} The gradient is that of the second run.",
        fix="Something that the function reads changed in that interval: an attribute, a variable "
        "of the loop around it, `eval()`, or the random state. Pass it to the checkpoint as an "
        "argument, or set it inside the function.",
        lesson=_CHECKPOINTS,
    )
    SHARED_BY_CHECKPOINTS = "shared by checkpoints", CauseRow(
        why="A reentrant checkpoint runs a backward of its own. That goes on into the history of "
        "each tensor that its function uses and did not get as an argument, and frees it.",
        fix="Pass `use_reentrant=False`, or give that tensor to the checkpoint as an argument.",
        lesson=_CHECKPOINTS,
    )
    SECOND_BACKWARD = "second backward", CauseRow(
        why="Backward frees what a node saved as soon as that node has run. This loss leads back "
        "into a part of the graph that has had its backward.",
        fix="Run the forward pass again for each backward, or detach the tensor that comes from "
        "the old one if no gradient should go that way.",
        lesson=_MODELS,
        has_choices=True,
    )
    READ_IN_BACKWARD = "read in backward", CauseRow(
        why="The Function's forward used it, and its backward reads it again.",
        fix="Keep a `.clone()` of it with `ctx.save_for_backward`, or make this write after "
        "backward.",
        lesson=_FUNCTIONS,
    )
    SHARED_GRADIENT = "shared gradient", CauseRow(
        message="Silently wrong: {writer} overwrote a gradient that is shared",
        why="The backward of `a + b` hands one tensor to both branches, and that of `sum` one "
        "number to all elements. The others then read what was written here.",
        fix="Never write into the incoming gradient. Compute a new tensor, and return that.",
        lesson=_FUNCTIONS,
    )
    MISSING_MARK_DIRTY = "missing mark_dirty", CauseRow(
        message="Silently wrong: {writer} overwrote a Function's input, with no mark_dirty",
        why="{function} overwrote its input and did not say so. The input keeps its old history, "
        "so gradients that reach it skip the Function's backward.",
        fix="Call `ctx.mark_dirty(x)` in the Function's forward and return x, or do not write to "
        "x.",
        lesson=_FUNCTIONS,
    )
    DETACHED_SAVE = "saved tensor detached", CauseRow(
        message="Forbidden write: {writer} cut the history of {saved}",
        why="The node holds this very tensor, with its history. `detach_` takes that history away "
        "from everyone who holds it.",
        fix="Use `detach` in place of `detach_` and assign its result, or call it after backward.",
        lesson=_SAVES,
    )

    # Any other write to a saved tensor
    GRADIENT_ACCUMULATION = "gradient accumulation", CauseRow(
        test=lambda e: e.op == Op.BACKWARD,
        fix="Backward adds into `.grad` in place. Use `p.grad.clone()` in the loss, or get the "
        "gradient from `torch.autograd.grad`.",
        lesson=_SAVES,
        is_mechanical=True,
    )
    BUFFER_BROADCAST = "buffer broadcast", CauseRow(
        test=lambda e: e.op == Op.BROADCAST,
        fix="DistributedDataParallel copies buffers in each forward. Pass `{buffer_flag}=False`, "
        "or join the batches and run one forward for each backward.",
        lesson=_SILENT,
    )
    OUTSIDE_PYTORCH = "outside PyTorch", CauseRow(
        test=lambda e: e.op == Op.OUTSIDE,
        fix="The array and the tensor share their memory. `.copy()` the array or `.clone()` the "
        "tensor where the one is made from the other, or change it after backward.",
        lesson=_SILENT,
        is_mechanical=True,
    )
    UNSEEN_WRITE = "unseen write", CauseRow(
        test=lambda e: e.op == Op.UNSEEN,
        fix=advice.for_unseen_write,
        lesson=_SILENT,
        is_mechanical=True,
    )
    RUNNING_STATISTICS = "running statistics", CauseRow(
        test=lambda e: e.op == "batch_norm",
        fix="Run backward before the next forward in training mode.",
        lesson=_SILENT,
        is_mechanical=True,
    )
    DATA = ".data", CauseRow(
        test=_is_through_data,
        fix="`.data` hides the write from autograd. {copy_at_save}, or write after backward, "
        "under `torch.no_grad()`.",
        lesson=_SILENT,
        is_mechanical=True,
        advises_new_tensor=True,
    )
    CTX_ATTRIBUTE = "ctx attribute", CauseRow(
        test=lambda e: (e.finding.slot or "").startswith(CTX),
        fix="Keep the tensor with `ctx.save_for_backward`, so that PyTorch checks it, and make "
        "this write out of place.",
        lesson=_FUNCTIONS,
    )
    WRITE_IN_BACKWARD = "write in backward", CauseRow(
        test=_is_in_a_functions_backward,
        fix="Backward must leave saved tensors as they are, as it may run again. Compute a new "
        "tensor.",
        lesson=_FUNCTIONS,
        is_mechanical=True,
    )
    ACTIVATION_THEN_DROPOUT = "activation then dropout", CauseRow(
        test=_is_dropout_after_activation,
        fix="Use `fusedlab.nn.ActDropout(activation, p, inplace=True)` for both layers, or let "
        "`fusedlab.fuse(model, example)` do so. `inplace=False` on the dropout also works, and "
        "takes more memory.",
        lesson=_RELU_DROPOUT,
        is_mechanical=True,
    )
    ITEM_ASSIGNMENT = "item assignment", CauseRow(
        test=_is_item_assignment,
        fix="All parts of a tensor share one version counter. {copy_at_save}, or collect the "
        "parts in a list and `torch.stack` them, or use `torch.where`.",
        lesson=_ROWS,
        is_mechanical=True,
        advises_new_tensor=True,
    )
    AUGMENTED_ASSIGNMENT = "augmented assignment", CauseRow(
        test=lambda e: isinstance(e.syntax, ast.AugAssign),
        fix=advice.for_operator,
        lesson=_START,
        is_mechanical=True,
        advises_new_tensor=True,
    )
    INPLACE_METHOD = "in-place method", CauseRow(
        test=_is_inplace_method,
        fix=advice.for_method,
        lesson=_SAVES,
        is_mechanical=True,
        advises_new_tensor=True,
    )
    INPLACE_FLAG = "inplace flag", CauseRow(
        test=lambda e: re.search("elu|dropout|silu|mish|hard|threshold", e.op),
        fix="Set `inplace=False` here.",
        lesson=_RELU_DROPOUT,
        is_mechanical=True,
    )
    WRITE = "write", CauseRow(
        test=lambda e: True,
        fix=advice.for_any_write,
        lesson=_SAVES,
        is_mechanical=True,
        advises_new_tensor=True,
    )

    # Writes that PyTorch refuses
    BACKWARD_HOOK = "backward hook", CauseRow(
        error=r"Output \d+ of BackwardHookFunction\w* is a view",
        message=_WRITES_TO + "a view that a backward hook made",
        why="A full backward hook wraps the module's inputs and outputs in views of its own. A "
        "write would replace their history, and the hook would never run.",
        fix="Set `inplace=False` on this layer, or hook the tensor with "
        "`output.register_hook(...)` in place of `register_full_backward_hook`.",
        lesson=_VIEWS,
    )
    FUNCTION_VIEW = "custom Function view", CauseRow(
        error=r"view was created inside a custom Function|view that a custom Function",
        message=_WRITES_TO + "a view that a custom Function returned",
        why="A custom Function returned its input, or a view of it. A write would replace the "
        "view's history, and the Function's backward would never run.",
        fix="Return a `.clone()` from the Function's forward, or write out of place.",
        lesson=_FUNCTIONS,
    )
    MULTI_OUTPUT_VIEW = "multi-output view", CauseRow(
        error=r"function that returns multiple views|one of several views",
        message=_WRITES_TO + "a view from split, chunk or unbind",
        why="split, chunk, unbind and a for loop over a tensor make all their views with one "
        "node. Autograd cannot rebuild that node's history after a write to any of them, or their "
        "base.",
        fix="Write out of place (`x = x * 2`, `inplace=False`), or `.clone()` it first. The whole "
        "tensor then misses the write: if it needs it, make the views one at a time, with an "
        "index, a slice or `narrow`, and write to those.",
        lesson=_VIEWS,
    )
    NO_GRAD_VIEW = "no_grad view", CauseRow(
        error=r"view was created in no_grad mode|view that was made under no_grad",
        message=_WRITES_TO + "a view made under no_grad",
        why="The view was made under no_grad and its memory is written with gradients on, so "
        "autograd cannot tell whether the write belongs in the graph.",
        fix="Make the view and the write on the same side of `torch.no_grad()`.",
        lesson=_VIEWS,
    )
    INFERENCE_TENSOR = "inference tensor", CauseRow(
        error=r"Inplace update to inference tensor"
        r"|view (that )?was (created|made) in inference mode",
        message=_WRITES_TO + "a tensor from inference mode",
        why="What is made in inference mode has no version counter or view history, so autograd "
        "could not notice a write to it.",
        fix="`.clone()` it outside `torch.inference_mode()`, or make it under `torch.no_grad()`.",
        lesson=_SAVES,
        blames_maker=True,
    )
    INFERENCE_SAVED = "inference tensor saved", CauseRow(
        error=r"Inference tensors cannot be saved for backward",
        message="Forbidden save: {writer} needs a tensor from inference mode{made}",
        why="What is made in inference mode has no version counter, so autograd will not save it. "
        "A cache that an evaluation filled is the usual source.",
        fix="Evaluate under `torch.no_grad()` in place of `torch.inference_mode()`, or use a "
        "`.clone()` of the tensor here.",
        lesson=_SAVES,
        blames_maker=True,
    )
    TRANSFORMED_STATISTICS = "statistics under a transform", CauseRow(
        error=r"running_mean or running_var, which will be updated in place",
        message=_WRITES_TO + "running statistics under a torch.func transform",
        why="In training, BatchNorm writes its running statistics, and a transform cannot follow "
        "that.",
        fix="Call `.eval()` on the model, or `torch.func.replace_all_batch_norm_modules_(model)`.",
        lesson=_SAVES,
    )
    UNBATCHED_TARGET = "unbatched target", CauseRow(
        error=r"vmap: .*\(self, \*extra_args\) is not possible|inplace randomness on an unbatched",
        message=_WRITES_TO + "a tensor that vmap has not batched",
        why="Under vmap there is one value for each sample, but the target was not made from the "
        "input, and has room for only one.",
        fix="Make the target from the batched input (`x.new_zeros(...)`, `torch.zeros_like(x)`), "
        "or write out of place.",
        lesson=_SAVES,
        blames_maker=True,
    )
    CAPTURED_TENSOR = "captured by a transform", CauseRow(
        error=r"in-place operation .*that would mutate a captured Tensor",
        message=_WRITES_TO + "a tensor from outside a torch.func transform",
        why="A function under `torch.func` must be pure, and this tensor comes from outside it. "
        "BatchNorm in training mode makes such a write.",
        fix="Pass the tensor in as an argument, or write into a `.clone()` and return that. For "
        "BatchNorm, call `.eval()` or `torch.func.replace_all_batch_norm_modules_(model)`.",
        lesson=_SAVES,
        blames_maker=True,
    )
    TRANSFORMED_WRITE = "write under a transform", CauseRow(
        error=r"doesn't work on out= or view ops"
        r"|mutating directly with `\.data`|directly set `?\.data",
        why="The transforms of `torch.func` follow neither `out=` nor an assignment to `.data`.",
        fix="Compute a new tensor, and use that.",
        lesson=_SAVES,
    )
    VIEW_OF_LEAF = "view of a leaf", CauseRow(
        error=r"a view of a leaf Variable that requires grad",
        message=_WRITES_TO + "a view of a leaf that requires grad",
        why="A write to its view would give the leaf a history, and the leaf's `.grad` "
        "would no longer belong to the values in it.",
        fix=_LEAF_FIX,
        lesson=_ROWS,
    )
    LEAF = "leaf", CauseRow(
        error=r"a leaf Variable that requires grad|leaf variable has been moved",
        message=_WRITES_TO + "a leaf that requires grad",
        why="A write would give the leaf a history, and its `.grad` "
        "would no longer belong to the values in it.",
        fix=_LEAF_FIX,
        lesson=_SAVES,
    )
    OVERLAP = "overlap", CauseRow(
        error=r"refers? to a single memory location|elements overlap in memory",
        message=_WRITES_TO + "memory that overlaps itself",
        why="Several of the elements involved are one place in memory, as after `expand` or in "
        "`x[1:] += x[:-1]`, so the result would depend on the order of writing.",
        fix="`.clone()` the expanded tensor, or the overlapping operand, first.",
        lesson=_ROWS,
    )
    OUT_ARGUMENT = "out argument", CauseRow(
        error=r"out=\.\.\. arguments don't support automatic differentiation",
        why="Autograd does not follow `out=`, and one of the arguments requires grad.",
        fix="Drop `out=` and use the result, or call it under `torch.no_grad()`.",
        lesson=_SAVES,
    )
    FUNCTION_WRITES_VIEW = "Function writes a view", CauseRow(
        error=r"Function modifies inplace an input that is a view",
        why="A custom Function that writes into a view may return only that one tensor.",
        fix="Pass the Function a `.clone()`, or return one tensor from it.",
        lesson=_FUNCTIONS,
    )
    RESIZE_OR_DETACH = "resize or detach", CauseRow(
        error=r"cannot resize variables that require grad|Can't detach views in-place",
        why="Autograd cannot change the size or the history of this tensor in place.",
        fix="Use `reshape` or `detach`, which return a new tensor.",
        lesson=_SAVES,
    )
    # fmt: on


def diagnose(evidence: Evidence, suspected: Cause | None) -> None:
    """Set the finding's cause (rule 1). The row that a detector suspects counts as passing."""
    finding = evidence.finding
    passing = (c for c in Cause if c is suspected or (c.row.test and c.row.test(evidence)))
    finding.cause = cause = next(passing)
    finding.why = suspected.row.why if suspected else ""
    if evidence.is_weight and cause.row.advises_new_tensor:
        finding.fix = advice.for_weight(finding)


def row_of(finding: Finding) -> CauseRow:
    assert isinstance(finding.cause, Cause)
    return finding.cause.row


def cause_of_refusal(message: str) -> Cause | None:
    """The first cause whose `error` matches PyTorch's message (rule 2)."""
    return next((c for c in Cause if c.row.error and re.search(c.row.error, message)), None)


def add_advice(finding: Finding) -> None:
    """Fill in `why` and `fix` from the cause's row, unless the finding has its own."""
    row = row_of(finding)
    finding.why = finding.why or row.why or advice.why_saved(finding.node, finding.slot)
    if not finding.fix:
        finding.fix = row.fix(finding) if callable(row.fix) else advice.format_fix(row.fix, finding)
