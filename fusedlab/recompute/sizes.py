"""A number of bytes, as a user writes it."""

import math
import re
from numbers import Real

_UNITS = {"b": 1} | {
    f"{prefix}{suffix}": base**power
    for power, prefix in enumerate("kmgt", start=1)
    for suffix, base in (("b", 1000), ("ib", 1024))
}
_SIZE = re.compile(r"\s*(\d+\.?\d*|\.\d+)\s*([a-zA-Z]*)\s*")


def parse_size(size: object, name: str) -> int:
    """Bytes, from a number or from text such as "2GiB". An error calls the size by `name`."""
    wanted = f'{name} must be a number of bytes, or text such as "512MiB" or "2GB", not {size!r}'
    if isinstance(size, str):
        match = _SIZE.fullmatch(size)
        if not match or (unit := match[2].lower() or "b") not in _UNITS:
            raise ValueError(wanted)
        nbytes = float(match[1]) * _UNITS[unit]
    elif isinstance(size, Real) and not isinstance(size, bool):
        nbytes = float(size)
    else:
        raise TypeError(wanted)
    if not 0 <= nbytes < math.inf or 0 < nbytes < 1:  # the last would be meant as a share
        raise ValueError(wanted)
    return int(nbytes)
