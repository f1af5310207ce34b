"""Run a model on an example, to see which activation feeds which dropout, and what each saves.

1. The run changes nothing. It works on copies, in a sandbox.
2. It runs in training mode if it can, since only then do dropouts save anything.
3. An activation feeds a dropout if it was the last to write the storage of the dropout's input.
4. The run decides only what is worth fusing. No output or gradient depends on it.
"""

import weakref
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, UntypedStorage, nn

from fusedlab.observe import graph, internals
from fusedlab.observe.calls import Call, Observer, tensors_in
from fusedlab.observe.sandbox import CopyingInterceptor, sandbox
from fusedlab.ops.activations import ACTIVATIONS
from fusedlab.ops.backends import lacks_kernel
from fusedlab.rewrite.candidates import Candidate, CandidatePair, DataFlow, ModuleCall

Example = tuple[tuple[Any, ...], dict[str, Any]]


def flow_from_run(
    model: nn.Module, candidates: dict[nn.Module, Candidate], example: Example
) -> DataFlow:
    if not model.training:
        with suppress(Exception):  # some models need more arguments in training, such as targets
            return _run(model, candidates, example, train=True)
    return _run(model, candidates, example, train=False)


def _run(
    model: nn.Module, candidates: dict[nn.Module, Candidate], example: Example, train: bool
) -> DataFlow:
    observer = _FlowObserver()
    copies = CopyingInterceptor(observer, observer.is_old, _copy)
    with torch.inference_mode(False), torch.enable_grad(), sandbox(copies):
        for module in model.modules():
            module.training = module.training or train
            if isinstance(module, nn.modules.batchnorm._BatchNorm):
                module.training = False  # the data flows the same way, and a batch of one works
        for candidate in candidates.values():
            observer.attach(candidate)
        args, kwargs = example
        copies.snapshot.take(_Arguments(args, kwargs))
        model(*args, **kwargs)
    if copies.blind_spots:
        raise RuntimeError(f"fuse could not see {copies.blind_spots[0]}")
    return DataFlow(observer.pairs, observer.calls)


@dataclass
class _Arguments:
    """Holds the example for the snapshot, as a model may add to a cache or a list in it."""

    args: Any
    kwargs: Any


def _copy(tensor: Tensor) -> Tensor:
    copy = tensor.detach().clone().requires_grad_(tensor.requires_grad)
    if isinstance(tensor, nn.Parameter):
        return nn.Parameter(copy, tensor.requires_grad)
    return copy if tensor.is_leaf else copy.clone()


@dataclass
class _StorageInfo:
    """What is known of one storage that the run allocated."""

    savers: set[Candidate | None] = field(default_factory=set)  # None stands for any other op
    activation: Candidate | str | None = None  # if one wrote it last; a str names a function


class _FlowObserver(Observer):
    def __init__(self) -> None:
        self._storages = weakref.WeakKeyDictionary[UntypedStorage, _StorageInfo]()
        self.pairs: list[CandidatePair] = []
        self.calls: dict[Candidate, list[ModuleCall]] = defaultdict(list)
        self._running: Candidate | None = None
        self._mark = object()

    def attach(self, candidate: Candidate) -> None:
        """Follow the calls of a candidate. The sandbox undoes these changes."""
        if candidate.layer is not None:
            vars(candidate.layer)["activation"] = candidate.module
        if candidate.is_dropout:
            candidate.module.training = True
        candidate.module.forward = partial(self._forward, candidate, candidate.module.forward)

    def is_old(self, tensor: Tensor) -> bool:
        return self._info(tensor) is None

    def after(self, call: Call, result: Any) -> None:
        outputs = tensors_in(result)
        for storage in map(internals.storage_of, outputs):
            if storage is not None:
                self._storages.setdefault(storage, _StorageInfo())
        for node in graph.unvisited(graph.nodes_of(outputs), self._mark):
            for info in filter(None, (self._info(saved) for _, saved in graph.saved_by(node))):
                info.savers.add(self._running)
        if self._running or not call.tensors:
            return
        source, target = self._info(call.tensors[0]), self._info(result)
        if call.name.startswith("dropout") and source and isinstance(source.activation, Candidate):
            reason = "the dropout is a functional call"
            self.pairs.append(CandidatePair(source.activation, None, reason))
        if target and call.name.rstrip("_") in ACTIVATIONS:
            target.activation = call.name

    def _forward(self, candidate: Candidate, forward: Any, *args: Any, **kwargs: Any) -> Any:
        x = next(iter(tensors_in((args, kwargs))), None)
        producer = source.activation if (source := self._info(x)) else None
        if candidate.is_dropout and isinstance(producer, Candidate):
            self.pairs.append(CandidatePair(producer, candidate))
        elif candidate.is_dropout and producer:
            reason = f"the activation is a functional call ({producer})"
            self.pairs.append(CandidatePair(None, candidate, reason))
        self._running = candidate
        try:
            output = forward(*args, **kwargs)
        finally:
            self._running = None
        if target := self._info(output):
            target.activation = None if candidate.is_dropout else candidate
            if output.requires_grad and not output.is_nested:
                sizes = (output.numel(), output.nbytes, output.is_cuda, lacks_kernel(output))
                savers = (source.savers if source else set(), target.savers)
                self.calls[candidate].append(ModuleCall(*sizes, *savers))
        return output

    def _info(self, tensor: object) -> _StorageInfo | None:
        with internals.no_function_modes():
            storage = internals.storage_of(tensor) if isinstance(tensor, Tensor) else None
        return None if storage is None else self._storages.get(storage)
