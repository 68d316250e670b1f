import numpy as np
import pytest
from sklearn.datasets import load_iris

import evowire
from evowire.plots.fit import gradients

TABLE = evowire.PROBLEMS["sum-of-squares"].table(100)
X = TABLE[["x1", "x2"]].to_numpy()
Y = TABLE["y"].to_numpy()


def test_random_network_supports_train_summary_and_draw():
    network = evowire.random_network(2, 30, biases=2, seed=0)
    fit = evowire.train(network, X, Y, steps=2000, decay=True)
    assert np.mean((fit.network.predict(X)[:, 0] - Y) ** 2) < 1e-3 < fit.losses[0]
    assert "30 tanh" in fit.network.summary()
    labels = [text.get_text() for text in evowire.draw(fit.network).texts]
    assert labels[:2] == ["x1", "x2"] and labels.count("tanh") == 30 and "bias" not in labels


def test_random_network_density_matches_probability():
    network = evowire.random_network(100, 100, probability=0.3, seed=0)
    assert network.synapses / sum(range(101, 202)) == pytest.approx(0.3, abs=0.01)


def test_random_layers_respect_max_depth_and_max_width():
    stacks = [evowire.random_layers(10, 4, 6, seed=seed) for seed in range(60)]
    assert {len(stack.layers) for stack in stacks} == {1, 2, 3, 4}
    assert {width for stack in stacks for width in stack.widths} == {1, 2, 3, 4, 5, 6}


@pytest.mark.keras
@pytest.mark.parametrize("engine", ["compiled", "keras"])
def test_classifier_trains_on_compiled_and_keras_engines(engine):
    x, y = load_iris(return_X_y=True)
    network = evowire.random_network(4, 5, 3, probability=0.8, seed=0)
    fit = evowire.train(
        network, x - x.mean(axis=0), y, task="classification", engine=engine, steps=400
    )
    assert (fit.network.predict(x - x.mean(axis=0)).argmax(axis=1) == y).mean() > 0.95


def test_gradient_by_depth_vanishes_in_deep_sigmoid_stack():
    matrices = tuple(np.zeros(shape, "f") for shape in [(3, 4), (5, 4), (5, 4), (5, 4), (5, 1)])
    stack = evowire.reset(evowire.Stack((evowire.Layer("sigmoid"),) * 4, matrices), seed=0)
    gradient_magnitudes = evowire.gradient_by_depth(stack, X, Y)
    assert len(gradient_magnitudes) == 5 and gradient_magnitudes[0] < gradient_magnitudes[-1] / 50
    assert list(gradients({"sigmoid": gradient_magnitudes}).lines[0].get_ydata()) == list(
        gradient_magnitudes
    )


@pytest.mark.parametrize(
    ("invalid_call", "expected_message"),
    [
        (lambda network: evowire.train(network, X[:, :1], Y), "2 inputs"),
        (lambda network: evowire.train(network, X, Y[1:]), "X has shape"),
        (lambda network: evowire.train(network, X * np.nan, Y), "finite"),
        (lambda network: evowire.train(network, X, Y, optimizer="adma"), "Did you mean 'adam'"),
        (lambda network: evowire.train(network, X, Y, task="classification"), "class indices"),
        (
            lambda network: evowire.wire(network, add=[(network.node_count - 1, 0, 1.0)]),
            "later neuron",
        ),
        (lambda network: evowire.random_network(2, 3, activations="rleu"), "Did you mean 'relu'"),
    ],
)
def test_invalid_arguments_raise_input_error(invalid_call, expected_message):
    with pytest.raises(evowire.InputError, match=expected_message):
        invalid_call(evowire.random_network(2, 3, seed=0))


def test_train_all_matches_individual_training():
    networks = [evowire.random_network(2, 5, seed=seed) for seed in range(5)]
    for network, fit in zip(networks, evowire.train_all(networks, X, Y, jobs=2), strict=True):
        assert np.array_equal(fit.network.weights, evowire.train(network, X, Y).network.weights)
