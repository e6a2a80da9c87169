"""A teacher's config from one string, as `--teacher` takes it."""

import json
from contextlib import suppress
from pathlib import Path

from cmtmae_mm.weights.downloads import is_url, repository_file
from cmtmae_mm.weights.public import public_name
from cmtmae_mm.weights.public.open_clip_form import OPEN_CLIP_CONFIG


def teacher_config(name: str) -> dict[str, str]:
    """CLIP in any form is a `CLIPTeacher`, which gives projected features; the rest is a ViT."""
    scheme, _, rest = name.partition(":")
    place = rest if scheme in ("hf-hub", "local-dir") else name
    if (path := Path(place).expanduser()).exists():
        name = place = str(path.resolve())
    elif rest and place == name and not is_url(name):
        weights = str(Path(rest).resolve()) if Path(rest).is_file() else rest
        return {"type": "CLIPTeacher", "model_name": scheme, "pretrained": weights}
    if "/" in place and public_name(name) and _is_clip(place, scheme == "hf-hub" or path.is_dir()):
        return {"type": "CLIPTeacher", "pretrained": name}
    return {"type": "ViTTeacher", "name": name}


def _is_clip(place: str, open_clip_first: bool) -> bool:
    with suppress(Exception):  # loading it as a ViT then reports what is wrong
        config = repository_file(place, "config.json")
        if (open_clip_first or not config) and repository_file(place, OPEN_CLIP_CONFIG):
            return True
        kind = json.loads(config.read_bytes()).get("model_type") if config else None
        return kind in ("clip", "clip_vision_model")
    return False
