"""The base classes of families, which declare their data layouts, defaults and search space."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar

from evowire.data.dataset import Dataset
from evowire.data.layouts import LayoutName
from evowire.data.schema import Goal, Schema
from evowire.errors import InputError, build_unknown_name_error
from evowire.genomes.keras_registry import list_keras_activations
from evowire.network.architecture_spec import ArchitectureSpec, GenomeSection
from evowire.network.base import Network
from evowire.network.layer_network import LayerNetwork
from evowire.network.layer_sequence import InputOutputSpec
from evowire.settings import MAX_SYNAPSES, LayerBounds, Settings

if TYPE_CHECKING:  # These modules import Numba, which loading a saved run does not need.
    from evowire.genomes.family_space import FamilySearchSpace
    from evowire.genomes.search_space import SearchSpace


class Family(ABC):
    name: ClassVar[str]
    layouts: ClassVar[tuple[LayoutName, ...]]  # The data layouts that it accepts.
    input_description: ClassVar[str]  # Describes `layouts` in error messages.
    goal: ClassVar[Goal] = "targets"
    supports_warm_start: ClassVar[bool] = False  # Whether it accepts `--start`.
    # Whether its networks read window features instead of the time steps of a window.
    uses_window_features: ClassVar[bool] = False
    secondary_size_metric: ClassVar[str]  # The score that a printed front shows next to synapses.

    def is_default_for(self, schema: Schema) -> bool:
        """Return whether this family can be the default for `schema`.

        Without `--family`, a run uses the first family in `FAMILIES` that returns True.
        """
        return schema.layout.name in self.layouts and schema.goal == self.goal

    @abstractmethod
    def get_network_kind(self, settings: Settings) -> str:
        """Return the `kind` of the networks that this family evolves under `settings`."""

    @abstractmethod
    def resolve_settings(
        self,
        settings: Settings,
        dataset: Dataset,
        initial_networks: Sequence[Network],
        has_keras_callbacks: bool,
    ) -> Settings:
        """Return a copy of `settings` with this family's defaults for `dataset` applied.

        `initial_networks` are those of a warm start. Raise InputError if the family does not
        support a setting, one of those networks, or Keras callbacks with `has_keras_callbacks`.
        """

    @abstractmethod
    def build_search_space(self, settings: Settings, dataset: Dataset) -> SearchSpace[Any]:
        """Return the search space for `dataset` within the limits of `settings`."""


class LayerFamily(Family, ArchitectureSpec):
    """A family whose genome decodes to a sequence of Keras layers."""

    secondary_size_metric = "macs"
    activations: ClassVar[tuple[str, ...]] = ("relu", "elu")
    # A population this small cannot cover a front of more than two objectives.
    objectives: ClassVar[tuple[str, ...]] = ("test_error", "synapses")
    # A default run takes a few minutes on 2 cores.
    max_synapses: ClassVar[int] = 5000
    population: ClassVar[int] = 12
    generations: ClassVar[int] = 11

    def __init_subclass__(cls) -> None:
        ArchitectureSpec.registry[cls.name] = cls()

    def get_network_kind(self, settings: Settings) -> str:
        return LayerNetwork.kind

    def resolve_settings(
        self,
        settings: Settings,
        dataset: Dataset,
        initial_networks: Sequence[Network],
        has_keras_callbacks: bool,
    ) -> Settings:
        explicit_names = settings.model_fields_set
        default_bounds = LayerBounds()
        for is_requested, unsupported_option in (
            ("genome" in explicit_names and settings.genome == "synapses", "--genome synapses"),
            (settings.engine not in ("auto", "keras"), f"--engine {settings.engine}"),
            (has_keras_callbacks, "Keras callbacks"),
            (settings.start, "--start"),
            (settings.layers.l1 != default_bounds.l1, "layers.l1"),
            (settings.layers.initializers != default_bounds.initializers, "layers.initializers"),
        ):
            if is_requested:
                raise InputError(f"The {self.name} family cannot be run with {unsupported_option}.")
        for name in settings.activations or ():
            if name not in list_keras_activations():
                raise build_unknown_name_error("activation", name, list_keras_activations())
        updates: dict[str, Any] = {"genome": "layers", "engine": "keras", "teacher": False}
        if "objectives" not in explicit_names:
            updates["objectives"] = self.objectives
        settings = settings.model_copy(update=updates).apply_defaults(
            self.population, self.generations, activations=self.activations
        )
        if settings.max_synapses:
            return settings
        unlimited_settings = settings.model_copy(update={"max_synapses": 10**12})
        min_synapses = self.build_search_space(
            unlimited_settings, dataset
        ).smallest_network.synapses
        # The factor of 8 leaves capacity for variation beyond the smallest network.
        max_synapses = min(max(self.max_synapses, 8 * min_synapses), MAX_SYNAPSES)
        return settings.model_copy(update={"max_synapses": max_synapses})

    def build_search_space(self, settings: Settings, dataset: Dataset) -> FamilySearchSpace:
        from evowire.genomes.family_space import FamilySearchSpace

        schema = dataset.schema
        io_spec = InputOutputSpec(
            schema.axes,
            *schema.network_shape,
            bool(schema.layout.padding),
            schema.layout.name == "graph",
        )
        sections = {
            name: apply_user_bounds(section, settings)
            for name, section in self.build_sections(io_spec).items()
        }
        if settings.layers.depth != LayerBounds().depth:
            name, first_section = next(iter(sections.items()))
            required_depth, _ = first_section.depth_range
            min_depth, max_depth = (max(depth, required_depth) for depth in settings.layers.depth)
            sections[name] = replace(first_section, depth_range=(min_depth, max_depth))
        return FamilySearchSpace(
            self, io_spec, sections, settings.max_synapses or 0, dataset.fold_count
        )


def apply_user_bounds(section: GenomeSection, settings: Settings) -> GenomeSection:
    """Return `section` with the activations, code sizes and layer bounds of `settings` applied."""
    gene_choices: dict[str, Any] = dict(section.gene_choices)
    if "width" in gene_choices:
        gene_choices.setdefault("activation", settings.activations)
    if "code" in gene_choices and settings.code:
        gene_choices["code"] = tuple(sorted(settings.code))
    for name in gene_choices.keys() & LayerBounds.model_fields.keys():
        bounds = getattr(settings.layers, name)
        if bounds != getattr(LayerBounds(), name):
            minimum, maximum = bounds
            interior_choices = [
                choice for choice in gene_choices[name] if minimum < choice < maximum
            ]
            gene_choices[name] = tuple(sorted({minimum, maximum, *interior_choices}))
    return replace(section, gene_choices=gene_choices)
