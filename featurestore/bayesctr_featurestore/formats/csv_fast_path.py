"""Split unquoted, well-formed CSV text directly into dictionary-encoded Arrow columns.

A column's dictionary lists its distinct values, and a cell's code is the index of its value in that
dictionary. A click log repeats its values, so the feature encoder saves time by processing each
distinct value only once per chunk. For text that has quotes or is malformed, the caller falls back
to pyarrow's CSV parser.

Compared with pyarrow 27 alone, `CsvSplitter` saves 32% of the time that `train` takes to read and
encode a file (1.22 s versus 1.81 s), and 25% for `predict` (0.90 s versus 1.19 s). The times are
medians of 11 interleaved runs on two shared cores, with `split_text` returning None for the
baseline. The file was the benchmarks' simulated click log: 1,000,000 rows, 22 categorical fields,
120 MB. In CPU time, the savings are 34% and 21%.
"""

import numpy as np
import pyarrow as pa

from bayesctr_common.array_types import Int32Array, Int64Array, UInt8Array, UInt64Array
from bayesctr_common.kernels.hashing import GOLDEN_GAMMA
from bayesctr_common.kernels.jit import inline_kernel, kernel, trailing_zeros
from bayesctr_featurestore.encoding.encoder import load_uint64

_NEWLINE = ord("\n")
_SPACE = ord(" ")
_FIRST_NON_ASCII = 128
_TERMINATOR = b"\n" + bytes(7)
"""Ends the last row, and pads the data so that an 8-byte load at any cell stays in bounds."""

_LOW_BIT_OF_EACH_BYTE = np.uint64(0x0101010101010101)
_HIGH_BIT_OF_EACH_BYTE = np.uint64(0x8080808080808080)
_HALF_WORD_BITS = np.uint64(32)
_HASH_SHIFT_BITS = np.uint64(29)
_INITIAL_TABLE_BITS = 12
"""The base-2 logarithm of the hash table's initial bucket count."""

# Status codes of `_assign_codes`.
_OK, _WRONG_WIDTH, _TABLE_FULL = range(3)


class CsvSplitter:
    """A splitter for the chunks of one CSV file.

    Args:
        delimiter: The ASCII character between cells.
        column_names: The name of each column, from left to right.
    """

    def __init__(self, delimiter: str, column_names: list[str]) -> None:
        self._delimiter = ord(delimiter)
        self._column_names = column_names
        # The base-2 logarithm of the hash table's bucket count. It persists between chunks, so that
        # the table does not have to grow again for each chunk.
        self._table_bits = _INITIAL_TABLE_BITS

    def split_text(self, text: str) -> pa.Table | None:
        """Split data rows into columns.

        Args:
            text: Complete lines, without the header.

        Returns:
            A table of dictionary-encoded text columns. None if a full CSV parser is needed: `text`
            has a quote, a carriage return or a row of the wrong width, or may have a blank row.
        """
        if '"' in text or "\r" in text:
            return None
        data = np.frombuffer(text.rstrip("\n").encode() + _TERMINATOR, np.uint8)
        column_count = len(self._column_names)
        row_count = np.count_nonzero(data == _NEWLINE)
        codes = np.empty((column_count, row_count), np.int32)
        while True:
            table_bits = self._table_bits
            bucket_count = 1 << table_bits
            # `_assign_codes` describes both arrays. The length of `spans` is the maximum number of
            # distinct values, which limits the hash table's load factor to 1/2.
            buckets = np.zeros((bucket_count, 2), np.uint64)
            spans = np.empty((bucket_count // 2, 3), np.int64)
            status, value_count = _assign_codes(data, self._delimiter, codes, buckets, spans)
            if status != _TABLE_FULL:
                break
            self._table_bits = table_bits + 2  # Retry with four times as many buckets.
        if status == _WRONG_WIDTH:
            return None

        value_bytes, offsets, column_starts, may_have_blank_row = _build_dictionaries(
            data, spans[:value_count], column_count
        )
        if may_have_blank_row:
            return None
        values = pa.LargeStringArray.from_buffers(
            value_count, pa.py_buffer(offsets), pa.py_buffer(value_bytes)
        )
        columns = []
        for column_index, column_codes in enumerate(codes):
            dictionary = values[column_starts[column_index] : column_starts[column_index + 1]]
            columns.append(pa.DictionaryArray.from_arrays(column_codes, dictionary, safe=False))
        return pa.table(columns, self._column_names)


@kernel
def _assign_codes(
    data: UInt8Array, delimiter: int, codes: Int32Array, buckets: UInt64Array, spans: Int64Array
) -> tuple[int, int]:
    """Assign codes 0, 1, 2, ... to each column's distinct values, in order of first occurrence.

    Two values of a column count as equal if their 64-bit hashes are equal, as in the encoder.

    Args:
        data: UTF-8 rows, followed by `_TERMINATOR`.
        delimiter: The byte between cells.
        codes: Receives the code of each cell, shape (column_count, row_count).
        buckets: A zeroed hash table with linear probing, shape (bucket_count, 2). An occupied
            bucket holds the value's hash and `column_index << 32 | (code + 1)`.
        spans: Receives one row for each distinct value: its column index, and the start and end
            byte offsets of its first occurrence in `data`.

    Returns:
        `_OK`, `_WRONG_WIDTH` if a row does not have `column_count` cells, or `_TABLE_FULL` if
        `spans` is full. The second item is the number of distinct values, or 0 after an error.
    """
    column_count, row_count = codes.shape
    distinct_counts = np.zeros(column_count, np.int32)
    span_count = 0
    offset = 0
    bucket_mask = np.uint64(len(buckets) - 1)
    delimiter_word = _LOW_BIT_OF_EACH_BYTE * np.uint64(delimiter)
    # With unsigned indices, Numba omits its check for negative indices.
    for row_index in range(np.uint64(row_count)):
        for column_index in range(np.uint64(column_count)):
            start = offset
            seed = GOLDEN_GAMMA * (column_index + np.uint64(1))
            offset, value_hash = _scan_cell(data, offset, delimiter_word, seed)
            is_end_of_line = data[np.uint64(offset)] == _NEWLINE
            if is_end_of_line != (column_index == np.uint64(column_count - 1)):
                return _WRONG_WIDTH, 0

            # Probe until the bucket is empty, or holds this value of this column.
            bucket_index = (value_hash >> _HALF_WORD_BITS) & bucket_mask
            while (
                buckets[bucket_index, 0] != value_hash
                or buckets[bucket_index, 1] >> _HALF_WORD_BITS != column_index
            ) and buckets[bucket_index, 1]:
                bucket_index = (bucket_index + np.uint64(1)) & bucket_mask
            if not buckets[bucket_index, 1]:
                if span_count == len(spans):
                    return _TABLE_FULL, 0
                distinct_counts[column_index] += 1
                buckets[bucket_index, 0] = value_hash
                code_plus_one = np.uint64(distinct_counts[column_index])
                buckets[bucket_index, 1] = column_index << _HALF_WORD_BITS | code_plus_one
                spans[span_count, 0] = column_index
                spans[span_count, 1] = start
                spans[span_count, 2] = offset
                span_count += 1
            # The cast to int32 extracts the low 32 bits, which hold `code + 1`.
            codes[column_index, row_index] = np.int32(buckets[bucket_index, 1]) - 1
            offset += 1  # Skip the delimiter or the newline.
    return _OK, span_count


@inline_kernel
def _scan_cell(
    data: UInt8Array, offset: int, delimiter_word: np.uint64, state: np.uint64
) -> tuple[int, np.uint64]:
    """Return the end byte offset and the hash of the cell that starts at `data[offset]`.

    The cell is read in words of 8 bytes. `delimiter_word` has the delimiter in each of its bytes,
    and `state` is the seed of the hash.
    """
    newline_word = _LOW_BIT_OF_EACH_BYTE * np.uint64(_NEWLINE)
    while True:
        word = load_uint64(data, offset)
        # The XOR zeroes each byte that is the delimiter or a newline.
        end_flags = _flag_zero_bytes(word ^ delimiter_word) | _flag_zero_bytes(word ^ newline_word)
        if end_flags:
            # Convert the bit index of the first flag to a byte index.
            byte_count = int(np.int64(trailing_zeros(end_flags))) >> 3
            # The mask includes the terminating byte, so that the hash depends on the length.
            cell_mask = end_flags ^ (end_flags - np.uint64(1))
            return offset + byte_count, _update_hash(state, word & cell_mask)
        offset += 8
        state = _update_hash(state, word)


@inline_kernel
def _flag_zero_bytes(word: np.uint64) -> np.uint64:
    """Return a word whose lowest set bit is the high bit of the first zero byte, or 0 if none."""
    return (word - _LOW_BIT_OF_EACH_BYTE) & ~word & _HIGH_BIT_OF_EACH_BYTE


@inline_kernel
def _update_hash(state: np.uint64, word: np.uint64) -> np.uint64:
    """Return the hash `state` after mixing in the 8 bytes of `word`."""
    state = (state ^ word) * GOLDEN_GAMMA
    return (state ^ state >> _HASH_SHIFT_BITS) * GOLDEN_GAMMA


@kernel
def _build_dictionaries(
    data: UInt8Array, spans: Int64Array, column_count: int
) -> tuple[UInt8Array, Int64Array, Int64Array, bool]:
    """Copy the distinct values in `spans` into one Arrow string buffer, grouped by column.

    Returns:
        The bytes of the values, their byte offsets, `column_starts`, and whether a row may be
        blank. Column c has the values from index `column_starts[c]` up to `column_starts[c + 1]`. A
        blank row is possible only if every column has a value that is empty or does not start with
        a visible ASCII character.
    """
    # This is a stable counting sort by column. During it, `column_starts[c + 1]` is the next free
    # index of column c, so that afterward `column_starts[c]` is the column's first index.
    column_starts = np.zeros(column_count + 2, np.int64)
    may_have_blank_value = np.zeros(column_count, np.bool_)
    for column_index, start, end in spans:
        column_starts[column_index + 2] += 1
        may_have_blank_value[column_index] |= (
            start == end or not _SPACE < data[start] < _FIRST_NON_ASCII
        )
    column_starts = np.cumsum(column_starts)
    span_order = np.empty(len(spans), np.int64)
    for span_index in range(len(spans)):
        span_order[column_starts[spans[span_index, 0] + 1]] = span_index
        column_starts[spans[span_index, 0] + 1] += 1

    offsets = np.zeros(len(spans) + 1, np.int64)
    value_bytes = np.empty(len(data), np.uint8)
    for value_index, source_span_index in enumerate(span_order):
        start = spans[source_span_index, 1]
        length = spans[source_span_index, 2] - start
        for byte_index in range(length):
            value_bytes[offsets[value_index] + byte_index] = data[start + byte_index]
        offsets[value_index + 1] = offsets[value_index] + length
    return value_bytes[: offsets[-1]], offsets, column_starts, bool(may_have_blank_value.all())
