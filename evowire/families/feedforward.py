"""Networks for a table: a sparse graph of single synapses, or a stack of dense layers."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar

from evowire.data.dataset import Dataset
from evowire.data.layouts import LayoutName
from evowire.data.schema import Schema
from evowire.errors import InputError, build_unknown_name_error
from evowire.families.family import Family
from evowire.genomes.keras_registry import find_keras_only_names
from evowire.network.base import Network
from evowire.network.graph import get_feedforward_network
from evowire.network.neurons import ACTIVATION_CODES
from evowire.settings import MAX_SYNAPSES, Settings

DEFAULT_ACTIVATIONS = {
    "synapses": ("tanh", "gelu", "relu", "exponential", "sin", "square", "product", "step"),
    "layers": ("relu", "tanh", "gelu", "silu", "elu", "sigmoid"),
}
# A periodic or multiplying neuron would let a score return to normal away from the data.
_ANOMALY_ACTIVATIONS = ("relu", "gelu", "tanh", "exponential", "square")
_MAX_STUDENT_SYNAPSES = 4000  # The default size limit of a run that can have students.
_NONLINEAR_SYNAPSES = 100  # The default limit exceeds a wide table's linear model by this many.


class FeedforwardFamily(Family):
    name = "feedforward"
    layouts: ClassVar[tuple[LayoutName, ...]] = ("table",)
    input_description = "a table"
    supports_warm_start = True
    secondary_size_metric = "inputs"

    def get_network_kind(self, settings: Settings) -> str:
        return settings.genome

    def resolve_settings(
        self,
        settings: Settings,
        dataset: Dataset,
        initial_networks: Sequence[Network],
        has_keras_callbacks: bool,
    ) -> Settings:
        from evowire.training.engine_registry import select_engine_class

        is_dense = settings.genome == "layers"
        activations = settings.activations or DEFAULT_ACTIVATIONS[settings.genome]
        if dataset.schema.anomaly and not is_dense:
            activations = settings.activations or _ANOMALY_ACTIVATIONS
        keras_only_features = []
        if is_dense:
            keras_only_names = find_keras_only_names(activations, settings.layers.initializers)
            keras_only_features = [repr(name) for name in keras_only_names]
        else:
            for name in activations:
                if name not in ACTIVATION_CODES:
                    raise build_unknown_name_error(
                        "activation of the synapse genome", name, ACTIVATION_CODES
                    )
        if has_keras_callbacks:
            keras_only_features.append("a Keras callback")
        engine_class = select_engine_class(settings.engine, keras_only_features)
        for network in initial_networks:
            if is_dense and network.kind != settings.genome:
                raise InputError("Sparse networks have no layers. Start with --genome synapses.")
            feedforward_network = get_feedforward_network(network)
            if feedforward_network and not (is_dense and engine_class.supports_all_keras_features):
                feedforward_network.to_graph()  # Raises InputError for Keras-only activations.
        settings = settings.model_copy(
            update={"engine": engine_class.name, "activations": activations}
        )
        input_count, output_count = dataset.schema.network_shape
        max_synapses = max(
            [
                self._compute_default_limit(dataset.schema),
                *(network.synapses for network in initial_networks),
            ]
        )
        if is_dense:  # The limit must allow a few hidden units, each of which reads every input.
            unlimited_settings = settings.model_copy(update={"max_synapses": 10**9})
            min_synapses = self.build_search_space(unlimited_settings, dataset).min_synapses
            max_synapses = max(
                max_synapses, 1000, 4 * (input_count + 1 + output_count), 2 * min_synapses
            )
        max_synapses = min(max_synapses, MAX_SYNAPSES)
        max_grown_synapses = None
        if engine_class.has_fast_fits and self._supports_students(settings, dataset.schema):
            max_grown_synapses = self._compute_growth_limit(settings, dataset.schema)
            max_synapses = max(max_synapses, _MAX_STUDENT_SYNAPSES)
            if max_grown_synapses >= (settings.max_synapses or max_synapses):
                max_grown_synapses = None
        return settings.model_copy(
            update={"max_grown_synapses": max_grown_synapses}
        ).apply_defaults(
            engine_class.default_population,
            engine_class.default_generations,
            max_synapses=max_synapses,
        )

    def _supports_students(self, settings: Settings, schema: Schema) -> bool:
        """Return whether a run with `settings`, whose activations are resolved, can distil."""
        from evowire.genomes.students import can_build_students

        starts_from_model = settings.start and not Path(settings.start).expanduser().is_dir()
        return (
            settings.teacher
            and settings.genome == "synapses"
            and settings.strategy == "nsga2"
            and can_build_students(settings.activations or ())
            and schema.has_pooled_features == self.uses_window_features
            and not (schema.loss.is_surrogate or starts_from_model)
        )

    def _compute_growth_limit(self, settings: Settings, schema: Schema) -> int:
        """Return the default limit, or with an explicit limit the largest that L-BFGS fits."""
        from evowire.training.trainer import MAX_SECOND_ORDER_SYNAPSES

        default_limit = self._compute_default_limit(schema)
        if settings.max_synapses:
            return max(default_limit, MAX_SECOND_ORDER_SYNAPSES)
        return default_limit

    def build_search_space(self, settings: Settings, dataset: Dataset) -> Any:
        from evowire.genomes.dense_space import DenseSearchSpace
        from evowire.genomes.sparse_space import SparseSearchSpace

        assert settings.max_synapses and settings.activations
        schema = dataset.schema
        common_arguments = (schema.network_shape, settings.max_synapses, settings.activations)
        linear_inputs = self._list_linear_inputs(schema)
        if settings.genome == "layers":
            return DenseSearchSpace(
                *common_arguments,
                **dict(settings.layers),
                includes_linear_model=bool(linear_inputs),
            )
        max_initial_synapses = settings.max_grown_synapses or settings.max_synapses
        if max_initial_synapses == self._compute_default_limit(schema):
            # A limit that was raised for the linear model does not enlarge the other networks.
            max_initial_synapses = _compute_base_limit(schema)
        return SparseSearchSpace(
            *common_arguments,
            settings.connection_probability,
            max_initial_synapses,
            linear_inputs,
            settings.max_grown_synapses,
        )

    def _compute_default_limit(self, schema: Schema) -> int:
        """Return the limit for grown networks: the base limit, unless the linear model exceeds it.

        In that case, return the linear model's synapse count plus _NONLINEAR_SYNAPSES, at most
        MAX_SYNAPSES. Window features, and a linear model above MAX_SYNAPSES, keep the base limit.
        """
        base_limit = _compute_base_limit(schema)
        linear_size = _count_linear_synapses(schema)
        if self.uses_window_features or linear_size <= base_limit or linear_size > MAX_SYNAPSES:
            return base_limit
        return min(linear_size + _NONLINEAR_SYNAPSES, MAX_SYNAPSES)

    def _list_linear_inputs(self, schema: Schema) -> tuple[tuple[int, ...], ...]:
        """Return the input indices of each linear model of the first generation.

        The first model omits the clipped and logarithmic copies of columns. If there are any, a
        second reads all inputs. Return () if `uses_window_features`, or if a linear model of all
        inputs has at most MIN_LINEAR_SYNAPSES synapses.
        """
        from evowire.training.linear import MIN_LINEAR_SYNAPSES

        if self.uses_window_features or _count_linear_synapses(schema) <= MIN_LINEAR_SYNAPSES:
            return ()
        first_indices: dict[tuple[int, object], int] = {}
        for index, feature in enumerate(schema.inputs):
            first_indices.setdefault((feature.column_index, feature.match_value), index)
        primary_indices = tuple(first_indices.values())
        if len(primary_indices) == len(schema.inputs):
            return (primary_indices,)
        return primary_indices, tuple(range(len(schema.inputs)))


def _count_linear_synapses(schema: Schema) -> int:
    input_count, output_count = schema.network_shape
    return (input_count + 1) * output_count


def _compute_base_limit(schema: Schema) -> int:
    """Return the linear model's synapse count, capped at 50 per output and 2,000, at least 250."""
    return max(250, min(_count_linear_synapses(schema), 50 * schema.network_shape[1], 2000))
