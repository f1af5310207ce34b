"""What `measure` and `estimate` share: watch a run, and then sum up its books."""

from collections.abc import Iterator
from functools import partial

from fusedlab.draw.tables import size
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
        tell(holdings.hooks.look_again)
    finally:
        holdings.books.close()
        holdings.owners.forget()


def sum_up(holdings: Holdings, stream: Stream, device: str, estimated: bool) -> Usage:
    if blind_spots := holdings.interceptor.blind_spots:
        raise RuntimeError(f"the saved bytes would be too low: could not see {blind_spots[0]}")
    books = holdings.books
    if lost := holdings.hooks.lost_bytes:
        books.cannot_count(f"whatever saved-tensor hooks keep in place of {size(lost)}")
    blocks = [block for block in books.blocks if estimated or block.device == device]
    holds = [h for h in books.holds if h.counts and (estimated or h.block.device == device)]
    history, most = replay(stream, blocks, holds), at_the_most(holds)
    held = tuple(
        Held(block.bytes, save.node or "unknown", save.place, save.slot, save.shape, save.dtype)
        for block, save in ((hold.block, hold.save) for hold in most)
    )
    return Usage(
        device,
        estimated,
        held=held,
        unseen=tuple(books.unseen),
        lean_would_free=holdings.forecast.freed_bytes(most),
        **history._asdict(),
    )
