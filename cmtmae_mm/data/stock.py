"""A stock data set behind the interface of `ImageCrops`."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from mmpretrain.structures import DataSample
from torch.utils.data import Dataset

from cmtmae_mm.data.decode import DamagedImage
from cmtmae_mm.data.loading import load_or_substitute
from cmtmae_mm.data.sampler import Draw, seed_transforms
from cmtmae_mm.data.sources.files import ImageFiles, evenly_spaced
from cmtmae_mm.errors import UserError, first_line

FILES_LISTED = 1024  # listing all would take long
FILES_CHECKED = 8  # to see whether the images are files at all


class StockBatches(Dataset):
    """Gives a stock data set's batch for a list of draws.

    The pipeline is seeded for each draw, so that neither workers nor resuming change a crop.
    """

    def __init__(self, dataset: Any, collate: Callable, seed: int) -> None:
        self.dataset = dataset
        self.collate = collate
        self.seed = seed

    def __getitem__(self, draws: Sequence[Draw]) -> dict[str, Any]:
        loaded = load_or_substitute(self._sample, draws, len(self.dataset))
        return {**self.collate(loaded.samples), "damaged": loaded.damaged}

    def some_files(self) -> ImageFiles | None:
        """Returns evenly spaced images of the data set, or None if they are not files."""
        indices = evenly_spaced(len(self.dataset), FILES_LISTED)
        paths = [os.path.abspath(self._path(index)) for index in indices]
        if not any(os.path.isfile(path) for path in paths[:FILES_CHECKED]):
            return None
        root = os.path.commonpath([os.path.dirname(path) for path in paths])
        return ImageFiles(Path(root), [os.path.relpath(path, root) for path in paths])

    def _sample(self, draw: Draw) -> dict[str, Any]:
        seed_transforms(self.seed, draw.image, draw.visit)
        try:
            sample = self.dataset[draw.image]
        except Exception as error:  # transforms raise all kinds on a damaged file
            name = self._path(draw.image) or f"Sample {draw.image}"
            raise DamagedImage(f"{name} fails in the pipeline: {first_line(error)}.") from error
        if not isinstance(sample, dict) or "inputs" not in sample:
            raise UserError(
                "The training samples have no `inputs`. End the pipeline with PackInputs."
            )
        return {"data_samples": DataSample(), **sample}

    def _path(self, index: int) -> str:
        """Returns the image's path, or "" if the data set does not tell it."""
        if not hasattr(self.dataset, "get_data_info"):
            return ""
        return str(self.dataset.get_data_info(index).get("img_path") or "")
