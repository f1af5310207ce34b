"""Stand-ins for the entry points that a function mode never sees. Each takes the original."""

import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import chain
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn

from fusedlab.observe import internals
from fusedlab.observe.calls import Call, CallKind, Op, tensors_in
from fusedlab.observe.interceptor import (
    Economiser,
    Interceptor,
    at_work,
    strangers,
    waiting,
    watching,
)
from fusedlab.observe.internals import never_compiled

Original = Callable[..., Any]


@dataclass(slots=True)
class Packed:
    """What the user's hook made of a tensor, with each observer's token beside it."""

    content: Any
    tokens: dict[Interceptor, Any]


@never_compiled(nor_callees=False)
def _observed(
    watchers: list[Interceptor], name: str, kind: CallKind, func: Original, args: Any, kwargs: Any
) -> Any:
    if not watchers:
        return func(*args, **kwargs)

    @never_compiled(nor_callees=False)
    def inner(*args: Any, **kwargs: Any) -> Any:
        return _observed(watchers[1:], name, kind, func, args, kwargs)

    tensors = tensors_in((*args, *kwargs.values()))
    return watchers[0].run(Call(name, kind, inner, args, kwargs, tensors))


def run_backward(original: Original, *args: Any, **kwargs: Any) -> Any:
    """Put the modes back, so that hooks, custom backwards and recomputation are seen."""
    returning, waiting.interceptors = waiting.interceptors, ()
    old = internals.swap_mode_stack(lambda modes: [*modes, *returning])
    try:
        if not (watchers := watching()):
            for interceptor in strangers():
                interceptor.tell(interceptor.observer.unseen_backward)
        return _observed(watchers, Op.BACKWARD, "backward", original, args, kwargs)
    finally:
        internals.swap_mode_stack(lambda _: old)
        waiting.interceptors = returning


@never_compiled(nor_callees=False)
def apply_function(original: Any, cls: type, *args: Any, **kwargs: Any) -> Any:
    apply = original.__get__(None, cls)
    # From PyTorch 2.16 on, a compiled graph runs with all modes off the stack.
    watchers = watching() or (at_work() if internals.is_compiled_graph(cls) else [])
    return _observed(watchers, f"{cls.__name__}.apply", "function", apply, args, kwargs)


@never_compiled(nor_callees=True)
def make_ctx(original: Original, ctx: Any, *args: Any) -> None:
    """A name that was bound to the C `apply` before the recording gets past `apply_function`."""
    original(ctx, *args)
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_code.co_name in ("stand_in", "_fn"):  # ours, and the compiler's
        frame = frame.f_back
    if frame is None or frame.f_globals is not globals():
        for interceptor in watching():
            interceptor.tell(interceptor.observer.unseen_function, ctx)


@never_compiled(nor_callees=True)
def mark_dirty(original: Original, ctx: Any, *tensors: Tensor) -> None:
    for interceptor in watching():
        interceptor.tell(interceptor.observer.marked_dirty, ctx)
    original(ctx, *tensors)


@never_compiled(nor_callees=True)
def keep_checkpoint_input(original: Original, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    holder = original(tensor, *args, **kwargs)
    for interceptor in watching():
        interceptor.tell(interceptor.observer.kept, tensor, holder)
    return holder


@never_compiled(nor_callees=True)
def push_hooks(original: Original, pack: Original, unpack: Original) -> None:
    interceptors = watching()
    if not interceptors or isinstance(pack, torch.fx.GraphModule):  # the compiler inlines those
        return original(pack, unpack)

    @never_compiled(nor_callees=False)
    def observed_pack(tensor: Tensor) -> Packed:
        tokens = {each: each.tell(each.observer.packed, tensor) for each in interceptors}
        content = pack(tensor)
        for interceptor, token in tokens.items():
            if token is not None:
                interceptor.tell(interceptor.observer.stowed, token, content)
        return Packed(content, tokens)

    @never_compiled(nor_callees=False)
    def observed_unpack(packed: Packed) -> Tensor:
        tensor = unpack(packed.content)
        for interceptor, token in packed.tokens.items():
            if token is not None and isinstance(tensor, Tensor):
                interceptor.tell(interceptor.observer.unpacked, token, tensor)
        return tensor

    return original(internals.in_place_of(pack, observed_pack), observed_unpack)


def start_thread(original: Original, thread: threading.Thread) -> None:
    """A mode belongs to one thread, so a new thread gets the modes of the one that starts it."""
    if interceptors := watching():
        run = thread.run

        def observed_run() -> None:
            del thread.run
            internals.swap_mode_stack(lambda _: list(interceptors))
            try:
                run()
            finally:
                internals.swap_mode_stack(lambda _: [])

        thread.run = observed_run  # type: ignore[method-assign]
        for interceptor in interceptors:
            interceptor.threads.add(thread)
            interceptor.threads_started += 1
    original(thread)


@never_compiled(nor_callees=False)
def as_one_op(name: str, original: Original, *args: Any, **kwargs: Any) -> Any:
    interceptors = watching()
    old = internals.swap_mode_stack(lambda modes: [m for m in modes if m not in interceptors])
    try:
        return _observed(interceptors, name, "opaque", original, args, kwargs)
    finally:
        internals.swap_mode_stack(lambda _: old)


@never_compiled(nor_callees=False)
def keep_fast_path(original: Original, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """Attention layers leave their fast path for evaluation if they find any mode at work."""
    operands = chain(tensors_in(args[:1]), module.parameters())
    if module.training or (torch.is_grad_enabled() and any(t.requires_grad for t in operands)):
        return original(module, *args, **kwargs)
    old = internals.swap_mode_stack(lambda ms: [m for m in ms if not isinstance(m, Economiser)])
    try:
        return as_one_op(type(module).__name__, partial(original, module), *args, **kwargs)
    finally:
        internals.swap_mode_stack(lambda _: old)
