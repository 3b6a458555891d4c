"""Keeps credentials out of everything that a run stores or uploads."""

import re
from collections.abc import Callable, Mapping
from typing import Any

HIDDEN = "REDACTED"

_SECRET_NAME = re.compile(
    r"(?:^|[_.-])(?:secret|password|passwd|passphrase|credentials?|authorization)(?:$|[_.-])"
    r"|(?:api|access|auth|session|security|sas|hf|hub|bearer|account|private)[_-]?(?:key|token)(?:[_-]id)?$|^token$",
    re.IGNORECASE,
)
_URL_USER = re.compile(r"(?:(?<=://)[^/\s]*:|(?<=http://)|(?<=https://))[^/\s]+@")  # a bare name is no secret
_URL_SECRET = re.compile(r"([?&][\w-]*(?:token|sig|signature|key|credential|secret|password)[\w-]*=)[^&\s]+", re.I)
_LOGIN = re.compile(r"(?<![\w.%+-])[\w.%+-]{1,128}:(?!//|\d{1,5}/)[^\s@]\S{0,256}@(?=[\w\[])")
_SETTING = re.compile(
    r"""(?<![\w.-])(?P<flag>--)?(?P<name>[\w.-]{1,80})(?:["']?[ \t]{0,8}[=:][ \t]{0,8}|(?(flag)[ \t]{1,8}|(?!)))"""
    r"""(?=(?P<value>"[^"\n]{0,4096}"|'[^'\n]{0,4096}'|(?:Bearer |Basic )?[^\s&]{1,4096}))"""
)


def _redact_urls(text: str) -> str:
    return _URL_SECRET.sub(rf"\1{HIDDEN}", _URL_USER.sub(f"{HIDDEN}@", text)) if "://" in text else text


def redact_prose(text: str) -> str:
    """Also hides `me:password@host` and `password=...`. Too eager for a config that must load again."""
    text = _LOGIN.sub(f"{HIDDEN}@", _redact_urls(text)) if "@" in text else _redact_urls(text)
    kept, position = [], 0
    for setting in _SETTING.finditer(text):
        if setting.start() >= position and _SECRET_NAME.search(setting["name"]):
            kept.append(text[position : setting.end()] + HIDDEN)
            position = setting.end("value")
    return "".join(kept) + text[position:]


def redact(value: Any, in_text: Callable[[str], str] = _redact_urls) -> Any:
    """A copy without values under secret-looking names, and without logins and signatures in URLs."""
    if isinstance(value, Mapping):
        secret = {key for key in value if _SECRET_NAME.search(str(key)) or (key == "key" and "secret" in value)}
        return {
            redact(key, in_text) if isinstance(key, str) else key: (
                HIDDEN if isinstance(item, str) and key in secret else redact(item, in_text)
            )
            for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        return [redact(item, in_text) for item in value]
    return in_text(value) if isinstance(value, str) else value
