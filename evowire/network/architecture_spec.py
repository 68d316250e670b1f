"""The interface by which a family decodes a genome to layers and defines their training.

The default methods implement supervised training on the targets.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from evowire.data.rows import Rows
from evowire.network.layer_sequence import InputOutputSpec, LayerSequence
from evowire.network.layer_specs import Dense, Dropout, LayerSpec

# A block has a value for each gene of its section, and a "name" that mutation preserves.
GeneBlock = dict[str, Any]
# A genome maps section names to blocks. The section "whole" has one block of global genes.
Genome = dict[str, list[GeneBlock]]
# The allowed values of each gene. Numeric values are sorted, and mutate to adjacent values.
GeneChoices = dict[str, tuple[Any, ...]]
Batch = tuple[Any, ...]
# One tensor-to-tensor function per layer sequence.
ModelFunctions = Sequence[Callable[[Any], Any]]
# Returns the loss that one layer sequence minimizes.
ModelLossFunction = Callable[[ModelFunctions, Batch], Any]

# Adjacent widths differ by about 20%, so one mutation changes a layer's size by about that much.
WIDTH_CHOICES = (1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 14, 16, 18, 20, 24, 28, 32, 40, 48, 64)
CODE_LAYER_NAME = "code"  # the name of an encoder's last layer
TRAINING_GENE_CHOICES: GeneChoices = {
    "learning_rate": (0.004, 0.008, 0.016, 0.03),
    "l2": (0.0, 1e-5, 1e-4, 1e-3),
}


@dataclass(frozen=True)
class GenomeSection:
    """The allowed block count (`depth_range`, inclusive) and gene values of one genome section.

    A section with a "width" gene also gets an "activation" gene from the run's settings.
    """

    depth_range: tuple[int, int]
    gene_choices: GeneChoices


def build_global_section(**gene_choices: tuple[Any, ...]) -> GenomeSection:
    """Return a section of exactly one block, with the training genes and `gene_choices`."""
    return GenomeSection((1, 1), TRAINING_GENE_CHOICES | gene_choices)


def build_head_layers(genome: Genome, io_spec: InputOutputSpec) -> list[LayerSpec]:
    """Return optional dropout, a dense layer per block of section "head", and the output layer."""
    layers: list[LayerSpec] = []
    dropout_rate = genome["whole"][0]["dropout"]
    if dropout_rate:
        layers.append(Dropout(dropout_rate))
    for block in genome.get("head", []):
        layers.append(Dense(block["name"], block["width"], block["activation"]))
    layers.append(Dense("output", io_spec.output_count))
    return layers


@dataclass(frozen=True)  # Value equality makes an unpickled copy in a worker equal the original.
class ArchitectureSpec(ABC):
    """The genome layout, layers and training procedure of one family of networks."""

    registry: ClassVar[dict[str, ArchitectureSpec]] = {}  # by name, for loading saved networks
    name: ClassVar[str]
    # A network that has only dense layers supports every format, regardless of this tuple.
    export_formats: ClassVar[tuple[str, ...]] = ("keras", "litert")
    batch_size: ClassVar[int] = 32
    adam_options: ClassVar[dict[str, float]] = {"clipnorm": 5.0}
    # XLA compilation takes seconds, which is amortized only by a loop over time steps.
    uses_xla: ClassVar[bool] = False

    @abstractmethod
    def build_sections(self, io_spec: InputOutputSpec) -> dict[str, GenomeSection]:
        """Return the genome's sections by name, with the allowed values of their genes."""

    @abstractmethod
    def build_layer_sequences(
        self, genome: Genome, io_spec: InputOutputSpec
    ) -> tuple[LayerSequence, ...]:
        """Decode `genome` to the main sequence, followed by any that only training uses."""

    def build_evaluation_inputs(self, genome: Genome, x: np.ndarray) -> np.ndarray:
        """Return the inputs that the network receives when it is scored on the rows `x`."""
        return x

    def build_batch(
        self, genome: Genome, io_spec: InputOutputSpec, rows: Rows, rng: np.random.Generator
    ) -> Batch:
        """Return the arrays for the loss functions: by default, inputs, targets and sample weights.

        This may modify `rows` in place. By default, it adds Gaussian noise to the inputs in
        `rows.x`, with the global gene "noise" as the standard deviation.
        """
        if noise_std := genome["whole"][0].get("noise"):
            inputs = rows.x[..., : io_spec.input_count]
            inputs += noise_std * rng.standard_normal(inputs.shape, np.float32)
        return rows.x, rows.y, rows.weights

    def build_loss_functions(self, loss: Any) -> list[ModelLossFunction]:
        """Return one loss function per layer sequence.

        `loss` takes the targets, the outputs and the sample weights.
        """

        def compute_supervised_loss(models: ModelFunctions, batch: Batch) -> Any:
            x, y, sample_weights = batch
            return loss(y, models[0](x), sample_weights)

        return [compute_supervised_loss]
