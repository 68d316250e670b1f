from dataclasses import astuple

import numpy as np
import pytest

import evowire
from evowire.genomes import keras_registry
from evowire.genomes.dense_space import DenseSearchSpace
from evowire.network.backend import load_keras
from evowire.settings import LayerBounds
from tests.helpers import make_random_rows, make_trainer

ROWS = make_random_rows(300, (4, 2))


def make_space(max_synapses=300, activations=("tanh", "relu"), **bounds):
    return DenseSearchSpace((4, 2), max_synapses, activations, **dict(LayerBounds(**bounds)))


@pytest.mark.parametrize(
    ("max_synapses", "depth_range", "width_range"),
    [(10, (0, 3), (1, 32)), (60, (0, 3), (1, 32)), (200, (2, 4), (3, 8))],
)
def test_offspring_stay_within_bounds(max_synapses, depth_range, width_range):
    search_space = make_space(max_synapses, depth=depth_range, width=width_range)
    trainer = make_trainer(ROWS)
    population = [search_space.create_random_network(trainer) for _ in range(8)]
    for _ in range(300):
        parent, mate = (population[i] for i in trainer.rng.integers(len(population), size=2))
        population.append(search_space.create_offspring(parent, mate, trainer))
    min_depth, max_depth = depth_range
    min_width, max_width = width_range
    for stack in population:
        stack.to_graph().validate_structure()
        assert stack.shape == (4, 2) and stack.synapses <= max_synapses
        assert min_depth <= len(stack.layers) <= max_depth
        assert all(min_width <= width <= max_width for width in stack.widths)
        assert 1e-3 <= stack.learning_rate <= 5e-2
        assert all(0 <= layer.dropout <= 0.3 and layer.l1 <= 1e-3 for layer in stack.layers)


@pytest.mark.parametrize(
    "mutation_name", ["widen_layer", "narrow_layer", "insert_layer", "remove_layer"]
)
def test_structural_mutation_preserves_parent_predictions(mutation_name):
    """Linear layers that are wider than the input can represent the parent's function exactly."""
    search_space = make_space(9999, ("linear",), depth=(2, 3), width=(12, 20))
    for seed in range(5):
        trainer = make_trainer(ROWS, seed)
        parent = search_space.create_random_network(trainer)
        child = getattr(search_space, mutation_name)(parent, trainer)
        expected = parent.predict(ROWS.x)
        np.testing.assert_allclose(child.predict(ROWS.x), expected, atol=0.05 * expected.std())


def generate_offspring(mutation_name):
    """Yield (parent, child) of the mutation `mutation_name`, for 40 seeds.

    Each parent's depth, widths and learning rate are strictly within the search space's bounds.
    """
    parent_space = make_space(9999, depth=(2, 2), width=(8, 12), learning_rate=(0.005, 0.01))
    mutate = getattr(make_space(9999), mutation_name)
    for seed in range(40):
        seeded_trainer = make_trainer(ROWS, seed)
        parent = parent_space.create_random_network(seeded_trainer)
        yield parent, mutate(parent, seeded_trainer)


def list_single_layer_removals(stack):
    pairs = list(zip(stack.layers, stack.widths, strict=True))
    return [pairs[:index] + pairs[index + 1 :] for index in range(len(pairs))]


def assert_equal_weights(child, parent):
    for actual, expected in zip(child.matrices, parent.matrices, strict=True):
        np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize(
    ("mutation_name", "expected_sign"), [("widen_layer", 1), ("narrow_layer", -1)]
)
def test_width_mutation_resizes_exactly_one_layer(mutation_name, expected_sign):
    for parent, child in generate_offspring(mutation_name):
        differences = np.subtract(child.widths, parent.widths)
        assert np.sign(differences[differences != 0]).tolist() == [expected_sign]
        assert child.layers == parent.layers


def test_insert_adds_exactly_one_layer():
    for parent, child in generate_offspring("insert_layer"):
        expected = list(zip(parent.layers, parent.widths, strict=True))
        assert expected in list_single_layer_removals(child)


def test_remove_deletes_exactly_one_layer():
    for parent, child in generate_offspring("remove_layer"):
        actual = list(zip(child.layers, child.widths, strict=True))
        assert actual in list_single_layer_removals(parent)


def test_mutate_learning_rate_changes_only_the_learning_rate():
    for parent, child in generate_offspring("mutate_learning_rate"):
        assert child.learning_rate != parent.learning_rate
        assert child.layers == parent.layers
        assert_equal_weights(child, parent)


def test_resample_gene_changes_one_gene_of_one_layer():
    change_counts = set()
    for parent, child in generate_offspring("resample_gene"):
        parent_genes = np.array([astuple(layer) for layer in parent.layers], object)
        child_genes = np.array([astuple(layer) for layer in child.layers], object)
        change_counts.add(np.count_nonzero(child_genes != parent_genes))
        assert_equal_weights(child, parent)
    assert max(change_counts) == 1  # A resampled gene can equal its previous value.


def test_crossover_joins_a_prefix_of_the_parent_to_a_suffix_of_the_mate():
    parent = make_space(9999, ("tanh",), depth=(2, 2)).create_random_network(make_trainer(ROWS, 0))
    mate = make_space(9999, ("relu",), depth=(2, 2)).create_random_network(make_trainer(ROWS, 1))
    suffix_lengths = set()
    for seed in range(40):
        child = make_space(9999).crossover_stacks(parent, mate, make_trainer(ROWS, seed))
        prefix_length = sum(layer.activation == "tanh" for layer in child.layers)
        suffix_length = len(child.layers) - prefix_length
        assert child.layers == parent.layers[:prefix_length] + mate.layers[2 - suffix_length :]
        np.testing.assert_array_equal(child.matrices[0], parent.matrices[0])
        suffix_lengths.add(suffix_length)
    assert max(suffix_lengths) > 0


@pytest.mark.keras
@pytest.mark.parametrize("name", keras_registry.NATIVE_INITIALIZERS)
def test_native_initializer_matches_keras_distribution(name):
    actual = keras_registry.initialize_weight_matrix(name, 300, 100, np.random.default_rng(0))[:-1]
    expected = np.asarray(type(load_keras().initializers.get(name))(seed=0)((300, 100)))
    assert actual.std() == pytest.approx(expected.std(), rel=0.02)
    assert actual.max() == pytest.approx(expected.max(), rel=0.02)


@pytest.mark.keras
def test_every_listed_keras_activation_and_initializer_builds_and_predicts():
    activations = keras_registry.list_keras_activations()
    initializers = keras_registry.list_keras_initializers()
    assert {"mish", "softmax", "relu6"} <= set(activations)
    assert {"glu", "threshold", "get"}.isdisjoint(activations)
    assert {"orthogonal", "identity", "zeros"} <= set(initializers)
    assert "stft" not in initializers
    for i in range(max(len(activations), len(initializers))):
        options = {
            "activations": activations[i % len(activations)],
            "initializers": initializers[i % len(initializers)],
        }
        stack = evowire.random_layers(4, 2, 5, seed=i, **options)
        same_seed_stack = evowire.random_layers(4, 2, 5, seed=i, **options)
        assert np.array_equal(stack.matrices[0], same_seed_stack.matrices[0])
        np.testing.assert_allclose(
            stack.to_keras()(ROWS.x), stack.predict(ROWS.x), rtol=1e-3, atol=1e-3
        )
