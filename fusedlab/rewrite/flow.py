"""Follow each tensor around the activations and dropouts of a real run.

Every such module gets a copy of its input and hands out a copy of its output. Each value then has
a storage of its own, and whoever else reads or keeps that storage shows.
"""

import gc
import weakref
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, UntypedStorage, nn

from fusedlab.observe import internals
from fusedlab.observe.calls import Call, Observer
from fusedlab.observe.interceptor import Interceptor
from fusedlab.ops.activations import ACTIVATIONS
from fusedlab.ops.checks import DTYPES, write_refusal
from fusedlab.rewrite.candidates import Link, Site


@dataclass(eq=False)
class _Value:
    """One storage."""

    storage: "weakref.ref[UntypedStorage]"
    readers: list[Site | str] = field(default_factory=list)  # an op is named by a string
    is_kept: bool = False  # by a checkpoint or a saved-tensor hook
    is_written: bool = False
    is_saved: bool = False  # by a layer that is being trained
    made_by: Site | str | None = None
    made_as: int = 0  # the id of the tensor that its maker returned


@dataclass
class _Use:
    """One call of a site."""

    site: Site
    input: _Value | None
    readers_before: int = 0
    is_whole: bool = False  # the input is just what its maker returned
    may_be_written: bool = False
    like: Tensor | None = None
    on_cuda: bool = False
    output: _Value | None = None


class Flow(Observer):
    """Attach it to the sites, run the model, and ask for the links while the result is alive."""

    def __init__(self, trained: list[nn.Parameter]) -> None:
        self._trained = set(map(id, trained))
        self.interceptor = Interceptor(self)
        self._values: dict[int, _Value] = {}
        self._uses: list[_Use] = []
        self._running: list[_Use] = []

    def attach(self, site: Site) -> None:
        site.module.register_forward_pre_hook(partial(self._enter, site), prepend=True)
        site.module.register_forward_hook(self._leave)

    def before(self, call: Call) -> None:
        call.notes = [internals.version(tensor) for tensor in call.tensors]
        for tensor in call.tensors:
            if value := self._value(tensor):
                value.readers.append(call.name)

    def after(self, call: Call, result: Any) -> None:
        for tensor, version in zip(call.tensors, call.notes, strict=True):
            if internals.version(tensor) != version and (value := self._value(tensor)):
                value.is_written = True
        if call.name in ("linear", "conv1d", "conv2d", "conv3d") and len(call.tensors) > 1:
            x, weight = call.tensors[:2]
            is_copied = x.dtype != result.dtype or (call.name == "linear" and not x.is_contiguous())
            if id(weight) in self._trained and not is_copied and (value := self._value(x)):
                value.is_saved = True
        is_activation = call.name.rstrip("_") in ACTIVATIONS and isinstance(result, Tensor)
        if is_activation and not self._running and (value := self._value(result)):
            value.made_by, value.made_as = call.name, id(result)

    def kept(self, tensor: Tensor, holder: object) -> None:
        self.packed(tensor)

    def packed(self, tensor: Tensor) -> None:
        if value := self._value(tensor):
            value.is_kept = True

    def links(self) -> list[Link]:
        """One for each call of an activation, and one for each dropout that no activation fed."""
        gc.collect()
        links, fed = [], set()
        for use in self._uses:
            if not use.site.is_dropout:
                takers = [u for u in self._uses if u.site.is_dropout and u.input is use.output]
                takers = [taker for taker in takers if use.output and taker.is_whole]
                fed |= set(map(id, takers))
                links.append(_link(use, takers))
            elif id(use) not in fed:
                maker = use.input.made_by if use.input and use.is_whole else None
                reason = f"the activation is a functional call ({maker})"
                links.append(Link(None, use.site, reason if isinstance(maker, str) else None))
        return links

    def _enter(self, site: Site, module: nn.Module, args: tuple[Any, ...]) -> Any:
        use = _Use(site, None)
        self._uses.append(use)
        self._running.append(use)
        with internals.no_function_modes():
            if len(args) != 1 or not _is_fusable(args[0]):
                return None
            x = args[0]
            use.input = value = self._value(x)
            assert value
            value.readers.append(site)
            value.is_written |= getattr(module, "inplace", False)
            use.readers_before, use.is_whole = len(value.readers), value.made_as == id(x)
            use.may_be_written = x.requires_grad and write_refusal(x) is None
            use.like, use.on_cuda = torch.empty_like(x, device="meta"), x.is_cuda
            return x.clone()

    def _leave(self, module: nn.Module, args: Any, output: Any) -> Any:
        use = self._running.pop()
        with internals.no_function_modes():
            if use.input is None or not _is_fusable(output):
                return None
            output = output.clone()
            use.output = value = self._value(output)
            assert value
            value.made_by, value.made_as = use.site, id(output)
            return output

    def _value(self, tensor: Tensor) -> _Value | None:
        if (storage := internals.storage_of(tensor)) is None:
            return None
        value = self._values.get(key := internals.identity(storage))
        if value is None or value.storage() is None:
            value = self._values[key] = _Value(weakref.ref(storage))
        return value


def _link(use: _Use, takers: list[_Use]) -> Link:
    x, y = use.input, use.output
    if x is None or y is None:
        return Link(use.site, None)
    if not takers:
        is_dropped = any(isinstance(r, str) and r.startswith("dropout") for r in y.readers)
        return Link(use.site, None, "the dropout is a functional call" if is_dropped else None)
    dropout = takers[0]
    link = Link(
        use.site,
        dropout.site,
        inputs=[use.like] if use.like is not None else [],
        on_cuda=use.on_cuda,
    )
    others = [reader for reader in y.readers if reader is not dropout.site] or y.readers[1:]
    later = x.readers[use.readers_before :]
    if getattr(use.site.module, "inplace", False):
        others += later  # they read what the activation wrote
    if others:
        name = others[0].name if isinstance(others[0], Site) else others[0]
        link.obstacle = f"the activation's output has another reader ({name})"
    elif y.storage() is not None or y.is_kept:
        link.obstacle = "the activation's output has another reader: it is returned or kept"
    # The input of a site may be saved in the real run, though the copy hid that in this one.
    sites_before = any(
        isinstance(r, Site) for r in (x.made_by, *x.readers[: use.readers_before - 1])
    )
    is_needed = bool(later) or x.is_kept or x.storage() is not None or sites_before
    link.may_overwrite = use.may_be_written and not is_needed
    link.output_is_written = dropout.output is None or dropout.output.is_written
    link.output_is_saved = dropout.output is not None and dropout.output.is_saved
    return link


def _is_fusable(value: Any) -> bool:
    is_dense = isinstance(value, Tensor) and value.layout is torch.strided and not value.is_nested
    return is_dense and value.dtype in DTYPES and internals.storage_of(value) is not None
