"""Test that the log formatter redacts feature values in error messages."""

import logging

import pytest

from bayesctr.runtime.logging_config import RedactingFormatter
from bayesctr_common.errors import InputError, quote_value

FEATURE_VALUE = "value-77c2"


@pytest.mark.parametrize("value", [FEATURE_VALUE, f'", {FEATURE_VALUE}, "', f"a\n{FEATURE_VALUE}"])
def test_formatter_redacts_quoted_values_and_wrapped_errors(value):
    def format_input_error(build_message):
        """Return the log line of an InputError whose message is `build_message(cause)`.

        `cause` is a ValueError whose message contains `value`.
        """
        try:
            try:
                int(value)
            except ValueError as cause:
                raise InputError(build_message(cause)) from cause
        except InputError as error:
            formatter = RedactingFormatter(as_json=False, secrets=[])
            return formatter.format(logging.makeLogRecord({"msg": error}))

    # The formatter replaces a quoted value with the marker "[left out]".
    line = format_input_error(lambda _: f"price has {quote_value(value)}, expected a number.")
    assert line.endswith("price has [left out], expected a number.")
    # It replaces the message of the wrapped error with the name of that error's type.
    line = format_input_error(lambda cause: f"Cannot read the file: {cause}. Copy it again.")
    assert line.endswith("Cannot read the file: ValueError. Copy it again.")
