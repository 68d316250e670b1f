"""When a run fits its teacher, and which rows and students it takes from it."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from evowire.data.rows import Rows
from evowire.driver.plan import Plan
from evowire.genomes.students import iter_students
from evowire.network.graph import Graph
from evowire.search.progress import has_exact_law
from evowire.search.state import State
from evowire.settings import Settings
from evowire.training.distillation import MAX_AUGMENTED_TABLE_ROWS, Distillation
from evowire.training.input_traits import InputTraits
from evowire.training.tree_models import TreeModel

if TYPE_CHECKING:  # This module imports SciPy, which is slow.
    from evowire.training.teacher import Teacher

# The front is compared with the teacher after this many generations, when its errors fall slowly.
COMPARISON_GENERATION = 20
_MIN_REMAINING_SECONDS = 15.0  # With less of `--time` left, students would take most of it.
# The teacher is clearly ahead if the front's error exceeds its error by this fraction, plus this
# multiple of 1 / √(test rows), which is about a standard error of their ratio.
_MIN_TEACHER_LEAD = 0.015
_LEAD_STANDARD_ERROR = 0.3
_MAX_TEACHER_ROWS = 65_536


@dataclass
class Distiller:
    """The source of synthetic rows and students for one execution of a run.

    The teacher is a function of the training rows, the test rows and the seed, so a resumed run
    fits the same one again.
    """

    plan: Plan
    settings: Settings
    # `build_refit_distillation` sets this if it refits boosting, which is also a baseline.
    refitted_boosting: TreeModel | None = None

    @cached_property
    def _teacher(self) -> Teacher:
        from evowire.training.teacher import Teacher

        dataset = self.plan.dataset
        return Teacher.fit(
            dataset.train_rows,
            dataset.test_rows,
            dataset.schema,
            self.settings.seed,
            self.plan.job_count,
        )

    @cached_property
    def _initial_distillation(self) -> Distillation:
        dataset = self.plan.dataset
        distillation = Distillation(dataset.train_rows)
        # The teacher predicts conditional means, which a surrogate loss does not estimate.
        has_teacher = self.settings.teacher and not dataset.schema.loss.is_surrogate
        if has_teacher and len(dataset.train_rows) <= MAX_AUGMENTED_TABLE_ROWS:
            return distillation.add_augmented_rows(self._teacher, dataset.test_rows)
        return distillation

    @cached_property
    def _student_distillation(self) -> Distillation:
        assert self.settings.max_grown_synapses
        return self._initial_distillation.add_student_rows(
            self._teacher, self.settings.max_grown_synapses
        )

    def get_search_distillation(self, state: State) -> Distillation:
        """Return the rows that the offspring of `state` train on."""
        if state.student_generation:
            return self._student_distillation
        return self._initial_distillation

    def build_refit_distillation(self, refit_rows: Rows, state: State) -> Distillation:
        """Return the rows for refitting `state.front`, from a teacher refitted on `refit_rows`."""
        distillation = Distillation(refit_rows)
        max_grown_synapses = self.settings.max_grown_synapses or 0
        largest_size = max(candidate.network.synapses for candidate in state.front)
        has_students = state.student_generation and largest_size > max_grown_synapses
        is_augmented = self._initial_distillation.augmented_rows is not None
        if not (has_students or is_augmented):
            return distillation
        teacher = self._teacher.refit(refit_rows.select_rows(slice(_MAX_TEACHER_ROWS)))
        self.refitted_boosting = teacher.get_boosting_model()
        if is_augmented:
            distillation = distillation.add_augmented_rows(teacher, self.plan.dataset.test_rows)
        if has_students:
            distillation = distillation.add_student_rows(teacher, max_grown_synapses)
        return distillation

    def is_comparison_due(self, state: State) -> bool:
        """Return whether `compare_with_teacher` must precede the generation after `state`."""
        remaining_seconds = (self.settings.time or np.inf) - state.seconds
        return (
            self.settings.max_grown_synapses is not None
            and state.student_generation is None
            and state.generation >= COMPARISON_GENERATION
            and remaining_seconds >= _MIN_REMAINING_SECONDS
            and not has_exact_law(state)
        )

    def compare_with_teacher(self, state: State) -> tuple[State, tuple[Graph, ...]]:
        """Return `state` with `student_generation` set, and the students for that generation.

        There are none unless the teacher is clearly ahead of `state.front` on the test rows.
        """
        dataset = self.plan.dataset
        front_error = min(candidate.scores["test_error"] for candidate in state.front)
        lead = _MIN_TEACHER_LEAD + _LEAD_STANDARD_ERROR / len(dataset.test_rows) ** 0.5
        if front_error <= (1 + lead) * dataset.schema.compute_error(self._teacher.test_loss):
            return replace(state, student_generation=0), ()
        return replace(state, student_generation=state.generation + 1), self._train_students()

    def _train_students(self) -> tuple[Graph, ...]:
        """Return students by decreasing size, from the one with the lowest test loss down.

        They replace offspring, so there are at most as many as the population has individuals.
        """
        settings, engine = self.settings, self.plan.engine
        assert settings.activations and settings.max_synapses and settings.population
        trainer = self._student_distillation.create_trainer(
            self.plan.search_space.trainer_class,
            engine,
            np.random.default_rng(settings.seed),
            InputTraits.from_schema(self.plan.dataset.schema),
        )
        students = list(
            iter_students(
                self._teacher.profile, settings.activations, settings.max_synapses, trainer
            )
        )
        losses = [engine.compute_loss(graph, self.plan.dataset.test_rows) for graph in students]
        best_index = np.argsort(losses)[0] if students else 0  # NaN is sorted last.
        return tuple(students[best_index:][: settings.population])
