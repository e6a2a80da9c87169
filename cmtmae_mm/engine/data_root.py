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

Root = Any  # a path, or for pre-training a list of paths

PRETRAINING_ROOT = "data/imagenet/train"
SHIPPED_ROOTS = (
    PRETRAINING_ROOT,
    "data/imagenet",
    "data/imagenette",
    "data/coco",
    "data/ade/ADEChallengeData2016",
)
AFTER_READING = math.inf  # the place of a root that is not in the config's text


def set_data_root(config: Config, root: Root) -> None:
    """Moves every data set, as `--cfg-options data_root=...` does."""
    old_roots = [config.data_root, training_set(config).get("data_root")]
    for section in data_sections(config):
        if "data_root" in section:
            section["data_root"] = _moved(section["data_root"], config.data_root, root)
    _move_annotations(config, old_roots, root)
    _count_classes(config)
    config.data_root = root
    vars(config)["_text"] += f"\ndata_root = {root!r}\n"  # for `_written_at`


def follow_data_root(config: Config) -> None:
    """Where `data_root` and the training set's differ, obeys the one that was given later."""
    dataset = training_set(config)
    top_root = config.get("data_root")
    dataset_root = dataset.get("data_root")
    if not top_root or top_root == dataset_root or is_dataset_wrapper(dataset):
        return
    if not dataset_root:
        takes_root = type_name(dataset) == "ImageCrops" or dataset.get("data_root", "") is None
        if takes_root and top_root != PRETRAINING_ROOT:
            dataset["data_root"] = top_root
    elif _top_root_wins(config, top_root, dataset_root):
        for section in data_sections(config):
            if section.get("data_root") == dataset_root:
                section["data_root"] = top_root
        _move_annotations(config, [dataset_root], top_root)
        _count_classes(config)
    elif top_root not in SHIPPED_ROOTS and not _is_within(dataset_root, top_root):
        config.data_root = dataset_root  # so that the saved config names one root


def training_set(config: Config) -> Any:
    """Returns the config of the training set, which is empty if there is none."""
    dataset = (config.get("train_dataloader") or {}).get("dataset")
    return dataset if isinstance(dataset, dict) else {}


def is_dataset_wrapper(dataset: dict) -> bool:
    return "dataset" in dataset or "datasets" in dataset


def data_sections(config: Config) -> list[Any]:
    """Returns every dict within the config's loaders and evaluators."""
    return list(sections([config[key] for key in config if key.endswith(("loader", "evaluator"))]))


def _top_root_wins(config: Config, top_root: Root, dataset_root: Root) -> bool:
    """Whether `data_root` takes the place of the training set's. Refuses if that is unclear."""
    top_at = _written_at(config, top_root)
    dataset_at = _written_at(config, dataset_root)
    if top_at > dataset_at:
        return True
    if top_root in SHIPPED_ROOTS or _is_within(dataset_root, top_root):
        return False
    if top_at == AFTER_READING:
        if dataset_root in SHIPPED_ROOTS:
            return True
    elif dataset_at == AFTER_READING or _is_absent(top_root):
        return False
    raise UserError(
        f"data_root is {top_root}, but train_dataloader.dataset.data_root is {dataset_root}. "
        "Give both the same value."
    )


def _written_at(config: Config, root: Root) -> float:
    """Returns its last place in the config's text, where a base file precedes its heirs."""
    place = max(config.text.rfind(repr(root)), config.text.rfind(f'"{root}"'))
    return place if place >= 0 else AFTER_READING


def _is_within(path: Root, folder: Root) -> bool:
    return isinstance(path, str) and isinstance(folder, str) and Path(path).is_relative_to(folder)


def _is_absent(root: Root) -> bool:
    """Whether it names nothing, as the root of a stock base config usually does."""
    return isinstance(root, str) and not Path(root).exists()


def _moved(root: Root, old: Root, new: Root) -> Root:
    """A data set in a folder below `old` keeps that folder, if `new` has it too."""
    if not _is_within(root, old) or Path(root) == Path(old) or not isinstance(new, str):
        return new
    below = Path(new, Path(root).relative_to(old))
    return str(below) if below.exists() else new


def _move_annotations(config: Config, old_roots: list[Root], new: Root) -> None:
    """Moves the metrics' files, which they name by their whole paths."""
    for section in data_sections(config):
        file = section.get("ann_file")
        for old in old_roots:
            if _is_within(file, old) and file.startswith(old):
                section["ann_file"] = str(Path(new, Path(file).relative_to(old)))
                break


def _count_classes(config: Config) -> None:
    """Fits a classifier and its metrics to the class folders at the new root."""
    dataset = training_set(config)
    if type_name(dataset) != "ClassFolders":
        return
    images = find_images(Path(dataset["data_root"], dataset["split"]))
    classes = len(classes_of(images))
    config.model.head.num_classes = classes
    config.model.data_preprocessor.num_classes = classes
    for metric in sections([config.get("val_evaluator"), config.get("test_evaluator")]):
        if "topk" in metric:
            metric["topk"] = tuple(k for k in metric["topk"] if k < classes)
