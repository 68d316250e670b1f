"""The labels by which anomaly detection is evaluated."""

import numpy as np

from evowire.data.class_labels import normalize_label
from evowire.data.tables.cells import Dialect
from evowire.data.tables.columns import resolve_columns
from evowire.data.tables.frames import Table
from evowire.data.tables.targets import parse_class_target
from evowire.errors import InputError
from evowire.settings import Settings

_MAX_MINORITY_FRACTION = 1 / 3  # Above this, a label such as "open" may well be the normal one.
_NORMAL_LABELS = {0.0, "normal", "ok", "good", "no"}


def read_anomaly_labels(
    table: Table, settings: Settings, dialect: Dialect
) -> tuple[str, np.ndarray]:
    """Return the name of the column `settings.target`, and for each row 1, 0 or NaN if unknown.

    1 marks an anomaly: `settings.positive`, else any label besides 0, false or "normal", else the
    clearly rarer of two. Raise InputError if that leaves a doubt.
    """
    name, *other_names = resolve_columns(settings.target, list(table.frame.columns))
    if other_names:
        raise InputError("--task anomaly takes at most one --target, which holds the labels.")
    codes, classes = parse_class_target(
        table.frame[name], dialect, table.is_text_source, settings.keep, []
    )
    labels = list(map(normalize_label, classes))
    fractions = np.bincount(codes[~np.isnan(codes)].astype(int), minlength=len(labels)) / len(codes)
    if settings.positive is not None:
        is_anomalous = [label == normalize_label(settings.positive) for label in labels]
    elif _NORMAL_LABELS.intersection(labels):
        is_anomalous = [label not in _NORMAL_LABELS for label in labels]
    else:
        is_anomalous = [len(labels) == 2 and share < _MAX_MINORITY_FRACTION for share in fractions]
    has_only_normal_label = settings.positive is None and _NORMAL_LABELS.issuperset(labels)
    if not labels or all(is_anomalous) or not (any(is_anomalous) or has_only_normal_label):
        label_list = ", ".join(map(repr, classes[:5]))
        raise InputError(
            f"--task anomaly needs to know which labels of {name!r} are normal. It has "
            f"{label_list or 'none'}. Name the anomalous one with --positive LABEL."
        )
    return name, np.where(np.isnan(codes), np.nan, np.isin(codes, np.flatnonzero(is_anomalous)))
