"""How an encoder was made: one entry for each stage of pre-training, the earliest first."""

import re
from pathlib import Path
from typing import TypedDict

LOCAL = "a local model"
HUB_NAME = r"(hf-hub:)?\w[\w.-]*(/[\w.-]+)?(:\w+)?"  # timm's, a repository, or ARCH:TAG


class Training(TypedDict):
    """One stage of pre-training. It names no local path, so that the file can be shared."""

    recipe: str | None  # the one that its config descends from
    stage: int
    start: str | None  # the public or other encoder that it began as
    teachers: list[str]
    steps: int
    images: int
    version: str


def shareable(name: str | Path) -> str:
    """Returns a public model's name as it is, and `LOCAL` for a path or a URL."""
    name = str(name)
    after_colon = name.partition(":")[2]  # the FILE of ARCH:FILE
    is_local = any(Path(place).exists() for place in (name, after_colon) if place)
    return name if re.fullmatch(HUB_NAME, name) and not is_local else LOCAL
