"""Monotonic constraints: the proof, the repair, whole runs, and integer arithmetic."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import evowire
from evowire.families.feedforward import DEFAULT_ACTIVATIONS
from evowire.integer.packed_network import compute_log2
from evowire.integer.routines import TABULATED_FUNCTIONS
from evowire.integer.softmax import compute_exp2, compute_softmax
from evowire.network.monotonicity import enforce_monotonicity, is_monotonic
from tests.helpers import run_small_search

DIRECTIONS = {"income": 1, "debt": -1}
CONSTRAINTS = {"increasing": "income", "decreasing": "debt"}


def make_table(row_count=500, seed=0):
    """Return a table whose target has ripples, so that an unconstrained fit is not monotonic."""
    rng = np.random.default_rng(seed)
    income, debt, hour = rng.lognormal(3, 0.8, row_count), *rng.uniform(-2, 2, (2, row_count))
    y = np.log(income) - debt + np.sin(3 * debt) + 2 * np.sin(2 * hour)
    table = pd.DataFrame({"income": income, "debt": debt, "hour": hour, "y": y})
    return table.assign(y=y + rng.normal(0, 0.2, row_count))


def make_sweeps(model, name, seed):
    """Return raw rows, shape (sweeps, steps, columns), in which only `name` changes and rises."""
    rng = np.random.default_rng(seed)
    index = [column.name for column in model.schema.columns].index(name)
    rows = rng.normal(0, [60, 3, 3], (12, 1, 3)).repeat(400, axis=1)
    step_sizes = 10 ** rng.uniform(-4.5, 0, (12, 1))
    rows[..., index] += step_sizes * np.arange(-200, 200)
    return rows


def measure_worst_violation(compute_outputs, model, seed=0):
    worst_violation = 0.0
    for name, direction in DIRECTIONS.items():
        rows = make_sweeps(model, name, seed)
        outputs = compute_outputs(rows.reshape(-1, 3)).reshape(*rows.shape[:2])
        worst_violation = max(worst_violation, -(direction * np.diff(outputs)).min())
    return worst_violation


@pytest.fixture(scope="module")
def constrained_run(tmp_path_factory):
    settings = {"generations": 12, "population": 16, "out": tmp_path_factory.mktemp("monotonic")}
    return evowire.load(run_small_search(make_table(), **CONSTRAINTS, **settings).path)


@pytest.mark.parametrize("seed", range(30))
def test_repaired_graph_is_monotonic_and_the_proof_is_sound(seed):
    rng = np.random.default_rng(seed)
    activations = DEFAULT_ACTIVATIONS["synapses"]
    graph = evowire.random_network(
        4, seed % 6, 2, probability=0.5, activations=activations, seed=seed
    )
    directions = np.array([1, -1, 0, 0])
    repaired_graph = enforce_monotonicity(graph, directions, activations, rng)
    assert is_monotonic(repaired_graph, directions)
    x = rng.normal(size=(500, 4))
    larger_x = x + directions * rng.exponential(0.5, x.shape) * rng.integers(2, size=x.shape)
    for network in (graph, repaired_graph):
        if is_monotonic(network, directions):
            outputs = network.predict(x)
            assert not (network.predict(larger_x) < outputs - 1e-9 * (1 + abs(outputs))).any()


def test_every_network_is_monotonic_and_other_columns_are_free(constrained_run):
    for model in constrained_run.models:
        for network in (model.network, model.candidate.network):
            compute_outputs = replace(model, network=network).compute_outputs
            assert measure_worst_violation(compute_outputs, model) < 1e-5
    assert constrained_run.pick().holdout_error < 0.8  # Without the sine of hour, it is over 1.3.
    free_model = run_small_search(make_table(), generations=12, population=16).pick()
    assert measure_worst_violation(free_model.compute_outputs, free_model) > 0.01


@pytest.mark.parametrize("integer_objective", ["flash", "instructions"])
def test_integer_networks_are_monotonic_within_one_step(constrained_run, integer_objective):
    for seed, model in enumerate(constrained_run.models):
        schema = replace(model.schema, integer_objective=integer_objective)
        fixed_point = replace(model, schema=schema).fixed_point()
        quantize_inputs = fixed_point.calibration_set.quantize_inputs

        def compute_integers(rows, run=fixed_point.run, quantize_inputs=quantize_inputs):
            return run(quantize_inputs(rows)).astype(float)

        assert measure_worst_violation(compute_integers, model, seed) <= 1


def test_integer_routines_never_decrease():
    assert np.diff(compute_log2(np.arange(2**16, 2**18))).min() >= 0
    assert np.diff(compute_exp2(np.arange(2**17))).max() <= 0
    logits = np.arange(-6000, 6000)
    assert np.diff(compute_softmax(np.array([0 * logits, logits]))[1]).min() >= 0
    for name, sign in (("tanh", 1), ("log", 1), ("exp", -1)):
        for index_bits in range(2, 12):
            for is_wide in (False, True):
                entries = TABULATED_FUNCTIONS[name].build_table_entries(index_bits, is_wide)
                assert (sign * np.diff(entries)).min() >= 0


@pytest.mark.parametrize("positive", ["bad", "good"])
def test_constraint_refers_to_the_positive_class(positive):
    table = make_table()
    other = "good" if positive == "bad" else "bad"
    labels = np.where(table.pop("y") > 3, positive, other)
    settings = CONSTRAINTS | {"positive": positive}
    estimator = evowire.EvoWireClassifier(generations=4, population=8, settings=settings)
    estimator.fit(table, labels)
    class_index = estimator.classes_.tolist().index(positive)
    for model in estimator.run_.models:

        def compute_probabilities(rows, model=model):
            return model.compute_outputs(rows)[:, class_index]

        assert measure_worst_violation(compute_probabilities, model) < 1e-5
    assert "debt" in estimator.pick().columns


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"increasing": "y"}, "needs an input"),
        ({"increasing": "kind"}, "holds categories"),
        ({"increasing": "debt", "decreasing": "debt"}, "cannot be both"),
        ({"increasing": "incme"}, "income"),
        ({"increasing": "debt", "target": "kind"}, "two classes"),
        ({"increasing": "debt", "genome": "layers"}, "--genome synapses"),
        ({"increasing": "debt", "window": 4}, "a table"),
    ],
)
def test_invalid_constraints_are_refused(settings, message):
    table = make_table(120)
    table.insert(0, "kind", np.random.default_rng(0).choice(list("abc"), 120))
    with pytest.raises(evowire.InputError, match=message):
        run_small_search(table, **settings)
