"""Mutations that analyze a network's residuals recover the function that generated the data."""

from dataclasses import replace

import numpy as np
import pytest

import evowire
from evowire.data.rows import Rows
from evowire.genomes import mutations
from evowire.losses import SQUARED_LOSS
from evowire.network.graph_editing import filter_synapses
from evowire.network.neurons import ACTIVATION_CODES, ACTIVATION_NAMES
from evowire.training.input_traits import InputTraits
from tests.helpers import make_trainer

ALL_ACTIVATION_CODES = np.arange(len(ACTIVATION_NAMES), dtype=np.uint8)
RAW_X = np.random.default_rng(0).uniform(1, 4, (1000, 3))
X = (RAW_X - 2.5) / 0.87


def count_successes(mutation, y, removed_inputs):
    """Return for how many of 24 seeds `mutation` and a fit give an MSE below 0.2 * `y.var()`.

    The parent is a linear model without the inputs in `removed_inputs`.
    """
    rows = Rows(X.astype("f"), y[:, None].astype("f"), np.ones(1000, "f"), SQUARED_LOSS)
    linear_graph = evowire.random_network(3, 0, probability=1, seed=0)
    parent = evowire.wire(linear_graph, remove=removed_inputs)
    success_count = 0
    for seed in range(24):
        trainer = replace(
            make_trainer(rows, seed),
            input_traits=InputTraits(np.full(3, -2.5 / 0.87)),
            expected_loss=0.01,
        )
        child = trainer.fit(mutation(trainer.fit(parent), ALL_ACTIVATION_CODES, trainer))
        if rows.compute_mean_loss(child.predict(rows.x)) < 0.2 * y.var():
            success_count += 1
    return success_count


@pytest.mark.parametrize(
    ("mutation", "y", "removed_inputs"),
    [
        (mutations.add_sinusoid, np.sin(40 * RAW_X[:, 1] + 1), [0, 1, 2]),
        (mutations.add_sinusoid, np.cos(3 * RAW_X[:, 0] * RAW_X[:, 2]), [0, 1, 2]),
        (mutations.add_product, X[:, 0] * X[:, 2], []),
        (mutations.gate_synapse, RAW_X[:, 0] * RAW_X[:, 2], [1, 2]),
        (mutations.add_rule, 1.0 * ((X[:, 0] > 0.4) & (X[:, 1] < -0.2)), [0, 1, 2]),
    ],
)
def test_single_mutation_recovers_target_function(mutation, y, removed_inputs):
    assert count_successes(mutation, y, removed_inputs) >= 8


def test_random_neurons_do_not_fit_high_frequency_sinusoid():
    assert count_successes(mutations.add_neuron, np.sin(40 * RAW_X[:, 1] + 1), [0, 1, 2]) == 0


def test_product_neuron_multiplies_its_factors():
    graph = evowire.Graph(
        2,
        1,
        np.uint8([ACTIVATION_CODES["product"], 0]),
        *np.int32([[0, 1, 3], [3, 3, 4]]),
        np.float32([2, -1, 3]),
    )
    assert graph.predict(np.array([[1.0, 4.0]])) == 3 * (1 + 2) * (1 - 4)


@pytest.mark.parametrize("seed", range(20))
def test_filter_synapses_preserves_predictions_with_product_neurons(seed):
    graph = evowire.random_network(
        3, 8, 2, probability=0.3, activations=("product", "sin"), seed=seed
    )
    keep_mask = np.random.default_rng(seed).random(graph.synapses) < 0.7
    filtered_graph = filter_synapses(graph, keep_mask)
    assert not (filtered_graph.bias_mask & filtered_graph.factor_mask).any()
    np.testing.assert_allclose(
        filtered_graph.predict(X),
        graph.replace_weights(graph.weights * keep_mask).predict(X),
        atol=1e-4,
    )


def test_layers_genome_rejects_product_activation():
    with pytest.raises(evowire.InputError, match="--genome synapses"):
        evowire.evolve(X, X[:, 0], genome="layers", activations="product")
