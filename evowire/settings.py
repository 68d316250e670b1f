"""The settings of a run, declared once for the command line, the TOML file and Python."""

import re
import tomllib
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    model_validator,
)

from evowire.errors import InputError, build_unknown_name_error

# Above these limits, one generation takes minutes.
MAX_SYNAPSES = 100_000
MAX_POPULATION = 10_000
_SETTINGS_WITHOUT_ANOMALIES = (
    *("error", "quantile", "increasing", "decreasing", "class_weight", "recall", "precision"),
    *("window", "folds", "start"),
)
_SECONDS_PER_UNIT = {"": 1, "s": 1, "m": 60, "min": 60, "h": 3600}


def _to_string_list(value: Any) -> Any:
    values = [value] if isinstance(value, str | int | float) else value
    return values if values is None else [str(item) for item in values]


def _split_names(value: Any) -> Any:
    """Return the comma-separated names in `value`, in order and without duplicates."""
    items = _to_string_list(value)
    if not items:
        return items
    return list(dict.fromkeys(name.strip() for name in ",".join(items).split(",")))


def _resolve_job_count(job_count: int) -> int:
    """Return `job_count`, with a negative value resolved: -1 is all cores, -2 all but one."""
    if job_count >= 0:
        return job_count
    from joblib import cpu_count  # joblib is slow to import.

    return max(int(cpu_count()) + 1 + job_count, 1)


def _parse_duration(value: Any) -> Any:
    """Convert a string such as "90s", "5m" or "1.5h" to seconds. Return a non-string unchanged.

    Raise ValueError for a string in any other format. A number without a unit is in seconds.
    """
    if not isinstance(value, str):
        return value
    match = re.fullmatch(r"(\d+\.?\d*|\.\d+) *(s|m|min|h|)", value.strip().lower())
    if not match:
        raise ValueError("expected a duration like 90s, 5m or 1.5h")
    amount, unit = match.groups()
    return float(amount) * _SECONDS_PER_UNIT[unit]


# A column name may contain commas, so these items are split only when the columns are known.
StringList = Annotated[tuple[str, ...], BeforeValidator(_to_string_list)]
NameList = Annotated[tuple[str, ...], BeforeValidator(_split_names), Field(min_length=1)]
Seconds = Annotated[float, BeforeValidator(_parse_duration), Field(gt=0, allow_inf_nan=False)]
JobCount = Annotated[int, AfterValidator(_resolve_job_count), Field(ge=1)]
UnitFraction = Annotated[float, Field(ge=0, lt=1)]
PositiveFraction = Annotated[float, Field(gt=0, le=1)]
LayerWidth = Annotated[int, Field(ge=1, le=1024)]
Penalty = Annotated[float, Field(ge=0, le=1)]
FamilyName = Literal[
    "feedforward", "signal", "convolutional", "recurrent", "autoencoder", "graph", "adversarial"
]
LayerWidths = Annotated[tuple[LayerWidth, ...], BeforeValidator(_split_names), Field(min_length=1)]
LearningRate = Annotated[float, Field(gt=0, allow_inf_nan=False)]


def _declare_setting(default: Any, metavar: str, description: str, **constraints: Any) -> Any:
    return Field(default, title=metavar, description=description, **constraints)


class _StrictModel(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _normalize_names(cls, raw_values: Any) -> Any:
        """Return `raw_values` with underscores for hyphens in its keys, and without None values.

        Raise InputError for a key that is not a field.
        """
        if not isinstance(raw_values, dict):
            return raw_values
        values = {str(name).replace("-", "_"): value for name, value in raw_values.items()}
        for name in values:
            if name not in cls.model_fields:
                raise build_unknown_name_error("setting", name, cls.model_fields)
        return {name: value for name, value in values.items() if value is not None}


class LayerBounds(_StrictModel):
    """The search space of the layer genome. Each pair is an inclusive (minimum, maximum) range."""

    depth: tuple[Annotated[int, Field(ge=0)], Annotated[int, Field(ge=0, le=64)]] = (0, 3)
    width: tuple[LayerWidth, LayerWidth] = (1, 32)
    learning_rate: tuple[LearningRate, LearningRate] = (1e-3, 5e-2)
    l1: tuple[Penalty, Penalty] = (0.0, 1e-3)
    l2: tuple[Penalty, Penalty] = (0.0, 1e-2)
    dropout: tuple[UnitFraction, UnitFraction] = (0.0, 0.3)
    initializers: NameList = ("glorot_uniform", "he_normal", "lecun_normal")

    @model_validator(mode="after")
    def _check_bound_order(self) -> Self:
        for name, bounds in self:
            if name == "initializers":
                continue
            minimum, maximum = bounds
            if minimum > maximum:
                raise ValueError(f"layers.{name} must list its minimum first, but is {bounds}.")
        return self


class Settings(_StrictModel):
    """The settings of a run. A default of None is resolved from the data and the engine."""

    target: StringList = _declare_setting(
        (), "COLUMN", "Column to predict, by name or position (default: the last). Repeatable."
    )
    task: Literal["regression", "classification", "anomaly"] | None = _declare_setting(
        None, "", "Task type. Default: classification for a target of labels or only two values."
    )
    error: str | None = _declare_setting(
        None, "rmse|mae|max|poisson", "Error metric that a regression minimizes. Default: rmse."
    )
    quantile: float | None = _declare_setting(
        None, "0.9", "Predict this quantile of the target, by the pinball loss.", gt=0, lt=1
    )
    weight: Annotated[str, BeforeValidator(str)] | None = _declare_setting(
        None, "COLUMN", "Column of sample weights, such as exposure. It is no input."
    )
    increasing: StringList = _declare_setting(
        (), "COLUMN,...", "The prediction must never fall as one of these columns rises."
    )
    decreasing: StringList = _declare_setting(
        (), "COLUMN,...", "The prediction must never rise as one of these columns rises."
    )
    false_positive_rate: float | None = _declare_setting(
        None,
        "0.01",
        "Fraction of normal rows that --task anomaly may flag. Default: 0.01.",
        gt=0,
        le=0.5,
    )
    class_weight: Literal["balanced"] | None = _declare_setting(
        None, "", "Give each class equal weight."
    )
    recall: PositiveFraction | None = _declare_setting(
        None, "0.9", "Set the decision threshold to reach this recall on the positive class."
    )
    precision: PositiveFraction | None = _declare_setting(
        None, "0.9", "Set the decision threshold to reach this precision on the positive class."
    )
    positive: Annotated[str, BeforeValidator(str)] | None = _declare_setting(
        None,
        "CLASS",
        "Positive class of a binary task. Default: 1 or true, unless 0 or false is clearly rare; "
        "for other labels, the minority class.",
    )
    family: FamilyName | None = _declare_setting(
        None,
        "NAME",
        f"Architecture family: {', '.join(get_args(FamilyName))}. "
        "Default: inferred from the shape of the data.",
    )
    genome: Literal["synapses", "layers"] = _declare_setting(
        "synapses", "", "Evolve single synapses, or dense layers."
    )
    engine: Literal["auto", "compiled", "keras", "stacked"] = _declare_setting(
        "auto", "", "Training engine. auto selects the fastest that supports the run."
    )
    objectives: NameList = _declare_setting(
        ("train_error", "test_error", "synapses"),
        "NAME,...",
        "Objectives to minimize: train_error, test_error (the validation error), synapses, macs, "
        "inputs, flash, instructions, ram, code_size.",
    )
    generations: int | None = _declare_setting(
        None, "N", "Total number of generations (default: stop early on convergence).", ge=1
    )
    time: Seconds | None = _declare_setting(
        None, "90s", "Time budget of the search, instead of --generations."
    )
    # This has no command-line option. It is enabled unless `generations` or `time` is set.
    early_stop: bool = False
    # This has no command-line option. It marks the result of `evowire retrain`.
    is_retrained: bool = False
    tolerance: float = _declare_setting(
        0.01,
        "FRACTION",
        "Relative error increase that is accepted to recommend a smaller network.",
        ge=0,
        lt=10,
    )
    population: int | None = _declare_setting(
        None,
        "N",
        "Population size (default: 32; keras: 12; stacked: 64).",
        ge=2,
        le=MAX_POPULATION,
    )
    max_synapses: int | None = _declare_setting(
        None,
        "N",
        "Size limit (default for a table: 4000, or 250 without the teacher; at least enough for a "
        "linear model of all inputs).",
        ge=1,
        le=MAX_SYNAPSES,
    )
    # This has no command-line option. It is the size limit for networks that descend from no
    # student, or None if the run can have no students.
    max_grown_synapses: int | None = None
    activations: NameList | None = _declare_setting(
        None, "NAME,...", "Activations of the hidden neurons."
    )
    connection_probability: float = _declare_setting(
        0.2, "P", "Probability of each synapse in a random network.", gt=0, le=1
    )
    strategy: Literal["nsga2", "random"] = _declare_setting(
        "nsga2", "", "Search strategy. random trains random candidates with the same budget."
    )
    inherit: bool = _declare_setting(True, "", "Initialize offspring with their parents' weights.")
    teacher: bool = _declare_setting(
        True, "", "Distil an ensemble: into large networks, and into all on a small table."
    )
    refit: bool = _declare_setting(True, "", "Refit the final networks on the train and test rows.")
    start: Annotated[str, BeforeValidator(str)] | None = _declare_setting(
        None, "PATH", "Warm-start from a run directory or a dense .keras model."
    )
    code: LayerWidths | None = _declare_setting(
        None, "N,...", "An autoencoder's code sizes (default: 1 to 8)."
    )
    layers: LayerBounds = LayerBounds()

    inputs: StringList = _declare_setting((), "COLUMN,...", "Use only these columns.")
    ignore: StringList = _declare_setting((), "COLUMN,...", "Exclude these columns.")
    categorical: StringList = _declare_setting(
        (), "COLUMN,...", "Read these columns as categories."
    )
    log: StringList = _declare_setting((), "COLUMN,...", "Log-transform these positive columns.")
    missing: StringList = _declare_setting(
        (), "VALUE", "Treat VALUE as a missing value. Repeatable."
    )
    keep: StringList = _declare_setting(
        (), "VALUE|COLUMN", "Keep a value or input column that the data checks flag. Repeatable."
    )
    window: int | None = _declare_setting(
        None, "N", "Predict each row from the N rows before it.", ge=1, le=10_000
    )
    horizon: int | None = _declare_setting(
        None, "H", "Forecast H steps (default: 1).", ge=1, le=200
    )
    ahead: StringList = _declare_setting(
        (), "COLUMN,...", "Future covariates: columns that are known for the forecast rows."
    )
    segment: int | None = _declare_setting(
        None,
        "N",
        "Split a recording into windows of N rows, each with one target.",
        ge=2,
        le=10_000,
    )
    stride: int | None = _declare_setting(
        None, "N", "Rows between window starts (default: half a window).", ge=1
    )
    header: bool | None = _declare_setting(None, "", "Whether the file has a header row.")
    separator: str | None = _declare_setting(
        None, "CHARACTER", "A text file's column separator, or 'tab' or 'space'."
    )
    skip_rows: int | None = _declare_setting(None, "N", "Skip the first N lines of the file.", ge=0)
    sheet: str | None = _declare_setting(None, "NAME", "Worksheet to read from a spreadsheet.")
    decimal: Literal["point", "comma"] | None = _declare_setting(
        None, "", "Decimal separator, for numbers such as 1,234."
    )
    dates: Literal["day-first", "month-first", "year-first"] | None = _declare_setting(
        None, "", "Field order, for dates such as 1/2/2024."
    )

    test: float | None = _declare_setting(
        None,
        "0.2",
        "Fraction of rows for test_error: the validation set, used for selection but not training.",
        gt=0,
        lt=1,
    )
    holdout: UnitFraction | None = _declare_setting(
        None,
        "0.15",
        "Fraction of rows for holdout_error: the test set, which the search never uses.",
    )
    folds: int | None = _declare_setting(
        None,
        "N",
        "Cross-validate the whole search on a table or signal, at N times its cost. For families "
        "of layers, the folds of test_error (default: 5 for small datasets).",
        ge=1,
        le=20,
    )
    group: Annotated[str, BeforeValidator(str)] | None = _declare_setting(
        None,
        "COLUMN,...",
        "Keep rows with equal values in these columns in one split. With --window, each group is "
        "a separate series.",
    )
    ordered: bool | None = _declare_setting(
        None, "", "Split chronologically: train, test, then holdout (default: if sorted by date)."
    )

    tensorboard: bool = _declare_setting(False, "", "Write TensorBoard logs to DIR/tensorboard.")
    jobs: JobCount | None = _declare_setting(
        None, "N", "Number of threads or processes (default: all cores)."
    )
    dask: str | None = _declare_setting(None, "ADDRESS", "Train on this Dask scheduler's workers.")
    seed: int = _declare_setting(0, "N", "Random seed of the search.", ge=0, lt=2**32)
    split_seed: int = _declare_setting(0, "N", "Random seed of the split.", ge=0, lt=2**32)

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        if self.generations and self.time:
            raise ValueError("Pass --generations or --time, not both.")
        if self.error and self.quantile:
            raise ValueError("Pass --error or --quantile, not both.")
        if self.recall and self.precision:
            raise ValueError("Pass --recall or --precision, not both.")
        if self.window and self.segment:
            raise ValueError("Pass --window to forecast or --segment to label windows, not both.")
        if self.false_positive_rate and self.task != "anomaly":
            raise ValueError("--false-positive-rate goes with --task anomaly.")
        if self.task == "anomaly":
            for name in _SETTINGS_WITHOUT_ANOMALIES:
                if getattr(self, name):
                    raise ValueError(f"--task anomaly takes no --{name.replace('_', '-')}.")
            if self.family not in (None, "feedforward", "signal"):
                raise ValueError(f"--task anomaly takes no --family {self.family}.")
        for name, required_name in (
            ("horizon", "window"),
            ("ahead", "window"),
            ("stride", "segment"),
        ):
            if getattr(self, name) and not getattr(self, required_name):
                raise ValueError(f"--{name} goes with --{required_name} N.")
        return self

    def apply_defaults(self, population: int, generations: int, **defaults: Any) -> Self:
        """Return a copy whose None fields take `population`, `generations` and `defaults`.

        Early stopping is enabled if the user set neither `generations` nor `time`.
        """
        defaults |= {"population": population, "generations": None if self.time else generations}
        updates = {name: value for name, value in defaults.items() if getattr(self, name) is None}
        return self.model_copy(update=updates | {"early_stop": not (self.generations or self.time)})


def parse_settings(values: dict[str, Any], config_path: str | Path | None = None) -> Settings:
    """Return the settings in the TOML file `config_path`, overridden by the non-None `values`.

    Raise InputError if the file is unreadable or a setting is invalid.
    """
    explicit_values = {name: value for name, value in values.items() if value is not None}
    file_values = _read_toml(Path(config_path)) if config_path else {}
    if explicit_values.keys() & {"generations", "time"}:
        file_values |= {"generations": None, "time": None}
    try:
        return Settings.model_validate(file_values | explicit_values)
    except ValidationError as error:
        raise InputError(_format_validation_error(error.errors()[0])) from None


def _read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text("utf-8-sig"))
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read the settings in {path}: {error}") from None


def _format_validation_error(error_details: Any) -> str:
    message = error_details["msg"].removeprefix("Value error, ")
    setting_name = ".".join(part for part in error_details["loc"] if isinstance(part, str))
    if isinstance(error_details["input"], dict) or not setting_name:
        return str(message)
    return (
        f"{setting_name} cannot be {error_details['input']!r}: {message[0].lower()}{message[1:]}."
    )
