"""From a short description of a setting to its widget."""

from collections.abc import Mapping
from typing import Any

import ipywidgets as widgets
import torch

_BUTTONS_UP_TO = 56  # characters in all the options; longer lists fold into a menu


def devices() -> list[str]:
    """A control that appears only on a machine with CUDA."""
    return ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]


class Control:
    """A bool is a checkbox, (low, high[, step]) a slider, and a list or dict a choice."""

    def __init__(self, name: str, kind: object, start: Any = None) -> None:
        self.name, self.options = name, None
        if isinstance(kind, bool):
            self.widget = widgets.Checkbox(kind, indent=False)
        elif isinstance(kind, tuple) and len(kind) in (2, 3):
            self.widget = _slider(*kind)
        elif isinstance(kind, (list, Mapping)) and kind:
            self.options = kind if isinstance(kind, Mapping) else {str(o): o for o in kind}
            self.widget = _choice(list(self.options))
            start = None if start is None else str(start)
        else:
            raise TypeError(
                f"the control {name} must be a bool, (low, high), (low, high, step), "
                f"a list or a dict, but is {kind!r}"
            )
        if start is not None:
            self.widget.value = start
        self.widget.description = name.replace("_", " ")
        self.widget.style.description_width = "initial"
        self.widget.layout.margin = "2px 18px 2px 0"
        self.widget.layout.width = "262px" if isinstance(kind, tuple) else "auto"

    @property
    def is_fixed(self) -> bool:
        return self.options is not None and len(self.options) == 1

    def argument(self, setting: Any) -> Any:
        """What the experiment receives for a setting. An option is set by its label."""
        if self.options is None:
            return setting
        if str(setting) not in self.options:
            raise ValueError(f"{self.name} has no option {setting!r}: {', '.join(self.options)}")
        return self.options[str(setting)]


def _slider(low: float, high: float, step: float | None = None) -> Any:
    if all(isinstance(number, int) for number in (low, high, step or 1)):
        return widgets.IntSlider((low + high) // 2, min=low, max=high, step=step or 1)
    return widgets.FloatSlider((low + high) / 2, min=low, max=high, step=step or 0.05)


def _choice(labels: list[str]) -> Any:
    if sum(map(len, labels)) > _BUTTONS_UP_TO or len(labels) > 5:
        return widgets.Dropdown(options=labels)
    return widgets.ToggleButtons(options=labels, style={"button_width": "auto"})
