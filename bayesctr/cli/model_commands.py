"""Define the commands that use a model file without Redis: `evaluate`, `predict` and `inspect`."""

import json
import sys
from pathlib import Path
from typing import Annotated

from typer import Option

from bayesctr import defaults
from bayesctr.cli.parameters import (
    ImpressionsOption,
    JsonOption,
    LogsArgument,
    ModelArgument,
    NegativeRateOption,
    SeedOption,
    SkipBadRowsOption,
    WeightOption,
)
lazy from bayesctr.formatting.comparison_tables import format_comparison
lazy from bayesctr.formatting.importance_table import format_importance_table
lazy from bayesctr.formatting.summaries import format_metrics, format_skipped_rows
lazy from bayesctr.workflows.evaluation import (
    load_predictor,
    run_evaluation,
    split_model_and_log_paths,
)
lazy from bayesctr.workflows.inspection import summarize_importance
lazy from bayesctr_common.files import check_output_path
lazy from bayesctr_featurestore.batches.labels import ReadOptions
lazy from bayesctr_featurestore.datasets.dataset import Dataset
lazy from bayesctr_featurestore.formats.writers import write_csv_stream, write_frames
lazy from bayesctr_model.serialization import load_model
lazy from bayesctr_trainer.batch_prediction import predict_dataset

_STANDARD_OUTPUT_NAMES = ("-", "/dev/stdout")
"""Values of `predict --out` that select standard output."""


def evaluate_model(
    model_path: ModelArgument,
    model_and_log_paths: LogsArgument,
    weight_column: WeightOption = None,
    impressions_column: ImpressionsOption = None,
    negative_rate: NegativeRateOption = 1.0,
    skip_bad_rows: SkipBadRowsOption = False,
    as_json: JsonOption = False,
    report_path: Annotated[
        Path | None,
        Option("--report", metavar="FILE.html", help="Also write an HTML report with plots."),
    ] = None,
    compared_sources: Annotated[
        list[str] | None,
        Option(
            "--compare",
            metavar="COLUMN|MODEL",
            help="Column of predicted probabilities, or model file, to compare with MODEL. May be "
            "repeated.",
        ),
    ] = None,
    slice_field: Annotated[
        str | None,
        Option(
            "--by",
            metavar="FIELD",
            help="Break the metrics down by the most frequent values of this field or column.",
        ),
    ] = None,
    seed: SeedOption = defaults.SEED,
) -> None:
    """Measure a model's accuracy on labeled click logs.

    Prints log-loss, AUC, RMSE and calibration. LOG... may also include model files, which are
    compared with MODEL, with bootstrap confidence intervals for the differences.
    """
    other_model_paths, log_paths = split_model_and_log_paths(model_and_log_paths)
    predictor_sources: list[str | Path] = [
        model_path,
        *other_model_paths,
        *(compared_sources or []),
    ]
    predictors = [load_predictor(source) for source in predictor_sources]
    read_options = ReadOptions(
        weight_column=weight_column,
        impressions_column=impressions_column,
        negative_rate=negative_rate,
        skip_bad_rows=skip_bad_rows,
    )
    comparison = run_evaluation(
        predictors,
        Dataset(log_paths, read_options),
        slice_field=slice_field,
        report_path=report_path,
        seed=seed,
    )
    if skip_bad_rows:
        print(f"{format_skipped_rows(comparison.skipped_row_count)}.", file=sys.stderr)
    if as_json:
        print(json.dumps(comparison.to_dict()))
    else:
        reference_metrics = comparison.overall.metrics[0]  # The first predictor is MODEL.
        print(format_metrics(reference_metrics), *format_comparison(comparison), sep="\n\n")
    if report_path:
        print(f"Wrote {report_path}", file=sys.stderr)


def write_predictions(
    model_path: ModelArgument,
    log_paths: LogsArgument,
    output_path: Annotated[
        Path | None,
        Option(
            "--out",
            metavar="FILE",
            help="File to write. Its extension selects the format: .csv, .tsv, either of those "
            "with .gz, or .parquet. Default: CSV on standard output.",
        ),
    ] = None,
) -> None:
    """Predict the click rate of each row of a click log.

    Writes one row for each input row, in order: ctr and std (the posterior mean and standard
    deviation), and low and high (the 90% credible interval). A point-estimate model predicts only
    ctr. The click log needs no label.
    """
    dataset = Dataset(log_paths)
    frames = predict_dataset(load_model(model_path), dataset)
    if output_path and str(output_path) not in _STANDARD_OUTPUT_NAMES:
        check_output_path(output_path, [model_path, *dataset.local_paths], "--out")
        write_frames(frames, output_path)
    else:
        write_csv_stream(frames, sys.stdout.buffer)


def inspect_model(
    model_path: ModelArgument,
    pair_count: Annotated[
        int, Option("--pairs", min=0, help="Maximum number of field pairs to list.")
    ] = defaults.PAIR_COUNT,
    as_json: JsonOption = False,
) -> None:
    """Show the importance of a model's fields and field pairs.

    Also shows how many levels (distinct values) of each field the model stores, and how many were
    pruned.
    """
    importance = summarize_importance(load_model(model_path), pair_count)
    print(json.dumps(importance) if as_json else format_importance_table(importance))
