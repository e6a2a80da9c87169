"""Reads Pascal VOC's XML: from a split file, a root, or a folder with each XML beside its photo.

A photo and its XML share a key, which is their relative path without its suffix.
"""

from collections import defaultdict
from pathlib import Path
from xml.etree.ElementTree import Element

from cmtmae_mm.data.sources.folders import SUFFIXES, without_image_suffix
from cmtmae_mm.data.text_files import path_in, read_lines, read_xml
from cmtmae_mm.errors import UserError, some
from cmtmae_mm.labels.names import class_name
from cmtmae_mm.labels.samples import find_photos, read_each
from cmtmae_mm.labels.shapes import (
    AnnotatedPhoto,
    Annotations,
    Shape,
    box_shape,
    parse_number,
    parse_numbers,
    parse_size,
)
from cmtmae_mm.runtime.console import warn

VOC_XML_FOLDERS = ("Annotations", "annotations")
VOC_PHOTO_FOLDERS = ("JPEGImages", "images")
VOC_BOX_TAGS = ("xmin", "ymin", "xmax", "ymax")


def read_voc(source: Path) -> Annotations:
    """Reads the photos that a split file lists, or all those of a folder that have an XML."""
    root = source if source.is_dir() else _root_above(source)
    images = find_photos(first_subfolder(root, VOC_PHOTO_FOLDERS) or root)
    images_by_key = defaultdict(list)
    for name in images:
        images_by_key[without_image_suffix(name)].append(images.root / name)
    xml_by_key = voc_files(root)

    def read(key: str) -> AnnotatedPhoto:
        namesakes = images_by_key[key]
        if key in xml_by_key:
            return _read_photo_xml(xml_by_key[key], namesakes, images.root)
        if not namesakes:
            raise UserError(f"{source} names {key}, which has no photo and no XML in {root}.")
        warn(f"{namesakes[0]} has no XML, and is taken to show no object.")
        return AnnotatedPhoto(namesakes[0], str(source), shapes=[])

    if source.is_file():
        keys = dict.fromkeys(_key_in(line) for line in read_lines(source).values())
        return Annotations(read_each(keys, read))

    photos = read_each(xml_by_key, read)
    unlabelled = {images.root / name for name in images} - {photo.path for photo in photos}
    if unlabelled:
        warn(f"Left out, for lack of an XML: {some([str(path) for path in unlabelled])}.")
    return Annotations(photos)


def voc_files(root: Path) -> dict[str, Path]:
    """Returns the XML files by their keys."""
    folder = first_subfolder(root, VOC_XML_FOLDERS) or root
    files = {}
    for file in sorted(folder.rglob("*.[xX][mM][lL]")):
        name = file.relative_to(folder)
        if not any(part.startswith(".") for part in name.parts):
            files[str(name.with_suffix(""))] = file
    return files


def first_subfolder(root: Path, names: tuple[str, ...]) -> Path | None:
    return next((root / name for name in names if (root / name).is_dir()), None)


def _root_above(split_file: Path) -> Path:
    for folder in split_file.absolute().parents[:3]:
        if first_subfolder(folder, VOC_XML_FOLDERS):
            return folder
    raise UserError(
        f"{split_file} is taken for a VOC split file, but no Annotations is near it. For YOLO, "
        "give the folder of a split's photos, such as images/train or train/images."
    )


def _key_in(line: str) -> str:
    """Returns the key in a split file's line, which may name the photo or the XML."""
    name = line.replace("\\", "/")
    stem, dot, suffix = name.rpartition(".")
    return stem if dot + suffix.lower() in (*SUFFIXES, ".xml") else name


def _read_photo_xml(file: Path, namesakes: list[Path], photo_folder: Path) -> AnnotatedPhoto:
    """Reads one XML. `namesakes` are the images that share its key."""
    root = read_xml(file)
    if root.tag != "annotation":
        raise UserError(f"{file} is not in VOC's format, whose outermost element is <annotation>.")
    where = str(file)
    shapes = [_parse_object(element, where) for element in root.findall("object")]
    size = parse_size(_text(root, "size/width"), _text(root, "size/height"), where)
    path = _photo_path(file, _text(root, "filename"), namesakes, photo_folder)
    return AnnotatedPhoto(path, where, shapes, size)


def _parse_object(element: Element, where: str) -> Shape:
    name = class_name(element.findtext("name", ""), where)
    box = parse_numbers([element.findtext(f"bndbox/{tag}") for tag in VOC_BOX_TAGS], where)
    rotation = element.findtext("attributes/attribute[name='rotation']/value")  # CVAT's
    degrees = parse_number(rotation or 0, where)
    is_difficult = _text(element, "difficult").lower() in ("1", "true")
    return box_shape(name, box, degrees)._replace(ignored=is_difficult)


def _photo_path(file: Path, filename: str, namesakes: list[Path], photo_folder: Path) -> Path:
    """Returns an XML's photo. Its `filename` counts only where it has no namesake or several."""
    if len(namesakes) == 1:
        return namesakes[0]
    if not namesakes:
        named = path_in(photo_folder, filename)
        return photo_folder / file.stem if named == photo_folder else named
    named = path_in(namesakes[0].parent, filename)  # a.png may lie beside a.jpg
    if named not in namesakes:
        raise UserError(f"{namesakes[0]} and {namesakes[1]} would share {file}. Remove one.")
    return named


def _text(element: Element, path: str) -> str:
    return element.findtext(path, "").strip()
