"""A teacher's config from one string, as `--teacher` takes it."""

from pathlib import Path

from huggingface_hub import hf_hub_download

OPEN_CLIP_CONFIG = "open_clip_config.json"


def teacher_config(name: str) -> dict[str, str]:
    """`ARCH:TAG`, `ARCH:FILE` and anything with open_clip's config is CLIP; the rest is a ViT."""
    scheme, _, rest = name.partition(":")
    folder = Path(rest if scheme == "local-dir" else name).expanduser()
    if folder.is_dir():
        place = str(folder.resolve())
        is_clip = (folder / OPEN_CLIP_CONFIG).is_file()
        return {"type": "CLIPTeacher", "pretrained": place} if is_clip else _vit(place)
    if scheme == "hf-hub" and _hub_has_clip_config(rest):
        return {"type": "CLIPTeacher", "pretrained": name}
    if rest and scheme not in ("hf-hub", "local-dir"):
        weights = str(Path(rest).resolve()) if Path(rest).is_file() else rest
        return {"type": "CLIPTeacher", "model_name": scheme, "pretrained": weights}
    return _vit(name)


def _vit(name: str) -> dict[str, str]:
    return {"type": "ViTTeacher", "name": name}


def _hub_has_clip_config(repository: str) -> bool:
    try:
        return bool(hf_hub_download(repository, OPEN_CLIP_CONFIG))
    except Exception:  # loading it as a ViT then reports what is wrong
        return False
