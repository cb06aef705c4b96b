"""Compile a spec into a plan: the columns to read, and the steps that derive the other fields.

The plan identifies each input column and each step's result by a field index. The spec's fields
have the first indices, in spec order. Auxiliary fields, which the model does not score, follow:
columns that are only sources of other fields, and the results of `GROUP` and `SINGLE_VALUE` steps.
"""

from typing import Literal, NamedTuple

from bayesctr_common.errors import InputError, quote_value
from bayesctr_featurestore.spec.schema import AGGREGATE_KINDS, TIME_KINDS, Field, Spec

ValueType = Literal["category", "number", "sparse", "time"]
"""How the encoder parses the text of a column."""

# The kinds of derivation step. REAL, COUNT and LIKELIHOOD need statistics of the training data.
REQUIRE = 0  # Report an error if the source is missing.
JOIN = 1  # Look up a column of an entity table by the source's key.
HOUR = 2  # Extract the hour of day from a time.
WEEKDAY = 3  # Extract the day of the week from a time.
DAY = 4  # Extract the date from a time.
CROSS = 5  # Form the Cartesian product of the sources' values.
GROUP = 6  # Hash all values of the sources into one group key.
SINGLE_VALUE = 7  # Copy the source's key, or "missing" if it has several values.
REAL = 8  # Standardize a number.
COUNT = 9  # Look up a group's row count or distinct count.
LIKELIHOOD = 10  # Look up a group's feature value, which is based on its smoothed click rate.

_STEP_KIND_BY_FIELD_KIND = {"hour": HOUR, "weekday": WEEKDAY, "day": DAY, "cross": CROSS}
"""The step kind of each field kind that needs only one step."""
_RAW_VALUE_TYPES: dict[str, ValueType] = {
    "category": "category",
    "number": "number",
    "sparse": "sparse",
}
"""The value type of each field kind that is read directly from a column."""


class InputColumn(NamedTuple):
    """A column that the encoder reads from a dataset, a request or an entity table.

    Attributes:
        name: The column's name, with dots for nested JSON objects.
        value_type: How the column's text is parsed.
        separator: The character that splits a text into several values, or "" for none.
    """

    name: str
    value_type: ValueType = "category"
    separator: str = ""


class DerivationStep(NamedTuple):
    """One operation of a plan.

    Attributes:
        kind: One of the step kinds, from `REQUIRE` to `LIKELIHOOD`.
        field_index: The index of the field that the step computes or, for `REQUIRE`, checks.
        sources: The indices of the fields that the step reads.
    """

    kind: int
    field_index: int
    sources: tuple[int, ...]


class FeaturePlan:
    """The input columns and derivation steps of a spec.

    Attributes:
        spec: The spec from which the plan was compiled.
        total_field_count: The number of spec fields plus auxiliary fields.
        inputs: The columns to read from a dataset or request, by field index.
        table_inputs: The columns to read from the entity tables, as
            `table_inputs[key_column_name][field_index]`. Each table's key column is first.
        steps: The derivation steps, in execution order.
    """

    def __init__(self, spec: Spec) -> None:
        """Compile a spec.

        Args:
            spec: The feature spec.

        Raises:
            InputError: Two fields read one column with different value types or separators, or a
                field has an invalid source.
        """
        self.spec = spec
        self.total_field_count = len(spec.fields)
        self.inputs: dict[int, InputColumn] = {}
        self.table_inputs: dict[str, dict[int, InputColumn]] = {
            table.key: {} for table in spec.tables
        }
        self.steps: list[DerivationStep] = []

        self._columns = _resolve_columns(spec)
        self._field_index_by_column = {
            field.name: field_index
            for field_index, field in enumerate(spec.fields)
            if field.kind in _RAW_VALUE_TYPES
        }
        self._planned_field_index_by_name: dict[str, int] = {}
        self._field_index_by_auxiliary_step: dict[tuple[int, ...], int] = {}

        for table in spec.tables:
            key_field_index = self._add_column(table.key)
            self.table_inputs[table.key][key_field_index] = self._columns[table.key]
        for field_index, field in enumerate(spec.fields):
            self._add_field(field_index, field)

    @property
    def time_column(self) -> str | None:
        """The name of the first input column that is parsed as a time, if any."""
        for column in self.inputs.values():
            if column.value_type == "time":
                return column.name
        return None

    def _add_field(self, field_index: int, field: Field) -> None:
        """Add the input columns and the steps of one spec field."""
        sources: tuple[int, ...]
        if field.kind in _RAW_VALUE_TYPES:
            sources = (self._add_column(field.name),)
        elif field.kind in (*TIME_KINDS, "real"):
            sources = (self._add_column(field.sources[0]),)
        else:
            sources = tuple(self._add_source(name, field) for name in (*field.of, *field.values))
        if field.required:
            self.steps += [DerivationStep(REQUIRE, source, (source,)) for source in sources]

        if field.kind in _STEP_KIND_BY_FIELD_KIND:
            self.steps.append(
                DerivationStep(_STEP_KIND_BY_FIELD_KIND[field.kind], field_index, sources)
            )
        elif field.kind == "real":
            number_field_index = self._add_auxiliary_step(SINGLE_VALUE, sources)
            self.steps.append(DerivationStep(REAL, field_index, (number_field_index,)))
        elif field.kind == "likelihood":
            # Each prefix of the sources defines a grouping. The longest prefix is first.
            groupings = [sources[:length] for length in range(len(sources), 0, -1)]
            self._add_aggregate_step(LIKELIHOOD, field_index, groupings)
        elif field.kind == "count":
            self._add_aggregate_step(COUNT, field_index, [sources])
        elif field.kind == "distinct":
            # The first grouping is the group that serving looks up. The second has a key for each
            # (group, value) pair, from which training counts the distinct values of each group.
            self._add_aggregate_step(COUNT, field_index, [sources[: len(field.of)], sources])
        self._planned_field_index_by_name[field.name] = field_index

    def _add_aggregate_step(
        self, kind: int, field_index: int, groupings: list[tuple[int, ...]]
    ) -> None:
        """Add a `GROUP` step for each grouping, and then a step that reads the group keys."""
        group_field_indices = tuple(
            self._add_auxiliary_step(GROUP, sources) for sources in groupings
        )
        self.steps.append(DerivationStep(kind, field_index, group_field_indices))

    def _add_source(self, name: str, derived_field: Field) -> int:
        """Return the field index of the source `name` of `derived_field`.

        If no earlier field has that name, add it as a column. Raise `InputError` if the source is
        a sparse, real or aggregate field, or a derived field that is declared later.
        """
        is_planned = name in self._planned_field_index_by_name
        source_index = (
            self._planned_field_index_by_name[name] if is_planned else self._add_column(name)
        )
        if source_index < len(self.spec.fields):
            source_kind = self.spec.fields[source_index].kind
            if source_kind in ("sparse", "real", *AGGREGATE_KINDS):
                raise InputError(
                    f"{quote_value(derived_field.name)} cannot be derived from "
                    f"{quote_value(name)}, a {source_kind} field"
                )
        elif name in self.spec.field_names and not is_planned and name != derived_field.name:
            raise InputError(
                f"declare {quote_value(name)} before {quote_value(derived_field.name)}, "
                "which is derived from it"
            )
        return source_index

    def _add_column(self, name: str) -> int:
        """Add a column as an input or a table join if it is new, and return its field index."""
        if name not in self._field_index_by_column:
            self._field_index_by_column[name] = self._allocate_field_index()
        field_index = self._field_index_by_column[name]
        table_key = next((table.key for table in self.spec.tables if name in table.columns), None)
        if table_key is None:
            self.inputs[field_index] = self._columns[name]
        elif field_index not in self.table_inputs[table_key]:
            self.table_inputs[table_key][field_index] = self._columns[name]
            self.steps.append(
                DerivationStep(JOIN, field_index, (self._field_index_by_column[table_key],))
            )
        return field_index

    def _add_auxiliary_step(self, kind: int, sources: tuple[int, ...]) -> int:
        """Add a step that computes an auxiliary field, and return that field's index.

        If a step with the same `kind` and `sources` exists, reuse its field.
        """
        signature = (kind, *sources)
        if signature not in self._field_index_by_auxiliary_step:
            field_index = self._allocate_field_index()
            self._field_index_by_auxiliary_step[signature] = field_index
            self.steps.append(DerivationStep(kind, field_index, sources))
        return self._field_index_by_auxiliary_step[signature]

    def _allocate_field_index(self) -> int:
        """Reserve and return the index of a new auxiliary field."""
        self.total_field_count += 1
        return self.total_field_count - 1


def _resolve_columns(spec: Spec) -> dict[str, InputColumn]:
    """Return each column that `spec` reads, by name. A column's default value type is category.

    Raise `InputError` if one column is read with different value types or separators.
    """
    typed_columns = {table.key: InputColumn(table.key) for table in spec.tables}
    for field in spec.fields:
        if field.kind in _RAW_VALUE_TYPES:
            column = InputColumn(field.name, _RAW_VALUE_TYPES[field.kind], field.separator)
        elif field.kind in TIME_KINDS:
            column = InputColumn(field.sources[0], "time")
        elif field.kind == "real":
            column = InputColumn(field.sources[0], "number")
        else:
            continue
        earlier_column = typed_columns.setdefault(column.name, column)
        if earlier_column != column:
            raise InputError(
                f"{quote_value(column.name)} is read as a {earlier_column.value_type} and as a "
                f"{column.value_type}; keep one of its uses"
            )
    source_names = (name for field in spec.fields for name in (*field.of, *field.values))
    return {name: InputColumn(name) for name in source_names} | typed_columns
