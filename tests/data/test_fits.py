"""How an image of any shape is brought to an encoder's input size."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import cmtmae_mm
from cmtmae_mm.data.fits import fit_image
from cmtmae_mm.image_options import ImageOptions
from tests.support import ROOT


@given(st.integers(16, 600), st.integers(16, 600), st.sampled_from([(8, 8), (8, 16)]))
def test_tiles_see_both_ends_of_any_shape(width, height, size):
    pixels = np.zeros((height, width), np.uint8)
    pixels[: height // 8, : width // 8] = pixels[-height // 8 :, -width // 8 :] = 255
    tiles, seen = fit_image(Image.fromarray(pixels), size, ImageOptions(fit="tiles"))
    assert (tiles.shape[1:], seen) == ((3, *size), 1)
    assert min(tiles[0, 0, 0, 0], tiles[-1, 0, -1, -1]) > 128


def test_a_strips_features_are_the_mean_of_its_tiles(trained, cmtmae, tmp_path):
    encoder = trained / "stage2"
    squares = np.random.default_rng(0).integers(0, 256, (5, 32, 32, 3), np.uint8)
    strip = tmp_path / "strip.png"
    Image.fromarray(np.hstack(squares)).save(strip)
    expected = cmtmae_mm.embed(encoder, squares, fit="whole").mean(0)

    output = tmp_path / "f.npz"
    assert "100%" in cmtmae("embed", encoder, strip, "-o", output, "--fit", "tiles")
    np.testing.assert_allclose(np.load(output)["features"][0], expected, atol=1e-5)
    np.testing.assert_allclose(cmtmae_mm.embed(encoder, strip)[0], expected, atol=1e-5)
    options = "--fit", "tiles", "--image-size", 16
    assert "5 rows" in cmtmae("show", encoder, strip, "-o", tmp_path / "a.png", *options)


def test_an_encoder_that_crops_says_how_little_of_a_strip_it_sees(cmtmae, tmp_path):
    encoder = ROOT / "tests/migrations/released/v1/encoder.safetensors"
    Image.new("RGB", (320, 64)).save(tmp_path / "strip.png")
    printed = cmtmae("embed", encoder, tmp_path / "strip.png", "-o", tmp_path / "f.npz")
    assert "leaves out most of 1 of" in printed
    assert "15%" in printed
