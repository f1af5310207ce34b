"""From the links that were seen to the pairs that are fused, and the reasons for the rest."""

from collections import defaultdict
from dataclasses import dataclass

from torch import Tensor, nn

from fusedlab.rewrite.candidates import Link, Site, objection


@dataclass(frozen=True)
class Pair:
    """A fused pair, by the names of its modules. `bytes_saved` is for the example, if any."""

    activation: str
    dropout: str
    inplace: bool
    bytes_saved: int | None


@dataclass(frozen=True)
class Skip:
    """A pair that was left alone. A side that is not a module has no name."""

    activation: str | None
    dropout: str | None
    reason: str


@dataclass(frozen=True)
class Change:
    pair: Pair
    activation: Site
    dropout: Site
    save: str


def plan(links: list[Link]) -> tuple[list[Change], list[Skip]]:
    calls: dict[tuple[Site | None, Site | None], list[Link]] = defaultdict(list)
    for link in links:
        calls[link.activation, link.dropout].append(link)
    changes, skips = [], []
    for (activation, dropout), seen in calls.items():
        reason = next((link.obstacle for link in seen if link.obstacle), None)
        if activation and dropout:
            reason = objection(activation) or objection(dropout) or reason
            for site in (activation, dropout):
                if not reason and sum(site in sides for sides in calls) > 1:
                    reason = f"{site.name} is shared: some of its calls are not part of this pair"
            is_written = any(link.output_is_written for link in seen)
            if not reason and is_written and activation.saves == "output":
                reason = "the fused op would save the dropout's output, which may be overwritten"
            if not reason:
                changes.append(_change(activation, dropout, seen, is_written))
        if reason:
            first, second = (site.name if site else None for site in (activation, dropout))
            skips.append(Skip(first, second, reason))
    return changes, skips


def _change(activation: Site, dropout: Site, seen: list[Link], is_written: bool) -> Change:
    inplace = activation.saves != "input" and all(link.may_overwrite for link in seen)
    # Where the next layer holds the output anyway, even one bit an element is more than is needed.
    is_relu = isinstance(activation.module, nn.ReLU)
    is_free = is_relu and not is_written and all(link.output_is_saved for link in seen)
    saves = "output" if is_free else activation.saves
    sizes = [
        _bytes_saved(activation, dropout, saves, x, link.on_cuda)
        for link in seen
        for x in link.inputs
    ]
    pair = Pair(activation.name, dropout.name, inplace, sum(sizes) if sizes else None)
    return Change(pair, activation, dropout, "output" if is_free else "auto")


def _bytes_saved(activation: Site, dropout: Site, saves: str, x: Tensor, on_cuda: bool) -> int:
    """Of what is held for backward, given that the next layer holds the dropout's output."""
    if dropout.module.p == 0:
        stock_saves_output = isinstance(activation.module, (nn.ReLU, nn.Sigmoid, nn.Tanh))
        stock = 0 if stock_saves_output else x.nbytes
    elif not isinstance(dropout.module, nn.Dropout):
        stock = x.nbytes + x.shape[:2].numel() * x.element_size()
    else:
        has_bool_mask = on_cuda and not dropout.module.inplace
        stock = x.nbytes + (x.numel() if has_bool_mask else x.nbytes)
    return stock - {"bit": (x.numel() + 7) // 8, "output": 0, "input": x.nbytes}[saves]
