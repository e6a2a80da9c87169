"""Which reader a source of boxes or outlines needs."""

from pathlib import Path

from cmtmae_mm.data.labels.coco import is_coco, read_coco
from cmtmae_mm.data.labels.cvat import CVAT_FILE, read_cvat
from cmtmae_mm.data.labels.labelme import labelme_files, read_labelme
from cmtmae_mm.data.labels.objects import Annotations
from cmtmae_mm.data.labels.samples import LeftOut
from cmtmae_mm.data.labels.turned import with_turned_sizes
from cmtmae_mm.data.labels.voc import read_voc, xml_files
from cmtmae_mm.data.labels.yolo import read_yolo
from cmtmae_mm.data.labels.yolo_yaml import YAML_SUFFIXES
from cmtmae_mm.errors import UserError, some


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
