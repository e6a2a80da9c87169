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
from cmtmae_mm.data.sources.samples import sample_photos
from cmtmae_mm.doctor.numerics import Check, check_numerics
from cmtmae_mm.doctor.trial import INTERVAL, LAST_STEP, SAVED_STEP, Trial
from cmtmae_mm.engine.config import load_config
from cmtmae_mm.engine.launch import launch
from cmtmae_mm.errors import UserError
from cmtmae_mm.models import CMTMAE
from cmtmae_mm.models.teachers.names import teacher_config
from cmtmae_mm.runtime.compiling import STEPS_WORTH_COMPILING
from cmtmae_mm.runtime.devices import GIB, best_device, check_devices, device_name
from cmtmae_mm.runtime.files import write_text
from cmtmae_mm.weights.checkpoints import read_pretraining
from cmtmae_mm.weights.strict import load_strictly

IMAGENET, IMAGENET_IMAGES, IMAGENET_SIZE = "data/imagenet/train", 1_281_167, (500, 375)
CPU_BATCH, MOST_ACCUMULATED = 2, 2  # they keep a trial to minutes
RESUME_TOLERANCE = 1e-3  # a GPU's sums vary from run to run
SECONDS_A_DAY = 86_400


class Rehearsal(NamedTuple):
    trials: dict[int, Trial]  # by stage
    stage: int  # the config's own
    images_seen: float  # in the config's schedule
    checks: list[Check]
    notes: list[str]

    def days(self, stage: int) -> float:
        return self.images_seen / self.trials[stage].images_per_second / SECONDS_A_DAY

    def as_json(self) -> dict[str, Any]:
        own = self.trials[self.stage]
        return {
            "images_per_second": own.images_per_second,
            "peak_gib": max(trial.peak_bytes for trial in self.trials.values()) / GIB,
            "loader_images_per_second": own.loader_images_per_second,
            "days": self.days(self.stage),
            "checks": {check.name: check.passed for check in self.checks},
        }


def rehearse(
    name: str | None, devices: int | None, teacher: str | None, options: dict[str, Any]
) -> Rehearsal:
    check_devices(devices := max(1, torch.cuda.device_count()) if devices is None else devices)
    name = name or f"cmtmae_vit-{'b' if torch.cuda.is_available() else 'mini'}_stage2.py"
    config = load_config(name, options)
    if not str(config.get("runner_type")).endswith("PretrainRunner"):
        raise UserError(f"{name} is not run by PretrainRunner. Give a pre-training config.")
    if teacher:
        config.model.target_generator = teacher_config(teacher)
    step_size = devices * config.train_dataloader.batch_size
    step_size *= config.optim_wrapper.get("accumulative_counts", 1)
    epochs, notes = config.train_cfg.max_epochs, _shorten(config)
    if not epochs > 0:
        raise UserError(f"train_cfg.max_epochs is {epochs}; it must be above zero.")
    print(f"Trying {name} on {devices} x {device_name()}", flush=True)
    with tempfile.TemporaryDirectory(prefix="cmtmae_doctor_") as temporary:
        folder = Path(temporary)
        if stand_ins := _lacks_imagenet(config):
            config.data_root = config.train_dataloader.dataset.data_root = _stand_ins(folder)
            _compile_as_on_imagenet(config, epochs * IMAGENET_IMAGES / step_size)
            notes.append(
                f"There is no {IMAGENET}. JPEGs of its usual size stood in, so its disk was not "
                "timed. Add --cfg-options data_root=FOLDER."
            )
        trials = {}
        for stage in (stages := _stages(config, folder)):
            trials[stage.model.stage] = last = _run(stage, devices)
        Path(stages[-1].work_dir, f"step_{LAST_STEP}.pth").unlink()
        checks = [_check_loader(trials), _check_resume(last, _run(stages[-1], devices))]
        print("Checking mixed precision and torch.compile, which may take minutes", flush=True)
        checks += check_numerics(_trained_model(stages[-1]), last.precision)
    if last.micro_batch < config.train_dataloader.batch_size:
        notes.append(f"The batch did not fit, and ran in micro-batches of {last.micro_batch}.")
    images = IMAGENET_IMAGES if stand_ins else max(last.images, last.step_size)
    return Rehearsal(trials, config.model.get("stage", 1), epochs * images, checks, notes)


def _shorten(config: Config) -> list[str]:
    """Returns a note on each change that lowers the speed."""
    loader, wrapper, notes = config.train_dataloader, config.optim_wrapper, []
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


def _compile_as_on_imagenet(config: Config, steps: float) -> None:
    """The few stand-in photos would make the run too short for `auto` to compile."""
    if config.model.get("compile_blocks", "auto") == "auto":
        config.model.compile_blocks = torch.cuda.is_available() and steps >= STEPS_WORTH_COMPILING


def _lacks_imagenet(config: Config) -> bool:
    dataset = config.train_dataloader.dataset
    is_default = dataset.get("data_root") == config.get("data_root") == IMAGENET
    has_list = type_name(dataset) != "ImageCrops" and dataset.get("ann_file")
    return is_default and not has_list and not Path(IMAGENET).exists()


def _stand_ins(folder: Path) -> str:
    (photos := folder / "photos").mkdir()
    for index, source in enumerate(sample_photos().sources()):
        read_image(source).resize(IMAGENET_SIZE).save(photos / f"{index}.jpg", quality=95)
    return str(photos)


def _stages(given: Config, folder: Path) -> list[Config]:
    """Without the hooks, back ends and paths through which a real run could be written to."""
    numbers = (
        (1, 2) if given.model.get("target_generator") or given.model.get("stage") == 2 else (1,)
    )
    stages = [copy.deepcopy(given) for _ in numbers]
    for stage, config in zip(numbers, stages, strict=True):
        for key in (
            "stage1_from",
            "load_from",
            "visualizer",
            "val_cfg",
            "val_dataloader",
            "val_evaluator",
        ):
            config.pop(key, None)
        config.work_dir, config.resume = str(folder / f"stage{stage}"), True
        first = str(folder / f"stage1/step_{LAST_STEP}.pth") if stage == 2 else None
        config.model.update(stage=stage, stage1_from=first)
        epochs = max(config.train_cfg.max_epochs, LAST_STEP)  # each has a step at least
        config.train_cfg.update(max_epochs=epochs, log_interval=INTERVAL)
        config.default_hooks = {"checkpoint": None}
        config.custom_hooks = [{"type": "TrialHook", "resumable": stage == numbers[-1]}]
        config.log_level = "WARNING"
    return stages


def _run(config: Config, devices: int) -> Trial:
    again = Path(config.work_dir).exists()
    print(f"{'Resuming' if again else 'Starting'} stage {config.model.stage}", flush=True)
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
    needed = max(trial.images_per_second / trial.times_seen for trial in trials.values())
    given = max(trial.loader_images_per_second for trial in trials.values())
    text = f"The loader gives {given:,.1f} images/s, and training takes {needed:,.1f}."
    # A starved run takes just what the loader gives.
    keeps_up = given > 1.1 * needed
    return Check(
        "loader", keeps_up, text if keeps_up else f"{text} Add cores, or shrink the files."
    )


def _check_resume(whole: Trial, resumed: Trial) -> Check:
    pairs = zip(whole.losses + whole.norms, resumed.losses + resumed.norms, strict=False)
    same = resumed.first_step == SAVED_STEP and len(whole.norms) == len(resumed.norms)
    same = same and all(math.isclose(*pair, rel_tol=RESUME_TOLERANCE) for pair in pairs)
    verb = "repeats" if same else "does not repeat"
    return Check("resume", same, f"A resumed run {verb} the losses, weights and optimiser state.")
