"""`fuse`: make a model's activations and dropouts hold less, without editing its source."""

from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import nn

from fusedlab.draw.html import prose_html
from fusedlab.draw.tables import Rows, html_table, size, text_table
from fusedlab.rewrite import forwards
from fusedlab.rewrite.candidates import Site, find_sites
from fusedlab.rewrite.plan import Pair, Skip, make_plan
from fusedlab.rewrite.structure import is_sequential, survey_by_order
from fusedlab.rewrite.trial import survey_by_running

_TRY_LEAN = (
    "`with fusedlab.lean():` round the forward pass needs no pairs: it makes any dropout, "
    "activation or norm hold less."
)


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
    """Where an activation feeds a dropout, make the two hold less, in `model` itself.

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
        survey = survey_by_running(model, sites, (args, kwargs))
    elif is_sequential(model):
        survey = survey_by_order(model, sites)
    else:
        raise ValueError(
            f"{type(model).__name__} is not a plain nn.Sequential, so fuse needs an example input "
            "to see its data flow: fuse(model, example)"
        )
    plan = make_plan(survey)
    undo = ExitStack()
    report = FuseReport(plan.fused, plan.skipped, undo)
    try:
        for site in plan.changed:
            if not site.is_fused:
                _change(site, site in plan.overwritten, undo)
    except BaseException:  # such as Ctrl-C
        report.undo()
        raise
    return report


def _change(site: Site, is_overwritten: bool, undo: ExitStack) -> None:
    """The module stays, with its class, hooks and settings, so other code still finds it."""
    if site.is_dropout:
        forward = partial(forwards.dropout, site.module)
    else:
        forward = partial(forwards.activation, site.module, is_overwritten)
    _set(site.module, "forward", forward, undo)
    if site.layer is not None:
        _set(site.layer, "activation", site.module, undo)


def _set(module: nn.Module, name: str, value: object, undo: ExitStack) -> None:
    attributes, before = vars(module), vars(module).get(name)

    def put_back() -> None:
        if attributes.get(name) is not value:
            return  # someone has changed it since
        if before is None:
            del attributes[name]
        else:
            attributes[name] = before

    undo.callback(put_back)
    attributes[name] = value
