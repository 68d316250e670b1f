"""The stored form of a run's state. Each stored key is mapped explicitly to its Python attribute.

A change to a key or its meaning needs a new format number, and a step in `migrations.py`.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import numpy as np

from evowire.data.dataset import Dataset
from evowire.data.schema import Schema
from evowire.evaluation.results import RunResults
from evowire.families import FAMILIES
from evowire.laws.network import LawNetwork
from evowire.laws.terms import list_variables
from evowire.network.base import Network
from evowire.network.graph import Graph
from evowire.network.layer_network import LayerNetwork
from evowire.network.stack import Stack
from evowire.search.objectives import ObjectiveContext, complete_scores, find_user_error_name
from evowire.search.progress import compute_row_sensitivity
from evowire.search.state import Candidate, State
from evowire.settings import LayerBounds, Settings
from evowire.storage.run_state import RunState
from evowire.stored_fields import read_fields

Stored = dict[str, Any]
_NETWORK_TYPES: dict[str, type[Network]] = {
    network_type.kind: network_type for network_type in (Graph, LawNetwork, Stack, LayerNetwork)
}
_Scores = dict[str, int | float]


class StateEncoder:
    """Encodes a run's state as JSON values and arrays.

    Arrays of one dtype are concatenated, because writing a zip member for each array would take
    longer than a generation.
    """

    def __init__(self) -> None:
        self._arrays_by_dtype: dict[str, list[np.ndarray]] = defaultdict(list)
        self._sizes_by_dtype: dict[str, int] = defaultdict(int)

    def concatenate_arrays(self) -> dict[str, np.ndarray]:
        return {dtype: np.concatenate(arrays) for dtype, arrays in self._arrays_by_dtype.items()}

    def encode_run(self, run_state: RunState) -> Stored:
        state = run_state.search_state
        candidates = {candidate.id: candidate for candidate in (*state.population, *state.front)}
        return {
            "settings": run_state.settings.model_dump(mode="json"),  # under the options' own names
            "candidates": list(map(self._encode_candidate, candidates.values())),
            "state": _encode_search_state(state),
            "user_objectives": run_state.user_objective_names,
            "user_mutations": run_state.user_mutation_names,
            "keras_callbacks": run_state.keras_callback_names,
            "starts": list(map(self._encode_network, run_state.initial_networks)),
            "results": self._encode_results(run_state.results) if run_state.results else None,
        }

    def _encode_candidate(self, candidate: Candidate) -> Stored:
        return {
            "id": candidate.id,
            "generation": candidate.generation,
            "network": self._encode_network(candidate.network),
            "scores": candidate.scores,
            "is_pinned": candidate.is_pinned,
        }

    def _encode_results(self, results: RunResults) -> Stored:
        return {
            "shipped": list(map(self._encode_network, results.final_networks)),
            "measures": results.metrics,
            "recommended": results.recommended_id,
            "references": results.baseline_metrics,
            "few_rows": results.small_sample_warning,
            "fold_errors": results.fold_errors,
        }

    def _encode_network(self, network: Network) -> Stored:
        genes, arrays = network.to_state_dicts()
        locations = {}
        for name, array in arrays.items():
            dtype = array.dtype.name
            locations[name] = (dtype, self._sizes_by_dtype[dtype], array.shape)
            self._arrays_by_dtype[dtype].append(array.ravel())
            self._sizes_by_dtype[dtype] += array.size
        return {"kind": network.kind, "genes": genes, "arrays": locations}


def _encode_search_state(state: State) -> Stored:
    return {
        "generation": state.generation,
        "population": [candidate.id for candidate in state.population],
        "front": [candidate.id for candidate in state.front],
        "evaluations": state.evaluations,
        "failures": state.failures,
        "seconds": state.seconds,
        "reference": state.reference_point,
        "history": state.history,
        "milestones": state.front_history,
        "row_share": state.row_sensitivity,
        "student_generation": state.student_generation,
    }


@dataclass(frozen=True)
class StateDecoder:
    """Rebuilds a run's state. It raises ValueError if the state does not match `schema`."""

    arrays_by_dtype: dict[str, np.ndarray]
    schema: Schema
    load_dataset: Callable[[], Dataset]

    def decode_run(self, stored: Stored, absent_settings: Collection[str]) -> RunState:
        """Return the `RunState` that `stored` encodes.

        `absent_settings` names the settings introduced after its format, which get their defaults.
        """
        with read_fields(stored, "the run") as fields:
            settings = _decode_settings(fields.read_value("settings"), absent_settings)
            candidates = [
                self._decode_candidate(entry, settings) for entry in fields.read_value("candidates")
            ]
            state = self._decode_search_state(fields.read_value("state"), candidates, settings)
            results = fields.read_value("results")
            return RunState(
                settings=settings,
                search_state=state,
                user_objective_names=fields.read_value("user_objectives", tuple[str, ...]),
                user_mutation_names=fields.read_value("user_mutations", tuple[str, ...]),
                keras_callback_names=fields.read_value("keras_callbacks", tuple[str, ...]),
                initial_networks=tuple(map(self._decode_network, fields.read_value("starts"))),
                results=self._decode_results(results, state) if results else None,
            )

    def _decode_candidate(self, stored: Stored, settings: Settings) -> Candidate:
        with read_fields(stored, "a candidate") as fields:
            network = self._decode_network(fields.read_value("network"))
            scores = fields.read_value("scores", _Scores)
            expected_kind = FAMILIES[str(settings.family)].get_network_kind(settings)
            has_expected_kind = network.is_law or network.kind == expected_kind
            if not has_expected_kind or not scores.keys() >= set(settings.objectives):
                raise ValueError("a candidate does not match the settings")
            context = ObjectiveContext.from_saved_network(network, self.schema, self.load_dataset)
            # Only resuming needs the losses.
            return Candidate(
                id=fields.read_value("id", int),
                generation=fields.read_value("generation", int),
                network=network,
                scores=complete_scores(scores, context, include_losses=False),
                is_law=network.is_law,
                is_pinned=fields.read_value("is_pinned", bool),
            )

    def _decode_search_state(
        self, stored: Stored, candidates: list[Candidate], settings: Settings
    ) -> State:
        candidates_by_id = {candidate.id: candidate for candidate in candidates}
        with read_fields(stored, "the search state") as fields:
            row_sensitivity = fields.read_value("row_share", float | None)
            if row_sensitivity is None:
                row_sensitivity = compute_row_sensitivity(self.load_dataset())
            return State(
                generation=fields.read_value("generation", int),
                population=tuple(
                    candidates_by_id[candidate_id]
                    for candidate_id in fields.read_value("population")
                ),
                front=tuple(
                    candidates_by_id[candidate_id] for candidate_id in fields.read_value("front")
                ),
                evaluations=fields.read_value("evaluations", int),
                failures=fields.read_value("failures", int),
                seconds=fields.read_value("seconds", float),
                reference_point=fields.read_value("reference", _Scores),
                history=fields.read_value(
                    "history", tuple[tuple[int, int, float, float, int], ...]
                ),
                front_history=fields.read_value("milestones", tuple[tuple[int, int, float], ...]),
                row_sensitivity=row_sensitivity,
                max_grown_synapses=settings.max_grown_synapses,
                user_error_name=find_user_error_name(settings),
                student_generation=fields.read_value("student_generation", int | None),
            )

    def _decode_results(self, stored: Stored, state: State) -> RunResults:
        with read_fields(stored, "the results") as fields:
            results = RunResults(
                final_networks=tuple(map(self._decode_network, fields.read_value("shipped"))),
                metrics=fields.read_value("measures", tuple[_Scores, ...]),
                recommended_id=fields.read_value("recommended", int),
                baseline_metrics=fields.read_value("references", dict[str, _Scores]),
                small_sample_warning=fields.read_value("few_rows", str | None),
                fold_errors=fields.read_value("fold_errors", dict[str, tuple[float, ...]]),
            )
        has_all_models = len(results.final_networks) == len(results.metrics) == len(state.front)
        front_ids = [candidate.id for candidate in state.front]
        if not has_all_models or results.recommended_id not in front_ids:
            raise ValueError("the results do not match the front")
        return results

    def _decode_network(self, stored: Stored) -> Network:
        with read_fields(stored, "a network") as fields:
            arrays = {}
            for name, (dtype, offset, shape) in fields.read_value("arrays").items():
                values = self.arrays_by_dtype[dtype][offset : offset + math.prod(shape)]
                arrays[name] = values.reshape(shape)
            network_type = _NETWORK_TYPES[fields.read_value("kind")]
            network = network_type.from_state_dicts(fields.read_value("genes"), arrays)
        if network.shape != self.schema.network_shape:
            raise ValueError("a network does not match the data")
        used_columns = self.schema.get_used_columns(network.used_inputs) if network.is_law else []
        if isinstance(network, LawNetwork) and list_variables(network.law) != used_columns:
            raise ValueError("a law does not match its network")
        return network


def _decode_settings(stored: Stored, absent_settings: Collection[str]) -> Settings:
    required_keys = Settings.model_fields.keys() - absent_settings
    invalid_keys = sorted(required_keys ^ stored.keys())
    if not invalid_keys:
        invalid_layer_keys = LayerBounds.model_fields.keys() ^ stored["layers"].keys()
        invalid_keys = [f"layers.{key}" for key in sorted(invalid_layer_keys)]
    if invalid_keys:
        raise ValueError(f"the setting {invalid_keys[0]!r} is missing or unknown")
    settings = Settings.model_validate(stored)
    has_budget = settings.generations or settings.time
    if not (has_budget and settings.population and settings.max_synapses and settings.activations):
        raise ValueError("its settings are incomplete")
    return settings.model_copy(update={"family": settings.family or "feedforward"})
