"""Divide a recording, which has one row per sample, into windows with one target each."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd

from evowire.data import splits
from evowire.data.dataset import Dataset
from evowire.data.layouts import SegmentLayout
from evowire.data.parsed_column import WarningNote, format_names
from evowire.data.schema import Schema
from evowire.data.tables.cells import Dialect
from evowire.data.tables.columns import find_column, resolve_columns
from evowire.data.tables.frames import RECORDING_COLUMN, Table
from evowire.data.tables.id_detection import has_id_name
from evowire.data.tables.labels import encode_labels
from evowire.data.tables.prediction_rows import read_raw_rows
from evowire.data.tables.preparation import (
    NOTE_TIME_INDEX,
    exclude_columns,
    find_named_inputs,
    prepare_table,
)
from evowire.data.tables.recording_ids import check_no_leak, find_id_columns
from evowire.data.tables.recording_rows import (
    RecordingRows,
    fit_recording_rows,
    order_prediction_rows,
)
from evowire.data.tables.series import encode_groups, find_stored_columns
from evowire.data.tables.table_profile import TableProfile, profile_table
from evowire.data.tables.targets import ParsedTargets
from evowire.data.tables.whole_recordings import (
    find_recording_bounds,
    measure_recordings,
    resample_recordings,
)
from evowire.data.tensors.array_dataset import check_array_size
from evowire.data.window_array import WindowArray
from evowire.errors import InputError, emit_warning
from evowire.settings import Settings

_MIN_SEGMENTS_PER_CLASS = 5  # with at least this many, whole segments are assigned to splits
_MAX_BLOCKS = 8  # with fewer segments, each is divided into at most this many blocks
_MIN_BLOCK_WINDOWS = 2  # the minimum length of such a block, in windows
_RECORDING_ID = "recording id"


@dataclass
class _RecordingSplitter:
    """Splits the rows before windowing, so that no window has rows of two splits.

    A segment is a run of adjacent samples with one label, group and id. The fields from `rows` on
    are set by the call.
    """

    table: Table
    settings: Settings
    window_size: int
    stride: int
    group_columns: list[str]
    inputs: set[str]  # the columns that the user names as inputs
    rows: RecordingRows = field(init=False)
    id_columns: list[str] = field(init=False)
    segment_ids: np.ndarray = field(init=False)  # in the order of `rows`
    split: splits.Split = field(init=False)

    def __call__(self, profile: TableProfile, targets: ParsedTargets) -> splits.Split:
        retained_indices = np.flatnonzero(targets.keep_mask)
        group_codes = encode_groups(self.table.frame, self.group_columns, self.settings.missing)
        group_codes = group_codes[retained_indices]
        datetime_index = (
            None
            if self.table.datetime_index is None
            else self.table.datetime_index.iloc[retained_indices]
        )
        table = replace(
            self.table, frame=self.table.frame.iloc[retained_indices], datetime_index=datetime_index
        )
        profile = profile.drop_columns(self.group_columns)
        self.rows = fit_recording_rows(
            table, profile, self.group_columns, group_codes, self.window_size, self.inputs
        )
        order = self.rows.row_order
        if self.rows.time_axis:
            self.rows.time_axis.check_interval("the other rows")
        index_columns = self.rows.time_axis.index.columns if self.rows.time_axis else ()
        self.id_columns = find_id_columns(
            profile.drop_columns(index_columns), order, self.window_size, self.inputs
        )
        boundaries = [profile.parsed_columns[name].values for name in self.id_columns]
        boundaries.append(self._count_skipped_rows(targets.keep_mask)[retained_indices])
        if RECORDING_COLUMN in table.frame:
            boundaries.append(encode_groups(table.frame, [RECORDING_COLUMN], ()))
        if targets.class_codes is not None:
            boundaries.append(targets.class_codes)
        self.segment_ids = self.rows.assign_segment_ids(*boundaries)
        if self.settings.segment:
            _check_segment_lengths(self.segment_ids, self.window_size)
        else:
            find_recording_bounds(self.segment_ids, _get_file_names(table.frame, order))
        signals = [
            column.values[order]
            for name, column in profile.parsed_columns.items()
            if name not in {*self.rows.time_columns, *self.id_columns, *profile.find_row_counters()}
        ]
        split = self._split_ordered_rows(
            group_codes[order] if self.group_columns else None,
            None if targets.class_codes is None else targets.class_codes[order],
            signals,
        )
        inverse_order = np.argsort(order)
        self.split = replace(
            split,
            train_indices=order[split.train_indices],
            test_indices=order[split.test_indices],
            holdout_indices=order[split.holdout_indices],
            cluster_ids=_select_optional(split.cluster_ids, inverse_order),
            time_ranks=_select_optional(split.time_ranks, inverse_order),
        )
        # `is_chronological` disables the table's counter check, which `check_no_leak` replaces.
        return replace(self.split, is_chronological=True)

    def _count_skipped_rows(self, keep_mask: np.ndarray) -> np.ndarray:
        """Return for each table row how many earlier rows of its group have no target."""
        group_codes = encode_groups(self.table.frame, self.group_columns, self.settings.missing)
        return np.asarray(pd.Series(~keep_mask).groupby(group_codes).cumsum())

    def _split_ordered_rows(
        self,
        group_codes: np.ndarray | None,
        class_codes: np.ndarray | None,
        signals: list[np.ndarray],
    ) -> splits.Split:
        settings, segment_ids = self.settings, self.segment_ids
        rows = np.arange(len(segment_ids))
        lengths = np.bincount(segment_ids)
        is_regression = class_codes is None
        if (
            group_codes is not None
            or settings.ordered
            or (is_regression and settings.ordered is None)
        ):
            split_settings = settings.model_copy(
                update={"ordered": settings.ordered or group_codes is None}
            )
            return splits.build_split(rows, group_codes, None, class_codes, split_settings)
        first_rows = np.searchsorted(segment_ids, np.flatnonzero(lengths >= self.window_size))
        cluster_ids = segment_ids
        note = "Each contiguous segment of a label stays in one split."
        if (
            class_codes is None
            or np.bincount(class_codes[first_rows]).min() < _MIN_SEGMENTS_PER_CLASS
        ):
            cluster_ids = _cut_into_blocks(segment_ids, self.window_size, self.stride)
            note = WarningNote(
                "There are few segments of each label, so blocks of one segment are in different "
                "splits. To test on new people or sessions, name their column with --group."
            )
        cluster_ids = _merge_duplicate_clusters(cluster_ids, signals)
        fractions = splits.compute_split_fractions(settings.test, settings.holdout)
        return replace(
            splits.build_random_split(cluster_ids, class_codes, fractions, settings.split_seed),
            notes=(note,),
        )


def _get_file_names(frame: pd.DataFrame, row_order: np.ndarray) -> np.ndarray | None:
    return frame[RECORDING_COLUMN].to_numpy()[row_order] if RECORDING_COLUMN in frame else None


def _select_optional(values: np.ndarray | None, indices: np.ndarray) -> np.ndarray | None:
    return None if values is None else values[indices]


def prepare_segments(
    table: Table, settings: Settings, source_name: str, sample_weight: Any, has_targets: bool = True
) -> Dataset:
    """Return a dataset whose examples are windows of `settings.segment` rows of `table`.

    Without that setting, `table` is a directory's, and each of its files is one window.
    """
    if settings.segment:
        min_length = window_size = settings.segment
        stride = settings.stride or max(window_size // 2, 1)
    else:
        min_length, window_size = measure_recordings(table.frame)
        stride = window_size
    names = list(table.frame.columns)
    group_columns = resolve_columns([settings.group], names) if settings.group else []
    inputs = find_named_inputs(settings, names)
    splitter = _RecordingSplitter(table, settings, min_length, stride, group_columns, inputs)
    prepared_table = prepare_table(
        table, settings, source_name, False, sample_weight, splitter, has_targets
    )
    sample_dataset = prepared_table.dataset
    rows, split = splitter.rows, splitter.split

    time_columns = rows.time_columns | (prepared_table.profile.find_row_counters() - inputs)
    schema = exclude_columns(sample_dataset.schema, time_columns, NOTE_TIME_INDEX)
    id_column_names = [
        column.name
        for column in schema.columns
        if column.name in splitter.id_columns
        and column.kind != "left out"
        and (column.kind == "category" or has_id_name(column.name))
    ]
    schema = exclude_columns(schema, id_column_names, _RECORDING_ID)
    for column in schema.columns:
        if has_targets and column.kind != "left out" and column.name not in inputs:
            parsed_column = prepared_table.profile.parsed_columns[column.name]
            check_no_leak(
                parsed_column,
                sample_dataset.y[:, 0],
                bool(schema.classes),
                split,
                rows.row_order,
                min_length,
            )
    layout = SegmentLayout(
        size=window_size,
        group_columns=tuple(group_columns),
        time_index=rows.time_axis.index if rows.time_axis else None,
        stride=stride,
        id_columns=tuple(splitter.id_columns),
        covers_group_ends=bool(group_columns),
        is_whole_recording=not settings.segment,
    )
    schema = replace(schema, layout=layout)

    split_ids = np.zeros(len(sample_dataset.x), int)
    split_ids[split.test_indices], split_ids[split.holdout_indices] = 1, 2
    split_ids = split_ids[rows.row_order]
    start_indices, end_indices = _find_window_bounds(splitter.segment_ids, rows.series_ids, layout)
    is_in_one_split = split_ids[start_indices] == split_ids[end_indices]
    start_indices, end_indices = start_indices[is_in_one_split], end_indices[is_in_one_split]
    check_array_size(len(start_indices), window_size, len(schema.columns))
    window_order = np.random.default_rng(settings.split_seed).permutation(len(start_indices))
    train, test, holdout = (
        window_order[split_ids[start_indices[window_order]] == split_id] for split_id in range(3)
    )
    if len(train) < splits.MIN_ROWS or not len(test):
        source, advice = "One window for each file", "Cut the files with --segment N."
        if settings.segment:
            source, advice = (
                f"--segment {window_size}",
                "Use a shorter --segment, or a smaller --stride.",
            )
        raise InputError(
            f"{source} gives only {len(train)} windows to train on and {len(test)} to test on. "
            f"{advice}"
        )

    notes = _describe_windows(schema, splitter, len(start_indices), id_column_names)
    # `build_dataset` recomputes the missing classes for the split of the windows.
    notes += [
        note for note in sample_dataset.notes if not isinstance(note, splits.MissingClassNote)
    ]
    last_rows = rows.row_order[end_indices]
    cluster_ids = _select_optional(sample_dataset.cluster_ids, last_rows)
    time_ranks = _select_optional(sample_dataset.time_ranks, last_rows)
    x = _cut_windows(sample_dataset.x[rows.row_order], start_indices, end_indices, schema)
    return splits.Split(train, test, holdout, cluster_ids, time_ranks=time_ranks).build_dataset(
        schema,
        source_name,
        notes,
        x,
        sample_dataset.y[last_rows],
        sample_dataset.sample_weights[last_rows],
    )


def read_raw_segments(
    table: Table,
    dialect: Dialect,
    schema: Schema,
    layout: SegmentLayout,
    column_indices: Sequence[int],
) -> tuple[np.ndarray, dict[str, Any]]:
    """Return the raw windows of `table`, shape (windows, layout.size, columns), and locations.

    The locations map "first_row" and "last_row" (0-based) and the group and time columns to one
    value per window. No window spans a time gap or a change of group, id or label. Columns outside
    `column_indices` are zero.
    """
    frame = table.frame
    names = list(frame.columns)
    window_size = layout.size
    group_columns = find_stored_columns(layout.group_columns, names)
    label_columns = [schema.targets[0].name] if schema.classes else []
    boundary_columns = find_stored_columns(
        [*layout.id_columns, *label_columns, RECORDING_COLUMN], names
    )
    channels = [column.name for column in schema.columns if column.kind != "left out"]
    targets = [target.name for target in schema.targets]
    schema_columns = {find_column(name, names) for name in (*channels, *targets, *group_columns)}
    profile = profile_table(
        table, [name for name in names if name not in schema_columns], (), dialect
    )
    group_codes = encode_groups(frame, group_columns, schema.missing_markers)
    rows = order_prediction_rows(table, profile, group_columns, group_codes, layout)
    segment_ids = rows.assign_segment_ids(
        *(encode_labels(frame[name], schema.missing_markers).codes for name in boundary_columns)
    )
    if layout.is_whole_recording:
        find_recording_bounds(segment_ids, _get_file_names(frame, rows.row_order))
    else:
        _check_segment_lengths(segment_ids, window_size)
    start_indices, end_indices = _find_window_bounds(segment_ids, rows.series_ids, layout)
    check_array_size(len(start_indices), window_size, len(schema.columns))
    first_rows, last_rows = rows.row_order[start_indices], rows.row_order[end_indices]
    if group_columns and layout.covers_group_ends:
        _warn_about_uncovered_groups(
            frame[group_columns[0]], group_codes, rows, last_rows, window_size
        )
    locations = {"first_row": first_rows, "last_row": last_rows}
    if RECORDING_COLUMN in frame:  # Rows count from the start of their file.
        file_rows = frame.groupby(RECORDING_COLUMN).cumcount().to_numpy()
        locations = {"first_row": file_rows[first_rows], "last_row": file_rows[last_rows]}
    time_columns = [rows.time_axis.cells.name] if rows.time_axis else []
    for name in (RECORDING_COLUMN, *group_columns, *time_columns):
        if name in frame:
            locations[name] = frame[name].to_numpy()[first_rows]
    samples = read_raw_rows(table, dialect, schema.columns, column_indices)[rows.row_order]
    return _cut_windows(samples, start_indices, end_indices, schema)[:], locations


def _check_segment_lengths(segment_ids: np.ndarray, window_size: int) -> None:
    max_length = np.bincount(segment_ids).max(initial=0)
    if max_length < window_size:
        raise InputError(
            f"A window has {window_size} rows, but the longest run without a change of label or "
            f"group, or a gap in time, has {max_length}."
        )


def _cut_windows(
    samples: np.ndarray, start_indices: np.ndarray, end_indices: np.ndarray, schema: Schema
) -> WindowArray:
    (window_size,) = schema.axes
    if (end_indices - start_indices == window_size - 1).all():
        return WindowArray(samples, start_indices, window_size)
    return resample_recordings(samples, start_indices, end_indices, schema)


def _find_window_bounds(
    segment_ids: np.ndarray, series_ids: np.ndarray, layout: SegmentLayout
) -> tuple[np.ndarray, np.ndarray]:
    """Return the first and the last row of each window that lies within one segment.

    Starts are `layout.stride` apart in each segment. With `layout.covers_group_ends`, a window that
    ends at the last row of each series is included too.
    """
    if layout.is_whole_recording:
        return find_recording_bounds(segment_ids, None)
    window_size = layout.size
    rows = np.arange(len(segment_ids))
    offsets = rows - np.searchsorted(segment_ids, segment_ids)
    fits_segment = rows + window_size <= np.searchsorted(segment_ids, segment_ids, "right")
    is_start = offsets % layout.stride == 0
    if layout.covers_group_ends:
        is_start |= rows + window_size == np.searchsorted(series_ids, series_ids, "right")
    start_indices = np.flatnonzero(is_start & fits_segment)
    return start_indices, start_indices + window_size - 1


def _cut_into_blocks(segment_ids: np.ndarray, window_size: int, stride: int) -> np.ndarray:
    """Return each row's block id, dividing each segment into 1 to 8 contiguous blocks.

    There is at most one block per `2 * window_size` rows, except in a shorter segment. Blocks begin
    at multiples of `stride` from the segment's start.
    """
    lengths = np.bincount(segment_ids)
    block_counts = np.clip(lengths // (_MIN_BLOCK_WINDOWS * window_size), 1, _MAX_BLOCKS)
    offsets = np.arange(len(segment_ids)) - np.searchsorted(segment_ids, segment_ids)
    aligned_offsets = offsets - offsets % stride
    blocks = aligned_offsets * block_counts[segment_ids] // lengths[segment_ids]
    return np.asarray(pd.factorize(segment_ids * _MAX_BLOCKS + blocks)[0])


def _merge_duplicate_clusters(cluster_ids: np.ndarray, signals: Sequence[np.ndarray]) -> np.ndarray:
    """Return `cluster_ids` with one id for clusters whose `signals` are equal and not constant.

    Each cluster must be contiguous. No ids change if fewer than `splits.MIN_ROWS` would remain.
    """
    first_rows = np.flatnonzero(np.diff(cluster_ids, prepend=-1))
    offsets = np.arange(len(cluster_ids)) - first_rows[cluster_ids]
    row_hashes = splits.hash_rows(signals, len(cluster_ids))
    is_varying = np.maximum.reduceat(row_hashes, first_rows) > np.minimum.reduceat(
        row_hashes, first_rows
    )
    cluster_hashes = np.add.reduceat(row_hashes * (2 * offsets + 1).astype(np.uint64), first_rows)
    keys = np.where(is_varying, cluster_hashes, np.arange(len(first_rows), dtype=np.uint64))
    merged_ids = pd.factorize(keys)[0]
    return (
        np.asarray(merged_ids[cluster_ids])
        if merged_ids.max() + 1 >= splits.MIN_ROWS
        else cluster_ids
    )


def _describe_windows(
    schema: Schema, splitter: _RecordingSplitter, window_count: int, id_column_names: Sequence[str]
) -> list[str]:
    note = f"{window_count:,} windows of {splitter.window_size} rows, {splitter.stride} apart"
    if not splitter.settings.segment:
        note = f"{window_count:,} windows, each a file resampled to {schema.axes[0]} rows"
    is_regression = schema.targets and not schema.classes
    notes = [note + (", each with the target of its last row." if is_regression else ".")]
    if axis := splitter.rows.time_axis:
        interval = axis.index.format_interval()
        notes.append(f"The time index is {axis.name!r}, with an interval of {interval}.")
        if axis.index.descending:
            notes.append(
                WarningNote(f"By {axis.name!r} the newest rows come first, so they are reversed.")
            )
    if id_column_names:
        notes.append(
            WarningNote(
                f"Left out as an id: {format_names(id_column_names)}. --keep COLUMN makes it an "
                "input."
            )
        )
    lengths = np.bincount(splitter.segment_ids)
    short_row_count = lengths[lengths < splitter.window_size].sum()
    if 20 * short_row_count > lengths.sum():
        notes.append(
            WarningNote(f"{short_row_count:,} rows are in segments too short for a window.")
        )
    return notes


def _warn_about_uncovered_groups(
    cells: pd.Series,
    group_codes: np.ndarray,
    rows: RecordingRows,
    last_rows: np.ndarray,
    window_size: int,
) -> None:
    group_ends = pd.Series(rows.row_order).groupby(group_codes[rows.row_order]).last().to_numpy()
    uncovered_rows = group_ends[~np.isin(group_ends, last_rows)]
    if len(uncovered_rows):
        group_names = format_names(cells.iloc[uncovered_rows].tolist())
        emit_warning(
            f"The last row of {cells.name} {group_names} gets no prediction, because fewer than "
            f"{window_size} adjacent rows end at it."
        )
