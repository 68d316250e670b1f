"""The generated data and the settings of each recorded run."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd


@dataclass(frozen=True)
class Case:
    generate_data: Callable[[np.random.Generator], Any]
    settings: dict[str, Any]
    formats: tuple[str, ...] = ()
    interval: float | None = None
    baselines: bool = False
    resume_generations: int | None = None  # A resume continues to this total.
    needs_keras: bool = False


def generate_table(rng: np.random.Generator, target: str = "number") -> pd.DataFrame:
    """Return 240 rows of five input columns, followed by the targets of the kind `target`.

    The inputs are log-normal, categorical, numeric with missing values, date and boolean.
    """
    row_count = 240
    size = rng.lognormal(3, 1.2, row_count).round(2)
    colour = rng.choice(["red", "green", "blue"], row_count)
    age = rng.uniform(0, 50, row_count).round(1)
    days = rng.integers(0, 700, row_count)
    is_new = rng.random(row_count) < 0.4
    is_missing = rng.random(row_count) < 0.15
    y = np.log(size) + np.where(colour == "red", 2, 0) + np.where(is_missing, 3, np.sin(age / 8))
    y += days / 300 + np.where(is_new, 1, 0) + rng.normal(0, 0.2, row_count)
    targets = {
        "number": {"y": y},
        "positive": {"y": np.exp(y / 2)},
        "non-negative": {"y": np.maximum(y - 5, 0)},
        "multiple": {"y": y, "z": np.exp(age / 20 + y / 5)},
        "binary": {"y": np.where(y > 7, "fault", "normal")},
        "multiclass": {"y": np.select([y < 5, y < 7], ["low", "medium"], "high")},
    }
    inputs = {
        "size": size,
        "colour": colour,
        "age": np.where(is_missing, np.nan, age),
        "sold": pd.Timestamp("2023-01-01") + pd.to_timedelta(days, "D"),
        "new": is_new,
    }
    return pd.DataFrame(inputs | targets[target])


def generate_curve(rng: np.random.Generator) -> pd.DataFrame:
    position = rng.uniform(-1, 1, 200)
    return pd.DataFrame({"a": position, "b": 100 + 20 * position**2, "c": np.sin(2 * position)})


def generate_sequences(rng: np.random.Generator, padded: bool = False) -> dict[str, np.ndarray]:
    """Return noisy sine waves of shape (120, 16, 2), whose frequency depends on the class."""
    y = np.arange(120) % 3
    phases = rng.uniform(0, 6, (120, 1, 2))
    x = np.sin(phases + 0.5 * (y[:, None, None] + 1) * np.arange(16)[:, None])
    x += rng.normal(0, 0.3, x.shape)
    if padded:
        x[::4, 12:] = np.nan
    return {"x": x, "y": y}


def generate_recording(rng: np.random.Generator) -> pd.DataFrame:
    """Return 8 subjects' samples, in contiguous segments of 48 rows with one label."""
    row_index = np.arange(8 * 192)
    is_running = row_index // 48 % 2 == 1
    wave = np.where(is_running, 1.5 * np.sin(row_index), np.sin(row_index / 2))
    return pd.DataFrame(
        {
            "subject": [f"s{index // 192}" for index in row_index],
            "ax": wave + rng.normal(0, 0.5, len(row_index)),
            "az": rng.normal(9.8, np.where(is_running, 1.3, 1.0)),
            "y": np.where(is_running, "run", "walk"),
        }
    )


def generate_series(rng: np.random.Generator) -> pd.DataFrame:
    """Return 3 stores' daily sales, with a trend, weekly seasonality and a linear price effect."""
    steps = np.arange(120)
    stores = []
    for store, mean in {"north": 50, "south": 70, "west": 60}.items():
        price = rng.uniform(1, 3, len(steps))
        sales = mean + steps / 10 + 9 * np.sin(2 * np.pi * steps / 7) - 4 * price
        columns = {"day": pd.date_range("2024-01-01", periods=len(steps)), "store": store}
        stores.append(pd.DataFrame(columns | {"price": price, "y": rng.normal(sales)}))
    return pd.concat(stores, ignore_index=True)


def generate_images(rng: np.random.Generator) -> dict[str, np.ndarray]:
    """Return 8 x 8 images with a bright row (class 0) or a bright column (class 1)."""
    x = rng.integers(150, size=(60, 8, 8), dtype=np.uint8)
    x[::2, 3, :] += 60
    x[1::2, :, 4] += 60
    return {"x": x, "y": np.arange(60) % 2}


def generate_graphs(rng: np.random.Generator) -> dict[str, np.ndarray]:
    """Return random graphs of 6 nodes, whose edge probability depends on the class."""
    y = np.arange(60) % 2
    edges = np.triu(rng.random((60, 6, 6)) < 0.3 + 0.4 * y[:, None, None], 1)
    adjacency = (edges | edges.swapaxes(1, 2)).astype(np.float32)
    return {"x": np.eye(2)[rng.integers(2, size=(60, 6))], "adjacency": adjacency, "y": y}


_COMPILED = {"generations": 4, "population": 8, "max_synapses": 50, "teacher": False}
_KERAS = {"generations": 2, "population": 2, "max_synapses": 30, "teacher": False}
_FAMILY = {"generations": 2, "population": 2, "layers": {"depth": (1, 1), "width": (3, 6)}}
_WINDOW_FORMATS = ("c", "c-fixed", "onnx", "latex")
_TABLE_FORMATS = (*_WINDOW_FORMATS, "python")
_KERAS_FORMATS = ("keras", "litert")
_FORECAST = {"target": "y", "window": 8, "horizon": 2, "ahead": "price", "group": "store"}

CASES = {
    "regression": Case(
        generate_table,
        _COMPILED | {"teacher": True},
        (*_TABLE_FORMATS, "excel"),
        interval=0.9,
        baselines=True,
        resume_generations=8,
    ),
    "layers": Case(
        generate_table, _COMPILED | {"genome": "layers", "max_synapses": 120}, _TABLE_FORMATS
    ),
    "log-target": Case(
        partial(generate_table, target="positive"), _COMPILED | {"log": "y"}, _TABLE_FORMATS
    ),
    "multiple-targets": Case(
        partial(generate_table, target="multiple"),
        _COMPILED | {"target": ["y", "z"], "log": "z"},
        _TABLE_FORMATS,
    ),
    "non-negative": Case(
        partial(generate_table, target="non-negative"),
        _COMPILED | {"error": "mae"},
        _TABLE_FORMATS,
    ),
    "binary": Case(
        partial(generate_table, target="binary"),
        _COMPILED | {"recall": 0.9, "positive": "fault"},
        (*_TABLE_FORMATS, "excel"),
        baselines=True,
    ),
    "multiclass": Case(
        partial(generate_table, target="multiclass"),
        _COMPILED | {"class_weight": "balanced"},
        _TABLE_FORMATS,
        interval=0.8,
        baselines=True,
    ),
    "signal": Case(generate_sequences, _COMPILED | {"family": "signal"}, _WINDOW_FORMATS),
    "segment": Case(
        generate_recording,
        _COMPILED | {"target": "y", "segment": 16, "group": "subject"},
        _WINDOW_FORMATS,
        baselines=True,
    ),
    "forecast": Case(
        generate_series, _COMPILED | _FORECAST, _WINDOW_FORMATS, interval=0.8, baselines=True
    ),
    "forecast-keras-exports": Case(
        generate_series, _COMPILED | _FORECAST, _KERAS_FORMATS, needs_keras=True
    ),
    "keras-engine": Case(
        generate_table, _KERAS | {"engine": "keras"}, _KERAS_FORMATS, needs_keras=True
    ),
    "stacked-engine": Case(
        partial(generate_table, target="multiclass"),
        _KERAS | {"engine": "stacked", "genome": "layers", "max_synapses": 80},
        ("keras",),
        needs_keras=True,
    ),
    "convolutional": Case(
        generate_images, _FAMILY | {"folds": 2}, _KERAS_FORMATS, needs_keras=True
    ),
    "recurrent": Case(
        partial(generate_sequences, padded=True),
        _FAMILY | {"family": "recurrent", "folds": 1},
        ("keras",),
        needs_keras=True,
    ),
    "graph": Case(generate_graphs, _FAMILY | {"folds": 1}, ("keras",), needs_keras=True),
    "autoencoder": Case(
        generate_curve,
        _FAMILY | {"family": "autoencoder", "code": 1},
        ("keras", "onnx", "python"),
        needs_keras=True,
    ),
    "adversarial": Case(
        generate_curve, _FAMILY | {"family": "adversarial"}, ("keras",), needs_keras=True
    ),
}
