"""What `explain` and `find_leaks` cost."""

import time
from collections.abc import Callable
from functools import partial
from statistics import median

import torch

from fusedlab.bench import models
from fusedlab.bench.result import SuiteResult
from fusedlab.bench.timing import Action, interleaved
from fusedlab.faults.explain import explain
from fusedlab.memory.find_leaks import find_leaks

STEPS = 20  # of a loop under `find_leaks`


def of_explain(device: str, seconds: float) -> SuiteResult:
    def tiny_ops(count: int) -> None:
        x = torch.ones(4, device=device, requires_grad=True)
        for _ in range(count // 2):
            x = (x * 1.01).tanh()
        x.sum().backward()

    def in_anomaly_mode(work: Callable[[], None]) -> None:
        with torch.autograd.set_detect_anomaly(True):
            work()

    workloads = {
        "ResNet-18-like step, 32×3×32×32": _resnet_step((64, 128, 256, 512), 2, 32, device),
        "ResNet-20-like step, 128×3×32×32": _resnet_step((16, 32, 64), 3, 128, device),
    }
    workloads |= {f"{count:,} tiny ops": partial(tiny_ops, count) for count in (2_500, 10_000)}
    rows = []
    for name, work in workloads.items():
        steps: dict[str, Action] = {
            "plain": work,
            "anomaly": partial(in_anomaly_mode, work),
            "explain": partial(explain, work),
        }
        plain, anomaly, ours = interleaved(steps, seconds=seconds, device=device).values()
        rows.append((name, ours * 1e3, ours / plain, ours / anomaly))
    columns = ("work", "explain ms", "explain ÷ plain", "explain ÷ anomaly mode")
    return SuiteResult("The cost of explain", columns, tuple(rows))


def of_find_leaks(device: str, seconds: float) -> SuiteResult:
    def loop(step: Action, times: list[float]) -> None:
        for _ in range(STEPS):
            start = time.perf_counter()
            step()
            times.append(time.perf_counter() - start)

    rows = []
    for batch in (8, 32):
        step = _resnet_step((16, 32, 64), 3, batch, device)
        plain, ours = list[float](), list[float]()
        loops: dict[str, Action] = {"plain": partial(loop, step, plain)}
        loops["ours"] = partial(find_leaks, loop, step, ours)
        whole = interleaved(loops, seconds=seconds, device=device)["ours"]
        usual = median(ours)
        work = f"ResNet-20-like step, {batch}×3×32×32"
        rows.append((work, usual * 1e3, usual / median(plain), (whole - STEPS * usual) * 1e3))
    columns = ("work", "find_leaks ms", "find_leaks ÷ plain", "ms more, once in a run")
    return SuiteResult("The cost of find_leaks", columns, tuple(rows))


def _resnet_step(
    widths: tuple[int, ...], blocks: int, batch: int, device: str
) -> Callable[[], None]:
    net = models.resnet(widths, blocks).to(device)
    images = torch.randn(batch, 3, 32, 32, device=device)
    labels = torch.randint(10, (batch,), device=device)
    optimizer = torch.optim.SGD(net.parameters(), lr=0.01, momentum=0.9)

    def step() -> None:
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(net(images), labels).backward()
        optimizer.step()

    return step
