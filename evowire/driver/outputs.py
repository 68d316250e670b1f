"""The output files of a run: front.csv, history.csv, folds.csv, pareto.png and model.keras."""

import csv
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from evowire.evaluation.cross_validation import summarize_folds
from evowire.files import escape_csv_formula, replace_atomically
from evowire.runs.run import Run
from evowire.search.state import HISTORY_COLUMNS, State
from evowire.storage.run_directory import PLOT_NAMES


def _write_csv(path: Path, header: Iterable[str], rows: Iterable[Sequence[Any]]) -> None:
    with (
        replace_atomically(path) as temporary_path,
        temporary_path.open("w", newline="", encoding="utf-8") as file,
    ):
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(map(escape_csv_formula, header))
        for row in rows:
            writer.writerow(map(escape_csv_formula, row))


def write_history(state: State, output_directory: Path) -> None:
    _write_csv(output_directory / "history.csv", HISTORY_COLUMNS, state.history)


def write_outputs(run: Run, output_directory: Path, include_model: bool = False) -> None:
    """Write front.csv, pareto.png, any folds.csv and, if `include_model`, model.keras.

    An existing model.keras is deleted first if `include_model` is set or `run` is unfinished. Other
    plots and the report are rebuilt if they exist, because they show an earlier front.
    """
    if include_model or not run.is_finished:
        (output_directory / "model.keras").unlink(missing_ok=True)
    rows = [model.front_row for model in run.models]
    _write_csv(output_directory / "front.csv", rows[0], [list(row.values()) for row in rows])
    if fold_rows := summarize_folds(run.results.fold_errors):
        fold_values = [list(row.values()) for row in fold_rows]
        _write_csv(output_directory / "folds.csv", fold_rows[0], fold_values)
    elif run.settings.folds:  # An interrupted extension has no cross-validation of its own.
        (output_directory / "folds.csv").unlink(missing_ok=True)
    stale_names = [name for name in PLOT_NAMES if (output_directory / f"{name}.png").exists()]
    run.plot(output_directory, names=list(dict.fromkeys(["pareto", *stale_names])))
    if include_model:
        run.pick().write_export("keras", output_directory / "model.keras")
    if (output_directory / "report.html").exists():
        run.report(output_directory / "report.html")
