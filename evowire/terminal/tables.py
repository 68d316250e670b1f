"""Text output for fronts, networks and columns. User-supplied text is never parsed as markup."""

import re
import shlex
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from rich.console import Console
from rich.table import Table

from evowire.data.dataset import Dataset
from evowire.data.schema_fields import Target
from evowire.evaluation.cross_validation import summarize_folds
from evowire.evaluation.formatting import (
    describe_constraints,
    describe_evaluation_rows,
    describe_retraining,
    format_metrics,
    format_number,
)
from evowire.evaluation.model_selection import SELECTION_SCORE
from evowire.families import FAMILIES
from evowire.runs.model import Model
from evowire.runs.picks import fill_integer_costs
from evowire.runs.run import Run

if TYPE_CHECKING:
    import pandas as pd

# Each of these limits keeps its output within one screen.
_MAX_SUMMARY_ROWS = 12
_MAX_LISTED_COLUMNS = 40
_MAX_EQUATION_SYNAPSES = 120
_MAX_LISTED_CLASSES = 8


def create_console(stderr: bool = False) -> Console:
    console = Console(stderr=stderr, markup=False, highlight=False, emoji=False, soft_wrap=True)
    if not console.is_terminal:
        console.width = 200  # Redirected output must not have truncated table cells.
    return console


def sanitize_text(text: str) -> str:
    """Return `text` with each control character except newline replaced by "?"."""
    return re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]", "?", text)


def build_table(
    header: Sequence[str], rows: Sequence[Sequence[str]], justify: Any = "right"
) -> Table:
    table = Table(box=None, pad_edge=False)
    for name in header:
        table.add_column(sanitize_text(name), justify=justify if name else "left")
    for row in rows:
        table.add_row(*map(sanitize_text, row))
    return table


def select_log_spaced_indices(sizes: Sequence[float], count: int) -> list[int]:
    """Return up to `count` indices into the ascending `sizes`, evenly spaced on a log scale."""
    if len(sizes) <= count:
        return list(range(len(sizes)))
    log_targets = np.log(np.geomspace(sizes[0], sizes[-1], count))
    return sorted({int(np.abs(np.log(sizes) - target).argmin()) for target in log_targets})


def build_front_table(run: Run, models: Sequence[Model]) -> Table:
    column_names = ["id", "synapses", "train_error", "test_error", "holdout_error"]
    if SELECTION_SCORE in models[0].measures:
        column_names.insert(-1, SELECTION_SCORE)
    if "holdout_accuracy" in models[0].measures:
        column_names.append("holdout_accuracy")
    if run.schema.anomaly and "holdout_roc_auc" in models[0].measures:
        column_names.append("holdout_roc_auc")
    column_names.append(FAMILIES[str(run.settings.family)].secondary_size_metric)
    if "flash" in models[0].measures:
        column_names.append("flash")
    column_names = list(dict.fromkeys([*column_names, *run.settings.objectives]))
    rows = []
    for model in models:
        cells = [format_number(model.front_row[name]) for name in column_names]
        rows.append([*cells, "<- recommended" if model.recommended else ""])
    header = [name.replace("holdout_accuracy", "accuracy") for name in column_names]
    return build_table([*header, ""], rows)


def format_run_header(run: Run) -> str:
    state = run.state
    task = run.schema.task
    if not run.schema.anomaly:
        task += f" of {run.schema.output_description}"
    failure_text = f", {state.failures:,} failed" if state.failures else ""
    return sanitize_text(
        f"{run.source_name}: {task}; "
        f"errors are {run.schema.error_name}.\n"
        "test_error is the validation error, used for selection; holdout_error is the test error.\n"
        f"Generation {state.generation}: {state.evaluations:,} networks evaluated{failure_text}, "
        f"in {state.seconds:.0f} s on the {run.settings.engine} engine.\n{run.outlook}"
    )


def format_holdout_error(model: Model) -> str:
    metrics = model.measures
    if "previous_error" in metrics:
        return describe_retraining(metrics)
    if "holdout_error" not in metrics:
        return "No rows were held out, and test_error is optimistic: evaluate it on new data."
    text = f"holdout_error {format_number(metrics['holdout_error'])}"
    text += f" on {metrics['holdout_rows']:,} rows"
    if "holdout_low" in metrics:
        lower_bound = format_number(metrics["holdout_low"])
        upper_bound = format_number(metrics["holdout_high"])
        text += f" (95% confidence interval {lower_bound} to {upper_bound})"
    elif model.schema.loss.is_mean_based and not model.schema.anomaly:
        text += " (all of one group, so there is no confidence interval)"
    return text


def build_comparison_table(
    metrics_by_model: dict[str, dict[str, float]], max_rows: int | None = None
) -> Table | None:
    """Return a table with a column per model and a row per holdout metric of the first model.

    Models without metrics are omitted, and metrics after the first `max_rows` are replaced by a
    note. Return None if there are no holdout metrics.
    """
    columns = {
        name: format_metrics(metrics) for name, metrics in metrics_by_model.items() if metrics
    }
    rows = []
    for label in next(iter(columns.values()), ()):
        row = [label]
        for column in columns.values():
            text, _ = column.get(label, ("-", ""))
            row.append(text)
        rows.append(row)
    if max_rows is not None and len(rows) > max_rows:
        rows = [*rows[:max_rows], ["(show --id ID lists all)"]]
    return build_table(["", *columns], rows) if rows else None


def format_integer_cost(metrics: dict[str, float]) -> str:
    ram_text = f", with {metrics['ram']:,} bytes of RAM" if "ram" in metrics else ""
    return (
        f"as integer C on a Cortex-M0+: about {metrics['flash']:,} bytes of flash and "
        f"{metrics['instructions']:,} instructions{ram_text}"
    )


def format_fixed_point_lines(model: Model) -> list[str]:
    """Return lines with the fixed-point model's flash size, instruction count and holdout metrics.

    Each metric is followed by its value for the floating-point `model`.
    """
    metrics = model.compute_fixed_point_metrics()
    lines = [f"Network {model.id} {format_integer_cost(metrics)}."]
    float_metrics = format_metrics(model.measures)
    for label, (integer_text, _) in list(format_metrics(metrics).items())[:_MAX_SUMMARY_ROWS]:
        float_text, _ = float_metrics[label]
        lines.append(sanitize_text(f"  {label} {integer_text} in integers, {float_text} in floats"))
    return lines


def describe_model(run: Run, model: Model) -> str:
    title = "Recommended: network" if model.recommended else "Network"
    if run.settings.is_retrained:
        title = "Retrained: network"
    lines = [f"{title} {model.id}, with {model.synapses} synapses"]
    if model.network.is_law:
        lines.append(f"the law {model.equations()}")
    elif not model.network.list_layers():
        separator = "; " if run.schema.has_window_features else ", "
        names = model.input_names
        if len(names) > _MAX_LISTED_COLUMNS:
            names[_MAX_SUMMARY_ROWS:] = [f"and {len(names) - _MAX_SUMMARY_ROWS} more"]
        lines.append(f"uses {separator.join(names) or 'no column'}")
    lines.append(
        f"train_error {format_number(model.train_error)}, "
        f"test_error {format_number(model.test_error)}"
    )
    lines.append(format_holdout_error(model))
    if np.isfinite(model.measures.get("flash", np.nan)):
        if model.schema.threshold:  # The stored costs omit it.
            fill_integer_costs([model], run.dataset, {})
        lines.append(format_integer_cost(model.measures))
    lines += describe_constraints(run.schema)
    if model.schema.positive_class is not None:
        lines.append(f"the positive class is {run.schema.classes[model.schema.positive_class]!r}")
    if model.schema.anomaly:
        lines.append(f"is_anomaly if anomaly_score exceeds {format_number(model.threshold)}")
    if model.schema.threshold:
        class_code, threshold = model.schema.threshold
        lines.append(
            f"predicts {run.schema.classes[class_code]!r} if its probability exceeds "
            f"{format_number(threshold)}; the baselines predict the most probable class"
        )
    return sanitize_text("\n  ".join(lines))


def _show_model_metrics(run: Run, model: Model, console: Console, max_rows: int | None) -> None:
    baselines = {name: dict(metrics) for name, metrics in run.results.baseline_metrics.items()}
    if model.schema.positive_class != run.schema.positive_class:
        # The baselines' average precision refers to the run's positive class.
        for metrics in baselines.values():
            metrics.pop("holdout_average_precision", None)
    console.print(describe_model(run, model), "", sep="\n")
    table = build_comparison_table({"network": model.measures} | baselines, max_rows)
    if table is not None:
        console.print(table)


def _show_cross_validation(run: Run, console: Console) -> None:
    if fold_rows := summarize_folds(run.results.fold_errors):
        rows = [
            [row["max_synapses"], format_number(row["mean"]), format_number(row["std"])]
            for row in fold_rows
        ]
        console.print(
            f"\nThe whole search, cross-validated on {run.settings.folds} folds:",
            build_table(["max synapses", "mean error", "standard deviation"], rows),
        )


def _show_warnings(run: Run, console: Console) -> None:
    for message in run.cautions:
        console.print(sanitize_text(f"Warning: {message}"))


def show_front(run: Run) -> None:
    """Print every network of the front, and the metrics of the recommended one."""
    console = create_console()
    _show_warnings(run, console)
    console.print(format_run_header(run))
    console.print("", build_front_table(run, run.models), "", sep="\n")
    _show_model_metrics(run, run.pick(), console, _MAX_SUMMARY_ROWS)
    _show_cross_validation(run, console)


def show_network(run: Run, model: Model) -> None:
    """Print the metrics, structure, equations, feature effects and confusion matrix of `model`."""
    console = create_console()
    rows_label = describe_evaluation_rows(run.dataset)
    if model.recommended:
        _show_warnings(run, console)
    _show_model_metrics(run, model, console, None)
    console.print("", model.network.summary(), sep="\n")
    has_equations = run.schema.has_flat_inputs and not model.network.is_law  # A law is shown above.
    if has_equations and model.synapses <= _MAX_EQUATION_SYNAPSES:
        console.print("", sanitize_text(model.equations()), sep="\n")
    if effects := model.compute_feature_effects()[:_MAX_LISTED_COLUMNS]:
        rows = [
            [effect.name, format_number(effect.importance), effect.describe_trend(run.schema)]
            for effect in effects
        ]
        table = build_table(["input", "permutation importance", "partial dependence"], rows, "left")
        console.print(f"\nFeature importance on the {rows_label}:", table)
    if class_names := [str(label) for label in run.schema.classes]:
        rows = [
            [name, *map(str, counts)]
            for name, counts in zip(class_names, model.confusion(), strict=True)
        ]
        console.print(
            f"\nConfusion matrix (rows: actual, columns: predicted) on the {rows_label}:",
            build_table(["", *class_names], rows),
        )


def format_command(subcommand: str, run: Run) -> str:
    """Return the shell command `evowire <subcommand> <run.path>`.

    If evowire is not on PATH, as under `make`, use the path of the script next to `sys.executable`.
    """
    executable = Path(sys.executable).with_name("evowire")
    if shutil.which("evowire") or not executable.exists():
        executable = Path("evowire")
    elif executable.is_relative_to(Path.cwd()):
        executable = executable.relative_to(Path.cwd())
    return shlex.join([str(executable), subcommand, str(run.path)])


def show_final_summary(run: Run) -> None:
    """Print a log-spaced subset of the front, the recommended network and follow-up commands."""
    console = create_console()
    front = run.size_error_front
    indices = select_log_spaced_indices([model.synapses for model in front], _MAX_SUMMARY_ROWS)
    shown_models = {run.pick(), *(front[index] for index in indices)}
    models = [model for model in run.models if model in shown_models]
    if run.schema.is_autoencoder:
        best_by_code_size = {
            run.pick(max_code=model.front_row["code_size"]) for model in run.models
        }
        selected_models = {*models, *best_by_code_size}
        models = [model for model in run.models if model in selected_models]
    _show_warnings(run, console)
    console.print(format_run_header(run))
    console.print(
        f"\n{len(models)} of the {len(run.models)} networks on the Pareto front:",
        build_front_table(run, models),
    )
    console.print()
    _show_model_metrics(run, run.pick(), console, _MAX_SUMMARY_ROWS)
    _show_cross_validation(run, console)
    if run.path:
        console.print(f"\nSaved in {run.path}. Next:", *_list_next_commands(run), sep="\n  ")


def show_median_fronts(table: pd.DataFrame) -> None:
    """Print log-spaced rows of each front in `table`, which is a result of `tabulate_fronts`."""
    console = create_console()
    column_names = ["max_synapses", "median", "lower_quartile", "upper_quartile"]
    for (name, run_count, error_name), front in table.groupby(["name", "runs", "error"]):
        indices = select_log_spaced_indices(front["max_synapses"].tolist(), _MAX_SUMMARY_ROWS)
        rows = front[column_names].iloc[indices].astype(object).map(format_number).to_numpy()
        console.print(
            sanitize_text(f"{name}: {error_name} over {run_count} seed{'s' * (run_count > 1)}"),
            build_table(column_names, rows.tolist()),
            "",
            sep="\n",
        )


def show_retrained_network(run: Run) -> None:
    console = create_console()
    console.print(sanitize_text(f"{run.source_name}: errors are {run.schema.error_name}."))
    console.print(describe_model(run, run.pick()))
    console.print(f"\nSaved in {run.path}. Next:", *_list_next_commands(run)[:-1], sep="\n  ")


def _list_next_commands(run: Run) -> list[str]:
    schema = run.schema
    if schema.is_generator:
        inference_command = format_command("sample", run)
    else:
        data_file = "NEW.csv" if schema.layout.is_read_from_table else "NEW.npz"
        inference_command = f"{format_command('predict', run)} {data_file}"
    export_arguments = "c --out model.c" if schema.has_flat_inputs else "keras --out model.keras"
    return [
        f"{format_command('show', run)} --id {run.pick().id}",
        format_command("plot", run),
        inference_command,
        f"{format_command('export', run)} --format {export_arguments}",
        f"{format_command('resume', run)} --generations {2 * run.state.generation}",
    ]


def _describe_target(target: Target) -> str:
    if not target.classes:
        return "number, on a log scale" if target.is_log_scaled else "number"
    labels = [str(label) for label in target.classes[:_MAX_LISTED_CLASSES]]
    if len(target.classes) > _MAX_LISTED_CLASSES:
        labels.append("...")
    return f"{len(target.classes)} classes: {', '.join(labels)}"


def show_columns(dataset: Dataset, console: Console) -> None:
    """Print each column's type, the task, the row and class counts per split, and `dataset.notes`.

    With more than `_MAX_LISTED_COLUMNS` columns, the numeric ones are summarized in one row.
    """
    schema = dataset.schema
    listed_columns = list(schema.columns)
    if len(listed_columns) > _MAX_LISTED_COLUMNS:
        listed_columns = [column for column in listed_columns if column.kind != "number"]
    rows = [
        [column.name, column.kind, "; ".join(filter(None, [column.value_summary, column.note]))]
        for column in listed_columns
    ]
    if omitted_count := len(schema.columns) - len(listed_columns):
        rows.append([f"{omitted_count:,} more columns", "number", ""])
    if schema.has_targets and not schema.anomaly:
        rows += [[target.name, "target", _describe_target(target)] for target in schema.targets]
    console.print(build_table(["column", "read as", ""], rows, "left"))
    console.print(
        f"\nTask: {schema.task}. Rows: {len(dataset.train_indices):,} train, "
        f"{len(dataset.test_indices):,} test, {len(dataset.holdout_indices):,} holdout."
    )
    if counts_by_split := dataset.count_classes():
        rows = []
        for code, label in enumerate(schema.classes):
            cells = [f"{counts[code]:,}" for counts in counts_by_split.values()]
            rows.append([str(label), *cells])
        console.print(build_table(["class", *counts_by_split], rows))
    for note in dataset.notes:
        console.print(sanitize_text(note))
