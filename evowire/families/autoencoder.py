"""Autoencoders: an encoder from a row to a latent code, and a symmetric decoder."""

from evowire.families.family import LayerFamily
from evowire.network.architecture_spec import (
    CODE_LAYER_NAME,
    WIDTH_CHOICES,
    Genome,
    GenomeSection,
    build_global_section,
)
from evowire.network.layer_sequence import InputOutputSpec, LayerSequence
from evowire.network.layer_specs import (
    Activation,
    Convolution,
    Dense,
    Flatten,
    LayerSpec,
    Unflatten,
    Upsampling,
)


class AutoencoderFamily(LayerFamily):
    name = "autoencoder"
    layouts = ("table", "image", "sequence")
    input_description = "a table, images, or sequences of equal length"
    goal = "reconstruction"
    activations = ("relu", "elu", "silu", "tanh")
    objectives = ("test_error", "synapses", "code_size")
    max_synapses = 25_000
    population = 24
    generations = 16
    batch_size = 64

    def build_sections(self, io_spec: InputOutputSpec) -> dict[str, GenomeSection]:
        code_sizes = tuple(
            size for size in (1, 2, 3, 4, 6, 8) if size < max(io_spec.output_count, 2)
        )
        downsampling_choices = {"width": WIDTH_CHOICES[1:12], "kernel": (3, 5)}
        return {
            "dense": GenomeSection((0, 3), {"width": (*WIDTH_CHOICES, 80, 96)}),
            "halvings": GenomeSection(
                (0, 3 if io_spec.position_shape else 0), downsampling_choices
            ),
            "whole": build_global_section(
                code=code_sizes,
                noise=(0.0, 0.1, 0.2, 0.4),
                learning_rate=(0.002, 0.004, 0.008),
                l2=(0.0, 1e-6, 1e-5),
            ),
        }

    def build_layer_sequences(
        self, genome: Genome, io_spec: InputOutputSpec
    ) -> tuple[LayerSequence, ...]:
        encoder_layers: list[LayerSpec] = []
        decoder_layers: list[LayerSpec] = []  # Layers are prepended, to mirror the encoder.
        position_shape = io_spec.position_shape
        width = io_spec.input_count
        activation = "linear"
        for block in genome["halvings"]:
            encoder_layers.append(Convolution(block["name"], block["width"], block["kernel"], 2))
            encoder_layers.append(Activation(block["activation"]))
            upsampling_layers: list[LayerSpec] = [
                Upsampling(position_shape),
                Convolution(f"{block['name']}_back", width, block["kernel"]),
            ]
            if decoder_layers:  # The output convolution has no activation.
                upsampling_layers.append(Activation(activation))
            decoder_layers = upsampling_layers + decoder_layers
            position_shape = tuple(-(-size // 2) for size in position_shape)
            width = block["width"]
            activation = block["activation"]
        first_decoder_layer = Dense("output", width)
        if position_shape:
            encoder_layers.append(Flatten())
            decoder_layers.append(Flatten())
            first_decoder_layer = Unflatten("output", width, activation, position_shape)
        for block in genome["dense"]:
            encoder_layers.append(Dense(block["name"], block["width"], block["activation"]))
            decoder_layers.insert(0, first_decoder_layer)
            first_decoder_layer = Dense(
                f"{block['name']}_back", block["width"], block["activation"]
            )
        code_layer = Dense(CODE_LAYER_NAME, genome["whole"][0]["code"])
        layers = (*encoder_layers, code_layer, first_decoder_layer, *decoder_layers)
        return (LayerSequence(io_spec, layers),)
