"""Export to an Excel workbook with one row of example inputs and prediction formulas."""

import re
from collections.abc import Sequence
from itertools import accumulate
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from xlsxwriter import Workbook
from xlsxwriter.utility import xl_rowcol_to_cell

from evowire.data.schema import Schema
from evowire.data.schema_fields import Column, InputFeature
from evowire.data.tables.cells import normalize_text, parse_plain_numbers
from evowire.errors import InputError
from evowire.export.expressions import Expression, SourceLanguage
from evowire.export.request import ExportRequest
from evowire.network.formulas import build_prediction_formulas
from evowire.network.graph import FeedforwardNetwork

IS_SELF_DESCRIBING = True
# These four are Excel's limits.
_MAX_FORMULA_LENGTH = 8192
_MAX_COLUMNS = 16_384
_MAX_NESTING_DEPTH = 64
_MAX_NUMBER = 9.99e307
_MAX_LITERAL_LENGTH = 127  # Excel allows 255 UTF-16 units, and a character can take two
_MAX_INLINE_LENGTH = 4000  # in characters; a longer subexpression is moved to its own cell
_BOOLEAN_VALUES = {"false": 0, "true": 1}
_UNIX_EPOCH_SERIAL = 25_569  # 1970-01-01 in a spreadsheet's days since the end of 1899
_SECONDS_PER_DAY = 86_400


def _quote_string(text: str) -> str:
    """Return `text` as string literals within Excel's length limit, joined by `&`."""
    literals = []
    # XML cannot hold control characters, so each becomes a call of CHAR.
    pattern = rf"([\x01-\x1f])|([^\x00-\x1f]{{1,{_MAX_LITERAL_LENGTH}}})"
    for control_character, chunk in re.findall(pattern, text):
        if control_character:
            literals.append(f"CHAR({ord(control_character)})")
        else:
            literals.append('"' + chunk.replace('"', '""') + '"')
    return "&".join(literals) or '""'


def _fits_in_cell(formula: str) -> bool:
    """Return whether `formula` is within Excel's limits of length and nesting."""
    parentheses = re.findall(r"[()]", re.sub(r'"[^"]*"', "", formula))
    depths = accumulate(1 if parenthesis == "(" else -1 for parenthesis in parentheses)
    length = len(formula.encode("utf-16-le")) // 2
    return length < _MAX_FORMULA_LENGTH and max(depths, default=0) <= _MAX_NESTING_DEPTH


class _ExcelLanguage(SourceLanguage):
    function_templates: ClassVar = {
        "exp": "EXP({})",
        "tanh": "TANH({})",
        "erf": "ERF({})",
        "sin": "SIN({})",
        "log": "LN({})",
        "sqrt": "SQRT({})",
        "log1p": "LN(1 + {})",
        "where_greater": "IF({} > {}, {}, {})",
        "clip_value": "MEDIAN({}, {}, {})",
        "maximum": "MAX({}, {})",
    }

    def __init__(self, schema: Schema, column_indices: list[int], max_inline_length: int) -> None:
        self.schema = schema
        self.column_indices = column_indices
        self.max_inline_length = max_inline_length
        self.intermediates: list[Expression] = []  # each gets a cell after the outputs

    def format_number(self, value: float) -> str:
        return f"{np.clip(value, -_MAX_NUMBER, _MAX_NUMBER):.15G}"

    def _format_match(self, cell: str, label: str, all_labels: Sequence[str] = ()) -> str:
        """Return an Excel condition that `cell` equals `label` and no other label in `all_labels`.

        Numbers and booleans are compared by value, since their text depends on the locale.
        """
        other_labels = [other_label for other_label in all_labels if other_label != label]
        literal = _quote_string(normalize_text(label))
        text_match = f"TRIM({cell})={literal}"
        if label.casefold() in map(str.casefold, other_labels):
            text_match = f"EXACT(TRIM({cell}), {literal})"
        bit = _BOOLEAN_VALUES.get(label.lower())
        if bit is not None:
            if str(bit) in other_labels:
                return f"IF(ISLOGICAL({cell}), {cell}+0={bit}, {text_match})"
            is_typed = f"OR(ISLOGICAL({cell}), ISNUMBER({cell}))"
            return f'IF({is_typed}, {cell}+0={bit}, OR({text_match}, TRIM({cell})="{bit}"))'
        numbers = parse_plain_numbers([label]).tolist()
        if not numbers:
            return text_match
        number = numbers[0]
        # The label "01" must not match the number 1 if "1" is another label.
        if label != normalize_text(number) and number in parse_plain_numbers(other_labels):
            return f"AND(ISTEXT({cell}), {text_match})"
        return f"IF(ISNUMBER({cell}), {cell}={self.format_number(number)}, {text_match})"

    def read_input(self, feature: InputFeature) -> Any:
        column = self.schema.columns[feature.column_index]
        cell = xl_rowcol_to_cell(1, self.column_indices.index(feature.column_index))
        is_missing = f'TRIM({cell})=""'
        if self.schema.missing_markers:
            matches = [self._format_match(cell, marker) for marker in self.schema.missing_markers]
            is_missing = f"OR({', '.join([is_missing, *matches])})"
        if feature.match_value == "missing":
            return self.make_constant(f"IF({is_missing}, 1, 0)")
        if feature.match_value is not None:
            label = column.categories[feature.match_value]
            condition = self._format_match(cell, label, column.categories)
            return self.make_constant(f"IF({condition}, 1, 0)")
        x = self.make_constant(cell)
        if column.kind == "time":
            x = x * _SECONDS_PER_DAY
        elif column.kind == "number":  # implicit conversion would parse text by the locale
            separator = "," if self.schema.decimal_separator == "comma" else "."
            x = self.make_constant(
                f'IF(ISTEXT({cell}), _xlfn.NUMBERVALUE({cell}, "{separator}", " "), {cell})'
            )
        epoch = _UNIX_EPOCH_SERIAL if column.kind == "date" else 0
        # Even 0 is subtracted: invalid text must give an error, and MEDIAN would skip it.
        x = x - (column.origin + epoch)
        imputed = f"IF({is_missing}, {self.format_number(feature.fill_value)}, {x.text})"
        return self.clip_value(imputed, feature.clip_min, feature.clip_max)

    def compute_max(self, values: list[Expression]) -> Expression:
        return self.make_constant(f"MAX({', '.join(value.text for value in values)})")

    def shorten_expression(self, expression: Expression) -> Expression:
        """Return `expression`, or a cell reference if it exceeds `_MAX_INLINE_LENGTH` characters.

        The referenced expression is appended to `intermediates`.
        """
        if len(expression.text) > _MAX_INLINE_LENGTH:
            return self.bind_variable(expression)
        return expression

    def bind_variable(self, x: Expression) -> Expression:
        if len(x.text) <= self.max_inline_length or x.text.isalnum():
            return x
        self.intermediates.append(x)
        header_count = len(self.column_indices) + len(self.schema.export_output_names)
        return self.make_constant(xl_rowcol_to_cell(1, header_count + len(self.intermediates)))


def _make_example_cell(column: Column) -> tuple[float, Any, str]:
    """Return an example raw value of `column`, its cell value, and the cell's number format."""
    if column.categories:
        return 0.0, column.categories[0], "General"
    midpoint = (column.train_min + column.train_max) / 2
    value = midpoint + column.origin
    if column.kind == "date":
        return midpoint, value + _UNIX_EPOCH_SERIAL, "yyyy-mm-dd"
    if column.kind == "time":
        return midpoint, value / _SECONDS_PER_DAY, "[h]:mm:ss"
    return midpoint, value, "General"


def write_export(
    network: FeedforwardNetwork, schema: Schema, path: Path, request: ExportRequest
) -> None:
    if path.suffix != ".xlsx":
        raise InputError(
            f"Spreadsheets open only files that end in .xlsx, but --out is {request.path}. "
            "Change its extension."
        )
    column_indices = schema.get_used_columns(network.used_inputs)
    # Try one formula for each output first, and then a cell for each intermediate value.
    for max_inline_length in (_MAX_INLINE_LENGTH, 0):
        language: Any = _ExcelLanguage(schema, column_indices, max_inline_length)
        formulas = build_prediction_formulas(network, schema, language)
        intermediates = language.intermediates
        all_fit = all(_fits_in_cell(formula.text) for formula in (*formulas, *intermediates))
        if all_fit and not intermediates:
            break
    if not all_fit:
        raise InputError(
            f"A formula of this network exceeds Excel's limit of {_MAX_FORMULA_LENGTH:,} "
            "characters. Shorten the longest category labels, or pick a smaller network."
        )
    header = [schema.columns[index].name for index in column_indices]
    header += schema.export_output_names
    if len(header) + len(intermediates) >= _MAX_COLUMNS:
        raise InputError(
            f"This network is too large for a spreadsheet of {_MAX_COLUMNS:,} columns. "
            "Pick a smaller one."
        )
    raw_rows = np.zeros((1, len(schema.columns)))
    with Workbook(path, {"strings_to_formulas": False, "strings_to_urls": False}) as workbook:
        sheet = workbook.add_worksheet("evowire")
        sheet.write_row(0, 0, header, workbook.add_format({"bold": True}))
        sheet.set_column(0, len(header) - 1, 14)
        for sheet_column, column_index in enumerate(column_indices):
            raw_value, cell_value, number_format = _make_example_cell(schema.columns[column_index])
            raw_rows[0, column_index] = raw_value
            cell_format = workbook.add_format({"num_format": number_format})
            sheet.write(1, sheet_column, cell_value, cell_format)
        predictions = network.predict_targets(raw_rows, schema)
        if schema.classes or schema.anomaly:
            predictions = schema.to_export_outputs(predictions)
        for index, prediction in enumerate(predictions[0]):
            sheet_column = len(column_indices) + index
            sheet.write_formula(1, sheet_column, formulas[index].text, value=prediction)
        for step_number, intermediate in enumerate(intermediates, 1):
            sheet.write(0, len(header) + step_number, f"step {step_number}")
            sheet.write_formula(1, len(header) + step_number, intermediate.text, value="")
