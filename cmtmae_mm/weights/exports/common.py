"""What the export formats share."""

import json
from pathlib import Path
from typing import Any

from cmtmae_mm.weights import keys
from cmtmae_mm.weights.positions import Grid, resize_positions


def write_json(path: Path, content: dict) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n")


def timm_state(encoder: Any, grid: Grid) -> keys.State:
    """Under timm's names, with the position table on `grid`."""
    spec, state = encoder.spec, keys.to_timm(encoder.backbone.state_dict(), keys.MMPRETRAIN)
    table = resize_positions(state["pos_embed"], spec.position_grid, grid, spec.variant.antialias)
    return state | {"pos_embed": table.contiguous()}
