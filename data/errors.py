"""The error that bad data raise, and the phrasing that its messages share."""

from collections.abc import Iterable


class DataError(ValueError):
    """The data can't be used as given. The message names the cause and the mend."""


def listing(items: Iterable[object], most: int = 5) -> str:
    """The first few `items`, quoted, and how many more there are."""
    names = [repr(str(item)) for item in items]
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")


def count(number: int, noun: str, plural: str | None = None) -> str:
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"
