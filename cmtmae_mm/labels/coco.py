"""Reads COCO's JSON, with any categories, and with the habits of the tools that write it."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from cmtmae_mm.data.text_files import path_in, read_json_file
from cmtmae_mm.errors import UserError, first_line
from cmtmae_mm.labels.names import class_name
from cmtmae_mm.labels.shapes import (
    FEWEST_POLYGON_VALUES,
    AnnotatedPhoto,
    Annotations,
    Shape,
    box_shape,
    parse_number,
    parse_numbers,
    parse_size,
)

COCO_KEYS = {"images", "annotations"}
CVAT_LICENCES = [{"name": "", "id": 0, "url": ""}]  # what all its exports have
PHOTOS_SOUGHT = 100  # in each folder that may hold them


def read_coco(file: Path) -> Annotations:
    with _coco_content(file) as content:
        return _parse(content, file)


def read_categories(file: Path) -> tuple[list[str], bool]:
    """Returns the categories' names as written, and whether any annotation has a mask."""
    with _coco_content(file) as content:
        has_masks = any(entry.get("segmentation") for entry in content.get("annotations", ()))
        return [category["name"] for category in content["categories"]], has_masks


@contextmanager
def _coco_content(file: Path) -> Iterator[dict]:
    """Gives the file's content, and reports a look-up that fails in it as the file's fault."""
    try:
        yield read_json_file(file)
    except KeyError as error:
        raise UserError(f"{file} is not in COCO's format: an entry lacks {error}.") from None
    except (TypeError, AttributeError) as error:
        raise UserError(f"{file} is not in COCO's format: {first_line(error)}.") from None


def _parse(content: dict, file: Path) -> Annotations:
    # Ids are compared as text, since a file may write one as a number here and as text there.
    categories = content["categories"]
    names = {str(category["id"]): class_name(category["name"], file) for category in categories}
    images = {str(image["id"]): image for image in content["images"]}
    if len(images) < len(content["images"]) or len(names) < len(categories):
        raise UserError(f"{file} gives two images or two categories one id.")

    shapes_by_image = defaultdict(list)
    false_crowds = 0
    for index, entry in enumerate(content["annotations"]):
        where = f"Annotation {entry.get('id', index)} in {file}"
        image_id = _checked_id(entry, "image_id", images, where)
        category_id = _checked_id(entry, "category_id", names, where)
        shape = _parse_shape(entry, names[category_id], where)
        if shape.ignored and _is_cvat_mask(entry, content):
            shape = shape._replace(ignored=False)
            false_crowds += 1
        shapes_by_image[image_id].append(shape)

    paths = _photo_paths(file, [image["file_name"] for image in images.values()])
    photos = []
    for path, (image_id, image) in zip(paths, images.items(), strict=True):
        size = parse_size(image.get("width"), image.get("height"), str(file))
        photos.append(AnnotatedPhoto(path, str(file), shapes_by_image[image_id], size))
    repeated = [path for path, count in Counter(paths).items() if count > 1]
    if repeated:
        raise UserError(f"{file} lists {repeated[0]} under two ids. Give each photo one entry.")

    group_ids = _grouping_categories(content)
    notes = [f"The category {key}, {names[key]}, only groups the others." for key in group_ids]
    if false_crowds:
        notes.append(
            f"CVAT marks every mask as `iscrowd`, so the {false_crowds:,} in {file.name} are taken "
            "as single objects."
        )
    return Annotations(
        photos,
        classes=tuple(name for key, name in names.items() if key not in group_ids),
        boxes_are_upright=_optional_dict(content, "info").get("contributor") == "Label Studio",
        notes=tuple(notes),
    )


def _optional_dict(parent: dict, key: str) -> dict:
    """Returns the dict under a key, or an empty one where a file has anything else there."""
    section = parent.get(key)
    return section if isinstance(section, dict) else {}


def _checked_id(entry: dict, key: str, ids: Collection[str], where: str) -> str:
    if str(entry[key]) not in ids:
        raise UserError(f"{where} has the {key} {entry[key]}, which the file lacks.")
    return str(entry[key])


def _parse_shape(entry: dict, name: str, where: str) -> Shape:
    bbox = parse_numbers(entry["bbox"], where)
    if len(bbox) != 4:
        raise UserError(f"{where} has the bbox {bbox}; it takes x, y, width and height.")
    left, top, width, height = bbox
    box = [left, top, left + width, top + height]
    is_crowd = entry.get("iscrowd") in (1, "1")
    mask = _parse_mask(entry.get("segmentation"), where)
    if mask:  # its box is upright already
        return Shape(name, box, ignored=is_crowd, mask=mask)
    degrees = parse_number(_optional_dict(entry, "attributes").get("rotation") or 0, where)
    return box_shape(name, box, degrees)._replace(ignored=is_crowd)


def _parse_mask(segmentation: Any, where: str) -> dict | list[list[float]]:
    """Returns the RLE, or those polygons that have three whole points or more."""
    if not segmentation:
        return []
    if isinstance(segmentation, dict):
        return {"size": segmentation["size"], "counts": segmentation["counts"]}
    polygons = segmentation if isinstance(segmentation[0], list) else [segmentation]
    return [
        parse_numbers(polygon, where)
        for polygon in polygons
        if len(polygon) >= FEWEST_POLYGON_VALUES and len(polygon) % 2 == 0
    ]


def _is_cvat_mask(entry: dict, content: dict) -> bool:
    """Tells whether a crowd is one object, since CVAT sets `iscrowd` on all its RLE masks."""
    attributes = _optional_dict(entry, "attributes")
    if any(attributes.get(key) in (True, "true", "1") for key in ("iscrowd", "is_crowd")):
        return False
    is_from_cvat = content.get("licenses") == CVAT_LICENCES or "occluded" in attributes
    return is_from_cvat and isinstance(entry.get("segmentation"), dict)


def _grouping_categories(content: dict) -> list[str]:
    """Returns the ids of unused categories that are another's `supercategory`, as Roboflow has."""
    used_ids = {str(entry["category_id"]) for entry in content["annotations"]}
    child_ids = defaultdict(set)
    for category in content["categories"]:
        child_ids[str(category.get("supercategory"))].add(str(category["id"]))
    group_ids = []
    for category in content["categories"]:
        category_id = str(category["id"])
        other_children = child_ids[str(category["name"])] - {category_id}
        if other_children and category_id not in used_ids:
            group_ids.append(category_id)
    return group_ids


def _photo_paths(file: Path, names: list[str]) -> list[Path]:
    folder = _photo_folder(file, names)
    if folder:
        return [path_in(folder, name) for name in names]
    # Label Studio writes the paths in its own store, and copies the photos to images/.
    base_names = [path_in(Path(), name).name for name in names]
    folder = _photo_folder(file, base_names)
    if folder and len(set(base_names)) == len(base_names):
        return [folder / name for name in base_names]
    raise UserError(
        f"{file} names {names[0] if names else 'no photo'}, which is not beside it, "
        "nor in the folder of its split or in images/, beside or above it."
    )


def _photo_folder(file: Path, names: list[str]) -> Path | None:
    """Returns the usual place that has the most of these photos. The format does not name one."""
    split = file.stem.removeprefix("instances_")
    most_specific_first = (split, f"images/{split}", "", "images", "data", "JPEGImages")
    hits = {}
    for subfolder in most_specific_first:
        for root in (file.parent, file.parent.parent):
            folder = root / subfolder
            hits[folder] = sum(path_in(folder, name).is_file() for name in names[:PHOTOS_SOUGHT])
    best = max(hits, key=lambda folder: hits[folder])
    return best if hits[best] else None
