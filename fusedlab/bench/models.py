"""The models that the benchmark trains."""

from itertools import pairwise

from torch import Tensor, nn


def mlp(depth: int = 12, width: int = 256) -> nn.Sequential:
    blocks = ((nn.Linear(width, width), nn.ReLU(), nn.Dropout(0.1)) for _ in range(depth))
    return nn.Sequential(*(layer for block in blocks for layer in block))


def transformer() -> nn.Sequential:
    layers = (nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True) for _ in range(4))
    return nn.Sequential(*layers)


class Residual(nn.Sequential):
    def __init__(self, width: int) -> None:
        first, second = (nn.Conv2d(width, width, 3, padding=1, bias=False) for _ in range(2))
        norm = nn.BatchNorm2d
        super().__init__(first, norm(width), nn.ReLU(inplace=True), second, norm(width))

    def forward(self, input: Tensor) -> Tensor:
        output = super().forward(input)
        output += input
        return output.relu_()


def resnet(widths: tuple[int, ...], blocks: int) -> nn.Sequential:
    layers: list[nn.Module] = []
    for before, width in pairwise((3, *widths)):
        layers.append(nn.Conv2d(before, width, 3, stride=1 if before == 3 else 2, padding=1))
        layers += [Residual(width) for _ in range(blocks)]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(widths[-1], 10))


def step(model: nn.Module, batch: Tensor) -> None:
    """Forward and backward. The gradients are freed, so that every step allocates the same."""
    model(batch).sum().backward()
    model.zero_grad()


def digit_classifier(activation: type[nn.Module] = nn.ReLU, p: float = 0.3) -> nn.Sequential:
    return nn.Sequential(
        *(nn.Linear(64, 128), activation(), nn.Dropout(p)),
        *(nn.Linear(128, 128), activation(), nn.Dropout(p)),
        nn.Linear(128, 10),
    )
