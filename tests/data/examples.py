"""Small images and files whose content the tests know."""

import io
import tarfile

import numpy as np
from PIL import Image

from cmtmae_mm.data.decode import read_image
from cmtmae_mm.data.ranges import files_for_training
from cmtmae_mm.data.sources.gather import gather
from cmtmae_mm.image_options import ImageOptions

RGB = np.random.default_rng(0).integers(0, 256, (40, 48, 3), np.uint8)
RGB[0, :2] = [[0] * 3, [255] * 3]
GREY = RGB[..., 0]
TWELVE_BITS = (RGB * (4095 / 255)).round().astype("u2")
HEIGHTS = (GREY / 255 * 89 - 1).astype("f4")
SIX = np.dstack([GREY // 2, RGB[..., ::-1], GREY // 3, GREY // 4])  # bands 4, 3 and 2 are RGB
BANDS = dict(photometric="minisblack", planarconfig="contig")


def chosen_reading(images, **given):
    """Returns the options with which pre-training would read the images."""
    return files_for_training(gather(images), ImageOptions(), ImageOptions(**given)).reading


def picture(images, **given):
    """Returns the first of the images, as pre-training would see it."""
    return np.asarray(read_image(gather(images).source(0), chosen_reading(images, **given)))


def as_rgb(clean):
    return np.asarray(Image.fromarray(clean).convert("RGB"))


def touch(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()
    return root


def write_shard(path, content, tar_format=tarfile.PAX_FORMAT):
    with tarfile.open(path, "w", format=tar_format) as archive:
        for name, data in content.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return path
