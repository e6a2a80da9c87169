"""A photo's result depends on that photo and the model file alone."""

import shutil
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import imagecodecs
import numpy as np
import pytest
import tifffile
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import cmtmae_mm
from cmtmae_mm import UserError
from cmtmae_mm.cli import main
from cmtmae_mm.data.pictures import raised_limits
from tests.finetuning import labelled
from tests.finetuning.tuning import VAL, read_csv

RED, BLUE = (np.array(labelled.draw(VAL[name])) for name in ("p00", "p01"))
PLAIN = {  # each says by itself what its black and its white are
    "red": RED,
    "wide": np.hstack([BLUE] * 3),
    "16 bits": BLUE.astype("u2") * 256,
    "dark, from 8 bits": (RED // 8).astype("u2") * 257,
    "shares": (RED / 255).astype("f4"),
}
OPEN = {  # a model needs --range for these
    "12 bits": RED.astype("u2") * 16,
    "dim 12 bits": BLUE.astype("u2") * 5,
    "heights": RED.astype("f4") - 400,
}
PHOTOS = PLAIN | OPEN
SUFFIXES = st.sampled_from([".tif", ".png", ".JPG"])  # a file is decoded by its content
STEMS = st.text('ab é\n\r,"', max_size=4)


def companies(kinds):
    """Some of these photos, each under any name. No two share a stem, as a mask would."""
    photos = st.tuples(SUFFIXES, st.sampled_from(list(kinds)))
    return st.dictionaries(STEMS, photos, min_size=2, max_size=5).map(
        lambda drawn: {f"x{stem}{suffix}": kind for stem, (suffix, kind) in drawn.items()}
    )


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    folder = tmp_path_factory.mktemp("originals")
    for kind, values in PHOTOS.items():
        tifffile.imwrite(folder / f"{kind}.tif", values, photometric="rgb")
    return {kind: folder / f"{kind}.tif" for kind in PHOTOS}


def copies(company, originals, folder):
    return [shutil.copy(originals[kind], folder / name) for name, kind in company.items()]


@settings(max_examples=12)
@given(company=companies(PHOTOS))
def test_an_embedding_is_the_same_in_any_company(encoder, originals, tmp_path_factory, company):
    folder, loaded = tmp_path_factory.mktemp("company"), cmtmae_mm.load_encoder(encoder)
    paths = copies(company, originals, folder)
    alone = [cmtmae_mm.embed(loaded, originals[kind])[0] for kind in company.values()]
    np.testing.assert_allclose(cmtmae_mm.embed(loaded, paths), alone, atol=1e-5)
    assert main(["embed", str(encoder), str(folder), "-o", str(folder / "f.npz")]) == 0
    saved = np.load(folder / "f.npz")
    rows = dict(zip(saved["paths"], saved["features"], strict=True))
    np.testing.assert_allclose([rows[str(path)] for path in paths], alone, atol=1e-5)


@pytest.fixture(scope="module")
def model(tuned):
    return cmtmae_mm.load_model(tuned("classify") / "run")


@settings(max_examples=16)
@given(company=companies(PLAIN) | companies(PHOTOS))
def test_a_prediction_is_the_same_in_any_company(
    tuned, model, originals, tmp_path_factory, company
):
    folder, output = tmp_path_factory.mktemp("company"), tmp_path_factory.mktemp("output")
    paths = copies(company, originals, folder)
    if OPEN.keys() & company.values():
        with pytest.raises(UserError, match="--range"):
            model(paths)
        with pytest.raises(UserError, match="--range"):
            cmtmae_mm.predict(tuned("classify") / "run", paths, output)
        assert not list(output.iterdir())
        return
    alone = [model(originals[kind]) for kind in company.values()]
    table = read_csv(cmtmae_mm.predict(tuned("classify") / "run", paths, output))
    assert [row["path"] for row in table] == list(company)
    for expected, result, row in zip(alone, model(paths), table, strict=True):
        assert result.probabilities == pytest.approx(expected.probabilities, abs=1e-5)
        assert row["label"].removeprefix("'") == expected.label
        assert float(row["score"]) == pytest.approx(expected.score, abs=1e-4)


def test_the_range_that_a_refusal_names_gives_the_8_bit_result(tuned, model, originals):
    twelve_bits = (RED * (4095 / 255)).round().astype("u2")
    with pytest.raises(UserError, match="--range=0:4095"):
        model(twelve_bits)
    cured = cmtmae_mm.load_model(tuned("classify") / "run", range=(0, 4095))
    assert cured(twelve_bits) == model(RED)


def test_threads_share_a_model(tuned):
    """Each call's `all` stands for other bands."""
    model = cmtmae_mm.load_model(tuned("classify") / "run", bands="all")
    photos = [RED, BLUE[..., :2], BLUE, RED[..., 0]] * 3
    expected = [model(photo) for photo in photos]
    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(lambda photo: model([photo] * 17)[-1], photos))
    assert results == expected


def test_threads_that_decode_leave_the_programs_settings():
    before = Image.MAX_IMAGE_PIXELS, list(warnings.filters)
    entered, may_leave = threading.Event(), threading.Event()

    def decode_slowly():
        with raised_limits():
            entered.set()
            may_leave.wait()
            return Image.MAX_IMAGE_PIXELS

    with ThreadPoolExecutor(1) as threads:
        with raised_limits():
            limit, later = Image.MAX_IMAGE_PIXELS, threads.submit(decode_slowly)
            entered.wait()
        may_leave.set()
    assert later.result() == limit > before[0]
    assert (Image.MAX_IMAGE_PIXELS, warnings.filters) == before


@pytest.mark.parametrize("name", ["grey.png", "colour.png", "grey.tif", "colour.tif", "grey.pgm"])
def test_the_onnx_script_refuses_deep_files(tmp_path, name):
    pytest.importorskip("onnxruntime")
    from examples.predict_onnx import read

    values, path = (RED if "colour" in name else RED[..., 0]), tmp_path / name
    Image.fromarray(values).save(path)
    assert np.array_equal(read(path), values)
    deep = values.astype("u2") * 16
    if path.suffix == ".pgm":
        Image.fromarray(deep).save(path)
    else:
        imagecodecs.imwrite(path, deep)
    with pytest.raises(SystemExit, match="deeper than 8 bits"):
        read(path)
