import os
import signal

import pandas as pd
import psutil
import pytest
from joblib import Parallel, delayed

import evowire
from evowire.network.backend import load_keras
from tests.helpers import make_numeric_table, run_small_search

pytestmark = pytest.mark.keras

SMALL_SEARCH_OPTIONS = {
    "engine": "keras",
    "population": 3,
    "max_synapses": 15,
    "objectives": "synapses,test_error",
}


def get_worker_pids():
    children = psutil.Process().children()
    return {child.pid for child in children if "popen_loky" in " ".join(child.cmdline())}


def test_keras_run_resumes_and_recovers_from_killed_worker(tmp_path):
    def kill_worker(state):
        if state.generation == 1:
            os.kill(min(get_worker_pids() - caller_worker_pids), signal.SIGKILL)

    with Parallel(2) as caller_pool:  # The caller's pool must outlive the run.
        assert caller_pool(delayed(abs)(-value) for value in range(4)) == [0, 1, 2, 3]
        caller_worker_pids = get_worker_pids()
        uninterrupted_run = run_small_search(
            make_numeric_table(),
            generations=2,
            jobs=2,
            callback=kill_worker,
            refit=False,
            **SMALL_SEARCH_OPTIONS,
        )
        assert get_worker_pids() == caller_worker_pids
        assert caller_pool(delayed(abs)(-value) for value in range(2)) == [0, 1]
    run_small_search(
        make_numeric_table(), generations=1, out=tmp_path, refit=False, **SMALL_SEARCH_OPTIONS
    )
    resumed = evowire.resume(tmp_path, generations=2)
    assert resumed.settings.engine == "keras"
    pd.testing.assert_frame_equal(resumed.front, uninterrupted_run.front)
    assert resumed.front["test_error"].min() < 0.7 * make_numeric_table()["y"].std()


def test_auto_engine_selects_keras_for_keras_only_features_and_runs_callbacks(tmp_path):
    table = make_numeric_table().assign(y=lambda frame: frame["y"] > 0)
    csv_logger = load_keras().callbacks.CSVLogger(tmp_path / "log.csv", append=True)
    layer_space = {"initializers": ["orthogonal"], "depth": (1, 1), "width": (3, 5)}
    options = {
        "genome": "layers",
        "activations": "mish",
        "layers": layer_space,
        "population": 2,
        "generations": 1,
    }
    run = run_small_search(table, keras_callbacks=[csv_logger], **options)
    assert run.settings.engine == "keras"
    # Each of the 2 candidates and each refitted model logs 20 epochs.
    assert len(pd.read_csv(tmp_path / "log.csv")) == (2 + len(run.models)) * 20
    assert (run.predict(table) == table["y"]).mean() > 0.8
    assert "mish(" in run.pick().equations()
    with pytest.raises(evowire.InputError, match="only in Keras"):
        run.export("c", tmp_path / "model.c")
    with pytest.raises(evowire.InputError, match="compiled engine cannot run 'mish'"):
        run_small_search(table, engine="compiled", **options)
