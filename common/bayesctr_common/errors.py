"""Define the errors that are reported to the user as a message, without a traceback."""


class BayesctrError(Exception):
    """Base class of the errors that a user can fix. The message names the cause and the fix.

    Attributes:
        exit_code: Exit code of a command that fails with this error.
    """

    exit_code = 1


class InputError(BayesctrError, ValueError):
    """Raised when a click log, spec, model file, option or request is invalid."""


class LimitError(InputError):
    """Raised when an input exceeds a documented limit on its size or nesting depth."""


class ModelRejectedError(BayesctrError):
    """Raised when a new model fails the validation gate, its comparison with the live version.

    A retry would fail in the same way, so a distinct exit code lets a job scheduler skip retries.
    """

    exit_code = 3


def quote_value(value: object, max_length: int = 60) -> str:
    """Format a user-provided value for an error message.

    Args:
        value: Value to format with `str`.
        max_length: Number of characters after which the text is truncated with "...".

    Returns:
        The text in double quotes, with newlines and other unprintable characters escaped.

    Examples:
        >>> print(quote_value("a\\nb"), quote_value("abcdef", max_length=3))
        "a\\nb" "abc..."
    """
    text = str(value)
    # `repr` escapes a character, and the slice removes its quotes.
    escaped_text = "".join(
        character if character.isprintable() else repr(character)[1:-1]
        for character in text[:max_length]
    )
    if len(text) > max_length:
        escaped_text += "..."
    return f'"{escaped_text}"'
