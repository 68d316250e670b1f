"""A network as tables that two short loops evaluate, in C and in NumPy.

Every value is a uint16. The first loop converts the inputs, and the second computes one value for
each record. The C contains only the branches that the network's records need.
"""

from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property

import numpy as np

from evowire.integer.routines import MISSING_INT32, LookupTable
from evowire.integer.softmax import compute_exp2

MAX_VALUE = 65_535
SIGNED_ZERO = 32_768  # the value of a factor, or of a product, that stands for 0
PRODUCT_SHIFT = 13
LOG_FRACTION_BITS = 16  # of a logarithm to base 2
MAX_INPUT_INDEX = 2**9 - 1
MAX_TERM_COUNT = 255
# In its own function, the loop over terms takes 8 instructions instead of 15, for 20 more bytes.
_MIN_SEPARATE_LOOP_TERMS = 48
# log2(1 + f) ≈ f + f(1 - f)(a - f(b - f c)) on [0, 1], to 1.2e-4. Each has 16 bits.
_LOG_A, _LOG_B, _LOG_C = 28_752, 15_664, 5_380


class InputKind(IntEnum):
    LINEAR = 0
    LOG = 1
    INDICATOR = 2


class Activation(IntEnum):
    """The function of a record. Those from `TANH` on interpolate a table."""

    LINEAR = 0
    STEP = 1
    EXP = 2
    SQUARE = 3
    PRODUCT = 4  # with the previous value
    TANH = 5
    SIN = 6
    GELU = 7


@dataclass(frozen=True)
class InputRecord:
    """The input at `index`, minus `low` and clipped to `span`, in the top 16 bits after `shift`.

    With `InputKind.LOG`, `compute_log` applies before `shift`. An indicator compares the input with
    `low`.
    """

    kind: InputKind
    index: int
    low: int
    span: int = 0
    shift: int = 0
    fill_value: int = 0
    log_base: int = 0

    @property
    def log_origin(self) -> int:
        """A bound below the logarithms. Its low 5 bits are the left shift of their argument."""
        shift = 32 - (self.log_base + self.span).bit_length()
        return int(compute_log2(self.log_base << shift)) // 32 * 32 - 32 + shift

    def compute_log(self, x: np.ndarray | int) -> np.ndarray:
        """Return log2(`x` + `log_base`), plus a constant that puts its minimum just above 0."""
        return compute_log2((x + self.log_base) << (self.log_origin & 31)) - self.log_origin


@dataclass(frozen=True)
class Record:
    activation: Activation
    shift: int
    bias: int
    terms: tuple[tuple[int, int], ...]  # (weight, index of a value)


def compute_log2(x: np.ndarray | int) -> np.ndarray:
    """Return log2 of the positive uint32 `x`, with `LOG_FRACTION_BITS` fractional bits."""
    _, bit_length = np.frexp(x)
    fraction = (np.int64(x) << (32 - bit_length) >> 15) & 65535
    curvature = _LOG_A - (fraction * (_LOG_B - (fraction * _LOG_C >> 16)) >> 16)
    correction = (fraction * (65536 - fraction) >> 16) * curvature >> 16
    return np.asarray(((bit_length - 1) << LOG_FRACTION_BITS) + fraction + correction)


_LOG_STATEMENTS = [
    "const uint32_t origin = (uint32_t)@READ_32(input + 4);",
    "uint32_t f, y = 31;",
    "x = (x + (uint32_t)@READ_32(input + 3)) << (origin & 31);",
    "for (; !(x >> 31); x *= 2) y--;",
    "f = x << 1 >> 16;",
    f"x = {_LOG_A} - (f * ({_LOG_B} - (f * {_LOG_C} >> 16)) >> 16);",
    "x = (y << 16) + f + ((f * (65536 - f) >> 16) * x >> 16) - origin;",
]
_INPUTS_TEMPLATE = """\
void @compute_inputs(uint16_t *value, const int32_t *inputs)
{{
    const int32_t *input = @input_records;
    const uint16_t *const end = value + {input_count};
    do {{
{body}
    }} while (value != end);
}}"""
_TERMS_TEMPLATE = """\
int32_t @add_terms(
    int32_t total, const {word_type} *word, const {word_type} *end, const uint16_t *values)
{{
    do {{
        const uint32_t term = ({word_type}){read}(word++);
        const int32_t weight = (int32_t)(term << {sign_shift}) >> {sign_shift};
        total += weight * *(const uint16_t *)((const char *)values + (term >> {weight_bits}));
    }} while (word != end);
    return total;
}}"""
_RECORDS_TEMPLATE = """\
void @compute_records(uint16_t *values)
{{
    const {word_type} *word = @records;
    uint16_t *value = values + {input_count};
    unsigned header;
    while ((header = (unsigned){read}(word)) != 0) {{
        const {word_type} *const terms = word + {header_size}, *const end = terms + (header >> 8);
        const unsigned code = header >> 5 & 7;
        int32_t x, total = @add_terms((int32_t)({bias}), terms, end, values) >> (header & 31);
        word = end;
{activation}
        (void)code;
        *value++ = (uint16_t)x;
    }}
}}"""
_SATURATION = "if (x >> 16) x = x < 0 ? 0 : 65535;"


def _indent_lines(lines: list[str]) -> list[str]:
    return [f"    {line}" for line in lines]


def _format_block(opening: str, lines: list[str]) -> list[str]:
    return [f"{opening} {{", *_indent_lines(lines), "}"]


@dataclass(frozen=True)
class PackedNetwork:
    inputs: tuple[InputRecord, ...]
    records: tuple[Record, ...]
    word_bits: int  # of the table of records: 16 or 32
    weight_bits: int  # the low bits of a term's word. The others hold its value's byte offset.
    curves: dict[Activation, np.ndarray]  # the table of each activation that has one
    curve_bits: int  # log2 of a table's interval count
    gelu_shift: int

    @property
    def value_count(self) -> int:
        return len(self.inputs) + len(self.records)

    @property
    def has_inlined_loop(self) -> bool:
        return sum(len(record.terms) for record in self.records) < _MIN_SEPARATE_LOOP_TERMS

    @cached_property
    def activations(self) -> list[Activation]:
        return sorted({record.activation for record in self.records})

    def _get_code(self, activation: Activation) -> int:
        """Return the 3 bits that stand for `activation`. Those of the curves are consecutive."""
        if activation in self.curves:
            return Activation.TANH + list(self.curves).index(activation)
        return int(activation)

    def compute_values(self, inputs: np.ndarray) -> np.ndarray:
        """Return shape (values, rows), for int64 `inputs` of shape (inputs, rows)."""
        values = np.zeros((self.value_count, inputs.shape[1]), np.int64)
        for index, entry in enumerate(self.inputs):
            raw_values = inputs[entry.index]
            if entry.kind == InputKind.INDICATOR:
                values[index] = MAX_VALUE * (raw_values == entry.low)
                continue
            x = (raw_values - entry.low).clip(0, entry.span)
            if entry.kind == InputKind.LOG:
                x = entry.compute_log(x)
            x = (x << entry.shift >> 16) & MAX_VALUE
            values[index] = np.where(raw_values == MISSING_INT32, entry.fill_value, x)
        for index, record in enumerate(self.records, len(self.inputs)):
            total = np.full(inputs.shape[1], record.bias)
            for weight, source_index in record.terms:
                total += weight * values[source_index]
            x = self._apply_activation(record.activation, total >> record.shift, values[index - 1])
            values[index] = x.clip(0, MAX_VALUE)
        return values

    def _apply_activation(
        self, activation: Activation, total: np.ndarray, previous_values: np.ndarray
    ) -> np.ndarray:
        if activation == Activation.STEP:
            return np.asarray(MAX_VALUE * (total > 0))
        x = total & MAX_VALUE if activation == Activation.SIN else total.clip(0, MAX_VALUE)
        if activation == Activation.EXP:
            return np.asarray(compute_exp2(x))
        if activation in (Activation.SQUARE, Activation.PRODUCT):
            other = x if activation == Activation.SQUARE else previous_values
            product = (x - SIGNED_ZERO) * (other - SIGNED_ZERO)
            return np.asarray((product >> PRODUCT_SHIFT) + SIGNED_ZERO)
        if activation not in self.curves:
            return x
        curve, fraction_bits = self.curves[activation], 16 - self.curve_bits
        index, fraction = x >> fraction_bits, x & (2**fraction_bits - 1)
        y = curve[index] + ((curve[index + 1] - curve[index]) * fraction >> fraction_bits)
        if activation == Activation.GELU:  # It continues linearly above the table.
            y = (y + np.maximum(total - x, 0)) >> self.gelu_shift
        return np.asarray(y)

    def build_tables(self) -> dict[str, LookupTable]:
        input_words = []
        for entry in self.inputs:
            fields = entry.fill_value << 16 | entry.index << 7 | entry.kind << 5 | entry.shift
            input_words += [entry.low, entry.span, fields]
            if entry.kind == InputKind.LOG:
                input_words += [entry.log_base, entry.log_origin]
        words = []
        for record in self.records:
            words.append(
                len(record.terms) << 8 | self._get_code(record.activation) << 5 | record.shift
            )
            words += [record.bias] if self.word_bits == 32 else [record.bias >> 16, record.bias]
            words += [
                2 * index << self.weight_bits | weight % 2**self.weight_bits
                for weight, index in record.terms
            ]
        tables = {
            "input_records": LookupTable(np.array(input_words).astype(np.int32), 32),
            "records": LookupTable(
                np.array([*words, 0]).astype(f"uint{self.word_bits}"),
                self.word_bits,
                is_unsigned=True,
            ),
        }
        if self.curves:
            entries = np.concatenate(list(self.curves.values()))
            tables["curves"] = LookupTable(entries, 16, is_unsigned=True)
        return tables

    def _generate_input_statements(self) -> list[str]:
        kinds = {entry.kind for entry in self.inputs}
        statements = [
            "const uint32_t fields = (uint32_t)@READ_32(input + 2);",
            "const int32_t low = @READ_32(input), raw = inputs[fields << 16 >> 23];",
            "uint32_t x = raw < low ? 0 : (uint32_t)raw - (uint32_t)low;",
            "if (x > (uint32_t)@READ_32(input + 1)) x = (uint32_t)@READ_32(input + 1);",
        ]
        if InputKind.LOG in kinds:
            statements += _format_block(
                f"if (fields & {InputKind.LOG << 5})", [*_LOG_STATEMENTS, "input += 2;"]
            )
        statements.append("x = raw == @GAP ? fields : x << (fields & 31);")
        if InputKind.INDICATOR in kinds:
            statements.append(
                f"if (fields & {InputKind.INDICATOR << 5}) x = 0 - (uint32_t)(raw == low);"
            )
        return [*statements, "*value++ = (uint16_t)(x >> 16);", "input += 3;"]

    def _generate_curve_statements(self) -> list[str]:
        fraction_bits = 16 - self.curve_bits
        offset = f"(x >> {fraction_bits})"
        if len(self.curves) > 1:
            offset += f" + (int32_t)(code - {Activation.TANH:d}) * {2**self.curve_bits + 1}"
        statements = [
            f"const uint16_t *entry = @curves + {offset};",
            "const int32_t y = (uint16_t)@READ_16(entry);",
            "const int32_t slope = (uint16_t)@READ_16(entry + 1) - y;",
        ]
        is_gelu = f"code == {self._get_code(Activation.GELU)}"
        if Activation.GELU in self.curves:
            statements.append("total -= x;")
        statements.append(f"x = y + (slope * (x & {2**fraction_bits - 1}) >> {fraction_bits});")
        if Activation.GELU in self.curves:
            statements.append(
                f"if ({is_gelu}) x = (total > 0 ? x + total : x) >> {self.gelu_shift};"
            )
        return statements

    def _generate_activation_statements(self) -> list[str]:
        """Return the C that turns `total` into the value `x`, as `_apply_activation` does."""
        activations = self.activations
        statements = ["x = total;"]
        if Activation.SIN in activations:
            statements.append(f"if (code == {self._get_code(Activation.SIN)}) x &= 65535;")
        statements.append(_SATURATION)
        branches = []
        if self.curves:
            branches.append((f"code >= {Activation.TANH:d}", self._generate_curve_statements()))
        factors = {Activation.SQUARE: "x", Activation.PRODUCT: "(int32_t)value[-1]"}
        if used_factors := [factors[name] for name in activations if name in factors]:
            other = used_factors[0]
            if len(used_factors) > 1:
                other = f"(code == {Activation.SQUARE:d} ? x : (int32_t)value[-1])"
            product = f"(x - {SIGNED_ZERO}) * ({other} - {SIGNED_ZERO})"
            statement = f"x = ({product} >> {PRODUCT_SHIFT}) + {SIGNED_ZERO};"
            branches.append((f"code >= {Activation.SQUARE:d}", [statement]))
        if Activation.EXP in activations:
            branches.append((f"code == {Activation.EXP:d}", ["x = (int32_t)@exp2((uint32_t)x);"]))
        if Activation.STEP in activations:
            branches.append(("code", ["x = x ? 65535 : 0;"]))
        for index, (condition, lines) in enumerate(branches):
            statements += _format_block(f"{'else ' if index else ''}if ({condition})", lines)
        exceeding_activations = {Activation.GELU, Activation.EXP, *factors}
        return [*statements, _SATURATION] if exceeding_activations & {*activations} else statements

    def generate_c_routines(self) -> dict[str, str]:
        """Return the C routines by name, with each callee before its caller."""
        word_type, read = f"uint{self.word_bits}_t", f"@READ_{self.word_bits}"
        bias = f"{read}(word + 1)"
        if self.word_bits == 16:
            bias = f"(uint32_t){bias} << 16 | (uint16_t){read}(word + 2)"
        return {
            "compute_inputs": _INPUTS_TEMPLATE.format(
                body="\n".join(_indent_lines(_indent_lines(self._generate_input_statements()))),
                input_count=len(self.inputs),
            ),
            "add_terms": _TERMS_TEMPLATE.format(
                word_type=word_type,
                read=read,
                weight_bits=self.weight_bits,
                sign_shift=32 - self.weight_bits,
            ),
            "compute_records": _RECORDS_TEMPLATE.format(
                word_type=word_type,
                read=read,
                bias=bias,
                header_size=2 if self.word_bits == 32 else 3,
                activation="\n".join(
                    _indent_lines(_indent_lines(self._generate_activation_statements()))
                ),
                input_count=len(self.inputs),
            ),
        }
