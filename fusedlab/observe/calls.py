"""What an observer is told about, and the methods through which it is told."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum
from functools import lru_cache
from typing import Any, Literal

from torch import Tensor

from fusedlab.observe.internals import Node

# These neither read nor write values, and they are most of the calls that a program makes.
_METADATA = frozenset(
    {"size", "dim", "numel", "stride", "element_size", "storage_offset", "__len__", "__hash__"}
    | {"is_contiguous", "is_floating_point", "is_complex", "requires_grad_", "_set_grad_enabled"}
    | {"_record_function_enter_new", "_record_function_exit", "_RecordFunction"}
)
_TENSOR_PROPERTIES = frozenset({"data", "grad", "T", "mT", "H", "mH", "real", "imag"})


class Op(StrEnum):
    """The operations that need care. Any other goes by its name in PyTorch."""

    BACKWARD = "backward"
    BROADCAST = "broadcast_buffers"
    DATA = ".data"
    DETACH = "detach_"
    GRAD = ".grad"
    REGISTER_HOOK = "register_hook"
    SET_DATA = ".data ="
    SET_GRAD = ".grad ="
    SET_ITEM = "__setitem__"
    RESET = "version reset"
    OUTSIDE = "a write from outside PyTorch"
    UNSEEN = "unseen write"


CallKind = Literal["op", "opaque", "function", "backward"]
COMPILED = "CompiledFunction"  # what a compiled region is to autograd


@dataclass(slots=True)
class Call:
    """One call into PyTorch.

    Inner calls are seen too in a custom "function" and in a "backward". An "op" touches only its
    arguments, while "opaque" code, such as TorchScript, may touch any tensor.
    """

    name: str
    kind: CallKind
    func: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    tensors: list[Tensor]
    notes: Any = None  # what the observer wants to remember from `before` to `after`

    @property
    def is_compiled(self) -> bool:
        return self.name.startswith(COMPILED)


class Observer:
    """Override what you need. Methods run one at a time, hidden from every mode."""

    needs_plain_saves = False  # if so, `lean` leaves each saved tensor in its node

    def before(self, call: Call) -> None:
        """The call is about to run."""

    def after(self, call: Call, result: Any) -> None:
        """The call has returned."""

    def failed(self, call: Call, error: BaseException) -> None:
        """The call has raised."""

    def marked_dirty(self, ctx: Node) -> None:
        """A custom Function declares a write."""

    def unseen_function(self, ctx: Node) -> None:
        """A custom Function is about to run, with no `before` and no `after`."""

    def unseen_backward(self) -> None:
        """A thread that is older than this observer runs a backward pass."""

    def kept(self, tensor: Tensor, holder: object) -> None:
        """A checkpoint keeps its input, with a version check, for as long as `holder` lives."""

    def packed(self, tensor: Tensor) -> Any:
        """A saved-tensor hook takes the tensor. The result comes back to `unpacked`."""

    def stowed(self, token: Any, content: object) -> None:
        """The hook has made this of the tensor."""

    def unpacked(self, token: Any, tensor: Tensor) -> None:
        """A saved-tensor hook hands this tensor to backward."""


def tensors_in(value: Any, depth: int = 3) -> list[Tensor]:
    """The tensors in a value, through tuples, lists and dicts."""
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, dict):
        value = list(value.values())
    found: list[Tensor] = []
    if depth and isinstance(value, (tuple, list)):
        for item in value:
            if isinstance(item, Tensor):
                found.append(item)
            elif isinstance(item, (tuple, list, dict)):
                found += tensors_in(item, depth - 1)
    return found


@lru_cache(maxsize=4096)
def op_name(func: Callable[..., Any]) -> str | None:
    """Such as "relu_", ".data" or ".data =". None if the call only looks at metadata."""
    name = getattr(func, "__name__", type(func).__name__)
    if name in ("__get__", "__set__", "__delete__"):
        attribute = getattr(func.__self__, "__name__", "")  # type: ignore[attr-defined]
        if attribute not in _TENSOR_PROPERTIES:
            return None
        return f".{attribute}" if name == "__get__" else f".{attribute} ="
    name = name.partition(".")[0]  # torch.ops names the overload too
    return None if name in _METADATA else name
