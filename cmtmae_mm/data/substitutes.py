"""Another image takes a damaged one's place, so that every rank keeps full batches."""

from collections.abc import Callable, Sequence
from random import Random
from typing import Any, NamedTuple

from cmtmae_mm.data.bands import WrongBands
from cmtmae_mm.data.decode import DamagedImage
from cmtmae_mm.data.sampler import Draw
from cmtmae_mm.errors import UserError

MAX_SUBSTITUTES = 100


class Loaded(NamedTuple):
    draws: list[Draw]  # those that were used
    samples: list[Any]
    damaged: dict[int, str]  # image index to reason


def load_or_substitute(load: Callable[[Draw], Any], draws: Sequence[Draw], images: int) -> Loaded:
    loaded = Loaded([], [], {})
    for wanted in draws:
        draw = wanted
        for attempt in range(MAX_SUBSTITUTES):
            try:
                loaded.samples.append(load(draw))
                break
            except (DamagedImage, WrongBands) as error:  # a sample has shown the usual bands
                loaded.damaged[draw.image] = last = str(error)
                draw = Draw(Random(f"{wanted}/{attempt}").randrange(images), wanted.visit)
        else:
            raise UserError(f"No readable image after {MAX_SUBSTITUTES} tries. {last}")
        loaded.draws.append(draw)
    return loaded
