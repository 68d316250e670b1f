"""Inject many faults, for `make stress`. The test suite injects each kind once."""

import argparse
import random
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import pandas as pd
import psutil

import evowire
from experiments.bench.processes import EVOWIRE_COMMAND, measure_memory

RUN_ARGUMENTS = ["run", "sum-of-squares", "--population", 8, "--max-synapses", 40, "--no-teacher"]
KERAS_OPTIONS = ["--engine", "keras", "--genome", "layers"]
WRITE_TIMEOUT_SECONDS = 4  # Polling can miss a checkpoint write, because it is very short.


def start_command(*arguments):
    return psutil.Popen(
        [*EVOWIRE_COMMAND, *map(str, arguments)],
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    )


def run_command(*arguments):
    exit_code = start_command(*arguments).wait()
    if exit_code:
        sys.exit(f"evowire {arguments} exited with code {exit_code}")


def wait_until(process, condition):
    while not condition():
        if process.poll() is not None:
            sys.exit(f"FAILED: a resume exited with code {process.returncode}")
        time.sleep(0.0002)


def count_history_lines(run_directory):
    """Return the line count of history.csv including its header, or 0 if it does not exist."""
    history_path = run_directory / "history.csv"
    return history_path.read_text().count("\n") if history_path.exists() else 0


def resume_and_kill(run_directory, rng, kill_during_write):
    """Resume the run and kill it. Return whether the kill interrupted a checkpoint write.

    With `kill_during_write`, the kill waits up to `WRITE_TIMEOUT_SECONDS` for a write to begin.
    Otherwise it follows a random delay of up to 2.5 s.
    """
    history_path = run_directory / "history.csv"
    generation_count = evowire.load(run_directory).state.generation + 20
    initial_mtime = history_path.stat().st_mtime_ns
    process = start_command(
        "resume", run_directory, "--generations", generation_count, "--jobs", rng.randint(1, 3)
    )
    temporary_path = run_directory / f"checkpoint/.state.{process.pid}.draft.npz"
    # The first write of history.csv shows that start-up is complete.
    wait_until(process, lambda: history_path.stat().st_mtime_ns != initial_mtime)
    if kill_during_write:
        deadline = time.monotonic() + WRITE_TIMEOUT_SECONDS
        wait_until(process, lambda: temporary_path.exists() or time.monotonic() > deadline)
    else:
        time.sleep(rng.uniform(0, 2.5))
    process.kill()
    process.wait()
    return temporary_path.exists()


def check_against_uninterrupted_run(run_directory, options):
    """Resume for 2 more generations, and exit unless the front equals an uninterrupted run's.

    Return the total number of generations.
    """
    generation_count = evowire.load(run_directory).state.generation + 2
    run_command("resume", run_directory, "--generations", generation_count)
    reference_directory = run_directory.with_name(run_directory.name + "-reference")
    run_command(
        *RUN_ARGUMENTS, *options, "--generations", generation_count, "--out", reference_directory
    )
    expected_front = (reference_directory / "front.csv").read_bytes()
    if (run_directory / "front.csv").read_bytes() != expected_front:
        sys.exit(f"FAILED: the front differs at generation {generation_count}")
    return generation_count


def check_killed_runs(directory, kill_count=100, kills_per_run=50):
    """Kill and resume runs in `directory` `kill_count` times, `kills_per_run` times for each run.

    Every second kill targets a checkpoint write. Return a summary, or exit if a final front differs
    from an uninterrupted run's. One comparison per run suffices, since one incorrect resume changes
    all later generations.
    """
    rng = random.Random(0)
    interrupted_write_count = 0
    generation_count = 0
    for seed in range(kill_count // kills_per_run):
        run_directory = directory / f"killed-{seed}"
        run_command(*RUN_ARGUMENTS, "--seed", seed, "--generations", 1, "--out", run_directory)
        for kill_index in range(kills_per_run):
            if resume_and_kill(run_directory, rng, kill_during_write=kill_index % 2 == 1):
                interrupted_write_count += 1
        generation_count += check_against_uninterrupted_run(run_directory, ["--seed", seed])
    return (
        f"{kill_count} kills over {generation_count:,} generations, {interrupted_write_count} of "
        "them during a checkpoint write: every front equals that of an uninterrupted run"
    )


def check_killed_workers(directory, max_kill_count=3):
    options = [*KERAS_OPTIONS, "--max-synapses", 60, "--population", 4, "--no-refit"]
    run_directory = directory / "workers"
    process = start_command(*RUN_ARGUMENTS, *options, "--generations", 8, "--out", run_directory)
    kill_count = 0
    while process.poll() is None and kill_count < max_kill_count:
        if count_history_lines(run_directory) > 2 * kill_count + 1:
            worker = next(
                child for child in process.children() if "popen_loky" in " ".join(child.cmdline())
            )
            worker.kill()
            kill_count += 1
        time.sleep(0.1)
    if process.wait():
        sys.exit(f"FAILED: the run exited with an error after {kill_count} workers were killed")
    check_against_uninterrupted_run(run_directory, options)
    return f"{kill_count} Keras workers killed: the front equals that of an uninterrupted run"


def measure_disk_megabytes(directory):
    result = subprocess.run(["du", "-sk", directory], capture_output=True, text=True, check=False)
    return int(result.stdout.split()[0]) / 1e3


def check_resource_growth(directory, evaluation_count, options):
    """Run `evaluation_count` evaluations, and return a summary of peak memory and disk use.

    Exit if the run fails, if a worker outlives it, or if the peak memory of its second half exceeds
    that of its first half by more than 25%.
    """
    run_directory = directory / f"long-{evaluation_count}"
    generation_count = evaluation_count // 50
    budget_options = ["--population", 50, "--generations", generation_count, "--no-refit"]
    process = start_command(*RUN_ARGUMENTS, *budget_options, "--out", run_directory, *options)
    samples = []
    descendants = set()
    while process.poll() is None:
        if 0 < count_history_lines(run_directory) <= generation_count:
            descendants |= set(process.children(recursive=True))
            disk_megabytes = measure_disk_megabytes(run_directory)
            samples.append({"memory": measure_memory(process) / 1e6, "disk": disk_megabytes})
        time.sleep(1)
    if process.returncode:
        sys.exit(f"FAILED: the long run exited with code {process.returncode}")
    _, running_workers = psutil.wait_procs(descendants, 10)
    if running_workers:
        sys.exit(f"FAILED: {len(running_workers)} workers are still running after the run ended")
    table = pd.DataFrame(samples)
    first_peak = table[: len(table) // 2].max()
    second_peak = table[len(table) // 2 :].max()
    if second_peak["memory"] > 1.25 * first_peak["memory"]:
        sys.exit(
            f"FAILED: memory grew from {first_peak['memory']:.0f} to {second_peak['memory']:.0f} MB"
        )
    return (
        f"{evaluation_count:,} evaluations, first and second half: at most "
        f"{first_peak['memory']:,.0f} and {second_peak['memory']:,.0f} MB of memory, "
        f"{first_peak['disk']:.1f} and {second_peak['disk']:.1f} MB on disk; no worker left"
    )


STRESS_TESTS = {
    "kills": check_killed_runs,
    "workers": check_killed_workers,
    "compiled": partial(
        check_resource_growth, evaluation_count=500_000, options=["--max-synapses", 3]
    ),
    "keras": partial(
        check_resource_growth, evaluation_count=1_000, options=[*KERAS_OPTIONS, "--max-synapses", 5]
    ),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "trials", nargs="*", help=f"any of: {', '.join(STRESS_TESTS)}; default: all"
    )
    for test_name in parser.parse_args().trials or STRESS_TESTS:
        with tempfile.TemporaryDirectory() as directory_name:
            summary = STRESS_TESTS[test_name](Path(directory_name))
        print(f"{test_name}: {summary}.", flush=True)
