"""Lists the files in a shard, which is an uncompressed tar file, as WebDataset writes them.

`tarfile` takes six times as long, and ends without an error at a damaged header.
"""

import os
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from tarfile import AREGTYPE, BLOCKSIZE, GNUTYPE_LONGNAME, LNKTYPE, REGTYPE, SYMTYPE, XHDTYPE

from cmtmae_mm.data.decode import Member
from cmtmae_mm.errors import UserError
from cmtmae_mm.runtime.console import warn

SHARD_SUFFIX = ".tar"
MOST_PADDING = 2**21  # bytes of zeros after the last member
CHECKSUM_PIECES = 32
CHECKSUM_PIECE_BYTES = 4096

# The fields of a member's header.
NAME_FIELD = slice(0, 100)
SIZE_FIELD = slice(124, 136)
TYPE_FIELD = slice(156, 157)
MAGIC_FIELD = slice(257, 263)
PREFIX_FIELD = slice(345, 500)


def is_shard_name(name: str) -> bool:
    return name.lower().endswith(SHARD_SUFFIX)


def members(shard: Path) -> Iterator[Member]:
    """Yields the shard's files. It is refused if it is cut short or goes on after its end."""
    with shard.open("rb") as file:
        shard_size = os.fstat(file.fileno()).st_size
        offset = 0
        long_name = b""  # an entry of its own holds it, just before the member that it names
        while (header := file.read(BLOCKSIZE)).strip(b"\0"):
            size = _size_in(header, shard)
            kind = header[TYPE_FIELD]
            offset += BLOCKSIZE
            if offset + size > shard_size:
                raise UserError(f"{shard} is cut short. Copy it again.")
            if kind == XHDTYPE:
                long_name = _pax_path(file.read(size))
            elif kind == GNUTYPE_LONGNAME:
                long_name = file.read(size).rstrip(b"\0")
            else:
                if kind in (REGTYPE, AREGTYPE):
                    name = os.fsdecode(long_name or _name_in(header))
                    yield Member(shard, name.removeprefix("./"), offset, size)
                elif kind in (LNKTYPE, SYMTYPE):
                    warn(f"Passed over the links in {shard}. `tar -h --hard-dereference` has none.")
                long_name = b""
            padding = -size % BLOCKSIZE
            offset += size + padding
            file.seek(offset)
        if not header:  # a whole tar file ends with zeros
            raise UserError(f"{shard} is cut short. Copy it again.")
        if shard_size - offset > MOST_PADDING or file.read().strip(b"\0"):
            raise UserError(f"{shard} goes on after its end: it is damaged, or several joined.")


def _size_in(header: bytes, shard: Path) -> int:
    digits = header[SIZE_FIELD].strip(b"\0 ")
    if len(header) < BLOCKSIZE or not re.fullmatch(rb"[0-7]+", digits):
        raise UserError(f"{shard} is damaged, or compressed. Shards must be plain tar files.")
    return int(digits, 8)


def _name_in(header: bytes) -> bytes:
    name, _, _ = header[NAME_FIELD].partition(b"\0")
    prefix, _, _ = header[PREFIX_FIELD].partition(b"\0")
    if prefix and header[MAGIC_FIELD] == b"ustar\0":  # GNU's format has other fields there
        return prefix + b"/" + name
    return name


def _pax_path(records: bytes) -> bytes:
    """Returns the path among the records of a pax header, if there is one.

    Each record is `LENGTH KEY=VALUE` and a newline. Only its length tells where it ends.
    """
    while start := re.match(rb"(?P<length>[1-9]\d*) (?P<key>[^=]+)=", records):
        length = int(start["length"])
        if start["key"] == b"path":
            return records[start.end() : length - 1]
        records = records[length:]
    return b""


def checksum(shard: str) -> int:
    """Returns a checksum of the size and of evenly spaced pieces, since a shard is large."""
    with open(shard, "rb") as file:
        size = os.fstat(file.fileno()).st_size
        offsets = [piece * size // CHECKSUM_PIECES for piece in range(CHECKSUM_PIECES)]
        pieces = [os.pread(file.fileno(), CHECKSUM_PIECE_BYTES, offset) for offset in offsets]
    return zlib.crc32(b"".join(pieces), size % 2**32)
