"""Measure the learner's calibration and memory under sustained traffic, on a simulated clock.

A tick is one step of that clock, in which one batch of events is sent and learned. The ramp is a
tenfold increase in traffic over one join window. A retention period is the time for which the
learner stores event ids, so memory use should stop growing after the first period.
"""

import tempfile
from pathlib import Path

import numpy as np
import psutil

import bayesctr
from bayesctr_featurestore.redis_client.embedded_server import run_embedded_redis
from bayesctr_trainer.simulation import AdSimulator
from tests.support.online.feedback_harness import FeedbackHarness
from tests.support.online.traffic_simulation import (
    RETENTION_TICKS,
    measure_ramp_calibration,
    simulate_traffic,
)

TRAINING_ROW_COUNT = 100_000
IMPRESSIONS_PER_TICK = 5000
RETENTION_PERIOD_COUNT = 10


def run_benchmark():
    """Yield the rows of the result table."""
    simulator = AdSimulator(click_rate=0.1)
    with (
        tempfile.TemporaryDirectory() as directory,
        run_embedded_redis(Path(directory)) as redis_url,
    ):
        model_path = Path(directory, "model.safetensors")
        click_log = simulator.simulate_impressions(np.random.default_rng(2), TRAINING_ROW_COUNT)
        bayesctr.train(click_log, sweeps=200, progress=False).save(model_path)

        def create_harness(namespace):
            return FeedbackHarness(redis_url, Path(directory, namespace), model_path, namespace)

        learner_peak_megabytes, redis_peak_megabytes = _measure_peak_megabytes(
            create_harness("memory"), simulator
        )
        calibrations = measure_ramp_calibration(create_harness("ramp"), simulator)

    yield "Metric", "Result"
    yield (
        "Calibration during and after the traffic increase",
        f"{min(calibrations):.3f} to {max(calibrations):.3f}",
    )
    for label, peak_megabytes in [
        ("The learner's peak MB in each retention period", learner_peak_megabytes),
        ("Redis's peak MB in each retention period", redis_peak_megabytes),
    ]:
        yield label, ", ".join(f"{megabytes:.0f}" for megabytes in peak_megabytes)


def _measure_peak_megabytes(harness, simulator):
    """Return the peak MB in each retention period, for the learner (this process) and Redis.

    Memory is sampled once per tick, so a higher value within a tick is not measured.
    """
    impression_counts = [IMPRESSIONS_PER_TICK] * (RETENTION_TICKS * RETENTION_PERIOD_COUNT)
    learner_bytes = []
    redis_bytes = []
    for _ in simulate_traffic(harness, simulator, impression_counts):
        with harness.store.open_client() as client:
            redis_bytes.append(client.info("memory")["used_memory"])
        learner_bytes.append(psutil.Process().memory_info().rss)
    return [
        np.reshape(bytes_by_tick, (RETENTION_PERIOD_COUNT, RETENTION_TICKS)).max(axis=1) / 1e6
        for bytes_by_tick in (learner_bytes, redis_bytes)
    ]
