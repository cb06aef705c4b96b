"""Test the removal of credentials from URIs and free text."""

import pytest

from bayesctr_common.redaction import REDACTED, redact_secrets, strip_uri_secrets


@pytest.mark.parametrize(
    ("uri", "expected"),
    [
        ("s3://key:secret@bucket/logs?region=x", "s3://bucket/logs"),
        ("s3://bucket/day-?.csv", "s3://bucket/day-?.csv"),  # "?" is a wildcard, not a query.
        ("logs/user@host?a=b.csv", "logs/user@host?a=b.csv"),  # A local path, not a URI.
    ],
)
def test_strip_uri_secrets_removes_only_user_info_and_query(uri, expected):
    assert strip_uri_secrets(uri) == expected


@pytest.mark.parametrize(
    "url", ["redis://:pass%2Fword@localhost", "unix:///redis.sock?password=pass%2Fword&db=1"]
)
def test_redact_secrets_removes_url_password_in_both_encodings(url):
    text = f"{url} or pass%2Fword or pass/word"
    assert redact_secrets(text, [url]) == f"{REDACTED} or {REDACTED} or {REDACTED}"


def test_redact_secrets_removes_longest_secret_first_and_ignores_empty_secret():
    assert redact_secrets("Sent key-two", ["key", "key-two", ""]) == f"Sent {REDACTED}"
