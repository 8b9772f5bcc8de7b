"""The one error that users are meant to see."""

from collections.abc import Iterable

NO_RESULT = 2  # the exit status for bad input and for a crash


class InputError(Exception):
    """Something that the user gave cannot be used. The message names the file, the cause and the remedy."""

    is_refusal = False  # it came while the inputs were read, so no log explains it further


def listing(names: Iterable[object], most: int = 8) -> str:
    """Names for a message, cut short when there are many."""
    shown = [str(name) for name in names]
    rest = f" and {len(shown) - most} more" if len(shown) > most else ""
    return ", ".join(shown[:most]) + rest


def described(value: object) -> str:
    """A wrong value for a message. From Python, it may be a whole array or model."""
    items = value if isinstance(value, list | tuple) else [value]
    is_plain = all(isinstance(item, str | int | float | None) for item in items)
    return repr(value) if is_plain and len(repr(value)) < 200 else f"a value of type {type(value).__name__}"


class Unreadable(Exception):
    """A model that its reader cannot use. The caller, which knows the file, turns it into an InputError."""
