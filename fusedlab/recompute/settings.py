"""The state of PyTorch that can change the bits of any call, and may differ in backward."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import NamedTuple, Self

import torch
from torch.backends import cudnn, mkldnn

from fusedlab.observe.interrupts import interrupt_safe
from fusedlab.recompute.internals import libraries_enabled


class Settings(NamedTuple):
    device_type: str
    autocast: torch.dtype | None
    default_dtype: torch.dtype
    threads: int  # they decide which elements a vector loop leaves to its scalar tail
    libraries: tuple[bool, bool]

    @classmethod
    def now(cls, device_type: str) -> Self:
        return cls(
            device_type,
            autocast_dtype(device_type),
            torch.get_default_dtype(),
            torch.get_num_threads(),
            libraries_enabled(),
        )

    def restored(self) -> AbstractContextManager[None]:
        present = self.now(self.device_type)
        return nullcontext() if present == self else self._in_place_of(present)

    @interrupt_safe
    def _in_place_of(self, present: "Settings") -> Iterator[None]:
        with ExitStack() as stack:
            if self.autocast != present.autocast:
                is_on = self.autocast is not None
                stack.enter_context(torch.autocast(self.device_type, self.autocast, is_on, False))
            for change, wanted, found in (
                (torch.set_default_dtype, self.default_dtype, present.default_dtype),
                (torch.set_num_threads, self.threads, present.threads),
                (_enable_libraries, self.libraries, present.libraries),
            ):
                if wanted != found:
                    stack.callback(change, found)  # type: ignore[arg-type]
                    change(wanted)  # type: ignore[arg-type]
            yield


def autocast_dtype(device_type: str) -> torch.dtype | None:
    is_on = torch.amp.is_autocast_available(device_type) and torch.is_autocast_enabled(device_type)
    return torch.get_autocast_dtype(device_type) if is_on else None


def _enable_libraries(enabled: tuple[bool, bool]) -> None:
    mkldnn.enabled, cudnn.enabled = enabled  # type: ignore[assignment]
