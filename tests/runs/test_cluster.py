"""Tests against a real Dask scheduler and worker processes on the loopback interface."""

import os
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import pandas as pd
import pytest
from distributed import Client, LocalCluster

import evowire
from evowire.parallel import cluster as cluster_module
from tests.helpers import make_numeric_table, run_cli, run_small_search

pytestmark = pytest.mark.slow

LOOPBACK_OPTIONS = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "n_workers": 0}


class LoopbackCluster:
    def __init__(self):
        self.scheduler = LocalCluster(**LOOPBACK_OPTIONS)
        self.address = self.scheduler.scheduler_address
        self.workers = []
        self.client = Client(self.address, set_as_default=False)

    def add_worker(self):
        options = ["--nthreads=1", "--no-nanny", "--no-dashboard", "--host=127.0.0.1"]
        command = [sys.executable, "-m", "dask", "worker", self.address, *options]
        self.workers.append(subprocess.Popen(command, stderr=subprocess.DEVNULL))

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        for worker in self.workers:
            worker.kill()
            worker.wait()
        self.client.close()
        self.scheduler.close()


@pytest.fixture(scope="module")
def cluster():
    with LoopbackCluster() as cluster:
        cluster.add_worker()
        cluster.add_worker()
        cluster.client.wait_for_workers(2, 60)
        yield cluster


def test_local_run_resumed_on_cluster_gives_identical_front(cluster, tmp_path):
    run_small_search(make_numeric_table(), generations=2, out=tmp_path)
    assert run_cli("resume", tmp_path, "--generations", 5, "--dask", cluster.address).exit_code == 0
    pd.testing.assert_frame_equal(
        evowire.load(tmp_path).front, run_small_search(make_numeric_table(), generations=5).front
    )
    assert evowire.load(tmp_path).settings.dask is None


def test_data_plugin_is_registered_once_and_unregistered(cluster, monkeypatch):
    registered_functions = []
    register_function = cluster_module.ClusterMap._register_function

    def record_registration(cluster_map, function):
        register_function(cluster_map, function)
        registered_functions.append(function)

    monkeypatch.setattr(cluster_module.ClusterMap, "_register_function", record_registration)
    run = run_small_search(make_numeric_table(), generations=6, refit=False, dask=cluster.client)
    assert len(registered_functions) == 2  # One is the warm-up, and the other holds the data.
    assert run.state.generation == 6
    plugins_by_worker = cluster.client.run(lambda dask_worker: list(dask_worker.plugins))
    for plugin_names in plugins_by_worker.values():
        assert not any("evowire" in name for name in plugin_names)


def test_worker_version_mismatch_is_rejected(cluster, tmp_path):
    worker = next(iter(cluster.client.nthreads()))

    def set_version(version):
        __import__("evowire").__version__ = version

    cluster.client.run(set_version, "0.0.1", workers=[worker])
    try:
        with pytest.raises(evowire.InputError, match=f"{worker} has evowire 0.0.1"):
            run_small_search(make_numeric_table(), dask=cluster.address, out=tmp_path / "run")
    finally:
        cluster.client.run(set_version, evowire.__version__)
    assert not (tmp_path / "run").exists()


def test_front_is_unchanged_when_all_workers_are_replaced(cluster, tmp_path):
    pid_file = tmp_path / "pids"
    exit_log = tmp_path / "exits"

    def exit_if_listed(network, train_rows, test_rows):
        if Path(pid_file).exists() and str(os.getpid()) in Path(pid_file).read_text().split():
            with Path(exit_log).open("a") as log_file:
                log_file.write("x")
            os._exit(1)
        return 0.0

    def replace_workers(state):
        if state.generation == 2:
            pid_file.write_text(" ".join(str(worker.pid) for worker in cluster.workers))
            cluster.add_worker()  # It takes a second to start, so it joins during a generation.

    options = {"generations": 4, "objectives": ["test_error", "synapses", exit_if_listed]}
    local_run = run_small_search(make_numeric_table(), **options)
    cluster_run = run_small_search(
        make_numeric_table(), dask=cluster.address, callback=replace_workers, **options
    )
    assert exit_log.read_text() == "xx"
    pd.testing.assert_frame_equal(cluster_run.front, local_run.front)


@pytest.mark.parametrize("delay_seconds", [0, 0.3])
def test_scheduler_disconnect_raises_and_leaves_valid_checkpoint(delay_seconds, tmp_path):
    def compute_slow_objective(network, train_rows, test_rows):
        time.sleep(0.1)
        return 0.0

    def close_scheduler(state):
        if state.generation == 1:
            threading.Timer(delay_seconds, temporary_cluster.scheduler.close).start()

    options = {
        "objectives": ["test_error", compute_slow_objective],
        "generations": 2,
        "population": 6,
    }
    with LoopbackCluster() as temporary_cluster:
        temporary_cluster.add_worker()
        with pytest.raises(evowire.EvoWireError, match="cluster is lost"):
            run_small_search(
                make_numeric_table(),
                dask=temporary_cluster.address,
                out=tmp_path,
                callback=close_scheduler,
                **options,
            )
    assert evowire.resume(tmp_path, objectives=[compute_slow_objective]).state.generation == 2


def test_address_without_scheduler_or_workers_is_rejected(monkeypatch):
    monkeypatch.setattr(cluster_module, "_CONNECT_TIMEOUT_SECONDS", 0.3)
    with socket.socket() as unconnected_socket:
        unconnected_socket.bind(("127.0.0.1", 0))
        result = run_cli(
            "run", "friedman", "--dask", f"127.0.0.1:{unconnected_socket.getsockname()[1]}"
        )
    assert result.exit_code == 2
    assert "Cannot connect to a Dask scheduler" in result.stderr
    monkeypatch.setattr(cluster_module, "_WORKER_TIMEOUT_SECONDS", 0.3)
    expected = "has no workers.* --nworkers -1 --nthreads 1"
    with LoopbackCluster() as empty_cluster, pytest.raises(evowire.InputError, match=expected):
        run_small_search(make_numeric_table(), dask=empty_cluster.address)
