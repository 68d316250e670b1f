"""Planning a run: loading its data, resolving its defaults and loading its initial networks."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from joblib import cpu_count

from evowire.data.constraints import apply_constraints
from evowire.data.count_targets import fit_count_targets
from evowire.data.dataset import Dataset
from evowire.data.extrapolation import enable_extrapolation
from evowire.data.folds import iter_fold_datasets
from evowire.data.loading import load_dataset
from evowire.data.schema import Schema
from evowire.driver.hooks import Hooks
from evowire.driver.schema_transfer import check_same_columns, transfer_networks
from evowire.driver.warm_start import convert_keras_model, load_warm_start_run
from evowire.errors import InputError, build_unknown_name_error
from evowire.evaluation.formatting import describe_constraints
from evowire.evaluation.positive_class import assign_positive_class
from evowire.families import FAMILIES
from evowire.families.feedforward import FeedforwardFamily
from evowire.genomes.search_space import SearchSpace
from evowire.losses import LOSSES, SQUARED_LOSS, Loss, get_quantile_loss
from evowire.search.objectives import find_user_error_name, get_applicable_objectives
from evowire.search.progress import compute_row_sensitivity
from evowire.search.state import State
from evowire.settings import Settings
from evowire.storage.embedded_network import read_embedded_network
from evowire.storage.run_state import RunState
from evowire.training.engine import Engine
from evowire.training.engine_registry import select_engine_class

# Most of a deviance is noise. With rare events, 1% of it can be all that the inputs explain.
_POISSON_TOLERANCE = 0.001
DEFAULT_FALSE_POSITIVE_RATE = 0.01


@dataclass(frozen=True)
class Plan:
    """The components that are constant during one execution of a run."""

    dataset: Dataset
    search_space: SearchSpace[Any]
    engine: Engine
    hooks: Hooks
    job_count: int

    @classmethod
    def from_settings(
        cls, dataset: Dataset, settings: Settings, hooks: Hooks, jobs: int | None
    ) -> Plan:
        """Build the plan for resolved `settings`. If `jobs` is None, use all cores.

        Raise InputError if no network can meet the size limits.
        """
        search_space = FAMILIES[str(settings.family)].build_search_space(settings, dataset)
        job_count = jobs or cpu_count()
        engine = select_engine_class(settings.engine)(
            job_count,
            settings.activations or (),
            hooks.keras_callbacks,
            dataset.schema.layout.name == "image",
            bool(hooks.objectives or hooks.mutations),
        )
        if hooks.dask_client and engine.batches_networks:
            raise InputError(
                f"The {engine.name} engine trains on one device, so it cannot use --dask."
            )
        return cls(dataset, search_space, engine, hooks, job_count)


def _select_regression_loss(settings: Settings) -> Loss | None:
    """Return the loss that `settings.error` or `settings.quantile` names, if either is set."""
    if settings.quantile:
        return get_quantile_loss(settings.quantile)
    losses = {name: loss for name, loss in LOSSES.items() if loss.task == "regression"}
    losses["rmse"] = losses.pop(SQUARED_LOSS.name)
    if settings.error and settings.error not in losses:
        raise build_unknown_name_error("error", settings.error, losses)
    return losses.get(settings.error or "")


def _apply_loss(dataset: Dataset, loss: Loss) -> Dataset:
    """Return `dataset` under the regression `loss`. Raise InputError if that does not suit it."""
    schema = dataset.schema
    if schema.task != "regression":
        option = "--quantile" if loss.tilt else "--error"
        raise InputError(f"{option} is for a regression, and this is a {schema.task}.")
    dataset = replace(dataset, schema=replace(schema, loss_name=loss.name))
    if not dataset.schema.has_log_link:
        return dataset
    if any(target.is_log_scaled for target in schema.targets):
        raise InputError("--error poisson has a log link, so its target takes no --log.")
    return fit_count_targets(dataset)


def _balance_classes(dataset: Dataset) -> Schema:
    """Return the schema of `dataset` with equal class weights. Raise InputError without classes."""
    schema = dataset.schema
    if not schema.classes:
        raise InputError(f"--class-weight is for classes, and this is a {schema.task}.")
    class_totals = dataset.compute_class_totals(dataset.train_indices)
    mean_total = class_totals.sum() / np.count_nonzero(class_totals)
    class_weights = np.where(class_totals > 0, mean_total / class_totals.clip(1e-9), 1.0)
    return replace(schema, class_weights=tuple(class_weights.tolist()))


def load_run_dataset(
    data: Any, y: Any, sample_weight: Any, settings: Settings, has_foreign_model: bool = False
) -> tuple[Dataset, Settings]:
    """Return the dataset for `data`, `y` and `sample_weight`, and `settings` with `family` set."""
    # An unused logarithmic input adds no synapses to a sparse network, but enlarges a dense one.
    add_log_inputs = settings.genome == "synapses" and not has_foreign_model
    if settings.task == "anomaly":
        # The distance is the teacher, and the test rows must stay unseen for the threshold.
        rate = settings.false_positive_rate or DEFAULT_FALSE_POSITIVE_RATE
        updates = {"false_positive_rate": rate, "teacher": False, "refit": False}
        settings = settings.model_copy(update=updates)
    loss = _select_regression_loss(settings)
    if loss and not loss.is_symmetric:  # Counts of only 0 and 1 are no classes.
        settings = settings.model_copy(update={"task": settings.task or "regression"})
    dataset = load_dataset(
        data, y, sample_weight, settings, FAMILIES.get(str(settings.family)), add_log_inputs
    )
    if loss:
        dataset = _apply_loss(dataset, loss)
    if settings.class_weight:
        dataset = replace(dataset, schema=_balance_classes(dataset))
    if dataset.schema.has_log_link and "tolerance" not in settings.model_fields_set:
        settings = settings.model_copy(update={"tolerance": _POISSON_TOLERANCE})
    dataset = enable_extrapolation(dataset)
    default_families = (
        name for name, family in FAMILIES.items() if family.is_default_for(dataset.schema)
    )
    return dataset, settings.model_copy(
        update={"family": settings.family or next(default_families)}
    )


def count_search_folds(settings: Settings) -> int:
    """Return the number of folds on which the whole search is repeated, which may be 0."""
    is_feedforward = isinstance(FAMILIES[str(settings.family)], FeedforwardFamily)
    return settings.folds if is_feedforward and settings.folds and settings.folds > 1 else 0


def create_initial_state(settings: Settings, dataset: Dataset) -> State:
    reference_point = {
        name: 2.0 * objective.compute_worst_score(settings, dataset)
        for name, objective in get_applicable_objectives(dataset.schema).items()
    }
    return State(
        reference_point=reference_point,
        row_sensitivity=compute_row_sensitivity(dataset),
        max_grown_synapses=settings.max_grown_synapses,
        user_error_name=find_user_error_name(settings),
    )


def create_run(
    data: Any, y: Any, sample_weight: Any, settings: Settings, keras_model: Any, hooks: Hooks
) -> tuple[Plan, RunState]:
    """Load the data, resolve `settings`, and return the plan and initial state of a new run.

    `keras_model` is an in-memory model to warm-start from instead of `settings.start`, or None.
    """
    start_path = Path(settings.start).expanduser() if settings.start else None
    starts_from_model = keras_model is not None or (
        start_path is not None and not start_path.is_dir()
    )
    if starts_from_model:
        # The model's training rows are unknown, so there is no holdout set unless it is requested.
        updates = {"holdout": settings.holdout or 0.0, "start": settings.start or "a Keras model"}
        settings = settings.model_copy(update=updates)
    embedded_network = (
        read_embedded_network(start_path) if start_path and starts_from_model else None
    )
    has_foreign_model = starts_from_model and not embedded_network
    dataset, settings = load_run_dataset(data, y, sample_weight, settings, has_foreign_model)
    family = FAMILIES[str(settings.family)]
    applicable_objectives = get_applicable_objectives(dataset.schema)
    for name in settings.objectives:
        if name not in (*applicable_objectives, *hooks.objectives):
            raise build_unknown_name_error("objective", name, applicable_objectives)
    if settings.code and "code_size" not in applicable_objectives:
        raise InputError("--code is for --family autoencoder.")
    initial_networks: tuple[Any, ...] = ()
    if starts_from_model and family.supports_warm_start:
        if embedded_network:
            network, old_schema = embedded_network
            check_same_columns(old_schema, dataset.schema, f"The network in {start_path}")
            initial_networks = transfer_networks((network,), old_schema, dataset)
        else:
            initial_networks = (convert_keras_model(start_path or keras_model, dataset.schema),)
        if not settings.holdout:
            note = (
                "No rows are held out: the model may have been trained on any of them. "
                "If it was trained on other rows, pass --holdout."
            )
            dataset = replace(dataset, notes=(*dataset.notes, note))
    elif start_path and family.supports_warm_start:
        dataset, settings, initial_networks = load_warm_start_run(start_path, dataset, settings)
    dataset = assign_positive_class(dataset, settings)
    schema = apply_constraints(dataset.schema, settings)
    prefers_speed = "instructions" in settings.objectives and "flash" not in settings.objectives
    schema = replace(schema, integer_objective="instructions" if prefers_speed else "flash")
    dataset = replace(dataset, schema=schema, notes=(*dataset.notes, *describe_constraints(schema)))
    settings = family.resolve_settings(
        settings, dataset, initial_networks, bool(hooks.keras_callbacks)
    )
    # A checkpoint never stores the scheduler address. Each execution specifies its own cluster.
    settings = settings.model_copy(update={"dask": None})
    if count_search_folds(settings):
        if initial_networks:
            raise InputError("--start has seen the rows of every fold, so it takes no --folds.")
        for _ in iter_fold_datasets(dataset, count_search_folds(settings), settings.split_seed):
            pass  # This raises any InputError before the search instead of after it.
    run_state = RunState(
        settings,
        create_initial_state(settings, dataset),
        *hooks.function_names,
        initial_networks=initial_networks[: settings.population],
    )
    return Plan.from_settings(dataset, settings, hooks, settings.jobs), run_state
