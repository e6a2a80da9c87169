"""Loads batches from images of which some may be damaged.

Inference leaves a damaged image out. Training puts another in its place, so that every rank keeps
full batches.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from random import Random
from typing import Any, NamedTuple, TypeVar

from torch.utils.data import DataLoader, Dataset

from cmtmae_mm.data.bands import WrongBands
from cmtmae_mm.data.decode import DamagedImage
from cmtmae_mm.data.sampler import Draw
from cmtmae_mm.errors import UserError
from cmtmae_mm.runtime.console import warn
from cmtmae_mm.runtime.workers import loader_workers, workers_that_fit

_Item = TypeVar("_Item")

MAX_SUBSTITUTES = 100  # that are tried for one draw


def load_batches(
    load: Callable[[int], _Item], count: int, batch_size: int, image_bytes: int, forks: bool = True
) -> Iterator[dict[int, _Item]]:
    """Yields `load` of each index below `count`, in order and by index. No batch is empty.

    With `forks`, loader workers do the loading.
    """
    workers = min(loader_workers(), count // batch_size) if forks else 0
    loader = DataLoader(
        _Attempts(load),
        batch_size,
        sampler=range(count),
        num_workers=workers_that_fit(workers, batch_size * image_bytes),
        collate_fn=dict,
    )
    skipped = 0
    for attempts in loader:
        batch = {}
        for index, outcome in attempts.items():
            if isinstance(outcome, DamagedImage):
                warn(f"Skipped: {outcome}")
                skipped += 1
            elif isinstance(outcome, UserError):
                raise outcome
            else:
                batch[index] = outcome
        if batch:
            yield batch
    if skipped:
        warn(f"Skipped {skipped:,} of the {count:,} images, which cannot be read.")


@dataclass
class _Attempts(Dataset):
    """Returns a `UserError` instead of raising it, since a worker would wrap it in a traceback."""

    load: Callable[[int], Any]

    def __getitem__(self, index: int) -> tuple[int, Any]:
        try:
            return index, self.load(index)
        except UserError as error:
            return index, error


class FullBatch(NamedTuple):
    """A training batch in which other images have replaced the damaged ones."""

    draws: list[Draw]  # those that were used
    samples: list[Any]
    damaged: dict[int, str]  # the reason, by the image's index


def load_or_substitute(
    load: Callable[[Draw], Any], draws: Sequence[Draw], images: int
) -> FullBatch:
    """Loads each draw, or else another of the `images`, which depends on that draw alone."""
    batch = FullBatch(draws=[], samples=[], damaged={})
    for wanted in draws:
        draw = wanted
        for attempt in range(MAX_SUBSTITUTES):
            try:
                batch.samples.append(load(draw))
                batch.draws.append(draw)
                break
            # The bands were checked on a sample of the set, so a file with others is a stray.
            except (DamagedImage, WrongBands) as error:
                reason = str(error)
                batch.damaged[draw.image] = reason
                substitute = Random(f"{wanted}/{attempt}").randrange(images)
                draw = Draw(substitute, wanted.visit)
        else:
            raise UserError(f"No readable image after {MAX_SUBSTITUTES} tries. {reason}")
    return batch
