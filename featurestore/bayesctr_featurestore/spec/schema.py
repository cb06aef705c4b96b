"""Define, validate and read the feature spec, which lists a model's fields and their encodings.

The attribute names are the keys of the TOML file that docs/reference/spec.md describes.
"""

from collections import Counter
from collections.abc import Iterable
from importlib import resources
from pathlib import Path
from typing import Annotated, Literal

import msgspec

from bayesctr_common.errors import InputError, quote_value

FieldKind = Literal[
    "category", "number", "sparse", "real", "hour", "weekday", "day",
    "cross", "count", "distinct", "likelihood",
]  # fmt: skip
RAW_KINDS = "category", "number", "sparse"
"""Kinds that read the column with the field's name. All other kinds are derived."""
TIME_KINDS = "hour", "weekday", "day"
"""Kinds that extract a part of a time."""
AGGREGATE_KINDS = "count", "distinct", "likelihood"
"""Kinds that aggregate over groups of training rows."""

_MIN_SOURCE_COUNTS = {"cross": 2, **dict.fromkeys(AGGREGATE_KINDS, 1)}
"""The minimum length of `Field.of` for each kind that requires it."""
_MAX_QUOTED_PATH_LENGTH = 200

_Separator = Annotated[str, msgspec.Meta(pattern=r"^[ -~]?\Z")]  # Empty, or printable ASCII.
_SourceNames = Annotated[tuple[str, ...], msgspec.Meta(max_length=16)]
_Alpha = Annotated[float, msgspec.Meta(gt=0, le=1e9)]


class Field(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """One feature of the model.

    Attributes:
        name: The field's name, which for `RAW_KINDS` is also the name of its column.
        kind: How the value is encoded or derived.
        separator: A printable ASCII character that splits a text into several values.
        of: The columns or earlier fields from which the field is derived.
        values: The columns or earlier fields whose distinct values a `distinct` field counts.
        alpha: The smoothing strength of a `likelihood` field: the row count at which a group's own
            click rate contributes half of the estimate. None selects the default.
        required: Whether to reject a row in which the field's column or any source is missing.
    """

    name: str = msgspec.field(name="name")
    kind: FieldKind = msgspec.field(name="kind")
    separator: _Separator = msgspec.field(name="separator", default="")
    of: _SourceNames = msgspec.field(name="of", default=())
    values: tuple[str, ...] = msgspec.field(name="values", default=())
    alpha: _Alpha | None = msgspec.field(name="alpha", default=None)
    required: bool = msgspec.field(name="required", default=False)

    def __post_init__(self) -> None:
        """Raise `InputError` if an attribute is missing or not allowed for the field's `kind`."""
        prefix = f"{quote_value(self.name)} is of kind {self.kind}, which"
        min_source_count = _MIN_SOURCE_COUNTS.get(self.kind, 0)
        if self.of and self.kind in RAW_KINDS:
            raise InputError(f"{prefix} takes no `of`")
        if len(self.of) > 1 and self.kind in ("real", *TIME_KINDS):
            raise InputError(f"{prefix} takes one column in `of`")
        if len(self.of) < min_source_count:
            raise InputError(f"{prefix} needs at least {min_source_count} in `of`")
        if self.separator and self.kind not in RAW_KINDS:
            raise InputError(f"{prefix} takes no `separator`")
        if self.values and self.kind != "distinct":
            raise InputError(f"{prefix} takes no `values`")
        if not self.values and self.kind == "distinct":
            raise InputError(f"{prefix} needs `values`, the columns to count")
        if self.alpha and self.kind != "likelihood":
            raise InputError(f"{prefix} takes no `alpha`")

    @property
    def sources(self) -> tuple[str, ...]:
        """The names that the field reads: `of` and `values`, or by default its own name."""
        return (*self.of, *self.values) or (self.name,)


class Table(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """An entity table, such as the attributes of each ad, which is joined to every row.

    Attributes:
        key: The name of the column on which the table is joined.
        columns: The columns that come from the table instead of from datasets or requests.
        file: The path or URI from which training reads the table.
    """

    key: str = msgspec.field(name="key")
    columns: Annotated[tuple[str, ...], msgspec.Meta(min_length=1)] = msgspec.field(name="columns")
    file: str = msgspec.field(name="file", default="")


class Spec(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """The label and the features of a model.

    Attributes:
        label: The column that holds the click label.
        fields: The features, in the order of their field indices.
        columns: The column names of files without a header. A request may contain these names
            even if no field reads them: /predict does not report them in `ignored_fields`.
        tables: The entity tables to join.
    """

    label: str = msgspec.field(name="label")
    fields: Annotated[tuple[Field, ...], msgspec.Meta(min_length=1)] = msgspec.field(name="fields")
    columns: tuple[str, ...] = msgspec.field(name="columns", default=())
    tables: tuple[Table, ...] = msgspec.field(name="tables", default=())

    def __post_init__(self) -> None:
        """Raise `InputError` for a duplicate or invalid name, or a field that reads the label."""
        table_columns = [name for table in self.tables for name in (table.key, *table.columns)]
        for names in (self.field_names, table_columns):
            for name, count in Counter([self.label, *names]).items():
                if count > 1:
                    raise InputError(f"{quote_value(name)} is used twice; use each name once")
        sources = [name for field in self.fields for name in field.sources]
        validate_names([self.label, *self.field_names, *sources, *self.columns, *table_columns])
        for field in self.fields:
            if self.label in field.sources:
                raise InputError(
                    f"{quote_value(field.name)} is derived from the label, which is target leakage"
                )

    @property
    def field_names(self) -> list[str]:
        """The names of `fields`, in order."""
        return [field.name for field in self.fields]

    def to_toml(self) -> str:
        """Return the spec as TOML text that `read_spec` accepts."""
        return msgspec.toml.encode(self).decode()


def validate_names(names: Iterable[str]) -> None:
    """Reject column names that Polars cannot export to Arrow.

    Args:
        names: Column or field names.

    Raises:
        InputError: A name contains a NUL character.
    """
    for name in names:
        if "\0" in name:
            raise InputError(f"The name {quote_value(name)} has a NUL character; rename it")


def read_spec(name_or_path: str | Path) -> Spec:
    """Read a built-in spec or a TOML file.

    Args:
        name_or_path: The name of a built-in spec, such as `avazu`, or the path of a TOML file.

    Returns:
        The spec, with relative table paths resolved against the directory of its file.

    Raises:
        InputError: The spec does not exist or is not valid.
    """
    builtin_directory = resources.files(__package__) / "builtin"
    builtin_files = {file.name.removesuffix(".toml"): file for file in builtin_directory.iterdir()}
    spec_file = builtin_files.get(str(name_or_path)) or Path(name_or_path)
    if not spec_file.is_file():
        raise InputError(
            f"There is no spec {quote_value(name_or_path, _MAX_QUOTED_PATH_LENGTH)}. "
            f"Pass a TOML file, or one of {', '.join(sorted(builtin_files))}."
        )
    try:
        spec = msgspec.toml.decode(spec_file.read_text("utf-8-sig"), type=Spec)
    except (ValueError, RecursionError) as error:
        raise InputError(
            f"{name_or_path}: {error}. `bayesctr spec LOG` prints a valid spec to start from."
        ) from error
    spec_directory = Path(name_or_path).parent
    table_files = [_resolve_table_file(table.file, spec_directory) for table in spec.tables]
    return with_table_files(spec, table_files)


def _resolve_table_file(file: str, spec_directory: Path) -> str:
    """Resolve a path against `spec_directory`. Return a URI or an empty string unchanged."""
    return file if not file or "://" in file else str(spec_directory / file)


def with_table_files(spec: Spec, files: Iterable[str]) -> Spec:
    """Return a copy of a spec in which each table's `file` is replaced.

    Args:
        spec: The spec to copy.
        files: The new `file` of each table, in order. Extra items are ignored, and a table without
            an item is omitted from the copy.
    """
    tables = tuple(
        Table(table.key, table.columns, file)
        for table, file in zip(spec.tables, files, strict=False)
    )
    return msgspec.structs.replace(spec, tables=tables)
