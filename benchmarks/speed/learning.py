"""Compare the throughput of online learning with Vowpal Wabbit's Python API.

bayesctr's time starts with the events in the Redis stream, and ends when the learner has committed
the updated model. Vowpal Wabbit learns from examples that are already in memory.
"""

import gc
import itertools
import tempfile
from pathlib import Path
from time import perf_counter

import numpy as np

import bayesctr
from bayesctr_featurestore.online_store.key_names import RedisKey
from bayesctr_featurestore.redis_client.embedded_server import run_embedded_redis
from bayesctr_trainer.online.warmup import compile_learner_kernels
from benchmarks.baselines.vowpal_wabbit_format import format_example
from benchmarks.common.baseline_process import run_baseline
from tests.support.data.wide_dataset import create_wide_log
from tests.support.online.feedback_harness import FeedbackHarness, create_click, create_impression

TRAINING_ROW_COUNT = 200_000
IMPRESSION_COUNT = 400_000
EVENTS_PER_BATCH = 500
REPETITION_COUNT = 5


def run_benchmark():
    """Yield the rows of the result table."""
    compile_learner_kernels()
    click_log = create_wide_log(IMPRESSION_COUNT, seed=1)
    labeled_rows = list(zip(click_log["click"], click_log.drop("click").to_dicts(), strict=True))
    with tempfile.TemporaryDirectory() as directory:
        model_path = Path(directory, "model.safetensors")
        training_log = create_wide_log(TRAINING_ROW_COUNT, seed=0)
        bayesctr.train(training_log, sweeps=50, progress=False).save(model_path)
        examples_path = Path(directory, "examples.vw")
        with examples_path.open("w") as examples_file:
            for is_clicked, row in labeled_rows:
                # `f` is the name of the Vowpal Wabbit namespace.
                print(format_example(is_clicked, f=row), file=examples_file)

        yield (
            "Feedback",
            "Vowpal Wabbit, impressions/s",
            "bayesctr, impressions/s",
            "Ratio",
            "Stream bytes per impression",
            "Deduplication bytes per impression",
        )
        for feedback_label, events in _create_event_lists(labeled_rows).items():
            gc.freeze()  # Exclude the millions of event objects from garbage collection scans.
            measurements = [
                (_measure_baseline_throughput(examples_path), *_measure_learner(events, model_path))
                for _ in range(REPETITION_COUNT)
            ]
            baseline_throughput, bayesctr_throughput, stream_bytes, id_state_bytes = np.median(
                measurements, axis=0
            )
            yield (
                feedback_label,
                f"{baseline_throughput:,.0f}",
                f"{bayesctr_throughput:,.0f}",
                f"{bayesctr_throughput / baseline_throughput:.2f}",
                f"{stream_bytes:.0f}",
                f"{id_state_bytes:.0f}",
            )


def _create_event_lists(labeled_rows):
    """Return two lists of feedback events for `labeled_rows`, keyed by their table row label.

    In the first list, each impression has its label. In the second, clicks are separate events.
    """
    labeled_events = []
    unlabeled_events = []
    for impression_id, (is_clicked, row) in enumerate(labeled_rows):
        labeled_events.append(create_impression(impression_id, is_clicked, **row))
        unlabeled_events.append(create_impression(impression_id, **row))
        if is_clicked:
            unlabeled_events.append(create_click(impression_id))
    return {"Labeled impressions": labeled_events, "Separate click events": unlabeled_events}


def _measure_baseline_throughput(examples_path):
    """Return the number of examples that Vowpal Wabbit learns per second."""
    return run_baseline(
        "vowpal_wabbit_tasks.learn_examples",
        examples_path=examples_path,
        arguments=["--loss_function", "logistic", "--bit_precision", "22"],
    )


def _measure_learner(events, model_path):
    """Learn all `events`, and measure the throughput and the memory use in Redis.

    Returns:
        The impressions per second, the stream's bytes per impression, and the bytes per impression
        of the stored event ids, with which the learner detects duplicates and late clicks.
    """
    with (
        tempfile.TemporaryDirectory() as directory,
        run_embedded_redis(Path(directory)) as redis_url,
    ):
        harness = FeedbackHarness(redis_url, Path(directory, "archive"), model_path)
        harness.restart_learner(join_window_seconds=0, max_new_levels=65_536)
        harness.run_learner()  # Load the model before the timer starts.
        for batch in itertools.batched(events, EVENTS_PER_BATCH, strict=False):
            harness.send_events(*batch)
        with harness.store.open_client() as client:
            # With `samples=0`, Redis measures every item of the key instead of estimating.
            stream_bytes = client.memory_usage(harness.store.build_key(RedisKey.EVENTS), samples=0)
            start_time = perf_counter()
            learned_count = harness.run_learner().learned_impressions
            elapsed_seconds = perf_counter() - start_time
            id_state_bytes = client.memory_usage(
                harness.store.build_key(RedisKey.ID_STATES), samples=0
            )
    if learned_count != IMPRESSION_COUNT:
        raise RuntimeError(f"Learned {learned_count} impressions; expected {IMPRESSION_COUNT}.")
    return (
        learned_count / elapsed_seconds,
        stream_bytes / learned_count,
        id_state_bytes / learned_count,
    )
