"""A sheet of what a pre-training model sees: a row of panels for each image."""

import numpy as np
import torch
import torch.nn.functional as F
from matplotlib import colormaps
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from cmtmae_mm.models import CMTMAE
from cmtmae_mm.models.cmtmae import MaskedPrediction
from cmtmae_mm.models.loss import patch_statistics
from cmtmae_mm.models.tokens import patchify, resize

PANEL_SIDE = 160
PANEL_GAP = 6
HEADER_HEIGHT = 26
GREY = 0.82  # of a patch that has nothing to show


@torch.no_grad()
def draw_panels(model: CMTMAE, images: Tensor) -> Image.Image:
    """Draws the sheet for uint8 images (B, 3, height, width) at the model's input size."""
    inputs = model.data_preprocessor({"inputs": images})["inputs"]
    student_inputs = resize(inputs, model.backbone.img_size)
    with model.fixed_masks(), model.masker.predicting_all():
        masked = model.predict_masked(inputs)
    first_masks = slice(None, None, model.masker.masks_per_image)  # one of each image's
    size = _panel_size(model.backbone.img_size)

    def enlarged(per_patch: Tensor) -> Tensor:
        """Turns (B, N, channels) into panels."""
        grid = per_patch.cpu().unflatten(1, model.backbone.grid).permute(0, 3, 1, 2)
        return F.interpolate(grid, size, mode="nearest-exact")

    photos = resize(_as_rgb(model, inputs), size).cpu()
    columns = {"Image": photos}
    grey_photos = photos.mean(1, keepdim=True)
    for title, attention in _attention_maps(model, inputs, student_inputs, masked).items():
        columns[title] = 0.3 * grey_photos + 0.7 * enlarged(_heat_colours(attention))

    visible = masked.mask.visible
    zeros = torch.zeros(len(visible), model.masker.patches, device=inputs.device)
    is_visible = zeros.scatter(1, visible, 1)[first_masks, :, None]
    columns["Visible patches"] = torch.where(enlarged(is_visible) > 0, photos, GREY)

    if "pixel" in masked.predictions:
        reconstructions = _reconstruct(model, student_inputs, masked)[first_masks]
        columns["Reconstruction"] = resize(reconstructions, size).cpu()

    unscored = torch.full_like(zeros, torch.nan)
    errors = unscored.scatter(1, masked.mask.hidden, _hidden_errors(model, masked))
    columns["Error"] = enlarged(_heat_colours(errors[first_masks]))

    patch_tokens = model.backbone(student_inputs)[-1][:, -model.masker.patches :]
    columns["Feature PCA"] = enlarged(_pca_colours(patch_tokens))
    return _draw_sheet(columns)


def _panel_size(input_size: tuple[int, int]) -> tuple[int, int]:
    height, width = input_size
    longer = max(height, width)
    return round(PANEL_SIDE * height / longer), round(PANEL_SIDE * width / longer)


def _as_rgb(model: CMTMAE, inputs: Tensor) -> Tensor:
    """Returns the first three channels of normalised images, from 0 to 1."""
    return model.data_preprocessor.normalise.undo(inputs)[:, :3]


def _attention_maps(
    model: CMTMAE, inputs: Tensor, student_inputs: Tensor, masked: MaskedPrediction
) -> dict[str, Tensor]:
    """Returns the maps (B, N) that this model has, by their titles."""
    maps = {}
    masker = model.masker
    if masker.source in model.teachers:
        teacher = model.ask(masker.source, model.crops(inputs))
        maps["Teacher attention"] = masker.to_map(teacher.attention)
    student = model.momentum_encoder or model.backbone.forward_with_attention
    maps["Student attention"] = masker.to_map(student(student_inputs).attention)
    if masked.attention_map is not None:
        maps["Collaborative"] = masked.attention_map
    return maps


def _reconstruct(model: CMTMAE, images: Tensor, masked: MaskedPrediction) -> Tensor:
    """Returns the images with the predicted pixels in place of their hidden patches."""
    predicted = masked.predictions["pixel"]
    if model.head.norm_pix:  # as in MAE's figures, the true patches lend their mean and deviation
        mean, std = patch_statistics(masked.targets["pixel"])
        predicted = predicted * std + mean
    patch_size = model.backbone.patch_size
    patches = patchify(images, patch_size).repeat_interleave(model.masker.masks_per_image, 0)
    patches = patches.scatter(1, masked.mask.hidden[..., None].expand_as(predicted), predicted)

    _, channels, height, width = images.shape
    rows, columns = model.backbone.grid
    patches = patches.view(-1, rows, columns, patch_size, patch_size, channels)
    return _as_rgb(model, patches.permute(0, 5, 1, 3, 2, 4).reshape(-1, channels, height, width))


def _hidden_errors(model: CMTMAE, masked: MaskedPrediction) -> Tensor:
    """Returns the weighted sum of the terms' errors at each hidden patch."""
    weighted = []
    for term in model.terms:
        if term.tokens != "visible":
            errors = model.head(term.name, masked.predictions[term.name], masked.targets[term.name])
            weighted.append(model.loss_weights[term.name] * masked.mask.select(errors, "hidden"))
    return torch.stack(weighted).sum(0)


def _heat_colours(values: Tensor) -> Tensor:
    """Turns (B, N) into colours (B, N, 3), scaled to each image's largest value. NaN is grey."""
    largest = values.nan_to_num().amax(1, keepdim=True).clamp_min(1e-12)
    colour_map = colormaps["magma"].with_extremes(bad=(GREY, GREY, GREY))
    rgba = colour_map((values / largest).cpu().numpy())
    return torch.from_numpy(rgba[..., :3]).float()


def _pca_colours(tokens: Tensor) -> Tensor:
    """Shows each image's three main feature directions as red, green and blue."""
    centred = tokens - tokens.mean(1, keepdim=True)
    components = torch.linalg.svd(centred, full_matrices=False).U[..., :3]
    low, high = components.aminmax(dim=1, keepdim=True)
    levels = (components - low) / (high - low).clamp_min(1e-12)
    return F.pad(levels, (0, 3 - levels.shape[-1]))  # one or two patches have fewer directions


def _draw_sheet(columns: dict[str, Tensor]) -> Image.Image:
    rows, _, panel_height, _ = columns["Image"].shape
    column_width = PANEL_SIDE + PANEL_GAP
    row_height = panel_height + PANEL_GAP
    size = len(columns) * column_width - PANEL_GAP, HEADER_HEIGHT + rows * row_height - PANEL_GAP
    sheet = Image.new("RGB", size, "white")
    pen = ImageDraw.Draw(sheet)
    font = ImageFont.load_default(15)
    for column, (title, panels) in enumerate(columns.items()):
        left = column * column_width
        pen.text((left, 3), title, fill="black", font=font)
        pixels = (255 * panels.clamp(0, 1)).round().permute(0, 2, 3, 1).numpy().astype(np.uint8)
        for row, panel in enumerate(pixels):
            sheet.paste(Image.fromarray(panel), (left, HEADER_HEIGHT + row * row_height))
    return sheet
