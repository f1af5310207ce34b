"""`fuse`: put the fused op into a model, without editing its source."""

from contextlib import ExitStack
from dataclasses import dataclass, field
from html import escape
from typing import Any

from torch import nn

from fusedlab.draw.tables import Rows, html_table, size, text_table
from fusedlab.rewrite.candidates import TRANSFORMER_LAYERS, Slot, find_sites
from fusedlab.rewrite.modules import ABSORBED, FusedActivation
from fusedlab.rewrite.plan import Change, Pair, Skip, plan
from fusedlab.rewrite.structure import is_sequential, links_by_order
from fusedlab.rewrite.trial import links_by_running


@dataclass(repr=False)
class FuseReport:
    """What `fuse` changed, and what it left alone."""

    fused: list[Pair]
    skipped: list[Skip]
    _undo: ExitStack = field(default_factory=ExitStack)

    @property
    def bytes_saved(self) -> int | None:
        """How much less is held for backward on the example. None without an example."""
        sizes = [pair.bytes_saved for pair in self.fused]
        return None if None in sizes else sum(count or 0 for count in sizes)

    def undo(self) -> None:
        """Put the original modules back. A second call does nothing."""
        self._undo.close()

    def __repr__(self) -> str:
        return "\n\n".join([self._summary(), *(text_table(*table) for table in self._tables())])

    def _repr_html_(self) -> str:
        tables = "".join(html_table(*table) for table in self._tables())
        return f"<p><b>{escape(self._summary())}</b></p>{tables}"

    def _summary(self) -> str:
        pairs = f"{len(self.fused)} pair{'s' * (len(self.fused) != 1)}"
        saving = (
            f" That holds {size(self.bytes_saved)} less for backward." if self.bytes_saved else ""
        )
        return f"Fused {pairs} and skipped {len(self.skipped)}.{saving}"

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
    """Replace each activation that feeds only a dropout with the fused op, in `model` itself.

    The arguments are an example input, whose run shows the pairs. An `nn.Sequential` needs none.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"fuse needs a torch.nn.Module, but got {type(model).__name__}")
    if isinstance(model, (nn.DataParallel, nn.parallel.DistributedDataParallel)) or hasattr(
        model, "_orig_mod"
    ):
        raise TypeError("fuse the model before you compile it or wrap it for parallel training")
    sites = find_sites(model)
    if args or kwargs:
        links = links_by_running(model, sites, (args, kwargs))
    elif is_sequential(model):
        links = links_by_order(model, sites)
    else:
        raise ValueError(
            f"{type(model).__name__} is not a plain nn.Sequential, so fuse needs an example input "
            "to see its data flow: fuse(model, example)"
        )
    changes, skips = plan(links)
    with ExitStack() as undo:
        for change in changes:
            _apply(change, undo)
        return FuseReport([change.pair for change in changes], skips, undo.pop_all())


def _apply(change: Change, undo: ExitStack) -> None:
    dropout: Any = change.dropout.module
    absorbed = ABSORBED[type(dropout)](dropout.p, dropout.inplace).train(dropout.training)
    fused = FusedActivation(change.activation.module, absorbed, change.pair.inplace, change.save)
    _replace(change.activation.slots[0], fused, undo)
    _replace(change.dropout.slots[0], absorbed, undo)

    def keep_later_settings() -> None:
        dropout.p, dropout.training = absorbed.p, absorbed.training

    undo.callback(keep_later_settings)


def _replace(slot: Slot, module: nn.Module, undo: ExitStack) -> None:
    parent, attribute = slot
    # A copied or unpickled decoder layer falls back to F.relu if its __dict__ has no activation.
    is_also_plain = isinstance(parent, TRANSFORMER_LAYERS) and attribute == "activation"
    homes: list[dict[str, Any]] = [parent._modules, *([vars(parent)] * is_also_plain)]
    for home in homes:
        if attribute in home:
            undo.callback(home.__setitem__, attribute, home[attribute])
        else:
            undo.callback(home.pop, attribute, None)
        home[attribute] = module
