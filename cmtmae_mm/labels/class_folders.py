"""Class labels from the names of top-level folders."""

from collections.abc import Sequence

from cmtmae_mm.data.sources.files import ImageFiles
from cmtmae_mm.errors import UserError, some


def class_of(name: str) -> str | None:
    """Returns the first folder in an image's relative path, if it has one."""
    folder, slash, _ = name.partition("/")
    return folder if slash else None


def has_class_folders(files: ImageFiles) -> bool:
    """Tells whether every image is in a class folder, and there are at least two of those."""
    classes = {class_of(name) for name in files}
    return None not in classes and len(classes) > 1


def classes_of(files: ImageFiles) -> list[str]:
    """Returns the names of the class folders, sorted as text."""
    classes = set()
    for name in files:
        folder = class_of(name)
        if folder is None:
            raise UserError(
                f"{files.root / name} is in no class folder. Put each image under "
                f"{files.root}/CLASS/."
            )
        classes.add(folder)
    if len(classes) < 2:
        raise UserError(f"{files.root} has one class folder, {some(classes)}; two are needed.")
    return sorted(classes)


def shared_classes(train: ImageFiles, val: ImageFiles) -> list[str]:
    """Returns the classes of two splits, which must have the same ones."""
    train_classes = set(classes_of(train))
    val_classes = set(classes_of(val))
    if train_classes == val_classes:
        return sorted(train_classes)
    only_in_val = val_classes - train_classes
    root = val.root if only_in_val else train.root
    unmatched = only_in_val or train_classes - val_classes
    raise UserError(
        f"Only {root} has the class {some(unmatched)}. "
        f"{train.root} and {val.root} need the same class folders."
    )


def labels_of(names: Sequence[str], classes: Sequence[str]) -> list[int]:
    """Returns the class number of each image, from its relative path."""
    number_of: dict[str | None, int] = {name: number for number, name in enumerate(classes)}
    return [number_of[class_of(name)] for name in names]
