"""Mutate bytes, JSON values and arrays.

Every function takes all of its random choices from `rng`, a `random.Random`. Repeating an item in
the list for `rng.choice` increases its probability.
"""

import json
import re

import numpy as np

EDGE_CASE_NUMBERS = [
    *(0, 1, -1, 2, 7, 64, 1000, 2**31 - 1, 2**31, 2**32, 2**63 - 1, 2**63, -(2**63), 10**30),
    *(0.5, -0.0, 1e-45, 1e9, 1e19, 3e38, -3e38, 1e308, 5e-324),
]
EDGE_CASE_STRINGS = [
    # Separators, field paths and unusual characters.
    *("", " ", "+", "++a+", ".", "a.b", "imp.id", "é", "\U0001f600", "\0", "\ufeff", "\u2028"),
    # Malformed and out-of-range numbers.
    *("nan", "inf", "-", "1e", "1e999", "-1e-999", "1e99999999999999999999", "0x1", "1,5", "٣"),
    # Long values, ids that resemble numbers, and regular expression or glob patterns.
    *("9" * 400, "0." + "0" * 400 + "1", "007", "12e45678", "x" * 5000, "a+" * 40, "^.*$", "*"),
    # libFM and libffm pairs.
    *(":", "1:", ":1", "1:1:1", "1:nan", "1:1e39", "1:1e9 2:-1e9", "-1:2", "999:1:1", "qid:1"),
    # Timestamps.
    *("now", "9999d", "14102100", "99999999", "9999999999999", "0001-01-01T00:00+23:59"),
    *("9999-12-31T23:59:59-23:59", "2024-02-30", "2024-05-10T24:00", "2024-05-10 09:30:00.5Z"),
]
_EDGE_CASE_TOKENS = [
    *(bytes([byte]) for byte in b"{}[],:;|\"'\\#= \t\r\n\0\xff\xc3"),
    *(b"\\u", b"\\ud83d", b"\\ud83d\\ude00", b"\\u0000", b"null", b"true", b"\r\n", b"[" * 2000),
    *(str(value).encode() for value in EDGE_CASE_NUMBERS + EDGE_CASE_STRINGS),
]
# For a scalar, `generate_json_value` chooses one of these lists, and then one of its items.
_SCALAR_POOLS = [*[EDGE_CASE_STRINGS] * 3, *[EDGE_CASE_NUMBERS] * 2, [None, True, False]]
_MAX_JSON_DEPTH = 3


def mutate_bytes(rng, data):
    """Return a copy of `data` with up to four edits.

    Each edit inserts bytes, or deletes, duplicates or replaces a byte range.
    """
    for _ in range(rng.choice([1, 1, 1, 2, 4])):
        start_offset = rng.randrange(len(data) + 1)
        end_offset = start_offset + rng.choice([0, 1, 1, 4, 40, len(data)])
        # In half of the cases, mutate one complete word or number instead.
        if rng.random() < 0.5 and (words := list(re.finditer(rb"[\w.+-]+", data))):
            start_offset, end_offset = rng.choice(words).span()
        copied_bytes = data[rng.randrange(len(data) + 1) :][: rng.randrange(60)]
        replacements = [
            b"",
            rng.randbytes(1),
            copied_bytes,
            data[start_offset:end_offset] * 2,
            *rng.choices(_EDGE_CASE_TOKENS, k=4),
        ]
        data = data[:start_offset] + rng.choice(replacements) + data[end_offset:]
    return data


def generate_json_value(rng, depth=0):
    """Return a random edge-case scalar, or a list or dictionary of such values.

    Args:
        rng: Source of the random choices.
        depth: Nesting depth of the result. At `_MAX_JSON_DEPTH`, the result is a scalar.
    """
    # The two indices after the scalar pools select a list and a dictionary.
    container_type_count = 2 if depth < _MAX_JSON_DEPTH else 0
    type_index = rng.randrange(len(_SCALAR_POOLS) + container_type_count)
    if type_index < len(_SCALAR_POOLS):
        return rng.choice(_SCALAR_POOLS[type_index])
    items = [generate_json_value(rng, depth + 1) for _ in range(rng.randrange(4))]
    if type_index == len(_SCALAR_POOLS):
        return items
    return {rng.choice(EDGE_CASE_STRINGS): item for item in items}


def mutate_json_value(rng, value):
    """Return a copy of the JSON `value` with up to three items deleted, repeated or replaced."""
    value = _copy_json_value(value)
    for _ in range(rng.choice([1, 1, 2, 3])):
        locations = list(_iter_item_locations(value))
        if not locations:
            continue
        (container, key), (other_container, other_key) = rng.choices(locations, k=2)
        replacements = [
            generate_json_value(rng),
            generate_json_value(rng),
            other_container[other_key],
            [container[key]] * rng.choice([1, 2, 30]),
        ]
        container[key] = _copy_json_value(rng.choice(replacements))
        if rng.random() < 0.15:
            del container[key]
    return value


def mutate_json_text(rng, value):
    """Return the JSON `value` as bytes, mutating either the value or its serialized text."""
    if rng.random() < 0.3:
        return mutate_bytes(rng, json.dumps(value).encode())
    ensure_ascii = rng.random() < 0.5
    indent = rng.choice([None, None, 0, "\t"])
    mutated_value = mutate_json_value(rng, value)
    return json.dumps(mutated_value, ensure_ascii=ensure_ascii, indent=indent).encode()


@np.errstate(all="ignore")
def mutate_array(rng, array):
    """Return a copy of `array` with another dtype or shape, or with extreme values."""
    mutation = rng.choice(["cast", "reshape", "resize", *["set all"] * 2, *["set one"] * 3])
    axis = rng.randrange(max(array.ndim, 1))
    if mutation == "cast":
        return array.astype(rng.choice(["?", "u1", "i2", "i4", "i8", "u8", "f4", "f8"]))
    if mutation == "reshape":
        return rng.choice([array.ravel(), array[None], array.T, np.zeros((), array.dtype)]).copy()
    if mutation == "resize" and array.ndim and array.shape[axis]:
        length = array.shape[axis]
        new_length = rng.choice([0, 1, length - 1, length + 1, length // 2, 2 * length])
        return array.take(range(new_length), axis, mode="wrap")
    array = array.copy()
    # "set one" overwrites one element. "set all", and "resize" of a scalar, overwrite all elements.
    index = rng.randrange(array.size) if mutation == "set one" and array.size else slice(None)
    extreme_values = [*EDGE_CASE_NUMBERS, -2, -3, array.size, np.nan, np.inf]
    array.reshape(-1)[index] = np.float64(rng.choice(extreme_values)).astype(array.dtype)
    return array


def _copy_json_value(value):
    """Return a deep copy in which, unlike with `copy.deepcopy`, no two items share an object."""
    return json.loads(json.dumps(value))


def _iter_item_locations(value):
    """Yield a (container, key or index) pair for each item of `value`, at every depth."""
    if isinstance(value, dict | list):
        keys = value if isinstance(value, dict) else range(len(value))
        for key in keys:
            yield value, key
            yield from _iter_item_locations(value[key])
