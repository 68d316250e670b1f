"""Loading user data as a training dataset, or as rows for a trained network to predict."""

import os
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, Protocol

import numpy as np
import pyarrow

from evowire.data import splits
from evowire.data.anomaly_loading import prepare_anomaly_detection
from evowire.data.dataset import Dataset
from evowire.data.layouts import LayoutName, SegmentLayout, TensorLayout
from evowire.data.problems import PROBLEMS
from evowire.data.schema import Goal, Schema
from evowire.data.signal_inputs import add_window_features, resample_sequences
from evowire.data.tables.directories import apply_path_labels, list_recordings, read_recordings
from evowire.data.tables.examples import read_raw_examples
from evowire.data.tables.files import read_table, reject_text_options
from evowire.data.tables.frames import Table, append_targets
from evowire.data.tables.positions import resolve_positions
from evowire.data.tables.prediction_rows import read_prediction_table
from evowire.data.tables.preparation import Splitter, exclude_time_columns, prepare_table
from evowire.data.tables.segments import prepare_segments
from evowire.data.tables.table_profile import TableProfile
from evowire.data.tables.targets import ParsedTargets
from evowire.data.tables.weights import extract_weights
from evowire.data.tables.windows import prepare_windows
from evowire.data.tensors import preparation
from evowire.data.tensors.array_dataset import ArrayDataset
from evowire.data.tensors.arrays import load_array_dataset
from evowire.data.unsupervised import build_unsupervised_dataset
from evowire.errors import InputError
from evowire.settings import Settings


class FamilyRequirements(Protocol):
    """The attributes of a network family that determine which data it accepts."""

    name: ClassVar[str]
    layouts: ClassVar[tuple[LayoutName, ...]]
    input_description: ClassVar[str]
    goal: ClassVar[Goal]
    uses_window_features: ClassVar[bool]


def load_dataset(
    data: Any,
    y: Any,
    sample_weight: Any,
    settings: Settings,
    family: FamilyRequirements | None = None,
    offer_log: bool = True,
) -> Dataset:
    """Parse and split `data` and the optional targets `y`, and fit their schema.

    If `family` is None, the layout and goal are inferred from the data. With `offer_log`, each
    skewed or positive column gets an additional logarithmic input.
    """
    source_name = get_source_name(data)
    layouts = family.layouts if family else ()
    is_problem = isinstance(data, str) and data in PROBLEMS
    recording_names = [] if is_problem else list_recordings(data)
    is_windowed = bool(settings.window or settings.segment or recording_names)
    is_2d_sequence = "sequence" in layouts and "table" not in layouts and not is_windowed
    arrays = None
    if not (is_problem or recording_names):
        arrays = load_array_dataset(data, is_2d_sequence=is_2d_sequence)
    if arrays or is_problem:
        reject_text_options(source_name, settings.separator, settings.skip_rows)
    layout: LayoutName = "table"
    goal: Goal = family.goal if family else "targets"
    detects_anomalies = settings.task == "anomaly"
    if arrays:
        if y is not None:
            arrays = replace(arrays, y=_validate_targets(y, arrays))
            y = None
        prefers_sequence = "sequence" in layouts and "image" not in layouts
        layout = preparation.infer_layout(arrays, prefers_sequence, is_2d_sequence)
        if detects_anomalies and layout != "table":
            raise InputError(
                f"--task anomaly takes tables and recordings, and {source_name} contains {layout}s."
            )
        needs_targets = goal == "targets" and not detects_anomalies
        if arrays.unused_array_names and arrays.y is None and needs_targets:
            raise InputError(
                f"{source_name} has no array y, but has {', '.join(arrays.unused_array_names)}. "
                "Name the targets y, or use --family autoencoder."
            )
        can_flatten = layout != "graph" and not arrays.file_names
        if layouts == ("table",) and goal == "targets" and can_flatten:
            layout = "table"
        elif not family and layout in ("image", "sequence") and arrays.y is None:
            goal = "reconstruction"
    if is_windowed:
        if layout != "table":
            raise InputError(
                f"--window and --segment are for tables, and {source_name} contains {layout}s."
            )
        layout = "window" if settings.window else "sequence"
    has_targets = goal == "targets"
    if family:
        uses_window_features = family.uses_window_features
    else:
        uses_window_features = has_targets and layout in ("sequence", "window")
    if is_windowed and not has_targets:
        raise InputError("--window, --segment and a directory of recordings need a target.")
    if family and layout not in layouts:
        description = "is a table" if layout == "table" else f"contains {layout}s"
        raise InputError(
            f"The {family.name} family takes {family.input_description}, but {source_name} "
            f"{description}."
        )
    if not has_targets and (settings.target or settings.task or y is not None):
        family_name = family.name if family else "autoencoder"
        raise InputError(
            f"The {family_name} family has no target. To exclude a column, use --ignore."
        )
    if settings.folds and not has_targets:
        raise InputError("--folds is for data that has targets.")
    if (settings.folds or 1) > 1 and is_windowed and not uses_window_features:
        raise InputError("With --window or --segment, --folds needs the signal family.")
    if settings.weight and sample_weight is not None:
        raise InputError("Pass either sample_weight or the name of a weight column, not both.")
    if arrays and not is_windowed and layout not in ("table", "window"):
        if settings.weight:
            raise InputError(f"--weight is for tables, and {source_name} contains {layout}s.")
        settings = settings.model_copy(update={"folds": 1} if uses_window_features else {})
        dataset = preparation.prepare_tensors(
            arrays, layout, settings, source_name, sample_weight, has_targets
        )
    else:
        lacks_labels = detects_anomalies and arrays is not None and arrays.y is None
        table, settings, splitter = _load_table(
            arrays or data, y, settings, has_targets and not lacks_labels, recording_names
        )
        if settings.weight:
            sample_weight, settings = extract_weights(table, settings)
        if detects_anomalies:
            return prepare_anomaly_detection(
                table, settings, source_name, sample_weight, splitter, is_windowed
            )
        if settings.window:
            dataset = prepare_windows(
                table, settings, source_name, sample_weight, uses_window_features
            )
        elif is_windowed:
            dataset = prepare_segments(table, settings, source_name, sample_weight)
        else:
            offer_log = offer_log and has_targets
            prepared_table = prepare_table(
                table, settings, source_name, offer_log, sample_weight, splitter, has_targets
            )
            dataset = prepared_table.dataset
            if goal == "reconstruction" and not table.is_flattened_tensor:
                dataset = exclude_time_columns(prepared_table, settings)
            del prepared_table
        del table
        # Otherwise Arrow's pool retains the table's memory until the process exits.
        pyarrow.default_memory_pool().release_unused()
    if arrays and arrays.unused_array_names:
        note = f"These arrays are not used: {', '.join(arrays.unused_array_names)}."
        dataset = replace(dataset, notes=(*dataset.notes, note))
    if uses_window_features:
        return add_window_features(dataset)
    return dataset if has_targets else build_unsupervised_dataset(dataset, goal)


def load_prediction_rows(
    data: Any, schema: Schema, column_indices: Sequence[int], **read_options: Any
) -> tuple[np.ndarray, dict[str, Any]]:
    """Return the raw rows of `data`, and identifier columns for the predictions, by name.

    `column_indices` are the schema's columns that the network needs. If `data` has a predefined
    split, only its test rows are returned. `read_options` go to `read_prediction_table`.
    """
    layout = schema.layout
    is_table = layout.is_read_from_table
    recording_names = list_recordings(data) if is_table else []
    arrays = None
    if not recording_names:
        image_schema = schema if layout.name == "image" else None
        arrays = load_array_dataset(data, image_schema, is_2d_sequence=not is_table)
    start = 0
    file_columns = {}
    if arrays:
        reject_text_options(
            get_source_name(data), read_options.get("separator"), read_options.get("skip_rows")
        )
        start = -arrays.holdout_count
        if arrays.file_names:
            file_columns["file"] = np.array(arrays.file_names[start:])
    is_segmented = isinstance(layout, SegmentLayout) and arrays and arrays.x.ndim == 3
    if not is_table or is_segmented:
        if arrays is None:
            raise InputError(f"This network takes {layout.name}s, and the data is a table.")
        if isinstance(layout, TensorLayout) and layout.resampled_from:
            padded_layout = replace(layout, padded_with=layout.resampled_from)
            padded_schema = replace(schema, columns=schema.columns[:-1], layout=padded_layout)
            padded_rows = preparation.read_raw_arrays(arrays, padded_schema)[start:]
            return resample_sequences(padded_rows, padded_schema), file_columns
        return preparation.read_raw_arrays(arrays, schema)[start:], file_columns
    if arrays:
        data = arrays.x[start:].reshape(len(arrays.x[start:]), -1)
    table, dialect = read_prediction_table(data, schema, recording_names, **read_options)
    raw_rows, locations = read_raw_examples(table, dialect, schema, column_indices)
    return raw_rows, file_columns | locations


def get_source_name(data: Any) -> str:
    """Return the name of a path, with a slash for a directory, or "data" for in-memory data."""
    if not isinstance(data, str | os.PathLike):
        return "data"
    path = Path(data).expanduser().resolve()
    return f"{path.name}/" if path.is_dir() else path.name


def _validate_targets(y: Any, arrays: ArrayDataset) -> np.ndarray:
    if np.shape(y)[:1] != (len(arrays.x),):
        raise InputError(f"X has {len(arrays.x):,} rows, but y has the shape {np.shape(y)}.")
    return np.asarray(y)


def _load_table(
    data: Any, y: Any, settings: Settings, has_targets: bool, recording_names: list[str]
) -> tuple[Table, Settings, Splitter | None]:
    """Return a table that includes `y`, `settings` updated for that table, and a splitter.

    The splitter is None unless `data` has predefined test rows or is a built-in problem.
    """
    splitter = None
    target_names: list[str] = []
    if isinstance(data, ArrayDataset):
        table, target_names, task = preparation.flatten_to_table(data, settings, has_targets)
        splitter = _build_holdout_splitter(data, settings)
        if settings.task != "anomaly":
            settings = settings.model_copy(update={"task": task})
    elif isinstance(data, str) and data in PROBLEMS:
        table, splitter = _generate_problem_table(data, settings)
    else:
        expected_names = [*settings.target, *settings.inputs, *settings.ignore]
        read_file = partial(
            read_table,
            header=settings.header,
            sheet=settings.sheet,
            expected_names=expected_names,
            include_index=y is None,
            separator=settings.separator,
            skip_rows=settings.skip_rows,
        )
        if not recording_names:
            table = read_file(data)
        elif y is None:
            table = read_recordings(Path(data).expanduser(), recording_names, read_file)
            table, settings = apply_path_labels(table, settings)
        else:
            raise InputError("A directory of recordings holds its own targets, so it takes no y.")
    if y is not None:
        table, target_names = append_targets(table, y)
    settings = resolve_positions(table, settings)
    if target_names:
        if settings.target:
            raise InputError("Pass the targets either as y or by name with target=, not both.")
        settings = settings.model_copy(update={"target": tuple(target_names)})
    has_predefined_split = isinstance(data, ArrayDataset) and data.holdout_count
    if (settings.window or settings.segment) and has_predefined_split:
        raise InputError(
            "--window and --segment take one series. Concatenate x_train and x_test into x."
        )
    return table, settings, splitter


def _build_holdout_splitter(arrays: ArrayDataset, settings: Settings) -> Splitter | None:
    """Return a splitter that holds out the predefined test rows of `arrays`, if there are any."""
    if not arrays.holdout_count:
        return None

    def split_rows(_profile: TableProfile, targets: ParsedTargets) -> splits.Split:
        if settings.group:
            raise InputError("--group cannot be used on data that has predefined test rows.")
        x = arrays.x[targets.keep_mask]
        holdout_count = int(targets.keep_mask[-arrays.holdout_count :].sum())
        split, _ = preparation.split_rows(x, targets.class_codes, holdout_count, settings)
        return split

    return split_rows


def _generate_problem_table(name: str, settings: Settings) -> tuple[Table, Splitter | None]:
    """Return the table of the built-in problem `name`, and a splitter with fixed row ranges.

    `settings.test` and `settings.holdout` do not change the splitter's training row count. The
    splitter is None with `settings.group` or `settings.ordered`.
    """
    problem = PROBLEMS[name]
    fractions = splits.compute_split_fractions(settings.test, settings.holdout)
    train_fraction, test_fraction, holdout_fraction = [*fractions, 0.0][:3]
    total_count = problem.train_row_count / train_fraction
    test_count, holdout_count = problem.test_row_count, problem.holdout_row_count
    if settings.test is not None:
        test_count = max(1, round(total_count * test_fraction))
    if settings.holdout is not None:
        holdout_count = round(total_count * holdout_fraction)
    boundaries = np.cumsum([problem.train_row_count, test_count, holdout_count])
    table = Table(problem.table(boundaries[-1], settings.split_seed))
    if settings.group or settings.ordered:
        return table, None
    train, test, holdout = np.split(np.arange(boundaries[-1]), boundaries[:-1])
    return table, lambda *_: splits.Split(train, test, holdout)
