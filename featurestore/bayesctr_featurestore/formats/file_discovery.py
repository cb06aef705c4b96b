"""Expand a path, a directory, a glob or an object store URI into the files of a dataset."""

import glob
import re
from fnmatch import fnmatch
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

import pyarrow as pa
from pyarrow import fs

from bayesctr_common.errors import InputError
from bayesctr_common.redaction import strip_uri_secrets

_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"
"""The value that Hive and Spark write in a directory name for null. It is read as empty."""


class DatasetFile(NamedTuple):
    """One file of a dataset.

    Attributes:
        name: The file's path or URI for error messages, without credentials.
        filesystem: The local file system or the object store that holds the file.
        path: The file's full path in `filesystem`.
    """

    name: str
    filesystem: fs.FileSystem
    path: str

    @property
    def is_local(self) -> bool:
        """Whether the file is on the local file system."""
        return isinstance(self.filesystem, fs.LocalFileSystem)


def parse_hive_partitions(path: str) -> dict[str, str]:
    """Return the columns that Hive and Spark store as `name=value` directories in a file's path.

    >>> parse_hive_partitions("log/day=2024-05-10/site=a%2Fb/part=1.csv")
    {'day': '2024-05-10', 'site': 'a/b'}

    Args:
        path: The path or URI of a file.
    """
    pairs = re.findall(r"([^/=]+)=([^/]*)/", path)
    return {unquote(name): unquote(value.replace(_HIVE_NULL, "")) for name, value in pairs}


def find_files(pattern: str) -> list[DatasetFile]:
    """Return the files that a pattern matches, sorted by path.

    Args:
        pattern: A file, a directory or a glob, as a local path or as a URI that pyarrow can open.
            A directory is searched recursively, skipping names that start with "." or "_".

    Raises:
        InputError: If no file matches, the path is a pipe or a device, or the URI cannot be listed.
    """
    files = _find_uri_files(pattern) if "://" in pattern else _find_local_files(Path(pattern))
    if not files:
        raise InputError(f"There is no file at {strip_uri_secrets(pattern)}. Check the path.")
    return files


def _find_local_files(path: Path) -> list[DatasetFile]:
    """Return the files of a local file path, directory or glob, sorted by path."""
    if path.is_file():
        matches = [path]
    elif path.is_dir():
        matches = [file for file in path.rglob("*") if not _is_hidden(str(file.relative_to(path)))]
    elif path.exists():
        raise InputError(f"{path} is a pipe or a device. Save the click log to a file first.")
    else:
        matches = [Path(name) for name in glob.glob(str(path), recursive=True)]  # noqa: PTH207
    files = sorted(file for file in matches if file.is_file())
    return [DatasetFile(str(file), fs.LocalFileSystem(), str(file.absolute())) for file in files]


def _find_uri_files(uri: str) -> list[DatasetFile]:
    """Return the files that a URI matches, sorted by path."""
    try:
        filesystem, path = fs.FileSystem.from_uri(uri)
        file_paths = _list_matching_paths(filesystem, path)
    except (OSError, pa.ArrowException) as error:
        redacted_uri = strip_uri_secrets(uri)
        cause = str(error).replace(uri, redacted_uri).rstrip(".")
        raise InputError(f"Cannot list {redacted_uri}: {cause}.") from error
    scheme = uri.partition("://")[0]
    return [DatasetFile(f"{scheme}://{path}", filesystem, path) for path in sorted(file_paths)]


def _list_matching_paths(filesystem: fs.FileSystem, pattern: str) -> list[str]:
    """List the files that match `pattern`, or that are below a directory that matches it.

    `pattern` is a glob only if it contains `*`. In a URI, `?` starts the query. A directory
    listing omits the paths for which `_is_hidden` is true.
    """
    is_glob = "*" in pattern
    if not is_glob and filesystem.get_file_info(pattern).is_file:
        return [pattern]
    # For a glob, list the deepest directory that precedes the first `*`.
    directory = pattern.partition("*")[0].rpartition("/")[0] if is_glob else pattern.rstrip("/")
    selector = fs.FileSelector(directory, allow_not_found=True, recursive=True)
    paths = [
        entry.path
        for entry in filesystem.get_file_info(selector)
        if entry.is_file and not _is_hidden(entry.path.removeprefix(directory))
    ]
    if is_glob:
        return [path for path in paths if fnmatch(path, pattern) or fnmatch(path, f"{pattern}/*")]
    return paths


def _is_hidden(relative_path: str) -> bool:
    """Return whether any component starts with "." or "_", like Spark's marker file _SUCCESS."""
    return any(component.startswith((".", "_")) for component in relative_path.split("/"))
