"""Opening and reading stores, for training and evaluation alike."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence

from ffkit.store import Store
from ffkit.system.files import StrPath
from ffkit.system.prefetch import map_with_prefetch

READ_THREADS = 2
PREFETCH_COUNT = 3

Stores = StrPath | Store | Sequence[StrPath | Store]


def open_stores(stores: Stores) -> list[Store]:
    """Open `stores`. A half-extracted one is an error, because its results would look like the whole dataset's."""
    sequence = [stores] if isinstance(stores, str | os.PathLike | Store) else stores
    opened = [store if isinstance(store, Store) else Store(store) for store in sequence]
    for store in opened:
        store.check_complete()
    return opened


def read_ahead[T, R](read: Callable[[T], R], requests: Iterable[T]) -> Iterator[R]:
    """Map in threads. Stores release the GIL while they read, and threads cannot outlive a killed process."""
    return map_with_prefetch(read, requests, threads=READ_THREADS, prefetch_count=PREFETCH_COUNT)
