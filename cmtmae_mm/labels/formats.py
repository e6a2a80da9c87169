"""Reads boxes and outlines in whichever format they are, and checks them against their photos."""

from pathlib import Path

from cmtmae_mm.data.decode import DamagedImage, measure
from cmtmae_mm.errors import UserError, some
from cmtmae_mm.labels.coco import COCO_KEYS, read_coco
from cmtmae_mm.labels.cvat import CVAT_FILE, read_cvat
from cmtmae_mm.labels.labelme import holds_labelme_files, read_labelme
from cmtmae_mm.labels.samples import LeftOut, Sample, check_size, is_left_out, photo_sample
from cmtmae_mm.labels.shapes import AnnotatedPhoto, Annotations, Shape, json_keys
from cmtmae_mm.labels.voc import read_voc, voc_files
from cmtmae_mm.labels.yolo import read_yolo
from cmtmae_mm.labels.yolo_metadata import YAML_SUFFIXES

OVERSHOOT = 0.03  # the share of a side by which a carelessly drawn box may cross the edge


def read_annotations(
    source: Path, left_out: LeftOut = None, split: str | None = None
) -> Annotations:
    """Returns the shapes of each photo, in the order of the photos' paths."""
    if (source / CVAT_FILE).is_file():
        source = source / CVAT_FILE
    if source.is_file():
        annotations = _read_by_suffix(source, left_out, split)
    elif source.is_dir():
        annotations = _read_by_content(source, left_out)
    else:
        raise UserError(f"There is no {source}. Give a COCO JSON, a VOC split or a YOLO folder.")
    photos = [photo for photo in annotations.photos if not is_left_out(photo.path, left_out)]
    photos.sort(key=lambda photo: photo.path)
    return _without_swapped_sizes(annotations._replace(photos=photos))


def _read_by_suffix(file: Path, left_out: LeftOut, split: str | None) -> Annotations:
    suffix = file.suffix.lower()
    if suffix in YAML_SUFFIXES:
        return read_yolo(file, left_out, split)
    if suffix == ".xml":
        return read_cvat(file, split)
    if suffix == ".json":
        return read_coco(file)
    return read_voc(file)


def _read_by_content(folder: Path, left_out: LeftOut) -> Annotations:
    if voc_files(folder):
        return read_voc(folder)
    if holds_labelme_files(folder):
        return read_labelme(folder)
    json_files = sorted([*folder.glob("[!.]*.json"), *folder.glob("annotations/*.json")])
    if not json_files or (folder / "labels").is_dir():
        return read_yolo(folder, left_out)

    coco_file = _only_coco_file(folder, json_files)
    if coco_file:
        return read_coco(coco_file)
    if any(folder.rglob("[!.]*.txt")):
        return read_yolo(folder, left_out)
    return read_coco(json_files[0])  # it says what is wrong with the file


def _only_coco_file(folder: Path, json_files: list[Path]) -> Path | None:
    """Tells COCO's file from other JSON, such as a tool's notes. A damaged file may be a rival."""
    coco_files = []
    damaged_files = []
    for file in json_files:
        keys = json_keys(file)
        if keys is None:
            damaged_files.append(file)
        elif keys >= COCO_KEYS:
            coco_files.append(file)
    if not coco_files:
        return None
    names = [file.name for file in coco_files + damaged_files]
    if len(names) > 1:
        raise UserError(f"{folder} holds {some(names)}. Give one of them.")
    return coco_files[0]


def _without_swapped_sizes(annotations: Annotations) -> Annotations:
    """Forgets the stated sizes that are those of photos before EXIF turns them."""
    swapped = []
    photos = []
    for photo in annotations.photos:
        if _has_swapped_size(photo):
            swapped.append(photo)
            photos.append(photo._replace(size=None))
        else:
            photos.append(photo)
    if not swapped:
        return annotations

    _check_drawn_on_turned_photos(swapped, annotations.boxes_are_upright)
    note = (
        f"The labels give the width and height of {len(swapped):,} turned photos swapped. "
        "Their shapes lie on the turned photos."
    )
    return annotations._replace(photos=photos, notes=(*annotations.notes, note))


def _has_swapped_size(photo: AnnotatedPhoto) -> bool:
    if not photo.size or photo.size[0] == photo.size[1]:
        return False
    try:
        width, height, turned = measure(photo.path, decode=False)
    except DamagedImage:  # it is named when its sample is made
        return False
    return turned and photo.size == (height, width)


def _check_drawn_on_turned_photos(photos: list[AnnotatedPhoto], boxes_are_upright: bool) -> None:
    """Refuses shapes that may lie on the stored photos.

    The evidence is which of a photo's two frames the shapes fit, and which tool wrote the file.
    """
    shapes = [shape for photo in photos for shape in photo.shapes]
    if not shapes:
        return
    fit_stored = fit_turned = True
    for photo in photos:
        assert photo.size is not None
        width, height = photo.size
        fit_stored &= all(_fits(shape, width, height) for shape in photo.shapes)
        fit_turned &= all(_fits(shape, height, width) for shape in photo.shapes)
    # Label Studio stretches outlines to the size that it writes, and leaves boxes as drawn.
    tool_says_turned = boxes_are_upright and not any(shape.mask for shape in shapes)
    if fit_turned and (tool_says_turned or not fit_stored):
        return

    if boxes_are_upright:
        cure = "Export the labels as YOLO, which has no sizes."
    else:
        cure = (
            "If the shapes were drawn on the turned photo, swap `width` and `height` there. "
            "If on the stored one, remove the photos' EXIF orientation."
        )
    raise UserError(
        f"{photos[0].source} has the width and height of {photos[0].path.name} swapped, since its "
        f"EXIF orientation turns it.\n{cure}"
    )


def _fits(shape: Shape, width: float, height: float) -> bool:
    _, _, right, bottom = shape.box
    return right <= (1 + OVERSHOOT) * width + 1 and bottom <= (1 + OVERSHOOT) * height + 1


def checked_photo_sample(photo: AnnotatedPhoto) -> Sample:
    """Returns the sample without labels, if the photo has the size that its labels are for."""
    if not photo.path.is_file():
        raise UserError(f"{photo.source} is for {photo.path}, which does not exist.")
    sample = photo_sample(photo.path)
    if photo.size:
        width, height = photo.size
        check_size(sample, width, height, photo.source)
    for shape in photo.shapes:
        if isinstance(shape.mask, dict):
            height, width = shape.mask["size"]
            check_size(sample, width, height, f"A mask in {photo.source}")
    return sample
