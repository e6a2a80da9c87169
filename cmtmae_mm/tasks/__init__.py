"""One file for each task: its labels, config, predictions, scores, pictures and exports."""

from typing import Any

from cmtmae_mm.tasks.base import Task
from cmtmae_mm.tasks.classify import Classify
from cmtmae_mm.tasks.detect.task import Detect
from cmtmae_mm.tasks.multi_label import HEAD, MultiLabel
from cmtmae_mm.tasks.segment import Segment

TASKS: dict[str, type[Task]] = {"classify": Classify, "segment": Segment, "detect": Detect}
KINDS = TASKS | {"multi-label": MultiLabel}  # which is `classify` with an option


def task_of(model: dict[str, Any]) -> type[Task] | None:
    """By a model's config."""
    if (model.get("head") or {}).get("type") == HEAD:
        return MultiLabel
    return next((task for task in TASKS.values() if model.get("type") in task.models), None)
