"""Run one round of the soak test, which injects each fault once into a running deployment."""

from tests.soak.check_results import format_results
from tests.soak.rounds import run_soak_test


def test_faults_cause_no_failed_predictions_and_no_lost_or_duplicated_events(model_path, tmp_path):
    results = run_soak_test(tmp_path, model_path, minutes=0, seed=0)
    print(format_results(results))
    # `passed` is None for a result that is only informational. Timing-sensitive checks are ignored,
    # because other tests run in parallel with this one.
    failures = [
        result for result in results if result.passed is False and not result.is_timing_sensitive
    ]
    assert not failures
