"""The photos that a teacher labels."""

from collections import Counter
from pathlib import Path
from random import Random

from cmtmae_mm.data.decode import DamagedImage
from cmtmae_mm.data.digests import digest_of
from cmtmae_mm.data.sources.folders import SUFFIXES, walk
from cmtmae_mm.data.sources.photos import gather_photos, loose_paths
from cmtmae_mm.errors import UserError
from cmtmae_mm.finetuning.labelled import Labelled
from cmtmae_mm.finetuning.request import FinetuneRequest
from cmtmae_mm.labels.photos import photos_of
from cmtmae_mm.labels.samples import Sample, photo_sample
from cmtmae_mm.labels.split import identities
from cmtmae_mm.runtime.console import Progress, warn


def read_unlabelled(
    request: FinetuneRequest, labels: Labelled, most: int
) -> tuple[list[Sample], str]:
    """A random choice, and a line about it. None is a labelled photo, or its copy or twin."""
    paths = loose_paths(gather_photos(request.unlabelled or (), request.exclude), "--unlabelled")
    Random(request.seed).shuffle(paths)
    scored, trained = (
        {key for s in own for key in identities(s)} for own in (labels.val, labels.train)
    )
    for split in labels.unused:  # a test split may lack labels
        is_folder = split.path.is_dir()
        spared = (
            map(split.path.joinpath, walk(split.path, Counter(), SUFFIXES))
            if is_folder
            else photos_of(split)
        )
        scored.update(
            *(
                identities({"img_path": str(path), "digest": digest_of(path)})
                for path in spared
                if path.is_file()
            )
        )
    photos: list[Sample] = []
    left_out = {"are scored": 0, "have labels": 0, "are damaged": 0}
    for path in Progress(paths, desc="Checking photos"):
        if len(photos) == most:
            break
        try:
            keys = identities(sample := photo_sample(Path(path)))
        except DamagedImage as error:
            warn(f"Skipped: {error}")
            left_out["are damaged"] += 1
            continue
        if scored.intersection(keys) or trained.intersection(keys):
            left_out["are scored" if scored.intersection(keys) else "have labels"] += 1
        else:
            photos.append(sample)
    reasons = ", ".join(f"{count:,} that {why}" for why, count in left_out.items() if count)
    if not photos:
        raise UserError(f"--unlabelled has no photo to teach with: only {reasons}.")
    note = f"{len(photos):,} of {len(paths):,} photos" + f"; left out {reasons}" * bool(reasons)
    return photos, note + "; that is the limit on this hardware" * (len(photos) == most)
