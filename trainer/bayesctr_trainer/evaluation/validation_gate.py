"""Decide whether a new model may replace the live version, which is the baseline.

Both models are evaluated on the newest archived rows that neither was trained on. The new model is
rejected if its log-loss is worse by more than `LOSS_TOLERANCE`, or if it is miscalibrated by more
than `CALIBRATION_TOLERANCE`. `find_rejection_reasons` adds an allowance for sampling noise.

An archived row's join offset is the time at which the learner labeled it, in microseconds since
1970. Its event time is the earlier time at which the impression occurred.
"""

from typing import NamedTuple

import numpy as np
import polars as pl

from bayesctr_common.array_types import Float64Array
from bayesctr_common.errors import quote_value
from bayesctr_featurestore.archive.conversion import archive_rows_to_batch
from bayesctr_featurestore.archive.queries import read_newest_rows
from bayesctr_featurestore.archive.storage import Archive
from bayesctr_featurestore.archive_columns import JOIN_OFFSET_COLUMN, LABEL_COLUMN
from bayesctr_featurestore.batches.batch import find_column_name
from bayesctr_model.losses import log_loss_from_probabilities
from bayesctr_model.model import Model
from bayesctr_trainer.batch_prediction import iter_feature_chunks

MIN_VALIDATION_ROWS = 500
MAX_VALIDATION_ROWS = 500_000
VALIDATION_FRACTION = 0.2
"""The fraction of the archive that is held out for validation, up to `MAX_VALIDATION_ROWS`."""
LOSS_TOLERANCE = 0.005
"""The allowed relative increase in log-loss.

The log-losses of two models that were trained with different seeds on the same data differ by about
`LOSS_TOLERANCE / 2`.
"""
CALIBRATION_TOLERANCE = 1.15
"""The allowed ratio of predicted to actual clicks, and of actual to predicted clicks."""
CRITICAL_Z_SCORE = 2.33
"""The number of standard errors by which a tolerance must be exceeded (one-sided p < 0.01)."""

_ANSCOMBE_OFFSET = 3 / 8
"""For a Poisson count n, sqrt(n + 3/8) has a standard error of about 1/2 (Anscombe's transform)."""


class GateResult(NamedTuple):
    """The decision of the validation gate.

    Attributes:
        message: The measurements and any reasons for rejection, for the user.
        is_rejected: Whether the new model must not become the live version.
    """

    message: str
    is_rejected: bool = False


class BaselineModel(NamedTuple):
    """The live model, with which a new model is compared.

    Attributes:
        version: The model's version number in the model registry.
        model: The model as it was published, without online corrections.
        published_at: When the model was published, in microseconds since 1970.
    """

    version: int
    model: Model
    published_at: int

    @property
    def capped_watermark(self) -> int:
        """The time at which the model's training data ends, in microseconds since 1970.

        It is the model's watermark: its last archived join offset, or else the end time of its
        dataset. If the watermark is unknown or later than `published_at`, it is `published_at`.
        """
        return min(self.model.training.watermark or self.published_at, self.published_at)


def find_training_end_offset(
    archive: Archive, baseline: BaselineModel, since: int | None
) -> int | None:
    """Choose where training must stop reading the archive, to leave rows for validation.

    Args:
        archive: The learner's archive.
        baseline: The live model. Validation uses no row that it was trained on.
        since: The time after which training reads rows, in microseconds since 1970, or None.

    Returns:
        The last join offset to train on. None if that would leave fewer than `MIN_VALIDATION_ROWS`
        rows for validation, or would hold out more than half of the rows.
    """
    join_offsets = np.empty(0, np.int64)
    # Collect the join offsets, starting with the newest file. Older files are not needed once the
    # validation set has reached `MAX_VALIDATION_ROWS`.
    for file in reversed(archive.list_files()):
        has_enough_rows = len(join_offsets) * VALIDATION_FRACTION > MAX_VALIDATION_ROWS
        if has_enough_rows or file.last_join_offset <= (since or 0):
            break
        file_offsets = archive.read_file(file, columns=[JOIN_OFFSET_COLUMN])[JOIN_OFFSET_COLUMN]
        join_offsets = np.append(file_offsets, join_offsets)
    target_row_count = min(int(len(join_offsets) * VALIDATION_FRACTION), MAX_VALIDATION_ROWS)
    if target_row_count < MIN_VALIDATION_ROWS:
        return None
    # The rows that the learner labeled in one step share an offset, so the split cannot separate
    # them. Subtracting 1 assigns all rows at the boundary offset to validation.
    end_offset = max(int(join_offsets[-target_row_count]) - 1, baseline.capped_watermark)
    validation_row_count = (join_offsets > end_offset).sum()
    is_valid_split = MIN_VALIDATION_ROWS <= validation_row_count <= len(join_offsets) / 2
    return end_offset if is_valid_split else None


def validate_new_model(new_model: Model, baseline: BaselineModel, archive: Archive) -> GateResult:
    """Compare a new model with the live model, and decide whether to reject it.

    Args:
        new_model: The model that is about to be published.
        baseline: The live model.
        archive: The learner's archive. If it has fewer than `MIN_VALIDATION_ROWS` rows that neither
            model was trained on, `new_model` is accepted without evaluation.
    """
    rows = _read_validation_rows(new_model, baseline, archive)
    if len(rows) < MIN_VALIDATION_ROWS:
        return GateResult(
            f"Not evaluated: the archive has {len(rows):,} rows that neither this model nor "
            f"version {baseline.version} was trained on, and validation needs "
            f"{MIN_VALIDATION_ROWS}."
        )
    clicks = rows[LABEL_COLUMN].to_numpy().astype(np.float64)
    new_predictions = _predict_rows(new_model, rows)
    baseline_predictions = _predict_rows(baseline.model, rows)
    new_loss = log_loss_from_probabilities(clicks, new_predictions).mean()
    baseline_loss = log_loss_from_probabilities(clicks, baseline_predictions).mean()
    message = (
        f"On {len(rows):,} recent rows, its log-loss is {new_loss:.4f} against "
        f"{baseline_loss:.4f} for version {baseline.version}, and it predicts "
        f"{new_predictions.sum():,.0f} clicks where there were {clicks.sum():,.0f}."
    )

    # A model that was trained on fewer than half as many rows is expected to be worse, so a higher
    # log-loss is not attributed to sampling noise.
    allow_loss_noise = 2 * new_model.training.row_count >= baseline.model.training.row_count
    reasons = find_rejection_reasons(
        clicks, new_predictions, baseline_predictions, allow_loss_noise
    )
    if not reasons:
        return GateResult(message)
    input_names = [column.name for column in new_model.plan.inputs.values()]
    if missing_names := [name for name in input_names if not find_column_name(name, rows.columns)]:
        missing_text = quote_value(", ".join(missing_names), max_length=200)
        message += f" The validation rows lack the model's input columns {missing_text}."
    return GateResult(f"It is {' and '.join(reasons)}. {message}", is_rejected=True)


def find_rejection_reasons(
    clicks: Float64Array,
    new_predictions: Float64Array,
    baseline_predictions: Float64Array,
    allow_loss_noise: bool,
) -> list[str]:
    """Test the new model's log-loss and calibration against their tolerances.

    A test fails if its tolerance is exceeded by more than an allowance for sampling noise, which is
    `CRITICAL_Z_SCORE` standard errors.

    Args:
        clicks: The label of each validation row, as 0 or 1.
        new_predictions: The new model's click probability for each row.
        baseline_predictions: The live model's click probability for each row.
        allow_loss_noise: If false, the log-loss test has an allowance of 0 for sampling noise.

    Returns:
        A phrase for each failed test, to follow "It is".
    """
    reasons = []
    baseline_losses = log_loss_from_probabilities(clicks, baseline_predictions)
    loss_increases = log_loss_from_probabilities(clicks, new_predictions) - baseline_losses
    noise_allowance = 0.0
    if allow_loss_noise:
        noise_allowance = CRITICAL_Z_SCORE * loss_increases.std() / np.sqrt(len(loss_increases))
    if loss_increases.mean() - noise_allowance > LOSS_TOLERANCE * baseline_losses.mean():
        reasons.append("clearly worse than the live model")

    # Compare click counts on the square-root scale, where their standard error is about 1/2.
    predicted_click_count = new_predictions.sum()
    sqrt_noise_allowance = CRITICAL_Z_SCORE / 2
    min_sqrt_count = np.sqrt(predicted_click_count / CALIBRATION_TOLERANCE) - sqrt_noise_allowance
    max_sqrt_count = (
        np.sqrt(predicted_click_count * CALIBRATION_TOLERANCE + _ANSCOMBE_OFFSET)
        + sqrt_noise_allowance
    )
    if not min_sqrt_count <= np.sqrt(clicks.sum() + _ANSCOMBE_OFFSET) <= max_sqrt_count:
        reasons.append("miscalibrated")
    return reasons


def _read_validation_rows(
    new_model: Model, baseline: BaselineModel, archive: Archive
) -> pl.DataFrame:
    """Read the newest archived rows that neither model was trained on.

    For a model that was trained on the archive, rows are excluded by join offset. For any other
    model, they are excluded by event time. If the training data of `new_model` had no timestamps,
    it is assumed to contain no archived row. A cutoff of 0 excludes nothing.
    """
    new_model_offset = new_model.training.archive_end_offset or 0
    baseline_offset = baseline.model.training.archive_end_offset or 0
    new_model_time = 0 if new_model_offset else new_model.training.data_end_microseconds or 0
    baseline_time = 0 if baseline_offset else baseline.capped_watermark
    after_offset = max(new_model_offset, baseline_offset)
    after_time = max(new_model_time, baseline_time)
    return read_newest_rows(archive, after_offset, after_time, MAX_VALIDATION_ROWS)


def _predict_rows(model: Model, rows: pl.DataFrame) -> Float64Array:
    """Return the click probability of each archived row.

    Values that are invalid for `model` are skipped, because the service validated the rows with the
    spec of the version that was live at the time.
    """
    batch = archive_rows_to_batch(rows, "the archive")
    # Index 0 of the model's output is `ctr`.
    chunk_predictions = [
        model.predict_features(features, row_slice.stop - row_slice.start)[0]
        for features, row_slice in iter_feature_chunks(model, batch, is_lenient=True)
    ]
    return np.concatenate(chunk_predictions, dtype=np.float64)
