"""Arithmetic operations implemented with public Keras layers.

`keras.ops` on a model's tensors would be saved under the names of Keras's private classes.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from evowire.network.backend import load_keras


@dataclass(frozen=True)
class Operand:
    """A wrapper for `value` whose +, -, * and / operators delegate to `ops`."""

    ops: Any
    value: Any

    def __add__(self, other: Any) -> Any:
        return self.ops.add(self, other)

    def __sub__(self, other: Any) -> Any:
        return self.ops.subtract(self, other)

    def __mul__(self, other: Any) -> Any:
        return self.ops.multiply(self, other)

    def __truediv__(self, other: Any) -> Any:
        return self.ops.divide(self, other)


class KerasLayerOps:
    """An `Algebra` of Keras layers, with the subset of `keras.ops` that the exports need.

    Constant operands are broadcast along the last axis.
    """

    def __init__(self, keras: Any = None) -> None:
        """Use `keras`, which may be a stub of the module. By default, import the real module."""
        self.keras = keras or load_keras()

    def wrap_tensor(self, tensor: Any) -> Operand:
        return Operand(self, tensor)

    def apply_layer(self, class_name: str, inputs: Any, **options: Any) -> Operand:
        """Apply a new `keras.layers.<class_name>(**options)` to one operand or a list of them."""
        tensors = [x.value for x in inputs] if isinstance(inputs, list) else inputs.value
        return self.wrap_tensor(getattr(self.keras.layers, class_name)(**options)(tensors))

    def __getattr__(self, function_name: str) -> Any:
        """Return `keras.ops.<function_name>` as a unary operation in an Activation layer."""
        return lambda x: self.apply_layer(
            "Activation", x, activation=getattr(self.keras.ops, function_name)
        )

    def _apply_affine(self, x: Operand, scale: Any, offset: Any) -> Operand:
        scale = np.asarray(scale, float).tolist()
        offset = np.asarray(offset, float).tolist()
        return self.apply_layer("Rescaling", x, scale=scale, offset=offset)

    def add(self, x: Operand, y: Any) -> Operand:
        if isinstance(y, Operand):
            return self.apply_layer("Add", [x, y])
        return self._apply_affine(x, 1.0, y)

    def subtract(self, x: Operand, y: Any) -> Operand:
        return self.add(x, y * -1.0)

    def multiply(self, x: Operand, y: Any) -> Operand:
        if isinstance(y, Operand):
            return self.apply_layer("Multiply", [x, y])
        return self._apply_affine(x, y, 0.0)

    def divide(self, x: Operand, y: Any) -> Operand:
        return self.multiply(x, self.reciprocal(y) if isinstance(y, Operand) else 1 / y)

    def matmul(self, x: Operand, matrix: np.ndarray) -> Operand:
        """Multiply `x` by the non-trainable `matrix`, shape (input columns, output columns)."""
        layer = self.keras.layers.Dense(
            units=matrix.shape[1], use_bias=False, kernel_initializer="zeros", trainable=False
        )
        product = self.wrap_tensor(layer(x.value))
        layer.set_weights([matrix.astype(np.float32)])
        return product

    def _broadcast_constant(self, x: Operand, value: Any) -> Operand:
        return value if isinstance(value, Operand) else self._apply_affine(x, 0.0, value)

    def minimum(self, x: Operand, bound: Any) -> Operand:
        return self.apply_layer("Minimum", [x, self._broadcast_constant(x, bound)])

    def maximum(self, x: Operand, bound: Any) -> Operand:
        return self.apply_layer("Maximum", [x, self._broadcast_constant(x, bound)])

    def equal(self, x: Operand, y: Any) -> Operand:
        """Return 1 where `x` equals `y`, and 0 elsewhere. `equal(x, x)` is 0 where `x` is NaN."""
        is_unequal = self.isnan(x) if y is x else self.sign(self.abs(self.subtract(x, y)))
        return self._apply_affine(is_unequal, -1.0, 1.0)

    def where(self, condition: Operand, if_true: Any, if_false: Any) -> Operand:
        """Return `if_true` where `condition` is 1, and `if_false` where it is 0.

        NaN in either operand becomes 0, because the selection multiplies and 0 * NaN is NaN.
        """
        true_term = condition * self._replace_nan(if_true)
        false_term = self._apply_affine(condition, -1.0, 1.0) * self._replace_nan(if_false)
        return true_term + false_term

    def _replace_nan(self, value: Any) -> Any:
        return self.nan_to_num(value) if isinstance(value, Operand) else value

    def where_greater(self, x: Operand, threshold: float, if_true: Any, if_false: Any) -> Operand:
        return self.where(self.relu(self.sign(x + -threshold)), if_true, if_false)

    def reshape(self, x: Operand, shape: tuple[int, ...]) -> Operand:
        return self.apply_layer("Reshape", x, target_shape=shape[1:])

    def transpose(self, x: Operand, axes: tuple[int, ...]) -> Operand:
        return self.apply_layer("Permute", x, dims=axes[1:])

    def concatenate(self, operands: list[Operand], axis: int) -> Operand:
        return (
            self.apply_layer("Concatenate", operands, axis=axis)
            if len(operands) > 1
            else operands[0]
        )

    def mean(self, x: Operand, axis: int, keepdims: bool) -> Operand:
        """Return the row means of `x`, shape (rows, 1). `axis` and `keepdims` are ignored."""
        return self.apply_layer("GlobalAveragePooling1D", self.reshape(x, (-1, -1, 1)))

    def max(self, x: Operand, axis: int, keepdims: bool) -> Operand:
        return self.apply_layer("GlobalMaxPooling1D", self.reshape(x, (-1, -1, 1)))

    def min(self, x: Operand, axis: int, keepdims: bool) -> Any:
        return self.max(x * -1.0, axis, keepdims) * -1.0

    def take(self, x: Operand, indices: list[int], axis: int) -> Operand:
        """Gather the columns `indices` of `x`, shape (rows, columns).

        This uses cropping, because a matrix product would propagate a NaN to every column.
        """
        column_count = x.value.shape[-1]
        if indices == list(range(column_count)):
            return x
        contiguous_ranges = np.split(indices, np.flatnonzero(np.diff(indices) != 1) + 1)
        sequence = self.reshape(x, (-1, column_count, 1))
        slices = []
        for index_range in contiguous_ranges:
            cropping = (int(index_range[0]), int(column_count - 1 - index_range[-1]))
            slices.append(self.apply_layer("Cropping1D", sequence, cropping=cropping))
        return self.apply_layer("Flatten", self.concatenate(slices, 1))
