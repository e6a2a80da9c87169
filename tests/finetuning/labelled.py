"""Small generated labels of every kind: red and blue boxes on grey."""

import json

import numpy as np
from PIL import Image

COLOURS = {"=red": (255, 0, 0), "blue $": (0, 0, 255)}
WIDTH, HEIGHT = 80, 64


def scenes(count=12, seed=0):
    """Each photo's name, with its objects' classes and corners. The last photo has none."""
    random, found = np.random.default_rng(seed), {}
    for index in range(count):
        x, y, width, height = map(int, (*random.integers(2, 24, 2), *random.integers(24, 38, 2)))
        found[f"p{index:02}"] = [(list(COLOURS)[index % 2], [x, y, x + width, y + height])]
    return found | {"q": []}


def draw(objects, mode="RGB", background=(128, 128, 128), colours=COLOURS):
    image = Image.new(mode, (WIDTH, HEIGHT), background)
    for name, box in objects:
        image.paste(colours[name], box)
    return image


def save(image, path, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path, **options)
    return path


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text.encode())
    return path


def as_classes(root, photos):
    for stem, objects in photos.items():
        for name, _ in objects:
            save(draw(objects), root / name / f"{stem}.png")
    return root


def as_masks(root, photos):
    for stem, objects in photos.items():
        save(draw(objects), root / f"images/{stem}.png")
        save(draw(objects, "L", 0, dict.fromkeys(COLOURS, 255)), root / f"masks/{stem}.png")
    return root


def as_coco(root, photos, masks=False):
    """Its ids start at zero, have a gap, and are not in the order of the names."""
    ids, images, annotations = {"blue $": 0, "=red": 7}, [], []
    for index, (stem, objects) in enumerate(photos.items()):
        save(draw(objects), root / f"images/{stem}.png")
        images.append(dict(id=index, file_name=f"{stem}.png", width=WIDTH, height=HEIGHT))
        for name, (x, y, right, bottom) in objects:
            entry = dict(id=len(annotations), image_id=index, category_id=ids[name], iscrowd=0)
            entry |= dict(bbox=[x, y, right - x, bottom - y], area=(right - x) * (bottom - y))
            outline = [[x, y, right, y, right, bottom, x, bottom]]
            annotations.append(entry | (dict(segmentation=outline) if masks else {}))
    categories = [dict(id=id, name=name) for name, id in ids.items()]
    content = dict(info={}, images=images, annotations=annotations, categories=categories)
    return write(root / "boxes.json", json.dumps(content))


def as_voc(root, photos):
    for stem, objects in photos.items():
        save(draw(objects), root / f"JPEGImages/{stem}.png")
        entries = "".join(
            f"<object><name>{name}</name><bndbox><xmin>{box[0]}</xmin><ymin>{box[1]}</ymin>"
            f"<xmax>{box[2]}</xmax><ymax>{box[3]}</ymax></bndbox></object>"
            for name, box in objects
        )
        size = f"<size><width>{WIDTH}</width><height>{HEIGHT}</height></size>"
        write(root / f"Annotations/{stem}.xml", f"<annotation>{size}{entries}</annotation>")
    return write(root / "ImageSets/Main/all.txt", "\r\n".join(photos))


def as_yolo(root, photos):
    names = list(COLOURS)[::-1]
    write(root / "data.yaml", json.dumps({"names": names}))
    for stem, objects in photos.items():
        save(draw(objects), root / f"images/{stem}.png")
        lines = [
            f"{names.index(name)} {(x + right) / 2 / WIDTH:.6f} {(y + bottom) / 2 / HEIGHT:.6f} "
            f"{(right - x) / WIDTH:.6f} {(bottom - y) / HEIGHT:.6f}"
            for name, (x, y, right, bottom) in objects
        ]
        if lines:
            write(root / f"labels/{stem}.txt", "\n".join(lines))
    return root
