"""What the CPU kernels do only for very large tensors, tried without the memory for one."""

import re
from pathlib import Path

import pytest
import torch

from fusedlab.functional import relu_dropout
from fusedlab.ops.cpu import launch
from fusedlab.ops.cpu.draws import SEGMENT
from fusedlab.ops.cpu.walk import walker
from fusedlab.ops.philox import random_words
from fusedlab.ops.spec import make_spec


@pytest.mark.parametrize("first", [SEGMENT - 192, 3 * SEGMENT - 64])
def test_the_mask_is_philoxs_where_the_counters_lower_word_overflows(first):
    x, seed, spec = torch.ones(512), torch.tensor(2**40 + 7), make_spec("identity", 0.5)
    job = launch._contiguous_job("forward", spec, x.dtype, "element")
    start = x.data_ptr() - first * x.itemsize  # where element 0 would lie
    walker().ctypes(first, first + len(x), job.address, start, start, 0, seed.data_ptr())
    counters = range(first // 8, (first + len(x)) // 8)
    words = [word for counter in counters for word in random_words(counter, seed.item())]
    draws = torch.tensor([half for word in words for half in (word & 0xFFFF, word >> 16)])
    assert torch.equal(x != 0, draws >= spec.threshold)


def wants_huge_pages(x):
    address = x.data_ptr() + x.nbytes // 2
    maps = Path("/proc/self/smaps").read_text()
    for low, high, flags in re.findall(r"^(\w+)-(\w+) .*?^VmFlags:(.*?)$", maps, re.M | re.S):
        if int(low, 16) <= address < int(high, 16):
            return "hg" in flags.split()
    raise LookupError(address)


@pytest.mark.skipif(
    not Path("/sys/kernel/mm/transparent_hugepage").exists(), reason="needs Linux's huge pages"
)
def test_a_large_new_output_asks_for_huge_pages_and_the_users_own_memory_does_not():
    x = torch.ones(launch.HUGE_PAGES_FROM // 4)
    before = wants_huge_pages(x)
    assert wants_huge_pages(relu_dropout(x))
    assert wants_huge_pages(relu_dropout(x, inplace=True)) == before
