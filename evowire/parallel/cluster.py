"""A parallel map over the workers of a Dask cluster."""

import pickle
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import contextmanager, nullcontext, suppress
from functools import cached_property, partial
from importlib import import_module
from typing import Any
from uuid import uuid4

import cloudpickle
from distributed import Client, KilledWorker, WorkerPlugin, get_worker
from distributed.client import ClosedClientError
from threadpoolctl import threadpool_limits

from evowire import __version__
from evowire.errors import EvoWireError, InputError
from evowire.network.backend import limit_threads

_CONNECT_TIMEOUT_SECONDS = 3
_WORKER_TIMEOUT_SECONDS = 10  # A worker takes a few seconds to start.
_TARGET_TASK_SECONDS = 0.25  # Dispatching a task costs a few milliseconds.
_worker_lock = threading.Lock()


@contextmanager
def connect_client(client_or_address: Any) -> Iterator[Client]:
    """Yield a Dask client, after checking that it has workers with this version of evowire.

    If `client_or_address` is a scheduler's address, a new client is created and closed on exit.
    Raise InputError if the connection or the check fails.
    """
    if not isinstance(client_or_address, Client | str):
        raise InputError(
            "dask must be a scheduler's address or a dask.distributed.Client, not "
            f"{type(client_or_address).__name__}."
        )
    try:
        client: Any = client_or_address
        if isinstance(client_or_address, str):
            client = Client(
                client_or_address, timeout=_CONNECT_TIMEOUT_SECONDS, set_as_default=False
            )
        client.nthreads()
    except (OSError, ValueError, RuntimeError) as error:
        raise InputError(
            f"Cannot connect to a Dask scheduler at {client_or_address} ({error}). "
            "Start one with: dask scheduler"
        ) from None
    with client if client is not client_or_address else nullcontext():
        try:
            client.wait_for_workers(1, _WORKER_TIMEOUT_SECONDS)
        except TimeoutError:
            address = client.scheduler.address
            raise InputError(
                "The Dask scheduler has no workers. Start one for each core with: "
                f"dask worker {address} --nworkers -1 --nthreads 1"
            ) from None

        # A nested function is pickled by value, so it also runs on a worker without evowire.
        def get_installed_version() -> str | None:
            with suppress(ImportError):
                return str(import_module("evowire").__version__)
            return None

        for worker_address, worker_version in client.run(get_installed_version).items():
            _check_version(worker_address, worker_version, __version__)
        yield client


def _check_version(worker_address: str, worker_version: str | None, client_version: str) -> None:
    if worker_version != client_version:
        installation = f"evowire {worker_version}" if worker_version else "no evowire"
        raise InputError(
            f"The Dask worker {worker_address} has {installation}, but the client has "
            f"{client_version}. Install the same version on every worker."
        )


class _FunctionPlugin(WorkerPlugin):
    """A pickled function and its data, sent once to each worker, even one that joins later."""

    def __init__(
        self, function: Callable[[Any], Any], initializer: Callable[[], None], requires_lock: bool
    ) -> None:
        self.name = f"evowire-{uuid4().hex}"
        self.client_version = __version__
        self.payload = cloudpickle.dumps((function, initializer))
        self.requires_lock = requires_lock
        self.thread_limits: Any = None

    @cached_property
    def function(self) -> Any:
        """The unpickled function. The first access initializes the worker."""
        _check_version(get_worker().address, __version__, self.client_version)
        function, initializer = pickle.loads(self.payload)
        limit_threads(1)
        initializer()
        self.thread_limits = threadpool_limits(1)  # More BLAS threads would change the rounding.
        return function

    def teardown(self, worker: Any) -> None:
        if self.thread_limits:
            self.thread_limits.restore_original_limits()


def _run_task(plugin_name: str, pickled_items: bytes) -> tuple[list[Any], float]:
    """Apply the plugin's function to each item, and return the results and the elapsed seconds."""
    plugin = get_worker().plugins[plugin_name]
    items = pickle.loads(pickled_items)
    function = plugin.function
    with _worker_lock if plugin.requires_lock else nullcontext():
        start_time = time.perf_counter()
        return [function(item) for item in items], time.perf_counter() - start_time


class ClusterMap:
    """A `ParallelMap` over Dask workers. Consecutive calls with one function send it only once.

    Each worker calls `initializer` before it first runs a function. With `requires_lock`, a worker
    runs the function on only one of its threads at a time.
    """

    def __init__(
        self, client: Client, initializer: Callable[[], None], requires_lock: bool
    ) -> None:
        self.client = client
        self.worker_options = (initializer, requires_lock)
        self.function: Any = None
        self.plugin_name = ""
        self.seconds_per_item = _TARGET_TASK_SECONDS

    def __enter__(self) -> ClusterMap:
        # Initialize every worker now, so that start-up does not count as search time.
        self(time.sleep, [0.2] * self.thread_count)
        self.seconds_per_item = _TARGET_TASK_SECONDS
        return self

    def __exit__(self, *exc_info: object) -> None:
        if self.plugin_name and self.client.status == "running":
            with suppress(OSError):
                self.client.unregister_worker_plugin(self.plugin_name)

    @property
    def thread_count(self) -> int:
        return max(sum(self.client.nthreads().values()), 1)

    def __call__(self, function: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
        try:
            if function is not self.function:
                self._register_function(function)
            return self._map_items(items)
        except KilledWorker:
            raise EvoWireError(
                "Dask workers died repeatedly, most likely for lack of memory."
            ) from None
        except (OSError, CancelledError, ClosedClientError) as error:
            raise EvoWireError(
                f"The connection to the Dask cluster is lost ({type(error).__name__}). "
                "Continue a saved run with: evowire resume"
            ) from None

    def _register_function(self, function: Callable[[Any], Any]) -> None:
        self.__exit__()
        plugin = _FunctionPlugin(function, *self.worker_options)
        self.function = function
        self.plugin_name = plugin.name
        self.client.register_plugin(plugin, name=plugin.name)

    def _map_items(self, items: Sequence[Any]) -> list[Any]:
        thread_count = self.thread_count
        estimated_seconds = len(items) * self.seconds_per_item
        tasks_per_thread = max(int(estimated_seconds / _TARGET_TASK_SECONDS / thread_count), 1)
        task_count = min(tasks_per_thread * thread_count, len(items))
        submit_task = partial(self.client.submit, _run_task, self.plugin_name, pure=False)
        futures = [submit_task(pickle.dumps(items[i::task_count])) for i in range(task_count)]
        replies = self.client.gather(futures)
        results: list[Any] = [None] * len(items)
        for task_index, (task_results, _) in enumerate(replies):
            results[task_index::task_count] = task_results
        self.seconds_per_item = sum(seconds for _, seconds in replies) / max(len(items), 1)
        return results
