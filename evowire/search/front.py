"""The Pareto front: an archive of the non-dominated networks found so far."""

from collections.abc import Mapping, Sequence
from itertools import compress

import moocore
import numpy as np

from evowire.search.objectives import DEFAULT_OBJECTIVE_NAMES, to_objective_points
from evowire.search.state import Candidate, compute_size_error_front

# A larger front is pruned, except for the candidates on the front of size and test error.
MAX_FRONT_SIZE = 64
# Under the default objectives, the other candidates differ from those only in their train error.
_MAX_DEFAULT_FRONT_SIZE = 32


def update_front(
    front: Sequence[Candidate], offspring: Sequence[Candidate], objectives: Sequence[str]
) -> tuple[Candidate, ...]:
    """Return the candidates of `front` and `offspring` that are non-dominated in `objectives`.

    A law or a pinned network always stays, since one that fits the noise better cannot replace it.
    If there are more than MAX_FRONT_SIZE (half of that under the default objectives), keep that
    many with the largest hypervolume contributions, plus those on the front of size and test error.
    """
    candidates = [*front, *offspring]
    points = to_objective_points((candidate.scores for candidate in candidates), objectives)
    permanent_candidates = [member for member in candidates if member.is_law or member.is_pinned]
    nondominated_mask = np.array([candidate in permanent_candidates for candidate in candidates])
    if len(objectives) == 1:
        nondominated_mask[points.argmin()] = True
    else:
        nondominated_mask |= moocore.is_nondominated(points)
    candidates = list(compress(candidates, nondominated_mask))
    points = points[nondominated_mask]
    is_default = set(objectives) == DEFAULT_OBJECTIVE_NAMES
    max_size = _MAX_DEFAULT_FRONT_SIZE if is_default else MAX_FRONT_SIZE
    if len(candidates) <= max_size:
        return tuple(candidates)
    # The candidates with the smallest hypervolume contributions are removed first.
    contributions = moocore.hv_contributions(points, ref=points.max(axis=0) + 0.1)
    top_indices = np.argsort(-contributions, kind="stable")[:max_size]
    survivors = set(compute_size_error_front(candidates))
    survivors.update(permanent_candidates)
    survivors.update(candidates[index] for index in top_indices)
    return tuple(candidate for candidate in candidates if candidate in survivors)


def compute_hypervolume(
    front: Sequence[Candidate], objectives: Sequence[str], reference_point: Mapping[str, float]
) -> float:
    """Return the hypervolume of `front` in `objectives`, bounded by `reference_point`.

    The scores and `reference_point` are first transformed by `to_objective_points`.
    """
    points = to_objective_points((candidate.scores for candidate in front), objectives)
    (reference,) = to_objective_points([reference_point], objectives)
    if len(objectives) == 1:
        return max(float(reference.min() - points.min()), 0.0)
    return float(moocore.hypervolume(points, ref=reference))
