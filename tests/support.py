"""Small models, configs and data for the tests."""

import json
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from mmengine.hooks import Hook
from mmpretrain.registry import MODELS

from cmtmae_mm.data.fits import fit_image
from cmtmae_mm.engine.config import load_config
from cmtmae_mm.engine.launch import build_runner
from cmtmae_mm.image_options import ImageOptions
from cmtmae_mm.weights.checkpoints import read_checkpoint

ROOT = Path(__file__).parents[1]
ARCH = dict(embed_dims=32, num_layers=2, num_heads=2, feedforward_channels=64)
DECODER = dict(decoder_embed_dim=16, decoder_depth=2, decoder_num_heads=2)
CLIP_WIDTH = 24


def shared(name):
    path = Path(os.environ.get("CMTMAE_TEST_DATA", ROOT.parent / "shared" / "data"), name)
    if not path.exists():
        pytest.skip(f"needs the real data set {name} under CMTMAE_TEST_DATA")
    return path


def centre_crop(path, size):
    return fit_image(path, size, ImageOptions(fit="crop")).tiles[0]


def perturb(module, scale=0.05):
    """Gives biases and norms values of their own, so that a mix-up shows."""
    with torch.no_grad():
        for name, parameter in module.named_parameters():
            if "pos_embed" not in name:
                parameter.add_(scale * torch.randn_like(parameter))
    return module


def make_clip(folder, seed=0, quick_gelu=True, **vision):
    import open_clip
    from safetensors.torch import save_file

    config = dict(
        embed_dim=CLIP_WIDTH,
        quick_gelu=quick_gelu,
        vision_cfg=dict(image_size=32, patch_size=8, width=32, head_width=16, layers=2) | vision,
        text_cfg=dict(context_length=4, vocab_size=8, width=8, heads=1, layers=1),
    )
    torch.manual_seed(seed)
    folder.mkdir(parents=True, exist_ok=True)
    save_file(
        perturb(open_clip.CLIP(**config)).state_dict(), folder / "open_clip_model.safetensors"
    )
    (folder / "open_clip_config.json").write_text(json.dumps({"model_cfg": config}))
    return folder


def model_config(clip, **changes):
    return (
        dict(
            type="CMTMAE",
            backbone=dict(type="CMTMAEViT", arch=ARCH, img_size=32, patch_size=8),
            neck=DECODER,
            target_generator=dict(type="CLIPTeacher", pretrained=str(clip)),
        )
        | changes
    )


def make_model(clip, **changes):
    torch.manual_seed(0)
    model = MODELS.build(model_config(clip, **changes))
    model.init_weights()
    return perturb(model)


def run_config(clip, photos, work_dir, stage=1, options=None):
    """The shipped mini config, shrunk further: 8 steps of 4 images."""
    config = load_config(f"cmtmae_vit-mini_stage{stage}.py", {"data_root": str(photos)})
    config.model.pop("target_generator")
    config.model.update(model_config(clip))
    config.default_hooks.pop("monitor")
    config.work_dir = str(work_dir / f"stage{stage}")
    if stage == 2:
        config.model.stage1_from = str(work_dir / "stage1")
    small = {
        "train_dataloader.batch_size": 4,
        "train_cfg.max_epochs": 2,
        "train_cfg.log_interval": 3,
    }
    config.merge_from_dict(small | {"auto_scale_lr.enable": False} | (options or {}))
    return config


def train(config, hook=None):
    runner = build_runner(config)
    if hook:
        runner.register_hook(hook, "LOW")
    runner.train()
    return runner


def final_state(folder):
    return read_checkpoint(folder).content["state_dict"]


def assert_same_bits(first, second):
    torch.testing.assert_close(dict(first), dict(second), rtol=0, atol=0)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return str(probe.getsockname()[1])


def launcher_env():
    return os.environ | {"PYTHON": sys.executable, "PORT": free_port()}


def run(*command, **options):
    done = subprocess.run(
        list(map(str, command)),
        capture_output=True,
        text=True,
        env=launcher_env(),
        timeout=600,
        **options,
    )
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-5000:]
    return done.stdout


def run_python(code, *arguments):
    return run(sys.executable, "-c", code, *arguments)


class Watch(Hook):
    """Calls `look(runner)` before each step and after the last, and keeps the answers."""

    def __init__(self, look):
        self.look, self.seen = look, []

    def before_train_iter(self, runner, **kwargs):
        self.seen.append(self.look(runner))

    def after_train(self, runner):
        self.seen.append(self.look(runner))


def stop_at(step, number=signal.SIGTERM):
    return Watch(lambda runner: runner.iter == step - 1 and os.kill(os.getpid(), number))


def copy_state(module):
    return {name: value.clone() for name, value in module.state_dict().items()}


def stock_pipeline(*more):
    crop = dict(type="RandomResizedCrop", scale=32, crop_ratio_range=(0.2, 1.0), backend="pillow")
    flip = dict(type="RandomFlip", prob=0.5)
    return [dict(type="LoadImageFromFile"), crop, flip, *more, dict(type="PackInputs")]


def watch_colours(model):
    """Collects the colour, as RGB in [0, 1], that reaches the student and the teacher."""
    seen, student, teacher = [], model.backbone.encode_visible, model.target_generator
    mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])

    def encode(images, visible):
        seen.append(images.mean((0, 2, 3)) * std + mean)
        return student(images, visible)

    model.backbone.encode_visible = encode
    teacher.register_forward_pre_hook(lambda _, given: seen.append(given[0].mean((0, 2, 3))))
    return seen


def assert_red(seen):
    assert len(seen) >= 2
    for colour in seen:
        torch.testing.assert_close(colour, torch.tensor([1.0, 0, 0]), atol=1e-4, rtol=0)
