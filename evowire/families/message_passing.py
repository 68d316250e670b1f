"""Message passing networks (Gilmer et al. 2017): neighbour aggregation, then global pooling."""

from evowire.families.family import LayerFamily
from evowire.network.architecture_spec import (
    WIDTH_CHOICES,
    Genome,
    GenomeSection,
    build_global_section,
    build_head_layers,
)
from evowire.network.layer_sequence import InputOutputSpec, LayerSequence
from evowire.network.layer_specs import Dense, GlobalPooling, LayerSpec, NeighborAggregation

_MAX_PAIRWISE_NODES = 100  # Max aggregation stores every feature for every pair of nodes.


class MessagePassingFamily(LayerFamily):
    name = "graph"
    layouts = ("graph",)
    input_description = "a directory in TU format, or an .npz file with an adjacency array"
    activations = ("relu", "elu", "tanh")
    max_synapses = 1000
    generations = 10
    export_formats = ("keras",)  # LiteRT requires a fixed input shape.

    def build_sections(self, io_spec: InputOutputSpec) -> dict[str, GenomeSection]:
        aggregations: tuple[str, ...] = ("sum", "mean")
        if io_spec.position_shape[0] <= _MAX_PAIRWISE_NODES:
            aggregations += ("max",)
        return {
            "rounds": GenomeSection((1, 4), {"width": WIDTH_CHOICES, "aggregation": aggregations}),
            "head": GenomeSection((0, 1), {"width": WIDTH_CHOICES}),
            "whole": build_global_section(
                readout=("sum", "average", "max"), dropout=(0.0, 0.1, 0.25)
            ),
        }

    def build_layer_sequences(
        self, genome: Genome, io_spec: InputOutputSpec
    ) -> tuple[LayerSequence, ...]:
        layers: list[LayerSpec] = []
        for block in genome["rounds"]:
            update_layer = Dense(block["name"], block["width"], block["activation"])
            layers += [NeighborAggregation(block["aggregation"]), update_layer]
        readout = GlobalPooling(
            genome["whole"][0]["readout"], sum_divisor=io_spec.position_shape[0] ** 0.5
        )
        return (
            LayerSequence(
                io_spec,
                (*layers, readout, *build_head_layers(genome, io_spec)),
                is_variable_length=True,
            ),
        )
