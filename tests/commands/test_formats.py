"""Load and resume run directories saved by released versions. Never regenerate those fixtures."""

import io
import shutil
from pathlib import Path
from unittest import mock

import pandas as pd
import pytest

import evowire
from evowire.parallel.thread_pool import open_thread_pool

SAVED_RUN_DIRECTORIES = sorted(
    path.parent for path in Path(__file__).parent.glob("format-*/*/checkpoint")
)


@pytest.mark.keras
@pytest.mark.parametrize(
    "run_directory", SAVED_RUN_DIRECTORIES, ids=lambda path: f"{path.parent.name} {path.name}"
)
def test_saved_run_keeps_front_history_and_predictions(run_directory):
    run, front = evowire.load(run_directory), pd.read_csv(run_directory / "front.csv")
    pd.testing.assert_frame_equal(run.front[list(front)], front)
    pd.testing.assert_frame_equal(run.history, pd.read_csv(run_directory / "history.csv"))
    if run.schema.is_generator:
        predictions = run.sample(20)
    else:
        predictions = run.predict_table(
            next(run_directory.glob("new.*"), run_directory.parent / "table.csv")
        )
    expected = pd.read_csv(run_directory / "predictions.csv")
    predictions = pd.read_csv(io.StringIO(predictions.to_csv(index=False)))
    pd.testing.assert_frame_equal(predictions, expected, rtol=1e-4, atol=1e-5)
    assert len(run.dataset.x) > len(run.dataset.train_indices) > 0


@pytest.mark.keras
@pytest.mark.parametrize(
    "relative_path",
    ["format-1/synapses", "format-1/layers", "format-2/graph", "format-4/directory"],
)
def test_saved_run_resumes(relative_path, tmp_path):
    run_directory = shutil.copytree(Path(__file__).parent / relative_path, tmp_path / "old")
    saved_state = evowire.load(run_directory).state
    with mock.patch(
        "evowire.training.keras.engine.open_process_pool", lambda *_: open_thread_pool(1)
    ):
        resumed_run = evowire.resume(run_directory, generations=saved_state.generation + 1)
    assert resumed_run.state.evaluations > saved_state.evaluations
    assert (resumed_run.front["macs"] > 0).any()
