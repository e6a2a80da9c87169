"""One data set of upright boxes, as each annotation tool exports it.

A set is {split: {stem: [(class, [left, top, right, bottom])]}}. Each writer returns its LABELS.
"""

import json
from xml.sax.saxutils import quoteattr

from tests.finetuning.labelled import HEIGHT, WIDTH, draw, save, write


def names_in(splits):
    """Returns the classes, against the order of the alphabet."""
    used = set()
    for photos in splits.values():
        for objects in photos.values():
            used.update(name for name, _ in objects)
    return sorted(used, reverse=True)


def photo(path):
    """Saves a photo. No two stems get the same bytes."""
    image = draw([])
    for x, byte in enumerate(path.stem.encode()):
        image.putpixel((x, 0), (byte,) * 3)
    return save(image, path)


def corners(box):
    left, top, right, bottom = box
    return [[left, top], [right, top], [right, bottom], [left, bottom]]


def yolo_rows(objects, numbers):
    return "\n".join(
        f"{numbers[name]} {(x + right) / 2 / WIDTH} {(y + bottom) / 2 / HEIGHT} "
        f"{(right - x) / WIDTH} {(bottom - y) / HEIGHT}"
        for name, (x, y, right, bottom) in objects
    )


def _yolo(splits, photos_in, labels_in, numbers=None):
    numbers = numbers or {name: number for number, name in enumerate(names_in(splits))}
    for split, photos in splits.items():
        for stem, objects in photos.items():
            photo(photos_in(split) / f"{stem}.png")
            write(labels_in(split) / f"{stem}.txt", yolo_rows(objects, numbers))


def roboflow_yolo(root, splits):
    _yolo(splits, lambda split: root / split / "images", lambda split: root / split / "labels")
    places = "train: ../train/images\nval: ../valid/images\ntest: ../test/images\n"
    names = names_in(splits)
    return write(root / "data.yaml", f"{places}nc: {len(names)}\nnames: {json.dumps(names)}")


def roboflow_darknet(root, splits):
    _yolo(splits, root.joinpath, root.joinpath)
    for split in splits:
        write(root / split / "_darknet.labels", "\n".join(names_in(splits)))
    return root


def ultralytics(root, splits):
    _yolo(splits, (root / "images").joinpath, (root / "labels").joinpath)
    write(root / "valid.txt", "\n".join(f"./images/valid/{stem}.png" for stem in splits["valid"]))
    names = "".join(f"  {n}: {json.dumps(name)}\n" for n, name in enumerate(names_in(splits)))
    places = "path: /elsewhere\ntrain: [images/train]\nval: valid.txt\ntest:\n"
    write(root / "data.yaml", f"{places}names:\n{names}")
    return root


def label_studio(root, splits):
    """Writes YOLO files with `category` numbers, which classes.txt does not follow."""
    names = names_in(splits)
    numbers = {name: 2 * (len(names) - index) for index, name in enumerate(names)}
    _yolo(splits, lambda s: root / s / "images", lambda s: root / s / "labels", numbers)
    for split in splits:
        write(root / split / "classes.txt", "\n".join(names))
        categories = [{"id": number, "name": name} for name, number in numbers.items()]
        write(root / split / "notes.json", json.dumps({"categories": categories, "info": {}}))
    return root


def _coco(folder, photos, names):
    images, annotations = [], []
    for stem, objects in photos.items():
        images.append(dict(id=stem, file_name=photo(folder / f"{stem}.png").name))
        for name, (x, y, right, bottom) in objects:
            box = [x, y, right - x, bottom - y]
            annotations.append(dict(image_id=stem, category_id=names.index(name), bbox=box))
    categories = [dict(id=number, name=name) for number, name in enumerate(names)]
    return json.dumps(dict(images=images, annotations=annotations, categories=categories))


def roboflow_coco(root, splits):
    for split, photos in splits.items():
        write(
            root / split / "_annotations.coco.json", _coco(root / split, photos, names_in(splits))
        )
    return root


def coco(root, splits):
    for split, photos in splits.items():
        content = _coco(root / f"{split}2017", photos, names_in(splits))
        write(root / f"annotations/instances_{split}2017.json", content)
    return root


def voc(root, splits):
    for split, photos in splits.items():
        write(root / f"ImageSets/Main/{split}.txt", "\n".join(photos))
        for stem, objects in photos.items():
            photo(root / f"JPEGImages/{stem}.png")
            entries = "".join(
                f"<object><name>{name}</name><bndbox><xmin>{x}</xmin><ymin>{y}</ymin>"
                f"<xmax>{right}</xmax><ymax>{bottom}</ymax></bndbox></object>"
                for name, (x, y, right, bottom) in objects
            )
            write(root / f"Annotations/{stem}.xml", f"<annotation>{entries}</annotation>")
    return root


def cvat_image(root, stem, shapes, subset=""):
    photo(root / "images" / subset / f"{stem}.png")
    size = f'width="{WIDTH}" height="{HEIGHT}"'
    return f'<image id="0" name="{stem}.png" subset="{subset}" {size}>{shapes}</image>'


def cvat_file(root, images):
    start = '<?xml version="1.0" encoding="utf-8"?>\n<annotations><version>1.1</version>\n'
    return write(root / "annotations.xml", f"{start}{images}\n</annotations>")


def cvat(root, splits):
    """Writes a project's export."""
    images = ""
    for split, photos in splits.items():
        for stem, objects in photos.items():
            shapes = "".join(
                f'<box label={quoteattr(name)} xtl="{x}" ytl="{y}" xbr="{right}" ybr="{bottom}"/>'
                for name, (x, y, right, bottom) in objects
            )
            images += cvat_image(root, stem, shapes, split.capitalize())
    return cvat_file(root, images).parent


def labelme_file(path, shapes):
    name = photo(path.with_suffix(".png")).name
    content = dict(version="5.4.1", flags={}, shapes=shapes, imagePath=name, imageData=None)
    content |= dict(imageHeight=HEIGHT, imageWidth=WIDTH)
    return write(path, json.dumps(content, indent=2, ensure_ascii=False))


def labelme(root, splits):
    for split, photos in splits.items():
        for stem, objects in photos.items():
            shapes = [  # dragged from the top right
                dict(label=name, points=corners(box)[1::2], shape_type="rectangle", group_id=None)
                for name, box in objects
            ]
            labelme_file(root / split / f"{stem}.json", shapes)
    return root


def painted(objects, names):
    return draw(objects, "L", 0, {name: 1 + names.index(name) for name in names})


def roboflow_masks(root, splits):
    names = names_in(splits)
    for split, photos in splits.items():
        rows = (f"{value}, {name}" for value, name in enumerate(["background", *names]))
        write(root / split / "_classes.csv", "\n".join(["Pixel Value, Class", *rows]))
        for stem, objects in photos.items():
            photo(root / split / f"{stem}.png")
            save(painted(objects, names), root / split / f"{stem}_mask.png")
    return root


def mask_folders(root, splits):
    names = names_in(splits)
    write(root / "classes.txt", "\n".join(["background", *names]))
    for split, photos in splits.items():
        for stem, objects in photos.items():
            photo(root / "images" / split / f"{stem}.png")
            save(painted(objects, names), root / "masks" / split / f"{stem}.png")
    return root


def class_folders(root, splits):
    """A photo's class is that of its first box."""
    for split, photos in splits.items():
        for stem, objects in photos.items():
            photo(root / split / objects[0][0] / f"{stem}.png")
    return root


def class_table(root, splits):
    rows = [
        f"{split};{photo(root / f'{stem}.png').name};{objects[0][0]}"
        for split, photos in splits.items()
        for stem, objects in photos.items()
    ]
    return write(root / "labels.csv", "\n".join(["Split;path;label", *rows]))


def roboflow_multiclass(root, splits):
    names = names_in(splits)
    for split, photos in splits.items():
        rows = [["filename", *names]]
        for stem, objects in photos.items():
            flags = ["1" if name == objects[0][0] else "0" for name in names]
            rows.append([photo(root / split / f"{stem}.png").name, *flags])
        write(root / split / "_classes.csv", "\n".join(map(", ".join, rows)))
    return root


BOXES = (
    roboflow_yolo,
    roboflow_darknet,
    ultralytics,
    label_studio,
    roboflow_coco,
    coco,
    voc,
    cvat,
    labelme,
)
FORMS = {
    "classify": (class_folders, class_table, roboflow_multiclass),
    "detect": BOXES,
    "segment": (roboflow_masks, mask_folders, roboflow_yolo, roboflow_coco, coco, cvat, labelme),
}
