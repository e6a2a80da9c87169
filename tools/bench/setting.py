"""What the contenders share: the form of their work, seeded teacher weights, photos and sizes."""

import json
from collections.abc import Callable
from itertools import cycle, islice
from pathlib import Path
from typing import NamedTuple

import open_clip
import torch

from cmtmae_mm.data.decode import read_image
from cmtmae_mm.data.sources.files import sample_photos

TEACHER = "ViT-B-16-quickgelu"
PHOTO_SIZE = (500, 375)  # ImageNet's commonest
PHOTO_COUNT = 56

# A contender's work. It calls its argument after each step, which ends it by raising.
Work = Callable[[Callable[[], None]], None]


def repeated(step: Callable[[], object]) -> Work:
    def work(step_done: Callable[[], None]) -> None:
        while True:
            step()
            step_done()

    return work


class Setting(NamedTuple):
    scratch: Path
    images: Path
    batch_size: int  # masked crops in a step
    compile_blocks: bool

    @property
    def teacher_file(self) -> Path:
        return self.scratch / "clip" / "open_clip_pytorch_model.bin"

    @property
    def teacher(self) -> str:
        """The teacher's name for open_clip."""
        return f"local-dir:{self.teacher_file.parent}"

    def photos(self, count: int) -> list[Path]:
        """Returns that many JPEG files, repeated if there are too few."""
        files = sorted(self.images.rglob("*.[jJ][pP]*[gG]"))
        return list(islice(cycle(files), count))


def write_teacher(file: Path) -> None:
    """Writes CLIP with seeded weights, since its speed does not depend on their values."""
    config = open_clip.get_model_config(TEACHER)
    config["text_cfg"] = {"vocab_size": 64, "width": 64, "heads": 1, "layers": 1}
    file.parent.mkdir()
    file.with_name("open_clip_config.json").write_text(json.dumps({"model_cfg": config}))
    torch.manual_seed(0)
    torch.save(open_clip.CLIP(**config).state_dict(), file)


def write_photos(folder: Path) -> None:
    samples = sample_photos()
    photos = [read_image(samples.path(index)).resize(PHOTO_SIZE) for index in range(len(samples))]
    folder.mkdir()
    for index, photo in enumerate(islice(cycle(photos), PHOTO_COUNT)):
        photo.save(folder / f"{index}.jpg", quality=95)
