"""A small generated set, in COCO's and ADE20K's layouts: one red box on grey in each photo."""

import json
from importlib import import_module
from importlib.util import find_spec

import numpy as np
from PIL import Image

SPLITS = {"train2017": "training", "val2017": "validation"}


def make_shapes(root, mask_values=(1, 23)):
    """The masks have these values for grey and red; by default ADE20K's wall and painting."""
    random = np.random.default_rng(0)
    for coco, ade in SPLITS.items():
        coco_photos = root / coco
        ade_photos = root / "images" / ade
        ade_masks = root / "annotations" / ade
        for folder in (coco_photos, ade_photos, ade_masks):
            folder.mkdir(parents=True)
        images, annotations = [], []
        for index in range(1, 5 if ade == "training" else 3):
            x, y = random.integers(4, 30, 2).tolist()
            width, height = random.integers(30, 60, 2).tolist()
            labels = np.ones((96, 128), np.uint8)
            labels[y : y + height, x : x + width] = 2
            photo = Image.fromarray(np.uint8([[0] * 3, [128] * 3, [255, 0, 0]])[labels])
            photo.save(coco_photos / f"{index}.jpg")
            photo.save(ade_photos / f"ADE_{index}.jpg")
            mask = np.uint8([0, *mask_values])[labels]
            Image.fromarray(mask).save(ade_masks / f"ADE_{index}.png")
            outline = [x, y, x + width, y, x + width, y + height, x, y + height]
            shape = dict(bbox=[x, y, width, height], segmentation=[outline], area=width * height)
            images.append(dict(id=index, file_name=f"{index}.jpg", height=96, width=128))
            annotations.append(dict(id=index, image_id=index, category_id=1, iscrowd=0, **shape))
        content = dict(info={}, images=images, annotations=annotations, categories=_categories())
        (root / f"annotations/instances_{coco}.json").write_text(json.dumps(content))
    return root


def _categories():
    """The configs' heads have COCO's 80 classes, and mmdet looks them up by name."""
    if not find_spec("mmdet"):
        return []
    import_module("cmtmae_mm.compat.mmcv_ops")
    from mmdet.datasets import CocoDataset

    return [dict(id=id, name=name) for id, name in enumerate(CocoDataset.METAINFO["classes"], 1)]
