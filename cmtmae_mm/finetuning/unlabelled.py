"""The photos that a teacher labels."""

from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from random import Random

from cmtmae_mm.data.decode import DamagedImage, digest_of
from cmtmae_mm.data.sources.folders import SUFFIXES, walk
from cmtmae_mm.data.sources.photos import gather_photos, loose_paths
from cmtmae_mm.errors import UserError
from cmtmae_mm.finetuning.labelled import TrainValLabels
from cmtmae_mm.finetuning.request import FinetuneRequest
from cmtmae_mm.labels.holdout import identities
from cmtmae_mm.labels.photos import labelled_photos
from cmtmae_mm.labels.samples import Sample, Split, photo_sample
from cmtmae_mm.runtime.console import Progress, warn


def read_unlabelled(
    request: FinetuneRequest, labels: TrainValLabels, most: int
) -> tuple[list[Sample], str]:
    """Returns a random choice of photos, and a line about it.

    No labelled photo is among them, nor a copy or twin of one.
    """
    paths = loose_paths(gather_photos(request.unlabelled or (), request.exclude), "--unlabelled")
    Random(request.seed).shuffle(paths)
    trained = _identities_of(labels.train)
    scored = _identities_of(labels.val)
    for split in labels.unused:
        scored |= _identities_of(_photos_in(split))

    photos: list[Sample] = []
    left_out = {"are scored": 0, "have labels": 0, "are damaged": 0}
    for path in Progress(paths, desc="Checking photos"):
        if len(photos) == most:
            break
        try:
            photo = photo_sample(Path(path))
        except DamagedImage as error:
            warn(f"Skipped: {error}")
            left_out["are damaged"] += 1
            continue
        keys = identities(photo)
        if scored.intersection(keys):
            left_out["are scored"] += 1
        elif trained.intersection(keys):
            left_out["have labels"] += 1
        else:
            photos.append(photo)

    reasons = ", ".join(f"{count:,} that {why}" for why, count in left_out.items() if count)
    if not photos:
        raise UserError(f"--unlabelled has no photo to teach with: only {reasons}.")
    note = f"{len(photos):,} of {len(paths):,} photos"
    if reasons:
        note += f"; left out {reasons}"
    if len(photos) == most:
        note += "; that is the limit on this hardware"
    return photos, note


def _identities_of(samples: list[Sample]) -> set[object]:
    return {key for sample in samples for key in identities(sample)}


def _photos_in(split: Split) -> list[Sample]:
    paths: Iterable[Path]
    if split.path.is_dir():  # a test split may lack labels
        paths = (split.path / name for name in walk(split.path, Counter(), SUFFIXES))
    else:
        paths = labelled_photos(split)
    return [{"img_path": str(path), "digest": digest_of(path)} for path in paths if path.is_file()]
