"""Compare the time that bayesctr and Polars take to read a CSV file of 5 million rows.

bayesctr also encodes the rows for training. Polars only parses them.
"""

import tempfile
from pathlib import Path

import numpy as np
import polars as pl

from bayesctr_featurestore.datasets.dataset import Dataset
from benchmarks.common.timing import measure_seconds
from tests.support.data.datasets import encode_training_data
from tests.support.data.wide_dataset import WIDE_RESOLVED_SPEC, write_wide_log

ROW_COUNT = 5_000_000
REPETITION_COUNT = 5


def run_benchmark():
    """Yield the rows of the result table."""
    with tempfile.TemporaryDirectory() as directory:
        csv_path = Path(directory, "log.csv")
        write_wide_log(csv_path, ROW_COUNT)
        readers = {
            "Polars, `read_csv`": lambda: pl.read_csv(csv_path),
            "bayesctr": lambda: encode_training_data(Dataset(csv_path), WIDE_RESOLVED_SPEC),
        }
        durations = [
            [measure_seconds(reader) for reader in readers.values()]
            for _ in range(REPETITION_COUNT)
        ]
    median_durations = np.median(durations, axis=0)
    polars_seconds = median_durations[0]
    yield "Reader", "Seconds", "Time relative to Polars"
    for reader_name, seconds in zip(readers, median_durations, strict=True):
        yield reader_name, f"{seconds:.2f}", f"{seconds / polars_seconds:.2f}"
