"""Validate output paths and write files atomically."""

import os
import secrets
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from bayesctr_common.errors import InputError


def check_output_path(
    path: Path, input_paths: Sequence[Path] = (), option_name: str = "the output"
) -> None:
    """Check that `path` is writable. Call it before a long job, so that an invalid path fails fast.

    Args:
        path: File that the caller will write.
        input_paths: Existing files that the job reads, and must not overwrite.
        option_name: Name of the option that set `path`, for the error message.

    Raises:
        InputError: `path` is a directory, is one of `input_paths`, or is not writable. If `path`
            does not exist, its parent directory must exist and be writable.
    """
    if path.is_dir():
        raise InputError(f"{path} is a directory, expected a file path.")
    if path.exists() and any(path.samefile(input_path) for input_path in input_paths):
        raise InputError(
            f"{path} is also an input, and would be overwritten. "
            f"Use a different path for {option_name}."
        )
    if path.exists() and not os.access(path, os.W_OK):
        raise InputError(f"Cannot write {path}: the file is read-only.")
    if not path.exists() and not os.access(path.parent, os.W_OK):
        raise InputError(
            f"Cannot write {path}: the directory {path.parent} is missing or read-only."
        )


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path, and rename it to `path` if the `with` block succeeds.

    Args:
        path: File to create or replace. A pipe or a device, such as /dev/stdout, cannot be
            replaced, so `path` itself is yielded and the caller writes to it directly.

    Raises:
        InputError: `path` is a directory or is not writable.
    """
    check_output_path(path)
    if path.exists() and not path.is_file():
        yield path
        return
    path = path.resolve()  # Replace the target of a symbolic link, not the link.
    temporary_path = path.with_name(f".{secrets.token_hex(4)}-{path.name}")
    try:
        yield temporary_path
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)
