"""From a short description of a setting to its widget."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from decimal import Decimal
from numbers import Integral, Real
from typing import Any

import ipywidgets as widgets
import torch

UNDECIDED = "?"  # the label of a choice that is yet to be made
_BUTTONS_UP_TO = 56  # characters in all the options; longer lists fold into a menu


def devices() -> list[str]:
    """List this machine's devices, as a control that appears only if there is CUDA.

    Returns:
        "cpu", and then "cuda" if it is available.

    Example:
        >>> lab.devices()[0]
        'cpu'
    """
    return ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]


@dataclass(frozen=True)
class Steps:
    """A slider from 1 to `count`, between a Back and a Next button."""

    count: int


class Control:
    """A bool is a checkbox, (low, high[, step]) a slider, and a list or dict a choice."""

    def __init__(self, name: str, kind: object, default: Any = None) -> None:
        self.name, self.options, self._default = name, options_of(kind), default
        if isinstance(kind, bool):
            self.widget = widgets.Checkbox(kind if default is None else default, indent=False)
        elif isinstance(kind, Steps):
            self.widget = _slider(name, default, 1, kind.count)
        elif isinstance(kind, tuple) and len(kind) in (2, 3):
            self.widget = _slider(name, default, *kind)
        elif self.options:
            self.widget = _choice(list(self.options))
            self.widget.value = _label(name, self.options, default)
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

    @property
    def setting(self) -> Any:
        """A browser adds up a slider's steps in floating point, and so lands beside the value."""
        value = self.widget.value
        if not isinstance(value, float):
            return value
        is_default = self._default is not None and math.isclose(value, self._default)
        return float(self._default if is_default else f"{value:.12g}")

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


def _slider(name: str, default: Any, low: float, high: float, step: float | None = None) -> Any:
    """The default is one of its positions, since a browser would move it to the nearest one."""
    given = [number for number in (low, high, step, default) if number is not None]
    if not all(isinstance(n, Real) for n in given) or low > high or (step and step < 0):
        raise ValueError(f"the slider {name} needs numbers, with low <= high and a step above 0")
    if default is not None and not low <= default <= high:
        raise ValueError(f"{name} starts at {default}, but its slider goes from {low} to {high}")
    is_int = all(isinstance(n, Integral) for n in (low, high, step or 1)) and not (default or 0) % 1
    size = step or (1 if is_int else 10.0 ** math.floor(math.log10((high - low or 1) / 20)))
    if default is None:
        default = low + size * math.floor((high - low) / size / 2 + 1e-9)
    if not math.isclose(steps := (default - low) / size, round(steps)):
        if step:
            raise ValueError(f"{name} starts at {default}, which steps of {step} from {low} miss")
        size = (default - low) / math.ceil(steps)
    if is_int:
        return widgets.IntSlider(int(default), min=low, max=high, step=size)
    digits = max(-int(Decimal(f"{n:.5g}").as_tuple().exponent) for n in (low, size, default, 0.01))
    return widgets.FloatSlider(default, min=low, max=high, step=size, readout_format=f".{digits}f")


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
