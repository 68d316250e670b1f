"""A parallel map that collects the requests of concurrent calls and handles them as one batch.

Each call runs in a thread, which blocks while its request is pending. The code that evaluates one
offspring therefore also works with an engine that trains a whole generation at once.
"""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from queue import SimpleQueue
from typing import Any, NamedTuple

BatchHandler = Callable[[Sequence[Any]], list[Any]]

_MAX_THREADS = 1024  # Operating systems allow a few thousand threads per process.
_thread_state = threading.local()


def submit_request[Request, Response](
    request: Request, handle_batch: Callable[[Sequence[Request]], list[Response]]
) -> Response:
    """Return the response of `handle_batch` to `request`.

    Under `map_with_batching`, the batch also holds the requests of the concurrent calls.
    """
    if not hasattr(_thread_state, "enqueue_request"):
        return handle_batch([request])[0]
    response: Response = _thread_state.enqueue_request(request, handle_batch)
    return response


def map_with_batching(function: Callable[[Any], Any], items: Sequence[Any], jobs: int) -> list[Any]:
    """Return the result of `function` for each of `items`, batching its `submit_request` calls.

    Each item has its own thread. At most `jobs` threads run at a time, not counting those that wait
    for a response.
    """
    results = []
    for start in range(0, len(items), _MAX_THREADS):
        results.extend(_RequestBatcher(jobs).map(function, items[start : start + _MAX_THREADS]))
    return results


class _PendingRequest(NamedTuple):
    item_index: int
    request: Any
    handle_batch: BatchHandler
    future: Future[Any]


class _RequestBatcher:
    """Runs one thread per item, and handles a batch whenever all threads are blocked or done."""

    def __init__(self, jobs: int) -> None:
        self.semaphore = threading.Semaphore(jobs)
        self.events: SimpleQueue[_PendingRequest | None] = SimpleQueue()  # None: a call has ended.
        self.response_futures: list[Future[Any]] = []
        self.is_closed = False

    def map(self, function: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
        with ThreadPoolExecutor(len(items)) as executor:
            try:
                call_futures = [
                    executor.submit(self._call_function, function, item_index, item)
                    for item_index, item in enumerate(items)
                ]
                batch = self._collect_batch(len(call_futures))
                while batch:
                    responses = batch[0].handle_batch([pending.request for pending in batch])
                    for pending, response in zip(batch, responses, strict=True):
                        pending.future.set_result(response)
                    batch = self._collect_batch(len(batch))
            finally:
                self.is_closed = True
                for future in self.response_futures:
                    future.cancel()
        return [future.result() for future in call_futures]

    def _collect_batch(self, running_count: int) -> list[_PendingRequest]:
        """Wait until each of `running_count` calls has submitted a request or ended.

        Return the requests in item order, so that a batch does not depend on thread scheduling.
        """
        events = [self.events.get() for _ in range(running_count)]
        return sorted(filter(None, events), key=lambda pending: pending.item_index)

    def _call_function(self, function: Callable[[Any], Any], item_index: int, item: Any) -> Any:
        def enqueue_request(request: Any, handle_batch: BatchHandler) -> Any:
            future: Future[Any] = Future()
            self.response_futures.append(future)
            if self.is_closed:
                raise CancelledError
            self.semaphore.release()
            try:
                self.events.put(_PendingRequest(item_index, request, handle_batch, future))
                return future.result()
            finally:
                self.semaphore.acquire()

        _thread_state.enqueue_request = enqueue_request
        try:
            with self.semaphore:
                return None if self.is_closed else function(item)
        finally:
            self.events.put(None)
