"""Test the training summary's watermark, which is the end time of the training data."""

import msgspec
import pytest

from bayesctr_model.training_summary import EMPTY_TRAINING_SUMMARY


@pytest.mark.parametrize(
    ("data_end_microseconds", "archive_end_offset", "expected"),
    [(None, None, None), (5, None, 5), (None, 3, 3), (5, 3, 3)],
)
def test_watermark_prefers_archive_offset(data_end_microseconds, archive_end_offset, expected):
    summary = msgspec.structs.replace(
        EMPTY_TRAINING_SUMMARY,
        data_end_microseconds=data_end_microseconds,
        archive_end_offset=archive_end_offset,
    )
    assert summary.watermark == expected
