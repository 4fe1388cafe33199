"""A `map` that computes results in threads before they are requested."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import torch


def map_with_prefetch[T, R](
    function: Callable[[T], R], items: Iterable[T], thread_count: int, prefetch_count: int = 0
) -> Iterator[R]:
    """Yields `map(function, items)` in order, with `max(thread_count, prefetch_count)` calls in flight.

    With `thread_count=0`, `function` runs in the calling thread.
    """
    if thread_count == 0:
        yield from map(function, items)
        return
    with ThreadPoolExecutor(thread_count, initializer=torch.set_num_threads, initargs=(1,)) as executor:
        futures: deque[Future[R]] = deque()
        for item in items:
            futures.append(executor.submit(function, item))
            if len(futures) > max(thread_count, prefetch_count):
                yield futures.popleft().result()
        while futures:
            yield futures.popleft().result()
