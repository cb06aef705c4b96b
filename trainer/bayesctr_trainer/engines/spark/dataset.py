"""Distribute a dataset over Spark tasks, which parse it with the local engine's readers."""

import copy
import pickle
import socket
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from importlib.metadata import version
from itertools import chain
from pathlib import Path
from typing import Any, NoReturn, Self
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.compute as pc
from pyspark import TaskContext, cloudpickle
from pyspark.sql import DataFrame, SparkSession

from bayesctr_common.errors import BayesctrError, InputError
from bayesctr_featurestore.archive.storage import ArchiveFile
from bayesctr_featurestore.batches.batch import Batch, BatchLoader
from bayesctr_featurestore.batches.dataframes import to_arrow_table
from bayesctr_featurestore.batches.labels import ReadOptions
from bayesctr_featurestore.datasets.dataset import DATA_FRAME_NAME, Dataset, to_path_patterns
from bayesctr_featurestore.formats.arrow_reader import iter_table_loaders
from bayesctr_featurestore.formats.detection import (
    DETECTION_LINE_COUNT,
    PARQUET_MAGIC,
    create_text_parser,
)
from bayesctr_featurestore.formats.file_discovery import parse_hive_partitions
from bayesctr_featurestore.formats.text_chunks import TextChunk
from bayesctr_featurestore.spec.schema import Spec

_DIRECTORY_COLUMN = "_bayesctr_directory"
"""Column with the directory of each row's file.

A task parses the *Hive columns* from the directory: `day=1` adds the column `day` to the rows.
"""
_IPC_STREAM_COLUMN = "_bayesctr_arrow"
"""Column of serialized Arrow record batches, each with up to `_ROWS_PER_IPC_STREAM` rows."""
_ROWS_PER_IPC_STREAM = 10_000
_RESULT_SCHEMA = "result binary"
"""Spark schema of a task's output: one binary column, `result`, which holds a pickled value."""


@dataclass(frozen=True, kw_only=True)
class _PartitionReader:
    """The state that the driver sends to each task, from which the task builds its `Dataset`.

    Attributes:
        full_dataset: The unpartitioned dataset. If it has files, each task reads its partition of
            them directly. Otherwise it has only a name and read options, and Spark passes the rows
            to the task.
        leading_chunk: The first lines of a text file, from which each task detects the format.
            None unless Spark passes text lines to the tasks.
        driver_version: The driver's bayesctr version, which each executor must have too.
    """

    full_dataset: Dataset
    leading_chunk: TextChunk | None
    driver_version: str

    def open_partition(self, input_batches: Iterator[pa.RecordBatch], task_count: int) -> Dataset:
        """Return the current task's rows.

        An error from `_find_setup_error` is raised only at the first read. By then a training task
        is connected to the other processes and can report the error to them.
        """
        context = TaskContext.get()
        dataset = self.full_dataset.with_thread_count(int(context.cpus()))
        if error := self._find_setup_error():
            return dataset.with_batch_loaders(partial(_raise_setup_error, error))
        if dataset.files:
            return dataset.get_partition(context.partitionId(), task_count)
        return dataset.with_batch_loaders(partial(self._iter_loaders, input_batches))

    def _find_setup_error(self) -> BayesctrError | None:
        """Return an error if this executor lacks the driver's bayesctr version or an input file."""
        host = socket.gethostname()
        executor_version = version("bayesctr")
        if executor_version != self.driver_version:
            return BayesctrError(
                f"{host} has bayesctr {executor_version}. Install the driver's version, "
                f"{self.driver_version}, on all executors."
            )
        for path in self.full_dataset.local_paths:
            if not path.exists():
                return InputError(
                    f"The executor on {host} has no {path}. Make the click log available at that "
                    "path on every executor, or pass a URI such as hdfs:// or s3a://."
                )
        return None

    def _iter_loaders(
        self, input_batches: Iterator[pa.RecordBatch], spec: Spec | None
    ) -> Iterator[BatchLoader]:
        """Yield a loader for each batch of lines or columns that Spark passes to the task."""
        name = self.full_dataset.name
        parse_chunk = None
        if self.leading_chunk is not None:
            skip_bad_rows = self.full_dataset.options.skip_bad_rows
            parse_chunk = create_text_parser(self.leading_chunk, spec, skip_bad_rows)
        for rows, hive_columns in chain.from_iterable(map(_unpack_input_batch, input_batches)):
            if parse_chunk:
                loader: BatchLoader = partial(parse_chunk, _join_lines(rows.column(0), name))
            else:
                (loader,) = iter_table_loaders([rows], name, spec, first_row_number=None)
            yield partial(_load_with_constant_columns, loader, hive_columns)


class SparkDataset:
    """A dataset that Spark tasks read in partitions.

    The tasks open the files themselves if `source` has no URI, or is the learner's feedback
    archive. Otherwise Spark reads all of `source`, and passes the rows to the tasks.

    Args:
        session: The Spark session that runs the tasks.
        source: Paths or URIs, or a Spark, pandas, Polars or Arrow table.
        options: How to filter, label and weight the rows. None selects the defaults.

    Raises:
        InputError: If a path matches no file, or `source` is neither paths nor a table.
    """

    def __init__(
        self, session: SparkSession, source: Any, options: ReadOptions | None = None
    ) -> None:
        self.session = session
        self._frame: DataFrame | None = None  # Stays None if the tasks open the files themselves.
        leading_chunk = None
        name = DATA_FRAME_NAME
        patterns = to_path_patterns(source)
        if isinstance(source, DataFrame):
            self._frame = source
        elif patterns is None:
            self._frame = _serialize_table(session, to_arrow_table(source))
        elif any("://" in pattern for pattern in patterns):
            uris = [
                path if "://" in path else f"file://{Path(path).absolute()}" for path in patterns
            ]
            name = Dataset.format_name(patterns)
            self._frame, leading_chunk = self._open_uris(uris, name)

        if self._frame is None:
            full_dataset = Dataset(patterns, options)
        else:
            full_dataset = Dataset([], options, name)
        self._reader = _PartitionReader(
            full_dataset=full_dataset,
            leading_chunk=leading_chunk,
            driver_version=version("bayesctr"),
        )

    @property
    def full_dataset(self) -> Dataset:
        """The driver's view of the dataset. It has rows only if the tasks open the files."""
        return self._reader.full_dataset

    def with_archive_end_offset(self, offset: int | None) -> Self:
        """Return a copy that excludes the newest rows of the archive.

        Args:
            offset: The last join offset to read, or None to read all rows. A row's join offset is
                the time at which the learner labeled it, in microseconds since 1970.
        """
        spark_dataset = copy.copy(self)
        full_dataset = self.full_dataset.with_archive_end_offset(offset)
        spark_dataset._reader = replace(self._reader, full_dataset=full_dataset)
        return spark_dataset

    def map_partitions(
        self, task_count: int, process_partition: Callable[[Dataset], object], barrier: bool
    ) -> DataFrame:
        """Define a Spark stage that applies a function to each partition.

        Args:
            task_count: Number of partitions, each of which is one task.
            process_partition: Called in each task with its partition. The function and its result
                must be picklable.
            barrier: Whether Spark must run all tasks at the same time.

        Returns:
            A lazy frame with one row per task: the pickled result, or the `BayesctrError` that the
            task raised. Pass it to `collect_results` or `reduce_on_one_task`.
        """
        reader = self._reader  # The task's closure must not capture `self`, which has the session.
        if self._frame is None:
            # A placeholder frame, whose only purpose is to create `task_count` tasks.
            frame = self.session.range(task_count, numPartitions=task_count)
        else:
            # The shuffle in `repartition` starts a new stage, which is required because Spark
            # rejects a barrier stage that directly follows a union or a coalesce.
            frame = self._frame.repartition(task_count)
        column_names = frame.columns

        def run_task(input_batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
            named_batches = (rows.rename_columns(column_names) for rows in input_batches)
            yield _run_and_serialize(
                lambda: process_partition(reader.open_partition(named_batches, task_count))
            )

        # `mapInArrow` fails on a column name with a dot. `run_task` restores the original names.
        numbered_frame = frame.toDF(*map(str, range(len(column_names))))
        return numbered_frame.mapInArrow(run_task, _RESULT_SCHEMA, barrier=barrier)

    def _open_uris(
        self, uris: Sequence[str], name: str
    ) -> tuple[DataFrame | None, TextChunk | None]:
        """Return a Spark frame that reads `uris`, and the first lines if the files are text.

        The frame has the columns of Parquet files or the lines of text files. For an archive, which
        the tasks open themselves, both results are None.
        """
        reader = self.session.read.option("recursiveFileLookup", "true")
        file_uris = sorted(reader.format("binaryFile").load(uris).inputFiles())
        if not file_uris:
            raise InputError(f"There is no file at {name}. Check the path.")
        if any(ArchiveFile.from_file_name(file_uri.rpartition("/")[2]) for file_uri in file_uris):
            return None, None

        leading_bytes = b""
        for file_uri in file_uris:  # Detect the format from the first file that is not empty.
            lines = reader.text(unquote(file_uri)).selectExpr("cast(value as binary)")
            if leading_rows := lines.take(DETECTION_LINE_COUNT):
                leading_bytes = b"\n".join(row[0] for row in leading_rows)
                break
        if leading_bytes.startswith(PARQUET_MAGIC):
            frame = reader.parquet(*uris)
            leading_chunk = None
        else:
            frame = reader.text(uris)
            leading_chunk = TextChunk(
                leading_bytes.decode(errors="replace"), name, first_line_number=1
            )
        if any(map(parse_hive_partitions, file_uris)):
            # The file's path without the file name.
            directory_expression = (
                f"regexp_replace(_metadata.file_path, '[^/]*$', '') as {_DIRECTORY_COLUMN}"
            )
            frame = frame.selectExpr("*", directory_expression)
        return frame, leading_chunk


def reduce_on_one_task(
    results: DataFrame, combine_results: Callable[[list[Any]], object]
) -> DataFrame:
    """Define a Spark stage that combines the results of all partitions on one executor.

    Args:
        results: A frame from `SparkDataset.map_partitions`.
        combine_results: Called with the list of results. The function and its return value must be
            picklable.

    Returns:
        A lazy frame with one row, for `collect_results`.
    """

    def run_task(input_batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        payloads = (payload for rows in input_batches for payload in rows.column(0).to_pylist())
        yield _run_and_serialize(lambda: combine_results(_deserialize_results(payloads)))

    return results.repartition(1).mapInArrow(run_task, _RESULT_SCHEMA)


def collect_results(results: DataFrame) -> list[Any]:
    """Run a stage, and return the result of each task on the driver.

    Args:
        results: A frame from `SparkDataset.map_partitions` or `reduce_on_one_task`.

    Raises:
        BayesctrError: The first `BayesctrError` that a task raised.
    """
    return _deserialize_results(row.result for row in results.collect())


def _raise_setup_error(error: BayesctrError, _spec: Spec | None) -> NoReturn:
    raise error


def _join_lines(lines: pa.Array, name: str) -> TextChunk:
    """Join `lines` of the dataset `name` into a `TextChunk` that has no line numbers."""
    try:
        return TextChunk("\n".join(lines.to_pylist()), name, first_line_number=None)
    except UnicodeDecodeError as error:
        raise InputError(
            f"{name} has a line that is not UTF-8. Convert the file to UTF-8."
        ) from error


def _serialize_table(session: SparkSession, table: pa.Table) -> DataFrame:
    """Wrap `table` in a Spark frame of opaque Arrow IPC streams.

    Ordinary Spark columns would alter the data: Spark lacks some of Arrow's types, and converts
    timestamps that have no time zone to its own time zone.
    """
    streams = []
    for rows in table.to_batches(_ROWS_PER_IPC_STREAM):
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, rows.schema) as writer:
            writer.write(rows)
        streams.append(sink.getvalue().to_pybytes())
    return session.createDataFrame(pa.table({_IPC_STREAM_COLUMN: pa.array(streams, pa.binary())}))


def _unpack_input_batch(
    input_batch: pa.RecordBatch,
) -> Iterator[tuple[pa.RecordBatch, dict[str, str]]]:
    """Yield the source rows in a batch from Spark, with the Hive columns of their directory."""
    if _IPC_STREAM_COLUMN in input_batch.column_names:
        for stream in input_batch[_IPC_STREAM_COLUMN]:
            yield pa.ipc.open_stream(stream.as_buffer()).read_next_batch(), {}
    elif _DIRECTORY_COLUMN in input_batch.column_names:
        directories = input_batch[_DIRECTORY_COLUMN]
        for directory in directories.unique():
            rows = input_batch.filter(pc.equal(directories, directory))
            hive_columns = parse_hive_partitions(unquote(directory.as_py()))
            yield rows.drop_columns(_DIRECTORY_COLUMN), hive_columns
    else:
        yield input_batch, {}


def _load_with_constant_columns(loader: BatchLoader, constants: dict[str, str]) -> Batch:
    return loader().with_constant_columns(constants)


def _run_and_serialize(compute_result: Callable[[], object]) -> pa.RecordBatch:
    """Return one row with the pickled result, or with the `BayesctrError` that was raised."""
    try:
        result = compute_result()
    except BayesctrError as error:
        result = error
    return pa.record_batch({"result": [cloudpickle.dumps(result)]})


def _deserialize_results(payloads: Iterable[bytes]) -> list[Any]:
    """Unpickle the results of tasks, and raise the first that is a `BayesctrError`."""
    results = [pickle.loads(payload) for payload in payloads]
    for result in results:
        if isinstance(result, BayesctrError):
            raise result
    return results
