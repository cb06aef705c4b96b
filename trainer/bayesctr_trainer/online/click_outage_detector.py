"""Detect periods in which impressions arrive without clicks, as when a click tracker fails.

Impressions that arrive without a label during an outage are archived but not learned, because it is
unknown whether they were clicked.
Times are stream offsets: arrival times in Redis, in microseconds since 1970.
"""

import msgspec
import numpy as np

from bayesctr_common.array_types import BoolArray, Int64Array

OUTAGE_EXPECTED_CLICK_COUNT = 50
"""A period without clicks is an outage only if more than this many clicks were expected in it."""

_MIN_CLICK_COUNT_FOR_RATE = 20
"""The number of clicks after which `record_entry` uses the observed click rate, not a default."""
_ONGOING_OUTAGE_END_OFFSET = np.iinfo(np.int64).max
"""The end offset of an outage that has not ended."""


class ClickOutageDetector(msgspec.Struct):
    """The state of outage detection, which is stored as part of `JoinState`.

    An outage is a period without clicks that lasts at least one join window, and in which more than
    `OUTAGE_EXPECTED_CLICK_COUNT` clicks were expected.

    Attributes:
        impression_count: The denominator of the observed click rate: all impressions that arrived
            with a label, and the unlabeled impressions outside outages. It does not yet include
            `impressions_since_click`.
        click_count: The number of clicks outside outages, for the observed click rate.
        impressions_since_click: The number of unlabeled impressions since the last click.
        clickless_start_offset: The stream offset of the first unlabeled impression since the last
            click.
        outages: The start (inclusive) and end (exclusive) stream offsets of recent outages.
    """

    impression_count: int = msgspec.field(name="impressions", default=0)
    click_count: int = msgspec.field(name="clicks", default=0)
    impressions_since_click: int = msgspec.field(name="unclicked", default=0)
    clickless_start_offset: int = msgspec.field(name="unclicked_since", default=0)
    outages: list[tuple[int, int]] = msgspec.field(name="gaps", default_factory=list)

    @property
    def has_ongoing_outage(self) -> bool:
        """Whether the latest outage has not ended yet."""
        return bool(self.outages) and self.outages[-1][1] == _ONGOING_OUTAGE_END_OFFSET

    def record_labeled_impressions(self, impression_count: int) -> None:
        """Count impressions that arrived with a label, and so do not wait for a click.

        Args:
            impression_count: The number of such impressions. Their clicks are in the numerator of
                the observed click rate, so the impressions must be in its denominator.
        """
        self.impression_count += impression_count

    def record_entry(
        self,
        *,
        stream_offset: int,
        impression_count: int,
        click_count: int,
        window_microseconds: int,
        default_click_rate: float,
    ) -> None:
        """Count the events of one stream entry, and start or end an outage accordingly.

        If `impression_count` and `click_count` are 0, the call only checks whether an outage has
        begun by `stream_offset`.

        Args:
            stream_offset: The entry's stream offset.
            impression_count: The number of unlabeled impressions in the entry, without duplicates.
            click_count: The number of clicks in the entry, without duplicates. An impression that
                is labeled as clicked counts as a click.
            window_microseconds: The duration of the join window.
            default_click_rate: The click rate to assume until `_MIN_CLICK_COUNT_FOR_RATE` clicks
                have been observed.
        """
        click_rate = default_click_rate
        if self.click_count >= _MIN_CLICK_COUNT_FOR_RATE:
            click_rate = self.click_count / max(self.impression_count, self.click_count)
        is_outage = (
            self.impressions_since_click * click_rate > OUTAGE_EXPECTED_CLICK_COUNT
            and stream_offset - self.clickless_start_offset >= window_microseconds
        )
        if is_outage and not self.has_ongoing_outage:
            self.outages.append((self.clickless_start_offset, _ONGOING_OUTAGE_END_OFFSET))

        if self.impressions_since_click == 0:
            self.clickless_start_offset = stream_offset
        self.impressions_since_click += impression_count
        if click_count == 0:
            return
        if self.has_ongoing_outage:  # A click ends the outage.
            start_offset, _ = self.outages[-1]
            self.outages[-1] = (start_offset, stream_offset)
        else:
            self.impression_count += self.impressions_since_click
            self.click_count += click_count
        self.impressions_since_click = 0

    def is_in_outage(self, stream_offsets: Int64Array) -> BoolArray:
        """Return a mask that is true for each of `stream_offsets` that lies within an outage."""
        outage_mask = np.zeros(len(stream_offsets), bool)
        for start_offset, end_offset in self.outages:
            outage_mask |= (start_offset <= stream_offsets) & (stream_offsets < end_offset)
        return outage_mask

    def discard_ended_outages(self, stream_offset: int) -> None:
        """Remove the outages that ended at or before `stream_offset`."""
        self.outages = [(start, end) for start, end in self.outages if end > stream_offset]
