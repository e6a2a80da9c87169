"""Makes a config's data sets follow its `data_root`.

That is a plain variable, which does not reach an inherited data set by itself.
"""

import math
from pathlib import Path
from typing import Any

from mmengine.config import Config

from cmtmae_mm.data.pipelines import sections, type_name
from cmtmae_mm.data.sources.folders import find_images
from cmtmae_mm.errors import UserError
from cmtmae_mm.labels.class_folders import classes_of

PRETRAINING_ROOT = "data/imagenet/train"
SHIPPED_ROOTS = (
    PRETRAINING_ROOT,
    "data/imagenet",
    "data/imagenette",
    "data/coco",
    "data/ade/ADEChallengeData2016",
)
AFTER_READING = math.inf


def set_data_root(config: Config, root: Any) -> None:
    """Moves every data set, as `--cfg-options data_root=...` does."""
    old_roots = [config.data_root, _training_set(config).get("data_root")]
    for section in _data_sections(config):
        if "data_root" in section:
            section["data_root"] = _moved(section["data_root"], config.data_root, root)
    _move_annotations(config, old_roots, root)
    _count_classes(config)
    config.data_root = root
    vars(config)["_text"] += f"\ndata_root = {root!r}\n"  # for `_written_at`


def follow_data_root(config: Config) -> None:
    """Where `data_root` and the training set's differ, obeys the one that was given later."""
    dataset = _training_set(config)
    given, current = config.get("data_root"), dataset.get("data_root")
    is_wrapper = bool(dataset.keys() & {"dataset", "datasets"})
    if not given or given == current or is_wrapper:
        return
    if not current:
        takes_root = type_name(dataset) == "ImageCrops" or dataset.get("data_root", "") is None
        if takes_root and given != PRETRAINING_ROOT:
            dataset["data_root"] = given
    elif _replaces(config, given, current):
        for section in _data_sections(config):
            if section.get("data_root") == current:
                section["data_root"] = given
        _move_annotations(config, [current], given)
        _count_classes(config)
    elif given not in SHIPPED_ROOTS and not _is_within(current, given):
        config.data_root = current  # so that the saved config names one root


def _replaces(config: Config, given: Any, current: Any) -> bool:
    """Whether `given` takes the place of the training set's `current` root. Refuses if unclear."""
    given_at, current_at = _written_at(config, given), _written_at(config, current)
    if given_at > current_at:
        return True
    if given in SHIPPED_ROOTS or _is_within(current, given):
        return False
    if given_at == AFTER_READING:
        if current in SHIPPED_ROOTS:
            return True
    elif current_at == AFTER_READING or _is_absent(given):
        return False
    raise UserError(
        f"data_root is {given}, but train_dataloader.dataset.data_root is {current}. Give both "
        "the same value."
    )


def _written_at(config: Config, root: Any) -> float:
    """Its last place in the config's text, in which base files come before those that inherit."""
    place = max(config.text.rfind(repr(root)), config.text.rfind(f'"{root}"'))
    return place if place >= 0 else AFTER_READING


def _is_within(path: Any, folder: Any) -> bool:
    return isinstance(path, str) and isinstance(folder, str) and Path(path).is_relative_to(folder)


def _is_absent(root: Any) -> bool:
    """As the root of a stock base config usually is."""
    return isinstance(root, str) and not Path(root).exists()


def _moved(root: Any, old: Any, new: Any) -> Any:
    """A data set in a folder below `old` keeps that folder, if `new` has it too."""
    if not _is_within(root, old) or Path(root) == Path(old) or not isinstance(new, str):
        return new
    below = Path(new, Path(root).relative_to(old))
    return str(below) if below.exists() else new


def _move_annotations(config: Config, old_roots: list, new: Any) -> None:
    """Metrics name their file by its whole path."""
    for section in _data_sections(config):
        file = section.get("ann_file")
        for old in old_roots:
            if _is_within(file, old) and file.startswith(old):
                section["ann_file"] = str(Path(new, Path(file).relative_to(old)))
                break


def _count_classes(config: Config) -> None:
    dataset = _training_set(config)
    if type_name(dataset) != "ClassFolders":
        return
    classes = len(classes_of(find_images(Path(dataset["data_root"], dataset["split"]))))
    config.model.head.num_classes = config.model.data_preprocessor.num_classes = classes
    for metric in sections([config.get("val_evaluator"), config.get("test_evaluator")]):
        if "topk" in metric:
            metric["topk"] = tuple(k for k in metric["topk"] if k < classes)


def _training_set(config: Config) -> Any:
    dataset = (config.get("train_dataloader") or {}).get("dataset")
    return dataset if isinstance(dataset, dict) else {}


def _data_sections(config: Config) -> list[Any]:
    return list(sections([config[key] for key in config if key.endswith(("loader", "evaluator"))]))
