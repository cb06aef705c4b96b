"""Parse libFM's `label index:value ...` and libffm's `label field:index:value ...` rows."""

import re
from functools import partial

import polars as pl

from bayesctr_common.errors import InputError, quote_value
from bayesctr_featurestore.batches.batch import Batch
from bayesctr_featurestore.batches.dataframes import polars_to_arrow
from bayesctr_featurestore.formats.text_chunks import TextChunk
from bayesctr_featurestore.spec.schema import Field, Spec

LIBFM_SPEC = Spec("label", (Field("features", "sparse", separator=" "),))
"""The spec of every libFM file: one field that holds all `index:value` tokens of a row."""

MAX_LIBFFM_FIELD_COUNT = 1000
"""The maximum number of libffm fields. `_LIBFFM_TOKEN_PATTERN` allows field numbers up to 999."""

_DETECTION_CHARACTERS = 4096
"""The number of leading characters from which the format is detected."""
# Both start patterns match an optional label, and then the first token of the row.
_LIBFM_START_PATTERN = re.compile(
    r"""(?: [ \t]* (?:[-+.\d]+ [ \t]*)? (?:\#.*)? \n )*+  # comments, and rows with no pairs
        [ \t]* (?:[-+.\d]+ [ \t]+)? (?:qid|-?\d+) : [^\s,;:]* (?:\s|$)""",
    re.VERBOSE,
)
_LIBFFM_START_PATTERN = re.compile(
    r"\s*([-+.\d]+[ \t]+)?\d+:\d+:[-+.\de]+([ \t]+\d+:\d+:|[ \t]*\n)"
)
_LIBFFM_TOKEN_PATTERN = r"^[0-9]{1,3}:[^:]+:[^:]+$"


def is_libffm(text: str) -> bool:
    """Return whether a file starts with an optional label and `field:index:value` tokens.

    Args:
        text: The start of the file.
    """
    return _LIBFFM_START_PATTERN.match(text[:_DETECTION_CHARACTERS] + "\n") is not None


def is_libfm(text: str) -> bool:
    """Return whether a file starts with an optional label and `index:value` tokens.

    Comments, blank lines and rows that have only a label may precede the first row with tokens.

    >>> is_libfm("# a comment\\n-1 5:1 9:0.5"), is_libfm("click\\ttime\\n1\\t12:30")
    (True, False)

    Args:
        text: The start of the file.
    """
    return _LIBFM_START_PATTERN.match(text[:_DETECTION_CHARACTERS]) is not None


def parse_libfm(chunk: TextChunk) -> Batch:
    """Parse libFM rows into the columns `label` and `features`.

    Args:
        chunk: The rows. Their `index:value` tokens remain text, which the encoder parses.

    Raises:
        InputError: If a token has no colon.
    """
    rows = _split_labels_from_features(chunk)
    token_without_colon = pl.col("features").str.extract(r"(?:^| )([^ :]+)(?: |$)")
    invalid_tokens = rows.select("line_index", token_without_colon).drop_nulls()
    if len(invalid_tokens):
        line_index, token = invalid_tokens.row(0)
        raise InputError(
            f"{chunk.format_location(line_index)} has {quote_value(token)}, expected index:value."
        )
    return Batch(
        table=polars_to_arrow(rows.select("label", "features")),
        source=chunk.source,
        format_location=partial(_format_row_location, chunk, rows["line_index"]),
        implied_spec=LIBFM_SPEC,
    )


def parse_libffm(chunk: TextChunk) -> Batch:
    """Parse libffm rows into the columns `label`, `field_0`, `field_1` and so on.

    Args:
        chunk: The rows. Each field that occurs in them becomes a column of `index:value` tokens.

    Raises:
        InputError: If a token is not `field:index:value`, or its field number is too large.
    """
    rows = _split_labels_from_features(chunk)
    token = pl.col("features")  # After `explode`, each row of this column holds one token.
    tokens = rows.select("line_index", token.str.split(" ")).explode("features").filter(token != "")
    invalid_tokens = tokens.filter(~token.str.contains(_LIBFFM_TOKEN_PATTERN))
    if len(invalid_tokens):
        line_index, invalid_token = invalid_tokens.row(0)
        raise InputError(
            f"{chunk.format_location(line_index)} has {quote_value(invalid_token)}, expected "
            f"field:index:value with a field number below {MAX_LIBFFM_FIELD_COUNT:,}."
        )

    # A pair is the `index:value` part of a token.
    field_and_pair = token.str.splitn(":", 2).struct
    tokens = tokens.select(
        "line_index", field=field_and_pair[0].cast(pl.Int32), pair=field_and_pair[1]
    )
    frame = rows.select("line_index", "label")
    for (field_number,), field_tokens in sorted(tokens.partition_by("field", as_dict=True).items()):
        joined_pairs = pl.col("pair").str.join(" ").alias(f"field_{field_number}")
        field_column = field_tokens.group_by("line_index").agg(joined_pairs)
        frame = frame.join(field_column, on="line_index", how="left", maintain_order="left")
    frame = frame.drop("line_index")
    fields = tuple(Field(name, "sparse", separator=" ") for name in frame.columns[1:])
    return Batch(
        table=polars_to_arrow(frame),
        source=chunk.source,
        format_location=partial(_format_row_location, chunk, rows["line_index"]),
        implied_spec=Spec("label", fields),
        allows_missing_columns=True,
    )


def _split_labels_from_features(chunk: TextChunk) -> pl.DataFrame:
    """Return the columns `line_index`, `label` and `features` for each non-blank line.

    Comments and query ids (`qid:` tokens) are removed. The label is null if the row has none, and
    loses any leading plus sign. `features` is the rest of the line.
    """
    text = pl.col("text")
    return (
        pl.DataFrame({"text": chunk.text.replace("\t", " ").split("\n")})
        .with_row_index("line_index")
        .with_columns(text.str.replace_all(r"#.*| qid:\d+", "").str.strip_chars())
        .filter(text != "")
        .select(
            "line_index",
            label=text.str.extract(r"^\+?([^ :]+)(?: |$)"),
            features=text.str.replace(r"^[^ :]+(?: |$)", ""),
        )
    )


def _format_row_location(chunk: TextChunk, line_indices: pl.Series, row_index: int) -> str:
    """Format the location of a row. `line_indices` has the line index in `chunk` of each row."""
    return chunk.format_location(line_indices[int(row_index)])
