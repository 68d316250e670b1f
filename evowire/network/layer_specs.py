"""Specifications of the layers from which the families build their networks.

Each specification computes its output shape and weight shapes without Keras, for size limits and
weight inheritance, and builds itself from built-in Keras layers.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from evowire.network.backend import load_keras

KERNEL_AXIS_LABEL = "tap"  # the label of a convolution kernel's spatial axes
_GATE_COUNTS = {"SimpleRNN": 1, "GRU": 3, "LSTM": 4}
_MASKED_VALUE = -1e9  # This replaces masked entries, so that a maximum ignores them.


class Axis(NamedTuple):
    label: str  # Axes with the same label index the same units.
    size: int


class TensorShape(NamedTuple):
    """The shape of one row's tensor. In Keras, the feature axes are flattened into one."""

    position_shape: tuple[int, ...]
    feature_axes: tuple[Axis, ...]

    @property
    def feature_count(self) -> int:
        return math.prod(axis.size for axis in self.feature_axes)

    @property
    def position_count(self) -> int:
        return math.prod(self.position_shape)


class WeightSpec(NamedTuple):
    name: str
    axes: tuple[Axis, ...]  # A kernel's last axis indexes its output units.
    fan_in: int = 0  # positive for a kernel, which is initialized randomly
    initial_value: Any = 0.0  # the initial value of a weight whose `fan_in` is 0
    trainable: bool = True

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(axis.size for axis in self.axes)


class AuxiliaryInputs(NamedTuple):
    """The Keras tensors that every layer receives in addition to the previous layer's output."""

    padding_mask: Any = None  # shape (rows, positions, 1); 0 for padding
    adjacency: Any = None  # shape (rows, nodes, nodes)


class LayerSpec:
    """The base class of layer specifications.

    A specification with weights builds exactly one Keras layer called `name`, whose weights are
    in the order of `build_weight_specs`.
    """

    name: str

    def compute_output_shape(self, input_shape: TensorShape) -> TensorShape:
        return input_shape

    def build_weight_specs(self, input_shape: TensorShape) -> list[WeightSpec]:
        return []

    def count_macs(self, input_shape: TensorShape) -> int:
        """Return the number of multiply-accumulate operations for one row."""
        specs = self.build_weight_specs(input_shape)
        kernel_weight_count = sum(math.prod(spec.shape) for spec in specs if spec.fan_in)
        return kernel_weight_count * self.compute_output_shape(input_shape).position_count

    def count_activations(self, input_shape: TensorShape) -> int:
        """Return the number of values that the layer holds in memory for one row."""
        output_shape = self.compute_output_shape(input_shape)
        return output_shape.position_count * output_shape.feature_count

    def apply_layer(self, x: Any, auxiliary_inputs: AuxiliaryInputs) -> Any:
        raise NotImplementedError


class WeightlessLayerSpec(LayerSpec):
    name = ""


def _create_keras_layer(class_name: str, *arguments: Any, **options: Any) -> Any:
    return getattr(load_keras().layers, class_name)(*arguments, **options)


def _format_rank_suffix(x: Any) -> str:
    """Return the Keras class suffix, such as "2D", for the number of position axes of `x`."""
    return f"{len(x.shape) - 2}D"


@dataclass(frozen=True)
class Dense(LayerSpec):
    name: str
    width: int
    activation: str = "linear"

    def __str__(self) -> str:
        return f"dense {self.activation}".removesuffix(" linear")

    def compute_output_shape(self, input_shape: TensorShape) -> TensorShape:
        return TensorShape(input_shape.position_shape, (Axis(self.name, self.width),))

    def build_weight_specs(self, input_shape: TensorShape) -> list[WeightSpec]:
        output_axes = self.compute_output_shape(input_shape).feature_axes
        return [
            WeightSpec("kernel", input_shape.feature_axes + output_axes, input_shape.feature_count),
            WeightSpec("bias", output_axes),
        ]

    def apply_layer(self, x: Any, auxiliary_inputs: AuxiliaryInputs) -> Any:
        options = {"kernel_initializer": "zeros", "name": self.name}
        return _create_keras_layer("Dense", self.width, self.activation, **options)(x)


@dataclass(frozen=True)
class Unflatten(Dense):
    """A dense layer whose output is reshaped to (*position_shape, width)."""

    position_shape: tuple[int, ...] = ()

    def compute_output_shape(self, input_shape: TensorShape) -> TensorShape:
        return TensorShape(self.position_shape, (Axis(self.name, self.width),))

    def build_weight_specs(self, input_shape: TensorShape) -> list[WeightSpec]:
        output_axes = (
            Flatten().compute_output_shape(self.compute_output_shape(input_shape)).feature_axes
        )
        return [
            WeightSpec("kernel", input_shape.feature_axes + output_axes, input_shape.feature_count),
            WeightSpec("bias", output_axes),
        ]

    def count_macs(self, input_shape: TensorShape) -> int:
        return input_shape.feature_count * self.width * math.prod(self.position_shape)

    def apply_layer(self, x: Any, auxiliary_inputs: AuxiliaryInputs) -> Any:
        dense = Dense(self.name, self.width * math.prod(self.position_shape), self.activation)
        reshape = _create_keras_layer("Reshape", (*self.position_shape, self.width))
        return reshape(dense.apply_layer(x, auxiliary_inputs))


@dataclass(frozen=True)
class Convolution(LayerSpec):
    name: str
    width: int
    kernel_size: int
    stride: int = 1
    dilation_rate: int = 1
    separable: bool = False
    use_bias: bool = True

    def __str__(self) -> str:
        description = f"conv {self.kernel_size}"
        if self.separable:
            description = f"separable {description}"
        if self.stride > 1:
            description += f", stride {self.stride}"
        if self.dilation_rate > 1:
            description += f", dilation {self.dilation_rate}"
        return description

    def compute_output_shape(self, input_shape: TensorShape) -> TensorShape:
        position_shape = tuple(math.ceil(size / self.stride) for size in input_shape.position_shape)
        return TensorShape(position_shape, (Axis(self.name, self.width),))

    def build_weight_specs(self, input_shape: TensorShape) -> list[WeightSpec]:
        rank = len(input_shape.position_shape)
        tap_count = self.kernel_size**rank
        output_axes = self.compute_output_shape(input_shape).feature_axes
        patch_axes = (Axis(KERNEL_AXIS_LABEL, self.kernel_size),) * rank + input_shape.feature_axes
        if self.separable:
            specs = [
                WeightSpec("depthwise", patch_axes, tap_count),
                WeightSpec(
                    "pointwise", input_shape.feature_axes + output_axes, input_shape.feature_count
                ),
            ]
        else:
            fan_in = tap_count * input_shape.feature_count
            specs = [WeightSpec("kernel", patch_axes + output_axes, fan_in)]
        if self.use_bias:
            specs.append(WeightSpec("bias", output_axes))
        return specs

    def apply_layer(self, x: Any, auxiliary_inputs: AuxiliaryInputs) -> Any:
        kernel_names = ("depthwise", "pointwise") if self.separable else ("kernel",)
        class_prefix = "SeparableConv" if self.separable else "Conv"
        return _create_keras_layer(
            f"{class_prefix}{_format_rank_suffix(x)}",
            self.width,
            self.kernel_size,
            strides=self.stride,
            padding="same",
            dilation_rate=self.dilation_rate,
            use_bias=self.use_bias,
            name=self.name,
            **{f"{kernel_name}_initializer": "zeros" for kernel_name in kernel_names},
        )(x)


@dataclass(frozen=True)
class BatchNorm(LayerSpec):
    """Batch normalization. Its MAC count is 0, because runtimes fuse it with the previous layer."""

    name: str

    def __str__(self) -> str:
        return "batch norm"

    def build_weight_specs(self, input_shape: TensorShape) -> list[WeightSpec]:
        return [
            WeightSpec("scale", input_shape.feature_axes, initial_value=1.0),
            WeightSpec("shift", input_shape.feature_axes),
            WeightSpec("mean", input_shape.feature_axes, trainable=False),
            WeightSpec("variance", input_shape.feature_axes, initial_value=1.0, trainable=False),
        ]

    def apply_layer(self, x: Any, auxiliary_inputs: AuxiliaryInputs) -> Any:
        # With the default momentum of 0.99, the moving statistics would lag in a short fit.
        return _create_keras_layer("BatchNormalization", momentum=0.9, name=self.name)(x)


@dataclass(frozen=True)
class Activation(WeightlessLayerSpec):
    function_name: str

    def __str__(self) -> str:
        return self.function_name

    def apply_layer(self, x: Any, auxiliary_inputs: AuxiliaryInputs) -> Any:
        return _create_keras_layer("Activation", self.function_name)(x)


@dataclass(frozen=True)
class Dropout(WeightlessLayerSpec):
    rate: float

    def __str__(self) -> str:
        return f"dropout {self.rate:g}"

    def apply_layer(self, x: Any, auxiliary_inputs: AuxiliaryInputs) -> Any:
        return _create_keras_layer("Dropout", self.rate, seed=0)(x)


@dataclass(frozen=True)
class Pooling(WeightlessLayerSpec):
    reduction: str  # max or average

    def __str__(self) -> str:
        return f"{self.reduction} pooling"

    def compute_output_shape(self, input_shape: TensorShape) -> TensorShape:
        position_shape = tuple(math.ceil(size / 2) for size in input_shape.position_shape)
        return TensorShape(position_shape, input_shape.feature_axes)

    def apply_layer(self, x: Any, auxiliary_inputs: AuxiliaryInputs) -> Any:
        class_name = f"{self.reduction.title()}Pooling{_format_rank_suffix(x)}"
        return _create_keras_layer(class_name, 2, padding="same")(x)


@dataclass(frozen=True)
class Upsampling(WeightlessLayerSpec):
    """Upsampling of each position axis by a factor of 2, then cropping to `position_shape`."""

    position_shape: tuple[int, ...]

    def __str__(self) -> str:
        return "upsampling"

    def compute_output_shape(self, input_shape: TensorShape) -> TensorShape:
        return TensorShape(self.position_shape, input_shape.feature_axes)

    def apply_layer(self, x: Any, auxiliary_inputs: AuxiliaryInputs) -> Any:
        rank_suffix = _format_rank_suffix(x)
        axis_crops = [(0, size % 2) for size in self.position_shape]
        cropping = axis_crops if len(axis_crops) > 1 else axis_crops[0]
        upsampled = _create_keras_layer(f"UpSampling{rank_suffix}", 2)(x)
        return _create_keras_layer(f"Cropping{rank_suffix}", cropping)(upsampled)


@dataclass(frozen=True)
class Flatten(WeightlessLayerSpec):
    def __str__(self) -> str:
        return "flatten"

    def compute_output_shape(self, input_shape: TensorShape) -> TensorShape:
        position_axes = tuple(Axis(f"of {size}", size) for size in input_shape.position_shape)
        return TensorShape((), position_axes + input_shape.feature_axes)

    def apply_layer(self, x: Any, auxiliary_inputs: AuxiliaryInputs) -> Any:
        return _create_keras_layer("Flatten")(x)


@dataclass(frozen=True)
class GlobalPooling(WeightlessLayerSpec):
    """Global pooling over all positions that are not padding."""

    reduction: str  # max, average or sum
    sum_divisor: float = 1.0  # A sum is divided by this, to keep its magnitude near 1.

    def __str__(self) -> str:
        return f"global {self.reduction}"

    def compute_output_shape(self, input_shape: TensorShape) -> TensorShape:
        return TensorShape((), input_shape.feature_axes)

    def apply_layer(self, x: Any, auxiliary_inputs: AuxiliaryInputs) -> Any:
        ops = load_keras().ops
        mask = auxiliary_inputs.padding_mask
        if mask is None:
            class_name = f"Global{self.reduction.title()}Pooling{_format_rank_suffix(x)}"
            return _create_keras_layer(class_name)(x)
        if self.reduction == "max":
            return ops.max(ops.where(mask > 0, x, _MASKED_VALUE), axis=1)
        masked_sum = ops.sum(x * mask, axis=1)
        return masked_sum / (self.sum_divisor if self.reduction == "sum" else ops.sum(mask, axis=1))


@dataclass(frozen=True)
class RecurrentLayer(LayerSpec):
    name: str
    cell_type: str  # the Keras class name: SimpleRNN, GRU or LSTM
    width: int
    direction: str  # forward, backward or both
    return_sequences: bool  # If false, the layer outputs only its final state.

    def __str__(self) -> str:
        return f"{self.cell_type} {self.direction.replace('both', 'bidirectional')}"

    @property
    def _directions(self) -> list[str]:
        return ["forward", "backward"] if self.direction == "both" else [self.direction]

    def compute_output_shape(self, input_shape: TensorShape) -> TensorShape:
        direction_axis = Axis(f"{self._directions[0]} first", len(self._directions))
        position_shape = input_shape.position_shape if self.return_sequences else ()
        return TensorShape(position_shape, (direction_axis, Axis(self.name, self.width)))

    def build_weight_specs(self, input_shape: TensorShape) -> list[WeightSpec]:
        unit_axis = Axis(self.name, self.width)
        gate_axes = (Axis(self.cell_type, _GATE_COUNTS[self.cell_type]), unit_axis)
        # An LSTM's forget gate, the second of its four gates, starts with a bias of 1.
        initial_bias = [[0.0], [1.0], [0.0], [0.0]] if self.cell_type == "LSTM" else 0.0
        kernel_axes = input_shape.feature_axes + gate_axes
        specs = []
        for direction in self._directions:
            specs += [
                WeightSpec(f"{direction}_kernel", kernel_axes, input_shape.feature_count + 1),
                WeightSpec(f"{direction}_recurrent", (unit_axis, *gate_axes), 2 * self.width),
                WeightSpec(f"{direction}_bias", gate_axes, initial_value=initial_bias),
            ]
        return specs

    def count_macs(self, input_shape: TensorShape) -> int:
        return super().count_macs(input_shape) * (
            1 if self.return_sequences else input_shape.position_count
        )

    def apply_layer(self, x: Any, auxiliary_inputs: AuxiliaryInputs) -> Any:
        ops = load_keras().ops
        is_bidirectional = self.direction == "both"
        # With `reset_after=False`, a GRU has one bias per gate instead of two.
        cell_options = {"reset_after": False} if self.cell_type == "GRU" else {}
        layer = _create_keras_layer(
            self.cell_type,
            self.width,
            return_sequences=self.return_sequences,
            go_backwards=self.direction == "backward",
            kernel_initializer="zeros",
            recurrent_initializer="zeros",
            name="cell" if is_bidirectional else self.name,
            **cell_options,
        )
        if is_bidirectional:
            layer = _create_keras_layer("Bidirectional", layer, name=self.name)
        mask = None
        if auxiliary_inputs.padding_mask is not None:
            mask = ops.squeeze(auxiliary_inputs.padding_mask, -1) > 0
        x = layer(x, mask=mask)
        return ops.flip(x, 1) if self.direction == "backward" and self.return_sequences else x


@dataclass(frozen=True)
class NeighborAggregation(WeightlessLayerSpec):
    """Concatenation of each node's features with an aggregate of its neighbours' features."""

    aggregation: str  # sum, mean or max

    def __str__(self) -> str:
        return f"{self.aggregation} of neighbours"

    def compute_output_shape(self, input_shape: TensorShape) -> TensorShape:
        return TensorShape(
            input_shape.position_shape, (Axis("sender", 2), *input_shape.feature_axes)
        )

    def count_macs(self, input_shape: TensorShape) -> int:
        return input_shape.position_count**2 * input_shape.feature_count

    def count_activations(self, input_shape: TensorShape) -> int:
        values_per_pair = input_shape.feature_count if self.aggregation == "max" else 1
        return (
            super().count_activations(input_shape) + input_shape.position_count**2 * values_per_pair
        )

    def apply_layer(self, x: Any, auxiliary_inputs: AuxiliaryInputs) -> Any:
        ops = load_keras().ops
        adjacency = auxiliary_inputs.adjacency
        degree = ops.sum(ops.abs(adjacency), axis=-1, keepdims=True)
        if self.aggregation == "max":
            is_neighbor = ops.expand_dims(ops.abs(adjacency), -1) > 0
            messages = ops.where(is_neighbor, ops.expand_dims(x, 1), _MASKED_VALUE)
            aggregate = ops.max(messages, axis=2) * ops.sign(degree)
        else:
            aggregate = ops.matmul(adjacency, x)
            if self.aggregation == "mean":
                aggregate = aggregate / ops.maximum(degree, 1e-7)
        return ops.concatenate([x, aggregate], axis=-1)
