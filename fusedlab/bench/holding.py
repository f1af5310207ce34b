"""What `lean` saves and costs on whole models, beside checkpointing and `torch.compile`."""

import copy
from collections.abc import Callable, Mapping
from functools import partial
from importlib.util import find_spec
from statistics import median
from typing import Any

from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from fusedlab.bench.compiler import compile_obstacle, compiled
from fusedlab.bench.result import Result
from fusedlab.bench.timing import interleaved
from fusedlab.bench.zoo import ZOO, Specimen, loss_of
from fusedlab.memory.measure import measure
from fusedlab.recompute.lean import lean

COMPILED = ("gpt2", "llama", "vit", "resnet50")  # each takes about a minute to compile
Rival = Callable[[nn.Module, Specimen], Callable[[Tensor], Any]]


def beside_checkpoints(device: str, seconds: float) -> Result:
    return _table("checkpoint", _checkpointed, ZOO, device, seconds)


def beside_compiler(device: str, seconds: float) -> Result:
    if obstacle := compile_obstacle(device):
        return Result(f"lean beside compile (not run: {obstacle})", _columns("compile"), ())
    zoo = {name: ZOO[name] for name in COMPILED}
    return _table("compile", lambda model, _: compiled(model), zoo, device, seconds)


def _table(
    name: str, rival: Rival, zoo: Mapping[str, Specimen], device: str, seconds: float
) -> Result:
    missing = sorted({each.library for each in zoo.values() if not find_spec(each.library)})
    rows: list[tuple[Any, ...]] = [
        (model, *_compare(specimen, rival, device, seconds))
        for model, specimen in zoo.items()
        if specimen.library not in missing
    ]
    if rows:
        _, *columns = zip(*rows, strict=True)
        rows.append(("median", *map(median, columns)))
    title = f"lean beside {name}: a training step, as a share of stock's"
    title += f" (not all run: pip install {' '.join(missing)})" if missing else ""
    return Result(title, _columns(name), tuple(rows))


def _columns(rival: str) -> tuple[str, ...]:
    shares = (f"{who} {what}" for who in ("lean", rival) for what in ("held", "peak", "time"))
    return ("model", "stock held MiB", "stock peak MiB", *shares)


def _compare(specimen: Specimen, rival: Rival, device: str, seconds: float) -> list[float]:
    model, batch = specimen.build(device), specimen.batch(device)
    twin = copy.deepcopy(model)
    steps = {
        "stock": partial(_step, model, partial(loss_of, model), batch),
        "lean": partial(_step, model, partial(_lean_loss, model), batch),
        "rival": partial(_step, twin, partial(loss_of, rival(twin, specimen)), batch),
    }
    times = interleaved(steps, seconds=seconds, device=device)
    stock, *others = [(*_held_and_peak(step), times[name]) for name, step in steps.items()]
    shares = [mine / usual for other in others for mine, usual in zip(other, stock, strict=True)]
    return [stock[0] / 2**20, stock[1] / 2**20, *shares]


def _held_and_peak(step: Callable[[], None]) -> tuple[int, int]:
    """Both by the allocator. Held is all that is alive when backward begins."""
    measure(step)  # a compiled model compiles again for it, and traces a backward pass
    report = measure(step)
    start = next(at for at, sample in enumerate(report.over_time) if sample.in_backward)
    return report.over_time[start - 1].live_bytes, report.peak_bytes


def _step(model: nn.Module, loss: Callable[[Tensor], Tensor], batch: Tensor) -> None:
    loss(batch).backward()
    model.zero_grad()


def _lean_loss(model: nn.Module, batch: Tensor) -> Tensor:
    with lean():
        return loss_of(model, batch)


def _checkpointed(model: nn.Module, specimen: Specimen) -> nn.Module:
    for module in model.modules():
        if type(module).__name__ == specimen.block:
            module.forward = partial(_checkpoint, module.forward)
    return model


def _checkpoint(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    copies = [list(each) if isinstance(each, list) else each for each in args]  # DenseNet's grows
    return checkpoint(forward, *copies, use_reentrant=False, **kwargs)
