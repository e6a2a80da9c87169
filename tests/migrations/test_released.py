"""Files of format version 1 still open, whole.

`released/v1` holds a tiny stage 2 on the `photos` fixture, stopped at
step 5 of 8, with its seeded teacher, its final encoder, and the tokens that both files gave then.
`half_run` is a work folder of `cmtmae pretrain` on `photos/`, stopped at step 3 of stage 1, and
`half_run_end.safetensors` what the same command gave without a stop.
"""

import os
from pathlib import Path

import pytest
from mmengine.config import Config
from safetensors.torch import load_file
from torch.testing import assert_close

from cmtmae_mm import UserError, load_encoder
from cmtmae_mm.engine.config import load_config
from cmtmae_mm.models.from_checkpoint import load_pretraining_model
from cmtmae_mm.weights.checkpoints import read_checkpoint
from cmtmae_mm.weights.encoder_file import read_encoder
from tests.support import assert_same_bits, final_state, train

CHECKPOINT, ENCODER = Path("step_5.pth"), Path("encoder.safetensors")


@pytest.fixture(autouse=True)
def in_release_folder(monkeypatch):
    """The checkpoint names its teacher by a relative path."""
    monkeypatch.chdir(Path(__file__).with_name("released") / "v1")


def assert_gives_tokens_of(released, source, tolerance):
    recorded, encoder = load_file("tokens.safetensors"), load_encoder(source)
    tokens = encoder(encoder.normalise(recorded["pixels"]))
    assert_close(tokens, recorded[released.name], rtol=0, atol=tolerance)


@pytest.mark.parametrize("file", [CHECKPOINT, ENCODER], ids=str)
def test_the_encoder_gives_the_same_tokens(file):
    assert_gives_tokens_of(file, file, 1e-5)


def test_the_whole_model_is_restored():
    assert_same_bits(load_pretraining_model(CHECKPOINT).state_dict(), final_state(CHECKPOINT))


def test_the_run_resumes_under_its_own_config_to_the_same_end(photos, tmp_path):
    config = Config.fromstring(read_checkpoint(CHECKPOINT).content["meta"]["cfg"], ".py")
    config.train_dataloader.dataset.data_root = str(photos)
    config.work_dir, config.load_from = str(tmp_path), str(CHECKPOINT)
    train(config)
    # The last three steps move the tokens by 0.05. JPEG libraries may round the photos differently.
    assert_gives_tokens_of(ENCODER, tmp_path, 2e-3)


@pytest.fixture
def half_run(copy_of_release):
    root = copy_of_release("v1")
    for photo in root.glob("photos/*"):
        os.utime(photo, ns=(0, 0))  # the teacher's store knows a file by its size and time
    return root / "half_run"


def without_key_biases(state):
    """They have no effect on the output, so AdamW moves them as rounding dictates."""
    for name, tensor in state.items():
        if name.endswith("qkv.bias"):
            tensor.view(3, -1)[1] = 0
    return state


def test_a_half_finished_work_folder_is_finished_by_the_same_command(half_run, cmtmae):
    root = half_run.parent
    options = ["--teacher", root / "teacher", "--init", root / ENCODER, "--epochs", 6]
    out = cmtmae("pretrain", root / "photos", "--work-dir", half_run, "--batch-size", 4, *options)
    assert "Stage 1 step 4/6" in out
    assert "Stage 1 step 3/6" not in out
    assert "Storing the teacher's outputs" not in out
    assert "Warning" not in out
    assert out.count("keeps model.centre_teacher=False") == 2
    # The steps that were left move the weights by 3e-4.
    expected = without_key_biases(read_encoder("half_run_end.safetensors").state)
    assert_close(without_key_biases(read_encoder(half_run).state), expected, rtol=0, atol=2e-5)
    history = read_checkpoint(half_run).record.history
    assert [row["step"] for row in history if "loss" in row] == 2 * [1, 2, 3, 4, 5, 6]


def test_a_default_that_is_spelt_out_resumes_and_a_change_does_not(half_run):
    for key, value, cause in [
        ("model.masker.rescale", False, "rescale was True and is now False"),
        ("model.target_generator.scale", 2, "scale was 1 and is now 2"),
        ("train_dataloader.dataset.crops_per_image", 2, "crops_per_image was 1 and is now 2"),
        ("randomness.seed", 1, "the seed was 0"),
    ]:
        with pytest.raises(UserError, match=cause):
            train(load_config(half_run / "stage1.py", {key: value}))
    spelt_out = {
        "model.masker.rescale": True,
        "model.alpha": 0.3,
        "model.momentum_encoder": dict(type="MomentumEncoder"),
        "optim_wrapper.optimizer.eps": 1e-8,
        "param_scheduler.begin": 0,
    }
    assert train(load_config(half_run / "stage1.py", spelt_out)).iter == 6
