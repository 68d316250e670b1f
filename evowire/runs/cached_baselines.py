"""The baselines of a run whose results lack them, such as an unfinished one."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from evowire.data.dataset import Dataset
from evowire.evaluation.baselines import evaluate_baselines
from evowire.storage.fit_cache import load_or_fit


def load_or_fit_baselines(
    run_path: Path | None, dataset: Dataset, refit: bool
) -> dict[str, dict[str, float]]:
    """Return the holdout metrics by baseline name, through the fit cache in `run_path`."""

    def fit_baselines() -> dict[str, str]:
        return {"measures": json.dumps(evaluate_baselines(dataset, refit), default=float)}

    def decode_metrics(arrays: Mapping[str, Any]) -> dict[str, dict[str, float]]:
        return dict(json.loads(str(arrays["measures"])))

    cache_key = (dataset.x, dataset.y, dataset.holdout_indices, refit)
    return load_or_fit(run_path, "baselines", cache_key, fit_baselines, decode_metrics)
