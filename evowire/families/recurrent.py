"""Recurrent networks for sequences: recurrent layers, then a readout of their hidden states."""

from evowire.families.family import LayerFamily
from evowire.network.architecture_spec import (
    WIDTH_CHOICES,
    Genome,
    GenomeSection,
    build_global_section,
    build_head_layers,
)
from evowire.network.layer_sequence import InputOutputSpec, LayerSequence
from evowire.network.layer_specs import Flatten, GlobalPooling, LayerSpec, RecurrentLayer


class RecurrentFamily(LayerFamily):
    name = "recurrent"
    layouts = ("sequence", "window")
    input_description = "sequences, or a time-ordered table with --window"
    max_synapses = 1000
    generations = 8
    export_formats = ("keras",)  # LiteRT's built-in operators cannot express the recurrence.
    uses_xla = True

    def build_sections(self, io_spec: InputOutputSpec) -> dict[str, GenomeSection]:
        block_choices = {
            "cell": ("SimpleRNN", "GRU", "LSTM"),
            "width": WIDTH_CHOICES,
            "direction": ("forward", "backward", "both"),
            "activation": ("tanh",),  # The cells' default, which keeps their states bounded.
        }
        readouts: tuple[str, ...] = ("last", "average", "max")
        if not io_spec.has_padding_mask:
            readouts += ("flatten",)
        return {
            "cells": GenomeSection((1, 2), block_choices),
            "whole": build_global_section(
                readout=readouts, dropout=(0.0, 0.1, 0.25), noise=(0.0, 0.03, 0.1, 0.3)
            ),
        }

    def build_layer_sequences(
        self, genome: Genome, io_spec: InputOutputSpec
    ) -> tuple[LayerSequence, ...]:
        readout = genome["whole"][0]["readout"]
        blocks = genome["cells"]
        layers: list[LayerSpec] = [
            RecurrentLayer(
                block["name"],
                block["cell"],
                block["width"],
                block["direction"],
                return_sequences=readout != "last" or block is not blocks[-1],
            )
            for block in blocks
        ]
        if readout != "last":
            layers.append(Flatten() if readout == "flatten" else GlobalPooling(readout))
        return (
            LayerSequence(
                io_spec,
                (*layers, *build_head_layers(genome, io_spec)),
                is_variable_length=io_spec.has_padding_mask,
            ),
        )
