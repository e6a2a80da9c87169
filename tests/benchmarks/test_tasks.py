"""The mini benchmark configs, around a pre-trained encoder."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from mmengine.dataset import Compose, pseudo_collate
from mmengine.hooks import Hook
from mmengine.optim import build_optim_wrapper
from mmengine.registry import MODELS, PARAM_SCHEDULERS, DefaultScope
from mmengine.runner import Runner
from mmengine.structures import InstanceData
from PIL import Image
from torch.testing import assert_close

from cmtmae_mm import UserError, load_encoder
from cmtmae_mm.engine.config import load_config
from cmtmae_mm.engine.launch import build_runner
from cmtmae_mm.weights.encoder_file import read_encoder
from tests.benchmarks.shapes import make_shapes
from tests.engine.launchers import launch
from tests.finetuning import labelled
from tests.support import assert_same_bits, final_state

DATA = {"linear": "imagenette", "finetune": "imagenette", "mask-rcnn": "coco", "upernet": "ade20k"}
METRIC = {
    "linear": "accuracy/top1",
    "finetune": "accuracy/top1",
    "mask-rcnn": "coco/bbox_mAP",
    "upernet": "aAcc",
}
FEW_REGIONS = {
    "model.train_cfg.rcnn.sampler.num": 8,
    "model.test_cfg.rpn.max_per_img": 4,
    "model.test_cfg.rcnn.score_thr": 0,
    "model.test_cfg.rcnn.max_per_img": 4,
}


@pytest.fixture(scope="module")
def classes(photos, tmp_path_factory):
    root = tmp_path_factory.mktemp("classes")
    for split in ("train", "val"):
        shutil.copytree(photos, root / split)
    return root


@pytest.fixture(scope="module")
def shapes(tmp_path_factory):
    return make_shapes(tmp_path_factory.mktemp("shapes"))


@pytest.fixture
def configure(mini_run, classes, shapes, tmp_path):
    def build(task, options=None):
        small = {"model.backbone.init_cfg.checkpoint": str(mini_run), "work_dir": str(tmp_path)}
        if DATA[task] == "imagenette":
            small |= {
                "data_root": str(classes),
                "train_dataloader.batch_size": 8,
                "train_cfg.max_epochs": 2,
            }
        else:
            pytest.importorskip("mmdet" if task == "mask-rcnn" else "mmseg")
            small |= {"data_root": str(shapes), "train_cfg.max_iters": 2}
        return load_config(f"benchmarks/{task}_vit-mini_{DATA[task]}.py", small | (options or {}))

    return build


class StoppedError(Exception):
    pass


class StopBeforeTraining(Hook):
    def before_train(self, runner):
        raise StoppedError


def initialised(config):
    runner = build_runner(config)
    runner.register_hook(StopBeforeTraining())
    with pytest.raises(StoppedError):
        runner.train()
    return runner


@pytest.mark.parametrize("task", DATA)
def test_the_backbone_is_the_encoder_after_the_runners_initialisation(configure, mini_run, task):
    options = {"model.backbone.img_size": 64}
    if task == "mask-rcnn":
        options["model.backbone.window_size"] = 0
    backbone = initialised(configure(task, options)).model.backbone.cpu().eval()
    loaded = backbone.state_dict()
    pretrained = read_encoder(mini_run).state
    left_out = {"ln1.weight", "ln1.bias"} if task == "finetune" else set()
    assert all(torch.equal(loaded[name], pretrained[name]) for name in pretrained.keys() - left_out)

    images, encoder = torch.randn(2, 3, 64, 96), load_encoder(mini_run)
    if task == "finetune":  # a fresh norm after the mean, in place of the final one
        encoder.backbone.final_norm = False
        expected = torch.nn.functional.layer_norm(encoder(images)[:, 1:].mean(1), [192], eps=1e-6)
    else:
        tokens = encoder(images)
        expected = tokens[:, 0] if task == "linear" else tokens[:, 1:].mT.unflatten(2, (8, 12))
    assert_close(backbone(images)[-1], expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("task", DATA)
def test_a_red_pixel_is_red_at_every_input(configure, mini_run, task, tmp_path):
    Image.new("RGB", (100, 100), "red").save(tmp_path / "red.png")
    Image.new("L", (100, 100), 1).save(tmp_path / "labels.png")
    config = configure(task)
    sample = dict(img_path=str(tmp_path / "red.png"), seg_map_path=str(tmp_path / "labels.png"))
    sample |= dict(reduce_zero_label=True, seg_fields=[])
    with DefaultScope.overwrite_default_scope(config.default_scope):
        batch = pseudo_collate([Compose(config.test_dataloader.dataset.pipeline)(sample)])
        inputs = MODELS.build(config.model).data_preprocessor(batch, False)["inputs"]
    expected = (np.array([1, 0, 0]) - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    np.testing.assert_allclose(inputs[0, :, 9, 9], expected, atol=1e-5)
    red = torch.tensor([255, 0, 0], dtype=torch.uint8).view(3, 1, 1)
    np.testing.assert_allclose(load_encoder(mini_run).normalise(red).flatten(), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("task", "decay"), [("finetune", 0.65), ("mask-rcnn", 0.7), ("upernet", 0.75)]
)
def test_layer_rates_follow_the_formula(configure, task, decay):
    config = configure(task)
    with DefaultScope.overwrite_default_scope(config.default_scope):
        model = MODELS.build(config.model)
        groups = build_optim_wrapper(model, config.optim_wrapper).optimizer.param_groups
    group_of = {parameter: group for group in groups for parameter in group["params"]}
    assert len(groups) <= 12
    for name, parameter in model.named_parameters():
        block = re.match(r"backbone\.layers\.(\d+)\.", name)
        embedding = re.match(r"backbone\.(patch_embed|cls_token|pos_embed)", name)
        power = 0
        if block:
            power = 4 - int(block[1])
        elif embedding:
            power = 5
        assert group_of[parameter]["lr"] == pytest.approx(
            config.optim_wrapper.optimizer.lr * decay**power
        )
        assert (group_of[parameter]["weight_decay"] > 0) == (
            name.endswith("weight") and parameter.ndim > 1
        )


@pytest.mark.parametrize(
    ("name", "rates"),
    [
        ("mask-rcnn_vit-b_coco", {0: 1 / 250, 249: 1, 163_888: 1, 163_889: 0.1, 177_546: 0.01}),
        ("upernet_vit-b_ade20k", {749: 0.5, 1500: 1, 80_750: 0.5}),
    ],
)
def test_schedules_hit_the_recipes_steps(name, rates):
    config = load_config(f"benchmarks/{name}.py")
    steps = config.train_cfg.max_iters // config.optim_wrapper.get("accumulative_counts", 1)
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1.0)
    scheduler = PARAM_SCHEDULERS.build(dict(config.param_scheduler, optimizer=optimizer, end=steps))
    for step, rate in rates.items():
        scheduler.last_step = step
        assert scheduler._get_value() == pytest.approx([rate])


@pytest.mark.parametrize("task", DATA)
def test_each_task_trains_resumes_and_evaluates(
    configure, mini_run, task, tmp_path, cmtmae, refused, monkeypatch
):
    config = configure(task, FEW_REGIONS if task == "mask-rcnn" else {})
    config.dump(tmp_path / "task.py")
    cmtmae("train", tmp_path / "task.py")
    last = (tmp_path / "last_checkpoint").read_text()
    name = "layers.3.attn.qkv.weight"
    weight = torch.load(last, weights_only=True)["state_dict"][f"backbone.{name}"]
    assert torch.equal(weight, read_encoder(mini_run).state[name]) == (task == "linear")

    longer = (
        "train_cfg.max_epochs=3" if "max_epochs" in config.train_cfg else "train_cfg.max_iters=3"
    )
    options = ["--cfg-options", longer, "model.backbone.init_cfg.checkpoint=gone"]
    assert "resumed epoch" in cmtmae(
        "train", tmp_path / "task.py", "--resume", "--no-validate", *options
    )
    smaller = [*options, "train_dataloader.batch_size=1"]
    assert "images per iteration" in refused("train", tmp_path / "task.py", "--resume", *smaller)
    slower = [*options, "optim_wrapper.optimizer.lr=1e-7"]
    assert "optimizer.lr was" in refused("train", tmp_path / "task.py", "--resume", *slower)
    warmer = [*options, "param_scheduler.warmup=0.9"]
    assert "warmup was" in refused("train", tmp_path / "task.py", "--resume", *warmer)

    # Read before the test adds its own line.
    lines = (line for f in tmp_path.rglob("scalars.json") for line in f.read_text().splitlines())
    (validation,) = [row for row in map(json.loads, lines) if METRIC[task] in row]
    runners, test = [], Runner.test
    monkeypatch.setattr(Runner, "test", lambda self: runners.append(self) or test(self))
    cmtmae("test", tmp_path / "task.py", last, "--out", tmp_path / "metrics.json")
    assert_same_bits(runners[0].model.state_dict(), final_state(Path(last)))
    metrics = json.loads((tmp_path / "metrics.json").read_text())
    scores = {name: value for name, value in metrics.items() if "time" not in name}
    assert scores == {name: validation[name] for name in scores}
    assert METRIC[task] in scores


def pycocotools_ap(truth, detections, kind):
    """Returns AP over all thresholds, and at 0.5. A box without a mask counts as filled."""
    from pycocotools.cocoeval import COCOeval

    scoring = COCOeval(truth, truth.loadRes(detections), kind)
    scoring.evaluate()
    scoring.accumulate()
    scoring.summarize()
    return scoring.stats[:2].tolist()


def test_the_detectors_scores_are_those_of_pycocotools(configure, shapes):
    """The proposals are the true boxes, moved a little. The heads keep them, and fill them."""
    from pycocotools.coco import COCO

    truth = COCO(shapes / "annotations/instances_val2017.json")
    moved = {}
    for annotation in truth.anns.values():
        x, y, width, height = annotation["bbox"]
        moved[annotation["image_id"]] = [x + 4, y, width, height]

    def propose(features, samples, **options):
        proposals = []
        for sample in samples:
            x, y, width, height = moved[sample.img_id]
            corners = torch.tensor([[x, y, x + width, y + height]])
            proposals.append(InstanceData(bboxes=corners * sample.scale_factor[0]))
        return proposals

    runner = build_runner(configure("mask-rcnn", {"model.test_cfg.rcnn.score_thr": 0}))
    runner.model.init_weights()
    runner.model.rpn_head.predict = propose
    boxes, masks = runner.model.roi_head.bbox_head, runner.model.roi_head.mask_head
    for layer, output in ((boxes.fc_cls, 0), (boxes.fc_reg, 0), (masks.conv_logits, 20)):
        torch.nn.init.zeros_(layer.weight)
        torch.nn.init.constant_(layer.bias, output)
    metrics = runner.test()

    for kind in ("bbox", "segm"):
        detections = [dict(image_id=id, category_id=1, bbox=moved[id], score=1) for id in moved]
        ap, ap50 = pycocotools_ap(truth, detections, kind)
        assert 0.5 < ap < ap50 == pytest.approx(1)
        assert metrics[f"coco/{kind}_mAP"] == pytest.approx(ap, abs=1e-3)
        assert metrics[f"coco/{kind}_mAP_50"] == 1  # they come back in the photo's pixels


def test_the_dist_launchers_run_a_downstream_task(configure, tmp_path, capfd):
    def printed_accuracy():
        return re.search(r"aAcc: \S+", capfd.readouterr().out)[0]

    configure("upernet").dump(tmp_path / "task.py")
    launch("dist_train.sh", tmp_path / "task.py", 2)
    after_training = printed_accuracy()
    launch("dist_test.sh", tmp_path / "task.py", tmp_path / "iter_2.pth", 2)
    assert printed_accuracy() == after_training


def test_mistakes_are_named(configure, classes, mini_run, tmp_path):
    other = shutil.copytree(classes, tmp_path / "other")
    (other / "val" / "cat").rename(other / "val" / "dog")
    mistakes = {
        "model.backbone.init_cfg.checkpoint": ("absent.pth", r"no file absent\.pth"),
        "model.data_preprocessor.mean": ([0, 0, 0], r"mean=123\.675,116\.28,103\.53"),
        "model.backbone.init_cfg.chekpoint": ("mine.pth", "no setting chekpoint"),
        "auto_scale_lr.enabled": (False, "no setting enabled"),
        "train_dataloader.batch_size": (64, "16 training images do not fill"),
        "data_root": (str(other), "has the class dog"),
        "val_dataloader.dataset.split": ("test", "no folder .*test"),
        "load_from": (str(next(mini_run.glob("stage1/*.pth"))), "does not fit ImageClassifier"),
    }
    for key, (value, cause) in mistakes.items():
        with pytest.raises(UserError, match=cause):
            build_runner(configure("linear", {key: value})).train()


def test_a_wrong_root_is_named(configure, tmp_path):
    for task in ("mask-rcnn", "upernet"):
        with pytest.raises(UserError, match="nowhere"):
            build_runner(configure(task, {"data_root": str(tmp_path / "nowhere")})).train()


@pytest.mark.parametrize("size", ["b", "l"])
@pytest.mark.parametrize(
    "name",
    [
        "linear_vit-{}_in1k",
        "finetune_vit-{}_in1k",
        "mask-rcnn_vit-{}_coco",
        "upernet_vit-{}_ade20k",
    ],
)
def test_the_full_size_heads_fit_their_backbones(name, size):
    config = load_config(f"benchmarks/{name.format(size)}.py")
    pytest.importorskip(config.default_scope)
    with DefaultScope.overwrite_default_scope(config.default_scope), torch.device("meta"):
        model = MODELS.build(config.model).eval()
        images = torch.empty(2, 3, *model.backbone.img_size)
        output = model.extract_feat(images) if "coco" in name else model(images, mode="tensor")
    if "coco" in name:
        assert [1024 // level.shape[-1] for level in output] == [4, 8, 16, 32, 64]
    else:
        assert output.shape[:2] == (2, 150 if "ade20k" in name else 1000)
    assert model.backbone.out_indices[-1] == {"b": 11, "l": 23}[size]
    assert f"vit-{size}_stage2" in config.model.backbone.init_cfg.checkpoint


@pytest.mark.parametrize(("task", "to"), [("linear", "transformers"), ("finetune", "timm")])
def test_a_benchmark_checkpoint_exports_with_its_head(configure, task, to, tmp_path, cmtmae):
    library = pytest.importorskip(to)
    model = build_runner(configure(task, {"train_cfg.max_epochs": 1})).train().eval()
    folder = tmp_path / "export"
    cmtmae("export", tmp_path / "epoch_1.pth", "--to", to, "-o", folder)
    images = torch.randn(2, 3, 64, 64)
    if to == "timm":
        logits = library.create_model(f"local-dir:{folder}", pretrained=True).eval()(images)
    else:
        logits = library.AutoModelForImageClassification.from_pretrained(folder)(images).logits
    assert_close(logits, model(images), atol=1e-4, rtol=1e-3)


def test_the_detection_config_takes_own_classes_without_masks(configure, tmp_path):
    file = labelled.as_coco(tmp_path / "own", labelled.scenes(2))
    data = dict(data_root=str(file.parent), ann_file=file.name, data_prefix=dict(img="images/"))
    options = {f"{split}_dataloader.dataset": data for split in ("train", "val")}
    options["val_evaluator.ann_file"] = str(file)
    model = build_runner(configure("mask-rcnn", options | FEW_REGIONS)).train()
    assert (type(model).__name__, model.roi_head.bbox_head.num_classes) == ("FasterRCNN", 2)
    swapped = {"train_dataloader.dataset.metainfo": dict(classes=("=red", "blue $"))}
    with pytest.raises(UserError, match="must follow the order"):
        build_runner(configure("mask-rcnn", options | swapped))


def test_the_segmentation_config_takes_own_classes_and_checks_masks(configure, tmp_path):
    root = make_shapes(tmp_path / "own", mask_values=(1, 2))
    metainfo = dict(classes=("unused", "grey", "red"))
    options = {"data_root": str(root), "train_dataloader.dataset.metainfo": metainfo}
    runner = initialised(configure("upernet", options))
    assert runner.model.decode_head.num_classes == runner.model.auxiliary_head.num_classes == 3
    truth = runner.val_dataloader.dataset[0]["data_samples"].gt_sem_seg.data
    assert truth.unique().tolist() == [1, 2]
    white = np.uint8(255) * (np.array(Image.open(root / "annotations/training/ADE_1.png")) == 2)
    for cause, mask in {
        "black and white": white,
        "outside": white // 50,
        "is for": white[1:],
    }.items():
        for file in root.glob("annotations/training/*.png"):
            Image.fromarray(mask).save(file)
        with pytest.raises(UserError, match=rf"training/ADE_\d\.png.*{cause}"):
            initialised(configure("upernet", options))


def test_own_masks_under_ade20ks_names_are_refused(configure, tmp_path):
    root = make_shapes(tmp_path / "own", mask_values=(1, 2))
    metainfo = dict(classes=("road", "car", "sky"))
    options = {"data_root": str(root), "train_dataloader.dataset.metainfo": metainfo}
    with pytest.raises(UserError, match="ADE20K's names"):
        initialised(configure("upernet", options))
