"""A law as a sparse graph on a schema's scaled inputs, so that every export takes it."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np

from evowire.data.schema import Schema
from evowire.laws.terms import Factor, Sum, Term, decode_term, list_variables
from evowire.network.base import Genes, NamedArrays
from evowire.network.graph import Graph
from evowire.network.graph_editing import filter_synapses
from evowire.network.neurons import ACTIVATION_CODES, LINEAR_CODE, compute_neuron_output

_ACTIVATIONS_BY_FUNCTION = {"sin": "sin", "cos": "sin", "tanh": "tanh", "asin": "arcsin"}
# Beyond this ratio of a column's maximum to its minimum, a scaled input in float32 is too coarse
# for the small values, so the law reads the logarithmic input.
_MAX_LINEAR_RANGE_RATIO = 300.0
_MIN_RELATIVE_CONSTANT = 1e-3  # of a factor that a product neuron reads without a linear neuron


@dataclass(frozen=True, eq=False, kw_only=True)
class LawNetwork(Graph):
    """A graph that computes `law`, whose variables are the indices of a schema's columns."""

    kind: ClassVar[str] = "law"
    is_law: ClassVar[bool] = True

    law: Term

    def to_graph(self) -> Graph:
        arrays = (self.activations, self.source, self.target, self.weights)
        return Graph(self.inputs, self.outputs, *arrays, self.biases)

    def replace_weights(self, weights: np.ndarray) -> Any:
        """Return a plain graph with `weights`, since it no longer computes `law`."""
        return self.to_graph().replace_weights(weights)

    def to_state_dicts(self) -> tuple[Genes, NamedArrays]:
        genes, arrays = super().to_state_dicts()
        return genes | {"law": self.law}, arrays

    @classmethod
    def from_state_dicts(cls, genes: Genes, arrays: NamedArrays) -> Self:
        graph_genes = {name: value for name, value in genes.items() if name != "law"}
        graph = Graph.from_state_dicts(graph_genes, arrays)
        return cls(**vars(graph), law=decode_term(genes["law"]))


@dataclass(frozen=True)
class _Affine:
    """`constant` plus the sum of graph nodes times their `weights`."""

    constant: float
    weights: dict[int, float]

    def __add__(self, other: _Affine) -> _Affine:
        weights = dict(self.weights)
        for node, weight in other.weights.items():
            weights[node] = weights.get(node, 0.0) + weight
        return _Affine(self.constant + other.constant, weights)

    def __mul__(self, factor: float) -> _Affine:
        weights = {node: weight * factor for node, weight in self.weights.items()}
        return _Affine(self.constant * factor, weights)


def _make_constant(value: float) -> _Affine:
    return _Affine(value, {})


def _find_input_indices(schema: Schema, column_index: int) -> tuple[int | None, int | None]:
    """Return the indices of a column's linear and logarithmic input, each None if absent."""
    indices: dict[bool, int] = {}
    for index, feature in enumerate(schema.inputs):
        if feature.column_index == column_index and feature.match_value is None:
            indices.setdefault(feature.log_offset is not None, index)
    return indices.get(False), indices.get(True)


class _GraphBuilder:
    """Appends neurons for the parts of a law. Each is scaled to values of about 1 on the rows."""

    def __init__(self, schema: Schema, x: np.ndarray) -> None:
        """Start with the inputs of `schema`, whose scaled values are `x`, shape (rows, inputs)."""
        self.schema = schema
        self.bias_node = len(schema.inputs)
        self.node_values = [*x.T.astype(float), np.ones(len(x))]
        self.neurons: dict[tuple[str, tuple[tuple[int, float], ...]], int] = {}

    def _measure_magnitude(self, value: _Affine) -> float:
        terms = (weight * self.node_values[node] for node, weight in value.weights.items())
        magnitudes = np.abs(sum(terms, value.constant))
        return float(np.median(magnitudes) or np.max(magnitudes))

    def _list_synapses(self, value: _Affine) -> tuple[tuple[int, float], ...]:
        weights = value.weights | {self.bias_node: value.constant}
        return tuple(sorted((node, weight) for node, weight in weights.items() if weight))

    def _add_neuron(self, activation: str, argument: _Affine) -> _Affine:
        synapses = self._list_synapses(argument)
        if (activation, synapses) not in self.neurons:
            self.neurons[activation, synapses] = len(self.node_values)
            weights = np.array([weight for _, weight in synapses])
            source_values = np.array([self.node_values[source] for source, _ in synapses])
            self.node_values.append(compute_neuron_output(activation, weights, source_values))
        return _Affine(0.0, {self.neurons[activation, synapses]: 1.0})

    def _apply_power_neuron(self, activation: str, power: float, value: _Affine) -> _Affine:
        scale = self._measure_magnitude(value)
        return self._add_neuron(activation, value * (1 / scale)) * math.pow(scale, power)

    def take_log(self, value: _Affine) -> _Affine:
        scale = self._measure_magnitude(value)
        return self._add_neuron("log", value * (1 / scale)) + _make_constant(math.log(scale))

    def _take_exp(self, value: _Affine) -> _Affine:
        terms = (weight * self.node_values[node] for node, weight in value.weights.items())
        shift = float(np.median(sum(terms)))
        shift = shift if abs(shift) > 3 else 0.0  # A small shift is not worth a bias.
        neuron = self._add_neuron("exponential", _Affine(-shift, value.weights))
        return neuron * math.exp(value.constant + shift)

    def _multiply_values(self, values: list[_Affine]) -> _Affine:
        if len(values) < 2:
            return values[0] if values else _make_constant(1.0)
        scale = 1.0
        weights: dict[int, float] = {}
        for value in values:  # A product neuron multiplies factors of the form 1 + weight * node.
            magnitude = self._measure_magnitude(value)
            has_constant = abs(value.constant) > _MIN_RELATIVE_CONSTANT * magnitude
            if len(value.weights) > 1 or not has_constant or weights.keys() & value.weights.keys():
                deviation = value * (1 / magnitude) + _make_constant(-1.0)
                value = (self._add_neuron("linear", deviation) + _make_constant(1.0)) * magnitude
            ((node, weight),) = value.weights.items()
            weights[node] = weight / value.constant
            scale *= value.constant
        return self._add_neuron("product", _Affine(0.0, weights)) * scale

    def _list_power_factors(self, value: _Affine, exponent: int) -> list[_Affine]:
        """Return values whose product is `value` to the positive power `exponent`."""
        factors = [value] if exponent % 2 else []
        if exponent > 1:
            square = self._apply_power_neuron("square", 2, value)
            factors += self._list_power_factors(square, exponent // 2)
        return factors

    def _read_input(self, input_index: int) -> _Affine:
        feature = self.schema.inputs[input_index]
        origin = self.schema.columns[feature.column_index].origin
        return _Affine(feature.shift + origin, {input_index: feature.scale})

    def _find_log_input(self, factor: Factor) -> int | None:
        """Return the logarithmic input through which to compute `factor`, if that is best."""
        if not isinstance(factor.base, int):
            return None
        linear_index, log_index = _find_input_indices(self.schema, factor.base)
        if log_index is None or self.schema.inputs[log_index].log_offset:
            return None
        column = self.schema.columns[factor.base]
        is_wide = column.train_max > _MAX_LINEAR_RANGE_RATIO * column.train_min
        is_precise = factor.exponent.is_integer() and not (is_wide and factor.exponent < 0)
        is_log_target = self.schema.targets[0].is_log_scaled
        if linear_index is not None and is_precise and not (is_wide and is_log_target):
            return None
        return log_index

    def _build_base(self, base: int | Sum) -> _Affine:
        if isinstance(base, int):
            linear_index, log_index = _find_input_indices(self.schema, base)
            if linear_index is not None:
                return self._read_input(linear_index)
            assert log_index is not None
            log_offset = self.schema.inputs[log_index].log_offset or 0.0
            return self._take_exp(self._read_input(log_index)) + _make_constant(-log_offset)
        if base.function == "log" and len(base.terms) == 1:
            return self.build_log(base.terms[0])
        total = self._build_total(base)
        if base.function == "identity":
            return total
        if base.function == "log":
            return self.take_log(total)
        if base.function == "cos":
            total += _make_constant(math.pi / 2)
        return self._add_neuron(_ACTIVATIONS_BY_FUNCTION[base.function], total)

    def _build_total(self, node: Sum) -> _Affine:
        return sum(map(self.build_term, node.terms), _make_constant(0.0))

    def build_log(self, term: Term) -> _Affine:
        """Return the logarithm of `term`, as a sum of logarithmic inputs where they exist."""
        total, other_factors = _make_constant(0.0), []
        for factor in term.factors:
            if (log_index := self._find_log_input(Factor(factor.base, 0.5))) is None:
                other_factors.append(factor)
            else:
                total += self._read_input(log_index) * factor.exponent
        if not other_factors:
            return total + _make_constant(math.log(term.coefficient))
        return total + self.take_log(self.build_term(Term(term.coefficient, tuple(other_factors))))

    def build_term(self, term: Term) -> _Affine:
        numerators: list[_Affine] = []
        denominators: list[_Affine] = []
        exponent_total = _make_constant(0.0)
        for factor in term.factors:
            base, exponent = factor
            factors = numerators if exponent > 0 else denominators
            if (log_index := self._find_log_input(factor)) is not None:
                exponent_total += self._read_input(log_index) * exponent
            elif isinstance(base, Sum) and base.function == "exp":
                exponent_total += self._build_total(base) * exponent
            elif exponent.is_integer():
                factors += self._list_power_factors(self._build_base(base), int(abs(exponent)))
            elif abs(exponent) == 0.5:
                factors.append(self._apply_power_neuron("sqrt", 0.5, self._build_base(base)))
            else:
                exponent_total += self.take_log(self._build_base(base)) * exponent
        if exponent_total.weights:
            numerators.append(self._take_exp(exponent_total))
        if denominators:
            denominator = self._multiply_values(denominators)
            numerators.append(self._apply_power_neuron("reciprocal", -1, denominator))
        return self._multiply_values(numerators) * term.coefficient

    def assemble_graph(self, output: _Affine) -> Graph:
        synapse_lists = [synapses for _, synapses in self.neurons] + [self._list_synapses(output)]
        source, weights = np.concatenate(synapse_lists).T
        neuron_nodes = self.bias_node + 1 + np.arange(len(synapse_lists), dtype=np.int32)
        target = neuron_nodes.repeat(list(map(len, synapse_lists)))
        codes = [ACTIVATION_CODES[activation] for activation, _ in self.neurons]
        activations = np.array([*codes, LINEAR_CODE], np.uint8)
        arrays = (activations, source.astype(np.int32), target, weights.astype(np.float32))
        return filter_synapses(Graph(self.bias_node, 1, *arrays))


def build_law_network(law: Term, schema: Schema, x: np.ndarray) -> LawNetwork:
    """Return the network for `law`, scaled for the inputs `x` of shape (rows, inputs).

    Raise ArithmeticError or ValueError if `law` is constant or has no such network.
    """
    if not list_variables(law):
        raise ValueError("a law must have a variable")
    builder = _GraphBuilder(schema, x)
    (target,) = schema.targets
    value = builder.build_log(law) if target.is_log_scaled else builder.build_term(law)
    graph = builder.assemble_graph((value + _make_constant(-target.shift)) * (1 / target.scale))
    graph.validate_structure()
    return LawNetwork(**vars(graph), law=law)
