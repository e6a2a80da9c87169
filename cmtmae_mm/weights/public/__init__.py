"""One reader of public weights, in timm's, transformers' or open_clip's form."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

from cmtmae_mm.errors import UserError, first_line
from cmtmae_mm.weights.downloads import hub_access, hub_answers, is_gated, is_url, repository_file
from cmtmae_mm.weights.public.model import PublicModel, Unreadable
from cmtmae_mm.weights.public.open_clip_form import OPEN_CLIP_CONFIG, read_open_clip
from cmtmae_mm.weights.public.timm_form import is_timm_name, read_timm
from cmtmae_mm.weights.public.transformers_form import read_transformers

CONFIGS = ("config.json", OPEN_CLIP_CONFIG)
WEIGHTS_NAME = r"(open_clip_)?(model\.safetensors|pytorch_model\.bin)"
WEIGHTS_SUFFIXES = (".pth", ".pt", ".bin", ".ckpt", ".safetensors")


def public_name(source: str | Path) -> str | None:
    """The name or folder of the public model that `source` means. None for any other path."""
    if is_url(source):
        return None
    name = str(source).removeprefix("local-dir:")
    path = Path(name).expanduser()
    if path.is_file() and re.fullmatch(WEIGHTS_NAME, path.name):
        preferred = path.with_name(path.name.replace("pytorch_model.bin", "model.safetensors"))
        if preferred != path and preferred.exists():
            raise UserError(f"{preferred.name} would be read in place of {path}. Give the folder.")
        path = path.parent
    if path.exists():
        described = any((path / config).is_file() for config in CONFIGS)
        return str(path) if described and not (path / "encoder.safetensors").exists() else None
    if re.match(r"[\w-]+(/\d+[\w-]*)?:.", name):  # hf-hub:REPO, or open_clip's ARCH:TAG
        return name
    if path.suffix in WEIGHTS_SUFFIXES:
        return None
    if "/" not in name:
        return name if is_timm_name(name) else None
    return name if re.fullmatch(r"\w[\w.-]*/[\w.-]+", name) and not path.parent.exists() else None


def read_public(name: str) -> PublicModel:
    """From a folder, a hub repository, a timm name, or open_clip's `ARCH:TAG` or `ARCH:FILE`."""
    name = name.removeprefix("hf-hub:").removeprefix("local-dir:")
    is_folder = Path(name).is_dir()
    architecture, _, weights = name.partition(":")
    with reading(name, online=not Path(weights or name).exists() and not is_folder):
        if weights and not is_folder:
            return read_open_clip(architecture, weights)
        if not is_folder and "/" not in name:
            return read_timm(name, {})
        located = f"local-dir:{name}" if is_folder else f"hf-hub:{name}"
        file = repository_file(name, "config.json")
        config = json.loads(file.read_bytes()) if file else {}
        if "model_type" in config:
            return read_transformers(name, config)
        if "architecture" in config:
            return read_timm(located, config)
        if repository_file(name, OPEN_CLIP_CONFIG):
            return read_open_clip(None, located)
        raise FileNotFoundError("found no config of transformers, timm or open_clip")


@contextmanager
def reading(name: str, online: bool) -> Iterator[None]:
    """Gives a library's failure a message. The hub's, timm's and the parsers' share no base."""
    try:
        with hub_access() if online else nullcontext():
            yield
    except UserError:
        raise
    except Exception as error:
        if is_gated(error):
            raise Unreadable(
                f"{name} is a gated model, which the hub gives only to those who have accepted its "
                "terms.\nAccept them on its page on huggingface.co, then run `hf auth login` or "
                "set HF_TOKEN to a token that may read gated models."
            ) from error
        cause, fix = first_line(error), "Check that its files are whole."
        if online and hub_answers():
            fix = (
                "No file or folder has that name either. A hub name is like facebook/dinov2-small."
            )
        elif online:
            cause = "it is no file or folder, it is not in the cache, and the hub cannot be reached"
            fix = "Check the name and the network, or give a downloaded copy as a folder."
        raise Unreadable(f"Could not load {name}: {cause}.\n{fix}") from error
