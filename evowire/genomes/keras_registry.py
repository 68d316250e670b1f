"""The activations and initializers that a dense layer supports.

The common ones are implemented in NumPy. Any other name is looked up in the installed Keras.
"""

from collections.abc import Callable, Iterable
from functools import cache
from typing import Any

import numpy as np

from evowire.errors import InputError, build_unknown_name_error
from evowire.network.backend import load_keras
from evowire.network.neurons import ACTIVATION_CODES, NEURON_TYPES

# Each scheme is (scale, fan_in_fraction), and has the variance
# scale / (fan_in_fraction * fan_in + (1 - fan_in_fraction) * fan_out).
_VARIANCE_SCALING_SCHEMES = {"glorot": (1.0, 0.5), "he": (2.0, 1.0), "lecun": (1.0, 1.0)}
NATIVE_INITIALIZERS = [
    f"{scheme}_{distribution}"
    for scheme in _VARIANCE_SCALING_SCHEMES
    for distribution in ("normal", "uniform")
]
_TRUNCATED_NORMAL_STD = 0.8796256610342398  # for a standard normal distribution truncated at ±2
_TEST_SHAPE = (3, 4)


@cache
def list_keras_activations() -> list[str]:
    """Return the Keras activations that need no argument and preserve a layer's width."""
    keras = load_keras()
    test_input = keras.ops.ones(_TEST_SHAPE)
    return _list_usable_names(keras.activations, lambda activation: activation(test_input))


@cache
def list_keras_initializers() -> list[str]:
    """Return the Keras initializers that need no argument and can initialize a matrix."""
    keras = load_keras()
    return _list_usable_names(keras.initializers, lambda initializer: initializer(_TEST_SHAPE))


def _list_usable_names(module: Any, compute_output: Callable[[Any], Any]) -> list[str]:
    """Return the names in `module` for which `compute_output(module.get(name))` has _TEST_SHAPE."""
    usable_names = []
    for name in dir(module):
        if not name.islower() or name.startswith("_"):
            continue
        try:
            output_shape = tuple(compute_output(module.get(name)).shape)
        except TypeError, ValueError, NotImplementedError:
            continue
        if output_shape == _TEST_SHAPE:
            usable_names.append(name)
    return usable_names


def find_keras_only_names(activations: Iterable[str], initializers: Iterable[str]) -> list[str]:
    """Return the names in `activations` and `initializers` that only Keras implements.

    Raise InputError for a product neuron, or for a name that Keras does not have either.
    """
    activations = list(activations)
    for name in activations:
        if name in NEURON_TYPES and NEURON_TYPES[name].is_product:
            raise InputError(f"A dense layer cannot have {name} neurons. Use --genome synapses.")
    keras_only_names = []
    for category, names, native_names, list_keras_names in (
        ("activation", activations, ACTIVATION_CODES, list_keras_activations),
        ("initializer", initializers, NATIVE_INITIALIZERS, list_keras_initializers),
    ):
        for name in names:
            if name in native_names:
                continue
            if name not in list_keras_names():
                raise build_unknown_name_error(category, name, list_keras_names())
            keras_only_names.append(name)
    return keras_only_names


def initialize_weight_matrix(
    initializer_name: str, fan_in: int, width: int, rng: np.random.Generator
) -> np.ndarray:
    """Return a float32 matrix of shape (`fan_in` + 1, `width`), whose last row is zero biases.

    The weights have the distribution of the Keras initializer `initializer_name`.
    """
    shape = (fan_in, width)
    if initializer_name in NATIVE_INITIALIZERS:
        scheme, distribution = initializer_name.split("_")
        scale, fan_in_fraction = _VARIANCE_SCALING_SCHEMES[scheme]
        if distribution == "uniform":
            samples = rng.uniform(-(3**0.5), 3**0.5, shape)
        else:
            samples = rng.normal(size=shape)
            while (rejected_mask := np.abs(samples) > 2).any():
                samples[rejected_mask] = rng.normal(size=rejected_mask.sum())
            samples /= _TRUNCATED_NORMAL_STD
        effective_fan = fan_in_fraction * fan_in + (1 - fan_in_fraction) * width
        weights = samples * np.sqrt(scale / effective_fan)
    else:
        keras = load_keras()
        initializer = keras.initializers.get(initializer_name)
        config = initializer.get_config()
        if "seed" in config:
            initializer = initializer.from_config(config | {"seed": int(rng.integers(2**31))})
        weights = keras.ops.convert_to_numpy(initializer(shape))
    return np.vstack([weights, np.zeros(width)], dtype=np.float32)
