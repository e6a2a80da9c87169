"""What the export formats share."""

import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from safetensors.torch import save
from torch import Tensor

from cmtmae_mm.weights import keys
from cmtmae_mm.weights.positions import Grid, resize_positions

Forward = Callable[[Tensor], Tensor]


class Classifier(NamedTuple):
    """A linear head on an encoder."""

    classes: list[str]
    pooling: str  # `token`, `mean`, or `mean_then_norm` with the final norm moved after the mean
    weight: Tensor
    bias: Tensor
    crop_share: float | None  # None stretches the whole photo to the input size
    is_multi_label: bool = False


def labels_config(classes: Sequence[str]) -> dict[str, dict]:
    numbers = {name: number for number, name in enumerate(classes)}
    return {"id2label": dict(enumerate(classes)), "label2id": numbers}


def write_json(path: Path, content: dict) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n")


def write_tensors(folder: Path, state: keys.State) -> None:
    """safetensors' own `save_file` ignores the umask, and lets only the owner read."""
    (folder / "model.safetensors").write_bytes(save(state, metadata={"format": "pt"}))


def timm_state(encoder: Any, grid: Grid) -> keys.State:
    """Under timm's names, with the position table on `grid`."""
    spec, state = encoder.spec, keys.to_timm(encoder.backbone.state_dict(), keys.MMPRETRAIN)
    table = resize_positions(state["pos_embed"], spec.position_grid, grid, spec.variant.antialias)
    return state | {"pos_embed": table.contiguous()}
