"""A sparse feed-forward network as flat arrays."""

import math
from abc import abstractmethod
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np

from evowire.network.backend import use_float32_policy
from evowire.network.base import Genes, NamedArrays, Network
from evowire.network.keras_conversion import build_graph_model, extract_graph_weights
from evowire.network.keras_layer_ops import KerasLayerOps
from evowire.network.neurons import (
    ACTIVATION_NAMES,
    IS_PRODUCT_BY_CODE,
    LINEAR_CODE,
    NEURON_TYPES,
    compute_activation_bound,
    compute_neuron_output,
)
from evowire.stored_fields import read_fields

# These limits bound the memory that a malformed file can make a kernel allocate.
MAX_SYNAPSES = 1_000_000
MAX_NODES = 100_000
_BLOCK_ROW_COUNT = 4096  # This keeps the working set of `predict` in the CPU cache.
_SAFE_MAGNITUDE = 1e30  # float32 overflows at 3e38.
_ARRAY_DTYPES = {
    "activations": np.uint8,
    "source": np.int32,
    "target": np.int32,
    "weights": np.float32,
}


class FeedforwardNetwork(Network):
    """A network without weight sharing, which every engine and export format supports."""

    @property
    def is_linear(self) -> bool:
        return not self.hidden_activations

    @abstractmethod
    def to_graph(self) -> Graph:
        """Return an equivalent sparse graph. Raise InputError for a Keras-only activation."""

    def to_display_graph(self) -> Graph:
        """Return a graph for drawing, in which Keras-only activations are replaced by linear."""
        return self.to_graph()

    @property
    @abstractmethod
    def hidden_activations(self) -> list[str]:
        """The activation name of each hidden neuron, in the order of `to_display_graph`."""

    @abstractmethod
    def compute_linear_slopes(self) -> dict[int, np.ndarray]: ...

    def get_regularization(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the penalties and dropout rates that the network's genes specify, as float32.

        The L1 and L2 penalties have shape (2, synapses). The dropout rates have shape (neurons,),
        or are empty if the network has no dropout.
        """
        return np.zeros((2, self.synapses), np.float32), np.zeros(0, np.float32)

    @abstractmethod
    def replace_weights(self, weights: np.ndarray) -> Self:
        """Return a copy with `weights`, shape (synapses,), in the synapse order of `to_graph`."""

    @abstractmethod
    def copy_keras_weights(self, model: Any) -> Self:
        """Return a copy with the weights of `model`, which `to_keras` must have built."""


def get_feedforward_network(network: Network) -> FeedforwardNetwork | None:
    """Return a `FeedforwardNetwork` equivalent to `network`, or None if it cannot be converted.

    A `LayerNetwork` can be converted only if it has only dense layers and 1-dimensional rows.
    """
    equivalent = network.to_single_neurons()
    return equivalent if isinstance(equivalent, FeedforwardNetwork) else None


@dataclass(frozen=True, eq=False)
class Graph(FeedforwardNetwork):
    """A sparse directed acyclic graph of neurons.

    Nodes are numbered in the order inputs, biases, hidden neurons, outputs. A node connects only
    to nodes with higher indices.
    Synapse k runs from `source[k]` to `target[k]`, sorted by target and then by source.
    """

    kind: ClassVar[str] = "synapses"

    inputs: int
    outputs: int
    activations: np.ndarray  # uint8 indices into ACTIVATION_NAMES, shape (hidden + outputs,)
    source: np.ndarray  # int32, shape (synapses,)
    target: np.ndarray  # int32, shape (synapses,)
    weights: np.ndarray  # float32, shape (synapses,)
    biases: int = 1  # the number of bias nodes, which have the constant value 1

    @property
    def shape(self) -> tuple[int, int]:
        return self.inputs, self.outputs

    @property
    def synapses(self) -> int:
        return len(self.weights)

    @property
    def macs(self) -> int:
        return self.synapses - int(np.count_nonzero(self.bias_mask))

    @property
    def first_neuron_index(self) -> int:
        return self.inputs + self.biases

    @property
    def hidden_count(self) -> int:
        return len(self.activations) - self.outputs

    @property
    def first_output_index(self) -> int:
        return self.first_neuron_index + self.hidden_count

    @property
    def node_count(self) -> int:
        return self.first_neuron_index + len(self.activations)

    @property
    def used_inputs(self) -> np.ndarray:
        return np.bincount(self.source)[: self.inputs].nonzero()[0]

    @property
    def bias_mask(self) -> np.ndarray:
        """A boolean mask of the synapses whose source is a bias node."""
        return (self.source >= self.inputs) & (self.source < self.first_neuron_index)

    @property
    def factor_mask(self) -> np.ndarray:
        """A boolean mask of the synapses whose target is a product neuron."""
        return np.asarray(
            IS_PRODUCT_BY_CODE[self.activations][self.target - self.first_neuron_index]
        )

    def replace_weights(self, weights: np.ndarray) -> Self:
        topology = (self.inputs, self.outputs, self.activations, self.source, self.target)
        return type(self)(*topology, np.asarray(weights, np.float32), self.biases)

    def iter_neurons(self) -> Iterator[tuple[int, str, slice]]:
        """Yield each neuron's node index, activation name and slice of incoming synapses."""
        first_neuron_index = self.first_neuron_index
        neuron_nodes = np.arange(first_neuron_index, self.node_count + 1)
        offsets = np.searchsorted(self.target, neuron_nodes).tolist()
        for i, code in enumerate(self.activations.tolist()):
            yield first_neuron_index + i, ACTIVATION_NAMES[code], slice(offsets[i], offsets[i + 1])

    def compute_depths(self) -> np.ndarray:
        """Return each node's depth, shape (nodes,): 1 more than the maximum depth of its sources.

        Inputs and biases have depth 0. All outputs have 1 more than the maximum of the other nodes.
        """
        depths = np.zeros(self.node_count, int)
        for node, _, synapse_slice in self.iter_neurons():
            depths[node] = depths[self.source[synapse_slice]].max(initial=0) + 1
        depths[self.first_output_index :] = depths[: self.first_output_index].max() + 1
        return depths

    def predict(self, x: np.ndarray, dtype: Any = np.float64) -> np.ndarray:
        used_inputs = self.used_inputs
        neurons = list(self.iter_neurons())
        weights = self.weights.astype(dtype)
        outputs = np.empty((len(x), self.outputs))
        with np.errstate(all="ignore"):
            for start in range(0, len(x), _BLOCK_ROW_COUNT):
                block = x[start : start + _BLOCK_ROW_COUNT]
                node_values = np.empty((self.node_count, len(block)), dtype)
                node_values[used_inputs] = block[:, used_inputs].T
                node_values[self.inputs : self.first_neuron_index] = 1.0
                for node, activation, synapse_slice in neurons:
                    node_values[node] = compute_neuron_output(
                        activation, weights[synapse_slice], node_values[self.source[synapse_slice]]
                    )
                outputs[start : start + _BLOCK_ROW_COUNT] = node_values[self.first_output_index :].T
        return outputs

    def is_overflow_safe(self, low: np.ndarray, high: np.ndarray) -> bool:
        node_bounds = np.maximum(np.abs(low), np.abs(high)).tolist() + [1.0] * self.biases
        synapses = list(zip(np.abs(self.weights).tolist(), self.source.tolist(), strict=True))
        for _, activation, synapse_slice in self.iter_neurons():
            terms = [weight * node_bounds[source] for weight, source in synapses[synapse_slice]]
            if NEURON_TYPES[activation].is_product:
                preactivation_bound = math.prod(1 + term for term in terms)
            else:
                preactivation_bound = sum(terms)
            output_bound = compute_activation_bound(activation, preactivation_bound)
            if not (preactivation_bound < _SAFE_MAGNITUDE and output_bound < _SAFE_MAGNITUDE):
                return False
            node_bounds.append(output_bound)
        return True

    def compute_linear_slopes(self) -> dict[int, np.ndarray]:
        slopes = np.zeros((self.node_count, self.outputs))
        slopes[self.first_output_index :] = np.eye(self.outputs)
        is_linear = np.ones(self.node_count, bool)
        for node, activation, synapse_slice in reversed(list(self.iter_neurons())):
            sources = self.source[synapse_slice]
            if activation == "linear" and is_linear[node]:
                slopes[sources] += np.outer(self.weights[synapse_slice], slopes[node])
            else:
                is_linear[sources] = False
        return {index: slopes[index] for index in self.used_inputs.tolist() if is_linear[index]}

    def drop_unused_inputs(self) -> Graph:
        used_inputs = self.used_inputs
        dropped_count = self.inputs - max(len(used_inputs), 1)
        source = np.where(
            self.source < self.inputs,
            used_inputs.searchsorted(self.source),
            self.source - dropped_count,
        )
        return replace(
            self,
            inputs=self.inputs - dropped_count,
            source=source.astype(np.int32),
            target=self.target - dropped_count,
        )

    def to_graph(self) -> Graph:
        return self

    @property
    def hidden_activations(self) -> list[str]:
        return [ACTIVATION_NAMES[code] for code in self.activations[: self.hidden_count]]

    def to_keras(self, portable_ops: KerasLayerOps | None = None) -> Any:
        with use_float32_policy((portable_ops or KerasLayerOps()).keras):
            return build_graph_model(self, portable_ops)

    def copy_keras_weights(self, model: Any) -> Self:
        return self.replace_weights(extract_graph_weights(self, model))

    def summary(self) -> str:
        activation_counts = Counter(self.hidden_activations).most_common()
        neuron_summary = ", ".join(f"{count} {name}" for name, count in activation_counts)
        return (
            f"{self.synapses} synapses ({self.bias_mask.sum()} of them biases), "
            f"depth {self.compute_depths()[-1]}, "
            f"reads {len(self.used_inputs)} of {self.inputs} inputs\n"
            f"hidden neurons: {neuron_summary or 'none'}"
        )

    def to_state_dicts(self) -> tuple[Genes, NamedArrays]:
        genes = {"inputs": self.inputs, "outputs": self.outputs, "biases": self.biases}
        arrays = {
            "activations": self.activations,
            "source": self.source,
            "target": self.target,
            "weights": self.weights,
        }
        return genes, arrays

    @classmethod
    def from_state_dicts(cls, genes: Genes, arrays: NamedArrays) -> Self:
        with read_fields(genes | arrays, "a graph") as fields:
            graph = cls(
                inputs=fields.read_value("inputs"),
                outputs=fields.read_value("outputs"),
                activations=fields.read_value("activations"),
                source=fields.read_value("source"),
                target=fields.read_value("target"),
                weights=fields.read_value("weights"),
                biases=fields.read_value("biases"),
            )
        graph.validate_structure()
        return graph

    def validate_structure(self) -> None:
        """Raise ValueError if a dtype, size, index or synapse order is invalid.

        The compiled kernel relies on this, because it has no bounds checks. Non-finite weights and
        nonlinear output neurons are also rejected.
        """
        for name, dtype in _ARRAY_DTYPES.items():
            array = getattr(self, name)
            if array.dtype != dtype or array.ndim != 1:
                raise ValueError(
                    f"a graph's {name} must be a vector of {np.dtype(dtype)}, "
                    f"got dtype {array.dtype} and shape {array.shape}"
                )
        counts = (self.inputs, self.outputs, self.biases)
        has_valid_counts = all(isinstance(count, int) and count > 0 for count in counts)
        if not has_valid_counts or self.hidden_count < 0:
            raise ValueError(
                "a graph needs at least 1 input, output and bias node, and an activation per "
                f"output, got inputs={self.inputs!r}, outputs={self.outputs!r}, "
                f"biases={self.biases!r} and {len(self.activations)} activations"
            )
        if self.node_count > MAX_NODES or not 0 < self.synapses <= MAX_SYNAPSES:
            raise ValueError(
                f"a graph must have 1 to {MAX_SYNAPSES:,} synapses and at most {MAX_NODES:,} "
                f"nodes, got {self.synapses:,} synapses and {self.node_count:,} nodes"
            )
        if not len(self.source) == len(self.target) == self.synapses:
            raise ValueError(
                "a graph's source, target and weights must have equal lengths, "
                f"got {len(self.source)}, {len(self.target)} and {self.synapses}"
            )
        source_limits = np.minimum(self.target, self.first_output_index)
        is_valid_source = (self.source >= 0) & (self.source < source_limits)
        is_valid_target = (self.target >= self.first_neuron_index) & (self.target < self.node_count)
        if not (is_valid_source & is_valid_target).all():
            raise ValueError("a synapse must run from a node to a later neuron")
        sort_keys = self.target.astype(np.int64) * self.node_count + self.source
        if (np.diff(sort_keys) <= 0).any():
            raise ValueError("synapses must be distinct, and sorted by target and source")
        if (
            self.activations.max() >= len(ACTIVATION_NAMES)
            or self.activations[self.hidden_count :].max() != LINEAR_CODE
        ):
            raise ValueError(
                f"activations must be codes below {len(ACTIVATION_NAMES)}, "
                f"and {LINEAR_CODE} (linear) for the outputs"
            )
        if not np.isfinite(self.weights).all():
            raise ValueError("weights must be finite")
