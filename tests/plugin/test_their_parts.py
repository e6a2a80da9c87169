"""Stock data sets, schedulers, hooks and wrappers in our configs."""

import math
import re
import shutil

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from mmengine.dataset import DefaultSampler
from mmengine.hooks import Hook

from cmtmae_mm import UserError
from cmtmae_mm.data.sampler import StockOrder
from cmtmae_mm.engine.launch import build_runner
from cmtmae_mm.errors import Interrupted
from cmtmae_mm.weights import keys
from cmtmae_mm.weights.checkpoints import read_checkpoint
from cmtmae_mm.weights.encoder_file import read_encoder
from tests.support import (
    Watch,
    assert_red,
    assert_same_bits,
    final_state,
    run_config,
    stock_pipeline,
    stop_at,
    train,
    watch_colours,
)

THEIR_PREPROCESSOR = dict(
    type="SelfSupDataPreprocessor",
    mean=[123.675, 116.28, 103.53],
    std=[58.395, 57.12, 57.375],
    to_rgb=True,
)
SAMPLER = {"train_dataloader.sampler": dict(type="DefaultSampler", shuffle=True)}
TO_RGB = [dict(type="NumpyToPIL", to_rgb=True), dict(type="PILToNumpy")]


@pytest.fixture
def configure(clip, photos, tmp_path):
    def build(options=None, folder="run", images=photos):
        return run_config(clip, images, tmp_path / folder, options=options)

    return build


def custom(root, *more, **options):
    return dict(
        type="CustomDataset", data_root=str(root), pipeline=stock_pipeline(*more), **options
    )


def validation(root, evaluator):
    loader = dict(
        batch_size=8, dataset=custom(root), sampler=dict(type="DefaultSampler", shuffle=False)
    )
    return {"val_dataloader": loader, "val_cfg": dict(fp16=False), "val_evaluator": evaluator}


class Batches(Hook):
    def __init__(self):
        self.seen = []

    def after_train_iter(self, runner, batch_idx, data_batch, outputs):
        self.seen.append((runner.epoch, batch_idx, data_batch, outputs))

    def paths(self, epoch):
        batches = (batch for seen_in, _, batch, _ in self.seen if seen_in == epoch)
        return [sample.img_path for batch in batches for sample in batch["data_samples"]]


@pytest.mark.parametrize("kind", ["folders", "ann_file", "imagenet", "repeat", "concat"])
def test_swapping_only_the_data_set(configure, photos, tmp_path, kind):
    paths = sorted(map(str, photos.glob("*/*.jpg")))
    (tmp_path / "list.txt").write_text("".join(f"{path} 0\n" for path in paths[::2]))
    listed = custom(photos, ann_file=str(tmp_path / "list.txt"))
    crops = dict(type="ImageCrops", data_root=str(photos))
    dataset, expected = {
        "folders": (custom(photos), paths),
        "ann_file": (listed, paths[::2]),
        "imagenet": (listed | dict(type="ImageNet"), paths[::2]),
        "repeat": (dict(type="RepeatDataset", dataset=listed, times=3), 3 * paths[::2]),
        "concat": (dict(type="ConcatDataset", datasets=[crops, crops]), 2 * paths),
    }[kind]
    monitor = dict(type="MonitorHook", times=1)
    options = {"train_dataloader.dataset": dataset, "default_hooks.monitor": monitor}
    hook = Batches()
    runner = train(configure(options | {"train_cfg.max_epochs": 1}), hook)
    assert sorted(hook.paths(0)) == sorted(expected)
    assert runner.iter == len(runner.train_dataloader) == len(expected) // 4
    assert "0.jpg" in (tmp_path / "run/stage1/report.html").read_text()


@pytest.mark.parametrize("preprocessor", [{}, THEIR_PREPROCESSOR], ids=["ours", "theirs"])
@pytest.mark.parametrize("data", ["ours", "stored", "bgr", "rgb", "lists"])
def test_red_is_red(configure, red, preprocessor, data):
    options = {
        "ours": {},
        "stored": {"train_dataloader.dataset.crops_per_image": 1},
        "bgr": {"train_dataloader.dataset": custom(red)},
        "rgb": {"train_dataloader.dataset": custom(red, *TO_RGB)},
        "lists": {
            "train_dataloader": dict(dataset=custom(red), collate_fn=dict(type="pseudo_collate"))
        },
    }[data]
    if preprocessor:
        options["data_preprocessor"] = preprocessor | dict(to_rgb=data != "rgb")
    runner = build_runner(configure(options, images=red))
    seen = watch_colours(runner.model)
    runner.train()
    assert_red(seen)


def test_the_stock_sampler_orders_each_epoch_and_keeps_the_short_batch(configure, photos):
    options = {"train_dataloader.dataset": custom(photos), "train_dataloader.batch_size": 3}
    hook = Batches()
    runner = train(configure(options | SAMPLER | {"optim_wrapper.accumulative_counts": 2}), hook)
    sampler = DefaultSampler(runner.train_dataloader.dataset, seed=runner.train_loop.seed)
    for epoch in (0, 1):
        sampler.set_epoch(epoch)
        assert hook.paths(epoch) == [sampler.dataset.get_data_info(i)["img_path"] for i in sampler]
    assert [(index, len(batch["inputs"])) for _, index, batch, _ in hook.seen] == 2 * [
        (0, 6),
        (1, 6),
        (2, 4),
    ]


@given(st.integers(1, 40), st.integers(1, 5), st.integers(1, 3), st.integers(0, 9))
def test_a_stock_order_shows_every_image_and_resumes_anywhere(images, batch, accumulation, start):
    stock = DefaultSampler(range(images), seed=0)
    order = StockOrder(images, batch, 3, 0, accumulation, sampler=stock)
    parts, start = list(order), min(start, order.steps)
    assert len(parts) == order.steps * accumulation
    assert all(1 <= len(part) <= batch for part in parts)
    assert {image for part in parts[: len(parts) // 3] for image, _ in part} == set(range(images))
    assert list(order.between(start, order.steps)) == parts[start * accumulation :]


@pytest.mark.parametrize("step", [3, 4])
def test_a_stock_pipeline_resumes_bit_for_bit_with_any_workers(configure, photos, step):
    jitter = dict(type="ColorJitter", brightness=0.4)
    options = SAMPLER | {"train_dataloader.dataset": custom(photos, jitter)}
    options["param_scheduler"] = [dict(type="StepLR", step_size=1, gamma=0.5)]
    whole = train(configure(options, "whole"))
    with pytest.raises(Interrupted):
        train(configure(options), stop_at(step))
    resumed = train(configure(options | {"train_dataloader.num_workers": 2}))
    assert_same_bits(resumed.model.state_dict(), whole.model.state_dict())


def test_a_damaged_file_of_a_stock_data_set_is_named_and_replaced(
    configure, photos, tmp_path, capsys
):
    folder = shutil.copytree(photos, tmp_path / "photos")
    (folder / "cat/3.jpg").write_text("junk")
    hook = Batches()
    train(configure({"train_dataloader.dataset": custom(folder)}), hook)
    assert capsys.readouterr().out.count("3.jpg fails in the pipeline") == 1
    assert len(hook.paths(0)) == 16


def cosine(share):
    return (1 + math.cos(math.pi * share)) / 2


# 4 epochs of 4 steps. Each formula gives the share of the learning rate at a step.
SCHEDULES = {
    "by epoch": ([dict(type="CosineAnnealingLR")], lambda step: cosine(step // 4 / 4)),
    "milestones": (
        [dict(type="MultiStepLR", milestones=[1, 3])],
        lambda s: 0.1 ** ((s >= 4) + (s >= 12)),
    ),
    "by iteration": (
        [dict(type="ExponentialLR", gamma=0.9, by_epoch=False)],
        lambda step: 0.9**step,
    ),
    "MAE's": (
        [
            dict(type="LinearLR", start_factor=0.1, end=1, convert_to_iter_based=True),
            dict(type="CosineAnnealingLR", T_max=3, begin=1, end=4, convert_to_iter_based=True),
        ],
        lambda step: 0.1 + 0.9 * step / 3 if step < 4 else cosine((step - 4) / 12),
    ),
}


def learning_rate(runner):
    return runner.optim_wrapper.optimizer.param_groups[0]["lr"]


@pytest.mark.parametrize("accumulation", [1, 2])
@pytest.mark.parametrize("name", SCHEDULES)
def test_stock_schedulers_follow_their_formulas(configure, name, accumulation):
    schedulers, formula = SCHEDULES[name]
    options = {
        "param_scheduler": schedulers,
        "train_cfg.max_epochs": 4,
        "train_dataloader.batch_size": 4 // accumulation,
        "optim_wrapper.accumulative_counts": accumulation,
    }
    watch = Watch(learning_rate)
    train(configure(options), watch)
    assert watch.seen[:-1] == pytest.approx([1e-3 * formula(step) for step in range(16)])


@pytest.mark.parametrize(
    "scheduler",
    [
        dict(type="ConstantLR"),
        dict(type="CosineRestartLR", periods=[1, 2], restart_weights=[1, 0.5], eta_min=0),
        dict(type="OneCycleLR", eta_max=1e-2, by_epoch=False),
        dict(type="PolyLR", by_epoch=False),
        dict(type="MultiStepLR", milestones=[1, 2]),
        dict(type="CosineAnnealingMomentum", eta_min=0.5, by_epoch=False),
        dict(type="ReduceOnPlateauLR", monitor="val_loss", rule="greater", patience=0),
    ],
    ids=lambda scheduler: scheduler["type"],
)
def test_stock_schedulers_resume_at_the_end_of_an_epoch(configure, photos, scheduler):
    options = {"param_scheduler": [scheduler], "train_cfg.max_epochs": 3} | validation(photos, [])
    watch = Watch(
        lambda runner: (learning_rate(runner), runner.optim_wrapper.param_groups[0]["betas"])
    )
    whole = train(configure(options, "whole"), watch)
    with pytest.raises(Interrupted):
        train(configure(options), stop_at(8))
    assert_same_bits(train(configure(options)).model.state_dict(), whole.model.state_dict())
    assert len(set(watch.seen[:-1])) > 1


@pytest.mark.parametrize(
    ("hook", "files"),
    [
        (dict(interval=1), ["epoch_1", "epoch_2", "step_5"]),
        (dict(interval=3, by_epoch=False, max_keep_ckpts=2), ["iter_6", "iter_8", "step_5"]),
        (dict(interval=1, save_optimizer=False), ["epoch_1", "epoch_2", "step_5", "step_8"]),
    ],
)
def test_the_stock_checkpoint_hook_saves_and_a_signal_still_does(
    configure, trained, tmp_path, hook, files
):
    options = {"default_hooks.checkpoint": dict(type="CheckpointHook", **hook)}
    folder = tmp_path / "run"
    with pytest.raises(Interrupted):
        train(configure(options), stop_at(5))
    watch = Watch(lambda runner: runner.iter)
    train(configure(options), watch)
    assert watch.seen[0] == 5
    assert sorted(path.stem for path in folder.rglob("*.pth")) == files
    assert_same_bits(final_state(folder), final_state(trained / "stage1"))
    assert_same_bits(read_encoder(folder / "stage1").state, read_encoder(trained / "stage1").state)


def test_a_run_resumes_from_the_stock_hooks_file(configure, trained, tmp_path):
    config = configure({"default_hooks.checkpoint": dict(type="CheckpointHook", interval=1)})
    train(config)
    (tmp_path / "run/stage1/epoch_2.pth").write_bytes(b"cut")
    watch = Watch(lambda runner: (runner.epoch, runner.iter))
    train(config, watch)
    assert watch.seen[0] == (1, 4)
    assert_same_bits(final_state(tmp_path / "run"), final_state(trained / "stage1"))


def test_hooks_get_the_batch_and_the_losses_and_the_logger_prints_them(configure, capsys):
    options = {
        "default_hooks.logger": dict(type="LoggerHook", interval=2),
        "log_processor": dict(window_size=1),
        "train_dataloader.batch_size": 2,
        "optim_wrapper.accumulative_counts": 2,
        "train_cfg.log_interval": 1,
    }
    hook = Batches()
    runner = train(configure(options), hook)
    losses = [outputs["loss"] for *_, outputs in hook.seen]
    assert all(isinstance(loss, torch.Tensor) for loss in losses)
    assert [row["loss"] for row in runner.train_loop.history] == pytest.approx(
        list(map(float, losses))
    )
    printed = re.findall(
        r"Epoch\(train\) \[(\d)\]\[(\d)/4\].* loss: (\S+)", capsys.readouterr().out
    )
    assert printed == [(str(1 + i // 4), str(1 + i % 4), f"{losses[i]:.4f}") for i in (1, 3, 5, 7)]
    draws = [draw for part in runner.train_loop.sampler.between(5, 6) for draw in part]
    assert torch.equal(hook.seen[5][2]["inputs"], runner.train_loop.dataset[draws]["inputs"])


def test_a_hook_may_change_the_batch(configure):
    class Redden(Hook):
        def before_train_iter(self, runner, batch_idx, data_batch):
            data_batch["inputs"] = torch.tensor([255, 0, 0]).view(3, 1, 1).expand(8, 3, 32, 32)

    options = {"optim_wrapper.accumulative_counts": 2, "model.centre_teacher": False}
    runner = build_runner(configure(options))
    runner.register_hook(Redden())
    seen = watch_colours(runner.model)
    runner.train()
    assert_red(seen)


def test_validation_gives_knn_and_the_loss_and_changes_nothing(
    configure, photos, trained, tmp_path
):
    class Metrics(Hook):
        def after_val_epoch(self, runner, metrics):
            seen.append((runner.epoch, metrics))

    seen, options = [], validation(photos, dict(type="KNNAccuracy"))
    options["val_dataloader"]["dataset"]["pipeline"][1:3] = [dict(type="Resize", scale=32)]
    options["custom_hooks"] = [dict(type="CheckpointHook", save_best="val_loss")]
    runner = train(configure(options), Metrics())
    assert [epoch for epoch, _ in seen] == [1, 2]
    assert seen[1][1]["knn/top1"] == 100
    model, losses = runner.model.eval(), []
    for batch in runner.val_dataloader:
        with model.fixed_masks():
            losses.append(model.loss(**model.data_preprocessor(batch))["loss_teacher"].item())
    assert seen[1][1]["val_loss"] == pytest.approx(sum(losses) / 2)
    best = tmp_path / "run/stage1/best_val_loss_epoch_2.pth"
    assert_same_bits(final_state(best), final_state(trained / "stage1"))


def test_custom_keys(configure):
    custom_keys = {"neck": dict(lr_mult=3), "neck.teacher_pred": dict(lr_mult=0.5, decay_mult=2)}
    config = configure(
        {"optim_wrapper.paramwise_cfg": dict(custom_keys=custom_keys, layer_decay=0.5)}
    )
    runner = train(config)
    groups = runner.optim_wrapper.optimizer.param_groups
    found = {
        p: (group["initial_lr"], group["weight_decay"]) for group in groups for p in group["params"]
    }
    for name, expected in {
        "backbone.layers.1.attn.qkv.weight": (5e-4, 0.05),
        "neck.decoder_embed.weight": (3e-3, 0.05),
        "neck.decoder_embed.bias": (3e-3, 0),
        "neck.teacher_pred.bias": (5e-4, 0.1),
    }.items():
        assert found[runner.model.get_parameter(name)] == pytest.approx(expected)


def test_the_plain_wrapper_trains_alike_and_stops_when_not_finite(configure, trained, tmp_path):
    options = {"optim_wrapper.type": "OptimWrapper", "default_hooks.checkpoint.steps": 1}
    assert_same_bits(
        train(configure(options, "whole")).model.state_dict(), final_state(trained / "stage1")
    )
    poison = Watch(lambda r: r.iter == 3 and r.model.target_generator.normalise.std.fill_(0))
    with pytest.raises(UserError, match="not finite"):
        train(configure(options), poison)
    assert read_checkpoint(tmp_path / "run").step == 3


def test_the_amp_wrapper_as_their_flag_writes_it(configure, monkeypatch, capsys):
    options = {
        "optim_wrapper": dict(type="AmpOptimWrapper", loss_scale="dynamic", dtype="bfloat16")
    }
    if not torch.cuda.is_available():
        with pytest.raises(UserError, match="needs a GPU"):
            train(configure(options))
        # Without one, mmengine's wrapper still casts, and only scales no loss.
        monkeypatch.setattr("cmtmae_mm.engine.runner.check_amp", lambda wrapper: None)
        monkeypatch.setattr(
            "mmengine.optim.optimizer.amp_optimizer_wrapper.is_cuda_available", lambda: True
        )
    runner, kinds = build_runner(configure(options)), set()
    runner.model.neck.teacher_pred.register_forward_hook(lambda *given: kinds.add(given[-1].dtype))
    runner.train()
    assert kinds == {torch.bfloat16}
    assert "8 steps in bf16" in capsys.readouterr().out


def test_the_stock_average_reaches_the_encoder_file(configure, tmp_path):
    runner = train(configure({"custom_hooks": [dict(type="EMAHook", momentum=0.1)]}))
    state = read_encoder(tmp_path / "run/stage1").state
    assert_same_bits(state, keys.under("backbone.", final_state(tmp_path / "run")))
    assert not torch.equal(state["cls_token"], runner.model.backbone.cls_token)


def test_what_cannot_be_honoured_is_refused_by_name(configure, photos, tmp_path):
    plateau = [dict(type="ReduceOnPlateauLR")]
    stock = {"train_dataloader.dataset": custom(photos)}
    for cause, options in {
        "no setting batch_sampler": {"train_dataloader.batch_sampler": dict(type="Any")},
        "no setting num_batch_per_epoch": {"train_dataloader.num_batch_per_epoch": 2},
        "InfiniteSampler": {"train_dataloader.sampler": dict(type="InfiniteSampler")},
        "drop_last=False needs": {"train_dataloader.drop_last": False},
        "collate_fn": {"train_dataloader.collate_fn": dict(type="pseudo_collate")},
        "dataset.area is a setting of ImageCrops": {
            "train_dataloader.dataset": custom(photos, area=(0.5, 1))
        },
        "checkpoint.keep": {"default_hooks.checkpoint": dict(type="CheckpointHook", keep=5)},
        "optim_wrapper.precision": {"optim_wrapper": dict(type="OptimWrapper", precision="bf16")},
        "IterBasedTrainLoop": {"train_cfg.type": "IterBasedTrainLoop"},
        "counts epochs": {"train_cfg.max_iters": 4},
        "ReduceOnPlateauLR acts on validation": {"param_scheduler": plateau},
        "save_best acts on validation": {
            "custom_hooks": [dict(type="CheckpointHook", save_best="auto")]
        },
        "Accuracy, which needs class scores": validation(photos, dict(type="Accuracy")),
        "nekc": {"optim_wrapper.paramwise_cfg": dict(custom_keys={"nekc": dict(lr_mult=2)})},
        "no setting bias_lr_mult": {"optim_wrapper.paramwise_cfg": dict(bias_lr_mult=2)},
        "no setting layer_decay": {
            "optim_wrapper.constructor": "DefaultOptimWrapperConstructor",
            "optim_wrapper.paramwise_cfg": dict(layer_decay=0.5),
        },
        "nekk": {
            "optim_wrapper.constructor": "DefaultOptimWrapperConstructor",
            "optim_wrapper.paramwise_cfg": dict(custom_keys={"nekk": dict(lr_mult=2)}),
        },
        "restart its schedule": {
            "custom_hooks": [dict(type="CheckpointHook", save_param_scheduler=False)]
        },
        "with_cp": {"activation_checkpointing": ["backbone"]},
        "Divide by 255": {"model.data_preprocessor.mean": [124, 116, 104]},
        "has Normalize": {
            "train_dataloader.dataset": custom(
                photos, dict(type="Normalize", mean=[0] * 3, std=[1] * 3)
            )
        },
        "to_rgb=True": stock | {"model.data_preprocessor.to_rgb": False},
        "differ": {"data_preprocessor": THEIR_PREPROCESSOR, "model.data_preprocessor.to_rgb": True},
        "trains CMTMAE": {"model.type": "MAE"},
    }.items():
        with pytest.raises(UserError, match=cause):
            train(configure(options))
    assert not list(tmp_path.rglob("*.pth"))


def test_a_run_without_a_seed_resumes_with_the_one_it_drew(configure):
    with pytest.raises(Interrupted):
        train(configure({"randomness.seed": None}), stop_at(3))
    resumed = train(configure({"randomness.seed": None}))
    unbroken = train(configure({"randomness.seed": int(resumed.seed)}, folder="unbroken"))
    assert_same_bits(resumed.model.state_dict(), unbroken.model.state_dict())
