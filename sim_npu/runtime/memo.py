"""The one memo of what follows from parameters, descriptors and chip alone, for all threads.

A key names everything that its value depends on. Neither holds a tensor or a device.
"""

import collections
from collections.abc import Callable
from typing import Any, TypeVar

MOST_ENTRIES = 8192
_entries: collections.OrderedDict[object, Any] = collections.OrderedDict()
_T = TypeVar("_T")


def remembered(key: object, make: Callable[..., _T], *args: Any) -> _T:
    """What `make(*args)` gave the first time. The oldest entry goes first, and no error stays."""
    try:
        return _entries[key]
    except KeyError:
        pass
    value = _entries.setdefault(key, make(*args))
    if len(_entries) > MOST_ENTRIES:
        _entries.popitem(last=False)
    return value
