"""Read a text file in chunks of complete rows, so that memory use does not grow with its size."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, NamedTuple

from bayesctr_common.errors import InputError, LimitError, quote_value

CHUNK_CHARACTERS = 8 << 20
"""The number of characters in a chunk, before it is extended to the end of its last row."""

MAX_LINE_CHARACTERS = 1 << 20
"""The limit on the number of characters that are read to complete the last line of a chunk.

A longer line is accepted if fewer than `MAX_LINE_CHARACTERS` of its characters lie past the chunk's
first `CHUNK_CHARACTERS` characters.
"""


class TextChunk(NamedTuple):
    """Complete lines of a text file.

    Attributes:
        text: The lines, separated by newlines.
        source: The file's name in error messages.
        first_line_number: The 1-based line number of the chunk's first line. None if the lines come
            from unknown positions in the dataset's files, as when Spark reads them.
    """

    text: str
    source: str
    first_line_number: int | None

    def format_location(self, line_index: int) -> str:
        """Identify a line for a message: by its number if that is known, or else by its text.

        Args:
            line_index: The 0-based index of the line in this chunk.
        """
        if self.first_line_number is None:
            line = self.text.split("\n")[line_index]
            return f"{self.source} line {quote_value(line)}"
        return f"{self.source} line {self.first_line_number + line_index}"


def read_chunks(file: IO[str], source: str) -> Iterator[TextChunk]:
    """Yield chunks of about `CHUNK_CHARACTERS` characters that end at the end of a row.

    Args:
        file: A file that is open in text mode, possibly through a decompressor.
        source: The file's name in error messages.

    Raises:
        InputError: If the file is not UTF-8.
        LimitError: If a line extends `MAX_LINE_CHARACTERS` past a chunk's first `CHUNK_CHARACTERS`
            characters.
        OSError: If reading or decompression fails.
    """
    first_line_number = 1
    while True:
        with _translate_decoding_errors(source):
            text = file.read(CHUNK_CHARACTERS)
            if not text:
                return
            line_remainder = file.readline(MAX_LINE_CHARACTERS)
        if len(line_remainder) == MAX_LINE_CHARACTERS:
            line_number = first_line_number + text.count("\n")
            raise LimitError(
                f"{source} line {line_number} exceeds {MAX_LINE_CHARACTERS:,} characters. "
                "A click log must have one impression per line."
            )
        text += line_remainder
        # An odd number of quotes suggests that the chunk ends inside a quoted value. `in` is
        # tested first, because it is much faster than `count` and most files have no quotes.
        if line_remainder and '"' in text and text.count('"') % 2:
            with _translate_decoding_errors(source):
                text += _read_until_quote_closes(file)
        yield TextChunk(text, source, first_line_number)
        first_line_number += text.count("\n")


def _read_until_quote_closes(file: IO[str]) -> str:
    """Read the remaining lines of a quoted value that spans lines.

    Stop after about `MAX_LINE_CHARACTERS` characters, because the unmatched quote may be a literal
    character that is never closed.
    """
    lines = []
    character_count = 0
    while character_count < MAX_LINE_CHARACTERS and (line := file.readline(MAX_LINE_CHARACTERS)):
        lines.append(line)
        character_count += len(line)
        if line.count('"') % 2:
            break
    return "".join(lines)


@contextmanager
def _translate_decoding_errors(source: str) -> Iterator[None]:
    """Raise `InputError` for invalid UTF-8, and `OSError` for any other failure to read."""
    try:
        yield
    except UnicodeDecodeError as error:
        raise InputError(
            f"{source} is not UTF-8 text or Parquet. Save it as UTF-8, "
            "uncompressed or compressed with gzip, bzip2, xz or zstd."
        ) from error
    except Exception as error:  # Each decompressor has its own exception classes.
        raise OSError(error) from error
