"""Compilation of a network to the smallest integer program that meets the error tolerance."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import product

import numpy as np

from evowire.errors import InputError
from evowire.integer.calibration import CalibrationSet
from evowire.integer.compiler import IntegerCompiler
from evowire.integer.costs import estimate_costs
from evowire.integer.input_trace import InputTrace
from evowire.integer.packed_network import PackedNetwork
from evowire.integer.packer import Packer, UnpackableError, choose_curve_bits
from evowire.integer.precision import plan_precision
from evowire.integer.program import IntegerProgram
from evowire.integer.range_check import RangeCheck
from evowire.integer.routines import TABULATED_FUNCTIONS, LookupTable
from evowire.integer.softmax import LOGIT_QUANTIZER
from evowire.integer.tolerance import Tolerance
from evowire.integer.trace import LinearCombination, Trace, TraceStep
from evowire.integer.windows import WindowProgram
from evowire.network.formulas import build_prediction_formulas
from evowire.network.graph import FeedforwardNetwork

MAX_SYNAPSES = 20_000  # unrolled code takes about 12 bytes per synapse
# Unrolled code is always smaller below this range of synapses, and packed tables above it.
_CONTESTED_SIZES = range(5, 40)
# The logit's error may be this fraction of its margin over a decision threshold. A margin counts
# as at least `_MIN_MARGIN`, times the logit's standard deviation if that is below 1.
_MAX_MARGIN_FRACTION = 0.01
_MIN_MARGIN = 0.1
_MAX_LOGIT = 745.0  # beyond it, a float64 probability underflows to 0
# If the rounding error was underestimated, the next attempt has a third of the error budget.
_MAX_ATTEMPTS = 4
_ACCEPTABLE_QUANTIZATION_ERROR = 1.5  # in multiples of the tolerance
# Upper limits for the argument of exp, tried in order. An exponential of 1e9 in a few rows leaves
# no precision for the other rows, and a clipped one may give the same predictions.
_MAX_EXPONENTS = (np.inf, 9.0, 6.0, 3.0)


def compile_network(network: FeedforwardNetwork, calibration_set: CalibrationSet) -> IntegerProgram:
    """Return an integer program for `network`: packed or unrolled, whichever costs less.

    The schema's `integer_objective` names the cost. Each form is compiled at increasing precision,
    until its `quantization_error` on `calibration_set` is at most `_ACCEPTABLE_QUANTIZATION_ERROR`.
    If none gets there, return the program with the lowest. Raise `InputError` if `network` has more
    than `MAX_SYNAPSES` synapses.
    """
    if network.synapses > MAX_SYNAPSES:
        raise InputError(
            f"An integer network has at most {MAX_SYNAPSES:,} synapses, and this network has "
            f"{network.synapses:,}. Use --format c."
        )
    accepted_programs: list[IntegerProgram] = []
    rejected_programs = []
    cost_name = calibration_set.schema.integer_objective
    is_contested = cost_name == "instructions" or network.synapses in _CONTESTED_SIZES
    with np.errstate(all="ignore"):
        compilation = _Compilation(network, calibration_set.select_quantizers(network.used_inputs))
        for programs in (compilation.iter_packed_programs(), compilation.iter_unrolled_programs()):
            if accepted_programs and not is_contested:
                break
            for program in programs:
                if program.quantization_error <= _ACCEPTABLE_QUANTIZATION_ERROR:
                    accepted_programs.append(program)
                    break
                rejected_programs.append(program)
    if accepted_programs:
        return min(accepted_programs, key=lambda program: estimate_costs(program)[cost_name])
    return min(rejected_programs, key=lambda program: program.quantization_error)


class _Compilation:
    """The float predictions of `network` on `calibration_set`, and programs to compare to them."""

    def __init__(self, network: FeedforwardNetwork, calibration_set: CalibrationSet) -> None:
        self.network = network
        self.calibration_set = calibration_set
        self.schema = schema = calibration_set.schema
        self.inputs = calibration_set.quantize_inputs(calibration_set.raw_rows)
        class_count = len(schema.classes)
        output_quantizers = calibration_set.output_quantizers[class_count:]
        if schema.anomaly:  # Its decision follows the compiled steps.
            output_quantizers = output_quantizers[:1]
        output_quantizers = [LOGIT_QUANTIZER] * class_count + output_quantizers
        self.quantizers = calibration_set.input_quantizers, output_quantizers

        self.packed_trace = InputTrace(calibration_set, rounds_fill_values=False)
        self.packed_outputs, margin = self._trace_outputs(self.packed_trace, ("gelu",))
        predictions = np.transpose([output.values for output in self.packed_outputs])
        if class_count:
            logits = predictions[:, schema.loss.link.reference_class_count : class_count]
            predictions[:, :class_count] = schema.loss.link.to_predictions(logits)
        floors = [0.0 if target.is_non_negative else -np.inf for target in schema.targets]
        self.predictions = np.maximum(predictions, floors)
        self.tolerance = Tolerance.from_predictions(self.predictions, calibration_set)
        self.weights = self.tolerance.compute_weights(self.predictions)
        # Gradients refer to the quantity that an integer output is linear in: the logarithm for
        # a logarithmic output, the logit for a probability, and the margin for a decision.
        self.log_mask = [quantizer.log_offset is not None for quantizer in output_quantizers]
        self.gradient_weights = self.weights * np.where(self.log_mask, self.predictions, 1.0)
        if class_count:
            self.gradient_weights = np.sqrt(self.predictions * (1 - self.predictions))
        if margin is not None:
            margins = np.abs(margin.values)
            min_margin = _MIN_MARGIN * min(margin.values.std(), 1.0) or _MIN_MARGIN
            max_margin_errors = _MAX_MARGIN_FRACTION * np.maximum(margins, min_margin)
            self.gradient_weights[:, -1] = self.tolerance.max_rms_error / max_margin_errors
            # A flipped decision counts as a logit error of half its margin.
            self.weights[:, -1] = self.gradient_weights[:, -1] * margins / 2

    def _trace_outputs(
        self, trace: Trace, fused_activations: tuple[str, ...] = ()
    ) -> tuple[list[LinearCombination], LinearCombination | None]:
        """Record the network in `trace`, and return its targets or logits, and any margin.

        With a threshold, the margin is the logit minus the threshold's logit. The last output, the
        decision, is computed from it, since a quantized probability is too coarse near 0 and 1.
        """
        schema = self.schema
        outputs = build_prediction_formulas(self.network, schema, trace, True, fused_activations)
        outputs = [trace.make_constant(0.0)] * schema.loss.link.reference_class_count + outputs
        if not schema.threshold:
            return outputs, None
        class_code, threshold = schema.threshold
        threshold_logit = np.clip(np.log(threshold) - np.log1p(-threshold), -_MAX_LOGIT, _MAX_LOGIT)
        margin = outputs[1] * (1.0 if class_code else -1.0) - threshold_logit
        decision = trace.trace_decision(margin) if threshold < 1 else trace.make_constant(0.0)
        return [*outputs, decision], margin

    def _finalize_trace(self, trace: Trace, outputs: list[LinearCombination]) -> list[TraceStep]:
        outputs = [
            trace.log(output) if is_log else output
            for output, is_log in zip(outputs, self.log_mask, strict=True)
        ]
        trace.finalize_outputs(outputs, list(self.gradient_weights.T))
        return trace.steps

    def _build_window(self, steps: list[TraceStep]) -> WindowProgram | None:
        if not self.schema.has_window_features:
            return None
        features = [
            step.parameters.window_feature for step in steps if step.kind == "window_feature"
        ]
        return WindowProgram(self.schema, self.calibration_set.input_quantizers, features)

    def iter_packed_programs(self) -> Iterator[IntegerProgram]:
        """Yield the network as tables, first with a synapse in 16 bits and then in 32."""
        if self.network.synapses < _CONTESTED_SIZES.start:
            return
        steps = self._finalize_trace(self.packed_trace, self.packed_outputs)
        for word_bits, budget_fraction in ((16, 1.0), (32, 1.0), (32, 0.1)):
            curve_bits = choose_curve_bits(steps, budget_fraction * self.tolerance.max_rms_error**2)
            window, class_count = self._build_window(steps), len(self.schema.classes)
            with suppress(UnpackableError):
                packer = Packer(steps, self.quantizers, window, class_count, word_bits, curve_bits)
                yield self._build_program(packer, packer.network.build_tables(), packer.network)

    def iter_unrolled_programs(self) -> Iterator[IntegerProgram]:
        has_exponential = "exponential" in self.network.hidden_activations
        max_exponents = _MAX_EXPONENTS if has_exponential else _MAX_EXPONENTS[:1]
        unroll_options = (False, True) if self.schema.has_window_features else (False,)
        for unroll, max_exponent in product(unroll_options, max_exponents):
            trace = InputTrace(self.calibration_set, max_exponent, unroll)
            outputs, _ = self._trace_outputs(trace)
            steps = self._finalize_trace(trace, outputs)
            for attempt in range(_MAX_ATTEMPTS):
                precision = plan_precision(steps, self.tolerance.max_rms_error / 3**attempt)
                compiler = IntegerCompiler(precision, *self.quantizers, self._build_window(steps))
                for step in steps:
                    compiler.compile_step(step)
                yield self._build_program(compiler, {}, None)

    def _build_program(
        self,
        compiler: IntegerCompiler,
        tables: dict[str, LookupTable],
        packed_network: PackedNetwork | None,
    ) -> IntegerProgram:
        """Return the program of `compiler`, with its `quantization_error` measured."""
        assignments, operation_counts = compiler.writer.eliminate_dead_code()
        source = " ".join(expression for _, expression in assignments)
        for name, table_format in compiler.precision.table_formats.items():
            if f"@{name}_table" in source:
                entries = TABULATED_FUNCTIONS[name].build_table_entries(
                    table_format.index_bits, table_format.is_wide
                )
                tables[f"{name}_table"] = LookupTable(entries, table_format.entry_bits)
        if compiler.window and compiler.window.channels:
            tables["channels"] = compiler.window.channel_table
        program = IntegerProgram(
            compiler.window,
            packed_network,
            assignments,
            tables,
            operation_counts,
            self.network,
            self.tolerance,
            self.calibration_set,
            compiler.input_locator.get_input_bounds(),
        )
        actual = self.calibration_set.dequantize_outputs(program.compute_outputs(self.inputs))
        actual = actual[:, : self.predictions.shape[1]]
        deviations = self.tolerance.compute_deviations(actual, self.predictions, self.weights)
        return replace(
            program,
            quantization_error=float(np.sqrt(np.mean(deviations**2))),
            range_check=RangeCheck.from_calibration_set(self.calibration_set),
        )
