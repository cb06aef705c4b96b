"""Format the output of `bayesctr models`."""

from datetime import UTC, datetime

from bayesctr.formatting.terminal import Column, format_labeled_line, format_table
from bayesctr_featurestore.online_store.model_registry import VersionListing

_BYTES_PER_MEGABYTE = 1e6
_COLUMNS = [
    Column("Version"),
    Column("State", min_width=7),
    Column("Published (UTC)"),
    Column("Size", "right", min_width=9),
    Column("Model"),
]


def format_version_table(listing: VersionListing) -> str:
    """Format a row for each model version, followed by the results of the validation gate.

    Args:
        listing: The versions in the registry. If there are none, the result is a message that
            explains how to publish a model.
    """
    if not listing.records:
        return "No model is published. Run `bayesctr train LOG --publish`."
    rows = [
        [
            str(version),
            listing.get_state(version),
            f"{datetime.fromtimestamp(record.published_at, UTC):%Y-%m-%d %H:%M:%S}",
            f"{record.size_bytes / _BYTES_PER_MEGABYTE:.1f} MB",
            record.note,
        ]
        for version, record in listing.records.items()
    ]
    gate_lines = [
        format_labeled_line(f"Version {version}", record.gate_summary)
        for version, record in listing.records.items()
        if record.gate_summary
    ]
    lines = [format_table(_COLUMNS, rows)]
    if gate_lines:
        lines += ["", *gate_lines]
    return "\n".join(lines)
