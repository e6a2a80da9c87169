"""Which values of a deep image become black and white, where the user gives no range."""

from dataclasses import replace

import numpy as np
import pytest
import tifffile
from PIL import Image

import cmtmae_mm
from cmtmae_mm import UserError
from cmtmae_mm.data.decode import read_image
from cmtmae_mm.data.in_memory import each_image
from cmtmae_mm.data.ranges import reading_for_training
from cmtmae_mm.image_options import BY_FILE, ImageOptions
from cmtmae_mm.pretraining.plan import plan
from cmtmae_mm.pretraining.request import PretrainRequest
from cmtmae_mm.weights.encoder_file import read_encoder, write_encoder
from cmtmae_mm.weights.spec import EncoderWeights
from tests.data.examples import (
    BANDS,
    GREY,
    HEIGHTS,
    RGB,
    SIX,
    TWELVE_BITS,
    as_rgb,
    chosen_reading,
    picture,
)
from tests.support import ROOT


@pytest.fixture
def scans(tmp_path):
    """A bright and a dim 12-bit scan with a hot pixel, an 8-bit file, and their equivalents."""
    for folder in ("deep", "clean"):
        (tmp_path / folder).mkdir()
        Image.fromarray(GREY // 2).save(tmp_path / folder / "c.png")
    for name, levels in (("a", GREY.copy()), ("b", GREY // 4)):
        deep = (levels * (4095 / 255)).round().astype("u2")
        deep[0, 1], levels[0, 1] = 65535, 255
        Image.fromarray(deep).save(tmp_path / f"deep/{name}.png")
        Image.fromarray(levels).save(tmp_path / f"clean/{name}.png")
    return tmp_path / "deep", tmp_path / "clean"


@pytest.mark.parametrize(
    ("fill", "low", "step", "expected"),
    [(0, 7000, 8, (7000, 9040)), (-9999, 300, 1, (300, 555)), (0, 50000, 50, "type")],
)
def test_an_untagged_margin_does_not_count(tmp_path, fill, low, step, expected):
    scene = low + step * GREY.astype("i4")
    scene[-10:] = fill
    tifffile.imwrite(tmp_path / "a.tif", scene.astype("i2" if fill else "u2"))
    assert chosen_reading(tmp_path).range == expected


def test_the_range_comes_from_every_band(tmp_path):
    scene = np.random.default_rng(0).integers(0, [256, 256, 4096], (256, 256, 3), np.uint16)
    tifffile.imwrite(tmp_path / "a.tif", scene)
    assert chosen_reading(tmp_path).range == (0, 4095)


def test_a_range_without_deep_images_gets_a_warning(tmp_path, warnings):
    Image.fromarray(RGB).save(tmp_path / "a.png")
    assert np.array_equal(picture(tmp_path, range=(0, 99)), RGB)
    assert "--range applies only" in warnings().splitlines()[0]


def test_arrays_of_16_bits_share_one_range_however_dark():
    sources = list(each_image([TWELVE_BITS, GREY.astype("u2")]))
    reading = reading_for_training(sources, ImageOptions(), ImageOptions()).reading
    bright, dark = (np.asarray(read_image(source, reading)) for source in sources)
    assert np.array_equal(bright, RGB)
    assert np.array_equal(dark, as_rgb((GREY * (255 / 4095)).round().astype("u1")))


@pytest.mark.parametrize(
    ("values", "clean"),
    [
        (TWELVE_BITS, RGB),
        ((RGB // 3 * (4095 / 255)).round().astype("u2"), RGB // 3),  # dim, and it stays so
        (RGB.astype("u2") // 8 * 257, RGB // 8),
        ((RGB // 2 / 255).astype("f4"), RGB // 2),
        (RGB.astype("u2") * 4 + 29000, RGB),  # a thermal camera's
        (HEIGHTS, GREY),
    ],
)
def test_an_image_by_itself_gets_the_fewest_bits_or_its_spread(tmp_path, values, clean):
    tifffile.imwrite(tmp_path / "a.tif", values, photometric=2 if values.ndim == 3 else 1)
    shown = read_image(tmp_path / "a.tif", ImageOptions(range=BY_FILE))
    assert np.array_equal(shown, as_rgb(clean))


def test_an_encoder_without_a_range_names_the_one_for_a_set(trained, scans, cmtmae, tmp_path):
    encoder = trained / "stage2"
    deep, clean = scans
    output = tmp_path / "f.npz"
    assert read_encoder(encoder).spec.reading.range is None
    assert "--range=0:4095" in cmtmae("embed", encoder, deep, "-o", output)
    cmtmae("embed", encoder, deep, "-o", output, "--range=0:4095")
    expected = cmtmae_mm.embed(encoder, clean)
    np.testing.assert_allclose(np.load(output)["features"], expected, atol=1e-5)
    assert "-8:4095" in cmtmae("embed", encoder, deep, "-o", output, "--range", "-8:4095")


@pytest.mark.parametrize(("recorded", "used"), [((0, 8000), (0, 8000)), ((0, 60000), (0, 4095))])
def test_learning_takes_the_sets_own_range_if_the_starts_does_not_suit(tmp_path, recorded, used):
    for seed in range(4):
        values = np.random.default_rng(seed).integers(0, 4096, (16, 16), np.uint16)
        Image.fromarray(values).save(tmp_path / f"{seed}.png")
    files = sorted(tmp_path.iterdir())
    known = ImageOptions(range=recorded)
    assert reading_for_training(files, known, ImageOptions()).reading.range == used
    assert reading_for_training(files, ImageOptions(), known).reading.range == recorded
    with pytest.raises(UserError, match="--range=100:400 to keep it, or --range=0:4095"):
        reading_for_training(files, ImageOptions(range=(100, 400)), ImageOptions())

    spec, state = read_encoder(ROOT / "tests/migrations/released/v2/encoder.safetensors")
    start = tmp_path / "start.safetensors"
    write_encoder(start, EncoderWeights(replace(spec, reading=known), state))
    request = PretrainRequest(images=str(tmp_path), init=str(start), batch_size=4)
    assert plan(request, tmp_path).listing.files.reading.range == used


def test_a_version_1_encoder_keeps_its_rule_and_warns(scans, cmtmae, tmp_path):
    released = ROOT / "tests/migrations/released/v1/encoder.safetensors"
    assert "dark" in cmtmae("embed", released, scans[0], "-o", tmp_path / "f.npz")
    dark = (np.asarray(Image.open(scans[0] / "a.png")) / 257).round().astype("u1")
    found = np.load(tmp_path / "f.npz")["features"][:1]
    np.testing.assert_allclose(found, cmtmae_mm.embed(released, dark), atol=1e-5)


def test_an_encoder_and_a_model_record_the_bands_and_the_range(clip, tmp_path, monkeypatch):
    monkeypatch.setattr("cmtmae_mm.viz.report.draw_charts", lambda *args: [])  # they are slow
    scenes = tmp_path / "scenes"
    bright = SIX.astype("i2") * 4 - 100
    for name, values in (("bright", bright), ("dim", bright // 2)):
        (scenes / name).mkdir(parents=True)
        for index in range(2):
            tifffile.imwrite(scenes / name / f"{index}.tif", values, **BANDS)
    options = dict(teacher=str(clip), epochs=2, batch_size=4, image_size=16, bands=(4, 3, 2))
    encoder = cmtmae_mm.pretrain(scenes, tmp_path / "run", **options)
    assert read_encoder(encoder).spec.reading == ImageOptions((4, 3, 2), (-100, 920))
    features = cmtmae_mm.embed(encoder, scenes / "bright/0.tif")
    np.testing.assert_allclose(features, cmtmae_mm.embed(encoder, RGB, bands=(1, 2, 3)), atol=1e-5)

    model = tmp_path / "tuned"
    cmtmae_mm.finetune("classify", encoder, scenes, work_dir=model, epochs=1)
    assert read_encoder(model).spec.reading == ImageOptions((4, 3, 2), (-100, 920), "whole")
    table = cmtmae_mm.predict(model, scenes, tmp_path / "out")
    assert len(table.read_text().split()) == 5
