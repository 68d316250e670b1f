"""A model of an integer program's flash, instructions and RAM on a Cortex-M0+.

It needs no compiler. `python -m experiments.chip.prices` fits its coefficients to
arm-none-eabi-gcc -Os and QEMU, and writes them to `operation_costs.py`.
"""

import re
from collections import Counter

import numpy as np

from evowire.integer.operation_costs import OPERATION_COSTS
from evowire.integer.packed_network import Activation, InputKind, PackedNetwork
from evowire.integer.program import IntegerProgram
from evowire.integer.routines import C_ROUTINES
from evowire.integer.windows import WindowProgram

COST_NAMES = ("flash", "instructions", "ram")
_REGISTER_COUNT = 4  # further variables are spilled to the stack


def _count_max_live_variables(assignments: list[tuple[str, str]]) -> int:
    live_variables: set[str] = set()
    max_count = 0
    for variable, expression in reversed(assignments):
        live_variables.discard(variable)
        live_variables.update(re.findall(r"\b[vw]\d+", expression))
        max_count = max(max_count, len(live_variables))
    return max_count


def _count_unrolled_operations(program: IntegerProgram) -> Counter[str]:
    """Count the operations of `program.assignments`. A 32-bit table adds "wide interpolation"."""
    counts: Counter[str] = Counter()
    for operation, count in (+program.operation_counts).items():
        base_name = operation.removesuffix("_16").removesuffix("_32")
        counts[base_name] += count
        if operation in C_ROUTINES:
            counts[f"has {base_name}"] = 1
        if operation.endswith("_32"):
            counts["wide interpolation"] += count
    for table_name, table in program.lookup_tables.items():
        if table_name.endswith("_table"):
            counts[f"has interpolate_{table.entry_bits}"] = 1
    counts["has multiply"] = 1 if counts["multiply64"] or counts["wide interpolation"] else 0
    counts["spill"] = max(counts["assignment"] - _REGISTER_COUNT, 0)
    counts["live variable"] = max(
        _count_max_live_variables(program.assignments) - _REGISTER_COUNT, 0
    )
    return counts


def _count_packed_operations(network: PackedNetwork, class_count: int) -> Counter[str]:
    loop_name = ", inlined" if network.has_inlined_loop else ""
    counts = Counter({f"has {network.word_bits}-bit records{loop_name}": 1})
    counts[f"each record{loop_name}"] = len(network.records)
    for entry in network.inputs:
        counts[f"each {entry.kind.name.lower()} input"] += 1
        if entry.kind == InputKind.LOG:  # The loop normalizes its argument a bit at a time.
            median_log = entry.log_origin + (entry.fill_value << 16 >> entry.shift)
            counts["each log input doubling"] += 31 - (median_log >> 16)
        if entry.kind != InputKind.LINEAR:
            counts[f"has {entry.kind.name.lower()} input"] = 1
    for record in network.records:
        counts[f"each {record.activation.name.lower()} record"] += 1
        counts[f"each {network.word_bits}-bit term{loop_name}"] += len(record.terms)
    for activation in network.activations:
        if activation != Activation.LINEAR:  # Every other activation includes its code.
            counts[f"has {activation.name.lower()} record"] = 1
    counts["has curve"] = min(len(network.curves), 1)
    counts["has second curve"] = 1 if len(network.curves) > 1 else 0
    counts["has either product"] = (
        1 if {Activation.SQUARE, Activation.PRODUCT} & {*network.activations} else 0
    )
    counts["has packed logits" if class_count else "has packed targets"] = 1
    counts["has shared exp2"] = min(class_count, counts["has exp record"])
    counts["has exp2"] = 1 if class_count or counts["has exp record"] else 0
    counts["each record branch"] = len(network.records) * len(network.activations)
    return counts


def _count_window_operations(window: WindowProgram) -> Counter[str]:
    counts = window.operation_counts.copy()
    for routine in window.routines.generate_c_routines():
        counts[f"has {routine}"] = min(counts[routine], 1)
    counts["has window"] = 1
    counts["live variable"] = _count_max_live_variables(window.assignments)
    # The maximum and the minimum cost the same.
    return sum(
        (Counter({name.replace("_min_", "_max_"): n}) for name, n in counts.items()), Counter()
    )


def count_operations(program: IntegerProgram) -> Counter[str]:
    """Return the operation counts of `program`, by the keys of `OPERATION_COSTS` and a few more.

    A name that starts with "has" stands for code that is linked once, and one that starts with
    "each" for an iteration of a loop.
    """
    counts = _count_unrolled_operations(program)
    counts.update({"prologue": 1, "has softmax": min(program.class_count, 1)})
    counts["each class"] = program.class_count
    counts["has exp2"] = min(program.class_count, 1)
    if program.packed_network:
        counts |= _count_packed_operations(program.packed_network, program.class_count)
    if program.window:
        counts += _count_window_operations(program.window)
    if program.range_check:
        step_count = program.window.step_count if program.window else 1
        counts["has range check"] = 1
        counts["each checked input"] = step_count * len(program.range_check.bounds)
    counts["softmax call"] = counts["has softmax"]
    return counts


def count_array_bytes(program: IntegerProgram) -> tuple[int, int, int]:
    """Return the exactly known parts of `COST_NAMES`: tables in flash, and arrays in RAM."""
    tables = program.lookup_tables.values()
    flash_bytes = sum(len(table.entries) * table.entry_bits // 8 for table in tables)
    flash_bytes += program.range_check.bounds.nbytes if program.range_check else 0
    ram_bytes = 2 * program.packed_network.value_count if program.packed_network else 0
    if window := program.window:
        stream_size = window.step_count * window.routines.column_count + 1
        ram_bytes += 4 * (stream_size + window.feature_count + window.buffer_size)
    return flash_bytes, 0, ram_bytes


def estimate_costs(program: IntegerProgram) -> dict[str, int]:
    """Return the linked bytes, a prediction's instructions, and the bytes of state and stack."""
    counts = count_operations(program)
    unit_costs = [OPERATION_COSTS.get(operation, (0, 0, 0)) for operation in counts]
    costs = np.dot(list(counts.values()), unit_costs) + count_array_bytes(program)
    return {name: max(round(cost), 1) for name, cost in zip(COST_NAMES, costs, strict=True)}
