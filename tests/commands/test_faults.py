"""Fault injection on the real command line: signals, full disks and corrupt files."""

import json
import os
import resource
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import pytest

import evowire
from evowire.training.compiled.engine import load_kernels
from evowire.training.compiled.jit import CACHE_DIRECTORY
from tests.helpers import (
    EVOWIRE_COMMAND,
    SMALL_SEARCH_OPTIONS,
    make_numeric_table,
    run_cli,
    run_cli_subprocess,
    run_small_search,
)

RUN_ARGUMENTS = ["run", "friedman", *SMALL_SEARCH_OPTIONS]


def wait_until(condition):
    deadline = time.monotonic() + 200
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.fixture
def start_background_run(tmp_path):
    """Yield a function that starts a one-hour run and returns after its first checkpoint."""
    processes = []

    def start_run(*options):
        command = [
            *EVOWIRE_COMMAND,
            *RUN_ARGUMENTS,
            "--time",
            "1h",
            "--out",
            tmp_path / "run",
            *options,
        ]
        processes.append(
            subprocess.Popen(command, stderr=subprocess.PIPE, text=True, start_new_session=True)
        )
        history_path = tmp_path / "run/history.csv"
        wait_until(lambda: history_path.exists() and history_path.read_text().count("\n") > 1)
        return processes[-1], tmp_path / "run"

    yield start_run
    for process in processes:
        process.kill()
        process.wait()
        process.stderr.close()


@pytest.fixture
def run_copy(regression_run, tmp_path):
    return shutil.copytree(regression_run.path, tmp_path / "copy")


@pytest.mark.slow
@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_interrupted_run_resumes_to_uninterrupted_front(
    signal_number, start_background_run, tmp_path
):
    process, run_directory = start_background_run("--jobs", "2")
    os.killpg(process.pid, signal_number)
    output = process.communicate()[1]
    if signal_number != signal.SIGKILL:
        assert (
            process.returncode == 128 + signal_number
            and f"evowire resume {run_directory}" in output
        )
        assert "Traceback" not in output and (run_directory / "front.csv").exists()
    moved_directory = run_directory.rename(tmp_path / "moved")
    generation_count = evowire.load(moved_directory).state.generation + 3
    assert (
        run_cli("resume", moved_directory, "--generations", generation_count, "--jobs", 1).exit_code
        == 0
    )
    assert (
        run_cli(
            *RUN_ARGUMENTS, "--generations", generation_count, "--out", tmp_path / "whole"
        ).exit_code
        == 0
    )
    assert (moved_directory / "front.csv").read_bytes() == (
        tmp_path / "whole/front.csv"
    ).read_bytes()


def test_extended_run_with_teacher_matches_uninterrupted_front(tmp_path):
    options = ["run", "friedman", "--population", 8, "--generations"]
    run_cli(*options, 2, "--out", tmp_path / "a")
    run_cli(*options, 4, "--out", tmp_path / "b")
    assert "To extend it" in run_cli("resume", tmp_path / "a").stderr
    run_cli("resume", tmp_path / "a", "--generations", 4)
    assert (tmp_path / "a/front.csv").read_bytes() == (tmp_path / "b/front.csv").read_bytes()
    state_before = evowire.load(tmp_path / "a").state
    state_after = evowire.resume(tmp_path / "a", time="0.2s").state
    assert (
        state_after.seconds >= state_before.seconds + 0.2
        and state_after.history[:4] == state_before.history
    )


@pytest.mark.slow
def test_lock_rejects_second_writer_but_not_readers(start_background_run):
    _, run_directory = start_background_run()
    result = run_cli("resume", run_directory)
    assert result.exit_code == 2 and "Another process" in result.stderr
    assert "not finished" in run_cli("show", run_directory).stdout
    assert run_cli("plot", run_directory).exit_code == 0


@pytest.mark.keras
def test_workers_exit_when_run_is_killed(start_background_run):
    process, _ = start_background_run("--engine", "keras", "--population", "2", "--jobs", "2")
    workers = psutil.Process(process.pid).children(recursive=True)
    assert len(workers) >= 2
    process.kill()
    wait_until(
        lambda: all(
            not worker.is_running() or worker.status() == psutil.STATUS_ZOMBIE for worker in workers
        )
    )


@pytest.mark.slow
def test_full_disk_raises_error_and_keeps_checkpoint(run_copy, regression_run):
    completed = run_cli_subprocess(
        "resume",
        run_copy,
        "--generations",
        99,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096)),
    )
    assert (
        completed.returncode == 1
        and "Cannot write" in completed.stderr
        and "Traceback" not in completed.stderr
    )
    pd.testing.assert_frame_equal(evowire.load(run_copy).front, regression_run.front)


@pytest.mark.slow
def test_read_only_directory_can_be_shown_but_not_resumed(run_copy):
    subprocess.run(["chmod", "-R", "a-w", run_copy], check=True)
    privilege_prefix = ["setpriv", "--bounding-set", "-dac_override"] if os.geteuid() == 0 else []
    show_result, resume_result = (
        subprocess.run(
            [*privilege_prefix, *EVOWIRE_COMMAND, subcommand, run_copy],
            capture_output=True,
            text=True,
            check=False,
        )
        for subcommand in ("show", "resume")
    )
    subprocess.run(["chmod", "-R", "u+w", run_copy], check=True)
    assert show_result.returncode == 0
    assert resume_result.returncode == 2 and "Cannot write" in resume_result.stderr


def test_truncated_checkpoint_falls_back_to_previous(run_copy, regression_run):
    os.truncate(run_copy / "checkpoint/state.npz", 3000)
    result = run_cli("resume", run_copy)
    assert (
        result.exit_code == 0 and "damaged" in result.stderr and "the one before" in result.stderr
    )
    assert (run_copy / "front.csv").read_bytes() == (regression_run.path / "front.csv").read_bytes()
    for name in ("state", "previous"):
        os.truncate(run_copy / f"checkpoint/{name}.npz", 3000)
    assert run_cli("show", run_copy).exit_code == 2


def rewrite_archive(path, modify):
    with np.load(path) as file:
        arrays = dict(file)
    meta = json.loads(arrays.pop("meta").tobytes())
    modify(meta, arrays)
    np.savez(path, meta=np.frombuffer(json.dumps(meta).encode(), np.uint8), **arrays)


def test_newer_format_is_rejected(run_copy):
    rewrite_archive(run_copy / "checkpoint/state.npz", lambda meta, arrays: meta.update(format=99))
    result = run_cli("resume", run_copy)
    assert result.exit_code == 2 and "Upgrade evowire" in result.stderr


class PicklePayload:
    def __reduce__(self):
        return Path.touch, (Path("payload-ran"),)


@pytest.mark.parametrize(
    ("archive_name", "modify"),
    [
        ("state", lambda meta, arrays: arrays.update(int32=arrays["int32"] + 10**6)),
        ("state", lambda meta, arrays: arrays.update(int32=-arrays["int32"])),
        ("state", lambda meta, arrays: arrays.update(uint8=arrays["uint8"] + 99)),
        ("state", lambda meta, arrays: arrays.update(float32=arrays["float32"][:5])),
        ("state", lambda meta, arrays: arrays.update(int32=np.array([PicklePayload()]))),
        ("state", lambda meta, arrays: meta["candidates"][0]["network"]["genes"].update(inputs=1)),
        ("state", lambda meta, arrays: meta["candidates"][0]["network"].update(kind="os.system")),
        ("state", lambda meta, arrays: meta["candidates"][0]["scores"].clear()),
        ("state", lambda meta, arrays: meta["settings"].update(population=None)),
        ("data", lambda meta, arrays: arrays.update(train=arrays["train"] + 10**6)),
        ("data", lambda meta, arrays: arrays.update(x=arrays["x"][:, :2])),
        ("data", lambda meta, arrays: meta["schema"]["inputs"][0].update(column=99)),
    ],
)
def test_forged_checkpoint_is_rejected_before_code_runs(
    archive_name, modify, run_copy, monkeypatch
):
    monkeypatch.chdir(run_copy)
    (run_copy / "checkpoint/previous.npz").unlink()
    rewrite_archive(run_copy / f"checkpoint/{archive_name}.npz", modify)
    result = run_cli("resume", run_copy, "--generations", 99)
    assert result.exit_code == 2 and "damaged" in result.stderr
    assert not (run_copy / "payload-ran").exists()


def test_divergence_of_all_candidates_raises_error(tmp_path):
    (tmp_path / "c.toml").write_text("[layers]\nlearning_rate = [1e30, 1e30]\ndepth = [1, 2]")
    options = [
        "--genome",
        "layers",
        "--activations",
        "exponential",
        "--config",
        tmp_path / "c.toml",
    ]
    result = run_cli(*RUN_ARGUMENTS, *options, "--out", tmp_path / "run")
    assert result.exit_code == 1 and "All 8 networks" in result.stderr
    assert not (tmp_path / "run/front.csv").exists()


@pytest.mark.slow
def test_oversized_table_is_rejected_under_memory_limit(tmp_path):
    (tmp_path / "long.csv").write_bytes(b"a,y\n" + b"1,2\n" * 10_000_001)
    completed = run_cli_subprocess(
        "run",
        "long.csv",
        cwd=tmp_path,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (2**30, 2**30)),
        env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
    )
    assert completed.returncode == 2 and "10,000,000 rows" in completed.stderr


def test_memory_error_keeps_saved_front(tmp_path):
    def raise_memory_error(state):
        if state.generation == 2:
            raise MemoryError

    with pytest.raises(MemoryError):
        run_small_search(make_numeric_table(), out=tmp_path, callback=raise_memory_error)
    assert evowire.load(tmp_path).state.generation == 2 and (tmp_path / "front.csv").exists()


def test_unsupported_keras_backend_is_rejected_before_search(tmp_path, monkeypatch):
    monkeypatch.setenv("KERAS_BACKEND", "torch")
    result = run_cli("run", "friedman", "--engine", "stacked", "--out", tmp_path)
    assert result.exit_code == 2 and "needs tensorflow or jax" in result.stderr


@pytest.mark.slow
def test_corrupt_kernel_cache_is_rebuilt(tmp_path):
    load_kernels()
    cache_copy = shutil.copytree(CACHE_DIRECTORY, tmp_path / Path(CACHE_DIRECTORY).name)
    for path in cache_copy.rglob("passes.build_kernel_arrays*"):
        path.write_bytes(path.read_bytes()[:40])
    script = (
        "import evowire; evowire.evolve('friedman', generations=1, population=2, teacher=False)"
    )
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path), "NUMBA_OPT": "0"}
    subprocess.run([sys.executable, "-c", script], env=environment, check=True)
    assert min(path.stat().st_size for path in cache_copy.rglob("passes.build_kernel_arrays*")) > 40


def test_numpy_error_state_changes_no_result(tmp_path):
    table = make_numeric_table().assign(y=lambda rows: np.where(rows["a"] > 0, "up", "down"))
    out_of_range_table = table.assign(a=table["a"] * 1e4)
    expected = run_small_search(table, target="y", jobs=1).pick()
    with np.errstate(all="raise"):  # as after `import emlearn`
        model = run_small_search(table, target="y", jobs=1).pick()
        probabilities = model.predict_proba(out_of_range_table)
        for format_name in ("c", "c-fixed"):
            model.export(format_name, tmp_path / "model.c")
    assert np.array_equal(probabilities, expected.predict_proba(out_of_range_table))


@pytest.mark.slow
def test_table_run_imports_slow_libraries_lazily(tmp_path):
    script = """if True:
        import sys
        from evowire import cli
        from evowire.driver import execution
        from evowire.terminal import progress
        libraries = ["keras", "matplotlib", "sklearn", "tensorflow"]
        def print_imports():
            print(*[name for name in libraries if name in sys.modules])
        progress.show_final_summary = lambda run: print_imports()
        compute_results = execution.compute_results
        execution.compute_results = lambda *args: print_imports() or compute_results(*args)
        cli.main(["run", "waveform", "--generations", "1", "--population", "4", "--out", "run"])
        print_imports()
    """
    output = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True)
    assert output == "sklearn\nsklearn\nmatplotlib sklearn\n"
    assert (tmp_path / "run/model.keras").exists()
