"""The photos that a model has learnt from, which no score of it may include."""

import base64
import hashlib
import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from cmtmae_mm.data.digests import digest_of
from cmtmae_mm.labels.samples import Sample
from cmtmae_mm.labels.split import classes_in, twin_name
from cmtmae_mm.migrations import labels_beside
from cmtmae_mm.runtime.console import warn
from cmtmae_mm.weights.downloads import local_path
from cmtmae_mm.weights.encoder_file import read_encoder
from cmtmae_mm.weights.model_file import TaskModel, find_model
from cmtmae_mm.weights.public import public_name

# Beside a million trained photos, one new photo in 280 million is taken for one of them.
DIGEST_BYTES = 6


@dataclass(frozen=True)
class TrainedPhotos:
    """Short digests of the photos' bytes, and of the names that their twins share."""

    digests: frozenset[bytes] = frozenset()

    @classmethod
    def of_samples(cls, samples: Iterable[Sample], classes: Sequence[str]) -> "TrainedPhotos":
        return cls(frozenset(digest for sample in samples for digest in _digests(sample, classes)))

    @classmethod
    def of_model(cls, model: TaskModel) -> "TrainedPhotos":
        if model.trained_on is None:
            return _from_work_folder(model.source)
        return cls.unpacked(model.trained_on)

    @classmethod
    def of_sources(cls, sources: Iterable[str | None]) -> "TrainedPhotos":
        """The photos of those starts and teachers that are, or began as, fine-tuned models."""
        trained = cls()
        for source in filter(None, sources):
            path = local_path(source)  # a begun run's may be gone
            if model := find_model(path):
                trained |= cls.of_model(model)
            elif path.exists() and not public_name(source):
                trained |= cls.unpacked(read_encoder(source).spec.trained_on)
        return trained

    @classmethod
    def unpacked(cls, text: str) -> "TrainedPhotos":
        joined = base64.b64decode(text)
        starts = range(0, len(joined), DIGEST_BYTES)
        return cls(frozenset(joined[start : start + DIGEST_BYTES] for start in starts))

    def packed(self) -> str:
        """The text that files hold, which does not depend on the order of the photos."""
        return base64.b64encode(b"".join(sorted(self.digests))).decode()

    def holds(self, sample: Sample, classes: Sequence[str]) -> bool:
        return bool(self.digests) and not self.digests.isdisjoint(_digests(sample, classes))

    def new_among(self, samples: Iterable[Sample], classes: Sequence[str]) -> list[Sample]:
        return [sample for sample in samples if not self.holds(sample, classes)]

    def __or__(self, other: "TrainedPhotos") -> "TrainedPhotos":
        return TrainedPhotos(self.digests | other.digests)


NO_PHOTOS = TrainedPhotos()


def _digests(sample: Sample, classes: Sequence[str]) -> list[bytes]:
    path = Path(sample["img_path"])
    digests = []
    if "digest" in sample or path.is_file():  # saved labels may lack it
        digests.append(bytes.fromhex(sample.get("digest") or digest_of(path)))
    if twin := twin_name(sample):  # twins in two classes only share a file name
        labels = classes_in(sample) if "gt_label" in sample else set()
        key = json.dumps([twin, *sorted(classes[label] for label in labels)])
        digests.append(hashlib.sha256(key.encode()).digest())
    return [digest[:DIGEST_BYTES] for digest in digests]


def _from_work_folder(model: Path) -> TrainedPhotos:
    """For a model that records no photos itself."""
    saved = labels_beside(model)
    if saved:
        return TrainedPhotos.of_samples(saved["data_list"], saved["metainfo"]["classes"])
    warn(f"{model} does not record its training photos, so they cannot be left out of a score.")
    return NO_PHOTOS
