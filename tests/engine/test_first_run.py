"""What goes wrong on a first GPU machine, as nearly as a CPU can show it."""

import errno
import os
import signal
import time
from types import SimpleNamespace

import pytest
import torch
from mmengine.device import utils as mmengine_devices
from torch._inductor import config as inductor_config

from cmtmae_mm.data.crops import ImageCrops
from cmtmae_mm.engine.launch import build_runner
from cmtmae_mm.errors import Interrupted, UserError
from cmtmae_mm.models import CMTMAE
from cmtmae_mm.runtime import devices, gpus
from cmtmae_mm.runtime.ranks import explaining_ranks
from tests.support import assert_same_bits, final_state, run_config, stop_at, train


@pytest.fixture
def config(clip, photos, tmp_path):
    return lambda options=None, name="": run_config(clip, photos, tmp_path / name, 1, options)


def with_memory_for(monkeypatch, images):
    loss = CMTMAE.loss

    def limited(model, inputs, *args, **kwargs):
        losses = loss(model, inputs, *args, **kwargs)
        if len(inputs) > images:
            sum(losses.values()).backward()  # as if it failed late, with gradients left behind
            raise torch.OutOfMemoryError("CUDA out of memory")
        return losses

    monkeypatch.setattr(CMTMAE, "loss", limited)


def test_out_of_memory_gives_the_run_of_smaller_micro_batches(config, tmp_path, monkeypatch):
    split = {"train_dataloader.batch_size": 1, "optim_wrapper.accumulative_counts": 4}
    train(config(split, "split"))
    with monkeypatch.context() as patch:
        with_memory_for(patch, 1)
        with pytest.raises(Interrupted):
            train(config(), stop_at(3))
    train(config())  # remembers the size
    assert_same_bits(final_state(tmp_path), final_state(tmp_path / "split"))


def test_a_model_that_cannot_fit_is_refused(config, monkeypatch):
    with_memory_for(monkeypatch, 0)
    with pytest.raises(UserError, match="Not even one image fits"):
        train(config())


def test_with_little_shared_memory_fewer_workers_run(config, monkeypatch, capsys):
    batch = 4 * 3 * 32 * 32
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=4 * batch))
    runner = train(config({"train_dataloader.num_workers": 8, "train_cfg.max_epochs": 0.25}))
    assert runner.train_dataloader.num_workers == 1
    assert "--shm-size" in capsys.readouterr().out


@pytest.mark.parametrize("fault", ["dies", "stalls"])
def test_a_failed_worker_ends_in_a_message(config, monkeypatch, fault):
    def fail(*_):
        if fault == "dies":
            os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(600)

    monkeypatch.setattr(ImageCrops, "crop", fail)
    monkeypatch.setattr("cmtmae_mm.engine.step_loader.BATCH_TIMEOUT", 1)
    monkeypatch.setattr("torch.utils.data._utils.MP_STATUS_CHECK_INTERVAL", 0.1)
    with pytest.raises(UserError, match="loader worker died or stalled"):
        train(config({"train_dataloader.num_workers": 1}))


@pytest.mark.parametrize(
    ("end", "cause"),
    [
        ("Cuda failure 2 'out of memory'", "Cuda failure 2 'out of memory'"),
        ("No route to host\nException raised from getNCCLComm:\nframe #0: c10", "No route to host"),
        ("", "ncclUnhandledCudaError: Call to CUDA function failed"),
    ],
)
def test_an_nccl_error_is_given_by_its_cause(end, cause):
    message = (
        "NCCL error in: NCCLUtils.cpp:77, unhandled cuda error, NCCL version 2.27.5\n"
        f"ncclUnhandledCudaError: Call to CUDA function failed.\nLast error:\n{end}"
    )
    with pytest.raises(UserError, match=f"^NCCL failed: {cause}.\n"), explaining_ranks():
        raise torch.distributed.DistBackendError(message)


def test_a_mac_without_a_compiler_or_locks_trains_alike(
    config, trained, tmp_path, monkeypatch, capsys
):
    def no_locks(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr("fcntl.lockf", no_locks)
    monkeypatch.setattr(mmengine_devices, "DEVICE", "mps")
    with inductor_config.patch({"cpp.cxx": ("no-such-compiler",)}):
        train(config({"model.compile_blocks": True}))
    out = capsys.readouterr().out
    assert "torch.compile fails here" in out
    assert "has no locks" in out
    assert_same_bits(final_state(tmp_path), final_state(trained / "stage1"))


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
@pytest.mark.parametrize(
    ("cuda", "cure"),
    [("13.0", "whl/cu126`."), ("12.6", "Update the driver."), (None, "torch torchvision`.")],
)
def test_a_gpu_that_torch_cannot_use_is_refused(tmp_path, monkeypatch, refused, photos, cuda, cure):
    monkeypatch.setattr(gpus, "DEVICE_FILES", tmp_path)
    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    gpus.check_gpus()
    (tmp_path / "nvidia0").touch()
    for command in (
        ["train", "cmtmae_vit-b_stage2.py", "--launcher", "pytorch"],
        ["pretrain", photos],
        ["finetune", "classify", "none", "--train", photos],
    ):
        assert cure in refused(*command, "--work-dir", tmp_path / "run")
    assert devices.best_device().type == "cpu"  # inference goes on
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "-1")
    gpus.check_gpus()


@pytest.mark.parametrize(
    ("built", "card", "runs"),
    [
        ("sm_75 sm_80 sm_86 sm_90 sm_100 sm_120", (7, 0), False),
        ("sm_75 sm_80 sm_86 sm_90 sm_100 sm_120", (8, 9), True),
        ("sm_50 sm_60 sm_70 sm_90a", (7, 0), True),
        ("sm_50 sm_60 sm_70 sm_90", (12, 0), False),
        ("sm_70 sm_90 compute_90", (12, 0), True),
        ("gfx90a gfx942", (9, 4), True),
    ],
)
def test_which_cards_a_builds_kernels_serve(monkeypatch, built, card, runs):
    facts = dict(is_available=True, device_count=1, get_arch_list=built.split())
    for name, value in (facts | dict(get_device_capability=card, get_device_name="")).items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, value=value: value)
    assert (gpus.unusable_gpu() is None) == runs


@pytest.mark.parametrize(
    ("card", "precision"), [((6, 1), "fp32"), ((7, 5), "fp16"), ((9, 0), "bf16")]
)
def test_each_card_gets_its_fastest_precision(monkeypatch, card, precision):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: card)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: card >= (8, 0))
    assert devices.auto_precision() == precision


def test_configs_edited_before_the_first_checkpoint_are_kept(
    clip, photos, tmp_path, monkeypatch, cmtmae, refused
):
    def stop(*_):
        raise UserError("Stopped.")

    monkeypatch.setattr("cmtmae_mm.pretraining.pipeline.train", stop)
    command = ["pretrain", photos, "--work-dir", tmp_path / "run", "--teacher", clip]
    refused(*command, "--batch-size", 4)
    refused(*command, "--batch-size", 8)  # unedited configs are planned anew
    file = tmp_path / "run/stage1.py"
    edited = file.read_text().replace("compile_blocks='auto'", "compile_blocks=True")
    edited = edited.replace("batch_size=8", "batch_size=2")
    file.write_text(edited)
    assert "delete stage1.py" in refused(*command, "--batch-size", 4)
    assert refused(*command, "--batch-size", 8) == "Stopped.\n"
    assert file.read_text() == edited
    refused(*command, "--batch-size", 8, "--no-compile")
    assert file.read_text() == edited.replace("compile_blocks=True", "compile_blocks=False")
    refused(*command, "--batch-size", 8, "--store-gib", 0.5)
    assert "gib=0.5" in file.read_text()
    assert "above zero" in refused(*command, "--batch-size", 8, "--store-gib", -5)
    second = file.with_name("stage2.py")
    second.write_text(f"{second.read_text()}\nstage1_from = 'elsewhere'\n")
    assert "another work_dir or stage1_from" in refused(*command, "--batch-size", 8)


def test_none_removes_one_of_our_hooks(config):
    runner = build_runner(config({"default_hooks.progress": None}))
    assert "ProgressHook" not in [type(hook).__name__ for hook in runner.hooks]


def test_a_metric_keeps_the_way_of_gathering_that_it_is_given(config):
    build = build_runner(config()).build_evaluator
    assert build(dict(type="Accuracy")).metrics[0].collect_device == "gpu"
    assert build([dict(type="Accuracy", collect_device="cpu")]).metrics[0].collect_device == "cpu"
