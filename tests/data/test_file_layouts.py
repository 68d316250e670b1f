"""Separators, preambles and column positions of text files and spreadsheets."""

import numpy as np
import pandas as pd
import pytest

from evowire import InputError
from evowire.data.loading import load_prediction_rows
from tests.helpers import prepare_dataset, run_cli, run_small_search

VALUES = np.random.default_rng(0).uniform(1, 9, (120, 3)).round(4)
TABLE = pd.DataFrame(VALUES, columns=["force", "speed", "strain"])
HEADER = "force,speed,strain\n"
LVM_PREAMBLE = (
    "LabVIEW Measurement\t\nWriter_Version\t2\nSeparator\tTab\nOperator\tforce\n"
    "Time\t10:11:12\n***End_of_Header***\t\n\t\nChannels\t2\t\t\nSamples\t120\t120\t\n"
    "Y_Unit_Label\tVolts\tAmps\t\nDelta_X\t0.01\t0.01\t\n***End_of_Header***\t\t\t\n"
)
LONG_PREAMBLE = "".join(f"setting {i},{i}\n" for i in range(300))


def format_rows(template, values=VALUES):
    return "".join(template.format(*row) + "\n" for row in values)


def write_text(tmp_path, text):
    path = tmp_path / "table.txt"
    path.write_text(text, "utf-8", newline="")
    return path


def parse_cell(text):
    """Return `text` as a typed spreadsheet cell: a float, a string, or None if it is empty."""
    return float(text) if text[:1].isdigit() else text or None


def write_grid(tmp_path, suffix, text):
    """Write comma-separated `text` unchanged if `suffix` is "txt", or else as a spreadsheet."""
    if suffix == "txt":
        return write_text(tmp_path, text)
    rows = [list(map(parse_cell, line.split(","))) for line in text.splitlines()]
    frame = pd.DataFrame(dict(enumerate(row)) for row in rows)  # The rows differ in length.
    frame.to_excel(tmp_path / "table.xlsx", header=False, index=False)
    return tmp_path / "table.xlsx"


def read_prediction_values(path, dataset, **read_options):
    """Return the raw values that `predict` reads from `path` for the inputs of `dataset`."""
    columns = dataset.schema.columns
    indices = [index for index, column in enumerate(columns) if column.kind != "left out"]
    raw_rows, *_ = load_prediction_rows(path, dataset.schema, indices, **read_options)
    return raw_rows[:, indices]


def assert_reads_values(path, expected=VALUES, **options):
    """Assert that training with `options`, and `predict` without them, both read `expected`."""
    dataset = prepare_dataset(path, **options)
    is_input = [column.kind != "left out" for column in dataset.schema.columns]
    np.testing.assert_array_equal(np.c_[dataset.x[:, is_input], dataset.y], expected)
    np.testing.assert_array_equal(read_prediction_values(path, dataset), expected[:, :-1])
    return dataset


@pytest.mark.parametrize("has_header", [False, True])
@pytest.mark.parametrize(
    "template",
    [
        "{},{},{};",
        "{},{},{};;\r",
        "{}, {}, {} ; ",
        "{},{},{},;",
        "{}\t{}\t{};",
        "{} {} {};",
        "{};{};{};",
        "{};{};{},",
        "{},{},{}|",
        "{},{},{}\t",
        "\t{},{},{}",
    ],
)
def test_line_terminator_is_not_the_separator(template, has_header, tmp_path):
    header = format_rows(template, [TABLE.columns]) if has_header else ""
    assert_reads_values(write_text(tmp_path, header + format_rows(template)))


def test_header_without_line_terminator_is_accepted(tmp_path):
    path = write_text(tmp_path, HEADER + format_rows("{},{},{};"))
    assert_reads_values(path, target="strain")


@pytest.mark.parametrize("header", ["", "force;strain\n", "force;\n"])
def test_decimal_comma_before_an_empty_cell_is_one_number(header, tmp_path):
    dataset = prepare_dataset(TABLE[["force", "strain"]])
    path = write_text(tmp_path, header + format_rows("{:.4f};").replace(".", ","))
    np.testing.assert_array_equal(read_prediction_values(path, dataset), VALUES[:, :1])


@pytest.mark.parametrize("target", ["strain", "-2"])
@pytest.mark.parametrize(
    "text",
    [
        LVM_PREAMBLE + "X_Value\tforce\tspeed\tstrain\tComment\n" + format_rows("\t{}\t{}\t{}"),
        LVM_PREAMBLE + "force\tspeed\tstrain\tComment\n" + format_rows("{}\t{}\t{}"),
        "Site,North,Gate\nforce,speed,strain,Comment\n" + format_rows("{},{},{}"),
        "Rate,50,Hz\nforce,speed,strain,Comment\nN,m/s,mm\n" + format_rows("{},{},{}"),
    ],
    ids=["empty first column", "filled first column", "words", "units"],
)
def test_header_may_be_longer_than_the_rows(text, target, tmp_path):
    dataset = assert_reads_values(write_text(tmp_path, text), target=target)
    assert dataset.schema.targets[0].name == "strain"


def test_sparse_last_column_is_accepted(tmp_path):
    lines = format_rows("{},{},{}").splitlines()
    lines[50] += ",slipped"
    path = write_text(tmp_path, "force,speed,strain,Comment\n" + "\n".join(lines))
    assert_reads_values(path, target="strain", ignore="Comment")


@pytest.mark.parametrize(
    "preamble",
    [LVM_PREAMBLE.replace("\t", ","), "Operator,Ann\n\n", "Operator,Ann\nRate,50\nMode,fast\n\n"],
    ids=["lvm", "blank line", "settings"],
)
def test_preamble_may_be_as_wide_as_the_table(preamble, tmp_path):
    path = write_text(tmp_path, preamble + "force,speed\n" + format_rows("{},{}"))
    assert assert_reads_values(path, VALUES[:, :2]).schema.table_columns == ("force", "speed")


def test_long_row_is_rejected_below_a_wide_title(tmp_path):
    text = "a,b,c,d,5,6\n" + HEADER + format_rows("{},{},{}") * 2 + "1,2,5,3\n"
    with pytest.raises(InputError, match="line 243 has 4 cells"):
        prepare_dataset(write_text(tmp_path, text))


@pytest.mark.parametrize("has_header", [False, True])
@pytest.mark.parametrize(
    ("option", "separator"),
    [(":", ":"), ("§", "§"), ("^", "^"), ("tab", "\t"), ("\\t", "\t"), ("space", "  ")],
)
def test_separator_option_accepts_characters_and_aliases(option, separator, has_header, tmp_path):
    path = write_text(
        tmp_path, TABLE.to_csv(index=False, header=has_header).replace(",", separator)
    )
    assert_reads_values(path, separator=option)


def test_separator_option_overrides_detection(tmp_path):
    text = "force,N:speed,rpm:strain,mm\n" + format_rows("{:.4f}:{:.4f}:{:.4f}").replace(".", ",")
    assert_reads_values(write_text(tmp_path, text), separator=":")


@pytest.mark.parametrize("suffix", ["txt", "xlsx"])
@pytest.mark.parametrize("preamble", [LONG_PREAMBLE, '"open\n\n1,2,3\n'], ids=["long", "numbers"])
def test_skip_rows_option_skips_preamble(preamble, suffix, tmp_path):
    path = write_grid(tmp_path, suffix, preamble + HEADER + format_rows("{},{},{}"))
    dataset = assert_reads_values(path, skip_rows=preamble.count("\n"))
    np.testing.assert_array_equal(read_prediction_values(TABLE, dataset), VALUES[:, :2])
    clean_path = write_grid(tmp_path, suffix, TABLE.to_csv(index=False))
    np.testing.assert_array_equal(read_prediction_values(clean_path, dataset), VALUES[:, :2])


def test_skip_rows_skips_json_metadata(tmp_path):
    path = write_text(tmp_path, '{"rate": 50}\n' + TABLE.to_csv(index=False))
    assert_reads_values(path, skip_rows=1)


@pytest.mark.parametrize(("last_line", "message"), [("1,x,3", "line 244"), ("1,2,3,4", "line 244")])
def test_line_numbers_count_skipped_lines(last_line, message, tmp_path):
    path = write_text(tmp_path, "a\nb\n" + HEADER + format_rows("{},{},{}") * 2 + last_line)
    with pytest.raises(InputError, match=message):
        prepare_dataset(path, skip_rows=2)


def test_predict_command_accepts_separator_and_skip_rows(tmp_path):
    run = run_small_search(TABLE, out=tmp_path / "run")
    path = write_text(tmp_path, "7:7\n" + format_rows("{}:{}"))
    output_path = tmp_path / "out.csv"
    run_cli("predict", run.path, path, "--separator", ":", "--skip-rows", 1, "--out", output_path)
    np.testing.assert_allclose(pd.read_csv(output_path)["strain"], run.predict(TABLE), rtol=1e-5)


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (TABLE.to_csv(index=False, sep=":"), {}, "--separator"),
        (TABLE.to_csv(index=False, sep="~", header=False), {"window": 3}, "--separator"),
        (LONG_PREAMBLE + TABLE.to_csv(index=False), {}, "--skip-rows"),
        (LONG_PREAMBLE + "force,speed\n" + format_rows("{},{}"), {}, "--skip-rows 300 "),
        ("1,2,3\n" + TABLE.to_csv(index=False), {}, "--skip-rows"),
        ("1,2,3\n" + TABLE.to_csv(index=False), {"target": "strain"}, "--skip-rows"),
        (TABLE.to_csv(index=False), {"skip_rows": 500}, "no rows after --skip-rows 500"),
        (TABLE.to_csv(index=False), {"separator": "::"}, "--separator cannot be '::'"),
    ],
    ids=range(8),
)
def test_layout_error_names_the_option(text, options, message, tmp_path):
    with pytest.raises(InputError, match=message):
        prepare_dataset(write_text(tmp_path, text), **options)


@pytest.mark.parametrize("options", [{"separator": ";"}, {"skip_rows": 1}])
def test_text_options_are_rejected_for_other_formats(options, tmp_path):
    TABLE.to_parquet(tmp_path / "table.parquet")
    TABLE.to_json(tmp_path / "table.jsonl", orient="records", lines=True)
    np.savez(tmp_path / "table.npz", x=VALUES[:, :2], y=VALUES[:, 2])
    sources = [TABLE, *tmp_path.iterdir()]
    if "separator" in options:
        sources.append(write_grid(tmp_path, "xlsx", TABLE.to_csv(index=False)))
    dataset = prepare_dataset(TABLE)
    (option_name,) = options
    message = f"--{option_name.replace('_', '-')} is for"
    for source in sources:
        with pytest.raises(InputError, match=message):
            prepare_dataset(source, **options)
        with pytest.raises(InputError, match=message):
            read_prediction_values(source, dataset, **options)


@pytest.mark.parametrize("suffix", ["txt", "xlsx"])
@pytest.mark.parametrize("has_header", [False, True])
def test_positions_count_empty_columns(has_header, suffix, tmp_path):
    header = ",force,,speed,batch,,strain,\n" if has_header else ""
    rows = format_rows(",{0},,{1},{3:.0f},,{2},", np.c_[VALUES, np.arange(120) % 12])
    path = write_grid(tmp_path, suffix, header + rows)
    names = ["force", "speed", "batch", "strain"]
    if not has_header:
        names = ["column_2", "column_4", "column_5", "column_7"]
    force, speed, batch, strain = names
    for positional_options, named_options in [
        ({"target": 4, "ignore": "1,2"}, {"target": speed, "ignore": force}),
        ({"target": -6, "inputs": "4,-1"}, {"target": force, "inputs": [speed, strain]}),
        ({"log": 2, "categorical": -3}, {"log": force, "categorical": batch}),
        ({"group": 5}, {"group": batch}),
        ({"window": 3, "ahead": 4}, {"window": 3, "ahead": speed}),
    ]:
        actual = prepare_dataset(path, **positional_options)
        expected = prepare_dataset(path, **named_options)
        assert actual.schema.columns == expected.schema.columns
        assert actual.schema.inputs == expected.schema.inputs
        np.testing.assert_array_equal(actual.y, expected.y)
    np.testing.assert_array_equal(prepare_dataset(path, target=4).y[:, 0], VALUES[:, 1])
    with pytest.raises(InputError, match="--target 3 is column 3 of the file, which is empty"):
        prepare_dataset(path, target=3)


def test_margin_notes_are_not_parsed_as_columns(tmp_path):
    notes = ["Record Length,120,", "Sample Interval,0.004,", "Source,CH1,", "Scale,2,"]
    notes += [",,"] * (len(VALUES) - len(notes))
    lines = zip(notes, format_rows("{},{},{}").splitlines(), strict=True)
    path = write_text(tmp_path, "".join(f"{note},{row},\n" for note, row in lines))
    dataset = assert_reads_values(path, target=6)
    path = write_text(tmp_path, "\n".join(path.read_text().splitlines()[:3]))
    np.testing.assert_array_equal(read_prediction_values(path, dataset), VALUES[:3, :2])


@pytest.mark.parametrize("suffix", ["txt", "xlsx"])
@pytest.mark.parametrize(
    ("training_template", "target", "line", "expected"),
    [
        ("{},{},{}", 3, "1,,3", [1, np.nan]),
        ("{},{},{}", 3, ",2,3", [np.nan, 2]),
        ("{},{},{}", 3, "1,2,", [1, 2]),
        ("{},{},{}", 1, ",2,3", [2, 3]),
        ("{},{},{}", 1, "2,3", [2, 3]),
        ("{},,{},{}", 4, "1,,2,3", [1, 2]),
        ("{},,{},{}", 4, "1,,2", [1, 2]),
        ("{},,{},{}", 4, "1,2,3", [1, 2]),
        ("{},,{},{}", 4, ",,2,3", [np.nan, 2]),
        (",{},{},{}", 4, ",1,2", [1, 2]),
    ],
)
def test_predict_matches_headerless_columns_by_position(
    training_template, target, line, expected, suffix, tmp_path
):
    dataset = prepare_dataset(write_text(tmp_path, format_rows(training_template)), target=target)
    path = write_grid(tmp_path, suffix, f"{line}\n" * 2)
    np.testing.assert_array_equal(read_prediction_values(path, dataset), [expected] * 2)


def test_predict_rejects_an_ambiguous_empty_last_column(tmp_path):
    with pytest.raises(InputError, match="Add a header"):
        read_prediction_values(
            write_text(tmp_path, "1,2,\n"), prepare_dataset(TABLE, target="force")
        )


def test_predict_does_not_parse_categorical_row_as_header(tmp_path):
    table = pd.DataFrame({"a": ["x", "a"] * 60, "b": ["z", "b", "x"] * 40, "y": VALUES[:, 0]})
    dataset = prepare_dataset(table)
    path = write_text(tmp_path, table.to_csv(index=False, header=False))
    np.testing.assert_array_equal(read_prediction_values(path, dataset), dataset.x)


@pytest.mark.parametrize("header", ["site,force\n", "site,force,Comment\n"])
def test_preamble_is_detected_above_categorical_first_column(header, tmp_path):
    rows = format_rows("north,{0}\nsouth,{1}")
    dataset = prepare_dataset(
        write_text(tmp_path, "Serial,12\nRate,50\n" + header + rows), target=2
    )
    np.testing.assert_array_equal(dataset.y[:, 0], VALUES[:, :2].ravel())


def test_target_name_distinguishes_header_from_units_row(tmp_path):
    path = write_text(tmp_path, HEADER + "\nN,m/s,mm\n" + format_rows("{},{},{}"))
    assert_reads_values(path, target="strain")


def test_trailing_separator_may_start_below_the_sample(tmp_path):
    path = write_text(tmp_path, format_rows("{},{},{};") * 2 + format_rows("{},{},{},;"))
    assert_reads_values(path, np.tile(VALUES, (3, 1)))


@pytest.mark.parametrize("template", ["({}),{},{}", "{}-,{},{}"])
def test_first_row_with_accounting_negatives_is_data(template, tmp_path):
    text = format_rows(template, VALUES[:1]) + format_rows("{},{},{}", VALUES[1:])
    expected = VALUES.copy()
    expected[0, 0] *= -1
    assert_reads_values(write_text(tmp_path, text), expected)


def test_header_that_resembles_data_is_reported(tmp_path):
    dataset = prepare_dataset(write_text(tmp_path, "about 1,2.5,3.5\n" + format_rows("{},{},{}")))
    assert any("--no-header" in note for note in dataset.notes)


@pytest.mark.parametrize("row_name", ["{}", "car {}x"])
@pytest.mark.parametrize("separator", [" ", "\t", ","])
def test_unnamed_row_name_column_does_not_shift_header(row_name, separator, tmp_path):
    lines = [separator.join(['"a"', '"b"', '"y"'])]
    for number in range(1, 41):
        cells = [f'"{row_name.format(number)}"', number / 8, number % 7 + 0.5, number**2 / 4]
        lines.append(separator.join(map(str, cells)))
    path = tmp_path / "table.txt"
    path.write_text("\n".join(lines))
    dataset = prepare_dataset(path, target="a")
    assert dataset.y[:, 0].tolist() == [number / 8 for number in range(1, 41)]
