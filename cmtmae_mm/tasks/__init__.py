"""The tasks of `finetune`. Each is a `Task`, which base.py describes."""

from pkgutil import resolve_name
from typing import Any

from cmtmae_mm.errors import UserError, check_choice
from cmtmae_mm.tasks.base import Task
from cmtmae_mm.tasks.multi_label import MultiLabel

_CLASSES = (  # by name, so that a new task adds only its line here
    "cmtmae_mm.tasks.classify:Classify",
    "cmtmae_mm.tasks.segment.task:Segment",
    "cmtmae_mm.tasks.detect.task:Detect",
)
TASKS: dict[str, type[Task]] = {task.name: task for task in map(resolve_name, _CLASSES)}
WITH_MULTI_LABEL: dict[str, type[Task]] = {"classify": MultiLabel}


def all_tasks() -> list[type[Task]]:
    return [*TASKS.values(), *WITH_MULTI_LABEL.values()]


def task_named(name: str, multi_label: bool = False) -> type[Task]:
    """Returns the task that `finetune`'s arguments ask for."""
    check_choice("The task", name, TASKS)
    if not multi_label:
        return TASKS[name]
    if name not in WITH_MULTI_LABEL:
        raise UserError(f"--multi-label is for `{'`, `'.join(WITH_MULTI_LABEL)}`.")
    return WITH_MULTI_LABEL[name]


def task_of(model: dict[str, Any]) -> type[Task] | None:
    """Returns the task of a model's config, by the type of its head or else by its own."""
    by_type = {name: task for task in all_tasks() for name in task.known_by}
    head = model.get("head") or {}
    return by_type.get(head.get("type", "")) or by_type.get(model.get("type", ""))
