"""Remove credentials from URIs, error messages and application log lines."""

import re
from collections.abc import Iterable
from urllib.parse import unquote

REDACTED = "[left out]"
"""Marker that replaces a redacted value. The manual quotes this text."""

# A query must contain "=", so that a "?" wildcard in a path is not parsed as a query.
_URI_USER_INFO_OR_QUERY = re.compile(r"(?<=://)[^/]*@|\?[^?]*=.*")
# In free text, a URL ends at whitespace.
_USER_INFO_IN_TEXT = re.compile(r"(?<=://)[^/\s]*(?=@)")
# Group 1 is a password in the user info, and group 2 is a `password` query parameter.
_URL_PASSWORD = re.compile(r"://[^:/]*:(.*)@|password=([^&]*)")


def strip_uri_secrets(uri: str) -> str:
    """Remove the user info and the query from a URI, because either may contain credentials.

    >>> strip_uri_secrets("s3://key:secret@bucket/log?region=x")
    's3://bucket/log'

    Args:
        uri: A URI or a local path. A local path is returned unchanged.
    """
    return _URI_USER_INFO_OR_QUERY.sub("", uri) if "://" in uri else uri


def redact_secrets(text: str, secrets: Iterable[str] = ()) -> str:
    """Replace each secret, and the user info of each URL, with `REDACTED`.

    >>> redact_secrets("Key k1 failed at redis://:hunter2@host", ["k1"])
    'Key [left out] failed at redis://[left out]@host'

    Args:
        text: Free text, such as an application log message or a traceback.
        secrets: Values to replace, except where they are part of a longer word. If a secret is a
            URL, its password is also replaced outside the URL, verbatim and percent-decoded.
    """
    values = [value for secret in secrets for value in (secret, *_extract_passwords(secret))]
    # Replace the longest first, because one secret may contain another.
    for value in sorted(values, key=len, reverse=True):
        text = replace_whole_word(text, value, REDACTED)
    return _USER_INFO_IN_TEXT.sub(REDACTED, text)


def replace_whole_word(text: str, old: str, new: str) -> str:
    """Replace each occurrence of `old` that is not part of a longer word.

    A plain substring replacement would make the text unreadable when `old` is short.

    >>> replace_whole_word("a cat", "a", "one")
    'one cat'

    Args:
        text: Text to search.
        old: Literal text to replace. If it is empty, nothing is replaced.
        new: Literal replacement.
    """
    if not old:
        return text
    return re.sub(rf"(?<!\w){re.escape(old)}(?!\w)", lambda _match: new, text)


def _extract_passwords(url: str) -> list[str]:
    """Return each password in the user info or query of `url`, verbatim and percent-decoded."""
    passwords = []
    for user_info_password, query_password in _URL_PASSWORD.findall(url):
        password = user_info_password or query_password
        passwords += [password, unquote(password)]
    return passwords
