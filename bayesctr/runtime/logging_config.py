"""Write the application log as text or JSON, without API keys, passwords or feature values.

The project's own log messages contain none of these, but exception messages can. So the formatter
removes the quoted values from the messages of `_SAFE_EXCEPTION_TYPES`, and shows only the type and
the stack of any other exception.
"""

import json
import logging
import re
import sys
import threading
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime

from redis import RedisError

from bayesctr.settings import Settings, read_settings
from bayesctr_common.errors import BayesctrError
from bayesctr_common.redaction import REDACTED, redact_secrets, replace_whole_word

logger = logging.getLogger("bayesctr")

_SAFE_EXCEPTION_TYPES = (BayesctrError, OSError, RedisError, MemoryError, ImportError)
"""Exceptions whose messages contain no feature values outside double quotes."""
# Match from the first quote to the last, because a value can itself contain quotes.
_QUOTED_TEXT_PATTERN = re.compile(r'".*"', re.DOTALL)


@contextmanager
def configure_logging(settings: Settings | None = None) -> Iterator[None]:
    """Send log records and warnings to standard error, through a `RedactingFormatter`.

    If the `with` block raises an exception, log it and exit the process. The logging configuration
    remains in effect after the block.

    Args:
        settings: Source of the log format and of the secrets to redact. By default, the settings
            are read from the environment.

    Raises:
        SystemExit: The block raised an exception, which has been logged.
    """
    settings = settings or read_settings()
    handler = logging.StreamHandler()
    handler.setFormatter(RedactingFormatter(settings.log_format == "json", settings.secret_values))
    logging.basicConfig(handlers=[handler])
    logging.captureWarnings(True)
    for logger_name in (logger.name, "uvicorn"):
        logging.getLogger(logger_name).setLevel(logging.INFO)
    threading.excepthook = _log_unhandled_exception
    sys.unraisablehook = _log_unhandled_exception
    try:
        yield
    except Exception as error:
        if isinstance(error, BayesctrError | OSError):
            logger.error("Error: %s", error)
        else:
            logger.exception("Error: %r", error)
        sys.exit(error.exit_code if isinstance(error, BayesctrError) else 1)


class RedactingFormatter(logging.Formatter):
    """Log formatter that removes secrets and feature values from messages and tracebacks."""

    def __init__(self, as_json: bool, secrets: Iterable[str]) -> None:
        """Create the formatter.

        Args:
            as_json: Whether to format each record as a JSON object instead of as text.
            secrets: API keys, passwords and URLs to remove wherever they occur.
        """
        super().__init__()
        self._as_json = as_json
        self._secrets = list(secrets)

    def format(self, record: logging.LogRecord) -> str:
        """Return the redacted log line, with a traceback if the record has an exception.

        Args:
            record: Log record to format.
        """
        error = record.exc_info[1] if record.exc_info else None
        message = record.getMessage().strip()
        # The message may include the text of the exception that is being handled.
        for exception in _list_exception_chain(error or sys.exception()):
            if not isinstance(exception, _SAFE_EXCEPTION_TYPES):
                message = message.replace(repr(exception), type(exception).__name__)
            message = replace_whole_word(
                message, str(exception), _redact_exception_message(exception)
            )

        text_fields = {"message": redact_secrets(message, self._secrets)}
        if error:
            text_fields["traceback"] = redact_secrets(_format_traceback(error), self._secrets)
        if not self._as_json:
            text = "\n".join(text_fields.values())
            return f"{self.formatTime(record)} {record.levelname} {text}"
        created_at = datetime.fromtimestamp(record.created, UTC)
        return json.dumps(
            {
                "time": created_at.isoformat(timespec="milliseconds"),
                "level": record.levelname.lower(),
                "logger": record.name,
                "pid": record.process,
                **text_fields,
            }
        )


def _log_unhandled_exception(hook_args: threading.ExceptHookArgs | sys.UnraisableHookArgs) -> None:
    logger.error("Unhandled exception in a thread or finalizer", exc_info=hook_args.exc_value)


def _list_exception_chain(error: BaseException | None) -> list[BaseException]:
    """Return `error`, then each `__cause__` or else `__context__`, with the root cause last."""
    chain: list[BaseException] = []
    while error is not None and error not in chain:
        chain.append(error)
        error = error.__cause__ or error.__context__
    return chain


def _redact_exception_message(error: BaseException) -> str:
    """Return the message of `error` without any text that could be a feature value."""
    if not isinstance(error, _SAFE_EXCEPTION_TYPES):
        return REDACTED
    message = str(error)
    # The message of a safe exception may include the message of an unsafe cause.
    for cause in _list_exception_chain(error)[1:]:
        if not isinstance(cause, _SAFE_EXCEPTION_TYPES):
            message = replace_whole_word(message, str(cause), type(cause).__name__)
    return _QUOTED_TEXT_PATTERN.sub(REDACTED, message)


def _format_traceback(error: BaseException) -> str:
    """Format the tracebacks of `error` and its causes, root cause first, with redacted messages."""
    return "\nThe exception above caused:\n".join(
        "Traceback (most recent call last):\n"
        + "".join(traceback.format_tb(cause.__traceback__))
        + f"{type(cause).__name__}: {_redact_exception_message(cause)}"
        for cause in reversed(_list_exception_chain(error))
    )
