"""Store updates to entity tables in Redis, and merge them into a model's copy of the tables.

An entity table holds attributes that are joined to each row by a key column, such as the brand of
each ad. A model file contains a snapshot of its tables. Rows that are added or changed later are
stored in the hash `entities:KEY_COLUMN`, which maps the 64-bit hash of a row's key to the row, as a
JSON object of strings.
"""

import secrets
from collections.abc import Iterator, Mapping
from itertools import batched

import numpy as np

from bayesctr_featurestore.encoding.encoder import Encoder, SparseFeatures
from bayesctr_featurestore.encoding.json_flattener import JsonFlattener
from bayesctr_featurestore.encoding.lookup_table import (
    LookupRecords,
    LookupTable,
    build_table_records,
)
from bayesctr_featurestore.online_store.key_names import RedisKey
from bayesctr_featurestore.redis_client.client import RedisStore
from bayesctr_featurestore.spec.execution_plan import FeaturePlan, InputColumn

_CHUNK_ROW_COUNT = 2000


def write_entity_rows(
    store: RedisStore, key_column: str, rows: Mapping[int, bytes], replace: bool
) -> None:
    """Write rows of an entity table to Redis, then notify the service replicas.

    Args:
        store: The Redis namespace.
        key_column: The name of the table's key column.
        rows: A mapping from the 64-bit hash of each row's key to the row as a JSON object.
        replace: Whether to delete the rows that earlier calls wrote and that are not in `rows`.
            The rows in a model's snapshot are not affected.
    """
    table_key = _build_table_key(store, key_column)
    with store.open_client() as client:
        for chunk in batched(rows.items(), _CHUNK_ROW_COUNT, strict=False):
            client.hset(table_key, mapping=dict(chunk))
        if replace:
            for key_hash, _ in client.hscan_iter(table_key, count=_CHUNK_ROW_COUNT):
                if int(key_hash) not in rows:
                    client.hdel(table_key, key_hash)
        client.set(store.build_key(RedisKey.ENTITIES_REVISION), secrets.token_hex(8))
        # An empty entry wakes up the replicas that are blocked on the notification stream.
        client.xadd(store.build_key(RedisKey.NOTIFICATIONS), {"": ""}, maxlen=1, approximate=False)


def merge_entity_updates(
    store: RedisStore, plan: FeaturePlan, snapshot: LookupRecords
) -> LookupRecords:
    """Merge the entity rows in Redis with a model's snapshot of its tables.

    Args:
        store: The Redis namespace.
        plan: The model's feature plan, which lists its tables and their columns.
        snapshot: The table records in the model file.

    Returns:
        The records from Redis, followed by the snapshot's records that they do not replace. A
        record holds the encoded values of one column in one table row.
    """
    record_ids, entry_counts, value_keys, values = LookupRecords.concatenate(
        [*_read_updated_records(store, plan), snapshot]
    )
    # The updates precede the snapshot, so the first record with each ID is the newest.
    _, first_indices = np.unique(record_ids, return_index=True)
    record_mask = np.zeros(len(record_ids), bool)
    record_mask[first_indices] = True
    entry_mask = record_mask.repeat(entry_counts)
    return LookupRecords(
        record_ids[record_mask],
        entry_counts[record_mask],
        value_keys[entry_mask],
        values[entry_mask],
    )


class EntityTableSubscriber:
    """A cache of a model's entity tables, merged with the updates in Redis."""

    def __init__(self, plan: FeaturePlan, snapshot: LookupRecords, tables: LookupTable) -> None:
        """Create a subscriber that has read no updates yet.

        Args:
            plan: The model's feature plan.
            snapshot: The table records in the model file.
            tables: The lookup table of `snapshot`, which is used until Redis has an update.
        """
        self._plan = plan
        self._snapshot = snapshot
        self._tables = tables
        self._revision: bytes | None = None  # The last value of `RedisKey.ENTITIES_REVISION`.

    def refresh_tables(self, store: RedisStore) -> LookupTable:
        """Rebuild the lookup table if an entity table was written to Redis since the last call.

        Args:
            store: The Redis namespace.

        Returns:
            The current lookup table. If nothing was written, it is the same object as before.
        """
        if not self._plan.table_inputs:
            return self._tables
        with store.open_client() as client:
            revision = client.get(store.build_key(RedisKey.ENTITIES_REVISION))
        if revision != self._revision:
            records = merge_entity_updates(store, self._plan, self._snapshot)
            self._tables = LookupTable.from_records(records)
            self._revision = revision
        return self._tables


def _build_table_key(store: RedisStore, key_column: str) -> str:
    return store.build_key(f"entities:{key_column}")


def _read_updated_records(store: RedisStore, plan: FeaturePlan) -> Iterator[LookupRecords]:
    """Scan the Redis hash of each table in `plan`, and yield its rows as lookup records."""
    for key_column, columns in plan.table_inputs.items():
        table_key = _build_table_key(store, key_column)
        cursor = None  # A Redis scan starts at cursor 0, and ends when Redis returns 0.
        while cursor != 0:
            with store.open_client() as client:
                cursor, rows = client.hscan(table_key, cursor or 0, count=_CHUNK_ROW_COUNT)
            if rows:
                yield from _encode_rows(columns, rows)


def _encode_rows(
    columns: dict[int, InputColumn], rows: Mapping[bytes, bytes]
) -> Iterator[LookupRecords]:
    """Yield the lookup records of `rows` for each of `columns` except the first, the key column.

    Invalid values are encoded as missing, because the rows may have been validated against the spec
    of an earlier model.
    """
    empty_context = b"{}"
    json_rows = b",".join([empty_context, *rows.values()])
    format_location = str  # An error message identifies a row by its index.
    texts, _ = JsonFlattener(columns).flatten(json_rows, len(rows), format_location)
    features = Encoder(columns, is_lenient=True).encode(texts, format_location)
    key_hashes = np.array([int(key_hash) for key_hash in rows], np.uint64)
    for field_index in list(columns)[1:]:
        entry_mask = features.fields == field_index
        field_features = SparseFeatures._make(array[entry_mask] for array in features)
        yield build_table_records(key_hashes, field_features)
