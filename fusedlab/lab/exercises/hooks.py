"""The checks of lessons 13 and 14, which build `measure` and `lean` from saved-tensor hooks."""

import itertools
import random
import weakref
from collections import Counter
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from numbers import Real
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.multiprocessing.reductions import StorageWeakRef

from fusedlab.draw.charts import bars
from fusedlab.lab.blocks import table
from fusedlab.lab.exercises.grading import Review, require, solved
from fusedlab.lab.exercises.rules import Layer, incoming_for, require_close, require_tensor
from fusedlab.lab.exercises.steps import Names, Step, checks_of
from fusedlab.memory.measure import measure

_SHAPE = (8, 16)


def list_the_saves(names: Names) -> None:
    x, weight = (torch.randn(_SHAPE, requires_grad=True) for _ in range(2))
    outputs = []

    def forward() -> None:
        outputs.append((x.exp() * weight + 1).sin())

    saved = names["saved_tensors"](forward)
    require(len(outputs) == 1, "Call `forward()` just once.")
    require(
        isinstance(saved, list) and all(map(torch.is_tensor, saved)), "Return a list of tensors."
    )
    hint = f"`(x.exp() * weight + 1).sin()` saves 4 times, and your list has {len(saved)}."
    require(len(saved) == 4, hint)
    require(not any(t.requires_grad for t in saved), "Put `t.detach()` in the list, and not `t`.")
    require(any(t.is_set_to(weight) for t in saved), "List the saved tensors, and no copies.")
    require_close(saved[0], x.exp(), "The first in the list is the first that was saved.")
    (right,) = torch.autograd.grad((x.exp() * weight + 1).sin().sum(), x)
    (got,) = torch.autograd.grad(outputs[0].sum(), x)
    require_close(got, right, "Backward is wrong. Unpack must return the tensor that pack got.")
    require(names["saved_tensors"](lambda: x + 1) == [], "Start a new list in each call.")


def count_storages(names: Names) -> None:
    a, b, weight = torch.zeros(4, 6), torch.zeros(4, 6), torch.zeros(5, 7)
    cases: list[tuple[list[Tensor], list[Tensor], int, str]] = [
        ([a], [], a.nbytes, "Count bytes, and not elements."),
        (
            [a, b],
            [],
            2 * a.nbytes,
            "Two storages count twice, even with the same shape and values.",
        ),
        ([a.bool(), b.double()], [], 9 * a.numel(), "Not every dtype has 4 bytes."),
        ([a, a.t()], [], a.nbytes, "A storage counts once, however many tensors read it."),
        ([a[1]], [], a.nbytes, "A view keeps its whole storage alive."),
        ([a[0], a[1]], [], a.nbytes, "Views with different offsets still share one storage."),
        ([a, weight.t()], [weight, b], a.nbytes, "Leave out each storage that a weight has."),
        (
            [a, weight[1]],
            [weight[2]],
            a.nbytes,
            "A saved tensor and a weight may start anywhere in a storage. Compare the storages.",
        ),
        ([], [], 0, "No tensors take no bytes."),
    ]
    for tensors, weights, right, hint in cases:
        got = names["storage_bytes"](tensors, weights)
        require(isinstance(got, Real), "Return a number of bytes.")
        require(got == right, f"You count {got} bytes where there are {right}. {hint}")


def small_measure(names: Names) -> Review:
    rows, x = [], torch.randn(64, 32)
    for activation in (nn.ReLU(), nn.GELU(), nn.Dropout()):
        model = nn.Sequential(nn.Linear(32, 48), activation, nn.Linear(48, 8))
        got, right = names["activation_bytes"](model, x), measure(model, x).saved_bytes
        name = type(activation).__name__
        require(isinstance(got, Real), "Return a number of bytes.")
        hint = "Pass all that `model(x)` saves, and a list of the model's parameters."
        require(got == right, f"With {name} you count {got} bytes, not {right}. {hint}")
        rows.append((name, got, names["still_allocated"](model, x), right))
    return solved("here are its bytes.", table(["net", "yours", "profiler", "measure"], rows))


def _allocations(chance: random.Random) -> list[int]:
    """Sizes that come and go in any order. A free is negative."""
    events: list[int] = []
    live: list[int] = []
    for _ in range(12):
        if live and chance.random() < 0.45:
            events.append(-live.pop(chance.randrange(len(live))))
        else:
            live.append(chance.choice((1, 2, 5)))
            events.append(live[-1])
    return events


def _agrees_on_allocations(answer: Any, right: Callable[[list[int]], int], hint: str) -> None:
    chance = random.Random(0)
    simple = [[4, -4, 4], [4, 2, -4, 1], [4, -4, 3], [2, 2, -2, 2, 2], []]
    for events in simple + [_allocations(chance) for _ in range(20)]:
        got = answer(list(events))
        require(isinstance(got, Real), "Return a number of bytes.")
        require(got == right(events), f"For {events} you give {got}, not {right(events)}. {hint}")


def the_peak(names: Names) -> None:
    hint = "Keep a running total, and remember its highest value."
    _agrees_on_allocations(names["max_allocated"], _highest_total, hint)


def _highest_total(events: list[int]) -> int:
    return max(itertools.accumulate(events, initial=0))


def the_cache(names: Names) -> None:
    def reserved(events: list[int]) -> int:  # each size has a peak of its own
        sizes = set(map(abs, events))
        return sum(_highest_total([e for e in events if abs(e) == size]) for size in sizes)

    hint = "A request takes one cached block of exactly its size out of the cache, or reserves one."
    _agrees_on_allocations(names["reserved"], reserved, hint)


def _raises(function: Callable[[], object]) -> bool:
    try:
        function()
    except NotImplementedError:
        raise
    except RuntimeError:
        return True
    return False


def _watch(tensor: Tensor) -> StorageWeakRef:
    return StorageWeakRef(tensor.untyped_storage())


def keep_and_check(names: Names) -> None:
    t = torch.randn(_SHAPE, requires_grad=True).clone().mul_(2)
    get, get_other = names["keep"](t), names["keep"](torch.ones(2))
    require(callable(get), "Return a function of no arguments.")
    require(not _raises(get), "A write before `keep` does no harm. Note the version that `t` has.")
    require(torch.is_tensor(get()) and get().is_set_to(t), "The function returns `t`, and no copy.")
    require(not get().requires_grad, "Keep `t.detach()`, and not `t`.")
    for _ in range(2):
        t[0].mul_(1)
        require(_raises(get), "After a write to `t`, the function must raise a RuntimeError.")
    require(not _raises(get_other), "A write to one tensor is no reason to refuse another.")
    original = weakref.ref(t)
    del t
    hint = "The function refers to `t`, so an output and its node would keep each other alive."
    require(original() is None, f"{hint} Detach `t` first, and use only the detached tensor.")


def a_recipe(names: Names) -> None:
    for function in (F.gelu, torch.sin):
        x = torch.randn(_SHAPE, requires_grad=True).clone()
        require_tensor(y := names["cheap"](function, x), _SHAPE)
        require_close(y, function(x), "Return `function(x)`.")
        recompute: Any = getattr(y, "recompute", None)
        require(callable(recompute), "Set `y.recompute` to a function of no arguments.")
        storage = _watch(y)
        del y
        require(storage.expired(), "`recompute` keeps `y` alive. It may use only `function` and x.")
        require_close(recompute(), function(x), "`recompute()` must give y's values.")
        require(not recompute().requires_grad, "Recompute from the detached x that `keep` gives.")
        x.mul_(2)
        require(_raises(recompute), "After a write to x, `recompute()` must raise. Use `keep(x)`.")


def drop_it(names: Names) -> Review:
    x, weight = (torch.randn(_SHAPE, requires_grad=True) for _ in range(2))

    def with_hooks(factor: int) -> tuple[Tensor, Tensor, StorageWeakRef]:
        with saved_tensors_hooks(pack, lambda get: get()):
            y = names["cheap"](F.gelu, x)
            z = (y if factor == 1 else y.mul_(factor)) * weight
            return z.sin().sum(), z, _watch(y)

    def pack(t: Tensor) -> object:
        require(callable(get := names["pack"](t)), "Return a function, and do not call it yet.")
        return get

    for factor in (1, 3):
        loss, _, storage = with_hooks(factor)
        require(
            factor != 1 or storage.expired(), "GELU's output is still alive. Return its recipe."
        )
        (right,) = torch.autograd.grad((F.gelu(x) * factor * weight).sin().sum(), weight)
        hint = "The gradient is wrong. After a write to y, its recipe no longer gives its values."
        require_close(torch.autograd.grad(loss, weight)[0], right, hint)
    loss, z, _ = with_hooks(1)
    z.mul_(2)
    require(_raises(loss.backward), "A write to a kept tensor goes unnoticed. Use `keep(t)`.")
    hooks = saved_tensors_hooks(pack, lambda get: get())
    held = {"stock": _mib_held(F.gelu), "yours": _mib_held(partial(names["cheap"], F.gelu), hooks)}
    return solved("the same gradient. Six blocks of GELU and Linear now hold:", bars(held, "MiB"))


def _mib_held(activation: Layer, hooks: AbstractContextManager[None] | None = None) -> float:
    layers, graphs = [nn.Linear(256, 256) for _ in range(6)], []

    def forward() -> None:
        x = torch.ones(256, 256, requires_grad=True)
        with hooks or nullcontext():
            for layer in layers:
                x = layer(activation(x))
        graphs.append(x.grad_fn)

    return measure(forward).over_time[-1].live_bytes / 2**20


def a_checkpoint(names: Names) -> None:
    weight, calls, storages = torch.randn(_SHAPE, requires_grad=True), Counter[str](), []

    def segment(x: Tensor) -> Tensor:
        calls["segment"] += 1
        inner = (x * weight).tanh()
        storages.append(_watch(inner))
        return (inner * weight).sin() + 1

    for requires_grad in (True, False):
        x, incoming = torch.randn(_SHAPE, requires_grad=requires_grad), incoming_for(_SHAPE)
        inputs = [x, weight] if requires_grad else [weight]
        right = torch.autograd.grad(segment(segment(x)), inputs, incoming)
        calls.clear()
        storages.clear()
        require_tensor(y := names["checkpointed"](segment, x), _SHAPE)
        y = names["checkpointed"](segment, y)
        require(calls["segment"] == 2, "Forward runs the function once. The rerun is unpack's job.")
        require(all(each.expired() for each in storages), "Forward must keep no saved tensor.")
        got = torch.autograd.grad(y, inputs, incoming, retain_graph=True)
        for yours, theirs in zip(got, right, strict=True):
            require_close(
                yours, theirs, "The gradient is wrong. Unpack the tensor with that number."
            )
        require(calls["segment"] == 4, "Run the function again just once, at the first unpack.")
        require(all(each.expired() for each in storages), "Let go of each tensor as you unpack it.")
    y = names["checkpointed"](segment, x)
    x.mul_(2)
    require(_raises(y.sum().backward), "After a write to x, backward must raise. Use `keep(x)`.")


_MEASURE = {
    "list the saves": Step("saved_tensors", list_the_saves),
    "count storages": Step("storage_bytes", count_storages),
    "a small measure": Step("activation_bytes", small_measure, given=["still_allocated"]),
}
_ALLOCATOR = {
    "the peak": Step("max_allocated", the_peak, is_used_later=False),
    "the cache": Step("reserved", the_cache),
}
_LEAN = {
    "keep and check": Step("keep", keep_and_check),
    "a recipe": Step("cheap", a_recipe),
    "drop it": Step("pack", drop_it, is_used_later=False),
    "a checkpoint": Step("checkpointed", a_checkpoint, given=["saved_by"]),
}
CHECKS = (
    checks_of(_MEASURE, ["saved_tensors_hooks"])
    | checks_of(_ALLOCATOR, [])
    | checks_of(_LEAN, ["saved_tensors_hooks"])
)
