"""What the contenders share: seeded teacher weights, photos and sizes."""

import json
from collections.abc import Callable
from itertools import cycle, islice
from pathlib import Path
from typing import NamedTuple

import open_clip
import torch

from cmtmae_mm.data.decode import read_image
from cmtmae_mm.data.sources.samples import sample_photos

TEACHER = "ViT-B-16-quickgelu"
PHOTO_SIZE, PHOTO_COUNT = (500, 375), 56  # ImageNet's commonest size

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
    def teacher(self) -> str:
        return f"local-dir:{self.scratch / 'clip'}"

    @property
    def teacher_file(self) -> Path:
        return self.scratch / "clip" / "open_clip_pytorch_model.bin"

    def photos(self, count: int) -> list[Path]:
        """JPEG files, repeated if there are too few."""
        return list(islice(cycle(sorted(self.images.rglob("*.[jJ][pP]*[gG]"))), count))


def prepare(setting: Setting) -> None:
    """Speed does not depend on the teacher's values, so nothing is downloaded."""
    config = open_clip.get_model_config(TEACHER)
    config["text_cfg"] = {"vocab_size": 64, "width": 64, "heads": 1, "layers": 1}
    folder = setting.teacher_file.parent
    folder.mkdir()
    (folder / "open_clip_config.json").write_text(json.dumps({"model_cfg": config}))
    torch.manual_seed(0)
    torch.save(open_clip.CLIP(**config).state_dict(), setting.teacher_file)
    if setting.images.parent == setting.scratch:
        setting.images.mkdir()
        photos = sample_photos()
        for index in range(PHOTO_COUNT):
            photo = read_image(photos.path(index % len(photos))).resize(PHOTO_SIZE)
            photo.save(setting.images / f"{index}.jpg", quality=95)
