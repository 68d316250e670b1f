"""The teacher: its trees, wide networks, member weights and synthetic rows."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy.optimize import nnls
from threadpoolctl import threadpool_info

from evowire.data.rows import Rows
from evowire.losses import LOGISTIC_LOSS, SOFTMAX_LOSS, SQUARED_LOSS
from evowire.training import teacher as teacher_module
from evowire.training import tree_models
from evowire.training.distillation import Distillation
from evowire.training.input_profile import InputProfile
from evowire.training.synthetic_rows import generate_synthetic_inputs
from evowire.training.teacher import Teacher
from evowire.training.tree_models import fit_boosting, fit_extra_trees, limit_openmp_threads
from evowire.training.wide_networks import WideArchitecture, build_wide_network
from tests.helpers import make_mixed_table, make_random_rows, prepare_dataset


def make_dataset(noise_std=0.0, class_count=0, row_count=400):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(row_count, 2))
    y = np.tanh(x @ [1.0, -0.5]) + noise_std * rng.normal(size=row_count)
    if class_count:
        y = pd.qcut(y, class_count, labels=list("abcde")[:class_count]).astype(str)
    return prepare_dataset(pd.DataFrame({"a": x[:, 0], "b": x[:, 1], "y": y}))


def fit_teacher(dataset, jobs=1):
    return Teacher.fit(dataset.train_rows, dataset.test_rows, dataset.schema, 0, jobs)


def test_teacher_error_is_below_target_noise():
    dataset = make_dataset(noise_std=0.5)
    outputs = fit_teacher(dataset).predict(dataset.holdout_rows.x)
    expected = np.tanh(dataset.x[dataset.holdout_indices] @ [1.0, -0.5])
    assert np.std(dataset.schema.decode_outputs(outputs)[:, 0] - expected) < 0.3


def test_noise_free_data_is_not_augmented():
    dataset = make_dataset()
    distillation = Distillation(dataset.train_rows)
    assert distillation.add_augmented_rows(fit_teacher(dataset), dataset.test_rows) is distillation


@pytest.mark.parametrize("class_count", [2, 5])
def test_soft_labels_are_probabilities_and_independent_of_jobs(class_count):
    dataset = make_dataset(0.2, class_count)
    serial_labels = fit_teacher(dataset, jobs=1).augment_rows(500).y
    assert np.array_equal(serial_labels, fit_teacher(dataset, jobs=2).augment_rows(500).y)
    assert serial_labels.min() >= 0 and serial_labels.max() <= 1
    if class_count > 2:
        assert np.allclose(serial_labels.sum(axis=1), 1, atol=1e-5)


def test_member_weights_of_collinear_members_match_least_squares(monkeypatch):
    for name in ("_EQUAL_WEIGHTS_PENALTY", "_UNIT_SUM_PENALTY", "_MIN_MEMBER_WEIGHT"):
        monkeypatch.setattr(teacher_module, name, 0.0)
    rng = np.random.default_rng(0)
    rows = make_random_rows(2000, (3, 1))
    signal = rows.y - np.average(rows.y, axis=0, weights=rows.weights)
    shared_noise = rng.normal(0, 0.2, signal.shape)
    noise = shared_noise * rng.uniform(0.5, 1.5, (8, 1, 1)) + rng.normal(0, 0.05, (8, 2000, 1))
    deviations = signal + noise
    root_weights = np.sqrt(rows.weights)[:, None]
    expected, _ = nnls(deviations[:, :, 0].T * root_weights, (signal * root_weights)[:, 0])
    weights = teacher_module._fit_member_weights(deviations, rows, rows)
    np.testing.assert_allclose(weights, expected, atol=0.02)


@pytest.mark.parametrize("seed", range(4))
def test_synthetic_rows_stay_in_range_and_have_one_level_per_category(seed):
    dataset = prepare_dataset(make_mixed_table(seed=seed), target="price")
    rows, schema = dataset.train_rows, dataset.schema
    profile = InputProfile.from_rows(rows, schema, seed)
    x, _ = generate_synthetic_inputs(rows, profile, 2000, np.random.default_rng(seed))
    assert (x >= rows.x.min(axis=0)).all() and (x <= rows.x.max(axis=0)).all()
    one_hots = x[:, [feature.name.startswith("colour=") for feature in schema.inputs]]
    assert set(one_hots.ravel()) == {0, 1} and (one_hots.sum(axis=1) == 1).all()
    assert len(np.unique(x, axis=0)) > 3 * len(rows)


def test_threshold_neurons_find_a_step_and_categories_are_embedded():
    rng = np.random.default_rng(0)
    x = rng.uniform(0, 1, (2000, 2))
    levels = [f"level {code}" for code in rng.integers(30, size=2000)]
    table = pd.DataFrame(
        {"a": x[:, 0], "b": x[:, 1], "c": levels, "y": 5.0 * (x[:, 0] > 0.7) + x[:, 1]}
    )
    dataset = prepare_dataset(table)
    rows, schema = dataset.train_rows, dataset.schema
    profile = InputProfile.from_rows(rows, schema, 0)
    network = build_wide_network(WideArchitecture((16, 8), "relu", 24), rows, profile, rng)
    network.validate_structure()
    thresholds = []
    for _, activation, synapses in network.iter_neurons():
        source = network.source[synapses][0]
        if activation == "tanh" and schema.inputs[source].name == "a":
            slope, bias = network.weights[synapses]
            thresholds.append(
                -bias / slope * schema.inputs[source].scale + schema.inputs[source].shift
            )
    assert np.median(thresholds) == pytest.approx(0.7, abs=0.02)
    is_level = [feature.name.startswith("c=") for feature in schema.inputs]
    assert np.bincount(network.source)[: network.inputs][is_level].tolist() == [3] * 30


@pytest.mark.parametrize(
    ("loss", "output_count"), [(SQUARED_LOSS, 2), (LOGISTIC_LOSS, 1), (SOFTMAX_LOSS, 4)]
)
def test_tree_models_outperform_a_constant(loss, output_count):
    rows = make_random_rows(1200, (3, output_count), loss)
    train_rows, test_rows = rows.select_rows(slice(900)), rows.select_rows(slice(900, None))
    constant_outputs = loss.link.to_outputs(np.tile(train_rows.y.mean(axis=0), (300, 1)))
    for model in (fit_boosting(train_rows, test_rows, 0), fit_extra_trees(train_rows, 20, 1, 0)):
        model_loss = test_rows.compute_mean_loss(model.predict(test_rows.x))
        assert model_loss < 0.5 * test_rows.compute_mean_loss(constant_outputs)


@pytest.mark.parametrize("train_codes", [[0], [0, 3]])
def test_boosting_accepts_classes_that_the_train_rows_lack(train_codes):
    rows = make_random_rows(200, (3, 4), SOFTMAX_LOSS)
    codes = np.resize(train_codes, 200)
    train_rows = replace(rows, y=np.eye(4, dtype=np.float32)[codes])
    outputs = fit_boosting(train_rows, rows, 0).predict(rows.x)
    assert np.isfinite(outputs).all() and set(outputs.argmax(axis=1)) <= set(train_codes)


def test_boosting_separates_rare_values_beside_a_frequent_one():
    rows = make_random_rows(6000, (1, 1), LOGISTIC_LOSS)
    x = np.r_[np.zeros(5700), np.arange(1, 301)].astype(np.float32)[:, None]
    rows = replace(rows, x=x, y=(x > 150).astype(np.float32))
    predictions = fit_boosting(rows, 40, 0).predict(x) > 0
    assert np.count_nonzero(predictions != rows.y) <= 1


def test_trees_run_on_one_openmp_thread():
    with limit_openmp_threads():
        pools = [pool for pool in threadpool_info() if pool["user_api"] == "openmp"]
    assert {pool["num_threads"] for pool in pools} == {1}


def test_boosting_of_many_targets_keeps_each_targets_own_inputs(monkeypatch):
    monkeypatch.setattr(tree_models, "_BOOSTING_BUDGET", 1)
    monkeypatch.setattr(tree_models, "_MIN_SHARED_INPUTS", 2)
    x = np.random.default_rng(0).normal(size=(900, 60)).astype(np.float32)
    y = x[:, 10:16] + np.abs(x[:, :1])
    rows = Rows(x[:600], y[:600], np.ones(600, np.float32), SQUARED_LOSS)
    model = tree_models.fit_boosting(rows, 40, 0)
    for target_index, inputs in enumerate(model.inputs_by_target):
        assert {0, 10 + target_index} <= set(inputs) and len(inputs) < 20
    assert np.sqrt(np.mean((model.predict(x[600:]) - y[600:]) ** 2)) < 0.4
