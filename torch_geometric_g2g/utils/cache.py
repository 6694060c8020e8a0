"""Caches recent values, within a limit on their size."""

import threading
from collections import OrderedDict
from collections.abc import Hashable
from typing import Any

MAX_EDGES = 2**21  # About 60 MB.
_OVERHEAD = 64  # What an entry costs apart from its edges, in edges.


class SizeLimitedCache:
    """Holds the newest value whatever its size, and earlier ones up to
    ``MAX_EDGES`` in all. A copy or a pickle of it is empty.
    """

    def __init__(self) -> None:
        self._values: OrderedDict[Hashable, tuple[Any, int]] = OrderedDict()
        self._load, self._lock = 0, threading.Lock()

    def get(self, key: Hashable) -> Any:
        return self._values.get(key, (None,))[0]

    def put(self, key: Hashable, value: Any, edges: int) -> None:
        with self._lock:
            self._load += edges + _OVERHEAD - self._values.pop(key, (None, 0))[1]
            self._values[key] = value, edges + _OVERHEAD
            while self._load > MAX_EDGES and len(self._values) > 1:
                self._load -= self._values.popitem(last=False)[1][1]

    def __reduce__(self) -> tuple[Any, ...]:
        return SizeLimitedCache, ()
