"""Encode texts as sparse features. Files, data frames and requests all use this encoder.

A text is the UTF-8 string of one raw value, or of several values that a separator delimits. Each
value becomes an entry with a 64-bit key, which `value_keys` or `timestamp_keys` computes.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple, get_args

import numpy as np

from bayesctr_common.array_types import (
    Float32Array,
    Int32Array,
    Int64Array,
    UInt8Array,
    UInt64Array,
)
from bayesctr_common.errors import InputError, LimitError, quote_value
from bayesctr_common.kernels.hashing import GOLDEN_GAMMA
from bayesctr_common.kernels.jit import gil_kernel, inline_kernel, kernel
from bayesctr_featurestore.encoding.decimal_parser import parse_number
from bayesctr_featurestore.encoding.timestamp_keys import encode_timestamp
from bayesctr_featurestore.encoding.value_keys import (
    MISSING_KEY,
    encode_category,
    encode_number,
    trim_whitespace,
)
from bayesctr_featurestore.spec.execution_plan import InputColumn, ValueType

MAX_VALUES = 1000
"""The maximum number of values that one field may have in one row."""
MAX_SPARSE_VALUE = 1e9
"""The maximum absolute value in an `index:value` pair of a sparse field."""

# The codes of the value types, in the order of `ValueType`.
_CATEGORY, _NUMBER, _SPARSE, _TIME = range(len(get_args(ValueType)))
# The columns of `Encoder.rules`.
_RULE_COLUMN_COUNT = 3
_RULE_VALUE_TYPE, _RULE_SEPARATOR, _RULE_IS_LENIENT = range(_RULE_COLUMN_COUNT)
_NO_SEPARATOR = -1
# The error codes of `encode_texts`.
_OK, _INVALID_VALUE, _TOO_MANY_VALUES = range(3)

# The columns of the text-to-key cache in `_encode_column`, which stores a text as two 8-byte words.
_CACHE_COLUMN_COUNT = 4
_CACHE_LOW_WORD, _CACHE_HIGH_WORD, _CACHE_LENGTH, _CACHE_KEY = range(_CACHE_COLUMN_COUNT)
_MAX_CACHED_TEXT_LENGTH = 16
# The cache has 2**index_bits rows. Only a column with many texts uses the large cache.
_SMALL_CACHE_INDEX_BITS = 6
_LARGE_CACHE_INDEX_BITS = 13
_LARGE_CACHE_MIN_TEXT_COUNT = 4096
_LOW_BYTE_MASKS = np.array([(1 << 8 * byte_count) - 1 for byte_count in range(9)], np.uint64)
"""Element n selects the n lowest bytes of a word."""

_COLON, _MINUS = b":-"
_EXPECTED_FORMATS = {
    "number": 'a number. Fix the value, or make the field\'s kind "category" in the spec',
    "sparse": f"index:value, with an index of 0 or more and a value within ±{MAX_SPARSE_VALUE:g}",
    "time": "a time: ISO 8601, seconds or milliseconds since 1970, or YYMMDDHH",
}


class TextValues(NamedTuple):
    """Raw values as UTF-8 texts. The texts of one field in one row are adjacent.

    Attributes:
        data: The bytes of all texts. Text i is `data[starts[i]:ends[i]]`.
        starts: The start offset of each text.
        ends: The end offset of each text.
        rows: The row index of each text, which is -1 for the context of a request.
        fields: The field index of each text.
    """

    data: UInt8Array
    starts: Int64Array
    ends: Int64Array
    rows: Int32Array
    fields: Int32Array


class SparseFeatures(NamedTuple):
    """Encoded values as a sparse matrix in COO format. Entry i is element i of each array.

    Attributes:
        rows: The row index of each entry, which is -1 for the context of a request.
        fields: The field index of each entry.
        keys: The 64-bit key of each entry's value.
        values: The feature value x of each entry, which multiplies the parameters of the entry's
            level. In an input column, it is 1 / sqrt(n) for each of a row's n distinct values,
            except that a sparse field takes it from the `index:value` pair.
    """

    rows: Int32Array
    fields: Int32Array
    keys: UInt64Array
    values: Float32Array


class DictionaryEncoded(NamedTuple):
    """An encoded column with exactly one value per row. Row i has the key `keys[codes[i]]`.

    Attributes:
        keys: The key of each dictionary item.
        codes: The dictionary index of each row.
    """

    keys: UInt64Array
    codes: Int32Array


class Encoder:
    """Encodes the texts of a fixed set of input columns.

    Attributes:
        inputs: The input columns by field index.
        rules: `inputs` in the form that kernels accept. Row f holds field f's value type code,
            separator byte and `is_lenient` flag.
    """

    def __init__(self, inputs: Mapping[int, InputColumn], is_lenient: bool = False) -> None:
        """Build the encoding rules.

        Args:
            inputs: The input columns by field index.
            is_lenient: Whether to skip invalid values, and values beyond `MAX_VALUES`, instead of
                raising an error.
        """
        self.inputs = inputs
        self.rules = np.zeros((1 + max(inputs), _RULE_COLUMN_COUNT), np.int64)
        for field_index, column in inputs.items():
            type_code = get_args(ValueType).index(column.value_type)
            separator_byte = ord(column.separator) if column.separator else _NO_SEPARATOR
            self.rules[field_index] = type_code, separator_byte, is_lenient

    def encode(self, texts: TextValues, format_location: Callable[[int], str]) -> SparseFeatures:
        """Encode texts, splitting them at their field's separator.

        Args:
            texts: The raw values.
            format_location: Converts a row index to its description in an error message.

        Returns:
            The entries in the order of `texts`. Each (row, field) pair that has a text has at
            least one entry, with `MISSING_KEY` if the text holds no value.

        Raises:
            InputError: A text is not valid for its field's value type, and `is_lenient` is false.
            LimitError: A field has more than `MAX_VALUES` values in one row, and `is_lenient` is
                false.
        """
        features, error_code, text_index, start, end = _encode_texts_without_gil(texts, self.rules)
        if error_code == _OK:
            return features
        column = self.inputs[texts.fields[text_index]]
        location = f"{format_location(int(texts.rows[text_index]))}: {column.name}"
        if error_code == _TOO_MANY_VALUES:
            raise LimitError(
                f"{location} has more than {MAX_VALUES:,} values. Send a shorter list."
            )
        invalid_text = quote_value(texts.data[start:end].tobytes().decode(errors="replace"))
        expected_format = _EXPECTED_FORMATS[column.value_type]
        raise InputError(f"{location} has {invalid_text}, expected {expected_format}.")

    def encode_column(
        self, field_index: int, data: UInt8Array, offsets: Int64Array
    ) -> UInt64Array | None:
        """Encode a single-valued column faster than `encode` does, with the same keys.

        Args:
            field_index: The field that the column belongs to.
            data: The bytes of all texts.
            offsets: Arrow string offsets. Text i is `data[offsets[i]:offsets[i + 1]]`.

        Returns:
            One key for each text, or None if the caller must use `encode`: the field is sparse or
            has a separator, or a text is invalid.
        """
        type_code, separator_byte, _ = self.rules[field_index]
        if type_code == _SPARSE or separator_byte != _NO_SEPARATOR:
            return None
        keys, is_valid = _encode_column(data, offsets, type_code)
        return keys if is_valid else None


@kernel
def _encode_column(
    data: UInt8Array, offsets: Int64Array, type_code: int
) -> tuple[UInt64Array, bool]:
    """Return the keys of a column, and whether all texts are valid.

    Most texts are short and repeat, so a direct-mapped cache avoids parsing them again. An
    all-zero cache row is valid: it maps the empty text to `MISSING_KEY`.
    """
    keys = np.empty(len(offsets) - 1, np.uint64)
    is_large = len(keys) >= _LARGE_CACHE_MIN_TEXT_COUNT
    index_bits = _LARGE_CACHE_INDEX_BITS if is_large else _SMALL_CACHE_INDEX_BITS
    cache = np.zeros((1 << index_bits, _CACHE_COLUMN_COUNT), np.uint64)
    hash_shift = np.uint64(64 - index_bits)
    return keys, _fill_column_keys(data, offsets, type_code, cache, hash_shift, keys)


@inline_kernel
def _fill_column_keys(
    data: UInt8Array,
    offsets: Int64Array,
    type_code: int,
    cache: UInt64Array,
    hash_shift: np.uint64,
    keys: UInt64Array,
) -> bool:
    """Write the key of each text to `keys`. Return False at the first invalid text, else True."""
    # Unsigned indices let Numba omit its check for negative indices.
    for text_index in range(np.uint64(len(keys))):
        start = offsets[text_index]
        end = offsets[text_index + np.uint64(1)]
        length = np.uint64(end - start)
        is_cacheable = (
            end - start <= _MAX_CACHED_TEXT_LENGTH
            and start + _MAX_CACHED_TEXT_LENGTH <= len(data)  # Both loads stay inside `data`.
        )
        if is_cacheable:
            low_word = _load_masked_word(data, start, end)
            high_word = _load_masked_word(data, start + 8, end)
            # The upper bits of a multiplicative hash of the text select the cache row.
            cache_row = cache[(low_word + high_word * GOLDEN_GAMMA) * GOLDEN_GAMMA >> hash_shift]
            if (
                (cache_row[_CACHE_LOW_WORD] == low_word)
                & (cache_row[_CACHE_HIGH_WORD] == high_word)
                & (cache_row[_CACHE_LENGTH] == length)
            ):
                keys[text_index] = cache_row[_CACHE_KEY]
                continue
        start, end = trim_whitespace(data, start, end)
        is_valid, keys[text_index], _ = _encode_value(data, start, end, type_code)
        if not is_valid:
            return False
        if is_cacheable:
            cache_row[_CACHE_LOW_WORD] = low_word
            cache_row[_CACHE_HIGH_WORD] = high_word
            cache_row[_CACHE_LENGTH] = length
            cache_row[_CACHE_KEY] = keys[text_index]
    return True


@inline_kernel
def load_uint64(data: UInt8Array, start: int) -> np.uint64:
    """Load eight bytes from an unaligned offset.

    Args:
        data: Bytes, at least `start + 8` of them.
        start: Offset of the first byte.

    Returns:
        The bytes as a little-endian integer.
    """
    word = np.uint64(0)
    for byte_index in range(8):  # LLVM compiles this loop to one load instruction.
        word |= np.uint64(data[np.uint64(start + byte_index)]) << np.uint64(8 * byte_index)
    return word


@inline_kernel
def _load_masked_word(data: UInt8Array, start: int, end: int) -> np.uint64:
    """Load eight bytes from offset `start`, and zero the bytes at or after offset `end`."""
    byte_count = np.uint64(min(max(end - start, 0), 8))
    return np.uint64(load_uint64(data, start) & _LOW_BYTE_MASKS[byte_count])


@kernel
def _encode_texts_without_gil(
    texts: TextValues, rules: Int64Array
) -> tuple[SparseFeatures, int, int, int, int]:
    """Call `encode_texts` with the GIL released."""
    return encode_texts(texts, rules)


@gil_kernel
def allocate_features(capacity: int) -> SparseFeatures:
    """Allocate uninitialized sparse features.

    Args:
        capacity: The number of entries.
    """
    return SparseFeatures(
        rows=np.empty(capacity, np.int32),
        fields=np.empty(capacity, np.int32),
        keys=np.empty(capacity, np.uint64),
        values=np.empty(capacity, np.float32),
    )


@gil_kernel
def encode_texts(texts: TextValues, rules: Int64Array) -> tuple[SparseFeatures, int, int, int, int]:
    """Encode texts as `Encoder.encode` does, but return an error code instead of raising.

    Args:
        texts: The raw values.
        rules: `Encoder.rules`.

    Returns:
        The features and an error code, which is 0 on success. After an error, the remaining three
        results are the index of the offending text and the start and end offsets of its value.
    """
    capacity = len(texts.rows)  # At most one entry per text, plus one per separator.
    for text_index in range(len(texts.rows)):
        separator = rules[texts.fields[text_index], _RULE_SEPARATOR]
        if separator != _NO_SEPARATOR:
            for offset in range(texts.starts[text_index], texts.ends[text_index]):
                capacity += texts.data[offset] == separator
    buffer = allocate_features(capacity)
    entry_count, error_code, text_index, start, end = _fill_entries(texts, rules, buffer)
    features = SparseFeatures(
        rows=buffer.rows[:entry_count],
        fields=buffer.fields[:entry_count],
        keys=buffer.keys[:entry_count],
        values=buffer.values[:entry_count],
    )
    return features, error_code, text_index, start, end


@inline_kernel
def _fill_entries(
    texts: TextValues, rules: Int64Array, features: SparseFeatures
) -> tuple[int, int, int, int, int]:
    """Write the entries of `texts` to `features`.

    Return the entry count and an error code. The other results locate an error: the index of the
    text, and the start and end offsets of the value.

    A group is the values of one field in one row. Its entries begin at `group_start`.
    """
    data, starts, ends, rows, fields = texts
    entry_count = group_start = group_value_count = 0
    for text_index in range(len(rows)):
        row = rows[text_index]
        field_index = fields[text_index]
        type_code = rules[field_index, _RULE_VALUE_TYPE]
        separator = rules[field_index, _RULE_SEPARATOR]
        is_lenient = rules[field_index, _RULE_IS_LENIENT]
        offset = starts[text_index]
        text_end = ends[text_index]
        while offset <= text_end:  # One iteration for each value. An empty text is one value.
            value_end = text_end if separator == _NO_SEPARATOR else offset
            while value_end < text_end and data[value_end] != separator:
                value_end += 1
            start, end = trim_whitespace(data, offset, value_end)
            offset = value_end + 1

            is_valid, key, feature_value = _encode_value(data, start, end, type_code)
            if is_lenient and (not is_valid or group_value_count == MAX_VALUES):
                continue
            if not is_valid:
                return 0, _INVALID_VALUE, text_index, start, end
            if key == MISSING_KEY or feature_value == 0:  # Only a sparse field can have x = 0.
                continue
            group_value_count += 1
            if group_value_count > MAX_VALUES:
                return 0, _TOO_MANY_VALUES, text_index, start, end

            # A repeated key adds no entry. In a sparse field, the key's feature values are summed.
            duplicate_index = group_start
            while duplicate_index < entry_count and features.keys[duplicate_index] != key:
                duplicate_index += 1
            if duplicate_index == entry_count:
                entry_count = write_entry(
                    features, entry_count, row, field_index, key, feature_value
                )
            elif type_code == _SPARSE:
                features.values[duplicate_index] += feature_value

        # After the last text of a group, finalize the group's entries.
        next_index = text_index + 1
        if next_index == len(rows) or rows[next_index] != row or fields[next_index] != field_index:
            if entry_count == group_start:
                entry_count = write_entry(features, entry_count, row, field_index, MISSING_KEY, 1.0)
            elif entry_count > group_start + 1 and type_code != _SPARSE:
                # With x = 1 / sqrt(count), the group has the same prior variance as a single value.
                for entry_index in range(group_start, entry_count):
                    features.values[entry_index] = 1 / np.sqrt(entry_count - group_start)
            group_start = entry_count
            group_value_count = 0
    return entry_count, _OK, 0, 0, 0


@inline_kernel
def _encode_value(
    data: UInt8Array, start: int, end: int, type_code: int
) -> tuple[bool, np.uint64, float]:
    """Encode the trimmed text `data[start:end]`. Return (is_valid, key, feature value x)."""
    if type_code == _NUMBER:
        is_valid, key = encode_number(data, start, end)
        return is_valid, key, 1.0
    if type_code == _TIME:
        is_valid, key = encode_timestamp(data, start, end)
        return is_valid, key, 1.0
    is_valid = True
    feature_value = 1.0
    if type_code == _SPARSE and start < end:  # In `index:value`, the index is a category.
        colon_offset = start  # An index without `:value` has x = 1.
        while colon_offset < end and data[colon_offset] != _COLON:
            colon_offset += 1
        if colon_offset < end:
            feature_value = parse_number(data, colon_offset + 1, end)
        is_valid = (
            colon_offset > start
            and data[start] != _MINUS
            and abs(feature_value) <= MAX_SPARSE_VALUE
        )
        end = colon_offset
    return is_valid, encode_category(data, start, end), feature_value


@inline_kernel
def write_entry(
    features: SparseFeatures,
    entry_index: int,
    row_index: int,
    field_index: int,
    key: np.uint64,
    value: float,
) -> int:
    """Write one entry in place, without a bounds check.

    Args:
        features: The output buffer.
        entry_index: The index of the entry to write.
        row_index: The entry's row index.
        field_index: The entry's field index.
        key: The entry's key.
        value: The entry's feature value x.

    Returns:
        The index of the next entry.
    """
    features.rows[entry_index] = row_index
    features.fields[entry_index] = field_index
    features.keys[entry_index] = key
    features.values[entry_index] = value
    return entry_index + 1
