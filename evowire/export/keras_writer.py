"""A NumPy implementation of the Keras API subset that saves a feedforward network as `.keras`.

It avoids the time of importing Keras. Tests load the saved files in Keras itself.
"""

import io
import json
import re
import zipfile
from collections import Counter, defaultdict
from collections.abc import Callable
from functools import cached_property, partial, reduce
from importlib.metadata import version
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from evowire.algebra import NUMPY_ALGEBRA
from evowire.network.neurons import apply_activation

_NUMPY_FUNCTIONS = {"erf": NUMPY_ALGEBRA.erf, "relu": partial(np.maximum, 0)}
_NUMPY_FUNCTIONS["softmax"] = lambda x: np.exp(x - np.logaddexp.reduce(x, -1, keepdims=True))


def _apply_activation(x: Any, activation: Any = None) -> Any:
    if isinstance(activation, dict):
        name = activation["config"]
        return (_NUMPY_FUNCTIONS.get(name) or getattr(np, name))(x)
    return apply_activation(activation or "linear", x)


def _apply_dense(x: Any, weights: list[np.ndarray], options: dict[str, Any]) -> Any:
    kernel, *biases = weights
    return _apply_activation(x @ kernel + sum(biases), options.get("activation"))


def _crop_steps(x: Any, weights: list[np.ndarray], options: dict[str, Any]) -> Any:
    start_crop, end_crop = options["cropping"]
    return x[:, start_crop : x.shape[1] - end_crop]


# The forward pass of each layer class, as a function of (input, weights, options).
_LAYER_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "Activation": lambda x, weights, options: _apply_activation(x, options["activation"]),
    "Add": lambda x, weights, options: reduce(np.add, x),
    "Concatenate": lambda x, weights, options: np.concatenate(x, options.get("axis", -1)),
    "Cropping1D": _crop_steps,
    "Dense": _apply_dense,
    "Dropout": lambda x, weights, options: x,
    "EinsumDense": lambda x, weights, options: np.einsum(options["equation"], x, *weights),
    "Flatten": lambda x, weights, options: x.reshape(len(x), -1),
    "GlobalAveragePooling1D": lambda x, weights, options: x.mean(axis=1),
    "GlobalMaxPooling1D": lambda x, weights, options: x.max(axis=1),
    "Maximum": lambda x, weights, options: reduce(np.maximum, x),
    "Minimum": lambda x, weights, options: reduce(np.minimum, x),
    "Multiply": lambda x, weights, options: reduce(np.multiply, x),
    "Permute": lambda x, weights, options: x.transpose(0, *options["dims"]),
    "Rescaling": lambda x, weights, options: (
        x * np.float32(options["scale"]) + np.float32(options["offset"])
    ),
    "Reshape": lambda x, weights, options: x.reshape(len(x), *options["target_shape"]),
}


def _serialize_object(module: str, class_name: str, config: Any) -> dict[str, Any]:
    return {"module": module, "class_name": class_name, "config": config, "registered_name": None}


class Layer:
    """A substitute for a Keras layer and its symbolic output tensor.

    A call on other layers stores them as its only inputs and returns `self`. A call on a NumPy
    array returns the computed output.
    """

    module_name = "keras.layers"

    def __init__(self, class_name: str, **options: Any) -> None:
        self.class_name = class_name
        self.name = options.pop("name", None)
        self.options = options
        self.weights: list[np.ndarray] = []
        self.layers: list[Layer] = []
        self.call_inputs: Any = []

    def __call__(self, inputs: Any) -> Any:
        if isinstance(inputs, np.ndarray):
            return self.compute_output(inputs)
        self.call_inputs = inputs
        return self

    @property
    def inbound_layers(self) -> list[Layer]:
        return self.call_inputs if isinstance(self.call_inputs, list) else [self.call_inputs]

    def set_weights(self, weights: list[np.ndarray]) -> None:
        self.weights = [np.asarray(array, np.float32) for array in weights]

    def compute_output(self, x: Any) -> np.ndarray:
        with np.errstate(all="ignore"):
            return np.asarray(
                _LAYER_FUNCTIONS[self.class_name](x, self.weights, self.options), np.float32
            )

    def map_inbound_layers(self, function: Callable[[Layer], Any]) -> Any:
        if isinstance(self.call_inputs, list):
            return [function(layer) for layer in self.call_inputs]
        return function(self.call_inputs)

    @cached_property
    def shape(self) -> tuple[int | None, ...]:
        zeros = self.map_inbound_layers(lambda source: np.zeros((1, *source.shape[1:]), np.float32))
        return self.options.get("batch_shape") or (None, *self.compute_output(zeros).shape[1:])

    def build_config(self, name_counts: Counter[str]) -> dict[str, Any]:
        if not self.name:
            self.name = _generate_unique_name(self.class_name, name_counts)
        # Without a dtype, a layer takes the global policy of the program that loads it.
        options = {"name": self.name, "dtype": "float32"} | self.options
        return _serialize_object(self.module_name, self.class_name, options)

    def write_weights(self, group: Any) -> None:
        """Write the weights to the HDF5 `group`, under the paths at which Keras looks for them.

        A sublayer's path is its class name and its index among the layers of that class.
        """
        variables_group = group.create_group("vars")
        for index, array in enumerate(self.weights):
            variables_group[str(index)] = array
        name_counts: Counter[str] = Counter()
        for layer in self.layers:
            layer_name = _generate_unique_name(layer.class_name, name_counts)
            layer.write_weights(group.create_group(f"layers/{layer_name}"))

    def save(self, path: Path) -> None:
        weights_buffer = io.BytesIO()
        with h5py.File(weights_buffer, "w") as root_group:
            self.write_weights(root_group)
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr("metadata.json", json.dumps({"keras_version": version("keras")}))
            archive.writestr("config.json", json.dumps(self.build_config(Counter())))
            archive.writestr("model.weights.h5", weights_buffer.getvalue())


def _generate_unique_name(class_name: str, name_counts: Counter[str]) -> str:
    name = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", class_name).lower()
    name_counts[name] += 1
    return name if name_counts[name] == 1 else f"{name}_{name_counts[name] - 1}"


def Input(shape: tuple[int, ...], name: str | None = None) -> Layer:
    return Layer("InputLayer", batch_shape=(None, *shape), name=name)


class Sequential(Layer):
    module_name = "keras"

    def __init__(self, layers: list[Layer], name: str) -> None:
        super().__init__("Sequential", name=name)
        self.input, *self.layers = layers

    def set_weights(self, weights: list[np.ndarray]) -> None:
        dense_layers = [layer for layer in self.layers if layer.class_name == "Dense"]
        for index, layer in enumerate(dense_layers):
            layer.set_weights(weights[2 * index : 2 * index + 2])

    def compute_output(self, x: Any) -> np.ndarray:
        for layer in self.layers:
            x = layer.compute_output(x)
        return np.asarray(x)

    def build_config(self, name_counts: Counter[str]) -> dict[str, Any]:
        self.options = {
            "layers": [layer.build_config(name_counts) for layer in (self.input, *self.layers)]
        }
        return super().build_config(name_counts) | {
            "build_config": {"input_shape": self.input.shape}
        }


class Model(Layer):
    module_name = "keras.src.models.functional"  # as Keras itself writes it

    def __init__(self, inputs: Layer, outputs: Layer, name: str | None = None) -> None:
        """Collect the ancestors of `outputs`, and `outputs` itself, in `layers` in Keras's order.

        That order is by decreasing depth from `outputs`, with ties in depth-first preorder.
        """
        super().__init__("Functional", name=name)
        preorder: dict[Layer, None] = {}  # an ordered set
        postorder = []
        stack = [outputs]
        while stack:
            layer = stack[-1]
            preorder.setdefault(layer)
            unvisited = [source for source in layer.inbound_layers if source not in preorder]
            if unvisited:
                stack.append(unvisited[0])
            else:
                postorder.append(stack.pop())
        depths = defaultdict[Layer, int](int)
        for layer in reversed(postorder):
            for source in layer.inbound_layers:
                depths[source] = max(depths[source], depths[layer] + 1)
        self.layers = sorted(preorder, key=lambda layer: -depths[layer])

    def compute_output(self, x: Any) -> np.ndarray:
        values = {self.layers[0]: x}
        for layer in self.layers[1:]:
            values[layer] = layer.compute_output(layer.map_inbound_layers(values.__getitem__))
        return np.asarray(values[self.layers[-1]])

    def build_config(self, name_counts: Counter[str]) -> dict[str, Any]:
        layer_configs = [layer.build_config(name_counts) for layer in self.layers]
        for layer, layer_config in zip(self.layers, layer_configs, strict=True):
            inbound_nodes = []
            if layer.inbound_layers:
                arguments = [layer.map_inbound_layers(_serialize_tensor)]
                inbound_nodes.append({"args": arguments, "kwargs": {}})
            layer_config |= {"name": layer.name, "inbound_nodes": inbound_nodes}
        self.options = {
            "layers": layer_configs,
            "input_layers": [self.layers[0].name, 0, 0],
            "output_layers": [self.layers[-1].name, 0, 0],
        }
        return super().build_config(name_counts) | {"registered_name": "Functional"}


def _serialize_tensor(layer: Layer) -> dict[str, Any]:
    tensor_config = {"shape": layer.shape, "dtype": "float32", "keras_history": [layer.name, 0, 0]}
    return {"class_name": "__keras_tensor__", "config": tensor_config}


def _serialize_function(name: str) -> dict[str, Any]:
    return _serialize_object("keras.ops", "function", name) | {"registered_name": name}


def _serialize_regularizer(class_name: str, **coefficients: float) -> dict[str, Any]:
    return _serialize_object("keras.regularizers", class_name, coefficients)


class _ModuleStub:
    """A substitute for a Keras submodule, whose attributes come from `get_attribute(name)`."""

    def __init__(self, get_attribute: Callable[[str], Any]) -> None:
        self.get_attribute = get_attribute

    def __getattr__(self, name: str) -> Any:
        return self.get_attribute(name)


config = _ModuleStub(lambda name: lambda *arguments: None)  # there is no global dtype policy
layers = _ModuleStub(lambda class_name: partial(Layer, class_name))
ops = _ModuleStub(_serialize_function)
regularizers = _ModuleStub(lambda class_name: partial(_serialize_regularizer, class_name))
