"""Selection of the real and synthetic rows that a candidate trains on.

A network with few rows per synapse overfits. On a small, noisy table it also trains on a few
thousand synthetic rows that the teacher labels, unless it outperforms the teacher. A student, which
is larger than any network that evolution grows, trains on many more of them.
"""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from evowire.data.rows import Rows
from evowire.training.engine import Engine
from evowire.training.input_traits import InputTraits
from evowire.training.trainer import Trainer

if TYPE_CHECKING:  # This module imports SciPy, which is slow.
    from evowire.training.teacher import Teacher

MAX_AUGMENTED_TABLE_ROWS = 4000  # This is 16 rows per synapse of the largest grown network.
_MIN_SYNTHETIC_ROWS = 1024
_MAX_SYNTHETIC_ROWS = 3072  # The cost of each fit is proportional to the row count.
_SYNTHETIC_ROWS_PER_REAL_ROW = 6  # More rows add no information.
_SYNTHETIC_WEIGHT_RATIO = 2.0  # This is their total weight relative to that of the real rows.
_STUDENT_ROW_RANGE = (8192, 60_000)
_MAX_STUDENT_VALUES = 8_000_000  # Rows times inputs. This bounds the memory for a wide table.
# Selection bias seldom takes a network's test loss below this fraction of the teacher's.
_OUTPERFORMING_LOSS_RATIO = 0.5
# A classifier must also exceed the teacher's log-likelihood by this many nats. A few dozen labels
# can all be predicted correctly by chance, which takes the log loss to 0.
_MIN_LOG_LIKELIHOOD_GAIN = 25.0
# Below this fraction of a constant model's loss, the noise is too low to need augmentation.
_MIN_NOISE_FRACTION = 0.02
_INITIAL_EXPECTED_LOSS = 0.1  # This applies to a network that has not been trained yet.


@dataclass(frozen=True)
class Distillation:
    """The training rows, alone and together with the teacher's synthetic rows.

    Attributes:
        real_rows: The rows from the data.
        augmented_rows: The real and a few synthetic rows, or None if the table needs none.
        outperforming_loss: The test loss at or below which a network outperforms the teacher, so
            that its offspring train on `real_rows` instead of `augmented_rows`.
        student_rows: The real and many synthetic rows, or None if the run has no students.
        max_grown_synapses: The size above which a network can be a student.
    """

    real_rows: Rows
    augmented_rows: Rows | None = None
    outperforming_loss: float = np.inf
    student_rows: Rows | None = None
    max_grown_synapses: int = 0

    def add_augmented_rows(self, teacher: Teacher, test_rows: Rows) -> Distillation:
        """Return a copy with `augmented_rows` from `teacher`, which was weighted on `test_rows`.

        Return `self` if a regression teacher's test loss is at most `_MIN_NOISE_FRACTION` of that
        of a constant model.
        """
        outperforming_loss = _OUTPERFORMING_LOSS_RATIO * teacher.test_loss
        if test_rows.is_classification:
            significant_loss = teacher.test_loss - _MIN_LOG_LIKELIHOOD_GAIN / len(test_rows)
            outperforming_loss = min(outperforming_loss, significant_loss)
        elif teacher.test_loss <= _MIN_NOISE_FRACTION * test_rows.compute_mean_loss(
            0 * test_rows.y
        ):
            return self
        real_count = len(self.real_rows)
        synthetic_count = _SYNTHETIC_ROWS_PER_REAL_ROW * real_count
        synthetic_count = min(max(synthetic_count, _MIN_SYNTHETIC_ROWS), _MAX_SYNTHETIC_ROWS)
        weight_factor = _SYNTHETIC_WEIGHT_RATIO * real_count / synthetic_count
        augmented_rows = teacher.augment_rows(synthetic_count, weight_factor)
        return replace(self, augmented_rows=augmented_rows, outperforming_loss=outperforming_loss)

    def add_student_rows(self, teacher: Teacher, max_grown_synapses: int) -> Distillation:
        """Return a copy with `student_rows` from `teacher`."""
        row_count = np.clip(_MAX_STUDENT_VALUES // teacher.rows.x.shape[1], *_STUDENT_ROW_RANGE)
        student_rows = teacher.augment_rows(int(row_count))
        return replace(self, student_rows=student_rows, max_grown_synapses=max_grown_synapses)

    def create_trainer(
        self,
        trainer_class: type[Trainer],
        engine: Engine,
        rng: np.random.Generator,
        input_traits: InputTraits | None = None,
        train_loss: float = _INITIAL_EXPECTED_LOSS,
        test_loss: float = np.inf,
    ) -> Trainer:
        """Return a trainer for the offspring of a parent with `train_loss` and `test_loss`.

        The defaults apply to an initial individual, which has no parent.
        """
        return trainer_class(
            engine,
            self.real_rows,
            rng,
            train_loss,
            self.get_distillation_rows(test_loss),
            input_traits=input_traits,
            student_rows=self.student_rows,
            max_grown_synapses=self.max_grown_synapses,
        )

    def get_distillation_rows(self, test_loss: float) -> Rows | None:
        """Return `augmented_rows` if `test_loss` exceeds `outperforming_loss`, and else None."""
        return self.augmented_rows if test_loss > self.outperforming_loss else None
