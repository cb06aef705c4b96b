"""Define time units, read the clock and format timestamps.

A timestamp is a number of microseconds since 1970 (UTC).
"""

import time
from datetime import UTC, datetime, timedelta

MICROSECONDS_PER_MILLISECOND = 1000
MICROSECONDS_PER_SECOND = 1_000_000
MICROSECONDS_PER_MINUTE = 60 * MICROSECONDS_PER_SECOND
MICROSECONDS_PER_HOUR = 60 * MICROSECONDS_PER_MINUTE
MICROSECONDS_PER_DAY = 24 * MICROSECONDS_PER_HOUR
SECONDS_PER_DAY = 86_400
_NANOSECONDS_PER_MICROSECOND = 1000

UNIX_EPOCH = datetime.fromtimestamp(0, UTC)


def get_current_microseconds() -> int:
    """Return the wall-clock time in microseconds since 1970."""
    return time.time_ns() // _NANOSECONDS_PER_MICROSECOND


def format_time(microseconds: int) -> str:
    """Format a timestamp as ISO 8601 in UTC, truncated to seconds.

    Args:
        microseconds: Microseconds since 1970.

    Returns:
        Text such as `2024-05-10T09:30:00Z`.
    """
    return f"{UNIX_EPOCH + timedelta(microseconds=1) * microseconds:%Y-%m-%dT%H:%M:%SZ}"
