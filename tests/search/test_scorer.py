import numpy as np

import evowire
from evowire.network.neurons import ACTIVATION_CODES
from evowire.search.scorer import Scorer
from evowire.training.compiled.engine import CompiledEngine
from tests.helpers import make_numeric_table, run_small_search


def test_verification_rejects_rounding_dependence_and_overflow():
    dataset = run_small_search(make_numeric_table(), generations=1).dataset
    scorer = Scorer(CompiledEngine(), dataset.schema, dataset.train_rows, dataset.test_rows)

    def make_two_neuron_graph(activation, first_weight, second_weight):
        """Return first_weight·f(a) + second_weight·f(1.0000001·a), where f is `activation`."""
        arrays = (
            np.uint8([ACTIVATION_CODES[activation]] * 2 + [0]),
            np.int32([0, 0, 4, 5]),
            np.int32([4, 5, 6, 6]),
        )
        return evowire.Graph(3, 1, *arrays, np.float32([1, 1.0000001, first_weight, second_weight]))

    def get_failure_reason(network):
        return getattr(scorer.verify_scores(network, {}), "reason", None)

    assert get_failure_reason(make_two_neuron_graph("tanh", 0.5, 0.5)) is None
    assert "exact arithmetic" in get_failure_reason(make_two_neuron_graph("tanh", 1e7, -1e7))
    assert "overflow" in get_failure_reason(
        make_two_neuron_graph("exponential", 1, 1).replace_weights([9, 1, 1e-9, 1])
    )
