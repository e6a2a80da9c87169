"""The one image source: names in a fixed order, and where each one's bytes are."""

import copy
import hashlib
import os
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from cmtmae_mm.data.decode import AS_STORED, Member
from cmtmae_mm.image_options import ImageOptions

Span = tuple[int, int, int]  # the length of the shard's part of the name, the offset and the size
NO_SPAN = (0, 0, 0)


class ImageFiles(Sequence[str]):
    """Paths relative to `root`. An image in a tar shard is called `SHARD/MEMBER`.

    They are packed into flat buffers. A list of strings would be copied into every forked
    worker as its reference counts change.
    """

    def __init__(
        self,
        root: Path,
        names: Iterable[str] = (),
        reading: ImageOptions = AS_STORED,
        note: str = "",
        has_simple_crops: bool = False,
    ) -> None:
        self.root, self.reading, self.note = root, reading, note
        # Simple crops come from the photo itself, never a reduced copy, and are centred in a strip.
        self.has_simple_crops = has_simple_crops
        self.passed_over: Counter[str] = Counter()
        self.text, self.ends, self.spans = bytearray(), array("q", [0]), array("q")
        for name in names:
            self.append(name)

    def append(self, name: str, span: Span = NO_SPAN) -> None:
        if span != NO_SPAN:
            self.spans.extend([0] * (3 * len(self) - len(self.spans)))
            self.spans.extend(span)
        self.text += os.fsencode(name)
        self.ends.append(len(self.text))

    def __len__(self) -> int:
        return len(self.ends) - 1

    def __getitem__(self, index: int) -> str:  # type: ignore[override]
        index = range(len(self))[index]
        return os.fsdecode(bytes(self.text[self.ends[index] : self.ends[index + 1]]))

    def span(self, index: int) -> Span:
        cut, offset, size = self.spans[3 * index : 3 * index + 3] or NO_SPAN
        return cut, offset, size

    def path(self, index: int) -> Path:
        return self.root / self[index]

    def source(self, index: int) -> Path | Member:
        """What the decoder takes."""
        (cut, offset, size), name = self.span(index), self[index]
        return (
            Member(self.root / name[:cut], name[cut + 1 :], offset, size)
            if cut
            else self.root / name
        )

    def sources(self) -> Iterator[Path | Member]:
        return map(self.source, range(len(self)))

    def fingerprint(self) -> str:
        return f"{len(self)} files, {hashlib.sha256(self.text).hexdigest()[:8]}"

    def read_with(self, reading: ImageOptions, note: str = "") -> "ImageFiles":
        """The same files under other options. `note` joins the summary."""
        files = copy.copy(self)
        files.reading, files.note = reading, note or self.note
        return files

    def taken(self, indices: Iterable[int]) -> "ImageFiles":
        part = copy.copy(self)
        part.text, part.ends, part.spans = bytearray(), array("q", [0]), array("q")
        for index in indices:
            part.append(self[index], self.span(index))
        return part

    def spread(self, limit: int) -> "ImageFiles":
        """At most `limit` of the files, evenly spaced."""
        count = min(limit, len(self))
        return self.taken(i * len(self) // count for i in range(count))

    def summary(self) -> str:
        others = ", ".join(f"{count:,} {kind}" for kind, count in self.passed_over.most_common(6))
        passed = others and f"passed over {self.passed_over.total():,} ({others})"
        return "; ".join(filter(None, (f"{len(self):,} images in {self.root}", passed, self.note)))
