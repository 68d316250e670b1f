"""TensorBoard logs: scalars for each generation, and the recommended network's graph."""

from evowire.driver.hooks import RunCallback
from evowire.errors import import_optional_module
from evowire.network.backend import load_keras
from evowire.runs.run import Run
from evowire.search.objectives import INTERNAL_SCORE_NAMES
from evowire.search.state import HISTORY_COLUMNS, State


class TensorBoardLogger(RunCallback):
    def __init__(self, log_directory: str) -> None:
        self.log_directory = log_directory
        summary_module = import_optional_module("tensorboard.summary", "tensorboard")
        self.writer = summary_module.Writer(log_directory)

    def on_generation_end(self, state: State) -> None:
        scalars = dict(zip(HISTORY_COLUMNS, state.history[-1], strict=True))
        del scalars["generation"]
        scalars["front_size"] = len(state.front)
        for name in state.front[0].scores.keys() - set(INTERNAL_SCORE_NAMES):
            scalars[f"best/{name}"] = min(candidate.scores[name] for candidate in state.front)
        for name, value in scalars.items():
            self.writer.add_scalar(name, value, state.generation)

    def close(self) -> None:
        self.writer.close()

    def on_run_end(self, run: Run) -> None:
        load_keras()
        import tensorflow as tf

        model = run.pick().to_keras()
        concrete_function = tf.function(model).get_concrete_function(
            tf.TensorSpec(model.input_shape)
        )
        writer = tf.summary.create_file_writer(self.log_directory)
        with writer.as_default():
            tf.summary.graph(concrete_function.graph)
        writer.close()
