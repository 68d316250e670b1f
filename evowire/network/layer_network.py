"""A trained network of any family: its genome and the weights of its layer sequences."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np

from evowire.data.rows import Rows
from evowire.errors import InputError
from evowire.network.architecture_spec import CODE_LAYER_NAME, ArchitectureSpec, Genome
from evowire.network.base import Genes, NamedArrays, Network
from evowire.network.keras_layer_ops import KerasLayerOps
from evowire.network.layer_sequence import InputOutputSpec, LayerSequence
from evowire.network.layer_specs import Dense
from evowire.network.stack import Layer, Stack
from evowire.stored_fields import read_fields

_StoredGenome = dict[str, list[dict[str, bool | int | float | str]]]


@dataclass(frozen=True, eq=False)
class LayerNetwork(Network):
    kind: ClassVar[str] = "assembly"  # the name that checkpoints store

    family: ArchitectureSpec
    io_spec: InputOutputSpec
    genome: Genome
    # Under cross-validation, weight set k was trained without fold k. `predict` defaults to set 0.
    fold_weights: tuple[NamedArrays, ...] = ()
    last_layer_name: str | None = None  # the layer after which it is truncated, as for an encoder

    @cached_property
    def layer_sequences(self) -> tuple[LayerSequence, ...]:
        sequences = self.family.build_layer_sequences(self.genome, self.io_spec)
        if self.last_layer_name is None:
            return sequences
        layers = sequences[0].layers
        last_index = [layer.name for layer in layers].index(self.last_layer_name)
        return (replace(sequences[0], layers=layers[: last_index + 1]),)

    @property
    def main_sequence(self) -> LayerSequence:
        return self.layer_sequences[0]

    @cached_property
    def weight_specs(self) -> dict[str, Any]:
        """The weight specifications of all layer sequences, by name."""
        specs: dict[str, Any] = {}
        for sequence in self.layer_sequences:
            specs |= sequence.weight_specs
        return specs

    @property
    def shape(self) -> tuple[int, int]:
        if self.last_layer_name:
            return self.io_spec.input_count, self.main_sequence.output_width
        return self.io_spec.input_count, self.io_spec.output_count

    @property
    def synapses(self) -> int:
        return self.main_sequence.synapses

    @property
    def macs(self) -> int:
        return self.main_sequence.macs

    @property
    def used_inputs(self) -> np.ndarray:
        return np.arange(self.io_spec.input_count)

    def predict(self, x: np.ndarray, dtype: Any = np.float64, fold_index: int = 0) -> np.ndarray:
        expected_shape = self.io_spec.position_shape
        if not self.main_sequence.is_variable_length and x.shape[1:-1] != expected_shape:
            raise InputError(
                f"This network takes rows of size {expected_shape}, not {x.shape[1:-1]}."
            )
        x = self.family.build_evaluation_inputs(self.genome, x)
        stack = self._to_stack(fold_index)
        if stack:
            return stack.predict(x, dtype)
        return self.main_sequence.predict(self.fold_weights[fold_index], x)

    def compute_outputs(self, rows: Rows) -> np.ndarray:
        if rows.fold_ids is None:
            return self.predict(rows.x)
        weight_set_indices = rows.fold_ids
        if not rows.is_out_of_fold:  # The next fold's weights were trained on this fold's rows.
            weight_set_indices = (rows.fold_ids + 1) % len(self.fold_weights)
        outputs = np.empty(rows.y.shape)
        for fold_index in np.unique(weight_set_indices):
            row_mask = weight_set_indices == fold_index
            outputs[row_mask] = self.predict(rows.x[row_mask], fold_index=fold_index)
        return outputs

    def is_overflow_safe(self, low: np.ndarray, high: np.ndarray) -> bool:
        """Return whether the outputs are finite for two rows, filled with `low` and with `high`.

        Inputs between the two are not checked, so this is a heuristic.
        """
        io_spec = self.io_spec
        channel_count = io_spec.input_count
        if io_spec.has_padding_mask:
            channel_count += 1
        if io_spec.has_adjacency:
            channel_count += sum(io_spec.position_shape)
        x = np.ones((2, *io_spec.position_shape, channel_count))
        x[0, ..., : io_spec.input_count] = low
        x[1, ..., : io_spec.input_count] = high
        return bool(np.isfinite(self.predict(x)).all())

    def _to_stack(self, fold_index: int) -> Stack | None:
        """Return an equivalent `Stack` with the weights of fold `fold_index`.

        Return None if a layer is not `Dense`, or if the rows have position axes.
        """
        layers: Any = self.main_sequence.layers
        if self.io_spec.position_shape or not all(isinstance(layer, Dense) for layer in layers):
            return None
        weights = self.fold_weights[fold_index]
        matrices = tuple(
            np.vstack([weights[f"{layer.name}.kernel"], weights[f"{layer.name}.bias"]])
            for layer in layers
        )
        return Stack(tuple(Layer(layer.activation) for layer in layers[:-1]), matrices)

    def to_single_neurons(self) -> Network:
        return self._to_stack(0) or self

    @property
    def is_linear(self) -> bool:
        stack = self._to_stack(0)
        return stack is not None and stack.is_linear

    def compute_linear_slopes(self) -> dict[int, np.ndarray]:
        stack = self._to_stack(0)
        return stack.compute_linear_slopes() if stack else {}

    @property
    def encoder(self) -> Self | None:
        has_code_layer = any(layer.name == CODE_LAYER_NAME for layer in self.main_sequence.layers)
        return replace(self, last_layer_name=CODE_LAYER_NAME) if has_code_layer else None

    @property
    def export_formats(self) -> tuple[str, ...] | None:
        return None if self._to_stack(0) else self.family.export_formats

    def list_layers(self) -> list[tuple[str, str, int]]:
        return self.main_sequence.list_layers()

    def get_input_shape(self, column_count: int) -> tuple[int | None, ...]:
        return self.main_sequence.get_input_shape(column_count)

    def to_keras(self, portable_ops: KerasLayerOps | None = None) -> Any:
        return self.main_sequence.to_keras(self.fold_weights[0])

    def summary(self) -> str:
        lines = [
            f"{self.synapses} synapses, {self.macs:,} multiply-adds, {self.family.name}",
            f"{'layer':<34}{'output shape':>12}{'synapses':>9}",
        ]
        for description, output_shape, synapse_count in self.main_sequence.list_layers():
            count_text = f"{synapse_count:,}" if synapse_count else ""
            lines.append(f"{description:<34}{output_shape:>12}{count_text:>9}".rstrip())
        global_genes = self.genome["whole"][0]
        gene_texts = [f"{gene} {value}" for gene, value in global_genes.items() if gene != "name"]
        lines.append(", ".join(gene_texts))
        return "\n".join(lines)

    def to_state_dicts(self) -> tuple[Genes, NamedArrays]:
        genome = {name: list(map(dict, blocks)) for name, blocks in self.genome.items()}
        genes = {
            "family": self.family.name,
            "form": _encode_io_spec(self.io_spec),
            "genome": genome,
        }
        arrays = {}
        for name in self.weight_specs:
            arrays[name] = np.stack([weights[name] for weights in self.fold_weights])
        return genes, arrays

    @classmethod
    def from_state_dicts(cls, genes: Genes, arrays: NamedArrays) -> Self:
        with read_fields(genes, "a network of layers") as fields:
            family = ArchitectureSpec.registry[fields.read_value("family")]
            io_spec = _decode_io_spec(fields.read_value("form"))
            # Only scalars are accepted: a dictionary could make Keras import arbitrary modules.
            genome = fields.read_value("genome", _StoredGenome)
        fold_count = min(map(len, arrays.values()))
        fold_weights = []
        for fold_index in range(fold_count):
            fold_weights.append({name: array[fold_index] for name, array in arrays.items()})
        network = cls(family, io_spec, genome, tuple(fold_weights))
        expected_shapes = {
            name: (fold_count, *spec.shape) for name, spec in network.weight_specs.items()
        }
        actual_shapes = {
            name: array.shape for name, array in arrays.items() if array.dtype == np.float32
        }
        if not fold_count or actual_shapes != expected_shapes:
            raise ValueError("the weights' names, shapes or dtypes do not match the genome")
        return network


def _encode_io_spec(io_spec: InputOutputSpec) -> Genes:
    return {
        "axes": io_spec.position_shape,
        "inputs": io_spec.input_count,
        "outputs": io_spec.output_count,
        "padded": io_spec.has_padding_mask,
        "linked": io_spec.has_adjacency,
    }


def _decode_io_spec(stored_fields: Genes) -> InputOutputSpec:
    with read_fields(stored_fields, "a network's input specification") as fields:
        return InputOutputSpec(
            position_shape=fields.read_value("axes", tuple[int, ...]),
            input_count=fields.read_value("inputs", int),
            output_count=fields.read_value("outputs", int),
            has_padding_mask=fields.read_value("padded", bool),
            has_adjacency=fields.read_value("linked", bool),
        )
