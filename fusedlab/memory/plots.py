"""Matplotlib figures. They never go through pyplot, so no global list keeps them alive."""

import base64
from collections.abc import Mapping
from html import escape

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from fusedlab.draw.palette import GREY, colours
from fusedlab.draw.raster import DPI, figure_png
from fusedlab.draw.tables import unit_for
from fusedlab.memory.data import Usage


def memory_figure(reports: Mapping[str, Usage]) -> Figure:
    """Live memory over each run, beside bars for its peak and for what backward holds."""
    figure = Figure(
        figsize=(7.2, max(2.7, 1.1 + 0.45 * len(reports))), dpi=DPI, layout="constrained"
    )
    curves, bars = figure.subplots(1, 2, width_ratios=(5, 4))
    unit, scale = unit_for(max(max(u.peak_bytes, u.saved_bytes) for u in reports.values()))
    names = [name + " (est.)" * usage.estimated for name, usage in reports.items()]
    for row, (usage, colour) in enumerate(
        zip(reports.values(), colours(list(reports)), strict=True)
    ):
        _draw_curve(curves, usage, scale, colour)
        sizes = (usage.peak_bytes / scale, usage.saved_bytes / scale)
        pair = bars.barh((row - 0.2, row + 0.2), sizes, 0.36, color=colour, edgecolor=colour)
        pair[1].set(facecolor="none", hatch="////")
        bars.bar_label(pair, fmt="%.1f", padding=2, fontsize=8, color=GREY)
    curves.set(
        xlabel="allocations, % of the run", ylabel=f"live {unit}", xlim=(0, 100), ylim=(0, None)
    )
    curves.set_title("solid: forward, dashed: backward", fontsize=9, color=GREY)
    bars.set_yticks(range(len(names)), names, parse_math=False)
    bars.set(xlabel=unit, ylim=(len(names) - 0.4, -0.6))
    bars.set_title("solid: peak, hatched: held for backward", fontsize=9, color=GREY, loc="right")
    bars.margins(x=0.22)
    for axes in (curves, bars):
        _style(axes)
    return figure


def _draw_curve(axes: Axes, usage: Usage, scale: int, colour: str) -> None:
    samples = usage.over_time
    xs = [100 * at / max(len(samples) - 1, 1) for at in range(len(samples))]
    for phase, style in ((False, "-"), (True, (0, (2, 1.5)))):
        # Each stretch begins at the sample before it, so that the two phases join up.
        following = (*samples[1:], samples[-1])
        ys = [
            sample.live_bytes / scale if phase in (sample.in_backward, after.in_backward) else None
            for sample, after in zip(samples, following, strict=True)
        ]
        axes.plot(xs, ys, color=colour, linestyle=style, linewidth=1.3)  # type: ignore[arg-type]


def _style(axes: Axes) -> None:
    axes.set_facecolor("none")
    axes.tick_params(colors=GREY, labelsize=9)
    axes.spines[["top", "right"]].set_visible(False)
    axes.spines[["left", "bottom"]].set_color(GREY)
    for label in (axes.xaxis.label, axes.yaxis.label):
        label.set(color=GREY, fontsize=9)


def figure_html(figure: Figure, description: str) -> str:
    data = base64.b64encode(figure_png(figure, 1.6)).decode()
    return (
        f'<img alt="{escape(description)}" width="{figure.get_figwidth() * DPI:.0f}" '
        f'style="max-width:100%;height:auto" src="data:image/png;base64,{data}">'
    )
