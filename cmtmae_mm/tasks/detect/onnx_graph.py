"""A Faster R-CNN's whole prediction, in operations that ONNX has."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.ops import nms, roi_align

from cmtmae_mm.models.pyramid import PIXELS_A_PATCH
from cmtmae_mm.weights.positions import Grid


class DetectorGraph(nn.Module):
    """From one normalised image, (1, C, height, width), to its boxes, scores and labels.

    It takes over `model`. No side of an image may be longer than `longest`.
    """

    def __init__(self, model: Any, longest: int) -> None:
        super().__init__()
        self.model, self.multiple = model, model.data_preprocessor.pad_size_divisor
        if hasattr(vit := model.backbone, "pos_embed"):
            pixels = PIXELS_A_PATCH if hasattr(vit, "pyramid") else vit.patch_size
            vit._patch_positions = _PositionTable(vit, (longest + self.multiple) // pixels)

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        height, width = (torch.as_tensor(side) for side in images.shape[2:])
        right, below = (
            (self.multiple - side % self.multiple) % self.multiple for side in (width, height)
        )
        maps = self.model.extract_feat(F.pad(images, (0, right, 0, below)))
        limits = torch.stack([width, height, width, height]).float()
        rois, head = self._proposals(maps, limits), self.model.roi_head.bbox_head
        logits, deltas = head(self._pooled(maps, rois))
        scores = logits.softmax(1)[:, :-1]
        if head.reg_class_agnostic:
            deltas = deltas.repeat(1, head.num_classes)
        labels = torch.arange(head.num_classes).expand_as(scores).flatten()
        boxes, scores = _decoded(head.bbox_coder, rois, deltas, limits), scores.flatten()
        limit = self.model.test_cfg.rcnn
        kept = _best(boxes, scores, labels, scores > limit.score_thr, limit)
        return boxes[kept], scores[kept], labels[kept]

    def _proposals(self, maps: tuple[Tensor, ...], limits: Tensor) -> Tensor:
        head, limit, parts = self.model.rpn_head, self.model.test_cfg.rpn, []
        for level, (logits, deltas) in enumerate(zip(*head(maps), strict=True)):
            anchors = head.prior_generator.single_level_grid_priors(
                logits.shape[2:], level, device="cpu"
            )
            scores = logits[0].permute(1, 2, 0).flatten().sigmoid()
            top = scores.sort(descending=True)[1][: limit.nms_pre]
            boxes = _decoded(
                head.bbox_coder,
                anchors[top],
                deltas[0].permute(1, 2, 0).reshape(-1, 4)[top],
                limits,
            )
            parts.append((boxes, scores[top], torch.full_like(top, level)))
        boxes, scores, levels = map(torch.cat, zip(*parts, strict=True))
        has_area = (boxes[:, 2:] - boxes[:, :2]).amin(1) > limit.min_bbox_size
        return boxes[_best(boxes, scores, levels, has_area, limit)]

    def _pooled(self, maps: tuple[Tensor, ...], rois: Tensor) -> Tensor:
        """Each box from the map of its size."""
        extractor, rois = self.model.roi_head.bbox_roi_extractor, F.pad(rois, (1, 0))
        levels = extractor.map_roi_levels(rois, len(extractor.roi_layers))
        chosen = [
            torch.nonzero(levels == level)[:, 0] for level in range(len(extractor.roi_layers))
        ]
        parts = [
            roi_align(
                own,
                rois[rows],
                layer.output_size,
                layer.spatial_scale,
                layer.sampling_ratio,
                layer.aligned,
            )
            for own, rows, layer in zip(maps, chosen, extractor.roi_layers, strict=False)
        ]
        return torch.cat(parts)[torch.cat(chosen).sort()[1]]


class _PositionTable:
    """Resizing is linear along each axis, so a matrix for each length does it exactly."""

    def __init__(self, vit: Any, longest: int) -> None:
        grid = vit.variant.position_grid or vit.grid
        self.table = vit.pos_embed.detach()[0, int(vit.variant.class_token) :].unflatten(0, grid)

        def matrix(side: int, length: int) -> Tensor:
            options: Any = {"mode": "bicubic", "antialias": vit.variant.antialias}
            resized = F.interpolate(torch.eye(side)[None, None], (length, side), **options)
            return F.pad(resized[0, 0], (0, 0, 0, longest - length))

        self.matrices = [
            torch.stack([matrix(side, n + 1) for n in range(longest)]) for side in grid
        ]

    def __call__(self, grid: Grid) -> Tensor:
        down, across = (own[side - 1][:side] for own, side in zip(self.matrices, grid, strict=True))
        return (across @ (down @ self.table.flatten(1)).reshape(-1, *self.table.shape[1:])).flatten(
            0, 1
        )[None]


def _decoded(coder: Any, boxes: Tensor, deltas: Tensor, limits: Tensor) -> Tensor:
    from mmdet.models.task_modules.coders.delta_xywh_bbox_coder import delta2bbox

    found = delta2bbox(boxes, deltas, coder.means, coder.stds).reshape(-1, 4)
    return torch.minimum(found.clamp(min=0), limits)


def _best(boxes: Tensor, scores: Tensor, groups: Tensor, allowed: Tensor, limit: Any) -> Tensor:
    """The indices that NMS within each group leaves."""
    rows, apart = torch.nonzero(allowed)[:, 0], boxes + (groups * (boxes.max() + 1))[:, None]
    return rows[nms(apart[rows], scores[rows], limit.nms.iou_threshold)[: limit.max_per_img]]
