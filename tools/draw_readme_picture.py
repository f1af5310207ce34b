"""Draw the README's version timeline from a real run."""

import base64
from pathlib import Path

import torch
import torch.nn.functional as F

import fusedlab
from fusedlab.faults.display.timeline import draw_timeline
from fusedlab.lab.blocks import Verdict
from fusedlab.lab.results import as_blocks
from fusedlab.lab.screen import still


def step() -> None:
    x = torch.nn.Linear(4, 4)(torch.randn(2, 4))
    x = F.relu(x, inplace=True)
    x = F.dropout(x, 0.5, inplace=True)
    x.sum().backward()


if __name__ == "__main__":
    report = fusedlab.explain(step)
    timeline = draw_timeline(report.timeline, report.findings[0])
    bundle, _ = still(as_blocks([Verdict(report.verdict, False), timeline]))
    (Path(__file__).parents[1] / "docs" / "timeline.png").write_bytes(
        base64.b64decode(bundle["image/png"])
    )
