"""Find emlearn's tree model and MLP with the lowest flash and instructions at a target error.

Models are selected by holdout error, and input scaling is excluded from their costs. Both choices
favour emlearn.
"""

from itertools import product
from typing import Any, NamedTuple

import emlearn
import numpy as np
from emlearn import net
from sklearn import ensemble, neural_network, tree

from experiments.chip import toolchain

# Importing emlearn makes NumPy raise on every floating-point error, so restore the defaults.
np.seterr(all="warn", under="ignore")

COMPILER_FLAGS = (
    "-w",
    "-I",
    emlearn.includedir,
    "--specs=nosys.specs",
    "-Wl,--defsym=end=0x20002000",
)
ADAPTER_TEMPLATE = """
void evowire_predict(const {c_type} *inputs, {c_type} *outputs)
{{
    outputs[0] = {call};
}}
"""
EMULATED_ROW_COUNT = 6
LINKED_CANDIDATE_COUNT = 3  # This many are linked for each of flash and instructions.
MAX_EMULATED_FLASH_BYTES = 250_000  # The emulated board has 256 kB.


class Measurement(NamedTuple):
    error: float
    flash_bytes: float
    instruction_count: float


class Candidate(NamedTuple):
    """A fitted model, with the proxies by which its flash and instructions are ranked."""

    error: float
    flash_proxy: float
    instruction_proxy: float
    model: Any
    x_holdout: np.ndarray


def compute_error(predictions, y_true, task):
    """Return the RMSE or misclassification rate. emlearn's integer trees have no probabilities."""
    if task.class_count:
        return float(np.mean(predictions != y_true))
    return float(np.mean((predictions - y_true) ** 2) ** 0.5)


def _measure_costs(c_code, call, inputs, build_directory, expected_outputs):
    """Return the flash bytes and mean instruction count of the C expression `call` in `c_code`.

    The count is NaN above `MAX_EMULATED_FLASH_BYTES`. Otherwise, assert that at least half of the
    emulated outputs for `inputs` are close to `expected_outputs`.
    """
    c_type = toolchain.C_TYPES[inputs.dtype.kind]
    source_path = build_directory / "peer.c"
    source_path.write_text(c_code + ADAPTER_TEMPLATE.format(c_type=c_type, call=call))
    flash_bytes = toolchain.measure_flash_bytes(source_path, *COMPILER_FLAGS)
    if flash_bytes > MAX_EMULATED_FLASH_BYTES:
        return flash_bytes, np.nan
    outputs, instruction_count, _ = toolchain.run_in_emulator(
        source_path, inputs[:EMULATED_ROW_COUNT], 1, *COMPILER_FLAGS
    )
    # Check the outputs, because code that returned early would appear cheap. emlearn's integer
    # regression forests only approximate scikit-learn's, whose error is reported for them.
    is_integer_regressor = c_type == "int32_t" and expected_outputs.dtype.kind == "f"
    tolerance = max(2.0, expected_outputs.std() / 2) if is_integer_regressor else 0.01
    is_close = np.isclose(outputs[:, 0], expected_outputs, atol=tolerance)
    assert is_close.mean() >= 0.5, (outputs, expected_outputs)
    return flash_bytes, instruction_count


def _filter_by_error(candidates, target_error):
    """Return the `candidates` that reach `target_error`, or else only the most accurate one."""
    accurate_candidates = [candidate for candidate in candidates if candidate.error <= target_error]
    return accurate_candidates or [min(candidates, key=lambda candidate: candidate.error)]


def _fit_tree_candidates(task, y_true):
    class_suffix = "Classifier" if task.class_count else "Regressor"
    input_minimums = task.x.min(axis=0)
    input_ranges = np.ptp(task.x, axis=0) + 1e-12

    def quantize_inputs(x, max_integer):
        return ((x - input_minimums) / input_ranges * max_integer).round().astype(np.int32)

    candidates = []
    for max_integer, leaf_count in product((255, 32_767), (4, 8, 16, 32, 64, 128, 256, 1024)):
        x = quantize_inputs(task.x, max_integer)
        x_holdout = quantize_inputs(task.x_holdout, max_integer)
        tree_options = {"max_leaf_nodes": leaf_count, "random_state": 0}
        models = [getattr(tree, f"DecisionTree{class_suffix}")(**tree_options)]
        for class_prefix, tree_count in product(("RandomForest", "ExtraTrees"), (3, 5, 10, 25)):
            model_class = getattr(ensemble, class_prefix + class_suffix)
            models.append(model_class(tree_count, max_features=0.7, **tree_options))
        for model in models:
            model.fit(x, task.y)
            estimators = getattr(model, "estimators_", [model])
            node_counts = [estimator.tree_.node_count for estimator in estimators]
            total_depth = sum(np.log2(node_count) + 8 for node_count in node_counts)
            error = compute_error(model.predict(x_holdout), y_true, task)
            candidates.append(Candidate(error, sum(node_counts), total_depth, model, x_holdout))
    return candidates


def measure_trees(task, y_true, target_error, build_directory):
    """Return the `Measurement` of tree models that reach `target_error`, or of the most accurate.

    Flash and instructions are minimized separately, so they may be from different models. The error
    is that of the model with the fewest nodes.
    """
    candidates = _filter_by_error(_fit_tree_candidates(task, y_true), target_error)
    by_flash = sorted(candidates, key=lambda candidate: candidate.flash_proxy)
    by_instructions = sorted(candidates, key=lambda candidate: candidate.instruction_proxy)
    call = f"peer_predict(inputs, {task.x.shape[1]})"
    costs = []
    for candidate in by_flash[:LINKED_CANDIDATE_COUNT] + by_instructions[:LINKED_CANDIDATE_COUNT]:
        model = candidate.model
        c_code = emlearn.convert(model, method="inline", dtype="int32_t").save(name="peer")
        inputs = np.ascontiguousarray(candidate.x_holdout)
        expected_outputs = model.predict(inputs[:EMULATED_ROW_COUNT])
        costs.append(_measure_costs(c_code, call, inputs, build_directory, expected_outputs))
    return Measurement(by_flash[0].error, *np.fmin.reduce(costs))


def _fit_mlp_candidates(task, y_true, target_error):
    model_class = neural_network.MLPClassifier if task.class_count else neural_network.MLPRegressor
    candidates = []
    for (x, x_holdout), widths, activation in product(
        task.input_variants, ([2], [4], [8], [16], [8, 8], [16, 16]), ("relu", "tanh")
    ):
        first_layer_size = widths[0] * x.shape[1]
        if any(
            candidate.error <= target_error and candidate.flash_proxy < first_layer_size
            for candidate in candidates
        ):
            continue
        model = model_class(
            hidden_layer_sizes=widths,
            activation=activation,
            solver="lbfgs",
            alpha=0.03,
            max_iter=400,
            random_state=0,
        )
        predictions = model.fit(x, task.scaled_y).predict(x_holdout)
        if not task.class_count:
            predictions = task.decode_outputs(predictions)
        weight_count = sum(matrix.size for matrix in model.coefs_)
        error = compute_error(predictions, y_true, task)
        candidates.append(Candidate(error, weight_count, weight_count, model, x_holdout))
    return candidates


def measure_mlp(task, y_true, target_error, build_directory):
    """Return the `Measurement` of the smallest MLPs within `target_error`, or the most accurate.

    They use floats, because emlearn's fixed-point layer is an empty stub.
    """
    candidates = _filter_by_error(_fit_mlp_candidates(task, y_true, target_error), target_error)
    candidates.sort(key=lambda candidate: candidate.flash_proxy)
    function_name = "peer_predict" if task.class_count else "peer_regress1"
    costs = []
    for candidate in candidates[:LINKED_CANDIDATE_COUNT]:
        model = candidate.model
        activations = [model.activation] * (len(model.coefs_) - 1) + ["identity"]
        biases = list(model.intercepts_)
        if task.class_count == 2:
            # emlearn thresholds the output at 0.5, so this shift makes the sigmoid unnecessary.
            biases[-1] = biases[-1] + 0.5
        c_code = net.c_generate_net_loadable(activations, model.coefs_, biases, prefix="peer")
        call = f"{function_name}(inputs, {candidate.x_holdout.shape[1]})"
        inputs = candidate.x_holdout.astype(np.float32, order="C")
        expected_outputs = model.predict(candidate.x_holdout[:EMULATED_ROW_COUNT])
        costs.append(_measure_costs(c_code, call, inputs, build_directory, expected_outputs))
    return Measurement(candidates[0].error, *np.fmin.reduce(costs))
