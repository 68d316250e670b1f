"""Convolutional networks for sequences and images: blocks, a readout layer and a dense head."""

from dataclasses import replace

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from evowire.data.rows import Rows
from evowire.data.schema import Schema
from evowire.families.family import LayerFamily
from evowire.network.architecture_spec import (
    WIDTH_CHOICES,
    Batch,
    Genome,
    GenomeSection,
    build_global_section,
    build_head_layers,
)
from evowire.network.layer_sequence import InputOutputSpec, LayerSequence
from evowire.network.layer_specs import (
    Activation,
    BatchNorm,
    Convolution,
    Flatten,
    GlobalPooling,
    LayerSpec,
    Pooling,
)


class ConvolutionalFamily(LayerFamily):
    name = "convolutional"
    layouts = ("image", "sequence", "window")
    input_description = "images, sequences, or a time-ordered table with --window"

    def is_default_for(self, schema: Schema) -> bool:
        """Return True for images, and for unpadded sequences of more than 32 steps.

        At those lengths, a convolutional network trains faster than a recurrent one.
        """
        is_long_sequence = (
            schema.layout.name == "sequence" and not schema.layout.padding and schema.axes[0] > 32
        )
        return super().is_default_for(schema) and (
            is_long_sequence or schema.layout.name == "image"
        )

    def build_sections(self, io_spec: InputOutputSpec) -> dict[str, GenomeSection]:
        is_image = len(io_spec.position_shape) == 2
        block_choices = {
            "width": WIDTH_CHOICES[1:-2],
            "kernel": (3, 5) if is_image else (3, 5, 7, 9, 13),
            "dilation": (1,) if is_image else (1, 2, 4),
            "separable": (False, True),
            "norm": (False, True),
            "halving": ("none", "stride", "max", "average"),
        }
        return {
            "blocks": GenomeSection((1, 4), block_choices),
            "head": GenomeSection((0, 1), {"width": WIDTH_CHOICES[3:]}),
            "whole": build_global_section(
                readout=("flatten", "average", "max"),
                dropout=(0.0, 0.1, 0.25),
                shift=(0.0, 0.04, 0.08),
                noise=(0.0,) if is_image else (0.0, 0.03, 0.1),
            ),
        }

    def build_layer_sequences(
        self, genome: Genome, io_spec: InputOutputSpec
    ) -> tuple[LayerSequence, ...]:
        layers: list[LayerSpec] = []
        for block_index, block in enumerate(genome["blocks"]):
            name = block["name"]
            is_strided = block["halving"] == "stride"
            layers.append(
                Convolution(
                    name,
                    block["width"],
                    block["kernel"],
                    stride=2 if is_strided else 1,
                    # Keras does not support a stride together with a dilation.
                    dilation_rate=1 if is_strided else block["dilation"],
                    separable=block["separable"] and (block_index > 0 or io_spec.input_count > 1),
                    use_bias=not block["norm"],
                )
            )
            # Pooling comes first, so that normalization and activation process fewer values.
            if block["halving"] in ("max", "average"):
                layers.append(Pooling(block["halving"]))
            if block["norm"]:
                layers.append(BatchNorm(f"{name}_norm"))
            layers.append(Activation(block["activation"]))
        readout = genome["whole"][0]["readout"]
        layers.append(Flatten() if readout == "flatten" else GlobalPooling(readout))
        return (LayerSequence(io_spec, (*layers, *build_head_layers(genome, io_spec))),)

    def build_batch(
        self, genome: Genome, io_spec: InputOutputSpec, rows: Rows, rng: np.random.Generator
    ) -> Batch:
        """Return the base class's batch for `rows`, with each input translated by a random offset.

        On each position axis, the maximum offset is the `shift` gene of `genome` times the axis
        length. Positions beyond the border repeat the edge value.
        """
        max_shifts = [round(genome["whole"][0]["shift"] * size) for size in io_spec.position_shape]
        if any(max_shifts):
            axis_padding = [(max_shift, max_shift) for max_shift in max_shifts]
            padded_inputs = np.pad(rows.x, [(0, 0), *axis_padding, (0, 0)], "edge")
            shifted_views = sliding_window_view(
                padded_inputs, io_spec.position_shape, tuple(range(1, len(max_shifts) + 1))
            )
            offsets = (rng.integers(2 * max_shift + 1, size=len(rows)) for max_shift in max_shifts)
            rows = replace(
                rows, x=np.moveaxis(shifted_views[np.arange(len(rows)), *offsets], 1, -1)
            )
        return super().build_batch(genome, io_spec, rows, rng)
