"""Run the evowire command in a subprocess, and measure its wall time and peak memory."""

import subprocess
import sys
import time
from contextlib import suppress
from typing import NamedTuple

import psutil

EVOWIRE_COMMAND = [sys.executable, "-m", "evowire"]


class ResourceUsage(NamedTuple):
    wall_seconds: float
    peak_gigabytes: float


def measure_memory(process):
    """Return the total resident bytes of `process` and its descendants.

    For a forked child, which has the same command line, only the unique set size is counted.
    """
    total_bytes = 0
    with suppress(psutil.Error):
        parent_command_line = process.cmdline()
        total_bytes = process.memory_info().rss
        for child in process.children(recursive=True):
            if child.cmdline() == parent_command_line:
                total_bytes += child.memory_full_info().uss
            else:
                total_bytes += child.memory_info().rss
    return total_bytes


def run_command(*arguments, track_memory=True):
    """Run evowire with `arguments` and return its `ResourceUsage`; raise RuntimeError if it fails.

    `peak_gigabytes` is sampled every 0.1 s, and is 0 unless `track_memory` is true.
    """
    start_time = time.perf_counter()
    peak_bytes = 0
    process = psutil.Popen(
        [*EVOWIRE_COMMAND, *map(str, arguments)],
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    )
    while True:
        try:
            exit_code = process.wait(0.1)
        except psutil.TimeoutExpired:
            if track_memory:
                peak_bytes = max(peak_bytes, measure_memory(process))
            continue
        if exit_code:
            raise RuntimeError(f"evowire {arguments} exited with code {exit_code}")
        return ResourceUsage(time.perf_counter() - start_time, peak_bytes / 1e9)
