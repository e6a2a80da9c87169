"""The data set and the image loader that OpenMMLab configs name by their types."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from mmpretrain.datasets import BaseDataset
from mmpretrain.registry import DATASETS, TRANSFORMS

from cmtmae_mm.data.decode import read_pixels
from cmtmae_mm.data.sources.folders import find_images
from cmtmae_mm.errors import UserError, some
from cmtmae_mm.image_options import ImageOptions
from cmtmae_mm.labels.class_folders import labels_of, shared_classes


@DATASETS.register_module()
class ClassFolders(BaseDataset):
    """The images in `data_root/split/CLASS/`. Every split must have the classes of `train_split`.

    The classes are numbered in the order of `classes`, or else of their names as text.
    """

    def __init__(
        self, data_root: str, split: str, train_split: str = "train", **options: Any
    ) -> None:
        self.split = split
        self.train_split = train_split
        super().__init__(ann_file="", data_root=data_root, **options)

    def load_data_list(self) -> list[dict]:
        files = find_images(Path(self.data_root, self.split))
        if self.split == self.train_split:
            train_files = files
        else:
            train_files = find_images(Path(self.data_root, self.train_split))
        folders = shared_classes(train_files, files)
        classes = self._metainfo.setdefault("classes", tuple(folders))
        if sorted(classes) != folders:
            raise UserError(
                f"The config names the classes {some(classes)}, and {files.root} has the folders "
                f"{some(folders)}. Name the same ones, or none."
            )
        return [
            {"img_path": str(files.root / name), "gt_label": label}
            for name, label in zip(files, labels_of(files, classes), strict=True)
        ]

    def renumber(self, classes: Sequence[str]) -> None:
        """Numbers the same classes in this order."""
        if tuple(classes) != tuple(self._metainfo["classes"]):
            self._metainfo["classes"] = tuple(classes)
            self._fully_initialized = False
            self.full_init()


@TRANSFORMS.register_module()
class LoadAsDisplayed:
    """Decodes as pre-training does, into the BGR array that OpenMMLab's transforms expect.

    Where a sample is a tile, only the part under its key `window` is read. An inferencer's array,
    which has no path, is left as it is.

    Args:
        bands: The bands to read, as for --bands.
        range: The values that become black and white, as for --range. By default, those are the
            limits of each file's type.
    """

    def __init__(self, bands: Sequence[int] | None = None, range: Any = None) -> None:
        self.reading = ImageOptions.of({"bands": bands, "range": range})

    def __call__(self, results: dict) -> dict:
        if results.get("img_path") is None:
            return results
        pixels = read_pixels(Path(results["img_path"]), self.reading, results.get("window"))
        image = as_bgr(pixels)
        return {**results, "img": image, "img_shape": image.shape[:2], "ori_shape": image.shape[:2]}


def as_bgr(pixels: np.ndarray) -> np.ndarray:
    """Returns a copy of RGB pixels as BGR. Any other number of bands keeps its order."""
    if pixels.shape[2] == 3:
        pixels = pixels[..., ::-1]
    return pixels.copy()
