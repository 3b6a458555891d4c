import pytest

from lightning_cosmos.storage.redaction import redact, redact_prose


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


@pytest.mark.parametrize(
    "text, expected",
    [
        ("from https://me:pw@host/a, then", "from https://REDACTED@host/a, then"),
        ("postgres://me:p/w#1@host:5432/db", "postgres://REDACTED@host:5432/db"),
        ("(me:pw@host:/data)", "(REDACTED@host:/data)"),
        ("HF_TOKEN=abc lr=3 --db.password 'p w' --steps 4", "HF_TOKEN=REDACTED lr=3 --db.password REDACTED --steps 4"),
        ('note: {"api_key": "a b", "n": 1}', 'note: {"api_key": REDACTED, "n": 1}'),
        ("größe\r\nPassword : pässe\r\nend", "größe\r\nPassword : REDACTED\r\nend"),
        ("Authorization: Bearer abc.def", "Authorization: REDACTED"),
        ("ask me@example.org: a secret garden at 10:30, tokenizer=wan, http://host:80/a@b s3://b/me@home",) * 2,
    ],
)
def test_redaction_of_prose(text, expected):
    assert redact_prose(text) == expected
