"""Upgrading the JSON metadata of older checkpoint formats, one format at a time.

A step adds only the keys that its format introduced, so a corrupt file is still rejected.
"""

from typing import Any

Stored = dict[str, Any]

# By format: the settings that it introduced. A run from before that had their defaults.
_SETTINGS_BY_FORMAT = {
    2: ("family", "code", "window", "folds", "dask"),
    3: (
        *("error", "class_weight", "recall", "precision", "early_stop", "tolerance"),
        *("horizon", "ahead", "segment", "stride"),
    ),
    4: (
        *("positive", "separator", "skip_rows", "max_grown_synapses", "quantile", "weight"),
        *("increasing", "decreasing", "false_positive_rate", "is_retrained"),
    ),
}
_FORMAT_3_POOLINGS = {"spread": "mad", "agreement": "sign_correlation"}
_FORMAT_3_PADDINGS = {"gap": "nan"}


def list_later_settings(format_number: int) -> list[str]:
    """Return the names of the settings that were introduced after `format_number`."""
    later_formats = [number for number in _SETTINGS_BY_FORMAT if number > format_number]
    return [name for number in later_formats for name in _SETTINGS_BY_FORMAT[number]]


def upgrade_dataset(metadata: Stored, format_number: int) -> None:
    """Upgrade the `metadata` of `data.npz` in place, from `format_number` to the current format."""
    schema = metadata["schema"]
    if format_number < 2:
        schema |= {"layout": "table", "axes": [], "padding": None, "goal": "targets"}
    if format_number < 3:
        metadata["rare_share"] = 0.0
        _upgrade_schema_to_3(schema)
    if format_number < 4:
        _upgrade_schema_to_4(schema)


def upgrade_state(metadata: Stored, format_number: int) -> None:
    """Upgrade the `metadata` of `state.npz` in place, from `format_number` to the current format.

    Before format 3, `row_share` is set to None, and `StateDecoder` computes it.
    """
    state = metadata["state"]
    if format_number < 4:
        state["student_generation"] = None
        for candidate in metadata["candidates"]:
            candidate["is_pinned"] = False
        if metadata["results"]:
            metadata["results"]["fold_errors"] = {}
    if format_number >= 3:
        return
    # Formats 1 and 2 kept the front of size and test error at generations 1, 2, 4 and so on.
    front_history = [
        (int(generation), *entry)
        for generation, entries in state.pop("snapshots").items()
        for entry in entries
    ]
    state |= {
        "milestones": sorted(front_history + _list_final_front_entries(metadata)),
        "row_share": None,
    }
    if metadata["results"]:
        metadata["results"]["few_rows"] = None


def _list_final_front_entries(metadata: Stored) -> list[tuple[int, int, float]]:
    """Return (generation, synapses, test error) of the front's models, by ascending synapses.

    A model is included only if its test error is below that of all preceding models.
    """
    candidates = {candidate["id"]: candidate for candidate in metadata["candidates"]}
    front = [candidates[candidate_id] for candidate_id in metadata["state"]["front"]]
    front.sort(
        key=lambda candidate: (candidate["scores"]["synapses"], candidate["scores"]["test_error"])
    )
    front_history = []
    lowest_error = float("inf")
    for candidate in front:
        if candidate["scores"]["test_error"] < lowest_error:
            lowest_error = candidate["scores"]["test_error"]
            front_history.append(
                (candidate["generation"], int(candidate["scores"]["synapses"]), lowest_error)
            )
    return front_history


def _upgrade_schema_to_3(schema: Stored) -> None:
    for column in schema["columns"]:
        column["origin"] = 0.0
    for feature in schema["inputs"]:
        feature["measure"] = None
    for target in schema["targets"]:
        target |= {"limits": None, "origin": 0.0, "base": None}
    schema |= {"loss_name": None, "class_weights": [], "threshold": None, "fills": []}
    schema |= {"deep_pixels": False, "stretch": None, "stride": 0, "group": None}
    schema |= {"by_dates": False, "bridged": False, "horizon": 1}


def _upgrade_schema_to_4(schema: Stored) -> None:
    """Upgrade `schema` in place from format 3 to 4.

    The layout keys move under "layout". Column roles, `clips_outliers` and window feature names are
    parsed from the display names.
    """
    schema["layout"] = _pop_layout(schema)
    schema |= {"positive_class": None, "integer_objective": "flash", "anomaly": None}
    for column in schema["columns"]:
        _add_column_role(column, schema)
    input_names = {(feature["column"], feature["name"]) for feature in schema["inputs"]}
    for feature in schema["inputs"]:
        unclipped_name = feature["name"].removeprefix("clipped ")
        has_unclipped_input = (feature["column"], unclipped_name) in input_names
        _upgrade_input(
            feature, clips_outliers=has_unclipped_input and unclipped_name != feature["name"]
        )
    for target in schema["targets"]:
        target["non_negative"] = False
        if target["base"]:
            _upgrade_input(target["base"], clips_outliers=False)


def _pop_layout(schema: Stored) -> Stored:
    keys = ("layout", "axes", "padding", "stretch", "deep_pixels", "stride", "group")
    legacy_fields = {key: schema.pop(key) for key in (*keys, "horizon", "by_dates", "bridged")}
    if legacy_fields["layout"] == "table":
        return {"type": "table"}
    if legacy_fields["layout"] != "window" and not legacy_fields["stride"]:
        return {
            "type": "tensor",
            "kind": legacy_fields["layout"],
            "shape": legacy_fields["axes"],
            "padded_with": _FORMAT_3_PADDINGS.get(
                legacy_fields["padding"], legacy_fields["padding"]
            ),
            "resampled_from": _FORMAT_3_PADDINGS.get(
                legacy_fields["stretch"], legacy_fields["stretch"]
            ),
            "has_deep_pixels": legacy_fields["deep_pixels"],
        }
    (size,) = legacy_fields["axes"]
    group_columns = [legacy_fields["group"]] if legacy_fields["group"] else []
    window = {"size": size, "group_columns": group_columns, "time_index": None}
    if legacy_fields["stride"]:
        segment = {"stride": legacy_fields["stride"], "id_columns": [], "covers_group_ends": False}
        return {"type": "segment", "is_whole_recording": False} | window | segment
    forecast = {
        "horizon": legacy_fields["horizon"],
        "respects_time": legacy_fields["by_dates"],
        "fills_missing_values": legacy_fields["bridged"],
    }
    return {"type": "forecast"} | window | forecast


def _add_column_role(column: Stored, schema: Stored) -> None:
    name = column["name"]
    table_columns = schema["table_columns"]
    column |= {"role": "current", "source_name": None}
    if schema["layout"]["type"] != "forecast" or name in table_columns:
        return
    if name.endswith(" (past)"):
        column |= {"role": "past", "source_name": name.removesuffix(" (past)")}
    elif name.endswith(" (ahead)"):
        source_name = name.removesuffix(" (ahead)")
        role = "ahead" if source_name in table_columns else "calendar"
        column |= {"role": role, "source_name": source_name}


def _upgrade_input(feature: Stored, clips_outliers: bool) -> None:
    window_feature = feature.pop("measure")
    name = None
    if window_feature:
        pooling = window_feature["pool"]
        window_feature["pool"] = _FORMAT_3_POOLINGS.get(pooling, pooling)
        window_feature["lag"] = window_feature.pop("gap")
        window_feature["other_channel"] = window_feature.pop("other")
        name = feature["name"].removeprefix("clipped ") if clips_outliers else feature["name"]
        if feature["log_offset"] is not None:
            name = name.removeprefix("log ")
    if feature["match"] == "gap":
        feature["match"] = "missing"
    feature |= {"window_feature": window_feature, "window_feature_name": name}
    feature |= {"extrapolates": False, "clips_outliers": clips_outliers, "direction": 0}
