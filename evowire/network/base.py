"""The network interface that the search, the checkpoint and the exports depend on."""

from abc import ABC, abstractmethod
from dataclasses import replace
from typing import Any, ClassVar, Self

import numpy as np

from evowire.data.rows import Rows
from evowire.data.schema import Schema
from evowire.network.clipping import ClippingSpec
from evowire.network.keras_layer_ops import KerasLayerOps

Genes = dict[str, Any]
NamedArrays = dict[str, np.ndarray]


class Network(ABC):
    """An immutable trained network on scaled inputs. Its outputs are scaled values or logits."""

    kind: ClassVar[str]
    is_law: ClassVar[bool] = False  # whether it computes a closed formula, which is not clipped

    def to_single_neurons(self) -> Network:
        """Return an equivalent `FeedforwardNetwork` if one exists, else `self`."""
        return self

    @property
    def encoder(self) -> Network | None:
        """The encoder of an autoencoder, or None for any other network."""
        return None

    @property
    def export_formats(self) -> tuple[str, ...] | None:
        """The export formats that support this network, or None if all formats do."""
        return None

    def list_layers(self) -> list[tuple[str, str, int]]:
        """Return each layer's description, output shape and synapse count.

        The list is empty for a network that is displayed as a graph of neurons.
        """
        return []

    def get_input_shape(self, column_count: int) -> tuple[int | None, ...]:
        """Return the Keras input shape of one raw row with `column_count` columns."""
        return (column_count,)

    def drop_unused_inputs(self) -> Network:
        """Return an equivalent network that takes only the `used_inputs`."""
        return self

    @property
    @abstractmethod
    def shape(self) -> tuple[int, int]:
        """The number of inputs and the number of outputs."""

    @property
    @abstractmethod
    def synapses(self) -> int:
        """The number of trainable parameters, including biases."""

    @property
    @abstractmethod
    def macs(self) -> int:
        """The number of multiply-accumulate operations per prediction."""

    @property
    @abstractmethod
    def used_inputs(self) -> np.ndarray:
        """The indices of the inputs that the network reads, in ascending order."""

    @property
    def is_linear(self) -> bool:
        return False

    def compute_linear_slopes(self) -> dict[int, np.ndarray]:
        """Map each linear input's index to the outputs' derivatives by it, shape (outputs,).

        A linear input is a used input with no path to a nonlinear neuron.
        """
        return {}

    @abstractmethod
    def predict(self, x: np.ndarray, dtype: Any = np.float64) -> np.ndarray:
        """Map the scaled inputs `x`, shape (rows, inputs), to unclipped outputs (rows, outputs).

        Activation functions are not approximated. `dtype` is the precision of the computation,
        unless the network runs in Keras, which uses float32.
        """

    def predict_scaled_outputs(self, raw_rows: np.ndarray, schema: Schema) -> np.ndarray:
        """Return the scaled outputs for `raw_rows`, clipped as in `predict_targets`."""
        outputs = self._predict_clipped(raw_rows, schema)
        floors = schema.compute_floors(len(raw_rows), raw_rows)
        return outputs if floors is None else np.maximum(outputs, floors)

    def _predict_clipped(self, raw_rows: np.ndarray, schema: Schema) -> np.ndarray:
        clipping = ClippingSpec.from_network(self, schema)
        schema = replace(schema, inputs=clipping.inputs)
        output_blocks = []
        for start in range(0, max(len(raw_rows), 1), schema.block_row_count):
            raw_block = raw_rows[start : start + schema.block_row_count]
            x = schema.encode_inputs(raw_block, clipping.used_inputs)
            output_blocks.append(clipping.clip_outputs(self.predict(x), x))
        return np.concatenate(output_blocks)

    def predict_targets(self, raw_rows: np.ndarray, schema: Schema) -> np.ndarray:
        """Return the predictions for the unscaled `raw_rows`, with `ClippingSpec` applied.

        They are values in the targets' units, shape (rows, targets), or probabilities, shape
        (rows, classes). A non-negative target's predictions are also clipped at 0.
        """
        with np.errstate(under="ignore"):
            # `decode_outputs` applies the floors in target units, so a floored value is exactly 0.
            predictions = schema.decode_outputs(self._predict_clipped(raw_rows, schema), raw_rows)
        if schema.anomaly:
            return schema.anomaly.apply_range_check(predictions, raw_rows)
        return predictions

    def compute_outputs(self, rows: Rows) -> np.ndarray:
        """Return the unclipped outputs for scoring on `rows`, shape (rows, outputs)."""
        return self.predict(rows.x)

    def compute_clipped_outputs(self, rows: Rows, schema: Schema) -> np.ndarray:
        """Return `compute_outputs(rows)`, clipped as in `predict_targets`."""
        clipping = ClippingSpec.from_network(self, schema)
        return rows.apply_floors(clipping.clip_outputs(self.compute_outputs(rows), rows.x))

    def compute_mean_loss(self, rows: Rows, schema: Schema) -> float:
        """Return the mean loss on `rows`, with the outputs clipped as in `predict_targets`."""
        return rows.compute_mean_loss(self.compute_clipped_outputs(rows, schema))

    @abstractmethod
    def is_overflow_safe(self, low: np.ndarray, high: np.ndarray) -> bool:
        """Return whether scaled inputs in [`low`, `high`] cannot overflow float32 in any neuron.

        `low` and `high` have shape (inputs,).
        """

    @abstractmethod
    def to_keras(self, portable_ops: KerasLayerOps | None = None) -> Any:
        """Return an equivalent model of built-in Keras layers, one trainable weight per synapse.

        A model built with `portable_ops` is intended for saving, and may be slower to train.
        """

    @abstractmethod
    def summary(self) -> str:
        """Return a multi-line description of the network's size and structure."""

    @abstractmethod
    def to_state_dicts(self) -> tuple[Genes, NamedArrays]:
        """Serialize the network to JSON-compatible genes and named arrays."""

    @classmethod
    @abstractmethod
    def from_state_dicts(cls, genes: Genes, arrays: NamedArrays) -> Self:
        """Deserialize the result of `to_state_dicts`. Raise ValueError if it is malformed."""
