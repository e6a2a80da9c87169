import json
import shutil
import zipfile

import open_clip
import pytest
import timm
import torch
from huggingface_hub import hf_hub_download
from mmpretrain.registry import MODELS
from safetensors.torch import save_file
from torch.testing import assert_close

from cmtmae_mm import UserError
from cmtmae_mm.models import CLIPTeacher, ViTTeacher
from cmtmae_mm.models.teachers.pretrained import teacher_config
from tests.models.reference import open_clip_outputs
from tests.models.support import assert_teacher_gives, open_clip_tower
from tests.support import make_clip, perturb


def normalise(pixels, mean, std):
    return (pixels - torch.tensor(mean).view(3, 1, 1)) / torch.tensor(std).view(3, 1, 1)


@pytest.mark.parametrize("quick_gelu", [True, False])
@pytest.mark.parametrize("grid", [(4, 4), (3, 6)])
def test_clip_equals_open_clip(tmp_path, quick_gelu, grid):
    name = f"local-dir:{make_clip(tmp_path, quick_gelu=quick_gelu)}"
    size = (8 * grid[0], 8 * grid[1])
    pixels = torch.rand(2, 3, *size)
    visual = open_clip.create_model(name, force_image_size=size).visual
    assert_teacher_gives(
        CLIPTeacher(grid, pretrained=name), pixels, *open_clip_outputs(visual, pixels)
    )


@pytest.fixture
def tiny_architecture(clip, tmp_path, monkeypatch):
    """Registers the test CLIP, without its QuickGELU flag, under a name and an `openai` tag."""
    config = json.loads((clip / "open_clip_config.json").read_text())["model_cfg"]
    del config["quick_gelu"]
    (tmp_path / "Tiny.json").write_text(json.dumps(config))
    open_clip.add_model_config(tmp_path / "Tiny.json")
    file = str(shutil.copy(clip / "open_clip_model.safetensors", tmp_path))
    tag = open_clip.get_pretrained_cfg("ViT-B-16", "openai") | {"file": file}
    monkeypatch.setitem(open_clip.pretrained._PRETRAINED, "Tiny", {"openai": tag})
    return file


@pytest.mark.filterwarnings("ignore:QuickGELU mismatch")
def test_openai_weights_get_quick_gelu_and_a_bare_file_must_say(clip, tiny_architecture):
    right = CLIPTeacher((4, 4), pretrained=str(clip)).fingerprint
    assert CLIPTeacher((4, 4), "Tiny", "openai").fingerprint == right
    assert CLIPTeacher((4, 4), "Tiny", tiny_architecture, quick_gelu=True).fingerprint == right
    assert CLIPTeacher((4, 4), "Tiny", tiny_architecture, quick_gelu=False).fingerprint != right
    with pytest.raises(UserError, match="activation"):
        CLIPTeacher((4, 4), "Tiny", tiny_architecture)


@pytest.mark.filterwarnings("ignore:QuickGELU mismatch")
def test_nothing_about_a_clip_file_is_guessed_in_silence(clip, tiny_architecture, monkeypatch):
    warnings = []
    right = CLIPTeacher((4, 4), pretrained=str(clip)).fingerprint
    monkeypatch.setattr("cmtmae_mm.weights.public.open_clip_form.warn", warnings.append)
    with pytest.raises(UserError, match="activation"):
        CLIPTeacher((4, 4), pretrained=tiny_architecture)
    given = CLIPTeacher((4, 4), "Tiny", tiny_architecture, True, mean=[0.5] * 3, std=[0.2] * 3)
    assert given.normalise.std.flatten().tolist() == pytest.approx([0.2] * 3)
    beside_its_config = str(clip / "open_clip_model.safetensors")
    assert CLIPTeacher((4, 4), "Tiny", beside_its_config).fingerprint == right
    assert not warnings
    CLIPTeacher((4, 4), "Tiny", tiny_architecture, True)
    assert "OpenAI's mean and deviation" in warnings[0]
    monkeypatch.setitem(
        open_clip.pretrained._PRETRAINED, "Tiny-8", open_clip.pretrained._PRETRAINED["Tiny"]
    )
    monkeypatch.setitem(
        open_clip.factory._MODEL_CONFIGS, "Tiny-8", open_clip.get_model_config("Tiny")
    )
    assert CLIPTeacher((4, 4), "Tiny/8", "openai").fingerprint == right


def test_a_torchscript_file_is_named_as_such(tmp_path):
    with zipfile.ZipFile(tmp_path / "ViT-B-16.pt", "w") as archive:
        archive.writestr("ViT-B-16/constants.pkl", b"")
    for name in (str(tmp_path / "ViT-B-16.pt"), f"ViT-B-16:{tmp_path / 'ViT-B-16.pt'}"):
        with pytest.raises(UserError, match=r"TorchScript(.|\n)*ViT-B-16:openai"):
            MODELS.build(teacher_config(name) | {"grid": (4, 4)})


def test_clip_from_the_hub(clip, monkeypatch):
    def download(repository, filename=None, **options):
        assert repository == "some/clip"
        return str(clip / (filename or "open_clip_model.safetensors"))

    monkeypatch.setattr(open_clip.factory, "download_pretrained_from_hf", download)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    from_folder = CLIPTeacher((4, 4), pretrained=str(clip))
    assert CLIPTeacher((4, 4), pretrained="hf-hub:some/clip").fingerprint == from_folder.fingerprint


def test_a_clip_folder_without_weights_is_refused(tmp_path):
    (make_clip(tmp_path) / "open_clip_model.safetensors").unlink()
    with pytest.raises(UserError, match="Could not load the CLIP teacher"):
        CLIPTeacher((4, 4), pretrained=str(tmp_path))


def test_clip_features_before_the_projection(clip):
    visual = open_clip_tower(clip)
    pixels = torch.rand(1, 3, 32, 32)
    block = CLIPTeacher((4, 4), pretrained=str(clip), features="block")(pixels).all_features()
    assert_close(visual.ln_post(block) @ visual.proj, open_clip_outputs(visual, pixels)[0])


def check_against_transformers(name, grid, registers=0, **options):
    transformers = pytest.importorskip("transformers")
    teacher = ViTTeacher(grid, str(name))
    inputs = transformers.AutoImageProcessor.from_pretrained(name)
    model = transformers.AutoModel.from_pretrained(name, attn_implementation="eager")
    pixels = torch.rand(1, 3, *teacher.img_size)
    with torch.no_grad():
        output = model(
            normalise(pixels, inputs.image_mean, inputs.image_std),
            output_attentions=True,
            **options,
        )
    assert_teacher_gives(
        teacher, pixels, output.last_hidden_state, output.attentions[-1], registers, 5e-4
    )


@pytest.mark.parametrize(
    ("name", "grid", "options"),
    [
        ("facebook/dinov2-small", (8, 6), {}),
        ("google/vit-base-patch16-224", (5, 7), {"interpolate_pos_encoding": True}),
    ],
)
def test_real_models_equal_transformers(name, grid, options):
    try:
        hf_hub_download(name, "model.safetensors")
    except OSError:
        pytest.skip(f"{name} cannot be downloaded")
    check_against_transformers(name, grid, **options)


def test_register_tokens_are_dropped(tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = dict(
        hidden_size=32, num_hidden_layers=2, num_attention_heads=2, image_size=32, patch_size=8
    )
    config = transformers.Dinov2WithRegistersConfig(num_register_tokens=3, **sizes)
    perturb(transformers.Dinov2WithRegistersModel(config)).save_pretrained(tmp_path)
    transformers.BitImageProcessor().save_pretrained(tmp_path)
    check_against_transformers(tmp_path, (3, 5), registers=3)


@pytest.mark.parametrize(
    "extras", [{}, dict(reg_tokens=2, no_embed_class=True, qk_norm=True, init_values=0.5)]
)
def test_timm_models_equal_timm(tmp_path, extras):
    options = dict(img_size=32, patch_size=8, embed_dim=32, depth=2, num_heads=2, **extras)
    model = perturb(timm.create_model("vit_tiny_patch16_224", **options)).eval()
    save_file(model.state_dict(), tmp_path / "model.safetensors")
    timm.models._hub.save_config_for_hf(model, tmp_path / "config.json", model_args=options)
    model.set_input_size((24, 40))
    seen, last = [], model.blocks[-1].attn
    last.fused_attn = False
    last.attn_drop.register_forward_hook(lambda _, __, output: seen.append(output))
    pixels, inputs = torch.rand(2, 3, 24, 40), model.pretrained_cfg
    tokens = model.forward_features(normalise(pixels, inputs["mean"], inputs["std"]))
    assert_teacher_gives(
        ViTTeacher((3, 5), str(tmp_path)), pixels, tokens, seen[0], extras.get("reg_tokens", 0)
    )


def test_other_networks_are_refused(monkeypatch):
    resnet = timm.create_model("resnet10t")
    monkeypatch.setattr(timm, "create_model", lambda *args, **kwargs: resnet)
    with pytest.raises(UserError, match=r"\(ResNet\) cannot teach"):
        ViTTeacher((4, 4), "resnet10t")


def test_teacher_names(clip):
    assert teacher_config(str(clip)) == {"type": "CLIPTeacher", "pretrained": str(clip)}
    assert teacher_config(f"local-dir:{clip}") == teacher_config(str(clip))
    assert teacher_config("ViT-B-16:openai") == {
        "type": "CLIPTeacher",
        "model_name": "ViT-B-16",
        "pretrained": "openai",
    }
    assert teacher_config("facebook/dinov2-small")["type"] == "ViTTeacher"
    assert teacher_config("vit_small_patch16_224.dino")["type"] == "ViTTeacher"


def test_openai_weights_get_quick_gelu_through_timm_too(monkeypatch):
    sizes = dict(img_size=32, embed_dim=32, depth=2, num_heads=2, num_classes=0)
    right = perturb(timm.create_model("vit_base_patch16_clip_quickgelu_224.openai", **sizes), 0.3)
    wrong = timm.create_model("vit_base_patch16_clip_224.openai", **sizes)
    wrong.load_state_dict(right.state_dict())
    monkeypatch.setattr(timm, "create_model", lambda *args, **kwargs: wrong)
    pixels, inputs = torch.rand(1, 3, 32, 32), right.pretrained_cfg
    expected = right.forward_features(normalise(pixels, inputs["mean"], inputs["std"]))
    assert_close(
        ViTTeacher((2, 2), "vit_base_patch16_clip_224.openai")(pixels).all_features(), expected
    )
