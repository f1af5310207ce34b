"""The suites for the fused ops: forward plus backward, against stock PyTorch."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedlab.bench.compiler import compile_obstacle, compiled
from fusedlab.bench.result import SuiteResult
from fusedlab.bench.timing import Layer, interleaved, time_layers
from fusedlab.draw.tables import Cell
from fusedlab.functional import act_dropout
from fusedlab.nn import HalfReLU
from fusedlab.ops.activations import ACTIVATIONS
from fusedlab.ops.spec import DTYPES, make_spec

P = 0.1


def relu(device: str, seconds: float) -> SuiteResult:
    dtype, powers = (torch.float32, (12, 16, 20, 22, 24))
    if device == "cuda":
        dtype, powers = (torch.bfloat16, (12, 20, 24, 26, 28))
    rows: list[tuple[Cell, ...]] = []
    for power in powers:
        layers = _variants("relu", device, with_compile=True)
        layers["leaky"] = _variants("leaky_relu", device)["fused"]
        times = time_layers(layers, (2**power,), dtype, device, seconds)
        fused, by_compiler = times["fused"], times.get("torch.compile")
        ratios = (times["eager"] / fused, by_compiler and by_compiler / fused)
        # Two reads, two writes and twice one bit, against a copy's one read and one write.
        copies = 2 + 1 / (8 * dtype.itemsize)
        share = 100 * copies * _copy_time(2**power, dtype, device, seconds / 4) / fused
        floor = times["floor"]
        rows.append(
            (f"2^{power}", fused * 1e6, *ratios, fused / floor, share, times["leaky"] / floor)
        )
    columns = ("elements", "fused µs", "eager ÷ fused", "torch.compile ÷ fused", "fused ÷ floor")
    more = ("% of copy bandwidth", "leaky ReLU ÷ floor")
    return SuiteResult(f"ReLU + dropout, {_name(dtype)}", (*columns, *more), tuple(rows))


def family(device: str, seconds: float) -> SuiteResult:
    power = 26 if device == "cuda" else 22
    rows: list[tuple[Cell, ...]] = []
    for activation in ACTIVATIONS:
        layers = _variants(activation, device)
        del layers["floor"]
        times = [time_layers(layers, (2**power,), dtype, device, seconds / 4) for dtype in DTYPES]
        rows.append((activation, *(pair["eager"] / pair["fused"] for pair in times)))
    title = f"Every activation at 2^{power} elements, eager ÷ fused"
    return SuiteResult(title, ("activation", *map(_name, DTYPES)), tuple(rows))


def channels(device: str, seconds: float) -> SuiteResult:
    shape = (128, 256, 32, 32) if device == "cuda" else (128, 256, 8, 8)
    half = shape[1] // 2

    def clone_then_write(x: Tensor) -> Tensor:
        x = x.clone()
        x[:, :half].relu_()
        return x

    def write_slice(x: Tensor) -> Tensor:
        x[:, :half].relu_()
        return x

    comparisons: dict[str, dict[str, Layer]] = {
        "channelwise ReLU + dropout": {
            "fused": lambda x: act_dropout(x, "relu", P, inplace=True, channelwise=True),
            "relu_, dropout2d": lambda x: F.dropout2d(x.relu_(), P),
            "dropout2d in place, relu_": lambda x: F.dropout2d(x, P, inplace=True).relu_(),
        },
        "HalfReLU": {
            "fused": HalfReLU(inplace=True),
            "cat": lambda x: torch.cat([x[:, :half].relu(), x[:, half:]], dim=1),
            "clone, relu_ on the slice": clone_then_write,
            "relu_ on the slice": write_slice,
        },
    }
    rows = []
    for name, layers in comparisons.items():
        times = time_layers(layers, shape, torch.float32, device, seconds)
        fused = times.pop("fused")
        best = min(times, key=times.__getitem__)
        rows.append((name, fused * 1e6, best, times[best] / fused))
    columns = ("layer", "fused µs", "best stock form", "stock ÷ fused")
    return SuiteResult(
        f"Channels of a {'×'.join(map(str, shape))} float32 tensor", columns, tuple(rows)
    )


def _variants(activation: str, device: str, with_compile: bool = False) -> dict[str, Layer]:
    """The fused op and stock forms. The floor is the least that any elementwise layer can do."""
    spec = make_spec(activation, P)
    inplace = spec.rule.saves != "input"  # for the others, in place only adds a copy
    stock = spec.stock_activation
    stock_inplace = inplace and activation not in ("relu6", "hardtanh")  # these would copy
    layers: dict[str, Layer] = {
        "fused": lambda x: act_dropout(x, activation, P, inplace=inplace),
        "eager": lambda x: F.dropout(stock(x, stock_inplace), P),
        "floor": lambda x: x.mul_(1.1),
    }
    if with_compile and compile_obstacle(device) is None:
        layers["torch.compile"] = compiled(lambda x: F.dropout(stock(x), P))
    return layers


def _copy_time(count: int, dtype: torch.dtype, device: str, seconds: float) -> float:
    source, target = (torch.ones(count, dtype=dtype, device=device) for _ in range(2))
    steps = {"copy": lambda: target.copy_(source)}
    return interleaved(steps, seconds=seconds, device=device)["copy"]


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
