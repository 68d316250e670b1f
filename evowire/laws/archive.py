"""An archive with the best law of each structure, which breeds on one sample of the rows."""

from collections import Counter
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, replace

import moocore
import numpy as np

from evowire.laws.fitting import FittedLaw, LawFitter
from evowire.laws.library import Library, build_libraries
from evowire.laws.moves import GROWTH_WEIGHTS, SIMPLIFICATION_WEIGHTS, Move
from evowire.laws.parent import Parent
from evowire.laws.tape import Relaxation
from evowire.laws.terms import Term
from evowire.parallel.thread_pool import ParallelMap

MAX_LENGTH = 90.0  # A longer description is an approximation, which a network gives as well.
_PARENTS_PER_ROUND = 8
_MOVE_BUDGET = 200.0  # A parent gets this many moves divided by its length, within the next range.
_MOVE_COUNT_RANGE = (2, 16)
_MOVE_WEIGHTS = GROWTH_WEIGHTS | SIMPLIFICATION_WEIGHTS
_MOVE_PROBABILITIES = np.array(list(_MOVE_WEIGHTS.values())) / sum(_MOVE_WEIGHTS.values())
# After a fit with few free exponents, which is well conditioned, one of these may follow.
_SECOND_RELAXATIONS = (Relaxation.SPARSE, Relaxation.DENSE, None)
_MIN_GROWTH_GAIN = 2.0  # in nats; a longer law with less gain is not worth snapping
_MIN_RELAXATION_GAIN = 5.0
# A parent's priority is its Pareto rank plus these multiples of log(1 + visits) and of its length.
_VISIT_PENALTY = 1.5
_LENGTH_PENALTY = 0.02
_BEST_LAW_BONUS = 2.0


@dataclass(frozen=True, eq=False)
class _Breeder:
    """A pure function from a parent and a seed to its children and the work that they took."""

    fitter: LawFitter
    libraries: tuple[Library, Library]

    @np.errstate(all="ignore")
    def __call__(self, task: tuple[FittedLaw, int]) -> tuple[list[FittedLaw | None], float]:
        law, seed = task
        fitter = replace(self.fitter, work=np.zeros(1))
        parent = Parent(law.term, fitter, *self.libraries, np.random.default_rng(seed))
        move_count = int(np.clip(_MOVE_BUDGET / law.length, *_MOVE_COUNT_RANGE))
        moves = list(_MOVE_WEIGHTS)
        children: list[FittedLaw | None] = []
        for move_index in parent.rng.choice(len(moves), move_count, p=_MOVE_PROBABILITIES):
            terms = _fit_move(moves[move_index], parent, law.loss)
            children += map(fitter.simplify_law, terms)
        return children, float(fitter.work[0])


def _fit_move(move: Move, parent: Parent, parent_loss: float) -> list[Term]:
    """Apply `move`, and return the fitted laws that are worth snapping."""
    fitter = parent.fitter
    try:
        law = fitter.fit_best(move(parent), Relaxation.OUTER)
    except ArithmeticError, ValueError:  # A value of the parent is outside the move's domain.
        return []
    if not law:
        return []
    max_loss = np.inf
    if move in GROWTH_WEIGHTS:
        max_loss = parent_loss * np.exp(-2 * _MIN_GROWTH_GAIN / fitter.row_count)
    terms = [law.term] if law.loss < max_loss else []
    relaxation = parent.choose_option(_SECOND_RELAXATIONS)
    if relaxation and not law.is_exact:
        relaxed_law = fitter.fit_best([law.term], relaxation)
        max_loss = min(max_loss, law.loss * np.exp(-2 * _MIN_RELAXATION_GAIN / fitter.row_count))
        if relaxed_law and relaxed_law.loss < max_loss:
            terms.append(relaxed_law.term)
    return terms


class Archive:
    def __init__(self, fitter: LawFitter, terms: Iterable[Term], rng: np.random.Generator) -> None:
        """Start with `terms`, a constant and the best product of powers, fitted by `fitter`."""
        self.fitter = fitter
        self._rng = rng
        self._breeder = _Breeder(fitter, build_libraries(fitter.sample.x, rng))
        self._laws: dict[Hashable, FittedLaw] = {}
        self._visit_counts: Counter[Hashable] = Counter()
        constant = Term(float(np.median(fitter.sample.y)) or 1.0)
        self._add_laws(map(fitter.simplify_law, (constant, *terms)))
        self._add_laws([fitter.fit_and_simplify(constant, Relaxation.OUTER)])

    def get_total_length(self, law: FittedLaw) -> float:
        return law.compute_total_length(self.fitter.row_count)

    def _add_laws(self, laws: Iterable[FittedLaw | None]) -> None:
        for law in laws:
            if law and law.length <= MAX_LENGTH:
                incumbent = self._laws.get(law.structure_key, law)
                self._laws[law.structure_key] = min(incumbent, law, key=self.get_total_length)

    @property
    def best_law(self) -> FittedLaw:
        return min(self._laws.values(), key=self.get_total_length)

    def _rank_laws(self) -> tuple[list[FittedLaw], np.ndarray]:
        laws = list(self._laws.values())
        points = np.array([(law.length, self.get_total_length(law)) for law in laws])
        return laws, moocore.pareto_rank(points)

    def list_best_terms(self, count: int) -> list[Term]:
        """Return `count` laws: the Pareto front, then the others, each by total length."""
        laws, ranks = self._rank_laws()
        total_lengths = list(map(self.get_total_length, laws))
        indices = np.lexsort((total_lengths, ranks > ranks.min()))
        return [laws[index].term for index in indices[:count]]

    def run_round(self, parallel_map: ParallelMap) -> float:
        """Breed from the laws with the highest priority, and return the work that it took."""
        laws, ranks = self._rank_laws()
        visit_counts = [self._visit_counts[law.structure_key] for law in laws]
        sort_keys = ranks + _VISIT_PENALTY * np.log1p(visit_counts)
        sort_keys += _LENGTH_PENALTY * np.array([law.length for law in laws])
        sort_keys -= self._rng.gumbel(scale=0.5, size=len(laws))
        sort_keys[laws.index(self.best_law)] -= _BEST_LAW_BONUS
        parents = [laws[index] for index in np.resize(np.argsort(sort_keys), _PARENTS_PER_ROUND)]
        self._visit_counts.update(law.structure_key for law in parents)
        tasks = [(law, int(self._rng.integers(2**63))) for law in parents]
        total_work = 0.0
        for children, work in parallel_map(self._breeder, tasks):
            self._add_laws(children)
            total_work += work
        return total_work
