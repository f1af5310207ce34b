"""From a short description of a setting to its widget."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import ipywidgets as widgets
import torch

UNDECIDED = "?"  # the label of a choice that is yet to be made
_BUTTONS_UP_TO = 56  # characters in all the options; longer lists fold into a menu


def devices() -> list[str]:
    """A control that appears only on a machine with CUDA."""
    return ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]


@dataclass(frozen=True)
class Steps:
    """A slider from 1 to `count`, between a Back and a Next button."""

    count: int


class Control:
    """A bool is a checkbox, (low, high[, step]) a slider, and a list or dict a choice."""

    def __init__(self, name: str, kind: object) -> None:
        self.name, self.options = name, options_of(kind)
        if isinstance(kind, bool):
            self.widget = widgets.Checkbox(kind, indent=False)
        elif isinstance(kind, Steps):
            self.widget = _slider(1, kind.count)
        elif isinstance(kind, tuple) and len(kind) in (2, 3):
            self.widget = _slider(*kind)
        elif self.options:
            self.widget = _choice(list(self.options))
        else:
            raise TypeError(
                f"the control {name} must be a bool, (low, high), (low, high, step), "
                f"a list or a dict, but is {kind!r}"
            )
        self.widget.description = name.replace("_", " ")
        self.widget.style.description_width = "initial"
        self.widget.layout.margin = "2px 18px 2px 0"
        self.widget.layout.width = "262px" if isinstance(kind, (tuple, Steps)) else "auto"
        self.view = _with_buttons(self.widget) if isinstance(kind, Steps) else self.widget

    @property
    def is_fixed(self) -> bool:
        return len(self.options) == 1

    def start_at(self, setting: Any) -> None:
        if self.options:
            self.widget.value = _label(self.name, self.options, setting)
        elif setting is not None:
            self.widget.value = setting

    def argument(self, setting: Any) -> Any:
        return argument(self.name, self.options, setting)


def options_of(kind: object) -> dict[str, Any]:
    """A choice's values by their labels. Other controls have none."""
    if isinstance(kind, Mapping):
        return {str(label): value for label, value in kind.items()}
    return {str(option): option for option in kind} if isinstance(kind, list) else {}


def argument(name: str, options: Mapping[str, Any], setting: Any) -> Any:
    """What the experiment receives for a setting."""
    return options[_label(name, options, setting)] if options else setting


def _label(name: str, options: Mapping[str, Any], setting: Any) -> str:
    """An option is set by its label, or by its value."""
    if isinstance(setting, str) and setting in options:
        return setting
    for label, value in options.items():
        is_plain = isinstance(value, (int, float, str, tuple))  # a tensor's == is no answer
        if value is setting or (is_plain and (value == setting) is True):
            return label
    if str(setting) in options:
        return str(setting)
    if setting is None:
        return next(iter(options))
    raise ValueError(f"{name} has no option {setting!r}: {', '.join(options)}")


def _slider(low: float, high: float, step: float | None = None) -> Any:
    if all(isinstance(number, int) for number in (low, high, step or 1)):
        return widgets.IntSlider((low + high) // 2, min=low, max=high, step=step or 1)
    return widgets.FloatSlider((low + high) / 2, min=low, max=high, step=step or 0.05)


def _choice(labels: list[str]) -> Any:
    if sum(map(len, labels)) > _BUTTONS_UP_TO or len(labels) > 5:
        return widgets.Dropdown(options=labels)
    return widgets.ToggleButtons(options=labels, style={"button_width": "auto"})


def _with_buttons(slider: Any) -> Any:
    def button(text: str, steps: int) -> Any:
        widget = widgets.Button(description=text, layout={"width": "auto", "flex": "none"})
        widget.on_click(lambda _: setattr(slider, "value", slider.value + steps))
        return widget

    buttons = [button("Start", -slider.max), button("Back", -1), button("Next", 1)]
    return widgets.HBox([slider, *buttons], layout={"flex_flow": "row wrap"})
