"""COCO's JSON, with any categories."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from cmtmae_mm.data.text_files import path_in, read_json_file
from cmtmae_mm.errors import UserError, first_line
from cmtmae_mm.labels.objects import Annotated, Annotations, numbers, turned_box
from cmtmae_mm.labels.samples import class_name


def read_coco(file: Path) -> Annotations:
    with _opened(file) as content:
        return _read(content, file)


def is_coco(file: Path) -> bool:
    """Whether a JSON file has COCO's keys, as a tool's own notes have not."""
    content = file.read_bytes().replace(b"\0", b"")  # of UTF-16 too
    return b'"images"' in content and b'"annotations"' in content


def read_categories(file: Path) -> tuple[list[str], bool]:
    """Their names as written, and whether there are masks. It looks for no photos."""
    with _opened(file) as content:
        masks = any(entry.get("segmentation") for entry in content.get("annotations", ()))
        return [category["name"] for category in content["categories"]], masks


@contextmanager
def _opened(file: Path) -> Iterator[dict]:
    try:
        yield read_json_file(file)
    except (KeyError, TypeError, AttributeError) as error:
        cause = f"an entry lacks {error}" if isinstance(error, KeyError) else first_line(error)
        raise UserError(f"{file} is not in COCO's format: {cause}.") from None


def _read(content: dict, file: Path) -> Annotations:
    names = {str(each["id"]): class_name(each["name"], file) for each in content["categories"]}
    images = {str(image["id"]): image for image in content["images"]}
    if len(images) < len(content["images"]) or len(names) < len(content["categories"]):
        raise UserError(f"{file} gives two images or two categories one id.")
    objects = defaultdict(list)
    is_cvats = _has_cvats_licence(content)
    false_crowds = 0
    for index, entry in enumerate(content["annotations"]):
        where = f"Annotation {entry.get('id', index)} in {file}"
        for key, known in (("image_id", images), ("category_id", names)):
            if str(entry[key]) not in known:
                raise UserError(f"{where} has the {key} {entry[key]}, which the file lacks.")
        if len(box := numbers(entry["bbox"], where)) != 4:
            raise UserError(f"{where} has the bbox {box}; it takes x, y, width and height.")
        corners = [box[0], box[1], box[0] + box[2], box[1] + box[3]]
        name, crowd = names[str(entry["category_id"])], entry.get("iscrowd") in (1, "1")
        mask, attributes = _mask(entry, where), entry.get("attributes")
        if crowd and _is_cvats_mask(entry, is_cvats):
            crowd = False
            false_crowds += 1
        is_turned = isinstance(attributes, dict) and not mask  # a mask's box is upright already
        (degrees,) = numbers([attributes.get("rotation") or 0 if is_turned else 0], where)
        found = turned_box(name, corners, degrees)._replace(ignored=crowd, mask=mask)
        objects[str(entry["image_id"])].append(found)
    written = {key: image["file_name"] for key, image in images.items()}
    root = _photo_folder(file, [*written.values()][:100])
    if not root:  # Label Studio writes the paths of its own store, and copies the photos to images/
        short = {key: path_in(Path(), name).name for key, name in written.items()}
        root = (
            _photo_folder(file, [*short.values()][:100])
            if len({*short.values()}) == len(short)
            else None
        )
        if not root:
            raise UserError(
                f"{file} names {next(iter(written.values()), 'no photo')}, which is not beside it, "
                "nor in the folder of its split or in images/, beside or above it."
            )
        written = short
    photos = [
        Annotated(path_in(root, written[key]), str(file), objects[key], _size(image, file))
        for key, image in images.items()
    ]
    if twice := [path for path, n in Counter(each.photo for each in photos).items() if n > 1]:
        raise UserError(f"{file} lists {twice[0]} under two ids. Give each photo one entry.")
    headings = _group_categories(content)
    notes = [f"The category {key}, {names[key]}, only groups the others." for key in headings]
    if false_crowds:
        notes.append(
            f"CVAT marks every mask as `iscrowd`, so the {false_crowds:,} in {file.name} are taken "
            "as single objects."
        )
    info = content.get("info")
    return Annotations(
        photos,
        classes=tuple(name for key, name in names.items() if key not in headings),
        boxes_are_upright=isinstance(info, dict) and info.get("contributor") == "Label Studio",
        notes=tuple(notes),
    )


def _has_cvats_licence(content: dict) -> bool:
    return content.get("licenses") == [{"name": "", "id": 0, "url": ""}]


def _is_cvats_mask(entry: dict, is_cvats_file: bool) -> bool:
    """CVAT sets `iscrowd` on whatever it stores as run lengths, and gives each shape `occluded`."""
    attributes = entry.get("attributes")
    attributes = attributes if isinstance(attributes, dict) else {}
    if any(attributes.get(key) in (True, "true", "1") for key in ("iscrowd", "is_crowd")):
        return False
    has_runs = isinstance(entry.get("segmentation"), dict)
    return has_runs and (is_cvats_file or "occluded" in attributes)


def _group_categories(content: dict) -> list[str]:
    """The ids of those that have no annotation and are another's `supercategory`, as Roboflow's."""
    used = {str(entry["category_id"]) for entry in content["annotations"]}
    children = defaultdict(set)
    for category in content["categories"]:
        children[str(category.get("supercategory"))].add(str(category["id"]))
    ids_and_names = ((str(each["id"]), str(each["name"])) for each in content["categories"])
    return [key for key, name in ids_and_names if key not in used and children[name] - {key}]


def _size(image: dict, file: Path) -> tuple[float, float] | None:
    width, height = numbers([image.get(side) or 0 for side in ("width", "height")], str(file))
    return (width, height) if width and height else None


def _mask(entry: dict, where: str) -> Any:
    outline = entry.get("segmentation") or []
    if isinstance(outline, dict):
        return {"size": outline["size"], "counts": outline["counts"]}
    polygons = outline if outline and isinstance(outline[0], list) else [outline]
    return [numbers(p, where) for p in polygons if len(p) >= 6 and len(p) % 2 == 0] or None


def _photo_folder(file: Path, names: list[str]) -> Path | None:
    """The format does not say where the photos are. The usual places, most specific first."""
    here, split = file.parent, file.stem.removeprefix("instances_")
    places = [
        root / part
        for part in (split, f"images/{split}", "", "images", "data", "JPEGImages")
        for root in (here, here.parent)
    ]
    found = {place: sum(path_in(place, name).is_file() for name in names) for place in places}
    return max(places, key=found.__getitem__) if any(found.values()) else None
