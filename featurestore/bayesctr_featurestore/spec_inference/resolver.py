"""Determine the spec to train with: infer it from a dataset, or load and adapt the user's spec."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec

from bayesctr_common.errors import InputError, quote_value
from bayesctr_featurestore.batches.batch import Batch, find_column_name
from bayesctr_featurestore.datasets.dataset import Dataset
from bayesctr_featurestore.datasets.sampling import sample_rows
from bayesctr_featurestore.encoding.lookup_table import EMPTY_LOOKUP_RECORDS, LookupRecords
from bayesctr_featurestore.formats.csv_dialect import FIRST_UNNAMED_COLUMN
from bayesctr_featurestore.spec.execution_plan import FeaturePlan
from bayesctr_featurestore.spec.schema import Field, Spec, read_spec
from bayesctr_featurestore.spec_inference.column_names import (
    LABEL_COLUMN_NAMES,
    is_outcome_metric_name,
    normalize_column_name,
)
from bayesctr_featurestore.spec_inference.column_types import infer_fields, is_binary_column

IGNORED_REASON = "ignored on request"
"""The exclusion reason for a column that the user listed in `ignore`."""

_MAX_SUGGESTED_LABELS = 10


class ResolvedSpec(NamedTuple):
    """The spec to train with, its excluded columns and the contents of its entity tables.

    Attributes:
        spec: The label and the fields.
        excluded_columns: The exclusion reason of each excluded column, by column name.
        table_records: The encoded rows of the spec's entity tables. See `add_entity_tables`.
    """

    spec: Spec
    excluded_columns: dict[str, str]
    table_records: LookupRecords = EMPTY_LOOKUP_RECORDS


def resolve_spec(
    dataset: Dataset, spec: str | Path | None, label: str | None, ignore: Sequence[str]
) -> ResolvedSpec:
    """Load or infer a spec, and apply the user's label and ignored columns to it.

    Args:
        dataset: The training data. Its rows are sampled only if `spec` is None.
        spec: The name of a built-in spec, the path of a TOML file, or None to infer the spec. For a
            libFM or libffm file, None selects the spec that the format implies.
        label: The name of the label column. None uses the label of a loaded spec, or detects the
            label of an inferred spec.
        ignore: The columns or fields to exclude.

    Raises:
        InputError: If the dataset is empty, a named column does not exist, the label cannot be
            detected, or no field remains.
    """
    if spec is not None:
        return _adapt_spec(read_spec(spec), label, ignore, dataset.options.count_columns)
    sample = sample_rows(dataset).batch
    if sample is None:
        raise dataset.create_empty_error()
    if sample.implied_spec:
        return _adapt_spec(sample.implied_spec, label, ignore, count_columns=[])
    return _infer_spec(dataset, sample, label, ignore)


def _infer_spec(
    dataset: Dataset, sample: Batch, label: str | None, ignore: Sequence[str]
) -> ResolvedSpec:
    """Infer the fields of the columns of `sample`.

    The label, the columns in `ignore`, and the weight and impressions columns provide no fields.
    In aggregated rows, neither do outcome metrics such as CTR or cost.
    """
    column_names = sample.table.column_names
    label = _require_column(label, column_names, dataset.name) if label else _detect_label(sample)
    is_aggregated = bool(dataset.options.impressions_column)

    excluded_columns: dict[str, str] = {}
    if is_aggregated:
        for name in column_names:
            if is_outcome_metric_name(name) and name != label:
                excluded_columns[name] = "the name indicates a metric that depends on the clicks"
    for name in ignore:
        excluded_columns[_require_column(name, column_names, dataset.name)] = IGNORED_REASON
    for name in dataset.options.count_columns:
        count_column_name = _require_column(name, column_names, dataset.name)
        excluded_columns[count_column_name] = "a weight or impressions column"

    # In aggregated rows, a valid feature may predict which rows have any click, so the leakage
    # tests do not apply.
    clicks = None
    if not is_aggregated:
        is_click, _, _ = sample.get_label_masks(label)
        # If the label column holds lists, the mask has more items than rows. Truncate it here, so
        # that `label_batch` can reject that column later.
        clicks = is_click[: len(sample)]
    fields: list[Field] = []
    for name in column_names:
        if name == label or name in excluded_columns:
            continue
        column_fields, exclusion_reason = infer_fields(sample, name, clicks)
        if not column_fields:
            excluded_columns[name] = exclusion_reason
        # A derived field, such as `time_hour`, must not take the name of an existing column.
        fields += [
            field for field in column_fields if field.name == name or field.name not in column_names
        ]
    if not fields:
        reasons = "; ".join(f"{name}: {reason}" for name, reason in excluded_columns.items())
        raise InputError(
            f"{dataset.name} has no column to learn from ({reasons or 'only a label'}). "
            "Add columns that describe each impression, add more rows, or pass a --spec."
        )
    return ResolvedSpec(Spec(label, tuple(fields), tuple(column_names)), excluded_columns)


def _adapt_spec(
    spec: Spec, label: str | None, ignore: Sequence[str], count_columns: list[str]
) -> ResolvedSpec:
    """Set the label of `spec`, and remove the fields that must not be model inputs.

    The removed fields are those named in `label`, `ignore` or `count_columns` (the weight and
    impressions columns), and all fields that derive from them.
    """
    label = label or spec.label
    source_names = [source for field in spec.fields for source in field.sources]
    spec_names = [*spec.field_names, *source_names, *spec.columns]
    ignored_names = [_require_column(name, spec_names, source="The spec") for name in ignore]

    removed_names = {label, *ignored_names, *count_columns}
    for field in spec.fields:  # A field is listed after its sources, so one pass is enough.
        if removed_names.intersection(field.sources):
            removed_names.add(field.name)
    fields = tuple(field for field in spec.fields if field.name not in removed_names)
    if not fields:
        raise InputError("Every field of the spec is ignored. Retain at least one field.")

    # `spec.columns` names the columns of a file with no header, so rename the label there too.
    columns = spec.columns
    if label not in columns:
        columns = tuple(label if name == spec.label else name for name in columns)
    spec = msgspec.structs.replace(spec, label=label, fields=fields, columns=columns)
    try:
        FeaturePlan(spec)  # Building the plan validates the dependencies between fields.
    except InputError as error:
        raise InputError(f"In the spec, {error}.") from error
    return ResolvedSpec(spec, dict.fromkeys(ignored_names, IGNORED_REASON))


def _require_column(name: str, column_names: Sequence[str], source: str) -> str:
    """Return `name` as `column_names` spells it, or raise an error that lists the columns."""
    column_name = find_column_name(name, column_names)
    if column_name is None:
        available_names = quote_value(", ".join(dict.fromkeys(column_names)), max_length=300)
        raise InputError(f"{source} has no column {quote_value(name)}, only {available_names}.")
    return column_name


def _detect_label(sample: Batch) -> str:
    """Find the label by its name, or as the binary first column of a file with no header.

    Otherwise raise an `InputError` that suggests the binary columns. No other binary column is
    selected automatically, because a wrong label would silently train for the wrong outcome.
    """
    column_names: list[str] = sample.table.column_names
    for label_name in LABEL_COLUMN_NAMES:
        for name in column_names:
            if normalize_column_name(name) == label_name:
                return name
    binary_columns = [name for name in column_names if is_binary_column(sample, name)]
    if FIRST_UNNAMED_COLUMN in binary_columns:
        return FIRST_UNNAMED_COLUMN
    if binary_columns:
        suggestions = ", ".join(binary_columns[:_MAX_SUGGESTED_LABELS])
        hint = f"These columns hold only 0 and 1: {suggestions}."
    else:
        hint = "No column holds only 0 and 1."
    raise InputError(
        f'{sample.source} has no label: no column is named "click", "label" or similar. '
        f"Select it with --label COLUMN. {hint}"
    )
