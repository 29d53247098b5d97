"""A `map` that prefetches results on a thread pool."""

import collections
import itertools
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor


def prefetch_map[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], thread_count: int, depth: int
) -> Iterator[Result]:
    """Yields `function(item)` for `items` in order, prefetching `depth` results on `thread_count` threads."""
    pool = ThreadPoolExecutor(thread_count)

    def submit_items() -> Iterator[Future[Result]]:
        try:
            yield from (pool.submit(function, item) for item in items)
        except Exception as error:  # as with `map`, earlier results are yielded before the error is raised
            failed_future: Future[Result] = Future()
            failed_future.set_exception(error)
            yield failed_future

    try:
        futures = submit_items()
        pending = collections.deque(itertools.islice(futures, depth + 1))
        while pending:
            yield pending.popleft().result()
            pending.extend(itertools.islice(futures, 1))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
