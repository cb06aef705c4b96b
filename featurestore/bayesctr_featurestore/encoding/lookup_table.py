"""Store precomputed feature values by key: aggregate features and the columns of entity tables.

A record belongs to one derived field and one source key, such as the field `brand` and one ad id.
It holds the entries that the derived field has in a row with that source key. Each entry is a key
and a feature value x. A `real` field has one record, whose keys are the field's quantiles.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from bayesctr_common.array_types import Float32Array, Int32Array, Int64Array, UInt64Array
from bayesctr_common.array_validation import (
    validate_finite,
    validate_layout,
    validate_range,
    validate_shape,
)
from bayesctr_common.kernels.hash_table import (
    EMPTY_BUCKET,
    create_hash_table,
    find_value,
    hash_field_key,
    intern_keys,
)
from bayesctr_common.kernels.jit import inline_kernel, kernel
from bayesctr_featurestore.encoding.encoder import SparseFeatures


class LookupRecords(NamedTuple):
    """A list of records, as the model file stores it.

    Attributes:
        ids: The id of each record, from `compute_record_ids`.
        lengths: The number of entries in each record.
        keys: The key of each entry, for all records in order.
        values: The feature value x of each entry.
    """

    ids: UInt64Array
    lengths: Int32Array
    keys: UInt64Array
    values: Float32Array

    @classmethod
    def from_single_entries(
        cls,
        field_index: int,
        source_keys: UInt64Array,
        keys: UInt64Array,
        values: np.ndarray | float,
    ) -> LookupRecords:
        """Create one record with one entry for each source key.

        Args:
            field_index: The index of the derived field.
            source_keys: The key by which each record is looked up.
            keys: The key of each record's entry.
            values: The feature value x of each record's entry, or one x for all.
        """
        lengths = np.ones(len(source_keys), np.int32)
        return cls(
            ids=compute_record_ids(field_index, source_keys),
            lengths=lengths,
            keys=keys,
            values=np.full(len(source_keys), values, np.float32),
        )

    @classmethod
    def concatenate(cls, record_lists: Sequence[LookupRecords]) -> LookupRecords:
        """Concatenate lists of records in order.

        Args:
            record_lists: Any number of lists, including none.
        """
        return cls._make(map(np.concatenate, zip(EMPTY_LOOKUP_RECORDS, *record_lists, strict=True)))

    def validate(self) -> None:
        """Reject arrays with which a lookup would read out of bounds or return NaN.

        Raises:
            InputError: An array has the wrong dtype or shape, a length is out of range, or a
                feature value is not finite.
        """
        validate_layout("lookup_records.ids", self.ids, np.uint64, ndim=1)
        validate_layout("lookup_records.lengths", self.lengths, np.int32, ndim=1)
        validate_layout("lookup_records.keys", self.keys, np.uint64, ndim=1)
        validate_layout("lookup_records.values", self.values, np.float32, ndim=1)
        entry_count = int(self.lengths.sum())
        validate_shape("lookup_records.lengths", self.lengths, self.ids.shape)
        validate_shape("lookup_records.keys", self.keys, (entry_count,))
        validate_shape("lookup_records.values", self.values, (entry_count,))
        validate_range("lookup_records.lengths", self.lengths, 1, entry_count)
        validate_finite("lookup_records.values", self.values)


EMPTY_LOOKUP_RECORDS = LookupRecords(
    ids=np.empty(0, np.uint64),
    lengths=np.empty(0, np.int32),
    keys=np.empty(0, np.uint64),
    values=np.empty(0, np.float32),
)


class LookupTable(NamedTuple):
    """Records with a hash index, for lookups inside kernels.

    Attributes:
        bucket_hashes: The hash of a record id in each hash bucket.
        bucket_record_indices: The record index in each hash bucket, or `EMPTY_BUCKET`.
        starts: The entry offsets. Record i has the entries `starts[i]:starts[i + 1]`.
        keys: The key of each entry.
        values: The feature value x of each entry.
    """

    bucket_hashes: UInt64Array
    bucket_record_indices: Int32Array
    starts: Int64Array
    keys: UInt64Array
    values: Float32Array

    @classmethod
    def from_records(cls, records: LookupRecords) -> LookupTable:
        """Validate and index records.

        Args:
            records: The records. If several have the same id, a lookup finds the first.

        Raises:
            InputError: `records` fails `LookupRecords.validate`.
        """
        records.validate()
        record_count = len(records.ids)
        bucket_hashes, bucket_record_indices = create_hash_table(record_count)
        # `intern_keys` numbers the distinct ids in order and stores those numbers in the buckets.
        # If no id repeats, the numbers equal the record indices.
        distinct_indices = np.empty(record_count, np.int32)
        distinct_count = intern_keys(
            bucket_hashes,
            bucket_record_indices,
            field_index=0,
            keys=records.ids,
            output_values=distinct_indices,
            next_value=0,
        )
        if distinct_count < record_count:  # Map each distinct id to its first record.
            _, first_record_indices = np.unique(distinct_indices, return_index=True)
            is_occupied = bucket_record_indices != EMPTY_BUCKET
            bucket_record_indices[is_occupied] = first_record_indices[
                bucket_record_indices[is_occupied]
            ]
        return cls(
            bucket_hashes=bucket_hashes,
            bucket_record_indices=bucket_record_indices,
            starts=np.append(0, np.cumsum(records.lengths)),
            keys=records.keys,
            values=records.values,
        )


@inline_kernel
def find_record_range(
    table: LookupTable, field_index: int, source_key: np.uint64
) -> tuple[int, int]:
    """Look up one record.

    Args:
        table: The table to search.
        field_index: The index of the derived field.
        source_key: The key by which the record is looked up.

    Returns:
        The start and end indices of the record's entries in `table.keys` and `table.values`, or
        (0, 0) if there is no such record.
    """
    record_id = hash_field_key(field_index, source_key)
    # `record_id` already includes the field index, so all records are stored under field index 0.
    record_index = find_value(table.bucket_hashes, table.bucket_record_indices, 0, record_id)
    return (
        (0, 0) if record_index < 0 else (table.starts[record_index], table.starts[record_index + 1])
    )


@kernel
def compute_record_ids(field_index: int, source_keys: UInt64Array) -> UInt64Array:
    """Hash keys together with a field index.

    Args:
        field_index: The index of the derived field.
        source_keys: The keys by which records are looked up.

    Returns:
        One record id for each key.
    """
    ids = np.empty_like(source_keys)
    for index, key in enumerate(source_keys):
        ids[index] = hash_field_key(field_index, key)
    return ids


def build_table_records(primary_keys: UInt64Array, features: SparseFeatures) -> LookupRecords:
    """Convert one column of an entity table to records.

    Args:
        primary_keys: The encoded primary key of each row of the entity table.
        features: The encoded column: entries of one field, in row order.

    Returns:
        One record for each row that has entries.
    """
    row_indices, lengths = np.unique(features.rows, return_counts=True)
    field_index = int(features.fields[0]) if len(row_indices) else 0
    return LookupRecords(
        ids=compute_record_ids(field_index, primary_keys[row_indices]),
        lengths=lengths.astype(np.int32),
        keys=features.keys,
        values=features.values,
    )
