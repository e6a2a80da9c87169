"""`cmtmae doctor --train`: a config's first steps, through the launcher, in a temporary folder."""

import copy
import math
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import torch
from mmengine.config import Config
from mmpretrain.registry import MODELS

from cmtmae_mm.compat.text_files import config_text
from cmtmae_mm.data.decode import read_image
from cmtmae_mm.data.pipelines import type_name
from cmtmae_mm.data.sources.files import sample_photos
from cmtmae_mm.doctor.numerics import Check, check_numerics
from cmtmae_mm.doctor.trial import INTERVAL, LAST_STEP, SAVED_STEP, Trial
from cmtmae_mm.engine.config import load_config
from cmtmae_mm.engine.launch import launch
from cmtmae_mm.errors import UserError
from cmtmae_mm.models import CMTMAE
from cmtmae_mm.models.teachers.pretrained import teacher_config
from cmtmae_mm.runtime.compiling import STEPS_WORTH_COMPILING
from cmtmae_mm.runtime.devices import GIB, best_device, check_devices, device_name
from cmtmae_mm.runtime.files import write_text
from cmtmae_mm.weights.checkpoints import read_pretraining
from cmtmae_mm.weights.strict import load_strictly

GPU_CONFIG, CPU_CONFIG = "cmtmae_vit-b_stage2.py", "cmtmae_vit-mini_stage2.py"  # by default
IMAGENET = "data/imagenet/train"  # the shipped configs' data_root
IMAGENET_IMAGES = 1_281_167
IMAGENET_PHOTO_SIZE = (500, 375)
CPU_BATCH, MOST_ACCUMULATED = 2, 2  # they keep a trial to minutes
# Through these a trial could start from a real run, write to its back ends, or validate.
DROPPED_KEYS = (
    "stage1_from",
    "load_from",
    "visualizer",
    "val_cfg",
    "val_dataloader",
    "val_evaluator",
)
LOADER_MARGIN = 1.1  # a starved run takes just what the loader gives, so equal is not enough
RESUME_TOLERANCE = 1e-3  # a GPU's sums vary from run to run
SECONDS_A_DAY = 86_400


class Rehearsal(NamedTuple):
    """What `cmtmae doctor --train` reports."""

    trials: dict[int, Trial]  # by stage
    stage: int  # the config's own
    images_seen: float  # in the config's schedule
    checks: list[Check]
    notes: list[str]

    def days(self, stage: int) -> float:
        """Returns how long the config's schedule would take at that stage's speed."""
        return self.images_seen / self.trials[stage].images_per_second / SECONDS_A_DAY

    def as_json(self) -> dict[str, Any]:
        trial = self.trials[self.stage]
        peak_bytes = max(trial.peak_bytes for trial in self.trials.values())
        return {
            "images_per_second": trial.images_per_second,
            "peak_gib": peak_bytes / GIB,
            "loader_images_per_second": trial.loader_images_per_second,
            "days": self.days(self.stage),
            "checks": {check.name: check.passed for check in self.checks},
        }


def rehearse(
    name: str | None, devices: int | None, teacher: str | None, options: dict[str, Any]
) -> Rehearsal:
    """Times each stage of a config, and checks its loader, its resuming and its numerics.

    By default it takes the shipped config that suits this machine, on all of its devices.
    """
    if devices is None:
        devices = max(1, torch.cuda.device_count())
    check_devices(devices)
    name = name or (GPU_CONFIG if torch.cuda.is_available() else CPU_CONFIG)
    config = _read_config(name, teacher, options)
    epochs = config.train_cfg.max_epochs
    accumulation = config.optim_wrapper.get("accumulative_counts", 1)
    step_size = devices * config.train_dataloader.batch_size * accumulation
    notes = _lighten(config)
    lacks_imagenet = _lacks_imagenet(config)

    print(f"Trying {name} on {devices} x {device_name()}", flush=True)
    with tempfile.TemporaryDirectory(prefix="cmtmae_doctor_") as temporary:
        folder = Path(temporary)
        if lacks_imagenet:
            _use_stand_ins(config, folder / "photos", epochs * IMAGENET_IMAGES / step_size)
            notes.append(
                f"There is no {IMAGENET}. JPEGs of its usual size stood in, so its disk was not "
                "timed. Add --cfg-options data_root=FOLDER."
            )
        trials, checks = _try_stages(config, folder, devices)

    last = trials[max(trials)]
    if last.micro_batch < config.train_dataloader.batch_size:
        notes.append(f"The batch did not fit, and ran in micro-batches of {last.micro_batch}.")
    images_an_epoch = IMAGENET_IMAGES if lacks_imagenet else max(last.images, last.step_size)
    return Rehearsal(
        trials=trials,
        stage=config.model.get("stage", 1),
        images_seen=epochs * images_an_epoch,
        checks=checks,
        notes=notes,
    )


def _read_config(name: str, teacher: str | None, options: dict[str, Any]) -> Config:
    config = load_config(name, options)
    if not str(config.get("runner_type")).endswith("PretrainRunner"):
        raise UserError(f"{name} is not run by PretrainRunner. Give a pre-training config.")
    epochs = config.train_cfg.max_epochs
    if not epochs > 0:
        raise UserError(f"train_cfg.max_epochs is {epochs}; it must be above zero.")
    if teacher:
        config.model.target_generator = teacher_config(teacher)
    return config


def _lighten(config: Config) -> list[str]:
    """Keeps a trial to minutes. Returns a note on each change, since they lower the speed."""
    loader, wrapper = config.train_dataloader, config.optim_wrapper
    notes = []
    is_heavy = not torch.cuda.is_available() and config.model.backbone.get("arch") != "mini"
    if is_heavy and loader.batch_size > CPU_BATCH:
        loader.batch_size = CPU_BATCH
        notes.append(f"On a CPU this model's trial takes {CPU_BATCH} images at a time.")
    if wrapper.get("accumulative_counts", 1) > MOST_ACCUMULATED:
        wrapper.accumulative_counts = MOST_ACCUMULATED
        notes.append(f"The trial accumulates {MOST_ACCUMULATED} batches a step.")
    if loader.dataset.pop("crops_per_image", None):
        notes.append("The trial stores no teacher's outputs, so the run itself is faster.")
    return notes


def _lacks_imagenet(config: Config) -> bool:
    dataset = config.train_dataloader.dataset
    has_default_root = dataset.get("data_root") == config.get("data_root") == IMAGENET
    has_list = type_name(dataset) != "ImageCrops" and dataset.get("ann_file")
    return has_default_root and not has_list and not Path(IMAGENET).exists()


def _use_stand_ins(config: Config, folder: Path, imagenet_steps: float) -> None:
    """Has the config read the sample photos at ImageNet's size, and compile as it would there."""
    folder.mkdir()
    for index, source in enumerate(sample_photos().sources()):
        photo = read_image(source).resize(IMAGENET_PHOTO_SIZE)
        photo.save(folder / f"{index}.jpg", quality=95)
    config.data_root = config.train_dataloader.dataset.data_root = str(folder)
    if config.model.get("compile_blocks", "auto") == "auto":
        is_long = imagenet_steps >= STEPS_WORTH_COMPILING
        config.model.compile_blocks = torch.cuda.is_available() and is_long


def _try_stages(config: Config, folder: Path, devices: int) -> tuple[dict[int, Trial], list[Check]]:
    """Runs a trial of each stage that the model can have, and resumes the last one."""
    has_stage2 = config.model.get("target_generator") or config.model.get("stage") == 2
    last_stage = 2 if has_stage2 else 1
    trials = {}
    for stage in range(1, last_stage + 1):
        trial_config = _trial_config(config, stage, folder, resumable=stage == last_stage)
        print(f"Starting stage {stage}", flush=True)
        trials[stage] = _run_trial(trial_config, devices)

    print(f"Resuming stage {last_stage}", flush=True)
    Path(trial_config.work_dir, f"step_{LAST_STEP}.pth").unlink()
    resumed = _run_trial(trial_config, devices)

    print("Checking mixed precision and torch.compile, which may take minutes", flush=True)
    numerics = check_numerics(_trained_model(trial_config), trials[last_stage].precision)
    return trials, [_check_loader(trials), _check_resume(trials[last_stage], resumed), *numerics]


def _trial_config(original: Config, stage: int, folder: Path, resumable: bool) -> Config:
    """Returns a copy that runs that stage under `TrialHook` alone, and writes only to `folder`."""
    config = copy.deepcopy(original)
    for key in DROPPED_KEYS:
        config.pop(key, None)
    config.work_dir = str(folder / f"stage{stage}")
    config.resume = True
    config.log_level = "WARNING"
    config.model.stage = stage
    config.model.stage1_from = str(folder / f"stage1/step_{LAST_STEP}.pth") if stage == 2 else None
    # An epoch has a step at least, so these reach the last one.
    config.train_cfg.max_epochs = max(config.train_cfg.max_epochs, LAST_STEP)
    config.train_cfg.log_interval = INTERVAL
    config.default_hooks = {"checkpoint": None}
    config.custom_hooks = [{"type": "TrialHook", "resumable": resumable}]
    return config


def _run_trial(config: Config, devices: int) -> Trial:
    file = Path(f"{config.work_dir}.py")
    write_text(file, config_text(config))
    launch(file, devices)
    return Trial.read(config.work_dir)


def _trained_model(config: Config) -> CMTMAE:
    model = MODELS.build(config.model)
    checkpoint = read_pretraining(Path(config.work_dir))
    load_strictly(model, checkpoint.state, checkpoint.path)
    return model.eval().to(best_device())


def _check_loader(trials: dict[int, Trial]) -> Check:
    demand = max(trial.images_per_second / trial.times_seen for trial in trials.values())
    supply = max(trial.loader_images_per_second for trial in trials.values())
    keeps_up = supply > LOADER_MARGIN * demand
    text = f"The loader gives {supply:,.1f} images/s, and training takes {demand:,.1f}."
    if not keeps_up:
        text += " Add cores, or shrink the files."
    return Check("loader", keeps_up, text)


def _check_resume(whole: Trial, resumed: Trial) -> Check:
    expected, repeated = whole.losses + whole.norms, resumed.losses + resumed.norms
    is_same = (
        resumed.first_step == SAVED_STEP
        and len(expected) == len(repeated)
        and all(
            math.isclose(first, second, rel_tol=RESUME_TOLERANCE)
            for first, second in zip(expected, repeated, strict=True)
        )
    )
    verb = "repeats" if is_same else "does not repeat"
    text = f"A resumed run {verb} the losses, weights and optimiser state."
    return Check("resume", is_same, text)
