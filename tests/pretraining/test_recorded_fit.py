import json

import numpy as np
from PIL import Image

import cmtmae_mm
from cmtmae_mm.weights.encoder_file import read_encoder


def test_pretrain_records_the_whole_image_if_it_scores_better(clip, tmp_path, monkeypatch):
    """The classes differ only at the sides, which the centre crop leaves out."""
    monkeypatch.setattr("cmtmae_mm.viz.report.draw_charts", lambda *given: [])  # half of the time
    images, run = tmp_path / "images", tmp_path / "run"
    for name, colour in (("red", (255, 0, 0)), ("blue", (0, 0, 255))):
        (images / name).mkdir(parents=True)
        for index in range(4):
            pixels = np.full((32, 60, 3), colour, np.uint8)
            pixels[:, 14:46] = 120 + index
            Image.fromarray(pixels).save(images / name / f"{index}.png")
    options = dict(teacher=str(clip), model="mini", epochs=2, batch_size=8, image_size=16)
    encoder = cmtmae_mm.pretrain(images, run, val=images, **options)
    verdict = json.loads((run / "verdict.json").read_text())
    assert (verdict["fit"], verdict["result"]) == ("whole", 100)
    assert read_encoder(encoder).spec.reading.fit == "whole"
    recorded, whole, crop = (cmtmae_mm.embed(run, pixels, fit=f) for f in (None, "whole", "crop"))
    assert np.array_equal(recorded, whole)
    assert not np.allclose(recorded, crop)
