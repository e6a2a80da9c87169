"""Text files that users write."""

from pathlib import Path

from cmtmae_mm.errors import UserError


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None


def read_lines(path: Path) -> dict[int, str]:
    """Those that hold something, trimmed, by their numbers."""
    lines = enumerate(read_text(path).split("\n"), 1)
    return {number: line.strip() for number, line in lines if line.strip()}


def path_in(folder: Path, written: str) -> Path:
    """A path from a file in `folder`, which may have been written on Windows."""
    return folder / written.replace("\\", "/")
