"""A Faster R-CNN's whole prediction as an ONNX graph."""

import copy
import math
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.ops import nms, roi_align

from cmtmae_mm.errors import UserError
from cmtmae_mm.models.pyramid import PIXELS_A_PATCH
from cmtmae_mm.runtime.console import warn
from cmtmae_mm.tasks.exports import ExportJob
from cmtmae_mm.weights.exports import write_checked
from cmtmae_mm.weights.exports.onnx_form import describe_input, exported
from cmtmae_mm.weights.positions import Grid

GRAPH_OUTPUTS = ["boxes", "scores", "labels"]
CHECKED_BOXES = 3


def export_detector(job: ExportJob) -> float:
    """The graph is traced at the model's own size, and checked on the best scores at another."""
    model, channels = job.network, job.spec.channels
    height, width = job.spec.image_size
    if not job.saved.spec:
        raise UserError("Only a detector from `cmtmae finetune` is exported. Add --encoder-only.")
    if model.roi_head.with_mask:
        warn("The graph gives the boxes, and not their masks.")

    def model_scores(images: Tensor) -> Tensor:
        return torch.stack([_best_scores(_scores_from_mmdet(model, image)) for image in images])

    def write(draft: Path) -> Any:
        job.describe(describe_input(job.spec, None) | {"resize": "fit"}, draft)
        graph = DetectorGraph(copy.deepcopy(model), max(height, width)).eval()
        axes = {name: {0: "boxes"} for name in GRAPH_OUTPUTS}
        # Only the tracing exporter lets the size vary through the padding and the anchors.
        session = exported(
            graph,
            torch.randn(1, channels, height, width),
            draft,
            GRAPH_OUTPUTS,
            dynamo=False,
            dynamic_axes={"images": {2: "height", 3: "width"}, **axes},
            opset_version=17,
        )

        def graph_scores(images: Tensor) -> Tensor:
            outputs = [session.run(["scores"], {"images": one.numpy()}) for one in images.split(1)]
            return torch.stack([_best_scores(scores) for (scores,) in outputs])

        return graph_scores

    other_shape = channels, width, math.ceil(0.6 * height)
    return write_checked(model_scores, other_shape, write, job.to, job.folder, job.card)


def _scores_from_mmdet(model: Any, image: Tensor) -> Tensor:
    from mmdet.structures import DetDataSample

    multiple = model.data_preprocessor.pad_size_divisor
    _, height, width = image.shape
    padded = F.pad(image, (0, -width % multiple, 0, -height % multiple))
    facts = {"img_shape": (height, width), "ori_shape": (height, width), "scale_factor": (1, 1)}
    (data_sample,) = model.predict(padded[None], [DetDataSample(metainfo=facts)])
    return data_sample.pred_instances.scores


def _best_scores(scores: Any) -> Tensor:
    return F.pad(torch.as_tensor(scores), (0, CHECKED_BOXES))[:CHECKED_BOXES]


class DetectorGraph(nn.Module):
    """Maps one normalised image, (1, C, height, width), to its boxes, scores and labels.

    It takes over `model`. No side of an image may be longer than `longest`.
    """

    def __init__(self, model: Any, longest: int) -> None:
        super().__init__()
        self.model = model
        self.multiple = model.data_preprocessor.pad_size_divisor
        backbone = model.backbone
        if hasattr(backbone, "pos_embed"):
            patch_side = PIXELS_A_PATCH if hasattr(backbone, "pyramid") else backbone.patch_size
            most_patches = (longest + self.multiple) // patch_side
            backbone._patch_positions = _PositionTable(backbone, most_patches)

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        height, width = (torch.as_tensor(side) for side in images.shape[2:])
        padded = F.pad(images, (0, self._padding(width), 0, self._padding(height)))
        maps = self.model.extract_feat(padded)
        limits = torch.stack([width, height, width, height]).float()
        proposals = self._proposals(maps, limits)

        head = self.model.roi_head.bbox_head
        logits, deltas = head(self._pooled(maps, proposals))
        if head.reg_class_agnostic:
            deltas = deltas.repeat(1, head.num_classes)
        by_class = logits.softmax(1)[:, :-1]
        labels = torch.arange(head.num_classes).expand_as(by_class).flatten()
        scores = by_class.flatten()
        boxes = _decoded(head.bbox_coder, proposals, deltas, limits)

        settings = self.model.test_cfg.rcnn
        kept = _after_nms(boxes, scores, labels, scores > settings.score_thr, settings)
        return boxes[kept], scores[kept], labels[kept]

    def _padding(self, side: Tensor) -> Any:
        return (self.multiple - side % self.multiple) % self.multiple

    def _proposals(self, maps: tuple[Tensor, ...], limits: Tensor) -> Tensor:
        head, settings = self.model.rpn_head, self.model.test_cfg.rpn
        by_level = []
        for level, (logits, deltas) in enumerate(zip(*head(maps), strict=True)):
            anchors = head.prior_generator.single_level_grid_priors(
                logits.shape[2:], level, device="cpu"
            )
            scores = logits[0].permute(1, 2, 0).flatten().sigmoid()
            deltas = deltas[0].permute(1, 2, 0).reshape(-1, 4)
            top = scores.sort(descending=True)[1][: settings.nms_pre]
            boxes = _decoded(head.bbox_coder, anchors[top], deltas[top], limits)
            by_level.append((boxes, scores[top], torch.full_like(top, level)))
        boxes, scores, levels = map(torch.cat, zip(*by_level, strict=True))
        has_area = (boxes[:, 2:] - boxes[:, :2]).amin(1) > settings.min_bbox_size
        return boxes[_after_nms(boxes, scores, levels, has_area, settings)]

    def _pooled(self, maps: tuple[Tensor, ...], boxes: Tensor) -> Tensor:
        """Pools each box's features from the map that suits its size."""
        extractor = self.model.roi_head.bbox_roi_extractor
        rois = F.pad(boxes, (1, 0))  # each begins with the number of its image
        levels = extractor.map_roi_levels(rois, len(extractor.roi_layers))
        features, places = [], []
        for level, layer in enumerate(extractor.roi_layers):
            rows = torch.nonzero(levels == level)[:, 0]
            pooled = roi_align(
                maps[level],
                rois[rows],
                layer.output_size,
                layer.spatial_scale,
                layer.sampling_ratio,
                layer.aligned,
            )
            features.append(pooled)
            places.append(rows)
        return torch.cat(features)[torch.cat(places).sort()[1]]


class _PositionTable:
    """Resizing is linear along each axis, so a matrix for each length does it exactly."""

    def __init__(self, vit: Any, longest: int) -> None:
        rows, columns = vit.variant.position_grid or vit.grid
        first_patch = 1 if vit.variant.class_token else 0
        self.table = vit.pos_embed.detach()[0, first_patch:].unflatten(0, (rows, columns))
        self.down = _resizing_matrices(rows, longest, vit.variant.antialias)
        self.across = _resizing_matrices(columns, longest, vit.variant.antialias)

    def __call__(self, grid: Grid) -> Tensor:
        rows, columns = grid
        down = self.down[rows - 1][:rows]
        across = self.across[columns - 1][:columns]
        with_new_rows = (down @ self.table.flatten(1)).reshape(-1, *self.table.shape[1:])
        return (across @ with_new_rows).flatten(0, 1)[None]


def _resizing_matrices(side: int, longest: int, antialias: bool) -> Tensor:
    """Returns the matrices that resize `side` values to each length from 1, padded alike."""
    identity = torch.eye(side)[None, None]
    matrices = []
    for length in range(1, longest + 1):
        resized = F.interpolate(identity, (length, side), mode="bicubic", antialias=antialias)
        matrices.append(F.pad(resized[0, 0], (0, 0, 0, longest - length)))
    return torch.stack(matrices)


def _decoded(coder: Any, boxes: Tensor, deltas: Tensor, limits: Tensor) -> Tensor:
    from mmdet.models.task_modules.coders.delta_xywh_bbox_coder import delta2bbox

    moved = delta2bbox(boxes, deltas, coder.means, coder.stds).reshape(-1, 4)
    return torch.minimum(moved.clamp(min=0), limits)


def _after_nms(
    boxes: Tensor, scores: Tensor, groups: Tensor, is_allowed: Tensor, settings: Any
) -> Tensor:
    """Returns the indices that NMS within each group leaves."""
    rows = torch.nonzero(is_allowed)[:, 0]
    apart = boxes + (groups * (boxes.max() + 1))[:, None]  # so that groups never overlap
    kept = nms(apart[rows], scores[rows], settings.nms.iou_threshold)
    return rows[kept[: settings.max_per_img]]
