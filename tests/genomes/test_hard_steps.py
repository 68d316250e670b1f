import numpy as np

import evowire
from evowire.data.rows import Rows
from evowire.genomes.hard_steps import harden_steps, has_hard_steps, soften_steps
from evowire.genomes.threshold_rules import STEP_CODE
from evowire.losses import SQUARED_LOSS
from tests.helpers import make_trainer


def test_hardened_step_is_a_comparison_and_softens_again():
    x = np.random.default_rng(0).uniform(-1, 1, (400, 1)).astype(np.float32)
    rows = Rows(x, np.sign(x - 0.2), np.ones(len(x), np.float32), SQUARED_LOSS)
    trainer = make_trainer(rows)
    graph = evowire.random_network(1, 1, probability=1, seed=0)
    graph.activations[0] = STEP_CODE
    is_skip = (graph.source == 0) & (graph.target == graph.first_output_index)
    graph = evowire.wire(graph, remove=np.flatnonzero(is_skip))
    graph = trainer.fit(graph.replace_weights(np.where(graph.bias_mask, 0, 0.5)), 1.0)
    hard_graph = harden_steps(graph, trainer)
    assert has_hard_steps(hard_graph) and not has_hard_steps(graph)
    predictions = hard_graph.predict(x)
    assert len(np.unique(predictions.round(4))) == 2
    assert np.mean(np.sign(predictions) == rows.y) > 0.98
    soft_graph = soften_steps(hard_graph)
    assert not has_hard_steps(soft_graph)
    np.testing.assert_array_equal(np.sign(soft_graph.predict(x)), np.sign(predictions))
