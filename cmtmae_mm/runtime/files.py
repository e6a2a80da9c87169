"""Writes files whole or not at all, and reads those of a work folder."""

import hashlib
import io
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from PIL import Image

from cmtmae_mm.errors import UserError
from cmtmae_mm.runtime.locks import held

RECORDS = {"pretrain": "request.json", "finetune": "finetune.json"}  # of a work folder
SYSTEM_FOLDERS = ("__MACOSX", "@eaDir")  # of macOS's archives and of Synology's thumbnails


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Yields a hidden path to write to, which replaces `path` once it is safely on disk."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with held(partial, path):
            try:
                yield partial
                with partial.open("rb+") as file:
                    os.fsync(file.fileno())
                partial.replace(path)
            except BaseException:
                partial.unlink(missing_ok=True)
                raise
    except OSError as error:
        raise UserError(
            f"Could not write {path}: {error.strerror or error}. Earlier files are untouched; "
            "fix that and run the command again."
        ) from error


def write_text(path: Path, text: str) -> None:
    with atomic_write(path) as partial:
        partial.write_text(text, encoding="utf-8", errors="backslashreplace")


def write_json(path: Path, content: dict[str, Any]) -> None:
    write_text(path, json.dumps(content, indent=1))


def encoded(image: Image.Image, kind: str, **options: Any) -> bytes:
    """Returns the bytes of an image file, for the caller to write.

    When Pillow writes a JPEG itself, it does not notice that a full disk has cut it short.
    """
    content = io.BytesIO()
    image.save(content, kind, **options)
    return content.getvalue()


def read_json(path: Path) -> dict[str, Any]:
    """Reads a record that a command wrote to its work folder."""
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError):
        raise UserError(f"{path} is damaged. Restore it, or choose another --work-dir.") from None


def absolute(path: str | Path) -> str:
    return str(Path(path).expanduser().resolve())


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name in SYSTEM_FOLDERS


def digest_of_bytes(file: IO[bytes]) -> str:
    digest = hashlib.sha256()
    while block := file.read(2**20):
        digest.update(block)
    return digest.hexdigest()[:24]
