"""Send impressions and delayed clicks to a `FeedbackHarness`, on a simulated clock.

A tick is one second of the simulated clock.
"""

from collections import defaultdict

import numpy as np
import polars as pl

from tests.support.online.feedback_harness import create_click, create_impression
from tests.support.online.online_simulation import append_predictions, compute_calibration

JOIN_WINDOW_TICKS = 10
RETENTION_TICKS = 20

# The ramp is the tenfold increase in traffic that `measure_ramp_calibration` simulates.
_TICKS_BEFORE_RAMP = 60
_TICKS_AFTER_RAMP = 12
_IMPRESSIONS_PER_TICK_BEFORE_RAMP = 800
_IMPRESSIONS_PER_TICK_AFTER_RAMP = 8000


def simulate_traffic(harness, simulator, impression_counts):
    """Send one batch of events per tick, and run the learner after each batch.

    Each click is sent at least one tick after its impression, and within the join window. Clicks
    that are due after the last tick are not sent.

    Args:
        harness: `FeedbackHarness` whose learner is restarted with a join window of
            `JOIN_WINDOW_TICKS` and a retention period of `RETENTION_TICKS`.
        simulator: `AdSimulator` that generates the impressions.
        impression_counts: Number of impressions to send in each tick.

    Yields:
        The index of each tick, after the learner has processed it.
    """
    harness.restart_learner(
        join_window_seconds=JOIN_WINDOW_TICKS, retention_seconds=RETENTION_TICKS
    )
    rng = np.random.default_rng(0)
    clicks_by_tick = defaultdict(list)
    for tick, impression_count in enumerate(impression_counts):
        events = clicks_by_tick.pop(tick, [])
        # Systematic sampling labels each row as clicked with probability `true_ctr`, but keeps the
        # click count within 1 of its expectation. With independent labels, noise would dominate the
        # bias that the tests measure.
        cumulative_clicks = (pl.col("true_ctr").cum_sum() + rng.random()).floor()
        rows = simulator.simulate_impressions(rng, impression_count).with_columns(
            click=cumulative_clicks.diff().fill_null(cumulative_clicks)
        )
        for row_index, row in enumerate(rows.iter_rows(named=True)):
            impression_id = f"{tick}-{row_index}"
            events.append(create_impression(impression_id, **row))
            if row["click"]:
                delay_ticks = int(rng.integers(1, JOIN_WINDOW_TICKS))
                clicks_by_tick[tick + delay_ticks].append(create_click(impression_id))
        harness.advance_clock(seconds=1)
        harness.run_learner(*events)
        yield tick


def measure_ramp_calibration(harness, simulator):
    """Measure the calibration during and after a tenfold traffic increase within one join window.

    Args:
        harness: `FeedbackHarness` with a model that was trained on `simulator`.
        simulator: `AdSimulator` that generates the impressions.

    Returns:
        A list with the result of `compute_calibration` at every second tick of the increase and
        after it.
    """
    test_rows = simulator.simulate_impressions(np.random.default_rng(1), 20_000)
    ramp_impression_counts = np.geomspace(
        _IMPRESSIONS_PER_TICK_BEFORE_RAMP, _IMPRESSIONS_PER_TICK_AFTER_RAMP, JOIN_WINDOW_TICKS
    )
    impression_counts = [
        *[_IMPRESSIONS_PER_TICK_BEFORE_RAMP] * _TICKS_BEFORE_RAMP,
        *ramp_impression_counts.astype(int),
        *[_IMPRESSIONS_PER_TICK_AFTER_RAMP] * _TICKS_AFTER_RAMP,
    ]
    calibrations = []
    for tick in simulate_traffic(harness, simulator, impression_counts):
        if tick >= _TICKS_BEFORE_RAMP and tick % 2 == 1:
            harness.predict()  # This loads the latest online corrections into the replica.
            predictions = append_predictions(harness.model_loader.active_model, test_rows)
            calibrations.append(compute_calibration(predictions))
    return calibrations
