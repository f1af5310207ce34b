"""Tests fork to save importing torch, where PyTorch lets them."""

import os
import warnings

import torch


def fork():
    with warnings.catch_warnings(action="ignore"):  # Python warns if there are other threads
        return os.fork()


def a_fork_can_run_backward():
    """Not once this process has run one beside an accelerator, or `estimate` in a CUDA build."""
    if (child := fork()) == 0:
        try:
            torch.ones((), requires_grad=True).backward()
            os._exit(0)
        finally:
            os._exit(1)
    return os.waitpid(child, 0)[1] == 0
