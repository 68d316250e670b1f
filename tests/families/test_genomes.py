from copy import deepcopy
from dataclasses import replace
from typing import get_args

import numpy as np
import pytest

from evowire.data.rows import Rows
from evowire.families import FAMILIES
from evowire.families.family import apply_user_bounds
from evowire.genomes.family_space import FamilySearchSpace
from evowire.genomes.inheritance import inherit_weights, initialize_layer_weights
from evowire.losses import SOFTMAX_LOSS
from evowire.network.backend import load_keras
from evowire.network.layer_network import LayerNetwork
from evowire.network.layer_sequence import InputOutputSpec
from evowire.settings import FamilyName, parse_settings
from evowire.training.engine import TrainingConfig
from evowire.training.keras.layer_trainer import _iter_chunks, fit_layer_network

FAMILY_CASES = {
    "images": ("convolutional", InputOutputSpec((7, 5), 3, 4)),
    "signals": ("convolutional", InputOutputSpec((9,), 1, 1)),
    "steps": ("recurrent", InputOutputSpec((3,), 2, 3)),
    "padded steps": ("recurrent", InputOutputSpec((3,), 2, 1, has_padding_mask=True)),
    "graphs": ("graph", InputOutputSpec((4,), 2, 3, has_padding_mask=True, has_adjacency=True)),
    "rows": ("autoencoder", InputOutputSpec((), 9, 9)),
    "autoencoder images": ("autoencoder", InputOutputSpec((7, 6), 2, 84)),
    "samples": ("adversarial", InputOutputSpec((), 3, 3)),
}


def make_search_space(case, max_synapses=2000, fold_count=1):
    family_name, io_spec = FAMILY_CASES[case]
    family = FAMILIES[family_name]
    settings = parse_settings({"activations": family.activations})
    sections = {
        section_name: apply_user_bounds(section, settings)
        for section_name, section in family.build_sections(io_spec).items()
    }
    return FamilySearchSpace(family, io_spec, sections, max_synapses, fold_count)


def make_random_inputs(io_spec, rng, row_count=6):
    leading_shape = (row_count, *io_spec.position_shape)
    channels = [rng.normal(size=(*leading_shape, io_spec.input_count))]
    adjacency = rng.random((*leading_shape, *io_spec.position_shape)) < 0.5
    if io_spec.has_padding_mask:
        channels.append(np.ones((*leading_shape, 1)))
    if io_spec.has_adjacency:
        channels.append(adjacency)
    return np.concatenate(channels, axis=-1, dtype="f")


def perturb_weights(network, rng):
    """Return a copy of `network` with uniform noise in [0, 0.3) added to its first fold's weights.

    This makes biases and batch normalization parameters differ from their initial values.
    """
    weights = {
        name: array + 0.3 * rng.random(array.shape, "f")
        for name, array in network.fold_weights[0].items()
    }
    return replace(network, fold_weights=(weights,))


def predict_with_keras(network, x):
    return np.asarray(network.to_keras()(network.family.build_evaluation_inputs(network.genome, x)))


@pytest.mark.keras
@pytest.mark.parametrize("case", FAMILY_CASES)
def test_keras_model_matches_declared_synapse_count_and_output_shape(case):
    rng = np.random.default_rng(0)
    search_space = make_search_space(case)
    for _ in range(8):
        network = search_space.sample_network(rng)
        mate = search_space.sample_network(rng)
        for _ in range(12):
            network = search_space.mutate_network(network, mate, rng)
            restored_network = LayerNetwork.from_state_dicts(*network.to_state_dicts())
            assert restored_network.synapses <= search_space.max_synapses
        model = network.to_keras()
        x = make_random_inputs(search_space.io_spec, rng)
        x = network.family.build_evaluation_inputs(network.genome, x)
        assert sum(np.prod(weight.shape) for weight in model.trainable_weights) == network.synapses
        outputs = np.asarray(model(x))
        assert outputs.shape == (6, search_space.io_spec.output_count)
        assert np.isfinite(outputs).all()


@pytest.mark.keras
@pytest.mark.parametrize("case", FAMILY_CASES)
def test_growing_widths_and_kernels_preserves_predictions(case):
    rng = np.random.default_rng(1)
    search_space = make_search_space(case)
    for _ in range(3):
        parent = perturb_weights(search_space.sample_network(rng), rng)
        x = make_random_inputs(search_space.io_spec, rng)
        genome = deepcopy(parent.genome)
        for blocks in genome.values():
            for block in blocks:
                block |= {gene: block[gene] + 2 for gene in ("width", "kernel") if gene in block}
        child = inherit_weights(LayerNetwork(parent.family, parent.io_spec, genome), parent, rng)
        np.testing.assert_allclose(
            predict_with_keras(child, x), predict_with_keras(parent, x), atol=1e-4, rtol=1e-4
        )


def test_narrowing_drops_the_unit_with_zero_outgoing_weights():
    rng = np.random.default_rng(0)
    search_space = make_search_space("samples")
    genome = search_space.sample_network(rng).genome
    genome["generator"] = [{"name": "a", "width": 5, "activation": "tanh"}]
    parent = LayerNetwork(search_space.family, search_space.io_spec, genome)
    parent = initialize_layer_weights(parent, 1, rng)
    parent.fold_weights[0]["generator.kernel"][1] = 0
    narrower_genome = genome | {"generator": [genome["generator"][0] | {"width": 4}]}
    child = LayerNetwork(search_space.family, search_space.io_spec, narrower_genome)
    child = inherit_weights(child, parent, rng)
    x = np.zeros((9, 3))
    np.testing.assert_allclose(child.predict(x), parent.predict(x), atol=1e-6)


@pytest.mark.keras
@pytest.mark.parametrize("case", ["padded steps", "graphs"])
def test_predictions_are_invariant_to_padding_and_node_order(case):
    rng = np.random.default_rng(2)
    search_space = make_search_space(case)
    for _ in range(5):
        network = perturb_weights(search_space.sample_network(rng), rng)
        x = make_random_inputs(search_space.io_spec, rng)
        x_padded = np.pad(x, [(0, 0), (1, 2), (0, 0)])
        if search_space.io_spec.has_adjacency:
            node_order = rng.permutation(7)
            adjacency = np.pad(x_padded[..., 3:], [(0, 0), (0, 0), (1, 2)])
            x_padded = np.dstack([x_padded[..., :3], adjacency[:, :, node_order]])[:, node_order]
        actual = predict_with_keras(network, x_padded)
        np.testing.assert_allclose(actual, predict_with_keras(network, x), atol=1e-4, rtol=1e-4)


def make_small_convnet_and_rows(fold_count=1):
    block = {"name": "a", "width": 4, "kernel": 3, "dilation": 1, "separable": False}
    block |= {"norm": True, "halving": "max", "activation": "elu"}
    global_genes = {"name": "whole", "readout": "flatten", "dropout": 0.0, "shift": 0.0}
    network = LayerNetwork(
        FAMILIES["convolutional"],
        InputOutputSpec((6, 6), 2, 3),
        {"blocks": [block], "whole": [global_genes]},
    )
    rng = np.random.default_rng(0)
    x = make_random_inputs(network.io_spec, rng, 24)
    y = np.eye(3, dtype="f")[rng.integers(3, size=24)]
    network = initialize_layer_weights(network, fold_count, rng)
    sample_weights = rng.uniform(0.5, 2, 24).astype("f")
    return network, Rows(x, y, sample_weights, SOFTMAX_LOSS)


def test_macs_count_every_use_of_a_shared_weight():
    network, _ = make_small_convnet_and_rows()
    assert network.synapses == 3 * 3 * 2 * 4 + 2 * 4 + (36 + 1) * 3
    assert network.macs == 6 * 6 * (3 * 3 * 2 * 4) + 36 * 3


@pytest.mark.keras
def test_training_matches_keras_train_on_batch():
    network, rows = make_small_convnet_and_rows()
    keras = load_keras()
    config = TrainingConfig(12, learning_rate=0.02, use_cosine_decay=True, batch_size=8)
    model = network.to_keras()
    loss = keras.losses.CategoricalCrossentropy(
        from_logits=True, reduction="mean_with_sample_weight"
    )
    model.compile(keras.optimizers.Adam(clipnorm=None, global_clipnorm=5.0), loss)
    for step_count, learning_rates, arrays in _iter_chunks(network, rows, config):
        for learning_rate, *batch in list(zip(learning_rates, *arrays, strict=True))[:step_count]:
            model.optimizer.learning_rate = learning_rate
            model.train_on_batch(*batch)
    trained_network = fit_layer_network(network, rows, config)
    assert np.abs(trained_network.predict(rows.x) - network.predict(rows.x)).max() > 0.5
    np.testing.assert_allclose(trained_network.predict(rows.x), model(rows.x), atol=2e-4)


@pytest.mark.keras
def test_out_of_fold_predictions_do_not_depend_on_labels_of_the_same_fold():
    network, rows = make_small_convnet_and_rows(fold_count=3)
    rows = replace(rows, fold_ids=np.arange(24) % 3)
    config = TrainingConfig(12, batch_size=8)
    fold_mask = rows.fold_ids == 1
    shifted_labels = np.where(fold_mask[:, None], np.roll(rows.y, 1, axis=1), rows.y)
    evaluation_rows = replace(rows, is_out_of_fold=True)
    outputs, relabelled_outputs = (
        fit_layer_network(network, train_rows, config).compute_outputs(evaluation_rows)
        for train_rows in (rows, replace(rows, y=shifted_labels))
    )
    assert np.array_equal(outputs[fold_mask], relabelled_outputs[fold_mask])
    assert (outputs[~fold_mask] != relabelled_outputs[~fold_mask]).all()


def test_from_state_dicts_rejects_invalid_genes():
    network, _ = make_small_convnet_and_rows()
    genes, arrays = network.to_state_dicts()
    for overrides in ({"width": 5}, {"activation": {"module": "os", "class_name": "system"}}):
        invalid_genes = deepcopy(genes)
        invalid_genes["genome"]["blocks"][0] |= overrides
        with pytest.raises(ValueError):
            LayerNetwork.from_state_dicts(invalid_genes, arrays)


def test_family_name_type_lists_every_family():
    assert set(get_args(FamilyName)) == set(FAMILIES)
