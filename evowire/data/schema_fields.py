"""The parts of a `Schema`: a table's columns, the inputs that read them, and the targets."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from evowire.algebra import NUMPY_ALGEBRA
from evowire.data.transforms import scale_input
from evowire.data.window_features import WindowFeature

ClassLabel = bool | int | float | str
ColumnKind = Literal["number", "category", "date", "time", "left out"]
# In a forecast's window: a target's past, or a column or calendar feature that is known ahead.
ColumnRole = Literal["current", "past", "ahead", "calendar"]
MISSING_CATEGORY_CODE = -2.0  # the fill value of a categorical channel, which matches no code
UNSEEN_CATEGORY_CODE = -1  # the code of a category that is not in the training rows


@dataclass(frozen=True)
class Column:
    name: str
    kind: ColumnKind
    categories: tuple[str, ...] = ()  # indexed by code
    train_min: float = 0.0  # the raw range in the training rows
    train_max: float = 0.0
    note: str = ""
    origin: float = 0.0  # subtracted from raw values if float32 is too imprecise for them
    role: ColumnRole = "current"
    source_name: str | None = None  # the column or calendar feature that it is a copy of

    @property
    def table_name(self) -> str:
        """The name under which its values are found in a table."""
        return self.source_name or self.name

    @property
    def is_known_ahead(self) -> bool:
        return self.role in ("ahead", "calendar")

    @property
    def value_summary(self) -> str:
        """A short description of the column's training range or categories."""
        if self.kind == "category":
            summary = ", ".join(self.categories[:6])
            if len(self.categories) > 6:
                summary += f", ... ({len(self.categories):,} in all)"
            return summary
        bounds = (self.train_min + self.origin, self.train_max + self.origin)
        if self.kind == "date":
            days = np.clip(bounds, -1e9, 1e9) // 1
            return " to ".join(str(np.datetime64(int(day), "D")) for day in days)
        precision = 13 if self.origin else 6
        range_text = " to ".join(f"{bound:.{precision}g}" for bound in bounds)
        return {"number": range_text, "time": f"{range_text} seconds"}.get(self.kind, "")


@dataclass(frozen=True)
class InputFeature:
    """One network input: an indicator of `match_value`, or else a numeric value.

    A numeric value is imputed, clipped, optionally log-transformed, shifted and scaled.
    """

    name: str
    column_index: int
    match_value: int | Literal["missing"] | None = None
    fill_value: float = 0.0
    clip_min: float = 0.0
    clip_max: float = 1.0
    log_offset: float | None = None  # added before the logarithm; None for no logarithm
    shift: float = 0.0
    scale: float = 1.0
    window_feature: WindowFeature | None = None  # computed from a window, instead of reading a cell
    extrapolates: bool = False  # if True, a network that is linear in this input does not clip it
    clips_outliers: bool = False  # True for a second input that is clipped in the training range
    window_feature_name: str | None = None  # without the "log" or "clipped" prefix of `name`
    direction: int = 0  # +1 if the outputs must never decrease with it, -1 if never increase

    def encode_values(self, raw_values: np.ndarray) -> np.ndarray:
        if self.match_value == "missing":
            return np.asarray(np.isnan(raw_values))
        if self.match_value is not None:
            return np.asarray(raw_values == self.match_value)
        imputed_values = np.where(np.isnan(raw_values), self.fill_value, raw_values)
        values = np.clip(imputed_values, self.clip_min, self.clip_max)
        scaled_values = scale_input(
            values, NUMPY_ALGEBRA, log_offset=self.log_offset, shift=self.shift, scale=self.scale
        )
        return np.asarray(scaled_values)

    def is_clipped(self, column: Column) -> bool:
        """Return whether this input clips values within the training range of `column`."""
        if self.window_feature:
            return self.clips_outliers
        return (
            self.clip_min > column.train_min + 1e-9 * abs(column.train_min)
            or self.clip_max < column.train_max
        )

    def get_origin(self, column: Column) -> float:
        """Return the offset that was subtracted from the raw value that this input reads."""
        if self.window_feature and not self.window_feature.is_shift_equivariant:
            return 0.0
        return column.origin

    def get_source_name(self, column: Column) -> str:
        """Return the name of the window feature or `column` that this input reads."""
        return self.window_feature_name or column.name

    @property
    def encoded_bounds(self) -> np.ndarray:
        """The minimum and maximum that `encode_values` can return."""
        bounds = np.array([self.clip_min, self.clip_max])
        return bounds if self.match_value is not None else self.encode_values(bounds)


@dataclass(frozen=True)
class Target:
    name: str
    classes: tuple[ClassLabel, ...] = ()  # indexed by code; empty in regression
    is_log_scaled: bool = False
    shift: float = 0.0
    scale: float = 1.0
    output_limits: tuple[float, float] | None = None  # the clip range of the scaled prediction
    origin: float = 0.0  # subtracted from exports' outputs if float32 is too imprecise for them
    base_feature: InputFeature | None = None  # a forecast adds this raw value to the output
    is_non_negative: bool = False  # a prediction below 0 becomes 0
