"""Compare the `config.json` that `keras_writer` writes with the one that Keras saves."""

import json
import re
import zipfile
from dataclasses import replace

import numpy as np
import pytest

import evowire
from evowire.export import keras_writer
from evowire.export.keras_file import build_end_to_end_model
from evowire.network.backend import load_keras
from tests.export.cases import MODEL_CASES

pytestmark = pytest.mark.keras

# Written as the layer's constructor takes them. Keras expands them when it loads the file.
SHORTHAND_OPTIONS = (".kernel_initializer", ".output_shape", ".activation")


def save_config(keras_model, path):
    """Save `keras_model` to `path`, and return its config.json as `flatten_config` does.

    Generated layer names are replaced by indices, and dtype policies by their names.
    """
    keras_model.save(path)
    with zipfile.ZipFile(path) as archive:
        config = json.loads(archive.read("config.json"))
    generated_names = {}

    def collect_names(node):
        snake_case = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", node["class_name"]).lower()
        name = node["config"]["name"]
        if re.fullmatch(rf"{snake_case}(_\d+)?", name):
            generated_names.setdefault(name, f"layer {len(generated_names)}")
        for layer in node["config"].get("layers", []):
            collect_names(layer)

    def normalize_node(node, key=None):
        if isinstance(node, dict):
            if node.get("class_name") == "DTypePolicy":  # Keras accepts the name for the policy
                return node["config"]["name"]
            if node.get("class_name") == "Functional":  # Keras reads its dtype but never saves it
                assert node["config"].pop("dtype", "float32") == "float32"
            return {key: normalize_node(value, key) for key, value in node.items()}
        if isinstance(node, list):
            return [normalize_node(item, key) for item in node]
        if key in ("name", "keras_history", "input_layers", "output_layers"):
            return generated_names.get(node, node)
        return node

    collect_names(config)
    return flatten_config(normalize_node(config))


def flatten_config(node, path="config"):
    """Return {dotted key path: value} for the scalars, empty dicts and list lengths in `node`."""
    if isinstance(node, dict) and node:
        children = node
    elif isinstance(node, list):
        children = dict(enumerate(node)) | {"length": len(node)}
    else:
        return {path: node}
    values = {}
    for key, child in children.items():
        values |= flatten_config(child, f"{path}.{key}")
    return values


def assert_same_config(model, directory):
    """Assert that `keras_writer`'s config for `model` is a subset of the one that Keras saves.

    `SHORTHAND_OPTIONS` are exempt. After Keras loads and saves the file, both must be equal.
    """
    network, schema, path = model.network, model.schema, directory / "draft.keras"
    expected = save_config(build_end_to_end_model(network, schema), directory / "expected.keras")
    written = save_config(build_end_to_end_model(network, schema, keras=keras_writer), path)
    literal = {key: value for key, value in written.items() if not key.endswith(SHORTHAND_OPTIONS)}
    assert literal == {key: expected.get(key, "absent") for key in literal}
    reloaded = save_config(load_keras().saving.load_model(path), directory / "reloaded.keras")
    assert reloaded == expected


@pytest.mark.parametrize("case", MODEL_CASES)
def test_graph_config_matches_keras(models_by_case, case, tmp_path):
    assert_same_config(models_by_case[case], tmp_path)


def test_dense_stack_config_matches_keras(models_by_case, tmp_path):
    layers = (evowire.Layer("sin", l2=0.01, dropout=0.25), evowire.Layer("mish", l1=0.5))
    input_count, output_count = models_by_case["evolved"].schema.network_shape
    shapes = ((input_count + 1, 3), (4, 2), (3, output_count))
    stack = evowire.Stack(layers, tuple(np.ones(shape, np.float32) for shape in shapes))
    assert_same_config(replace(models_by_case["evolved"], network=stack), tmp_path)
