"""Tells a public model's name from a path, and hands it to the reader of its library."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

from cmtmae_mm.errors import UserError, first_line
from cmtmae_mm.weights.downloads import (
    hub_access,
    hub_answers,
    is_gated,
    is_url,
    repository_file,
    repository_json,
)
from cmtmae_mm.weights.public.from_timm import is_timm_name, read_timm
from cmtmae_mm.weights.public.from_transformers import read_transformers
from cmtmae_mm.weights.public.model import ModelUnavailable, PublicModel
from cmtmae_mm.weights.public.open_clip_form import OPEN_CLIP_CONFIG, read_open_clip

_CONFIG_FILES = ("config.json", OPEN_CLIP_CONFIG)
_WEIGHTS_FILE = re.compile(r"(open_clip_)?(model\.safetensors|pytorch_model\.bin)")
_WEIGHTS_SUFFIXES = (".pth", ".pt", ".bin", ".ckpt", ".safetensors")
_NAME_WITH_COLON = re.compile(r"[\w-]+(/\d+[\w-]*)?:.")  # hf-hub:REPO, or open_clip's ARCH:TAG
_REPOSITORY = re.compile(r"\w[\w.-]*/[\w.-]+")


def public_name(source: str | Path) -> str | None:
    """Returns the name or folder of the public model that `source` means, or else None."""
    if is_url(source):
        return None
    name = str(source).removeprefix("local-dir:")
    path = Path(name).expanduser()
    if path.exists():
        return _public_folder(path)
    if _NAME_WITH_COLON.match(name):
        return name
    if path.suffix in _WEIGHTS_SUFFIXES:
        return None
    if "/" not in name:
        return name if is_timm_name(name) else None
    is_repository = _REPOSITORY.fullmatch(name) and not path.parent.exists()
    return name if is_repository else None


def _public_folder(path: Path) -> str | None:
    """Returns the library's folder that `path` is, or that it holds the weights of."""
    folder = path
    if path.is_file() and _WEIGHTS_FILE.fullmatch(path.name):
        preferred = path.with_name(path.name.replace("pytorch_model.bin", "model.safetensors"))
        if preferred != path and preferred.exists():
            raise UserError(f"{preferred.name} would be read in place of {path}. Give the folder.")
        folder = path.parent
    has_config = any((folder / name).is_file() for name in _CONFIG_FILES)
    is_work_folder = (folder / "encoder.safetensors").exists()
    return str(folder) if has_config and not is_work_folder else None


def read_public(name: str) -> PublicModel:
    """Reads a folder, a hub repository, a timm name, or open_clip's `ARCH:TAG` or `ARCH:FILE`."""
    name = name.removeprefix("hf-hub:").removeprefix("local-dir:")
    architecture, _, weights = name.partition(":")
    is_folder = Path(name).is_dir()
    is_local = is_folder or Path(weights or name).exists()
    with explaining_read_errors(name, online=not is_local):
        if is_folder:
            return _read_repository(name, scheme="local-dir:")
        if weights:
            return read_open_clip(architecture, weights)
        if "/" in name:
            return _read_repository(name, scheme="hf-hub:")
        return read_timm(name, config={})


def _read_repository(name: str, scheme: str) -> PublicModel:
    config = repository_json(name, "config.json") or {}
    if "model_type" in config:
        return read_transformers(name, config)
    if "architecture" in config:
        return read_timm(scheme + name, config)
    if repository_file(name, OPEN_CLIP_CONFIG):
        return read_open_clip(None, scheme + name)
    raise FileNotFoundError("found no config of transformers, timm or open_clip")


@contextmanager
def explaining_read_errors(name: str, online: bool) -> Iterator[None]:
    """Turns any failure of a library to read the model into a message with a fix."""
    try:
        with hub_access() if online else nullcontext():
            yield
    except UserError:
        raise
    except Exception as error:  # the hub's, timm's and the parsers' share no other base
        raise ModelUnavailable(_explain(error, name, online)) from error


def _explain(error: Exception, name: str, online: bool) -> str:
    if is_gated(error):
        return (
            f"{name} is a gated model, which the hub gives only to those who have accepted its "
            "terms.\nAccept them on its page on huggingface.co, then run `hf auth login` or "
            "set HF_TOKEN to a token that may read gated models."
        )
    if not online:
        cause = first_line(error)
        fix = "Check that its files are whole."
    elif hub_answers():
        cause = first_line(error)
        fix = "No file or folder has that name either. A hub name is like facebook/dinov2-small."
    else:
        cause = "it is no file or folder, it is not in the cache, and the hub cannot be reached"
        fix = "Check the name and the network, or give a downloaded copy as a folder."
    return f"Could not load {name}: {cause}.\n{fix}"
