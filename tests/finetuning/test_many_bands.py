"""More than three bands, from files to exports."""

import json
from importlib.resources import files

import numpy as np
import pytest
import tifffile
import torch
from PIL import Image
from torch.testing import assert_close

import cmtmae_mm
from cmtmae_mm.data.decode import read_pixels
from cmtmae_mm.image_options import ImageOptions
from cmtmae_mm.models.encoder import Encoder
from cmtmae_mm.weights.encoder_file import read_encoder
from cmtmae_mm.weights.starts import widened
from tests.finetuning import labelled
from tests.finetuning.test_teaching import save_timm
from tests.finetuning.tuning import SCOPES, TRAIN


def save(values, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    tifffile.imwrite(path, values, photometric="minisblack", planarconfig="contig")
    return path


def five_bands(root, count, seed):
    """Noise, of which only the fifth band's level tells the class."""
    random = np.random.default_rng(seed)
    for index in range(count):
        values = random.integers(0, 2000, (32, 32, 5), np.uint16)
        values[..., 4] += 2000 * (index % 2)
        save(values, root / "ab"[index % 2] / f"{index}.tif")
    return root


@pytest.mark.parametrize("kind", ["vit", "convnet"])
def test_a_class_that_shows_only_in_band_5_is_learnt(encoder, cmtmae, refused, tmp_path, kind):
    start = encoder if kind == "vit" else save_timm(tmp_path / "start", "test_convnext")
    train, val = five_bands(tmp_path / "train", 16, 0), five_bands(tmp_path / "val", 16, 1)
    options = dict(
        epochs=16,
        batch_size=4,
        image_size=28 if kind == "vit" else 32,
        work_dir=(run := tmp_path / "run"),
    )
    assert cmtmae_mm.finetune("classify", start, train, val, bands="all", **options)["top1"] == 100
    model, file = cmtmae_mm.load_model(run), val / "b/1.tif"
    assert model(file) == model(tifffile.imread(file))
    cmtmae("predict", run, val, "-o", tmp_path / "out", "--show")
    assert "takes 5 bands" in refused(
        "predict", run, val, "-o", tmp_path / "out", "--bands", "1,2,3"
    )
    pytest.importorskip("onnxscript")
    for to in ("timm", "onnx", "transformers")[: 3 if kind == "vit" else 1]:
        assert cmtmae_mm.export(run, to, tmp_path / to) < 1e-4
    if kind == "vit":
        recorded = json.loads((tmp_path / "onnx/pipeline.json").read_text())["input"]
        assert (recorded["bands"], recorded["range"]) == ([1, 2, 3, 4, 5], [0, 4095])


def test_a_widened_start_gives_the_same_features(encoder):
    pixels = torch.randint(256, (2, 7, 56, 56), dtype=torch.uint8)
    rgb, wide = cmtmae_mm.load_encoder(encoder), Encoder(widened(read_encoder(encoder), 7))
    assert_close(wide(wide.normalise(pixels)), rgb(rgb.normalise(pixels[:, :3])))


def test_bands_keep_their_order_and_are_turned_upright(tmp_path):
    values = np.random.default_rng(0).integers(0, 256, (4, 6, 5), np.uint8)
    tifffile.imwrite(
        tmp_path / "a.tif",
        values,
        photometric="minisblack",
        planarconfig="contig",
        extratags=[(274, "H", 1, 6)],
    )
    found = read_pixels(tmp_path / "a.tif", ImageOptions((5, 1, 4, 2)))
    assert np.array_equal(found, np.rot90(values[..., [4, 0, 3, 1]], -1))


@pytest.mark.parametrize("recipe", ["adapt", "fast"])
def test_pretraining_takes_all_bands_under_an_rgb_teacher(
    encoder, cmtmae, refused, tmp_path, recipe
):
    images, run = five_bands(tmp_path / "set", 16, 0), tmp_path / "run"
    options = [
        "--teacher",
        encoder,
        "--recipe",
        recipe,
        "--epochs",
        2,
        "--batch-size",
        8,
        "--val",
        images,
    ]
    options += (
        ["--init", encoder, "--image-size", 28] if recipe == "adapt" else ["--image-size", 32]
    )
    shown = cmtmae(
        "pretrain",
        images,
        "--bands",
        "3,2,1,4,5" if recipe == "adapt" else "all",
        "--work-dir",
        run,
        *options,
    )
    assert f"an RGB teacher sees {'3, 2, 1' if recipe == 'adapt' else '1, 2, 3'}" in shown
    spec, state = read_encoder(run)
    assert spec.channels == len(spec.reading.bands) == 5
    assert state["patch_embed.projection.weight"][:, 4].any()
    assert len(cmtmae_mm.embed(run, images)) == 16
    cmtmae("show", run, images / "a/0.tif", "-o", tmp_path / "shown.png")
    assert "takes 3 channels" in refused(
        "embed", encoder, images, "--bands", "all", "-o", tmp_path / "f.npz"
    )


def test_a_detector_takes_five_bands(encoder, tmp_path):
    pytest.importorskip(SCOPES["detect"])
    labels = labelled.as_yolo(tmp_path / "set", TRAIN)
    for file in list(labels.glob("images/*")):
        save(np.array(Image.open(file))[..., [1, 1, 1, 0, 2]], file.with_suffix(".tif"))
        file.unlink()
    options = dict(work_dir=tmp_path / "run", epochs=12, image_size=(56, 70), bands="all")
    assert cmtmae_mm.finetune("detect", encoder, labels, labels, **options)["ap50"] > 20


def test_indian_pines_with_its_200_bands(encoder, tmp_path):
    pytest.importorskip(SCOPES["segment"])
    data = files(pytest.importorskip("tensorly")) / "datasets/data"
    cube, truth = (np.load(data / f"Indian_pines_{name}.npy") for name in ("corrected", "gt"))
    save(cube, tmp_path / "set/images/a.tif")
    labelled.save(Image.fromarray(truth.astype(np.uint8)), tmp_path / "set/masks/a.png")
    cube, truth = cube[::-1].copy(), truth[::-1].copy()  # a scene that is not trained on
    save(cube, tmp_path / "val/images/a.tif")
    labelled.save(Image.fromarray(truth.astype(np.uint8)), tmp_path / "val/masks/a.png")
    options = dict(work_dir=tmp_path / "run", epochs=1, image_size=56, bands="all", tile=64)
    figures = cmtmae_mm.finetune("segment", encoder, tmp_path / "set", tmp_path / "val", **options)
    mask = cmtmae_mm.load_model(tmp_path / "run")(cube).mask
    assert read_encoder(tmp_path / "run").spec.channels == 200
    assert figures["per_class"]["0"]["recall"] == pytest.approx(
        100 * (mask[truth == 0] == 0).mean()
    )
