"""Reading a directory with one table for each recording, as one table."""

import os
import re
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Any

import pandas as pd

from evowire.data.parsed_column import WarningNote, format_names
from evowire.data.tables.cells import LOCATION_INDEX_NAME, LOCATION_LINE_BITS
from evowire.data.tables.columns import find_column
from evowire.data.tables.files import COMPRESSION_SUFFIXES, TABLE_SUFFIXES
from evowire.data.tables.frames import RECORDING_COLUMN, Table, check_table_size
from evowire.data.tensors.graphs import is_tu_directory
from evowire.data.tensors.images import SPLIT_NAME_PATTERN, is_image
from evowire.errors import InputError
from evowire.settings import Settings

_LABEL_COLUMN = "label"
_DOCUMENT_PATTERN = re.compile(r"(readme|licen[cs]e|changelog|notes)\b", re.IGNORECASE)
_PREFIX_PATTERN = re.compile(r"([^.]+)\..+|(.*[^\W\d_])[ _-]*\(?\d+\)?")


def _strip_table_suffixes(name: str) -> str | None:
    """Return the file `name` without its format and compression, or None if it is no table."""
    path = PurePosixPath(name)
    is_compressed = path.suffix.lower() in COMPRESSION_SUFFIXES
    if is_compressed:
        path = path.with_suffix("")
    if path.suffix.lower() in TABLE_SUFFIXES:
        return path.stem
    return path.name if is_compressed else None


def list_recordings(data: Any) -> list[str]:
    """Return the relative paths of the tables in `data`, if it is a directory of recordings.

    Hidden files, documents such as README.txt, and evowire's run directories are skipped.
    """
    if not isinstance(data, str | os.PathLike):
        return []
    root = Path(data).expanduser()
    if not root.is_dir() or is_tu_directory(root):
        return []
    table_paths = []
    image_count = 0
    for directory, directory_names, file_names in root.walk(follow_symlinks=True):
        if "checkpoint" in directory_names:
            directory_names.clear()
            continue
        directory_names[:] = [name for name in directory_names if not name.startswith((".", "__"))]
        for name in file_names:
            is_skipped = name.startswith((".", "~$")) or _DOCUMENT_PATTERN.match(name)
            image_count += is_image(Path(name))
            if _strip_table_suffixes(name) and not is_skipped:
                table_paths.append((directory / name).relative_to(root).as_posix())
    return sorted(table_paths) if len(table_paths) >= image_count else []


def read_recordings(root: Path, names: Sequence[str], read_file: Callable[[Path], Table]) -> Table:
    """Return the files `names` in `root` as one table, with `RECORDING_COLUMN` as its last column.

    Raise InputError that names the file if one is unreadable, empty or has other columns.
    """
    tables: list[Table] = []
    row_count = 0
    for name in names:
        try:
            table = read_file(root / name)
        except InputError as error:
            raise InputError(f"In {name}: {error}") from None
        if table.frame.empty or RECORDING_COLUMN in table.frame:
            problem = "no rows" if table.frame.empty else f"a column {RECORDING_COLUMN!r}"
            raise InputError(f"The recording {name} has {problem}.")
        row_count += len(table.frame)
        check_table_size(row_count, table.frame.shape[1])
        tables.append(_match_spelling(table, tables[0]) if tables else table)
    reference_table = _check_same_columns(names, tables)
    frames = []
    for file_index, (name, table) in enumerate(zip(names, tables, strict=True)):
        frame = table.frame[reference_table.frame.columns]
        line_numbers = frame.index if frame.index.name == "line" else frame.index + 1
        frame = frame.set_axis((file_index << LOCATION_LINE_BITS) + line_numbers)
        frames.append(frame.assign(**{RECORDING_COLUMN: name}))
    frame = pd.concat(_unify_dtypes(frames)).rename_axis(LOCATION_INDEX_NAME)
    frame.attrs[LOCATION_INDEX_NAME] = _FileNames(names)
    notes = dict.fromkeys(note for table in tables for note in table.notes)
    return replace(
        reference_table,
        frame=frame,
        is_text_source=any(table.is_text_source for table in tables),
        is_semicolon_separated=any(table.is_semicolon_separated for table in tables),
        datetime_index=None,
        notes=(f"{len(names):,} recordings, one in each file.", *list(notes)[:5]),
    )


def _match_spelling(table: Table, first_table: Table) -> Table:
    """Return `table` with the names of `first_table` for columns that differ only in case."""
    own_names = list(table.frame.columns)
    missing_names = first_table.frame.columns.difference(own_names)
    new_names = {find_column(name, own_names): name for name in missing_names}
    shared_names = set(first_table.frame.columns)
    new_names = {old: new for old, new in new_names.items() if old and old not in shared_names}
    return replace(table, frame=table.frame.rename(columns=new_names)) if new_names else table


class _FileNames(tuple[str, ...]):
    """File names that pandas does not copy with each operation on a frame."""

    __slots__ = ()

    def __deepcopy__(self, memo: Any) -> _FileNames:
        return self


def _check_same_columns(names: Sequence[str], tables: list[Table]) -> Table:
    """Return a table with the most common columns. Raise InputError if any table has others."""
    column_sets = [frozenset(table.frame.columns) for table in tables]
    ((expected_columns, _),) = Counter(column_sets).most_common(1)
    reference_index = column_sets.index(expected_columns)
    for name, columns in zip(names, column_sets, strict=True):
        differences = [
            f"{verb} {format_names(sorted(difference))}"
            for verb, difference in (
                ("lacks", expected_columns - columns),
                ("adds", columns - expected_columns),
            )
            if difference
        ]
        if differences:
            raise InputError(
                f"The recording {name} has other columns than {names[reference_index]}: it "
                f"{' and '.join(differences)}."
            )
    return tables[reference_index]


def _unify_dtypes(frames: list[pd.DataFrame]) -> list[pd.DataFrame]:
    """Return `frames`, in which a column that holds text in one holds text in all."""
    text_columns = [
        name
        for name in frames[0]
        if len({isinstance(frame[name].dtype, pd.StringDtype) for frame in frames}) > 1
    ]
    return [frame.astype(dict.fromkeys(text_columns, "str")) for frame in frames]


def _extract_path_labels(names: Sequence[str]) -> dict[str, list[str]]:
    """Return each file's "directory" and "prefix", where all files have one and they vary."""
    directories, prefixes = [], []
    for name in names:
        *parts, file_name = name.split("/")
        parts = [part for part in parts if not SPLIT_NAME_PATTERN.fullmatch(part)]
        directories.append("/".join(parts))
        match = _PREFIX_PATTERN.fullmatch(_strip_table_suffixes(file_name) or "")
        prefixes.append(match[1] or match[2] if match else "")
    return {
        source: labels
        for source, labels in (("directory", directories), ("prefix", prefixes))
        if all(labels) and 1 < len(set(labels)) < len(labels)
    }


def _choose_label_source(path_labels: dict[str, list[str]], table: Table, group: str) -> str | None:
    """Return the key of `path_labels` that is the target, or None if it is the last column.

    Raise InputError if several could be.
    """
    sources = [source for source in path_labels if source not in group.split(",")]
    if len(sources) > 1 and path_labels["directory"] == path_labels["prefix"]:
        sources.pop()
    last_name = table.frame.columns[-2]  # the files' own last column
    last_cells = table.frame[last_name].dropna()
    has_text_labels = pd.to_numeric(last_cells.head(1000), errors="coerce").isna().all()
    is_constant_in_files = last_cells.groupby(table.frame[RECORDING_COLUMN]).nunique().max() == 1
    if sources and (has_text_labels or is_constant_in_files) and last_cells.nunique() > 1:
        sources.append(last_name)
    if len(sources) > 1:
        options = " or ".join(f"--target {source!r}" for source in sources)
        raise InputError(f"The recordings have several possible labels. Pass {options}.")
    return sources[0] if sources else None


def apply_path_labels(table: Table, settings: Settings) -> tuple[Table, Settings]:
    """Return `table` with the path labels that `settings` need, and `settings` with its roles set.

    `--target` and `--group` may name "directory" or "prefix". Without a target, one of them becomes
    the column "label". Without a group, each file is one.
    """
    frame = table.frame
    file_codes, names = pd.factorize(frame[RECORDING_COLUMN])
    path_labels = _extract_path_labels(list(names))
    own_columns: Collection[str] = list(frame.columns)
    references = {*settings.target, *(settings.group or "").split(",")} - {*own_columns}
    new_columns = {source: source for source in path_labels if source in references}
    notes = list(table.notes)
    target = settings.target
    if not target and settings.task != "anomaly":
        target = (find_column(_LABEL_COLUMN, list(own_columns)) or frame.columns[-2],)
        has_label_column = settings.window or find_column(_LABEL_COLUMN, list(own_columns))
        source = (
            None
            if has_label_column
            else _choose_label_source(path_labels, table, settings.group or "")
        )
        if source:
            new_columns[_LABEL_COLUMN], target = source, (_LABEL_COLUMN,)
            notes.append(WarningNote(f"The label is each file's {source}. --target names another."))
    for name, source in new_columns.items():
        frame = frame.assign(**{name: pd.array(path_labels[source], "str")[file_codes]})
    updates: dict[str, Any] = {"target": target, "group": settings.group or RECORDING_COLUMN}
    if settings.group and settings.window:  # No forecast's window may span two files.
        updates["group"] = f"{settings.group},{RECORDING_COLUMN}"
    elif settings.group:
        updates["ignore"] = (*settings.ignore, RECORDING_COLUMN)
    if not settings.task and set(target) & new_columns.keys():
        updates["task"] = "classification"
    return replace(table, frame=frame, notes=tuple(notes)), settings.model_copy(update=updates)
