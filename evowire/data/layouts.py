"""The shape of one raw example: a table's row, a window cut from a table, or a tensor."""

from dataclasses import dataclass
from typing import Literal

from evowire.data.time_index import TimeIndex

# The layouts that a family can accept. A recording's is "sequence", and a forecast's is "window".
LayoutName = Literal["table", "image", "sequence", "window", "graph"]
TensorKind = Literal["image", "sequence", "graph"]
Padding = Literal["nan", "zero"]  # the value of all columns past an example's end


class Layout:
    """The interface of all layouts. The defaults describe a table's row."""

    @property
    def name(self) -> LayoutName:
        return "table"

    @property
    def axes(self) -> tuple[int, ...]:
        """The sizes of an example's axes, before that of its columns."""
        return ()

    @property
    def padding(self) -> Padding | None:
        return None

    @property
    def adjacency_width(self) -> int:
        """The number of entries of an adjacency matrix that follow the columns at each position."""
        return 0

    @property
    def is_read_from_table(self) -> bool:
        return True

    @property
    def predicts_each_row(self) -> bool:
        """Whether `predict` returns a row for each row of its data."""
        return True

    @property
    def warmup_row_count(self) -> int:
        """The number of leading rows of new data that have no example, and so no prediction."""
        return 0

    @property
    def steps_per_target(self) -> int:
        """The number of outputs for each target column."""
        return 1

    @property
    def required_interval(self) -> str | None:
        """The sampling interval that new rows must have, with its unit."""
        return None


@dataclass(frozen=True)
class TableLayout(Layout):
    """An example is one row of a table."""


@dataclass(frozen=True)
class TensorLayout(Layout):
    """An example is an image, a sequence or a graph, with columns at each position."""

    kind: TensorKind
    shape: tuple[int, ...]
    padded_with: Padding | None = None
    resampled_from: Padding | None = None  # the padding of sequences that are resampled to `shape`
    has_high_bit_depth: bool = False  # whether the image files had more than 8 bits

    @property
    def name(self) -> LayoutName:
        return self.kind

    @property
    def axes(self) -> tuple[int, ...]:
        return self.shape

    @property
    def padding(self) -> Padding | None:
        return self.padded_with

    @property
    def adjacency_width(self) -> int:
        return self.shape[0] if self.kind == "graph" else 0

    @property
    def is_read_from_table(self) -> bool:
        return False


@dataclass(frozen=True)
class WindowLayout(Layout):
    """An example is `size` adjacent rows of a table, the oldest first."""

    size: int
    group_columns: tuple[str, ...]  # no window spans two groups
    time_index: TimeIndex | None

    @property
    def axes(self) -> tuple[int, ...]:
        return (self.size,)

    @property
    def required_interval(self) -> str | None:
        return self.time_index.format_interval() if self.time_index else None


@dataclass(frozen=True)
class SegmentLayout(WindowLayout):
    """An example is a window of a recording, with one target. Windows are `stride` rows apart."""

    stride: int
    id_columns: tuple[str, ...]  # a change in any of these begins another recording
    covers_group_ends: bool  # whether a window ends at each group's last row
    is_whole_recording: bool = False  # whether each recording is resampled to one window

    @property
    def name(self) -> LayoutName:
        return "sequence"

    @property
    def predicts_each_row(self) -> bool:
        return False


@dataclass(frozen=True)
class ForecastLayout(WindowLayout):
    """The window before each row, from which that row and the next `horizon - 1` are forecast."""

    horizon: int
    respects_time: bool  # whether new rows are checked for their order, interval and gaps
    fills_missing_values: bool = False  # by forward fill, if the training rows had missing values

    @property
    def name(self) -> LayoutName:
        return "window"

    @property
    def warmup_row_count(self) -> int:
        return self.size

    @property
    def steps_per_target(self) -> int:
        return self.horizon

    @property
    def required_interval(self) -> str | None:
        return super().required_interval if self.respects_time else None
