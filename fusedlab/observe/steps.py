"""A callback after each optimizer step, by which the tools count a training run's steps."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from types import FrameType
from typing import Any

from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from fusedlab.observe.internals import never_compiled, never_traced


def after_each_step(callback: Callable[[Optimizer], None]) -> AbstractContextManager[Any]:
    """Call back after each step, once even if an optimizer wraps another or calls its base."""

    @never_traced
    @never_compiled(nor_callees=True)
    def hook(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        step = sys._getframe(1)
        outer: FrameType | None = step.f_back
        while outer is not None and outer.f_code is not step.f_code:
            outer = outer.f_back
        if outer is None:
            callback(optimizer)

    return register_optimizer_step_post_hook(hook)
