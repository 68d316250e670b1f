import os
import signal
import time

import psutil
import pytest

from evowire.parallel import fork_pool
from evowire.parallel.fork_pool import open_fork_pool
from tests.helpers import make_numeric_table, run_small_search

pytestmark = pytest.mark.skipif(not psutil.LINUX, reason="only Linux forks")
PARENT_PID = os.getpid()


@pytest.fixture(autouse=True)
def check_no_leaked_workers():
    initial_children = set(psutil.Process().children())
    yield
    assert set(psutil.Process().children()) <= initial_children


@pytest.fixture(autouse=True)
def allow_forking(monkeypatch):
    """Disable the fork safety check, which test_fork_safety.py covers.

    Other tests leave TensorFlow and threads in this process.
    """
    monkeypatch.setattr(fork_pool, "find_fork_hazard", lambda: None)


def make_synchronized_task(marker_file, worker_action):
    """Return a task function that blocks in the parent until a worker has received an item.

    A worker creates `marker_file` and then calls `worker_action`.
    """

    def run_task(item):
        if os.getpid() != PARENT_PID:
            marker_file.touch()
            worker_action()
        while not marker_file.exists():
            time.sleep(0.001)
        return item, os.getpid()

    return run_task


@pytest.mark.parametrize("item_count", [2, 33, 5000])
def test_map_preserves_order_and_uses_worker_processes(item_count, tmp_path):
    function = make_synchronized_task(tmp_path / "marker", lambda: None)
    with open_fork_pool(3) as parallel_map:
        items, pids = zip(*parallel_map(function, range(item_count)), strict=True)
        assert items == tuple(range(item_count))
        assert set(pids) - {PARENT_PID}
        assert parallel_map(abs, [-1, -2]) == [1, 2]
        assert parallel_map(abs, []) == []


@pytest.fixture
def logged_warnings(monkeypatch):
    """Collect logged warnings. `caplog` would miss them, as the CLI disables propagation."""
    messages = []
    monkeypatch.setattr(
        fork_pool.logger, "warning", lambda template, *values: messages.append(template % values)
    )
    return messages


@pytest.mark.parametrize(
    ("inject_fault", "expected"),
    [
        (lambda: os.kill(os.getpid(), signal.SIGKILL), "died"),
        (lambda: 1 / 0, "ZeroDivisionError"),
        (lambda: time.sleep(99), "timed out"),
    ],
)
def test_worker_failure_is_logged_and_items_are_recomputed(
    inject_fault, expected, tmp_path, monkeypatch, logged_warnings
):
    if expected == "timed out":
        monkeypatch.setattr(fork_pool, "_TIMEOUT_SECONDS", 0.1)
        monkeypatch.setattr(fork_pool, "_TIMEOUT_FACTOR", 0)
    function = make_synchronized_task(tmp_path / "marker", inject_fault)
    with open_fork_pool(2) as parallel_map:
        for _ in range(2):
            assert parallel_map(function, range(6)) == [(item, PARENT_PID) for item in range(6)]
    assert expected in logged_warnings[0]
    if expected == "timed out":  # The second call does not fork.
        assert len(logged_warnings) == 1


def test_fork_failure_is_logged(monkeypatch, logged_warnings):
    def raise_fork_error():
        raise BlockingIOError("too many processes")

    monkeypatch.setattr(os, "fork", raise_fork_error)
    with open_fork_pool(2) as parallel_map:
        assert parallel_map(abs, [-1, -2]) == [1, 2]
    assert logged_warnings == ["Only 0 of 1 worker processes started: too many processes"]


def test_exception_propagates_and_leaves_no_pending_tasks(logged_warnings):
    def compute_reciprocal(item):
        return 1 / item

    with open_fork_pool(2) as parallel_map:
        with pytest.raises(ZeroDivisionError):
            parallel_map(compute_reciprocal, [0] * 50)
        assert parallel_map(compute_reciprocal, [1, 2]) == [1, 0.5]
    assert not logged_warnings


def test_front_is_independent_of_job_count():
    serial_front = run_small_search(make_numeric_table(), jobs=1, teacher=True).front
    parallel_front = run_small_search(make_numeric_table(), jobs=3, teacher=True).front
    assert serial_front.equals(parallel_front)


def test_custom_objective_runs_in_parent_process():
    def record_pid(network, train_rows, test_rows):
        caller_pids.append(os.getpid())
        return 1.0

    caller_pids = []
    run = run_small_search(make_numeric_table(), jobs=3, objectives=["test_error", record_pid])
    assert len(caller_pids) >= run.state.evaluations - run.state.failures
