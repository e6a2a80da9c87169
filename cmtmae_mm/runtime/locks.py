"""Admits one run at a time to a work folder, and one writer to a file."""

import errno
import fcntl
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from cmtmae_mm.errors import UserError
from cmtmae_mm.runtime.console import warn

WORK_FOLDER_MARK = ".cmtmae.lock"  # it also tells commands that list images to pass the folder over
NO_LOCK_SUPPORT = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.EINVAL)


class FolderInUse(UserError):
    """Another process holds the lock."""


@contextmanager
def locked(folder: Path, wait: bool = False) -> Iterator[None]:
    """Locks a work folder.

    The lock ends with the process, however it dies, and forked workers do not inherit it.
    """
    folder.mkdir(parents=True, exist_ok=True)
    names_before = os.listdir(folder)
    mark = folder / WORK_FOLDER_MARK
    descriptor = os.open(mark, os.O_RDWR | os.O_CREAT, 0o666)
    try:
        if not _acquire(fcntl.lockf, descriptor, folder, wait):
            raise FolderInUse(
                f"Another run is using {folder}. Wait for it, or choose another --work-dir."
            )
        try:
            yield
        except (UserError, OSError):
            if not wait and not _is_work_folder(folder, names_before):
                mark.unlink(missing_ok=True)  # or it would hide the user's images there
            raise
    finally:
        os.close(descriptor)


def _is_work_folder(folder: Path, names_before: list[str]) -> bool:
    """Whether a run that failed found the folder marked, or found it empty and wrote to it."""
    if names_before:
        return WORK_FOLDER_MARK in names_before
    return os.listdir(folder) != [WORK_FOLDER_MARK]


@contextmanager
def held(path: Path, output: Path) -> Iterator[IO[bytes]]:
    """Yields `path`, open for appending. Meanwhile, another writer of `output` is refused."""
    with path.open("ab+") as file:
        # Unlike `lockf`, this lock survives when the caller opens and closes the file again.
        is_ours = _acquire(fcntl.flock, file.fileno(), path.parent)
        if not is_ours or not _is_still_at(file, path):
            raise FolderInUse(f"Another command is writing {output}. Wait, or choose another name.")
        yield file


def _is_still_at(file: IO[bytes], path: Path) -> bool:
    """Whether the path still names the open file, which its last holder may have renamed."""
    return path.exists() and os.path.samestat(os.fstat(file.fileno()), path.stat())


def _acquire(lock: Callable, descriptor: int, folder: Path, wait: bool = False) -> bool:
    """Takes the lock and returns True, unless another process has it."""
    operation = fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB
    try:
        lock(descriptor, operation)
    except (BlockingIOError, PermissionError):
        return False
    except OSError as error:
        if error.errno not in NO_LOCK_SUPPORT:
            raise
        warn(f"The file system of {folder} has no locks. Start only one run at a time in it.")
    return True
