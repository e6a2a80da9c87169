"""YOLO's text files, in labels/ for images/ or beside the photos."""

from pathlib import Path

import yaml

from cmtmae_mm.data.labels.objects import Annotated, Annotations, Object, numbers
from cmtmae_mm.data.labels.samples import read_each
from cmtmae_mm.data.sources.folders import find_images
from cmtmae_mm.data.text import read_lines, read_text
from cmtmae_mm.errors import UserError, first_line, some
from cmtmae_mm.runtime.log import warn

NAME_LISTS = ("classes.txt", "*.names", "*.yaml", "*.yml")
LARGEST_SHARE = 2  # a box may cross the edge, but more than this is pixels


def read_yolo(folder: Path) -> Annotations:
    files = find_images(folder / "images" if (folder / "images").is_dir() else folder)
    labels = {files.root / name: _label_file((files.root / name).absolute()) for name in files}
    present = [file for file in labels.values() if file.is_file()]
    if not present:
        raise UserError(
            f"{folder} holds no boxes. Give a COCO JSON, a VOC root or split file, or a YOLO "
            "folder with images/ and labels/."
        )
    texts = {
        file for place in {file.parent for file in present} for file in place.glob("[!.]*.txt")
    }
    if orphans := [str(file) for file in texts - {*present} if file.name != "classes.txt"]:
        warn(f"Left out, for lack of a photo: {some(orphans)}.")
    names = _class_names([present[0].parent, folder, *folder.absolute().parents[:2]])

    def read(photo: Path) -> Annotated:
        file = labels[photo]
        lines = read_lines(file) if file.is_file() else {}
        objects = [_object(text, f"Line {line} of {file}", names) for line, text in lines.items()]
        return Annotated(photo, str(file), objects, in_shares=True)

    return Annotations(read_each(labels, read), tuple(names.values()))


def _label_file(photo: Path) -> Path:
    before, found, after = str(photo.with_suffix(".txt")).rpartition("/images/")
    apart = Path(f"{before}/labels/{after}")
    return apart if found and apart.is_file() else photo.with_suffix(".txt")


def _class_names(places: list[Path]) -> dict[int, str]:
    """From the nearest list. Without one, the classes are called by their numbers."""
    for file in (f for place in places for kind in NAME_LISTS for f in sorted(place.glob(kind))):
        if file.suffix in (".txt", ".names"):
            return dict(enumerate(read_lines(file).values()))
        try:
            content = yaml.load(read_text(file), yaml.BaseLoader)  # `no` and `1` stay text
            names = content.get("names") if isinstance(content, dict) else None
            if names:
                pairs = names.items() if isinstance(names, dict) else enumerate(names)
                return {int(number): str(name) for number, name in pairs}
        except (yaml.YAMLError, ValueError) as error:
            raise UserError(
                f"The class names in {file} are unclear: {first_line(error)}."
            ) from None
    return {}


def _object(text: str, where: str, names: dict[int, str]) -> Object:
    label, *values = numbers(text.split(), where)
    if (len(values) != 4 and len(values) < 6) or len(values) % 2 or label % 1 or label < 0:
        raise UserError(f"{where} is not a class number with a box or an outline: {text[:80]}.")
    if max(map(abs, values)) > LARGEST_SHARE:
        raise UserError(f"{where} is in pixels. YOLO's values are shares of the photo's sides.")
    if names and label not in names:
        raise UserError(f"{where} has class {label:g}; the named ones are 0 to {max(names)}.")
    name = names.get(int(label), f"{label:g}")
    if len(values) == 4:
        x, y, width, height = values
        return Object(name, [x - width / 2, y - height / 2, x + width / 2, y + height / 2])
    xs, ys = values[0::2], values[1::2]
    return Object(name, [min(xs), min(ys), max(xs), max(ys)], mask=[values])
