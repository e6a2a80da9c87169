"""Uncompressed tar files, as WebDataset writes them."""

import os
import re
import zlib
from collections.abc import Iterator
from pathlib import Path

from cmtmae_mm.errors import UserError
from cmtmae_mm.runtime.console import warn

BLOCK, MOST_PADDING = 512, 2**21
FILE_TYPES, LINK_TYPES, PAX, LONG_NAME = (b"0", b"\0"), (b"1", b"2"), b"x", b"L"
PIECES, PIECE = 32, 4096


def members(shard: Path) -> Iterator[tuple[str, int, int]]:
    """Each file's name, offset and size. Unlike `tarfile`, it parses nothing else."""
    with shard.open("rb") as file:
        offset, end, long_name = 0, os.fstat(file.fileno()).st_size, b""
        while (header := file.read(BLOCK)).strip(b"\0"):
            digits = header[124:136].strip(b"\0 ")
            if len(header) < BLOCK or not re.fullmatch(rb"[0-7]+", digits):
                raise UserError(
                    f"{shard} is damaged, or compressed. Shards must be plain tar files."
                )
            size, kind, offset = int(digits, 8), header[156:157], offset + BLOCK
            if offset + size > end:
                raise UserError(f"{shard} is cut short. Copy it again.")
            if kind == PAX:
                long_name = _pax_path(file.read(size))
            elif kind == LONG_NAME:
                long_name = file.read(size).rstrip(b"\0")
            else:
                if kind in FILE_TYPES:
                    yield os.fsdecode(long_name or _name(header)).removeprefix("./"), offset, size
                elif kind in LINK_TYPES:
                    warn(f"Passed over the links in {shard}. `tar -h --hard-dereference` has none.")
                long_name = b""
            offset += -(-size // BLOCK) * BLOCK
            file.seek(offset)
        if not header:  # a tar file ends with zeros
            raise UserError(f"{shard} is cut short. Copy it again.")
        if end - offset > MOST_PADDING or file.read().strip(b"\0"):
            raise UserError(f"{shard} goes on after its end: it is damaged, or several joined.")


def checksum(shard: str) -> int:
    """Of the size and of evenly spaced pieces, since a shard is too large to read whole."""
    with open(shard, "rb") as file:
        size = os.fstat(file.fileno()).st_size
        pieces = (os.pread(file.fileno(), PIECE, i * size // PIECES) for i in range(PIECES))
        return zlib.crc32(b"".join(pieces), size % 2**32)


def _pax_path(records: bytes) -> bytes:
    """Each record is `LENGTH KEY=VALUE` and a newline. Only its length tells where it ends."""
    while start := re.match(rb"([1-9]\d*) ([^=]+)=", records):
        length = int(start[1])
        if start[2] == b"path":
            return records[start.end() : length - 1]
        records = records[length:]
    return b""


def _name(header: bytes) -> bytes:
    name, prefix = header[:100].partition(b"\0")[0], header[345:500].partition(b"\0")[0]
    return prefix + b"/" + name if prefix and header[257:263] == b"ustar\0" else name
