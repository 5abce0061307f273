"""Tables of several studies: reading, checking and standardising them."""

from . import datasets
from .errors import DataError
from .files import read
from .studies import Studies

__all__ = ["DataError", "Studies", "datasets", "read"]
