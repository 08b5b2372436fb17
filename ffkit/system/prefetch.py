"""Prefetching in threads, for work that releases the GIL: decoding, reading and compressing."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor


def map_with_prefetch[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], *, threads: int, prefetch_count: int
) -> Iterator[Result]:
    """Like `map`, but with up to `prefetch_count` calls submitted before their results are consumed."""
    if not prefetch_count:
        yield from map(function, items)
        return
    with ThreadPoolExecutor(threads) as pool:
        pending: deque[Future[Result]] = deque()
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > prefetch_count:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
