"""Read and write the files of the archive, in a local directory or an object store.

    2024-05-10/FIRST-LAST-MIN.parquet   Rows with join offsets from FIRST to LAST. MIN is their
                                        minimum stream offset.
    _drafts/TOKEN                       A staged file: one that is not at its final path yet.
    _exclusions/NAME.json               An `Exclusion`.
    _namespace                          The Redis namespace that owns the archive.

The learner stages a file, commits its name to Redis, and only then moves it to its final path.
Readers ignore staged files, so they see each row exactly once, even after a crash.

A row's stream offset is the time at which its impression arrived in Redis, and its join offset is
the time at which the learner labeled it. Both are microseconds since 1970.
"""

import os
import re
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal, NamedTuple

import msgspec
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow import fs

from bayesctr_common.errors import InputError, quote_value
from bayesctr_common.parallel.cpu_count import limit_arrow_threads
from bayesctr_common.redaction import strip_uri_secrets
from bayesctr_common.timestamps import format_time
from bayesctr_featurestore.archive.exclusions import Exclusion
from bayesctr_featurestore.archive_columns import (
    EVENT_TIME_COLUMN,
    ID_COLUMN,
    ID_HASH_COLUMN,
    JOIN_OFFSET_COLUMN,
    LATE_CLICK_COLUMN,
    STREAM_OFFSET_COLUMN,
)
from bayesctr_featurestore.batches.dataframes import polars_to_arrow

ARCHIVE_FORMAT_VERSION = 1
FILE_NAME_PATTERN = re.compile(r"(\d{16})-(\d{16})-(\d{16})\.parquet")

_FORMAT_VERSION_METADATA_KEY = b"bayesctr_archive_version"
_STAGING_DIRECTORY = "_drafts"
_EXCLUSIONS_DIRECTORY = "_exclusions"
_NAMESPACE_FILE_NAME = "_namespace"
_ROW_GROUP_SIZE = 8192
"""The number of rows in a Parquet row group.

Row groups are small, because finding the impression of a late click reads a whole row group.
"""


class ArchiveFile(NamedTuple):
    """The three offsets in the name of one Parquet file.

    This tuple is stored in Redis as a JSON array, so the order of its attributes must not change.

    Attributes:
        first_join_offset: The join offset of the file's first row.
        last_join_offset: The join offset of its last row.
        min_stream_offset: The minimum stream offset of its rows.
    """

    first_join_offset: int
    last_join_offset: int
    min_stream_offset: int

    @property
    def relative_path(self) -> str:
        """The path within the archive, in a directory named for the first row's UTC join date."""
        date, _, _ = format_time(self.first_join_offset).partition("T")
        offsets = f"{self.first_join_offset}-{self.last_join_offset}-{self.min_stream_offset}"
        return f"{date}/{offsets}.parquet"

    @classmethod
    def from_file_name(cls, file_name: str) -> ArchiveFile | None:
        """Parse `file_name`, a name without a directory. Return None if it has another format."""
        match = FILE_NAME_PATTERN.fullmatch(file_name)
        return cls._make(map(int, match.groups())) if match else None


class StagedFile(NamedTuple):
    """A file that was written under a temporary name.

    This tuple is stored in Redis as a JSON array, so the order of its attributes must not change.

    Attributes:
        token: The random temporary name.
        file: The offsets that determine the file's final name.
    """

    token: str
    file: ArchiveFile

    @property
    def staging_path(self) -> str:
        """The file's temporary path within the archive."""
        return f"{_STAGING_DIRECTORY}/{self.token}"


class Archive:
    """The Parquet files of labeled impressions, and their exclusions, in one directory or bucket.

    A failure to list, write or parse files raises `InputError`, with a message for the operator.

    Attributes:
        uri: The location as it was configured, which may include credentials.
        redacted_uri: The location without credentials and options, for messages and for Redis.
    """

    def __init__(self, uri: str | Path, filesystem: fs.FileSystem | None = None) -> None:
        """Open the archive. It does not need to exist yet.

        Args:
            uri: A local directory or an object store URI. With `filesystem`, a path within it.
            filesystem: The file system to use instead of deriving one from `uri`.

        Raises:
            InputError: If pyarrow does not support `uri`.
        """
        limit_arrow_threads()
        self.uri = str(uri)
        self.redacted_uri = strip_uri_secrets(self.uri)
        root = self.uri
        if not filesystem:
            absolute_uri = self.uri if "://" in self.uri else Path(uri).resolve().as_uri()
            try:
                filesystem, root = fs.FileSystem.from_uri(absolute_uri)
            except pa.ArrowException as error:
                raise InputError(f"The archive cannot be opened: {error}.") from error
        self._filesystem = filesystem
        self._root = str(root)

    def get_namespace(self) -> str | None:
        """Return the Redis namespace that owns the archive, or None if it has no owner yet."""
        if not self._is_file(_NAMESPACE_FILE_NAME):
            return None
        return self._read_bytes(_NAMESPACE_FILE_NAME).decode() or None

    def claim_namespace(self, namespace: str) -> None:
        """Record `namespace` as the owner of the archive, unless it already has an owner.

        Args:
            namespace: The Redis namespace of the learner that will write to the archive.

        Raises:
            InputError: If another namespace owns the archive.
        """
        if self.get_namespace() is None:
            self._write_bytes(_NAMESPACE_FILE_NAME, namespace.encode())
        if self.get_namespace() != namespace:
            raise InputError("The archive belongs to another namespace. Restart this learner.")

    def list_files(self) -> list[ArchiveFile]:
        """Return the finalized files in order of join offset.

        Files that are not at their expected path are ignored, such as those of a backup or of
        another archive inside this one.
        """
        root = self._root.rstrip("/")
        files = []
        for file_info in self._list_directory("", recursive=True):
            file = ArchiveFile.from_file_name(file_info.base_name)
            if file and file_info.path.removeprefix(root).lstrip("/") == file.relative_path:
                files.append(file)
        return sorted(files)

    def read_file(self, file: ArchiveFile, **options: object) -> pl.DataFrame:
        """Read the rows of one file.

        Args:
            file: The file to read.
            **options: Options of `pyarrow.parquet.read_table`, such as `columns` and `filters`.

        Returns:
            The rows, without late clicks or exclusions applied.

        Raises:
            FileNotFoundError: If the file has been deleted.
            InputError: If the file is corrupt or has a newer format.
        """
        with self._translate_read_errors(file.relative_path):
            table = pq.read_table(
                self._resolve_path(file.relative_path), filesystem=self._filesystem, **options
            )
        metadata = table.schema.metadata or {}
        if int(metadata.get(_FORMAT_VERSION_METADATA_KEY, 0)) > ARCHIVE_FORMAT_VERSION:
            raise InputError(
                f"{self.redacted_uri}/{file.relative_path} has a newer format. Upgrade bayesctr."
            )
        return pl.DataFrame(table)

    def read_schema(self, file: ArchiveFile) -> pl.DataFrame:
        """Return a data frame with the columns of `file` and no rows."""
        with self._translate_read_errors(file.relative_path):
            path = self._resolve_path(file.relative_path)
            return pl.DataFrame(pq.read_schema(path, filesystem=self._filesystem).empty_table())

    def stage_file(self, rows: pl.DataFrame) -> StagedFile:
        """Write a Parquet file under a temporary name.

        Args:
            rows: At least one archive row, in order of join offset.

        Returns:
            The staged file. Pass it to `finalize_file` after it has been committed to Redis.
        """
        file = ArchiveFile(
            first_join_offset=rows[JOIN_OFFSET_COLUMN][0],
            last_join_offset=rows[JOIN_OFFSET_COLUMN][-1],
            min_stream_offset=rows[STREAM_OFFSET_COLUMN].to_numpy().min().item(),
        )
        staged_file = StagedFile(token=secrets.token_hex(8), file=file)
        metadata = {_FORMAT_VERSION_METADATA_KEY: str(ARCHIVE_FORMAT_VERSION)}
        # Dictionary encoding would not compress these columns, whose values rarely repeat.
        id_columns = (ID_COLUMN, ID_HASH_COLUMN)
        buffer = pa.BufferOutputStream()
        pq.write_table(
            polars_to_arrow(rows).replace_schema_metadata(metadata),
            buffer,
            row_group_size=_ROW_GROUP_SIZE,
            use_dictionary=[name for name in rows.columns if name not in id_columns],
            write_statistics=[STREAM_OFFSET_COLUMN, EVENT_TIME_COLUMN, LATE_CLICK_COLUMN],
        )
        self._write_bytes(staged_file.staging_path, buffer.getvalue())
        return staged_file

    def finalize_file(self, staged_file: StagedFile) -> None:
        """Move the committed `staged_file` to its final path, unless it has been moved already."""
        if self._is_file(staged_file.staging_path):
            self._move_file(staged_file.staging_path, staged_file.file.relative_path)

    def has_file(self, staged_file: StagedFile) -> bool:
        """Return whether `staged_file` exists at its staging path or at its final path."""
        # The staging path is checked first, so a file that is moved between the checks is detected.
        paths = (staged_file.staging_path, staged_file.file.relative_path)
        return any(self._is_file(path) for path in paths)

    def list_staged_paths(self) -> list[str]:
        """Return the relative paths of all staged files."""
        return [
            f"{_STAGING_DIRECTORY}/{file_info.base_name}"
            for file_info in self._list_directory(_STAGING_DIRECTORY)
        ]

    def delete_file(self, relative_path: str) -> None:
        """Delete the file at `relative_path` within the archive, if it exists."""
        if self._is_file(relative_path):
            with self._translate_storage_errors("written"):
                self._filesystem.delete_file(self._resolve_path(relative_path))

    def list_exclusions(self) -> dict[str, Exclusion]:
        """Return a mapping from the name of each stored exclusion to its rule."""
        exclusions = {}
        for file_info in self._list_directory(_EXCLUSIONS_DIRECTORY):
            if file_info.extension != "json":
                continue
            relative_path = f"{_EXCLUSIONS_DIRECTORY}/{file_info.base_name}"
            with self._translate_read_errors(relative_path):
                exclusion = msgspec.json.decode(self._read_bytes(relative_path), type=Exclusion)
            exclusions[Path(file_info.base_name).stem] = exclusion
        return exclusions

    def add_exclusion(self, exclusion: Exclusion) -> str:
        """Store `exclusion` atomically, and return the random name that identifies it."""
        name = secrets.token_hex(4)
        temporary_path = f"{_EXCLUSIONS_DIRECTORY}/{name}"
        self._write_bytes(temporary_path, msgspec.json.encode(exclusion))
        self._move_file(temporary_path, f"{temporary_path}.json")
        return name

    def remove_exclusion(self, name: str) -> None:
        """Delete an exclusion.

        Args:
            name: The name that `add_exclusion` returned.

        Raises:
            InputError: If no exclusion has that name.
        """
        if name not in self.list_exclusions():
            raise InputError(
                f"There is no exclusion {quote_value(name)}. Run `bayesctr exclude` to list them."
            )
        self.delete_file(f"{_EXCLUSIONS_DIRECTORY}/{name}.json")

    def _resolve_path(self, relative_path: str) -> str:
        return f"{self._root}/{relative_path}"

    def _list_directory(self, relative_path: str, recursive: bool = False) -> list[fs.FileInfo]:
        selector = fs.FileSelector(
            self._resolve_path(relative_path), allow_not_found=True, recursive=recursive
        )
        with self._translate_storage_errors("read"):
            return list(self._filesystem.get_file_info(selector))

    def _is_file(self, relative_path: str) -> bool:
        with self._translate_storage_errors("read"):
            return bool(self._filesystem.get_file_info(self._resolve_path(relative_path)).is_file)

    def _read_bytes(self, relative_path: str) -> bytes:
        with self._filesystem.open_input_stream(self._resolve_path(relative_path)) as stream:
            return bytes(stream.read())

    def _write_bytes(self, relative_path: str, data: bytes | pa.Buffer) -> None:
        """Write `data` to a file, and flush a local file to disk."""
        path = self._resolve_path(relative_path)
        with self._translate_storage_errors("written"):
            self._create_parent_directory(path)
            with self._filesystem.open_output_stream(path, compression=None) as stream:
                stream.write(data)
            if isinstance(self._filesystem, fs.LocalFileSystem):
                with Path(path).open("rb") as local_file:
                    os.fsync(local_file)

    def _move_file(self, relative_path: str, new_relative_path: str) -> None:
        new_path = self._resolve_path(new_relative_path)
        with self._translate_storage_errors("written"):
            self._create_parent_directory(new_path)
            self._filesystem.move(self._resolve_path(relative_path), new_path)

    def _create_parent_directory(self, path: str) -> None:
        parent_path, _, _ = path.rpartition("/")
        self._filesystem.create_dir(parent_path)

    @contextmanager
    def _translate_read_errors(self, relative_path: str) -> Iterator[None]:
        """Convert a failure to read one file to `InputError`, except for `FileNotFoundError`."""
        try:
            yield
        except FileNotFoundError:
            raise
        except (OSError, pa.ArrowException, msgspec.DecodeError) as error:
            raise InputError(
                f"{self.redacted_uri}/{relative_path} cannot be read: {_format_cause(error)}. "
                "If it is corrupt, restore it or move it out of the archive."
            ) from error

    @contextmanager
    def _translate_storage_errors(self, operation: Literal["read", "written"]) -> Iterator[None]:
        """Convert an `OSError` to an `InputError` that names the archive and `operation`."""
        try:
            yield
        except OSError as error:
            raise InputError(
                f"The archive {self.redacted_uri} cannot be {operation}: {_format_cause(error)}. "
                "Check its connectivity, permissions and free space."
            ) from error


def _format_cause(error: Exception) -> str:
    """Return the operating system's text for `error.errno`, if it is set, or else `str(error)`."""
    error_number = getattr(error, "errno", None)
    return os.strerror(error_number) if error_number else str(error).strip().rstrip(".")
