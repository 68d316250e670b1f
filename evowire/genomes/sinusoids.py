"""Sine neurons at the residuals' dominant frequencies, which gradient descent would not find."""

import numpy as np

from evowire.genomes.saliency import compute_residuals
from evowire.network.graph import Graph
from evowire.network.graph_editing import extend_graph
from evowire.network.neurons import ACTIVATION_CODES
from evowire.training.spectrum import find_spectral_peak
from evowire.training.trainer import Trainer

SIN_CODE = ACTIVATION_CODES["sin"]
PRODUCT_CODE = ACTIVATION_CODES["product"]
_CANDIDATE_COUNT = 8  # the number of inputs or input products that one mutation analyzes
# An input can be a factor only if its raw zero is within this many standard deviations of its
# mean. Otherwise the factor would be nearly the constant 1.
_MAX_ZERO_DISTANCE = 8.0


def add_residual_sinusoid(graph: Graph, allowed_codes: np.ndarray, trainer: Trainer) -> Graph:
    """Return `graph` plus a sine neuron at the dominant frequency of a random output's residuals.

    Its argument is one input or the product of two raw inputs, whichever random candidate has the
    largest spectral peak. Its outgoing weight is 0, so the outputs are unchanged until training.
    Return `graph` itself if no candidate has a peak.
    """
    rng = trainer.rng
    rows, residuals = compute_residuals(graph, trainer)
    x = rows.input_columns
    output_index = int(rng.integers(graph.outputs))
    centered_residuals = residuals[output_index] - residuals[output_index].mean()
    traits = trainer.input_traits
    scaled_zeros = traits.scaled_zeros if traits else np.zeros(graph.inputs)
    zero_distances = abs(scaled_zeros)
    factor_inputs = np.flatnonzero(
        (zero_distances > 1 / _MAX_ZERO_DISTANCE) & (zero_distances < _MAX_ZERO_DISTANCE)
    )
    can_use_product = PRODUCT_CODE in allowed_codes and len(factor_inputs) > 1

    candidates = []
    for _ in range(_CANDIDATE_COUNT):
        if can_use_product and rng.random() < 0.6:
            input_indices = rng.choice(factor_inputs, 2, replace=False)
            sine_input = (1 - x[input_indices] / scaled_zeros[input_indices, None]).prod(0)
        else:
            input_indices = rng.integers(len(x), size=1)
            sine_input = x[input_indices[0]]
        peak = find_spectral_peak(sine_input, centered_residuals)
        candidates.append((peak, input_indices.tolist()))
    best_peak, sources = max(candidates)
    if not best_peak.magnitude > 0:
        return graph

    if len(sources) > 1:
        codes = [PRODUCT_CODE, SIN_CODE]
        product_node = graph.node_count
        synapses = [(source, product_node, -1 / scaled_zeros[source]) for source in sources]
        sine_source = product_node
    else:
        codes = [SIN_CODE]
        synapses = []
        sine_source = sources[0]
    sine_node = graph.node_count + len(codes) - 1
    synapses += [
        (sine_source, sine_node, best_peak.angular_frequency),
        (graph.inputs, sine_node, best_peak.phase),
        (sine_node, graph.first_output_index + output_index, 0.0),
    ]
    source, target, weights = np.transpose(synapses)
    insert_before = [graph.first_output_index] * len(codes)
    child, _ = extend_graph(graph, source, target, weights, codes, insert_before)
    return child
