"""Class labels from the names of top-level folders."""

from collections.abc import Sequence

from cmtmae_mm.data.sources.files import ImageFiles
from cmtmae_mm.errors import UserError, some


def class_of(name: str) -> str | None:
    folder, slash, _ = name.partition("/")
    return folder if slash else None


def has_class_folders(files: ImageFiles) -> bool:
    classes = set(map(class_of, files))
    return None not in classes and len(classes) > 1


def classes_of(files: ImageFiles) -> list[str]:
    classes = set()
    for name in files:
        if (folder := class_of(name)) is None:
            raise UserError(
                f"{files.root / name} is in no class folder. Put each image under "
                f"{files.root}/CLASS/."
            )
        classes.add(folder)
    if len(classes) < 2:
        raise UserError(f"{files.root} has one class folder, {some(classes)}; two are needed.")
    return sorted(classes)


def shared_classes(train: ImageFiles, val: ImageFiles) -> list[str]:
    train_classes, val_classes = classes_of(train), classes_of(val)
    for files, own, other in (
        (val, val_classes, train_classes),
        (train, train_classes, val_classes),
    ):
        if extra := set(own) - set(other):
            raise UserError(
                f"Only {files.root} has the class {some(extra)}. "
                f"{train.root} and {val.root} need the same class folders."
            )
    return train_classes


def labels_of(names: Sequence[str], classes: Sequence[str]) -> list[int]:
    number: dict[str | None, int] = {name: index for index, name in enumerate(classes)}
    return [number[class_of(name)] for name in names]
