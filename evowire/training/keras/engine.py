"""The keras engine, which builds and trains each network as a Keras model."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from evowire.data.rows import TILE_SIZE, Rows
from evowire.network.backend import is_jax_backend, load_keras, use_full_float32
from evowire.network.base import Network
from evowire.network.graph import FeedforwardNetwork
from evowire.parallel.process_pool import open_process_pool
from evowire.parallel.thread_pool import ParallelMap
from evowire.training.engine import FINAL_LEARNING_RATE_FRACTION, Engine, FitResult, TrainingConfig
from evowire.training.keras.training_loop import (
    MAX_CHUNK_ELEMENTS,
    StepChunk,
    TracedTrainingLoop,
    build_keras_loss,
    get_optimizer_class,
    unflatten_weights,
)

# A fit is divided into equal epochs. After each, the loss is recorded and the callbacks run.
_MAX_EPOCHS = 20


class KerasEngine(Engine):
    name = "keras"
    supports_all_keras_features = True
    default_population = 12
    default_generations = 14

    def load_backend(self) -> None:
        if self.has_image_inputs:
            # oneDNN halves a convolution's time, but TensorFlow disables it on many CPUs.
            os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")
        use_full_float32()

    def open_local_pool(self) -> AbstractContextManager[ParallelMap]:
        return open_process_pool(self.jobs, self.load_backend)

    def fit(self, network: FeedforwardNetwork, rows: Rows, config: TrainingConfig) -> FitResult:
        keras = load_keras()
        model = network.to_keras()
        # Seed each layer, because Keras's `set_random_seed` would reseed the caller's generators.
        generators = [getattr(layer, "seed_generator", None) for layer in model.layers]
        for generator_index, generator in enumerate(filter(None, generators)):
            generator.state.assign([(config.seed + generator_index) % 2**31, 0])
        for weight in model.trainable_weights:
            regularizer = weight.regularizer or keras.regularizers.L1L2()
            weight.regularizer = keras.regularizers.L1L2(
                regularizer.l1 + config.l1, regularizer.l2 + config.l2
            )
        if self.keras_callbacks:
            losses = self._train_with_model_fit(model, rows, config)
        else:
            losses = _train_with_traced_loop(model, rows, config)
        return FitResult(network.copy_keras_weights(model), np.asarray(losses))

    def _train_with_model_fit(self, model: Any, rows: Rows, config: TrainingConfig) -> Any:
        learning_rate = config.learning_rate
        if config.use_cosine_decay:
            learning_rate = load_keras().optimizers.schedules.CosineDecay(
                learning_rate, config.steps, FINAL_LEARNING_RATE_FRACTION
            )
        epoch_count = max(count for count in range(1, _MAX_EPOCHS + 1) if config.steps % count == 0)
        loss_function = build_keras_loss(rows.loss, config.loss_scale)
        # `Model.fit` would divide by the row count, so the row weights are the last target column.
        model.compile(
            get_optimizer_class(config.optimizer)(learning_rate),
            lambda y, outputs: loss_function(y[:, :-1], outputs, y[:, -1]),
            jit_compile=is_jax_backend(),
        )
        batches = _gather_batches(rows, config.build_batch_indices(rows))
        input_count = rows.x.shape[1]
        history = model.fit(
            ((batch[:, :input_count], batch[:, input_count:]) for batch in batches),
            epochs=epoch_count,
            steps_per_epoch=config.steps // epoch_count,
            callbacks=list(self.keras_callbacks),
            shuffle=False,
            verbose=0,
        )
        return history.history["loss"]

    def compute_loss(self, network: Network, rows: Rows) -> float:
        # Rebuilding the Keras model would cost more than the fit. Tests check that NumPy agrees.
        with np.errstate(over="ignore", invalid="ignore"):
            return rows.compute_mean_loss(network.compute_outputs(rows))

    def predict(self, network: Network, rows: Rows) -> np.ndarray:
        return network.predict(rows.x, np.float32)


def _train_with_traced_loop(model: Any, rows: Rows, config: TrainingConfig) -> np.ndarray:
    """Train `model` in place, and return the mean loss of each epoch."""
    ops = load_keras().ops
    loss_function = build_keras_loss(rows.loss, config.loss_scale)
    input_count = rows.x.shape[1]
    weights = [weight.numpy().ravel() for weight in model.trainable_weights]
    regularizers = [weight.regularizer for weight in model.trainable_weights]
    penalties = np.array(
        [(regularizer.l1, regularizer.l2) for regularizer in regularizers], np.float32
    )
    l1, l2 = penalties.repeat(list(map(len, weights)), axis=0).T
    epoch_count = min(_MAX_EPOCHS, config.steps)
    epoch_indices = np.arange(config.steps) * epoch_count // config.steps
    epoch_one_hots = np.eye(epoch_count, dtype=np.float32)[epoch_indices]

    def compute_cost(model_weights: list[Any], carry: Any, batch: Any, _: Any) -> tuple[Any, Any]:
        (flat_weights,) = model_weights
        model_state, loss_sums = carry
        x, y, row_weights, epoch_one_hot = batch
        outputs, model_state = model.stateless_call(
            unflatten_weights(model, flat_weights, ops), model_state, x, training=True
        )
        loss = loss_function(y, outputs, row_weights)
        penalty_factors = l2 * flat_weights
        if l1.any():
            penalty_factors = penalty_factors + l1 * ops.sign(flat_weights)
        penalty = ops.sum(penalty_factors * flat_weights)
        return loss + penalty, (model_state, loss_sums + epoch_one_hot * loss)

    def iter_chunks() -> Iterator[StepChunk]:
        batch_indices = config.build_batch_indices(rows)
        learning_rates = config.compute_learning_rates().astype(np.float32)
        batch_elements = batch_indices.shape[1] * rows.tiles[0].size
        chunk_length = int(np.clip(MAX_CHUNK_ELEMENTS // batch_elements, 1, config.steps))
        for start in range(0, config.steps, chunk_length):
            step_indices = np.arange(start, start + chunk_length) % config.steps
            batches = _gather_batches(rows, batch_indices[step_indices])
            arrays = (
                batches[..., :input_count],
                batches[..., input_count:-1],
                batches[..., -1],
                epoch_one_hots[step_indices],
            )
            yield min(chunk_length, config.steps - start), learning_rates[step_indices], arrays

    initial_weights = np.concatenate(weights)
    initial_state = [variable.numpy() for variable in model.non_trainable_variables]
    initial_carry = (initial_state, np.zeros(epoch_count, np.float32))
    training_loop = TracedTrainingLoop(
        [compute_cost], [initial_weights.shape], config.optimizer, use_xla=False
    )
    (trained_weights,), (_, loss_sums) = training_loop.run_steps(
        [initial_weights], initial_carry, (), iter_chunks()
    )
    for weight, values in zip(
        model.trainable_weights, unflatten_weights(model, trained_weights), strict=True
    ):
        weight.assign(values)
    return np.asarray(loss_sums / epoch_one_hots.sum(axis=0))


def _gather_batches(rows: Rows, batch_indices: np.ndarray) -> np.ndarray:
    """Return the batches, shape (steps, rows, inputs + outputs + 1), with the row weight last.

    The rows of a padding tile, whose index is -1, have a weight of 0.
    """
    batches = rows.tiles[batch_indices].transpose(0, 1, 3, 2).copy()
    batches[batch_indices < 0, :, -1] = 0.0
    return batches.reshape(len(batch_indices), batch_indices.shape[1] * TILE_SIZE, -1)
