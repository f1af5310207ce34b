"""The bytes that each operator must read and write. Dispatch modes are a private API."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from fusedlab.observe.internals import naming_what_is_missing
from fusedlab.observe.objects import tensors_in

_FILLS = frozenset({"bernoulli_", "copy_", "fill_", "normal_", "random_", "uniform_", "zero_"})


def bytes_moved(fn: Callable[[], object]) -> list[tuple[str, int]]:
    """Run a function, and count the bytes that each of its operators reads and writes.

    Args:
        fn: A function of no arguments.

    Returns:
        Each operator's name and bytes, in order. Views move none, and are left out.

    Example:
        >>> import torch
        >>> from fusedlab import lab
        >>> lab.bytes_moved(torch.ones(256).exp)
        [('exp', 2048)]
    """
    with naming_what_is_missing():
        from torch.utils._python_dispatch import TorchDispatchMode
    operators = []

    class Traffic(TorchDispatchMode):
        @classmethod
        def _should_skip_dynamo(cls) -> bool:
            return False  # saves importing the compiler

        def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
            result = op(*args, **(kwargs or {}))
            name = op.name().removeprefix("aten::").partition(".")[0]
            if not op.is_view and "empty" not in name:
                # An in-place operator returns its operand, which so counts as read and as written.
                reads = name not in _FILLS and not name.endswith("_like")
                operands = (*args, *(kwargs or {}).values()) if reads else ()
                operators.append((name, sum(map(_size, tensors_in((*operands, result))))))
            return result

    with Traffic():
        fn()
    return operators


def _size(tensor: Tensor) -> int:
    return min(tensor.nbytes, tensor.untyped_storage().nbytes())  # an expanded tensor is small
