import asyncio
from collections import deque
from concurrent.futures import Future
from functools import partial
from types import SimpleNamespace
from typing import TypeVar

import pytest
import torch
from torch import nn

from fusedlab.observe.objects import tensors_in, tensors_inside, walk


class Slotted:
    __slots__ = ("empty", "item")

    def __init__(self, item):
        self.item = item

    def method(self):
        pass


HOLDERS = {
    "attribute": lambda x: SimpleNamespace(item=x),
    "containers": lambda x: {"a": [(1, deque([x]))]},
    "slot": Slotted,
    "closure": lambda x: lambda: x,
    "default": lambda x: lambda item=x: None,
    "partial": lambda x: partial(print, end=x),
    "method": lambda x: Slotted(x).method,
}


@pytest.mark.parametrize("name", HOLDERS)
def test_the_path_that_is_found_leads_to_the_tensor(name):
    x = torch.ones(1)
    roots = {"holder": HOLDERS[name](x)}
    (path,) = (found.path for found in walk(roots) if found.value is x)
    assert eval(path, roots) is x


def test_the_nearest_way_is_found_and_a_cycle_ends():
    x = torch.ones(1)
    ring = [[x], x]
    ring.append(ring)
    assert [found.path for found in walk({"ring": ring})] == ["ring", "ring[0]", "ring[1]"]


def test_none_of_an_objects_own_code_runs():
    def fail(*args):
        raise AssertionError

    methods = dict.fromkeys(["__getattribute__", "__iter__", "__len__", "__eq__", "items"], fail)
    x = torch.ones(1)
    plain = type("Plain", (), methods)()
    object.__setattr__(plain, "item", x)
    for holder in (type("Map", (dict,), methods)(a=x), type("List", (list,), methods)([x]), plain):
        assert tensors_inside(holder)[0] is x


def test_odd_objects_hold_no_tensor_and_raise_nothing():
    loop = asyncio.new_event_loop()
    odd = [TypeVar("T"), Future(), loop.create_future(), (n for n in [1]), list[int], range(3)]
    assert tensors_inside(odd) == []
    loop.close()


def test_a_walk_stops_at_its_limit_and_data_stops_at_a_model():
    chain = x = torch.ones(1)
    for _ in range(50):
        chain = [chain]
    assert len(list(walk({"chain": chain}, limit=10))) == 11
    assert tensors_inside([nn.Linear(1, 1), chain]) == [x]


def test_a_calls_tensors_come_in_order_and_only_through_containers():
    a, b, c = torch.arange(3).unbind()
    assert tensors_in((a, [1, {"key": b}], SimpleNamespace(item=a), c)) == [a, b, c]
