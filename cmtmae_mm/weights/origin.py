"""How an encoder was made: one entry for each stage of pre-training, the earliest first."""

import re
from pathlib import Path
from typing import TypedDict

LOCAL = "a local model"
HUB_NAME = r"(hf-hub:)?\w[\w.-]*(/[\w.-]+)?(:\w+)?"  # timm's, a repository, or ARCH:TAG


class Training(TypedDict):
    """It names no local path, so that the file can be shared."""

    recipe: str | None  # the one that its config descends from
    stage: int
    start: str | None  # the public or other encoder that it began as
    teachers: list[str]
    steps: int
    images: int
    version: str


def shareable(name: str | Path) -> str:
    """A public model's name as it is. A path or a URL is private."""
    text = str(name)
    places = (text, text.partition(":")[2])
    is_local = any(place and Path(place).exists() for place in places)
    return text if re.fullmatch(HUB_NAME, text) and not is_local else LOCAL
