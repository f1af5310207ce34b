"""The recorder's work grows as the program does. It is counted in calls, so no clock matters."""

import sys
import threading

import pytest
import torch
from torch import nn
from torch.autograd.graph import save_on_cpu
from torch.utils.checkpoint import checkpoint

import fusedlab


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, w):
        ctx.save_for_backward(x, w)
        return x * w

    @staticmethod
    def backward(ctx, dy):
        return None, dy * ctx.saved_tensors[0]


def function_over_rows(w, data):
    return sum(Product.apply(row, w) for row in data)


def function_over_columns(w, data):
    return sum(Product.apply(column, w) for column in data.t().contiguous().t())


def rows_filled_through_data(w, data):
    return sum(w * (data.data[at].fill_(at) is None or data[at]) for at in range(len(data)))


def rows_filled_under_hooks(w, data):
    with save_on_cpu():
        return sum(w * data[at].fill_(at) for at in range(len(data)))


def one_norm_for_each_row(w, data):
    norm = nn.BatchNorm1d(4)
    return sum(norm(torch.stack([row, w])) for row in data)


def checkpoint_over_rows(w, data):
    return sum(checkpoint(torch.mul, w, row, use_reentrant=at % 2) for at, row in enumerate(data))


def old_graphs_in_a_list(w, data):
    terms = [w * row for row in data]
    sum(terms).sum().backward(retain_graph=True)
    return sum(term * 2 for term in terms)


def calls_made(program, size):
    count = 0

    def profile(*_):
        nonlocal count
        count += 1

    w, data = torch.ones(4, requires_grad=True), torch.ones(size, 4)
    sys.setprofile(profile)
    try:
        report = fusedlab.explain(lambda: program(w, data).sum().backward())
    finally:
        sys.setprofile(None)
    assert (report.error, report.findings, report.blind_spots) == (None, [], [])
    return count


@pytest.mark.parametrize(
    "program",
    [
        function_over_rows,
        function_over_columns,
        rows_filled_through_data,
        rows_filled_under_hooks,
        one_norm_for_each_row,
        checkpoint_over_rows,
        old_graphs_in_a_list,
    ],
)
def test_each_further_row_costs_the_same(program):
    calls_made(program, 2)  # fills the caches
    small, middle, large = (calls_made(program, size) for size in (20, 40, 80))
    assert large - middle < 2.1 * (middle - small)


def test_a_deep_graph_is_freed_without_recursion():
    """A small stack stands in for a graph of a million nodes. An overflow kills the process."""

    def chain():
        y = torch.ones(2, requires_grad=True)
        for _ in range(5000):
            y = y + 1
        y.sum().backward()

    verdicts, usual = [], threading.stack_size(1 << 19)
    try:
        thread = threading.Thread(target=lambda: verdicts.append(fusedlab.explain(chain).verdict))
        thread.start()
    finally:
        threading.stack_size(usual)
    thread.join()
    assert verdicts == ["No in-place fault found."]
