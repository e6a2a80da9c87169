"""Typical and diverse rows of a table of features."""

import torch
import torch.nn.functional as F
from torch import Tensor

ITERATIONS, ATTEMPTS, MOST_CLUSTERED = 30, 5, 20_000
NEAR_COPY = 0.1  # the squared distance of unit vectors, at a cosine of 0.95
DISTANCES_AT_ONCE = 2**24


def typical_rows(points: Tensor, known: Tensor, count: int, seed: int) -> list[int]:
    """The nearest to each k-means centre, largest cluster first. `known` are centres that stay.

    None is a near-copy of another or of a known one, so there may be fewer than `count`.
    """
    generator = torch.Generator().manual_seed(seed)
    sample = points[
        torch.randperm(len(points), generator=generator)[: max(MOST_CLUSTERED, 4 * count)]
    ]
    attempts = ATTEMPTS if count * len(sample) <= DISTANCES_AT_ONCE // 4 else 1
    _, centres = min(
        (_k_means(sample, known, count, generator) for _ in range(attempts)),
        key=lambda found: found[0],
    )
    sizes = _nearest(sample, torch.cat([known, centres]))[1].bincount(minlength=len(known) + count)
    is_free = _nearest(points, known)[0] >= NEAR_COPY
    chosen, lengths = [], points.square().sum(1)
    for centre in centres[sizes[len(known) :].argsort(descending=True, stable=True)]:
        if not is_free.any():
            break
        chosen.append(
            row := int((lengths - 2 * points @ centre).where(is_free, torch.inf).argmin())
        )
        is_free &= lengths - 2 * points @ points[row] + lengths[row] >= NEAR_COPY
    return chosen


def on_sphere(features: Tensor) -> Tensor:
    """In place: each channel standardised, so that none rules, and then each row of unit length."""
    deviation, mean = torch.std_mean(features, 0, correction=0)
    features.sub_(mean).div_(deviation.clamp(min=max(1e-3, float(deviation.median()) / 10)))
    return F.normalize(features, eps=1, out=features)


def _k_means(
    points: Tensor, known: Tensor, count: int, generator: torch.Generator
) -> tuple[float, Tensor]:
    """The squared error and the new centres, from a k-means++ start."""
    distances, starts = _nearest(points, known)[0].clamp(max=4), []
    for _ in range(count):
        starts.append(start := points[torch.multinomial(distances + 1e-9, 1, generator=generator)])
        distances = distances.minimum(_nearest(points, start)[0])
    centres = torch.cat([known, *starts])
    for _ in range(ITERATIONS):
        distances, owners = _nearest(points, centres)
        sizes = owners.bincount(minlength=len(centres))[:, None]
        sizes[: len(known)] = 0
        centres = (torch.zeros_like(centres).index_add(0, owners, points) / sizes).where(
            sizes > 0, centres
        )
    return float(distances.sum()), centres[len(known) :]


def _nearest(points: Tensor, centres: Tensor) -> tuple[Tensor, Tensor]:
    """The squared distance to the nearest centre, and its index."""
    if not len(centres):
        return torch.full((len(points),), torch.inf), torch.zeros(len(points), dtype=torch.long)
    lengths, rows = centres.square().sum(1), min(4096, max(1, DISTANCES_AT_ONCE // len(centres)))
    found = [
        (lengths - 2 * part @ centres.T + part.square().sum(1, True)).min(1)
        for part in points.split(rows)
    ]
    return torch.cat([each.values for each in found]).clamp(min=0), torch.cat(
        [each.indices for each in found]
    )
