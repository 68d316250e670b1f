"""A network in SymPy and in LaTeX, in raw units with the scaling folded into the weights.

Both omit the imputation of missing values and the clipping far outside the training range.
"""

import math
import re
import unicodedata
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import sympy
from sympy.printing.latex import LatexPrinter

from evowire.data.schema import Schema
from evowire.data.schema_fields import InputFeature
from evowire.errors import InputError
from evowire.export.greek import GREEK_LETTERS, split_greek_name
from evowire.export.interface import UNITS_BY_COLUMN_KIND
from evowire.export.law_formula import convert_law
from evowire.export.request import ExportRequest
from evowire.laws.network import LawNetwork
from evowire.network.formulas import build_prediction_formulas
from evowire.network.graph import FeedforwardNetwork

IS_SELF_DESCRIBING = True
_MAX_TERM_COUNT = 20_000  # of one formula; SymPy takes minutes for more
# SymPy moves a constant out of exp as a factor, which must not overflow a float.
_MAX_CONSTANT_EXPONENT = 100
_LAW_DIGIT_COUNT = 15  # A law's constants are already rounded, and print without trailing zeros.
_MAX_INLINE_SYNAPSES = 20  # a larger network gets an equation for each neuron
_MATH_SYMBOLS = {
    **{letter: f"\\{macro}" for macro, letter in GREEK_LETTERS.items()},
    **{digit: f"{{}}_{value}" for value, digit in enumerate("₀₁₂₃₄₅₆₇₈₉")},
    **{digit: f"{{}}^{value}" for value, digit in enumerate("⁰¹²³⁴⁵⁶⁷⁸⁹")},
    "⁻": "{}^-",
    "−": "-",
    "≤": r"\leq",
    "≥": r"\geq",
}
# Characters that are syntax, or that the default font encoding (OT1) lacks or prints as others.
_ESCAPES = str.maketrans(
    {
        **{character: f"\\{character}" for character in "{}$&#_%"},
        **{character: rf"\ensuremath{{{symbol}}}" for character, symbol in _MATH_SYMBOLS.items()},
        **dict(zip("ΑΒΕΖΗΙΚΜΝΟΡΤΧο", "ABEZHIKMNOPTXo", strict=True)),  # Greek, with no macro
        "\\": r"\textbackslash{}",
        "^": r"\textasciicircum{}",
        "~": r"\textasciitilde{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "'": r"\textquotesingle{}",
        "`": r"\textasciigrave{}",
        '"': r"\UseTextSymbol{T1}{\textquotedbl}",
    }
)


@dataclass(frozen=True)
class _Sum:
    """The symbolic sum of `constant` and `terms`, which maps SymPy expressions to their weights.

    This class folds the constants itself. SymPy would also test whether each subexpression is real
    or zero, which takes minutes for nested functions.
    """

    constant: float
    terms: dict[Any, float]

    @classmethod
    def from_value(cls, value: Any) -> _Sum:
        if isinstance(value, _Sum):
            return value
        return cls(0.0, {value: 1.0}) if isinstance(value, sympy.Basic) else cls(value, {})

    @cached_property
    def expression(self) -> Any:
        summands = [
            term if weight == 1 else sympy.Mul(weight, *sympy.Mul.make_args(term), evaluate=False)
            for term, weight in self.terms.items()
        ]
        if self.constant or not summands:
            summands.append(sympy.Float(self.constant))
        return sympy.Add(*summands, evaluate=False)

    def __add__(self, value: Any) -> _Sum:
        other = self.from_value(value)
        terms = dict(self.terms)
        for term, weight in other.terms.items():
            terms[term] = terms.get(term, 0.0) + weight
        return _Sum(self.constant + other.constant, terms)

    def __sub__(self, value: Any) -> _Sum:
        return self + self.from_value(value) * -1.0

    def __mul__(self, value: Any) -> _Sum:
        other = self.from_value(value)
        if not other.terms:
            factor = other.constant
            terms = {term: weight * factor for term, weight in self.terms.items()} if factor else {}
            return _Sum(self.constant * factor, terms)
        if not self.terms:
            return other * self
        if other is self:
            return self.from_value(sympy.Pow(self.expression, 2, evaluate=False))
        factors = (*sympy.Mul.make_args(self.expression), *sympy.Mul.make_args(other.expression))
        return self.from_value(sympy.Mul(*factors, evaluate=False))

    def __truediv__(self, value: Any) -> _Sum:
        other = self.from_value(value)
        if not other.terms:
            return self * (1 / other.constant)
        return self * sympy.Pow(other.expression, -1, evaluate=False)


class _SymPyBackend:
    """A `FormulaBackend` for SymPy. With `name_neurons`, it defines a symbol for each neuron."""

    make_constant = _Sum.from_value

    def __init__(self, schema: Schema, name_neurons: bool = False) -> None:
        self.schema = schema
        self.name_neurons = name_neurons
        self.definitions: dict[Any, _Sum] = {}  # by symbol

    def __getattr__(self, name: str) -> Any:
        function = getattr(sympy, name)

        def apply_function(*arguments: Any) -> _Sum:
            expressions = [self.make_constant(argument).expression for argument in arguments]
            return self.make_constant(function(*expressions, evaluate=False))

        return apply_function

    def exp(self, x: _Sum) -> _Sum:
        """Return exp(`x`), with a power in place of each logarithm among the terms of `x`."""
        if abs(x.constant) > _MAX_CONSTANT_EXPONENT:
            return self.make_constant(
                sympy.exp(sympy.UnevaluatedExpr(x.expression), evaluate=False)
            )
        factors, other_terms = [], {}
        for term, weight in x.terms.items():
            if isinstance(term, sympy.log):
                factors.append(sympy.Pow(term.args[0], weight, evaluate=False))
            else:
                other_terms[term] = weight
        if other_terms:
            factors.append(sympy.exp(_Sum(x.constant, other_terms).expression, evaluate=False))
        product = self.make_constant(sympy.Mul(*factors, evaluate=False))
        return product if other_terms else product * math.exp(x.constant)

    def log1p(self, x: _Sum) -> Any:
        return self.log(x + 1.0)

    def where_greater(self, x: _Sum, threshold: float, then: Any, otherwise: Any) -> Any:
        """Return `then` where `x` > `threshold` and `otherwise` where it is less, by Max or sign.

        At equality the result is their mean. Nested Piecewise conditions would grow exponentially.
        """
        if then is x and otherwise == threshold:
            return self.Max(x, threshold)
        is_greater = self.sign(x - threshold) * 0.5 + 0.5
        return is_greater * (self.make_constant(then) - otherwise) + otherwise

    def read_input(self, feature: InputFeature) -> _Sum:
        column = self.schema.columns[feature.column_index]
        if feature.match_value is not None:
            return self.make_constant(sympy.Symbol(feature.name))
        x = self.make_constant(sympy.Symbol(feature.get_source_name(column)))
        origin = feature.get_origin(column)
        if feature.is_clipped(column):
            x = self.Min(self.Max(x, feature.clip_min + origin), feature.clip_max + origin)
        return x - origin

    def clip_value(self, x: _Sum, low: float, high: float) -> _Sum:
        return x

    def maximum(self, x: _Sum, floor: float) -> Any:
        return self.Max(self.bind_variable(x), floor)

    def compute_max(self, values: list[_Sum]) -> _Sum:
        return self.make_constant(0.0)

    def bind_variable(self, x: _Sum) -> _Sum:
        if not self.name_neurons or all(term.is_Atom for term in x.terms):
            return x
        symbol = sympy.Dummy(f"h_{{{len(self.definitions) + 1}}}")
        self.definitions[symbol] = x
        return self.make_constant(symbol)


def to_sympy(network: FeedforwardNetwork, schema: Schema) -> Any:
    """Return the SymPy expression of a single output, or else a dict of them by target or class.

    Raise `InputError` if an expression would have more than `_MAX_TERM_COUNT` terms.
    """
    if isinstance(network, LawNetwork):
        return convert_law(network.law, schema)
    graph = network.to_graph()
    path_counts = [1] * graph.first_neuron_index
    for _, _, synapse_slice in graph.iter_neurons():
        path_counts.append(sum(path_counts[source] for source in graph.source[synapse_slice]))
    if max(path_counts) > _MAX_TERM_COUNT:
        raise InputError(
            f"As one formula this network has over {_MAX_TERM_COUNT:,} terms. Pick a smaller "
            "one, or export it as latex or python, which name each neuron."
        )
    backend: Any = _SymPyBackend(schema)
    predictions = build_prediction_formulas(network, schema, backend, checks_range=False)
    expressions = [prediction.expression for prediction in predictions]
    if len(expressions) == 1:
        return expressions[0]
    output_names = schema.classes or schema.export_output_names
    return dict(zip(output_names, expressions, strict=False))


def _format_latex_text(text: str) -> str:
    printable_text = re.sub(r"[\x00-\x1f\x7f]", " ", unicodedata.normalize("NFC", text))
    # An empty group prevents the ligatures of "--" (a dash) and ",," (a quotation mark).
    escaped_text = re.sub(r"([-,])(?=\1)", r"\1{}", printable_text.translate(_ESCAPES))
    return rf"\text{{{escaped_text}}}"


def _format_latex_name(name: str) -> str:
    if not (parts := split_greek_name(name)):
        return _format_latex_text(name)
    macro, subscript = parts
    return rf"\{macro}_{{{subscript}}}" if subscript else rf"\{macro}"


class _FormulaPrinter(LatexPrinter):
    def __init__(self, digit_count: int, order: str | None) -> None:
        super().__init__({"mul_symbol": r"\,", "ln_notation": True, "order": order})
        self.digit_count = digit_count

    def _print_Float(self, number: Any) -> str:
        mantissa, _, exponent = f"{float(number):.{self.digit_count}g}".partition("e")
        return rf"{mantissa} \cdot 10^{{{int(exponent)}}}" if exponent else mantissa

    def _print_Symbol(self, symbol: Any, style: str = "") -> str:
        return _format_latex_name(symbol.name)

    def _print_Dummy(self, symbol: Any) -> str:
        return str(symbol.name)


def _choose_digit_count(network: FeedforwardNetwork, schema: Schema) -> int:
    """Return the number of significant digits, from 8 to 17, for the constants of a formula.

    It is 8 plus log10 of the largest ratio of a used input's offset to its scale, which
    compensates for cancellation.
    """
    max_offset_ratio = 1.0
    for input_index in network.used_inputs:
        feature = schema.inputs[input_index]
        offset = feature.shift + schema.columns[feature.column_index].origin
        max_offset_ratio = max(max_offset_ratio, abs(offset) / feature.scale)
    return min(8 + int(math.log10(max_offset_ratio)), 17)


def write_export(
    network: FeedforwardNetwork, schema: Schema, path: Path, request: ExportRequest
) -> None:
    backend: Any = _SymPyBackend(schema, name_neurons=network.synapses > _MAX_INLINE_SYNAPSES)
    if isinstance(network, LawNetwork):
        predictions = [_Sum.from_value(convert_law(network.law, schema))]
        printer = _FormulaPrinter(_LAW_DIGIT_COUNT, order=None)
    else:
        predictions = build_prediction_formulas(network, schema, backend, checks_range=False)
        printer = _FormulaPrinter(_choose_digit_count(network, schema), order="none")
    if schema.classes:
        output_names = [f"p({_format_latex_text(str(label))})" for label in schema.classes]
    else:
        output_names = [_format_latex_name(target.name) for target in schema.targets]
    output_names += map(_format_latex_text, schema.export_output_names[len(output_names) :])
    equations = [(printer.doprint(symbol), x) for symbol, x in backend.definitions.items()]
    equations += zip(output_names, predictions, strict=True)
    lines = [f"% A network of {network.synapses} synapses, evolved by evowire. It needs amsmath."]
    for column_index in schema.get_used_columns(network.used_inputs):
        column = schema.columns[column_index]
        if column.kind in UNITS_BY_COLUMN_KIND:
            unit = UNITS_BY_COLUMN_KIND[column.kind]
            lines.append(f"% {_format_latex_text(column.name)} is in {unit}.")
    lines += [
        r"\begin{align*}",
        " \\\\\n".join(f"{name} &= {printer.doprint(x.expression)}" for name, x in equations),
        r"\end{align*}",
    ]
    path.write_text("\n".join(lines) + "\n", "utf-8")
