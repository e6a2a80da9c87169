"""What all runs in a study's work folder must share."""

import json
import shutil
from argparse import Namespace
from pathlib import Path

from ablation.runs import saved_scores
from cmtmae_mm.data.sources.files import ImageFiles
from cmtmae_mm.data.sources.folders import find_images
from cmtmae_mm.engine.settings import check_unchanged
from cmtmae_mm.evaluation.davis.videos import list_videos
from cmtmae_mm.migrations import upgraded_study_settings
from cmtmae_mm.runtime.files import write_text

FIXED = (
    *("tune", "model", "teacher", "init", "epochs", "batch_size", "crops"),
    *("image_size", "images", "probe_images"),
)


def fix_settings(study: Namespace) -> dict:
    """Records them. Each may change until a run has saved something that depends on it."""
    settings = {f"--{name.replace('_', '-')}": getattr(study, name) for name in FIXED}
    settings["--from-mae"] = study.from_mae or None
    for name, folder in (("--train", study.train), ("--val", study.val)):
        settings[name] = folder and find_images(folder).fingerprint()
    file, results = study.work_dir / "settings.json", saved_scores(study.work_dir)
    before = settings | {"targets": "centred"}
    if file.exists():
        before = upgraded_study_settings(json.loads(file.read_bytes()))
    settings["targets"] = before["targets"]
    study.has_old_targets = before["targets"] != "centred"
    settings["--davis"] = _frames(study.davis) if study.davis else before.get("--davis")
    if not any("davis" in run for runs in results.values() for run in runs):
        before["--davis"] = settings["--davis"]
    if results or any(study.work_dir.glob("*/seed*/stage*/*.pth")):
        check_unchanged(before, settings, study.work_dir)
    elif before != settings and (before["--tune"] or before.get("--images")):  # they made it
        shutil.rmtree(study.work_dir / "split", ignore_errors=True)
    write_text(file, json.dumps(settings, indent=1))
    return settings


def _frames(root: Path) -> str:
    frames = sorted(frame for video in list_videos(root, "val") for frame in video.frames)
    return ImageFiles(root, (str(frame.relative_to(root)) for frame in frames)).fingerprint()
