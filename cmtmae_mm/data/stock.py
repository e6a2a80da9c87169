"""A stock data set behind the interface of `ImageCrops`."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from mmpretrain.structures import DataSample
from torch.utils.data import Dataset

from cmtmae_mm.data.decode import DamagedImage
from cmtmae_mm.data.sampler import Draw, seed_transforms
from cmtmae_mm.data.sources.files import ImageFiles
from cmtmae_mm.data.substitutes import load_or_substitute
from cmtmae_mm.errors import UserError, first_line

FILES_LISTED = 1024


class StockBatches(Dataset):
    """Seeds the pipeline for each draw, so that neither workers nor resuming change a crop."""

    def __init__(self, dataset: Any, collate: Callable, seed: int) -> None:
        self.dataset, self.collate, self.seed = dataset, collate, seed

    def __getitem__(self, draws: Sequence[Draw]) -> dict[str, Any]:
        _, samples, damaged = load_or_substitute(self._sample, draws, len(self.dataset))
        return {**self.collate(samples), "damaged": damaged}

    def _sample(self, draw: Draw) -> dict[str, Any]:
        seed_transforms(self.seed, *draw)
        try:
            sample = self.dataset[draw.image]
        except Exception as error:  # transforms raise all kinds on a damaged file
            name = _path_of(self.dataset, draw.image) or f"Sample {draw.image}"
            raise DamagedImage(f"{name} fails in the pipeline: {first_line(error)}.") from error
        if not isinstance(sample, dict) or "inputs" not in sample:
            raise UserError(
                "The training samples have no `inputs`. End the pipeline with PackInputs."
            )
        return {"data_samples": DataSample(), **sample}

    def some_files(self) -> ImageFiles | None:
        """Evenly spaced ones, if the images are files. Listing all would take long."""
        count = min(FILES_LISTED, len(self.dataset))
        indices = (i * len(self.dataset) // count for i in range(count))
        paths = [os.path.abspath(_path_of(self.dataset, index)) for index in indices]
        if not any(map(os.path.isfile, paths[:8])):
            return None
        root = os.path.commonpath([os.path.dirname(path) for path in paths])
        return ImageFiles(Path(root), (os.path.relpath(path, root) for path in paths))


def _path_of(dataset: Any, index: int) -> str:
    info = dataset.get_data_info(index) if hasattr(dataset, "get_data_info") else {}
    return str(info.get("img_path") or "")
