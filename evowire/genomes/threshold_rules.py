"""Decision rules built from step neurons: conjunctions of thresholds, like a path in a tree."""

import math
from typing import NamedTuple

import numpy as np

from evowire.data.rows import Rows
from evowire.genomes.saliency import compute_residuals, select_connections
from evowire.network.graph import Graph
from evowire.network.graph_editing import extend_graph
from evowire.network.neurons import ACTIVATION_CODES
from evowire.training.compiled.thresholds import find_best_threshold
from evowire.training.trainer import Trainer

STEP_CODE = ACTIVATION_CODES["step"]
PRODUCT_CODE = ACTIVATION_CODES["product"]
_MAX_CANDIDATE_COLUMNS = 12  # the size of the random subset of inputs that one rule may use


class ThresholdCondition(NamedTuple):
    column_index: int
    threshold: float
    direction: float  # 1 for values above the threshold, -1 for values below it


ThresholdRule = list[ThresholdCondition]


def _fit_rule(
    rows: Rows, residuals: np.ndarray, max_depth: int, rng: np.random.Generator
) -> ThresholdRule:
    """Return up to `max_depth` conditions of a conjunction, fitted greedily to `residuals`.

    The list is empty if no split is found. `residuals`, shape (rows,), is updated in place: it is
    centred, and then the rows that satisfy all conditions have their mean subtracted.
    """
    rule: ThresholdRule = []
    row_mask = np.ones(len(residuals), bool)
    x = rows.input_columns
    column_indices = rng.permutation(len(x))[:_MAX_CANDIDATE_COLUMNS]
    residuals -= residuals.mean()
    for _ in range(max_depth):
        column_index, lower_value, upper_value, direction = find_best_threshold(
            x, rows.sort_indices, column_indices, residuals, row_mask
        )
        if column_index < 0:
            break
        above_mask = x[column_index] > lower_value
        if not rule:
            # Both sides of the first split have the same gain, so sample one in proportion to its
            # remaining sum of squares.
            above_error = residuals[above_mask].var() * above_mask.sum()
            below_error = residuals[~above_mask].var() * (~above_mask).sum()
            direction = 1.0 if rng.random() * (above_error + below_error) < above_error else -1.0
        rule.append(ThresholdCondition(column_index, (lower_value + upper_value) / 2, direction))
        row_mask &= above_mask if direction > 0 else ~above_mask
    residuals[row_mask] -= residuals[row_mask].mean()
    return rule


def add_threshold_rules(
    graph: Graph, rule_count: int, allowed_codes: np.ndarray, trainer: Trainer
) -> Graph:
    """Return `graph` plus up to ceil(`rule_count` / 3) threshold rules, as step neurons.

    `rule_count` candidates are fitted to the residuals in sequence, as in boosting, and those of
    largest estimated loss reduction are kept. A rule has 1 condition, or up to 3 if `allowed_codes`
    includes products. Its outgoing weight is 0, so the outputs are unchanged until training.
    """
    rng = trainer.rng
    rows, residuals = compute_residuals(graph, trainer)
    codes: list[int] = []
    output_synapses = []
    hidden_synapses = []
    for output_index in rng.integers(graph.outputs, size=rule_count):
        max_depth = int(rng.integers(1, 4)) if PRODUCT_CODE in allowed_codes else 1
        rule = _fit_rule(rows, residuals[output_index], max_depth, rng)
        if not rule:
            continue
        is_conjunction = len(rule) > 1
        first_step_node = graph.node_count + len(codes)
        product_node = first_step_node + len(rule)
        for step_node, condition in enumerate(rule, first_step_node):
            input_scale = max(rows.input_columns[condition.column_index].std(), 0.5)
            gain = condition.direction * rng.lognormal(0.0, 0.7) / input_scale
            codes.append(STEP_CODE)
            hidden_synapses.append((condition.column_index, step_node, gain))
            hidden_synapses.append((graph.inputs, step_node, -gain * condition.threshold))
            if is_conjunction:
                hidden_synapses.append((step_node, product_node, 1.0))
        if is_conjunction:
            codes.append(PRODUCT_CODE)
        rule_node = product_node if is_conjunction else first_step_node
        output_synapses.append((rule_node, graph.first_output_index + output_index, 0.0))
    if not codes:
        return graph
    insert_before = [graph.first_output_index] * len(codes)
    source, target, weights = np.transpose(output_synapses + hidden_synapses)
    extended_graph, original_indices = extend_graph(
        graph, source, target, weights, codes, insert_before
    )
    existing_mask = original_indices < graph.synapses
    candidate_mask = ~existing_mask & (original_indices < graph.synapses + len(output_synapses))
    return select_connections(
        extended_graph, existing_mask, candidate_mask, math.ceil(rule_count / 3), trainer
    )
