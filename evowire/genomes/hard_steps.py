"""Conversion of `step` neurons to and from a slope so steep that integer C uses a comparison.

A hard step has no gradient, so a network is softened before training and hardened after it.
"""

import numpy as np

from evowire.genomes.threshold_rules import STEP_CODE
from evowire.network.base import Network
from evowire.network.graph import Graph
from evowire.training.trainer import Trainer

_HARDENING_FACTOR = 2.0**20  # A power of two, so that softening restores the weights exactly.
_MIN_HARD_WEIGHT = 1000.0  # The weight penalty keeps a trained step far below this.
_STEEPENING_FACTOR = 3.0  # One fit at this slope lets the other weights adapt to a sharp step.


def _get_step_mask(graph: Graph) -> np.ndarray:
    """Return a mask of the synapses of `graph` whose target is a `step` neuron."""
    return np.asarray(graph.activations[graph.target - graph.first_neuron_index] == STEP_CODE)


def _scale_steps(graph: Graph, factor: float) -> Graph:
    return graph.replace_weights(graph.weights * np.where(_get_step_mask(graph), factor, 1))


def has_hard_steps(network: Network) -> bool:
    if not isinstance(network, Graph) or network.is_law:
        return False
    return bool(np.abs(network.weights[_get_step_mask(network)]).max(initial=0) > _MIN_HARD_WEIGHT)


def soften_steps(network: Network) -> Network:
    """Return `network` with trainable steps, or itself unless `has_hard_steps`."""
    if isinstance(network, Graph) and has_hard_steps(network):
        return _scale_steps(network, 1 / _HARDENING_FACTOR)
    return network


def harden_steps(network: Network, trainer: Trainer) -> Network:
    """Return `network` retrained with steeper steps and then hardened, or itself without steps."""
    if not isinstance(network, Graph) or not _get_step_mask(network).any():
        return network
    if trainer.engine.has_fast_fits:
        network = trainer.fit(_scale_steps(network, _STEEPENING_FACTOR), 0.25)
    return _scale_steps(network, _HARDENING_FACTOR)
