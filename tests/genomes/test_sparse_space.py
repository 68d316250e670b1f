import numpy as np
import pytest

import evowire
from evowire.data.rows import Rows
from evowire.genomes import mutations
from evowire.genomes.saliency import prune_to_size
from evowire.genomes.sparse_space import SparseSearchSpace
from evowire.losses import LOGISTIC_LOSS, SOFTMAX_LOSS, SQUARED_LOSS
from evowire.network.neurons import ACTIVATION_CODES
from tests.helpers import assert_no_dead_neurons, make_random_rows, make_trainer

ACTIVATIONS = ("tanh", "relu", "product", "sin", "step")
ALLOWED_CODES = np.uint8([ACTIVATION_CODES["tanh"], ACTIVATION_CODES["relu"]])


@pytest.mark.parametrize(
    ("shape", "loss", "max_synapses"),
    [
        ((1, 1), SQUARED_LOSS, 1),
        ((2, 1), SQUARED_LOSS, 6),
        ((4, 2), SQUARED_LOSS, 40),
        ((6, 3), SOFTMAX_LOSS, 25),
        ((90, 1), LOGISTIC_LOSS, 700),
    ],
)
def test_offspring_are_acyclic_within_limits_and_have_no_dead_neurons(shape, loss, max_synapses):
    search_space = SparseSearchSpace(shape, max_synapses, ACTIVATIONS, 0.3)
    trainer = make_trainer(make_random_rows(64, shape, loss))
    population = [search_space.create_initial_network(trainer) for _ in range(4)]
    population += [search_space.create_random_network(trainer) for _ in range(4)]
    for _ in range(40 if max_synapses > 100 else 250):
        parent, mate = (population[i] for i in trainer.rng.integers(len(population), size=2))
        original_weights = parent.weights.copy()
        population.append(search_space.create_offspring(parent, mate, trainer))
        assert np.array_equal(parent.weights, original_weights)
    for graph in population:
        graph.validate_structure()
        assert (graph.source < graph.target).all()
        assert graph.synapses <= max_synapses
        assert set(graph.hidden_activations) <= set(ACTIVATIONS)
        assert_no_dead_neurons(graph)


@pytest.mark.parametrize(
    ("mutation", "synapse_change_sign", "neuron_change_sign"),
    [
        (mutations.add_synapses, 1, 0),
        (mutations.prune_synapses, -1, None),
        (mutations.add_neuron, 1, 1),
        (mutations.remove_neuron, -1, -1),
        (mutations.insert_neuron, 1, 1),
        (mutations.split_neuron, 1, 1),
    ],
)
def test_mutation_changes_size_in_expected_direction(
    mutation, synapse_change_sign, neuron_change_sign
):
    for seed in range(10):
        graph = evowire.random_network(3, 6, probability=0.4, seed=seed)
        child = mutation(graph, ALLOWED_CODES, make_trainer(make_random_rows(64, (3, 1)), seed))
        assert np.sign(child.synapses - graph.synapses) == synapse_change_sign
        if neuron_change_sign is not None:
            assert np.sign(child.hidden_count - graph.hidden_count) == neuron_change_sign


def test_change_activation_preserves_topology():
    graph = evowire.random_network(3, 6, activations="elu", seed=0)
    child = mutations.change_activation(
        graph, ALLOWED_CODES, make_trainer(make_random_rows(64, (3, 1)))
    )
    assert child.hidden_activations.count("elu") == 5
    assert np.array_equal(child.source, graph.source)


def test_growth_and_crossover_preserve_predictions():
    rows = make_random_rows(64, (3, 1))
    graph = evowire.random_network(3, 5, seed=5)
    mate = evowire.random_network(3, 9, seed=9)
    children = [
        mutation(graph, ALLOWED_CODES, make_trainer(rows))
        for mutation in (mutations.add_synapses, mutations.add_neuron)
    ]
    children.append(mutations.crossover_graphs(graph, mate, make_trainer(rows)))
    for child in children:
        assert child.synapses > graph.synapses
        np.testing.assert_allclose(child.predict(rows.x), graph.predict(rows.x), atol=1e-12)
    assert set(children[-1].weights) <= {0, *graph.weights, *mate.weights}


def make_linear_graph_and_rows(weights, x):
    graph = evowire.random_network(len(weights) - 1, 0, probability=1).replace_weights(weights)
    rows = Rows(x.astype("f"), graph.predict(x).astype("f"), np.ones(len(x), "f"), SQUARED_LOSS)
    return graph, rows


def test_pruning_ranks_by_saliency_not_by_magnitude():
    """Inputs 0 and 1 are duplicates, so pruning one costs nothing despite its large weight."""
    x = np.random.default_rng(0).normal(size=(300, 2))[:, [0, 0, 1]]
    graph, rows = make_linear_graph_and_rows([2, 2, 0.5, 0.5], x)
    pruned_graph = prune_to_size(graph, 3, make_trainer(rows))
    assert {2, 3} <= set(pruned_graph.source)
    np.testing.assert_allclose(pruned_graph.predict(rows.x), rows.y, atol=0.03)


def test_add_synapses_selects_the_only_relevant_input():
    relevant_input = 137
    weights = np.zeros(201)
    weights[relevant_input] = 1
    x = np.random.default_rng(0).normal(size=(300, 200))
    graph, rows = make_linear_graph_and_rows(weights, x)
    bias_only_graph = evowire.wire(graph, remove=range(200))
    children = [
        mutations.add_synapses(bias_only_graph, ALLOWED_CODES, make_trainer(rows, seed))
        for seed in range(20)
    ]
    assert sum(relevant_input in child.source for child in children) >= 10
