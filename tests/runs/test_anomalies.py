"""Anomaly detection: its threshold, its range check, its labels and its exports."""

import io
import pickle
import runpy

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

import evowire
from evowire.network.backend import load_keras
from tests.export.test_chip import assert_sanitized_c_matches_fixed_point
from tests.export.test_exports import FILE_SUFFIXES, run_c, run_litert, run_onnx
from tests.helpers import run_cli, run_small_search


def make_pump_table(row_count=3000, fault_count=0, seed=0):
    """Return rows whose pressure follows the flow. In the last `fault_count` rows it does not."""
    rng = np.random.default_rng(seed)
    flow = rng.uniform(10, 20, row_count)
    is_fault = np.arange(row_count) >= row_count - fault_count
    pressure = np.where(is_fault, (flow - 5) % 10 + 10, flow) / 5 + rng.normal(0, 0.03, row_count)
    columns = {"flow": flow, "pressure": pressure, "noise": rng.normal(size=row_count), "alarm": 0}
    return pd.DataFrame(columns).assign(state=np.where(is_fault, "leak", "normal"))


def make_vibration(row_count=6000, frequency=0.3, seed=0):
    rng = np.random.default_rng(seed)
    acceleration = np.sin(frequency * np.arange(row_count)) + rng.normal(0, 0.1, row_count)
    return pd.DataFrame({"ax": acceleration, "current": rng.normal(5, 0.2, row_count)})


@pytest.fixture(scope="module")
def pump_run(tmp_path_factory):
    settings = {"task": "anomaly", "target": "state", "false_positive_rate": 0.05, "generations": 6}
    output_directory = tmp_path_factory.mktemp("pump")
    run_small_search(make_pump_table(fault_count=200), **settings, out=output_directory)
    return evowire.load(output_directory)


@pytest.fixture(scope="module")
def vibration_run():
    return run_small_search(make_vibration(), task="anomaly", segment=32, generations=5)


def test_rate_holds_on_new_rows_and_faults_are_found(pump_run, tmp_path):
    table = make_pump_table(11_000, fault_count=1000, seed=1)
    is_fault = table.pop("state") == "leak"
    for model in pump_run.models:
        assert model.predict(table)["is_anomaly"][~is_fault].mean() < 0.09
    table.to_csv(tmp_path / "new.csv", index=False)
    result = run_cli("predict", pump_run.path, tmp_path / "new.csv")
    predictions = pd.read_csv(io.StringIO(result.stdout))
    assert list(predictions) == ["anomaly_score", "is_anomaly"] and not result.stderr
    assert predictions["is_anomaly"][~is_fault].mean() == pytest.approx(0.05, abs=0.035)
    assert predictions["is_anomaly"][is_fault].mean() > 0.9
    expected_auc = roc_auc_score(is_fault, predictions["anomaly_score"])
    assert pump_run.pick().measures["holdout_roc_auc"] == pytest.approx(expected_auc, abs=0.03)


def test_labels_only_evaluate(pump_run):
    table = make_pump_table(fault_count=200)[:-200].drop(columns="state")
    run = run_small_search(table, task="anomaly", false_positive_rate=0.05, generations=6)
    assert run.pick().predict(table).equals(pump_run.pick().predict(table))
    assert len(pump_run.dataset.anomalies) == 200 and "holdout_roc_auc" not in run.pick().measures


@pytest.mark.parametrize("column", ["flow", "pressure", "noise", "alarm"])
def test_far_values_are_anomalies_for_every_network(pump_run, column):
    table = make_pump_table(12, seed=2)
    table[column] = np.outer([-1, 1], [50, 1e3, 1e4, 1e6, 1e12, 1e25]).ravel()
    for model in pump_run.models:
        assert model.predict(table)["is_anomaly"].all()
        assert model.fixed_point().predict(table)["is_anomaly"].all()


def test_recording_flags_another_frequency_and_a_spike(vibration_run):
    normal_recording = make_vibration(seed=1)
    assert vibration_run.predict(normal_recording)["is_anomaly"].mean() < 0.06
    assert vibration_run.predict(make_vibration(frequency=1.2))["is_anomaly"].mean() > 0.9
    normal_recording.loc[100, "current"] = 40
    table = vibration_run.predict_table(normal_recording)
    assert table["is_anomaly"][(table["first_row"] <= 100) & (table["last_row"] >= 100)].all()


@pytest.mark.keras
@pytest.mark.toolchain
@pytest.mark.parametrize("format_name", ["c", "c-fixed", "onnx", "litert", "keras"])
@pytest.mark.parametrize("run_fixture", ["pump_run", "vibration_run"])
def test_exports_give_the_score_and_the_decision(run_fixture, format_name, request, tmp_path):
    model = request.getfixturevalue(run_fixture).pick()
    table = make_pump_table(60, 20) if run_fixture == "pump_run" else make_vibration(1000)
    table.iloc[3, 0], table.iloc[40, 1], table.iloc[50, 1] = np.nan, 1e4, -1e4
    raw_rows, expected = model.read(table), model.predict(table).to_numpy(float)
    assert 0 < expected[:, 1].mean() < 1 and expected[:, 0].max() == 100
    rows = np.ascontiguousarray(raw_rows, np.float32)
    if format_name == "c-fixed":
        assert_sanitized_c_matches_fixed_point(model, tmp_path, model.fixed_point().encode(table))
        actual = model.fixed_point().compute_outputs(raw_rows)
    else:
        path = model.export(format_name, tmp_path / f"m.{FILE_SUFFIXES[format_name]}")[0]
        runtimes = {"c": run_c, "onnx": run_onnx, "litert": run_litert}
        if format_name in runtimes:
            actual = runtimes[format_name](path, rows, 2)
        else:
            actual = np.asarray(load_keras().saving.load_model(path)(rows))
    tolerance = 0.06 if format_name == "c-fixed" else 1e-3
    np.testing.assert_allclose(actual[:, 0], expected[:, 0], rtol=tolerance, atol=tolerance)
    is_clear = abs(expected[:, 0] / model.threshold - 1) > 2 * tolerance
    np.testing.assert_array_equal(actual[is_clear, 1], expected[is_clear, 1])


def test_text_exports_and_commands(pump_run, tmp_path):
    model = pump_run.pick(max_synapses=8)
    table = make_pump_table(30, 10)
    table.loc[0, "alarm"] = 1
    predict = runpy.run_path(str(model.export("python", tmp_path / "m.py")[0]))["predict"]
    np.testing.assert_allclose(predict(model.read(table)), model.predict(table).astype(float), 1e-4)
    assert list(model.to_sympy()) == ["anomaly_score", "is_anomaly"]
    assert model.equations().splitlines()[-1].startswith("is_anomaly = anomaly_score > ")
    for format_name, name in (("latex", "m.tex"), ("excel", "m.xlsx"), ("arduino", "Pump")):
        result = run_cli("export", pump_run.path, "--format", format_name, "--out", tmp_path / name)
        assert result.exit_code == 0
    assert "false-positive rate" in result.stdout
    assert "isolation forest" in run_cli("show", pump_run.path, "--id", model.id).stdout
    assert all(path.exists() for path in [*pump_run.plot(tmp_path), pump_run.report()])
    with pytest.raises(evowire.InputError, match="not anomaly detection"):
        model.retrain(table)


def test_outlier_detector_follows_scikit_learn():
    x = make_pump_table(1200, 100).to_numpy()[:, :3].astype(float)
    detector = evowire.EvoWireOutlierDetector(generations=5, population=8, max_synapses=30, jobs=1)
    detector = pickle.loads(pickle.dumps(detector.fit(x[:1000])))
    assert np.mean(detector.predict(x[1000:1100]) == 1) > 0.9
    assert np.mean(detector.predict(x[1100:]) == -1) > 0.8
    expected = detector.score_samples(x) - detector.offset_
    np.testing.assert_allclose(detector.decision_function(x), expected)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"target": "flow"}, "which labels of 'flow' are normal"),
        ({"target": "state", "positive": "Leek"}, "--positive LABEL"),
        ({"target": ["state", "alarm"]}, "at most one --target"),
        ({"window": 4}, "takes no --window"),
        ({"family": "autoencoder"}, "takes no --family"),
        ({"false_positive_rate": 0.9}, "false_positive_rate cannot be"),
        ({"task": None, "false_positive_rate": 0.1}, "goes with --task anomaly"),
    ],
)
def test_invalid_settings_are_refused(settings, message):
    with pytest.raises(evowire.InputError, match=message):
        run_small_search(make_pump_table(100, 5), **({"task": "anomaly"} | settings))
