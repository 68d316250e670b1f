"""Built-in problems. Each generates synthetic rows from a formula."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pandas as pd

SampleGenerator = Callable[[int, np.random.Generator], tuple[np.ndarray, np.ndarray]]


@dataclass(frozen=True)
class Problem:
    generate_samples: SampleGenerator
    train_row_count: int
    test_row_count: int = 1000
    holdout_row_count: int = 5000

    def table(self, rows: int, seed: int = 0) -> pd.DataFrame:
        """Return `rows` rows with the columns x1, x2, ... and y, sampled with the given `seed`."""
        x, y = self.generate_samples(rows, np.random.default_rng(seed))
        input_columns = {f"x{number}": column for number, column in enumerate(x.T, start=1)}
        return pd.DataFrame(input_columns | {"y": y})


def _generate_sum_of_squares(
    row_count: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    x = rng.uniform(-1, 1, (row_count, 2))
    return x, (x**2).sum(axis=1)


def _generate_friedman(row_count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Sample Friedman #1 (1991): five of ten inputs are relevant, and the noise has variance 1."""
    x = rng.random((row_count, 10))
    y = 10 * np.sin(np.pi * x[:, 0] * x[:, 1]) + 20 * (x[:, 2] - 0.5) ** 2 + x[:, 3:5] @ [10, 5]
    return x, y + rng.normal(size=row_count)


def _generate_waveform(row_count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Sample Breiman's waveforms (1984): each class is a noisy mix of two of three triangles."""
    triangles = np.maximum(6 - np.abs(np.arange(1, 22) - np.array([[11], [15], [7]])), 0)
    class_codes = rng.integers(3, size=row_count)
    mixing_weights = rng.random((row_count, 1))
    first_wave, second_wave = triangles[[0, 0, 1]][class_codes], triangles[[1, 2, 2]][class_codes]
    x = (
        mixing_weights * first_wave
        + (1 - mixing_weights) * second_wave
        + rng.normal(size=(row_count, 21))
    )
    return x, np.array(["a", "b", "c"])[class_codes]


PROBLEMS = {
    "sum-of-squares": Problem(_generate_sum_of_squares, 100, test_row_count=500),
    "friedman": Problem(_generate_friedman, 1000),
    "waveform": Problem(_generate_waveform, 2000),
}
