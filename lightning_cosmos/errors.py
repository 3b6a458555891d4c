"""Errors whose message is meant for the user: it names the cause and the remedy."""


class CosmosError(Exception):
    """The command line prints these without a traceback."""


class InputError(CosmosError, ValueError):
    """An argument, config or file cannot be used."""


class RunError(CosmosError, RuntimeError):
    """A run cannot go on safely."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise InputError(message)


def brief(error: BaseException) -> str:
    """Another library's exception as one short line."""
    text = " ".join(str(error).split())
    return f"{type(error).__name__}: {text[:300]}" if text else type(error).__name__
