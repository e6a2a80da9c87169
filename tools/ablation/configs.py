"""The configs of an arm's two stages."""

from argparse import Namespace
from pathlib import Path

from mmengine.config import Config

from ablation.arms import ARMS, Training, stage1_owner
from cmtmae_mm.data.sampler import StepSampler
from cmtmae_mm.data.sources.folders import find_images
from cmtmae_mm.engine.config import CONFIGS, load_config
from cmtmae_mm.errors import UserError
from cmtmae_mm.models.architecture import chosen_grid
from cmtmae_mm.models.teachers.names import teacher_config
from cmtmae_mm.pretraining.plan import momentum_for, plan
from cmtmae_mm.pretraining.request import PretrainRequest
from cmtmae_mm.weights.encoder_file import read_encoder


def check_arm(name: str, study: Namespace) -> None:
    recipe = ARMS[name].training.recipe
    if (recipe in ("from-mae", "teacher")) != study.from_mae:
        raise UserError(f"The arm {name} {'takes no' if study.from_mae else 'needs'} --from-mae.")
    if not study.from_mae and (recipe == "adapt") != bool(study.init):
        raise UserError(f"The arm {name} {'takes no' if study.init else 'needs'} --init.")


def stages_of(name: str, seed: int, study: Namespace, images: Path) -> list[Config]:
    arm, training = ARMS[name], ARMS[name].training
    first, second = (_from_mae if study.from_mae else _planned)(training, seed, study, images)
    first.work_dir = str(study.work_dir / stage1_owner(name) / f"seed{seed}/stage1")
    second.work_dir = str(study.work_dir / name / f"seed{seed}/stage2")
    second.model.stage1_from = first.work_dir
    if training.is_literal or study.has_old_targets:
        first.model.suit_mini = second.model.suit_mini = False
    if arm.alpha is not None:
        second.model.alpha = arm.alpha
    second.merge_from_dict(dict(arm.stage2))
    if training.start:
        start = encoder_of(training.start, seed, study)
        first.model.backbone.init_cfg = {"type": "Pretrained", "checkpoint": start}
    for config in (first, second):
        config.custom_imports.imports.append("ablation.readings")
        config.merge_from_dict({f"model.{key}": value for key, value in training.model.items()})
        if training.teacher:
            teacher = encoder_of(training.teacher, seed, study)
            config.model.target_generator = {"type": "ViTTeacher", "name": teacher}
        if study.has_old_targets:
            config.model.centre_teacher = False
        config.train_cfg.max_epochs *= 2 / max(1, training.stages)
        config.merge_from_dict(dict(training.config))
        config.optim_wrapper.optimizer.lr *= training.lr
        if training.recipe != "adapt":  # whose defaults are what is studied
            config.train_dataloader.dataset.crops_per_image = training.crops or study.crops or None
        if training.recipe == "fast":  # its loss alone, on the other arms' crops and optimiser
            config.model.head.visible_weight = 1.0
            config.model.masker.setdefault("predicted", 1 / 3)
        config.default_hooks.teacher_store.folder = str(study.work_dir / "teacher_store")
        config.default_hooks.pop("monitor")
    return [first, second]


def encoder_of(name: str, seed: int, study: Namespace) -> str:
    """The folder of that arm's last stage."""
    return str(study.work_dir / name / f"seed{seed}/stage{ARMS[name].training.stages}")


def _planned(training: Training, seed: int, study: Namespace, images: Path) -> list[Config]:
    """What `cmtmae pretrain` would run."""
    request = PretrainRequest(
        images=str(images),
        model=None if study.init else study.model,
        recipe="paper" if training.recipe == "fast" else training.recipe,
        teacher=study.teacher,
        epochs=study.epochs and study.epochs * training.length,
        batch_size=study.batch_size and round(study.batch_size * training.batch),
        image_size=study.image_size and [study.image_size] * 2,
        init=study.init,
        devices=study.devices,
        seed=seed,
    )
    return plan(request, study.work_dir).stages


def _from_mae(training: Training, seed: int, study: Namespace, images: Path) -> list[Config]:
    """The shipped pair, with the study's sizes."""
    if study.batch_size % study.devices:
        raise UserError("--batch-size counts all devices, so it must be a multiple of --devices.")
    start = read_encoder(study.init).spec
    start = start.on_grid(chosen_grid([study.image_size] * 2, start.patch_size))
    options = {
        "data_root": str(images),
        "randomness.seed": seed,
        "model.backbone.init_cfg.checkpoint": study.init,
        "model.data_preprocessor": {"mean": start.mean, "std": start.std},
        "model.target_generator": {"_delete_": True, **teacher_config(study.teacher)},
        "train_dataloader.batch_size": study.batch_size // study.devices,
        "train_cfg.max_epochs": study.epochs / 2,
    }
    pair = [load_config(CONFIGS / f"cmtmae_vit-b_from-mae_stage{n}.py", options) for n in (1, 2)]
    for config in pair:
        config.model.backbone.update(start.backbone_options())
    steps = StepSampler(len(find_images(images)), study.batch_size, study.epochs / 2, 0).steps
    pair[1].model.momentum_encoder.momentum = momentum_for(steps)
    return pair
