"""Files of tensors, in safetensors' form or torch's. Nothing in them is executed."""

import hashlib
import json
import pickle
import zipfile
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save

from cmtmae_mm.compat.pickles import load_safely
from cmtmae_mm.errors import UserError, first_line
from cmtmae_mm.runtime.files import atomic_write
from cmtmae_mm.weights.keys import State

# What libraries call the weights in a model's folder, the preferred name first.
LIBRARY_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")


def write_safetensors(path: Path, state: State, record: dict[str, Any]) -> None:
    tensors = {name: tensor.cpu().contiguous() for name, tensor in state.items()}
    content = save(tensors, metadata={"cmtmae": json.dumps(record)})
    with atomic_write(path) as partial:
        partial.write_bytes(content)


def read_weights_file(path: Path) -> dict[str, Any]:
    """Returns a checkpoint in mmengine's layout, or bare tensors by name."""
    if not path.is_file():
        raise UserError(f"There is no file {path}. Give a checkpoint or an encoder file.")
    try:
        content = _read_safetensors(path) if path.suffix == ".safetensors" else _read_torch(path)
    except UserError:
        raise
    except pickle.UnpicklingError as error:
        raise UserError(
            f"{path} is not a weights file, or holds Python objects that are unsafe to load."
        ) from error
    except Exception as error:  # a damaged file can fail anywhere in the parsers
        raise UserError(f"{path} is damaged or no weights file: {first_line(error)}.") from error
    if not isinstance(content, dict):
        raise UserError(f"{path} holds a {type(content).__name__}, not named weights.")
    return content


def _read_safetensors(path: Path) -> dict[str, Any]:
    with safe_open(path, "pt") as file:
        metadata = file.metadata() or {}
    state = load_file(path)
    record = metadata.get("cmtmae")
    if not record:
        return state
    return {"state_dict": state, "meta": {"cmtmae": json.loads(record)}}


def _read_torch(path: Path) -> Any:
    refuse_torchscript(path)
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:  # torch.load skips the checksums
            if archive.testzip():
                raise ValueError("a checksum does not match")
    return load_safely(path)


def refuse_torchscript(path: Path) -> None:
    if not zipfile.is_zipfile(path):
        return
    with zipfile.ZipFile(path) as archive:
        members = archive.namelist()
    if any(member.endswith("/constants.pkl") for member in members):
        raise UserError(
            f"{path} is a TorchScript program, as OpenAI's own CLIP files are, and is not run.\n"
            "Name the same weights as ViT-B-16:openai, or give a downloaded copy of "
            "openai/clip-vit-base-patch16 as a folder; likewise for other sizes."
        )


def digest_of_state(state: dict[str, torch.Tensor]) -> str:
    digest = hashlib.sha256()
    for name in sorted(state):
        tensor_bytes = state[name].contiguous().flatten().view(torch.uint8)
        digest.update(tensor_bytes.numpy().data)
    return digest.hexdigest()[:8]
