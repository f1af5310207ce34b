"""What `measure` and `estimate` share: watch a run, and then sum up its books."""

from collections.abc import Iterator
from functools import partial

from fusedlab.memory.books import Stream
from fusedlab.memory.data import Held, Usage
from fusedlab.memory.holdings import Holdings
from fusedlab.memory.replay import at_the_most, replay
from fusedlab.observe.interrupts import interrupt_safe
from fusedlab.observe.steps import after_each_step


@interrupt_safe
def keeping_books(holdings: Holdings) -> Iterator[None]:
    """For use while the holdings' interceptor observes."""
    tell = holdings.interceptor.tell
    try:
        with after_each_step(partial(tell, holdings.owners.after_step)):
            yield
        tell(holdings.look_again)
    finally:
        holdings.books.close()


def sum_up(holdings: Holdings, stream: Stream, device: str, estimated: bool) -> Usage:
    books = holdings.books
    blocks = [block for block in books.blocks if estimated or block.device == device]
    holds = [hold for hold in books.holds if estimated or hold.block.device == device]
    history, most = replay(stream, blocks, holds), at_the_most(holds)
    held = tuple(
        Held(block.bytes, save.node or "unknown", save.place, save.slot, save.shape, save.dtype)
        for block, save in ((hold.block, hold.save) for hold in most)
    )
    return Usage(
        device,
        estimated,
        held=held,
        unseen=holdings.unseen(),
        **history._asdict(),
    )
