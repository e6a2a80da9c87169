"""The one image source: names in a fixed order, and where each one's bytes are."""

import copy
import hashlib
import os
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from importlib.resources import files
from pathlib import Path
from typing import NamedTuple

from cmtmae_mm.data.decode import AS_STORED, Member
from cmtmae_mm.image_options import ImageOptions

KINDS_SUMMARISED = 6  # of the files that were passed over
SAMPLE_PHOTOS = (
    "astronaut.png",
    "chelsea.png",
    "coffee.png",
    "rocket.jpg",
    "motorcycle_left.png",
    "camera.png",
    "coins.png",
    "hubble_deep_field.jpg",
    "ihc.png",
    "retina.jpg",
    "brick.png",
    "grass.png",
    "gravel.png",
    "moon.png",
)


class Span(NamedTuple):
    """Where an image lies in a tar shard."""

    shard_length: int  # of the start of the image's name that is the shard's
    offset: int
    size: int


NO_SPAN = Span(0, 0, 0)  # that of a file of its own
SPAN_FIELDS = len(NO_SPAN)


class ImageFiles(Sequence[str]):
    """The names of images, relative to `root`. One in a tar shard is called `SHARD/MEMBER`.

    They are packed into flat buffers. A list of strings would be copied into every forked
    worker as its reference counts change.

    Args:
        note: A remark on the range, for the summary.
        has_simple_crops: Crop from the photo itself, never a reduced copy, and centrally in a
            strip.
    """

    def __init__(
        self,
        root: Path,
        names: Iterable[str] = (),
        reading: ImageOptions = AS_STORED,
        note: str = "",
        has_simple_crops: bool = False,
    ) -> None:
        self.root = root
        self.reading = reading
        self.note = note
        self.has_simple_crops = has_simple_crops
        self.passed_over: Counter[str] = Counter()  # the other files, by their suffix or a reason
        self._clear()
        for name in names:
            self.append(name)

    def _clear(self) -> None:
        self.packed_names = bytearray()
        self.name_ends = array("q", [0])  # name i lies between entries i and i + 1
        self.spans = array("q")  # each image's `Span`, up to the last image that has one

    def append(self, name: str, span: Span = NO_SPAN) -> None:
        if span != NO_SPAN:
            skipped_fields = SPAN_FIELDS * len(self) - len(self.spans)
            self.spans.extend([0] * skipped_fields)
            self.spans.extend(span)
        self.packed_names += os.fsencode(name)
        self.name_ends.append(len(self.packed_names))

    def __len__(self) -> int:
        return len(self.name_ends) - 1

    def __getitem__(self, index: int) -> str:  # type: ignore[override]
        index = range(len(self))[index]  # as in a list, it may be negative or raise `IndexError`
        name = self.packed_names[self.name_ends[index] : self.name_ends[index + 1]]
        return os.fsdecode(bytes(name))

    def span(self, index: int) -> Span:
        fields = self.spans[SPAN_FIELDS * index : SPAN_FIELDS * (index + 1)]
        return Span._make(fields) if fields else NO_SPAN

    def path(self, index: int) -> Path:
        return self.root / self[index]

    def source(self, index: int) -> Path | Member:
        """Returns the image in the form that the decoder takes."""
        name = self[index]
        span = self.span(index)
        if span == NO_SPAN:
            return self.root / name
        shard = self.root / name[: span.shard_length]
        return Member(shard, name[span.shard_length + 1 :], span.offset, span.size)

    def sources(self) -> Iterator[Path | Member]:
        return map(self.source, range(len(self)))

    def read_with(self, reading: ImageOptions, note: str = "") -> "ImageFiles":
        """Returns the same files under other options."""
        files = copy.copy(self)
        files.reading = reading
        files.note = note or self.note
        return files

    def taken(self, indices: Iterable[int]) -> "ImageFiles":
        """Returns the files at these indices, in that order."""
        files = copy.copy(self)
        files._clear()
        for index in indices:
            files.append(self[index], self.span(index))
        return files

    def spread(self, limit: int) -> "ImageFiles":
        """Returns at most `limit` of the files, evenly spaced."""
        return self.taken(evenly_spaced(len(self), limit))

    def fingerprint(self) -> str:
        """Returns a short text that changes with the names and their order."""
        return f"{len(self)} files, {hashlib.sha256(self.packed_names).hexdigest()[:8]}"

    def summary(self) -> str:
        """Returns one line on how many images there are, and what was passed over."""
        parts = [f"{len(self):,} images in {self.root}"]
        if self.passed_over:
            commonest = self.passed_over.most_common(KINDS_SUMMARISED)
            kinds = ", ".join(f"{count:,} {kind}" for kind, count in commonest)
            parts.append(f"passed over {self.passed_over.total():,} ({kinds})")
        if self.note:
            parts.append(self.note)
        return "; ".join(parts)


def evenly_spaced(length: int, limit: int) -> Iterator[int]:
    """Yields at most `limit` indices below `length`, starting at 0."""
    count = min(limit, length)
    return (step * length // count for step in range(count))


def sample_photos() -> ImageFiles:
    return ImageFiles(Path(str(files("skimage") / "data")), SAMPLE_PHOTOS)
