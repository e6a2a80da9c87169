"""The shipped configs, and the loader workers that a node gets."""

from types import SimpleNamespace

import mmengine
import mmpretrain
import open_clip
import pytest
import torch
from mmengine.dataset import Compose
from mmengine.optim import build_optim_wrapper
from mmengine.registry import DefaultScope
from mmpretrain.registry import MODELS

from cmtmae_mm import UserError, load_encoder
from cmtmae_mm.engine.config import CONFIGS, load_config
from cmtmae_mm.models import Teacher
from cmtmae_mm.models.preprocessor import BatchPreprocessor
from cmtmae_mm.runtime.devices import host_memory
from cmtmae_mm.runtime.workers import loader_workers, local_processes, workers_that_fit
from tests.support import ARCH, DECODER, model_config, train

SHIPPED = [
    str(path.relative_to(CONFIGS))
    for path in sorted(CONFIGS.rglob("*.py"))
    if not path.parent.name.startswith("_") and path.stem != "__init__"
]
# Each ablation's loss weights, and whether attention guides its mask.
TERMS = {
    "neither": ({"pixel": 1}, False),
    "masking-only_stage1": ({"pixel": 1}, True),
    "masking-only_stage2": ({"pixel": 1}, True),
    "targets-only_stage1": ({"teacher": 1}, False),
    "targets-only_stage2": ({"teacher": 0.7, "student": 0.3}, False),
    "both": ({"teacher": 0.7, "student": 0.3}, True),
    "alpha-0p0": ({"teacher": 1}, True),
    "alpha-0p5": ({"teacher": 0.5, "student": 0.5}, True),
    "alpha-1p0": ({"student": 1}, True),
    "../cmtmae_vit-b_fast_stage2": ({"teacher": 0.7, "student": 0.3, "visible": 1}, True),
}


@pytest.mark.parametrize("name", TERMS)
def test_ablations_have_their_terms_and_masks(clip, name):
    shipped_model = load_config(f"ablations/{name}.py").to_dict()["model"]
    model = MODELS.build(shipped_model | model_config(clip))
    assert (model.loss_weights, model.masker.is_guided) == TERMS[name]


class AnyTeacher(Teacher):
    """The shipped teachers are built in the test of their grid, and in tests/models."""

    def __init__(self, **options):
        super().__init__("any", torch.nn.Identity(), 8, (224, 224))


@pytest.fixture
def build_without_memory(monkeypatch):
    """Builds a config's model on the meta device, where drawing its weights only costs time."""
    monkeypatch.setattr(BatchPreprocessor, "device", torch.device("meta"))
    for draw in ("uniform_", "normal_", "erfinv_", "clamp_", "mul_", "add_", "fill_", "zero_"):
        monkeypatch.setattr(torch.Tensor, draw, unless_on_meta(getattr(torch.Tensor, draw)))

    def build(config):
        config.model.backbone.init_cfg = None
        if config.model.get("target_generator"):
            config.model.target_generator.type = AnyTeacher
        with torch.device("meta"):
            return mmengine.MODELS.build(config.model)

    return build


def unless_on_meta(method):
    def call(tensor, *arguments, **options):
        return tensor if tensor.is_meta else method(tensor, *arguments, **options)

    return call


def batch_on_8_gpus(config):
    return 8 * config.train_dataloader.batch_size * config.optim_wrapper.accumulative_counts


@pytest.mark.parametrize("name", SHIPPED)
def test_every_shipped_config_builds(name, build_without_memory):
    config = load_config(name)
    scope = config.get("default_scope", "mmpretrain")
    pytest.importorskip(scope)
    with DefaultScope.overwrite_default_scope(scope):
        model = build_without_memory(config)
        for loader in ("train_dataloader", "val_dataloader", "test_dataloader"):
            if config.get(loader):
                Compose(config[loader].dataset.get("pipeline"))
        if "optim_wrapper" in config:
            wrapper = build_optim_wrapper(model, config.optim_wrapper)
            schedule = dict(config.param_scheduler, optimizer=wrapper, end=1000)
            mmengine.PARAM_SCHEDULERS.build(schedule)
            optimised = {p for group in wrapper.optimizer.param_groups for p in group["params"]}
            assert optimised >= {p for p in model.parameters() if p.requires_grad}


@pytest.mark.parametrize(
    ("name", "millions", "patches"),
    [("mae_vit-b_1600e", 86, 196), ("mae_vit-l", 303, 196), ("mae_vit-h", 631, 256)],
)
def test_the_mae_baselines_have_its_sizes_and_schedule(
    name, millions, patches, build_without_memory
):
    config = load_config(f"{name}.py")
    model = build_without_memory(config)
    assert round(sum(p.numel() for p in model.backbone.parameters()) / 1e6) == millions
    assert (model.loss_weights, model.masker.visible_count) == ({"pixel": 1}, patches // 4)
    epochs = config.train_cfg.max_epochs
    assert (epochs, epochs * config.param_scheduler.warmup) == (1600, 40)
    assert batch_on_8_gpus(config) == 4096


@pytest.mark.parametrize("name", ["colour-jitter", "encoder-mask-tokens", "block-0p50", "grid"])
def test_maes_ablations_train(name, photos, tmp_path):
    options = {
        "data_root": str(photos),
        "work_dir": str(tmp_path),
        "default_hooks.monitor": None,
        "model.backbone": dict(arch=dict(ARCH, _delete_=True), patch_size=56),
        "model.neck": DECODER,
        "train_dataloader.batch_size": 16,
        "train_cfg.max_epochs": 3,
        "optim_wrapper.optimizer.lr": 0.1,
    }
    first, last = train(load_config(f"ablations/mae_{name}.py", options)).train_loop.history
    assert last["loss_pixel"] < first["loss_pixel"]


def test_every_stage_2_starts_from_a_shipped_stage_1():
    configs = [load_config(name) for name in SHIPPED]
    folders = {config.work_dir for config in configs if config.model.get("stage") == 1}
    starts = {config.model.stage1_from for config in configs if config.model.get("stage") == 2}
    assert starts <= folders


@pytest.mark.parametrize(("size", "teacher_px", "width"), [("b", 224, 512), ("l", 196, 768)])
def test_paper_configs_match_the_teachers_grid_and_the_papers_batch(
    size, teacher_px, width, monkeypatch
):
    def shallow(model_name, pretrained, quick_gelu, real=open_clip.create_model, **_):
        assert (pretrained, quick_gelu) == ("openai", True)
        config = open_clip.get_model_config(model_name)
        text = dict(vocab_size=8, width=8, heads=1, layers=1)
        return real(model_name, vision_cfg=config["vision_cfg"] | dict(layers=1), text_cfg=text)

    monkeypatch.setattr(open_clip, "create_model", shallow)
    config = load_config(f"cmtmae_vit-{size}_stage2.py")
    config.model.backbone.arch = ARCH  # the student's grid matters, and not its depth or width
    config.model.neck.update(DECODER)
    model = MODELS.build(config.model)
    output = model.ask("teacher", model.crops(torch.zeros(1, 3, *model.input_size)))
    assert model.target_generator.img_size == (teacher_px, teacher_px)
    assert output.all_features().shape == (1, 1 + model.masker.patches, width) == (1, 197, width)
    assert batch_on_8_gpus(config) == 4096


def test_get_model_by_name(mini_run, clip):
    checkpoint = str(next(mini_run.glob("stage2/*.pth")))
    images = torch.randn(1, 3, 64, 64)
    expected = load_encoder(mini_run)(images)
    encoder = mmpretrain.get_model("cmtmae_vit-mini", pretrained=checkpoint)
    torch.testing.assert_close(encoder.extract_feat(images)[0], expected)
    teacher = dict(_delete_=True, type="CLIPTeacher", pretrained=str(clip))
    whole = mmpretrain.get_model("cmtmae_vit-mini_stage2", checkpoint, target_generator=teacher)
    torch.testing.assert_close(whole.extract_feat(images)[0], expected)


def test_an_empty_config_and_a_misspelt_option_are_refused(tmp_path):
    (tmp_path / "empty.py").touch()
    with pytest.raises(UserError, match="defines no model"):
        load_config(tmp_path / "empty.py")
    with pytest.raises(UserError, match="no setting max_epochs"):
        load_config("cmtmae_vit-b_stage1.py", {"max_epochs": 3})


@pytest.mark.parametrize(
    ("cores", "variables", "workers"),
    [
        (64, {}, 12),
        (64, {"LOCAL_WORLD_SIZE": "8"}, 7),
        (10, {"SLURM_CPUS_PER_TASK": "10"}, 9),
        (96, {"SLURM_CPUS_PER_TASK": "6"}, 5),
        (12, {"SLURM_CPUS_PER_TASK": "12", "SLURM_STEP_TASKS_PER_NODE": "8"}, 11),
        (96, {"SLURM_CPUS_PER_TASK": "12", "LOCAL_WORLD_SIZE": "8"}, 11),
        (96, {"SLURM_CPUS_ON_NODE": "48", "LOCAL_WORLD_SIZE": "8"}, 5),
    ],
)
def test_loader_workers_share_the_cores_of_a_gpu_node(monkeypatch, cores, variables, workers):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr("cmtmae_mm.runtime.workers.cores", lambda: cores)
    monkeypatch.setattr("os.environ", variables)
    assert loader_workers() == workers


@pytest.mark.parametrize(
    ("variables", "processes"),
    [
        ({"SLURM_TASKS_PER_NODE": "8"}, 1),  # a batch script, without srun
        ({"SLURM_STEP_TASKS_PER_NODE": "8"}, 8),
        ({"SLURM_STEP_TASKS_PER_NODE": "8(x2),4", "SLURM_NODEID": "1"}, 8),
        ({"SLURM_STEP_TASKS_PER_NODE": "8(x2),4", "SLURM_NODEID": "2"}, 4),
        ({"SLURM_STEP_TASKS_PER_NODE": "1(x4)", "LOCAL_WORLD_SIZE": "8"}, 8),
    ],
)
def test_the_memory_guards_count_a_nodes_processes(monkeypatch, variables, processes):
    monkeypatch.setattr("os.environ", variables | {"SLURM_MEM_PER_NODE": "512"})
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=80))
    assert (local_processes(), host_memory()) == (processes, 2**29)
    assert workers_that_fit(99, batch_bytes=1, prefetch=1) == 80 // processes - 2
