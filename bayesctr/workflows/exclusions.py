"""Validate the options of `bayesctr exclude` and add the exclusion to the archive."""

from collections.abc import Sequence

from bayesctr_common.errors import InputError, quote_value
from bayesctr_featurestore.archive.exclusions import Exclusion
from bayesctr_featurestore.archive.storage import Archive
from bayesctr_featurestore.archive_columns import (
    EVENT_TIME_COLUMN,
    LATE_CLICK_COLUMN,
    RESERVED_COLUMNS,
)
from bayesctr_featurestore.encoding.timestamp_parser import parse_time


def add_exclusion(
    archive: Archive, start_time: str | None, end_time: str | None, conditions: Sequence[str]
) -> int:
    """Exclude archived events from retraining and from the learner's replay.

    No rows are deleted.

    Args:
        archive: Archive to add the exclusion to.
        start_time: Start of the time range (`--from`), in a format that `parse_time` accepts.
        end_time: End of the time range (`--to`), in a format that `parse_time` accepts.
        conditions: `FIELD=VALUE` strings (`--where`). An event must match all of them.

    Returns:
        The number of impressions already in the archive that the exclusion matches.

    Raises:
        InputError: `start_time` or `end_time` is missing, the range or a condition is invalid, or
            the archive does not exist.
    """
    if not (start_time and end_time):
        raise InputError("An exclusion requires both --from and --to.")
    value_by_field = _parse_conditions(conditions)
    exclusion = Exclusion(
        parse_time(start_time, "--from"), parse_time(end_time, "--to"), value_by_field
    )
    if exclusion.start_microseconds >= exclusion.end_microseconds:
        raise InputError("--from must be earlier than --to.")
    if archive.get_namespace() is None:  # No learner has initialized an archive at this URI.
        raise InputError(f"There is no archive at {archive.redacted_uri}. Set BAYESCTR_ARCHIVE.")
    impression_count = _count_matching_impressions(archive, exclusion)
    archive.add_exclusion(exclusion)
    return impression_count


def _parse_conditions(conditions: Sequence[str]) -> dict[str, str]:
    """Parse `FIELD=VALUE` strings into a dict of values by field name."""
    value_by_field = {}
    for condition in conditions:
        field_name, separator, value = condition.partition("=")
        if not (field_name and separator):
            raise InputError(f"--where is {quote_value(condition)}, expected FIELD=VALUE.")
        value_by_field[field_name] = value
    if len(value_by_field) < len(conditions):
        raise InputError("--where names a field twice. Add an exclusion for each value.")
    if reserved_names := value_by_field.keys() & RESERVED_COLUMNS:
        raise InputError(
            f"--where names {quote_value(reserved_names.pop())}, which is a reserved column of the "
            "archive. Name a field of the impressions."
        )
    return value_by_field


def _count_matching_impressions(archive: Archive, exclusion: Exclusion) -> int:
    """Count the archived impressions that `exclusion` matches.

    Raises:
        InputError: A field in `exclusion.conditions` is missing from every archive file that ends
            at or after the start of `exclusion`, and there is at least one such file.
    """
    # `last_join_offset` is the time at which the learner labeled the file's last row. A row is
    # labeled after its event time, so a file that ends before the exclusion starts has no match.
    columns_by_file = {
        file: set(archive.read_schema(file).columns)
        for file in archive.list_files()
        if file.last_join_offset >= exclusion.start_microseconds
    }
    archived_columns = {name for columns in columns_by_file.values() for name in columns}
    unknown_fields = exclusion.conditions.keys() - archived_columns
    if archived_columns and unknown_fields:
        raise InputError(
            f"The archive has no field {quote_value(unknown_fields.pop())} in its files after "
            "the --from time."
        )

    required_columns = {EVENT_TIME_COLUMN, LATE_CLICK_COLUMN, *exclusion.conditions}
    impression_count = 0
    for file, file_columns in columns_by_file.items():
        rows = archive.read_file(file, columns=list(required_columns & file_columns))
        # A late click is archived as a second row for an impression that is already counted.
        impressions = rows.filter(~rows[LATE_CLICK_COLUMN])
        impression_count += int(exclusion.match_rows(impressions).sum())
    return impression_count
