"""Selection of the positive class, to which recall, precision and thresholds refer."""

from dataclasses import replace

from evowire.data.class_labels import BINARY_VALUES, normalize_label
from evowire.data.dataset import Dataset
from evowire.data.schema import Schema
from evowire.data.schema_fields import ClassLabel
from evowire.errors import InputError
from evowire.evaluation.thresholds import check_two_classes
from evowire.settings import Settings

_MAX_RARE_ZERO_FRACTION = 1 / 3  # Below this fraction of the rows, class 0 is the positive class.
_MAX_MINORITY_FRACTION = 0.45  # Above this fraction, the minority class depends on the sample.


def assign_positive_class(dataset: Dataset, settings: Settings) -> Dataset:
    """Return a copy of a two-class `dataset` with `schema.positive_class` set, else `dataset`.

    The class is `settings.positive`, or else the inferred default. If that is ambiguous, use the
    minority class, or raise InputError if `settings.recall` or `settings.precision` is set. Any of
    these three settings raises InputError unless there are two classes.
    """
    schema = dataset.schema
    if schema.anomaly:
        return dataset
    if settings.positive is not None:
        code = find_class_code(schema, settings.positive)
    elif settings.recall or settings.precision:
        code = require_default_positive_class(dataset)
    elif len(schema.classes) != 2:
        return dataset
    elif (default_code := _infer_positive_class(dataset)) is not None:
        code = default_code
    else:
        code = int(dataset.compute_class_totals(dataset.get_seen_indices()).argmin())
    return replace(dataset, schema=replace(schema, positive_class=code))


def find_class_code(schema: Schema, label: ClassLabel) -> int:
    """Return the index of `label` in the two `schema.classes`, or raise InputError.

    Without an exact match, labels are compared after `normalize_label`.
    """
    check_two_classes(schema)
    for normalize in (str, normalize_label):
        names = [normalize(class_label) for class_label in schema.classes]
        if names.count(normalize(label)) == 1:
            return names.index(normalize(label))
    first_class, second_class = schema.classes
    raise InputError(f"--positive must be {first_class!r} or {second_class!r}, not {label!r}.")


def require_default_positive_class(dataset: Dataset) -> int:
    """Return the index of the default positive class. Raise InputError if it is ambiguous.

    For 0/1 or false/true labels it is 1, unless 0 has under a third of the rows. For other labels
    it is the minority class, which is ambiguous if it has over 45% of the rows.
    """
    check_two_classes(dataset.schema)
    code = _infer_positive_class(dataset)
    if code is None:
        first_class, second_class = dataset.schema.classes
        raise InputError(
            f"The classes {first_class!r} and {second_class!r} are about equally common. Specify "
            "the one that --recall or --precision refers to with --positive CLASS."
        )
    return code


def _infer_positive_class(dataset: Dataset) -> int | None:
    totals = dataset.compute_class_totals(dataset.get_seen_indices())
    fractions = totals / totals.sum()
    values = [BINARY_VALUES.get(str(label).casefold()) for label in dataset.schema.classes]
    if set(values) == {0, 1}:
        if fractions[values.index(0)] < _MAX_RARE_ZERO_FRACTION:
            return values.index(0)
        return values.index(1)
    if fractions.min() > _MAX_MINORITY_FRACTION:
        return None
    return int(fractions.argmin())
