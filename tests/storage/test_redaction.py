import pytest

from lightning_cosmos.storage.redaction import redact


@pytest.mark.parametrize(
    "value, expected",
    [
        (
            {"api_key": "x", "storage": {"secret": "x", "key": "x"}},
            {"api_key": "REDACTED", "storage": {"secret": "REDACTED", "key": "REDACTED"}},
        ),
        (["ftp://me:p@ss@host/a?X-Amz-Signature=1&b=2"], ["ftp://REDACTED@host/a?X-Amz-Signature=REDACTED&b=2"]),
        ({"tokenizer": "a", "key": "video", "url": "abfs://container@account/a", "root": "s3://b/me@home"},) * 2,
    ],
)
def test_redaction(value, expected):
    assert redact(value) == expected
