"""Read one process's partition of a dataset into dictionary-encoded columns, in a single pass.

An *entry* is one value of one field in one row. An *aggregate feature* is a field that is computed
from statistics of the training rows, such as a group's row count or click rate.
"""

import time
from typing import NamedTuple

import numpy as np

from bayesctr_common.array_types import BoolArray, Float32Array, Int64Array, UInt64Array
from bayesctr_common.distributed.communicator import Communicator
from bayesctr_common.errors import InputError
from bayesctr_featurestore.batches.encoding import check_columns, encode_batch
from bayesctr_featurestore.batches.labels import LabeledBatch
from bayesctr_featurestore.batches.timestamps import find_row_timestamps
from bayesctr_featurestore.datasets.dataset import Dataset
from bayesctr_featurestore.encoding.derived_features import FeatureDeriver
from bayesctr_featurestore.encoding.encoder import DictionaryEncoded, Encoder, SparseFeatures
from bayesctr_featurestore.encoding.lookup_table import (
    EMPTY_LOOKUP_RECORDS,
    LookupRecords,
    LookupTable,
)
from bayesctr_featurestore.fitting.aggregate_features import AggregateFeatureFitter
from bayesctr_featurestore.fitting.column_builder import (
    Column,
    ColumnBuilder,
    FieldLevels,
    append_to_buffer,
)
from bayesctr_featurestore.spec.execution_plan import LIKELIHOOD, REAL, FeaturePlan
from bayesctr_featurestore.spec_inference.resolver import ResolvedSpec
from bayesctr_trainer.data.memory_budget import MemoryBudget
from bayesctr_trainer.data.row_keys import (
    add_dictionary_hashes,
    add_entry_hashes,
    compute_row_keys,
    compute_sort_keys,
)
from bayesctr_trainer.options import ProgressCallback

_SYNC_INTERVAL_SECONDS = 1.0
"""Approximate interval at which the reading processes exchange their progress and errors."""


class LoadedPartition(NamedTuple):
    """The rows of one process, with one column for each field.

    Attributes:
        columns: The entries of each field.
        fields: The levels of each field.
        clicks: The label of each row.
        weights: Number of impressions that each row represents, or None for one each.
        row_keys: A distinct hash for each row, which seeds the row's random numbers.
        sort_keys: Keys that sort the rows by time, or None if they were not requested.
        aggregate_records: The fitted aggregate features, which the model looks up when it scores.
        last_timestamp: Latest timestamp on any process, in microseconds since the Unix epoch, or
            None if the rows have no timestamps.
        skipped_row_count: Number of invalid rows that were skipped, on all processes.
    """

    columns: list[Column]
    fields: list[FieldLevels]
    clicks: BoolArray
    weights: Float32Array | None
    row_keys: UInt64Array
    sort_keys: UInt64Array | None
    aggregate_records: LookupRecords
    last_timestamp: int | None
    skipped_row_count: int


def load_partition(
    dataset: Dataset,
    resolved_spec: ResolvedSpec,
    communicator: Communicator,
    memory_budget: MemoryBudget,
    progress: ProgressCallback,
    keep_sort_keys: bool,
) -> LoadedPartition:
    """Read and encode this process's rows. All processes must call this together.

    Args:
        dataset: This process's partition of the click log.
        resolved_spec: The fields to encode, and the entity tables that they use.
        communicator: Connection to the processes that read the other partitions.
        memory_budget: The memory limit, which is checked after each batch.
        progress: Receives the number of rows that all processes have read.
        keep_sort_keys: Whether to return the keys that sort the rows by time.

    Returns:
        The encoded rows.

    Raises:
        InputError: If a row is invalid and `dataset` does not skip invalid rows, or if the dataset
            does not have both clicks and non-clicks.
        LimitError: If the rows do not fit in `memory_budget`.
    """
    loader = _PartitionLoader(dataset, resolved_spec, communicator, keep_sort_keys)
    loader.read_rows(memory_budget, progress)
    return loader.build_partition()


class _EncodedBatch(NamedTuple):
    """One batch of rows, encoded but not yet appended to the buffers.

    Attributes:
        labeled_batch: The input rows, with their labels and row weights.
        dictionary_columns: The fields that are dictionary-encoded, by field index.
        entries_by_field: The entries of the other fields, by field index.
        feature_hashes: A hash of each row's entries, without its label.
        timestamps: Time of each row in microseconds, or None if the batch has no timestamps.
    """

    labeled_batch: LabeledBatch
    dictionary_columns: dict[int, DictionaryEncoded]
    entries_by_field: dict[int, SparseFeatures]
    feature_hashes: UInt64Array
    timestamps: Int64Array | None


class _PartitionLoader:
    """The buffers of one `load_partition` call. `build_partition` frees them as it proceeds."""

    def __init__(
        self,
        dataset: Dataset,
        resolved_spec: ResolvedSpec,
        communicator: Communicator,
        keep_sort_keys: bool,
    ) -> None:
        self._dataset = dataset
        self._communicator = communicator
        self._keep_sort_keys = keep_sort_keys
        self._plan = plan = FeaturePlan(resolved_spec.spec)

        # Each step of the plan derives one field. The kinds of step are ordered integers. Those
        # before REAL need only the row itself, so they run on each batch. REAL (standardization),
        # COUNT and LIKELIHOOD need statistics of all rows, so they run after all rows are read.
        row_steps = [step for step in plan.steps if step.kind < REAL]
        self._aggregate_steps = [step for step in plan.steps if step.kind >= REAL]
        self._deriver = FeatureDeriver.from_plan(
            plan,
            LookupTable.from_records(EMPTY_LOOKUP_RECORDS),
            LookupTable.from_records(resolved_spec.table_records),
            row_steps,
        )
        # A LIKELIHOOD step, which computes a group's click rate, depends on the order of the rows.
        self._needs_timestamps = keep_sort_keys or any(
            step.kind == LIKELIHOOD for step in self._aggregate_steps
        )
        # A field of the spec that no step reads can stay dictionary-encoded, which is faster.
        source_field_indices = {source for step in plan.steps for source in step.sources}
        self._dictionary_field_indices = [
            field_index
            for field_index in plan.inputs
            if field_index not in source_field_indices and field_index < len(plan.spec.fields)
        ]

        self._column_builders = [ColumnBuilder(field) for field in plan.spec.fields]
        # The key of every row in each field that an aggregate step reads, by field index.
        self._aggregate_source_keys: dict[int, UInt64Array] = {
            source: np.empty(0, np.uint64)
            for step in self._aggregate_steps
            for source in step.sources
        }
        self._clicks: BoolArray = np.empty(0, bool)
        self._feature_hashes: UInt64Array = np.empty(0, np.uint64)
        self._weights: Float32Array = np.empty(0, np.float32)  # Empty without row weights.
        self._timestamps: Int64Array = np.empty(0, np.int64)  # Filled if `_needs_timestamps`.
        self._last_timestamp = 0
        self._scan = dataset.map_labeled_batches(plan.spec, self._encode_batch)

    def read_rows(self, memory_budget: MemoryBudget, progress: ProgressCallback) -> None:
        """Buffer all rows, and check that the dataset has both clicks and non-clicks."""
        communicator = self._communicator
        active_process_count = communicator.process_count
        row_count = 0
        while active_process_count:
            with communicator.propagate_errors():
                is_active = self._read_until_sync(memory_budget)
            active_process_count, row_count = communicator.all_reduce_sum(
                is_active, len(self._clicks)
            )
            progress("rows", int(row_count), None)

        (click_count,) = communicator.all_reduce_sum(self._clicks.sum())
        if not row_count:
            raise self._dataset.create_empty_error(self._scan.skipped_row_count)
        if click_count in (0, row_count):
            raise InputError(
                f"{self._dataset.name} has one class only: {'all' if click_count else 'none'} of "
                f"its {row_count:,} rows are clicks, according to the label column "
                f"{self._plan.spec.label}. Training needs both clicks and non-clicks."
            )

    def build_partition(self) -> LoadedPartition:
        """Convert the buffers into the result. Call this once, after `read_rows`."""
        weights = self._weights if self._dataset.options.count_columns else None
        row_keys = self._compute_row_keys()
        # An aggregated input row with clicks and non-clicks becomes a click and a non-click row.
        # If only one of them were a validation row, the other would leak its label. Their feature
        # hashes are equal, so as tie-breakers they give both rows the same sort key.
        tie_breakers = row_keys if weights is None else self._feature_hashes
        sort_keys = compute_sort_keys(self._timestamps, tie_breakers[: len(self._timestamps)])
        aggregate_records = self._fit_aggregate_features(weights, sort_keys)
        columns, fields = self._build_columns(weights)

        last_timestamps = self._communicator.all_gather(np.array([self._last_timestamp]))
        (skipped_row_count,) = self._communicator.all_reduce_sum(self._scan.skipped_row_count)
        return LoadedPartition(
            columns=columns,
            fields=fields,
            clicks=self._clicks,
            weights=weights,
            row_keys=row_keys,
            sort_keys=sort_keys if self._keep_sort_keys else None,
            aggregate_records=aggregate_records,
            last_timestamp=int(np.max(last_timestamps)) or None,
            skipped_row_count=int(skipped_row_count),
        )

    def _read_until_sync(self, memory_budget: MemoryBudget) -> bool:
        """Read until `_SYNC_INTERVAL_SECONDS` pass, and return False if the batches end first."""
        deadline = time.monotonic() + _SYNC_INTERVAL_SECONDS
        for encoded_batch in self._scan:
            self._append_batch(encoded_batch)
            memory_budget.check_loading(len(self._clicks), self._count_buffer_bytes())
            if time.monotonic() > deadline:
                return True
        return False

    def _count_buffer_bytes(self) -> int:
        """Return the size of the buffers, except for the labels and the feature hashes."""
        return (
            sum(builder.nbytes for builder in self._column_builders)
            + sum(keys.nbytes for keys in self._aggregate_source_keys.values())
            + self._weights.nbytes
            + self._timestamps.nbytes
        )

    def _encode_batch(self, labeled_batch: LabeledBatch) -> _EncodedBatch:
        """Encode and hash a batch. This runs on the reader threads, so it changes no buffer."""
        batch = labeled_batch.batch
        encoder = Encoder(self._plan.inputs)
        dictionary_columns = {
            field_index: column
            for field_index in self._dictionary_field_indices
            if (column := batch.encode_dictionary(encoder, field_index))
        }
        entries_by_field = encode_batch(
            batch, self._plan, self._deriver, excluded_inputs=dictionary_columns
        )
        feature_hashes = np.zeros(len(batch), np.uint64)
        for field_index, column in dictionary_columns.items():
            add_dictionary_hashes(feature_hashes, field_index, column)
        for entries in entries_by_field.values():
            add_entry_hashes(feature_hashes, entries)
        return _EncodedBatch(
            labeled_batch=labeled_batch,
            dictionary_columns=dictionary_columns,
            entries_by_field=entries_by_field,
            feature_hashes=feature_hashes,
            timestamps=find_row_timestamps(batch, self._plan.time_column),
        )

    def _append_batch(self, encoded_batch: _EncodedBatch) -> None:
        labeled_batch = encoded_batch.labeled_batch
        row_count = len(encoded_batch.feature_hashes)
        if not len(self._clicks):  # The first batch.
            check_columns(labeled_batch.batch, self._plan)

        for field_index, column in encoded_batch.dictionary_columns.items():
            self._column_builders[field_index].add_dictionary_encoded(column)
        source_keys = self._aggregate_source_keys
        for field_index, entries in encoded_batch.entries_by_field.items():
            # Indices after the spec's fields belong to intermediate values of derived features.
            if field_index < len(self._column_builders):
                self._column_builders[field_index].add_entries(entries, row_count)
            elif field_index in source_keys:
                source_keys[field_index] = append_to_buffer(source_keys[field_index], entries.keys)

        self._clicks = append_to_buffer(self._clicks, labeled_batch.clicks)
        self._feature_hashes = append_to_buffer(self._feature_hashes, encoded_batch.feature_hashes)
        if labeled_batch.weights is not None:
            self._weights = append_to_buffer(self._weights, labeled_batch.weights)
        timestamps = encoded_batch.timestamps
        if self._needs_timestamps:
            self._timestamps = append_to_buffer(
                self._timestamps, np.zeros(row_count) if timestamps is None else timestamps
            )
        if timestamps is not None:
            self._last_timestamp = max(self._last_timestamp, int(timestamps.max()))

    def _compute_row_keys(self) -> UInt64Array:
        row_hashes = self._feature_hashes + self._clicks
        # Only the sort keys need the feature hashes later. If `_needs_timestamps` is False,
        # `_timestamps` is empty, so the assignment frees the hashes.
        self._feature_hashes = self._feature_hashes[: len(self._timestamps)].copy()
        return compute_row_keys(self._communicator, row_hashes, self._timestamps, self._weights)

    def _fit_aggregate_features(
        self, weights: Float32Array | None, sort_keys: UInt64Array
    ) -> LookupRecords:
        """Fill the column builders of the aggregate features, and return their lookup records."""
        if weights is None:
            weights = np.broadcast_to(np.float32(1), len(self._clicks))
        fitter = AggregateFeatureFitter(self._communicator, self._clicks, weights, sort_keys)
        lookup_records = []
        for step in self._aggregate_steps:
            source_keys = [self._aggregate_source_keys[source] for source in step.sources]
            feature = fitter.fit(step, source_keys, self._plan.spec.fields[step.field_index].alpha)
            self._column_builders[step.field_index].add_rows(feature.keys, feature.values)
            lookup_records.append(feature.lookup_records)
        self._aggregate_source_keys.clear()
        return LookupRecords.concatenate(lookup_records)

    def _build_columns(
        self, weights: Float32Array | None
    ) -> tuple[list[Column], list[FieldLevels]]:
        """Assign level ids field by field, and free each builder before the next one runs."""
        columns = []
        fields = []
        first_level_id = 0
        while self._column_builders:
            column, field = self._column_builders.pop(0).build_column(
                self._communicator, first_level_id, weights
            )
            columns.append(column)
            fields.append(field)
            first_level_id += field.level_count + 1  # Add 1 for the pooled level.
        return columns, fields
