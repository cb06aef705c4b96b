"""Read totals from the time series of traffic and accuracy that the status page shows."""

from bayesctr_featurestore.online_store.time_series import TIME_SPANS, ActivityTotals, read_timeline


def read_timeline_totals(store, span_name="1h"):
    """Return the `ActivityTotals` of a time span that ends now, summed over its periods.

    Args:
        store: `RedisStore` that holds the timeline.
        span_name: Name of the time span, which is a key of `TIME_SPANS`.
    """
    timeline = read_timeline(store, TIME_SPANS[span_name])
    return ActivityTotals.from_totals(period.sums for period in timeline.periods)
