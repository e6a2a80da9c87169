"""One run at a time in a work folder, and one writer of a file."""

import errno
import fcntl
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from cmtmae_mm.errors import UserError
from cmtmae_mm.runtime.console import warn

WORK_FOLDER_MARK = ".cmtmae.lock"


class FolderInUse(UserError):
    """Another process holds the lock."""


@contextmanager
def locked(folder: Path, wait: bool = False) -> Iterator[None]:
    """The lock ends with the process, however it dies, and forked workers do not inherit it."""
    folder.mkdir(parents=True, exist_ok=True)
    before = set(os.listdir(folder))
    descriptor = os.open(folder / WORK_FOLDER_MARK, os.O_RDWR | os.O_CREAT, 0o666)
    try:
        if not _acquire(fcntl.lockf, descriptor, folder, wait):
            raise FolderInUse(
                f"Another run is using {folder}. Wait for it, or choose another --work-dir."
            )
        try:
            yield
        except (UserError, OSError):
            # The mark hides a folder's images, so it stays only where the run has the folder.
            if (
                WORK_FOLDER_MARK not in before
                and not wait
                and (before or len(os.listdir(folder)) == 1)
            ):
                (folder / WORK_FOLDER_MARK).unlink(missing_ok=True)
            raise
    finally:
        os.close(descriptor)


@contextmanager
def held(path: Path, output: Path) -> Iterator[IO[bytes]]:
    """`path`, open for appending. Meanwhile, another writer of `output` is refused."""
    with path.open("ab+") as file:
        is_free = _acquire(fcntl.flock, file.fileno(), path.parent)  # it outlasts other `close`s
        # The last holder may have renamed it since it was opened.
        if not (
            is_free and path.exists() and os.path.samestat(os.fstat(file.fileno()), path.stat())
        ):
            raise FolderInUse(f"Another command is writing {output}. Wait, or choose another name.")
        yield file


def _acquire(lock: Callable, descriptor: int, folder: Path, wait: bool = False) -> bool:
    try:
        lock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
    except (BlockingIOError, PermissionError):
        return False
    except OSError as error:
        if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.EINVAL):
            raise
        warn(f"The file system of {folder} has no locks. Start only one run at a time in it.")
    return True
