"""What the notebooks are built from. An experiment's code stands in its cell; this draws it."""

from importlib.util import find_spec

if not (find_spec("ipywidgets") and find_spec("matplotlib")):
    raise ImportError('fusedlab.lab needs the lab extra: pip install "fusedlab[lab]"')

from fusedlab.bench.timing import time_layers
from fusedlab.draw.charts import bars, curves, points, roofline
from fusedlab.draw.grids import matrix
from fusedlab.lab.blocks import code, table, values, verdict
from fusedlab.lab.controls import devices
from fusedlab.lab.exercises import assert_solved, check, exercise, score
from fusedlab.lab.exercises.grading import require
from fusedlab.lab.exercises.rules import same_function
from fusedlab.lab.experiments import case, experiment, guess, predict
from fusedlab.lab.kernels import inductor_calls, kernel_source
from fusedlab.lab.outcomes import gradients
from fusedlab.lab.panels import panel, show
from fusedlab.lab.stepping import stepper
from fusedlab.lab.summaries import agree, cost, dissect, growth, memory, ranking, time_steps, times
from fusedlab.memory.traffic import bytes_moved

__all__ = [
    "agree",
    "assert_solved",
    "bars",
    "bytes_moved",
    "case",
    "check",
    "code",
    "cost",
    "curves",
    "devices",
    "dissect",
    "exercise",
    "experiment",
    "gradients",
    "growth",
    "guess",
    "inductor_calls",
    "kernel_source",
    "matrix",
    "memory",
    "panel",
    "points",
    "predict",
    "ranking",
    "require",
    "roofline",
    "same_function",
    "score",
    "show",
    "stepper",
    "table",
    "time_layers",
    "time_steps",
    "times",
    "values",
    "verdict",
]
