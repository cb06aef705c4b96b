"""Define the names of the reserved columns in the archive of joined impressions.

Every other column of the archive holds a feature of the impression. The names are stored in users'
Parquet files, so they must not change.
"""

LABEL_COLUMN = "click"
"""1 if the impression was clicked, otherwise 0."""
ID_COLUMN = "_id"
"""The impression ID that the client sent."""
EVENT_TIME_COLUMN = "_time"
"""The UTC time of the impression: the earlier of the event's `time`, if any, and its arrival."""
META_COLUMN = "_meta"
"""The event's `meta` object as JSON text, or null."""
ID_HASH_COLUMN = "_hash"
"""The 64-bit hash of the impression ID."""
STREAM_OFFSET_COLUMN = "_received"
"""The stream offset: when the impression arrived in Redis, in microseconds since 1970."""
JOIN_OFFSET_COLUMN = "_joined"
"""The join offset: when the learner labeled the row, in microseconds since 1970.

All rows that the learner commits together have the same value, and each commit has a higher one.
"""
LATE_CLICK_COLUMN = "_late"
"""True for a click that arrived after its impression was labeled as not clicked.

Such a row supersedes the non-click row that has the same ID hash and stream offset.
"""
CLICK_OUTAGE_COLUMN = "_no_clicks"
"""True if the impression arrived without a label during a click outage.

In a click outage, impressions arrive but clicks do not. Such a row is excluded from training.
"""

RESERVED_COLUMNS = (
    LABEL_COLUMN,
    ID_COLUMN,
    EVENT_TIME_COLUMN,
    META_COLUMN,
    ID_HASH_COLUMN,
    STREAM_OFFSET_COLUMN,
    JOIN_OFFSET_COLUMN,
    LATE_CLICK_COLUMN,
    CLICK_OUTAGE_COLUMN,
)
"""All reserved column names. A feature with one of these names is not archived."""
