"""The search for the law with the shortest total description of a table.

Each attempt starts afresh on a small sample. The sample grows only while the best law's residuals
are noise, since more rows then tell close laws apart, whereas a misfit shows on a few.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache

import numpy as np

from evowire.laws import kernel
from evowire.laws.archive import MAX_LENGTH, Archive
from evowire.laws.arrangement import arrange_law
from evowire.laws.fitting import FittedLaw
from evowire.laws.table import LawTable
from evowire.laws.tape import Relaxation
from evowire.laws.terms import Term
from evowire.parallel.thread_pool import ParallelMap
from evowire.training.compiled.jit import load_with_cache_repair

_SAMPLE_SIZES = (128, 512, 2048)
_MAX_ROUNDS = 25
# A sample is exhausted after this many rounds without progress.
_STALLED_ROUNDS_AT_NOISE, _STALLED_ROUNDS_AT_MISFIT = 2, 7
_MIN_NOISE_PROGRESS, _MIN_MISFIT_PROGRESS = 1.0, 12.0  # in nats
_PROMOTED_LAW_COUNT = 24
_FINALIST_COUNT = 8
# The search ends at a law that leaves only noise, and is shorter than this times √attempts.
_CONVINCING_LENGTH = 42.0


def _call_all_kernels() -> None:
    values = np.arange(1.0, 5.0)
    fitter = LawTable(values[None], values, values).create_fitter(1.0)
    fitter.fit_and_simplify(Term(2.0), Relaxation.OUTER)
    law = fitter.build_tape(Term(2.0), Relaxation.OUTER)
    kernel.compute_loss(law.tape, law.parameters, fitter.sample, law.space)
    kernel.compute_jacobian(*law.kernel_arguments)


@cache
def load_kernels() -> None:
    """Compile or load the kernels in this process, so that its forks share them."""
    load_with_cache_repair(_call_all_kernels)


@dataclass
class LawSearch:
    table: LawTable
    rng: np.random.Generator
    parallel_map: ParallelMap
    # It takes the work so far, in the units of `Workspace.work`, and the current best law.
    should_stop: Callable[[float, Term], bool]
    _work: float = field(default=0.0, init=False)
    _is_stopped: bool = field(default=False, init=False)

    @np.errstate(all="ignore")
    def find_law(self) -> Term | None:
        """Return the best law in its final form, or None if none is defined on all rows."""
        load_kernels()
        best_law = None
        attempt_count = 0
        while not self._is_stopped:
            noise_scales: np.ndarray | float = 1.0
            if attempt_count % 2:
                noise_scales = self.table.relative_noise_scales
            elif best_law:
                noise_scales = self.table.estimate_noise_scales(best_law.term)
            finalists = self._run_attempt(noise_scales)
            best_law = self._select_law(finalists + ([best_law.term] if best_law else []))
            attempt_count += 1
            is_short = best_law and best_law.length < _CONVINCING_LENGTH * attempt_count**0.5
            if best_law and is_short and self._leaves_only_noise(best_law):
                break
        if not best_law:
            return None
        return finish_law(arrange_law(best_law.term, self.table.positive_variables), self.table)

    def _leaves_only_noise(self, law: FittedLaw) -> bool:
        return law.is_exact or self.table.has_random_residuals(law.term)

    def _run_attempt(self, noise_scales: np.ndarray | float) -> list[Term]:
        """Search on samples of growing size, and return the laws to compare on all rows."""
        row_order = self.rng.permutation(len(self.table.y))
        terms: list[Term] = []
        for sample_size in _SAMPLE_SIZES:
            fitter = self.table.create_fitter(noise_scales, row_order[:sample_size])
            archive = Archive(fitter, terms, self.rng)
            self._breed_until_stalled(archive)
            law = archive.best_law
            if law.is_exact or not self._leaves_only_noise(law):
                return archive.list_best_terms(2)
            terms = archive.list_best_terms(_PROMOTED_LAW_COUNT)
            if self._is_stopped or sample_size >= len(row_order):
                break
            noise_scales = self.table.estimate_noise_scales(law.term)
        return terms[:_FINALIST_COUNT]

    def _breed_until_stalled(self, archive: Archive) -> None:
        reference_length = archive.get_total_length(archive.best_law)
        stalled_count = 0
        for _ in range(_MAX_ROUNDS):
            self._work += archive.run_round(self.parallel_map)
            law = archive.best_law
            min_progress, max_stalled_count = _MIN_MISFIT_PROGRESS, _STALLED_ROUNDS_AT_MISFIT
            if self._leaves_only_noise(law):
                min_progress, max_stalled_count = _MIN_NOISE_PROGRESS, _STALLED_ROUNDS_AT_NOISE
            stalled_count += 1
            if archive.get_total_length(law) < reference_length - min_progress:
                reference_length, stalled_count = archive.get_total_length(law), 0
            self._is_stopped = self.should_stop(self._work, law.term)
            if self._is_stopped or stalled_count >= max_stalled_count:
                return

    def _select_law(self, terms: list[Term]) -> FittedLaw | None:
        """Refit `terms` on all rows, and return the law with the shortest total description."""
        fitter = self.table.create_fitter(self.table.estimate_noise_scales(terms[0]))

        def select_shortest(laws: list[FittedLaw | None]) -> FittedLaw | None:
            valid_laws = (law for law in laws if law and law.length <= MAX_LENGTH)
            return min(
                valid_laws, key=lambda law: law.compute_total_length(fitter.row_count), default=None
            )

        laws = list(map(fitter.simplify_law, terms))
        # More rows may refute a constant that was snapped on the sample.
        if (best_law := select_shortest(laws)) and not best_law.is_exact:
            laws.append(fitter.fit_and_simplify(best_law.term, Relaxation.SPARSE))
        self._work += float(fitter.work[0])
        return select_shortest(laws)


@np.errstate(all="ignore")
def finish_law(term: Term, table: LawTable) -> Term | None:
    """Return `term` in the same form, with its free constants fitted to `table` and rounded."""
    load_kernels()
    fitter = table.create_fitter(table.estimate_noise_scales(term))
    law = fitter.snap_constants(term)
    return fitter.round_constants(law.term) if law else None
