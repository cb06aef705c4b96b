"""Evaluate and compare predictors on a dataset, for `bayesctr evaluate` and `Model.evaluate`.

A predictor is a model, or a column of the dataset that has predicted probabilities.
"""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from bayesctr_common.errors import InputError
from bayesctr_common.files import check_output_path, write_atomically
from bayesctr_featurestore.datasets.dataset import Dataset
from bayesctr_model.serialization import load_model
from bayesctr_trainer.evaluation.comparison import Comparison, compare_predictors
from bayesctr_trainer.evaluation.dataset_scoring import score_dataset
from bayesctr_trainer.evaluation.predictors import Predictor, is_model_file

# Matplotlib is slow to import, and only a report needs it.
lazy from bayesctr.html_report.renderer import render_report


def split_model_and_log_paths(paths: Sequence[str]) -> tuple[list[str], list[str]]:
    """Separate model files from click logs.

    Args:
        paths: Paths, globs or URIs, in any order.

    Returns:
        The paths of the model files, and those of the click logs.

    Raises:
        InputError: All of `paths` are model files.
    """
    model_paths = [path for path in paths if is_model_file(path)]
    log_paths = [path for path in paths if path not in model_paths]
    if not log_paths:
        raise InputError("Every path is a model file. Add a labeled click log after the models.")
    return model_paths, log_paths


def load_predictor(path_or_column: str | Path) -> Predictor:
    """Create a predictor from a model file, or from a column of precomputed predictions.

    Args:
        path_or_column: A `Path` is always a model file. A string is a model file if it ends in
            ".safetensors" or is the path of a file in that format, and otherwise a column name.
    """
    if isinstance(path_or_column, Path) or is_model_file(path_or_column):
        return Predictor(str(path_or_column), load_model(Path(path_or_column)))
    return Predictor(path_or_column, model=None)


def run_evaluation(
    predictors: Sequence[Predictor],
    dataset: Dataset,
    *,
    slice_field: str | None,
    report_path: Path | None,
    seed: int,
) -> Comparison:
    """Compute the metrics of each predictor, compare the predictors, and write the report.

    Args:
        predictors: The reference model, followed by the models and columns to compare with it.
        dataset: Labeled rows to evaluate on.
        slice_field: Field or column to break the metrics down by, or None.
        report_path: HTML file to write the report to, or None for no report.
        seed: Seed of the bootstrap resampling.

    Raises:
        InputError: Two predictors have the same name, the data is invalid, or `report_path` is not
            writable, is an input, or is a non-empty file that is not HTML.
    """
    for name, occurrence_count in Counter(predictor.name for predictor in predictors).items():
        if occurrence_count > 1:
            raise InputError(
                f"{name} is listed {occurrence_count} times. List each model or column once."
            )
    if report_path:
        # The name of a predictor that was loaded from a file is that file's path. The name of an
        # in-memory model is not a path, so the paths that do not exist are dropped.
        model_paths = [Path(predictor.name) for predictor in predictors if predictor.model]
        _check_report_path(report_path, [*filter(Path.exists, model_paths), *dataset.local_paths])

    scored_dataset = score_dataset(
        predictors, dataset, slice_field, for_report=report_path is not None
    )
    comparison = compare_predictors(scored_dataset, seed)
    if report_path:
        html = render_report(scored_dataset, comparison, dataset)
        with write_atomically(report_path) as temporary_path:
            temporary_path.write_text(html, "utf-8")
    return comparison


def _check_report_path(report_path: Path, input_paths: Sequence[Path]) -> None:
    """Raise `InputError` if the report must not be written to `report_path`.

    The path must be writable and must not be one of `input_paths`. If it is a non-empty file, its
    suffix must start with ".htm".
    """
    check_output_path(report_path, input_paths, "--report")
    # If the user omits the report's name, as in `--report a.csv b.csv`, the first click log becomes
    # `report_path`.
    has_content = report_path.is_file() and report_path.stat().st_size > 0
    if has_content and not report_path.suffix.lower().startswith(".htm"):
        raise InputError(
            f"{report_path} is not an HTML file, and would be overwritten. "
            "Use a path that ends in .html for --report."
        )
