"""The photos that a model has learnt from, which no score of it may include."""

import base64
import hashlib
import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from cmtmae_mm.data.decode import digest_of
from cmtmae_mm.labels.holdout import classes_in, twin_name
from cmtmae_mm.labels.samples import Sample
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
    """A set of photos, as short digests of their bytes and of the names that their twins share."""

    digests: frozenset[bytes] = frozenset()

    @classmethod
    def of_samples(cls, samples: Iterable[Sample], classes: Sequence[str]) -> "TrainedPhotos":
        digests: set[bytes] = set()
        for sample in samples:
            digests.update(_short_digests(sample, classes))
        return cls(frozenset(digests))

    @classmethod
    def of_model(cls, model: TaskModel) -> "TrainedPhotos":
        """Returns the photos that a model records, or else those of the labels beside it."""
        if model.trained_on is not None:
            return cls.unpacked(model.trained_on)
        labels = labels_beside(model.source)
        if labels:
            return cls.of_samples(labels["data_list"], labels["metainfo"]["classes"])
        warn(
            f"{model.source} does not record its training photos, so they cannot be left out of "
            "a score."
        )
        return cls()

    @classmethod
    def of_sources(cls, sources: Iterable[str | None]) -> "TrainedPhotos":
        """Returns the photos of the starts and teachers that are, or began as, tuned models."""
        trained = cls()
        for source in filter(None, sources):
            path = local_path(source)  # it may be gone when a run resumes
            model = find_model(path)
            if model:
                trained |= cls.of_model(model)
            elif path.exists() and not public_name(source):
                trained |= cls.unpacked(read_encoder(source).spec.trained_on)
        return trained

    @classmethod
    def unpacked(cls, text: str) -> "TrainedPhotos":
        """Undoes `packed`."""
        joined = base64.b64decode(text)
        starts = range(0, len(joined), DIGEST_BYTES)
        return cls(frozenset(joined[start : start + DIGEST_BYTES] for start in starts))

    def packed(self) -> str:
        """Returns the text that files hold, which does not depend on the order of the photos."""
        return base64.b64encode(b"".join(sorted(self.digests))).decode()

    def holds(self, sample: Sample, classes: Sequence[str]) -> bool:
        """Tells whether the sample shows one of these photos, or a copy or twin of one."""
        if not self.digests:
            return False
        return not self.digests.isdisjoint(_short_digests(sample, classes))

    def new_among(self, samples: Iterable[Sample], classes: Sequence[str]) -> list[Sample]:
        return [sample for sample in samples if not self.holds(sample, classes)]

    def __or__(self, other: "TrainedPhotos") -> "TrainedPhotos":
        return TrainedPhotos(self.digests | other.digests)


NO_PHOTOS = TrainedPhotos()


def _short_digests(sample: Sample, classes: Sequence[str]) -> list[bytes]:
    digests = []
    path = Path(sample["img_path"])
    if "digest" in sample or path.is_file():  # saved labels may lack the digest
        digests.append(bytes.fromhex(sample.get("digest") or digest_of(path)))
    twin = twin_name(sample)
    if twin:
        # The classes are part of the key: in two classes, such files only happen to share a name.
        labels = classes_in(sample) if "gt_label" in sample else set()
        class_names = sorted(classes[label] for label in labels)
        key = json.dumps([twin, *class_names])
        digests.append(hashlib.sha256(key.encode()).digest())
    return [digest[:DIGEST_BYTES] for digest in digests]
