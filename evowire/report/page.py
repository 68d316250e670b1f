"""Writes the HTML report. It embeds the run as JSON, which the scripts render as text."""

import json
import shlex
import shutil
import sys
from collections.abc import Mapping
from importlib.resources import files
from pathlib import Path
from typing import Any

from evowire.data.dataset import Dataset
from evowire.evaluation.formatting import (
    describe_constraints,
    describe_evaluation_rows,
    format_metrics,
)
from evowire.export import FORMATS, get_supported_formats
from evowire.files import replace_atomically
from evowire.integer.costs import COST_NAMES
from evowire.plots.summary import RunSummary
from evowire.report.networks import MAX_NAME_LENGTH, NetworkSerializer, ReportedNetwork
from evowire.search.progress import compute_progress_curves

# The columns of front.csv that the page can plot and limit, as `Run.pick` does.
SIZE_NAMES = ("synapses", "macs", *COST_NAMES, "code_size")
_SCRIPT_NAMES = ("charts.js", "state.js", "front.js", "predictions.js", "wiring.js", "page.js")
_MAX_COLUMNS = 2000
_MAX_LABEL_LENGTH = 40

# The (limit, id) pairs at which the pick changes, ascending.
PicksBySizeName = Mapping[str, list[tuple[float, int]]]


def write_report(
    run: RunSummary,
    networks: Mapping[int, ReportedNetwork],
    picks: PicksBySizeName,
    dataset: Dataset,
    path: Path,
    *,
    run_directory: str | None,
    convergence: str,
    warnings: list[str],
    fold_rows: list[dict[str, Any]],
) -> Path:
    """Write the HTML report of `run` and its `networks`, by id, atomically. Return `path`.

    `run_directory` is the path used in the report's shell commands, relative to `path.parent`, or
    None for an unsaved run. `convergence` and `warnings` are texts to display. `fold_rows` are the
    rows of folds.csv.
    """
    picked_ids = {model_id for steps in picks.values() for _, model_id in steps}
    formats = get_supported_formats(networks[run.selected_row["id"]].final_network, run.schema)
    content = _serialize_run(run, dataset) | {
        "formats": {name: FORMATS[name][1] for name in formats},
        "picks": picks,
        "directory": run_directory and shlex.quote(run_directory),
        "executable": _format_executable(),
        "convergence": convergence,
        "warnings": warnings,
        "folds": fold_rows,
    }
    content |= NetworkSerializer(run, networks, dataset).serialize_front(picked_ids)
    content_json = json.dumps(content, separators=(",", ":")).replace("<", "\\u003c")
    script = f"const run = {content_json};\n" + "".join(map(_read_asset, _SCRIPT_NAMES))
    page = _read_asset("page.html").replace("/*STYLE*/", _read_asset("page.css"))
    with replace_atomically(path) as temporary_path:
        temporary_path.write_text(page.replace("/*SCRIPT*/", script), "utf-8")
    return path


def _read_asset(name: str) -> str:
    return files("evowire.report").joinpath(name).read_text("utf-8")


def _format_executable() -> str:
    """Return "evowire" if it is on PATH, else the shell command `<sys.executable> -m evowire`."""
    return "evowire" if shutil.which("evowire") else shlex.join([sys.executable, "-m", "evowire"])


def _serialize_run(run: RunSummary, dataset: Dataset) -> dict[str, Any]:
    schema = run.schema
    state = run.state
    excluded_settings = set() if run.settings.genome == "layers" else {"layers"}
    settings = run.settings.model_dump(mode="json", exclude=excluded_settings, exclude_none=True)
    columns = []
    for column in schema.columns[:_MAX_COLUMNS]:
        summary = "; ".join(filter(None, [column.value_summary[:MAX_NAME_LENGTH], column.note]))
        columns.append([column.name[:MAX_NAME_LENGTH], column.kind, summary])
    return {
        "source": run.source_name,
        "task": schema.task,
        "target": schema.output_description,
        "errorName": schema.error_name,
        "constraints": " ".join(describe_constraints(schema)),
        "isRetrained": run.settings.is_retrained,
        "classes": [str(label)[:_MAX_LABEL_LENGTH] for label in schema.classes],
        "evaluationRows": describe_evaluation_rows(dataset),
        "generations": state.generation,
        "evaluations": state.evaluations,
        "seconds": state.seconds,
        "settings": {name: value for name, value in settings.items() if value != []},
        "rowCounts": {split: len(indices) for split, indices in dataset.split_indices.items()},
        "notes": [
            *dataset.notes,
            *_describe_class_counts(dataset),
            *_describe_positive_class(dataset),
        ],
        "columns": columns,
        "baselines": [
            {
                "name": name,
                "error": metrics.get("holdout_error"),
                "metrics": format_metrics(metrics),
            }
            for name, metrics in run.baseline_metrics.items()
        ],
        "progress": list(compute_progress_curves(state, run.settings).items()),
    }


def _describe_positive_class(dataset: Dataset) -> list[str]:
    schema = dataset.schema
    if len(schema.classes) != 2:
        return []
    label = str(schema.classes[dataset.get_positive_class(schema)])[:MAX_NAME_LENGTH]
    return [f"The positive class is {label}."]


def _describe_class_counts(dataset: Dataset) -> list[str]:
    labels = [str(label)[:_MAX_LABEL_LENGTH] for label in dataset.schema.classes]
    sentences = []
    for split, counts in dataset.count_classes().items():
        if counts.any():
            entries = [f"{label}: {count:,}" for label, count in zip(labels, counts, strict=True)]
            sentences.append(f"The {split} rows by class: {', '.join(entries)}.")
    return sentences
