"""Test that the soak test's checks pass on valid results and fail on invalid ones."""

import numpy as np
import polars as pl
import pytest

from bayesctr_featurestore.online_store.feedback_status import FeedbackStatus
from tests.soak.audit import check_archive, check_counters
from tests.soak.memory import check_memory_growth
from tests.soak.overload import check_load_shedding
from tests.support.service.load_generator import LoadResult


@pytest.mark.parametrize(
    ("rows", "expected_summary"),
    [
        ([("0", 1, False), ("1", 0, False), ("1", 1, True)], "0 lost, 0 duplicated"),
        ([("0", 1, False), ("1", 0, False)], "1 lost, 0 duplicated"),
        ([("0", 1, False), ("1", 1, False), ("1", 1, True)], "0 lost, 1 duplicated"),
        ([("0", 1, False), ("0", 0, False), ("1", 1, True)], "1 lost, 1 duplicated"),
    ],
)
def test_check_archive_counts_lost_and_duplicated_ids(rows, expected_summary):
    # Each row is (impression id, label, whether the row is a late click).
    archive_rows = pl.DataFrame(rows, ["_id", "click", "_late"], orient="row")
    result = check_archive(archive_rows, impression_count=2, clicked_ids=[0, 1])
    assert result.details.endswith(expected_summary)
    assert result.passed == (expected_summary == "0 lost, 0 duplicated")


@pytest.mark.parametrize(
    ("learned_impression_count", "learned_click_count"), [(2, 1), (4, 1), (3, 0), (3, 2)]
)
def test_check_counters_fails_when_a_counter_is_off_by_one(
    learned_impression_count, learned_click_count
):
    status = FeedbackStatus(
        state="",
        reason=None,
        learned_impressions=learned_impression_count,
        learned_clicks=learned_click_count,
    )
    assert not check_counters(status, impression_count=3, clicked_ids=[0]).passed


@pytest.mark.parametrize("skipped_count", [0, 1, 2])
def test_check_counters_adds_skipped_to_learned_impressions(skipped_count):
    # With 2 of 3 impressions learned, exactly 1 must be skipped.
    status = FeedbackStatus(
        state="", reason=None, learned_impressions=2, skipped_impressions=skipped_count
    )
    result = check_counters(status, impression_count=3, clicked_ids=[])
    assert result.passed == (skipped_count == 1)


def test_check_memory_growth_detects_a_leak_but_ignores_warmup_and_spikes():
    elapsed_minutes = np.linspace(0, 30, 300)
    warmup_megabytes = 20 * np.minimum(elapsed_minutes, 5)
    spike_megabytes = 100 * (np.arange(300) % 7 == 0)
    stable_megabytes = 300 + warmup_megabytes + spike_megabytes
    # The check compares the last two 10-minute thirds of the run. A leak of 1.5 MB per minute makes
    # them differ by about 15 MB, and a replica's limit is 10 MB.
    leaking_megabytes = stable_megabytes + 1.5 * elapsed_minutes
    stable_measurements = np.column_stack([60 * elapsed_minutes, stable_megabytes])
    leaking_measurements = np.column_stack([60 * elapsed_minutes, leaking_megabytes])
    assert check_memory_growth("replica", stable_measurements).passed
    assert check_memory_growth("replica", leaking_measurements).passed is False


@pytest.mark.parametrize(
    ("overrides", "expected_failed_checks"),
    [
        ({}, []),
        ({"has_retry_after": np.zeros(3, bool)}, ["Overload"]),
        # Status code 0 means that there was no response.
        ({"status_codes": np.array([200, 503, 0])}, ["Overload"]),
        # No request was shed, so there is no latency to check, which is a failure.
        ({"status_codes": np.array([200, 200, 200])}, ["Overload: shed"]),
        ({"latency_seconds": np.array([1, 0.01, 0.01])}, ["Overload: scored"]),
        ({"latency_seconds": np.array([0.01, 1, 1])}, ["Overload: shed"]),
    ],
)
def test_check_load_shedding_reports_the_violated_condition(overrides, expected_failed_checks):
    valid_result = LoadResult(
        status_codes=np.array([200, 503, 503]),
        latency_seconds=np.full(3, 0.01),
        has_retry_after=np.ones(3, bool),
    )
    results = check_load_shedding(
        capacity=1000,
        overload_result=valid_result._replace(**overrides),
        recovery_result=valid_result._replace(status_codes=np.full(3, 200)),
    )
    assert [result.name for result in results if not result.passed] == expected_failed_checks
