"""Compare a Gibbs sweep on one and two Spark executors with the local engine on two threads."""

import tempfile
from pathlib import Path
from time import perf_counter

import numpy as np

from bayesctr_common.distributed.communicator import Communicator
from bayesctr_common.parallel.thread_pool import ThreadPool
from bayesctr_featurestore.datasets.dataset import Dataset
from bayesctr_trainer.engines.spark.barrier_stage import run_barrier_stage
from bayesctr_trainer.engines.spark.dataset import SparkDataset
from bayesctr_trainer.engines.spark.session import open_session, wait_for_task_slots
from bayesctr_trainer.engines.spark.tcp_communicator import TcpCommunicator
from bayesctr_trainer.gibbs.chain import REBUILD_INTERVAL_SWEEPS, Chain
from tests.support.data.datasets import encode_training_data
from tests.support.data.wide_dataset import WIDE_RESOLVED_SPEC, IdDistribution, write_wide_log

ROW_COUNT = 5_000_000
RANK = 8
REPETITION_COUNT = 3
CHAIN_SEED = (0,)
"""The sampler's random seed, which `Chain` takes as a sequence of integers."""
ID_DISTRIBUTIONS = {
    "device": IdDistribution(cardinality=600_000, skew=2),
    "address": IdDistribution(cardinality=700_000, skew=2),
}
"""The distributions of the two high-cardinality fields: the device id and the IP address."""
SPARK_MASTER = "local-cluster[2,1,1024]"
"""Two executor processes, each with one core and 1,024 MB."""


def run_benchmark():
    """Yield the rows of the result table."""
    with tempfile.TemporaryDirectory() as directory, open_session(SPARK_MASTER) as session:
        parquet_path = Path(directory, "log.parquet")
        write_wide_log(parquet_path, ROW_COUNT, ID_DISTRIBUTIONS)
        spark_dataset = SparkDataset(session, parquet_path, options=None)
        wait_for_task_slots(session, min_task_count=2, target_task_count=2)

        def measure_on_spark(task_count):
            # The tasks and the driver run the same function, and the driver's result is returned.
            return run_barrier_stage(spark_dataset, task_count, measure_training, measure_training)

        measure_functions = {
            "Spark, 1 executor": lambda: measure_on_spark(task_count=1),
            "Spark, 2 executors": lambda: measure_on_spark(task_count=2),
            "Local, 2 threads": lambda: measure_training(
                Dataset(parquet_path), Communicator(), thread_count=2
            ),
        }
        measurements = [
            [measure() for measure in measure_functions.values()] for _ in range(REPETITION_COUNT)
        ]

    medians = np.median(measurements, axis=0)
    _, one_executor_sweep_seconds, _ = medians[0]
    yield (
        "Engine",
        "Seconds to read",
        "Seconds per sweep",
        "Speed relative to 1 executor",
        "MB sent per sweep",
    )
    for engine_name, (read_seconds, sweep_seconds, sent_bytes) in zip(
        measure_functions, medians, strict=True
    ):
        yield (
            engine_name,
            f"{read_seconds:.1f}",
            f"{sweep_seconds:.3f}",
            f"{one_executor_sweep_seconds / sweep_seconds:.2f}",
            f"{sent_bytes / 1e6:.1f}",
        )


def measure_training(dataset, communicator, thread_count=1):
    """Encode a click log and time sweeps on it. Every process must call this function.

    The sampler recomputes its cached per-row sums once every `REBUILD_INTERVAL_SWEEPS` sweeps.
    That many sweeps are timed, so their mean includes the cost of that rebuild.

    Args:
        dataset: This process's partition of the click log.
        communicator: Group of processes that train together.
        thread_count: Number of sampling threads in this process.

    Returns:
        The seconds to read and encode, the seconds per sweep, and the bytes that all processes
        send per sweep.
    """
    start_time = perf_counter()
    training_set = encode_training_data(dataset, WIDE_RESOLVED_SPEC, communicator).training_set
    read_seconds = perf_counter() - start_time

    with ThreadPool(thread_count) as thread_pool:
        chain = Chain(training_set, RANK, CHAIN_SEED, thread_pool)
        chain.run_sweep()  # The first sweep has one-time costs, so it is not timed.
        initial_sent_bytes = _get_sent_bytes(communicator)
        start_time = perf_counter()
        for _ in range(REBUILD_INTERVAL_SWEEPS):
            chain.run_sweep()
    # This reduction waits for every process, so the slowest process determines the time.
    (sent_bytes,) = communicator.all_reduce_sum(_get_sent_bytes(communicator) - initial_sent_bytes)
    sweep_seconds = (perf_counter() - start_time) / REBUILD_INTERVAL_SWEEPS
    return read_seconds, sweep_seconds, sent_bytes / REBUILD_INTERVAL_SWEEPS


def _get_sent_bytes(communicator):
    """Return the number of bytes that this process has sent, which is 0 for the local engine."""
    return communicator.bytes_sent if isinstance(communicator, TcpCommunicator) else 0
