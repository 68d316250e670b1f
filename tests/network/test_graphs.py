from dataclasses import replace

import numpy as np
import pytest

import evowire
from evowire.network.backend import load_keras
from evowire.network.graph_editing import filter_synapses
from evowire.network.neurons import ACTIVATION_NAMES, NEURON_TYPES, apply_activation
from tests.helpers import assert_no_dead_neurons, make_graph_with_all_activations, make_random_rows

X = make_random_rows(50, (3, 1)).x


def count_trainable_parameters(model):
    return sum(np.prod(weight.shape) for weight in model.trainable_weights)


@pytest.mark.keras
@pytest.mark.parametrize(
    "name", [name for name in ACTIVATION_NAMES if NEURON_TYPES[name].is_keras_builtin]
)
def test_activation_matches_keras(name):
    keras = load_keras()
    x = np.linspace(-12, 12, 481, dtype=np.float32)
    expected = keras.activations.get(name)(keras.ops.convert_to_tensor(x))
    np.testing.assert_allclose(
        apply_activation(name, x.astype(float)), expected, rtol=1e-5, atol=2e-6
    )


def test_predict_matches_known_outputs():
    graph = evowire.Graph(
        inputs=2,
        outputs=1,
        activations=np.uint8([ACTIVATION_NAMES.index("relu"), 0]),
        source=np.int32([0, 2, 1, 3]),
        target=np.int32([3, 3, 4, 4]),
        weights=np.float32([2, -1, 10, 3]),
    )
    assert graph.predict(np.array([[2.0, 1.0], [0.0, 2.0]])).tolist() == [[19.0], [20.0]]


@pytest.mark.keras
@pytest.mark.parametrize("output_count", [1, 3])
def test_keras_model_has_one_weight_per_synapse_and_stays_sparse(output_count):
    graph = make_graph_with_all_activations(output_count=output_count)
    model = graph.to_keras()
    np.testing.assert_allclose(model(X), graph.predict(X), atol=1e-5)
    assert count_trainable_parameters(model) == graph.synapses
    model.compile("adam", "mse")
    model.fit(X, np.ones((len(X), output_count)), verbose=0)
    refitted_graph = graph.copy_keras_weights(model)
    assert not np.allclose(refitted_graph.weights, graph.weights)
    np.testing.assert_allclose(model(X), refitted_graph.predict(X), atol=1e-5)


@pytest.mark.keras
@pytest.mark.parametrize("seed", range(4))
def test_stack_matches_its_graph_and_its_keras_model(seed):
    stack = evowire.random_layers(3, 3, 5, 2, activations=("tanh", "gelu"), seed=seed)
    stack = stack.replace_weights(
        np.random.default_rng(seed).normal(size=stack.synapses).astype("f")
    )
    model = stack.to_keras()
    stack.to_graph().validate_structure()
    assert type(model) is load_keras().Sequential
    assert model.count_params() == stack.synapses == stack.to_graph().synapses
    np.testing.assert_allclose(stack.to_graph().predict(X), stack.predict(X), atol=1e-12)
    np.testing.assert_allclose(model(X), stack.predict(X), atol=1e-4)


@pytest.mark.parametrize("seed", range(60))
def test_removing_dead_neurons_preserves_predictions(seed):
    rng = np.random.default_rng(seed)
    # From "step" on, the neurons are steep enough to amplify the rounding of a folded constant.
    activations = ACTIVATION_NAMES[: ACTIVATION_NAMES.index("step")]
    graph = evowire.random_network(3, 12, 2, activations=activations, biases=2, seed=seed)
    assert_no_dead_neurons(graph)
    keep_mask = rng.random(graph.synapses) < rng.random()
    filtered_graph = filter_synapses(graph, keep_mask)
    filtered_graph.validate_structure()
    assert_no_dead_neurons(filtered_graph)
    assert filtered_graph.synapses <= max(keep_mask.sum(), 1)
    masked_graph = graph.replace_weights(graph.weights * keep_mask)
    np.testing.assert_allclose(filtered_graph.predict(X), masked_graph.predict(X), atol=1e-5)


@pytest.mark.parametrize(
    "build_invalid_fields",
    [
        lambda graph: {"source": graph.source + 1000},
        lambda graph: {"source": graph.source - 1},
        lambda graph: {"source": graph.target, "target": graph.source},
        lambda graph: {"target": graph.target[::-1]},
        lambda graph: {"target": graph.target + 1},
        lambda graph: {"weights": graph.weights[1:]},
        lambda graph: {"weights": graph.weights * np.nan},
        lambda graph: {"activations": graph.activations + 50},
        lambda graph: {"source": graph.source.astype(np.int64)},
        lambda graph: {"inputs": 10**9},
    ],
)
def test_validate_structure_rejects_malformed_graph(build_invalid_fields):
    graph = make_graph_with_all_activations()
    with pytest.raises(ValueError, match=r"graph|synapse|weights|activations"):
        replace(graph, **build_invalid_fields(graph)).validate_structure()


def test_overflow_check_detects_nested_exponentials():
    codes = np.uint8([ACTIVATION_NAMES.index("exponential")] * 2 + [0])
    graph = evowire.Graph(
        1, 1, codes, np.int32([0, 2, 3]), np.int32([2, 3, 4]), np.float32([1, 1, 1])
    )
    assert graph.is_overflow_safe(np.array([-1]), np.array([1]))
    assert not graph.is_overflow_safe(np.array([-1]), np.array([5]))
