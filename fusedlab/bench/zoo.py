"""Nine small models from the libraries that people train with. Nothing is downloaded."""

from collections.abc import Callable
from importlib import import_module
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

_VOCABULARY = 512
_TEXT = {"hidden_size": 256, "num_hidden_layers": 4, "num_attention_heads": 4}
_DECODER = _TEXT | {"use_cache": False, "bos_token_id": 0, "eos_token_id": 0}
_T5 = {"d_model": 256, "d_ff": 1024, "num_layers": 4, "num_heads": 4}


class Specimen(NamedTuple):
    library: str
    make: Callable[[Any], nn.Module]  # from the library
    shape: tuple[int, ...]  # of a batch of tokens or of images
    block: str  # the class that gradient checkpointing wraps

    def build(self, device: str) -> nn.Module:
        return self.make(import_module(self.library)).to(device).train()

    def batch(self, device: str) -> Tensor:
        if len(self.shape) == 2:
            return torch.randint(_VOCABULARY, self.shape, device=device)
        return torch.randn(self.shape, device=device)


def _text(model: str, config: str, block: str, **sizes: object) -> Specimen:
    def make(transformers: Any) -> nn.Module:
        settings = getattr(transformers, config)(vocab_size=_VOCABULARY, **sizes)
        return getattr(transformers, model)(settings)

    return Specimen("transformers", make, (4, 256), block)


def _timm(name: str, side: int, block: str, **sizes: int) -> Specimen:
    return Specimen(
        "timm", lambda timm: timm.create_model(name, **sizes), (8, 3, side, side), block
    )


def _torchvision(name: str, batch: int, block: str) -> Specimen:
    shape = (batch, 3, 128, 128)
    return Specimen("torchvision", lambda vision: vision.models.get_model(name), shape, block)


ZOO = {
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


def loss_of(model: Callable[[Tensor], Any], batch: Tensor) -> Tensor:
    output = model(batch)
    return getattr(output, "last_hidden_state", output).square().mean()
