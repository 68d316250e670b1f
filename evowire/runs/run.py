"""`Run`: the front of a search, with model selection, prediction, plots and the report."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from evowire.data.dataset import Dataset
from evowire.data.schema import Schema
from evowire.data.schema_fields import ClassLabel
from evowire.errors import InputError
from evowire.evaluation.anomalies import THRESHOLD_METRIC
from evowire.evaluation.cross_validation import summarize_folds
from evowire.evaluation.formatting import build_result_warnings
from evowire.evaluation.positive_class import require_default_positive_class
from evowire.evaluation.results import (
    RunResults,
    compute_results,
    fill_missing_metrics,
)
from evowire.integer.costs import COST_NAMES
from evowire.plots.summary import RunSummary
from evowire.runs.model import Model
from evowire.runs.picks import (
    fill_integer_costs,
    find_best_within_limits,
    find_smallest_within_error,
)
from evowire.search.progress import describe_convergence
from evowire.search.state import HISTORY_COLUMNS, State, compute_size_error_front
from evowire.settings import Settings, parse_settings
from evowire.storage.fit_cache import load_or_fit
from evowire.storage.run_directory import PLOT_NAMES, RunDirectory, check_replaceable
from evowire.storage.run_state import RunState

if TYPE_CHECKING:
    import pandas as pd

    from evowire.evaluation.intervals import UncertaintyEstimator


class Run:
    """A search's front of models, settings and history, returned by `evolve`, `resume` and `load`.

    In every method, `**pick` takes the keyword arguments of `pick`, which select one model.
    """

    def __init__(
        self,
        run_state: RunState,
        schema: Schema,
        source_name: str,
        path: Path | None,
        dataset: Dataset | None = None,
    ) -> None:
        self.run_state = run_state
        self.schema = schema
        self.source_name = source_name
        self.path = path
        self._dataset = dataset
        self._uncertainty_estimators: dict[int, UncertaintyEstimator] = {}

    def __repr__(self) -> str:
        return (
            f"<evowire.Run on {self.source_name}: {len(self.state.front)} networks "
            f"after {self.state.generation} generations>"
        )

    def _repr_html_(self) -> str:
        from evowire.plots.style import render_notebook_html

        model_ids = [model.id for model in self.size_error_front]
        front = self.front[self.front["id"].isin(model_ids) | self.front["recommended"]]
        table = front.iloc[:, :6].to_html(index=False, float_format="{:.4g}".format)
        lines = [*self.cautions, self.outlook]
        return render_notebook_html(lines, partial(self.draw, "pareto")) + str(table)

    @property
    def settings(self) -> Settings:
        return self.run_state.settings

    @property
    def state(self) -> State:
        return self.run_state.search_state

    @property
    def is_finished(self) -> bool:
        """Return whether the final results exist: False for a running or interrupted search."""
        return self.run_state.results is not None

    @property
    def dataset(self) -> Dataset:
        if self._dataset is None:
            if self.path is None:
                raise InputError("This needs the run's dataset, which a pickled estimator omits.")
            self._dataset = RunDirectory(self.path).load_dataset()
        return self._dataset

    def _get_dataset_or_none(self) -> Dataset | None:
        return self.dataset if self.path else self._dataset

    @cached_property
    def results(self) -> RunResults:
        if self.run_state.results:
            return fill_missing_metrics(self.run_state.results, self.state, lambda: self.dataset)
        if not self.state.front:
            raise InputError(
                f"No generation has finished yet. Wait, or run: evowire resume {self.path}"
            )
        return compute_results(self.state, self.settings, self.dataset)

    @cached_property
    def models(self) -> list[Model]:
        """Return the front's models, sorted by synapses and then by test error."""
        results = self.results
        models = [
            Model(
                candidate,
                network,
                metrics,
                candidate.id == results.recommended_id,
                self._get_model_schema(metrics),
                self.source_name,
                self._get_dataset_or_none,
                self.settings,
            )
            for candidate, network, metrics in zip(
                self.state.front, results.final_networks, results.metrics, strict=True
            )
        ]
        recall, precision = self.settings.recall, self.settings.precision
        if recall or precision:
            models = [model.with_threshold(recall, precision) for model in models]
        return sorted(models, key=lambda model: (model.synapses, model.test_error, model.id))

    def _get_model_schema(self, metrics: Mapping[str, float]) -> Schema:
        """Return the run's schema, with the threshold in `metrics` if it detects anomalies."""
        if not self.schema.anomaly:
            return self.schema
        spec = replace(self.schema.anomaly, threshold=metrics[THRESHOLD_METRIC])
        return replace(self.schema, anomaly=spec)

    @cached_property
    def size_error_front(self) -> list[Model]:
        """Return the models that have a lower test error than every smaller model."""
        model_ids = {candidate.id for candidate in compute_size_error_front(self.state.front)}
        return [model for model in self.models if model.id in model_ids]

    @property
    def front(self) -> pd.DataFrame:
        """Return the contents of front.csv, with one row per model."""
        import pandas as pd

        table = pd.DataFrame([model.front_row for model in self.models])
        return table.astype({"holdout_error": float})

    @property
    def history(self) -> pd.DataFrame:
        """Return the contents of history.csv, with one row per generation."""
        import pandas as pd

        return pd.DataFrame(list(self.state.history), columns=list(HISTORY_COLUMNS))

    @property
    def folds(self) -> pd.DataFrame:
        """Return the contents of folds.csv: the cross-validated errors, if there are any."""
        import pandas as pd

        return pd.DataFrame(summarize_folds(self.results.fold_errors))

    @property
    def cautions(self) -> list[str]:
        """Return warning messages: a baseline with a lower holdout error, or too few test rows."""
        return self._build_warnings(self.results.baseline_metrics)

    def _build_warnings(self, baseline_metrics: dict[str, dict[str, float]]) -> list[str]:
        small_sample_warning = self.results.small_sample_warning or ""
        return build_result_warnings(
            self.pick().holdout_error, baseline_metrics, small_sample_warning
        )

    @property
    def outlook(self) -> str:
        """Return a description of the search's convergence: whether a longer run would help."""
        if not self.is_finished:
            return "The run is not finished."
        if self.settings.is_retrained:
            return "This network was retrained without a search. test_error is cross-validated."
        return describe_convergence(self.state, self.settings)

    def pick(
        self,
        id: int | None = None,
        max_synapses: int | None = None,
        max_error: float | Mapping[str, float] | None = None,
        max_macs: int | None = None,
        max_code: int | None = None,
        max_flash: int | None = None,
        max_instructions: int | None = None,
        tolerance: float | None = None,
        recall: float | None = None,
        precision: float | None = None,
        positive: ClassLabel | None = None,
        max_ram: int | None = None,
    ) -> Model:
        """Return one model, by default the recommended one. Selection never uses holdout rows.

        Pass at most one of these three:

        - `id`: the model with this id.
        - `max_error`: the smallest model with at most this test error. A mapping gives a bound for
          each target, by name.
        - Any of `max_synapses`, `max_macs`, `max_code` (latent size), `max_flash`, `max_ram`,
          `max_instructions` and `tolerance`: the best model within the limits, or the smallest
          whose test error is within the relative `tolerance` of that model's. A tenth of
          `tolerance` times a constant prediction's error is allowed instead, if that is more.

        `recall` or `precision` sets a decision threshold for the class `positive`, which defaults
        to the run's positive class.
        """
        size_arguments = {
            "synapses": max_synapses,
            "macs": max_macs,
            "code_size": max_code,
            "flash": max_flash,
            "instructions": max_instructions,
            "ram": max_ram,
        }
        limits = {name: limit for name, limit in size_arguments.items() if limit is not None}
        has_limits = bool(limits) or tolerance is not None
        if [id is not None, has_limits, max_error is not None].count(True) > 1:
            raise InputError(
                "Pass only one of --id, --max-error and limits such as --max-synapses."
            )
        if max_code is not None and not self.schema.is_autoencoder:
            raise InputError("--max-code requires a run of --family autoencoder.")
        apply_class_options = partial(
            self._apply_class_options, recall=recall, precision=precision, positive=positive
        )
        models = self.models
        has_cost_limits = bool(limits.keys() & COST_NAMES)
        if has_cost_limits:  # A threshold adds to the costs.
            models = list(map(apply_class_options, models))
            self._fill_integer_costs(models, limits)
        if missing_names := limits.keys() - models[0].front_row.keys():
            raise InputError(
                f"This run's networks have no integer form, and so no {min(missing_names)}."
            )
        if max_error is not None:
            model_id = find_smallest_within_error(self.models, max_error)
        elif has_limits:
            parse_settings({"tolerance": tolerance})
            model_id = find_best_within_limits(models, self.state, limits, tolerance)
        else:
            model_id = self.results.recommended_id if id is None else id
        for model in models:
            if model.id == model_id:
                return model if has_cost_limits else apply_class_options(model)
        raise InputError(f"No network on the front has the id {model_id}; evowire show lists them.")

    def _fill_integer_costs(self, models: Sequence[Model], limits: dict[str, int]) -> None:
        if "flash" in models[0].measures and (dataset := self._get_dataset_or_none()):
            fill_integer_costs(models, dataset, limits)

    def _apply_class_options(
        self,
        model: Model,
        recall: float | None,
        precision: float | None,
        positive: ClassLabel | None,
    ) -> Model:
        """Return `model` with the class `positive` and a threshold for `recall` or `precision`.

        Arguments that are None default to the run's settings; passing `recall` or `precision`
        overrides both of those settings.
        """
        if recall is None and precision is None:
            if positive is None:
                return model
            recall, precision = self.settings.recall, self.settings.precision
        parse_settings({"recall": recall, "precision": precision})
        if positive is not None:
            model = model.with_positive_class(positive)
        elif self.settings.positive is None and self.schema.positive_class is not None:
            require_default_positive_class(self.dataset)
        if recall or precision:
            return model.with_threshold(recall, precision)
        return model

    def predict(self, data: Any, **pick: Any) -> Any:
        return self.pick(**pick).predict(data)

    def predict_proba(self, data: Any, **pick: Any) -> np.ndarray:
        return self.pick(**pick).predict_proba(data)

    def sample(self, rows: int, seed: int = 0, **pick: Any) -> pd.DataFrame:
        return self.pick(**pick).sample(rows, seed)

    def predict_table(
        self,
        data: Any,
        interval: float | None = None,
        layout: dict[str, Any] | None = None,
        **pick: Any,
    ) -> pd.DataFrame:
        """Return the table that `evowire predict` writes for `data`, with any probabilities.

        `interval` is a coverage level, such as 0.9, for prediction intervals or prediction sets.
        `layout` holds keyword arguments for `Model.read`.
        """
        from evowire.runs.predictions import build_prediction_table

        model = self.pick(**pick)
        get_uncertainty = partial(self.get_uncertainty_estimator, id=model.id)
        return build_prediction_table(model, get_uncertainty, data, interval, layout or {})

    def get_uncertainty_estimator(self, **pick: Any) -> UncertaintyEstimator:
        """Return the cached estimator for `self.pick(**pick)`, which trains on first use."""
        from evowire.evaluation.intervals import UncertaintyEstimator

        model = self.pick(**pick)
        if model.id not in self._uncertainty_estimators:
            cached_fit = partial(load_or_fit, self.path, f"intervals-{model.id}")
            self._uncertainty_estimators[model.id] = UncertaintyEstimator(
                model.network, self.dataset, self.settings.seed, self.settings.jobs, cached_fit
            )
        return self._uncertainty_estimators[model.id]

    def export(
        self, format: str, path: str | Path, prefix: str = "evowire", **pick: Any
    ) -> list[Path]:
        return self.pick(**pick).export(format, path, prefix)

    def plot(
        self,
        output_directory: str | Path | None = None,
        names: Sequence[str] | None = None,
        **pick: Any,
    ) -> list[Path]:
        """Write the plots `names`, by default all, as PNG files and return their paths.

        `output_directory` defaults to the run directory.
        """
        from joblib import cpu_count

        from evowire.parallel.fork_pool import open_fork_pool
        from evowire.plots.style import open_figure_file

        def write_plot(path: Path) -> None:
            with open_figure_file(path) as ax:
                self.draw(path.stem, ax, **pick)

        directory = self._resolve_output_path(output_directory, "")
        paths = [directory / f"{name}.png" for name in names or PLOT_NAMES]
        self.pick(**pick)  # Cache the results before the workers are forked.
        with open_fork_pool(cpu_count(), use_thread_fallback=False) as parallel_map:
            parallel_map(write_plot, paths[::-1])
        return paths

    def draw(self, name: str, ax: Any = None, **pick: Any) -> Any:
        """Draw the plot `name` on the Matplotlib axes `ax`, or on new axes, and return the axes.

        A plot with several subplots replaces `ax` with them.
        """
        from evowire.runs.drawing import draw_plot  # Matplotlib is slow to import.

        model = self.pick(**pick)
        return draw_plot(name, model, self.build_summary(model), lambda: self.dataset, ax)

    def build_summary(self, selected_model: Model | None = None) -> RunSummary:
        """Return the data for plots. `selected_model` defaults to the recommended model."""
        return RunSummary(
            source_name=self.source_name,
            schema=self.schema,
            settings=self.settings,
            state=self.state,
            front_rows=[model.front_row for model in self.models],
            size_error_front_rows=[model.front_row for model in self.size_error_front],
            selected_row=(selected_model or self.pick()).front_row,
            baseline_metrics=_drop_empty_metrics(self.results.baseline_metrics),
        )

    def report(self, path: str | Path | None = None) -> Path:
        """Write the HTML report to `path`, by default in the run directory, and return its path."""
        from evowire.report.page import write_report
        from evowire.runs.report_content import collect_report_content

        report_path = self._resolve_output_path(path, "report.html")
        if report_path.name != "report.html" or self.source_name == report_path.name:
            check_replaceable(report_path, self.source_name)
        baseline_metrics = self._complete_baseline_metrics()
        self._fill_integer_costs(self.models, {})
        summary = replace(
            self.build_summary(), baseline_metrics=_drop_empty_metrics(baseline_metrics)
        )
        run_directory = None
        if self.path:  # The report's commands are relative to the report's directory.
            run_directory = os.path.relpath(self.path.resolve(), report_path.resolve().parent)
        networks, picks = collect_report_content(self.models, self.state, self.dataset)
        return write_report(
            summary,
            networks,
            picks,
            self.dataset,
            report_path,
            run_directory=run_directory,
            convergence=self.outlook,
            warnings=self._build_warnings(baseline_metrics),
            fold_rows=summarize_folds(self.results.fold_errors),
        )

    def _complete_baseline_metrics(self) -> dict[str, dict[str, float]]:
        """Return the holdout metrics by baseline name.

        If the results lack any, as in an unfinished run, read or write the run's fit cache.
        """
        from evowire.evaluation.baselines import BOOSTING_NAME
        from evowire.runs.cached_baselines import load_or_fit_baselines

        has_no_boosting = self.settings.is_retrained or self.schema.anomaly
        if has_no_boosting or BOOSTING_NAME in self.results.baseline_metrics:
            return self.results.baseline_metrics
        refit = self.settings.refit and self.is_finished
        return load_or_fit_baselines(self.path, self.dataset, refit)

    def copy_with_trimmed_dataset(self) -> Run:
        """Return a copy whose dataset has only the rows that prediction intervals need.

        These are the holdout rows and up to `MAX_ENSEMBLE_ROWS` train and test rows. If there are
        no holdout rows, or the dataset is not loaded, the copy has no dataset in memory.
        """
        from evowire.evaluation.intervals import MAX_ENSEMBLE_ROWS

        trimmed_dataset = None
        if self._dataset and len(self._dataset.holdout_indices):
            trimmed_dataset = self._dataset.trim_rows(MAX_ENSEMBLE_ROWS)
        copy = Run(self.run_state, self.schema, self.source_name, self.path, trimmed_dataset)
        copy.models = self.models  # Their thresholds were set on the full dataset.
        return copy

    def _resolve_output_path(self, path: str | Path | None, default_name: str) -> Path:
        if path is not None:
            return Path(path)
        if self.path is None:
            raise InputError("This run has no directory, so pass an output path.")
        return self.path / default_name


def _drop_empty_metrics(
    baseline_metrics: dict[str, dict[str, float]],
) -> dict[str, dict[str, float]]:
    return {name: metrics for name, metrics in baseline_metrics.items() if metrics}


def load(path: str | Path) -> Run:
    """Return the `Run` saved in the directory `path`, whose search may still be running.

    Loading executes no code from the directory and writes no files.
    """
    directory = RunDirectory(Path(path))
    schema, source_name = directory.read_schema_and_source()
    return Run(directory.load_run_state(schema), schema, source_name, directory.path)
