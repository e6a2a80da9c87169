"""An encoder as a folder that timm, transformers or ONNX Runtime loads without this package."""

import importlib.util
import json
import logging
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from PIL import Image
from safetensors.torch import save_file
from torch import Tensor

from cmtmae_mm.errors import UserError, check_choice
from cmtmae_mm.weights import keys
from cmtmae_mm.weights.encoder_file import CROP_SHARE, EncoderSpec

TOLERANCE = 1e-4
Forward = Callable[[Tensor], Tensor]


def export_encoder(encoder: Any, to: str, folder: Path) -> float:
    """Writes `folder` only if the export, loaded back, gives the `Encoder`'s features.

    Returns their largest difference.
    """
    check_choice("--to", to, FORMATS)
    if missing := [name for name in FORMATS[to].needs if not importlib.util.find_spec(name)]:
        raise UserError(f"Writing and checking this export needs: pip install {' '.join(missing)}")
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UserError(f"{folder} exists and is not an empty folder. Choose another -o.")
    folder.parent.mkdir(parents=True, exist_ok=True)
    images = torch.randn(3, 3, *encoder.spec.image_size, generator=torch.Generator().manual_seed(0))
    with tempfile.TemporaryDirectory(dir=folder.parent, prefix=".") as scratch, torch.no_grad():
        draft = Path(scratch, "export")
        draft.mkdir()
        expected = encoder(images)
        difference = float((FORMATS[to].write(encoder, draft)(images) - expected).abs().max())
        if not difference <= TOLERANCE * max(1, float(expected.abs().max())):
            raise UserError(
                f"The {to} export differs from the encoder by {difference:.1e}; not written."
            )
        folder.mkdir(exist_ok=True)
        for file in draft.iterdir():
            file.replace(folder / file.name)
    return difference


def _write_json(path: Path, content: dict) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n")


def _write_preprocessing(spec: EncoderSpec, folder: Path) -> None:
    """In transformers' format: the same centre crop as `cmtmae embed` takes."""
    height, width = spec.image_size
    resized = {"height": round(height / CROP_SHARE), "width": round(width / CROP_SHARE)}
    config = {
        "image_processor_type": "BitImageProcessor",
        "size": {"shortest_edge": resized["height"]} if height == width else resized,
        "resample": int(Image.Resampling.BICUBIC),
        "do_center_crop": True,
        "crop_size": {"height": height, "width": width},
        "rescale_factor": 1 / 255,
        "image_mean": spec.mean,
        "image_std": spec.std,
    }
    _write_json(folder / "preprocessor_config.json", config)


def _to_timm(encoder: Any, folder: Path) -> Forward:
    import timm

    spec = encoder.spec
    config = {
        "architecture": "vit_base_patch16_224",  # model_args overrides all of its sizes
        "num_classes": 0,
        "model_args": {
            "img_size": spec.image_size,
            "patch_size": spec.patch_size,
            "embed_dim": spec.width,
            "depth": spec.depth,
            "num_heads": spec.heads,
            "mlp_ratio": keys.timm_mlp_ratio(spec.width, spec.mlp_width),
        },
        "pretrained_cfg": {
            "input_size": (3, *spec.image_size),
            "fixed_input_size": True,
            "interpolation": "bicubic",
            "crop_pct": CROP_SHARE,
            "mean": spec.mean,
            "std": spec.std,
            "num_classes": 0,
            "first_conv": "patch_embed.proj",
            "classifier": "head",
        },
    }
    _write_json(folder / "config.json", config)
    save_file(
        keys.to_timm(encoder.backbone.state_dict(), keys.MMPRETRAIN), folder / "model.safetensors"
    )
    return timm.create_model(f"local-dir:{folder}", pretrained=True).eval().forward_features


def _to_transformers(encoder: Any, folder: Path) -> Forward:
    from transformers import AutoModel

    spec = encoder.spec
    height, width = spec.image_size
    config = {
        "model_type": "vit",
        "architectures": ["ViTModel"],
        "image_size": height if height == width else (height, width),
        "patch_size": spec.patch_size,
        "hidden_size": spec.width,
        "num_hidden_layers": spec.depth,
        "num_attention_heads": spec.heads,
        "intermediate_size": spec.mlp_width,
        "hidden_act": "gelu",
        "layer_norm_eps": encoder.backbone.ln1.eps,
    }
    _write_json(folder / "config.json", config)
    _write_preprocessing(spec, folder)
    state = keys.split_qkv(keys.to_timm(encoder.backbone.state_dict(), keys.MMPRETRAIN))
    state = keys.from_timm(state, keys.TRANSFORMERS_VIT)
    # ViTModel always has a pooler; left out, it would be random at every load.
    state["pooler.dense.weight"] = torch.eye(spec.width)
    state["pooler.dense.bias"] = torch.zeros(spec.width)
    save_file(state, folder / "model.safetensors", metadata={"format": "pt"})
    model = AutoModel.from_pretrained(folder)
    return lambda images: model(images).last_hidden_state


def _to_onnx(encoder: Any, folder: Path) -> Forward:
    import onnxruntime

    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)
        torch.onnx.export(
            encoder,
            (torch.zeros(2, 3, *encoder.spec.image_size),),
            folder / "model.onnx",
            input_names=["images"],
            output_names=["tokens"],
            dynamic_shapes=({0: torch.export.Dim("batch")},),
            dynamo=True,
            external_data=False,
            verbose=False,
        )
    _write_preprocessing(encoder.spec, folder)
    session = onnxruntime.InferenceSession(
        folder / "model.onnx", providers=["CPUExecutionProvider"]
    )
    return lambda images: torch.from_numpy(session.run(None, {"images": images.numpy()})[0])


class Format(NamedTuple):
    write: Callable[[Any, Path], Forward]  # writes the folder, and loads it back
    needs: tuple[str, ...] = ()


FORMATS = {
    "timm": Format(_to_timm),
    "transformers": Format(_to_transformers, ("transformers",)),
    "onnx": Format(_to_onnx, ("onnx", "onnxscript", "onnxruntime")),
}
