"""A checksum of the whole file, after its last netCDF byte.

HDF5 checks none of its data, and can hang on damaged metadata. So this is verified before the file is parsed.
netCDF readers ignore what follows the end that the file's own header states.
"""

import zlib
from pathlib import Path

MARK = b"\nmultistudy crc32 "
LENGTH = len(MARK) + 8
BLOCK = 2**22


def trailer(content: bytes | memoryview) -> bytes:
    """What to write after `content`."""
    return _trailer(zlib.crc32(content))


def _trailer(crc: int) -> bytes:
    return MARK + f"{crc:08x}".encode()


def is_intact(path: Path) -> bool:
    """Whether a file ends in the checksum of all that comes before."""
    remaining = path.stat().st_size - LENGTH
    crc = 0
    with path.open("rb") as file:
        for start in range(0, remaining, BLOCK):
            crc = zlib.crc32(file.read(min(BLOCK, remaining - start)), crc)
        return file.read() == _trailer(crc)
