"""Compare two recordings for exact equality."""

from pathlib import Path

import numpy as np

NON_FATAL_SECTIONS = ("baselines/", "literals/")


def describe_difference(expected: np.ndarray | None, actual: np.ndarray | None) -> str | None:
    """Return a description of how `actual` differs from `expected`, or None if they are equal.

    NaN equals NaN. An argument is None if its recording lacks the array.
    """
    if expected is None:
        return "only in the second recording"
    if actual is None:
        return "only in the first recording"
    if (expected.shape, expected.dtype.kind) != (actual.shape, actual.dtype.kind):
        return f"{expected.dtype} {expected.shape} became {actual.dtype} {actual.shape}"
    is_different = expected != actual
    if expected.dtype.kind == "f":
        is_different &= ~(np.isnan(expected) & np.isnan(actual))
    if not is_different.any():
        return None
    expected_values = expected[is_different]
    actual_values = actual[is_different]
    description = (
        f"{len(expected_values)} of {expected.size} values differ, "
        f"first {expected_values[0]} -> {actual_values[0]}"
    )
    if expected.dtype.kind in "fi":
        max_difference = np.abs(actual_values.astype(float) - expected_values).max()
        description += f", maximum absolute difference {max_difference:.3g}"
    return description


def compare_case(expected_path: Path, actual_path: Path) -> bool:
    """Print each difference. Return whether all arrays outside NON_FATAL_SECTIONS are equal."""
    for path in (expected_path, actual_path):
        if not path.exists():
            print(f"FAIL {path} does not exist")
            return False
    is_equal = True
    with np.load(expected_path) as expected, np.load(actual_path) as actual:
        for key in sorted({*expected, *actual}):
            difference = describe_difference(expected.get(key), actual.get(key))
            if difference is None:
                continue
            if key.startswith(NON_FATAL_SECTIONS):
                print(f"note {expected_path.stem}: {key}: {difference}")
            else:
                print(f"FAIL {expected_path.stem}: {key}: {difference}")
                is_equal = False
    return is_equal


def compare_recordings(expected_directory: Path, actual_directory: Path, names: list[str]) -> bool:
    """Return whether each case in `names` is in both directories and equal."""
    equal_count = 0
    for name in names:
        if compare_case(expected_directory / f"{name}.npz", actual_directory / f"{name}.npz"):
            equal_count += 1
    print(f"{equal_count} of {len(names)} cases are equal.")
    return equal_count == len(names)
