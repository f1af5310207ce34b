"""Under `torchrun`, each rank has its own label and files, and none leaves before all report."""

import contextlib
import os
import signal
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

import torch.distributed as dist

_FOR_A_CLEAN_END = timedelta(minutes=30)  # as long as PyTorch waits in a collective
_AFTER_AN_ERROR = timedelta(seconds=5)  # the others may be waiting for us in one


@dataclass(frozen=True)
class Rank:
    number: int
    of: int

    @classmethod
    def of_this_process(cls) -> "Rank":
        number, of = (os.environ.get(name, "") for name in ("RANK", "WORLD_SIZE"))
        return cls(int(number), int(of)) if number.isdecimal() and of.isdecimal() else cls(0, 1)

    def label(self, text: str) -> str:
        if self.of == 1:
            return text
        return "".join(f"[rank {self.number}] {line}" for line in text.splitlines(keepends=True))

    def own(self, path: Path | None) -> Path | None:
        """Such as report.rank1.json."""
        return path.with_stem(f"{path.stem}.rank{self.number}") if path and self.of > 1 else path

    def has_reported(self, fails: bool, after_error: bool) -> None:
        """`torchrun` kills every rank when one fails, so that one waits for the others."""
        if self.of == 1:
            return
        with contextlib.suppress(ValueError):  # on any thread but the main one
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
        if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
            return
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT")
        keys = [f"fusedlab/{attempt}/{number}" for number in range(self.of)]
        address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        with contextlib.suppress(dist.DistError):  # the time is up, or torchrun has gone
            store = dist.TCPStore(*address, timeout=_AFTER_AN_ERROR)
            store.set(keys[self.number], "reported")
            if fails:
                store.wait(keys, _AFTER_AN_ERROR if after_error else _FOR_A_CLEAN_END)
