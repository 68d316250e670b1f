"""Read a table from a file. Each format is parsed by its own library."""

import bz2
import csv
import gzip
import io
import lzma
import os
import re
import zipfile
import zlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

import charset_normalizer
import pandas as pd
import pyarrow
from python_calamine import CalamineError

from evowire.data.problems import PROBLEMS
from evowire.data.tables.cell_grid import (
    SAMPLE_LINE_COUNT,
    GridOptions,
    extract_table,
    is_text_cell,
)
from evowire.data.tables.cells import to_match_key
from evowire.data.tables.columns import find_column
from evowire.data.tables.frames import LAYOUT_HINT, Table, build_table, check_table_size
from evowire.data.tables.headers import MAX_PREAMBLE_LINES, find_header_line, find_header_row
from evowire.data.tables.separators import (
    TextFormat,
    detect_text_format,
    find_separator_by_width,
    parse_separator,
    strip_terminator,
)
from evowire.errors import InputError, build_unknown_name_error

MAX_FILE_BYTES = 2 * 2**30  # Decoded text takes several times this size in memory.

_DECOMPRESSORS: dict[str, Callable[[Path], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": pyarrow.input_stream,
}
_SPREADSHEET_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".xlsb", ".ods")
COMPRESSION_SUFFIXES = (*_DECOMPRESSORS, ".zip")
_COLUMNAR_SUFFIXES = (".parquet", ".pq", ".feather", ".arrow")
_TEXT_SUFFIXES = (".csv", ".tsv", ".tab", ".txt", ".dat", ".data", ".log", ".arff")
_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
TABLE_SUFFIXES = _TEXT_SUFFIXES + _JSON_SUFFIXES + _COLUMNAR_SUFFIXES + _SPREADSHEET_SUFFIXES
# Encodings are listed by preference, because cp1252 accepts almost any bytes.
_ENCODINGS = ["utf_8", "utf_16", "cp1252"]
_SAMPLE_CHARACTERS = 2**22
_LINE_BREAK = re.compile(r"\r\n|\r|\n")
_UNIT_SEPARATOR = "\x1f"
_ZIP_ENCRYPTED_FLAG = 1
_DECODING_ERRORS = (CalamineError, EOFError, lzma.LZMAError, zipfile.BadZipFile, zlib.error)


def read_table(
    data: Any,
    header: bool | None = None,
    sheet: str | None = None,
    expected_names: Sequence[str] = (),
    keep_empty_rows: bool = False,
    include_index: bool = True,
    separator: str | None = None,
    skip_rows: int | None = None,
) -> Table:
    """Return the table in `data`, which is a file path or an in-memory container.

    `header` states whether the first row holds column names; None detects it. `sheet` selects a
    spreadsheet's sheet. `separator` and `skip_rows` override the detected text layout.
    `include_index` converts a DataFrame's named index to columns. `expected_names` are column
    names that help to locate the header.

    `keep_empty_rows` keeps rows of empty cells inside the table, so that predictions align with
    the file. `predict` sets it, and passes all training column names as `expected_names`.
    """
    if not isinstance(data, str | os.PathLike):
        reject_text_options("data in memory", separator, skip_rows)
        return build_table(data, include_index)
    path = Path(data).expanduser()
    if not path.exists():
        sibling_paths = [str(sibling) for sibling in path.parent.glob("*.*")][:1000]
        valid_names = [*PROBLEMS, *sibling_paths]
        raise build_unknown_name_error("file or built-in problem", str(data), valid_names)
    try:
        content, suffix = _read_content(path)
        if suffix in _COLUMNAR_SUFFIXES:
            reject_text_options(path.name, separator, skip_rows)
            return _read_columnar_table(content, suffix)
        options = GridOptions(header, expected_names, keep_empty_rows, skip_rows)
        if suffix in _SPREADSHEET_SUFFIXES:
            reject_text_options(path.name, separator, None)
            return _read_sheet_table(_read_sheet_cells(content, sheet, path), options)
        return _read_text_table(content, path, separator, options)
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or error}.") from None
    except (ValueError, *_DECODING_ERRORS) as error:
        cause = str(error).strip().rstrip(".")
        raise InputError(f"Cannot read {path} as a table: {cause}.") from None


def reject_text_options(source_name: str, separator: str | None, skip_rows: int | None) -> None:
    """Raise an InputError if `separator` or `skip_rows` is set for a source without text lines."""
    if separator is not None:
        raise InputError(f"--separator is for delimited text files, not for {source_name}.")
    if skip_rows:
        raise InputError(
            f"--skip-rows is for delimited text files and spreadsheets, not for {source_name}."
        )


def _read_content(path: Path) -> tuple[bytes, str]:
    """Return the decompressed bytes of `path` and the lowercase suffix of their format."""
    suffix = path.suffix.lower()
    inner_name = path.stem
    if path.stat().st_size > MAX_FILE_BYTES:
        raise InputError(f"{path} is larger than the limit of 2 GB. Use a sample of its rows.")
    if suffix == ".zip":
        with zipfile.ZipFile(path) as archive:
            member_names = [
                name for name in archive.namelist() if not re.search(r"/$|(^|/)(\.|__MACOSX)", name)
            ]
            if len(member_names) != 1:
                raise InputError(
                    f"{path} contains {len(member_names)} files. Extract the table from it."
                )
            inner_name = member_names[0]
            if archive.getinfo(inner_name).flag_bits & _ZIP_ENCRYPTED_FLAG:
                raise InputError(f"{path} needs a password. Extract the table from it.")
            stream = archive.open(inner_name)
    elif suffix in _DECOMPRESSORS:
        stream = _DECOMPRESSORS[suffix](path)
    else:
        return path.read_bytes(), suffix
    with stream:
        content = io.BytesIO()
        while content.write(stream.read(2**24)):
            if content.tell() > MAX_FILE_BYTES:
                raise InputError(
                    f"{path} decompresses to more than the limit of 2 GB. Use a sample of its rows."
                )
    return content.getvalue(), Path(inner_name).suffix.lower()


def _read_columnar_table(content: bytes, suffix: str) -> Table:
    from pyarrow import feather, parquet

    if suffix in (".feather", ".arrow"):
        return build_table(feather.read_table(pyarrow.BufferReader(content)))
    parquet_file = parquet.ParquetFile(pyarrow.BufferReader(content))
    check_table_size(parquet_file.metadata.num_rows, parquet_file.metadata.num_columns)
    return build_table(parquet_file.read())


def _read_sheet_cells(content: bytes, sheet_name: str | None, path: Path) -> pd.DataFrame:
    """Return the cells of the sheet `sheet_name`, or by default of the only sheet with a table."""
    options = {"header": None, "dtype": object, "na_filter": False, "engine": "calamine"}
    sheets = pd.read_excel(io.BytesIO(content), sheet_name=None, **options)
    if sheet_name is not None:
        matches = [name for name in sheets if to_match_key(name) == to_match_key(sheet_name)]
        if not matches:
            raise build_unknown_name_error("sheet", sheet_name, sheets)
        return sheets[matches[0]]
    nonempty_sheets = {name: cells for name, cells in sheets.items() if cells.size}
    if not nonempty_sheets:
        return pd.DataFrame()
    # Sheets with at most a tenth of the largest one's cells are cover sheets or notes.
    max_cell_count = max(cells.size for cells in nonempty_sheets.values())
    table_names = [
        name
        for name, cells in nonempty_sheets.items()
        if cells.size * 10 > max_cell_count and min(cells.shape) > 1
    ]
    if len(table_names) > 1:
        raise InputError(
            f"{path} has several tables. Select one with --sheet: {', '.join(table_names)}."
        )
    return nonempty_sheets[(table_names or list(nonempty_sheets))[0]]


def _read_sheet_table(cells: pd.DataFrame, options: GridOptions) -> Table:
    skip_count = options.skip_rows or 0
    if options.has_known_header:
        rows = cells.iloc[:MAX_PREAMBLE_LINES].to_numpy()
        skip_count = find_header_row(rows, options.expected_names) or 0
    return extract_table(cells.iloc[skip_count:], options, skip_count)


def _read_text_table(
    content: bytes, path: Path, separator: str | None, options: GridOptions
) -> Table:
    """Decode `content` and parse it as JSON, ARFF or delimited text."""
    candidates = charset_normalizer.from_bytes(content, cp_isolation=_ENCODINGS, threshold=1.0)
    if not candidates:
        raise ValueError("it is not a table that evowire reads. Save it as CSV in UTF-8")
    best_match = min(candidates, key=lambda candidate: _ENCODINGS.index(candidate.encoding))
    encoding = best_match.encoding
    text = str(best_match)
    del candidates, best_match
    text_sample = text[:_SAMPLE_CHARACTERS]
    skip_count = options.skip_rows or 0
    header_separator = None
    if options.has_known_header:
        lines = _LINE_BREAK.split(text_sample, MAX_PREAMBLE_LINES)[:MAX_PREAMBLE_LINES]
        skip_count, header_separator = find_header_line(lines, options.expected_names) or (0, None)
    if re.match(r"\s*(\[\s*)?\{\s*\"", text_sample) and not _has_json_preamble(text, skip_count):
        reject_text_options(f"JSON ({path.name})", separator, options.skip_rows)
        return _parse_json_table(text)
    if re.match(r"(?i)(\s*%.*\n)*\s*@relation", text_sample):
        reject_text_options(f"ARFF ({path.name})", separator, options.skip_rows)
        return _parse_arff_table(text)
    text = _skip_lines(text, skip_count)
    lines = _LINE_BREAK.split(text[:_SAMPLE_CHARACTERS], SAMPLE_LINE_COUNT)[:SAMPLE_LINE_COUNT]
    explicit_separator = None if separator is None else parse_separator(separator)
    try:
        text_format = detect_text_format(lines, explicit_separator, header_separator)
        if options.keep_empty_rows and separator is None and text_format.max_width == 1:
            # The rows have the training table's columns, with or without the target.
            row_widths = {len(options.expected_names), len(options.expected_names) - 1} - {1}
            text_format = detect_text_format(lines, find_separator_by_width(lines, row_widths))
        check_table_size(text.count("\n") - 1, text_format.max_width)
        if text_format.terminator:
            text = strip_terminator(text, text_format.terminator)
        if skip_count or text_format.terminator or not text_format.separator.isascii():
            content = _encode_for_parser(text, text_format.separator)
            encoding = "utf_8"
        del text  # A large file must not be in memory twice while it is parsed.
        cells = _parse_cells(content, encoding, text_format, options.keep_empty_rows)
    except (csv.Error, pd.errors.ParserError) as error:
        cause = str(error).strip().removeprefix("Error tokenizing data. C error: ").rstrip(".")
        cause = re.sub(r"(?<=line )\d+", lambda match: str(int(match[0]) + skip_count), cause)
        raise InputError(f"Cannot read {path} as a table: {cause}. {LAYOUT_HINT}") from None
    table = extract_table(cells, options, skip_count, text_format.row_width)
    if separator is None:
        _check_separator_found(table, options.expected_names)
    return replace(table, is_semicolon_separated=text_format.separator == ";")


def _has_json_preamble(text: str, skip_count: int) -> bool:
    """Return whether `text` continues with non-JSON content after its first `skip_count` lines."""
    return bool(re.match(r'(?!\s*(?:[\[\]{}]|".*":|$))', _skip_lines(text, skip_count)))


def _skip_lines(text: str, line_count: int) -> str:
    """Return `text` without its first `line_count` lines, ignoring any unclosed quotes in them."""
    if not line_count:
        return text
    last_break = next(islice(_LINE_BREAK.finditer(text), line_count - 1, None), None)
    return text[last_break.end() :] if last_break else ""


def _encode_for_parser(text: str, separator: str) -> bytes:
    """Return `text` in UTF-8. The C parser of pandas takes only a separator of one byte."""
    if not separator.isascii():
        text = text.replace(separator, _UNIT_SEPARATOR)
    return text.encode()


def _parse_cells(
    content: bytes, encoding: str, text_format: TextFormat, skip_blank_lines: bool
) -> pd.DataFrame:
    separator = text_format.separator
    column_count = text_format.max_width
    if text_format.row_width:
        # Lines after the sample may have a trailing separator. `extract_table` checks this column.
        column_count += 1
    chunks = pd.read_csv(
        io.BytesIO(content),
        encoding=encoding,
        sep=separator if separator.isascii() else _UNIT_SEPARATOR,
        names=range(column_count),
        index_col=False,
        dtype="str",
        na_filter=False,
        skip_blank_lines=skip_blank_lines,
        skipinitialspace=separator != "\t",
        chunksize=1_000_000 // column_count + SAMPLE_LINE_COUNT,
    )
    cells = pd.concat(chunks)
    if separator.isascii():
        return cells
    return cells.apply(lambda column: column.str.replace(_UNIT_SEPARATOR, separator))


def _check_separator_found(table: Table, expected_names: Sequence[str]) -> None:
    """Raise an InputError if the table is one column of lines that hold several values each."""
    if table.frame.shape[1] != 1 or (
        table.has_column_names and find_column(table.frame.columns[0], expected_names)
    ):
        return
    cells = table.frame.iloc[:SAMPLE_LINE_COUNT, 0]
    is_unsplit = [bool(re.search(r"\d", cell)) and is_text_cell(cell) for cell in cells]
    if sum(is_unsplit) > 0.9 * len(cells) and cells.str.contains(r"\w[^\w.]+\w").mean() > 0.9:
        raise InputError(
            f"No separator was found in line {cells.index[0]}, {cells.iloc[0][:60]!r}. Pass "
            "--separator CHARACTER, or --skip-rows N if the table starts below that line."
        )


def _parse_json_table(text: str) -> Table:
    """Parse JSON Lines or a JSON array of records. Nested keys become names such as a.b."""
    is_json_lines = not text.lstrip().startswith("[")
    options = {"dtype": False, "convert_axes": False, "precise_float": True}
    frame = pd.read_json(io.StringIO(text), lines=is_json_lines, **options)
    if any(frame[name].map(type).eq(dict).any() for name in frame if frame[name].dtype == object):
        if len(frame) == 1 and frame.map(type).eq(dict).all(axis=None):
            raise ValueError("it needs a record for each row, as pandas' orient='records' writes")
        frame = pd.json_normalize(frame.to_dict("records"))
    return build_table(frame)


def _parse_arff_table(text: str) -> Table:
    from scipy.io import arff

    try:
        rows, metadata = arff.loadarff(io.StringIO(text))
    except (arff.ArffError, NotImplementedError, ValueError, IndexError, StopIteration) as error:
        raise ValueError(
            f"ARFF must be dense, with numeric, date and ASCII nominal attributes ({error})"
        ) from None
    table = build_table(pd.DataFrame(rows))
    for name, attribute_type in zip(table.frame, metadata.types(), strict=True):
        if attribute_type == "nominal":
            table.frame[name] = table.frame[name].replace("?", None).astype("category")
    return replace(table, is_text_source=True)
