"""The command line's outputs, options and errors."""

import io
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import evowire
from tests.helpers import (
    SMALL_SEARCH_OPTIONS,
    SPECIAL_CHARACTER_NAME,
    make_mixed_table,
    make_numeric_table,
    run_cli,
    run_cli_subprocess,
)

PROJECT_ROOT = Path(__file__).parents[2]


@pytest.mark.slow
def test_run_command_writes_front_history_and_summary(tmp_path):
    make_mixed_table().to_csv(tmp_path / "houses.csv", index=False)
    completed = run_cli_subprocess(
        "run", "houses.csv", "--target", "Price", "--generations", 4, cwd=tmp_path
    )
    assert completed.returncode == 0, completed.stderr
    (run_directory,) = (tmp_path / "results/runs").iterdir()
    front, history = (pd.read_csv(run_directory / f"{name}.csv") for name in ("front", "history"))
    assert list(front)[:6] == [
        "id",
        "synapses",
        "train_error",
        "test_error",
        "holdout_error",
        "recommended",
    ]
    assert front["synapses"].is_monotonic_increasing and front["recommended"].sum() == 1
    assert list(history)[:4] == ["generation", "evaluations", "seconds", "hypervolume"]
    assert list(history["generation"]) == [1, 2, 3, 4]
    assert (run_directory / "pareto.png").exists() and (run_directory / "model.keras").exists()
    assert all(
        fragment in completed.stdout
        for fragment in ("<- recommended", "linear model", "evowire predict")
    )
    assert all(
        fragment in completed.stderr
        for fragment in ("row id", SPECIAL_CHARACTER_NAME, "Task: regression", "compiled engine")
    )
    # The first generation is slow, so it gives no estimate of the time left.
    assert "generation 1/4, 32 networks;" in completed.stderr
    assert (
        "tensorflow" not in completed.stderr.lower() and "warning" not in completed.stderr.lower()
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("statement", "slow_modules"),
    [
        (
            "from evowire.cli import main; main(['show', {path!r}])",
            ["numba", "pandas", "keras", "matplotlib", "scipy"],
        ),
        (
            "import evowire; evowire.evolve('friedman', generations=1, population=4)",
            ["keras", "tensorflow"],
        ),
    ],
)
def test_slow_libraries_are_imported_lazily(statement, slow_modules, regression_run):
    script = statement.format(path=str(regression_run.path))
    script += f"; import sys; assert not set({slow_modules}) & set(sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True, capture_output=True)


def test_show_prints_front_or_one_network(regression_run, multiclass_run):
    front_listing = run_cli("show", regression_run.path).stdout
    assert all(
        f" {model.id} " in " " + front_listing.replace("\n", " ") for model in regression_run.models
    )
    assert "price = " in run_cli("show", regression_run.path, "--max-synapses", 9).stdout
    assert "Confusion matrix" in run_cli("show", multiclass_run.path, "--max-error", 9).stdout


def test_predict_writes_one_row_per_input_row(regression_run, multiclass_run, tmp_path):
    table = make_mixed_table(25, seed=3)
    table.to_csv(data_path := tmp_path / "new.csv", index=False, sep=";", decimal=",")
    predictions = pd.read_csv(
        io.StringIO(run_cli("predict", regression_run.path, data_path, "--max-synapses", 9).stdout)
    )
    np.testing.assert_allclose(predictions["price"], regression_run.predict(table, max_synapses=9))
    assert (
        run_cli("predict", multiclass_run.path, data_path, "--out", tmp_path / "out.csv").exit_code
        == 0
    )
    class_predictions = pd.read_csv(tmp_path / "out.csv")
    assert list(class_predictions) == ["price", "p_=low", "p_high", "p_mid"]
    assert "'=low" in set(class_predictions["price"])  # text, not a formula
    np.testing.assert_allclose(class_predictions.iloc[:, 1:], multiclass_run.predict_proba(table))
    assert run_cli("predict", regression_run.path, data_path, "--out", data_path).exit_code == 2


@pytest.mark.slow
def test_plot_report_and_export_print_their_paths(regression_run, tmp_path):
    run_directory = shutil.copytree(regression_run.path, tmp_path / "copy")
    results = [
        run_cli("plot", run_directory, "--max-synapses", 9),
        run_cli("report", run_directory),
    ]
    results.append(
        run_cli("export", run_directory, "--format", "onnx", "--out", tmp_path / "new/m.onnx")
    )
    assert [Path(line).exists() for result in results for line in result.stdout.splitlines()] == [
        True
    ] * 10


def test_options_override_toml_config(tmp_path):
    (tmp_path / "c.toml").write_text(
        'genome = "layers"\ntime = "1h"\nseed = 4\n[layers]\ndepth = [2, 2]\n'
    )
    options = ["--config", tmp_path / "c.toml", "--generations", 1, "--out", tmp_path / "run"]
    assert run_cli("run", "sum-of-squares", *options, *SMALL_SEARCH_OPTIONS).exit_code == 0
    run = evowire.load(tmp_path / "run")
    assert (run.settings.seed, run.state.generation) == (4, 1)
    assert {len(model.network.layers) for model in run.models} == {2}


@pytest.mark.parametrize(
    ("arguments", "fragment"),
    [
        ("run sum-of-square", "Did you mean 'sum-of-squares'"),
        ("run t.csv --target z", "no column 'z'"),
        ("run t.csv --time soon", "like 90s"),
        ("run t.csv --time 5s --generations 2", "not both"),
        ("run t.csv --population 1000000", "10000"),
        ("run t.csv --generation 2", "--generations"),
        ("run t.csv --genome layer", "'layers'"),
        ("run t.csv --objectives test_eror", "Did you mean 'test_error'"),
        ("run t.csv --activations rleu", "Did you mean 'relu'"),
        ("run t.csv --genome layers --max-synapses 2", "has 4 synapses"),
        ("run t.csv --config t.csv", "Cannot read the settings"),
        ("run t.csv --out t.csv", "Cannot write"),
        ("run t.csv --start nowhere", "nowhere"),
        ("resume nowhere", "no run in"),
        ("show .", "no run in"),
    ],
)
def test_invalid_input_exits_2_and_writes_nothing(arguments, fragment, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    make_numeric_table().to_csv("t.csv", index=False)
    result = run_cli(*arguments.split())
    assert (result.exit_code, result.stdout) == (2, "") and fragment in result.stderr
    assert os.listdir() == ["t.csv"]  # noqa: PTH208


def test_run_refuses_directory_of_earlier_run(regression_run):
    result = run_cli("run", "friedman", "--out", regression_run.path)
    assert result.exit_code == 2 and "earlier run" in result.stderr
    assert evowire.load(regression_run.path).source_name == regression_run.source_name


def test_make_passes_variables_verbatim(tmp_path):
    (tmp_path / "evowire").write_text(
        f"#!{sys.executable}\nimport json, sys; print(json.dumps(sys.argv[1:]))"
    )
    (tmp_path / "evowire").chmod(0o755)
    target_name = "it's $(echo x) `y` (MPa)"
    command = [
        "make",
        "-s",
        "-o",
        ".venv/.base",
        "evolve",
        f"BIN={tmp_path}",
        "DATA=my data.csv",
        f"TARGET={target_name}",
        "ENGINE=keras",
        "ARGS=--seed 2",
    ]
    output = subprocess.check_output(command, cwd=PROJECT_ROOT, text=True)
    assert json.loads(output) == [
        "run",
        "my data.csv",
        "--target",
        target_name,
        "--engine",
        "keras",
        "--seed",
        "2",
    ]
