"""Stratified group splitting: whole groups are assigned so splits have similar class fractions."""

import numpy as np
import pandas as pd

# The groups per class and split that may be reassigned. This is ample to fill the other two splits.
_MAX_MOVABLE_GROUPS = 6


def assign_stratified_groups(
    group_ids: np.ndarray, class_codes: np.ndarray, fractions: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Return each group's split, as an index into `fractions`.

    `group_ids` and `class_codes` have shape (rows,). This is iterative stratification, which
    assigns the rarest class first (Sechidis et al. 2011).
    """
    group_count = int(group_ids.max()) + 1
    pair_keys, pair_sizes = np.unique(
        class_codes.astype(np.int64) * group_count + group_ids, return_counts=True
    )
    pair_classes, pair_groups = np.divmod(pair_keys, group_count)
    random_ranks = np.argsort(rng.permutation(group_count))
    split_ids = np.full(group_count, -1)
    class_offsets = np.searchsorted(pair_classes, np.arange(pair_classes.max() + 2))
    for code in np.argsort(np.diff(class_offsets), kind="stable"):
        class_slice = slice(class_offsets[code], class_offsets[code + 1])
        groups, sizes = pair_groups[class_slice], pair_sizes[class_slice]
        is_assigned = split_ids[groups] >= 0
        if is_assigned.all():
            continue
        class_size = sizes.sum()
        assigned_counts = np.bincount(
            split_ids[groups[is_assigned]], sizes[is_assigned], len(fractions)
        )
        deficits = np.maximum(fractions * class_size - assigned_counts, 0)
        groups, sizes = groups[~is_assigned], sizes[~is_assigned]
        # A group that exceeds the test split's quota sorts first, so it goes to training.
        fits_test_split = sizes <= max(fractions[1] * class_size, 1)
        order = np.lexsort((random_ranks[groups], fits_test_split))
        groups, sizes = groups[order], sizes[order]
        midpoints = (np.cumsum(sizes) - sizes / 2) / sizes.sum()
        boundaries = np.cumsum(deficits)[:-1] / deficits.sum()
        split_ids[groups] = np.searchsorted(boundaries, midpoints, "right")
    group_sizes = np.bincount(group_ids)
    return _repair_class_coverage(split_ids, pair_groups, pair_classes, group_sizes, len(fractions))


def _repair_class_coverage(
    split_ids: np.ndarray,
    pair_groups: np.ndarray,
    pair_classes: np.ndarray,
    group_sizes: np.ndarray,
    split_count: int,
) -> np.ndarray:
    """Reassign groups so that no split is empty and each has as many classes as possible.

    `split_ids` has each group's split, and is updated in place and returned. `pair_groups` and
    `pair_classes` list the (group, class) pairs that occur. Ties are broken by the number of moved
    rows, from `group_sizes`.
    """
    class_count = int(pair_classes.max()) + 1
    cell_count = class_count * split_count  # a cell is a (class, split) combination
    cell_ids = pair_classes * split_count + split_ids[pair_groups]
    is_covered = np.bincount(cell_ids, minlength=cell_count).reshape(class_count, split_count) > 0
    # A class with few groups is required in the train split first, and then in the test split.
    is_required = np.arange(split_count) < np.bincount(pair_classes)[:, None]
    if (is_covered >= is_required).all() and is_covered.any(axis=0).all():
        return split_ids
    from scipy.optimize import LinearConstraint, milp  # slow to import, and rarely needed
    from scipy.sparse import coo_array, eye_array, hstack, kron

    size_order = np.argsort(group_sizes[pair_groups], kind="stable")
    size_ranks = pd.Series(cell_ids[size_order]).groupby(cell_ids[size_order]).cumcount().to_numpy()
    movable_groups = np.unique(pair_groups[size_order[size_ranks < _MAX_MOVABLE_GROUPS]])
    movable_count = len(movable_groups)
    is_movable = np.isin(pair_groups, movable_groups)
    fixed_counts = np.bincount(cell_ids[~is_movable], minlength=cell_count)
    movable_indices = np.searchsorted(movable_groups, pair_groups[is_movable])
    class_membership = coo_array(
        (np.ones(is_movable.sum()), (pair_classes[is_movable], movable_indices)),
        (class_count, movable_count),
    )
    # The binary variables are one per (movable group, split), followed by one per cell.
    assignment_count = movable_count * split_count
    splits_per_group = kron(eye_array(movable_count), np.ones((1, split_count)))
    groups_per_cell = kron(class_membership, eye_array(split_count))
    classes_per_split = np.tile(np.eye(split_count), class_count)
    constraints = [
        LinearConstraint(hstack([splits_per_group, coo_array((movable_count, cell_count))]), 1, 1),
        LinearConstraint(hstack([groups_per_cell, -eye_array(cell_count)]), -fixed_counts),
        LinearConstraint(
            np.hstack([np.zeros((split_count, assignment_count)), classes_per_split]), 1
        ),
    ]
    is_move = split_ids[movable_groups, None] != np.arange(split_count)
    move_costs = np.where(is_move, group_sizes[movable_groups, None], 0) / group_sizes.sum()
    # The reward for covering any one cell exceeds the total cost of all moves.
    coverage_rewards = np.tile([8.0 * class_count, 3.0, 2.0][:split_count], class_count)
    costs = np.concatenate([move_costs.ravel(), -coverage_rewards])
    solution = milp(
        costs, constraints=constraints, integrality=1, bounds=(0, 1), options={"mip_rel_gap": 0}
    )
    split_ids[movable_groups] = (
        solution.x[:assignment_count].reshape(-1, split_count).argmax(axis=1)
    )
    return split_ids
