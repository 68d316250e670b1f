"""An export that fails its check is an error, and changes no file."""

from dataclasses import replace

import numpy as np
import pytest

import evowire
from evowire.export import c_fixed, verification
from evowire.integer import program
from tests.export.cases import require_tool
from tests.helpers import make_numeric_table, prepare_dataset


def read_tree(directory):
    return {path: path.is_file() and path.read_bytes() for path in directory.rglob("*")}


def assert_export_fails(model, format_name, directory, name, message):
    """Assert that exporting to an existing and to a new path raises, and changes no file."""
    expected = read_tree(directory)
    for path in (directory / name, directory / "new" / name):
        with pytest.raises(evowire.EvoWireError, match=message):
            model.export(format_name, path)
    assert read_tree(directory) == expected


@pytest.mark.toolchain
@pytest.mark.parametrize(
    ("format_name", "name"),
    [("c", "m.c"), ("keras", "m.keras"), ("onnx", "m.onnx"), ("python", "m.py")],
)
def test_float_export_that_differs_is_an_error(
    regression_run, format_name, name, tmp_path, monkeypatch
):
    require_tool("cc")
    regression_run.export(format_name, tmp_path / name, max_synapses=4)
    verify_export = verification.verify_export

    def verify_with_offset(runtime, *arguments):
        verify_export(lambda raw: np.asarray(runtime(raw)) + 0.1, *arguments)

    monkeypatch.setattr(verification, "verify_export", verify_with_offset)
    assert_export_fails(regression_run, format_name, tmp_path, name, "differs from predict")


def test_one_wrong_output_among_many_is_an_error():
    schema = prepare_dataset(make_numeric_table()).schema
    schema = replace(schema, targets=schema.targets * 30)
    network = evowire.random_network(3, 0, 30, probability=1)
    verification.verify_export(lambda raw: network.predict_targets(raw, schema), network, schema)
    with pytest.raises(evowire.EvoWireError, match="differs from predict"):
        verification.verify_export(
            lambda raw: network.predict_targets(raw, schema) + np.eye(30)[7], network, schema
        )


@pytest.mark.toolchain
@pytest.mark.parametrize(("format_name", "name"), [("c-fixed", "m.c"), ("arduino", "Model")])
@pytest.mark.parametrize(
    ("replacement", "message"), [("outputs[0]++;", "self-test"), ("syntax error", "compile")]
)
def test_broken_c_is_an_error(
    regression_run, format_name, name, replacement, message, tmp_path, monkeypatch
):
    require_tool("cc")
    regression_run.export(format_name, tmp_path / name)
    generate_code = c_fixed.generate_predict_source

    def generate_broken_code(*arguments):
        return generate_code(*arguments).replace("(void)inputs;", replacement)

    monkeypatch.setattr(c_fixed, "generate_predict_source", generate_broken_code)
    assert_export_fails(regression_run, format_name, tmp_path, name, message)


def test_inaccurate_integer_network_is_an_error(regression_run, tmp_path, monkeypatch):
    regression_run.export("c-fixed", tmp_path / "m.c")
    monkeypatch.setattr(
        program.IntegerProgram, "compute_outputs", lambda _, inputs: np.zeros((len(inputs), 1), int)
    )
    assert_export_fails(regression_run, "c-fixed", tmp_path, "m.c", "cannot be quantized")


def test_library_properties_follow_the_specification(regression_run, tmp_path):
    name = "N" * 63
    text = regression_run.export("arduino", tmp_path / name)[0].read_text()
    fields = dict(line.split("=", 1) for line in text.splitlines())
    required = "name version author maintainer sentence paragraph category url architectures"
    assert all(fields[field] for field in required.split())
    assert fields["name"] == name and fields["url"].startswith("https://")
    assert (tmp_path / name / "src" / fields["includes"]).is_file()
    assert_export_fails(regression_run, "arduino", tmp_path, name + "N", "at most 63")
    assert_export_fails(regression_run, "arduino", tmp_path, "Arduino", "reserved")
