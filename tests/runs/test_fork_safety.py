"""Tests of the conditions under which evowire forks. Each test runs in a new process."""

import os
import signal
import subprocess
import sys
import textwrap
from contextlib import suppress

import psutil
import pytest

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not psutil.LINUX, reason="only Linux forks")]

PRELUDE = """
import os, sys, threading, time
from evowire.parallel.fork_pool import open_fork_pool

fork_calls = []
sys.addaudithook(lambda event, _: event == "os.fork" and fork_calls.append(event))

def count_forks(parallel_map):
    fork_calls.clear()
    assert parallel_map(lambda item: -item, range(4)) == [0, -1, -2, -3]
    return len(fork_calls)
"""


def run_script(source, *arguments):
    """Run `source` after `PRELUDE`, and kill any hung worker that it leaves."""
    command = [sys.executable, "-c", PRELUDE + textwrap.dedent(source), *map(str, arguments)]
    with subprocess.Popen(command, start_new_session=True) as process:
        try:
            assert process.wait(timeout=240) == 0
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def test_fork_is_skipped_while_thread_started_after_pool_uses_blas():
    run_script("""
        import numpy as np

        def multiply_matrices():
            while not stop_event.is_set():
                np.ones((300, 300)) @ np.ones((300, 300))

        stop_event = threading.Event()
        thread = threading.Thread(target=multiply_matrices, daemon=True)
        with open_fork_pool(2) as parallel_map:
            assert count_forks(parallel_map) == 1
            thread.start()
            assert count_forks(parallel_map) == 0
            stop_event.set()
            thread.join()
            assert count_forks(parallel_map) == 1
    """)


def test_fork_is_skipped_off_main_thread_or_with_running_timer():
    run_script("""
        fork_counts = []
        with open_fork_pool(2) as parallel_map:
            thread = threading.Thread(target=lambda: fork_counts.append(count_forks(parallel_map)))
            thread.start()
            thread.join()
            timer = threading.Timer(99, print)
            timer.start()
            fork_counts.append(count_forks(parallel_map))
            timer.cancel()
        assert fork_counts == [0, 0]
    """)


def test_notebook_service_thread_allows_fork_unless_running_user_code():
    run_script("""
        from queue import SimpleQueue

        kernel_globals = {"__name__": "ipykernel.control"}
        exec("def run_task(started, tasks):\\n started.put(0)\\n tasks.get()()", kernel_globals)
        started, tasks = SimpleQueue(), SimpleQueue()
        target = kernel_globals["run_task"]
        threading.Thread(target=target, args=(started, tasks), daemon=True).start()
        started.get()
        with open_fork_pool(2) as parallel_map:
            assert count_forks(parallel_map) == 1
            tasks.put(lambda: started.put(0) or time.sleep(99))
            started.get()
            assert count_forks(parallel_map) == 0
    """)


def test_worker_can_use_openmp_after_parent_used_it():
    run_script("""
        os.environ["OMP_NUM_THREADS"] = "2"
        import logging
        import numpy as np
        from sklearn.cluster import KMeans

        def cluster_rows(seed):
            KMeans(2, random_state=seed).fit(np.random.default_rng(seed).random((2000, 2)))
            return os.getpid()

        def cluster_after_worker(seed):
            if os.getpid() == parent_pid:
                os.read(reader, 1)
            else:
                os.write(writer, b"xx")
            return cluster_rows(seed)

        parent_pid = cluster_rows(0)
        reader, writer = os.pipe()
        with open_fork_pool(2) as parallel_map:
            assert set(parallel_map(cluster_after_worker, range(2))) != {parent_pid}
    """)


@pytest.mark.keras
def test_cli_and_plots_fork_until_tensorflow_is_imported(tmp_path):
    run_script(
        """
        os.environ |= {"TTY_COMPATIBLE": "1", "TERM": "xterm"}  # This enables the live display.
        import joblib
        import evowire
        from evowire import cli
        from evowire.network.backend import load_keras
        from evowire.training.compiled.engine import load_kernels

        load_kernels()
        fork_calls.clear()
        options = "--generations 2 --population 8 --max-synapses 20 --jobs 2 --no-refit".split()
        cli.main(["run", "friedman", *options, "--out", sys.argv[1]])
        assert len(fork_calls) == 2  # One fork is for the search, and one for its results.

        joblib.cpu_count = lambda: 2
        run = evowire.load(sys.argv[1])
        run.plot(names=["pareto", "wiring"])
        assert len(fork_calls) == 3
        load_keras()
        assert all(path.stat().st_size for path in run.plot(names=["pareto", "wiring"]))
        assert len(fork_calls) == 3
        """,
        tmp_path / "run",
    )
