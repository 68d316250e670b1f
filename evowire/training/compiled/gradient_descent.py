"""Mini-batch training by SGD, or by Adam exactly as Keras defines it."""

import numpy as np

from evowire.data.rows import TILE_SIZE
from evowire.training.compiled.jit import compile_kernel
from evowire.training.compiled.passes import (
    KernelGraph,
    LossCode,
    collect_gradient,
    compute_output_deltas,
    run_backward_pass,
    run_forward_pass,
)

# These are Keras's defaults for Adam.
_BETA1 = 0.9
_BETA2 = 0.999
_EPSILON = np.float32(1e-7)
# Without this offset, a zero gradient lets the moments decay into denormals, which are slow.
_GRADIENT_OFFSET = np.float32(1e-15)


@compile_kernel
def run_gradient_descent(
    graph: KernelGraph,
    weights: np.ndarray,
    tiles: np.ndarray,
    loss_code: LossCode,
    batch_indices: np.ndarray,
    learning_rates: np.ndarray,
    use_adam: bool,
    l1: np.ndarray,
    l2: np.ndarray,
    dropout_rates: np.ndarray,
    dropout_noise: np.ndarray,
) -> np.ndarray:
    """Train `weights` in place, and return each step's batch loss without penalties.

    `batch_indices` has shape (steps, tiles per batch), and -1 is padding. `learning_rates` has one
    value per step, `l1` and `l2` one per synapse, and `dropout_rates` one per neuron.
    `dropout_noise` holds more than neurons × TILE_SIZE uniform samples, or none to disable dropout.
    """
    gradient = np.zeros(len(weights), np.float32)
    first_moment = np.zeros(len(weights), np.float32)
    second_moment = np.zeros(len(weights), np.float32)
    losses = np.zeros(len(batch_indices), np.float32)
    beta1_power = beta2_power = 1.0
    noise_offset = 0
    noise_offset_count = max(len(dropout_noise) - len(dropout_rates) * TILE_SIZE, 1)
    for step in range(len(batch_indices)):
        loss_sum = weight_sum = 0.0
        for i in range(batch_indices.shape[1]):
            tile_index = np.int64(batch_indices[step, i])
            if tile_index >= 0:
                if len(dropout_noise) > 0:
                    noise_offset = (noise_offset + 7919) % noise_offset_count
                run_forward_pass(
                    graph, weights, tiles, tile_index, dropout_rates, dropout_noise[noise_offset:]
                )
                tile_loss, tile_weight = compute_output_deltas(graph, tiles, tile_index, loss_code)
                run_backward_pass(graph, weights)
                loss_sum += tile_loss
                weight_sum += tile_weight
        collect_gradient(graph, gradient)
        losses[step] = loss_sum / weight_sum
        normalizer = np.float32(1.0 / weight_sum)
        step_size = np.float32(learning_rates[step])
        for i in range(len(weights)):
            sign = np.float32(weights[i] > 0) - np.float32(weights[i] < 0)  # This is branchless.
            gradient[i] = (
                gradient[i] * normalizer + l1[i] * sign + np.float32(2.0) * l2[i] * weights[i]
            )
        if use_adam:
            beta1_power *= _BETA1
            beta2_power *= _BETA2
            step_size = np.float32(step_size * np.sqrt(1.0 - beta2_power) / (1.0 - beta1_power))
            for i in range(len(weights)):
                derivative = gradient[i] + _GRADIENT_OFFSET
                first_moment[i] += (derivative - first_moment[i]) * np.float32(1.0 - _BETA1)
                second_moment[i] += (derivative * derivative - second_moment[i]) * np.float32(
                    1.0 - _BETA2
                )
                gradient[i] = first_moment[i] / (np.sqrt(second_moment[i]) + _EPSILON)
        for i in range(len(weights)):
            weights[i] -= step_size * gradient[i]
    return losses
