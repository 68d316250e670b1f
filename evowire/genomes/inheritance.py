"""Weight initialization for layer networks, and weight inheritance across architectures."""

from dataclasses import replace

import numpy as np

from evowire.network.base import NamedArrays
from evowire.network.layer_network import LayerNetwork
from evowire.network.layer_specs import KERNEL_AXIS_LABEL, WeightSpec


def initialize_layer_weights(
    network: LayerNetwork, fold_count: int, rng: np.random.Generator
) -> LayerNetwork:
    """Return `network` with newly initialized weights, identical for all `fold_count` folds."""
    weights = {name: _initialize_weight(spec, rng) for name, spec in network.weight_specs.items()}
    return replace(network, fold_weights=(weights,) * fold_count)


def inherit_weights(
    child: LayerNetwork, parent: LayerNetwork, rng: np.random.Generator
) -> LayerNetwork:
    """Return `child` with the compatible weights of `parent`, copied fold by fold.

    New units and kernel taps start with zero outgoing weights, so growth preserves the function.
    A narrower layer keeps the units with the largest weight norms. A layer whose input comes from
    a different layer is reinitialized.
    """
    initial_weights = initialize_layer_weights(child, 1, rng).fold_weights[0]
    child_axis_sizes: dict[str, int] = {}
    for spec in child.weight_specs.values():
        child_axis_sizes.update(spec.axes)
    fold_weights = []
    for parent_weights in parent.fold_weights:
        retained_units = _select_retained_units(parent, parent_weights, child_axis_sizes)
        child_weights = dict(initial_weights)
        for name, parent_spec in parent.weight_specs.items():
            child_spec = child.weight_specs.get(name)
            if child_spec is None or _get_axis_labels(child_spec) != _get_axis_labels(parent_spec):
                continue
            child_weights[name] = _copy_shared_weights(
                parent_weights[name], parent_spec, child_spec, initial_weights[name], retained_units
            )
        fold_weights.append(child_weights)
    return replace(child, fold_weights=tuple(fold_weights))


def _initialize_weight(spec: WeightSpec, rng: np.random.Generator) -> np.ndarray:
    if spec.fan_in:
        return (rng.normal(size=spec.shape) / spec.fan_in**0.5).astype(np.float32)
    return np.full(spec.shape, spec.initial_value, np.float32)


def _get_axis_labels(spec: WeightSpec) -> list[str]:
    return [axis.label for axis in spec.axes]


def _select_retained_units(
    parent: LayerNetwork, weights: NamedArrays, child_axis_sizes: dict[str, int]
) -> dict[str, np.ndarray]:
    """Map the name of each layer that is narrower in the child to its retained units' indices.

    The indices are sorted. The retained units have the largest product of the norms of their
    incoming and outgoing `weights`. `child_axis_sizes` maps axis labels to the child's sizes.
    """
    layer_names: set[str] = set()
    for sequence in parent.layer_sequences:
        layer_names.update(layer.name for layer in sequence.layers)
    importances: dict[str, np.ndarray] = {}
    for name, spec in parent.weight_specs.items():
        is_multiplicative = spec.fan_in or name.endswith(".scale")
        if not is_multiplicative:
            continue
        for axis_index, (label, size) in enumerate(spec.axes):
            if label in layer_names and child_axis_sizes.get(label, size) < size:
                unit_weights = np.moveaxis(weights[name], axis_index, 0).reshape(size, -1)
                unit_norms = np.linalg.norm(unit_weights, axis=1)
                importances[label] = importances.get(label, 1.0) * unit_norms
    return {
        label: np.sort(np.argsort(-importance)[: child_axis_sizes[label]])
        for label, importance in importances.items()
    }


def _copy_shared_weights(
    parent_values: np.ndarray,
    parent_spec: WeightSpec,
    child_spec: WeightSpec,
    initial_values: np.ndarray,
    retained_units: dict[str, np.ndarray],
) -> np.ndarray:
    """Return a copy of `initial_values` with the overlapping entries of `parent_values` copied in.

    `retained_units` maps an axis label to the parent's indices to copy. Otherwise, spatial kernel
    axes are aligned at their centres, and other axes at index 0. In a kernel, the weights from new
    inputs to inherited output units are set to 0.
    """
    source_indices = []
    destination_indices = []
    for parent_axis, child_axis in zip(parent_spec.axes, child_spec.axes, strict=True):
        shared_size = min(parent_axis.size, child_axis.size)
        parent_offset = child_offset = 0
        if parent_axis.label == KERNEL_AXIS_LABEL:
            parent_offset = (parent_axis.size - shared_size) // 2
            child_offset = (child_axis.size - shared_size) // 2
        shared_indices = np.arange(shared_size)
        source_indices.append(retained_units.get(parent_axis.label, shared_indices + parent_offset))
        destination_indices.append(shared_indices + child_offset)
    child_values = initial_values.copy()
    if child_spec.fan_in:  # Inherited output units get zero weights from new inputs and taps.
        child_values[..., destination_indices[-1]] = 0.0
    child_values[np.ix_(*destination_indices)] = parent_values[np.ix_(*source_indices)]
    return child_values
