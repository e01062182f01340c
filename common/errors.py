"""Errors whose message is written for the user."""


class InputError(ValueError):
    """A setting or a file that the user must correct."""


class RunError(RuntimeError):
    """A run that cannot go on, although its input was sound."""


def printable(text: str, limit: int = 300) -> str:
    """Make a peer's text safe for a log line: short, with no line breaks or terminal codes."""
    return "".join(c if c.isprintable() else " " for c in text[:limit])
