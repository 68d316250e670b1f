"""Reading files in common dialects and encodings, and rejecting invalid ones."""

import numpy as np
import pandas as pd
import pytest

from evowire import InputError
from evowire.data.tables import frames
from tests.helpers import prepare_dataset

RNG = np.random.default_rng(0)
TABLE = pd.DataFrame(
    {
        "größe": RNG.uniform(-5, 3000, 30).round(2),
        "town": RNG.choice(["Köln", "New York", "São Paulo"], 30),
        "age": np.where(np.arange(30) % 7 == 3, np.nan, RNG.integers(1, 90, 30)),
        "day": pd.Timestamp("2024-01-13") + pd.to_timedelta(RNG.integers(0, 300, 30), "D"),
        "price": RNG.uniform(1, 9, 30).round(3),
    }
)


def format_csv(**options):
    return TABLE.to_csv(**({"index": False} | options))


def write_workbook(path):
    with pd.ExcelWriter(path, engine="openpyxl") as workbook:
        pd.DataFrame().to_excel(workbook, sheet_name="empty")
        TABLE.to_excel(workbook, sheet_name="data", index=False, startrow=3, startcol=2)
        workbook.sheets["data"]["A1"] = "Prices, spring 2024"


def format_grouped_csv(thousands_separator, separator):
    """Return `TABLE` as CSV with digit grouping. A semicolon implies a decimal comma."""
    decimal_separator = "," if separator == ";" else "."
    translation = {ord(","): thousands_separator, ord("."): decimal_separator}
    grouped_texts = TABLE["größe"].map("{:,.2f}".format).str.translate(translation)
    return TABLE.assign(größe=grouped_texts).to_csv(
        index=False, sep=separator, decimal=decimal_separator
    )


CSV_VARIANTS = {
    "clean": format_csv(),
    "tabs": format_csv(sep="\t"),
    "pipes": format_csv(sep="|"),
    "semicolons and decimal commas": format_csv(sep=";", decimal=","),
    "quoted decimal commas": format_csv(decimal=","),
    "thousands": format_grouped_csv(",", ","),
    "german thousands": format_grouped_csv(".", ";"),
    "french thousands": format_grouped_csv("\u202f", ";"),
    "aligned": format_csv(sep=" ", na_rep="?")
    .replace(" ", "   ")
    .replace("New   York", "New York"),
    "windows line ends": format_csv(lineterminator="\r\n"),
    "old mac line ends": format_csv(lineterminator="\r"),
    "title": "Prices, spring 2024\nExported by hand\n\n" + format_csv(),
    "padded title": "Prices,,,,\n,,,,\n" + format_csv(),
    "empty rows and columns": "\n".join(
        f",{line},," for line in format_csv().replace("\n", "\n\n,,,,\n").split("\n")
    ),
    "NA": format_csv(na_rep="NA"),
    "spreadsheet errors": format_csv(na_rep="#DIV/0!"),
    "padding": format_csv().replace(",", " , "),
    "case": format_csv().replace("Köln", "KÖLN", 1).replace("price", "Price "),
    "day first": format_csv(date_format="%d.%m.%Y"),
    "month first": format_csv(date_format="%m/%d/%y"),
    "named months": format_csv(date_format="%d-%b-%Y"),
}
WRITERS = {
    f"{name}.csv": (lambda path, text=text: path.write_bytes(text.encode()))
    for name, text in CSV_VARIANTS.items()
}
WRITERS |= {
    f"{encoding}.txt": (
        lambda path, encoding=encoding: path.write_bytes(format_csv().encode(encoding))
    )
    for encoding in ("utf-8-sig", "utf-16", "cp1252")
}
WRITERS |= {"book.xlsx": write_workbook, "table.parquet": TABLE.to_parquet}


@pytest.mark.parametrize("name", WRITERS)
def test_file_variant_yields_same_dataset_as_dataframe(name, tmp_path):
    WRITERS[name](tmp_path / name)
    actual = prepare_dataset(tmp_path / name, target="price")
    expected = prepare_dataset(TABLE)
    assert actual.schema.columns == expected.schema.columns
    for attribute in ("x", "y", "train_indices", "holdout_indices"):
        np.testing.assert_array_equal(getattr(actual, attribute), getattr(expected, attribute))


@pytest.mark.parametrize("position", ["5", "-1", 5])
def test_first_row_of_headerless_file_is_data(position, tmp_path):
    (tmp_path / "t.csv").write_text(format_csv(header=False))
    np.testing.assert_array_equal(
        prepare_dataset(tmp_path / "t.csv", target=position).y[:, 0], TABLE["price"]
    )


@pytest.mark.parametrize(
    ("cell", "option", "expected_values"),
    [
        ("1,234", "decimal", {"point": 1234, "comma": 1.234}),
        ("1.234", "decimal", {"point": 1.234, "comma": 1234}),
        ("2/1/1970", "dates", {"day-first": 1, "month-first": 31}),
    ],
)
def test_ambiguous_cell_error_names_resolving_option(cell, option, expected_values, tmp_path):
    path = tmp_path / "t.csv"
    path.write_text(
        "a;y\n" + "".join(f"{cell.replace('2', str(2 + i % 5), 1)};{i}\n" for i in range(20))
    )
    with pytest.raises(InputError, match=f"line 2.*--{option}"):
        prepare_dataset(path)
    for choice, expected_value in expected_values.items():
        assert prepare_dataset(path, **{option: choice}).x[0, 0] == expected_value


def test_workbook_with_multiple_tables_requires_sheet_option(tmp_path):
    path = tmp_path / "two.xlsx"
    with pd.ExcelWriter(path) as workbook:
        TABLE.to_excel(workbook, sheet_name="all", index=False)
        TABLE[:20].to_excel(workbook, sheet_name="some", index=False)
    with pytest.raises(InputError, match="--sheet: all, some"):
        prepare_dataset(path)
    assert len(prepare_dataset(path, sheet="Some").x) == 20


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.csv", b"", "empty"),
        ("t.csv", b"\n \n", "empty"),
        ("t.csv", b"a,y\n", "0 rows"),
        ("t.csv", b"a,a,y\n1,2,3\n", "2 columns are named 'a'"),
        ("t.csv", b"a,y\n" + b"1,2\n" * 300 + b"1,2,3\n", "line 302"),
        ("t.csv", b"a,y\n" + b"1,2\n3,4\n" * 20 + b"1,2,3\n", "line 42"),
        ("t.csv", bytes(range(256)) * 9, "not a table"),
        ("t.xlsx", b"junk", "Cannot read"),
        ("t.parquet", b"junk", "Cannot read"),
    ],
)
def test_invalid_file_error_states_cause(name, content, message, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        prepare_dataset(tmp_path / name)


def test_table_over_column_limit_is_rejected(tmp_path):
    (tmp_path / "t.csv").write_text(",".join("1" * (frames.MAX_COLUMNS + 1)))
    with pytest.raises(InputError, match="10,001 columns"):
        prepare_dataset(tmp_path / "t.csv")


def test_utf_8_with_unicode_minus_is_not_decoded_as_cp1252(tmp_path):
    (tmp_path / "t.csv").write_text(
        "a,y\n" + "".join(f"\u2212{i}.5,{i}\n" for i in range(20)), "utf-8"
    )
    assert prepare_dataset(tmp_path / "t.csv").x[3, 0] == -3.5
