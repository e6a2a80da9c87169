"""A sheet of what the model sees, one row for each image."""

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

TILE, GAP, HEADER = 160, 6, 26
GREY = 0.82


@torch.no_grad()
def draw_panels(model: CMTMAE, images: Tensor) -> Image.Image:
    """`images` is uint8 (B, 3, height, width) at the model's input size."""
    inputs = model.data_preprocessor({"inputs": images})["inputs"]
    with model.fixed_masks(), model.masker.predicting_all():
        masked = model.predict_masked(inputs)
    own = resize(inputs, model.backbone.img_size)
    height, width = model.backbone.img_size
    size = round(TILE * height / max(height, width)), round(TILE * width / max(height, width))
    photo = resize(model.data_preprocessor.normalise.undo(inputs)[:, :3], size).cpu()

    def tiles(per_patch: Tensor) -> Tensor:
        grid = per_patch.cpu().unflatten(1, model.backbone.grid).permute(0, 3, 1, 2)
        return F.interpolate(grid, size, mode="nearest-exact")

    first_mask = slice(None, None, model.masker.masks_per_image)
    blank = torch.zeros(len(masked.mask.visible), model.masker.patches, device=inputs.device)
    visible = blank.scatter(1, masked.mask.visible, 1)[first_mask, :, None]
    error = (blank + torch.nan).scatter(1, masked.mask.hidden, _errors(model, masked))
    student = (model.momentum_encoder or model.backbone.forward_with_attention)(own)
    guide = model.masker.source
    teacher = model.ask(guide, model.crops(inputs)) if guide in model.teachers else None
    maps = {
        "Teacher attention": teacher and model.masker.to_map(teacher.attention),
        "Student attention": model.masker.to_map(student.attention),
        "Collaborative": masked.attention_map,
    }
    columns = {"Image": photo}
    for title, values in maps.items():
        if values is not None:
            columns[title] = 0.3 * photo.mean(1, keepdim=True) + 0.7 * tiles(_heat(values))
    columns["Visible patches"] = torch.where(tiles(visible) > 0, photo, GREY)
    if "pixel" in masked.predictions:
        columns["Reconstruction"] = resize(_reconstruct(model, own, masked)[first_mask], size).cpu()
    columns["Error"] = tiles(_heat(error[first_mask]))
    columns["Feature PCA"] = tiles(
        _pca_colours(model.backbone(own)[-1][:, -model.masker.patches :])
    )
    return _sheet(columns)


def _errors(model: CMTMAE, masked: MaskedPrediction) -> Tensor:
    """The weighted errors at the hidden patches."""
    terms = []
    for name in (term.name for term in model.terms if term.tokens != "visible"):
        errors = model.head(name, masked.predictions[name], masked.targets[name])
        terms.append(model.loss_weights[name] * masked.mask.select(errors, "hidden"))
    return torch.stack(terms).sum(0)


def _reconstruct(model: CMTMAE, images: Tensor, masked: MaskedPrediction) -> Tensor:
    """As in MAE's figures, standardised patches get the true ones' mean and spread back."""
    predicted, patch = masked.predictions["pixel"], model.backbone.patch_size
    if model.head.norm_pix:
        mean, spread = patch_statistics(masked.targets["pixel"])
        predicted = predicted * spread + mean
    patches = patchify(images, patch).repeat_interleave(model.masker.masks_per_image, 0)
    patches = patches.scatter(1, masked.mask.hidden[..., None].expand_as(predicted), predicted)
    tiles = patches.view(-1, *model.backbone.grid, patch, patch, images.shape[1])
    whole = tiles.permute(0, 5, 1, 3, 2, 4).reshape(-1, *images.shape[1:])
    return model.data_preprocessor.normalise.undo(whole)[:, :3]


def _heat(values: Tensor) -> Tensor:
    """(B, N) to colours (B, N, 3), scaled to each image's largest. NaN is grey."""
    scaled = values / values.nan_to_num().amax(1, keepdim=True).clamp_min(1e-12)
    colours = colormaps["magma"].with_extremes(bad=(GREY,) * 3)(scaled.cpu().numpy())
    return torch.from_numpy(colours[..., :3]).float()


def _pca_colours(tokens: Tensor) -> Tensor:
    """Each image's three main feature directions as red, green and blue."""
    scores = torch.linalg.svd(tokens - tokens.mean(1, keepdim=True), full_matrices=False).U[..., :3]
    low, high = scores.aminmax(dim=1, keepdim=True)
    return F.pad((scores - low) / (high - low).clamp_min(1e-12), (0, 3 - scores.shape[-1]))


def _sheet(columns: dict[str, Tensor]) -> Image.Image:
    rows, _, height, _ = columns["Image"].shape
    size = len(columns) * (TILE + GAP) - GAP, HEADER + rows * (height + GAP) - GAP
    sheet = Image.new("RGB", size, "white")
    pen, font = ImageDraw.Draw(sheet), ImageFont.load_default(15)
    for column, (title, tiles) in enumerate(columns.items()):
        left = column * (TILE + GAP)
        pen.text((left, 3), title, fill="black", font=font)
        pixels = (255 * tiles.clamp(0, 1)).round().permute(0, 2, 3, 1).numpy().astype(np.uint8)
        for row, tile in enumerate(pixels):
            sheet.paste(Image.fromarray(tile), (left, HEADER + row * (height + GAP)))
    return sheet
