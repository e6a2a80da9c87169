"""A teacher's config from one string, as `--teacher` takes it."""

import json
from contextlib import suppress
from pathlib import Path

from cmtmae_mm.weights.downloads import is_url, repository_file
from cmtmae_mm.weights.public import public_name
from cmtmae_mm.weights.public.open_clip_form import OPEN_CLIP_CONFIG


def teacher_config(name: str) -> dict[str, str]:
    """Returns a `CLIPTeacher`'s config for CLIP in any form, and a `ViTTeacher`'s for the rest."""
    before_colon, _, after_colon = name.partition(":")
    has_scheme = before_colon in ("hf-hub", "local-dir")
    place = after_colon if has_scheme else name
    path = Path(place).expanduser()
    if path.exists():
        name = place = str(path.resolve())
    elif after_colon and not has_scheme and not is_url(name):  # as in ViT-B-16:openai
        weights = str(Path(after_colon).resolve()) if Path(after_colon).is_file() else after_colon
        return {"type": "CLIPTeacher", "model_name": before_colon, "pretrained": weights}

    is_repository = "/" in place and public_name(name)
    prefer_open_clip = before_colon == "hf-hub" or path.is_dir()
    if is_repository and _is_clip(place, prefer_open_clip):
        return {"type": "CLIPTeacher", "pretrained": name}
    return {"type": "ViTTeacher", "name": name}


def _is_clip(repository: str, prefer_open_clip: bool) -> bool:
    """A repository may have the configs of both open_clip and transformers or timm."""
    with suppress(Exception):  # loading it as a ViT then reports what is wrong
        config_file = repository_file(repository, "config.json")
        if (prefer_open_clip or not config_file) and repository_file(repository, OPEN_CLIP_CONFIG):
            return True
        if config_file:
            config = json.loads(config_file.read_bytes())
            return config.get("model_type") in ("clip", "clip_vision_model")
    return False
