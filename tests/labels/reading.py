"""What the tests of labels share: small sets, and ways to read them back."""

from pathlib import Path

import numpy as np
import tifffile
from PIL import Image

from cmtmae_mm.finetuning.labelled import read_labelled
from cmtmae_mm.finetuning.request import FinetuneRequest
from cmtmae_mm.labels.masks import read_masks
from cmtmae_mm.labels.samples import ModelClasses
from tests.finetuning.labelled import save

SMALL = {
    "train": {"a": [("cat", [4, 6, 30, 20])], "b": [("chien é", [10, 8, 50, 60])]},
    "valid": {"c": [("chien é", [1, 2, 9, 8]), ("cat", [40, 30, 70, 50])]},
}
GDAL_NODATA = 42113


def stems(samples):
    return [Path(sample["img_path"]).stem for sample in samples]


def read_as_finetune(task, source, val=None):
    request = FinetuneRequest(task=task, encoder="", train=str(source), val=val and str(val))
    return read_labelled(request, Path(source).parent / ".converted")


def read_back(task, source):
    """Returns the labels in the form that `exports` writes from. A mask is an array of names."""
    labels = read_as_finetune(task, source)

    def content(sample):
        if task == "classify":
            return labels.classes[sample["gt_label"]]
        if task == "segment":
            numbers = np.array(Image.open(sample["seg_map_path"]))
            return np.array(labels.classes, object)[numbers].tolist()
        return [(labels.classes[box["bbox_label"]], box["bbox"]) for box in sample["instances"]]

    def by_stem(samples):
        return {Path(sample["img_path"]).stem: content(sample) for sample in samples}

    return {"train": by_stem(labels.train), "valid": by_stem(labels.val)}


def blob(*levels, dtype=np.uint8):
    """Returns a background of the first level, with a band for each other one."""
    mask = np.full((48, 64), levels[0], dtype)
    for index, level in enumerate(levels[1:]):
        mask[8:40, 8 + 16 * index : 24 + 16 * index] = level
    return mask


def noise(seed, shape=(48, 64)):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (*shape, 3), np.uint8))


def save_and_read_masks(tmp_path, *masks, suffix="png"):
    for index, mask in enumerate(masks):
        save(Image.new("RGB", (64, 48)), tmp_path / f"images/{index}.jpg")
        image = mask if isinstance(mask, Image.Image) else Image.fromarray(mask)
        save(image, tmp_path / f"masks/{index}.{suffix}")
    return read_set(tmp_path)


def write_set(root, masks, no_data=None, photos=None):
    """Writes the masks as GeoTIFF files. The photos are noise unless they are given."""
    tags = [] if no_data is None else [(GDAL_NODATA, "s", 0, str(no_data))]
    (root / "masks").mkdir(parents=True, exist_ok=True)
    for index, mask in enumerate(masks):
        photo = Image.fromarray(photos[index]) if photos else noise(index, mask.shape)
        save(photo, root / f"images/{index:02}.png")
        tifffile.imwrite(root / f"masks/{index:02}.tif", mask, extratags=tags)
    return root


def read_set(root, trained=None):
    """Returns the scheme and the masks' class numbers, for a model with any `trained` scheme."""
    known = trained and ModelClasses(trained.classes, trained.as_recorded())
    scheme, (samples,) = read_masks([root], known=known)
    return scheme, [scheme.read(Path(sample["seg_map_path"])) for sample in samples]
