"""Which growth is a leak, and why.

1. Holders are looked up while they are alive: when a site has risen 4, 8, 32, ... times, and last.
2. A graph that grows is a leak at any size, also if it is dropped after a long loop.
3. Other tensors are a leak if they grow to the end of their loop, by enough to matter. The limit
   is higher if the program reads them later, since it may be collecting its results.
4. A state that each step reads in full is no leak. Nor is a container with a limit, unless most of
   its bytes are saved tensors.
"""

from collections import Counter, defaultdict, deque
from dataclasses import dataclass, replace
from enum import StrEnum
from itertools import pairwise
from statistics import median_low
from types import FrameType
from typing import NamedTuple

import numpy as np
from torch import Tensor
from torch.optim import Optimizer

from fusedlab.memory import holders
from fusedlab.memory.growth import GrowthListener, GrowthRecorder
from fusedlab.memory.holders import HeldSet, Route, StorageOrNode, holders_of, name_of, routes_to
from fusedlab.memory.keeping import LineFollower
from fusedlab.memory.sites import FEWEST_RISES, Cycle, LiveNode, LiveStorage, Site
from fusedlab.observe.objects import Found
from fusedlab.observe.places import Place
from fusedlab.observe.variables import user_frames

_LONG_LOOP = 8  # steps; rule 2
_FEWEST_BYTES = 1024  # a step; rule 3
_SHARE_IF_UNREAD, _SHARE_IF_READ = 0.01, 0.1  # of the bytes that a step makes
_ALWAYS_MATTERS = 2**20  # bytes a step that nothing reads


class LeakKind(StrEnum):
    GRAPH = "graph"
    VIEW = "view"
    HOOK = "hook"
    CYCLE = "cycle"
    TENSORS = "tensors"


@dataclass(frozen=True)
class Leak:
    """Memory that grows with the steps, and one holder of it.

    Attributes:
        bytes: The most that it had in tensors. `bytes_per_step` is how fast that grew.
        nodes: The graph nodes that it had, which take host memory besides.
        holder: Such as "history['mae']". None if no variable leads to the memory.
        made_at: The line that made most of the bytes.
        kept_at: The line that gave them to the holder, if that was seen.
        kind: "graph", "view", "hook", "cycle" or "tensors".
        cause, fix: A sentence or two each.

    Example:
        >>> import torch, fusedlab
        >>> def validate(weight=torch.ones(1024, requires_grad=True)):
        ...     total = 0
        ...     for _ in range(10):
        ...         total += weight.exp().sum()
        >>> (leak,) = fusedlab.find_leaks(validate).leaks
        >>> print(leak.holder, leak.kind, leak.bytes_per_step)
        total graph 4096
    """

    bytes: int
    bytes_per_step: int
    nodes: int
    holder: str | None
    made_at: Place | None
    kept_at: Place | None
    kind: LeakKind
    cause: str
    fix: str


class Holding(NamedTuple):
    """What one holder had at one moment."""

    holder: str | None
    bytes: int
    made_at: Place | None


class _Share(NamedTuple):
    """A holder's part of one site."""

    bytes: int
    nodes: int
    bytes_per_step: float
    of_level: int  # the site's, at that moment
    part: float  # of what all holders have from the site
    waited_for_backward: bool


@dataclass
class _Suspect:
    """A `HeldSet` as plain data, so that it keeps nothing alive."""

    name: str | None
    kind: LeakKind
    shares: dict[Site, _Share]
    example: str | None = None
    made_last_at: Place | None = None  # the tensor that is kept
    kept_at: Place | None = None  # as seen under an earlier name
    cycle: Cycle | None = None
    limit: int | None = None
    through: tuple[type, ...] = ()  # the types on the way to the example
    is_mostly_direct: bool = False  # so `detach()` would free little
    look: int = 0  # the one at which it was seen


class LeakFinder(GrowthListener):
    def __init__(self, recorder: GrowthRecorder) -> None:
        self.follower = LineFollower()
        self._recorder, self._looks = recorder, 0
        self._libraries: dict[holders.Root, object] | None = None  # globals that lead to growth
        self._suspects: dict[object, _Suspect] = {}

    def step_ended(self, risen: list[Site], by: Optimizer | Site | None) -> None:
        self.follower.stop_if_done()
        if any(_is_due(site.rises.count) for site in risen):
            self.look(list(user_frames())[::-1], follows=True)

    def look(self, frames: list[FrameType], follows: bool = False) -> None:
        """Rule 1."""
        recorder = self._recorder
        rising = {site for site in recorder.sites.values() if site.rises.count >= FEWEST_RISES}
        if not any(site.bytes or site.nodes for site in rising):
            return
        libraries = self._libraries or {}
        by_holder = self._by_holder(rising, routes_to(recorder, frames, libraries))
        if None in by_holder and (called := holders.called_roots()):
            by_holder = self._by_holder(rising, routes_to(recorder, frames, libraries | called))
        named = {site for each in self._suspects.values() if each.name for site in each.shares}
        if None in by_holder and not named.isdisjoint(by_holder[None].members):
            del by_holder[None]  # it has been handed to the caller, and keeps its name
        if None in by_holder and self._libraries is None:  # once, since it takes a second or two
            every = holders.library_roots()
            by_holder = self._by_holder(rising, routes_to(recorder, frames, every))
            used = (holders.root_of(held.holder) for held in by_holder.values() if held.holder)
            self._libraries = {root: every[root] for root in used if root in every}
        graphs = [held for held in by_holder.values() if held.holder and held.graph_bytes]
        if graphs and None in by_holder:  # some nodes, such as CopySlices, hide what they saved
            largest = max(graphs, key=lambda held: held.graph_bytes)
            for live in (live for lives in by_holder.pop(None).members.values() for live in lives):
                largest.add(live, None)
        counts, self._looks = Counter[Site](), self._looks + 1
        for held in by_holder.values():
            counts.update({site: len(lives) for site, lives in held.members.items()})
        for key, held in by_holder.items():
            shares = {s: _share(s, lives, counts[s]) for s, lives in held.members.items()}
            suspect = self._suspect(held, shares, key if isinstance(key, Cycle) else None)
            suspect.look = self._looks
            self._remember(key, suspect)
            if follows and held.holder and suspect.name:
                self.follower.follow(suspect.name, held.holder)

    def verdicts(self) -> tuple[list[Leak], list[tuple[Leak, str]]]:
        """The leaks, and other growth with the reason why it is none. The largest come first."""
        leaks, others = [], []
        for suspect in self._suspects.values():
            shares = {s: share for s, share in suspect.shares.items() if _counts(s, suspect)}
            if any(share.bytes_per_step or share.nodes for share in shares.values()):
                leak = self._leak(replace(suspect, shares=shares))
                if reason := self._why_no_leak(suspect, leak, list(shares)):
                    others.append((leak, reason))
                else:
                    leaks.append(leak)
        leaks.sort(key=lambda leak: (-leak.bytes, -leak.nodes))
        return leaks, sorted(others, key=lambda other: -other[0].bytes)

    def _by_holder(
        self, rising: set[Site], routes: dict[StorageOrNode, Route]
    ) -> dict[object, HeldSet]:
        """By the holder's name, or else by the cycle that holds them, or else under None."""
        lives: defaultdict[Site, list[StorageOrNode]] = defaultdict(list)
        nodes: list[StorageOrNode] = [each for each in routes if isinstance(each, LiveNode)]
        for each in nodes + self._recorder.storages.values():
            if each.site in rising:
                lives[each.site].append(each)
        by_holder: dict[object, HeldSet] = {}
        for site, members in lives.items():
            for live, holder in holders_of(site, members, routes).items():
                key = name_of(holder) if holder else site.cycle
                by_holder.setdefault(key, HeldSet(holder)).add(live, routes.get(live))
        return by_holder

    def _suspect(self, held: HeldSet, shares: dict[Site, _Share], cycle: Cycle | None) -> _Suspect:
        if not (held.holder and held.example):
            return _Suspect(cycle and cycle.holder, LeakKind.CYCLE, shares, cycle=cycle)
        nbytes = sum(share.bytes for share in shares.values())
        direct = nbytes - held.graph_bytes
        has_nodes = any(share.nodes for share in shares.values())
        kind = LeakKind.GRAPH if has_nodes or held.graph_bytes else LeakKind.TENSORS
        if held.view_bytes > nbytes / 2 and direct and not has_nodes:
            kind = LeakKind.VIEW
        name = name_of(held.holder)
        if holders.is_hook_table(held.holder):
            kind = LeakKind.HOOK
        kept = held.example.value
        live = self._recorder.record_for(kept) if isinstance(kept, Tensor) else None
        place = live.site.place if live else None
        suspect = _Suspect(name, kind, shares, name_of(held.example), place)
        suspect.limit = _limit(held.holder)
        suspect.through = tuple(map(type, holders.objects_to(held.example)))
        suspect.is_mostly_direct = direct - held.view_bytes > nbytes / 2
        return suspect

    def _remember(self, key: object, suspect: _Suspect) -> None:
        """After a `return`, a holder may go by another name. One that the user could type stays."""
        for other_key, other in list(self._suspects.items()):
            shared = other.shares.keys() & suspect.shares.keys()
            if not any(_is_current(site, other) for site in other.shares):
                del self._suspects[other_key]
            elif other_key == key and _size(other) > _size(suspect):
                return
            elif other_key != key and other.look < suspect.look and shared:
                if _size(other, shared) > _size(suspect, shared):
                    continue  # two holders, such as a loop that has ended and one that runs
                del self._suspects[other_key]
                suspect.kept_at = other.kept_at or self.follower.kept_at.get(other.name or "")
                if other.name and ".__" in (suspect.name or ""):
                    suspect.name = other.name
        self._suspects[key] = suspect

    def _leak(self, suspect: _Suspect) -> Leak:
        sizes, nodes = Counter[Site](), 0
        for site, share in suspect.shares.items():  # it may have grown since the last look
            has_grown = site.highest > share.of_level
            sizes[site] = (
                round(share.part * site.most_bytes) if has_grown and share.bytes else share.bytes
            )
            nodes += (
                round(share.part * site.most_nodes) if has_grown and share.nodes else share.nodes
            )
        rate = round(sum(share.bytes_per_step for share in suspect.shares.values()))
        lines = Counter[object]()
        for site, count in sizes.items():
            lines[_line_of(site)] += count
        largest = max(sizes, key=lambda site: (lines[_line_of(site)], sizes[site]))
        kept_at = self.follower.kept_at.get(suspect.name or "") or suspect.kept_at
        kept_at = suspect.cycle.place if suspect.cycle else kept_at or suspect.made_last_at
        cause, fix = _advice(suspect, has_bytes=rate >= _FEWEST_BYTES)
        return Leak(
            sizes.total(),
            rate,
            nodes,
            suspect.name,
            largest.place,
            kept_at,
            suspect.kind,
            cause,
            fix,
        )

    def _why_no_leak(self, suspect: _Suspect, leak: Leak, sites: list[Site]) -> str | None:
        """Rules 2 to 4."""
        is_mostly_saved = suspect.kind is LeakKind.GRAPH and not suspect.is_mostly_direct
        if suspect.limit and not (is_mostly_saved and leak.bytes_per_step >= _FEWEST_BYTES):
            return f"it has a limit of {suspect.limit} items"
        if leak.nodes or suspect.cycle:
            is_growing = any(site.is_growing for site in sites)
            return None if is_growing or leak.bytes_per_step >= _FEWEST_BYTES else "it is small"
        made = median_low(self._recorder.made.items()[:8] or [0])
        rate = leak.bytes_per_step
        if rate < _FEWEST_BYTES or rate < min(_SHARE_IF_UNREAD * made, _ALWAYS_MATTERS):
            return "it is small"
        if suspect.kind is not LeakKind.TENSORS:
            return None
        site = max(sites, key=lambda site: suspect.shares[site].bytes)
        if site.bytes_read > site.bytes_alive / 2:
            return "each step reads it"
        if site.is_read_later or (site.extends_itself and site.bytes_read):
            pause = self._recorder.step - site.last_rise_step
            has_ended = pause > max(2 * self._recorder.steps / site.rises.count, FEWEST_RISES)
            if has_ended or site.last_rise_step <= self._recorder.setup_steps:
                return "it stopped, and the program reads it"
            if rate < _SHARE_IF_READ * made:
                return "the program reads it"
        return None


def holdings_of(
    recorder: GrowthRecorder, frames: list[FrameType], since_start: bool = False
) -> list[Holding]:
    """Everything that is alive, by holder, the largest first."""
    routes = routes_to(recorder, frames, {})
    sites: defaultdict[str | None, Counter[Site]] = defaultdict(Counter)
    for live in recorder.storages.values():
        if live.bytes and not (since_start and live.site is recorder.older):
            route = routes.get(live)
            name = name_of(holders.outer_holder(route.found)) if route else None
            sites[name][live.site] += live.bytes
    found = (Holding(k, each.total(), each.most_common(1)[0][0].place) for k, each in sites.items())
    return sorted(found, key=lambda holding: -holding.bytes)


def _is_due(rises: int) -> bool:
    """Rule 1."""
    return rises == FEWEST_RISES or (
        rises >= _LONG_LOOP and rises.bit_count() == 1 and rises.bit_length() % 2 == 0
    )


def _is_current(site: Site, suspect: _Suspect) -> bool:
    """Not if it turned out to be seen in the middle of a forward pass."""
    return site.waits_for_backward == suspect.shares[site].waited_for_backward


def _counts(site: Site, suspect: _Suspect) -> bool:
    if not _is_current(site, suspect):
        return False
    if site.place and site.place.in_optimizer and suspect.kind is LeakKind.TENSORS:
        return False  # its state, as more layers are trained
    was_long = site.was_released and site.rises.count >= _LONG_LOOP
    return site.is_growing or (was_long and suspect.kind is LeakKind.GRAPH)


def _share(site: Site, lives: list[StorageOrNode], in_all_holders: int) -> _Share:
    storages = [live for live in lives if isinstance(live, LiveStorage)]
    nbytes, nodes = sum(live.bytes for live in storages), len(lives) - len(storages)
    rate = (
        nbytes / max(site.runs, 1) if site.extends_itself and len(storages) < 3 else _rate(storages)
    )
    part = len(lives) / in_all_holders
    return _Share(nbytes, nodes, rate, site.bytes + site.nodes, part, site.waits_for_backward)


def _rate(storages: list[LiveStorage]) -> float:
    """Bytes a step: the median, over the runs of the site that made them."""
    sizes, steps = Counter[int](), dict[int, int]()
    for live in storages:
        sizes[live.run] += live.bytes
        steps[live.run] = live.step
    rates = [sizes[a] / max(steps[b] - steps[a], 1) for a, b in pairwise(sorted(sizes))]
    return median_low(rates) if len(rates) > 1 else 0


def _size(suspect: _Suspect, sites: set[Site] | None = None) -> int:
    shares = (suspect.shares[site] for site in sites or suspect.shares)
    return sum(share.bytes + share.nodes for share in shares)


def _line_of(site: Site) -> object:
    return site.place and (site.place.file, site.place.line)


def _limit(holder: Found) -> int | None:
    for value in holders.objects_to(holder):
        if issubclass(type(value), deque) and value is holder.value:
            return value.maxlen
        if hasattr(type(value), "cache_info"):
            return value.cache_info().maxsize
    return None


_NO_GRAD = "If no backward pass needs it, compute it under `torch.no_grad()`."
_CYCLES = {
    "write": (
        "A node saved this tensor, and the in-place write then put that node into the tensor's own "
        "history. Each holds the other in C++, where `gc.collect()` cannot see it, and only a "
        "backward pass would free them.",
        f"Write it out of place, as in `y = y / y.norm()`. {_NO_GRAD}",
    ),
    "grad": (
        "`backward(create_graph=True)` stores in `.grad` a gradient whose graph leads back to the "
        "tensor itself. Each holds the other in C++, so neither is ever freed.",
        "Take that gradient with `torch.autograd.grad(..., create_graph=True)`, or set `.grad` to "
        "None after its last use.",
    ),
    "output": (
        "The node keeps its own output, as an attribute of `ctx` or through a saved-tensor hook, "
        "and the output keeps the node.",
        "Save it with `ctx.save_for_backward`. A pack hook has to return `tensor.detach()`.",
    ),
    "hook": (
        "The hook's closure holds the tensor that the hook is on, and the tensor holds the hook.",
        "Let the hook use a `detach()`ed tensor, or remove the hook after backward.",
    ),
    None: (
        "No variable leads to these tensors. A reference cycle, a C++ extension or another "
        "thread holds them.",
        "If `gc.collect()` frees them, break the cycle with `del` or a `weakref`.",
    ),
}


def _advice(suspect: _Suspect, has_bytes: bool) -> tuple[str, str]:
    """The cause and the fix."""
    name = f"`{suspect.name}`"
    if any(issubclass(each, BaseException) for each in suspect.through):
        return (
            f"{name} keeps exceptions, and each one's traceback keeps the variables of the "
            "functions that it passed.",
            "Keep `repr(error)`, or the text from `traceback.format_exc()`.",
        )
    match suspect.kind:
        case LeakKind.CYCLE:
            return _CYCLES[suspect.cycle.kind if suspect.cycle else None]
        case LeakKind.GRAPH:
            what = "and every tensor that its nodes saved"
            what = what if has_bytes else "whose nodes stay even after backward has run"
            fix = f"Keep `tensor.detach()`, or `tensor.item()` for a number. {_NO_GRAD}"
            if has_bytes and suspect.is_mostly_direct:
                fix = (
                    f"Keep fewer: clear {name} after its last use, or keep `tensor.item()` for a "
                    "number. `detach()` alone would leave most of these bytes."
                )
            return f"{name} keeps a tensor with a `grad_fn`, and so each step's graph, {what}.", fix
        case LeakKind.VIEW:
            copy = "array.copy()" if np.ndarray in suspect.through else "tensor.clone()"
            return (
                f"{name} keeps tensors that cover a small part of their storage, as a slice does. "
                "Each keeps the whole storage alive.",
                f"Keep `{copy}`, or `tensor.item()` for a number.",
            )
        case LeakKind.HOOK:
            return (
                f"Each step adds a hook to {name}, and none is removed. Each hook's closure keeps "
                f"tensors, such as `{suspect.example}`.",
                "Register the hook once, or call `remove()` on the handle that you get.",
            )
    return (
        f"{name} gets more tensors in each step, and lets none go.",
        "Keep less: a running sum, a number from `item()`, or the latest few in a "
        "`deque(maxlen=...)`. Give a cache a limit.",
    )
