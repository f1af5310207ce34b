"""What a CPU LSTM saves for backward. On fake tensors, PyTorch gives it a size of 0."""

from torch import Tensor

_PAGE, _CACHE_LINE, _FLOAT = 4096, 64, 4


def workspace_bytes(input: Tensor, output: Tensor) -> int:
    """oneDNN's workspace for one layer and direction. The tensors are (steps, batch, width)."""
    steps, batch, hidden = output.shape
    item, widest = input.element_size(), max(input.size(-1), hidden)
    rows, state_rows = steps * batch, 2 * (steps + 1) * batch
    areas = (
        rows * _padded(4 * hidden, item),  # the gates
        rows * _padded(hidden, item),
        *[state_rows * _padded(widest, item)] * 2,  # the states, by layer and by step
        state_rows * _padded(widest, _FLOAT),
        *[state_rows * hidden * _FLOAT] * 2,  # the cells
    )
    return sum(_round_up(area, _PAGE) for area in areas)


def _padded(width: int, item: int) -> int:
    """A row's bytes: whole cache lines, and never a multiple of 256 elements."""
    row = _round_up(width * item, _CACHE_LINE)
    return row + _CACHE_LINE * (row % (256 * item) == 0)


def _round_up(count: int, step: int) -> int:
    return -(-count // step) * step
