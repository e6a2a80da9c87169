from types import SimpleNamespace

import pytest
import torch

from cmtmae_mm.engine.config import load_config
from cmtmae_mm.pretraining.plan import plan
from cmtmae_mm.pretraining.request import PretrainRequest
from cmtmae_mm.runtime.devices import GIB, auto_precision


@pytest.fixture
def planned(monkeypatch, tmp_path):
    def call(images, recipe, devices=1, memory=None, free_disk=1000):
        listing = SimpleNamespace(files=range(images))
        monkeypatch.setattr("cmtmae_mm.pretraining.plan.list_images", lambda *given: listing)
        monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=free_disk * GIB))
        monkeypatch.setattr(torch.cuda, "is_available", lambda: bool(memory))
        monkeypatch.setattr("cmtmae_mm.pretraining.plan.host_memory", lambda: 512 * GIB)
        if memory:
            monkeypatch.setattr("cmtmae_mm.engine.request.check_gpus", lambda: None)
            card = SimpleNamespace(total_memory=memory * GIB)
            monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: card)
            monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **options: True)
            monkeypatch.setattr(torch.cuda, "device_count", lambda: devices)
            monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "Card")
        request = PretrainRequest(images="photos", recipe=recipe, devices=devices)
        return plan(request, tmp_path).stages

    return call


@pytest.mark.parametrize(
    ("images", "recipe", "memory", "devices", "arch", "batch", "accumulation"),
    [
        (3000, "paper", 8, 1, "deit-small", 64, 1),
        (3000, "fast", 8, 1, "deit-small", 64, 1),
        (1_281_167, "paper", 80, 8, "b", 512, 1),
        (1_281_167, "fast", 80, 8, "b", 512, 1),
        (1_281_167, "paper", 24, 2, "b", 256, 8),
    ],
)
def test_plans_for_gpus(planned, images, recipe, memory, devices, arch, batch, accumulation):
    for config in planned(images, recipe, devices, memory):
        assert config.model.backbone.arch == arch
        assert config.train_dataloader.batch_size == batch
        assert config.optim_wrapper.accumulative_counts == accumulation


@pytest.mark.parametrize("recipe", ["paper", "fast"])
def test_on_imagenet_a_recipe_is_its_shipped_config(planned, recipe):
    for stage, config in enumerate(planned(1_281_167, recipe, devices=8, memory=80), 1):
        shipped = load_config(f"cmtmae_vit-b{'_fast' * (recipe == 'fast')}_stage{stage}.py")
        assert (config.model.head, config.model.masker) == (
            shipped.model.head,
            shipped.model.masker,
        )
        assert config.optim_wrapper == shipped.optim_wrapper
        assert config.train_cfg.get("store") == shipped.train_cfg.get("store")
        assert config.auto_scale_lr == shipped.auto_scale_lr
        assert config.train_dataloader.dataset.crops_per_image is None


@pytest.mark.parametrize(
    ("images", "memory", "times_seen"), [(1000, None, 16), (90_000, None, 12), (3000, 8, 4)]
)
def test_fast_rolls_its_store_at_every_size(planned, images, memory, times_seen):
    for config in planned(images, "fast", memory=memory, free_disk=0):
        assert config.train_cfg.store.times_seen == times_seen
        assert config.optim_wrapper.optimizer.type == "MuonAdamW"


@pytest.mark.parametrize(("limit", "precision"), [("ALL", "bf16"), ("avx2", "fp32")])
def test_a_cpu_with_bf16_trains_in_it(planned, monkeypatch, limit, precision):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: True)
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", limit)
    assert planned(1000, "fast")[0].optim_wrapper.precision == "auto"
    assert auto_precision() == precision


def test_minis_fast_recipe_has_a_short_and_gentle_stage_2(planned):
    first, second = planned(9600, "fast")
    assert (first.train_cfg.max_epochs, second.train_cfg.max_epochs) == (6.125, 0.875)
    assert second.optim_wrapper.optimizer.lr == first.optim_wrapper.optimizer.lr / 4
    assert [config.train_cfg.max_epochs for config in planned(9600, "paper")] == [5, 5]
