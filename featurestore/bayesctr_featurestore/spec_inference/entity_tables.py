"""Read and validate entity tables, which have one row of attributes per ad, site or other key.

A table joins to the click log on its key column. In a spec, `Table.key` is that column's name,
which this module calls `key_name`. A row's key is the 64-bit encoding of its value in that column.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import msgspec
import numpy as np

from bayesctr_common.array_types import UInt64Array
from bayesctr_common.errors import InputError, quote_value
from bayesctr_featurestore.batches.batch import Batch, find_column_name
from bayesctr_featurestore.datasets.dataset import Dataset
from bayesctr_featurestore.datasets.sampling import sample_rows
from bayesctr_featurestore.encoding.encoder import Encoder
from bayesctr_featurestore.encoding.lookup_table import LookupRecords, build_table_records
from bayesctr_featurestore.encoding.value_keys import MISSING_KEY
from bayesctr_featurestore.formats.csv_dialect import EMPTY_HEADER_PREFIX
from bayesctr_featurestore.spec.execution_plan import FeaturePlan, InputColumn
from bayesctr_featurestore.spec.schema import Field, Spec, Table
from bayesctr_featurestore.spec_inference.column_types import infer_fields
from bayesctr_featurestore.spec_inference.resolver import IGNORED_REASON, ResolvedSpec

TableSource = tuple[str | None, Any]
"""The name of a table's key column (None to detect it), and the table's paths or data frame."""


def add_entity_tables(
    resolved_spec: ResolvedSpec,
    table_sources: Sequence[TableSource],
    click_log: Dataset | None = None,
) -> ResolvedSpec:
    """Read the entity tables that the spec names or that the user supplies.

    Args:
        resolved_spec: The spec of the click log.
        table_sources: The user's tables. If the spec has a table with the same key column, the
            user's table replaces that table's file. Otherwise it is added to the spec, with a field
            for each usable attribute.
        click_log: If not None, each table must share at least one key with this dataset.

    Returns:
        The extended spec, with the encoded rows of all tables.

    Raises:
        InputError: If a table has no source, is empty, has an invalid key or value, has no usable
            attribute, or shares no key with `click_log`.
    """
    spec = resolved_spec.spec
    excluded_columns = dict(resolved_spec.excluded_columns)
    datasets_by_key_name = {}
    for requested_key_name, source in table_sources:
        table_dataset = Dataset(source)
        sample = _sample_table(table_dataset)
        key_name = find_key_column(sample, requested_key_name, _list_possible_key_names(spec))
        datasets_by_key_name[key_name] = table_dataset
        if key_name not in (table.key for table in spec.tables):
            spec = _add_table_to_spec(spec, key_name, sample, excluded_columns)

    record_chunks = []
    inputs_by_key_name = FeaturePlan(spec).table_inputs
    for table in spec.tables:
        if table.key not in datasets_by_key_name and not table.file:
            raise InputError(
                f"The spec has a table with the key column {quote_value(table.key)}. "
                "Pass the table with --table FILE."
            )
        table_dataset = datasets_by_key_name.get(table.key) or Dataset(table.file)
        inputs = inputs_by_key_name[table.key]
        key_field_index, *attribute_field_indices = inputs
        encoder = Encoder(inputs)
        key_chunks = []
        for batch, row_keys in read_keyed_batches(table_dataset, inputs):
            key_chunks.append(row_keys)
            for field_index in attribute_field_indices:
                features = batch.encode_input(encoder, field_index)
                record_chunks.append(build_table_records(row_keys, features))
        if not key_chunks:
            raise _create_empty_table_error(table_dataset)
        if click_log:
            table_keys = np.concatenate(key_chunks)
            _check_keys_overlap(
                click_log, spec, inputs[key_field_index], table_dataset.name, table_keys
            )
    return ResolvedSpec(spec, excluded_columns, LookupRecords.concatenate(record_chunks))


def read_table_update(
    spec: Spec, requested_key_name: str | None, table_dataset: Dataset
) -> tuple[str, dict[int, bytes]]:
    """Read and validate new rows for one of a trained model's entity tables.

    Args:
        spec: The model's spec.
        requested_key_name: The key column of the table to update. None detects it.
        table_dataset: The new rows.

    Returns:
        The name of the table's key column, and the rows as Redis stores them: a dict from each
        row's encoded key to a JSON object of its columns.

    Raises:
        InputError: If the rows match none of the spec's tables, or have an invalid key or value.
    """
    if not spec.tables:
        raise InputError("The live model has no tables. Train one with --table FILE.")
    key_names = [table.key for table in spec.tables]
    key_name = find_key_column(_sample_table(table_dataset), requested_key_name, key_names)
    inputs = FeaturePlan(spec).table_inputs[key_name]
    encoder = Encoder(inputs)
    rows_by_key: dict[int, bytes] = {}
    for batch, row_keys in read_keyed_batches(table_dataset, inputs):
        for field_index in inputs:
            batch.encode_input(encoder, field_index)  # Raises an error for an invalid value.
        records = batch.to_records([column.name for column in inputs.values()])
        rows_by_key.update(zip(row_keys.tolist(), map(msgspec.json.encode, records), strict=True))
    return key_name, rows_by_key


def read_keyed_batches(
    table_dataset: Dataset, inputs: Mapping[int, InputColumn]
) -> Iterator[tuple[Batch, UInt64Array]]:
    """Yield each batch of an entity table with the encoded key of each row.

    Args:
        table_dataset: The table's rows.
        inputs: The table's columns by field index, with the key column first.

    Raises:
        InputError: If a batch has none of the attributes, or a key is empty, a list or a duplicate.
    """
    key_column, *attribute_columns = inputs.values()
    fields = tuple(
        Field(name, "number" if value_type == "number" else "category", separator)
        for name, value_type, separator in attribute_columns
    )
    # The parsers take a spec, and a spec needs a label. A table has none, so pass its key column.
    parser_spec = Spec(key_column.name, fields)
    seen_keys: set[int] = set()
    for batch in table_dataset.read_batches(parser_spec):
        column_names = batch.table.column_names
        if fields and not any(find_column_name(field.name, column_names) for field in fields):
            names = quote_value(", ".join(field.name for field in fields), max_length=200)
            raise InputError(f"{batch.source} has none of {names}. Add the table's attributes.")
        row_keys = batch.compute_keys(key_column.name, key_column.value_type)
        if len(row_keys) > len(batch):
            raise InputError(f"{batch.source}: {key_column.name} holds lists. Use one key per row.")
        for row_index, row_key in enumerate(row_keys.tolist()):
            if row_key == MISSING_KEY:
                raise InputError(
                    f"{batch.format_location(row_index)}: {key_column.name} is empty. "
                    "Each row needs a unique key."
                )
            if row_key in seen_keys:
                raise InputError(
                    f"{batch.format_location(row_index)}: {key_column.name} duplicates the key of "
                    "an earlier row. Each row needs a unique key."
                )
            seen_keys.add(row_key)
        yield batch, row_keys


def find_key_column(
    sample: Batch, requested_key_name: str | None, possible_key_names: Sequence[str]
) -> str:
    """Determine on which column an entity table joins to the click log.

    Args:
        sample: Rows of the table.
        requested_key_name: The user's choice. None selects the table's column that is in
            `possible_key_names`. If there are several, it selects the one whose values are unique
            in `sample`.
        possible_key_names: The names that the key column may have.

    Returns:
        The name as `possible_key_names` spells it.

    Raises:
        InputError: If there is not exactly one such column.
    """
    matches = [
        name for name in possible_key_names if find_column_name(name, sample.table.column_names)
    ]
    if requested_key_name:
        matches = [name for name in matches if find_column_name(requested_key_name, [name])]
    elif len(matches) > 1:
        matches = [
            name for name in matches if len(np.unique(sample.compute_keys(name))) == len(sample)
        ]
    if len(matches) == 1:
        return matches[0]
    if requested_key_name:
        advice = f"Name the key column {quote_value(requested_key_name)}, as in the click log."
    else:
        advice = "Select the key column with COLUMN=FILE."
    expected_names = quote_value(", ".join(possible_key_names), max_length=300)
    available_names = quote_value(", ".join(sample.table.column_names), max_length=300)
    raise InputError(
        f"{sample.source} needs exactly one key column among {expected_names}, and its columns are "
        f"{available_names}. {advice}"
    )


def _check_keys_overlap(
    dataset: Dataset, spec: Spec, key_column: InputColumn, table_name: str, table_keys: UInt64Array
) -> None:
    """Raise `InputError` if the click log `dataset` has rows, but none has one of `table_keys`."""
    example_value = None
    for batch in dataset.read_batches(spec):
        batch_keys = batch.encode_input(Encoder({0: key_column}), field_index=0).keys
        if np.isin(batch_keys, table_keys).any():
            return
        example_value = quote_value(batch.get_column(key_column.name)[0].as_py() or "")
    if example_value:
        raise InputError(
            f"{table_name} shares no {key_column.name} value with {dataset.name}, which has values "
            f"such as {example_value}. Use the same key format in the table and the click log."
        )


def _list_possible_key_names(spec: Spec) -> list[str]:
    """List the names in `spec` that a table may join on: all but the label and unnamed columns."""
    names = [*(table.key for table in spec.tables), *spec.columns, *spec.field_names]
    return [
        name
        for name in dict.fromkeys(names)
        if name != spec.label and not name.startswith(EMPTY_HEADER_PREFIX)
    ]


def _sample_table(table_dataset: Dataset) -> Batch:
    """Return a random sample of a table's rows, or raise `InputError` if the table is empty."""
    sample = sample_rows(table_dataset).batch
    if sample is None:
        raise _create_empty_table_error(table_dataset)
    return sample


def _create_empty_table_error(table_dataset: Dataset) -> InputError:
    return InputError(
        f"{table_dataset.name} has no rows. Pass a table with a header and one row per key."
    )


def _add_table_to_spec(
    spec: Spec, key_name: str, sample: Batch, excluded_columns: dict[str, str]
) -> Spec:
    """Return `spec` with a new table and its fields, and update `excluded_columns` in place.

    If `spec` already has a field with an attribute's name, the field takes its value from the table
    instead of the click log, because a bidder's request contains only the key.
    """
    fields = list(spec.fields)
    attribute_names = []
    for name in sample.table.column_names:
        is_ignored = excluded_columns.get(name) == IGNORED_REASON
        if is_ignored or find_column_name(name, [key_name, spec.label]):
            continue
        column_fields, exclusion_reason = infer_fields(sample, name, clicks=None)
        if existing_field_name := find_column_name(name, spec.field_names):
            attribute_names.append(existing_field_name)
            excluded_columns.pop(name, None)
        elif column_fields:
            attribute_names.append(name)
            fields += column_fields
            excluded_columns.pop(name, None)
        else:
            excluded_columns[name] = exclusion_reason
    if not attribute_names:
        raise InputError(
            f"{sample.source} has no column to learn from besides {quote_value(key_name)}."
        )
    tables = (*spec.tables, Table(key_name, tuple(attribute_names)))
    return msgspec.structs.replace(spec, fields=tuple(fields), tables=tables)
