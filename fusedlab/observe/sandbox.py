"""Let a trial run scribble on an object, and put everything back afterwards."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor


@contextmanager
def sandboxed(thing: object, spare: Callable[[Tensor], Tensor] = lambda t: t) -> Iterator[None]:
    """Give the object copies of its lists and dicts for a while, and spares of its tensors."""

    def stand_in(value: Any, depth: int) -> Any:
        if isinstance(value, Tensor):
            return spare(value)
        if not depth or not isinstance(value, (list, dict, set)) or not _is_builtin(value):
            return value
        twin = copy.copy(value)
        if not isinstance(twin, set):
            for key in list(twin) if isinstance(twin, dict) else range(len(twin)):
                twin[key] = stand_in(twin[key], depth - 1)
        return twin

    attributes = vars(thing)
    original = dict(attributes)
    try:
        attributes.update({name: stand_in(value, 2) for name, value in original.items()})
        yield
    finally:
        attributes.clear()
        attributes.update(original)


def _is_builtin(container: object) -> bool:
    return type(container).__module__ in ("builtins", "collections")
