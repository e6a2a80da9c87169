"""Which reader a source of boxes or outlines needs."""

from pathlib import Path

from cmtmae_mm.data.decode import DamagedImage, measure
from cmtmae_mm.errors import UserError, some
from cmtmae_mm.labels.coco import is_coco, read_coco
from cmtmae_mm.labels.cvat import CVAT_FILE, read_cvat
from cmtmae_mm.labels.labelme import labelme_files, read_labelme
from cmtmae_mm.labels.objects import Annotated, Annotations, Object
from cmtmae_mm.labels.samples import LeftOut
from cmtmae_mm.labels.voc import read_voc, xml_files
from cmtmae_mm.labels.yolo import YAML_SUFFIXES, read_yolo

OVERSHOOT = 0.03  # the share of a side by which a carelessly drawn box may cross the edge


def with_turned_sizes(found: Annotations) -> Annotations:
    """Corrects such sizes where the shapes lie on the turned photos, and stops where they may not.

    The evidence is which of a photo's two frames the shapes fit, and which tool wrote the file.
    """
    swapped = {index: each for index, each in enumerate(found.photos) if _is_swapped(each)}
    if not swapped:
        return found
    shapes = [
        (shape, each.size) for each in swapped.values() for shape in each.objects if each.size
    ]
    fit_stored = all(_fits(shape, width, height) for shape, (width, height) in shapes)
    fit_turned = all(_fits(shape, height, width) for shape, (width, height) in shapes)
    # Label Studio stretches outlines to the size that it writes, and leaves boxes as drawn.
    tool_says_so = found.boxes_are_upright and not any(shape.mask for shape, _ in shapes)
    if shapes and not (fit_turned and (tool_says_so or not fit_stored)):
        first = next(iter(swapped.values()))
        cure = (
            "Export the labels as YOLO, which has no sizes."
            if found.boxes_are_upright
            else "If the shapes were drawn on the turned photo, swap `width` and `height` there. "
            "If on the stored one, remove the photos' EXIF orientation."
        )
        raise UserError(
            f"{first.source} has the width and height of {first.photo.name} swapped, since its "
            f"EXIF orientation turns it.\n{cure}"
        )
    photos = [
        each._replace(size=None) if index in swapped else each
        for index, each in enumerate(found.photos)
    ]
    note = (
        f"The labels give the width and height of {len(swapped):,} turned photos swapped. "
        "Their shapes lie on the turned photos."
    )
    return found._replace(photos=photos, notes=(*found.notes, note))


def _is_swapped(annotated: Annotated) -> bool:
    if not annotated.size or annotated.size[0] == annotated.size[1]:
        return False
    try:
        width, height, turned = measure(annotated.photo, decode=False)
    except DamagedImage:  # it is named when its sample is read
        return False
    return turned and annotated.size == (height, width)


def _fits(shape: Object, width: float, height: float) -> bool:
    _, _, right, bottom = shape.box
    return right <= (1 + OVERSHOOT) * width + 1 and bottom <= (1 + OVERSHOOT) * height + 1


def read_annotations(source: Path, left_out: LeftOut, split: str | None) -> Annotations:
    found = _read(source, left_out, split)
    photos = [each for each in found.photos if not (left_out and left_out(each.photo))]
    photos.sort(key=lambda each: each.photo)
    return with_turned_sizes(found._replace(photos=photos))


def _read(source: Path, left_out: LeftOut, split: str | None) -> Annotations:
    source = source / CVAT_FILE if (source / CVAT_FILE).is_file() else source
    if source.is_file():
        if (suffix := source.suffix.lower()) in YAML_SUFFIXES:
            return read_yolo(source, left_out, split)
        if suffix == ".xml":
            return read_cvat(source, split)
        return read_coco(source) if suffix == ".json" else read_voc(source)
    if not source.is_dir():
        raise UserError(f"There is no {source}. Give a COCO JSON, a VOC split or a YOLO folder.")
    if xml_files(source):
        return read_voc(source)
    if labelme_files(source):
        return read_labelme(source)
    files = [*source.glob("[!.]*.json"), *source.glob("annotations/*.json")]
    if not files or (source / "labels").is_dir():
        return read_yolo(source, left_out)
    coco_files = list(filter(is_coco, files))
    if not coco_files and any(source.rglob("[!.]*.txt")):
        return read_yolo(source, left_out)
    files = coco_files or files
    if len(files) > 1:
        raise UserError(f"{source} holds {some([file.name for file in files])}. Give one of them.")
    return read_coco(files[0])
