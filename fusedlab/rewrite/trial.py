"""Run a model on an example, in training and in evaluation, and leave no trace of it."""

import random
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fusedlab.observe import internals
from fusedlab.observe.patches import observing
from fusedlab.observe.sandbox import sandboxed
from fusedlab.rewrite.candidates import Link, Site, Slot
from fusedlab.rewrite.flow import Flow

Example = tuple[tuple[Any, ...], dict[str, Any]]


def links_by_running(model: nn.Module, sites: dict[Slot, Site], example: Example) -> list[Link]:
    if any(map(nn.parameter.is_lazy, (*model.parameters(), *model.buffers()))):
        raise ValueError(
            "the model has lazy layers, which the example would set up: run it once first"
        )
    links = _run(model, sites, example, None)
    # Some models need other arguments in the other mode, such as targets in training.
    with suppress(Exception):
        other = _run(model, sites, example, not model.training)
        counted = {link.activation for link in links if link.inputs}
        for link in other:
            link.inputs = [] if link.activation in counted else link.inputs
        links += other
    return links


def _run(
    model: nn.Module, sites: dict[Slot, Site], example: Example, training: bool | None
) -> list[Link]:
    flow = Flow([each for each in model.parameters() if each.requires_grad])
    with ExitStack() as stack:
        # With every gradient on, the run shows all that any later training could save.
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        stack.enter_context(_same_random_streams())
        modules = {id(m): m for m in (*model.modules(), *(site.module for site in sites.values()))}
        for module in modules.values():
            stack.enter_context(sandboxed(module, _spare))
            _prepare(module, training)
        for parameter in model.parameters():
            if parameter.is_floating_point() and not parameter.requires_grad:
                stack.callback(parameter.requires_grad_, False)
                parameter.requires_grad_(True)
        for slot, site in sites.items():
            vars(slot.parent)[slot.attribute] = site.module  # where a function stood for it
        for site in set(sites.values()):
            flow.attach(site)

        args, kwargs = internals.map_tensors(_spare, example)
        with observing(flow.interceptor):
            result = model(*args, **kwargs)
        if unseen := flow.interceptor.blind_spots:
            raise RuntimeError(f"fuse could not see {unseen[0]}")
        links = flow.links()
        del result
        return links


def _prepare(module: nn.Module, training: bool | None) -> None:
    if training is not None:
        module.training = training
    if isinstance(module, nn.modules.batchnorm._BatchNorm):
        module.training = False  # the data flows the same way, and a batch of one will do
    if isinstance(module, (nn.Embedding, nn.EmbeddingBag)):
        module.max_norm = None  # it would rewrite the weights


def _spare(tensor: Tensor) -> Tensor:
    if isinstance(tensor, nn.Parameter):
        return tensor
    return (
        tensor.detach().clone().requires_grad_(tensor.requires_grad)
        if tensor.is_leaf
        else tensor.clone()
    )


@contextmanager
def _same_random_streams() -> Iterator[None]:
    gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(gpus):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
