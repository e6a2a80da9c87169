"""Several descriptions of a view, of which at least one should show the side that it faces."""

import math

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from mmpretrain.registry import MODELS

from cmtmae_mm.auto.finetuning.mirroring.views import View
from cmtmae_mm.downstream.tasks.recipe import Choices
from cmtmae_mm.runtime.devices import best_device
from cmtmae_mm.weights.starts import read_start

SIDE = 64
ANGLES = np.linspace(0, 2 * math.pi, 16, endpoint=False, dtype=np.float32)
SHARPNESS = 8  # an edge counts for an angle by this power of the cosine between them


def plain_descriptions(view: View) -> list[np.ndarray]:
    """Its colours and their layout, three accounts of its edges' directions, and its place."""
    bands = np.moveaxis(view.pixels, 2, 0)
    resized = [cv2.resize(band, (SIDE, SIDE), interpolation=cv2.INTER_AREA) for band in bands]
    pixels = np.dstack(resized).astype(np.float32)
    colours = pixels.mean((0, 1))
    edges = _edges(pixels.mean(2))
    lines = np.add(*np.split(edges, 2, axis=2))  # whichever side is the brighter one
    return [
        np.append(colours, pixels.std((0, 1))),
        (_cells(pixels, 8) - colours).ravel(),
        np.sqrt(_cells(edges, 1)).ravel(),
        np.sqrt(_cells(lines, 4)).ravel(),
        _bends(lines),
        np.array(view.place),
    ]


def _edges(grey: np.ndarray) -> np.ndarray:
    """How steeply each pixel's brightness rises towards each of ANGLES."""
    down, across = np.gradient(grey)
    strength = np.hypot(across, down)[..., None]
    slopes = across[..., None] * np.cos(ANGLES) + down[..., None] * np.sin(ANGLES)
    return strength * (slopes.clip(0) / strength.clip(1e-3)) ** SHARPNESS


def _bends(lines: np.ndarray) -> np.ndarray:
    """How often each direction lies above or beside each other one, anywhere in the picture."""
    cells = _cells(lines, 16)
    cells = cells - cells.mean(2, keepdims=True)
    counts = [
        np.tensordot(first, second, ((0, 1), (0, 1)))
        for gap in (1, 2)
        for first, second in ((cells[:-gap], cells[gap:]), (cells[:, :-gap], cells[:, gap:]))
    ]
    return np.ravel(counts) / max(1.0, float(np.linalg.norm(counts)))


def _cells(planes: np.ndarray, count: int) -> np.ndarray:
    """The means of square planes in a grid of `count` by `count` cells."""
    side = len(planes) // count
    return planes.reshape(count, side, count, side, -1).mean((1, 3))


class StartFeatures:
    """Describes whole photos by the start's features, which see what edges alone cannot."""

    def __init__(self, source: str, choices: Choices) -> None:
        self.spec, self.device = choices.spec, best_device()
        if self.spec.is_timm:
            start = {"type": "Pretrained", "checkpoint": source}
            self.backbone = MODELS.build(choices.backbone("maps") | {"init_cfg": start})
            self.backbone.init_weights()
        else:  # whose `init_weights` would print
            self.backbone = MODELS.build(choices.backbone("featmap"))
            self.backbone.load_pretrained(read_start(source), source)
        self.backbone.to(self.device).eval()

    @torch.no_grad()
    def __call__(self, views: list[View]) -> list[list[np.ndarray]]:
        """For each view, the mean of the last map, and those of its left and right halves."""
        pixels = (np.stack([view.pixels for view in views]) / 255 - self.spec.mean) / self.spec.std
        images = torch.from_numpy(pixels).permute(0, 3, 1, 2).float().to(self.device)
        halves = F.adaptive_avg_pool2d(self.backbone(images)[-1], (1, 2)).cpu().numpy()
        return [[pair.mean((1, 2)), pair.ravel()] for pair in halves]
