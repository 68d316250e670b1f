"""A private pool of worker processes for Keras. It does not affect the caller's joblib pool."""

import os
import pickle
import shutil
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from uuid import uuid4

import cloudpickle
import joblib
import numpy as np
import psutil
from joblib.externals.loky import BrokenProcessPool, ProcessPoolExecutor

from evowire.errors import EvoWireError
from evowire.network.backend import limit_threads
from evowire.parallel.thread_pool import ParallelMap

_MAX_CONSECUTIVE_FAILURES = 4  # After this many pool failures with no result between, `map` raises.
_SINGLE_THREAD_ENVIRONMENT = dict.fromkeys(
    ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1"
)


def _create_executor(jobs: int, initializer: Callable[[], object], temp_directory: str) -> Any:
    """Return a loky executor with `jobs` worker processes, each of which calls `initializer`.

    A process is used even if `jobs` is 1, because loky restarts a worker whose memory grows, which
    bounds TensorFlow's memory leaks.
    """
    initialize_worker = partial(_initialize_worker, initializer, os.getpid(), temp_directory)
    return ProcessPoolExecutor(jobs, initializer=initialize_worker, env=_SINGLE_THREAD_ENVIRONMENT)


@contextmanager
def open_process_pool(jobs: int, initializer: Callable[[], object]) -> Iterator[ParallelMap]:
    """Yield a map over `jobs` processes, each of which calls `initializer` when it starts.

    If a worker dies, the pool is restarted and the unfinished items are resubmitted. The map raises
    EvoWireError after `_MAX_CONSECUTIVE_FAILURES` failures with no result between them.
    """
    executor: Any

    def map_items(function: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
        nonlocal executor
        payload_path = _write_payload(function, Path(temp_directory))
        results: dict[int, Any] = {}
        failure_count = 0
        while len(results) < len(items):
            futures: dict[int, Future[Any]] = {}
            with suppress(BrokenProcessPool):
                for index, item in enumerate(items):
                    if index not in results:
                        futures[index] = executor.submit(_run_task, payload_path, item)
            for index, future in futures.items():
                with suppress(BrokenProcessPool):
                    results[index] = future.result()
                    failure_count = 0
            if len(results) < len(items):
                failure_count += 1
                if failure_count == _MAX_CONSECUTIVE_FAILURES:
                    raise EvoWireError(
                        "Worker processes died repeatedly, most likely for lack of memory. "
                        "Resume with fewer --jobs."
                    )
                executor = _create_executor(jobs, initializer, temp_directory)
        return [results[index] for index in range(len(items))]

    with TemporaryDirectory(prefix="evowire-") as temp_directory:
        executor = _create_executor(jobs, initializer, temp_directory)
        try:
            # Initialize every worker now, so that start-up does not count as search time.
            map_items(time.sleep, [0.2] * jobs)
            yield map_items
        finally:
            executor.shutdown(kill_workers=True)


def _write_payload(function: Callable[[Any], Any], directory: Path) -> Path:
    """Pickle `function` to a new file in `directory`, and return the file's path.

    Earlier files in `directory` are deleted. Workers memory-map the function's arrays from the new
    file instead of copying them.
    """
    buffers: list[pickle.PickleBuffer] = []
    pickled_function = cloudpickle.dumps(function, 5, buffers.append)
    # Windows can neither delete nor overwrite a file that a worker still maps.
    for previous_file in directory.iterdir():
        with suppress(PermissionError):
            previous_file.unlink()
    payload_path = directory / uuid4().hex
    arrays = [np.frombuffer(buffer.raw(), np.uint8) for buffer in buffers]
    joblib.dump((pickled_function, arrays), payload_path)
    return payload_path


def _run_task(payload_path: Path, item: Any) -> Any:
    pickled_function, buffers = joblib.load(payload_path, mmap_mode="c")
    return pickle.loads(pickled_function, buffers=buffers)(item)


def _wait_for_exit(pid: int) -> None:
    """Block until process `pid` has exited, polling every 0.5 s.

    This uses psutil, because on Windows `os.getppid` does not change when the parent exits.
    """
    with suppress(psutil.NoSuchProcess):
        process = psutil.Process(pid)
        while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.5)


def _initialize_worker(
    initializer: Callable[[], object], parent_pid: int, temp_directory: str
) -> None:
    def exit_with_parent() -> None:
        _wait_for_exit(parent_pid)
        shutil.rmtree(temp_directory, ignore_errors=True)  # It contains the user's data.
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent handles Ctrl-C.
    threading.Thread(target=exit_with_parent, daemon=True).start()
    limit_threads(1)
    initializer()
