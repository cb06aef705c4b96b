"""Read a click log as a stream of batches, which a thread pool parses and returns in order.

A dataset may include files of the archive, to which the online learner writes labeled impressions.
An archived row's join offset is the time at which the learner labeled it, in microseconds since
1970.
"""

import copy
import csv
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Final, Self

import msgspec
import pyarrow as pa

from bayesctr_common.errors import InputError
from bayesctr_common.parallel.cpu_count import get_usable_cpu_count, limit_arrow_threads
from bayesctr_common.redaction import strip_uri_secrets
from bayesctr_common.timestamps import format_time
from bayesctr_featurestore.archive.queries import read_archive_batches
from bayesctr_featurestore.archive.storage import Archive, ArchiveFile
from bayesctr_featurestore.batches.batch import Batch, BatchLoader, create_constant_loader
from bayesctr_featurestore.batches.dataframes import to_arrow_table
from bayesctr_featurestore.batches.labels import LabeledBatch, ReadOptions, label_batch
from bayesctr_featurestore.batches.timestamps import filter_rows_after
from bayesctr_featurestore.formats.arrow_reader import BATCH_ROW_COUNT, iter_table_loaders
from bayesctr_featurestore.formats.detection import iter_file_loaders
from bayesctr_featurestore.formats.file_discovery import (
    DatasetFile,
    find_files,
    parse_hive_partitions,
)
from bayesctr_featurestore.spec.execution_plan import FeaturePlan
from bayesctr_featurestore.spec.schema import Field, Spec

MAX_READER_THREADS = 8
"""The maximum number of parser threads.

One thread reads the files, and its throughput is too low to occupy more parser threads.
"""

DATA_FRAME_NAME = "the data frame"
"""The default name, in error messages, of a dataset whose source is a data frame."""

_MAX_PATTERNS_IN_NAME = 3

type BatchLoaderFactory = Callable[[Spec | None], Iterable[BatchLoader]]
"""A function that takes the spec of a scan, and returns a `BatchLoader` for each batch."""

type _BatchOutput[Result] = tuple[int, list[Result]]
"""A batch's number of skipped rows, and `[result]`, or `[]` if the batch has no rows left."""


class DatasetScan[Result](Iterator[Result]):
    """One pass over a dataset, which yields a result for each non-empty batch, in row order.

    Args:
        batch_outputs: The output for each batch, including the empty batches.

    Attributes:
        skipped_row_count: Number of invalid rows that this pass has skipped so far.
    """

    def __init__(self, batch_outputs: Iterator[_BatchOutput[Result]]) -> None:
        self._batch_outputs = batch_outputs
        self.skipped_row_count = 0

    def __next__(self) -> Result:
        for skipped_row_count, results in self._batch_outputs:
            self.skipped_row_count += skipped_row_count
            if results:
                return results[0]
        raise StopIteration


class Dataset:
    """An immutable click log that can be read any number of times.

    Args:
        source: A path or a list of paths (files, directories, globs or URIs), or a pandas, Polars
            or Arrow table.
        options: How to filter, label and weight the rows. None selects the defaults.
        name: The dataset's name in error messages. None derives it from `source`.

    Attributes:
        name: The dataset's name in error messages. A name derived from URIs omits credentials.
        files: The files that `source` matches, in reading order. A data frame has none.

    Raises:
        InputError: If a path matches no file, or `source` is neither paths nor a table.
    """

    def __init__(
        self, source: Any, options: ReadOptions | None = None, name: str | None = None
    ) -> None:
        limit_arrow_threads()
        patterns = to_path_patterns(source)
        default_name = DATA_FRAME_NAME if patterns is None else self.format_name(patterns)
        self.name: Final = name or default_name
        self.files: Final = tuple(
            file for pattern in patterns or () for file in find_files(pattern)
        )
        self._archives = _group_by_archive(self.files)
        self._options = options or ReadOptions()
        self._thread_count = get_usable_cpu_count()
        self._archive_end_offset: int | None = None
        self._partition_index = 0
        self._partition_count = 1
        # If set, this function supplies the batches, and `files` is not read.
        self._create_loaders: BatchLoaderFactory | None = None
        if patterns is None:
            record_batches = to_arrow_table(source).to_batches(BATCH_ROW_COUNT)
            self._create_loaders = partial(iter_table_loaders, record_batches, self.name)

    @staticmethod
    def format_name(patterns: Sequence[str]) -> str:
        """Join up to `_MAX_PATTERNS_IN_NAME` patterns into a name, without their credentials.

        Args:
            patterns: Paths, globs or URIs.
        """
        names = [strip_uri_secrets(pattern) for pattern in patterns[:_MAX_PATTERNS_IN_NAME]]
        if len(patterns) > _MAX_PATTERNS_IN_NAME:
            names.append("...")
        return ", ".join(names)

    @property
    def options(self) -> ReadOptions:
        """How the rows are filtered, labeled and weighted."""
        return self._options

    @property
    def thread_count(self) -> int:
        """The configured number of threads. A scan caps it at `MAX_READER_THREADS`."""
        return self._thread_count

    @property
    def archive_end_offset(self) -> int | None:
        """The configured join offset after which archived rows are excluded, or None."""
        return self._archive_end_offset

    @property
    def local_paths(self) -> list[Path]:
        """The paths of the files that are on the local file system."""
        return [Path(file.path) for file in self.files if file.is_local]

    @property
    def last_archive_offset(self) -> int | None:
        """The last join offset in the archive files, capped at `archive_end_offset`.

        None if `files` has no archive file.
        """
        last_offset = max(
            (file.last_join_offset for _, files in self._archives for file in files), default=None
        )
        if last_offset and self._archive_end_offset:
            return min(last_offset, self._archive_end_offset)
        return last_offset

    def with_thread_count(self, thread_count: int | None) -> Self:
        """Return a copy that reads with another number of threads.

        Args:
            thread_count: Number of parser threads. None keeps the current number.
        """
        dataset = copy.copy(self)
        dataset._thread_count = thread_count or self._thread_count
        return dataset

    def with_archive_end_offset(self, offset: int | None) -> Self:
        """Return a copy that excludes the archived rows whose join offset exceeds `offset`.

        Args:
            offset: The last join offset to read, in microseconds since 1970. None reads all rows.
        """
        dataset = copy.copy(self)
        dataset._archive_end_offset = offset
        return dataset

    def with_batch_loaders(
        self, create_loaders: BatchLoaderFactory, is_time_filtered: bool = False
    ) -> Self:
        """Return a copy with the same name and options, but other rows.

        Args:
            create_loaders: Supplies the batches that replace those of the source.
            is_time_filtered: Whether `options.since` has already been applied to those batches.
        """
        dataset = copy.copy(self)
        dataset._create_loaders = create_loaders
        if is_time_filtered:
            dataset._options = replace(self._options, since=None)
        return dataset

    def get_partition(self, partition_index: int, partition_count: int) -> Self:
        """Return one of several disjoint datasets that together hold all rows of the files.

        Only files are partitioned. Each partition of a data frame, or of a dataset from
        `with_batch_loaders`, has all rows.

        Args:
            partition_index: Which partition to return, from 0 to `partition_count - 1`.
            partition_count: Total number of partitions.
        """
        dataset = copy.copy(self)
        dataset._partition_index = partition_index
        dataset._partition_count = partition_count
        return dataset

    def read_batches(self, spec: Spec | None = None) -> DatasetScan[Batch]:
        """Iterate over the non-empty batches in row order.

        Args:
            spec: Specifies the columns to parse, and names the columns of a file that has no
                header. Pass None if the spec has not been inferred yet.
        """
        return self.map_batches(spec, lambda batch: batch)

    def map_batches[Result](
        self, spec: Spec | None, transform: Callable[[Batch], Result]
    ) -> DatasetScan[Result]:
        """Apply a function to each non-empty batch, and iterate over the results in row order.

        Args:
            spec: As for `read_batches`.
            transform: Runs in the thread that parsed the batch, so it must be thread-safe.
        """

        def process_batch(batch: Batch) -> _BatchOutput[Result]:
            return batch.skipped_row_count, [transform(batch)] if len(batch) else []

        return DatasetScan(self._process_in_threads(spec, process_batch))

    def map_labeled_batches[Result](
        self, spec: Spec, transform: Callable[[LabeledBatch], Result]
    ) -> DatasetScan[Result]:
        """Label each batch, apply a function to it, and iterate over the results in row order.

        Args:
            spec: As for `read_batches`. It also names the label column.
            transform: Runs in the thread that parsed the batch, so it must be thread-safe. It is
                not called for a batch with no valid rows.
        """

        def process_batch(batch: Batch) -> _BatchOutput[Result]:
            if not len(batch):
                return batch.skipped_row_count, []
            labeled = label_batch(batch, spec.label, self._options)
            results = [transform(labeled)] if len(labeled.batch) else []
            return labeled.batch.skipped_row_count, results

        parser_spec = _add_number_fields(spec, self._options.count_columns)
        return DatasetScan(self._process_in_threads(parser_spec, process_batch))

    def create_empty_error(self, skipped_row_count: int = 0) -> InputError:
        """Return the error to raise when a scan has yielded no rows.

        Args:
            skipped_row_count: Number of invalid rows that the scan skipped.
        """
        if since := self._options.since:
            return InputError(f"{self.name} has no rows after {format_time(since)}.")
        if skipped_row_count:
            return InputError(
                f"{self.name} has only bad rows. Run without --skip-bad-rows to see the cause."
            )
        return InputError(f"{self.name} has no rows. Pass a click log with one impression per row.")

    def _process_in_threads[Output](
        self, spec: Spec | None, process_batch: Callable[[Batch], Output]
    ) -> Iterator[Output]:
        """Load each batch and call `process_batch` in a thread pool. Yield the outputs in order.

        The read-ahead is one batch per thread, which bounds the memory use.
        """
        thread_count = min(self._thread_count, MAX_READER_THREADS)
        pending: deque[Future[Output]] = deque()

        def load_and_process(load_batch: BatchLoader) -> Output:
            return process_batch(load_batch())

        with ThreadPoolExecutor(thread_count, thread_name_prefix="reader") as executor:
            for loader in self._iter_loaders(spec):
                pending.append(executor.submit(load_and_process, loader))
                if len(pending) > thread_count:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()

    def _iter_loaders(self, spec: Spec | None) -> Iterator[BatchLoader]:
        """Yield a loader for each batch of this partition.

        The batches come from `_create_loaders` if it is set. Otherwise they come from the
        non-archive files, and then from the archives.
        """
        time_column = FeaturePlan(spec).time_column if spec else None
        load_batch = partial(_load_batch, since=self._options.since, time_column=time_column)
        if self._create_loaders:
            for loader in self._create_loaders(spec):
                yield partial(load_batch, loader, self.name, constant_columns={})
            return
        files, first_chunk_index, chunk_step = self._assign_files()
        skip_bad_rows = self._options.skip_bad_rows
        for file in files:
            hive_columns = parse_hive_partitions(file.name)
            with _translate_read_errors(file.name):
                for loader in iter_file_loaders(
                    file, spec, skip_bad_rows, first_chunk_index, chunk_step
                ):
                    yield partial(load_batch, loader, file.name, hive_columns)
        yield from self._iter_archive_loaders(spec)

    def _assign_files(self) -> tuple[list[DatasetFile], int, int]:
        """Return this partition's non-archive files, its first chunk index and its chunk step.

        With at least as many files as partitions, each partition reads whole files. Otherwise the
        partitions that share a file read its chunks round-robin: each reads the slice
        `chunks[first_chunk_index::chunk_step]`. A chunk is a range of lines or a Parquet row group.
        """
        files = [file for file in self.files if not _parse_archive_file(file)]
        # A group is a set of partitions that read the same files.
        group_count = min(self._partition_count, len(files)) or 1
        group_index = self._partition_index % group_count
        group_partition_indices = range(group_index, self._partition_count, group_count)
        first_chunk_index = group_partition_indices.index(self._partition_index)
        return files[group_index::group_count], first_chunk_index, len(group_partition_indices)

    def _iter_archive_loaders(self, spec: Spec | None) -> Iterator[BatchLoader]:
        """Yield a loader for each batch of this partition's archived rows."""
        since = self._options.since or 0
        end_offset = self.last_archive_offset or 0
        partition = self._partition_index, self._partition_count
        for archive, files in self._archives:
            with _translate_read_errors(archive.redacted_uri):
                batches = read_archive_batches(archive, files, spec, since, end_offset, partition)
                yield from map(create_constant_loader, batches)


def to_path_patterns(source: Any) -> list[str] | None:
    """Return `source` as a list of path strings, or None if it is not a path or a list of paths.

    Args:
        source: A path, a list or tuple of paths, or a data frame.
    """
    items = source if isinstance(source, list | tuple) else [source]
    if all(isinstance(item, str | os.PathLike) for item in items):
        return [str(item) for item in items]
    return None


def _group_by_archive(files: Iterable[DatasetFile]) -> list[tuple[Archive, list[ArchiveFile]]]:
    """Find the files that belong to a learner's archive, and group them by that archive."""
    archives: dict[str, tuple[Archive, list[ArchiveFile]]] = {}
    for file in files:
        if archive_file := _parse_archive_file(file):
            path = str(Path(file.path).resolve()) if file.is_local else file.path
            archive_root = path.rsplit("/", 2)[0]  # The path is ROOT/SUBDIRECTORY/FILE.
            archive = Archive(archive_root, file.filesystem)
            _, archive_files = archives.setdefault(archive.redacted_uri, (archive, []))
            archive_files.append(archive_file)
    return list(archives.values())


def _parse_archive_file(file: DatasetFile) -> ArchiveFile | None:
    """Return the metadata in an archive file's name, or None for any other file."""
    return ArchiveFile.from_file_name(file.path.rpartition("/")[2])


def _add_number_fields(spec: Spec, column_names: Sequence[str]) -> Spec:
    """Return `spec` with a `number` field for each of `column_names` that it does not name yet.

    The parsers then read those columns too.
    """
    source_names = [name for field in spec.fields for name in field.sources]
    spec_names = {spec.label, *spec.field_names, *source_names}
    new_fields = [
        Field(name, "number") for name in dict.fromkeys(column_names) if name not in spec_names
    ]
    return msgspec.structs.replace(spec, fields=(*spec.fields, *new_fields))


def _load_batch(
    loader: BatchLoader,
    source_name: str,
    constant_columns: dict[str, str],
    *,
    since: int | None,
    time_column: str | None,
) -> Batch:
    """Call `loader`, add `constant_columns`, and retain the rows later than `since`, if set."""
    with _translate_read_errors(source_name):
        batch = loader().with_constant_columns(constant_columns)
    if since and len(batch):
        return filter_rows_after(batch, since, time_column)
    return batch


@contextmanager
def _translate_read_errors(source_name: str) -> Iterator[None]:
    """Convert I/O and parser errors to an `InputError` that names `source_name`."""
    try:
        yield
    except (OSError, csv.Error, pa.ArrowException) as error:
        raise InputError(
            f"Cannot read {source_name}: {error}. The file may be truncated or corrupt."
        ) from error
