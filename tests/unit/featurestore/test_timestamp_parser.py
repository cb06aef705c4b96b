"""Test the time formats of click log columns, command-line options and feedback events."""

from datetime import UTC, datetime, timedelta, timezone

import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bayesctr_common.errors import InputError
from bayesctr_common.timestamps import (
    MICROSECONDS_PER_DAY,
    MICROSECONDS_PER_HOUR,
    MICROSECONDS_PER_MILLISECOND,
    MICROSECONDS_PER_SECOND,
    format_time,
    get_current_microseconds,
)
from bayesctr_featurestore.batches.batch import Batch
from bayesctr_featurestore.batches.timestamps import find_row_timestamps, parse_timestamp_column
from bayesctr_featurestore.encoding.timestamp_parser import parse_time

TIMES = st.datetimes(datetime(2010, 1, 1), datetime(2099, 1, 1), timezones=st.just(UTC))
# UTC-12:00 to UTC+14:00, in steps of 15 minutes.
ZONES = st.integers(-48, 56).map(
    lambda quarter_hours: timezone(timedelta(minutes=15 * quarter_hours))
)


def create_batch(time_texts):
    return Batch(pl.DataFrame({"time": time_texts}).to_arrow(), source="", format_location=str)


def parse_time_texts(time_texts):
    """Parse `time_texts` as a column. Return microseconds since 1970, or None if it is invalid."""
    timestamps = parse_timestamp_column(create_batch(time_texts), "time")
    return None if timestamps is None else timestamps.tolist()


def generate_time_formats(time, zone):
    """Yield (texts, expected timestamp) for each precision in which `time` can be written."""
    microseconds = (time - datetime(1970, 1, 1, tzinfo=UTC)) // timedelta(microseconds=1)
    seconds = microseconds // MICROSECONDS_PER_SECOND
    local_time = time.astimezone(zone)
    texts_by_precision_microseconds = {
        1: [
            local_time.isoformat(),
            f"{local_time:%Y-%m-%d %H:%M:%S.%f%z}",
            f"{time:%Y/%m/%d %T.%f UTC}",
        ],
        MICROSECONDS_PER_MILLISECOND: [
            f"{microseconds // 1000}",
            f"{time:%Y%m%d%H%M%S%f}"[: len("YYYYMMDDhhmmssSSS")],
        ],
        MICROSECONDS_PER_SECOND: [
            f"{seconds}",
            f"{seconds}.0",
            f"{time:%Y-%m-%dT%TZ}",
            f"{time:%Y%m%d%H%M%S}",
        ],
        MICROSECONDS_PER_HOUR: [f"{time:%y%m%d%H}"],
        MICROSECONDS_PER_DAY: [f"{time:%Y-%m-%d}"],
    }
    for precision_microseconds, texts in texts_by_precision_microseconds.items():
        yield texts, microseconds // precision_microseconds * precision_microseconds


@given(TIMES, ZONES)
def test_parse_timestamp_column_accepts_every_time_format(time, zone):
    for texts, expected in generate_time_formats(time, zone):
        assert parse_time_texts(texts) == [expected] * len(texts)


# In 2019 and 2020, a YYMMDDHH text can also be a valid YYYYMMDD date, which `parse_time` prefers.
@given(TIMES.filter(lambda time: time.year not in (2019, 2020)), ZONES)
def test_parse_time_accepts_every_column_format(time, zone):
    for texts, expected in generate_time_formats(time, zone):
        assert [parse_time(text, "--since") for text in texts] == [expected] * len(texts)


@pytest.mark.parametrize(
    "text",
    [
        "2023-02-29",
        "10/05/2024",
        "2024-05-10 25:00",
        "2024-05-10T09:30+99:00",
        "2024-05-10 09:30 UXC",
        "20130606000104abc",
        "14",
        "soon",
    ],
)
def test_parse_timestamp_column_and_parse_time_reject_invalid_times(text):
    assert parse_time_texts([text]) is None
    with pytest.raises(InputError, match=r"--since is .*, expected a time"):
        parse_time(text, "--since")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("20110512", "2011-05-12T00:00:00Z"),  # YYYYMMDD, although it is also a valid YYMMDDHH.
        ("20240510T0930", "2024-05-10T09:30:00Z"),
        ("2024-W19-5", "2024-05-10T00:00:00Z"),
        ("9999999999", "2286-11-20T17:46:39Z"),
    ],
)
def test_parse_time_accepts_other_iso_8601_formats_and_unix_times_after_2255(text, expected):
    assert format_time(parse_time(text, "--to")) == expected


@pytest.mark.parametrize(
    ("text", "age_microseconds"), [("now", 0), ("7d", 7 * MICROSECONDS_PER_DAY)]
)
def test_relative_time_is_accepted_by_parse_time_but_not_in_columns(text, age_microseconds):
    start = get_current_microseconds()
    assert start <= parse_time(text, "--since") + age_microseconds <= get_current_microseconds()
    assert parse_time_texts([text]) is None


def test_parse_time_rejects_time_after_year_9999():
    with pytest.raises(InputError, match="expected a time"):
        parse_time("9999-12-31T23:59:59-23:59", "--to")


def test_find_row_timestamps_returns_zero_for_missing_time():
    timestamps = find_row_timestamps(
        create_batch(["1715333400", "", "1715333300"]), spec_time_column=None
    )
    assert (timestamps // MICROSECONDS_PER_SECOND).tolist() == [1715333400, 0, 1715333300]
