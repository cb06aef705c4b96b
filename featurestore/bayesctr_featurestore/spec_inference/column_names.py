"""Recognize the role of a column by its name.

The roles are the label, a saved data frame index, an id, a time, a post-bid value (one that is
unknown at bid time) and an outcome metric (one that is computed from the clicks).
"""

import re

from bayesctr_featurestore.formats.csv_dialect import EMPTY_HEADER_PREFIX

LABEL_COLUMN_NAMES = (
    *("click", "clicked", "isclick", "isclicked", "hasclick", "wasclicked", "clicks", "clk"),
    *("label", "target", "y", "outcome", "response", "class", "conversion", "converted"),
)
"""The names that identify the label, after `normalize_column_name`, in order of preference."""

_POST_BID_PATTERN = re.compile(
    r"(paying|pay|paid|win|winning|clearing)price|revenue|dwell(time)?|propensity(score)?"
    r"|(click|conversion)(ed)?(at|time|timestamp|ts|date)"
)
_OUTCOME_METRIC_PATTERN = re.compile(
    r"clicks|ctr|clickrate|conversions|cvr|spend|cost|cpc|cpa|roas"
)
_UNIT_SUFFIX_PATTERN = re.compile(r"(usd|eur|cents|micros|cpm|ms|secs?|seconds|utc)$")
# In the next two patterns, the last alternative matches the end of a camelCase name.
_ID_PATTERN = re.compile(r"(?i:(^|[^a-z])(id|code|zip|hash|key)$)|[a-z](Id|ID)$")
# The lookbehinds exclude "lifetime" and "candidate".
_TIME_PATTERN = re.compile(
    r"(?i:(?<!life)time|(?<!candi)date|(^|[^a-z])(ts|at|hour|day)$)|[a-z](At|Ts|Hour|Day)$"
)


def normalize_column_name(name: str) -> str:
    """Reduce a name to lowercase ASCII letters, so that `Is Click` matches `is_click`.

    Args:
        name: A column's name. If it has a digit it is returned unchanged, so `y2` is not `y`.
    """
    return name if re.search(r"\d", name) else re.sub("[^a-z]", "", name.casefold())


def is_index_name(name: str) -> bool:
    """Return whether a name is empty, or is pandas' name for a saved index, like `Unnamed: 0`.

    Args:
        name: A column's name.
    """
    return not name or name.startswith((EMPTY_HEADER_PREFIX, "__index_level_"))


def is_post_bid_name(name: str) -> bool:
    """Return whether a name denotes a value that is unknown at bid time, such as the win price.

    Args:
        name: A column's name.
    """
    return any(map(_POST_BID_PATTERN.fullmatch, (normalize_column_name(name), _get_stem(name))))


def is_outcome_metric_name(name: str) -> bool:
    """Return whether a name denotes a metric that depends on the clicks, such as CTR or cost.

    Args:
        name: The name of a column in a click log of aggregated rows.
    """
    return bool(_OUTCOME_METRIC_PATTERN.fullmatch(_get_stem(name)))


def is_id_name(name: str) -> bool:
    """Return whether a name ends in a word for an identifier, such as `id` or `code`.

    Args:
        name: A column's name.
    """
    return bool(_ID_PATTERN.search(name))


def is_time_name(name: str) -> bool:
    """Return whether a name denotes a time, such as `event_time` or `createdAt`.

    Args:
        name: A column's name.
    """
    return bool(_TIME_PATTERN.search(name)) and not is_id_name(name)


def _get_stem(name: str) -> str:
    """Return the last component of a dotted name, normalized and without a unit suffix.

    >>> _get_stem("bid.Win_Price_USD")
    'winprice'
    """
    return _UNIT_SUFFIX_PATTERN.sub("", normalize_column_name(name.rpartition(".")[2]))
