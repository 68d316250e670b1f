"""The kernel that finds the threshold on one input that best explains the residuals."""

import numpy as np

from evowire.training.compiled.jit import compile_kernel

_PSEUDOCOUNT = 4  # This is added to each side's row count, so that a few outliers form no rule.


@compile_kernel
def find_best_threshold(
    x: np.ndarray,
    sort_orders: np.ndarray,
    columns: np.ndarray,
    residuals: np.ndarray,
    row_mask: np.ndarray,
) -> tuple[int, float, float, float]:
    """Find the threshold on one of `columns` that best explains `residuals` within `row_mask`.

    The gain is the squared error reduction from an indicator of the masked rows on one side of the
    threshold. `x` has shape (inputs, rows), `sort_orders` holds the argsort of each input, and
    `residuals` must have a mean of 0. Return the column (-1 if no gain is positive), the two values
    that the threshold lies between, and the side: -1 for below it and 1 for above it.
    """
    residual_sum = 0.0
    row_count = 0
    for row in range(len(residuals)):  # The loop is branchless, so that it vectorizes.
        residual_sum += residuals[row] * row_mask[row]
        row_count += row_mask[row]
    max_gain = 0.0
    best_split = (-1, 0.0, 0.0, 0.0)
    for column in columns:
        left_sum = 0.0
        left_count = 0
        previous_value = np.inf
        for row in sort_orders[column]:
            if row_mask[row]:
                value = float(x[column, row])
                if value > previous_value:
                    for side, side_sum, side_count in (
                        (-1.0, left_sum, left_count),
                        (1.0, residual_sum - left_sum, row_count - left_count),
                    ):
                        count_product = (side_count + _PSEUDOCOUNT) * (
                            len(residuals) - side_count + _PSEUDOCOUNT
                        )
                        if side_sum * side_sum > max_gain * count_product:
                            max_gain = side_sum * side_sum / count_product
                            best_split = (column, previous_value, value, side)
                left_sum = left_sum + residuals[row]
                left_count += 1
                previous_value = value
    return best_split
