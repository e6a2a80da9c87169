"""Refuses to resume under other settings than a run began with, and says how to restore them."""

import re
from typing import Any

from cmtmae_mm.errors import UserError
from cmtmae_mm.models.parts import plain

Settings = dict[str, Any]  # by dotted keys

# These change only speed or memory, or say where things are found.
FREE_KEYS = {
    "accumulative_counts",
    "compile_blocks",
    "copies_gib",
    "data_root",
    "defer_check",
    "fused",
    "init_cfg",
    "listing",
    "stage1_from",
    "with_cp",
}
# The teacher's fingerprint covers these.
TEACHER_SOURCE_KEYS = re.compile(
    r"model\.(target_generator|teachers\.\w+)\.(type|name|model_name|pretrained|quick_gelu|mean|std)"
)
MOST_CHANGES_NAMED = 4
PHRASES = {
    "teacher_fingerprint": "the teacher's fingerprint",
    "teacher_class": "your teacher's class",
    "image_list": "the list of images",
    "images_per_step": "the images per step",
    "times_seen": "the store's times_seen",
    "window_steps": "the steps of new crops in the store",
    "mirror": "the store's mirror",
    "shift": "the store's shift",
    "seed": "the seed",
    "images_per_iteration": "the images per iteration",
    "accumulation": "the accumulation",
    "labels": "the list of labels",
    "photo_contents": "the digest of the photos",
    "teacher_weights": "the digest of the teacher's weights",
    "unlabelled_photos": "the list of unlabelled photos",
    "encoder_weights": "the digest of the encoder's weights",
}


def check_unchanged(
    before: Settings, now: Settings, run: object, hint: str = "", defaults: Settings | None = None
) -> None:
    """Refuses to resume `run` if a setting has changed. `defaults` stand in for absent ones."""
    before = flat_settings(before)
    old = (defaults or {}) | before
    new = (defaults or {}) | flat_settings(now)
    changes = [
        f"{PHRASES.get(key, key)} was {old.get(key)} and is now {new.get(key)}"
        for key in before | new
        if old.get(key) != new.get(key) and not may_change(key)
    ]
    if changes:
        raise UserError(
            f"Cannot resume {run}: {'; '.join(changes[:MOST_CHANGES_NAMED])}.\n"
            f"Restore that, or start a new run in another --work-dir.{hint}"
        )


def may_change(key: str) -> bool:
    """Whether a resumed run may have another value for this setting."""
    return bool(FREE_KEYS.intersection(key.split(".")) or TEACHER_SOURCE_KEYS.fullmatch(key))


def flat_settings(value: Any, key: str = "") -> Settings:
    """Returns the plain values within a nested one, under dotted keys that begin with `key`."""
    children = dotted_children(value, key)
    if children is None:
        return {key: plain(value)}
    settings: Settings = {}
    for child_key, child in children.items():
        settings |= flat_settings(child, child_key)
    return settings


def dotted_children(value: Any, key: str) -> dict[str, Any] | None:
    """Returns the items of a dict, or of a list that holds dicts. Any other value has None."""
    if isinstance(value, list) and any(isinstance(item, dict) for item in value):
        value = dict(enumerate(value))
    if not isinstance(value, dict):
        return None
    return {f"{key}.{name}" if key else name: child for name, child in value.items()}


def split_batch(images_per_step: int, devices: int, largest: int) -> dict[str, int]:
    """Returns the options that make up a step from parts of at most `largest` images, if any do."""
    images_per_device, left_over = divmod(images_per_step, devices)
    if left_over:
        return {}
    batch_size = largest_divisor(images_per_device, at_most=largest)
    options = {} if batch_size == largest else {"train_dataloader.batch_size": batch_size}
    return options | {"optim_wrapper.accumulative_counts": images_per_device // batch_size}


def largest_divisor(number: int, at_most: int) -> int:
    return next(divisor for divisor in range(min(number, at_most), 0, -1) if number % divisor == 0)


def batch_hint(options: dict[str, int]) -> str:
    """Returns `check_unchanged`'s hint for a run whose batch these options would restore."""
    if not options:
        return ""
    pairs = " ".join(f"{key}={value}" for key, value in options.items())
    return f" To keep the batch on these devices, add --cfg-options {pairs}"
