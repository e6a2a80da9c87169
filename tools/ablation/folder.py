"""A study and its work folder: the settings that its runs share, their images and their scores."""

import json
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from ablation.arms import ARMS
from cmtmae_mm import migrations
from cmtmae_mm.data.sources.files import ImageFiles
from cmtmae_mm.data.sources.folders import find_images
from cmtmae_mm.engine.settings import check_unchanged
from cmtmae_mm.errors import UserError
from cmtmae_mm.evaluation.davis.videos import list_videos
from cmtmae_mm.runtime.files import read_json, write_json, write_text

SETTINGS_FILE, SCORES_FILE, SAMPLES_FILE = "settings.json", "scores.json", "samples.json"
SPLIT_FOLDER = "split"
# The options that may not change once a run has saved something.
FIXED_OPTIONS = (
    "tune",
    "model",
    "teacher",
    "init",
    "epochs",
    "batch_size",
    "crops",
    "image_size",
    "images",
    "probe_images",
)

Results = dict[str, list[dict[str, float]]]  # each arm's scores, by seed
Samples = dict[str, list[float]]  # each score's value for every image or object, in percent


@dataclass(kw_only=True)
class Study:
    """The options of tools/study.py, whose help explains them."""

    train: Path
    work_dir: Path
    val: Path | None = None
    tune: int | None = None
    davis: Path | None = None
    finetune: bool = False
    arms: list[str] | None = None
    from_mae: bool = False
    readings: bool = False
    seeds: int = 3
    model: str = "mini"
    image_size: int | None = None
    images: int | None = None
    probe_images: int | None = None
    teacher: str | None = None
    init: str | None = None
    epochs: float | None = None
    batch_size: int | None = None
    crops: int = 1
    devices: int = 1
    has_centred_targets: bool = True  # no option: the work folder's settings say

    def run_folder(self, arm: str, seed: int) -> Path:
        return self.work_dir / arm / f"seed{seed}"


class Folders(NamedTuple):
    """The class folders that a study reads."""

    pretrain: Path
    train: Path  # fits the probes
    val: Path  # scores them


def fix_settings(study: Study) -> dict[str, Any]:
    """Records and returns the settings. Each may change until a saved run depends on it."""
    migrations.rename_study_arms(study.work_dir, ARMS)
    file = study.work_dir / SETTINGS_FILE
    settings = _requested_settings(study)
    saved = settings | {"targets": "centred"}
    if file.exists():
        saved = migrations.upgraded_study_settings(read_json(file))
    settings["targets"] = saved["targets"]

    results = saved_scores(study.work_dir)
    settings["--davis"] = (
        _fingerprint_of_frames(study.davis) if study.davis else saved.get("--davis")
    )
    if not any("davis" in run for runs in results.values() for run in runs):
        saved["--davis"] = settings["--davis"]

    has_begun = results or any(study.work_dir.glob("*/seed*/stage*/*.pth"))
    has_split = saved["--tune"] or saved.get("--images")
    if has_begun:
        check_unchanged(saved, settings, study.work_dir)
    elif has_split and saved != settings:
        shutil.rmtree(study.work_dir / SPLIT_FOLDER, ignore_errors=True)
    write_json(file, settings)
    return settings


def _requested_settings(study: Study) -> dict[str, Any]:
    settings = {f"--{name.replace('_', '-')}": getattr(study, name) for name in FIXED_OPTIONS}
    settings["--from-mae"] = study.from_mae or None
    settings["--train"] = find_images(study.train).fingerprint()
    settings["--val"] = find_images(study.val).fingerprint() if study.val else None
    return settings


def _fingerprint_of_frames(root: Path) -> str:
    frames = sorted(frame for video in list_videos(root, "val") for frame in video.frames)
    return ImageFiles(root, (str(frame.relative_to(root)) for frame in frames)).fingerprint()


def split_images(study: Study) -> Folders:
    """Returns the study's folders. A part of `--train` becomes a folder of links."""
    output = study.work_dir / SPLIT_FOLDER
    if not study.val:
        return hold_out(study.train, study.tune or 0, output)
    pretrain = study.train
    if study.images:
        pretrain = _link(find_images(study.train).spread(study.images), output / "pretrain")
    return Folders(pretrain=pretrain, train=study.train, val=study.val)


def hold_out(labelled: Path, images: int, output: Path) -> Folders:
    """Scores every other image, so that tuning needs no --val. `images` of the rest pre-train."""
    names = list(find_images(labelled))
    train = ImageFiles(labelled, names[0::2])
    val = ImageFiles(labelled, names[1::2])
    if not 0 < images <= len(train):
        raise UserError(f"--tune is {images}; half of {labelled} allows 1 to {len(train):,}.")
    return Folders(
        pretrain=_link(train.spread(images), output / "pretrain"),
        train=_link(train, output / "train"),
        val=_link(val, output / "val"),
    )


def _link(files: ImageFiles, folder: Path) -> Path:
    """Fills a folder with links to the files, and returns it."""
    for name in files:
        link = folder / name
        if not link.is_symlink():
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(files.root / name)
    return folder


def read_scores(run: Path) -> dict[str, float]:
    """Returns the scores that a run has so far."""
    return _read_if_saved(run / SCORES_FILE)


def save_scores(run: Path, scores: dict[str, float], samples: Samples) -> None:
    """Adds these to what the run has. The scores come last, since they mark the work as done."""
    write_text(run / SAMPLES_FILE, json.dumps(_read_if_saved(run / SAMPLES_FILE) | samples))
    write_text(run / SCORES_FILE, json.dumps(read_scores(run) | scores))


def saved_scores(work_dir: Path) -> Results:
    """Returns the scores of every arm that has any."""
    results = {}
    for arm in ARMS:
        files = sorted(work_dir.glob(f"{arm}/seed*/{SCORES_FILE}"))
        if files:
            results[arm] = [read_json(file) for file in files]
    return results


def saved_samples(work_dir: Path) -> dict[str, Samples]:
    """Returns the samples of each arm's first seed."""
    files = {arm: work_dir / arm / "seed0" / SAMPLES_FILE for arm in ARMS}
    return {arm: read_json(file) for arm, file in files.items() if file.exists()}


def _read_if_saved(file: Path) -> dict[str, Any]:
    return read_json(file) if file.exists() else {}
