"""Pascal VOC's XML: a split file, a root, or a folder with each XML beside its photo."""

from collections import defaultdict
from itertools import chain
from pathlib import Path

from cmtmae_mm.data.sources.folders import SUFFIXES, without_image_suffix
from cmtmae_mm.data.text_files import path_in, read_lines, read_xml
from cmtmae_mm.errors import UserError, some
from cmtmae_mm.labels.objects import Annotated, Annotations, numbers, turned_box
from cmtmae_mm.labels.samples import class_name, find_photos, read_each
from cmtmae_mm.runtime.console import warn

CORNERS = ("xmin", "ymin", "xmax", "ymax")


def xml_files(root: Path) -> dict[str, Path]:
    """By their names without the suffix."""
    folder = _subfolder(root, "Annotations", "annotations")
    names = (file.relative_to(folder) for file in sorted(folder.rglob("*.[xX][mM][lL]")))
    shown = (name for name in names if not any(part.startswith(".") for part in name.parts))
    return {str(name.with_suffix("")): folder / name for name in shown}


def read_voc(source: Path) -> Annotations:
    root = source if source.is_dir() else _root_above(source)
    files, labels = find_photos(_subfolder(root, "JPEGImages", "images")), xml_files(root)
    photos = defaultdict(list)
    for name in files:
        photos[without_image_suffix(name)].append(files.root / name)

    def read(key: str) -> Annotated:
        if key in labels:
            return _read_xml(labels[key], photos.get(key, []), files.root)
        if key not in photos:
            raise UserError(f"{source} names {key}, which has no photo and no XML in {root}.")
        warn(f"{photos[key][0]} has no XML, and is taken to show no object.")
        return Annotated(photos[key][0], str(source), [])

    if source.is_file():
        return Annotations(read_each(dict.fromkeys(map(_key, read_lines(source).values())), read))
    annotated = read_each(labels, read)
    if unlabelled := {*chain(*photos.values())} - {each.photo for each in annotated}:
        warn(f"Left out, for lack of an XML: {some([str(path) for path in unlabelled])}.")
    return Annotations(annotated)


def _key(line: str) -> str:
    stem, dot, suffix = line.replace("\\", "/").rpartition(".")
    return stem if dot + suffix.lower() in (*SUFFIXES, ".xml") else stem + dot + suffix


def _subfolder(root: Path, *names: str) -> Path:
    return next((root / name for name in names if (root / name).is_dir()), root)


def _root_above(split: Path) -> Path:
    for root in split.absolute().parents[:3]:
        if _subfolder(root, "Annotations", "annotations") != root:
            return root
    raise UserError(
        f"{split} is taken for a VOC split file, but no Annotations is near it. For YOLO, give "
        "the folder of a split's photos, such as images/train or train/images."
    )


def _read_xml(file: Path, namesakes: list[Path], folder: Path) -> Annotated:
    if (tree := read_xml(file)).tag != "annotation":
        raise UserError(f"{file} is not in VOC's format, whose outermost element is <annotation>.")
    objects = []
    for entry in tree.findall("object"):
        name = class_name(entry.findtext("name", ""), file)
        box = numbers([entry.findtext(f"bndbox/{corner}") for corner in CORNERS], str(file))
        difficult = entry.findtext("difficult", "").strip().lower() in ("1", "true")
        rotation = entry.findtext("attributes/attribute[name='rotation']/value") or 0
        objects.append(
            turned_box(name, box, *numbers([rotation], str(file)))._replace(ignored=difficult)
        )
    sides = [tree.findtext(f"size/{side}", "").strip() or 0 for side in ("width", "height")]
    width, height = numbers(sides, str(file))
    named = path_in(
        namesakes[0].parent if namesakes else folder, tree.findtext("filename", "").strip()
    )
    if len(namesakes) > 1 and named not in namesakes:  # a.png may lie beside a.jpg
        raise UserError(f"{namesakes[0]} and {namesakes[1]} would share {file}. Remove one.")
    photo = folder / file.stem if named == folder else named
    photo = namesakes[0] if len(namesakes) == 1 else photo
    return Annotated(photo, str(file), objects, (width, height) if width and height else None)
