"""The arms of the study, as changes to the shipped configs' `model`."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

NO_CHANGE: Mapping[str, Any] = MappingProxyType({})
PIXELS, RANDOM = {"head.target": "pixels"}, {"masker.strategy": "random"}


class Arm(NamedTuple):
    changes: Mapping[str, Any] = NO_CHANGE  # of both stages
    alpha: float = 0.3
    stages: int = 2  # a single stage is as long as two; none leaves the encoder untrained
    recipe: str = "paper"
    one_seed: bool = False
    on_davis: bool = False
    paper_linear: float | None = None  # the paper's ImageNet top-1 with ViT-B


ARMS = {
    "untrained": Arm(stages=0, on_davis=True),
    "pixel-mae": Arm(PIXELS | RANDOM, stages=1, on_davis=True, paper_linear=68.0),
    "masking-only": Arm(PIXELS, on_davis=True, paper_linear=73.5),
    "targets-only": Arm(RANDOM, on_davis=True, paper_linear=74.2),
    "both": Arm(on_davis=True, paper_linear=79.8),
    "alpha-0": Arm(alpha=0.0, paper_linear=77.1),
    "alpha-0.1": Arm(alpha=0.1, one_seed=True),
    "alpha-0.5": Arm(alpha=0.5, one_seed=True),
    "alpha-0.7": Arm(alpha=0.7, one_seed=True),
    "alpha-1": Arm(alpha=1.0, paper_linear=77.6),
    "hide-attended": Arm({"masker.strategy": "hide_sampled"}),
    "fast": Arm(recipe="fast", on_davis=True),
}


def stage1_owner(name: str) -> str:
    """Arms that differ only in alpha share one stage 1."""
    arm = ARMS[name]
    same = (arm.changes, arm.stages, arm.recipe)
    return next(key for key, a in ARMS.items() if (a.changes, a.stages, a.recipe) == same)
