import mmpretrain
import open_clip
import pytest
import torch
from mmpretrain.registry import MODELS

from cmtmae_mm import UserError, load_encoder
from cmtmae_mm.engine.config import CONFIGS, load_config
from cmtmae_mm.runtime.workers import loader_workers
from tests.support import model_config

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
    model = MODELS.build(
        load_config(f"ablations/{name}.py").to_dict()["model"] | model_config(clip)
    )
    assert (model.loss_weights, model.masker.is_guided) == TERMS[name]


def test_every_stage_2_starts_from_a_shipped_stage_1():
    paths = [path for path in CONFIGS.rglob("*.py") if not path.parent.name.startswith("_")]
    configs = [load_config(path) for path in paths if path.stem != "__init__"]
    folders = {config.work_dir for config in configs if config.model.get("stage") == 1}
    assert {
        config.model.stage1_from for config in configs if config.model.get("stage") == 2
    } <= folders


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
    monkeypatch.setattr("cmtmae_mm.models.backbone.init_like_mae", lambda module: None)
    config = load_config(f"cmtmae_vit-{size}_stage2.py")
    model = MODELS.build(config.model)
    output = model.ask_teacher(torch.zeros(1, 3, *model.input_size))
    assert model.target_generator.img_size == (teacher_px, teacher_px)
    assert output.all_features().shape == (1, 1 + model.masker.patches, width) == (1, 197, width)
    assert 8 * config.train_dataloader.batch_size * config.optim_wrapper.accumulative_counts == 4096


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
        (96, {"SLURM_CPUS_PER_TASK": "12", "LOCAL_WORLD_SIZE": "8"}, 11),
        (96, {"SLURM_CPUS_ON_NODE": "48", "LOCAL_WORLD_SIZE": "8"}, 5),
    ],
)
def test_loader_workers_share_the_cores_of_a_gpu_node(monkeypatch, cores, variables, workers):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr("cmtmae_mm.runtime.workers.cores", lambda: cores)
    monkeypatch.setattr("os.environ", variables)
    assert loader_workers() == workers
