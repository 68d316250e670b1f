"""Execution of a search: worker pools, checkpoints, termination and interrupts."""

import signal
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial

import numpy as np

from evowire.data.folds import iter_fold_datasets
from evowire.driver.distiller import Distiller
from evowire.driver.law_finder import LawFinder, is_law_search_due, refit_law
from evowire.driver.outputs import write_history, write_outputs
from evowire.driver.plan import Plan, count_search_folds, create_initial_state
from evowire.evaluation.anomalies import evaluate_anomaly_baselines
from evowire.evaluation.baselines import evaluate_baselines
from evowire.evaluation.cross_validation import FoldErrors, evaluate_fold, merge_folds
from evowire.evaluation.results import compute_results
from evowire.genomes.feature_elimination import iter_linear_networks
from evowire.integer.calibration import CalibrationSet
from evowire.laws.network import LawNetwork
from evowire.network.backend import check_backend, limit_threads
from evowire.network.base import Network
from evowire.parallel.fork_pool import open_fork_pool
from evowire.parallel.thread_pool import ParallelMap
from evowire.runs.run import Run
from evowire.search.loop import EvaluationFailure, Offspring, OffspringSpec, iter_generations
from evowire.search.objectives import OBJECTIVES, complete_scores
from evowire.search.offspring import OffspringEvaluator
from evowire.search.progress import should_stop_early
from evowire.search.scorer import Scorer
from evowire.search.state import State
from evowire.storage.run_directory import RunDirectory
from evowire.storage.run_state import RunState
from evowire.training.distillation import Distillation

_CHECKPOINT_INTERVAL_SECONDS = 2.0  # A killed process loses at most this much search time.
_MAX_CHECKPOINT_TIME_FRACTION = 0.02  # On a slow disk, this lengthens the interval.
_ELIMINATION_GENERATION = 1  # A signal's linear networks join the generation after this one.
_MAX_REFIT_ROWS = 262_144  # More rows do not improve a small network.


class SearchInterrupted(KeyboardInterrupt):
    """SIGINT or SIGTERM stopped the search. `run` contains the completed generations."""

    def __init__(self, run: Run, signal_number: int) -> None:
        super().__init__()
        self.run = run
        self.signal_number = signal_number


def _evaluate_before_deadline(
    evaluator: OffspringEvaluator, task: tuple[OffspringSpec, float]
) -> Offspring | EvaluationFailure | None:
    """Return `evaluator(spec)` for `task` = (spec, deadline), or None after the deadline.

    The deadline is in Unix time. It does not apply to the first candidate of a run.
    """
    spec, deadline = task
    # The first candidate of a run is always evaluated, so that every run has a network.
    is_first_candidate = not spec.parents and spec.offspring_index == 0
    if time.time() > deadline and not is_first_candidate:
        return None
    return evaluator(spec)


class Execution:
    """One execution of a new or resumed run, until it finishes or is interrupted."""

    def __init__(self, plan: Plan, run_state: RunState, run_directory: RunDirectory | None) -> None:
        self.plan = plan
        self.run_state = run_state
        self.run_directory = run_directory
        hooks = plan.hooks
        self.concurrency = (
            sum(hooks.dask_client.nthreads().values()) if hooks.dask_client else plan.job_count
        )
        self.distiller = Distiller(plan, run_state.settings)
        self.signal_number = 0
        self.save_count = 0
        self.next_save_time = 0.0
        self.run_callbacks = list(hooks.run_callbacks)
        if run_state.settings.tensorboard and run_directory:
            from evowire.driver.tensorboard import TensorBoardLogger

            self.run_callbacks.append(TensorBoardLogger(str(run_directory.path / "tensorboard")))

    @np.errstate(all="ignore")  # Some libraries, such as emlearn, make NumPy raise on underflow.
    def run_search(self) -> Run:
        """Run the search, write the outputs and return the run.

        On SIGINT or SIGTERM, save a checkpoint and raise SearchInterrupted.
        """
        engine = self.plan.engine
        if engine.uses_keras:
            check_backend()  # Fail once here instead of in every worker.
            limit_threads(self.plan.job_count)
        try:
            with self._handle_stop_signals():
                self._save_checkpoint()
                for run_callback in self.run_callbacks:
                    run_callback.on_search_begin(
                        self._build_run(), self.concurrency, engine.device_name
                    )
                with engine.open_worker_pool(self.plan.hooks.dask_client) as parallel_map:
                    self._search_and_compute_results(parallel_map)
                self._save_checkpoint()
                return self._finish_run()
        except (KeyboardInterrupt, MemoryError) as error:
            self._save_checkpoint()
            if self.run_directory and self.run_state.search_state.front:
                write_outputs(self._build_run(), self.run_directory.path)
            if isinstance(error, MemoryError):
                raise
            raise SearchInterrupted(
                self._build_run(), self.signal_number or signal.SIGINT
            ) from None
        finally:
            for run_callback in self.run_callbacks:
                run_callback.close()

    def _search_and_compute_results(self, parallel_map: ParallelMap) -> None:
        """Run the remaining generations, refit the front and store the results in `run_state`."""
        plan = self.plan
        settings = self.run_state.settings
        if self.run_state.results and self._is_budget_exhausted():
            return
        refitted_networks = self._search_and_refit(parallel_map)
        state = self.run_state.search_state
        with open_fork_pool(plan.job_count if plan.engine.releases_gil else 1) as local_map:
            results = compute_results(state, settings, plan.dataset, refitted_networks, local_map)
        if settings.false_positive_rate:
            baseline_metrics = evaluate_anomaly_baselines(
                plan.dataset, settings.false_positive_rate
            )
        else:
            boosting_model = self.distiller.refitted_boosting
            baseline_metrics = evaluate_baselines(
                plan.dataset, settings.refit, boosting_model, plan.job_count
            )
        results = replace(
            results,
            baseline_metrics=baseline_metrics,
            fold_errors=self._cross_validate(parallel_map),
        )
        self.run_state = replace(self.run_state, results=results)

    def _search_and_refit(self, parallel_map: ParallelMap) -> list[Network] | None:
        """Run the remaining generations. Return the refitted front, or None without `refit`."""
        dataset = self.plan.dataset
        settings = self.run_state.settings
        scorer = self._build_scorer()
        self._complete_loaded_scores(scorer)
        if not self._is_budget_exhausted():
            self._run_generations(scorer, parallel_map)
        for run_callback in self.run_callbacks:
            run_callback.on_search_end()
        if not settings.refit:
            return None
        # Copies are refitted on the train and test rows, and never return to the search.
        state = self.run_state.search_state
        refit_rows = dataset.sample_rows(dataset.get_seen_indices(), _MAX_REFIT_ROWS)
        distillation = self.distiller.build_refit_distillation(refit_rows, state)
        evaluator = self._build_evaluator(distillation, scorer)
        refit_candidate = partial(evaluator.refit_candidate, settings.seed)
        trainable_candidates = [member for member in state.front if not member.is_law]
        networks = iter(parallel_map(refit_candidate, trainable_candidates))
        return [
            refit_law(network, dataset) if isinstance(network, LawNetwork) else next(networks)
            for network in (member.network for member in state.front)
        ]

    def _cross_validate(self, parallel_map: ParallelMap) -> FoldErrors:
        """Repeat the whole search without each fold, and return the errors on those folds."""
        settings = self.run_state.settings
        fold_count = count_search_folds(settings)
        if not fold_count:
            return {}
        if not self._is_budget_exhausted():  # The user's callback stopped the search.
            budget = {"generations": self.run_state.search_state.generation, "time": None}
            settings = settings.model_copy(update=budget)
        hooks = replace(self.plan.hooks, callback=None, run_callbacks=())
        errors_by_fold = []
        datasets = iter_fold_datasets(self.plan.dataset, fold_count, settings.split_seed)
        for fold_index, dataset in enumerate(datasets):
            for run_callback in self.run_callbacks:
                run_callback.on_fold_begin(fold_index, fold_count)
            run_state = RunState(settings, create_initial_state(settings, dataset))
            execution = Execution(replace(self.plan, dataset=dataset, hooks=hooks), run_state, None)
            networks = execution._search_and_refit(parallel_map)
            state = execution.run_state.search_state
            errors_by_fold.append(evaluate_fold(state, settings, dataset, networks))
        return merge_folds(errors_by_fold)

    def _complete_loaded_scores(self, scorer: Scorer) -> None:
        state = self.run_state.search_state
        for candidate in (*state.population, *state.front):
            context = scorer.build_objective_context(candidate.network)
            candidate.scores.update(complete_scores(candidate.scores, context))

    def _build_evaluator(self, distillation: Distillation, scorer: Scorer) -> OffspringEvaluator:
        plan = self.plan
        settings = self.run_state.settings
        return OffspringEvaluator(
            plan.search_space,
            distillation,
            scorer,
            settings.objectives,
            is_random_search=settings.strategy == "random",
            inherits_weights=settings.inherit,
            user_mutations=plan.hooks.mutations,
            initial_networks=self.run_state.initial_networks,
            pins_initial_networks=self._is_elimination_due(self.run_state.search_state),
        )

    def _build_scorer(self) -> Scorer:
        plan = self.plan
        dataset = plan.dataset
        objective_names = self.run_state.settings.objectives
        train_rows = dataset.train_rows
        if max_scored_rows := plan.search_space.trainer_class.max_scored_rows:
            train_rows = train_rows.select_rows(slice(max_scored_rows))
        calibration_set = None
        if any(OBJECTIVES[name].is_expensive for name in objective_names if name in OBJECTIVES):
            calibration_set = CalibrationSet.from_dataset(dataset.schema, dataset)
        return Scorer(
            plan.engine,
            dataset.schema,
            train_rows,
            dataset.test_rows,
            calibration_set,
            objective_names,
            plan.hooks.objectives,
        )

    def _is_budget_exhausted(self) -> bool:
        settings = self.run_state.settings
        state = self.run_state.search_state
        if settings.generations:
            return state.generation >= settings.generations or should_stop_early(state, settings)
        return bool(state.front) and state.seconds >= (settings.time or 0.0)

    def _run_generations(self, scorer: Scorer, parallel_map: ParallelMap) -> None:
        """Run generations until the budget is exhausted, and add other networks when due."""
        is_finished = False
        while not is_finished:
            start_time = time.perf_counter()
            state = self.run_state.search_state
            networks = self.run_state.initial_networks
            if self.distiller.is_comparison_due(state):
                state, networks = self.distiller.compare_with_teacher(state)
            elif self._is_law_search_due(state) and not networks:
                finder = LawFinder(self.plan.dataset, self.run_state.settings, state)
                law_network = finder.find_network(self.plan.job_count)
                networks = (law_network,) if law_network else ()
            elif self._is_elimination_due(state):
                networks = self._eliminate_features()
            state = replace(state, seconds=state.seconds + time.perf_counter() - start_time)
            self.run_state = replace(self.run_state, search_state=state, initial_networks=networks)
            evaluator = self._build_evaluator(self.distiller.get_search_distillation(state), scorer)
            is_finished = self._run_with_evaluator(evaluator, parallel_map)
        self._save_checkpoint()

    def _is_law_search_due(self, state: State) -> bool:
        return is_law_search_due(state, self.run_state.settings, self.plan.dataset)

    def _is_elimination_due(self, state: State) -> bool:
        settings, schema = self.run_state.settings, self.plan.dataset.schema
        return (
            state.generation == _ELIMINATION_GENERATION
            and schema.has_pooled_features
            and not (schema.loss.is_surrogate or schema.anomaly)
            and (settings.genome, settings.strategy) == ("synapses", "nsga2")
        )

    def _eliminate_features(self) -> tuple[Network, ...]:
        settings = self.run_state.settings
        networks = iter_linear_networks(self.plan.dataset.train_rows, settings.max_synapses or 0)
        return tuple(networks)[: settings.population]

    def _run_with_evaluator(self, evaluator: OffspringEvaluator, parallel_map: ParallelMap) -> bool:
        """Run generations with `evaluator`. Return True at the end of the search.

        Return False when the next generation needs another evaluator: after one with initial
        networks, and before feature elimination, the search for a law or the comparison with the
        teacher.
        """
        settings = self.run_state.settings
        state = self.run_state.search_state
        assert settings.population
        remaining_seconds = (settings.time or float("inf")) - state.seconds
        evaluate_task = partial(_evaluate_before_deadline, evaluator)
        concurrent_count = min(self.concurrency, settings.population)
        if self.plan.engine.batches_networks:
            concurrent_count = settings.population

        def evaluate_generation(
            specs: Sequence[OffspringSpec], deadline: float
        ) -> list[Offspring | EvaluationFailure | None]:
            # An evaluation is not started if more than half of it would run after the deadline.
            current_state = self.run_state.search_state
            mean_seconds = (
                current_state.seconds * concurrent_count / max(current_state.evaluations, 1)
            )
            start_deadline = deadline - mean_seconds / 2
            return parallel_map(evaluate_task, [(spec, start_deadline) for spec in specs])

        user_callback = self.plan.hooks.callback
        for next_state in iter_generations(
            state,
            evaluate_generation,
            settings.objectives,
            settings.population,
            settings.seed,
            remaining_seconds,
        ):
            self.run_state = replace(
                self.run_state, search_state=next_state, initial_networks=(), results=None
            )
            if self.signal_number:  # A library caught and suppressed the KeyboardInterrupt.
                raise KeyboardInterrupt
            if time.monotonic() > self.next_save_time:
                self._save_checkpoint()
            for run_callback in self.run_callbacks:
                run_callback.on_generation_end(next_state)
            if (user_callback and user_callback(next_state) is True) or self._is_budget_exhausted():
                return True
            is_search_due = self._is_law_search_due(next_state) or self._is_elimination_due(
                next_state
            )
            if (
                evaluator.initial_networks
                or is_search_due
                or self.distiller.is_comparison_due(next_state)
            ):
                return False
        # The deadline passed within a generation, so the whole time budget counts as used.
        final_state = self.run_state.search_state
        elapsed_seconds = max(settings.time or 0.0, final_state.seconds)
        final_state = replace(final_state, seconds=elapsed_seconds)
        self.run_state = replace(self.run_state, search_state=final_state)
        return True

    def _save_checkpoint(self) -> None:
        if self.run_directory:
            start_time = time.monotonic()
            self.run_directory.save_run_state(self.run_state, keep_previous=not self.save_count)
            write_history(self.run_state.search_state, self.run_directory.path)
            self.save_count += 1
            end_time = time.monotonic()
            self.next_save_time = end_time + max(
                _CHECKPOINT_INTERVAL_SECONDS,
                (end_time - start_time) / _MAX_CHECKPOINT_TIME_FRACTION,
            )

    def _build_run(self) -> Run:
        dataset = self.plan.dataset
        path = self.run_directory.path if self.run_directory else None
        return Run(self.run_state, dataset.schema, dataset.source_name, path, dataset)

    def _finish_run(self) -> Run:
        run = self._build_run()
        for run_callback in self.run_callbacks:
            run_callback.on_results_saved(run)
        if self.run_directory:
            write_outputs(run, self.run_directory.path, include_model=True)
        for run_callback in self.run_callbacks:
            run_callback.on_run_end(run)
        return run

    @contextmanager
    def _handle_stop_signals(self) -> Iterator[None]:
        """Raise KeyboardInterrupt and set `signal_number` on SIGINT or SIGTERM within the block.

        The handlers are installed only on the main thread, and only if there is a `run_directory`.
        Search states are immutable, so an interrupt is safe at any point.
        """

        def handle_signal(signal_number: int, frame: object) -> None:
            self.signal_number = signal_number
            raise KeyboardInterrupt

        with ExitStack() as exit_stack:
            if self.run_directory and threading.current_thread() is threading.main_thread():
                for signal_number in (signal.SIGINT, signal.SIGTERM):
                    previous_handler = signal.signal(signal_number, handle_signal) or signal.SIG_DFL
                    exit_stack.callback(signal.signal, signal_number, previous_handler)
            try:
                yield
            except Exception as error:
                if self.signal_number:  # Numba wraps an interrupt in a SystemError, for example.
                    raise KeyboardInterrupt from error
                raise
