"""Test distributed training over `TcpCommunicator`, with one thread instead of each process.

A rank is the index of a process. The root has rank 0 and holds no rows, like Spark's driver.
`TrainingOptions.rank` is unrelated: it is the number of factors of each level.
"""

import socket
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bayesctr_common.distributed.aggregation import KeyAggregator
from bayesctr_common.distributed.communicator import ROOT_RANK, Communicator
from bayesctr_featurestore.datasets.dataset import Dataset
from bayesctr_trainer import pipeline
from bayesctr_trainer.engines.spark import tcp_communicator
from bayesctr_trainer.engines.spark.tcp_communicator import TcpCommunicator
from bayesctr_trainer.gibbs.checkpoints import Checkpoints
from bayesctr_trainer.options import TrainingOptions
from tests.support.data.datasets import (
    assert_models_close,
    create_all_field_kinds_log,
    create_resolved_spec,
)

LOCALHOST = "127.0.0.1"


def run_on_all_processes(task_count, function, before_connecting=None):
    """Call `function(communicator)` on the root and on each task. Return the results by rank.

    `before_connecting`, if provided, is called with the root's `RendezvousInfo` before the tasks
    start.
    """

    def run_task(process_rank):
        with closing(TcpCommunicator.connect_task(rendezvous, process_rank)) as communicator:
            return function(communicator)

    with (
        ThreadPoolExecutor(task_count) as executor,
        closing(TcpCommunicator(ROOT_RANK, task_count, LOCALHOST)) as root,
    ):
        rendezvous = root.create_rendezvous(LOCALHOST)
        if before_connecting:
            before_connecting(rendezvous)
        task_results = executor.map(run_task, root.worker_ranks)
        root.accept_tasks(rendezvous, on_poll=lambda: None)
        return [function(root), *task_results]


def train_model(click_log, communicator, checkpoint_directory):
    """Train for two sweeps without checkpoints. Return the model on the root, or None on a task."""
    result = pipeline.fit_model(
        Dataset(click_log),
        create_resolved_spec(),
        TrainingOptions(rank=4, sweeps=2, draws=2, seed=1, prune=0, threads=1),
        communicator,
        Checkpoints(checkpoint_directory, interval_seconds=1e9),
        progress=lambda *_: None,
    )
    return None if result is None else result.build_model()


@pytest.mark.parametrize(
    ("click_rate", "row_fractions_by_task"),
    [(0.1, [1]), (0.1, [0, 1, 0]), (0.1, [0.01, 0.9, 0, 0.09]), (0.004, [0.2, 0.8])],
)
def test_model_is_independent_of_partitioning(click_rate, row_fractions_by_task, tmp_path):
    has_rare_clicks = click_rate < 0.01
    # The case with rare clicks tests negative sampling, and needs more rows.
    click_log = create_all_field_kinds_log(60_000 if has_rare_clicks else 8000, click_rate)
    row_fractions_by_rank = [0, *row_fractions_by_task]  # The root holds no rows.
    row_offsets = np.round(np.cumsum([0, *row_fractions_by_rank]) * len(click_log)).astype(int)

    def train_on_partition(communicator):
        process_rank = communicator.process_rank
        partition = click_log[row_offsets[process_rank] : row_offsets[process_rank + 1]]
        return train_model(partition, communicator, tmp_path)

    model = run_on_all_processes(len(row_fractions_by_task), train_on_partition)[ROOT_RANK]

    uses_negative_sampling = model.training.sampled_row_count < len(click_log)
    assert uses_negative_sampling == has_rare_clicks
    # Reversing the rows also checks that the model is independent of their order.
    assert_models_close(model, train_model(click_log.reverse(), Communicator(), tmp_path))


def test_invalid_row_in_one_partition_raises_on_every_process(tmp_path):
    click_log = create_all_field_kinds_log(100)
    invalid_log = click_log.with_columns(click=pl.lit(7))
    partitions_by_rank = [click_log[:0], click_log, invalid_log, click_log]

    def assert_training_fails(communicator):
        with pytest.raises(ValueError, match='row 1: click is "7"'):
            train_model(partitions_by_rank[communicator.process_rank], communicator, tmp_path)

    run_on_all_processes(task_count=3, function=assert_training_fails)


@settings(max_examples=30)
@given(st.lists(st.lists(st.integers(0, 9), max_size=20), min_size=1, max_size=4))
def test_key_aggregator_counts_keys_across_processes(keys_by_task):
    keys_by_rank = [[], *keys_by_task]

    def count_keys(communicator):
        keys = np.array(keys_by_rank[communicator.process_rank], np.uint64)
        aggregator = KeyAggregator(communicator, keys)
        counts = aggregator.all_reduce(np.ones(len(keys), int))
        return list(zip(keys, counts, aggregator.compute_occurrence_indices(), strict=True))

    results_by_rank = run_on_all_processes(len(keys_by_task), count_keys)

    expected_counts = Counter(key for keys in keys_by_task for key in keys)
    expected = [
        (key, count, occurrence_index)
        for key, count in expected_counts.items()
        for occurrence_index in range(count)
    ]
    assert sorted(result for results in results_by_rank for result in results) == sorted(expected)


def test_all_to_all_exchanges_large_arrays_after_rejecting_invalid_token():
    def connect_with_invalid_token(rendezvous):
        with socket.create_connection(rendezvous.root_address) as client_socket:
            client_socket.sendall(bytes(64))  # Zeros, instead of the token and the handshake.

    def exchange_arrays(communicator):
        # The arrays exceed the socket buffers, so sending them before receiving would deadlock.
        outgoing = [
            np.full((1_000_000, 2), 10 * communicator.process_rank + destination_rank)
            for destination_rank in range(communicator.process_count)
        ]
        return [array.mean() for array in communicator.all_to_all(outgoing)]

    means_by_rank = run_on_all_processes(
        task_count=2, function=exchange_arrays, before_connecting=connect_with_invalid_token
    )
    # Each mean is 10 * source rank + destination rank.
    assert means_by_rank == [[0, 10, 20], [1, 11, 21], [2, 12, 22]]


def test_connect_task_times_out_when_another_task_never_connects(monkeypatch):
    monkeypatch.setattr(tcp_communicator, "CONNECT_TIMEOUT_SECONDS", 1)
    with (
        ThreadPoolExecutor(1) as executor,
        closing(TcpCommunicator(ROOT_RANK, task_count=2, bind_host=LOCALHOST)) as root,
    ):
        rendezvous = root.create_rendezvous(LOCALHOST)
        future = executor.submit(TcpCommunicator.connect_task, rendezvous, process_rank=1)
        assert isinstance(future.exception(timeout=10), TimeoutError)
