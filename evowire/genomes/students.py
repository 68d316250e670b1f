"""Students: one wide network that imitates the teacher, pruned step by step to smaller sizes.

Above a few hundred synapses they are more accurate than what mutations grow, in much less time.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from evowire.genomes.saliency import prune_to_size
from evowire.network.graph import Graph
from evowire.network.neurons import NEURON_TYPES
from evowire.training.input_profile import InputProfile
from evowire.training.trainer import STUDENT_BATCH_SIZE, Trainer
from evowire.training.wide_networks import (
    SATURATING_SLOPE_FACTORS,
    WideArchitecture,
    build_wide_network,
)

# A student uses the first of each list that the search allows.
_DENSE_ACTIVATIONS = ("gelu", "silu", "relu", "leaky_relu", "elu", "selu", "softplus", "tanh")
_THRESHOLD_ACTIVATIONS = (*SATURATING_SLOPE_FACTORS, *_DENSE_ACTIVATIONS)
_BASE_WIDTHS = (48, 24)
_WIDTH_PER_OUTPUT = 2
_MAX_WIDTH = 128
_THRESHOLD_COUNT = 192
_THRESHOLD_DENSITY = 0.3
_L2_PENALTY = 0.03
_INITIAL_STEPS = 8000
_MAX_INITIAL_WORK = 2.5e10  # The wide network's fit processes at most this many synapses × rows.
_KEEP_FRACTION = 0.7  # Each pruning step keeps this fraction of the synapses.
_OVERSIZE_BUDGET_MULTIPLIER = 3.0  # For retraining a network that is still above the size limit.


def can_build_students(activations: Collection[str]) -> bool:
    return any(name in activations for name in _DENSE_ACTIVATIONS)


def _find_first_allowed(names: Sequence[str], allowed_names: Collection[str]) -> str:
    return next(name for name in names if name in allowed_names)


def iter_students(
    profile: InputProfile, activations: Collection[str], max_synapses: int, trainer: Trainer
) -> Iterator[Graph]:
    """Yield trained students of decreasing size, the first with at most `max_synapses` synapses.

    The last has at most `trainer.max_grown_synapses`. All train on `trainer.student_rows`, and
    their hidden neurons have only `activations`.
    """
    min_synapses = trainer.max_grown_synapses
    trainer = replace(trainer, distills_all_sizes=True)
    extra_width = _WIDTH_PER_OUTPUT * (trainer.real_rows.y.shape[1] - 1)
    first_width, second_width = (min(width + extra_width, _MAX_WIDTH) for width in _BASE_WIDTHS)
    if trainer.input_traits and trainer.input_traits.directions is not None:
        monotonic_names = [name for name in activations if NEURON_TYPES[name].is_monotonic]
        activations = monotonic_names if can_build_students(monotonic_names) else activations
    architecture = WideArchitecture(
        (first_width, second_width),
        _find_first_allowed(_DENSE_ACTIVATIONS, activations),
        _THRESHOLD_COUNT,
        _find_first_allowed(_THRESHOLD_ACTIVATIONS, activations),
        _THRESHOLD_DENSITY,
        _L2_PENALTY,
    )
    network = build_wide_network(architecture, trainer.real_rows, profile, trainer.rng)
    steps = min(_INITIAL_STEPS, _MAX_INITIAL_WORK / (network.synapses * STUDENT_BATCH_SIZE))
    assert trainer.student_rows
    graph = network.fit(trainer.student_rows, round(steps), STUDENT_BATCH_SIZE, trainer.rng)
    while graph.synapses > min_synapses:
        trainer.update_expected_loss(graph)
        size = _choose_next_size(graph.synapses, min_synapses, max_synapses)
        graph = prune_to_size(graph, size, trainer, saliency_noise=0.0)
        if graph.synapses > max_synapses:
            graph = trainer.fit(graph, _OVERSIZE_BUDGET_MULTIPLIER)
        else:
            graph = trainer.fit_to_convergence(graph)
            yield graph


def _choose_next_size(synapse_count: int, min_synapses: int, max_synapses: int) -> int:
    """Return the size after one pruning step, or either limit if the step would end near it."""
    size = int(_KEEP_FRACTION * synapse_count)
    for limit in (max_synapses, min_synapses):
        if synapse_count > limit > _KEEP_FRACTION**0.5 * size:
            return limit
    return size
