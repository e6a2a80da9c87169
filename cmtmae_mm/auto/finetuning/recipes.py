"""Each task's stock model, pipelines and metric, for any encoder. The numbers are ours."""

from collections.abc import Callable
from typing import Any, NamedTuple

from cmtmae_mm.auto.finetuning.choices import Choices
from cmtmae_mm.auto.finetuning.labelled import Labelled
from cmtmae_mm.data.labels.boxes import has_masks
from cmtmae_mm.engine.config import CONFIGS, load_config
from cmtmae_mm.engine.own_labels import drop_mask_head

SMOOTH = {"backend": "pillow", "interpolation": "bicubic"}
FLIP = {"type": "RandomFlip", "prob": 0.5}
LOAD = {"type": "mmpretrain.LoadAsDisplayed"}
# mmseg's and mmdet's inferencers look for this step by name.
STOCK_LOAD = {"type": "LoadImageFromFile"}


class Recipe(NamedTuple):
    name: str
    model: dict[str, Any]
    train: list[dict]  # the pipelines after LOAD
    val: list[dict]
    evaluator: dict[str, Any]
    best: dict[str, Any]  # `FinetuneHook`'s options
    visualizer: str
    visualization_hook: dict[str, Any]


def classify(choices: Choices, labels: Labelled) -> Recipe:
    spec, classes = choices.spec, len(labels.classes)
    (height, width), variant = spec.image_size, spec.variant
    # transformers' ViT has a classifier for the class token alone.
    by_token = variant.class_token and not variant.layer_scale
    model = {
        "type": "ImageClassifier",
        "data_preprocessor": {"num_classes": classes, "to_rgb": True, **_statistics(choices)},
        "backbone": _backbone(choices, "cls_token" if by_token else "featmap"),
        "neck": None if by_token else {"type": "GlobalAveragePooling"},
        "head": {
            "type": "LinearClsHead",
            "num_classes": classes,
            "in_channels": spec.width,
            "loss": {"type": "LabelSmoothLoss", "label_smooth_val": 0.1, "mode": "original"},
            "init_cfg": {"type": "TruncNormal", "layer": "Linear", "std": 2e-5},
        },
    }
    # The whole photo is seen, since a defect may lie at its edge.
    larger = {"type": "Resize", "scale": (round(1.06 * width), round(1.06 * height)), **SMOOTH}
    crop, pack = {"type": "RandomCrop", "crop_size": (height, width)}, {"type": "PackInputs"}
    return Recipe(
        "a linear head",
        model,
        [larger, crop, FLIP, pack],
        [{"type": "Resize", "scale": (width, height), **SMOOTH}, pack],
        {"type": "Accuracy"},
        {"metric": "accuracy/top1", "name": "top-1"},
        "UniversalVisualizer",
        {"type": "VisualizationHook"},
    )


def segment(choices: Choices, labels: Labelled) -> Recipe:
    (height, width), channels = choices.spec.image_size, choices.head_width
    inputs = {"type": "SegDataPreProcessor", "bgr_to_rgb": True, "size": (height, width)}
    model = {
        "type": "EncoderDecoder",
        "data_preprocessor": inputs | _statistics(choices),
        "backbone": _backbone(choices, "featmap"),
        "neck": _pyramid(choices),
        "decode_head": {
            "type": "SegformerHead",
            "in_channels": [channels] * 4,
            "in_index": [0, 1, 2, 3],
            "channels": channels,
            "num_classes": len(labels.classes),
            "norm_cfg": {"type": "GN", "num_groups": 8},
            "loss_decode": {"type": "CrossEntropyLoss", "avg_non_ignore": True},
        },
        "test_cfg": {"mode": "whole"},
    }
    resize = {"type": "Resize", "scale": (width, height), "keep_ratio": False, **SMOOTH}
    jitter = resize | {"type": "RandomResize", "ratio_range": (1.0, 1.3)}
    mask, pack = {"type": "LoadAnnotations"}, {"type": "PackSegInputs"}
    return Recipe(
        "a feature pyramid and SegFormer's head",
        model,
        [mask, jitter, {"type": "RandomCrop", "crop_size": (height, width)}, FLIP, pack],
        [resize, mask, pack],  # in this order, the truth keeps its size
        {"type": "IoUMetric"},
        {"metric": "mIoU", "name": "mIoU"},
        "SegLocalVisualizer",
        {"type": "SegVisualizationHook", "interval": 1},
    )


def detect(choices: Choices, labels: Labelled) -> Recipe:
    spec, channels, masks = choices.spec, choices.head_width, has_masks(labels.train)
    strides = [spec.patch_size * share for share in (1 / 4, 1 / 2, 1, 2, 4)]
    head = {
        "in_channels": channels,
        "conv_out_channels": channels,
        "num_classes": len(labels.classes),
    }
    extractor = {
        "out_channels": channels,
        "featmap_strides": strides[:4],
        "finest_scale": 14 * strides[0],
    }
    crowd = max(len(sample["instances"]) for sample in labels.train)
    proposals = min(1000, max(2 * channels, 3 * crowd))
    config = load_config(CONFIGS / "benchmarks/mask-rcnn_vit-b_coco.py")
    del config.model.backbone, config.model.neck
    changes = {
        "data_preprocessor": {"pad_size_divisor": 2 * spec.patch_size, **_statistics(choices)},
        "backbone": _backbone(choices, "featmap"),
        "neck": _pyramid(choices),
        "rpn_head": {"in_channels": channels, "feat_channels": channels, "num_convs": 1},
        "rpn_head.anchor_generator": {"scales": [5], "strides": strides},
        "roi_head.bbox_roi_extractor": extractor,
        "roi_head.bbox_head": {
            "type": "Shared2FCBBoxHead",
            "fc_out_channels": 4 * channels,
            **head,
        },
        "roi_head.mask_roi_extractor": extractor,
        "roi_head.mask_head": head,
        "train_cfg.rpn_proposal": {"nms_pre": 2 * proposals, "max_per_img": proposals},
        "train_cfg.rcnn.sampler.num": 2 * channels,
        "test_cfg.rpn": {"nms_pre": 2 * proposals, "max_per_img": proposals},
        "test_cfg.rcnn.max_per_img": max(100, min(crowd, proposals)),
    }
    for key, value in changes.items():
        config.merge_from_dict({f"model.{key}": value})
    if not masks:
        drop_mask_head(config.model)
    resize = {"type": "Resize", "scale": spec.image_size[::-1], "keep_ratio": True, **SMOOTH}
    jitter = resize | {"type": "RandomResize", "ratio_range": (0.85, 1.0)}
    facts = ("img_id", "img_path", "ori_shape", "img_shape", "scale_factor", "instances")
    return Recipe(
        "Mask R-CNN" if masks else "Faster R-CNN",
        config.model.to_dict(),
        [{"type": "LoadAnnotations", "with_mask": masks}, jitter, FLIP, {"type": "PackDetInputs"}],
        [resize, {"type": "PackDetInputs", "meta_keys": facts}],
        {"type": "CocoMetric"},
        {"metric": "coco/bbox_mAP", "name": "AP", "factor": 100},
        "DetLocalVisualizer",
        {"type": "DetVisualizationHook"},
    )


def _backbone(choices: Choices, out_type: str) -> dict[str, Any]:
    options = {"out_type": out_type, "frozen_blocks": choices.frozen_blocks}
    return {"type": "mmpretrain.CMTMAEViT", **choices.spec.backbone_options(), **options}


def _pyramid(choices: Choices) -> dict[str, Any]:
    widths = {"in_channels": choices.spec.width, "out_channels": choices.head_width}
    return {"type": "mmpretrain.SimplePyramid", **widths}


def _statistics(choices: Choices) -> dict[str, list[float]]:
    spec = choices.spec
    return {name: [round(255 * v, 4) for v in getattr(spec, name)] for name in ("mean", "std")}


RECIPES: dict[str, Callable[[Choices, Labelled], Recipe]] = {
    "classify": classify,
    "segment": segment,
    "detect": detect,
}
