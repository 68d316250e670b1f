"""User-defined objectives, mutations and callbacks, and warm starts."""

import numpy as np
import pandas as pd
import pytest

import evowire
from evowire.driver import warm_start
from evowire.network.backend import load_keras
from tests.helpers import make_numeric_table, run_small_search


def compute_depth(network, train_rows, test_rows):
    return network.to_graph().compute_depths()[-1]


def remove_weakest_synapse(graph, rng):
    return evowire.wire(graph, remove=[np.abs(graph.weights).argmin()])


def test_user_functions_run_in_parallel_and_are_required_to_resume(tmp_path):
    user_functions = {
        "objectives": ["test_error", compute_depth],
        "mutations": [remove_weakest_synapse],
    }
    run_small_search(make_numeric_table(), out=tmp_path, jobs=2, **user_functions)
    for incomplete_functions in ({}, {"objectives": [compute_depth]}):
        with pytest.raises(evowire.InputError, match=r"compute_depth|remove_weakest_synapse"):
            evowire.resume(tmp_path, generations=5, **incomplete_functions)
    run = evowire.resume(tmp_path, generations=5, **user_functions)
    pd.testing.assert_frame_equal(
        run.front, run_small_search(make_numeric_table(), generations=5, **user_functions).front
    )
    assert list(evowire.load(tmp_path).front["compute_depth"]) == [
        model.network.compute_depths()[-1] for model in run.models
    ]
    assert not run.front.equals(
        run_small_search(
            make_numeric_table(), generations=5, objectives=user_functions["objectives"]
        ).front
    )


def test_user_objective_receives_only_train_and_test_rows():
    observed_values = set()

    def record_inputs(network, train_rows, test_rows):
        observed_values.update(np.r_[train_rows.x[:, 0], test_rows.x[:, 0]].tolist())
        return 0.0

    dataset = run_small_search(
        make_numeric_table(), objectives=["test_error", record_inputs]
    ).dataset
    assert observed_values == set(dataset.encode_rows(dataset.get_seen_indices()).x[:, 0].tolist())


def test_invalid_mutation_result_raises_input_error():
    def corrupt_source_index(graph, rng):
        graph.source[0] = 10**6
        return graph

    with pytest.raises(
        evowire.InputError, match="corrupt_source_index returned an invalid network"
    ):
        run_small_search(make_numeric_table(), mutations=[corrupt_source_index])


def test_callback_receives_each_generation_and_can_stop_search():
    observed_generations = []

    def record_generation(state):
        observed_generations.append(state.generation)
        return len(observed_generations) == 4

    run = run_small_search(make_numeric_table(), generations=50, callback=record_generation)
    assert observed_generations == [1, 2, 3, 4] and run.is_finished


@pytest.mark.keras
def test_tensorboard_logs_scalars_and_graph(tmp_path):
    run = run_small_search(make_numeric_table(), tensorboard=True, out=tmp_path)
    from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

    events = EventAccumulator(
        str(tmp_path / "tensorboard"), tensor_size_guidance={"scalars": 0}
    ).Reload()
    hypervolumes = [event.tensor_proto.float_val[0] for event in events.Tensors("hypervolume")]
    assert hypervolumes == pytest.approx(list(run.history["hypervolume"]))
    assert any("synapses_1" in node.name for node in events.Graph().node)


def test_warm_start_from_dense_run_reuses_split_and_yields_sparse_graphs(tmp_path):
    dense_run = run_small_search(make_numeric_table(), genome="layers", out=tmp_path)
    sparse_run = run_small_search(
        make_numeric_table(), start=tmp_path, split_seed=5, generations=1, population=16
    )
    assert np.array_equal(sparse_run.dataset.holdout_indices, dense_run.dataset.holdout_indices)
    for model in dense_run.size_error_front:
        assert (
            sparse_run.pick(max_synapses=model.synapses, tolerance=0).test_error
            <= model.test_error * 1.001
        )
    assert all(isinstance(model.network, evowire.Graph) for model in sparse_run.models)
    with pytest.raises(evowire.InputError, match="another target"):
        run_small_search(make_numeric_table(seed=1), target="a", start=tmp_path)


@pytest.mark.keras
@pytest.mark.parametrize("class_count", [0, 2])
def test_warm_start_preserves_keras_model_predictions(class_count, tmp_path):
    keras = load_keras()
    table = make_numeric_table() * 10 + 3
    x = table[["a", "b", "c"]].to_numpy()
    y = table["y"] > 3 if class_count else table["y"]
    layers = keras.layers
    model = keras.Sequential(
        [
            keras.Input((3,)),
            layers.Normalization(mean=3, variance=30),
            layers.Dense(6),
            layers.BatchNormalization(),
            layers.Activation("tanh"),
            layers.Dropout(0.1),
            layers.Dense(class_count or 1, "softmax" if class_count else None),
        ]
    )
    model.compile("adam", "sparse_categorical_crossentropy" if class_count else "mse")
    model.fit(x, y.to_numpy(float), verbose=0)
    model.save(tmp_path / "mine.keras")
    evaluated_networks = []
    run = run_small_search(
        x,
        y,
        start=tmp_path / "mine.keras" if class_count else model,
        generations=1,
        objectives=[
            "synapses",
            "test_error",
            "inputs",
            make_recording_objective(evaluated_networks),
        ],
    )
    np.testing.assert_allclose(
        run.schema.decode_outputs(evaluated_networks[0].predict(run.schema.encode_inputs(x))),
        model(x),
        atol=1e-4,
    )
    assert run.pick().holdout_error is None  # The model may have been trained on any row.


def test_missing_start_path_fails_before_keras_is_loaded(tmp_path, monkeypatch):
    monkeypatch.setattr(warm_start, "load_keras", lambda: pytest.fail("Keras was loaded."))
    with pytest.raises(evowire.InputError, match=r"--start .*missing\.keras does not exist"):
        run_small_search(make_numeric_table(), start=tmp_path / "missing.keras")


def make_recording_objective(networks):
    def record_network(network, train_rows, test_rows):
        networks.append(network)
        return 0.0

    return record_network


@pytest.mark.keras
def test_warm_start_rejects_branched_keras_model():
    keras = load_keras()
    x = keras.Input((3,))
    branched_model = keras.Model(
        x, keras.layers.Dense(1)(keras.layers.Add()([x, keras.layers.Dense(3)(x)]))
    )
    with pytest.raises(evowire.InputError, match="Add layer"):
        run_small_search(make_numeric_table(), start=branched_model)


def test_user_objective_name_must_differ_from_front_columns():
    def macs(network, train_rows, test_rows):
        return 0.0

    with pytest.raises(evowire.InputError, match="needs a unique name"):
        run_small_search(make_numeric_table(), objectives=["test_error", macs])


def test_hypervolume_reference_is_independent_of_first_generation():
    first_reference, second_reference = (
        run_small_search(
            make_numeric_table(), objectives="test_error,macs", seed=seed
        ).state.reference_point
        for seed in (1, 2)
    )
    assert first_reference == second_reference and first_reference["macs"] == 80
