"""A downstream config gives its encoder and its heads what they expect, or is refused."""

import re

import numpy as np
import pytest
import torch
from mmengine.hooks import Hook
from mmengine.runner import Runner
from PIL import Image

from cmtmae_mm import UserError
from cmtmae_mm.cli.configs import overrides
from cmtmae_mm.engine.label_checks import _could_be_ade20k
from cmtmae_mm.engine.launch import build_runner
from tests.benchmarks.shapes import make_shapes
from tests.benchmarks.tiny_configs import WIDTH, class_folders, tiny_config
from tests.support import shared

RUNNERS = pytest.mark.parametrize("build", [build_runner, Runner.from_cfg], ids=["ours", "stock"])


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return class_folders(make_shapes(tmp_path_factory.mktemp("data")), ["dark", "light"])


def without_validation(config):
    config.val_cfg = config.val_dataloader = config.val_evaluator = None
    return config


def cure_of(config, build):
    """The options that the config's refusal gives."""
    with pytest.raises(UserError) as refusal:
        build(config).train()
    return overrides(str(refusal.value).partition("--cfg-options ")[2].split())


@RUNNERS
@pytest.mark.parametrize(
    ("task", "option"),
    [("linear", "to_rgb"), ("mask-rcnn", "bgr_to_rgb"), ("upernet", "bgr_to_rgb")],
)
def test_bgr_never_reaches_the_encoder(data, tmp_path, build, task, option):
    key = f"model.data_preprocessor.{option}"
    config = without_validation(tiny_config(task, data, tmp_path, {key: False}))
    assert cure_of(config, build) == {key: True}


def test_a_pipeline_that_gives_rgb_is_not_swapped_back(data, tmp_path):
    config = without_validation(tiny_config("linear", data, tmp_path))
    to_rgb = [dict(type="NumpyToPIL", to_rgb=True), dict(type="PILToNumpy")]
    config.train_dataloader.dataset.pipeline[1:1] = to_rgb
    assert cure_of(config, build_runner) == {"model.data_preprocessor.to_rgb": False}


@RUNNERS
def test_another_normalisation_is_refused_with_a_cure_that_works(data, tmp_path, build):
    config = tiny_config("linear", data, tmp_path, {"model.data_preprocessor.std": [1, 1, 1]})
    config.data_preprocessor = config.model.pop("data_preprocessor")  # as in mmpretrain's configs
    config.merge_from_dict(cure_of(config, build))
    model = build(config).train()
    assert model.data_preprocessor.std.flatten().tolist() == pytest.approx([58.395, 57.12, 57.375])


def test_a_checkpoint_is_tested_with_the_colours_that_it_learnt_from(data, tmp_path):
    for name, to_rgb in {"rgb": True, "bgr": False}.items():
        options = {"model.data_preprocessor.to_rgb": to_rgb, "model.backbone.init_cfg": None}
        config = tiny_config("linear", data, tmp_path, options | {"work_dir": str(tmp_path / name)})
        build_runner(config).train()
    config.load_from = str(tmp_path / "bgr/epoch_1.pth")
    assert "accuracy/top1" in build_runner(config).test()
    config.load_from = str(tmp_path / "rgb/epoch_1.pth")
    with pytest.raises(UserError, match="BGR from test_dataloader"):
        build_runner(config).test()


STOCK_FPN = dict(_delete_=True, type="FPN", in_channels=[WIDTH] * 4, out_channels=32, num_outs=5)


@RUNNERS
@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"model.neck": STOCK_FPN, "model.backbone.out_indices": [0, 1, 2, 3]},
            "8, 8, 8, 8, 16, but model.rpn_head.anchor_generator.strides is 2, 4, 8, 16, 32",
        ),
        (
            {"model.roi_head.mask_roi_extractor.featmap_strides": [4, 8, 16, 32]},
            "2, 4, 8, 16, 32, but model.roi_head.mask_roi_extractor.featmap_strides is 4, 8",
        ),
    ],
    ids=["anchors", "regions"],
)
def test_wrong_strides_are_named(data, tmp_path, build, options, message):
    config = without_validation(tiny_config("mask-rcnn", data, tmp_path, options))
    with pytest.raises(UserError, match=re.escape(message)):
        build(config).train()


class Precisions(Hook):
    """Notes the types that the layers compute in, and that regions have, in each mode."""

    def __init__(self):
        self.layers = {"training": set(), "scoring": set()}
        self.regions = set()

    def before_run(self, runner):
        for module in runner.model.modules():
            if isinstance(module, torch.nn.Conv2d):
                module.register_forward_hook(self.note_layer)
            if type(module).__name__ == "RoIAlign":
                module.register_forward_pre_hook(lambda _, given: self.regions.add(given[1].dtype))

    def note_layer(self, layer, inputs, output):
        self.layers["training" if layer.training else "scoring"].add(output.dtype)


@pytest.mark.parametrize("task", ["finetune", "mask-rcnn", "upernet"])
def test_bf16_trains_the_layers_but_boxes_and_scores_stay_in_fp32(data, tmp_path, task):
    runner = build_runner(tiny_config(task, data, tmp_path, {"optim_wrapper.precision": "bf16"}))
    seen = Precisions()
    runner.register_hook(seen)
    runner.train()
    assert seen.layers == {"training": {torch.bfloat16}, "scoring": {torch.float32}}
    assert seen.regions == ({torch.float32} if task == "mask-rcnn" else set())
    assert runner.optim_wrapper.grad_norm > 0


class LabelsByGrey(Hook):
    """Notes the label of each tested image, under the class that its grey level shows."""

    def __init__(self):
        self.labels = {}

    def before_test_iter(self, runner, batch_idx, data_batch):
        for image, sample in zip(data_batch["inputs"], data_batch["data_samples"], strict=True):
            self.labels[int(image[0, 0, 0]) // 20] = int(sample.gt_label)


NAMED = [f"n{index:02}" for index in range(12)]
NUMBERED = [str(index) for index in range(12)]
PADDED = [f"{index:03}" for index in range(12)]


@pytest.mark.parametrize("trained_on", [NAMED, NUMBERED], ids=["named", "numbered"])
def test_folders_get_the_numbers_that_the_checkpoint_learnt(tmp_path, trained_on):
    def labels_when_tested_on(name, folders):
        config = tiny_config("linear", class_folders(tmp_path / name, folders, 1), tmp_path)
        config.load_from = str(tmp_path / "run/epoch_1.pth")
        runner = build_runner(config)
        hook = LabelsByGrey()
        runner.register_hook(hook)
        runner.test()
        return hook.labels

    root = class_folders(tmp_path / "trained", trained_on, 1)
    build_runner(without_validation(tiny_config("linear", root, tmp_path))).train()
    learnt = {index: sorted(trained_on).index(name) for index, name in enumerate(trained_on)}
    assert labels_when_tested_on("numbered", NUMBERED) == learnt
    assert labels_when_tested_on("padded", PADDED) == learnt
    with pytest.raises(UserError, match="the folders are class0, class1, class10"):
        labels_when_tested_on("other", [f"class{index}" for index in range(12)])


def test_own_masks_are_refused_until_their_classes_are_named(tmp_path):
    config = tiny_config("upernet", make_shapes(tmp_path / "own", mask_values=(0, 2)), tmp_path)
    Image.new("L", (128, 96), 1).save(tmp_path / "own/annotations/training/ADE_1.png")
    config.merge_from_dict(cure_of(config, build_runner))
    runner = build_runner(config)
    assert runner.train().decode_head.num_classes == 3
    assert list(runner.val_evaluator.dataset_meta["classes"]) == ["soil", "crop", "weed"]


@pytest.mark.parametrize(
    "values", [{1}, {1, 2, 5}, set(range(1, 21)), set(range(10, 110, 10)), {7, 8, 11, 26, 33}]
)
def test_other_peoples_values_are_not_taken_for_ade20ks(values):
    assert not _could_be_ade20k(values, "field_1.png")


def test_a_sample_of_ade20k_is_known_by_its_values():
    files = sorted(shared("ade").rglob("annotations/training/*.png"))
    values = [set(np.unique(Image.open(file)).tolist()) - {0} for file in files]
    assert all(_could_be_ade20k(each, file.name) for each, file in zip(values, files, strict=True))
    for first in range(len(files) - 3):
        assert _could_be_ade20k(set().union(*values[first : first + 4]), "renamed.png")
    assert _could_be_ade20k(set(range(1, 151)), "renamed.png")
