"""What each recipe plans for some images on some machine."""

from types import SimpleNamespace

import pytest
import torch

from cmtmae_mm import UserError
from cmtmae_mm.engine.config import load_config
from cmtmae_mm.pretraining.plan import plan
from cmtmae_mm.pretraining.request import PretrainRequest
from cmtmae_mm.pretraining.sizing import SIZES
from cmtmae_mm.runtime.devices import GIB, auto_precision

IMAGENET = 1_281_167
# What the command fits to the images and to the machine.
FITTED_KEYS = {
    "data_root",
    "train_dataloader.dataset.data_root",
    "train_dataloader.batch_size",
    "optim_wrapper.accumulative_counts",
    "train_cfg.max_epochs",
    "train_cfg.log_interval",
    "model.momentum_encoder.momentum",
    "default_hooks.monitor.times",
    "default_hooks.progress.later_steps",
}


@pytest.fixture
def planned(monkeypatch, tmp_path):
    """Returns the stages for that many images, on a CPU or on cards with `gpu_gib`."""

    def stages(images, recipe, gpu_gib=None, free_disk_gib=1000, **options):
        request = PretrainRequest(images="photos", recipe=recipe, **options)
        listing = SimpleNamespace(files=range(images))
        disk = SimpleNamespace(free=free_disk_gib * GIB)
        monkeypatch.setattr("cmtmae_mm.pretraining.plan.list_images", lambda *arguments: listing)
        monkeypatch.setattr("cmtmae_mm.pretraining.recipes.host_memory", lambda: 512 * GIB)
        monkeypatch.setattr("shutil.disk_usage", lambda folder: disk)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: bool(gpu_gib))
        if gpu_gib:
            card = SimpleNamespace(total_memory=gpu_gib * GIB)
            monkeypatch.setattr(PretrainRequest, "check", lambda request: None)  # it tries the card
            monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: card)
            monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **options: True)
            monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "Card")
        return plan(request, tmp_path).stages

    return stages


def shipped(recipe, size, stage):
    infix = {"paper": "", "fast": "_fast"}[recipe]
    return load_config(f"cmtmae_vit-{SIZES[size].tag}{infix}_stage{stage}.py")


def settings_of(section, prefix=""):
    """Returns the values that are not None, by their dotted keys."""
    settings = {}
    for name, value in section.items():
        if isinstance(value, dict):
            settings |= settings_of(value, f"{prefix}{name}.")
        elif value is not None:
            settings[prefix + name] = value
    return settings


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("recipe", ["paper", "fast"])
def test_the_command_runs_the_shipped_configs_but_for_what_it_fits(planned, recipe, size):
    # So long a run needs no longer warm-up, and so few epochs no more showings of a crop.
    stages = planned(IMAGENET, recipe, gpu_gib=80, devices=8, model=size, epochs=24, batch_size=64)
    configs = [shipped(recipe, size, stage) for stage in (1, 2)]
    for stage, config in zip(stages, configs, strict=True):
        config.model.backbone.img_size = (config.model.backbone.img_size,) * 2
        command, file = settings_of(stage), settings_of(config)
        differing = {key for key in command | file if command.get(key) != file.get(key)}
        assert differing <= FITTED_KEYS
        assert stage.recipe == recipe
    first, second = (config.train_cfg.max_epochs for config in configs)
    assert stages[0].train_cfg.max_epochs / stages[1].train_cfg.max_epochs == first / second


@pytest.mark.parametrize(
    ("recipe", "size", "images", "machine"),
    [
        ("paper", "base", IMAGENET, dict(gpu_gib=80, devices=8)),
        ("fast", "base", IMAGENET, dict(gpu_gib=80, devices=8)),
        ("fast", "mini", 9600, {}),
    ],
)
def test_on_its_own_machine_a_shipped_config_has_the_commands_batch(
    planned, recipe, size, images, machine
):
    for stage, config in enumerate(planned(images, recipe, **machine), 1):
        file = shipped(recipe, size, stage)
        assert config.train_dataloader.batch_size == file.train_dataloader.batch_size
        assert config.optim_wrapper == file.optim_wrapper
        assert config.train_cfg.get("store") == file.train_cfg.get("store")
        assert config.train_dataloader.dataset.crops_per_image is None


@pytest.mark.parametrize(
    ("images", "recipe", "gpu_gib", "devices", "arch", "batch", "accumulation"),
    [
        (3000, "paper", 8, 1, "deit-small", 64, 1),
        (3000, "fast", 8, 1, "deit-small", 64, 1),
        (IMAGENET, "paper", 80, 8, "b", 512, 1),
        (IMAGENET, "fast", 80, 8, "b", 512, 1),
        (IMAGENET, "paper", 24, 2, "b", 256, 8),
    ],
)
def test_plans_for_gpus(planned, images, recipe, gpu_gib, devices, arch, batch, accumulation):
    for config in planned(images, recipe, gpu_gib, devices=devices):
        assert config.model.backbone.arch == arch
        assert config.train_dataloader.batch_size == batch
        assert config.optim_wrapper.accumulative_counts == accumulation


@pytest.mark.parametrize(
    ("images", "gpu_gib", "times_seen"), [(1000, None, 16), (90_000, None, 12), (3000, 8, 4)]
)
def test_fast_rolls_its_store_at_every_size(planned, images, gpu_gib, times_seen):
    for config in planned(images, "fast", gpu_gib, free_disk_gib=0):
        assert config.train_cfg.store.times_seen == times_seen
        assert config.optim_wrapper.optimizer.type == "MuonAdamW"


def test_minis_fast_recipe_has_a_short_and_gentle_stage_2(planned):
    first, second = planned(9600, "fast")
    assert (first.train_cfg.max_epochs, second.train_cfg.max_epochs) == (6.125, 0.875)
    assert second.optim_wrapper.optimizer.lr == first.optim_wrapper.optimizer.lr / 4
    assert [config.train_cfg.max_epochs for config in planned(9600, "paper")] == [5, 5]


@pytest.mark.parametrize(("limit", "precision"), [("ALL", "bf16"), ("avx2", "fp32")])
def test_a_cpu_with_bf16_trains_in_it(planned, monkeypatch, limit, precision):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: True)
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", limit)
    assert planned(1000, "fast")[0].optim_wrapper.precision == "auto"
    assert auto_precision() == precision


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(recipe="adapt"), "Add --init"),
        (dict(recipe="paper", store_gib=1), "the fast recipe's, and this run takes paper"),
        (dict(recipe="quick"), "choose one of paper, fast, adapt"),
        (dict(recipe="fast", model="huge"), "choose one of mini, small, base, large"),
    ],
)
def test_a_request_that_the_recipe_cannot_follow_is_refused(planned, options, message):
    with pytest.raises(UserError, match=message):
        planned(1000, **options)


def test_the_recipe_follows_the_start_unless_it_is_given(
    public_start, adapted, trained, clip, photos, tmp_path
):
    def recipe_teacher_and_hint(init, **options):
        request = PretrainRequest(images=str(photos), init=init and str(init), **options)
        planned = plan(request, tmp_path)
        teacher = planned.stages[1].model.target_generator
        teacher_name = teacher.get("name", teacher.get("pretrained"))
        return planned.recipe, teacher_name, "--init" in planned.summary

    dinov2 = "facebook/dinov2-small"
    assert recipe_teacher_and_hint(public_start) == ("adapt", str(public_start), False)
    assert recipe_teacher_and_hint(adapted) == ("adapt", str(adapted), False)
    assert recipe_teacher_and_hint(public_start, teacher=str(clip)) == ("adapt", str(clip), False)
    assert recipe_teacher_and_hint(public_start, recipe="paper") == ("paper", dinov2, False)
    assert recipe_teacher_and_hint(trained) == ("fast", dinov2, False)
    assert recipe_teacher_and_hint(None) == ("fast", dinov2, True)
