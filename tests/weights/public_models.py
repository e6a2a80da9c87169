"""Small seeded models, saved as their libraries publish them, with those libraries' forwards."""

import json

import open_clip
import pytest
import timm
import torch
from safetensors.torch import save_file

from tests.support import make_clip, perturb

SIZES = dict(
    hidden_size=32, num_hidden_layers=2, num_attention_heads=2, image_size=32, patch_size=8
)
VISION = SIZES | dict(intermediate_size=48)
TEXT = dict(
    hidden_size=8,
    intermediate_size=8,
    num_hidden_layers=1,
    num_attention_heads=1,
    vocab_size=8,
    bos_token_id=0,
    eos_token_id=1,
    pad_token_id=0,
)
TRANSFORMERS = {
    "vit": ("ViTForImageClassification", VISION | dict(qkv_bias=False)),
    "vit_mae": ("ViTMAEModel", VISION | dict(mask_ratio=0.0)),
    "dinov2": ("Dinov2Model", SIZES | dict(image_size=56)),
    "dinov2_with_registers": (
        "Dinov2WithRegistersModel",
        SIZES | dict(image_size=56, num_register_tokens=3),
    ),
    "clip": ("CLIPModel", dict(vision_config=VISION, text_config=TEXT, projection_dim=24)),
    "siglip": ("SiglipModel", dict(vision_config=VISION, text_config=TEXT)),
    "dinov3": ("DINOv3ViTModel", VISION | dict(num_register_tokens=2)),
    "swiglu": ("Dinov2Model", SIZES | dict(use_swiglu_ffn=True)),
}
TIMM = {
    "vit": ("vit_tiny_patch16_224", {}),
    "dinov2": ("vit_small_patch14_dinov2", {}),
    "dinov2_with_registers": ("vit_small_patch14_reg4_dinov2", {}),
    "embedded_registers": ("vit_tiny_patch16_224", dict(reg_tokens=2, init_values=0.5)),
    "clip": ("vit_base_patch16_clip_quickgelu_224", {}),
    "siglip": ("vit_base_patch16_siglip_224", {}),
    "eva": ("eva02_tiny_patch14_224", {}),
    "no_class": ("vit_tiny_patch16_224", dict(class_token=False, global_pool="avg", fc_norm=False)),
    "qk_norm": ("vit_tiny_patch16_224", dict(qk_norm=True)),
}


def save_transformers(folder, kind):
    transformers = pytest.importorskip("transformers")
    name, options = TRANSFORMERS[kind]
    model_class = getattr(transformers, name)
    perturb(model_class(model_class.config_class(**options))).save_pretrained(folder)
    statistics = dict(image_mean=[0.4, 0.5, 0.6], image_std=[0.2, 0.3, 0.4])
    transformers.BitImageProcessor(crop_size=32, **statistics).save_pretrained(folder)
    return folder


def transformers_forward(name, images, **options):
    """Returns the normed tokens, and the model's whole output."""
    attention = "eager" if options.get("output_attentions") else "sdpa"
    tower = transformers_tower(name, attention).to(images.dtype)
    return tower_forward(tower, images, **options)


def transformers_tower(name, attention="sdpa"):
    transformers = pytest.importorskip("transformers")
    model = transformers.AutoModel.from_pretrained(name, attn_implementation=attention)
    return getattr(model, "vision_model", model)


@torch.no_grad()
def tower_forward(tower, images, **options):
    model_type = tower.config.model_type
    if not model_type.startswith("dino"):
        options["interpolate_pos_encoding"] = True
    if model_type == "vit_mae":  # it hides no patch, and sorts them by their noise
        tower.embeddings.config.mask_ratio = 0.0
        patches = images[0, 0].numel() // tower.config.patch_size**2
        options["noise"] = torch.arange(patches).expand(len(images), -1)
    output = tower(images, **options)
    tokens = output.last_hidden_state
    if model_type.startswith("clip"):
        tokens = tower.post_layernorm(tokens)
    return tokens, output


def save_timm(folder, kind):
    name, options = TIMM[kind]
    options = dict(img_size=32, patch_size=8, embed_dim=32, depth=2, num_heads=2, **options)
    model = perturb(timm.create_model(name, **options))
    folder.mkdir(exist_ok=True)
    save_file(model.state_dict(), folder / "model.safetensors")
    timm.models._hub.save_config_for_hf(model, folder / "config.json", model_args=options)
    return folder


def timm_model(folder, size):
    model = timm.create_model(f"local-dir:{folder}", pretrained=True).eval()
    model.set_input_size(tuple(size))
    return model.requires_grad_(False)


def save_open_clip(folder, kind):
    if kind == "clip":
        return make_clip(folder)
    sizes = dict(img_size=32, patch_size=8, embed_dim=32, depth=2, num_heads=2)

    @timm.models.register_model
    def vit_seeded_siglip(pretrained=False, **options):
        return timm.models.vision_transformer.vit_base_patch16_siglip_224(**options | sizes)

    tower = dict(timm_model_name="vit_seeded_siglip", timm_pool="map", timm_proj="none")
    make_clip(folder, quick_gelu=False, **tower)
    config = json.loads((folder / "open_clip_config.json").read_text())
    config["preprocess_cfg"] = dict(mean=[0.5] * 3, std=[0.5] * 3)
    (folder / "open_clip_config.json").write_text(json.dumps(config))
    return folder


@torch.no_grad()
def open_clip_forward(folder, images):
    size = tuple(images.shape[-2:])
    visual = open_clip.create_model(f"local-dir:{folder}", force_image_size=size).visual.eval()
    if hasattr(visual, "trunk"):
        return visual.trunk.forward_features(images)
    normed_tokens = []
    visual.ln_post.register_forward_hook(lambda _, __, output: normed_tokens.append(output))
    visual(images)
    return normed_tokens[0]
