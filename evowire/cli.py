"""The command line. Each command imports its dependencies lazily, to keep start-up fast."""

import io
import logging
import re
import sys
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import click

from evowire import __version__
from evowire.errors import EvoWireError, EvoWireWarning, InputError
from evowire.export import FIXED_POINT_FORMATS, FORMATS
from evowire.settings import Settings

Command = Callable[..., Any]
DEFAULT_RUNS_DIRECTORY = Path("results/runs")
FILE_OPTIONS = ("header", "separator", "skip_rows", "sheet", "decimal", "dates")


def add_setting_options(*setting_names: str) -> Callable[[Command], Command]:
    """Return a decorator that adds an option for each of `setting_names`.

    The values remain strings, which `Settings` parses and validates.
    """

    def add_options(command: Command) -> Command:
        for setting_name in reversed(setting_names):
            command = _build_setting_option(setting_name)(command)
        return command

    return add_options


def _build_setting_option(setting_name: str) -> Callable[[Command], Command]:
    field = Settings.model_fields[setting_name]
    option_name = setting_name.replace("_", "-")
    annotations = (field.annotation, *get_args(field.annotation))
    choices: list[str] = []
    for annotation in annotations:
        if get_origin(annotation) is Literal:
            choices.extend(get_args(annotation))
    help_text = str(field.description)
    if default_text := _format_default(field.default):
        help_text += f" Default: {default_text}."
    return click.option(
        f"--{option_name}/--no-{option_name}" if bool in annotations else f"--{option_name}",
        default=None,
        multiple=field.default == (),
        metavar=field.title or "|".join(choices),
        help=help_text,
    )


def _format_default(default: Any) -> str:
    """Return `default` as --help shows it, or "" if it is None or empty."""
    if isinstance(default, bool):
        return "on" if default else "off"
    if isinstance(default, tuple):
        return ",".join(default)
    return "" if default is None else str(default)


def _parse_error_bounds(text: str) -> float | dict[str, float]:
    """Parse `text` as one bound, such as "0.1", or one for each target, such as "a=0.1,b=2"."""
    pairs = re.findall(r"(.+?)=([^=,]+)(?:,|$)", text)
    return {name.strip(): float(bound) for name, bound in pairs} if pairs else float(text)


def add_pick_options(command: Command) -> Command:
    """Add the options of `Run.pick` to `command`. --help lists them in reverse order."""
    for option_name, value_type, metavar, help_text in (
        ("--positive", str, "CLASS", "Positive class of a binary task. Default: the run's."),
        ("--precision", float, "0.9", "Set the threshold for this positive-class precision."),
        ("--recall", float, "0.9", "Set the threshold for this positive-class recall."),
        (
            "--tolerance",
            float,
            "FRACTION",
            "Pick the smallest network whose error exceeds the best by at most this fraction of "
            "it, or by a tenth of this fraction of a constant prediction's error. "
            "0 picks the lowest test_error.",
        ),
        ("--max-code", int, "N", "Pick the best autoencoder with a code size of at most N."),
        (
            "--max-instructions",
            int,
            "N",
            "Pick the best network with at most N instructions in integer C.",
        ),
        (
            "--max-flash",
            int,
            "BYTES",
            "Pick the best network with at most BYTES of flash in integer C.",
        ),
        (
            "--max-ram",
            int,
            "BYTES",
            "Pick the best network with at most BYTES of state and stack in integer C.",
        ),
        ("--max-macs", int, "N", "Pick the best network with at most N multiply-adds."),
        (
            "--max-error",
            _parse_error_bounds,
            "E|A=E,B=E",
            "Pick the smallest network with a test_error of at most E, overall or for each target.",
        ),
        ("--max-synapses", int, "N", "Pick the best network with at most N synapses."),
        ("--id", int, "ID", "Pick the network with this id. Default: the recommended network."),
    ):
        command = click.option(option_name, type=value_type, metavar=metavar, help=help_text)(
            command
        )
    return command


run_directory_argument = click.argument("run_directory", metavar="DIR", type=Path)


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(__version__)
def command_group() -> None:
    """Find the smallest neural network for each level of error."""


@command_group.command("run")
@click.argument("data")
@click.option(
    "--out",
    type=Path,
    metavar="DIR",
    help=f"Run directory. Default: a new directory in {DEFAULT_RUNS_DIRECTORY}.",
)
@click.option(
    "--config", type=Path, metavar="FILE.toml", help="Settings file. Options override it."
)
@add_setting_options(*(name for name, field in Settings.model_fields.items() if field.description))
def run_search(data: str, out: Path | None, config: Path | None, **options: Any) -> None:
    """Evolve networks for DATA.

    DATA is a table, an .npz file, a directory of images or of graphs, or one of the problems
    sum-of-squares, friedman and waveform.
    """
    from evowire.api import evolve

    settings = {name: value for name, value in options.items() if value != ()}
    evolve(data, out=out or _choose_run_directory(data), config=config, verbose=True, **settings)


def _choose_run_directory(data: str) -> Path:
    """Return an unused path in DEFAULT_RUNS_DIRECTORY, named after `data` and the current time."""
    from evowire.storage.run_directory import find_unused_directory

    stem = re.sub(r"[^\w-]+", "-", Path(data).stem)[:40] + time.strftime("-%Y%m%d-%H%M%S")
    return find_unused_directory(DEFAULT_RUNS_DIRECTORY / stem)


@command_group.command("resume")
@run_directory_argument
@add_setting_options("generations", "time", "jobs", "dask")
def resume_run(run_directory: Path, **overrides: Any) -> None:
    """Resume the run in DIR.

    --generations is the total to reach, and --time is additional search time.
    """
    from evowire.api import resume

    resume(run_directory, verbose=True, **overrides)


@command_group.command("retrain")
@run_directory_argument
@click.argument("data", type=Path)
@add_pick_options
@click.option("--out", type=Path, metavar="NEW", required=True, help="The new run directory.")
def retrain_model(run_directory: Path, data: Path, out: Path, **pick_options: Any) -> None:
    """Fit new weights for a network of DIR to DATA.

    The wiring, the columns and the integer units stay the same. A dozen rows can suffice.
    """
    from evowire.api import retrain
    from evowire.terminal.tables import show_retrained_network

    show_retrained_network(retrain(run_directory, data, out, **pick_options))


@command_group.command("show")
@run_directory_argument
@add_pick_options
def show_run(run_directory: Path, **pick_options: Any) -> None:
    """Print the front, or the details of the picked network."""
    from evowire.runs.run import load
    from evowire.terminal.tables import show_front, show_network

    run = load(run_directory)
    if any(value is not None for value in pick_options.values()):
        show_network(run, run.pick(**pick_options))
    else:
        show_front(run)


@command_group.command("plot")
@click.argument("run_directories", metavar="DIR...", type=Path, nargs=-1, required=True)
@add_pick_options
def plot_runs(run_directories: tuple[Path, ...], **pick_options: Any) -> None:
    """Plot the front, the search and the picked network.

    The plots are written to DIR. With several directories, their fronts are written to
    comparison.png and comparison.csv in the first. Runs that differ only in seed give a median.
    """
    from evowire.runs.run import load

    if len(run_directories) == 1:
        click.echo("\n".join(map(str, load(run_directories[0]).plot(**pick_options))))
        return
    if any(value is not None for value in pick_options.values()):
        raise InputError(
            "A comparison accepts no pick options: it marks each run's recommended network."
        )
    _write_comparison(run_directories)


def _write_comparison(run_directories: tuple[Path, ...]) -> None:
    from evowire.plots.style import open_figure_file
    from evowire.runs.comparison import compare, tabulate_fronts
    from evowire.runs.csv_file import write_csv
    from evowire.runs.run import load
    from evowire.terminal.tables import show_median_fronts

    runs = list(map(load, run_directories))
    table = tabulate_fronts(runs)
    paths = [run_directories[0] / f"comparison.{suffix}" for suffix in ("csv", "png")]
    write_csv(table, paths[0])
    with open_figure_file(paths[1]) as ax:
        compare(runs, ax)
    if table["runs"].max() > 1:
        show_median_fronts(table)
    click.echo("\n".join(map(str, paths)))


@command_group.command("report")
@run_directory_argument
def write_report(run_directory: Path) -> None:
    """Write DIR/report.html, which works offline."""
    from evowire.runs.run import load

    run = load(run_directory)
    click.echo(f"Evaluating {len(run.models)} networks for the report.", err=True)
    click.echo(run.report())


@command_group.command("predict")
@run_directory_argument
@click.argument("data", type=Path)
@add_pick_options
@click.option(
    "--interval", type=float, metavar="0.9", help="Add prediction intervals with this coverage."
)
@click.option("--out", type=Path, metavar="FILE.csv", help="Output file. Default: stdout.")
@add_setting_options(*FILE_OPTIONS)
def write_predictions(
    run_directory: Path, data: Path, interval: float | None, out: Path | None, **pick_options: Any
) -> None:
    """Write a prediction for each row of DATA, as CSV."""
    from evowire.runs.csv_file import write_csv
    from evowire.runs.run import load
    from evowire.settings import parse_settings
    from evowire.storage.run_directory import check_replaceable

    file_options = {name: pick_options.pop(name) for name in FILE_OPTIONS}
    file_settings = parse_settings(file_options)
    file_options = {
        name: getattr(file_settings, name)
        for name in file_options
        if file_options[name] is not None
    }
    if out and out.exists() and data.exists() and out.samefile(data):
        raise InputError(f"--out would overwrite {data}. Choose another file.")
    run = load(run_directory)
    if out:
        check_replaceable(out, run.source_name)
    write_csv(run.predict_table(data, interval, file_options, **pick_options), out)


@command_group.command("export")
@run_directory_argument
@add_pick_options
@click.option("--format", "format_name", type=click.Choice(list(FORMATS)), required=True)
@click.option(
    "--out", type=Path, metavar="PATH", required=True, help="The file or library to write."
)
@click.option("--prefix", default="evowire", help="Prefix of C identifiers. Default: evowire.")
@click.option("--encoder", is_flag=True, help="Export only the encoder of an autoencoder.")
def export_model(
    run_directory: Path,
    format_name: str,
    out: Path,
    prefix: str,
    encoder: bool,
    **pick_options: Any,
) -> None:
    """Export a network and its scaling for use without evowire."""
    from evowire.runs.run import load

    model = load(run_directory).pick(**pick_options)
    model = model.encoder if encoder else model
    click.echo("\n".join(map(str, model.export(format_name, out, prefix))))
    if format_name in FIXED_POINT_FORMATS:
        from evowire.terminal.tables import format_fixed_point_lines

        click.echo("\n".join(format_fixed_point_lines(model)))


@command_group.command("sample")
@run_directory_argument
@add_pick_options
@click.option("--rows", type=int, default=1000, metavar="N", help="Row count. Default: 1000.")
@click.option("--seed", type=int, default=0, metavar="N", help="Random seed. Default: 0.")
@click.option("--out", type=Path, metavar="FILE.csv", help="Output file. Default: stdout.")
def write_samples(
    run_directory: Path, rows: int, seed: int, out: Path | None, **pick_options: Any
) -> None:
    """Sample rows from an adversarial run's generator, as CSV."""
    from evowire.runs.csv_file import write_csv
    from evowire.runs.run import load
    from evowire.storage.run_directory import check_replaceable

    run = load(run_directory)
    if out:
        check_replaceable(out, run.source_name)
    write_csv(run.sample(rows, seed, **pick_options), out)


def _show_warning(message: object, *args: Any, **kwargs: Any) -> None:
    """Print `message` to stderr without its source location. Replaces `warnings.showwarning`."""
    from evowire.terminal.tables import sanitize_text

    click.echo(sanitize_text(f"Warning: {message}"), err=True)


def main(arguments: list[str] | None = None) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # Match the output files in any locale.
    log_handler = logging.StreamHandler()
    logging.getLogger("evowire").addHandler(log_handler)
    logging.getLogger("evowire").propagate = False
    logging.getLogger("matplotlib").setLevel(logging.ERROR)  # Suppress its cache warnings.
    try:
        with (
            command_group.make_context(
                "evowire", sys.argv[1:] if arguments is None else arguments
            ) as context,
            warnings.catch_warnings(action="always", category=EvoWireWarning),
        ):
            warnings.showwarning = _show_warning
            command_group.invoke(context)
    except click.exceptions.Exit as exit_request:
        sys.exit(exit_request.exit_code)
    except click.ClickException as error:
        error.show()
        sys.exit(error.exit_code)
    except EvoWireError as error:
        click.echo(f"Error: {error}", err=True)
        sys.exit(2 if isinstance(error, InputError) else 1)
    except MemoryError:
        sys.exit(
            "Error: there is not enough memory. Use fewer rows, columns or --jobs. A run keeps the "
            "generations that it has completed."
        )
    except BrokenPipeError:  # The reader closed the pipe, as `| head` does.
        sys.stdout = sys.stderr
        sys.exit(141)
    except KeyboardInterrupt as interrupt:
        click.echo("\nStopped.", err=True)
        if run := getattr(interrupt, "run", None):
            from evowire.terminal.tables import format_command

            click.echo(f"Generation {run.state.generation} is saved. Resume with:", err=True)
            click.echo(f"  {format_command('resume', run)}", err=True)
        sys.exit(128 + getattr(interrupt, "signal_number", 2))
    finally:
        logging.getLogger("evowire").removeHandler(log_handler)
