"""Generative adversarial networks, with alternating updates (Goodfellow et al. 2014).

Only the generator is exported, and only its synapses are counted. `MMD_LOSS` scores its samples.
"""

from typing import Any, ClassVar

import numpy as np

from evowire.data.rows import Rows
from evowire.families.family import LayerFamily
from evowire.network.architecture_spec import (
    WIDTH_CHOICES,
    Batch,
    Genome,
    GenomeSection,
    ModelFunctions,
    ModelLossFunction,
    build_global_section,
)
from evowire.network.backend import load_keras
from evowire.network.layer_sequence import InputOutputSpec, LayerSequence
from evowire.network.layer_specs import Dense


class AdversarialFamily(LayerFamily):
    name = "adversarial"
    layouts = ("table",)
    input_description = "a table of numbers"
    goal = "generation"
    activations = ("relu", "elu", "tanh")
    generations = 16
    batch_size = 128
    adam_options: ClassVar[dict[str, float]] = {"beta_1": 0.5, "beta_2": 0.99}

    def build_sections(self, io_spec: InputOutputSpec) -> dict[str, GenomeSection]:
        discriminator_choices = {"width": (24, 32, 48, 64), "activation": ("leaky_relu",)}
        return {
            "generator": GenomeSection((1, 4), {"width": WIDTH_CHOICES[1:]}),
            "discriminator": GenomeSection((2, 3), discriminator_choices),
            "whole": build_global_section(
                latent=tuple(sorted({2, 4, 8, min(max(io_spec.output_count, 2), 64)})),
                blur=(0.01, 0.03, 0.1, 0.2),
                learning_rate=(0.001, 0.002, 0.004, 0.008),
                l2=(0.0,),
            ),
        }

    def build_layer_sequences(
        self, genome: Genome, io_spec: InputOutputSpec
    ) -> tuple[LayerSequence, ...]:
        def build_dense_sequence(
            section: str, input_count: int, output_count: int
        ) -> LayerSequence:
            layers = [
                Dense(block["name"], block["width"], block["activation"])
                for block in genome[section]
            ]
            layers.append(Dense(section, output_count))
            return LayerSequence(InputOutputSpec((), input_count, output_count), tuple(layers))

        latent_size = genome["whole"][0]["latent"]
        generator = build_dense_sequence("generator", latent_size, io_spec.output_count)
        discriminator = build_dense_sequence("discriminator", io_spec.output_count, 1)
        return generator, discriminator

    def build_evaluation_inputs(self, genome: Genome, x: np.ndarray) -> np.ndarray:
        """Return one latent vector for each row of `x`.

        The seed is fixed, so that sampling noise does not affect the ranking of candidates.
        """
        return np.random.default_rng(0).normal(size=(genome["whole"][0]["latent"], len(x))).T

    def build_batch(
        self, genome: Genome, io_spec: InputOutputSpec, rows: Rows, rng: np.random.Generator
    ) -> Batch:
        """Return (noisy real rows, row weights, latent vectors, noise for the generated rows).

        Equal instance noise on real and generated rows keeps the discriminator's gradient useful.
        """
        genes = genome["whole"][0]
        real_noise, generated_noise = genes["blur"] * rng.standard_normal(
            (2, *rows.y.shape), np.float32
        )
        latent_vectors = rng.standard_normal((len(rows), genes["latent"]), np.float32)
        return rows.y + real_noise, rows.weights[:, None], latent_vectors, generated_noise

    def build_loss_functions(self, loss: Any) -> list[ModelLossFunction]:
        ops = load_keras().ops

        def compute_generated_logits(models: ModelFunctions, batch: Batch) -> Any:
            generator, discriminator = models
            _, _, latent_vectors, generated_noise = batch
            return discriminator(generator(latent_vectors) + generated_noise)

        def compute_generator_loss(models: ModelFunctions, batch: Batch) -> Any:
            return ops.mean(ops.softplus(-compute_generated_logits(models, batch)))

        def compute_discriminator_loss(models: ModelFunctions, batch: Batch) -> Any:
            _, discriminator = models
            real_rows, row_weights, _, _ = batch
            real_losses = ops.softplus(-discriminator(real_rows)) * row_weights
            return ops.mean(real_losses + ops.softplus(compute_generated_logits(models, batch)))

        return [compute_generator_loss, compute_discriminator_loss]
