"""Tables of several studies: reading, checking and standardising them."""

from multistudy.data import datasets
from multistudy.data.errors import DataError
from multistudy.data.io.files import read
from multistudy.data.studies import Studies

__all__ = ["DataError", "Studies", "datasets", "read"]
