"""What `lean` saves and costs on whole models, beside checkpointing and `torch.compile`.

The models are small versions of nine from transformers, timm and torchvision, with random weights.
"""

import copy
from collections.abc import Callable, Mapping
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from statistics import median
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from fusedlab.bench.compiler import compile_obstacle, compiled, memory_budget
from fusedlab.bench.result import SuiteResult
from fusedlab.bench.timing import interleaved
from fusedlab.memory.measure import measure
from fusedlab.recompute.lean import lean

_VOCABULARY = 512
_TEXT = {"hidden_size": 256, "num_hidden_layers": 4, "num_attention_heads": 4}
_DECODER = _TEXT | {"use_cache": False, "bos_token_id": 0, "eos_token_id": 0}
_SMOL = {"vocab_size": 49152, "hidden_size": 576, "intermediate_size": 1536}
_SMOL |= {"num_hidden_layers": 30, "num_attention_heads": 9, "num_key_value_heads": 3}
_SMOL |= {"tie_word_embeddings": True, "use_cache": False}
_T5 = {"d_model": 256, "d_ff": 1024, "num_layers": 4, "num_heads": 4}


class ModelCase(NamedTuple):
    library: str
    make: Callable[[Any], nn.Module]  # takes the imported library
    shape: tuple[int, ...]  # of a batch of tokens or of images
    block: str  # the class that gradient checkpointing wraps

    def build(self, device: str) -> nn.Module:
        return self.make(import_module(self.library)).to(device).train()

    def batch(self, device: str) -> Tensor:
        if len(self.shape) == 2:
            return torch.randint(_VOCABULARY, self.shape, device=device)
        return torch.randn(self.shape, device=device)


def _text(model: str, config: str, block: str, **sizes: object) -> ModelCase:
    def make(transformers: Any) -> nn.Module:
        settings = getattr(transformers, config)(vocab_size=_VOCABULARY, **sizes)
        return getattr(transformers, model)(settings)

    return ModelCase("transformers", make, (4, 256), block)


def _timm(name: str, side: int, block: str, **sizes: int) -> ModelCase:
    return ModelCase(
        "timm", lambda timm: timm.create_model(name, **sizes), (8, 3, side, side), block
    )


def _torchvision(name: str, batch: int, block: str) -> ModelCase:
    shape = (batch, 3, 128, 128)
    return ModelCase("torchvision", lambda vision: vision.models.get_model(name), shape, block)


MODELS = {
    "bert": _text("BertModel", "BertConfig", "BertLayer", **_TEXT, intermediate_size=1024),
    "gpt2": _text("GPT2Model", "GPT2Config", "GPT2Block", **_DECODER),
    "llama": _text(
        "LlamaModel", "LlamaConfig", "LlamaDecoderLayer", **_DECODER, intermediate_size=688
    ),
    "t5": _text("T5EncoderModel", "T5Config", "T5Block", **_T5, feed_forward_proj="gated-gelu"),
    "vit": _timm("vit_tiny_patch16_224", 224, "Block", depth=6),
    "convnext": _timm("convnext_atto", 128, "ConvNeXtBlock"),
    "resnet50": _torchvision("resnet50", 8, "Bottleneck"),
    "efficientnet": _torchvision("efficientnet_b0", 8, "MBConv"),
    "densenet": _torchvision("densenet121", 4, "_DenseLayer"),
}
COMPILED = ("gpt2", "llama", "vit", "resnet50")  # each takes about a minute to compile
CURVE = "llama"
LANGUAGE_MODEL = ModelCase(  # in the shape of SmolLM2-135M
    "transformers",
    lambda transformers: transformers.LlamaForCausalLM(transformers.LlamaConfig(**_SMOL)),
    (4, 512),
    "LlamaDecoderLayer",
)
_MATMULS = [torch.ops.aten.mm.default, torch.ops.aten.addmm.default]

# A way to run a model. It may change the model, which is a copy.
Way = Callable[[nn.Module], Callable[..., Any]]
Step = Callable[[], None]


def beside_checkpoints(device: str, seconds: float) -> SuiteResult:
    def ways(case: ModelCase) -> tuple[Way, ...]:
        return lean(), partial(_checkpointed, case=case), lean(budget=0)

    return _table(("lean", "checkpoint", "budget 0"), ways, MODELS, device, seconds)


def beside_compiler(device: str, seconds: float) -> SuiteResult:
    names = ("lean", "compile")
    if obstacle := compile_obstacle(device):
        return SuiteResult(f"lean beside compile (not run: {obstacle})", _columns(names), ())
    cases = {name: MODELS[name] for name in COMPILED}
    return _table(names, lambda _: (lean(), compiled), cases, device, seconds)


def language_model(device: str, seconds: float) -> SuiteResult:
    """Peaks only, with the model's own loss over a real vocabulary."""
    case, columns = LANGUAGE_MODEL, ("way", "peak MiB", "÷ checkpoints")
    if not find_spec(case.library):
        return SuiteResult(f"A language model (not run: pip install {case.library})", columns, ())
    model, tokens = case.build(device), case.batch(device)

    def peak(way: Way) -> float:
        forward = way(copy.deepcopy(model))
        return measure(lambda: forward(tokens, labels=tokens).loss.backward()).peak_bytes / 2**20

    ways: dict[str, Way] = {"stock": _as_it_is, "lean": lean(), "budget 0": lean(budget=0)}
    ways["checkpoints"] = partial(_checkpointed, case=case)
    peaks = {name: peak(way) for name, way in ways.items()}
    rows = tuple((name, mib, mib / peaks["checkpoints"]) for name, mib in peaks.items())
    return SuiteResult("A language model: a step's peak above the weights", columns, rows)


def curve(device: str, seconds: float) -> SuiteResult:
    """Peak against time, at several budgets and by each other way."""
    case, columns = MODELS[CURVE], ("way", "held", "peak", "time")
    if not find_spec(case.library):
        return SuiteResult(f"lean's curve (not run: pip install {case.library})", columns, ())
    model, batch = case.build(device), case.batch(device)
    with lean() as report:
        loss = _loss(model, batch)
    del loss  # the report counts only a graph that is alive

    step_of = partial(_step_of, model, batch)
    steps = {"stock": step_of(_as_it_is), "lean": step_of(lean())}
    for share in (0.75, 0.5, 0.25, 0):
        budget = int(share * report.held_bytes)
        steps[f"lean, budget of {share:.0%} of what it holds"] = step_of(lean(budget))
    steps["checkpoints"] = step_of(partial(_checkpointed, case=case))
    selective = partial(create_selective_checkpoint_contexts, _MATMULS)
    steps["selective checkpoints"] = step_of(
        partial(_checkpointed, case=case, context_fn=selective)
    )
    times = interleaved(steps, seconds=seconds, device=device)
    figures = {
        name: (*_held_and_peak(step), times[name] / times["stock"]) for name, step in steps.items()
    }
    obstacle = compile_obstacle(device)
    for share in () if obstacle else (1, 0.5, 0):
        with memory_budget(share):  # one at a time, since each has to compile anew
            pair = {"stock": steps["stock"], "compiled": step_of(compiled)}
            times = interleaved(pair, seconds=seconds / 4, device=device)
            time = times["compiled"] / times["stock"]
            figures[f"compile, memory budget {share}"] = (*_held_and_peak(pair["compiled"]), time)
    held, peak, _ = figures["stock"]
    rows = tuple((name, mine[0] / held, mine[1] / peak, mine[2]) for name, mine in figures.items())
    title = f"lean's curve on {CURVE}: a training step, as a share of stock's"
    return SuiteResult(title + (f" (no compile: {obstacle})" if obstacle else ""), columns, rows)


def _table(
    names: tuple[str, ...],
    ways: Callable[[ModelCase], tuple[Way, ...]],
    cases: Mapping[str, ModelCase],
    device: str,
    seconds: float,
) -> SuiteResult:
    missing = sorted({each.library for each in cases.values() if not find_spec(each.library)})
    rows: list[tuple[Any, ...]] = [
        (model, *_compare(case, dict(zip(names, ways(case), strict=True)), device, seconds))
        for model, case in cases.items()
        if case.library not in missing
    ]
    if rows:
        _, *columns = zip(*rows, strict=True)
        rows.append(("median", *map(median, columns)))
    title = f"lean beside {names[1]}: a training step, as a share of stock's"
    title += f" (not all run: pip install {' '.join(missing)})" if missing else ""
    return SuiteResult(title, _columns(names), tuple(rows))


def _columns(names: tuple[str, ...]) -> tuple[str, ...]:
    shares = (f"{who} {what}" for who in names for what in ("held", "peak", "time"))
    return ("model", "stock held MiB", "stock peak MiB", *shares)


def _compare(case: ModelCase, ways: Mapping[str, Way], device: str, seconds: float) -> list[float]:
    step_of = partial(_step_of, case.build(device), case.batch(device))
    steps = {"stock": step_of(_as_it_is)} | {name: step_of(way) for name, way in ways.items()}
    times = interleaved(steps, seconds=seconds, device=device)
    stock, *others = [(*_held_and_peak(step), times[name]) for name, step in steps.items()]
    shares = [mine / usual for other in others for mine, usual in zip(other, stock, strict=True)]
    return [stock[0] / 2**20, stock[1] / 2**20, *shares]


def _held_and_peak(step: Step) -> tuple[int, int]:
    """The bytes that are allocated when backward begins, and at the peak."""
    measure(step)  # a compiled model compiles again for it, and traces a backward pass
    report = measure(step)
    start = next(at for at, sample in enumerate(report.over_time) if sample.in_backward)
    return report.over_time[start - 1].live_bytes, report.peak_bytes


def _step_of(model: nn.Module, batch: Tensor, way: Way) -> Step:
    forward = way(model := copy.deepcopy(model))

    def step() -> None:
        _loss(forward, batch).backward()
        model.zero_grad()

    return step


def _loss(model: Callable[[Tensor], Any], batch: Tensor) -> Tensor:
    output = model(batch)
    return getattr(output, "last_hidden_state", output).square().mean()


def _as_it_is(model: nn.Module) -> nn.Module:
    return model


def _checkpointed(model: nn.Module, case: ModelCase, **options: Any) -> nn.Module:
    for module in model.modules():
        if type(module).__name__ == case.block:
            module.forward = partial(_checkpoint, module.forward, **options)
    return model


def _checkpoint(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    copies = [list(each) if isinstance(each, list) else each for each in args]  # DenseNet appends
    return checkpoint(forward, *copies, use_reentrant=False, **kwargs)
