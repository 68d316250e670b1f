from dataclasses import replace

import numpy as np
import pytest

import evowire
from evowire.losses import LOGISTIC_LOSS, SOFTMAX_LOSS, SQUARED_LOSS
from evowire.network.backend import load_keras
from evowire.network.neurons import ACTIVATION_NAMES
from evowire.training.compiled.engine import CompiledEngine, GraphEvaluator
from evowire.training.engine import TrainingConfig
from evowire.training.keras.engine import KerasEngine
from tests.helpers import make_graph_with_all_activations, make_random_rows

LOSS_CASES = [(SQUARED_LOSS, 1), (SQUARED_LOSS, 3), (LOGISTIC_LOSS, 1), (SOFTMAX_LOSS, 4)]


def build_reference_loss(loss):
    """Return the built-in Keras loss that corresponds to `loss`."""
    losses = load_keras().losses
    reduction = "mean_with_sample_weight"
    return {
        SQUARED_LOSS: losses.MeanSquaredError(reduction=reduction),
        LOGISTIC_LOSS: losses.BinaryCrossentropy(from_logits=True, reduction=reduction),
        SOFTMAX_LOSS: losses.CategoricalCrossentropy(from_logits=True, reduction=reduction),
    }[loss]


def compute_keras_loss_and_gradient(graph, rows):
    model = graph.to_keras()
    import tensorflow as tf

    with tf.GradientTape() as tape:
        loss = build_reference_loss(rows.loss)(rows.y, model(rows.x), rows.weights)
    gradients = tape.gradient(loss, model.trainable_weights)
    for weight, gradient in zip(model.trainable_weights, gradients, strict=True):
        weight.assign(gradient)
    return float(loss), graph.copy_keras_weights(model).weights


def assert_engines_agree(network, rows, config):
    compiled_weights = CompiledEngine().fit(network, rows, config).network.to_graph().weights
    keras_weights = KerasEngine().fit(network, rows, config).network.to_graph().weights
    assert np.abs(compiled_weights - network.to_graph().weights).max() > 0.01
    np.testing.assert_allclose(compiled_weights, keras_weights, atol=3e-5)


def assert_matches_keras(graph, rows):
    expected_loss, expected_gradient = compute_keras_loss_and_gradient(graph, rows)
    evaluator = GraphEvaluator(graph, rows)
    outputs = evaluator.compute_node_values()[graph.first_output_index :, : len(rows)].T
    np.testing.assert_allclose(outputs, graph.to_keras()(rows.x), atol=1e-5, rtol=1e-5)
    assert evaluator.compute_loss() == pytest.approx(expected_loss, rel=1e-5)
    np.testing.assert_allclose(
        evaluator.compute_gradient(), expected_gradient, atol=1e-5, rtol=1e-4
    )
    assert_engines_agree(graph, rows, TrainingConfig(20, batch_size=64))


def compute_central_differences(function, weights, step_size):
    """Return the numerical derivative of `function` with respect to each of `weights`."""
    differences = [
        function(weights + step_size * unit_vector) - function(weights - step_size * unit_vector)
        for unit_vector in np.eye(len(weights))
    ]
    return np.array(differences) / (2 * step_size)


@pytest.mark.keras
@pytest.mark.parametrize("activation", ACTIVATION_NAMES)
def test_kernel_matches_keras_for_each_activation(activation):
    graph = evowire.random_network(3, 4, probability=0.6, activations=activation, seed=1)
    if activation == "reciprocal":  # Its arguments must stay away from the pole, on either side.
        edges = np.int32([[0, 3, 1, 3, 4, 5], [4, 4, 5, 5, 6, 6]])
        codes = np.uint8([ACTIVATION_NAMES.index(activation)] * 2 + [0])
        graph = evowire.Graph(3, 1, codes, *edges, np.float32([0.3, 3, 0.3, -3, 1, 1]))
    assert_matches_keras(graph.replace_weights(0.7 * graph.weights), make_random_rows(75, (3, 1)))


@pytest.mark.keras
@pytest.mark.parametrize(("loss", "output_count"), LOSS_CASES[1:])
def test_kernel_matches_keras_for_each_loss(loss, output_count):
    assert_matches_keras(
        make_graph_with_all_activations(output_count=output_count),
        make_random_rows(75, (3, output_count), loss),
    )


@pytest.mark.keras
@pytest.mark.parametrize("optimizer", ["adam", "sgd"])
def test_penalties_and_cosine_decay_match_keras(optimizer):
    stack = evowire.random_layers(3, 2, 6, activations="tanh", seed=3)
    stack = replace(stack, layers=tuple(replace(layer, l1=0.01, l2=0.02) for layer in stack.layers))
    config = TrainingConfig(20, optimizer, 0.02, use_cosine_decay=True, l2=0.01)
    assert_engines_agree(stack, make_random_rows(130, (3, 1)), config)


@pytest.mark.parametrize("activation", ACTIVATION_NAMES)
def test_kernel_activation_has_float32_accuracy_over_wide_range(activation):
    graph = evowire.Graph(
        1,
        1,
        np.uint8([ACTIVATION_NAMES.index(activation), 0]),
        np.int32([0, 2]),
        np.int32([2, 3]),
        np.float32([1, 1]),
    )
    x = np.geomspace(1e-4, 80, 64, dtype=np.float32)
    rows = replace(make_random_rows(128, (1, 1)), x=np.r_[x, -x][:, None])
    np.testing.assert_allclose(
        GraphEvaluator(graph, rows).compute_node_values()[-1],
        graph.predict(rows.x)[:, 0],
        rtol=2e-6,
        atol=2e-5 if activation in ("gelu", "silu") else 3e-7,
    )


@pytest.mark.parametrize(("loss", "output_count"), LOSS_CASES)
def test_gradients_match_finite_differences(loss, output_count):
    graph = make_graph_with_all_activations(output_count=output_count, seed=2)
    rows = make_random_rows(70, (3, output_count), loss)

    def compute_loss(weights):
        return rows.compute_mean_loss(replace(graph, weights=weights).predict(rows.x))

    expected = compute_central_differences(compute_loss, graph.weights, 1e-6)
    np.testing.assert_allclose(GraphEvaluator(graph, rows).compute_gradient(), expected, atol=1e-5)


@pytest.mark.parametrize(("loss", "output_count"), LOSS_CASES)
def test_curvature_of_linear_network_equals_hessian(loss, output_count):
    graph = evowire.random_network(3, 0, output_count, probability=1, seed=0)
    rows = make_random_rows(512, (3, output_count), loss)

    def compute_gradient(weights):
        return GraphEvaluator(graph.replace_weights(weights), rows).compute_gradient()

    hessian = compute_central_differences(compute_gradient, graph.weights, 0.01)
    # With several outputs, the curvature is a stochastic estimate.
    tolerance = 1e-3 if output_count == 1 else 0.2 * np.abs(hessian).max()
    np.testing.assert_allclose(
        np.triu(GraphEvaluator(graph, rows).compute_curvature(0)), np.triu(hessian), atol=tolerance
    )


def test_bfgs_converges_to_ridge_solution():
    l2 = 0.05
    rows = make_random_rows(200, (5, 1))
    graph = evowire.random_network(5, 0, probability=1, seed=0)
    x = np.c_[rows.x, np.ones(200)]
    row_weights = rows.weights / rows.weights.sum()
    expected = np.linalg.solve(
        x.T * row_weights @ x + l2 * np.eye(6), x.T * row_weights @ rows.y[:, 0]
    )
    result = CompiledEngine().fit(graph, rows, TrainingConfig(10, "bfgs", l2=l2))
    np.testing.assert_allclose(result.network.weights, expected, atol=1e-4)


def test_bfgs_reaches_lower_loss_than_adam_on_smooth_problem():
    table = evowire.PROBLEMS["sum-of-squares"].table(100)
    x = table[["x1", "x2"]]
    y = table["y"]
    network = evowire.train(evowire.random_network(2, 6, probability=0.7, seed=0), x, y).network
    bfgs_losses = evowire.train(network, x, y, steps=200, optimizer="bfgs").losses
    adam_losses = evowire.train(network, x, y, steps=200, optimizer="adam").losses
    assert bfgs_losses[-1] < adam_losses[-1] / 5


@pytest.mark.keras
@pytest.mark.parametrize("engine", [CompiledEngine(), KerasEngine()])
def test_dropout_loss_matches_expected_value(engine):
    """One linear unit with dropout rate p has an expected loss of p / (1 - p) on x = y = 1."""
    identity_weights = np.float32([[1], [0]])
    stack = evowire.Stack(
        (evowire.Layer("linear", dropout=0.2),), (identity_weights, identity_weights)
    )
    rows = replace(make_random_rows(64, (1, 1)), x=np.ones((64, 1), "f"), y=np.ones((64, 1), "f"))
    config = TrainingConfig(200, learning_rate=1e-9)
    losses = engine.fit(stack, rows, config).losses
    repeated_losses = engine.fit(stack, rows, config).losses
    assert losses.mean() == pytest.approx(0.25, rel=0.1)
    assert np.array_equal(losses, repeated_losses)
    assert engine.compute_loss(stack, rows) == 0


@pytest.mark.keras
def test_traced_loop_matches_model_fit():
    graph = make_graph_with_all_activations()
    rows = make_random_rows(75, (3, 1))
    config = TrainingConfig(20, use_cosine_decay=True, l2=0.01)
    noop_callback = load_keras().callbacks.Callback()  # Any callback selects `Model.fit`.
    traced_network = KerasEngine().fit(graph, rows, config).network
    expected_network = KerasEngine(keras_callbacks=[noop_callback]).fit(graph, rows, config).network
    np.testing.assert_allclose(traced_network.weights, expected_network.weights, atol=3e-5)


def test_epoch_uses_each_tile_once():
    batches = TrainingConfig(6, batch_size=64).build_batch_indices(make_random_rows(150, (1, 1)))
    assert sorted(batches[:3].ravel()) == sorted(batches[3:].ravel()) == [-1, 0, 1, 2, 3, 4]


@pytest.mark.keras
def test_keras_fit_preserves_global_random_state():
    load_keras()
    initial_state = np.random.get_state()[1].copy()  # noqa: NPY002
    KerasEngine().fit(
        make_graph_with_all_activations(), make_random_rows(40, (3, 1)), TrainingConfig(2)
    )
    assert np.array_equal(np.random.get_state()[1], initial_state)  # noqa: NPY002
