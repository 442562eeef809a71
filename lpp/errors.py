"""The error that entry points show as one line, with no traceback."""

from pydantic import ValidationError


class UserError(ValueError):
    """Input or settings that the user can put right; the message says how."""


def describe(error: ValidationError) -> str:
    """The first problem that validation found, as `key: what is wrong`."""
    problem = error.errors()[0]
    key = ".".join(map(str, problem["loc"]))
    if problem["type"] == "unexpected_keyword_argument":
        return f"{key}: no such setting"
    if problem["type"] == "value_error":
        return f"{key}: {problem['ctx']['error']}".removeprefix(": ")
    return f"{key}: {problem['msg']}, not {problem['input']!r}"


def one_line(error: Exception) -> str:
    """For a row's error, which may be any library's."""
    text = " ".join(str(error).split())
    return text if isinstance(error, UserError) else f"{type(error).__name__}: {text}"[:300]
