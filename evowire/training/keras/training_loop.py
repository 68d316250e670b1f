"""A training loop that runs many Keras optimizer steps in one traced function, on either backend.

`Model.fit` traces its data pipeline, its metrics and an update for each variable. This loop traces
only the gradient and one update of one flat array, which takes a fraction of the time.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np

from evowire.losses import Loss
from evowire.network.backend import (
    compute_aux_and_gradient,
    is_jax_backend,
    load_keras,
    trace_function,
)

# A cost function maps (all models' weights, carry, batch, constants) to (loss, next carry).
# The carry is the state that one step passes to the next.
CostFunction = Callable[[list[Any], Any, tuple[Any, ...], Any], tuple[Any, Any]]
# A chunk holds a step count, the steps' learning rates, and batch arrays indexed by step.
StepChunk = tuple[int, np.ndarray, tuple[np.ndarray, ...]]
MAX_CHUNK_ELEMENTS = 2**22  # This bounds the memory of a chunk's batches.


def build_keras_loss(loss: Loss, scale: Any = 1.0) -> Callable[[Any, Any, Any], Any]:
    """Return a function of (targets, outputs, row_weights) that computes the weighted mean `loss`.

    The mean is taken over the last axis of `row_weights`.
    """
    keras = load_keras()

    def compute_mean_loss(targets: Any, outputs: Any, row_weights: Any) -> Any:
        row_losses = loss.compute_keras_loss(keras, outputs, targets, scale)
        loss_sum = keras.ops.sum(row_losses * row_weights, axis=-1)
        return loss_sum / keras.ops.sum(row_weights, axis=-1)

    return compute_mean_loss


def get_optimizer_class(name: str) -> Any:
    return getattr(load_keras().optimizers, {"adam": "Adam", "sgd": "SGD"}[name])


def unflatten_weights(model: Any, flat_weights: Any, ops: Any = np) -> list[Any]:
    """Split the array or tensor `flat_weights` into the shapes of `model.trainable_variables`."""
    shapes = [variable.shape for variable in model.trainable_variables]
    split_indices = np.cumsum([math.prod(shape) for shape in shapes])[:-1].tolist()
    return list(map(ops.reshape, ops.split(flat_weights, split_indices or 1), shapes, strict=True))


class _UnitRateOptimizer:
    """Computes a Keras optimizer's update for a learning rate of 1, by applying it to zeros.

    The caller can then scale the update by a different learning rate for each weight. On JAX the
    optimizer state is passed between steps. On TensorFlow it must stay in variables.
    """

    def __init__(self, name: str, shape: tuple[int, ...], **options: float) -> None:
        keras = load_keras()
        self.is_stateless = is_jax_backend()
        self.keras_optimizer = get_optimizer_class(name)(1.0, **options)
        self.update_variable = keras.Variable("zeros", shape, "float32")
        self.keras_optimizer.build([self.update_variable])
        self.initial_state = [variable.numpy() for variable in self.keras_optimizer.variables]

    def reset_state(self) -> list[np.ndarray]:
        self.keras_optimizer.set_weights(self.initial_state)
        return self.initial_state if self.is_stateless else []

    def compute_update(self, state: list[Any], gradient: Any) -> tuple[Any, list[Any]]:
        zeros = load_keras().ops.zeros_like(gradient)
        if self.is_stateless:
            (update,), state = self.keras_optimizer.stateless_apply(state, [gradient], [zeros])
            return update, state
        self.update_variable.assign(zeros)
        self.keras_optimizer.apply([gradient])
        return self.update_variable + 0.0, state


class TracedTrainingLoop:
    """A traced loop in which each step updates each model's weights in turn.

    Model i has one weight array of shape `weight_shapes[i]`, and minimizes `cost_functions[i]` with
    its own Keras optimizer, which is constructed with `options`.
    """

    def __init__(
        self,
        cost_functions: Sequence[CostFunction],
        weight_shapes: Sequence[tuple[int, ...]],
        optimizer_name: str,
        use_xla: bool,
        **options: float,
    ) -> None:
        self.cost_functions = cost_functions
        self.optimizers = [
            _UnitRateOptimizer(optimizer_name, shape, **options) for shape in weight_shapes
        ]
        self._run_traced_chunk = trace_function(self._run_chunk, use_xla)

    def run_steps(
        self, weights: list[np.ndarray], carry: Any, constants: Any, chunks: Iterable[StepChunk]
    ) -> tuple[list[np.ndarray], Any]:
        """Reset the optimizers, run all `chunks`, and return the final `weights` and `carry`.

        The cost functions receive `carry`, which each call replaces, and `constants`. The arrays of
        all chunks must have the same shapes, even if a chunk has fewer steps.
        """
        keras = load_keras()
        optimizer_states = [optimizer.reset_state() for optimizer in self.optimizers]
        to_tensors = partial(keras.tree.map_structure, keras.ops.convert_to_tensor)
        state = to_tensors((weights, optimizer_states, carry))
        constants = to_tensors(constants)
        for step_count, learning_rates, arrays in chunks:
            state = self._run_traced_chunk(
                state, np.array(step_count, np.int32), learning_rates, arrays, constants
            )
        weights, _, carry = state
        return keras.tree.map_structure(np.array, (weights, carry))

    def _run_chunk(
        self, state: Any, step_count: Any, learning_rates: Any, arrays: Any, constants: Any
    ) -> Any:
        def run_step(step_index: Any, state: Any) -> Any:
            weights, optimizer_states, carry = state
            weights = list(weights)
            optimizer_states = list(optimizer_states)
            batch = tuple(array[step_index] for array in arrays)
            for i, optimizer in enumerate(self.optimizers):
                compute_cost = partial(self._compute_cost, i, weights, carry, batch, constants)
                carry, gradient = compute_aux_and_gradient(compute_cost, weights[i])
                update, optimizer_states[i] = optimizer.compute_update(
                    optimizer_states[i], gradient
                )
                weights[i] = weights[i] + learning_rates[step_index] * update
            return weights, optimizer_states, carry

        return load_keras().ops.fori_loop(0, step_count, run_step, state)

    def _compute_cost(
        self,
        model_index: int,
        weights: list[Any],
        carry: Any,
        batch: Any,
        constants: Any,
        model_weights: Any,
    ) -> tuple[Any, Any]:
        """Evaluate one model's cost function, with `model_weights` as `weights[model_index]`."""
        all_weights = [*weights[:model_index], model_weights, *weights[model_index + 1 :]]
        return self.cost_functions[model_index](all_weights, carry, batch, constants)
