"""`fuse`: make a model's activations and dropouts save less, without editing its source.

1. Each module computes what it did before, and writes in place only where it did.
2. A module gets another `forward` attribute, and keeps its class, hooks and settings. Much code
   looks for `type(module) == nn.Dropout`.
3. Every change can be undone. If `fuse` is interrupted, it undoes them itself.
"""

from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import nn

from fusedlab.draw.html import prose_html
from fusedlab.draw.tables import Rows, html_table, size, text_table
from fusedlab.observe.internals import naming_what_is_missing
from fusedlab.rewrite import forwards
from fusedlab.rewrite.candidates import Candidate, find_candidates, flow_from_order, is_sequential
from fusedlab.rewrite.plan import Pair, Skip, make_plan
from fusedlab.rewrite.trial import flow_from_run

_TRY_LEAN = (
    "`with fusedlab.lean():` around the forward pass needs no pairs: it makes any dropout, "
    "activation or norm hold less."
)


@dataclass(repr=False)
class FuseReport:
    """What `fuse` changed, and what it left alone. It prints as a summary and two tables.

    Args:
        fused: Each fused pair, with the names of its `activation` and `dropout`, whether either
            writes `inplace`, and its `bytes_saved` on the example.
        skipped: Each pair that was left alone, with the two names and the `reason`.

    Example:
        >>> import fusedlab
        >>> from torch import nn
        >>> model = nn.Sequential(nn.ReLU(), nn.Dropout(), nn.PReLU(), nn.Dropout())
        >>> report = fusedlab.fuse(model)
        >>> [(pair.activation, pair.dropout) for pair in report.fused]
        [('0', '1')]
        >>> report.skipped[0].reason
        'PReLU has no fused form'
        >>> report.undo()
    """

    fused: list[Pair]
    skipped: list[Skip]
    _undo: ExitStack = field(default_factory=ExitStack)

    @property
    def bytes_saved(self) -> int | None:
        """How many bytes fewer are saved for backward on the example. None without an example."""
        sizes = [pair.bytes_saved for pair in self.fused]
        return None if None in sizes else sum(count or 0 for count in sizes)

    def undo(self) -> None:
        """Give each module its own forward back. A second call does nothing."""
        self._undo.close()

    def __repr__(self) -> str:
        return "\n\n".join([self._summary(), *(text_table(*table) for table in self._tables())])

    def _repr_html_(self) -> str:
        tables = "".join(html_table(*table) for table in self._tables())
        return f"<p><b>{prose_html(self._summary())}</b></p>{tables}"

    def _summary(self) -> str:
        pairs = f"{len(self.fused)} pair{'s' * (len(self.fused) != 1)}"
        counts = f"Fused {pairs} and skipped {len(self.skipped)}."
        if not self.fused:
            why = "" if self.skipped else " No activation module feeds a dropout module."
            return f"{counts}{why} {_TRY_LEAN}"
        if (self.bytes_saved or 0) > 0:
            return f"{counts} That holds {size(self.bytes_saved or 0)} less for backward."
        return counts

    def _tables(self) -> list[Rows]:
        fused: Rows = (("activation", "dropout", "in place", "frees"), [])
        for pair in self.fused:
            saved = None if pair.bytes_saved is None else size(pair.bytes_saved)
            fused[1].append((pair.activation, pair.dropout, "yes" if pair.inplace else "no", saved))
        skipped: Rows = (
            ("activation", "dropout", "skipped because"),
            [(skip.activation, skip.dropout, skip.reason) for skip in self.skipped],
        )
        return [table for table in (fused, skipped) if table[1]]


def fuse(model: nn.Module, /, *args: Any, **kwargs: Any) -> FuseReport:
    """Where an activation module feeds a dropout module, make the two save less for backward.

    Outputs and gradients stay the same, except that the dropouts draw other masks.

    Args:
        model: The model, which is changed in place.
        *args: An example input. The model is run on it to find the pairs, and that run changes
            nothing. A plain `nn.Sequential` needs no example.
        **kwargs: The example's keyword arguments.

    Returns:
        A `FuseReport`, whose `undo()` reverts the change.

    Raises:
        TypeError: If `model` is not a module, or is already compiled or wrapped for parallel
            training.
        ValueError: If the model needs an example, and none was given.
        RuntimeError: If a part of the example's run could not be observed.

    Example:
        >>> import torch, fusedlab
        >>> from torch import nn
        >>> model = nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Dropout())
        >>> fusedlab.fuse(model, torch.randn(4, 8)).fused
        [Pair(activation='1', dropout='2', inplace=False, bytes_saved=248)]
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"fuse needs a torch.nn.Module, but got {type(model).__name__}")
    if isinstance(model, (nn.DataParallel, nn.parallel.DistributedDataParallel)) or hasattr(
        model, "_orig_mod"
    ):
        raise TypeError("fuse the model before you compile it or wrap it for parallel training")
    candidates = find_candidates(model)
    if args or kwargs:
        with naming_what_is_missing():
            flow = flow_from_run(model, candidates, (args, kwargs))
    elif is_sequential(model):
        flow = flow_from_order(model, candidates)
    else:
        raise ValueError(
            f"{type(model).__name__} is not a plain nn.Sequential, so fuse needs an example input "
            "to see its data flow: fuse(model, example)"
        )
    plan = make_plan(flow)
    undo = ExitStack()
    report = FuseReport(plan.fused, plan.skipped, undo)
    try:
        for candidate in plan.changed:
            if not candidate.is_fused:
                _change(candidate, candidate in plan.overwritten, undo)
    except BaseException:  # such as Ctrl-C
        report.undo()
        raise
    return report


def _change(candidate: Candidate, is_overwritten: bool, undo: ExitStack) -> None:
    if candidate.is_dropout:
        forward = partial(forwards.dropout, candidate.module)
    else:
        forward = partial(forwards.activation, candidate.module, is_overwritten)
    _set(candidate.module, "forward", forward, undo)
    if candidate.layer is not None:
        _set(candidate.layer, "activation", candidate.module, undo)


def _set(module: nn.Module, name: str, value: object, undo: ExitStack) -> None:
    attributes, before = vars(module), vars(module).get(name)

    def restore() -> None:
        if attributes.get(name) is not value:
            return  # someone has changed it since
        if before is None:
            del attributes[name]
        else:
            attributes[name] = before

    undo.callback(restore)
    attributes[name] = value
