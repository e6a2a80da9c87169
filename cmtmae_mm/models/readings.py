"""Defaults for what the paper leaves open, where they depend on the student and the teacher."""

from typing import Any, NamedTuple

from cmtmae_mm.data.pipelines import type_name
from cmtmae_mm.models.schedules import Scheduled

PAPER_ALPHA = 0.3


class Readings(NamedTuple):
    """A config's own values win over these."""

    teacher: dict[str, Any]
    momentum_encoder: dict[str, Any]
    alpha: Scheduled


LITERAL = Readings({}, {}, PAPER_ALPHA)
# Four blocks cannot learn CLIP's last features in a short run. docs/study.md has the evidence.
MINI_UNDER_CLIP = Readings(
    teacher={"features": "middle_if_plain"},
    momentum_encoder={"norm": "instance"},
    alpha=[(0, 0.0), (1, PAPER_ALPHA)],
)


def readings_for(backbone: dict, teacher: dict | None, head: dict | None) -> Readings:
    """From the configs of these parts. The recipes with a loss on visible tokens are literal."""
    is_clip = teacher is not None and type_name(teacher) in ("", "CLIPTeacher")
    has_paper_loss = not (head or {}).get("visible_weight")
    if backbone.get("arch") == "mini" and is_clip and has_paper_loss:
        return MINI_UNDER_CLIP
    return LITERAL
