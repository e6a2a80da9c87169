import re
from html.parser import HTMLParser

import numpy as np
import torch
from PIL import Image

from cmtmae_mm.viz.panels import GAP, GREY, HEADER, TILE, draw_panels
from cmtmae_mm.viz.report import Report, write_report
from tests.support import make_model


def tile(sheet, column):
    left = column * (TILE + GAP)
    return np.asarray(sheet.crop((left, HEADER, left + TILE, HEADER + TILE)), float)


def test_the_mask_panel_shows_the_mask_and_the_error_its_complement(clip):
    model = make_model(clip, stage=2)
    red = torch.tensor([255, 0, 0], dtype=torch.uint8).view(1, 3, 1, 1).expand(1, 3, 32, 32)
    sheet = draw_panels(model, red)
    with model.fixed_masks():
        visible = model.predict_masked(
            model.data_preprocessor({"inputs": red})["inputs"]
        ).mask.visible
    shown = (tile(sheet, 4)[20::40, 20::40] == (255, 0, 0)).all(-1).flatten()
    unscored = (tile(sheet, 5)[20::40, 20::40] == round(255 * GREY)).all(-1).flatten()
    assert sheet.width == 7 * (TILE + GAP) - GAP
    assert (
        shown.nonzero()[0].tolist() == unscored.nonzero()[0].tolist() == sorted(visible[0].tolist())
    )


def test_a_perfect_pixel_prediction_reconstructs_the_image(clip, monkeypatch):
    model = make_model(
        clip, head=dict(target="pixels", norm_pix=False), masker=dict(strategy="random")
    )
    real = model.predict_masked
    monkeypatch.setattr(
        model, "predict_masked", lambda x: (a := real(x))._replace(predictions=a.targets)
    )
    sheet = draw_panels(model, torch.randint(256, (1, 3, 32, 32), dtype=torch.uint8))
    assert np.abs(tile(sheet, 3) - tile(sheet, 0)).max() <= 1


def test_the_report_is_self_contained_and_names_stay_text(tmp_path):
    name, tags, texts = "<b>&x.jpg", [], []
    history = [{"stage": 1, "step": 1, "loss": 2.0}, {"stage": 2, "step": 1, "loss": 1.0}]
    report = Report(
        {"Images": name}, history, Image.new("RGB", (4, 4)), [name], [name, "\udce9"], name
    )
    write_report(tmp_path / "report.html", report)
    page, parser = (tmp_path / "report.html").read_text(), HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda tag, _: tags.append(tag), texts.append
    parser.feed(page)
    assert texts.count(name) == 4
    assert "b" not in tags
    assert re.findall(r'(?:src|href)="(\w+):', page) == ["data", "data"]
