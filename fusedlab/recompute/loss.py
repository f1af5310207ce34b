"""Cross-entropy over a large vocabulary, with no second tensor the size of the logits.

Stock PyTorch keeps the log-probabilities, and its backward makes two more tensors of that size.

1. The node here saves a snapshot of the logits (`snapshots.py`), so the program may still write.
2. Forward and backward call PyTorch's own kernels on a few rows at a time. Rows are independent,
   and each sum over rows is left to PyTorch's kernel as well, so the bits are the same.
3. The gradient is written over the snapshot, unless the program or a retained graph needs that.
4. A backward that builds a graph, or runs under vmap, takes all rows at once, as in stock.
"""

import inspect
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from fusedlab.observe import internals
from fusedlab.observe.storages import tensors_on
from fusedlab.ops.internals import is_transformed
from fusedlab.recompute.internals import is_plain, keeps_graph
from fusedlab.recompute.settings import autocast_dtype
from fusedlab.recompute.snapshots import snapshot_of
from fusedlab.recompute.steps import collecting_saves

MIN_BYTES, MIN_ROWS = 2**22, 64  # of the logits
_CHUNKS = 32
_REDUCTIONS = ("none", "mean", "sum")  # in ATen's order
_SIGNATURE = inspect.signature(functional.cross_entropy)
aten: Any = torch.ops.aten


class LossOptions(NamedTuple):
    reduction: str
    ignore_index: int
    smoothing: float
    softmax_dtype: torch.dtype  # autocast may cast before the softmax or after it
    loss_dtype: torch.dtype


def loss_arguments(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...] | None:
    """For `chunked_cross_entropy`. None for a call that has to go to PyTorch, or gains nothing."""
    logits = args[0]
    if not (is_plain(logits) and logits.nbytes >= MIN_BYTES and logits.dim() == 2):
        return None
    given = _SIGNATURE.bind(*args, **kwargs)
    given.apply_defaults()
    _, target, weight, size_average, ignore, reduce, reduction, smoothing = given.args
    is_usual = (
        (logits.requires_grad and torch.is_grad_enabled() and not internals.in_forward_mode())
        and (len(logits) >= MIN_ROWS and logits.is_contiguous() and logits.is_floating_point())
        and (isinstance(target, Tensor) and target.dtype is torch.int64)
        and (target.shape == logits.shape[:1] and target.device == logits.device)
        and (size_average is None and reduce is None and reduction in _REDUCTIONS)
        and (type(ignore) is int and type(smoothing) in (int, float) and 0 <= smoothing <= 1)
    )
    if not is_usual:
        return None
    softmax_dtype, loss_dtype = _dtypes(logits)
    if smoothing and softmax_dtype != loss_dtype:
        return None
    if weight is not None and (
        (weight.shape, weight.dtype, weight.device) != (logits.shape[1:], loss_dtype, logits.device)
        or weight.requires_grad
    ):
        return None
    if (snapshot := snapshot_of(logits)) is None:
        return None
    options = LossOptions(reduction, ignore, smoothing, softmax_dtype, loss_dtype)
    return logits, target, weight, options, lambda: snapshot


def _dtypes(logits: Tensor) -> tuple[torch.dtype, torch.dtype]:
    """What autocast does differs by device, so try it."""
    if not autocast_dtype(logits.device.type):
        return logits.dtype, logits.dtype
    row = logits.new_zeros((1, 2)).requires_grad_()
    with collecting_saves() as saves:
        loss = functional.cross_entropy(row, row.new_zeros(1, dtype=torch.int64))
    return saves[0].dtype, loss.dtype


def chunked_cross_entropy(
    logits: Tensor, target: Tensor, weight: Tensor | None, options: LossOptions, snapshot: Any
) -> Tensor:
    loss, sums, _ = ChunkedCrossEntropy.apply(logits, target, weight, options, snapshot)
    if not options.smoothing:
        return loss
    # From here on, each call is the one that ATen's `cross_entropy_loss_label_smoothing` makes.
    is_ignored = target == options.ignore_index
    smooth = (-sums).masked_fill_(is_ignored, 0.0)
    if options.reduction != "none":
        smooth = smooth.sum()
    if options.reduction == "mean":
        kept = ~is_ignored
        total = kept if weight is None else weight.gather(0, target.masked_select(kept))
        smooth = smooth / total.sum()
    return (1 - options.smoothing) * loss + smooth * (options.smoothing / logits.shape[1])


class ChunkedCrossEntropy(torch.autograd.Function):
    """It gives the loss, each row's sum for smoothing, and the log-probabilities in shape only."""

    @staticmethod
    def forward(
        ctx: Any,
        logits: Tensor,
        target: Tensor,
        weight: Tensor | None,
        options: LossOptions,
        snapshot: Any,
    ) -> tuple[Tensor, Tensor | None, Tensor]:
        picked, sums = [], []
        # An accelerator's sum rounds by the number of rows that it is given.
        for rows in _chunks(len(logits), whole=bool(options.smoothing) and not logits.is_cpu):
            logs = logits[rows].to(options.softmax_dtype).log_softmax(1).to(options.loss_dtype)
            losses, _ = aten.nll_loss_forward(logs, target[rows], None, 0, options.ignore_index)
            picked.append(-losses)
            if options.smoothing:
                sums.append((logs if weight is None else logs * weight).sum(1))
        loss, total_weight = _reduced(torch.cat(picked), target, weight, options)
        outline = logits.new_zeros((), dtype=options.softmax_dtype).expand(logits.shape)
        ctx.save_for_backward(snapshot(), target, weight, total_weight, outline)
        ctx.options, ctx.original = options, weakref.ref(logits.untyped_storage())
        ctx.logs = lambda: None
        ctx.set_materialize_grads(False)
        return loss, torch.cat(sums) if sums else None, outline

    @staticmethod
    def backward(
        ctx: Any, of_loss: Tensor | None, of_sums: Tensor | None, of_logs: Tensor | None
    ) -> tuple[Tensor | None, ...]:
        logits, target, weight, total_weight, outline = ctx.saved_tensors
        options: LossOptions = ctx.options
        builds_graph = torch.is_grad_enabled()

        def gradient_of(rows: slice) -> Tensor:
            logs = logits[rows].to(options.softmax_dtype).log_softmax(1)
            if builds_graph:  # all derivatives share one tensor, so their sum rounds as in stock
                earlier = ctx.logs()
                logs = _WithHistoryOf.apply(outline, logs) if earlier is None else earlier
                ctx.logs = weakref.ref(logs)
            # In the order in which the engine adds them.
            total = of_logs if of_logs is None else of_logs[rows]
            if of_sums is not None:
                spread = of_sums[rows, None].expand(logs.shape)
                total = _plus(total, spread if weight is None else spread * weight)
            if of_loss is not None:
                one_hot = aten.nll_loss_backward(
                    of_loss[rows] if of_loss.dim() else of_loss,
                    logs.to(options.loss_dtype),
                    target[rows],
                    weight,
                    _REDUCTIONS.index(options.reduction),
                    options.ignore_index,
                    total_weight,
                )
                total = _plus(total, one_hot.to(logs.dtype))
            return aten._log_softmax_backward_data(total, logs, 1, logs.dtype).to(logits.dtype)

        given = [each for each in (of_loss, of_sums, of_logs) if each is not None]
        if not given:
            return (None,) * 5
        with torch.autocast(logits.device.type, enabled=False):
            if builds_graph or is_transformed() or not all(map(is_plain, given)):
                gradient = gradient_of(slice(0, len(logits)))
            else:
                is_spare = not keeps_graph() and _has_last_use(logits, ctx.original())
                gradient = logits if is_spare else torch.empty_like(logits)
                for rows in _chunks(len(logits)):
                    gradient[rows] = gradient_of(rows)
        return gradient, None, None, None, None


class _WithHistoryOf(torch.autograd.Function):
    """A second derivative then reaches the logits through the loss's own node, as in stock."""

    @staticmethod
    def forward(ctx: Any, outline: Tensor, values: Tensor) -> Tensor:
        return values.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


def _has_last_use(snapshot: Tensor, original: torch.UntypedStorage | None) -> bool:
    """A fake tensor's snapshot is on the original's own storage."""
    is_fake = original is snapshot.untyped_storage()
    return original is None or (is_fake and tensors_on(original) == 1)


def _plus(total: Tensor | None, term: Tensor) -> Tensor:
    return term if total is None else total + term


def _chunks(count: int, whole: bool = False) -> Iterator[slice]:
    """Each starts at a multiple of 8 rows, so that each row is aligned as it is in the whole."""
    size = count if whole else max(count // _CHUNKS // 8, 1) * 8
    starts = range(0, count - 1, size)  # no chunk has just one row, which threads would split
    return map(slice, starts, [*starts[1:], count])


def _reduced(
    picked: Tensor, target: Tensor, weight: Tensor | None, options: LossOptions
) -> tuple[Tensor, Tensor]:
    """The loss and the total weight, from PyTorch's kernel on as few columns as will do."""
    is_ignored = target == options.ignore_index
    if weight is None:
        column = torch.zeros_like(target)
    elif len(target) < len(weight):
        column = torch.arange(len(target), device=target.device)
        weight = weight[target.masked_fill(is_ignored, 0)]
    else:
        column = target
    logs = picked[:, None].expand(-1, 1 if weight is None else len(weight))
    reduction = _REDUCTIONS.index(options.reduction)
    return aten.nll_loss_forward(logs, column.masked_fill(is_ignored, -1), weight, reduction, -1)
