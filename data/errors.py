"""The error that bad data raise, and the phrasing that its messages share."""

from collections.abc import Iterable


class DataError(ValueError):
    """The data can't be used as given. The message names the cause and the fix.

    It is a `ValueError`. Faults in a table are found when it is read or at the start of a fit, before any compiling.

    Examples
    --------
    >>> import pandas as pd
    >>> import multistudy as ms
    >>> try:
    ...     ms.Studies(pd.DataFrame({"batch": ["a", "b"], "gene": [1.5, 2.5]}), study="bach")
    ... except ms.DataError as error:
    ...     print(error)
    The table has no study column 'bach'. Did you mean 'batch'?
    """


def listing(items: Iterable[object], most: int = 5) -> str:
    """The first `most` of the `items`, quoted, and how many more there are."""
    names = [repr(str(item)) for item in items]
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")


def count(number: int, noun: str, plural: str | None = None) -> str:
    """A number with its noun, such as "1 row" or "1,200 rows"."""
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"
