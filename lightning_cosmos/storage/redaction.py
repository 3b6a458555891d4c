"""Keeps credentials out of everything that a run stores or uploads."""

import re
from collections.abc import Mapping
from typing import Any

HIDDEN = "REDACTED"

_SECRET_NAME = re.compile(
    r"(?:^|[_.-])(?:secret|password|passwd|passphrase|credentials?|authorization)(?:$|[_.-])"
    r"|(?:api|access|auth|session|security|sas|hf|hub|bearer|account|private)[_-]?(?:key|token)(?:[_-]id)?$|^token$",
    re.IGNORECASE,
)
_URL_USER = re.compile(r"(?:(?<=://)[^/\s]*:|(?<=http://)|(?<=https://))[^/\s]+@")  # a bare name is no secret
_URL_SECRET = re.compile(r"([?&][\w-]*(?:token|sig|signature|key|credential|secret|password)[\w-]*=)[^&\s]+", re.I)


def redact(value: Any) -> Any:
    """A copy without values under secret-looking names, and without logins and signatures in URLs."""
    if isinstance(value, Mapping):
        secret = {key for key in value if _SECRET_NAME.search(str(key)) or (key == "key" and "secret" in value)}
        return {key: HIDDEN if isinstance(item, str) and key in secret else redact(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [redact(item) for item in value]
    if isinstance(value, str) and "://" in value:
        return _URL_SECRET.sub(rf"\1{HIDDEN}", _URL_USER.sub(f"{HIDDEN}@", value))
    return value
