"""Tests of the Keras engine's worker processes, with simulated Windows semantics."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from evowire.parallel import process_pool

pytestmark = pytest.mark.slow


def test_worker_exits_with_parent_when_getppid_is_constant(tmp_path):
    script = """
import os, sys, time
from evowire.parallel.process_pool import _initialize_worker

os.getppid = lambda: int(sys.argv[1])
_initialize_worker(lambda: print("ready", flush=True), os.getppid(), sys.argv[2])
time.sleep(30)
"""
    temp_directory = tmp_path / "payloads"
    temp_directory.mkdir()
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as parent:
        command = [sys.executable, "-c", script, str(parent.pid), temp_directory]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as worker:
            worker.stdout.readline()
            assert temp_directory.exists()
            parent.kill()
            assert worker.wait() == 1
    assert not temp_directory.exists()


def test_undeletable_payload_file_is_not_reused(monkeypatch):
    def raise_permission_error(path, missing_ok=False):
        raise PermissionError(path)

    with (
        process_pool.open_process_pool(1, os.getpid) as parallel_map,
        monkeypatch.context() as patch,
    ):
        patch.setattr(Path, "unlink", raise_permission_error)
        assert parallel_map(abs, [-1]) == [1]
        assert parallel_map(str, [-1]) == ["-1"]
