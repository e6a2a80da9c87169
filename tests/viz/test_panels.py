import numpy as np
import torch

from cmtmae_mm.viz.panels import GREY, HEADER_HEIGHT, PANEL_GAP, PANEL_SIDE, draw_panels
from tests.support import make_model


def panel(sheet, column):
    left = column * (PANEL_SIDE + PANEL_GAP)
    box = left, HEADER_HEIGHT, left + PANEL_SIDE, HEADER_HEIGHT + PANEL_SIDE
    return np.asarray(sheet.crop(box), float)


def patches_with_colour(sheet, column, colour):
    centres = panel(sheet, column)[20::40, 20::40]
    return np.flatnonzero((centres == colour).all(-1)).tolist()


def test_the_mask_panel_shows_the_mask_and_the_error_its_complement(clip):
    model = make_model(clip, stage=2)
    red = torch.tensor([255, 0, 0], dtype=torch.uint8).view(1, 3, 1, 1).expand(1, 3, 32, 32)
    sheet = draw_panels(model, red)
    with model.fixed_masks():
        masked = model.predict_masked(model.data_preprocessor({"inputs": red})["inputs"])
    visible = sorted(masked.mask.visible[0].tolist())
    assert sheet.width == 7 * (PANEL_SIDE + PANEL_GAP) - PANEL_GAP
    assert patches_with_colour(sheet, 4, (255, 0, 0)) == visible
    assert patches_with_colour(sheet, 5, round(255 * GREY)) == visible


def test_a_perfect_pixel_prediction_reconstructs_the_image(clip, monkeypatch):
    head = dict(target="pixels", norm_pix=False)
    model = make_model(clip, head=head, masker=dict(strategy="random"))
    predict_masked = model.predict_masked

    def predict_perfectly(inputs):
        masked = predict_masked(inputs)
        return masked._replace(predictions=masked.targets)

    monkeypatch.setattr(model, "predict_masked", predict_perfectly)
    sheet = draw_panels(model, torch.randint(256, (1, 3, 32, 32), dtype=torch.uint8))
    assert np.abs(panel(sheet, 3) - panel(sheet, 0)).max() <= 1
