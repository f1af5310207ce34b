"""The private PyTorch APIs that observing needs. `patches` holds the ones that are wrapped."""

import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import cache
from operator import attrgetter
from typing import Any, TypeVar

import torch
from torch import Tensor, UntypedStorage, nn
from torch.autograd import forward_ad

from fusedlab.ops.internals import base_of as base_of

Node = Any  # torch.autograd.graph.Node describes too little of the real classes
F = TypeVar("F", bound=Callable[..., Any])
_C: Any = torch._C
_SLOT_PREFIX = "_raw_saved_"
MODULE_CALL = getattr(nn.Module, "_call_impl", nn.Module.__call__).__code__


@contextmanager
def naming_what_is_missing() -> Iterator[None]:
    """Turn the error for a private name that PyTorch has dropped into one that says so."""
    try:
        yield
    except (AttributeError, ImportError) as error:
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
        *_, asker = (frame for frame in frames if frame.f_code.co_name != "__getattr__")
        is_ours = asker.f_globals.get("__name__", "").startswith("fusedlab.")
        if not (is_ours and (error.name or "").startswith(("_", "torch"))):
            raise
        raise RuntimeError(
            f"this tool of fusedlab needs a private name that PyTorch {torch.__version__} lacks "
            f"({error}). Upgrade fusedlab, or install an older PyTorch."
        ) from error


def shows_saved_tensors() -> bool:
    """Whether this PyTorch lets us read what a node saved. If not, nodes would just look empty."""
    return bool(_slots(_C._functions.ReluBackward0))


def raw_saves(node: Node) -> Iterator[tuple[str, Any]]:
    """What a node saved, by name and with no version check. A hook may have packed it."""
    node_type: type = type(node)
    for attribute, slot in _slots(node_type):
        try:
            raw = getattr(node, attribute)  # never keep this: it dangles once the node has died
        except RuntimeError:  # backward has freed it
            continue
        if isinstance(raw, tuple):
            held = [(f"{slot}[{at}]", item.data) for at, item in enumerate(raw)]
        else:
            held = [(slot, raw.data)]
        yield from ((name, data) for name, data in held if data is not None)


@cache
def _slots(node_type: type) -> tuple[tuple[str, str], ...]:
    names = (name for name in dir(node_type) if name.startswith(_SLOT_PREFIX))
    return tuple((name, name.removeprefix(_SLOT_PREFIX)) for name in names)


def was_packed(node: Node, slot: str) -> bool:
    """Whether a hook made what the slot holds. PyTorch then checks no version."""
    raw = getattr(node, _SLOT_PREFIX + slot.partition("[")[0], ())
    return any(each.unpack_hook for each in (raw[:1] if isinstance(raw, tuple) else [raw]))


def unpack(node: Node, slot: str) -> object:
    """What the slot holds, after the checks that backward makes. None for an attribute of ctx."""
    name = slot.partition("[")[0]
    return getattr(node, "saved_tensors" if name == "tensors" else f"_saved_{name}", None)


def is_wrapped_number(tensor: Tensor) -> bool:
    """Whether this is a Python number that PyTorch has wrapped, such as the 2 of `x * 2`.

    Such a tensor gives way to any other in type promotion.
    """
    narrower = {torch.float64: torch.float32, torch.int64: torch.int32}.get(tensor.dtype)
    if tensor.dim() or narrower is None:
        return not tensor.dim() and tensor.dtype in (torch.bool, torch.complex128)
    return torch.result_type(tensor, torch.empty((), dtype=narrower, device="cpu")) == narrower


def stale_checkpoint_entry(error: BaseException) -> tuple[Tensor, int] | None:
    """The tensor and version that a selective checkpoint kept, if this is its version error."""
    if "selective activation checkpoint has been mutated" not in str(error):
        return None
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    entry = frame.f_locals["self"]
    return entry.val, entry.version


def own_tensors(module: nn.Module) -> list[tuple[str, Tensor | None]]:
    """A module's own parameters and buffers by name, much faster than `named_parameters`."""
    return [*module._parameters.items(), *module._buffers.items()]


def hooks_of(tensor: Any) -> dict[int, Callable[..., Any]]:
    return tensor._backward_hooks


def ran_in_training(node: Node) -> bool:
    """Whether the node's op ran in training mode.

    The nodes of a second derivative call that flag `train`, or exist only in training.
    """
    if node.name() in ("CudnnBatchNormBackwardBackward0", "MiopenBatchNormBackwardBackward0"):
        return True
    return getattr(node, "_saved_training", False) or getattr(node, "_saved_train", False)


def drops_nothing(node: Node) -> bool:
    """Whether this is the node of an attention kernel with no dropout."""
    return getattr(node, "_saved_dropout_p", None) == 0


def running_node() -> Node | None:
    return _C._current_autograd_node()


def next_node_number() -> int:
    """The number that this thread's next node will get. Each thread counts its own nodes."""
    return _C._autograd._get_sequence_nr()


def node_number(node: Node) -> int:
    return node._sequence_nr()


def version(tensor: Tensor) -> int | None:
    while _C._functorch.is_batchedtensor(tensor):  # under vmap, only the whole batch counts
        tensor = _C._functorch.get_unwrapped(tensor)
    return None if tensor.is_inference() else tensor._version


# A quicker `version`, for a tensor that autograd can save.
plain_version: Callable[[Tensor], int] = attrgetter("_version")


def counter_of(tensor: Tensor) -> Tensor | None:
    """An empty tensor that shares the version counter, and so keeps no memory alive."""
    if not has_values(tensor) or tensor.is_inference():
        return None
    with outside_transforms():
        return plain_counter_of(tensor)


def plain_counter_of(tensor: Tensor) -> Tensor:
    counter = tensor.detach()
    counter.data = _empty(tensor.dtype, tensor.device)
    return counter


@cache
def _empty(dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.empty(0, dtype=dtype, device=device)


def is_guarded_view(tensor: Tensor) -> bool:
    """Whether this is a view whose history autograd cannot rebuild after a write."""
    return tensor._is_view() and _C._autograd._get_creation_meta(tensor).name != "DEFAULT"


def layers_of(tensor: Tensor) -> list[Tensor]:
    """The tensor, and what it wraps under each transform of `torch.func`."""
    layers = [tensor]
    while is_wrapped(layers[-1]):
        layers.append(_C._functorch.get_unwrapped(layers[-1]))
    return layers


def storage_of(tensor: Tensor) -> UntypedStorage | None:
    """The tensor's storage, under any `torch.func` wrappers. None for a sparse tensor."""
    try:
        return (layers_of(tensor)[-1] if is_wrapped(tensor) else tensor).untyped_storage()
    except RuntimeError:
        return None


def is_wrapped(tensor: Tensor) -> bool:
    """Whether this is a wrapper made by `torch.func`, which only works inside its transform."""
    return _C._functorch.is_functorch_wrapped_tensor(tensor)


def no_transforms() -> AbstractContextManager[Any]:
    return torch._functorch.pyfunctorch.temporarily_clear_interpreter_stack()


def address_of(tensor: Tensor) -> int:
    """The address of the tensor's storage. Unlike `data_ptr`, it is no request to write."""
    return _C._data_address(layers_of(tensor)[-1])


def identity(held: UntypedStorage | Tensor) -> int:
    return held._cdata


def has_values(tensor: Tensor) -> bool:
    """Whether the tensor is plain strided memory that we can read."""
    return (
        type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__
        and tensor.layout is torch.strided
        and not (tensor.is_meta or tensor.is_nested or tensor.is_quantized)
        and not is_wrapped(tensor)
        and _C._has_storage(tensor)
        and not tensor._is_zerotensor()
    )


def in_forward_mode() -> bool:
    return forward_ad._current_level >= 0


def tangent_of(tensor: Tensor) -> Tensor | None:
    if not in_forward_mode() or _C._are_functorch_transforms_active():
        return None
    return forward_ad.unpack_dual(tensor).tangent


def saved_tensor_hooks() -> tuple[Callable[..., Any], Callable[..., Any]] | None:
    return _C._autograd._top_saved_tensors_default_hooks(False)


def has_saved_tensor_hooks() -> bool:
    return saved_tensor_hooks() is not None


def allows_saved_tensor_hooks() -> bool:
    """Whether saved-tensor hooks may be pushed now. `torch.func` forbids them."""
    return _C._autograd._saved_tensors_hooks_is_enabled()


def mode_stack() -> list[Any]:
    """This thread's function modes that would see a call now, outermost first."""
    return _function_modes() if _C._is_torch_function_mode_enabled() else []


def _function_modes() -> list[Any]:
    return [_C._get_function_stack_at(at) for at in range(_C._len_torch_function_stack())]


def has_modes_other_than(kinds: tuple[type, ...]) -> bool:
    """Whether this thread has a function mode of another kind, even a disabled one.

    The mode of a default device does not count.
    """
    if not _C._len_torch_function_stack():
        return False
    from torch.utils._device import DeviceContext

    return not all(isinstance(mode, (*kinds, DeviceContext)) for mode in _function_modes())


def swap_mode_stack(change: Callable[[list[Any]], list[Any]]) -> list[Any]:
    """Replace this thread's function modes, and return the old ones."""
    old = [_C._pop_torch_function_stack() for _ in range(_C._len_torch_function_stack())][::-1]
    for mode in change(old):
        _C._push_on_torch_function_stack(mode)
    return old


def no_function_modes() -> AbstractContextManager[None]:
    return _C.DisableTorchFunction()


def outside_transforms() -> AbstractContextManager[None]:
    """Switch `torch.func` off for a block, or each op in it would wrap its result."""
    return _C._DisableFuncTorch()


def no_dispatch_modes() -> AbstractContextManager[None]:
    return _C._DisableTorchDispatch()


def never_compiled(*, nor_callees: bool) -> Callable[[F], F]:
    """Keep torch.compile off a function's frames, without importing the compiler."""

    def mark(function: F) -> F:
        with suppress(AttributeError):  # then only compiled programs are affected
            frames = _C._dynamo.eval_frame
            action = frames._FrameAction
            callees = action.SKIP if nor_callees else action.DEFAULT
            strategy = frames._FrameExecStrategy(action.SKIP, callees)
            frames.set_code_exec_strategy(function.__code__, strategy)
        return function

    return mark


def push_saved_tensor_hooks(pack: Callable[..., Any], unpack: Callable[..., Any]) -> None:
    _C._autograd._push_saved_tensors_default_hooks(pack, unpack)


def in_place_of(pack: Callable[..., Any], wrapper: F) -> F:
    """Return the wrapper of a pack hook, with the hook's attributes if it is a checkpoint's.

    From PyTorch 2.16 on, a checkpoint tells its own pack hook from the user's by those.
    """
    if getattr(pack, "_checkpoint_internal", False):
        wrapper.__dict__ = pack.__dict__
    return wrapper


def is_compiled_graph(function: type) -> bool:
    return hasattr(function, "_aot_id")


def pop_saved_tensor_hooks() -> None:
    _C._autograd._pop_saved_tensors_default_hooks()


def map_tensors(function: Callable[[Tensor], Tensor], nest: Any) -> Any:
    return torch.utils._pytree.tree_map_only(Tensor, function, nest)


def thread_state_restorer() -> Callable[[], None]:
    """A function that puts this thread's modes, hooks and grad mode back as they are now."""
    top_hooks = _C._autograd._top_saved_tensors_default_hooks
    modes, hooks = _function_modes(), top_hooks(True)
    depth, records = _C._len_torch_dispatch_stack(), torch.is_grad_enabled()

    def restore() -> None:
        while _C._len_torch_dispatch_stack() > depth:
            _C._pop_torch_dispatch_stack(None)
        while top_hooks(True) not in (hooks, None):
            _C._autograd._pop_saved_tensors_default_hooks()
        swap_mode_stack(lambda _: modes)
        torch.set_grad_enabled(records)

    return restore


def forget_compiled_kernels() -> None:
    """Empty Inductor's caches in memory, where it keeps failed builds too. Those on disk stay."""
    if inductor := sys.modules.get("torch._inductor.utils"):
        inductor.clear_caches()


def never_traced(function: F) -> F:
    """Make compiled code break its graph at a call of this function, with no warning."""
    vars(function)["_torchdynamo_disable"] = True
    return function


def checkpoint_writer() -> Callable[..., Any]:
    """The call with which `torch.save` opens its file, in C++."""
    return torch.serialization._open_zipfile_writer
