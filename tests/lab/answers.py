"""Run an exercise's cell as a learner would, but with no kernel."""

import ast
import itertools
import linecache
import re
from types import SimpleNamespace

import numpy as np
import torch
import torch.nn.functional as F

import fusedlab
from fusedlab.functional import partial_activation, relu_dropout
from fusedlab.lab.exercises import grade
from tests.lab.course import LESSONS, read

_cells = itertools.count()


def printed_exercises():
    """Each exercise's name, with its draft and the answer that is folded away under it."""
    for lesson in LESSONS:
        for cell, below in itertools.pairwise(read(lesson).cells):
            name = re.search(r'@lab.exercise\("(.*?)"\)', cell.source)
            answer = re.search(r"```python\n(.*?)```", below.source, re.S)
            if cell.cell_type == "code" and name and answer:
                yield name[1], (cell.source, answer[1])


def edited(source, *edits):
    """`edits` are pairs in a row: a part of the source, and what takes its place."""
    for old, new in zip(edits[::2], edits[1::2], strict=True):
        assert old in source
        source = source.replace(old, new)
    return source


def with_prints(source):
    """Each function prints its arguments first, and what it can tell of the tensors among them."""
    tree = ast.parse(source)
    for function in (node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)):
        names = [argument.arg for argument in function.args.args]
        lines = [f"print({', '.join(names)})"] + [
            f"if torch.is_tensor({n}): print({n}.data_ptr(), {n}._version, {n}.flatten()[:2] * 2,"
            f" f'{{{n}.sum().item():.2f}}', {n}.detach().numpy().max(), {n}.grad_fn)"
            for n in names
        ]
        function.body[:0] = ast.parse("\n".join(lines)).body
    return ast.unparse(tree)


def count_of(edits, name, right):
    return sum(row[0] == name and (row[1] == "Solved") == right for row in edits)


def imports():
    names = {"torch": torch, "F": F, "nn": torch.nn, "np": np, "itertools": itertools}
    ops = {"relu_dropout": relu_dropout, "partial_activation": partial_activation}
    return {**names, **ops, "fusedlab": fusedlab}


def run_cell(source, namespace):
    file = f"<cell {next(_cells)}>"
    linecache.cache[file] = (len(source), None, source.splitlines(True), file)
    exec(compile(source, file, "exec"), namespace)


def graded(source, namespace=None):
    return grade(*submitted(source, namespace))


def submitted(source, namespace=None):
    """Run the cell, and return the name and the answer that its own decorator was given."""
    namespace, asked = namespace or imports(), []

    def exercise(name):
        return lambda answer: asked.append((name, answer)) or answer

    namespace["lab"] = SimpleNamespace(exercise=exercise)
    run_cell(source, namespace)
    (submission,) = asked
    return submission
