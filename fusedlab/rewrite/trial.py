"""Run a model on an example, to see which activation feeds which dropout, and what each saves.

What the run shows decides only what is worth fusing. No result depends on it.
"""

import weakref
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage, nn

from fusedlab.observe import graph, internals
from fusedlab.observe.calls import Call, Observer, tensors_in
from fusedlab.observe.sandbox import Twins, sandbox
from fusedlab.ops.activations import ACTIVATIONS
from fusedlab.rewrite.candidates import Link, Site, Survey, Use

Example = tuple[tuple[Any, ...], dict[str, Any]]


def survey_by_running(model: nn.Module, sites: dict[nn.Module, Site], example: Example) -> Survey:
    if not model.training:
        with suppress(Exception):  # some models need more arguments in training, such as targets
            return _run(model, sites, example, train=True)
    return _run(model, sites, example, train=False)


def _run(model: nn.Module, sites: dict[nn.Module, Site], example: Example, train: bool) -> Survey:
    flow = _Flow()
    twins = Twins(flow, flow.is_old, _copy)
    with torch.inference_mode(False), torch.enable_grad(), sandbox(twins):
        for module in model.modules():
            module.training = module.training or train
            if isinstance(module, nn.modules.batchnorm._BatchNorm):
                module.training = False  # the data flows the same way, and a batch of one will do
        for site in sites.values():
            flow.attach(site)
        args, kwargs = example
        twins.snapshot.take(_Example(args, kwargs))
        model(*args, **kwargs)
    if twins.blind_spots:
        raise RuntimeError(f"fuse could not see {twins.blind_spots[0]}")
    return flow.survey()


@dataclass
class _Example:
    """A model may add to a cache or a list that it is given."""

    args: Any
    kwargs: Any


def _copy(tensor: Tensor) -> Tensor:
    twin = tensor.detach().clone().requires_grad_(tensor.requires_grad)
    if isinstance(tensor, nn.Parameter):
        return nn.Parameter(twin, tensor.requires_grad)
    return twin if tensor.is_leaf else twin.clone()


@dataclass
class _Memory:
    """One storage of the run."""

    savers: set[Site | None] = field(default_factory=set)  # None stands for any other op
    activation: Site | str | None = None  # that filled it last; a function goes by its name


class _Visit(NamedTuple):
    site: Site
    input: _Memory
    output: _Memory
    elements: int
    bytes: int
    on_cuda: bool


class _Flow(Observer):
    def __init__(self) -> None:
        self._memories = weakref.WeakKeyDictionary[UntypedStorage, _Memory]()
        self._links: list[Link] = []
        self._visits: list[_Visit] = []
        self._running: Site | None = None
        self._mark = object()

    def attach(self, site: Site) -> None:
        """The sandbox takes all this back."""
        if site.layer is not None:
            vars(site.layer)["activation"] = site.module
        if site.is_dropout:
            site.module.training = True
        site.module.forward = partial(self._visit, site, site.module.forward)

    def is_old(self, tensor: Tensor) -> bool:
        return self._memory(tensor) is None

    def after(self, call: Call, result: Any) -> None:
        outputs = tensors_in(result)
        for storage in map(internals.storage_of, outputs):
            if storage is not None:
                self._memories.setdefault(storage, _Memory())
        for node in graph.unvisited(graph.nodes_of(outputs), self._mark):
            for memory in filter(None, (self._memory(saved) for _, saved in graph.saved_by(node))):
                memory.savers.add(self._running)
        if self._running or not call.tensors:
            return
        source, made = self._memory(call.tensors[0]), self._memory(result)
        if call.name.startswith("dropout") and source and isinstance(source.activation, Site):
            self._links.append(Link(source.activation, None, "the dropout is a functional call"))
        if made and call.name.rstrip("_") in ACTIVATIONS:
            made.activation = call.name

    def survey(self) -> Survey:
        uses = defaultdict(list)
        for site, source, made, elements, size, on_cuda in self._visits:
            others_save = (bool(memory.savers - {site}) for memory in (source, made))
            uses[site].append(Use(elements, size, on_cuda, *others_save))
        return Survey(self._links, uses)

    def _visit(self, site: Site, forward: Any, *args: Any, **kwargs: Any) -> Any:
        x = next(iter(tensors_in((args, kwargs))), None)
        maker = source.activation if (source := self._memory(x)) else None
        if site.is_dropout and isinstance(maker, Site):
            self._links.append(Link(maker, site))
        elif site.is_dropout and maker:
            self._links.append(Link(None, site, f"the activation is a functional call ({maker})"))
        self._running = site
        try:
            output = forward(*args, **kwargs)
        finally:
            self._running = None
        if made := self._memory(output):
            made.activation = None if site.is_dropout else site
            if output.requires_grad and not output.is_nested:
                sizes = (output.numel(), output.nbytes, output.is_cuda)
                self._visits.append(_Visit(site, source or _Memory(), made, *sizes))
        return output

    def _memory(self, tensor: object) -> _Memory | None:
        with internals.no_function_modes():
            storage = internals.storage_of(tensor) if isinstance(tensor, Tensor) else None
        return None if storage is None else self._memories.get(storage)
