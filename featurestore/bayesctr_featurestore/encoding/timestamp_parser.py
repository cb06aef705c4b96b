"""Parse times into microseconds since 1970.

`parse_timestamp_bytes` accepts these formats, which are valid wherever bayesctr reads a time:

    ISO 8601, in UTC unless it has a zone     2024-05-10T09:30:00+02:00, 2024/05/10 09:30
    Unix time in s, ms, µs or ns              1715333400 (for the years 1973 to 2255)
    YYMMDDHH, or else YYYYMMDD                14102100
    YYYYMMDDhhmmss, optional milliseconds     20130606000104008

`parse_time`, for options and feedback events, also accepts relative times such as `7d` and the less
common ISO 8601 formats, and for the years 1970 to 2099 it tries YYYYMMDD before YYMMDDHH. A click
log column accepts only the formats above, so that its encoding never depends on the current time.
"""

import re
from datetime import UTC, datetime, timedelta

import numpy as np

from bayesctr_common.array_types import UInt8Array
from bayesctr_common.errors import InputError, quote_value
from bayesctr_common.kernels.jit import as_runtime_value, gil_kernel, inline_kernel, noinline_kernel
from bayesctr_common.timestamps import (
    MICROSECONDS_PER_DAY,
    MICROSECONDS_PER_HOUR,
    MICROSECONDS_PER_MILLISECOND,
    MICROSECONDS_PER_MINUTE,
    MICROSECONDS_PER_SECOND,
    UNIX_EPOCH,
    get_current_microseconds,
)
from bayesctr_featurestore.encoding.decimal_parser import LOWERCASE_BIT, parse_number

INVALID_TIMESTAMP = -(1 << 62)
"""The sentinel that a kernel returns for a text that is not a time."""

_SPACE, _PLUS, _COMMA, _MINUS, _POINT, _SLASH, _COLON, _ZERO, _NINE = b" +,-./:09"
_LOWERCASE_T, _LOWERCASE_Z, _LOWERCASE_U, _LOWERCASE_C = b"tzuc"
_DATE_LENGTH = len("YYYY-MM-DD")
_COMPACT_DATETIME_LENGTH = len("YYYYMMDDhhmmss")
_MILLISECOND_DIGIT_COUNT = 3
_DAYS_IN_MONTH = 31, 28, 31, 30, 31, 30, 31, 31, 30, 31, 30, 31
_DAYS_BEFORE_MONTH = tuple(sum(_DAYS_IN_MONTH[:month]) for month in range(12))
_MIN_YEAR = 1900

_EPOCH_UNIT_MICROSECONDS = (1e6, 1e3, 1.0, 1e-3)
"""The microseconds in each unit of a Unix time: second, millisecond, microsecond and nanosecond."""
_MIN_EPOCH_MICROSECONDS = 1e14
_MAX_EPOCH_MICROSECONDS = 9e15
"""The range of Unix times that `_parse_numeric` accepts: the years 1973 to 2255. A number is in the
range in at most one unit, so the range determines the number's unit."""

_RELATIVE_UNIT_MICROSECONDS = {
    "s": MICROSECONDS_PER_SECOND,
    "m": MICROSECONDS_PER_MINUTE,
    "h": MICROSECONDS_PER_HOUR,
    "d": MICROSECONDS_PER_DAY,
}
_RELATIVE_PATTERN = re.compile(r"\d{1,4}[smhd]")
_SECONDS_OR_MILLISECONDS_PATTERN = re.compile(r"\d{9,13}(\.\d*)?")
_MAX_EPOCH_SECONDS = 1e11
"""The largest Unix time that `parse_time` reads as seconds (in the year 5138). It reads a larger
number as milliseconds."""
_BASIC_DATE_PATTERN = re.compile(r"(19[7-9]\d|20\d\d)(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])")
"""YYYYMMDD from 1970 to 2099, which `parse_time` prefers to YYMMDDHH."""
_ONE_MICROSECOND = timedelta(microseconds=1)
_MAX_TIMESTAMP = (datetime.max.replace(tzinfo=UTC) - UNIX_EPOCH) // _ONE_MICROSECOND


def parse_time(value: str | float, name: str) -> int:
    """Parse the time in a command-line option or a feedback event.

    Args:
        value: A time in any format of this module, `now`, or a duration before now such as `7d`.
        name: The name of the option or event field, for the error message.

    Returns:
        Microseconds since 1970.

    Raises:
        InputError: `value` is not a time, or is after the year 9999.

    >>> values = ["2024-05-10T02:00+02:00", "2024/05/10", 1715299200000]
    >>> {parse_time(value, "--since") for value in values}
    {1715299200000000}
    """
    text = str(value).strip()
    if text == "now":
        return get_current_microseconds()
    if _RELATIVE_PATTERN.fullmatch(text):
        return get_current_microseconds() - int(text[:-1]) * _RELATIVE_UNIT_MICROSECONDS[text[-1]]
    if _SECONDS_OR_MILLISECONDS_PATTERN.fullmatch(text):  # Not limited to the years 1973 to 2255.
        number = float(text)
        if number > _MAX_EPOCH_SECONDS:
            return round(number * MICROSECONDS_PER_MILLISECOND)
        return round(number * MICROSECONDS_PER_SECOND)
    if not _BASIC_DATE_PATTERN.fullmatch(text):
        timestamp = _parse_buffer(np.frombuffer(text.encode(errors="replace"), np.uint8))
        if INVALID_TIMESTAMP < timestamp <= _MAX_TIMESTAMP:
            return timestamp
    try:  # The rest of ISO 8601, such as 20240510T0930 and week dates.
        time = datetime.fromisoformat(text)
        utc_time = time.replace(tzinfo=time.tzinfo or UTC).astimezone(UTC)
    except (ValueError, OverflowError) as error:
        raise InputError(
            f"{name} is {quote_value(value)}, expected a time: 2024-05-10T09:30:00Z, "
            "seconds or milliseconds since 1970, or a duration before now such as 7d."
        ) from error
    return (utc_time - UNIX_EPOCH) // _ONE_MICROSECOND


@gil_kernel
def _parse_buffer(data: UInt8Array) -> int:
    """Make `parse_timestamp_bytes` callable from Python."""
    return parse_timestamp_bytes(data, as_runtime_value(0), len(data))


@inline_kernel
def parse_timestamp_bytes(data: UInt8Array, start: int, end: int) -> int:
    """Parse `data[start:end]` in any of the formats that the module docstring lists.

    Args:
        data: UTF-8 bytes.
        start: Offset of the first byte of the trimmed text.
        end: Offset after the last byte of the trimmed text.

    Returns:
        Microseconds since 1970, or `INVALID_TIMESTAMP`.
    """
    has_date_separators = (
        end - start >= _DATE_LENGTH
        and data[start + 4] == data[start + 7]
        and data[start + 4] in (_MINUS, _SLASH)
    )
    if has_date_separators:
        return _parse_iso(data, start, end)
    return _parse_numeric(data, start, end)


@inline_kernel
def _parse_numeric(data: UInt8Array, start: int, end: int) -> int:
    """Parse YYMMDDHH, YYYYMMDD, YYYYMMDDhhmmss with optional milliseconds, or a Unix time."""
    number = parse_number(data, start, end)
    if 1e7 <= number < 1e8:  # Eight digits: YYMMDDHH, or else YYYYMMDD.
        digits = int(number + 0.5)  # Round, because `parse_number` is not exact.
        two_digit_year, month, day = _split_digit_pairs(digits // 100)
        timestamp = _convert_calendar_time(2000 + two_digit_year, month, day, digits % 100, 0, 0)
        if timestamp != INVALID_TIMESTAMP:
            return timestamp
        year, month, day = _split_digit_pairs(digits)
        return _convert_calendar_time(year, month, day, 0, 0, 0)

    digits = _parse_digits(data, start, start + _COMPACT_DATETIME_LENGTH, end)
    if (  # YYYYMMDDhhmmss, with optional milliseconds.
        end - start
        in (_COMPACT_DATETIME_LENGTH, _COMPACT_DATETIME_LENGTH + _MILLISECOND_DIGIT_COUNT)
        and digits >= 0
    ):
        year, month, day = _split_digit_pairs(digits // 10**6)
        hour, minute, second = _split_digit_pairs(digits % 10**6)
        timestamp = _convert_calendar_time(year, month, day, hour, minute, second)
        milliseconds = _parse_digits(data, start + _COMPACT_DATETIME_LENGTH, end, end)
        if timestamp == INVALID_TIMESTAMP or milliseconds < 0:
            return INVALID_TIMESTAMP
        return timestamp + MICROSECONDS_PER_MILLISECOND * milliseconds

    for unit_microseconds in _EPOCH_UNIT_MICROSECONDS:
        if _MIN_EPOCH_MICROSECONDS <= number * unit_microseconds < _MAX_EPOCH_MICROSECONDS:
            return int(np.rint(number * unit_microseconds))
    return INVALID_TIMESTAMP


@inline_kernel
def _split_digit_pairs(digits: int) -> tuple[int, int, int]:
    """Split off the last two pairs of decimal digits: 20240510 becomes (2024, 5, 10)."""
    return digits // 10**4, digits // 100 % 100, digits % 100


@inline_kernel
def _parse_iso(data: UInt8Array, start: int, end: int) -> int:
    """Parse YYYY-MM-DD or YYYY/MM/DD with an optional time of day and zone (default UTC)."""
    year = _parse_digits(data, start, start + 4, end)
    month = _parse_digits(data, start + 5, start + 7, end)
    day = _parse_digits(data, start + 8, start + 10, end)
    offset = start + _DATE_LENGTH

    hour = minute = second = microseconds = 0
    if offset < end and (data[offset] == _SPACE or data[offset] | LOWERCASE_BIT == _LOWERCASE_T):
        hour = _parse_digits(data, offset + 1, offset + 3, end)
        minute, offset = _parse_optional_digit_pair(data, offset + 3, end)
        second, offset = _parse_optional_digit_pair(data, offset, end)
    if offset < end and data[offset] in (_POINT, _COMMA):  # Fractional seconds.
        offset += 1
        digit_microseconds = MICROSECONDS_PER_SECOND // 10  # The first digit is tenths of a second.
        while offset < end and _ZERO <= data[offset] <= _NINE:
            microseconds += digit_microseconds * (data[offset] - _ZERO)
            digit_microseconds //= 10
            offset += 1
    if offset < end and data[offset] == _SPACE:
        offset += 1
    utc_offset_minutes, offset = _parse_zone(data, offset, end)

    timestamp = _convert_calendar_time(year, month, day, hour, minute, second)
    if timestamp == INVALID_TIMESTAMP or offset != end:
        return INVALID_TIMESTAMP
    return timestamp + microseconds - MICROSECONDS_PER_MINUTE * utc_offset_minutes


@inline_kernel
def _parse_zone(data: UInt8Array, start: int, end: int) -> tuple[int, int]:
    """Parse `Z`, `UTC` or ±hh[:mm].

    Return the minutes ahead of UTC and the byte offset after the zone, or (0, `start`) if there is
    no valid zone.
    """
    if start + 1 == end and data[start] | LOWERCASE_BIT == _LOWERCASE_Z:
        return 0, end
    if (
        start + 3 == end
        and data[start] | LOWERCASE_BIT == _LOWERCASE_U
        and data[start + 1] | LOWERCASE_BIT == _LOWERCASE_T
        and data[start + 2] | LOWERCASE_BIT == _LOWERCASE_C
    ):
        return 0, end
    hours = _parse_digits(data, start + 1, start + 3, end)
    if 0 <= hours < 24 and data[start] in (_PLUS, _MINUS):
        minutes, next_offset = _parse_optional_digit_pair(data, start + 3, end)
        sign = 1 if data[start] == _PLUS else -1
        if minutes < 60:
            return sign * (60 * hours + minutes), next_offset
    return 0, start


@inline_kernel
def _parse_optional_digit_pair(data: UInt8Array, start: int, end: int) -> tuple[int, int]:
    """Parse two digits after an optional colon.

    Return their value and the byte offset after them, or (0, `start`) if there are no such digits.
    """
    digits_start = start + (start < end and data[start] == _COLON)
    value = _parse_digits(data, digits_start, digits_start + 2, end)
    return (0, start) if value < 0 else (value, digits_start + 2)


@noinline_kernel
def _parse_digits(data: UInt8Array, start: int, digits_end: int, text_end: int) -> int:
    """Parse `data[start:digits_end]` as an integer.

    Return -1 if that range contains a non-digit or extends past `text_end`.
    """
    value = 0
    for offset in range(start, digits_end):
        if offset >= text_end or not _ZERO <= data[offset] <= _NINE:
            return -1
        value = 10 * value + (data[offset] - _ZERO)
    return value


@noinline_kernel
def _convert_calendar_time(
    year: int, month: int, day: int, hour: int, minute: int, second: int
) -> int:
    """Return a UTC date and time as microseconds since 1970, or `INVALID_TIMESTAMP`."""
    is_valid_time = 0 <= hour < 24 and minute < 60 and second <= 60  # 60 is a leap second.
    if not (year >= _MIN_YEAR and 1 <= month <= 12 and is_valid_time):
        return INVALID_TIMESTAMP
    is_leap_year = year % 4 == 0 and (year % 100 != 0 or year % 400 == 0)
    if not 1 <= day <= _DAYS_IN_MONTH[month - 1] + (month == 2 and is_leap_year):
        return INVALID_TIMESTAMP
    # Count the multiples of 4, 100 and 400 among the years from 1970 to `year - 1`.
    leap_days_since_1970 = (year - 1969) // 4 - (year - 1901) // 100 + (year - 1601) // 400
    days_before_year = 365 * (year - 1970) + leap_days_since_1970
    days_before_month = _DAYS_BEFORE_MONTH[month - 1] + (month > 2 and is_leap_year)
    return (
        (days_before_year + days_before_month + day - 1) * MICROSECONDS_PER_DAY
        + hour * MICROSECONDS_PER_HOUR
        + minute * MICROSECONDS_PER_MINUTE
        + second * MICROSECONDS_PER_SECOND
    )
