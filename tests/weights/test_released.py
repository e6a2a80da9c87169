"""Files that a release wrote still open, whole.

Each folder of `released/` is one format version: a tiny stage 2 on the `photos` fixture, stopped at
step 5 of 8, with its seeded teacher, its final encoder, and the tokens that both files gave then.
"""

from pathlib import Path

import pytest
from mmengine.config import Config
from safetensors.torch import load_file
from torch.testing import assert_close

from cmtmae_mm import load_encoder
from cmtmae_mm.models.from_checkpoint import load_model
from cmtmae_mm.weights.checkpoints import FORMAT_VERSION, read_checkpoint
from tests.support import assert_same_bits, final_state, train

CHECKPOINT, ENCODER = Path("step_5.pth"), Path("encoder.safetensors")


@pytest.fixture(autouse=True, params=range(1, FORMAT_VERSION + 1))
def in_release_folder(request, monkeypatch):
    """The checkpoint names its teacher by a relative path."""
    monkeypatch.chdir(Path(__file__).with_name("released") / f"v{request.param}")


def assert_gives_tokens_of(released, source, tolerance):
    recorded, encoder = load_file("tokens.safetensors"), load_encoder(source)
    tokens = encoder(encoder.normalise(recorded["pixels"]))
    assert_close(tokens, recorded[released.name], rtol=0, atol=tolerance)


@pytest.mark.parametrize("file", [CHECKPOINT, ENCODER], ids=str)
def test_the_encoder_gives_the_same_tokens(file):
    assert_gives_tokens_of(file, file, 1e-5)


def test_the_whole_model_is_restored():
    assert_same_bits(load_model(CHECKPOINT).state_dict(), final_state(CHECKPOINT))


def test_the_run_resumes_under_its_own_config_to_the_same_end(photos, tmp_path):
    config = Config.fromstring(read_checkpoint(CHECKPOINT).content["meta"]["cfg"], ".py")
    config.train_dataloader.dataset.data_root = str(photos)
    config.work_dir, config.load_from = str(tmp_path), str(CHECKPOINT)
    train(config)
    # The last three steps move the tokens by 0.05. JPEG libraries may round the photos differently.
    assert_gives_tokens_of(ENCODER, tmp_path, 2e-3)
