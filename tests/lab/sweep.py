"""Runs inside a lesson's kernel, after its last cell: fire every control of every panel."""

import gc
import itertools
import re
import warnings
from pathlib import Path

import ipywidgets
import torch
from matplotlib.figure import Figure

from fusedlab.lab.panels import Panel
from fusedlab.lab.screen import verdict_text

ALL_COMBINATIONS_UP_TO = 150


def choices(widget):
    if isinstance(widget, ipywidgets.Checkbox):
        return [False, True]
    return list(widget.options) if hasattr(widget, "options") else [widget.min, widget.max]


def settings_to_try(panel):
    """Every combination where that is cheap. Otherwise one change at a time, and the largest."""
    first = panel._settings()
    ranges = {name: choices(control.widget) for name, control in panel._controls.items()}
    every = [dict(zip(ranges, each, strict=True)) for each in itertools.product(*ranges.values())]
    is_measuring = panel._is_long or "at the peak" in panel._screen.output.value
    if len(every) <= ALL_COMBINATIONS_UP_TO and not is_measuring:
        return every
    single = [first | {n: v} for n, values in ranges.items() for v in values if v != first[n]]
    last = {name: values[-1] for name, values in ranges.items()}
    return [*single, *[last] * (last not in (*single, first))]


def move_to(panel, settings):
    if not settings:  # it has no controls
        return verdict_text(panel._blocks)
    for name, value in settings.items():
        panel._controls[name].widget.value = value
        assert panel._failure is None, (settings, panel._failure)
    if panel._is_long:
        panel._screen.button.click()
        assert panel._screen.progress.value == 1
    assert panel._failure is None, (settings, panel._failure)
    return verdict_text(panel._blocks)


def live_objects():
    gc.collect()
    with warnings.catch_warnings(action="ignore"):
        kinds = [type(thing) for thing in gc.get_objects()]
    return [kinds.count(kind) for kind in (torch.Tensor, torch.nn.Parameter, Figure)]


def sweep(namespace):
    """Each verdict that each panel can give."""
    panels = {n: p for n, p in namespace.items() if isinstance(p, Panel) and n[0] != "_"}
    stream, before, seen = torch.get_rng_state(), live_objects(), {}
    firsts = {name: (p._settings(), verdict_text(p._blocks)) for name, p in panels.items()}
    for name, panel in panels.items():
        others = {move_to(panel, settings) for settings in settings_to_try(panel)}
        seen[name] = sorted({firsts[name][1], *others})
        assert all(seen[name]), f"{name} has a setting with no verdict"
    for name, (settings, verdict) in firsts.items():
        assert move_to(panels[name], settings) == verdict, f"{name} depends on what ran before"
    torch.compiler.reset()
    counts = list(zip(before, live_objects(), strict=True))
    assert all(now <= then for then, now in counts), counts
    assert torch.equal(stream, torch.get_rng_state())
    status = Path("/proc/self/status")
    if status.exists() and torch.version.cuda is None:  # CUDA's libraries are large by themselves
        peak = int(re.search(r"VmHWM:\s*(\d+) kB", status.read_text())[1]) * 1024
        assert peak < 10**9, peak
        seen["peak MB"] = peak // 10**6
    return seen
