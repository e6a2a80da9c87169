"""Exports of our own encoders, as their libraries load them."""

import os
import stat

import numpy as np
import pytest
import torch

from cmtmae_mm import UserError
from cmtmae_mm.data.sources.files import sample_photos
from cmtmae_mm.models import CMTMAEViT
from cmtmae_mm.models.encoder import Encoder
from cmtmae_mm.weights.exports import FORMATS, export_encoder
from cmtmae_mm.weights.spec import EncoderWeights
from tests.support import ARCH, centre_crop, perturb, run_python

LOAD_WITHOUT_US = """
import gc, os, pathlib, sys
gc.disable()  # which shortens the imports
import numpy as np, onnxruntime, timm, torch, transformers
from PIL import Image

photo = Image.open(sys.argv[1])
for folder in map(pathlib.Path, sys.argv[2:]):
    images = np.load(folder / "images.npy")
    with torch.no_grad():
        model = timm.create_model(f"local-dir:{folder}/timm", pretrained=True).eval()
        np.save(folder / "timm.npy", model.forward_features(torch.tensor(images)))
        transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
        np.save(folder / "timm_input.npy", transform(photo))
        model = transformers.AutoModel.from_pretrained(folder / "transformers")
        np.save(folder / "transformers.npy", model(torch.tensor(images)).last_hidden_state)
    processor = transformers.AutoImageProcessor.from_pretrained(folder / "transformers")
    np.save(folder / "transformers_input.npy", processor(photo)["pixel_values"][0])
    session = onnxruntime.InferenceSession(folder / "onnx/model.onnx")
    np.save(folder / "onnx.npy", session.run(None, {"images": images})[0])
assert "cmtmae_mm" not in sys.modules
os._exit(0)  # without unloading them
"""


def make_encoder(size):
    vit = perturb(CMTMAEViT(ARCH | dict(num_layers=1, feedforward_channels=70), size, 8))
    return Encoder(EncoderWeights(vit.spec((0.4, 0.5, 0.6), (0.2, 0.3, 0.4)), vit.state_dict()))


def test_exports_match_in_a_process_without_this_package(tmp_path):
    for name in ("transformers", "onnxruntime"):
        pytest.importorskip(name)
    square, wide = tmp_path / "square", tmp_path / "wide"
    encoders = {square: make_encoder(56), wide: make_encoder((56, 112))}
    for folder, encoder in encoders.items():
        for to in FORMATS:
            export_encoder(encoder, to, folder / to)
        np.save(folder / "images.npy", torch.randn(5, 3, *encoder.spec.image_size))
    photo = sample_photos().path(1)

    run_python(LOAD_WITHOUT_US, photo, square, wide)

    for folder, encoder in encoders.items():
        expected = encoder(torch.tensor(np.load(folder / "images.npy"))).detach()
        for to in FORMATS:
            np.testing.assert_allclose(np.load(folder / f"{to}.npy"), expected, atol=1e-4, rtol=0)
    for folder, to in ((square, "timm"), (square, "transformers"), (wide, "timm")):
        encoder = encoders[folder]
        our_input = encoder.normalise(centre_crop(photo, encoder.spec.image_size)).numpy()
        assert np.abs(np.load(folder / f"{to}_input.npy") - our_input).mean() < 0.08


def test_a_wrong_export_is_not_written_and_nothing_is_overwritten(tmp_path):
    encoder = make_encoder(16)
    (tmp_path / "mine.txt").touch()
    with pytest.raises(UserError, match="not an empty folder"):
        export_encoder(encoder, "timm", tmp_path)
    encoder.backbone.ln1.eps = 1.0
    with pytest.raises(UserError, match="differs from the original"):
        export_encoder(encoder, "timm", tmp_path / "out")
    assert [path.name for path in tmp_path.iterdir()] == ["mine.txt"]


@pytest.mark.parametrize("to", ["timm", "transformers"])
@pytest.mark.parametrize("umask", [0o022, 0o007])
def test_every_exported_file_follows_the_umask(tmp_path, to, umask):
    pytest.importorskip(to)
    before = os.umask(umask)
    try:
        export_encoder(make_encoder(16), to, tmp_path / "out")
    finally:
        os.umask(before)
    modes = {stat.S_IMODE(file.stat().st_mode) for file in (tmp_path / "out").iterdir()}
    assert modes == {0o666 & ~umask}
