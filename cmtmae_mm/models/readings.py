"""Defaults for what the paper leaves open, where they depend on the student and the teacher."""

from typing import Any, NamedTuple

from cmtmae_mm.data.pipelines import type_name
from cmtmae_mm.models.schedules import Scheduled

PAPER_ALPHA = 0.3


class Readings(NamedTuple):
    """One way to read the paper. A config's own values win over it."""

    teacher: dict[str, Any]
    momentum_encoder: dict[str, Any]
    alpha: Scheduled


LITERAL = Readings(teacher={}, momentum_encoder={}, alpha=PAPER_ALPHA)
# Four blocks cannot learn CLIP's last features in a short run. docs/study.md has the evidence.
MINI_UNDER_CLIP = Readings(
    teacher={"features": "middle_if_plain"},
    momentum_encoder={"norm": "instance"},
    alpha=[(0, 0.0), (1, PAPER_ALPHA)],
)


def readings_for(backbone: dict, teacher: dict | None, suit_mini: bool) -> Readings:
    """Returns the defaults for the student and the teacher that these configs describe."""
    is_mini = backbone.get("arch") == "mini"
    is_clip = teacher is not None and type_name(teacher) in ("", "CLIPTeacher")  # the default type
    return MINI_UNDER_CLIP if suit_mini and is_mini and is_clip else LITERAL
