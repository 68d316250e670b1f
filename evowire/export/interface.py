"""The specification of an export's inputs and outputs, as JSON or as a source code comment."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from evowire.data.schema import Schema
from evowire.data.schema_fields import UNSEEN_CATEGORY_CODE
from evowire.errors import InputError
from evowire.network.base import Network

_PADDING_NAMES = {"nan": "gap", "zero": "zero", None: None}  # their names in the JSON file
_REQUIRED_KEYS = {"synapses", "missing_value", "inputs", "outputs"}
UNITS_BY_COLUMN_KIND = {"date": "days since 1970-01-01 UTC", "time": "seconds"}


def build_interface_spec(network: Network, schema: Schema) -> dict[str, Any]:
    used_columns = schema.get_used_columns(network.used_inputs)
    inputs = []
    for position, column in enumerate(schema.columns):
        entry: dict[str, Any] = {
            "position": position,
            "name": column.name,
            "read": position in used_columns,
        }
        if column.kind == "category":
            entry |= {
                "codes": {label: code for code, label in enumerate(column.categories)},
                "other": UNSEEN_CATEGORY_CODE,
            }
        elif column.kind != "left out":
            entry["training_range"] = [column.train_min, column.train_max]
        if column.kind in UNITS_BY_COLUMN_KIND:
            entry["unit"] = UNITS_BY_COLUMN_KIND[column.kind]
        if column.origin:
            entry["subtract_first"] = column.origin
        inputs.append(entry)
    spec: dict[str, Any] = {"synapses": network.synapses}
    if schema.axes:
        spec["layout"] = schema.layout.name
        spec["axes"] = schema.axes
        spec["padding"] = _PADDING_NAMES[schema.layout.padding]
        if schema.layout.required_interval:
            spec["sampling_interval"] = schema.layout.required_interval
    marker_notes = [f", in place of {marker} too" for marker in schema.missing_markers]
    spec["missing_value"] = "NaN" + "".join(marker_notes)
    spec["inputs"] = inputs
    spec["outputs"] = schema.export_output_names
    if schema.threshold:
        _, spec["threshold"] = schema.threshold
    if schema.anomaly:
        spec["threshold"] = schema.anomaly.threshold
    origins = [target.origin for target in schema.targets]
    if any(origins):
        spec["add_to_outputs"] = origins
    return spec


def format_window_comment(schema: Schema) -> list[str]:
    lines = [
        f"The input is a window of {step_count} steps, the oldest first. Each step has all of "
        "these inputs."
        for step_count in schema.axes
    ]
    if interval := schema.layout.required_interval:
        lines.append(f"The steps must be sampled at an interval of {json.dumps(interval)}.")
    return lines


def format_interface_comment(network: Network, schema: Schema) -> list[str]:
    """Return comment lines, without delimiters, that list the export's inputs and outputs.

    Column names and category labels are escaped as JSON strings.
    """
    spec = build_interface_spec(network, schema)
    lines = [
        f"A network of {network.synapses} synapses, evolved by evowire.",
        "",
        *format_window_comment(schema),
        f"inputs: {len(schema.columns)} floats in the table's units. A missing value is "
        f"{json.dumps(spec['missing_value'])[1:-1]}.",
    ]
    for entry in spec["inputs"]:
        position, name, is_read = (entry.pop(key) for key in ("position", "name", "read"))
        details = ", ".join(f"{key} {json.dumps(value)}" for key, value in entry.items())
        lines.append(f"  [{position}] {json.dumps(name)}: {details if is_read else 'never read'}")
    lines.append("outputs:")
    lines += [f"  [{index}] {json.dumps(name)}" for index, name in enumerate(spec["outputs"])]
    if origins := spec.get("add_to_outputs"):
        lines.append(f"Add these to the outputs, in double precision: {origins}")
    return lines


def get_sidecar_path(path: Path) -> Path:
    """Return `path` + ".json". Raise `InputError` if it exists and is no interface JSON file."""
    sidecar_path = path.with_name(f"{path.name}.json")
    with suppress(OSError, ValueError, TypeError):
        if not sidecar_path.exists():
            return sidecar_path
        if _REQUIRED_KEYS.issubset(json.loads(sidecar_path.read_bytes())):
            return sidecar_path
    raise InputError(
        f"The export's description would replace {sidecar_path}. Choose another --out."
    )


def format_interface_json(network: Network, schema: Schema) -> str:
    return json.dumps(build_interface_spec(network, schema), indent=1, ensure_ascii=False) + "\n"
