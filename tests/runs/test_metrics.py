"""Error functions, classification metrics, thresholds, feature effects and plots."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot
from sklearn import metrics

import evowire
from evowire.data.rows import Rows
from evowire.losses import ABSOLUTE_LOSS, MAX_ERROR_LOSS
from evowire.plots.layout import compute_diagram_layout
from evowire.training.compiled.engine import CompiledEngine
from evowire.training.engine import TrainingConfig
from evowire.training.keras.engine import KerasEngine
from evowire.training.stacked.engine import StackedEngine
from tests.export.test_exports import run_c, run_onnx
from tests.helpers import (
    SPECIAL_CHARACTER_NAME,
    make_mixed_table,
    make_numeric_table,
    make_random_rows,
    run_cli,
    run_small_search,
)

LINEAR_MODEL_SETTINGS = {"max_synapses": 2, "generations": 5, "activations": "tanh"}


def make_imbalanced_table(row_count, seed=0):
    """Return a binary classification table in which 5% of the rows are "sick"."""
    rng = np.random.default_rng(seed)
    is_positive = rng.random(row_count) < 0.05
    return pd.DataFrame(
        {
            "a": rng.normal(2 * is_positive),
            "b": rng.normal(size=row_count),
            "y": np.where(is_positive, "sick", "well"),
        }
    )


@pytest.fixture(scope="module")
def recall_run(tmp_path_factory):
    return run_small_search(
        make_imbalanced_table(6000),
        recall=0.9,
        max_synapses=6,
        out=tmp_path_factory.mktemp("recall_run"),
    )


def test_mae_regression_is_robust_to_outliers():
    table = make_numeric_table(600)[["a"]].assign(
        y=lambda frame: frame["a"] + 20 * (frame.index % 20 == 0)
    )
    run = run_small_search(table, error="mae", **LINEAR_MODEL_SETTINGS)
    model = run.pick(tolerance=0)
    holdout_table = table.iloc[run.dataset.holdout_indices]
    assert model.predict([[-1], [1]]) == pytest.approx([-1, 1], abs=0.05)
    assert model.holdout_error == pytest.approx(
        metrics.mean_absolute_error(holdout_table["y"], model.predict(holdout_table)), 1e-4
    )


def test_max_error_finds_minimax_approximation():
    """The minimax constant for x² on [-1, 1] is 1/2, whereas least squares gives 1/3."""
    table = make_numeric_table(600)[["a"]].assign(y=lambda frame: frame["a"] ** 2)
    run = run_small_search(
        table, error="max", refit=False, **LINEAR_MODEL_SETTINGS | {"max_synapses": 1}
    )
    model = run.pick()
    assert model.predict([[0.0]]) == pytest.approx(0.5, abs=0.03)
    for split in ("train", "test", "holdout"):
        split_table = table.iloc[run.dataset.split_indices[split]]
        assert model.front_row[f"{split}_error"] == pytest.approx(
            metrics.max_error(split_table["y"], model.predict(split_table)), 1e-3
        )


@pytest.mark.keras
@pytest.mark.parametrize("loss", [ABSOLUTE_LOSS, MAX_ERROR_LOSS])
def test_engines_agree_on_surrogate_loss(loss):
    random_rows = make_random_rows(75, (3, 2))
    rows = Rows(random_rows.x, random_rows.y, random_rows.weights, loss)
    graph = evowire.random_network(3, 2, 2, probability=0.7, seed=0)
    config = TrainingConfig(10, loss_scale=1.7)
    compiled_weights, *other_weights = (
        engine_class().fit_networks([(graph, rows, config)])[0].network.weights
        for engine_class in (CompiledEngine, KerasEngine, StackedEngine)
    )
    assert abs(compiled_weights - graph.weights).max() > 0.05
    np.testing.assert_allclose(other_weights, [compiled_weights] * 2, atol=1e-4)


def test_each_target_has_max_error_r2_and_error_bound(tmp_path):
    table = make_numeric_table(400).assign(z=lambda frame: 100 + 50 * frame["b"] ** 2)
    run = run_small_search(table, target=["y", "z"], generations=6, refit=False, out=tmp_path)
    model = run.pick()
    test_table = table.iloc[run.dataset.test_indices]
    holdout_table = table.iloc[run.dataset.holdout_indices]
    for target_index, name in enumerate("yz"):
        y_pred = model.predict(holdout_table)[:, target_index]
        assert model.measures[f"holdout_r2_{name}"] == pytest.approx(
            metrics.r2_score(holdout_table[name], y_pred), 1e-4
        )
        assert model.measures[f"holdout_worst_miss_{name}"] == pytest.approx(
            metrics.max_error(holdout_table[name], y_pred), 1e-3
        )
    errors = {
        front_model: np.sqrt(
            ((front_model.predict(test_table) - test_table[["y", "z"]]) ** 2).mean()
        )
        for front_model in run.models
    }
    bounds = (errors[model] * 1.5).to_dict()
    smallest_model = next(
        front_model
        for front_model in run.models
        if (errors[front_model] <= pd.Series(bounds)).all()
    )
    assert run.pick(max_error=bounds) is smallest_model
    stdout = run_cli("show", tmp_path, "--max-error", "y={y},z={z}".format(**bounds)).stdout
    assert f"etwork {smallest_model.id}," in stdout and "max relative error of z" in stdout
    assert "Did you mean" in run_cli("show", tmp_path, "--max-error", "Y=1").stderr


@pytest.mark.parametrize("fixture_name", ["recall_run", "multiclass_run"])
def test_classification_metrics_match_scikit_learn(fixture_name, request):
    run = request.getfixturevalue(fixture_name)
    model = run.pick()
    dataset = run.dataset
    y_true = dataset.y[dataset.holdout_indices, 0]
    probabilities = model.compute_outputs(dataset.x[dataset.holdout_indices])
    y_pred = np.searchsorted(run.schema.classes, model.to_predictions(probabilities))
    class_codes = [0] if fixture_name == "recall_run" else range(3)
    expected = {
        "accuracy": metrics.accuracy_score(y_true, y_pred),
        "balanced_accuracy": metrics.balanced_accuracy_score(y_true, y_pred),
        "roc_auc": np.mean(
            [metrics.roc_auc_score(y_true == code, probabilities[:, code]) for code in class_codes]
        ),
        "average_precision": np.mean(
            [
                metrics.average_precision_score(y_true == code, probabilities[:, code])
                for code in class_codes
            ]
        ),
    }
    precisions, recalls, *_ = metrics.precision_recall_fscore_support(
        y_true, y_pred, average=None, zero_division=0
    )
    for label, precision, recall in zip(run.schema.classes, precisions, recalls, strict=True):
        expected |= {f"precision_{label}": precision, f"recall_{label}": recall}
    assert {name: model.measures[f"holdout_{name}"] for name in expected} == pytest.approx(
        expected, 1e-4
    )
    majority_metrics = run.results.baseline_metrics["majority class"]
    assert (
        majority_metrics["holdout_roc_auc"],
        majority_metrics["holdout_balanced_accuracy"],
    ) == pytest.approx((0.5, 1 / len(recalls)))


def test_threshold_reaches_recall_or_precision_on_new_rows(recall_run):
    new_table = make_imbalanced_table(60_000, seed=1)
    run = evowire.load(recall_run.path)
    is_positive = new_table["y"] == "sick"
    assert (run.predict(new_table)[is_positive] == "sick").mean() == pytest.approx(0.9, abs=0.09)
    assert is_positive[run.predict(new_table, precision=0.7) == "sick"].mean() == pytest.approx(
        0.7, abs=0.2
    )
    # The threshold does not change the probabilities.
    assert (run.predict_proba(new_table)[is_positive, 0] > 0.5).mean() < 0.6


@pytest.mark.keras
@pytest.mark.toolchain
def test_exports_apply_threshold(recall_run, tmp_path):
    model = recall_run.pick()
    new_table = make_imbalanced_table(500, seed=2)
    raw_rows = np.ascontiguousarray(model.read(new_table), "f")
    y_pred = model.predict(new_table)
    export_outputs = [model.to_keras()(raw_rows), model.fixed_point().compute_outputs(raw_rows)]
    for export_format, run_export in (("c", run_c), ("onnx", run_onnx)):
        export_outputs.append(
            run_export(model.export(export_format, tmp_path / f"m.{export_format}")[0], raw_rows, 3)
        )
    for export_format in ("python", "litert", "c-fixed", "latex"):
        model.export(export_format, tmp_path / export_format)
    model.export("excel", tmp_path / "m.xlsx")
    for outputs in [
        *map(np.asarray, export_outputs),
        (model.fixed_point().predict(new_table) == "sick")[:, None],
    ]:
        assert (outputs[:, -1] == (y_pred == "sick")).mean() > 0.97
    assert 0.1 < (y_pred == "sick").mean() < 0.6


def test_balanced_class_weights_center_decision_boundary():
    run = run_small_search(make_imbalanced_table(4000), class_weight="balanced", max_synapses=2)
    assert run.predict_proba([[1.0, 0.0]])[0, 0] == pytest.approx(0.5, abs=0.1)
    majority_metrics = run.results.baseline_metrics["majority class"]
    assert majority_metrics["holdout_error"] == pytest.approx(np.log(2), 0.01)


@pytest.mark.parametrize(
    ("table", "options", "message"),
    [
        (make_imbalanced_table(100), {"error": "mae"}, "for a regression"),
        (make_numeric_table(), {"error": "RMS"}, "Did you mean 'rmse'"),
        (make_numeric_table(), {"recall": 0.9}, "two classes"),
        (make_numeric_table(), {"class_weight": "balanced"}, "for classes"),
        (make_imbalanced_table(100), {"recall": 90}, "recall cannot be"),
    ],
)
def test_inapplicable_metric_option_is_rejected(table, options, message):
    with pytest.raises(evowire.InputError, match=message):
        run_small_search(table, **options)


def test_importance_and_partial_dependence_match_linear_function():
    table = make_numeric_table(2000).assign(kind=list("pq") * 1000)
    table = table.drop(columns="y").assign(y=3 * table["a"] - table["b"] + (table["kind"] == "q"))
    run = run_small_search(table, generations=1)
    rows = run.dataset.train_rows
    linear_network = evowire.random_network(4, 0, probability=1)
    weights = np.linalg.lstsq(np.c_[rows.x, np.ones(len(rows))], rows.y[:, 0])[0]
    model = replace(
        run.pick(), network=evowire.wire(linear_network.replace_weights(weights), remove=[2])
    )
    # Permuting a linear term gives an RMSE of √2 times the term's standard deviation.
    expected = {"a": 3 * (2 / 3) ** 0.5, "b": (2 / 3) ** 0.5, "kind": 0.5**0.5}
    assert model.importance().to_dict() == pytest.approx(expected, rel=0.12)
    effects = model.effects()
    assert np.polyfit(effects["a"].index, effects["a"]["y"], 1)[0] == pytest.approx(3, abs=0.05)
    assert effects["kind"]["y"]["q"] - effects["kind"]["y"]["p"] == pytest.approx(1, abs=0.05)
    assert {effect.name: effect.trend for effect in model.compute_feature_effects()} == {
        "a": "increasing",
        "b": "decreasing",
        "kind": "highest for q, lowest for p",
    }


def test_baseline_and_small_sample_warnings_are_printed_first(tmp_path):
    table = make_numeric_table(100).assign(y=lambda frame: frame["a"] + frame["b"] + frame["c"])
    with pytest.warns(evowire.EvoWireWarning) as recorded_warnings:
        run_small_search(table, max_synapses=1, out=tmp_path)
    first_line, second_line = run_cli("show", tmp_path).stdout.splitlines()[:2]
    assert "worse than a baseline" in first_line and "linear model" in first_line
    assert "only 20 test rows" in second_line
    assert [f"Warning: {warning.message}" for warning in recorded_warnings[-2:]] == [
        first_line,
        second_line,
    ]


@pytest.mark.parametrize("seed", range(10))
def test_diagram_layout_preserves_synapses_and_separates_nodes(seed):
    graph = evowire.random_network(5, 14, 2, probability=0.3, seed=seed)
    nodes, pass_through_edges, synapses, _ = compute_diagram_layout(
        graph, list("abcde"), list("yz"), 1000
    )
    predecessors = {target: source for source, target in pass_through_edges}
    drawn_synapses = []
    for source, target, weight in synapses:
        assert (
            nodes[target].column_index == nodes[source].column_index + 1
            and nodes[target].role != "dummy"
        )
        while source in predecessors:
            source = predecessors[source]
        drawn_synapses.append((nodes[source].column_index, nodes[target].column_index, weight))
    depths = graph.compute_depths()
    non_bias_mask = ~graph.bias_mask
    assert sorted(drawn_synapses) == sorted(
        zip(
            depths[graph.source[non_bias_mask]],
            depths[graph.target[non_bias_mask]],
            graph.weights[non_bias_mask],
            strict=True,
        )
    )
    assert sum(node.has_bias for node in nodes) == graph.bias_mask.sum()
    neurons = [node for node in nodes if node.role != "dummy"]
    for neuron in neurons:
        for node in nodes:
            if node is not neuron and node.column_index == neuron.column_index:
                assert abs(neuron.y - node.y) > 0.6


@pytest.mark.slow
def test_plots_accept_axes_and_compare_overlays_runs(regression_run, tmp_path):
    figure, axes = pyplot.subplots(2, 4, figsize=(20, 9))
    plot_names = (
        "pareto",
        "objectives",
        "generations",
        "hypervolume",
        "predictions",
        "inputs",
        "wiring",
    )
    assert all(
        regression_run.draw(name, ax).figure is figure
        for name, ax in zip(plot_names, axes.flat, strict=False)
    )
    other_run = run_small_search(
        make_mixed_table(), objectives="test_error,inputs", out=tmp_path / "other"
    )
    (line, _) = other_run.draw("objectives").lines
    assert sorted(line.get_xdata()) == sorted(other_run.front["inputs"])
    lines = evowire.compare([regression_run, other_run], axes[1, 3]).lines
    assert list(lines[2].get_ydata()) == [
        model.holdout_error for model in other_run.size_error_front
    ]
    assert tuple(figure.get_size_inches()) == (20, 9)
    output = run_cli("plot", other_run.path, regression_run.path).stdout
    assert output.splitlines()[-1] == str(other_run.path / "comparison.png")
    with pytest.raises(evowire.InputError, match="one target and error"):
        evowire.compare([regression_run, run_small_search(make_numeric_table())])
    pyplot.close("all")


def test_run_and_model_render_escaped_notebook_html():
    run = run_small_search(make_numeric_table().rename(columns={"y": SPECIAL_CHARACTER_NAME}))
    for html in (run._repr_html_(), run.pick()._repr_html_()):
        assert "data:image/png;base64,iVBOR" in html and "<b>" not in html
    assert "R² of &lt;b&gt;" in run.pick()._repr_html_()
