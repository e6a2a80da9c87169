"""The configs of an arm's two stages."""

from pathlib import Path

from mmengine.config import Config

from ablation.arms import ARMS, Training, stage1_owner
from ablation.folder import Study
from cmtmae_mm.data.sampler import StepSampler
from cmtmae_mm.data.sources.folders import find_images
from cmtmae_mm.engine.config import CONFIGS, load_config
from cmtmae_mm.errors import UserError
from cmtmae_mm.models.architecture import chosen_grid
from cmtmae_mm.models.teachers.pretrained import teacher_config
from cmtmae_mm.pretraining.plan import plan
from cmtmae_mm.pretraining.recipes import momentum_for
from cmtmae_mm.pretraining.request import PretrainRequest
from cmtmae_mm.weights.encoder_file import read_encoder


def check_arm(name: str, study: Study) -> None:
    """Refuses an arm that does not start from what the study starts from."""
    recipe = ARMS[name].training.recipe
    continues_mae = recipe in ("from-mae", "teacher")
    if continues_mae != study.from_mae:
        raise UserError(f"The arm {name} {'needs' if continues_mae else 'takes no'} --from-mae.")
    adapts = recipe == "adapt"
    if not study.from_mae and adapts != bool(study.init):
        raise UserError(f"The arm {name} {'needs' if adapts else 'takes no'} --init.")


def stages_of(name: str, seed: int, study: Study, images: Path) -> list[Config]:
    """Returns the two configs that pre-train this arm on these images."""
    arm = ARMS[name]
    training = arm.training
    if study.from_mae:
        first, second = _from_mae_stages(seed, study, images)
    else:
        first, second = _planned_stages(training, seed, study, images)

    first.work_dir = str(study.run_folder(stage1_owner(name), seed) / "stage1")
    if training.start:
        start = _last_stage_of(training.start, seed, study)
        first.model.backbone.init_cfg = {"type": "Pretrained", "checkpoint": start}

    second.work_dir = str(study.run_folder(name, seed) / "stage2")
    second.model.stage1_from = first.work_dir
    if arm.alpha is not None:
        second.model.alpha = arm.alpha
    second.merge_from_dict(dict(arm.stage2))

    for config in (first, second):
        _apply_training(config, training, seed, study)
        config.custom_imports.imports.append("ablation.readings")
        config.default_hooks.teacher_store.folder = str(study.work_dir / "teacher_store")
        config.default_hooks.pop("monitor")
    return [first, second]


def _planned_stages(training: Training, seed: int, study: Study, images: Path) -> list[Config]:
    """Returns what `cmtmae pretrain` would run."""
    request = PretrainRequest(
        images=str(images),
        model=None if study.init else study.model,
        recipe=training.recipe,
        teacher=study.teacher,
        epochs=study.epochs * training.length if study.epochs else None,
        batch_size=round(study.batch_size * training.batch) if study.batch_size else None,
        image_size=[study.image_size, study.image_size] if study.image_size else None,
        init=study.init,
        devices=study.devices,
        seed=seed,
    )
    return plan(request, study.work_dir).stages


def _from_mae_stages(seed: int, study: Study, images: Path) -> list[Config]:
    """Returns the shipped pair that continues MAE, at the study's sizes."""
    assert study.init and study.teacher and study.epochs and study.batch_size and study.image_size
    if study.batch_size % study.devices:
        raise UserError("--batch-size counts all devices, so it must be a multiple of --devices.")
    start = read_encoder(study.init).spec
    start = start.on_grid(chosen_grid([study.image_size, study.image_size], start.patch_size))
    stage_epochs = study.epochs / 2
    options = {
        "data_root": str(images),
        "randomness.seed": seed,
        "model.backbone.init_cfg.checkpoint": study.init,
        "model.data_preprocessor": {"mean": start.mean, "std": start.std},
        "model.target_generator": {"_delete_": True, **teacher_config(study.teacher)},
        "train_dataloader.batch_size": study.batch_size // study.devices,
        "train_cfg.max_epochs": stage_epochs,
    }
    first = load_config(CONFIGS / "cmtmae_vit-b_from-mae_stage1.py", options)
    second = load_config(CONFIGS / "cmtmae_vit-b_from-mae_stage2.py", options)
    for config in (first, second):
        config.model.backbone.update(start.backbone_options())
    steps = StepSampler(len(find_images(images)), study.batch_size, stage_epochs, seed=0).steps
    second.model.momentum_encoder.momentum = momentum_for(steps)
    return [first, second]


def _apply_training(config: Config, training: Training, seed: int, study: Study) -> None:
    """Makes the changes that an arm has in both stages."""
    if training.is_literal or not study.has_centred_targets:
        config.model.suit_mini = False
    config.merge_from_dict({f"model.{key}": value for key, value in training.model.items()})
    if training.teacher:
        teacher = _last_stage_of(training.teacher, seed, study)
        config.model.target_generator = {"type": "ViTTeacher", "name": teacher}
    if not study.has_centred_targets:
        config.model.centre_teacher = False
    config.train_cfg.max_epochs *= 2 / max(1, training.stages)
    config.merge_from_dict(dict(training.config))
    config.optim_wrapper.optimizer.lr *= training.lr
    if training.recipe != "adapt":  # whose own number of crops is part of what is studied
        config.train_dataloader.dataset.crops_per_image = training.crops or study.crops or None


def _last_stage_of(name: str, seed: int, study: Study) -> str:
    return str(study.run_folder(name, seed) / f"stage{ARMS[name].training.stages}")
