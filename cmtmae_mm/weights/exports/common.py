"""What the export formats share."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from safetensors.torch import save
from torch import Tensor

from cmtmae_mm.runtime.files import write_json
from cmtmae_mm.weights import keys
from cmtmae_mm.weights.positions import Grid, resize_positions

Forward = Callable[[Tensor], Tensor]  # takes normalised images


class Classifier(NamedTuple):
    """A linear head on an encoder."""

    classes: list[str]
    pooling: str  # `token`, `mean`, or `mean_then_norm` with the final norm moved after the mean
    weight: Tensor
    bias: Tensor
    crop_share: float | None  # None stretches the whole photo to the input size
    is_multi_label: bool = False


def labels_config(classes: Sequence[str]) -> dict[str, dict]:
    """Returns the class names as transformers' configs hold them."""
    return {
        "id2label": dict(enumerate(classes)),
        "label2id": {name: index for index, name in enumerate(classes)},
    }


def write_model_folder(folder: Path, config: dict[str, Any], state: keys.State) -> None:
    """Writes the two files that timm and transformers both read."""
    # safetensors' own `save_file` ignores the umask, and lets only the owner read.
    (folder / "model.safetensors").write_bytes(save(state, metadata={"format": "pt"}))
    write_json(folder / "config.json", config)


def timm_state(encoder: Any, grid: Grid) -> keys.State:
    """Returns an `Encoder`'s tensors under timm's names, with the position table on `grid`."""
    spec = encoder.spec
    state = keys.to_timm(encoder.backbone.state_dict(), keys.MMPRETRAIN)
    table = resize_positions(state["pos_embed"], spec.position_grid, grid, spec.variant.antialias)
    return state | {"pos_embed": table.contiguous()}
