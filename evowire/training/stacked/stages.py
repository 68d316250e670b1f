"""Assignment of a graph's hidden neurons to stages of equal width, for the stacked engine."""

import numpy as np

from evowire.training.compiled.jit import compile_kernel


@compile_kernel
def assign_neurons_to_stages(
    source: np.ndarray,
    target: np.ndarray,
    first_neuron_index: int,
    hidden_count: int,
    stage_width: int,
) -> np.ndarray:
    """Return each hidden neuron's index: stage × `stage_width` + its index within the stage.

    A neuron goes to the first stage that is not full and follows the stages of all its sources.
    """
    neuron_indices = np.zeros(hidden_count, np.int64)
    stage_sizes = np.zeros(hidden_count + 1, np.int64)
    synapse = 0
    for neuron in range(hidden_count):
        stage = 0
        while synapse < len(target) and target[synapse] == first_neuron_index + neuron:
            if source[synapse] >= first_neuron_index:
                source_stage = neuron_indices[source[synapse] - first_neuron_index] // stage_width
                stage = max(stage, source_stage + 1)
            synapse += 1
        while stage_sizes[stage] == stage_width:
            stage += 1
        neuron_indices[neuron] = stage * stage_width + stage_sizes[stage]
        stage_sizes[stage] += 1
    return neuron_indices
