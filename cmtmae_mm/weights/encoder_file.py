"""An encoder's weights with all that is needed to run them, from any supported source."""

import json
import math
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import safe_open
from safetensors.torch import save

from cmtmae_mm.errors import UserError
from cmtmae_mm.weights import keys
from cmtmae_mm.weights.atomic import atomic_write
from cmtmae_mm.weights.checkpoints import (
    FORMAT_VERSION,
    check_version,
    read_checkpoint,
    read_weights_file,
)
from cmtmae_mm.weights.positions import Grid

ENCODER_FILE = "encoder.safetensors"
IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)
CROP_SHARE = 0.875  # of the centre crop for evaluation: ImageNet's 224 of 256
USUAL_HEAD_WIDTH = 64
_NOT_ENCODER = ("head.", "decoder_", "mask_token")


@dataclass(frozen=True)
class EncoderSpec:
    """`heads` is None where the file does not say. `mean` and `std` are of RGB in [0, 1]."""

    width: int
    depth: int
    heads: int | None
    mlp_width: int
    patch_size: int
    grid: Grid
    mean: tuple[float, ...] = IMAGENET_MEAN
    std: tuple[float, ...] = IMAGENET_STD

    @property
    def image_size(self) -> tuple[int, int]:
        return self.grid[0] * self.patch_size, self.grid[1] * self.patch_size

    def backbone_options(self) -> dict[str, Any]:
        arch = {
            "embed_dims": self.width,
            "num_layers": self.depth,
            "num_heads": self.heads or self.width // USUAL_HEAD_WIDTH,
            "feedforward_channels": self.mlp_width,
        }
        return {"arch": arch, "img_size": self.image_size, "patch_size": self.patch_size}


class EncoderWeights(NamedTuple):
    spec: EncoderSpec
    state: keys.State  # under mmpretrain's names


def write_encoder(path: Path, weights: EncoderWeights) -> None:
    header = {"format_version": FORMAT_VERSION, "encoder": asdict(weights.spec)}
    state = {name: tensor.cpu().contiguous() for name, tensor in weights.state.items()}
    with atomic_write(path) as partial:
        partial.write_bytes(save(state, metadata={"cmtmae": json.dumps(header)}))


def read_encoder(source: str | Path) -> EncoderWeights:
    """From an encoder file, a checkpoint, a work folder, or mmpretrain's or timm's ViT weights."""
    path = Path(source).expanduser()
    if not path.is_dir():
        return _from_content(read_weights_file(path), path)
    for name in (ENCODER_FILE, "model.safetensors"):
        if (path / name).is_file():
            return read_encoder(path / name)
    checkpoint = read_checkpoint(path)
    return _from_content(checkpoint.content, checkpoint.path)


def _from_content(content: dict[str, Any], path: Path) -> EncoderWeights:
    state = content.get("state_dict", content.get("model", content))
    state = keys.under("module.", state) or state
    state = keys.under("backbone.", state) or state
    header = _header(content, path)
    if header is None:
        return _foreign(state, path)
    check_version(header["format_version"], path)
    fields: Any = {k: tuple(v) if isinstance(v, list) else v for k, v in header["encoder"].items()}
    return EncoderWeights(EncoderSpec(**fields), state)


def _header(content: dict[str, Any], path: Path) -> dict[str, Any] | None:
    if path.suffix != ".safetensors":
        return content.get("meta", {}).get("cmtmae")
    with safe_open(path, "pt") as file:
        return json.loads((file.metadata() or {}).get("cmtmae", "null"))


def _foreign(state: keys.State, path: Path) -> EncoderWeights:
    """Weights of another project: the architecture is read from the tensors' shapes."""
    state = keys.from_timm(state, keys.MMPRETRAIN)
    state = {name: tensor for name, tensor in state.items() if not name.startswith(_NOT_ENCODER)}
    try:
        width, _, patch_size, _ = state["patch_embed.projection.weight"].shape
        patches = state["pos_embed"].shape[1] - 1
        mlp_width = len(state["layers.0.ffn.layers.0.0.weight"])
    except KeyError as missing:
        raise UserError(
            f"{path} holds no ViT encoder: it lacks {missing}. Give a file of cmtmae_mm, or "
            "mmpretrain's or timm's ViT weights."
        ) from None
    depth = 1 + max(int(name.split(".")[1]) for name in state if name.startswith("layers."))
    side = math.isqrt(patches)
    spec = _with_timm_config(
        EncoderSpec(width, depth, None, mlp_width, patch_size, (side, side)), path
    )
    if math.prod(spec.grid) != patches:
        raise UserError(
            f"{path} has {patches} patch positions, which fit no known grid. "
            "Only plain ViTs with one class token are supported."
        )
    return EncoderWeights(spec, state)


def _with_timm_config(spec: EncoderSpec, path: Path) -> EncoderSpec:
    """timm keeps the normalisation and the input size in a config beside `model.safetensors`."""
    file = path.with_name("config.json")
    config = json.loads(file.read_bytes()) if file.is_file() else {}
    if "pretrained_cfg" not in config:
        return spec
    inputs = config["pretrained_cfg"]
    _, height, width = inputs["input_size"]
    return replace(
        spec,
        heads=config.get("model_args", {}).get("num_heads"),
        grid=(height // spec.patch_size, width // spec.patch_size),
        mean=tuple(inputs["mean"]),
        std=tuple(inputs["std"]),
    )
