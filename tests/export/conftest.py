from dataclasses import replace

import numpy as np
import pytest

import evowire
from tests.helpers import make_graph_with_all_activations, make_mixed_table, run_small_search


@pytest.fixture(scope="session")
def models_by_case(regression_run, multiclass_run):
    table = make_mixed_table()
    binary_model = run_small_search(table.assign(price=table["price"] > 7)).pick()
    two_target_model = run_small_search(
        table.assign(cost=np.exp(table["price"] / 3)), target=["price", "cost"], log="cost"
    ).pick()

    def replace_network(model):
        return replace(
            model, network=make_graph_with_all_activations(*model.schema.network_shape, seed=1)
        )

    linear_graph = evowire.random_network(regression_run.schema.network_shape[0], 0, probability=1)
    return {
        "evolved": regression_run.pick(),
        "layers": multiclass_run.pick(max_synapses=150),
        "binary": replace_network(binary_model),
        "two targets": replace_network(two_target_model),
        "constant": replace(
            regression_run.pick(),
            network=evowire.wire(linear_graph, remove=range(linear_graph.inputs)),
        ),
    }
