"""A network as text equations in terms of its column names."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass

from evowire.data.anomaly_spec import DECISION_NAME, SCORE_NAME
from evowire.data.schema import Schema
from evowire.data.schema_fields import InputFeature, Target
from evowire.data.transforms import decode_output, scale_input
from evowire.export.interface import UNITS_BY_COLUMN_KIND
from evowire.laws.network import LawNetwork
from evowire.network.formulas import compute_forward_pass
from evowire.network.graph import FeedforwardNetwork
from evowire.network.neurons import NEURON_TYPES

WeightedTerm = tuple[float, str]  # (factor, symbol); the symbol of a bias is ""


def _format_number(value: float, scale: float | None = None) -> str:
    """Format `value` with 9 significant digits, or up to 17 if its magnitude exceeds `scale`.

    One digit is added for each factor of 10 by which it does.
    """
    extra_digits = 0
    if scale and value:
        extra_digits = max(math.ceil(math.log10(abs(value) / scale)), 0)
    return f"{value:.{min(9 + extra_digits, 17)}g}"


def _format_sum(terms: Iterable[WeightedTerm]) -> str:
    symbol_terms: list[str] = []
    bias_terms: list[str] = []
    for factor, symbol in terms:
        coefficient = f"{'-' if factor < 0 else '+'} {_format_number(abs(factor))}"
        if symbol:
            symbol_terms.append(f"{coefficient}*{symbol}")
        else:
            bias_terms.append(coefficient)
    text = " ".join(symbol_terms + bias_terms)
    if text.startswith("- "):
        return "-" + text.removeprefix("- ")
    return text.removeprefix("+ ") or "0"


def quote_name(name: str) -> str:
    return name if name.isidentifier() else f"`{name.replace('`', '``')}`"


@dataclass(frozen=True)
class _Terms:
    """A symbolic node value: the sum of `terms`, or the product `product_text` if that is set."""

    terms: tuple[WeightedTerm, ...] = ()
    product_text: str = ""

    @classmethod
    def from_constant(cls, constant: float) -> _Terms:
        return cls(((constant, ""),))

    @classmethod
    def from_symbol(cls, symbol: str) -> _Terms:
        return cls(((1.0, symbol),))

    def __add__(self, other: _Terms | float) -> _Terms:
        addend = other if isinstance(other, _Terms) else self.from_constant(other)
        return _Terms(self.terms + addend.terms)

    def __mul__(self, other: _Terms | float) -> _Terms:
        if isinstance(other, _Terms):
            return _Terms(product_text=f"{self.format_product()}*{other.format_product()}")
        return _Terms(tuple((factor * other, symbol) for factor, symbol in self.terms))

    def format_product(self) -> str:
        if self.product_text:
            return self.product_text
        return f"({_format_sum(self.terms)})" if len(self.terms) > 1 else _format_sum(self.terms)


@dataclass(frozen=True)
class _InputText:
    """Formula text whose operators append to `text`, as an operand for `scale_input`.

    A subtracted shift is formatted with a precision relative to `scale`, the input's scale.
    """

    text: str
    scale: float

    def __add__(self, offset: float) -> _InputText:
        return _InputText(f"{self.text} + {_format_number(offset)}", self.scale)

    def __sub__(self, shift: float) -> _InputText:
        sign = "+" if shift < 0 else "-"
        return _InputText(
            f"({self.text} {sign} {_format_number(abs(shift), self.scale)})", self.scale
        )

    def __truediv__(self, divisor: float) -> _InputText:
        return _InputText(f"{self.text} / {_format_number(divisor)}", self.scale)


@dataclass(frozen=True)
class _OutputText:
    """Formula text whose operators prepend to `text`, as an operand for `decode_output`.

    An added number is formatted with a precision relative to `scale`, the target's scale.
    """

    text: str
    scale: float

    def __mul__(self, factor: float) -> _OutputText:
        return _OutputText(f"{_format_number(factor)}*({self.text})", self.scale)

    def __add__(self, addend: str | float) -> _OutputText:
        prefix = addend if isinstance(addend, str) else _format_number(addend, self.scale)
        return _OutputText(f"{prefix} + {self.text}", self.scale)


class _TextAlgebra:
    def log(self, x: _InputText) -> _InputText:
        return _InputText(f"log({x.text})", x.scale)

    def exp(self, x: _OutputText) -> _OutputText:
        return _OutputText(f"exp({x.text})", x.scale)

    def clip_value(self, x: _OutputText, low: float, high: float) -> _OutputText:
        return x

    def maximum(self, x: _OutputText, floor: float) -> _OutputText:
        return _OutputText(f"max({_format_number(floor)}, {x.text})", x.scale)


def _format_input(feature: InputFeature, schema: Schema) -> str:
    column = schema.columns[feature.column_index]
    value = quote_name(feature.get_source_name(column))
    origin = feature.get_origin(column)
    if feature.match_value == "missing":
        return f"1 if {value} is missing else 0"
    if feature.match_value is not None:
        return f"1 if {value} == {column.categories[feature.match_value]!r} else 0"
    if feature.is_clipped(column):
        low = _format_number(feature.clip_min + origin, feature.scale)
        high = _format_number(feature.clip_max + origin, feature.scale)
        value = f"clip({value}, {low}, {high})"
    scaled_input = scale_input(
        _InputText(value, feature.scale),
        _TextAlgebra(),
        log_offset=feature.log_offset,
        shift=feature.shift + origin,
        scale=feature.scale,
    )
    if column.kind in UNITS_BY_COLUMN_KIND:
        return f"{scaled_input.text}  # in {UNITS_BY_COLUMN_KIND[column.kind]}"
    return scaled_input.text


def _format_target(target: Target, output_text: str) -> str:
    prediction = decode_output(
        _OutputText(output_text, target.scale),
        _TextAlgebra(),
        scale=target.scale,
        shift=target.shift - target.origin if target.base_feature else target.shift,
        is_log=target.is_log_scaled,
        base=quote_name(target.base_feature.name) if target.base_feature else None,
        floor=0.0 if target.is_non_negative else None,
    )
    return f"{quote_name(target.name)} = {prediction.text}"


def format_equations(network: FeedforwardNetwork, schema: Schema) -> str:
    """Return the equations of `network`, one per line. A law has one.

    They omit the imputation of missing values, and the clipping or range check far outside the
    training range.
    """
    if isinstance(network, LawNetwork):
        from evowire.export.law_formula import format_law  # SymPy is slow to import.

        return format_law(network.law, schema, quote_name)
    symbols: dict[int, str] = {}
    lines = []
    for input_index in network.used_inputs.tolist():
        feature = schema.inputs[input_index]
        symbol = f"{quote_name(feature.name.replace(' ', '_'))}'"
        while symbol in symbols.values():
            symbol += "'"
        symbols[input_index] = symbol
        lines.append(f"{symbol} = {_format_input(feature, schema)}")
    reserved_names = [column.name for column in schema.columns]
    reserved_names += [target.name for target in schema.targets]
    neuron_prefix = "h"
    while any(re.fullmatch(rf"{neuron_prefix}\d+", name) for name in reserved_names):
        neuron_prefix += "h"
    graph = network.to_display_graph()
    activations = network.hidden_activations

    def define_neuron(node: int, name: str, total: _Terms) -> _Terms:
        """Append hidden `node`'s equation to `lines` and return its symbol.

        `name` is its activation and `total` its pre-activation. For an output, return `total`.
        """
        if node >= graph.first_output_index:
            return total
        index = node - graph.first_neuron_index
        text = total.format_product() if NEURON_TYPES[name].is_product else _format_sum(total.terms)
        if activations[index] not in ("linear", "product"):
            text = f"{activations[index]}({text})"
        lines.append(f"{neuron_prefix}{index + 1} = {text}")
        return _Terms.from_symbol(f"{neuron_prefix}{index + 1}")

    inputs = {index: _Terms.from_symbol(symbol) for index, symbol in symbols.items()}
    outputs = compute_forward_pass(graph, inputs, _Terms.from_constant, define_neuron)
    for index, output in enumerate(outputs):
        text = _format_sum(output.terms)
        if not schema.classes:
            lines.append(_format_target(schema.targets[index], text))
        elif schema.loss.link.reference_class_count:
            lines.append(f"p({schema.classes[1]!r}) = sigmoid({text})")
        else:
            lines.append(f"score({schema.classes[index]!r}) = {text}")
    if len(schema.classes) > 2:
        lines.append("p = softmax(score)")
    if schema.anomaly:
        lines.append(f"{DECISION_NAME} = {SCORE_NAME} > {_format_number(schema.anomaly.threshold)}")
    return "\n".join(lines)
