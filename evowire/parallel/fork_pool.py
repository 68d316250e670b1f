"""A parallel map over forked worker processes, which share no GIL.

A worker starts in milliseconds and shares the parent's memory, rows and kernels included. The
parent recomputes any item that a worker fails to return, so an exception is raised there too.
"""

import gc
import logging
import os
import pickle
import signal
import sys
import threading
import time
import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing.connection import Connection, Pipe
from types import FrameType
from typing import Any, NoReturn

from threadpoolctl import threadpool_limits

from evowire.parallel.thread_pool import ParallelMap, open_thread_pool

logger = logging.getLogger("evowire")

# This many two-byte task indices fit in any pipe buffer. With more items, a task covers several.
_MAX_TASKS = 2048
# The parent waits for its workers for this many seconds, plus this multiple of its own work time.
_TIMEOUT_SECONDS = 10.0
_TIMEOUT_FACTOR = 50.0
# In a forked process, a call to a Keras backend deadlocks on the parent's thread pools.
_FORK_UNSAFE_MODULES = ("tensorflow", "jax", "torch")
# Jupyter's and tqdm's service threads only do I/O, and hold no lock that a worker needs.
_SERVICE_PACKAGES = frozenset(
    {"ipykernel", "IPython", "jupyter_client", "traitlets", "zmq", "tqdm"}
)
_SUPPORT_PACKAGES = sys.stdlib_module_names | {"tornado", "decorator"}


@contextmanager
def open_fork_pool(jobs: int, use_thread_fallback: bool = True) -> Iterator[ParallelMap]:
    """Yield a map over `jobs` processes. The mapped function must be pure.

    If forking is unsafe, the map uses `jobs` threads if `use_thread_fallback` is set, and otherwise
    the calling thread.
    """
    pool = _ForkPool(jobs, fallback_jobs=jobs if use_thread_fallback else 1)
    try:
        yield pool.map
    finally:
        pool.close()


def find_fork_hazard() -> str | None:
    """Return the reason why forking is unsafe at this moment, or None if it is safe."""
    if sys.platform != "linux":
        return f"the platform is {sys.platform}"
    if threading.current_thread() is not threading.main_thread():
        return "the caller is not the main thread"
    for module_name in _FORK_UNSAFE_MODULES:
        if sys.modules.get(module_name):
            return f"{module_name} is imported"
    # Another thread can hold a lock that the worker inherits. If it is inside OpenBLAS, `os.fork`
    # itself deadlocks. Unlike `threading.enumerate`, this includes threads started by C code.
    for thread_id, frame in sys._current_frames().items():
        if thread_id != threading.get_ident() and not _is_service_thread(frame):
            return "another thread is running"
    return None


def _is_service_thread(frame: FrameType) -> bool:
    """Return whether the stack of `frame` uses `_SERVICE_PACKAGES` and no application code.

    Application code is any package outside `_SERVICE_PACKAGES` and `_SUPPORT_PACKAGES`.
    """
    packages = {
        str(stack_frame.f_globals.get("__name__")).partition(".")[0]
        for stack_frame, _ in traceback.walk_stack(frame)
    }
    packages -= _SUPPORT_PACKAGES
    return bool(packages) and packages <= _SERVICE_PACKAGES


class _ForkPool:
    """A pool whose parent and workers read task indices from one pipe, which balances the load.

    Workers inherit the function, so each new function requires a new safety check and fork.
    """

    def __init__(self, jobs: int, fallback_jobs: int) -> None:
        self.jobs = jobs
        self.fallback_jobs = fallback_jobs
        self.parent_pid = os.getpid()
        self.function: Callable[[Any], Any] | None = None
        self.workers: dict[int, Connection] = {}  # The keys are process ids.
        self.fallback_map: ParallelMap | None = None
        self.resources = ExitStack()  # This holds the pipe or threads of the current function.
        self.has_timed_out = False

    def map(self, function: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
        """Return the result of `function` for each of `items`, in order.

        The load is balanced best if `items` are sorted by decreasing run time.
        """
        if self.jobs == 1 or len(items) < 2:
            return [function(item) for item in items]
        if function is not self.function:
            self.close()
            self._start_workers(function, min(self.jobs, len(items)) - 1)
        if self.fallback_map:
            return self.fallback_map(function, items)
        try:
            results, tracebacks = self._run_with_workers(function, items)
        except BaseException:
            self.close()  # Unread tasks and replies would corrupt the next call.
            raise
        for index, item in enumerate(items):
            if index not in results:
                results[index] = function(item)
        # An exception that recurs in the parent has propagated by now, and needs no log record.
        for worker_traceback in tracebacks:
            logger.warning(
                "A worker process failed, and its items were recomputed:\n%s", worker_traceback
            )
        return [results[index] for index in range(len(items))]

    def close(self) -> None:
        """Terminate the workers or join the threads. A later `map` starts new ones."""
        self.function = self.fallback_map = None
        while self.workers:
            pid, connection = self.workers.popitem()
            with suppress(ProcessLookupError, ChildProcessError):
                os.kill(pid, signal.SIGKILL)
                os.waitpid(pid, 0)
            connection.close()
        self.resources.close()

    def _start_workers(self, function: Callable[[Any], Any], worker_count: int) -> None:
        self.function = function
        hazard = "a worker process has timed out" if self.has_timed_out else find_fork_hazard()
        if hazard:
            logger.debug("Using %d thread(s) instead of forking: %s.", self.fallback_jobs, hazard)
            self.fallback_map = self.resources.enter_context(open_thread_pool(self.fallback_jobs))
            return
        self.task_reader, self.task_writer = os.pipe()
        self.resources.callback(os.close, self.task_reader)
        self.resources.callback(os.close, self.task_writer)
        os.set_blocking(self.task_reader, False)
        # Workers inherit the limit: with more threads, GNU OpenMP would wait for the parent's pool.
        # Python's warning about threads also counts BLAS's idle pool and the service threads.
        with (
            threadpool_limits(1),
            warnings.catch_warnings(action="ignore", category=DeprecationWarning),
        ):
            try:
                for _ in range(worker_count):
                    self._fork_worker(function)
            except OSError as error:
                logger.warning(
                    "Only %d of %d worker processes started: %s",
                    len(self.workers),
                    worker_count,
                    error,
                )

    def _fork_worker(self, function: Callable[[Any], Any]) -> None:
        parent_end, worker_end = Pipe()
        with worker_end:
            pid = os.fork()
            if pid == 0:
                self._serve_parent(function, worker_end, parent_end)
            self.workers[pid] = parent_end

    def _serve_parent(
        self, function: Callable[[Any], Any], worker_end: Connection, parent_end: Connection
    ) -> NoReturn:
        """Run a worker's loop: receive items on `worker_end`, and send a dict of results by index.

        On an exception, send its traceback as a string instead and exit the process.
        """
        try:
            gc.freeze()  # Only the parent may finalize inherited objects.
            parent_end.close()
            while True:
                worker_end.send(self._run_tasks(function, worker_end.recv()))
        except Exception:
            worker_end.send(traceback.format_exc())
        finally:
            os._exit(0)

    def _run_with_workers(
        self, function: Callable[[Any], Any], items: Sequence[Any]
    ) -> tuple[dict[int, Any], list[str]]:
        """Map `function` over `items` in the parent and the workers.

        Return the results by item index, without those of failed workers, and the tracebacks that
        workers sent. If any worker fails, the pool is closed.
        """
        start_time = time.monotonic()
        payload = pickle.dumps(items, 5)
        task_indices = range(min(len(items), _MAX_TASKS))
        os.write(self.task_writer, b"".join(index.to_bytes(2) for index in task_indices))
        for connection in self.workers.values():
            with suppress(OSError):  # `_receive_reply` reports a dead worker.
                connection.send_bytes(payload)
        results = self._run_tasks(function, items)
        timeout = _TIMEOUT_SECONDS + _TIMEOUT_FACTOR * (time.monotonic() - start_time)
        deadline = time.monotonic() + timeout
        tracebacks = []
        success_count = 0
        for pid, connection in self.workers.items():
            reply = self._receive_reply(pid, connection, deadline)
            if isinstance(reply, str):
                tracebacks.append(reply)
            elif reply is not None:
                results |= reply
                success_count += 1
        if success_count < len(self.workers):
            self.close()
        return results, tracebacks

    def _receive_reply(
        self, pid: int, connection: Connection, deadline: float
    ) -> dict[int, Any] | str | None:
        """Return the results by item index, or the traceback string, that worker `pid` sends.

        Log a warning and return None if the worker dies or `deadline` (a `time.monotonic` value)
        passes. A timeout also sets `has_timed_out`.
        """
        try:
            if connection.poll(max(deadline - time.monotonic(), 0)):
                reply: dict[int, Any] | str = connection.recv()
                return reply
        except EOFError, OSError:
            logger.warning(
                "Worker process %d died, possibly for lack of memory. Recomputing its items.", pid
            )
        else:
            self.has_timed_out = True
            logger.warning("Worker process %d timed out. Recomputing its items.", pid)
        return None

    def _run_tasks(self, function: Callable[[Any], Any], items: Sequence[Any]) -> dict[int, Any]:
        results = {}
        while self.parent_pid in (os.getpid(), os.getppid()):  # An orphaned worker stops.
            try:
                task_index = int.from_bytes(os.read(self.task_reader, 2))
            except BlockingIOError:  # The task pipe is empty.
                break
            for index in range(task_index, len(items), _MAX_TASKS):
                results[index] = function(items[index])
        return results
