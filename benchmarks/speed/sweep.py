"""Compare the duration of one Gibbs sweep with myFM's, on 1M rows and 22 fields at rank 8."""

import tempfile
from functools import partial
from pathlib import Path
from time import perf_counter

import numpy as np
from numba import njit

from bayesctr_common.kernels.simd import LANE_COUNT, load_vector, store_vector
from bayesctr_common.parallel.thread_pool import ThreadPool
from bayesctr_featurestore.datasets.dataset import Dataset
from bayesctr_trainer.gibbs.chain import Chain
from benchmarks.common.baseline_process import run_baseline
from benchmarks.common.design_matrix import build_design_matrix
from benchmarks.common.timing import measure_seconds
from tests.support.data.datasets import encode_training_data
from tests.support.data.wide_dataset import WIDE_RESOLVED_SPEC, WIDE_SPEC, create_wide_log

ROW_COUNT = 1_000_000
RANK = 8
REPETITION_COUNT = 5
TIMED_SWEEP_COUNT = 15
MYFM_TIMED_SWEEP_COUNT = 3
CHAIN_SEED = (0,)
"""The sampler's random seed, which `Chain` takes as a sequence of integers."""


def run_benchmark():
    """Yield the rows of the result table."""
    dataset = Dataset(create_wide_log(ROW_COUNT, seed=0))
    encoded_dataset = encode_training_data(dataset, WIDE_RESOLVED_SPEC)
    training_set = encoded_dataset.training_set
    design_matrix = build_design_matrix(dataset, WIDE_SPEC, encoded_dataset.level_metadata)
    with tempfile.TemporaryDirectory() as directory:
        matrix_path = Path(directory, "train.npz")
        design_matrix.save(matrix_path)
        timers = {
            "myFM": partial(_time_myfm_sweeps, matrix_path),
            "bayesctr, 1 thread": partial(_time_bayesctr_sweeps, training_set, thread_count=1),
            "bayesctr, 2 threads": partial(_time_bayesctr_sweeps, training_set, thread_count=2),
            "Memory access only, 1 thread": partial(_time_memory_access, training_set),
        }
        durations = {sampler_name: [] for sampler_name in timers}
        for _ in range(REPETITION_COUNT):
            for sampler_name, timer in timers.items():
                durations[sampler_name].extend(timer())

    level_count = len(design_matrix.field_indices)
    print(f"The click log has {level_count:,} levels.\n")
    yield "Sampler", "Seconds per sweep", "Speed relative to myFM"
    myfm_seconds = np.median(durations["myFM"])
    for sampler_name, sweep_durations in durations.items():
        median_seconds = np.median(sweep_durations)
        yield sampler_name, f"{median_seconds:.3f}", f"{myfm_seconds / median_seconds:.1f}"


def _time_myfm_sweeps(matrix_path):
    """Return the duration in seconds of each of myFM's sweeps, except the first."""
    return run_baseline(
        "myfm_tasks.time_sweeps",
        train_path=matrix_path,
        rank=RANK,
        sweep_count=1 + MYFM_TIMED_SWEEP_COUNT,
    )


def _time_bayesctr_sweeps(training_set, thread_count):
    """Return the duration in seconds of each sweep of a new chain, except the first."""
    end_times = []
    with ThreadPool(thread_count) as thread_pool:
        chain = Chain(training_set, RANK, CHAIN_SEED, thread_pool)
        for _ in range(1 + TIMED_SWEEP_COUNT):
            chain.run_sweep()
            end_times.append(perf_counter())
    return np.diff(end_times)


def _time_memory_access(training_set):
    """Return `TIMED_SWEEP_COUNT` durations in seconds of a sweep's memory accesses alone.

    Each duration approximates a lower bound for a single-threaded sweep, which reads and writes the
    sampler's per-row arrays, `row_state`, once for each block of levels. In this click log, each
    field is one block.
    """
    row_state = Chain(training_set, RANK, CHAIN_SEED, ThreadPool(1)).row_state

    def run_all_blocks():
        for _ in training_set.blocks:
            _read_and_write_row_state(row_state)

    return [measure_seconds(run_all_blocks) for _ in range(TIMED_SWEEP_COUNT)]


@njit(nogil=True)
def _read_and_write_row_state(row_state):
    """Access the arrays of `row_state` as a sweep does.

    The arithmetic only prevents the compiler from eliminating the loads and stores.
    """
    # One SIMD vector holds either the factor sums of one row, or the precisions, targets or scores
    # of `LANE_COUNT` consecutive rows.
    for first_row_index in range(0, len(row_state.scores), LANE_COUNT):
        for row_index in range(first_row_index, first_row_index + LANE_COUNT):
            factor_sums = load_vector(row_state.factor_sums, (row_index, 0))
            store_vector(row_state.factor_sums, (row_index, 0), factor_sums + 1)
        precisions = load_vector(row_state.precisions, first_row_index)
        targets = load_vector(row_state.targets, first_row_index)
        scores = load_vector(row_state.scores, first_row_index)
        store_vector(row_state.scores, first_row_index, scores + precisions * targets)
