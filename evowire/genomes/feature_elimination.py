"""Linear networks on ever fewer window features, by recursive feature elimination.

They never see the test rows. With few test people, they generalize better than the networks that
thousands of selections have fitted to those people (Guyon et al. 2002 introduced the method).
"""

from collections.abc import Iterator

import numpy as np

from evowire.data.rows import Rows
from evowire.network.graph import Graph
from evowire.network.graph_editing import filter_synapses
from evowire.training.linear import fit_ridge_network

_MAX_FEATURES = 48  # More would take over 100,000 instructions in integer C.
_MIN_FEATURES = 6  # Evolution finds better networks of fewer features.
_KEEP_FRACTION = 0.8  # of the features, in each step
_MAX_ROWS = 8192


def iter_linear_networks(rows: Rows, max_synapses: int) -> Iterator[Graph]:
    """Yield networks fitted on `rows`, by decreasing size, within `max_synapses` synapses."""
    rows = rows.select_rows(slice(_MAX_ROWS))
    graph = fit_ridge_network(rows)
    while (feature_count := int(_KEEP_FRACTION * len(graph.used_inputs))) >= _MIN_FEATURES:
        squared_norms = np.bincount(graph.source, graph.weights**2)[: graph.inputs]
        kept_inputs = np.argsort(-squared_norms, kind="stable")[:feature_count]
        graph = filter_synapses(graph, graph.bias_mask | np.isin(graph.source, kept_inputs))
        graph = fit_ridge_network(rows, graph)
        if feature_count <= _MAX_FEATURES and graph.synapses <= max_synapses:
            yield graph
