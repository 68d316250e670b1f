"""Training of networks that consist of Keras layers."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

import numpy as np

from evowire.data.rows import Rows
from evowire.losses import Loss
from evowire.network.architecture_spec import ArchitectureSpec, ModelLossFunction
from evowire.network.backend import load_keras
from evowire.network.base import NamedArrays
from evowire.network.layer_network import LayerNetwork
from evowire.network.layer_sequence import LayerSequence, StatelessModel, get_stateless_model
from evowire.training.engine import TrainingConfig
from evowire.training.keras.training_loop import (
    MAX_CHUNK_ELEMENTS,
    StepChunk,
    TracedTrainingLoop,
    build_keras_loss,
    unflatten_weights,
)
from evowire.training.trainer import Trainer

_MAX_CHUNK_STEPS = 50  # Longer chunks save no time.
_LAYER_OVERHEAD = 100_000  # Each layer adds this fixed cost to a step, in multiply-adds.
_FIT_BUDGET = 6e9  # One fit has this budget of multiply-adds, which takes about a second.
_MAX_FOLD_EPOCHS = 60  # Data with folds has few rows, so more epochs only overfit.
_WARMUP_FRACTION = 0.1  # Without a warmup, Adam's first steps would destroy inherited weights.


class LayerNetworkTrainer(Trainer):
    max_scored_rows = 2048  # Scoring all rows would cost as much as a fit.
    second_round_budget_multiplier = 2.0

    def fit_from_scratch(
        self,
        network: Any,
        l1: float = 0.0,
        stochastic_budget_multiplier: float = 3.0,
        full_batch_budget_multiplier: float = 1.0,
    ) -> Any:
        return self.fit(network)

    def fit(self, network: Any, budget_multiplier: float = 1.0) -> Any:
        """Return `network` trained on `real_rows`. `budget_multiplier` scales the step count.

        The base step count is `_FIT_BUDGET` divided by the multiply-adds per step and by the square
        root of the fold count, within fixed bounds.
        """
        rows = self.real_rows
        global_genes = network.genome["whole"][0]
        fold_count = 1 if rows.fold_ids is None else len(network.fold_weights)
        batch_size = min(network.family.batch_size, max(len(rows) // 3, 8))
        step_cost = sum(
            batch_size * sequence.cost_per_row + _LAYER_OVERHEAD * len(sequence.layers)
            for sequence in network.layer_sequences
        )
        max_steps = 1500 if fold_count == 1 else _MAX_FOLD_EPOCHS * len(rows) / batch_size
        base_steps = np.clip(_FIT_BUDGET / step_cost / fold_count**0.5, 50, max_steps)
        config = TrainingConfig(
            steps=round(budget_multiplier * base_steps),
            learning_rate=global_genes["learning_rate"],
            use_cosine_decay=True,
            batch_size=batch_size,
            l2=global_genes["l2"],
            seed=self.generate_seed(),
        )
        return fit_layer_network(network, rows, config)


def fit_layer_network(network: LayerNetwork, rows: Rows, config: TrainingConfig) -> LayerNetwork:
    """Return a copy of `network` with each fold's weights trained on the `rows` outside that fold.

    If `rows.fold_ids` is None, the copy has only the first set of weights, trained on all `rows`.
    """
    if rows.fold_ids is None:
        trained_weights = _fit_weights(network, network.fold_weights[0], rows, config)
        return replace(network, fold_weights=(trained_weights,))
    fold_weights = tuple(
        _fit_weights(network, weights, rows.select_rows(rows.fold_ids != fold), config)
        for fold, weights in enumerate(network.fold_weights)
    )
    return replace(network, fold_weights=fold_weights)


def _fit_weights(
    network: LayerNetwork, weights: NamedArrays, rows: Rows, config: TrainingConfig
) -> NamedArrays:
    training_loop, models = _get_training_loop(network.family, network.layer_sequences, rows.loss)
    flat_weights = [_flatten_weights(model, weights) for model in models]
    penalties = [_build_l2_penalties(network, model, config.l2) for model in models]
    states = [model.build_non_trainable_state(weights, config.seed) for model in models]
    flat_weights, states = training_loop.run_steps(
        flat_weights, states, penalties, _iter_chunks(network, rows, config)
    )
    trained_weights: NamedArrays = {}
    for model, values, state in zip(models, flat_weights, states, strict=True):
        trained_weights |= zip(
            model.trainable_shapes, unflatten_weights(model.model, values), strict=True
        )
        for (name, _), value in zip(model.non_trainable_variables, state, strict=True):
            if name:
                trained_weights[name] = value
    return {
        name: trained_weights[name].reshape(spec.shape)
        for name, spec in network.weight_specs.items()
    }


def _flatten_weights(model: StatelessModel, weights: NamedArrays) -> np.ndarray:
    return np.concatenate([weights[name].ravel() for name in model.trainable_shapes])


def _build_l2_penalties(network: LayerNetwork, model: StatelessModel, l2: float) -> np.ndarray:
    """Return the L2 coefficient of each flattened trainable weight of `model`, as float32.

    It is `l2`, or 0 for a weight whose spec has no `fan_in`, such as a bias.
    """
    penalties = [
        l2 if network.weight_specs[name].fan_in else 0.0 for name in model.trainable_shapes
    ]
    sizes = [math.prod(shape) for shape in model.trainable_shapes.values()]
    return np.repeat(penalties, sizes).astype(np.float32)


def _iter_chunks(network: LayerNetwork, rows: Rows, config: TrainingConfig) -> Iterator[StepChunk]:
    rng = np.random.default_rng(config.seed)
    batch_size = config.batch_size
    batch_elements = batch_size * rows.x[0].size
    chunk_length = int(np.clip(MAX_CHUNK_ELEMENTS // batch_elements, 1, _MAX_CHUNK_STEPS))
    padded_steps = math.ceil(config.steps / chunk_length) * chunk_length
    sample_count = padded_steps * batch_size
    permutations = [rng.permutation(len(rows)) for _ in range(math.ceil(sample_count / len(rows)))]
    row_indices = np.concatenate(permutations)[:sample_count].reshape(padded_steps, batch_size)
    warmup_factors = np.minimum(
        np.arange(1, config.steps + 1) / (_WARMUP_FRACTION * config.steps), 1
    )
    learning_rates = warmup_factors * config.compute_learning_rates()
    learning_rates = np.resize(learning_rates, padded_steps).astype(np.float32)
    for start in range(0, padded_steps, chunk_length):
        stop = start + chunk_length
        chunk_rows = rows.select_rows(row_indices[start:stop].ravel())
        arrays = network.family.build_batch(network.genome, network.io_spec, chunk_rows, rng)
        batches = tuple(
            array.reshape(chunk_length, batch_size, *array.shape[1:]) for array in arrays
        )
        yield min(chunk_length, config.steps - start), learning_rates[start:stop], batches


@lru_cache(maxsize=2)
def _get_training_loop(
    family: ArchitectureSpec, layer_sequences: tuple[LayerSequence, ...], loss: Loss
) -> tuple[TracedTrainingLoop, list[StatelessModel]]:
    models = [get_stateless_model(sequence) for sequence in layer_sequences]
    loss_functions = family.build_loss_functions(build_keras_loss(loss))
    cost_functions = [
        partial(_compute_model_loss, models, model_index, loss_function)
        for model_index, loss_function in enumerate(loss_functions)
    ]
    shapes = [(sequence.synapses,) for sequence in layer_sequences]
    training_loop = TracedTrainingLoop(
        cost_functions, shapes, "adam", family.uses_xla, **family.adam_options
    )
    return training_loop, models


def _compute_model_loss(
    models: list[StatelessModel],
    model_index: int,
    loss_function: ModelLossFunction,
    flat_weights: list[Any],
    states: Any,
    batch: tuple[Any, ...],
    penalties: Any,
) -> tuple[Any, Any]:
    """Return the penalized loss of `models[model_index]`, and all updated `states`."""
    ops = load_keras().ops
    states = list(states)

    def call_model(index: int, x: Any) -> Any:
        keras_model = models[index].model
        weights = unflatten_weights(keras_model, flat_weights[index], ops)
        y, states[index] = keras_model.stateless_call(weights, states[index], x, training=True)
        return y

    loss = loss_function([partial(call_model, index) for index in range(len(models))], batch)
    return loss + ops.sum(penalties[model_index] * ops.square(flat_weights[model_index])), states
