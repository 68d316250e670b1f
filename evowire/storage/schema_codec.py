"""The stored form of a schema. Each stored key is mapped explicitly to its Python attribute.

A change to a key or its meaning needs a new format number, and a step in `migrations.py`.
"""

from collections.abc import Callable
from typing import Any, Literal

from evowire.data.anomaly_spec import AnomalySpec
from evowire.data.layouts import (
    ForecastLayout,
    Layout,
    Padding,
    SegmentLayout,
    TableLayout,
    TensorKind,
    TensorLayout,
)
from evowire.data.schema import DateOrder, DecimalSeparator, Goal, IntegerObjective, Schema
from evowire.data.schema_fields import (
    ClassLabel,
    Column,
    ColumnKind,
    ColumnRole,
    InputFeature,
    Target,
)
from evowire.data.time_index import TimeEncoding, TimeIndex
from evowire.data.window_features import Pooling, WindowFeature
from evowire.stored_fields import read_fields

Stored = dict[str, Any]


def encode_schema(schema: Schema) -> Stored:
    return {
        "columns": list(map(_encode_column, schema.columns)),
        "inputs": list(map(_encode_input, schema.inputs)),
        "targets": list(map(_encode_target, schema.targets)),
        "table_columns": schema.table_columns,
        "missing": schema.missing_markers,
        "decimal": schema.decimal_separator,
        "dates": schema.date_order,
        "layout": _encode_layout(schema.layout),
        "goal": schema.goal,
        "loss_name": schema.loss_name,
        "fills": schema.channel_fill_values,
        "class_weights": schema.class_weights,
        "threshold": schema.threshold,
        "positive_class": schema.positive_class,
        "integer_objective": schema.integer_objective,
        "anomaly": _map_optional(_encode_anomaly_spec, schema.anomaly),
    }


def decode_schema(stored: Stored) -> Schema:
    with read_fields(stored, "the schema") as fields:
        return Schema(
            columns=tuple(map(_decode_column, fields.read_value("columns"))),
            inputs=tuple(map(_decode_input, fields.read_value("inputs"))),
            targets=tuple(map(_decode_target, fields.read_value("targets"))),
            table_columns=fields.read_value("table_columns", tuple[str, ...]),
            missing_markers=fields.read_value("missing", tuple[str, ...]),
            decimal_separator=fields.read_value("decimal", DecimalSeparator | None),
            date_order=fields.read_value("dates", DateOrder | None),
            layout=_decode_layout(fields.read_value("layout")),
            goal=fields.read_value("goal", Goal),
            loss_name=fields.read_value("loss_name", str | None),
            channel_fill_values=fields.read_value("fills", tuple[float, ...]),
            class_weights=fields.read_value("class_weights", tuple[float, ...]),
            threshold=fields.read_value("threshold", tuple[int, float] | None),
            positive_class=fields.read_value("positive_class", int | None),
            integer_objective=fields.read_value("integer_objective", IntegerObjective),
            anomaly=_map_optional(_decode_anomaly_spec, fields.read_value("anomaly")),
        )


def _encode_anomaly_spec(spec: AnomalySpec) -> Stored:
    return {"bounds": spec.bounds, "threshold": spec.threshold}


def _decode_anomaly_spec(stored: Stored) -> AnomalySpec:
    with read_fields(stored, "the range check") as fields:
        return AnomalySpec(
            bounds=fields.read_value("bounds", tuple[tuple[float, float], ...]),
            threshold=fields.read_value("threshold", float),
        )


def _encode_column(column: Column) -> Stored:
    return {
        "name": column.name,
        "kind": column.kind,
        "categories": column.categories,
        "low": column.train_min,
        "high": column.train_max,
        "note": column.note,
        "origin": column.origin,
        "role": column.role,
        "source_name": column.source_name,
    }


def _decode_column(stored: Stored) -> Column:
    with read_fields(stored, "a column") as fields:
        return Column(
            name=fields.read_value("name", str),
            kind=fields.read_value("kind", ColumnKind),
            categories=fields.read_value("categories", tuple[str, ...]),
            train_min=fields.read_value("low", float),
            train_max=fields.read_value("high", float),
            note=fields.read_value("note", str),
            origin=fields.read_value("origin", float),
            role=fields.read_value("role", ColumnRole),
            source_name=fields.read_value("source_name", str | None),
        )


def _encode_input(feature: InputFeature) -> Stored:
    return {
        "name": feature.name,
        "column": feature.column_index,
        "match": feature.match_value,
        "fill": feature.fill_value,
        "low": feature.clip_min,
        "high": feature.clip_max,
        "log_offset": feature.log_offset,
        "shift": feature.shift,
        "scale": feature.scale,
        "window_feature": _map_optional(_encode_window_feature, feature.window_feature),
        "window_feature_name": feature.window_feature_name,
        "extrapolates": feature.extrapolates,
        "clips_outliers": feature.clips_outliers,
        "direction": feature.direction,
    }


def _decode_input(stored: Stored) -> InputFeature:
    with read_fields(stored, "an input") as fields:
        return InputFeature(
            name=fields.read_value("name", str),
            column_index=fields.read_value("column", int),
            match_value=fields.read_value("match", int | Literal["missing"] | None),
            fill_value=fields.read_value("fill", float),
            clip_min=fields.read_value("low", float),
            clip_max=fields.read_value("high", float),
            log_offset=fields.read_value("log_offset", float | None),
            shift=fields.read_value("shift", float),
            scale=fields.read_value("scale", float),
            window_feature=_map_optional(
                _decode_window_feature, fields.read_value("window_feature")
            ),
            window_feature_name=fields.read_value("window_feature_name", str | None),
            extrapolates=fields.read_value("extrapolates", bool),
            clips_outliers=fields.read_value("clips_outliers", bool),
            direction=fields.read_value("direction", Literal[-1, 0, 1]),
        )


def _encode_window_feature(feature: WindowFeature) -> Stored:
    return {
        "pool": feature.pooling,
        "channel": feature.channel,
        "start": feature.start_step,
        "count": feature.step_count,
        "order": feature.difference_order,
        "lag": feature.lag,
        "other_channel": feature.other_channel,
        "relative": feature.is_relative,
    }


def _decode_window_feature(stored: Stored) -> WindowFeature:
    with read_fields(stored, "a window feature") as fields:
        return WindowFeature(
            pooling=fields.read_value("pool", Pooling),
            channel=fields.read_value("channel", int),
            start_step=fields.read_value("start", int),
            step_count=fields.read_value("count", int),
            difference_order=fields.read_value("order", int),
            lag=fields.read_value("lag", int),
            other_channel=fields.read_value("other_channel", int),
            is_relative=fields.read_value("relative", bool),
        )


def _encode_target(target: Target) -> Stored:
    return {
        "name": target.name,
        "classes": target.classes,
        "log": target.is_log_scaled,
        "shift": target.shift,
        "scale": target.scale,
        "limits": target.output_limits,
        "origin": target.origin,
        "base": _map_optional(_encode_input, target.base_feature),
        "non_negative": target.is_non_negative,
    }


def _decode_target(stored: Stored) -> Target:
    with read_fields(stored, "a target") as fields:
        return Target(
            name=fields.read_value("name", str),
            classes=fields.read_value("classes", tuple[ClassLabel, ...]),
            is_log_scaled=fields.read_value("log", bool),
            shift=fields.read_value("shift", float),
            scale=fields.read_value("scale", float),
            output_limits=fields.read_value("limits", tuple[float, float] | None),
            origin=fields.read_value("origin", float),
            base_feature=_map_optional(_decode_input, fields.read_value("base")),
            is_non_negative=fields.read_value("non_negative", bool),
        )


def _encode_layout(layout: Layout) -> Stored:
    match layout:
        case TensorLayout():
            return {"type": "tensor"} | _encode_tensor_layout(layout)
        case SegmentLayout():
            return {"type": "segment"} | _encode_segment_layout(layout)
        case ForecastLayout():
            return {"type": "forecast"} | _encode_forecast_layout(layout)
    return {"type": "table"}


def _decode_layout(stored: Stored) -> Layout:
    decoders: dict[str, Callable[[Stored], Layout]] = {
        "table": _decode_table_layout,
        "tensor": _decode_tensor_layout,
        "segment": _decode_segment_layout,
        "forecast": _decode_forecast_layout,
    }
    return decoders[stored["type"]]({key: stored[key] for key in stored if key != "type"})


def _decode_table_layout(stored: Stored) -> TableLayout:
    with read_fields(stored, "the layout"):
        return TableLayout()


def _encode_tensor_layout(layout: TensorLayout) -> Stored:
    return {
        "kind": layout.kind,
        "shape": layout.shape,
        "padded_with": layout.padded_with,
        "resampled_from": layout.resampled_from,
        "has_deep_pixels": layout.has_high_bit_depth,
    }


def _decode_tensor_layout(stored: Stored) -> TensorLayout:
    with read_fields(stored, "the layout") as fields:
        return TensorLayout(
            kind=fields.read_value("kind", TensorKind),
            shape=fields.read_value("shape", tuple[int, ...]),
            padded_with=fields.read_value("padded_with", Padding | None),
            resampled_from=fields.read_value("resampled_from", Padding | None),
            has_high_bit_depth=fields.read_value("has_deep_pixels", bool),
        )


def _encode_segment_layout(layout: SegmentLayout) -> Stored:
    return {
        "size": layout.size,
        "group_columns": layout.group_columns,
        "time_index": _map_optional(_encode_time_index, layout.time_index),
        "stride": layout.stride,
        "id_columns": layout.id_columns,
        "covers_group_ends": layout.covers_group_ends,
        "is_whole_recording": layout.is_whole_recording,
    }


def _decode_segment_layout(stored: Stored) -> SegmentLayout:
    with read_fields(stored, "the layout") as fields:
        return SegmentLayout(
            size=fields.read_value("size", int),
            group_columns=fields.read_value("group_columns", tuple[str, ...]),
            time_index=_map_optional(_decode_time_index, fields.read_value("time_index")),
            stride=fields.read_value("stride", int),
            id_columns=fields.read_value("id_columns", tuple[str, ...]),
            covers_group_ends=fields.read_value("covers_group_ends", bool),
            is_whole_recording=fields.read_value("is_whole_recording", bool),
        )


def _encode_forecast_layout(layout: ForecastLayout) -> Stored:
    return {
        "size": layout.size,
        "group_columns": layout.group_columns,
        "time_index": _map_optional(_encode_time_index, layout.time_index),
        "horizon": layout.horizon,
        "respects_time": layout.respects_time,
        "fills_missing_values": layout.fills_missing_values,
    }


def _decode_forecast_layout(stored: Stored) -> ForecastLayout:
    with read_fields(stored, "the layout") as fields:
        return ForecastLayout(
            size=fields.read_value("size", int),
            group_columns=fields.read_value("group_columns", tuple[str, ...]),
            time_index=_map_optional(_decode_time_index, fields.read_value("time_index")),
            horizon=fields.read_value("horizon", int),
            respects_time=fields.read_value("respects_time", bool),
            fills_missing_values=fields.read_value("fills_missing_values", bool),
        )


def _encode_time_index(index: TimeIndex) -> Stored:
    return {
        "columns": index.columns,
        "encoding": index.encoding,
        "interval": index.interval,
        "max_step": index.max_step,
        "jitter": index.jitter,
        "descending": index.descending,
        "time_zone": index.time_zone,
        "utc_offsets": index.utc_offsets,
        "weekmask": index.weekmask,
        "overnight_break": index.overnight_break,
        "max_filled_steps": index.max_filled_steps,
    }


def _decode_time_index(stored: Stored) -> TimeIndex:
    with read_fields(stored, "the time index") as fields:
        return TimeIndex(
            columns=fields.read_value("columns", tuple[str, ...]),
            encoding=fields.read_value("encoding", TimeEncoding),
            interval=fields.read_value("interval", float),
            max_step=fields.read_value("max_step", float),
            jitter=fields.read_value("jitter", float),
            descending=fields.read_value("descending", bool),
            time_zone=fields.read_value("time_zone", str | None),
            utc_offsets=fields.read_value("utc_offsets", tuple[float, ...]),
            weekmask=fields.read_value("weekmask", str | None),
            overnight_break=fields.read_value("overnight_break", tuple[float, float] | None),
            max_filled_steps=fields.read_value("max_filled_steps", int),
        )


def _map_optional[Value, Result](
    function: Callable[[Value], Result], value: Value | None
) -> Result | None:
    return None if value is None else function(value)
