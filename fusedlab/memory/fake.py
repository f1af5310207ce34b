"""Run on fake tensors, which have shapes and no values, and count their storages."""

import traceback
import weakref
from collections.abc import Callable, Iterator
from functools import partial
from types import FrameType
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch._subclasses import fake_tensor
from torch.utils._python_dispatch import (
    TorchDispatchMode,
    _disable_current_modes,
    _get_current_dispatch_mode_stack,
)

from fusedlab.memory.books import Books, Change, Stream
from fusedlab.memory.data import Usage
from fusedlab.memory.holdings import Holdings
from fusedlab.memory.leftovers import leaving_no_fakes
from fusedlab.memory.lstm import workspace_bytes
from fusedlab.memory.run import keeping_books, sum_up
from fusedlab.observe import internals
from fusedlab.observe.calls import Call, tensors_in
from fusedlab.observe.interrupts import holds_interrupts, interrupt_safe
from fusedlab.observe.patches import Patches
from fusedlab.observe.sandbox import Twins, sandbox

_NO_VALUES = (fake_tensor.DataDependentOutputException, fake_tensor.DynamicOutputShapeException)
_READ_VALUES = ("numpy", "__array__", "tolist", "data_ptr")
_RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu")


def run_fake(run: Callable[[], object], root: FrameType, like_cuda: bool) -> Usage:
    stream: Stream = []
    holdings = _FakeHoldings(root, Books(stream.append, internals.identity), like_cuda)
    with leaving_no_fakes(run), _faking(holdings, stream):
        _saying_why(run)
    return sum_up(holdings, stream, "cuda" if like_cuda else "fake tensors", estimated=True)


def _saying_why(run: Callable[[], object]) -> None:
    try:
        run()
    except RuntimeError as error:
        if "estimate" not in str(error):
            error.add_note(
                "fusedlab.estimate runs on fake tensors, on which PyTorch can do less. "
                "If this code runs by itself, use fusedlab.measure."
            )
        raise


@interrupt_safe
def _faking(holdings: Holdings, stream: Stream) -> Iterator[None]:
    mode = fake_tensor.FakeTensorMode(allow_non_fake_inputs=True, allow_fallback_kernels=False)

    def make_twin(tensor: Tensor) -> Tensor:
        twin = _fake_twin(mode, tensor)
        holdings.interceptor.tell(holdings.books.count_as_one, twin, tensor)
        return twin

    holdings.interceptor = twins = Twins(holdings, _is_real, make_twin)
    try:
        counter = _StorageCounter(holdings, stream)
        with sandbox(twins), _swaps, mode, counter, keeping_books(holdings):
            yield
    finally:  # its weak references to the real tensors would break `torch.utils.swap_tensors`
        mode.fake_tensor_converter = fake_tensor.FakeTensorConverter()


def _is_real(tensor: Tensor) -> bool:
    return not isinstance(tensor, fake_tensor.FakeTensor)


def _swap_fakes(original: Callable[..., None], one: Tensor, other: Tensor) -> None:
    """`module.half()` swaps fake weights, which PyTorch refuses as it refers to each weakly."""
    if not any(isinstance(each, _StorageCounter) for each in _get_current_dispatch_mode_stack()):
        original(one, other)  # on another thread
    elif _is_real(one) or _is_real(other):
        raise RuntimeError(
            "`swap_tensors` would change a real tensor for good, which estimate never does. "
            "Convert or load the model first."
        )
    else:
        one.__dict__, other.__dict__ = other.__dict__, one.__dict__
        torch._C._swap_tensor_impl(one, other)


_swaps = Patches([("torch.utils", "swap_tensors", _swap_fakes, None)])


def _fake_twin(mode: fake_tensor.FakeTensorMode, tensor: Tensor) -> Tensor:
    convert = partial(mode.fake_tensor_converter.from_real_tensor, mode)
    with _disable_current_modes():
        if not tensor.is_leaf:  # its history is real, so backward has to end here
            return convert(tensor.detach()).requires_grad_().clone()
        if tensor.dim() == 0 and not tensor.requires_grad and not tensor.is_meta:
            return convert(tensor.clone(), make_constant=True)  # an optimizer reads its step count
        return convert(tensor)


class _FakeHoldings(Holdings):
    def __init__(self, root: FrameType, books: Books, like_cuda: bool) -> None:
        super().__init__(root, books)
        self._like_cuda = like_cuda

    def before(self, call: Call) -> None:
        super().before(call)
        if call.name in _RECURRENT and (self._like_cuda or call.tensors[0].is_cuda):
            self.books.cannot_count(
                "what cuDNN keeps for a recurrent layer, which only a GPU can tell"
            )
        elif call.name.startswith("conv"):
            self.books.cannot_count("the scratch memory of convolutions")
        elif call.name == "scaled_dot_product_attention" and _is_masked_by_transformers(call):
            self.books.cannot_count(
                "what transformers saves by dropping a needless attention mask, which it does "
                "only for real tensors, so this may be too high"
            )
        if _moves_to_missing_cuda(call):
            call.func = _refuse_cuda
        elif call.name in _READ_VALUES:
            call.func = partial(_refuse_values, call.name)
        elif self._like_cuda and call.func is nn.functional.dropout:
            call.func = _dropout_as_on_cuda
        elif call.kind == "op":
            call.func = partial(_or_refuse_values, call.name, call.func)


class _StorageCounter(TorchDispatchMode):
    """Misses what a kernel allocates for itself, which is why the result is an estimate."""

    def __init__(self, holdings: Holdings, stream: Stream) -> None:
        super().__init__()
        self._holdings, self._stream = holdings, stream
        self._live: dict[int, weakref.ref[Any]] = {}

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # saves importing the compiler, which takes longer than the estimate

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with internals.no_function_modes():  # in backward they would see how a fake is made
            return self._run(func, args, kwargs or {})

    def _run(self, func: Any, args: Any, kwargs: Any) -> Any:
        result = func(*args, **kwargs)
        if func is torch.ops.aten.mkldnn_rnn_layer.default and torch.is_grad_enabled():
            result = (*result[:3], result[3].new_empty(workspace_bytes(args[0], result[0])))
            self._holdings.books.cannot_count(
                "the scratch memory of an LSTM, which can be several times its weights"
            )
        if outputs := tensors_in(result):
            inputs = map(internals.storage_of, tensors_in((args, kwargs)))
            old = {internals.identity(storage) for storage in inputs if storage is not None}
            for output in outputs:
                self._count(output, old)
        return result

    def _count(self, tensor: Tensor, old: set[int]) -> None:
        storage = internals.storage_of(tensor)
        if storage is None or (key := internals.identity(storage)) in old or key in self._live:
            return
        self._live[key] = weakref.ref(storage, partial(self._free, key, storage.nbytes()))
        self._change(key, storage.nbytes())

    @holds_interrupts
    def _free(self, key: int, size: int, _: object) -> None:
        del self._live[key]
        self._change(key, -size)

    def _change(self, address: int, size: int) -> None:
        if size and self._holdings.books.is_open:
            self._stream.append(Change(address, size, self._holdings.backward_depth > 0))


def _dropout_as_on_cuda(
    input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Tensor:
    """On CUDA, out-of-place dropout saves a bool mask. On the CPU it saves noise like its input."""
    if training and not inplace and 0 < p < 1:
        return torch.native_dropout(input, p, True)[0]
    return nn.functional.dropout(input, p, training, inplace)


def _is_masked_by_transformers(call: Call) -> bool:
    callers = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(None))
    has_mask = len(call.tensors) > 3
    return has_mask and any(name.startswith("transformers.") for name in callers)


def _moves_to_missing_cuda(call: Call) -> bool:
    values = (call.name, *call.args, *call.kwargs.values())
    devices = (str(value) for value in values if isinstance(value, (str, torch.device)))
    return any(name.startswith("cuda") for name in devices) and not torch.cuda.is_available()


def _refuse_cuda(*args: Any, **kwargs: Any) -> NoReturn:
    # Autograd would abort the process on a fake CUDA tensor.
    raise RuntimeError(
        "this machine has no CUDA, so estimate cannot put tensors there. "
        "Leave them on the CPU and call fusedlab.estimate_for_cuda."
    )


def _or_refuse_values(name: str, func: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    try:
        return func(*args, **kwargs)
    except _NO_VALUES:
        _refuse_values(name)
    except fake_tensor.UnsupportedOperatorException:
        raise RuntimeError(
            f"PyTorch cannot run `{name}` on fake tensors, which estimate needs. "
            "Leave that step out, or use fusedlab.measure."
        ) from None


def _refuse_values(name: str, /, *args: Any, **kwargs: Any) -> NoReturn:
    raise RuntimeError(
        f"`{name}` needs real values, and estimate runs on fake tensors, which have only shapes. "
        "Leave that step out, or use fusedlab.measure."
    ) from None
