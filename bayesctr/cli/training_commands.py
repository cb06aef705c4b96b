"""Define the commands that build a model from click logs: `train`, `retrain` and `spec`."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from bayesctr import defaults
from bayesctr.cli.parameters import (
    TIME_FORMAT_HELP,
    ForceOption,
    ImpressionsOption,
    LogsArgument,
    NegativeRateOption,
    SeedOption,
    SkipBadRowsOption,
    WeightOption,
    parse_table_argument,
)
from bayesctr_common.errors import InputError, quote_value
lazy from bayesctr.listeners import ConsoleListener
lazy from bayesctr.runtime.logging_config import configure_logging
lazy from bayesctr.settings import read_settings, split_comma_separated
lazy from bayesctr.workflows.publishing import open_publisher
lazy from bayesctr.workflows.training import (
    RetrainingStatus,
    TrainingConfig,
    run_retraining,
    run_training,
)
lazy from bayesctr_featurestore.batches.labels import ReadOptions
lazy from bayesctr_featurestore.datasets.dataset import Dataset
lazy from bayesctr_featurestore.encoding.timestamp_parser import parse_time
lazy from bayesctr_featurestore.spec_inference.entity_tables import add_entity_tables
lazy from bayesctr_featurestore.spec_inference.resolver import resolve_spec
lazy from bayesctr_trainer.options import TrainingOptions

_DEFAULT_OUTPUT_PATH = Path("model.safetensors")

SpecOption = Annotated[
    str | None,
    Option(
        "--spec",
        metavar="NAME|FILE",
        help="Feature spec: avazu, criteo, ipinyou, openrtb or the path of a TOML file. Default: "
        "inferred from the data.",
    ),
]
LabelOption = Annotated[
    str | None,
    Option(
        "--label",
        metavar="COLUMN",
        help="Column that indicates whether each impression was clicked. Default: taken from the "
        "spec, or detected from the column names.",
    ),
]
IgnoreOption = Annotated[
    list[str] | None,
    Option(
        "--ignore",
        metavar="COLUMN,...",
        help="Comma-separated columns to exclude from the features. May be repeated.",
    ),
]
TableOption = Annotated[
    list[str] | None,
    Option(
        "--table",
        metavar="[KEY=]FILE",
        help="Entity table to join on the column KEY, such as the attributes of each ad. By "
        "default, KEY is detected from the file's columns. May be repeated.",
    ),
]
SweepsOption = Annotated[
    int | None,
    Option(
        "--sweeps",
        help="Exact number of sweeps (passes of the Gibbs sampler over all parameters), including "
        "warm-up. For the presets fm, ffm and ftrl, the number of passes over the rows. Default: "
        "automatic.",
    ),
]
ThreadsOption = Annotated[
    int | None,
    Option("--threads", help="Number of threads. Default: one for each available core."),
]
SinceOption = Annotated[
    str | None,
    Option(
        "--since",
        metavar="T",
        help="Train only on rows after this time. The input must be the feedback archive, or have "
        f"a time column. {TIME_FORMAT_HELP}",
    ),
]
MemoryOption = Annotated[
    float | None,
    Option(
        "--memory-gb",
        help="Memory limit in GB for this process, or for each Spark task. Default: the available "
        "memory.",
    ),
]
CheckpointsOption = Annotated[
    Path | None,
    Option(
        "--checkpoints",
        metavar="DIRECTORY",
        help="Directory for checkpoints. Default: in the user's cache directory.",
    ),
]
EngineOption = Annotated[
    Literal["local", "spark"] | None,
    Option(
        "--engine",
        help="Train on this machine or on Spark. Default: spark if --master or --tasks is set, "
        "otherwise local.",
    ),
]
MasterOption = Annotated[
    str | None,
    Option("--master", metavar="URL", help="Spark master URL. Default: this machine's cores."),
]
TasksOption = Annotated[
    int | None, Option("--tasks", help="Number of Spark tasks. Default: one for each task slot.")
]


def train_model(
    log_paths: LogsArgument,
    output_path: Annotated[
        Path | None,
        Option(
            "--out",
            metavar="MODEL",
            help=f"Model file to write. Default: {_DEFAULT_OUTPUT_PATH}, which must not exist. "
            "With --publish, the default is to write no file.",
        ),
    ] = None,
    publish: Annotated[
        bool,
        Option(
            "--publish",
            help="Make the model the live version in Redis, if it passes the validation gate.",
        ),
    ] = False,
    force: ForceOption = False,
    spec: SpecOption = None,
    label: LabelOption = None,
    ignore_arguments: IgnoreOption = None,
    table_arguments: TableOption = None,
    weight_column: WeightOption = None,
    impressions_column: ImpressionsOption = None,
    negative_rate: NegativeRateOption = 1.0,
    skip_bad_rows: SkipBadRowsOption = False,
    preset: Annotated[
        str,
        Option(
            "--preset",
            metavar="NAME",
            help="Kind of model: sfm (Bayesian sparse factorization machine), best (an ensemble "
            "with the lowest log-loss), sfm-paper and bfm (the Bayesian models of Pan et al.), or "
            "fm, ffm and ftrl (point estimates, without uncertainty).",
        ),
    ] = defaults.PRESET,
    rank: Annotated[
        int | None,
        Option(
            "--rank",
            help="Number of latent factors for each level (distinct value of a field), from 0 to "
            "64. Default: 8, or 4 for ffm; the best preset chooses it by validation.",
        ),
    ] = None,
    paper_a: Annotated[
        float | None,
        Option(
            "--paper-a",
            metavar="A",
            help="Mean of the hyperprior of the sfm-paper preset: the hyperparameter `a` in Pan et "
            "al. Default: 300.",
        ),
    ] = None,
    sweep_count: SweepsOption = None,
    draw_count: Annotated[
        int,
        Option(
            "--draws",
            help="Number of posterior draws (samples of the parameters) to store in the model. A "
            "90% interval needs at least 19.",
        ),
    ] = defaults.DRAW_COUNT,
    seed: SeedOption = defaults.SEED,
    thread_count: ThreadsOption = None,
    since: SinceOption = None,
    through: Annotated[
        str | None,
        Option(
            "--through",
            metavar="T",
            help="Time at which the training data ends, in the formats of --since. After the model "
            "is published, the learner replays the feedback that arrived after this time. Default: "
            "read from the data.",
        ),
    ] = None,
    prune_tolerance: Annotated[
        float,
        Option(
            "--prune",
            help="Increase in log-loss that pruning may cause, as a fraction of a constant "
            "prediction's log-loss. Pruning removes levels from a large model to reduce its size.",
        ),
    ] = defaults.PRUNE_TOLERANCE,
    memory_gb: MemoryOption = None,
    checkpoint_directory: CheckpointsOption = None,
    checkpoint_seconds: Annotated[
        float, Option("--checkpoint-seconds", min=0, help="Minimum seconds between checkpoints.")
    ] = defaults.CHECKPOINT_SECONDS,
    engine_name: EngineOption = None,
    spark_master: MasterOption = None,
    task_count: TasksOption = None,
) -> None:
    """Train a model on click logs.

    If training is interrupted, the same command resumes from the last checkpoint.
    """
    since_microseconds = parse_time(since, "--since") if since else None
    through_microseconds = parse_time(through, "--through") if through else None
    config = TrainingConfig(
        source=log_paths,
        options=TrainingOptions(
            preset=preset,
            rank=rank,
            paper_a=paper_a,
            sweeps=sweep_count,
            draws=draw_count,
            seed=seed,
            prune=prune_tolerance,
            threads=thread_count,
            tasks=task_count,
            memory_gb=memory_gb,
            through=through_microseconds,
        ),
        output_path=_choose_output_path(output_path, publish),
        read_options=ReadOptions(
            since=since_microseconds,
            weight_column=weight_column,
            impressions_column=impressions_column,
            negative_rate=negative_rate,
            skip_bad_rows=skip_bad_rows,
        ),
        spec=spec,
        label=label,
        ignore=_parse_ignore_arguments(ignore_arguments),
        tables=[parse_table_argument(argument) for argument in table_arguments or []],
        engine_name=engine_name,
        spark_master=spark_master,
        checkpoint_directory=checkpoint_directory,
        checkpoint_seconds=checkpoint_seconds,
    )
    listener = ConsoleListener()
    if publish:
        with open_publisher(read_settings(), force, listener) as publisher:
            run_training(config, listener, publisher)
    else:
        run_training(config, listener)


def retrain_model(
    log_paths: Annotated[
        list[str] | None,
        Argument(metavar="[LOG...]", help="Click logs to train on in addition to the archive."),
    ] = None,
    since: SinceOption = None,
    force: ForceOption = False,
    sweep_count: SweepsOption = None,
    thread_count: ThreadsOption = None,
    memory_gb: MemoryOption = None,
    checkpoint_directory: CheckpointsOption = None,
    engine_name: EngineOption = None,
    spark_master: MasterOption = None,
    task_count: TasksOption = None,
) -> None:
    """Retrain the live model on archived feedback and publish it.

    The new model has the live model's spec, entity tables, preset, rank, --paper-a and draw count.
    It becomes live if it passes the validation gate. If there is no live model, or the archive has
    too few new rows, the command prints the reason and exits with status 0.
    """
    since_microseconds = parse_time(since, "--since") if since else None
    # `run_retraining` replaces the preset, rank, `paper_a` and draw count with the live model's.
    config = TrainingConfig(
        source=log_paths or [],
        options=TrainingOptions(
            rank=None,
            sweeps=sweep_count,
            draws=defaults.DRAW_COUNT,
            seed=defaults.SEED,
            prune=defaults.PRUNE_TOLERANCE,
            threads=thread_count,
            tasks=task_count,
            memory_gb=memory_gb,
        ),
        read_options=ReadOptions(since=since_microseconds),
        engine_name=engine_name,
        spark_master=spark_master,
        checkpoint_directory=checkpoint_directory,
    )
    settings = read_settings()
    listener = ConsoleListener()
    with configure_logging(settings), open_publisher(settings, force, listener) as publisher:
        result = run_retraining(config, listener, publisher)
    if result.status is RetrainingStatus.NO_LIVE_MODEL:
        print("There is no model to retrain. Run `bayesctr train LOG --publish` first.")
    elif result.status is RetrainingStatus.TOO_FEW_NEW_ROWS:
        print(f"The archive has too few rows that are new to version {result.baseline_version}.")


def print_spec(
    log_paths: LogsArgument,
    spec: SpecOption = None,
    label: LabelOption = None,
    ignore_arguments: IgnoreOption = None,
    table_arguments: TableOption = None,
    weight_column: WeightOption = None,
    impressions_column: ImpressionsOption = None,
    skip_bad_rows: SkipBadRowsOption = False,
) -> None:
    """Print the feature spec that `train` would use, as TOML.

    Comments list the excluded columns and the reasons. To change the features, save the output,
    edit it and pass it to `train --spec`.
    """
    read_options = ReadOptions(
        weight_column=weight_column,
        impressions_column=impressions_column,
        skip_bad_rows=skip_bad_rows,
    )
    dataset = Dataset(log_paths, read_options)
    resolved_spec = resolve_spec(dataset, spec, label, _parse_ignore_arguments(ignore_arguments))
    tables = [parse_table_argument(argument) for argument in table_arguments or []]
    resolved_spec = add_entity_tables(resolved_spec, tables)
    for column_name, reason in resolved_spec.excluded_columns.items():
        print(f"# Left out {quote_value(column_name)}: {reason}")
    print(resolved_spec.spec.to_toml(), end="")


def _choose_output_path(output_path: Path | None, publish: bool) -> Path | None:
    """Return `output_path` if it is set, None if only `publish` is set, or else the default path.

    Raises:
        InputError: The default path exists. Only an explicit `--out` may overwrite a file.
    """
    if output_path or publish:
        return output_path
    if _DEFAULT_OUTPUT_PATH.exists():
        raise InputError(
            f"{_DEFAULT_OUTPUT_PATH} exists. Choose a destination with --out or --publish."
        )
    return _DEFAULT_OUTPUT_PATH


def _parse_ignore_arguments(ignore_arguments: list[str] | None) -> list[str]:
    """Return the column names in all comma-separated values of `--ignore`."""
    return [name for text in ignore_arguments or [] for name in split_comma_separated(text)]
