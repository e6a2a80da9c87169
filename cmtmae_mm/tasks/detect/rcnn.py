"""The detector of `finetune`: mmdet's R-CNN, with settings that learn in a few hundred steps."""

from typing import Any

from cmtmae_mm.tasks.config_parts import ModelChoices

LEAST_SCORE = 0.05  # of a box that it gives
ANCHOR_SCALE = 5  # in strides
MOST_PROPOSALS = 1000


def rcnn(
    choices: ModelChoices, classes: int, most_objects: int, with_masks: bool
) -> dict[str, Any]:
    """Returns the model's config. `most_objects` is the count in the most crowded photo."""
    width = choices.head_width
    # The head's width stands for the device's budget, so it also sets how many boxes are tried.
    proposals = min(MOST_PROPOSALS, max(2 * width, 3 * most_objects))
    roi_head = {"type": "StandardRoIHead", **_box_branch(choices, classes)}
    if with_masks:
        roi_head |= _mask_branch(choices, classes)
    return {
        "type": "MaskRCNN" if with_masks else "FasterRCNN",
        "data_preprocessor": {
            "type": "DetDataPreprocessor",
            "bgr_to_rgb": True,
            "pad_mask": with_masks,
            "pad_size_divisor": choices.size_divisor,
            **choices.statistics,
        },
        **choices.pyramid_parts(),
        "rpn_head": {
            "type": "RPNHead",
            "in_channels": width,
            "feat_channels": width,
            "anchor_generator": {
                "type": "AnchorGenerator",
                "scales": [ANCHOR_SCALE],
                "ratios": [0.5, 1.0, 2.0],
                "strides": choices.strides,
            },
            "loss_bbox": {"type": "L1Loss"},
        },
        "roi_head": roi_head,
        "train_cfg": {
            "rpn": {
                "assigner": _assigner(positive=0.7, negative=0.3),
                "sampler": _sampler(256) | {"add_gt_as_proposals": False},
                "allowed_border": -1,
                "pos_weight": -1,
            },
            "rpn_proposal": _proposals(proposals),
            "rcnn": {
                "assigner": _assigner(positive=0.5, negative=0.5),
                "sampler": _sampler(3 * width // 2),
                "mask_size": 28,
                "pos_weight": -1,
            },
        },
        "test_cfg": {
            "rpn": _proposals(proposals),
            "rcnn": {
                "score_thr": LEAST_SCORE,
                "nms": {"type": "nms", "iou_threshold": 0.5},
                "max_per_img": max(100, min(most_objects, proposals)),
                "mask_thr_binary": 0.5,
            },
        },
    }


def _box_branch(choices: ModelChoices, classes: int) -> dict[str, Any]:
    """All classes share one regressor, so that a rare one profits from the others' boxes."""
    return {
        "bbox_roi_extractor": _extractor(choices, size=7),
        "bbox_head": {
            "type": "Shared2FCBBoxHead",
            "in_channels": choices.head_width,
            "fc_out_channels": 4 * choices.head_width,
            "num_classes": classes,
            "reg_class_agnostic": True,
            "reg_decoded_bbox": True,
            "loss_bbox": {"type": "GIoULoss", "loss_weight": 5.0},
        },
    }


def _mask_branch(choices: ModelChoices, classes: int) -> dict[str, Any]:
    return {
        "mask_roi_extractor": _extractor(choices, size=14),
        "mask_head": {
            "type": "FCNMaskHead",
            "in_channels": choices.head_width,
            "conv_out_channels": choices.head_width,
            "num_classes": classes,
            "norm_cfg": {"type": "mmpretrain.LN2d", "eps": 1e-6},
        },
    }


def _extractor(choices: ModelChoices, size: int) -> dict[str, Any]:
    return {
        "type": "SingleRoIExtractor",
        "roi_layer": {"type": "RoIAlign", "output_size": size, "sampling_ratio": 2},
        "out_channels": choices.head_width,
        "featmap_strides": choices.strides[:4],
        "finest_scale": 14 * choices.strides[0],
    }


def _assigner(positive: float, negative: float) -> dict[str, Any]:
    """A box counts as an object from the `positive` IoU, and as none below the `negative`."""
    return {
        "type": "MaxIoUAssigner",
        "pos_iou_thr": positive,
        "neg_iou_thr": negative,
        "min_pos_iou": negative,
    }


def _sampler(boxes: int) -> dict[str, Any]:
    return {"type": "RandomSampler", "num": boxes, "pos_fraction": 0.5}


def _proposals(count: int) -> dict[str, Any]:
    return {
        "nms_pre": 2 * count,
        "max_per_img": count,
        "nms": {"type": "nms", "iou_threshold": 0.7},
        "min_bbox_size": 0,
    }
