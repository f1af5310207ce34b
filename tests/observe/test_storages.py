import threading

import pytest
import torch
from torch.utils.dlpack import to_dlpack

from fusedlab.observe import internals, storages
from fusedlab.observe.storages import StorageTable


def test_a_table_has_one_item_for_all_views_and_keeps_nothing_alive():
    table, x = StorageTable((freed := []).append), torch.ones(8)
    table[x.untyped_storage()] = "first"
    table[x[2:].untyped_storage()] = "second"
    assert (table.get(x.view(2, 4).untyped_storage()), table.values()) == ("second", ["second"])
    assert x.clone().untyped_storage() not in table
    del x
    assert (freed, table.values()) == (["second"], [])


def test_a_cleared_table_reports_no_free():
    table, x = StorageTable((freed := []).append), torch.ones(8)
    table[x.untyped_storage()] = "item"
    table.clear()
    del x
    assert freed == []


def on_a_thread(x):
    (thread := threading.Thread(target=x.data.add_, args=[1])).start()
    thread.join()


WRITES = {
    "an op": lambda x: x.add_(1),
    "a view": lambda x: x[2:].zero_(),
    ".data": lambda x: x.data.mul_(2),
    "NumPy": lambda x: x.numpy().fill(3),
    "DLPack": lambda x: torch.from_dlpack(to_dlpack(x)).add_(1),
    "another thread": on_a_thread,
}


@pytest.mark.parametrize("write", WRITES)
def test_a_watched_storage_shows_any_write_and_never_moves(write):
    x, expected = torch.ones(8), torch.ones(8)
    address = internals.address_of(x)
    assert storages.watch_for_writes(x)
    x.clone()
    assert storages.is_unwritten(x)
    for each in (x, expected):
        WRITES[write](each)
    assert not storages.is_unwritten(x)
    assert (internals.address_of(x), x.tolist()) == (address, expected.tolist())


@pytest.mark.parametrize(
    "make",
    [lambda: torch.ones(8).share_memory_(), lambda: torch.from_numpy(torch.ones(8).numpy())],
    ids=["shared memory", "NumPy's memory"],
)
def test_memory_that_others_own_is_not_watched_and_stays_theirs(make):
    x = make()
    before = (x.data_ptr(), x.is_shared())
    assert not storages.watch_for_writes(x)
    assert (x.data_ptr(), x.is_shared()) == before


def test_tensors_on_a_storage_are_counted_wherever_they_are_held():
    x = torch.ones(8, requires_grad=True).exp()  # its node saves a second tensor on the storage
    storage, view = x.untyped_storage(), x.detach()[2:]
    before = storages.tensors_on(storage)
    x.sum().backward()
    assert storages.tensors_on(storage) == before - 1
    del x, view
    assert storages.tensors_on(storage) == 0


@pytest.mark.parametrize(
    "view", [lambda x: x, lambda x: x.T, lambda x: x[1:, ::2], lambda x: x[1].expand(3, 6)]
)
def test_an_exact_copy_lies_as_the_original_does(view):
    x = view(torch.randn(4, 6))
    copy = storages.exact_copy(x)
    assert torch.equal(copy, x)
    assert (copy.stride(), copy.data_ptr() % 64) == (x.stride(), x.data_ptr() % 64)
    assert copy.untyped_storage() is not x.untyped_storage()


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr, torch.sparse_csc], ids=str)
def test_the_parts_of_a_sparse_tensor_hold_its_values(layout):
    x = torch.eye(3).to_sparse(layout=layout)
    storages.parts_of(x)[0].mul_(2)
    assert torch.equal(x.to_dense(), 2 * torch.eye(3))


@pytest.mark.parametrize(
    "view", [lambda x: x, lambda x: x.T, lambda x: x[1:, ::2], lambda x: x[0].expand(3, 6)]
)
def test_a_snapshot_keeps_the_strides_and_the_old_values(view):
    x = torch.arange(24.0).view(4, 6)
    expected, snapshot = view(x.clone()), storages.snapshot_of(view(x))
    x.zero_()
    assert (snapshot.tolist(), snapshot.stride()) == (expected.tolist(), expected.stride())


def test_a_snapshot_of_one_column_does_not_copy_the_whole_matrix():
    column = torch.ones(200, 200)[:, 0]
    assert storages.snapshot_of(column).untyped_storage().nbytes() == column.nbytes
