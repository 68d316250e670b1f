"""The progress display on standard error: a bar, the remaining time and the current front."""

import time

from rich.console import Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table

from evowire.driver.hooks import RunCallback
from evowire.evaluation.formatting import format_number
from evowire.runs.run import Run
from evowire.search.state import State, compute_size_error_front
from evowire.terminal.tables import (
    build_table,
    create_console,
    select_log_spaced_indices,
    show_columns,
    show_final_summary,
)

_TERMINAL_UPDATE_SECONDS = 0.5
_LOG_UPDATE_SECONDS = 5.0


class LiveDisplay(RunCallback):
    """Shows search progress on stderr: redrawn in place on a terminal, else as periodic lines."""

    def __init__(self) -> None:
        self.console = create_console(stderr=True)
        self.live = Live(console=self.console, auto_refresh=False, transient=True)
        self.next_update_time = 0.0

    def on_search_begin(self, run: Run, job_count: int, device: str | None) -> None:
        self.settings = run.settings
        if not run.state.generation:
            show_columns(run.dataset, self.console)
        device_text = f" ({device})" if device else ""
        jobs_text = f"{job_count} jobs" if job_count > 1 else f"{job_count} job"
        self.console.print(
            f"Evolving {run.settings.family} networks (genome: {run.settings.genome}) on the "
            f"{run.settings.engine} engine{device_text} with {jobs_text}, from generation "
            f"{run.state.generation}. Ctrl-C stops and saves.\n"
        )
        if self.console.is_terminal:
            self.live.start()
            self.live.update(
                "Starting. The first run on a machine takes some seconds to compile.", refresh=True
            )

    def on_generation_end(self, state: State) -> None:
        if time.monotonic() < self.next_update_time:
            return
        is_terminal = self.console.is_terminal
        update_interval = _TERMINAL_UPDATE_SECONDS if is_terminal else _LOG_UPDATE_SECONDS
        self.next_update_time = time.monotonic() + update_interval
        remaining_seconds = self._estimate_remaining_seconds(state)
        # The initial population takes much longer than later generations, so it gives no estimate.
        has_estimate = state.generation > 1 or not self.settings.generations
        total_text = f"/{self.settings.generations}" if self.settings.generations else ""
        status = f"generation {state.generation}{total_text}, {state.evaluations:,} networks"
        if has_estimate:
            qualifier = "at most " if self.settings.early_stop else ""
            status += f", {qualifier}{remaining_seconds:.0f} s left"
        front_scores = [candidate.scores for candidate in compute_size_error_front(state.front)]
        if not is_terminal:
            best_scores = front_scores[-1]
            self.console.print(
                f"{status}; best test_error {format_number(best_scores['test_error'])} "
                f"with {best_scores['synapses']} synapses"
            )
            return
        completed_seconds = state.seconds if has_estimate else 0.0
        progress_bar = ProgressBar(state.seconds + remaining_seconds, completed_seconds, width=24)
        status_line = Table.grid(padding=1)
        status_line.add_row(progress_bar, status)
        column_names = ["synapses", "train_error", "test_error"]
        rows = []
        for index in select_log_spaced_indices([scores["synapses"] for scores in front_scores], 8):
            rows.append([format_number(front_scores[index][name]) for name in column_names])
        self.live.update(Group(status_line, build_table(column_names, rows)), refresh=True)

    def _estimate_remaining_seconds(self, state: State) -> float:
        if not self.settings.generations:
            return max((self.settings.time or 0.0) - state.seconds, 0.0)
        timestamps = [seconds for _, _, seconds, _, _ in state.history[-20:]]
        seconds_per_generation = (timestamps[-1] - timestamps[0]) / max(len(timestamps) - 1, 1)
        return seconds_per_generation * (self.settings.generations - state.generation)

    def on_search_end(self) -> None:
        self.close()
        self.console.print("Finishing: refitting, computing holdout metrics and writing files.\n")

    def on_fold_begin(self, fold_index: int, fold_count: int) -> None:
        self.console.print(f"Cross-validating: search {fold_index + 1} of {fold_count}.")

    def on_results_saved(self, run: Run) -> None:
        self.close()
        show_final_summary(run)

    def close(self) -> None:
        if self.live.is_started:
            self.live.stop()
