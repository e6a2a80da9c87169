"""Goes through images in order, in loader workers, and passes over the damaged ones."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

from torch.utils.data import DataLoader, Dataset

from cmtmae_mm.data.decode import DamagedImage
from cmtmae_mm.errors import UserError
from cmtmae_mm.runtime.console import warn
from cmtmae_mm.runtime.workers import loader_workers, workers_that_fit

T = TypeVar("T")


@dataclass
class _Attempts(Dataset):
    load: Callable[[int], Any]

    def __getitem__(self, index: int) -> tuple[int, Any]:
        try:
            return index, self.load(index)
        except UserError as error:  # a worker would wrap it in its traceback
            return index, error


def load_batches(
    load: Callable[[int], T], count: int, batch_size: int, image_bytes: int, forks: bool = True
) -> Iterator[dict[int, T]]:
    """`load` of each index below `count`. No batch is empty."""
    wanted = min(loader_workers(), count // batch_size) if forks else 0
    workers = workers_that_fit(wanted, batch_size * image_bytes)
    options: Any = {"sampler": range(count), "num_workers": workers, "collate_fn": dict}
    skipped = 0
    for batch in DataLoader(_Attempts(load), batch_size, **options):
        for index in [index for index, item in batch.items() if isinstance(item, UserError)]:
            if not isinstance(error := batch.pop(index), DamagedImage):
                raise error
            warn(f"Skipped: {error}")
            skipped += 1
        if batch:
            yield batch
    if skipped:
        warn(f"Skipped {skipped:,} of the {count:,} images, which cannot be read.")
