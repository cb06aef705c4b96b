"""Train the corrections of one model version on joined rows, and export them for the replicas.

Corrections are the parameter deltas that online learning adds to each draw. A joined row is a
labeled impression, and its join offset is the time of labeling in microseconds since 1970. A
watermark is the join offset up to which rows have been processed.
"""

import secrets
from collections.abc import Iterable

import numpy as np
import polars as pl

from bayesctr_common.array_types import Float32Array
from bayesctr_featurestore.archive.conversion import archive_rows_to_batch
from bayesctr_featurestore.archive.exclusions import Exclusion, filter_excluded_rows
from bayesctr_featurestore.archive_columns import (
    EVENT_TIME_COLUMN,
    ID_HASH_COLUMN,
    JOIN_OFFSET_COLUMN,
    LABEL_COLUMN,
    LATE_CLICK_COLUMN,
)
from bayesctr_featurestore.online_store.entity_tables import EntityTableSubscriber
from bayesctr_featurestore.online_store.feedback_status import LearningCounts
from bayesctr_featurestore.online_store.time_series import ActivityTotals
from bayesctr_featurestore.redis_client.client import RedisStore
from bayesctr_model.corrections import LEARNING_RATE, Corrections, export_corrections
from bayesctr_model.model import Model
from bayesctr_trainer.batch_prediction import iter_feature_chunks
from bayesctr_trainer.online.archive_buffer import ArchiveBuffer
from bayesctr_trainer.online.ftrl import FtrlOptions, ImpressionLabels, update_corrections

METRIC_DECAY_ROW_COUNT = 100_000
"""`LearningCounts.decayed_sums` decay by exp(-impressions / `METRIC_DECAY_ROW_COUNT`)."""

# A commit stores the changed corrections as deltas. A snapshot of all corrections replaces the
# stored deltas when their total size reaches both a minimum in bytes and a multiple of the size of
# the previous snapshot.
_MIN_SNAPSHOT_INTERVAL_BYTES = 16 << 20
_DELTA_TO_SNAPSHOT_SIZE_RATIO = 4

_PREDICTION_COLUMN = "_ctr"
_IS_IMPRESSION = ~pl.col(LATE_CLICK_COLUMN)
"""False for the row of a late click, whose impression has its own earlier row."""
_CLICK_COUNT = pl.col(LABEL_COLUMN).cast(pl.Int64)
"""The label of a row as an integer, 0 or 1."""


class ModelUpdater:
    """One model version, its corrections, and its progress through the joined rows.

    Attributes:
        version: The model version.
        model: The model. Its corrections are updated in place.
        epoch: A random token of this instance. When it changes, replicas reload all corrections.
        revision: A counter that `export_corrections` increments if the corrections have changed.
        watermark: The join offset up to which rows have been processed.
    """

    def __init__(
        self, version: int, model: Model, published_at_microseconds: int, ftrl: FtrlOptions
    ) -> None:
        """Create an updater that starts where the model's training data ends.

        To continue from committed corrections, assign `watermark` and `revision` afterward.

        Args:
            version: The model version.
            model: The model, with the corrections to start from.
            published_at_microseconds: When the version was published, since 1970. Unless the model
                was trained on the archive, this is the latest possible initial `watermark`.
            ftrl: The hyperparameters of the optimizer.
        """
        self.version = version
        self.model = model
        self.epoch = secrets.token_hex(8)
        self.revision = 0

        training = model.training
        self.watermark = training.watermark or published_at_microseconds
        self._event_time_cutoff: int | None = None
        if training.watermark and not training.archive_end_offset:
            # The model was trained on a click log, so `training.watermark` is an event time. That
            # click log may include impressions that were joined later, so rows must also be
            # filtered by their event time.
            self.watermark = min(self.watermark, published_at_microseconds)
            self._event_time_cutoff = self.watermark

        self._ftrl = ftrl
        self._table_subscriber = EntityTableSubscriber(
            model.plan, model.tables, model.deriver.tables
        )
        self._changed_row_mask = np.zeros(len(self._corrections.row_state), bool)
        self._has_exported = False
        self._bytes_until_snapshot = 0

    @property
    def _corrections(self) -> Corrections:
        return self.model.scorer.corrections

    def refresh_entity_tables(self, store: RedisStore) -> None:
        """Update the model's entity tables from the Redis namespace `store`."""
        self.model = self.model.with_tables(self._table_subscriber.refresh_tables(store))

    def learn_next_rows(
        self, buffer: ArchiveBuffer, exclusions: Iterable[Exclusion], counts: LearningCounts
    ) -> ActivityTotals:
        """Train on the next chunk of joined rows, and advance the watermark.

        Each row is added to `counts` once, by the first version that reads it. Rows that precede
        this version's watermark and that no version has counted are read first, and counted as
        skipped.

        Args:
            buffer: The source of joined rows.
            exclusions: The rules for rows that must not be learned.
            counts: The counters that all versions share. They are updated in place.

        Returns:
            The totals of the rows that were learned and had not been counted before.
        """
        rows, end_offset = buffer.read_rows_after(min(self.watermark, counts.counted_watermark))
        totals = ActivityTotals()
        if rows is not None:
            # An eligible row is after `watermark`, and after `_event_time_cutoff` if that is set.
            is_eligible = rows[JOIN_OFFSET_COLUMN] > self.watermark
            if self._event_time_cutoff:
                is_eligible &= rows[EVENT_TIME_COLUMN].dt.epoch("us") > self._event_time_cutoff
            training_rows = filter_excluded_rows(rows.filter(is_eligible), exclusions)
            predictions = self.learn_rows(training_rows).astype(np.float64)
            totals = _compute_totals(
                training_rows.with_columns(pl.Series(_PREDICTION_COLUMN, predictions)),
                counts.counted_watermark,
            )
            _update_counts(counts, rows, is_eligible, totals)
        self.watermark = max(self.watermark, end_offset)
        counts.counted_watermark = max(counts.counted_watermark, end_offset)
        return totals

    def learn_rows(self, rows: pl.DataFrame) -> Float32Array:
        """Update the corrections with each row in order. The watermark does not change.

        Args:
            rows: Archive rows, with at least the label, late click and ID hash columns. A feature
                value that is invalid for this model's spec is treated as missing.

        Returns:
            The click rate that was predicted for each row immediately before it was learned.
        """
        predictions = np.empty(len(rows), np.float32)
        if rows.is_empty():
            return predictions
        # The copies are writable. Numba would compile the kernel again for read-only arrays.
        clicks = rows[LABEL_COLUMN].cast(pl.Boolean).to_numpy().copy()
        is_late = rows[LATE_CLICK_COLUMN].to_numpy().copy()
        id_hashes = rows[ID_HASH_COLUMN].to_numpy().copy()

        batch = archive_rows_to_batch(rows, "feedback")
        for features, row_slice in iter_feature_chunks(self.model, batch, is_lenient=True):
            labels = ImpressionLabels(clicks[row_slice], is_late[row_slice], id_hashes[row_slice])
            predictions[row_slice] = update_corrections(
                self.model.scorer,
                self.model.vocabulary,
                self._ftrl,
                features,
                self.model.compute_offsets(features, len(labels.clicks)),
                labels,
                self._changed_row_mask,
            )
        return predictions

    def export_corrections(self) -> tuple[list[bytes], list[bytes]]:
        """Serialize the corrections for a commit, and increment `revision` if they have changed.

        Returns:
            `(snapshot_parts, delta_parts)`: serialized chunks of all corrections, and of those that
            changed since the last call. `snapshot_parts` is empty unless the deltas have reached
            their size limit. The first call returns only `snapshot_parts`.
        """
        posterior = self.model.posterior
        delta_parts = []
        changed_row_indices = np.flatnonzero(self._changed_row_mask)
        if len(changed_row_indices):
            self._changed_row_mask[changed_row_indices] = False
            self.revision += 1
            delta_parts = export_corrections(posterior, self._corrections, changed_row_indices)

        snapshot_parts = []
        if self._bytes_until_snapshot <= 0:
            # A row of the corrections has a learning rate of 0 until it is updated.
            nonempty_row_indices = np.flatnonzero(self._corrections.row_state[:, LEARNING_RATE])
            snapshot_parts = export_corrections(posterior, self._corrections, nonempty_row_indices)
            snapshot_bytes = sum(len(part) for part in snapshot_parts)
            self._bytes_until_snapshot = max(
                _DELTA_TO_SNAPSHOT_SIZE_RATIO * snapshot_bytes, _MIN_SNAPSHOT_INTERVAL_BYTES
            )
        self._bytes_until_snapshot -= sum(len(part) for part in delta_parts)

        if not self._has_exported:
            # The epoch is new, so every subscriber reads the snapshot, which includes the changes.
            self._has_exported = True
            return snapshot_parts, []
        return snapshot_parts, delta_parts


def _compute_totals(training_rows: pl.DataFrame, counted_watermark: int) -> ActivityTotals:
    """Sum the labels, predictions and losses of the `training_rows` after `counted_watermark`."""
    is_uncounted = pl.col(JOIN_OFFSET_COLUMN) > counted_watermark
    prediction = pl.col(_PREDICTION_COLUMN)
    # A late click's `non_click_count` is -1, which cancels the non-click of its impression.
    non_click_count = _IS_IMPRESSION.cast(pl.Int64) - _CLICK_COUNT
    click_loss = -prediction.log()
    non_click_loss = -(-prediction).log1p()
    loss = _CLICK_COUNT * click_loss + non_click_count * non_click_loss
    squared_loss = _CLICK_COUNT * click_loss**2 + non_click_count * non_click_loss**2
    sums = training_rows.select(
        impressions=_IS_IMPRESSION.filter(is_uncounted).sum(),
        clicks=_CLICK_COUNT.filter(is_uncounted).sum(),
        predicted_clicks=(prediction * _IS_IMPRESSION.cast(pl.Float64)).filter(is_uncounted).sum(),
        loss=loss.filter(is_uncounted).sum(),
        squared_loss=squared_loss.filter(is_uncounted).sum(),
    )
    return ActivityTotals(**sums.row(0, named=True))


def _update_counts(
    counts: LearningCounts, rows: pl.DataFrame, is_eligible: pl.Series, totals: ActivityTotals
) -> None:
    """Add each uncounted row of `rows` to `counts` as learned, excluded or skipped.

    A row is skipped if `is_eligible` is false for it. `totals` covers the learned rows, and the
    other eligible rows were excluded.
    """
    is_uncounted = pl.col(JOIN_OFFSET_COLUMN) > counts.counted_watermark
    eligible_impression_count, skipped_impression_count, skipped_click_count = rows.select(
        eligible_impressions=(is_uncounted & is_eligible & _IS_IMPRESSION).sum(),
        skipped_impressions=(is_uncounted & ~is_eligible & _IS_IMPRESSION).sum(),
        skipped_clicks=_CLICK_COUNT.filter(is_uncounted & ~is_eligible).sum(),
    ).row(0)
    counts.learned_impressions += totals.impressions
    counts.learned_clicks += totals.clicks
    counts.excluded_impressions += eligible_impression_count - totals.impressions
    counts.skipped_impressions += skipped_impression_count
    counts.skipped_clicks += skipped_click_count

    decay_factor = np.exp(-totals.impressions / METRIC_DECAY_ROW_COUNT)
    decayed_sums = decay_factor * np.array(counts.decayed_sums)
    decayed_sums += (totals.impressions, totals.loss, totals.predicted_clicks, totals.clicks)
    counts.decayed_sums = tuple(decayed_sums.tolist())
