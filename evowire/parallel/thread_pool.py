"""A parallel map over threads."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Protocol


class ParallelMap(Protocol):
    def __call__[Item, Result](
        self, function: Callable[[Item], Result], items: Sequence[Item]
    ) -> list[Result]:
        """Return the result of `function` for each of `items`, in order."""


@contextmanager
def open_thread_pool(jobs: int) -> Iterator[ParallelMap]:
    """Yield a map over `jobs` threads. They are joined on exit, so that forking is safe again."""
    if jobs == 1:
        yield lambda function, items: [function(item) for item in items]
        return

    with ThreadPoolExecutor(jobs) as executor:
        yield lambda function, items: list(executor.map(function, items))
